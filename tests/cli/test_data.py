import json

import polars as pl

from tcc.cli import main
from tests.data import create_flow_table, save_csv


def run_audit(capsys, *arguments):
    assert main(["data", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_json_lists_classes_and_leaks(tmp_path, capsys):
    audit = run_audit(capsys, save_csv(create_flow_table(), tmp_path / "flux é.csv"), "--label", 3)
    assert audit["classes"] == dict(create_flow_table()["proto"].value_counts().iter_rows())
    assert audit["leaks"] == []


def test_audit_accepts_single_class_table(tmp_path, capsys):
    path = save_csv(
        create_flow_table().filter(label="scan").with_row_index("n"), tmp_path / "a.csv"
    )
    assert [leak["name"] for leak in run_audit(capsys, path)["leaks"]] == ["n"]


def test_audit_applies_spec_settings(tmp_path, capsys):
    save_csv(create_flow_table(), tmp_path / "a.csv")
    text = 'use flow-mlp\ndata { source = table("a.csv"), classes = [scan, flood] }'
    (tmp_path / "a.tcspec").write_text(text)
    assert run_audit(capsys, tmp_path / "a.tcspec")["split"]["normal"]["train"] == 0


def test_output_escapes_markup_and_control_codes(tmp_path, capsys):
    frame = create_flow_table().with_columns(
        pl.col("label").replace({"scan": "[/red]", "flood": "a\x1b[2Jb"})
    )
    assert main(["data", str(save_csv(frame, tmp_path / "a.csv"))]) == 0
    stdout = capsys.readouterr().out
    assert "[/red]" in stdout
    assert r"a\x1b[2Jb" in stdout
