import numpy as np
import polars as pl
import pytest
from attrs import evolve

from tcc.compiler.data.load import prepare_data
from tcc.dsl.data_settings import Data, Table
from tests.data import create_flow_table, create_table_settings, save_csv

FLOWS = create_flow_table()
LABELS = FLOWS["label"].rank("dense").to_numpy().astype(int) - 1
ROWS = np.arange(len(LABELS))
NOISE = np.random.default_rng(1).integers(1 << 30, size=len(LABELS))
SHUFFLED = np.argsort(NOISE)
SECONDS = 1_600_000_000 + 86_400 * LABELS + NOISE % 3600


def prepare_table(directory, name, values, **settings):
    return prepare_data(
        create_table_settings(FLOWS.with_columns(pl.Series(name, values)), directory, **settings), 0
    )


def get_input_names(data):
    return [column.name for column in data.features.columns]


LEAKS = {
    "row numbers": (ROWS, "index"),
    "sampled row numbers": (np.cumsum(NOISE % 5000 + 1), "index"),
    "shuffled row numbers": (1000 + 3 * SHUFFLED, "index"),
    "seconds since the start": (np.cumsum(NOISE / 1e9), "time"),
    "unix seconds": (SECONDS + 0.25, "time"),
    "unix milliseconds": (SECONDS * 1000, "time"),
    "unix seconds years apart": (SECONDS - 190_000_000 * LABELS, "time"),
    "unix seconds over many years": (1_100_000_000 + NOISE % 600_000_000, "time"),
    "unix seconds, or 0 for none": (SECONDS * (NOISE % 3 > 0), "time"),
    "dates as digits": (20150301 + 30_000 * LABELS + NOISE % 9, "time"),
    "dates with a month's name": ([f"{1 + row % 28}-Mar-19" for row in ROWS], "time"),
    "dates": (SECONDS.astype("datetime64[s]").astype(str), "time"),
    "twelve-hour dates": ([f"{1 + row % 28}/02/2018 03:04:05 PM" for row in ROWS], "time"),
    "ipv4": ([f"203.0.113.{kind}" for kind in LABELS], "address"),
    "ipv4 as numbers": (0xC0A80000 + NOISE % 9, "address"),
    "ipv4, or 0 for none": (np.where(NOISE % 5, "0", "192.0.2.15"), "address"),
    "ipv6": ([f"2001:db8::{kind}" for kind in LABELS], "address"),
    "mac": ([f"02:00:00:00:00:0{kind}" for kind in LABELS], "address"),
    "ports": (np.array([80, 443, 22, 51234])[NOISE % 4], "address"),
    "other services' ports": (np.array([993, 5900, 6667, 8443, 7001])[NOISE % 5], "address"),
    "ephemeral ports": (32768 + NOISE % 28_000, "address"),
    "ephemeral ports, or 0 for none": ((49152 + NOISE % 16_000) * (NOISE % 3 > 0), "address"),
    "tokens": ([f"C{number:x}z" for number in NOISE], "id"),
    "file names": ([f"day{row // 50}.pcap" for row in ROWS], "file"),
    "label in capitals": (FLOWS["label"].str.to_uppercase(), "label"),
    "finer label": ([f"{'xyz'[k]}-{n % 3}" for k, n in zip(LABELS, NOISE, strict=True)], "label"),
    "finer label that starts with a protocol": (
        [f"TLS.{'xyz'[k]}App{n % 2}" for k, n in zip(LABELS, NOISE, strict=True)],
        "label",
    ),
    "label in the spelling of a flag": (
        np.array([["0", "1"], ["false", "true"], ["off", "on"]])[LABELS, NOISE % 2],
        "label",
    ),
    "coarser label": (np.where(LABELS == 1, "ok", "bad"), "label"),
    "label as a flag": ((LABELS != 1).astype(int), "label"),
    "label as a code": (10 + 7 * LABELS, "label"),
    "label with a few errors": (np.where(ROWS % 100, LABELS, 0), "label"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_leak_is_detected_by_values_and_excluded(tmp_path, name):
    values, leak_kind = LEAKS[name]
    data = prepare_table(tmp_path, "f7", values)
    assert [(leak.name, leak.kind, leak.action) for leak in data.audit.leaks] == [
        ("f7", leak_kind, "left out")
    ]
    assert "f7" not in get_input_names(data)


@pytest.mark.parametrize(
    "name",
    [
        "Flow ID",
        " Source Port",
        "L4_DST_PORT",
        "Src Pt",
        "udp.port",
        "tcp.srcport",
        "dpt",
        "NAT Source Port",
        "postNAPTSourceTransportPort",
        "PORT_DST",
        "xlate_dst_port",
        "SrcAddr",
        "Stime",
        "__index_level_0__",
    ],
)
def test_identifier_is_detected_by_name(tmp_path, name):
    assert [leak.name for leak in prepare_table(tmp_path, name, NOISE % 9).audit.leaks] == [
        name.strip()
    ]


@pytest.mark.parametrize("name", ["sp", "dp", "xsp", "smtp.relay.port"])
def test_port_like_name_requires_port_values(tmp_path, name):
    ports = np.array([7001, 7002, 9090, 40_000])[NOISE % 4]
    assert [leak.name for leak in prepare_table(tmp_path, name, ports).audit.leaks] == [name]
    assert prepare_table(tmp_path, name, NOISE % 9).audit.leaks == ()


def test_application_name_is_proxy_of_category(tmp_path):
    applications = np.array(["DNS", "NTP", "HTTP", "TLS", "SSH", "Telnet"])[2 * LABELS + NOISE % 2]
    frame = FLOWS.rename({"label": "application_category_name"})
    path = save_csv(frame.with_columns(application_name=applications), tmp_path / "flows.csv")
    leaks = prepare_data(Data(source=Table(path, "application_category_name")), 0).audit.leaks
    assert [(leak.name, leak.kind) for leak in leaks] == [("application_name", "label")]


@pytest.mark.parametrize(
    "values",
    [SECONDS, SECONDS - 190_000_000 * LABELS, ROWS, np.array(["DoS", "Benign", "Probe"])[LABELS]],
)
def test_quantity_name_does_not_mask_leaking_values(tmp_path, values):
    assert [leak.name for leak in prepare_table(tmp_path, "pkt_rate", values).audit.leaks] == [
        "pkt_rate"
    ]


LEGITIMATE_COLUMNS = {
    "f7": 100 * LABELS + NOISE / 2**30,
    "f8": 1000 * LABELS + NOISE % 200,
    "f9": 5 * LABELS + NOISE % 5,
    "f10": np.array(["tcp", "udp", "icmp"])[LABELS],
    "f11": NOISE + LABELS * 2**30,
    "sttl": np.array([64, 128, 255])[LABELS],
    "syn_flag": (LABELS == 0).astype(int),
    "service": np.array(["modbus", "bacnet", "dnp3"])[LABELS],
    "link_rate": 10**9 + 10**6 * LABELS,
    "sorted_duration": np.cumsum(NOISE / 1e9),
    "ct_src_dport_ltm": NOISE % 9,
    "Dir": np.array(["->", "<->", "<->"])[LABELS],
    "f12": np.array(["->", "<->", "<?>"])[LABELS],
    "f13": np.array(["....S.", ".AP.SF", ".A.R.."])[LABELS],
    "direction": np.array(["upstream", "downstream", "downstream"])[LABELS],
    "http.request.method": np.array(["TRACE", "OPTIONS", "PROPFIND"])[LABELS],
    "f14": 18 + NOISE % 10,  # small counts, many of which are also ports
    "f15": NOISE % 65536,  # a checksum
    "f16": np.array([65535, 64240, 43690, 29200])[NOISE % 4],  # window sizes
    "duration_ns": 10**9 + NOISE,
    "transport": NOISE % 3,
    "num_ports": NOISE % 9,
    "dst_host_same_src_port_rate": NOISE % 9 / 10,
    "ipv6_flow_label": 7 * (LABELS == 0) + NOISE % 2,
    "idle_time": NOISE % 9,
    "traffic_class": NOISE % 3,
}


@pytest.mark.parametrize("name", LEGITIMATE_COLUMNS)
def test_predictive_feature_is_not_reported(tmp_path, name):
    data = prepare_table(tmp_path, name, LEGITIMATE_COLUMNS[name])
    assert data.audit.leaks == ()
    assert name in get_input_names(data)


def test_unnamed_column_is_detected_as_index(tmp_path):
    data = prepare_table(tmp_path, " ", NOISE % 5000)
    assert [(leak.name, leak.kind) for leak in data.audit.leaks] == [("column 5", "index")]


def test_headerless_port_is_detected_after_address(tmp_path):
    endpoints = {"address": LEAKS["ipv4"][0], "port": 32768 + NOISE % 9999, "window": NOISE % 65536}
    pl.DataFrame(endpoints).hstack(FLOWS).write_csv(tmp_path / "a.csv", include_header=False)
    leaks = prepare_data(Data(source=Table(tmp_path / "a.csv")), 0).audit.leaks
    assert [leak.name for leak in leaks] == ["column 1", "column 2"]


def test_text_column_with_zero_placeholders_is_kept(tmp_path):
    uris = np.array([f"http://example.com/{name}" for name in ("a", "b", "c")])[NOISE % 3]
    data = prepare_table(tmp_path, "http.request.full_uri", np.where(NOISE % 5, "0", uris))
    assert data.audit.leaks == ()
    assert len(data.features.columns[-1].values) == 4


def test_suricata_nested_fields_become_inputs(tmp_path):
    events = FLOWS.select(
        flow_id=pl.Series(NOISE),
        dest_port=pl.Series(443 + 8000 * (NOISE % 2)),
        app_proto="label",
        proto="proto",
        flow=pl.struct(bytes_toserver="size", age="duration"),
    )
    events.write_ndjson(tmp_path / "eve.json")
    data = prepare_data(Data(source=Table(tmp_path / "eve.json", "app_proto")), 0)
    assert [leak.name for leak in data.audit.leaks] == ["flow_id", "dest_port"]
    assert get_input_names(data) == ["proto", "flow.bytes_toserver", "flow.age"]


def test_accepted_leak_is_kept_and_reported(tmp_path):
    data = prepare_table(tmp_path, "Dst Port", NOISE % 9, accept_leaks="dst_port")
    assert [leak.action for leak in data.audit.leaks] == ["accepted"]
    assert "Dst Port" in get_input_names(data)


def test_ignored_column_allows_invalid_values(tmp_path):
    settings = create_table_settings(
        FLOWS.with_columns(odd=pl.Series(["1"] * 599 + ["?!"])), tmp_path
    )
    data = prepare_data(evolve(settings, source=evolve(settings.source, ignore=("odd", 1))), 0)
    assert get_input_names(data) == ["size", "proto"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("dates", "by time"), ("twelve-hour dates", "by time"), ("file names", "by file")],
)
def test_excluded_column_determines_split_method(tmp_path, name, expected):
    assert prepare_table(tmp_path, "f7", LEAKS[name][0]).audit.split_by["test"] == expected


def test_unsw_leaks_are_detected_after_renaming_and_shuffling(shared, tmp_path):
    frame = pl.read_csv(shared / "data/tables/unsw_nb15.csv").sample(
        fraction=1, shuffle=True, seed=0
    )
    frame.columns = [f"c{number}" for number in range(1, frame.width + 1)]
    frame.write_csv(tmp_path / "a.csv")
    leaks = prepare_data(Data(source=Table(tmp_path / "a.csv", 45)), 0).audit.leaks
    assert [leak.name for leak in leaks] == ["c1", "c44"]


@pytest.mark.parametrize(("name", "expected"), [("collected", "time"), ("max_size", None)])
def test_years_are_times_unless_named_as_quantity(tmp_path, name, expected):
    leaks = prepare_table(tmp_path, name, 2015 + 3 * LABELS).audit.leaks
    assert {leak.name: leak.kind for leak in leaks}.get(name) == expected
