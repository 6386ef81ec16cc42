import asyncio
import json
import subprocess
import sys

import pytest
from lsprotocol import types as lsp

from tcc.cli import main
from tcc.examples import EXAMPLES_DIRECTORY
from tests.lsp.client import Editor
from tests.specs import write_spec

ISCX = 'data { source = dataset("iscx-12", length = 100 B) }\n'  # 12 classes, with no download
HEAD = "global_avgpool, dense(classes)"


@pytest.fixture(scope="module")
def shared_editor():
    with asyncio.Runner() as runner:
        editor = Editor(runner)
        yield editor
        editor.shut_down()


@pytest.fixture
def editor(shared_editor):
    yield shared_editor
    for uri in list(shared_editor.versions):
        shared_editor.close_document(uri)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my spéc.tcspec"


def get_coordinates(lsp_range):
    return lsp_range.start.line, lsp_range.start.character, lsp_range.end.character


def parse_table_rows(markdown):
    lines = [line.strip("|").split("|") for line in markdown.split("\n") if line.startswith("|")]
    return [[cell.strip() for cell in line] for line in lines[2:]]


def test_diagnostics_track_unsaved_text(editor, path):
    editor.set_text(path, f"{ISCX}model {{ rellu, {HEAD} }}")
    [error] = editor.wait_for_diagnostics(path)
    assert error.message == "unknown layer `rellu`\nhint: did you mean `relu`?"
    assert get_coordinates(error.range) == (1, 8, 13)
    editor.set_text(path, f"{ISCX}model {{ conv(8, 101, 1, valid), {HEAD} }}")
    assert "a window of 101 does not fit" in editor.wait_for_diagnostics(path)[0].message
    editor.set_text(path, f"{ISCX}model {{ conv(8, 3), {HEAD} }}\nbudget {{ params < 10 }}")
    assert "over budget" in editor.wait_for_diagnostics(path)[0].message
    editor.set_text(path, f"{ISCX}model {{ conv(8, 3), {HEAD} }}")
    assert editor.wait_for_diagnostics(path) == []


def test_positions_use_utf16_units_and_lsp_line_endings(editor, path):
    editor.set_text(path, '# \u2028 \x0c\r\nthresholds { benign = "😀é", pick = kn^e }')
    assert get_coordinates(editor.wait_for_diagnostics(path)[0].range) == (1, 36, 39)
    items = editor.send_request("text_document_completion", lsp.CompletionParams(*editor.cursor))
    assert (items[0].label, get_coordinates(items[0].text_edit.range)) == ("knee", (1, 36, 39))


def test_unsaved_error_in_used_file_is_reported_on_use(editor, path, tmp_path):
    write_spec(tmp_path, "use deep", "lib")
    nested_path = write_spec(tmp_path, "train { epochs = 5 }", "deep")
    editor.set_text(path, "use session-cnn\nuse lib")
    assert editor.wait_for_diagnostics(path) == []
    editor.set_text(nested_path, "train { epochs = 5 }")
    editor.wait_for_diagnostics(nested_path)
    editor.set_text(nested_path, "\ntrain { epoch = 5 }")
    [error] = editor.wait_for_diagnostics(path, count=1)
    assert (get_coordinates(error.range), error.message[:15]) == ((1, 4, 7), "deep.tcspec:2: ")
    [note] = error.related_information
    assert (note.location.uri, get_coordinates(note.location.range)) == (
        nested_path.as_uri(),
        (1, 8, 13),
    )
    editor.close_document(nested_path.as_uri())
    assert (
        editor.wait_for_diagnostics(path, count=0)
        == editor.wait_for_diagnostics(nested_path, count=0)
        == []
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [("train { x", "never closed"), ("#" * 300_000, "at most"), ("model { " + "(" * 200, "deeply")],
    ids=["unfinished", "huge", "deep"],
)
def test_untitled_document_reports_syntax_and_limit_errors(editor, text, message):
    editor.set_text("untitled:Untitled-1", text)
    assert message in editor.wait_for_diagnostics("untitled:Untitled-1")[0].message
    assert editor.request_hover() is None


def test_data_is_read_on_open_and_save_only(editor, path, tmp_path):
    def write_table(class_count):
        lines = (f"{index % 7},{index % 11},c{index % class_count}\n" for index in range(300))
        (tmp_path / "flows.csv").write_text("a,b,label\n" + "".join(lines))

    write_table(class_count=3)
    text = 'data { source = table("flows.csv") }\nmodel { dense(2) }'
    editor.set_text(path, text)
    assert "the 3 classes" in editor.wait_for_diagnostics(path, count=1)[0].message
    write_table(class_count=2)
    editor.set_text(path, f"{text}\n")
    assert "the 3 classes" in editor.wait_for_diagnostics(path)[0].message
    editor.save_document()
    assert editor.wait_for_diagnostics(path, count=0) == []


def test_hover_matches_analyze_metrics(editor, path, capsys):
    text = f"{ISCX}model m {{ co^nv(8, 5, 2, valid), relu, {HEAD} }}"
    path.write_text(text.replace("^", ""))
    main(["analyze", str(path), "--json"])
    analysis = json.loads(capsys.readouterr().out)
    editor.set_text(path, text)
    hover_text = editor.request_hover()
    assert "conv(filters, kernel, stride = 1, padding = same)" in hover_text
    [[*cells, _, latency]] = parse_table_rows(hover_text)
    assert cells == ["100x1", "48x8", "48", "1,920"]
    seconds = analysis["targets"]["nucleo-f401re"]["layers"]["conv_1"]["latency_s"]
    assert latency == f"{seconds * 1e6:.4g} us"
    editor.set_text(path, text.replace("^", "").replace("model m", "model ^m"))
    assert parse_table_rows(editor.request_hover())[0][2:4] == [
        f"{analysis[name]:,}" for name in ("params", "macs")
    ]


def test_named_inputs_have_completions_and_hover(editor, path):
    data = 'data { source = packets("missing", 4, gaps = true) }\n'
    editor.set_text(path, f"{data}model m {{ input ^ }}")
    items = editor.send_request("text_document_completion", lsp.CompletionParams(*editor.cursor))
    assert [item.label for item in items] == ["sizes", "gaps"]
    branches = "input sizes { embed(2) }, input gaps { conv(3, 1) }"
    editor.set_text(path, f"{data}model m {{ con^cat {{ {branches} }}, {HEAD} }}")
    assert parse_table_rows(editor.request_hover()) == [["12x1", "4x5", "6,000", "12"]]


def test_hover_lists_each_use_in_blocks_and_repeats(editor, path):
    block = "block grow { ^conv(channels * 2, 3, 2) }\n"
    editor.set_text(path, f"{ISCX}{block}model {{ repeat 2 {{ grow }}, {HEAD} }}")
    assert [row[:4] for row in parse_table_rows(editor.request_hover())] == [
        ["100x1", "50x2", "8", "300"],
        ["50x2", "25x4", "28", "600"],
        ["all 2 uses", "", "36", "900"],
    ]


def test_hover_shows_distribution_over_search_space(editor, path):
    editor.set_text(path, f"{ISCX}model {{ skip | ^conv(4 | 8, 3), {HEAD} }}")
    min_row, _, max_row = parse_table_rows(editor.request_hover())
    assert min_row == ["least", "100x1", "100x4", "16", "1,200"]
    assert max_row == ["most", "100x1", "100x8", "32", "2,400"]


@pytest.mark.parametrize(
    ("layers", "expected_cells"),
    [
        (f"^conv(4, 3), {HEAD}", ["784x1", "784x4", "16", "9,408"]),
        ("conv(4, 3), ^dense(classes)", ["784x4", "?", "?", "?"]),
        ("^conv(4, 3), dense(", ["784x1", "784x4", "16", "9,408"]),
    ],
)
def test_hover_shows_partial_metrics_without_data_or_with_errors(
    editor, path, layers, expected_cells
):
    editor.set_text(path, f'data {{ source = sessions("absent") }}\nmodel {{ {layers} }}')
    assert parse_table_rows(editor.request_hover()) == [expected_cells]


def test_hover_documents_settings_and_targets(editor, path):
    editor.set_text(path, "train { pat^ience = 3 }")
    assert editor.request_hover() == "```tcspec\npatience = 10\n```\n\nTakes a plain number."
    editor.set_text(path, "build { target = nucleo-^f401re }")
    assert "cortex-m4 at 84 MHz" in editor.request_hover()


def test_completion_appends_relation(editor, path):
    editor.set_text(path, "budget { ra")
    items = editor.send_request("text_document_completion", lsp.CompletionParams(*editor.cursor))
    assert [item.text_edit.new_text for item in items if item.label == "ram"] == ["ram <= "]


def test_signature_help_marks_active_parameter(editor, path):
    editor.set_text(path, "model { conv(8, 3, padding = ")
    signature_help = editor.send_request(
        "text_document_signature_help", lsp.SignatureHelpParams(*editor.cursor)
    )
    assert (
        signature_help.signatures[0].parameters[signature_help.active_parameter].label
        == "padding = same"
    )


@pytest.mark.parametrize(
    ("text", "file", "coordinates"),
    [
        ("use l^ib", "lib", (0, 0, 0)),
        ('use "./l^ib.tcspec"', "lib", (0, 0, 0)),
        ("use lib\nmodel { ^unit }", "lib", (1, 6, 10)),
        ("use lib\nbuild { target = server^ }", "lib", (2, 0, 6)),
        ("block b(width) { dense(wi^dth-1) }", "my%20sp%C3%A9c", (0, 8, 13)),
        ("model a { relu }\nsearch { model = ^a }", "my%20sp%C3%A9c", (0, 6, 7)),
    ],
)
def test_definition_returns_location(editor, path, tmp_path, text, file, coordinates):
    write_spec(tmp_path, "\nblock unit { relu }\ntarget server { margin = 2 }", "lib")
    editor.set_text(path, text)
    location = editor.send_request("text_document_definition", lsp.DefinitionParams(*editor.cursor))
    assert (location.uri, get_coordinates(location.range)) == (
        f"{tmp_path.as_uri()}/{file}.tcspec",
        coordinates,
    )


def test_formatting_replaces_whole_document(editor, path):
    def request_edits(text):
        editor.set_text(path, text)
        params = lsp.DocumentFormattingParams(editor.cursor[0], lsp.FormattingOptions(4, True))
        return editor.send_request("text_document_formatting", params)

    [edit] = request_edits("use a\r\ntrain{} #😀")
    assert edit.new_text == "use a\r\ntrain {}  #😀\r\n"
    assert edit.range == lsp.Range(lsp.Position(0, 0), lsp.Position(1, 11))
    assert not request_edits("train{")


def test_server_imports_no_training_library():
    code = (
        "import sys, tcc.lsp.server, tcc.compiler.data.load, tcc.pipeline.check as c;"
        f"c.check_spec({str(EXAMPLES_DIRECTORY)!r});"
        "print(*{'jax', 'tensorflow'} & set(sys.modules))"
    )
    completed_process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert completed_process.stdout == "\n"
