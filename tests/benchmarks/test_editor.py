"""Measures language server latency with a real client, on a typical spec and a 10x larger one."""

import asyncio
from itertools import count

import pytest
from lsprotocol import types as lsp

from tcc.dsl.formatter import format_text
from tests.lsp.client import Editor

pytestmark = pytest.mark.parametrize("stages", [3, 30])


def create_spec_text(stage_count, layer="conv"):
    blocks = (
        f"# Stage {index}.\nblock s{index}(filters) {{ conv(filters, 3), batchnorm, relu }}\n"
        for index in range(stage_count)
    )
    calls = "".join(f"  s{index}({8 + index % 3 * 4})\n" for index in range(stage_count))
    return (
        f'data {{ source = dataset("iscx-12", length = 256 B) }}\n{"".join(blocks)}'
        f"model {{\n{calls}  ^{layer}(8, 3), global_avgpool, dense(classes)\n}}\n"
        "build { target = stm32f746g-disco }\n"
    )


@pytest.fixture
def editor(tmp_path, stages):
    with asyncio.Runner() as runner:
        editor = Editor(runner)
        editor.set_text(tmp_path / "spec.tcspec", create_spec_text(stages))
        editor.wait_for_diagnostics(tmp_path / "spec.tcspec")
        yield editor
        editor.shut_down()


@pytest.mark.parametrize(
    ("layer", "error_count"), [("con", 1), ("conv", 0)], ids=["invalid", "valid"]
)
def test_server_publishes_diagnostics(benchmark, editor, tmp_path, stages, layer, error_count):
    path, revisions = tmp_path / "spec.tcspec", count()

    def edit_and_wait():
        editor.set_text(path, f"{create_spec_text(stages, layer)}# {next(revisions)}")
        return editor.wait_for_diagnostics(path)

    assert len(benchmark.pedantic(edit_and_wait, rounds=15, warmup_rounds=1)) == error_count


def test_server_returns_completions(benchmark, editor):
    request = "text_document_completion", lsp.CompletionParams(*editor.cursor)
    assert benchmark.pedantic(editor.send_request, request, rounds=15, warmup_rounds=1)


def test_hover_reports_latency(benchmark, editor):
    assert "Latency" in benchmark.pedantic(editor.request_hover, rounds=15, warmup_rounds=1)


def test_formatter_preserves_formatted_text(benchmark, stages):
    text = create_spec_text(stages).replace("^", "")
    assert benchmark.pedantic(format_text, ("", text), rounds=15, warmup_rounds=1) == text
