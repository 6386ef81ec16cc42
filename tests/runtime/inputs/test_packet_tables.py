"""Tests that every layout of packet lists gives the rows that the extractor gives."""

import struct
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest
from attrs import evolve

from tcc.runtime.errors import TccError
from tcc.runtime.inputs import packet_lists
from tcc.runtime.inputs.columns import NumberColumn
from tcc.runtime.inputs.encoding import encode_batch, read_inputs
from tcc.runtime.inputs.in_memory import convert_events
from tcc.runtime.inputs.packet_export import write_sequences_csv
from tcc.runtime.inputs.packet_sequences import PacketFeatures
from tcc.runtime.inputs.session_bytes import SessionFeatures
from tcc.runtime.inputs.shards import NO_PAYLOAD, TRUNCATED_LIST
from tcc.runtime.inputs.table_columns import TableFeatures
from tcc.runtime.traffic.export import save_extractions
from tcc.runtime.traffic.options import SequenceOptions, SessionOptions
from tcc.runtime.traffic.read import read_capture
from tcc.runtime.traffic.sequences import decode_sizes, split_rows
from tests import sequences
from tests.data import CAPTURES
from tests.runtime.traffic import wire
from tests.sequences import convert_to_nfstream, convert_to_ppi, pad_list, save_table

COUNT = 8
SIZES = PacketFeatures(options=SequenceOptions(count=COUNT))
TIMED = PacketFeatures(options=SequenceOptions(count=COUNT, gaps=True))
TABLE = sequences.create_sequence_table()
SIGNED_SIZES = sequences.list_signed_sizes(TABLE)
HTTP_CAPTURE = min((CAPTURES / "http").iterdir())
# NFStream forks, which can deadlock in a process that has loaded JAX.
NFSTREAM_SCRIPT = """
import nfstream, sys
for mode in range(4):
    settings = {"accounting_mode": mode, "splt_analysis": 40, "n_meters": 1, "n_dissections": 0}
    nfstream.NFStreamer(sys.argv[1], **settings).to_csv(f"{mode}.csv")
"""


def format_row(row, separator):
    return {name: separator.join(map(str, row[name])) for name in ("sizes", "directions", "gaps")}


def convert_to_datazoo(row):
    return np.array(list(map(pad_list, convert_to_ppi(row))), np.float32)


LAYOUTS = {
    "lists.parquet": dict,
    "lists.jsonl": dict,
    "lists.json": dict,
    "lists.csv": lambda row: {name: str(cell) for name, cell in row.items()},
    "only-lists.csv": lambda row: {name: str(row[name]) for name in TABLE.columns[2:]},
    "commas.csv": lambda row: {"time": row["time"], **format_row(row, ",")},
    "spaces.csv": lambda row: {"time": row["time"], **format_row(row, " ")},
    "signed.parquet": lambda row: {
        "Packet Sizes": np.multiply(row["sizes"], row["directions"]).tolist(),
        "gaps": row["gaps"],
    },
    "cesnet.csv": lambda row: {"PPI": str(convert_to_ppi(row)), "APP": row["label"]},
    "cesnet-quic.parquet": lambda row: {"PPI": convert_to_ppi(row)[:3]},
    "datazoo.csv": lambda row: {"PPI": str(convert_to_datazoo(row)), "BYTES": 1},
    "columns.csv": sequences.convert_to_columns,
    "ipfixprobe.csv": sequences.convert_to_ipfixprobe,
    "nfstream.csv": convert_to_nfstream,
}


def read_batch(features, path):
    (batch,) = read_inputs(features, path)
    return batch


def encode_events(features, events):
    return encode_batch(features, convert_events(events, features))


def assert_matches_table(inputs, options):
    size_codes, gap_levels, _ = split_rows(inputs, options)
    assert decode_sizes(size_codes).tolist() == [pad_list(row, COUNT) for row in SIGNED_SIZES]
    if options.gaps:  # a level below 32 is the gap in milliseconds
        expected = [pad_list(convert_to_ppi(row)[0], COUNT) for row in TABLE.to_dicts()]
        assert gap_levels.tolist() == expected


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_gives_sizes_and_gaps(tmp_path, monkeypatch, name):
    monkeypatch.setattr(packet_lists, "_CHUNK_ROWS", 25)
    batch = read_batch(
        TIMED, save_table(list(map(LAYOUTS[name], TABLE.to_dicts())), tmp_path / name)
    )
    assert_matches_table(batch.inputs, TIMED.options)
    assert not batch.damage.any()


def test_events_in_memory_give_sizes_and_gaps():
    matrices = list(map(convert_to_datazoo, TABLE.to_dicts()))
    tables = TABLE, TABLE.to_dict(as_series=False), {"PPI": matrices}, {"PPI": np.array(matrices)}
    for events in (*tables, encode_events(TIMED, TABLE).inputs):
        assert_matches_table(encode_events(TIMED, events).inputs, TIMED.options)
    for events in (SIGNED_SIZES, np.array(list(map(pad_list, SIGNED_SIZES)))):
        assert_matches_table(encode_events(SIZES, events).inputs, SIZES.options)
    assert decode_sizes(encode_events(SIZES, [517, -90]).inputs)[:, :3].tolist() == [[517, -90, 0]]
    assert encode_events(SIZES, []).inputs.shape == (0, SIZES.input_length)


def test_pandas_frame_gives_sizes_and_gaps():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(TABLE.to_dict(as_series=False))
    for events in (frame, frame.map(np.array), frame.map(str)):
        assert_matches_table(encode_events(TIMED, events).inputs, TIMED.options)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ({"sizes": [[9], [5, 6]], "directions": [[1], [1]]}, "row 2: .* 2 sizes but 1 directions"),
        ({"sizes": [[5, None]]}, "row 1: .* not a number"),
        ({"sizes": ["[5, six]"]}, "not a number"),
        ({"sizes": ["[5,, 6]"]}, "not a number"),
        ({"sizes": [[5, 0.25]]}, "unscaled integers .* got 0.25"),
        ({"sizes": [[5, 1e30]]}, "got 1e\\+30"),
        ({"sizes": [[5, 6]], "directions": [[1, 0]]}, r"1 \(from the client\) or -1 .* got 0"),
        ({"sizes": [[5, -6]], "directions": [[1, 1]]}, "positive from the client, got -6"),
        ({"splt_ps": [[5]]}, "no column of directions"),
        ({"PPI": [[5, 6]]}, "lists of lists"),
        ({"duration": [1.5]}, "no packet sequences"),
        (b"GET /", "got bytes"),
    ],
)
def test_invalid_lists_raise_error(events, message):
    with pytest.raises(TccError, match=message):
        encode_events(SIZES, events)


@pytest.mark.parametrize(
    ("options", "message"), [({"gaps": True}, "reads gaps"), ({"length": 9}, "9 payload bytes")]
)
def test_missing_input_raises_error(options, message):
    with pytest.raises(TccError, match=message):
        encode_events(PacketFeatures(options=SequenceOptions(**options)), SIGNED_SIZES)


def test_empty_and_truncated_lists_are_incomplete():
    batch = encode_events(SIZES, {"sizes": [[0, 5, 0, -6], [], None, [0]]})
    assert batch.damage.tolist() == [0, NO_PAYLOAD, NO_PAYLOAD, NO_PAYLOAD]
    assert decode_sizes(batch.inputs)[0, :3].tolist() == [5, -6, 0]
    frame = pl.DataFrame([convert_to_nfstream(row, length=10) for row in TABLE.to_dicts()])
    is_truncated = encode_events(SIZES, frame).damage == TRUNCATED_LIST
    assert is_truncated.tolist() == [len(row) > 5 for row in SIGNED_SIZES]


@pytest.mark.parametrize(
    ("segment_size", "sizes"),
    [(1370, [517, -2740, 80]), (1440, [-1440, -4096, 9]), (1448, [200, -3000, 8192, 7])],
)
def test_merged_segments_are_split_as_in_capture(tmp_path, segment_size, sizes):
    option = struct.pack(">BBH", 2, 4, segment_size)
    connection = wire.Connection(starts=(1001, 5001))
    frames = [
        wire.build_request(flags=wire.SYN, sequence=1000, ack=0, options=option),
        wire.build_reply(flags=wire.SYN | wire.ACK, sequence=5000, ack=1001, options=option),
        *((connection.send if size > 0 else connection.reply)(b"x" * abs(size)) for size in sizes),
    ]
    (path := tmp_path / "merged.pcap").write_bytes(wire.build_pcap(frames))
    batch = encode_events(TIMED, {"sizes": [sizes], "gaps": [[0.001] * len(sizes)]})
    assert batch.inputs.tolist() == read_batch(TIMED, path).inputs.tolist()
    assert np.count_nonzero(decode_sizes(batch.inputs[:, : 2 * COUNT])) > len(sizes)
    assert "offloading merged" in batch.warnings[0]


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_larger_extract_gives_rows_of_capture(tmp_path, suffix):
    saved = SequenceOptions(count=12, length=400, gaps=True)
    extractions = {HTTP_CAPTURE: read_capture(HTTP_CAPTURE, saved)}
    path = tmp_path / f"extract{suffix}"
    if suffix == ".csv":
        write_sequences_csv(path, extractions, saved)
    else:
        save_extractions(path, extractions, {}, saved)
    for options in (saved, SequenceOptions(count=1, length=300, mask_server_name=True)):
        features = PacketFeatures(options=options)
        expected = read_batch(features, HTTP_CAPTURE).inputs
        np.testing.assert_array_equal(read_batch(features, path).inputs, expected)
    with pytest.raises(TccError, match=r"`count` = 13, but .* with 12"):
        read_batch(PacketFeatures(options=evolve(saved, count=13)), path)
    with pytest.raises(TccError, match=r"timeout_s=5"):
        read_batch(PacketFeatures(options=evolve(saved, timeout_s=5)), path)


@pytest.mark.skipif(not find_spec("nfstream"), reason="needs NFStream")
def test_nfstream_matches_extractor_only_with_payload_sizes(tmp_path):
    frames = []
    for index, sizes in enumerate(SIGNED_SIZES):
        connection = wire.Connection(port=40000 + index)
        frames += connection.open()
        frames += [
            (connection.send if size > 0 else connection.reply)(b"x" * abs(size)) for size in sizes
        ]
    (capture := tmp_path / "connections.pcap").write_bytes(wire.build_pcap(frames))
    subprocess.run([sys.executable, "-c", NFSTREAM_SCRIPT, capture], check=True, cwd=tmp_path)
    actual, expected = (read_batch(SIZES, path) for path in (tmp_path / "3.csv", capture))
    assert sorted(actual.inputs.tolist()) == sorted(expected.inputs.tolist())
    link_features = evolve(SIZES, layout="nfstream", has_headers=True, first_header="link")
    assert len(read_batch(link_features, tmp_path / "0.csv").inputs) == len(SIGNED_SIZES)
    for mode, header in ((1, "IP"), (2, "transport")):
        with pytest.raises(TccError, match=f"start at the {header} header"):
            read_batch(link_features, tmp_path / f"{mode}.csv")
    for mode in range(3):
        with pytest.raises(TccError, match=r"include headers.*accounting_mode=3"):
            read_batch(SIZES, tmp_path / f"{mode}.csv")


def test_column_model_suggests_packets_source(tmp_path):
    features = TableFeatures(columns=(NumberColumn("time", (0.0, 1.0), (0, 255), missing=0),))
    for name in ("lists.parquet", "lists.csv"):
        path = save_table(list(map(LAYOUTS[name], TABLE.to_dicts())), tmp_path / name)
        assert "packets(...)" in read_batch(features, path).warnings[-1]


def test_session_bytes_in_memory_are_masked():
    options = SessionOptions(length=20, mask_server_name=True)
    features = SessionFeatures(input_length=20, extractor=options)
    inputs = encode_events(features, b"GET /\r\nHost: a.org\r\n").inputs
    assert inputs.tobytes() == b"GET /\r\nHost: \0\0\0\0\0\r\n"
