"""Compares the alert rate of `tcc edge` on benign rows with the build's `false_alarms`."""

import json

import numpy as np
import polars as pl
import pytest

from tcc.cli import main
from tests.cli.harness import read_manifest, run_cli, run_cli_json
from tests.data import save_csv
from tests.rabbitmq import find_free_port
from tests.runtime.agent.harness import run_edge
from tests.specs import write_spec

LIMIT = 0.02
SPEC = """
data { source = table("flows.csv") }
model m { dense(4), relu, exit early { dense(classes) }, on cloud { dense(8), dense(classes) } }
train { epochs = 4 }
cloud { target = server }
thresholds { using = nsga2(30, generations = 10), rejected <= 50%, false_alarms <= 2% }
"""


def generate_flows(row_count, seed):
    """Return overlapping classes, so that about 16% of benign rows are predicted as attacks."""
    rng = np.random.default_rng(seed)
    is_attack = rng.random(row_count) < 0.5
    x, y = rng.normal(size=(2, row_count)) + 1.4 * is_attack
    return pl.DataFrame({"x": x, "y": y, "label": np.where(is_attack, "attack", "benign")})


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    directory = tmp_path_factory.mktemp("alerts")
    save_csv(generate_flows(20_000, seed=0), directory / "flows.csv")
    assert main(["build", str(write_spec(directory, SPEC)), "--out", str(directory / "out")]) == 0
    return directory / "out"


@pytest.fixture
def flows():
    return generate_flows(20_000, seed=1)


def measure_alert_rates(capsys, tmp_path, build, flows, *options):
    """Return the fraction of each label's rows that reach --alerts, and the agent's verdicts."""
    table_path, alerts_path = save_csv(flows, tmp_path / "new.csv"), tmp_path / "alerts.jsonl"
    verdicts, _ = run_edge(
        capsys, build, table_path, "--alert", "attack", "--alerts", alerts_path, *options
    )
    ids = [json.loads(line)["id"] for line in alerts_path.read_text().splitlines()]
    is_alerted = pl.int_range(pl.len()).is_in(ids)
    rates = flows.with_columns(rate=is_alerted).group_by("label").agg(pl.mean("rate"))
    return dict(rates.rows()), verdicts


def test_alert_rate_matches_build_and_eval(build, flows, tmp_path, capsys):
    rates, verdicts = measure_alert_rates(capsys, tmp_path, build, flows)
    is_predicted_attack = np.array([verdict["class"] == "attack" for verdict in verdicts])
    assert is_predicted_attack[(flows["label"] == "benign").to_numpy()].mean() > 3 * LIMIT
    assert 0 < rates["benign"] <= LIMIT

    build_outcome = read_manifest(build)["outcome"]
    eval_outcome = run_cli_json(capsys, "eval", build, tmp_path / "new.csv")["total"]["outcome"]
    for label, name in ("benign", "false_alarms"), ("attack", "detected"):
        assert eval_outcome[name]["value"] == pytest.approx(rates[label])
        margin = build_outcome[name]["high"] - build_outcome[name]["low"]
        assert build_outcome[name]["value"] == pytest.approx(rates[label], abs=margin)
    assert f"{rates['benign']:.1%}" in run_cli(capsys, "eval", build, tmp_path / "new.csv").out


def test_tuned_limit_applies_in_offload_mode(build, flows, tmp_path, capsys):
    tuned_build = tmp_path / "tuned"
    run_cli(capsys, "tune", build, "--false-alarms", "3%", "--pick", "energy", "--out", tuned_build)
    rates, _ = measure_alert_rates(capsys, tmp_path, tuned_build, flows, "--mode", "offload")
    assert 0 < rates["benign"] <= 0.03


def test_fallback_verdicts_are_rejected_and_saved_without_alert(build, flows, tmp_path, capsys):
    tuned_build, rejected_directory = tmp_path / "tuned", tmp_path / "kept"
    run_cli(capsys, "tune", build, "--pick", "error", "--out", tuned_build)
    outage_options = "--broker", f"amqp://127.0.0.1:{find_free_port()}", "--deadline", 0.1, "--live"
    rates, verdicts = measure_alert_rates(
        capsys,
        tmp_path,
        tuned_build,
        flows.with_row_index("flow"),
        *outage_options,
        "--rejected",
        rejected_directory,
    )
    fallback_ids = [verdict["id"] for verdict in verdicts if verdict["fallback"]]
    assert len(fallback_ids) > 1000
    assert [verdict["id"] for verdict in verdicts if verdict["rejected"]] == fallback_ids
    assert sorted(pl.read_csv(rejected_directory / "*.csv")["flow"]) == fallback_ids
    assert rates["benign"] <= LIMIT
