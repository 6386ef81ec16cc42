"""Checks the library's JSON lines against Python's parsers and the `communityid` package."""

import json
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import communityid
import numpy as np
import pytest
from attrs import evolve

from tcc.backends.firmware.shared_library import TranslationUnit, compile_library
from tcc.backends.linux.lines import generate_line_units
from tcc.runtime.native.library import Library, get_host_platform
from tcc.runtime.native.lines import (
    BLOCK_ROWS,
    FlowNameField,
    LineFormatter,
    OptionalField,
    TimestampField,
)
from tcc.runtime.traffic.community_id import compute_community_ids, has_community_id
from tcc.runtime.traffic.extraction import (
    DESTINATION_OPENER,
    EVENT,
    NO_OPENER,
    build_event_fields,
    format_events,
)
from tcc.runtime.traffic.fields import CategoricalField, CommunityIdField, ConstantField

HOSTILE_TEXTS = "", 'a"b\\c', "\n\0\x1f\x7f", "{}%s", "é\u2028\U0001f600", "\udc80", "x" * 1000


@pytest.fixture(scope="module")
def formatter():
    # An undefined operation stops the process.
    flags = "-fsanitize=undefined", "-fsanitize-trap=undefined"
    units = [evolve(unit, flags=flags) for unit in generate_line_units()]
    return LineFormatter(Library(compile_library(units, get_host_platform())))


def parse_lines(formatter, fields, row_count):
    lines = formatter.format_lines(fields, row_count)
    texts = lines.select_rows(np.arange(row_count))
    assert texts == bytes(lines.data).splitlines(keepends=True)
    return [json.loads(text.decode()) for text in texts]


def parse_column(formatter, field, row_count):
    return [line["x"] for line in parse_lines(formatter, {"x": field}, row_count)]


def create_random_events(count):
    """Return events with many zero groups, equal addresses, equal ports and paired ICMP types."""
    rng, events = np.random.default_rng(1), np.zeros(count, EVENT)
    events["version"] = rng.choice([4, 6], count)
    events["protocol"] = rng.choice([0, 1, 6, 17, 47, 58, 132], count)
    groups = rng.integers(0, 1 << 16, (2, count, 8)) >> rng.choice([0, 5, 9, 16, 16], (2, count, 8))
    groups[0, ::50, :6] = 0, 0, 0, 0, 0, 0xFFFF
    groups[1, ::4] = groups[0, ::4]
    groups[1, 1::4, :7] = groups[0, 1::4, :7]
    groups[:, events["version"] == 4, 2:] = 0
    events["source"], events["destination"] = groups.astype(">u2").view(">u4")
    has_ports = np.isin(events["protocol"], (6, 17))
    for name in "source_port", "destination_port":
        events[name] = rng.choice([0, 7, 80, 443, 8080, 65535], count) * has_ports
    events["opener"] = rng.integers(0, 3, count) * ~has_ports
    events["opening_header"] = rng.integers(0, 20, (count, 4)) + rng.choice([0, 128], (count, 1))
    events["start_ns"], events["end_ns"] = rng.integers(0, 2**62, (2, count))
    return events


def compute_expected_id(event, seed):
    protocol, header = int(event["protocol"]), bytes(event["opening_header"])
    size = 4 if event["version"] == 4 else 16
    hosts = [ip_address(event[side].tobytes()[:size]) for side in ("source", "destination")]
    ports = (int(event["source_port"]), int(event["destination_port"])) * (protocol in (6, 17))
    if protocol == 0 or (protocol in (1, 58, 132) and event["opener"] == NO_OPENER):
        return None
    if protocol in (1, 58, 132):
        hosts = hosts[::-1] if event["opener"] == DESTINATION_OPENER else hosts
        ports = (int.from_bytes(header[:2]), int.from_bytes(header[2:]))
        ports = ports if protocol == 132 else header[:2]
    return communityid.CommunityID(seed).calc(communityid.FlowTuple(protocol, *hosts, *ports))


def test_floats_parse_to_the_same_doubles(formatter):
    rng, powers = np.random.default_rng(0), 2.0 ** np.arange(-1074, 1024)
    values = np.concatenate(
        [
            rng.integers(0, 0x7FF << 52, 5000).view(float),
            rng.random(20_000) * 2.0 ** rng.integers(-15, 55, 20_000),
            rng.random(10_000, np.float32),
            rng.integers(0, 2 * 10**18, 10_000) / 1e9,
            *(powers, np.nextafter(powers, 0), np.nextafter(powers, np.inf)),
            [0, -0.0, -1.5, -1e-300, np.finfo(float).max, *10.0 ** np.arange(-20, 25)],
        ]
    )
    parsed_values = parse_column(formatter, values, len(values))
    assert {type(value) for value in parsed_values} == {float}
    assert np.array(parsed_values).tobytes() == values.tobytes()


def test_usual_floats_have_the_shortest_text(formatter):
    values = [0.0, 1.0, 0.1, 0.99609375, 0.001, 120.0, 1700000000.25, 1700000000.000001]
    lines = formatter.format_lines({"x": np.array([*values, np.nan, np.inf])}, len(values) + 2)
    expected_texts = [*map(repr, values), "null", "null"]
    assert bytes(lines.data).decode().split() == [f'{{"x":{text}}}' for text in expected_texts]


def test_integers_are_exact(formatter):
    values = [sign * (10**n + step) for n in range(19) for step in (-1, 0, 1) for sign in (1, -1)]
    values += [*range(1100), 2**63 - 1, -(2**63)]
    assert parse_column(formatter, np.array(values), len(values)) == values


def test_timestamps_match_datetime(formatter):
    leap_day_ns = 951_782_400 * 10**9
    times_ns = np.random.default_rng(0).integers(-(2**63), 2**63, 2000)
    times_ns[:6] = 0, -1, -(2**63), 2**63 - 1, leap_day_ns, leap_day_ns - 1
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    times = (epoch + timedelta(microseconds=time_ns // 1000) for time_ns in times_ns.tolist())
    expected_texts = [f"{time:%Y-%m-%dT%H:%M:%S.%f%z}" for time in times]
    assert parse_column(formatter, TimestampField(times_ns), len(times_ns)) == expected_texts


def test_user_text_stays_text(formatter):
    texts = np.array([*HOSTILE_TEXTS, None], object)
    indices = np.arange(len(texts)) % len(HOSTILE_TEXTS)
    constants = {text: ConstantField(text) for text in HOSTILE_TEXTS}
    fields = {"text": texts, "name": CategoricalField(HOSTILE_TEXTS, indices), **constants}
    assert parse_lines(formatter, fields, len(texts)) == [
        {"text": text, "name": HOSTILE_TEXTS[index], **{name: name for name in HOSTILE_TEXTS}}
        for text, index in zip(texts, indices, strict=True)
    ]


def test_optional_fields_are_omitted(formatter):
    numbers = np.arange(3)
    fields = {
        "id": numbers,
        "some": OptionalField({"odd": numbers % 2 == 1}, numbers > 0),
        "none": OptionalField(numbers, numbers < 0),
        "all": OptionalField(ConstantField(None), numbers >= 0),
    }
    assert parse_lines(formatter, fields, 3) == [
        {"id": 0, "all": None},
        {"id": 1, "some": {"odd": True}, "all": None},
        {"id": 2, "some": {"odd": False}, "all": None},
    ]
    assert parse_lines(formatter, {"id": numbers[:0]}, 0) == []


def test_invalid_columns_are_errors(formatter):
    for index in -1, 1:
        with pytest.raises(IndexError):
            formatter.format_lines({"x": CategoricalField(("a",), np.array([index]))}, 1)
    with pytest.raises(ValueError, match="must have 3 rows, got 2"):
        formatter.format_lines({"x": np.arange(2)}, 3)


def test_event_fields_match_python(formatter):
    events = create_random_events(3000)
    fields = {**build_event_fields(events), "flow": FlowNameField(events)}
    lines = parse_lines(formatter, fields, len(events))
    for name, values in format_events(events).items():
        assert [line[name] for line in lines] == values.tolist(), name
    for line, event in zip(lines, events, strict=True):
        assert event["source"].tobytes().startswith(ip_address(line["source"]).packed)
        endpoints = []
        for side in "source", "destination":
            address, port = line[side], line[f"{side}_port"]
            host = f"[{address}]" if ":" in address else address
            endpoints.append(f"{host}:{port}" if port else address)
        assert line["flow"] == f"{line['protocol']} {' > '.join(endpoints)}".lstrip()


@pytest.mark.parametrize("seed", [0, 0xFE01])
def test_community_ids_match_the_reference_package(formatter, seed):
    events = create_random_events(3003)
    expected_ids = [compute_expected_id(event, seed) for event in events]
    assert parse_column(formatter, CommunityIdField(events, seed), len(events)) == expected_ids
    python_ids = compute_community_ids(events, seed).astype(str).astype(object)
    assert np.where(has_community_id(events), python_ids, None).tolist() == expected_ids


def test_portable_hash_matches_the_selected_one(formatter):
    cpu_code = "int tcc_cpu_select_isa(int max_isa, unsigned long hwcap) { return 0; }"
    units = [TranslationUnit("cpu.c", {"cpu.c": cpu_code}), *generate_line_units()]
    portable = LineFormatter(Library(compile_library(units, get_host_platform())))
    field = CommunityIdField(create_random_events(500), 1)
    assert parse_column(portable, field, 500) == parse_column(formatter, field, 500)


def test_values_shared_by_neighbouring_lines_are_exact(formatter):
    rng, row_count = np.random.default_rng(0), 40 * BLOCK_ROWS + 5

    def create_runs(values):
        run_sizes = rng.choice([1, BLOCK_ROWS - 1, 3 * BLOCK_ROWS], row_count)
        return values[rng.integers(len(values), size=row_count).repeat(run_sizes)[:row_count]]

    floats = np.array([0.0, -0.0, 0.1, 1700000000.25, -2.2250738585072014e-308])
    columns = {f"float{index}": create_runs(floats) for index in range(4)}
    for dtype in "u1", "i1", "u2", ">u2", "i4", "u4", "i8":
        limits = np.iinfo(dtype)
        columns[dtype] = create_runs(np.array([limits.min, 1, limits.max], dtype))[::-1]
    events, is_present = create_runs(create_random_events(9)), create_runs(np.array([False, True]))
    optional_field = OptionalField(columns["float1"], is_present)
    fields = {**build_event_fields(events), **columns, "float1": optional_field}
    columns = format_events(events) | columns
    for row, line in enumerate(parse_lines(formatter, fields, row_count)):
        expected = {name: values[row].item() for name, values in columns.items()}
        if not is_present[row]:
            del expected["float1"]
        assert repr(line) == repr(expected)
