"""Tests the agent's Community IDs against tshark's, and its EVE records."""

import json
import struct
import subprocess
from datetime import datetime

import pytest

import tcc
from tests.cli.harness import create_traffic, get_cli_error, read_manifest, run_classify, run_cli
from tests.data import save_csv
from tests.runtime.agent.harness import assert_matches_classify, copy_with_threshold, run_edge
from tests.runtime.traffic import wire
from tests.runtime.traffic.wire import CLIENT, CLIENT6, SERVER, SERVER6

SEED = 123
EVE_NAMES = {
    "src_ip": "source",
    "src_port": "source_port",
    "dest_ip": "destination",
    "dest_port": "destination_port",
    "community_id": "community_id",
}


def build_icmp(protocol, message_type, code=0):
    return protocol, bytes([message_type, code]) + bytes(22)


@pytest.fixture
def capture(tmp_path):
    """Return a capture in which each packet is a flow of its own."""
    sctp = 132, struct.pack(">HH8x", 5000, 36412)
    segments = [wire.build_tcp(b"x"), wire.build_udp(b"x"), sctp]
    ipv4_segments = segments + [build_icmp(1, *pair) for pair in ((8, 0), (0, 0), (13, 0), (40, 3))]
    ipv6_segments = segments + [build_icmp(58, *pair) for pair in ((128, 0), (136, 0), (200, 3))]
    frames = [
        wire.build_ethernet(wire.build_ip(segment, *hosts))
        for (first, second), group in (
            ((CLIENT, SERVER), ipv4_segments),
            ((CLIENT6, SERVER6), ipv6_segments),
        )
        for hosts in ((first, second), (second, first), (first, first))
        for segment in group
    ]
    (path := tmp_path / "flows.pcap").write_bytes(
        wire.build_pcap([(10 * index, frame) for index, frame in enumerate(frames)])
    )
    return path


def run_eve(capsys, *arguments):
    lines = run_cli(capsys, "edge", *arguments, "--format", "eve").out.splitlines()
    return sorted(map(json.loads, lines), key=lambda record: record["tcc"]["id"])


@wire.needs_tshark
def test_community_ids_match_tshark(flow_build, capture, capsys):
    options = "--enable-protocol", "communityid", "-o", f"communityid.seed:{SEED}"
    command = ["tshark", "-n", "-r", capture, *options, "-Tfields", "-ecommunityid"]
    expected_ids = subprocess.run(command, capture_output=True, text=True).stdout.split()
    arguments = flow_build, capture, "--community-id-seed", SEED
    lines, _ = run_edge(capsys, *arguments)
    assert [line["community_id"] for line in lines] == expected_ids
    assert_matches_classify(capsys, lines, *arguments)
    frame = tcc.classify(flow_build, capture).to_frame(community_id_seed=SEED)
    assert frame["community_id"].to_list() == expected_ids


def test_tunnelled_session_has_the_inner_id(session_build, tmp_path, capsys):
    frames = [wire.encapsulate_frame("vxlan", request := wire.build_request(b"hello")), request]
    (capture := tmp_path / "tunnel.pcap").write_bytes(wire.build_pcap(frames))
    (tunnelled, plain), _ = run_edge(capsys, session_build, capture)
    assert tunnelled["community_id"] == plain["community_id"] is not None


@pytest.mark.parametrize("command", ["edge", "classify"])
def test_seed_must_fit_16_bits(command, flow_build, capture, capsys):
    with pytest.raises(SystemExit):
        get_cli_error(capsys, command, flow_build, capture, "--community-id-seed", 65536)
    assert "65535" in capsys.readouterr().err


def test_eve_records_have_the_verdicts_and_alerts(flow_build, capture, tmp_path, capsys):
    build, alerts_path = copy_with_threshold(flow_build, tmp_path, 0), tmp_path / "alerts.json"
    lines = run_classify(capsys, build, capture)
    name = lines[0]["class"]
    records = run_eve(capsys, build, capture, "--alert", name, "--alerts", alerts_path)
    assert len({record["flow_id"] for record in records}) == len(lines)
    for record, line in zip(records, lines, strict=True):
        assert record["event_type"] == ("alert" if line["class"] == name else "flow")
        assert ("alert" in record) == record["flow"]["alerted"] == (line["class"] == name)
        assert datetime.fromisoformat(record["flow"]["start"]).timestamp() == line["start"]
        assert record["timestamp"] == record["flow"]["end"]
        assert record["tcc"]["class"] == line["class"]
        assert ("src_port" in record) != ("icmp_type" in record)
        if record["proto"] == "SCTP":
            line |= {"source_port": 5000, "destination_port": 36412}
        assert all(record.get(key, 0) == line[name] for key, name in EVE_NAMES.items())
    assert {record["proto"] for record in records} == {"TCP", "UDP", "SCTP", "ICMP", "IPv6-ICMP"}
    assert (records[6]["icmp_type"], records[6]["icmp_code"]) == (40, 3)
    alert = records[0]["alert"]
    assert 1_000_000 <= alert.pop("signature_id") < 2_000_000
    assert alert == {
        "action": "allowed",
        "gid": 1,
        "rev": 1,
        "signature": f"tcc class {name}",
        "category": "Potentially Bad Traffic",
        "severity": 2,
    }
    alert_ids = {json.loads(line)["flow_id"] for line in alerts_path.read_text().splitlines()}
    assert alert_ids == {record["flow_id"] for record in records if "alert" in record}


def test_eve_records_of_a_table_have_no_endpoints(three_tier_build, tmp_path, capsys):
    table = save_csv(create_traffic(50), tmp_path / "flows.csv")
    name = read_manifest(three_tier_build)["classes"][0]
    records = run_eve(capsys, three_tier_build, table, "--alert", name)
    keys = "timestamp", "flow_id", "event_type"
    assert set(map(tuple, records)) == {(*keys, "tcc"), (*keys, "alert", "tcc")}
