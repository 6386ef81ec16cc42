import threading
import tracemalloc

import pytest

from tcc.runtime.traffic import jit, read
from tcc.runtime.traffic.options import FlowOptions, SessionOptions
from tcc.runtime.traffic.read import count_samples, read_captures, read_sessions
from tests.runtime.traffic import synthetic, wire


def measure_peak_memory(path, options):
    """Return the number of samples in `path`, and the peak bytes allocated to count them."""
    tracemalloc.start()
    try:
        ((count, _),) = count_samples([path], options)
        return count, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def compiled_kernels(write_capture):
    """Compile the kernels in advance, to exclude compilation from the measurement."""
    jit.request_compilation()
    read_sessions(write_capture(wire.build_pcap([wire.build_request(b"x")])))


@pytest.mark.usefixtures("compiled_kernels")
@pytest.mark.parametrize("options", [SessionOptions(timeout_s=0.2), FlowOptions(window_s=0.2)])
def test_peak_memory_is_independent_of_file_size(tmp_path, options):
    peaks = []
    for size in (25e6, 100e6):
        synthetic.write_mixed_capture(tmp_path / "mixed", size)
        peaks.append(measure_peak_memory(tmp_path / "mixed", options)[1])
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.usefixtures("compiled_kernels")
@pytest.mark.parametrize("options", [SessionOptions(), FlowOptions()])
def test_million_open_flows_fit_in_600_mb(tmp_path, options):
    synthetic.write_scan_capture(tmp_path / "scan", 1_000_000)
    count, peak_bytes = measure_peak_memory(tmp_path / "scan", options)
    assert count == 1_000_000
    assert peak_bytes < 600e6


def test_read_captures_yields_sessions_per_file_in_order(write_capture):
    paths = [
        write_capture(wire.build_pcap([wire.build_request(bytes([number]))] * (30 - number)))
        for number in range(1, 20)
    ]
    extractions = read_captures(paths, SessionOptions(length=1))
    assert [extraction.samples.tolist() for extraction in extractions] == [
        [[number]] for number in range(1, 20)
    ]


def test_read_captures_reads_files_concurrently(write_capture, monkeypatch):
    barrier, create_table = threading.Barrier(2, timeout=30), read.create_table
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(
        read, "create_table", lambda *arguments: (barrier.wait(), create_table(*arguments))[1]
    )
    paths = [write_capture(wire.build_pcap([wire.build_request(b"x")]))] * 2
    assert len(list(read_captures(paths, SessionOptions()))) == 2


def test_read_sessions_skips_runt_frame_and_dns_of_real_capture(shared):
    sessions = read_sessions(shared / "data/ustc/Tinba.pcap")
    assert sessions.tally.skip_counts["cut short inside the headers"] == 1
    assert sessions.tally.skip_counts["housekeeping (DNS, DHCP, NTP and the like)"] > 20_000
    assert 53 not in {*sessions.events["source_port"], *sessions.events["destination_port"]}
