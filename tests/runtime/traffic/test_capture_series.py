import pytest

from tcc.runtime.traffic.discovery import collect_captures
from tcc.runtime.traffic.options import FlowOptions, SessionOptions
from tcc.runtime.traffic.read import count_samples, read_captures
from tests.compressors import COMPRESSORS
from tests.runtime.traffic import wire
from tests.runtime.traffic.network import find_captures
from tests.runtime.traffic.wire import get_unpadded_samples


def write_series(directory, names, pause_s=0.001):
    """Write captures in which one connection spans all files, and a second is in the last."""
    tcp, time_s = wire.Connection(), 0
    for index, name in enumerate(names):
        frames = tcp.open() if index == 0 else []
        frames += [tcp.send(bytes([ord("a") + index])), tcp.reply()]
        if index == len(names) - 1:
            frames.append(wire.Connection(port=7).send(b"last"))
        data = wire.build_pcap(
            [(time_s + number / 1000, frame) for number, frame in enumerate(frames)]
        )
        time_s += (len(frames) - 1) / 1000 + pause_s
        (directory / name).write_bytes(COMPRESSORS.get((directory / name).suffix, bytes)(data))


def read_texts(directory):
    paths = find_captures(directory)
    extractions = zip(paths, read_captures(paths, SessionOptions()), strict=True)
    return {
        path.name: get_unpadded_samples(extraction)
        for path, extraction in extractions
        if len(extraction.samples)
    }


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["x.pcap", *(f"x.pcap{number}" for number in range(1, 12))], id="tcpdump -C"),
        pytest.param(["x.pcap2", "x.pcap0", "x.pcap1"], id="tcpdump -W, after wrapping"),
        pytest.param(["x.pcap.gz", "x.pcap1.zst", "x.pcap2"], id="tcpdump -z"),
        pytest.param(["cap20240131_2359.pcap", "cap20240201_0000.pcap"], id="tcpdump -G"),
        pytest.param([f"x_0000{n}_20240131120000.pcapng" for n in (1, 2)], id="dumpcap"),
        pytest.param(["log.pcap.1700000000", "log.pcap.1700000060"], id="suricata"),
        pytest.param(["x", "x1", "x2"], id="no extension"),
    ],
)
def test_session_spans_rotated_files_and_belongs_to_first(tmp_path, names):
    write_series(tmp_path, names)
    expected = {names[0]: [b"abcdefghijkl"[: len(names)]], names[-1]: [b"last"]}
    assert read_texts(tmp_path) == expected
    counts = count_samples(find_captures(tmp_path), FlowOptions())
    assert sum(count for count, _ in counts) == 2


def test_rotation_suffix_continues_series_after_long_pause(tmp_path):
    write_series(tmp_path, ["x.pcap", "x.pcap1"], pause_s=60)
    assert read_texts(tmp_path)["x.pcap"] == [b"ab"]


@pytest.mark.parametrize(
    ("names", "pause_s"),
    [(["web-1.pcap", "web-2.pcap"], 60), (["web-1.pcap", "web-2.pcap"], -0.004), (["a", "b"], 0)],
    ids=["long pause", "overlap", "other names"],
)
def test_separate_captures_share_no_session(tmp_path, names, pause_s):
    write_series(tmp_path, names, pause_s)
    assert read_texts(tmp_path) == {names[0]: [b"a"], names[1]: [b"b", b"last"]}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_find_captures_includes_compressed_files(tmp_path, suffix):
    write_series(tmp_path, [f"x.pcap{suffix}"])
    assert read_texts(tmp_path) == {f"x.pcap{suffix}": [b"a", b"last"]}


def test_collect_captures_warns_about_each_skipped_file(tmp_path):
    write_series(tmp_path, ["x.pcap", ".hidden.pcap"])
    (tmp_path / "more.7z").write_bytes(b"7z\xbc\xaf\x27\x1c")
    assert sorted(collect_captures([tmp_path]).warnings) == [
        f"{tmp_path}/.hidden.pcap is hidden: not read",
        f"{tmp_path}/more.7z is not a capture: not read",
    ]


def test_timestamped_names_continue_series_after_idle_period(tmp_path):
    write_series(tmp_path, ["x-120000.pcap", "x-120100.pcap"], pause_s=50)
    assert read_texts(tmp_path)["x-120000.pcap"] == [b"ab"]


@pytest.mark.parametrize(
    "patterns",
    [
        ["eth{}.pcap", "eth{}.pcap1"],
        ["eth{}-20240131T1200.pcap", "eth{}-20240131T1201.pcap"],
        ["log.pcap.{}.1700000000", "log.pcap.{}.1700000060"],
    ],
)
def test_each_interface_forms_separate_series(tmp_path, patterns):
    for interface in range(2):
        write_series(tmp_path, [pattern.format(interface) for pattern in patterns])
    assert sorted(read_texts(tmp_path).values()) == [[b"ab"]] * 2 + [[b"last"]] * 2
