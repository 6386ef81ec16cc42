"""Tests live capture inside a private network namespace."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.cli.harness import get_cli_error, run_classify
from tests.data import CAPTURES
from tests.runtime.agent.harness import assert_matches_classify, copy_with_threshold, start_agent
from tests.runtime.traffic import wire

SETUP_SCRIPT = """
echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
ip link set lo up && ip link add near mtu 65535 type veth peer name far mtu 65535 &&
ip link add near2 type veth peer name far2 &&
for name in near far near2 far2; do ip link set $name up; done && echo ready && cat
"""
# It sends the frames to each of the named interfaces in turn.
REPLAY = """
import dpkt, itertools, socket, sys
with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
    names = itertools.cycle(sys.argv[2:] or ["far"])
    for _, frame in dpkt.pcap.Reader(open(sys.argv[1], "rb")):
        wire.sendto(frame, (next(names), 0))
"""
SEND = """
import socket, sys
near, far = (socket.socket(type=socket.SOCK_DGRAM) for _ in "ab")
far.bind(("127.0.0.1", 9999))
for _ in range(int(sys.argv[1])):
    near.sendto(bytes(1000), far.getsockname())
"""
CONNECT_FROM_BROKER_PORT = """
import socket
with socket.socket() as client:
    client.bind(("127.0.0.2", 5672))
    client.connect_ex(("127.0.0.3", 80))
"""


@contextmanager
def create_namespace(has_user_namespace):
    """Yield the command prefix that runs a program in a new network namespace."""
    user_options = ["--map-root-user"] if has_user_namespace else []
    command = ["unshare", *user_options, "--net", "sh", "-c", SETUP_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            if not has_user_namespace:
                pytest.skip("needs root, since tcpdump does not run in a user namespace")
            reason = "needs network namespaces, and iproute2"
            pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
        user_options = ["--user", "--preserve-credentials"] if has_user_namespace else []
        yield ["nsenter", f"--target={process.pid}", "--net", *user_options]


@pytest.fixture
def namespace_prefix(request):
    with create_namespace(has_user_namespace=getattr(request, "param", True)) as prefix:
        yield prefix


def run_python(command_prefix, *arguments):
    subprocess.run([*command_prefix, sys.executable, "-c", *map(str, arguments)], check=True)


def test_live_packet_sequences_match_classify(packet_build, namespace_prefix, capsys):
    capture = CAPTURES / "ssh/ssh-1.pcap"
    with start_agent(packet_build, "near", command_prefix=namespace_prefix) as agent:
        agent.wait_for_log("capturing on near")
        run_python(namespace_prefix, REPLAY, capture)
        agent.stop()
    ignored_fields = ["file", "start", "end"]
    assert_matches_classify(
        capsys, agent.lines, packet_build, capture, ignored_fields=ignored_fields
    )


@pytest.mark.parametrize("options", [["--compiled"], ["--fanout", 2]])
def test_capture_replayed_over_veth_matches_classify(
    session_build, namespace_prefix, capsys, options
):
    capture = CAPTURES / "ssh/ssh-1.pcap"
    with start_agent(session_build, "near", *options, command_prefix=namespace_prefix) as agent:
        agent.wait_for_log("capturing on near")
        subprocess.run(
            [*namespace_prefix, "sh", "-c", "ip link set near down; ip link set near up"],
            check=True,
        )
        agent.wait_for_log("near is down")
        run_python(namespace_prefix, REPLAY, capture)
        agent.wait_for_lines(len(run_classify(capsys, session_build, capture)) // 2)
        agent.stop()
    assert_matches_classify(
        capsys, agent.lines, session_build, capture, ignored_fields=["file", "start", "end"]
    )


def test_flows_expire_by_wall_clock_and_exclude_broker_packets(
    flow_build, namespace_prefix, tmp_path
):
    build = copy_with_threshold(flow_build, tmp_path, 65_537)
    options = "--broker", "amqp://127.0.0.1:5672", "--deadline", 0.1
    with start_agent(build, "lo", *options, command_prefix=namespace_prefix) as agent:
        agent.wait_for_log("capturing on lo")
        run_python(namespace_prefix, SEND, 7)
        run_python(namespace_prefix, CONNECT_FROM_BROKER_PORT)
        agent.wait_for_lines(2)
        agent.stop()
    flows = {(line["protocol"], line["destination_port"], line["packets"]) for line in agent.lines}
    assert flows == {("udp", 9999, 7), ("tcp", 80, 2)}
    assert all(line["fallback"] for line in agent.lines)
    assert "to or from the broker" in agent.log


@pytest.mark.parametrize("fanout", [1, 2])
def test_every_packet_is_counted_in_flow_or_as_dropped(flow_build, namespace_prefix, fanout):
    options = "--ring-mb", 8, "--fanout", fanout
    with start_agent(flow_build, "lo", *options, command_prefix=namespace_prefix) as agent:
        agent.wait_for_log("capturing on lo")
        agent.process.send_signal(signal.SIGSTOP)
        run_python(namespace_prefix, SEND, 30_000)
        agent.process.send_signal(signal.SIGCONT)
        agent.wait_for_log("warning: the kernel dropped")
        agent.stop()
    dropped_count = int(re.search(r"dropped ([\d,]+) more", agent.log)[1].replace(",", ""))
    assert 0 < sum(line["packets"] for line in agent.lines) == 30_000 - dropped_count


def test_deleted_interface_flushes_flows_and_stops_agent(flow_build, namespace_prefix):
    with start_agent(flow_build, "near", command_prefix=namespace_prefix) as agent:
        agent.wait_for_log("capturing on near")
        agent.process.send_signal(signal.SIGSTOP)  # so that the packets are still in the ring
        run_python(namespace_prefix, REPLAY, CAPTURES / "ssh/ssh-1.pcap")
        subprocess.run([*namespace_prefix, "ip", "link", "delete", "near"], check=True)
        agent.process.send_signal(signal.SIGCONT)
        agent.wait_for_exit(1)
    assert "the interface near no longer exists" in agent.log
    assert agent.lines


@pytest.mark.parametrize("fanout", [1, 3])
def test_two_directions_of_tap_join_in_time_order(
    session_build, namespace_prefix, tmp_path, capsys, fanout
):
    frames = []
    for index in range(60):  # only timestamps order datagrams, and each direction has its tunnel
        for turn in range(6):
            step, hosts = (-1) ** turn, (f"10.0.0.{index}", wire.SERVER)
            datagram = wire.build_udp(b"%d" % turn * (turn + 1), (40000, 9999)[::step])
            frame = wire.build_ethernet(wire.build_ip(datagram, *hosts[::step]))
            tunnel_hosts = wire.TUNNEL_HOSTS[0], f"203.0.113.{10 + turn % 2}"
            tunnelled_frame = wire.encapsulate_frame("vxlan", frame, hosts=tunnel_hosts)
            frames.append(tunnelled_frame if index % 2 else frame)
    (capture := tmp_path / "tap.pcap").write_bytes(wire.build_pcap(frames))
    arguments = session_build, "near", "near2", "--fanout", fanout
    with start_agent(*arguments, command_prefix=namespace_prefix) as agent:
        agent.wait_for_log("capturing on near, near2")
        run_python(namespace_prefix, REPLAY, capture, "far", "far2")
        agent.stop()
    assert sorted(line["id"] for line in agent.lines) == list(range(60))
    by_start = sorted(agent.lines, key=lambda line: int(line["source"].rpartition(".")[2]))
    lines = [line | {"id": index} for index, line in enumerate(by_start)]
    ignored_fields = ["file", "start", "end"]
    assert_matches_classify(capsys, lines, session_build, capture, ignored_fields=ignored_fields)


@wire.needs_tcpdump
@pytest.mark.parametrize("namespace_prefix", [False], ids=["root"], indirect=True)
@pytest.mark.parametrize("expression", ["udp dst port 1001", "vlan 5 and not dst port 1001"])
def test_kernel_filter_matches_tcpdump(flow_build, namespace_prefix, tmp_path, capsys, expression):
    frames = [
        wire.LINKS[name][1](wire.build_ip(wire.build_udp(bytes(900), (40000 + index, port))))
        for index, name in enumerate(["ethernet", "vlan", "qinq"])
        for port in (1000, 1001)
    ]
    (capture := tmp_path / "tagged.pcap").write_bytes(wire.build_pcap(frames))
    # In a file, the first expression would match only the untagged frame.
    command = [*namespace_prefix, "tcpdump", "--immediate-mode", "-w-", "-inear", expression]
    arguments = flow_build, "near", "--filter", expression
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tcpdump,
        start_agent(*arguments, command_prefix=namespace_prefix) as agent,
    ):
        try:
            assert b"listening" in tcpdump.stderr.readline()
            agent.wait_for_log("capturing on near")
            run_python(namespace_prefix, REPLAY, capture)
            agent.stop()
            tcpdump.terminate()
            output, _ = tcpdump.communicate(timeout=20)
        finally:
            tcpdump.kill()
    (expected_path := tmp_path / "tcpdump.pcap").write_bytes(output)
    ignored_fields = ["file", "start", "end"]
    assert_matches_classify(
        capsys, agent.lines, flow_build, expected_path, ignored_fields=ignored_fields
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([CAPTURES, CAPTURES / "ssh"], "several inputs must be distinct network interfaces"),
        ([CAPTURES, "--fanout", 2], "--fanout needs a network interface"),
    ],
)
def test_interface_options_are_refused_for_files(flow_build, capsys, arguments, expected):
    assert expected in get_cli_error(capsys, "edge", flow_build, *arguments)
