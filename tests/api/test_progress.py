from io import StringIO

import pytest
from rich.console import Console

from tcc.api.progress import ConsoleListener


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_requires_terminal(is_terminal):
    console = Console(file=StringIO(), force_terminal=is_terminal, _environ={})
    with ConsoleListener(console).track_stage("train") as on_progress:
        on_progress(0.5, "half [way]")
    output = console.file.getvalue()
    assert ("half [way]" in output) == ("\x1b" in output) == is_terminal
    assert is_terminal or output.count("\n") == 1


def test_long_stage_logs_progress_periodically(monkeypatch, capsys):
    seconds = iter(range(0, 999, 20))
    monkeypatch.setattr("tcc.api.progress.monotonic", lambda: next(seconds))
    with ConsoleListener().track_stage("train") as on_progress:
        for epoch in range(1, 5):
            on_progress(epoch / 4, f"epoch {epoch}")
    assert capsys.readouterr().err.splitlines() == [
        "train     50% after 40 s  epoch 2",
        "train     100% after 80 s  epoch 4",
        "train     100.0 s",
    ]
