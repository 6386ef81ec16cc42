"""Tests that a running agent changes to a new build, and loses no event or packet."""

import io
import shutil
import subprocess
import sys

import dpkt
import pytest

from tcc.runtime.artifact.manifest import load_artifact
from tests.cli.harness import read_manifest, run_classify
from tests.data import CAPTURES
from tests.runtime.agent.harness import (
    copy_with_threshold,
    sort_by_id,
    start_agent,
    update_manifest,
)
from tests.runtime.agent.test_live import namespace_prefix  # noqa: F401
from tests.runtime.offload.harness import run_worker

CAPTURE = CAPTURES / "ssh/ssh-1.pcap"
SEND_UNTIL_EOF = """
import select, socket, sys
near, far = (socket.socket(type=socket.SOCK_DGRAM) for _ in "ab")
far.bind(("127.0.0.1", 9999))
count = 0
while not select.select([sys.stdin], [], [], 0.0005)[0]:
    near.sendto(count.to_bytes(8), far.getsockname())
    count += 1
print(count)
"""


def point_link(link, build):
    (temporary_link := link.with_suffix(".new")).symlink_to(build)
    temporary_link.replace(link)


def copy_with_id(build, directory, build_id, **changes):
    update_manifest(copy := shutil.copytree(build, directory / build_id), build_id=build_id)
    update_manifest(copy, **changes)
    return copy


def test_open_sessions_continue_in_new_build(session_build, tmp_path, capsys):
    classes = [name.upper() for name in read_manifest(session_build)["classes"]]
    new_build, data = (
        copy_with_id(session_build, tmp_path, "new", classes=classes),
        CAPTURE.read_bytes(),
    )
    point_link(link := tmp_path / "current", session_build)
    with start_agent(link, "-") as agent:
        agent.write_stdin(data[: len(data) // 2])
        agent.wait_for_lines(1)
        point_link(link, new_build)
        agent.wait_for_log("to new")
        agent.write_stdin(data[len(data) // 2 :])
        agent.process.stdin.close()
        agent.wait_for_exit()
    assert {line["class"].isupper() for line in agent.lines} == {False, True}
    actual, expected = (
        sorted((line["id"], line["class"].lower(), line["bytes"]) for line in lines)
        for lines in (agent.lines, run_classify(capsys, session_build, CAPTURE))
    )
    assert actual == expected


def test_live_upgrades_drop_no_packet(flow_build, namespace_prefix, tmp_path):  # noqa: F811
    point_link(link := tmp_path / "current", flow_build)
    command = [*namespace_prefix, sys.executable, "-c", SEND_UNTIL_EOF]
    with start_agent(link, "lo", command_prefix=namespace_prefix) as agent:
        agent.wait_for_log("capturing on lo")
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sender:
            agent.wait_for_lines(1)
            for build_id in "second", "third":
                point_link(link, copy_with_id(flow_build, tmp_path, build_id))
                agent.wait_for_log(f"to {build_id}")
            sent_count = int(sender.communicate()[0])
        agent.stop()
    assert sum(line["packets"] for line in agent.lines) == sent_count


def test_new_extractor_ends_open_conversations_first(flow_build, session_build, tmp_path, capsys):
    with (first_capture := tmp_path / "first.pcap").open("wb") as file:
        frames = list(dpkt.pcap.Reader(io.BytesIO(CAPTURE.read_bytes())))
        # The late frame ends every flow but its own.
        dpkt.pcap.Writer(file).writepkts([*frames, (frames[-1][0] + 60, frames[0][1])])
    flows = run_classify(capsys, flow_build, first_capture)
    point_link(link := tmp_path / "current", flow_build)
    with start_agent(link, "-") as agent:
        agent.write_stdin(first_capture.read_bytes())
        agent.wait_for_lines(len(flows) - 1)
        point_link(link, session_build)
        agent.wait_for_log("upgraded from")
        agent.write_stdin(CAPTURE.read_bytes())
        agent.process.stdin.close()
        agent.wait_for_exit()
    expected = [*flows, *run_classify(capsys, session_build, CAPTURE)]
    assert [(line["id"], line["class"], line["bytes"]) for line in sort_by_id(agent.lines)] == [
        (index, line["class"], line["bytes"]) for index, line in enumerate(expected)
    ]


def test_upgrade_waits_for_missing_file(session_build, tmp_path):
    build = shutil.copytree(session_build, tmp_path / "build")
    with start_agent(build, "-") as agent:
        agent.write_stdin(CAPTURE.read_bytes())
        agent.wait_for_lines(1)
        (build / "device.onnx").write_bytes(b"partly copied")
        update_manifest(build, build_id="new")
        agent.wait_for_log("cannot upgrade to build new yet")
        shutil.copy(session_build / "device.onnx", build)
        agent.wait_for_log("upgraded from")
        agent.stop()


@pytest.mark.parametrize(
    ("fault", "message"), [("table", "cannot read captures"), ("class", "--alert must be one of")]
)
def test_unusable_build_is_refused(session_build, three_tier_build, tmp_path, fault, message):
    classes = read_manifest(session_build)["classes"]
    renamed_build = copy_with_id(session_build, tmp_path, "new", classes=["other", *classes[1:]])
    options = ["--alert", classes[0], "--alerts", tmp_path / "alerts"] if fault == "class" else []
    point_link(link := tmp_path / "current", session_build)
    with start_agent(link, "-", *options) as agent:
        agent.write_stdin(CAPTURE.read_bytes())
        agent.wait_for_lines(1)
        point_link(link, three_tier_build if fault == "table" else renamed_build)
        agent.wait_for_log(message)
        line_count = len(agent.lines)
        agent.write_stdin((CAPTURES / "http/http-1.pcap").read_bytes())
        agent.wait_for_lines(line_count + 1)
        agent.stop()
    assert "upgraded" not in agent.log


def test_upgrade_waits_for_workers_of_new_build(session_build, broker, tmp_path):
    old_build = copy_with_threshold(session_build, tmp_path, 65_537)
    new_build, options = copy_with_id(old_build, tmp_path, "new"), ("--broker", broker.url)
    point_link(link := tmp_path / "current", old_build)
    with (
        run_worker(load_artifact(old_build), broker.url),
        start_agent(link, "-", *options) as agent,
    ):
        agent.write_stdin(CAPTURE.read_bytes())
        agent.wait_for_lines(1)
        point_link(link, new_build)
        agent.wait_for_log("is waiting for its workers")
        with run_worker(load_artifact(new_build), broker.url) as new_worker:
            agent.wait_for_log("upgraded from")
            agent.write_stdin((CAPTURES / "http/http-1.pcap").read_bytes())
            agent.process.stdin.close()
            agent.wait_for_exit()
    assert new_worker.counters.events > 0
    assert not any(line["fallback"] for line in agent.lines)
