"""Tests the agent's alerts, saved rejected events, reloading and metrics, and `tcc bench`."""

import json
import socket
from collections import Counter
from threading import Thread
from urllib.request import ProxyHandler, build_opener

import polars as pl
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.harness import (
    ATTACK_LABEL,
    create_traffic,
    get_cli_error,
    read_manifest,
    run_classify,
    run_cli,
    run_cli_json,
)
from tests.cli.test_cascade import SPEC
from tests.data import CAPTURES, save_csv
from tests.rabbitmq import find_free_port
from tests.runtime.agent.harness import (
    copy_with_threshold,
    run_edge,
    sort_by_id,
    start_agent,
)
from tests.specs import write_spec


@pytest.fixture
def table(tmp_path):
    return save_csv(create_traffic(600, seed=4).with_row_index("flow"), tmp_path / "today.csv")


def scrape_metrics(port):
    page = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read().decode()
    samples = (
        sample for family in text_string_to_metric_families(page) for sample in family.samples
    )
    return {
        (sample.name.removeprefix("tcc_edge_"), *sample.labels.values()): sample.value
        for sample in samples
    }


def test_alerts_are_appended_to_file(artifact, table, tmp_path, capsys):
    (path := tmp_path / "alerts").write_text('{"id": -1}\n')
    lines, _ = run_edge(
        capsys, artifact.folder, table, "--alert", ATTACK_LABEL.upper(), "--alerts", path
    )
    alerts = sort_by_id(map(json.loads, path.read_text().splitlines()))
    accepted_lines = [line for line in lines if not line["rejected"]]
    assert alerts == [
        {"id": -1},
        *(line for line in accepted_lines if line["class"] == ATTACK_LABEL),
    ]
    assert 100 < len(alerts) < 500


@pytest.mark.parametrize("is_read", [True, False])
def test_alerts_are_sent_to_syslog_without_blocking(
    artifact, tmp_path, capsys, monkeypatch, is_read
):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    table, messages = save_csv(create_traffic(6000), tmp_path / "today.csv"), []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind("log")
        reader = Thread(target=lambda: messages.extend(iter(lambda: syslog.recv(4096), b"")))
        if is_read:
            monkeypatch.setattr("tcc.runtime.agent.destinations.SYSLOG_TIMEOUT_SECONDS", 60)
            reader.start()
        lines, log = run_edge(
            capsys, artifact.folder, table, "--alert", "normal", "--alerts=syslog:log"
        )
        if is_read:
            syslog.sendto(b"", "log")
            reader.join()
    assert len(lines) == 6000
    assert ("are being lost" in log) != is_read
    if is_read:
        assert all(message.startswith(b"<28>tcc[") for message in messages)
        alerts = sort_by_id(json.loads(message.partition(b": ")[2]) for message in messages)
        assert alerts == [
            line for line in lines if line["class"] == "normal" and not line["rejected"]
        ]


def test_labelled_rejected_events_fine_tune_build(artifact, tmp_path, capsys):
    rows, rejected_directory = create_traffic(3000, seed=5), tmp_path / "rejected"
    unlabelled_table = save_csv(rows.drop("label").with_row_index("flow"), tmp_path / "today.csv")
    lines, _ = run_edge(capsys, artifact.folder, unlabelled_table, "--rejected", rejected_directory)
    flows = []
    for path in rejected_directory.iterdir():
        saved_rows = pl.read_csv(path)
        save_csv(saved_rows.with_columns(label=rows["label"].gather(saved_rows["flow"])), path)
        flows.extend(saved_rows["flow"])
    assert sorted(flows) == [line["id"] for line in lines if line["rejected"]]
    save_csv(create_traffic(), tmp_path / "flows.csv")
    run_cli(
        capsys,
        "build",
        write_spec(tmp_path, SPEC),
        "--labelled",
        rejected_directory,
        "--out",
        tmp_path / "next",
    )
    assert read_manifest(tmp_path / "next")["origin"]["fine_tuning"]["rows"] == len(flows)


@pytest.mark.parametrize("build_fixture", ["flow_build", "session_build"])
def test_rejected_capture_events_round_trip_within_size_limit(
    request, tmp_path, capsys, build_fixture
):
    build, rejected_directory = (
        copy_with_threshold(request.getfixturevalue(build_fixture), tmp_path, 65_537),
        tmp_path / "rejected",
    )
    lines, _ = run_edge(capsys, build, CAPTURES / "ssh", "--rejected", rejected_directory)
    reclassified_lines = run_classify(capsys, build, rejected_directory)
    assert Counter(line["class"] for line in reclassified_lines) == Counter(
        line["class"] for line in lines
    )

    initial_contents = {path: path.read_bytes() for path in rejected_directory.iterdir()}
    limit_bytes = 1.6 * sum(map(len, initial_contents.values()))
    _, log = run_edge(
        capsys,
        build,
        CAPTURES / "ssh",
        "--rejected",
        rejected_directory,
        "--rejected-mb",
        limit_bytes / 1e6,
    )
    assert "has reached its limit" in log
    assert (
        0.8 * limit_bytes
        < sum(path.stat().st_size for path in rejected_directory.iterdir())
        <= limit_bytes
    )
    assert all(path.read_bytes() == data for path, data in initial_contents.items())


def test_agent_reloads_tuned_thresholds_but_not_corrupt_manifest(
    three_tier_build, table, tmp_path, capsys
):
    build, (header, _, rows) = (
        copy_with_threshold(three_tier_build, tmp_path, 0),
        table.read_bytes().partition(b"\n"),
    )

    def classify_rows_again():
        line_count = len(agent.lines)
        agent.write_stdin(rows)
        agent.wait_for_lines(line_count + 600)
        return [(line["exit"], line["rejected"]) for line in sort_by_id(agent.lines[line_count:])]

    with start_agent(build, "-") as agent:
        agent.write_stdin(header + b"\n")
        assert set(classify_rows_again()) == {("early", False)}
        run_cli(capsys, "tune", build, "--pick", "error")
        tuned_verdicts = [
            (line["exit"], line["rejected"]) for line in run_classify(capsys, build, table)
        ]
        assert len(set(tuned_verdicts)) > 1
        agent.wait_for_log("reloaded the thresholds")
        assert classify_rows_again() == tuned_verdicts
        (build / "manifest.json").write_text("{")
        agent.wait_for_log("is corrupt")
        assert classify_rows_again() == tuned_verdicts
        agent.stop()


def test_metrics_count_verdicts_and_report_drift(three_tier_build):
    port, baseline_rows = find_free_port(), create_traffic(6000, seed=7)
    with start_agent(three_tier_build, "-", "--metrics", port) as agent:
        agent.write_stdin(baseline_rows.write_csv().encode())
        agent.wait_for_lines(6000)
        agent.wait_until(lambda: ("share", "rejected") in scrape_metrics(port))
        assert "drift" not in agent.log
        connections = psutil.Process(agent.process.pid).net_connections()
        assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}

        rejected_rows = baseline_rows[[line["id"] for line in agent.lines if line["rejected"]]]
        agent.write_stdin(
            rejected_rows.sample(12_000, with_replacement=True)
            .write_csv(include_header=False)
            .encode()
        )
        agent.wait_for_lines(18_000)
        agent.wait_for_log("were rejected, and the build was calibrated to")
        agent.wait_until(lambda: scrape_metrics(port)["backlog",] == 0)
        metrics = scrape_metrics(port)
        agent.stop()
    for (exit_name, name), count in Counter(
        (line["exit"], line["class"]) for line in agent.lines
    ).items():
        assert metrics["verdicts_total", name, exit_name] == count
    for tier, count in Counter(line["tier"] for line in agent.lines).items():
        assert metrics["latency_seconds_count", tier] == count
    assert metrics["rejected_total",] == sum(line["rejected"] for line in agent.lines)
    assert metrics["offloaded_total",] == sum(line["tier"] != "device" for line in agent.lines)
    assert (metrics["drift", "rejected"], metrics["fallbacks_total",]) == (1, 0)


def test_bench_writes_profile_for_tune(three_tier_build, table, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tcc.runtime.cli.bench.MIN_SECONDS", 0.01)
    profile = tmp_path / "pi.json"
    profile.write_text('{"format_version": 1, "power_watts": 1.5}')
    assert "early" in run_cli(capsys, "bench", three_tier_build, table, "--profile", profile).out
    measurements = run_cli_json(
        capsys, "bench", three_tier_build, "--tier", "cloud", "--profile", profile
    )
    assert measurements == json.loads(profile.read_text())
    assert list(measurements["seconds"]) == ["early", "output"]
    assert min(measurements["seconds"].values()) > 0
    costs = run_cli_json(
        capsys, "tune", three_tier_build, "--profile", profile, "--out", tmp_path / "o"
    )["costs"]
    assert [tier_cost["basis"] for tier_cost in costs["legs"]] == [
        "measured",
        "estimated",
        "measured",
    ]
    assert (costs["legs"][0]["seconds"][0], costs["power_watts"]) == (
        measurements["seconds"]["early"],
        1.5,
    )
    assert "is not a profile" in get_cli_error(
        capsys, "bench", three_tier_build, "--profile", table
    )
