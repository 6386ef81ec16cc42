"""Measures the edge agent on packets beside nDPI, on one core, in a build's lightweight runtime."""

import os
import shutil
import struct
import subprocess
import time
from functools import cache
from statistics import median

import numpy as np

from tcc.runtime.traffic.capture import Capture, is_capture
from tcc.runtime.traffic.frames import ETHERNET
from tcc.runtime.traffic.headers import TCP, UDP
from tests.results.formatting import format_duration, format_memory, format_ratio
from tests.results.live_rate import find_lossless_rate
from tests.results.runs import WORK_DIRECTORY, run_build
from tests.results.sources import MissingInputError, require_shared_path

PACKET_COUNT, FLOOD_CONNECTION_COUNT, RUN_COUNT = 3_000_000, 1_000_000, 3
SCAN_CONNECTION_COUNT, MAX_CAPTURE_SECONDS = 100_000, 3600
PAUSE_SECONDS = 200  # between copies, so that every conversation times out
CAPTURE_SOURCES = {
    "All": ("captures", "iot-devices", "mobile-apps", "ustc"),
    "IoT devices": ("iot-devices",),
    "Tinba": ("ustc/Tinba.pcap",),
}
FILE_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 262_144, ETHERNET)
START_SECONDS = 1_500_000_000
CORE = str(min(os.sched_getaffinity(0)))


def compare_with_ndpi():
    if not shutil.which("ndpiReader"):
        raise MissingInputError("ndpiReader is missing: on Debian, install libndpi-bin")
    columns = "Events", "`ndpiReader -q`", "File", "Faster", "Pipe", "Faster", "First verdict"
    rows = [["Build", "Capture", *columns, "Peak memory"]]
    sources = {title: _list_captures(names) for title, names in CAPTURE_SOURCES.items()}
    sources["Scan"] = [_write_flood(TCP, SCAN_CONNECTION_COUNT)]
    for title, paths in sources.items():
        capture = _write_shifted_copies(paths)
        for name, build in install_builds().items():
            commands = (
                (["ndpiReader", "-q", "-i", capture], None),
                (_build_edge_command(build, capture), None),
                (_build_edge_command(build, "-"), capture),
            )
            runs = [[_time_command(*item) for item in commands] for _ in range(RUN_COUNT)]
            (peer_seconds, _), *agent_runs = np.median(runs, axis=0)
            event_count = _count_verdicts(build, capture)
            cells = [f"`{name}`", title, f"{event_count:,}", format_duration(peer_seconds)]
            for seconds, _ in agent_runs:
                cells += format_duration(seconds), format_ratio(peer_seconds, seconds)
            cells.append(
                format_duration(_time_first_verdict(commands[1][0])) if event_count else ""
            )
            rows.append([*cells, format_memory(max(peak_bytes for _, peak_bytes in agent_runs))])
    return rows


def measure_floods():
    rows = [["Build", "A million connections", "Time", "Evicted", "Peak memory"]]
    for title, protocol in ("TCP SYNs", TCP), ("UDP datagrams of 12 B", UDP):
        capture = _write_flood(protocol)
        for name, build in install_builds().items():
            seconds, peak_bytes = _time_command(_build_edge_command(build, capture), None)
            evicted_count = _count_verdicts(build, capture, b'"incomplete":true')
            cells = format_duration(seconds), f"{evicted_count:,}", format_memory(peak_bytes)
            rows.append([f"`{name}`", title, *cells])
    return rows


def measure_live_rates():
    rows = [["Build", "Traffic", "Packets/s", "Mbit/s", "Limited by"]]
    for title, write_capture in (
        ("IoT devices", lambda: _write_shifted_copies(_list_captures(["iot-devices"]), 1)),
        ("TCP SYNs", lambda: _write_flood(TCP)),
    ):
        capture = write_capture()
        for name, build in install_builds().items():
            trial = find_lossless_rate(["sh", build / "run.sh", "edge"], capture)
            rates = round(trial.packets_per_second, -3), trial.megabits_per_second
            limit = "tcpreplay" if trial.is_top_speed else "The agent"
            rows.append([f"`{name}`", title, *(f"{rate:,.0f}" for rate in rates), limit])
    return rows


@cache
def install_builds():
    """Build `encrypted-apps` and a flow cascade, and install their runtimes."""
    builds = {}
    for spec, target, data in (
        ("encrypted-apps", "server", "data/mobile-apps/train"),
        ("flow-cascade", "edge-cloud", "data/iot-devices"),
    ):
        run_build(f"sensor-{spec}", spec, "--target", target, "--data", require_shared_path(data))
        builds[spec] = WORK_DIRECTORY / f"sensor-{spec}"
        subprocess.run(["sh", builds[spec] / "run.sh", "install"], check=True)
    return builds


def _time_first_verdict(command):
    def time_run():
        start = time.perf_counter()
        with subprocess.Popen(["taskset", "-c", CORE, *command], stdout=subprocess.PIPE) as process:
            assert process.stdout.readline()
            seconds = time.perf_counter() - start
            process.kill()
        return seconds

    return median(time_run() for _ in range(5))


def _build_edge_command(build, data):
    return ["sh", build / "run.sh", "edge", data]


def _time_command(command, piped_path):
    """Return the wall time and peak RSS of `command`. `cat` shares its core."""
    usage_path, pinning = WORK_DIRECTORY / "usage", ["taskset", "-c", CORE]
    timed_command = [*pinning, "time", "-f", "%M", "-o", usage_path, *command]
    start = time.perf_counter()
    with subprocess.Popen(
        [*pinning, "cat", piped_path or os.devnull], stdout=subprocess.PIPE
    ) as cat:
        subprocess.run(timed_command, stdin=cat.stdout, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start, int(usage_path.read_text()) * 1024


def _count_verdicts(build, capture, marker=b""):
    with subprocess.Popen(_build_edge_command(build, capture), stdout=subprocess.PIPE) as process:
        return sum(marker in line for line in process.stdout)


def _read_frames(path):
    """Return the (microseconds from the start, bytes, wire size) of a capture's Ethernet frames."""
    frames = [
        (time_ns // 1000, bytes(batch.data[start:end]), wire_bytes)
        for batch in Capture(path)
        for start, end, wire_bytes, time_ns, link in batch.records.tolist()
        if link == ETHERNET and end - start >= 14
    ]
    shifted = ((microseconds - frames[0][0], *rest) for microseconds, *rest in frames)
    return [frame for frame in shifted if 0 <= frame[0] < MAX_CAPTURE_SECONDS * 1e6]


def _list_captures(names):
    roots = [require_shared_path(f"data/{name}") for name in names]
    return [path for root in roots for path in (root, *sorted(root.rglob("*"))) if is_capture(path)]


def _write_shifted_copies(paths, packet_count=PACKET_COUNT):
    """Merge the captures at `paths` from a common start, and repeat them to `packet_count`."""
    frames = [frame for path in paths for frame in _read_frames(path)]
    frames.sort(key=lambda frame: frame[0])
    records = [
        struct.pack("<4I", 0, microseconds % 10**6, len(data), wire_bytes) + data
        for microseconds, data, wire_bytes in frames
    ]
    copy = np.frombuffer(bytearray().join(records), np.uint8)
    second_bytes = np.cumsum([0, *map(len, records[:-1])])[:, None] + np.arange(4)
    seconds = np.array([frame[0] // 10**6 for frame in frames])
    with (path := WORK_DIRECTORY / "sensor.pcap").open("wb") as file:
        file.write(FILE_HEADER)
        for index in range(-(-packet_count // len(frames))):
            shifted = seconds + START_SECONDS + index * (seconds[-1] + PAUSE_SECONDS)
            copy[second_bytes] = shifted.astype("<u4").view(np.uint8).reshape(-1, 4)
            file.write(copy)
    return path


def _write_flood(protocol, count=FLOOD_CONNECTION_COUNT):
    """Write one packet from each of `count` random addresses, a microsecond apart."""
    transport = "00000000 00000000 5002 ffff 0000 0000" if protocol == TCP else "0014"
    frame = bytes.fromhex(f"{'02' * 12} 0800 4500 0028 0000 0000 40{protocol:02x} 0000 00000000")
    frame += bytes([192, 0, 2, 1]) + bytes.fromhex(f"c350 0017 {transport}").ljust(20, b"\1")
    header = struct.pack("<4I", START_SECONDS, 0, len(frame), len(frame))
    records = np.tile(np.frombuffer(header + frame, np.uint8), (count, 1))
    sources = np.random.default_rng(0).choice(1 << 32, count, replace=False)
    fields = [(4, np.arange(count)), (len(header) + 26, sources)]
    fields += [(records.shape[1] - 4, sources)] if protocol == UDP else []  # distinct payloads
    for offset, values in fields:
        records[:, offset : offset + 4] = values.astype("<u4").view(np.uint8).reshape(-1, 4)
    (path := WORK_DIRECTORY / "flood.pcap").write_bytes(FILE_HEADER + records.tobytes())
    return path
