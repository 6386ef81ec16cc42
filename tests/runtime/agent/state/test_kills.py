"""Tests that SIGKILL and power failures lose and repeat nothing, with real processes."""

import subprocess
import time
from random import Random

import polars as pl
import pytest

import tcc
from tcc.runtime.agent.state.journal import COMMIT_SECONDS
from tests.cli.harness import ATTACK_LABEL, create_traffic, run_cli
from tests.data import CAPTURES, save_csv
from tests.rabbitmq import find_free_port, wait_until
from tests.runtime.agent.harness import run_edge, sort_by_id, start_agent
from tests.runtime.agent.state.kills import (
    TCC,
    assert_same_outputs,
    list_output_options,
    run_unreliable_workers,
    run_with_kills,
)
from tests.runtime.agent.state.power_failure import run_with_power_failures


def run_reference(capsys, directory, *arguments):
    options = (
        *list_output_options(directory, ATTACK_LABEL),
        "--output",
        directory / "verdicts.jsonl",
    )
    run_cli(capsys, "edge", *arguments, *options)
    return directory


def test_killed_agent_and_workers_answer_each_event_once(artifact, broker, tmp_path, capsys):
    build = tcc.tune(artifact.folder, track=True, out=tmp_path / "tracked").folder
    table = save_csv(create_traffic(120_000, seed=1).with_row_index("flow"), tmp_path / "in.csv")
    reference, directory = run_reference(capsys, tmp_path / "ref", build, table), tmp_path / "run"
    arguments = build, table, "--broker", broker.url, *list_output_options(directory, ATTACK_LABEL)
    with run_unreliable_workers(build, broker.url, Random(0), max_seconds=4):
        assert run_with_kills(arguments, directory, Random(1), 0.1, max_kill_count=4) > 1
    assert_same_outputs(directory, reference)


def test_kills_repeat_no_line_in_pipe(artifact, tmp_path):
    table, rng, parts = save_csv(create_traffic(60_000), tmp_path / "in.csv"), Random(0), []
    command = [*TCC, "edge", artifact.folder, table, "--state", tmp_path / "state"]
    for read_bytes in *(rng.randrange(1 << 21) for _ in range(3)), None:
        with subprocess.Popen(command, stdout=subprocess.PIPE) as agent:
            parts.append(agent.stdout.read(read_bytes))  # so the agent is probably writing
            agent.kill()
            parts.append(agent.stdout.read())
    assert pl.read_ndjson(b"".join(parts))["id"].sort().to_list() == list(range(60_000))


def test_power_failures_lose_and_repeat_nothing(artifact, tmp_path, capsys):
    table = save_csv(create_traffic(40_000, seed=1).with_row_index("flow"), tmp_path / "in.csv")
    reference = run_reference(capsys, tmp_path / "ref", artifact.folder, table)
    options = list_output_options(directory := tmp_path / "run", ATTACK_LABEL)
    options += ["--output", directory / "verdicts.jsonl", "--state", directory / "state"]
    arguments = artifact.folder, table, *options
    assert run_with_power_failures(arguments, directory, Random(0), 30, max_failure_count=5) > 2
    assert_same_outputs(directory, reference)


@pytest.mark.parametrize("input_kind", ["table", "capture"])
def test_offloaded_events_of_pipe_are_answered_after_kill(
    request, artifact, tmp_path, capsys, input_kind
):
    build, data, options = artifact.folder, tmp_path / "in.csv", ["--state", tmp_path / "state"]
    save_csv(create_traffic(500).with_columns(pl.lit("a").alias("uid")), data)
    if input_kind == "capture":
        build, data = request.getfixturevalue("session_build"), CAPTURES / "ssh/ssh-1.pcap"
        options += ["--mode", "offload"]
    expected_lines, _ = run_edge(capsys, build, data, *options[2:])
    unreachable_broker = f"amqp://127.0.0.1:{find_free_port()}"
    with start_agent(build, "-", *options, "--broker", unreachable_broker) as agent:
        agent.write_stdin(data.read_bytes())
        agent.process.stdin.close()
        wal = tmp_path / "state/state.sqlite-wal"
        wait_until(lambda: wal.exists() and b"pending/" in wal.read_bytes())
        agent.wait_for_lines(sum(line["tier"] == "device" for line in expected_lines))
        time.sleep(5 * COMMIT_SECONDS)
    with start_agent(build, "-", *options) as next_agent:
        next_agent.process.stdin.close()
        next_agent.wait_for_exit()
    assert "events that the last run left unanswered" in next_agent.log
    lines = sort_by_id(agent.lines + next_agent.lines)
    for line in lines + expected_lines:
        del line["time"], line["latency"], line["file"]
    for line in expected_lines:
        line["confidence"] = pytest.approx(line["confidence"], abs=1e-5)
    assert lines == expected_lines
