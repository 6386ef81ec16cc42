import json

import numpy as np
import polars as pl
import pytest

from tcc.cli import main
from tests.cli.harness import run_cli
from tests.data import create_flow_table, save_csv


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A build of `flow-mlp`, trained on heavy-tailed data, and two later months of data."""
    directory = tmp_path_factory.mktemp("eval")
    data = save_csv(create_flow_table(), directory / "january.csv")
    assert main(["build", "flow-mlp", "--data", str(data), "--out", str(directory / "build")]) == 0
    save_csv(
        create_flow_table(seed=1).select(reversed(create_flow_table().columns)),
        directory / "later/february.csv",
    )
    save_csv(
        create_flow_table(seed=2).with_columns(pl.col("size") * 400), directory / "later/march.csv"
    )
    return directory


def get_stdout(capsys, *arguments):
    return run_cli(capsys, *arguments).out


def test_drifted_file_has_lower_accuracy(project, capsys):
    files = json.loads(get_stdout(capsys, "eval", project / "build", project / "later", "--json"))[
        "files"
    ]
    assert files["february.csv"]["accuracy"]["low"] > 0.8
    assert files["march.csv"]["accuracy"]["high"] < 0.5


def test_accuracy_matches_classify_verdicts(project, capsys):
    arguments = project / "build", project / "later/february.csv", "--json"
    verdicts = [
        json.loads(line)["class"]
        for line in get_stdout(capsys, "classify", *arguments).splitlines()
    ]
    accuracy = json.loads(get_stdout(capsys, "eval", *arguments))["total"]["accuracy"]["value"]
    assert accuracy == np.mean(np.array(verdicts) == create_flow_table(seed=1)["label"].to_numpy())


def test_table_lists_files_total_and_classes(project, capsys):
    lines = get_stdout(capsys, "eval", project / "build", project / "later").splitlines()
    assert {"march.csv", "all", "flood"} <= {line.split()[0] for line in lines if line.strip()}
