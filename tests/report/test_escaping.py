"""Tests that user-defined names are escaped in the generated C and in every output table."""

import csv
import io
import re
import shutil
import subprocess

import pytest

import tcc
from tcc.cli import main
from tests.data import CAPTURES
from tests.report.names import CLASSES, COLUMNS, FILES


def find_formulas(text, delimiter=","):
    """Return the cells that a spreadsheet would evaluate."""
    cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
    assert cells
    return [cell for cell in cells if re.match(r"\s*([=@]|[-+].*[^\d.e-])", cell)]


@pytest.mark.parametrize("build_name", ["firmware", "cascade"])
def test_generated_c_compiles_cleanly_and_preserves_names(project, tmp_path, build_name):
    sources = sorted((project / build_name).glob("*.c"))
    header = min((project / build_name).glob("*.h"), key=lambda path: len(path.name))
    labels_symbol = re.search(r"\w+_labels(?=\[)", header.read_text("utf-8"))[0]
    (tmp_path / "main.c").write_text(
        f'#include <stdio.h>\n#include "{header.name}"\n'
        f"int main(void) {{ for (int i = 0; i < 3; i++) puts({labels_symbol}[i]); }}\n"
    )
    strict_flags = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"
    command = ["cc", *strict_flags, "-I", project / build_name, *sources, "main.c", "-o", "names"]
    subprocess.run(command, cwd=tmp_path, check=True)
    labels = subprocess.check_output([tmp_path / "names"]).decode().splitlines()
    assert sorted(labels) == sorted(CLASSES.values())


@pytest.mark.parametrize("build_name", ["firmware", "cascade"])
def test_classify_escapes_formulas(project, build_name, capsys, monkeypatch):
    monkeypatch.chdir(project / "new")
    assert main(["classify", str(project / build_name), FILES[0]]) == 0
    stdout = capsys.readouterr().out
    assert find_formulas(stdout, "\t") == []
    assert f"\t'{CLASSES['normal']}\t" in stdout
    assert f"\t'{FILES[0]}\n" in stdout


def test_rejected_rows_escape_formulas_and_round_trip(project, tmp_path):
    build, rejected_path, input_path = (
        project / "cascade",
        tmp_path / "kept.csv",
        project / "flows.csv",
    )
    assert main(["classify", str(build), str(input_path), "--rejected", str(rejected_path)]) == 0
    text = rejected_path.read_text("utf-8")
    assert find_formulas(text) == []
    assert f"'{COLUMNS['proto']}" in text

    original_verdicts = tcc.classify(build, input_path)
    assert (
        tcc.classify(build, rejected_path).confidence.tolist()
        == original_verdicts.confidence[original_verdicts.rejected].tolist()
    )
    assert tcc.evaluate(build, rejected_path).rows == original_verdicts.rejected.sum()


def test_extract_escapes_formulas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("=web", "@shell"):
        (tmp_path / "=all" / name).mkdir(parents=True)
        shutil.copy(CAPTURES / "ssh/ssh-1.pcap", tmp_path / "=all" / name)
    assert main(["extract", "=all", "--length", "4", "--out", "out.csv"]) == 0
    text = (tmp_path / "out.csv").read_text("utf-8")
    assert find_formulas(text) == []
    assert "'=all/=web/ssh-1.pcap" in text
