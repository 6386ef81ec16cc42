"""Compares session extraction with a dpkt loop, and sequence and flow extraction with NFStream.

TCC_BENCH_CAPTURE_MB sets the size of the generated capture (1000), or TCC_BENCH_CAPTURE names an
Ethernet pcap to use instead. NFStream comes with the `bench` extra.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import dpkt
import pytest

from tcc.runtime.traffic import jit
from tcc.runtime.traffic.options import SequenceOptions, SessionOptions
from tcc.runtime.traffic.read import (
    count_samples,
    read_captures,
    read_flows,
    read_sequences,
    read_sessions,
)
from tcc.runtime.traffic.sequences import decode_sizes
from tests.runtime.traffic import network, synthetic

DPKT_EQUIVALENT_OPTIONS = SessionOptions(keep_housekeeping=True, timeout_s=None)


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    jit.request_compilation()
    if capture_path := os.environ.get("TCC_BENCH_CAPTURE"):
        yield Path(capture_path)
        return
    path = tmp_path_factory.mktemp("traffic") / "mixed.pcap"
    synthetic.write_mixed_capture(path, float(os.environ.get("TCC_BENCH_CAPTURE_MB", 1000)) * 1e6)
    yield path
    path.unlink()


@pytest.fixture
def measure_reader(benchmark, capture):
    """A function that benchmarks `read`, after warming the page cache and Numba's cache."""

    def run_benchmark(read, rounds):
        ((_, counters),) = count_samples([capture], DPKT_EQUIVALENT_OPTIONS)
        start_cpu_seconds, start_seconds = sum(os.times()[:4]), time.perf_counter()
        result = benchmark.pedantic(read, rounds=rounds)
        benchmark.extra_info["packets_per_s"] = (
            counters.packet_count * rounds / (time.perf_counter() - start_seconds)
        )
        benchmark.extra_info["cpu_s"] = (sum(os.times()[:4]) - start_cpu_seconds) / rounds
        return result

    return run_benchmark


def read_sessions_with_dpkt(path, length=784):
    sessions = {}
    with path.open("rb") as file:
        for _, frame in dpkt.pcap.Reader(file):
            ip = dpkt.ethernet.Ethernet(frame).data
            segment = getattr(ip, "data", None)
            if isinstance(segment, dpkt.tcp.TCP | dpkt.udp.UDP) and segment.data:
                endpoints = sorted([(ip.src, segment.sport), (ip.dst, segment.dport)])
                sample = sessions.setdefault((ip.p, *endpoints), bytearray())
                sample += segment.data[: length - len(sample)]
    return [sample.ljust(length, b"\0") for sample in sessions.values()]


@pytest.mark.benchmark(group="sessions")
def test_tcc_reads_sessions(measure_reader, capture):
    assert len(
        measure_reader(lambda: read_sessions(capture, DPKT_EQUIVALENT_OPTIONS), rounds=3).samples
    )


@pytest.mark.benchmark(group="sessions")
def test_extract_command_reads_sessions(measure_reader, capture, tmp_path):
    command = [sys.executable, "-m", "tcc", "extract", capture, "--out", tmp_path / "out.npz"]
    measure_reader(lambda: subprocess.run(command, capture_output=True, check=True), rounds=3)
    (tmp_path / "out.npz").unlink()


@pytest.mark.benchmark(group="sessions")
def test_dpkt_reads_sessions(measure_reader, capture):
    dpkt_samples = measure_reader(lambda: read_sessions_with_dpkt(capture), rounds=1)
    assert (
        b"".join(dpkt_samples) == read_sessions(capture, DPKT_EQUIVALENT_OPTIONS).samples.tobytes()
    )


@pytest.mark.benchmark(group="flows")
def test_tcc_reads_flows(measure_reader, capture):
    assert len(measure_reader(lambda: read_flows(capture), rounds=3).samples)


@pytest.mark.benchmark(group="flows")
def test_nfstream_reads_flows(measure_reader, capture):
    """Benchmark NFStream with statistics, and without protocol dissection, which tcc lacks."""
    nfstream = pytest.importorskip("nfstream")
    settings = {"statistical_analysis": True, "n_dissections": 0, "decode_tunnels": False}
    flows = nfstream.NFStreamer(str(capture), active_timeout=15, idle_timeout=15, **settings)
    flow_count = measure_reader(lambda: sum(1 for _ in flows), rounds=1)
    assert flow_count == pytest.approx(len(read_flows(capture).samples), rel=0.02)


@pytest.mark.benchmark(group="packet sequences")
def test_tcc_reads_sequences(measure_reader, capture):
    options = SequenceOptions(gaps=True, keep_housekeeping=True)
    assert len(measure_reader(lambda: read_sequences(capture, options), rounds=3).samples)


@pytest.mark.benchmark(group="packet sequences")
def test_nfstream_reads_sequences(measure_reader, capture):
    """Benchmark NFStream's SPLT analysis of payload sizes, with no statistics or dissection."""
    flows = create_splt_streamer(capture, packet_count=16)
    assert measure_reader(lambda: sum(1 for _ in flows), rounds=1)


@pytest.mark.benchmark(group="packet sequences of small captures")
def test_sequences_equal_nfstream_splt(benchmark, shared, tmp_path):
    """NFStream keeps retransmissions and the order of arrival, so a few sequences differ."""
    paths, results = network.find_captures(shared / "data/mobile-apps/test")[::9], []
    extractions = benchmark.pedantic(lambda: list(map(read_sequences, paths)))
    for path, sequences in zip(paths, extractions, strict=True):
        ports = sequences.events["source_port"].tolist()
        sizes = dict(zip(ports, decode_sizes(sequences.samples).tolist(), strict=True))
        plain_path = network.write_capture(tmp_path / "plain.pcap", network.load_capture(path))
        for flow in create_splt_streamer(plain_path, packet_count=100):
            packets = zip(flow.splt_ps, flow.splt_direction, strict=True)
            expected = [size * (1 - 2 * side) for size, side in packets if size > 0]
            results.append(sizes[flow.src_port] == (expected + [0] * 16)[:16])
    assert sum(results) > 0.85 * len(results)


def create_splt_streamer(path, packet_count):
    settings = {"n_dissections": 0, "decode_tunnels": False, "accounting_mode": 3}
    return pytest.importorskip("nfstream").NFStreamer(
        str(path), splt_analysis=packet_count, **settings
    )


@pytest.fixture(scope="module")
def capture_paths(tmp_path_factory):
    path = tmp_path_factory.mktemp("traffic") / "part.pcap"
    synthetic.write_mixed_capture(path, 50e6)
    yield [path] * 40
    path.unlink()


@pytest.mark.benchmark(group="sessions of 40 files")
def test_tcc_reads_files_in_parallel(benchmark, capture_paths):
    def count_sessions():
        return sum(
            len(extraction.events) for extraction in read_captures(capture_paths, SessionOptions())
        )

    assert benchmark.pedantic(count_sessions, rounds=3, warmup_rounds=1)


@pytest.mark.benchmark(group="sessions of 40 files")
def test_tcc_reads_files_sequentially(benchmark, capture_paths):
    def count_sessions():
        return sum(len(read_sessions(path).events) for path in capture_paths)

    assert benchmark.pedantic(count_sessions, rounds=3, warmup_rounds=1)
