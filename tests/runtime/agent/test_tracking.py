"""Tests that `classify`, `eval`, `edge` and `tune` agree on a cascade with tracked thresholds."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from random import Random
from secrets import token_hex

import numpy as np
import polars as pl
import pytest

import tcc
from tcc.runtime.artifact.manifest import load_artifact
from tests.cli.harness import ATTACK_LABEL, create_traffic, get_cli_error, read_manifest, run_cli
from tests.cli.test_cascade_firmware import flows
from tests.data import save_csv
from tests.rabbitmq import find_free_port
from tests.runtime.agent.harness import (
    assert_matches_classify,
    run_edge,
    start_agent,
    update_manifest,
)
from tests.runtime.agent.test_operation import scrape_metrics
from tests.runtime.offload.harness import BlockingModel, run_worker
from tests.runtime.traffic import wire
from tests.runtime.traffic.network import write_rotated_capture

__all__ = ["flows"]

FILE_ROWS = 4000
REJECTED_LIMIT, OFFLOADED_LIMIT = 0.15, 0.4


@pytest.fixture(scope="module")
def tracked_build(three_tier_build, tmp_path_factory):
    return tcc.tune(three_tier_build, track=True, out=tmp_path_factory.mktemp("tracked") / "out")


@pytest.fixture(scope="module")
def drift_directory(three_tier_build, tmp_path_factory):
    """Three tables: usual traffic, then mostly low-confidence events, then few of them."""
    directory, rows = tmp_path_factory.mktemp("drift"), create_traffic(20_000, seed=3)
    is_offloaded = tcc.classify(three_tier_build, rows).tier > 0
    for index, weight in enumerate((1, 30, 0.3)):
        weights = np.where(is_offloaded, weight, 1)
        indices = np.random.default_rng(0).choice(len(rows), FILE_ROWS, p=weights / weights.sum())
        save_csv(rows[indices], directory / f"{index}.csv")
    return directory


def test_limits_hold_under_drift(three_tier_build, tracked_build, drift_directory):
    fixed, tracked = (
        tcc.evaluate(build, drift_directory).details.files
        for build in (three_tier_build, tracked_build)
    )
    assert fixed["1.csv"].outcome.offloaded.value > 2 * OFFLOADED_LIMIT
    assert fixed["1.csv"].outcome.rejected.value > REJECTED_LIMIT
    for scores in tracked.values():
        assert scores.outcome.offloaded.value <= OFFLOADED_LIMIT
        assert scores.outcome.rejected.value <= REJECTED_LIMIT
    assert tracked["2.csv"].outcome.offloaded.value > 1.2 * fixed["2.csv"].outcome.offloaded.value


def test_eval_and_probabilities_follow_classify(tracked_build, drift_directory, tmp_path):
    rows = pl.read_csv(drift_directory / "*.csv")
    is_scored = np.arange(len(rows)) % 3 > 0
    labels = np.where(is_scored, rows["label"], "other")
    table = save_csv(rows.with_columns(label=labels), tmp_path / "all.csv")
    verdicts = tcc.classify(tracked_build, drift_directory)
    details = tcc.evaluate(tracked_build, table, prevalence="1%").details
    outcome, is_accepted = details.total.outcome, is_scored & ~verdicts.rejected
    assert outcome.ended == tuple(np.bincount(verdicts.exit[is_scored]))
    assert outcome.rejected.value == pytest.approx(verdicts.rejected[is_scored].mean())
    assert outcome.error.value == pytest.approx(np.mean((verdicts.classes != labels)[is_accepted]))
    is_alert = is_accepted & (verdicts.classes == ATTACK_LABEL)
    assert outcome.detected.value == pytest.approx(is_alert[labels == ATTACK_LABEL].mean())
    comparison = tcc.compare(tracked_build, tracked_build, table)
    assert comparison.first.rejected.value == pytest.approx(outcome.rejected.value)
    confidence = tcc.probabilities(tracked_build, drift_directory).max(axis=1)
    np.testing.assert_allclose(confidence, verdicts.confidence, atol=1e-6)


def test_calls_are_independent_and_causal(tracked_build, drift_directory):
    rows = pl.read_csv(drift_directory / "*.csv")
    expected = tcc.classify(tracked_build, drift_directory)
    with ThreadPoolExecutor(4) as executor:
        counts = 1, 700, 5000, len(rows)
        for verdicts in executor.map(lambda n: tcc.classify(tracked_build, rows[:n]), counts):
            assert np.array_equal(verdicts.exit, expected.exit[: len(verdicts)])
            assert np.array_equal(verdicts.rejected, expected.rejected[: len(verdicts)])


@pytest.mark.parametrize("mode", ["cascade", "local", "offload"])
def test_agent_matches_classify(tracked_build, drift_directory, capsys, mode):
    arguments = tracked_build.folder, drift_directory, "--mode", mode
    lines, _ = run_edge(capsys, *arguments)
    assert_matches_classify(capsys, lines, *arguments)
    assert np.mean([line["rejected"] for line in lines]) <= REJECTED_LIMIT


def test_late_replies_do_not_change_verdicts(
    tracked_build, drift_directory, broker, tmp_path, capsys
):
    build = shutil.copytree(tracked_build.folder, tmp_path / "out")
    update_manifest(build, build_id=token_hex(8))
    artifact, slow_model = load_artifact(build), BlockingModel(timeout_seconds=1)
    with run_worker(artifact, broker.url, wrap=slow_model), run_worker(artifact, broker.url):
        lines, _ = run_edge(capsys, build, drift_directory, "--broker", broker.url, "--batch", 97)
    assert slow_model.entered.is_set()
    assert_matches_classify(capsys, lines, build, drift_directory)


def test_rotated_sessions_match_classify(session_build, tmp_path, capsys):
    rng, capture = Random(0), []
    for index in range(2500):  # each session's sample fills after its own delay
        connection, start_ns = wire.Connection(port=10_000 + index), index * 10**6
        for time_ns in start_ns, start_ns + rng.randrange(1, 10**9):
            capture.append((time_ns, connection.send(rng.randbytes(rng.randrange(15, 40)))))
    directory = write_rotated_capture(rng, sorted(capture), tmp_path / "captures")
    build = shutil.copytree(session_build, tmp_path / "out")
    rule = {"offloaded": 0.3, "rejected": 0.1, "max_threshold": 65_537}
    update_manifest(build, tracking=rule, format_version=3)
    lines, _ = run_edge(capsys, build, directory)
    assert_matches_classify(capsys, lines, build, directory)
    assert 0.05 < np.mean([line["rejected"] for line in lines]) <= 0.11


def test_running_agent_starts_tracking_and_reports_drift(
    three_tier_build, drift_directory, tmp_path, capsys
):
    build, port = shutil.copytree(three_tier_build, tmp_path / "out"), find_free_port()
    header, _, rows = (drift_directory / "1.csv").read_bytes().partition(b"\n")
    with start_agent(build, "-", "--metrics", port) as agent:
        agent.write_stdin(header + b"\n" + rows)
        agent.wait_for_lines(FILE_ROWS)
        initial_metrics = scrape_metrics(port)
        run_cli(capsys, "tune", build, "--track")
        agent.wait_for_log("reloaded the thresholds")
        agent.write_stdin(2 * rows)
        agent.wait_for_log("would have been offloaded without tracking")
        metrics = scrape_metrics(port)
        agent.stop()
    assert (
        metrics["share", "offloaded"] <= OFFLOADED_LIMIT < metrics["untracked_share", "offloaded"]
    )
    key = next(key for key in metrics if key[0] == "threshold" and "early" in key)
    assert metrics[key] < initial_metrics[key]


def test_tune_keeps_point_and_restores_fixed_build(
    three_tier_build, tracked_build, tmp_path, capsys
):
    build, original = tmp_path / "out", read_manifest(three_tier_build)
    assert tracked_build.manifest.format_version == 3
    assert tracked_build.manifest.tracking.max_threshold > 0
    output = run_cli(capsys, "tune", tracked_build.folder, "--point", 0, "--out", build).out
    assert "never rise" in " ".join(output.split())
    assert read_manifest(build)["tracking"]["max_threshold"] == 0
    run_cli(capsys, "tune", build, "--no-track")
    manifest = read_manifest(build)
    assert (manifest["format_version"], manifest["tracking"], manifest["point"]) == (1, None, 0)
    assert manifest["build_id"] == original["build_id"]


def test_other_limits_restrict_tracking(tracked_build, tmp_path):
    latency = tracked_build.cascade.outcome.seconds / 2
    tuned = tcc.tune(tracked_build, false_alarms="20%", latency=latency, out=tmp_path / "out")
    assert tuned.manifest.tracking.benign == tuned.classes.index("normal")
    assert tuned.manifest.tracking.offloaded < OFFLOADED_LIMIT


def test_microcontroller_tracks_only_rejections(flows, drift_directory, tmp_path):
    build = tcc.tune(flows, track=True, out=tmp_path / "out")
    assert list(build.manifest.tracking.limits) == ["rejected"]
    assert any("`offloaded` is not tracked" in finding for finding in build.findings)
    fixed, tracked = (tcc.classify(item, drift_directory) for item in (flows, build))
    assert np.array_equal(fixed.exit, tracked.exit)
    assert not np.array_equal(fixed.rejected, tracked.rejected)


@pytest.mark.parametrize("rule", [{"rejected": 2}, {"benign": 7}, {"max_threshold": -1}])
def test_invalid_rule_is_an_error(tracked_build, drift_directory, tmp_path, capsys, rule):
    update_manifest(build := shutil.copytree(tracked_build.folder, tmp_path / "out"), tracking=rule)
    assert "is corrupt" in get_cli_error(capsys, "classify", build, drift_directory)
