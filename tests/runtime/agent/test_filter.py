"""Compares `tcc edge --filter` on files and pipes with tcpdump."""

import subprocess

import pytest

from tcc.runtime.traffic import bpf
from tests.cli.harness import get_cli_error
from tests.data import CAPTURES
from tests.runtime.agent.harness import assert_matches_classify, run_edge, start_agent
from tests.runtime.traffic import wire


def build_datagrams(link_name):
    """Return a frame for each of 4 destination ports over IPv4 and IPv6."""
    return [
        wire.LINKS[link_name][1](wire.build_ip(wire.build_udp(b"data", (40000, port)), *hosts))
        for hosts in ((wire.CLIENT, wire.SERVER), (wire.CLIENT6, wire.SERVER6))
        for port in range(1000, 1004)
    ]


def filter_with_tcpdump(path, expression):
    command = ["tcpdump", "-r", "-", "-w", "-", expression]
    output_path = path.with_name("filtered.pcap")
    output_path.write_bytes(subprocess.check_output(command, input=path.read_bytes()))
    return output_path


@wire.needs_tcpdump
@pytest.mark.parametrize(
    ("link_names", "expression"),
    [
        (["ethernet", "vlan", "qinq"], "udp port 1001"),
        (["ethernet", "vlan", "qinq"], "vlan 5 and (port 1002 or vlan 6)"),
        (["raw"], "ip6 and not port 1000"),
        (["null"], "ip6"),
        (["sll2"], f"host {wire.SERVER} and portrange 1001-1002"),
        (["radiotap"], "type data and greater 80"),
    ],
)
def test_file_filter_matches_tcpdump(flow_build, tmp_path, capsys, link_names, expression):
    frames = [frame for name in link_names for frame in build_datagrams(name)]
    pcap = wire.build_pcap(list(enumerate(frames)), wire.LINKS[link_names[0]][0])
    (path := tmp_path / "all.pcap").write_bytes(pcap)
    lines, log = run_edge(capsys, flow_build, path, "--filter", expression)
    expected_path = filter_with_tcpdump(path, expression)
    assert_matches_classify(capsys, lines, flow_build, expected_path, ignored_fields=["file"])
    assert f"{len(frames)} packets; skipped {len(frames) - len(lines)} not matching --filter" in log


def test_piped_frames_are_filtered_by_their_own_link_type(flow_build):
    blocks = [wire.build_section_block(), *map(wire.build_interface_block, (1, 101))]
    for index, name in enumerate(["ethernet", "raw"]):
        frames = build_datagrams(name)
        blocks += [wire.build_packet_block(frame, index * 10**7, index) for frame in frames]
    with start_agent(flow_build, "-", "--filter", "ip and port 1003") as agent:
        agent.write_stdin(b"".join(blocks))
        agent.process.stdin.close()
        agent.wait_for_exit()
    assert [line["flow"] for line in agent.lines] == [
        f"udp {wire.CLIENT}:40000 > {wire.SERVER}:1003"
    ] * 2


def test_invalid_filter_is_reported(flow_build, tmp_path, capsys, monkeypatch):
    def get_filter_error(path, expression):
        return get_cli_error(capsys, "edge", flow_build, path, "--filter", expression)

    assert "--filter 'tcp prt 80' is invalid" in get_filter_error(CAPTURES / "ssh", "tcp prt 80")
    (raw_path := tmp_path / "raw.pcap").write_bytes(wire.build_pcap(build_datagrams("raw"), 101))
    assert "is invalid for link type 101" in get_filter_error(raw_path, "vlan")
    (table_path := tmp_path / "flows.csv").write_text("a,b\n1,2\n")
    assert "is not a capture" in get_filter_error(table_path, "tcp")
    monkeypatch.setattr(bpf, "_LIBRARY_NAMES", ())
    bpf.load_libpcap.cache_clear()
    assert "--filter needs libpcap" in get_filter_error(raw_path, "tcp")
