from time import monotonic

import pytest

from tcc.compiler.search.journal import JOURNAL_FILE, open_journal, read_journal
from tcc.runtime.errors import TccError
from tests.compiler.search.spaces import create_block_space, run_search


def test_trial_with_truncated_line_is_rerun(tmp_path):
    expected = list(run_search(create_block_space(tmp_path, generations=1, children=3), tmp_path))
    path = tmp_path / JOURNAL_FILE
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:3]) + lines[3][:40])
    assert read_journal(tmp_path, {}).records == expected[:2]
    run_search(create_block_space(tmp_path, generations=1, children=3), tmp_path)
    assert read_journal(tmp_path, {}).records == expected


def test_elapsed_time_accumulates_over_runs(tmp_path):
    for _ in range(2):
        with open_journal(tmp_path, {}, start_time=monotonic() - 1000) as journal:
            journal.append_record(None)
    assert 2000 <= read_journal(tmp_path, {}).elapsed < 2500


def test_journal_lock_rejects_second_search(tmp_path):
    with (
        open_journal(tmp_path, {}, 0),
        pytest.raises(TccError, match="another search is running"),
        open_journal(tmp_path, {}, 0),
    ):
        pass


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is corrupt"),
        ("[1]\n", "is corrupt"),
        ('{"format_version": 1, "identity": 1}\n', "is corrupt"),
        ('{"format_version": 1, "identity": {"seed": "a"}}\n{"trial": 1}\n', "is corrupt"),
        ('{"format_version": 2}\n', "format_version must be 1, got 2"),
        ('{"format_version": 1, "identity": {"seed": "b"}}\npartial', "differs in its seed"),
    ],
)
def test_incompatible_journal_is_rejected_and_unmodified(tmp_path, text, message):
    (tmp_path / JOURNAL_FILE).write_text(text)
    with pytest.raises(TccError, match=message), open_journal(tmp_path, {"seed": "a"}, 0):
        pass
    assert (tmp_path / JOURNAL_FILE).read_text() == text
