"""End-to-end tests of `tcc search --target edge-cloud`, with no mocks."""

from random import Random

import polars as pl
import pytest

from tcc.compiler.cascade.cost_model import count_offload_bytes, partition_by_placement
from tcc.compiler.search.journal import read_journal
from tcc.compiler.search.trials import rank_records
from tcc.dsl.load import load_spec
from tcc.pipeline.runner import StageRunner
from tcc.pipeline.search import load_search_problem
from tests.cli.harness import create_traffic, get_cli_error, read_manifest, run_cli
from tests.data import save_csv
from tests.specs import write_spec

SPACE = """
data { source = table("flows.csv") }
model m {
  dense(4 | 8), relu
  exit first { dense(classes) } | skip
  on cloud { skip } | skip
  dense(16), relu
  exit second { dense(classes) } | skip
  on cloud { dense(16), relu, dense(classes) }
}
target gateway { cpu = cortex-a53, clock = 800 MHz, ram = 64 MiB, power = 1 W }
device { target = gateway }
cloud { target = server, link = 1 Mbit/s }
train { epochs = 12 }
thresholds { using = nsga2(20, generations = 5), sent <= 30 B, pick = error }
search { generations = 1, children = 3, finalists = 1 }
"""


@pytest.fixture
def space(tmp_path):
    save_csv(create_traffic(), tmp_path / "flows.csv")
    return write_spec(tmp_path, SPACE, "space")


def test_best_cascade_builds_within_sent_bytes_limit(space, tmp_path, capsys):
    output_directory, options = (
        tmp_path / "found",
        ("--target", "edge-cloud", "--workers", 1, "--out"),
    )
    assert (
        "front of accuracy and energy"
        in run_cli(capsys, "search", space, *options, output_directory).out
    )
    history = read_journal(output_directory, {}).records
    assert all(0 <= trial.outcome.operation.sent_bytes <= 30 for trial in history)
    [best_trial] = rank_records(history, "final")

    run_cli(capsys, "build", output_directory / "best.tcspec", "--out", tmp_path / "built")
    manifest = read_manifest(tmp_path / "built")
    device, _ = manifest["tiers"]
    assert all(f"exit {name}" in best_trial.layers for name in device["exits"])
    assert manifest["goals"]["limits"]["offloaded"] == 30 / (device["sends"]["values"] + 100)
    assert manifest["costs"]["legs"][0]["target"] == "gateway"
    assert 1 - manifest["outcome"]["error"]["value"] == pytest.approx(
        best_trial.outcome.accuracy, abs=0.1
    )

    space.write_text(SPACE.replace("30 B", "20 B"))
    assert "cascade" in get_cli_error(capsys, "search", space, *options, output_directory).replace(
        str(tmp_path), ""
    )


def test_reported_accuracy_excludes_repeated_rows(space, tmp_path, capsys):
    rows = create_traffic(1000)
    save_csv(pl.concat([rows, *[rows.head(3)] * 1000]), tmp_path / "flows.csv")
    output_directory = tmp_path / "found"
    stdout = run_cli(
        capsys, "search", space, "--target", "edge-cloud", "--workers", 1, "--out", output_directory
    ).out
    [best_trial] = rank_records(read_journal(output_directory, {}).records, "final")
    assert best_trial.outcome.unseen_accuracy != best_trial.outcome.accuracy
    assert f"{best_trial.outcome.unseen_accuracy:.2%} on unseen validation data" in " ".join(
        stdout.split()
    )


def test_sampled_partitions_vary_and_keep_device_exit(space):
    problem, graphs = load_search_problem(load_spec(space), StageRunner()), {}
    while network := problem.space.sample_feasible(
        dict, graphs, Random(len(graphs)), max_attempts=100
    ):
        graphs[network.key] = network.graph
    devices = [partition_by_placement(problem.spec, graph)[0] for graph in graphs.values()]
    exits = {tuple(exit_node.name for exit_node in partition.exits) for partition in devices}
    assert exits == {("first",), ("second",), ("first", "second")}
    assert {count_offload_bytes(problem.spec, graph) for graph in graphs.values()} == {
        104,
        108,
        116,
    }
