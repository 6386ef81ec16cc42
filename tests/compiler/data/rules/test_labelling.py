import subprocess
import sys
from random import Random

import numpy as np
import polars as pl
import pytest

import tcc
from tcc.cli import main
from tcc.compiler.data.label_overrides import override_build_labels
from tcc.compiler.data.load import load_dataset
from tcc.compiler.data.scoring import read_examples
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.features import deserialize_features, serialize_features
from tests.cli.harness import run_cli_json
from tests.runtime.traffic.hellos import build_client_hello
from tests.runtime.traffic.wire import CLIENT, EPOCH, SERVER, Connection, build_pcap
from tests.specs import write_spec

ATTACKER = "203.0.113.9"
NAMES = "cdn.video.example", "Mail.Example", "other.example"


@pytest.fixture
def capture(tmp_path):
    """60 connections, 10 s apart, to each of `NAMES` in turn. The last 15 are from `ATTACKER`."""
    frames = []
    for index in range(60):
        hosts = ATTACKER if index >= 45 else CLIENT, SERVER
        connection = Connection(40000 + index % 30, (index << 20, index << 21), hosts)
        hello = build_client_hello(NAMES[index % 3], random=Random(index).randbytes(32))
        packets = *connection.open(), connection.send(hello), connection.reply(b"x" * (index + 1))
        packets += tuple(connection.close())
        frames += [(10 * index + number / 100, packet) for number, packet in enumerate(packets)]
    (path := tmp_path / "mixed.pcap").write_bytes(build_pcap(frames))
    return path


def audit_labels(capture, labels, source="sessions", options=""):
    text = f'data {{ source = {source}("{capture.name}", {options} labels = {labels}) }}'
    return tcc.audit(write_spec(capture.parent, text))


def write_zeek_log(capture, offset_s=0):
    """Write a row per connection, labelled by its half of the capture. Odd rows are reversed."""
    lines = ["#separator \\x09", "#fields ts id.orig_h id.orig_p id.resp_h id.resp_p proto"]
    lines[1] = lines[1].replace(" ", "\t") + "\tduration\ttunnel_parents   label   detailed-label"
    for index in range(60):
        ends = [f"{ATTACKER if index >= 45 else CLIENT}\t{40000 + index % 30}", f"{SERVER}\t80"]
        endpoints = "\t".join(ends[:: 1 - 2 * (index % 2)])
        labels = "Benign   -" if index < 30 else f"Malicious   {'Scan' if index < 40 else 'C&C'}"
        start_s = EPOCH + 10 * index + offset_s
        lines.append(f"{start_s}.0\t{endpoints}\ttcp\t{'0.07' if index % 4 else '-'}\t-   {labels}")
    (path := capture.with_name("conn.log.labeled")).write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize(
    ("source", "options"),
    [("sessions", "length = 64 B, mask_server_name = true,"), ("packets", ""), ("flows", "")],
)
def test_server_names_label_every_source(capture, source, options):
    labels = """{ video = match(server_name = "*.video.example", port = 80)
                  mail = [match(server_name = "mail.EXAMPLE"), "mail*.pcap"], rest = "*" }"""
    audit = audit_labels(capture, labels, source, options)
    assert audit.classes == {"mail": 20, "rest": 20, "video": 20}
    assert audit.split_by["test"] == "by time"
    assert audit.label_rules.unmatched_destinations == {"other.example": 20}
    assert [item.rule for item in audit.label_rules.unused_rules] == ["file = mail*.pcap"]


def test_conflicts_are_dropped_and_reported(capture, capsys):
    (rules := capture.with_name("rules.csv")).write_text(
        f"Label,Attacker,SNI,Notes\nattack,{ATTACKER}/24,,x\nmail,,mail.example,\nMAIL,,mail.*,\n"
    )
    audit = run_cli_json(capsys, "data", capture, "--labels", rules)
    report = audit["label_rules"]
    assert audit["classes"] == {"attack": 10, "MAIL": 15}
    assert (report["unmatched_count"], report["conflict_count"]) == (30, 5)
    [conflict] = report["conflicts"]
    assert f"rules.csv row 1: client = {ATTACKER}/24" in conflict["rules"]
    assert conflict["examples"][0].startswith(f"tcp {ATTACKER} port 40016 to {SERVER} port 80")
    assert main(["data", str(capture), "--labels", str(rules)]) == 0
    assert "5 of 60 sessions match two classes" in capsys.readouterr().out


def test_schedule_uses_its_time_zone(capture):
    # The capture starts at 22:13:20 UTC.
    capture.with_name("rules.csv").write_text(
        f"attack;date;start;end;victim\ndos;14 Nov 2023;18:15;6:16 PM;{SERVER}\n"
    )
    audit = audit_labels(capture, 'rules("rules.csv", benign, "America/Halifax")')
    assert audit.classes == {"benign": 54, "dos": 6}
    notes = "\n".join(audit_labels(capture, 'rules("rules.csv", default = benign)').notes)
    assert "times without a zone are read as UTC" in notes
    assert "would match 60 sessions, from 2023-11-14 22:13:20" in notes


def test_later_flow_windows_keep_their_client(tmp_path):
    connection = Connection()
    frames = [*connection.open(), (20, connection.reply(b"a")), (40, connection.reply(b"b"))]
    (path := tmp_path / "a.pcap").write_bytes(build_pcap(frames))
    labels = f'{{ sent = match(client = "{CLIENT}"), received = match(server = "{CLIENT}") }}'
    assert audit_labels(path, labels, "flows").classes == {"sent": 3}


@pytest.mark.parametrize("source", ["sessions", "flows"])
def test_zeek_join_handles_direction_and_port_reuse(capture, source):
    write_zeek_log(capture)
    audit = audit_labels(capture, 'rules("conn.log.labeled")', source)
    assert audit.classes == {"Benign": 30, "Malicious": 30}
    labels = 'rules("conn.log.labeled", column = "detailed-label", default = other)'
    assert audit_labels(capture, labels, source).classes == {"C&C": 20, "other": 30, "Scan": 10}


@pytest.mark.parametrize(("offset_s", "setting"), [(7200, "-2 h"), (-4, "4.0 s")])
def test_clock_offset_is_diagnosed(capture, offset_s, setting):
    with pytest.raises(TccError, match=f"set `offset = {setting}`"):
        tcc.audit(capture, labels=write_zeek_log(capture, offset_s))
    audit = audit_labels(capture, f'rules("conn.log.labeled", offset = {setting})')
    assert audit.classes == {"Benign": 30, "Malicious": 30}


def test_join_to_nfstream_output(capture):
    pytest.importorskip("nfstream")
    path = capture.with_name("flows.csv")
    code = "import sys, nfstream; nfstream.NFStreamer(sys.argv[1], n_meters=1).to_csv(sys.argv[2])"
    subprocess.run([sys.executable, "-c", code, capture, path], check=True)  # it forks
    pl.read_csv(path).with_columns(label=pl.col("src_ip") == ATTACKER).write_csv(path)
    assert tcc.audit(capture, labels=path).classes == {"false": 45, "true": 15}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,servr\na,192.0.2.1", "unknown column 'servr'; did you mean `server`"),
        ("label,server\na,192.0.2.1\nb,192.0.2.300", "row 2: invalid address '192.0.2.300'"),
        ("label,port\na,90-80", "row 1: invalid port"),
        ("label,port\n,80\nb,81", "row 1 has no label"),
        ("label,port\na,80\nb,\nc,", "both `b` and `c` have a rule without conditions"),
        ("label,start,end\na,2023-11-14 10:00,9:00", "must be after `start`"),
        ("label;port\na;53,123", "port = 53, 123"),
        ("label,start\na,45244.5", "may be a spreadsheet's date"),
        ("label,port\na,81", "no session of .* has a label"),
        ("ts,label\n1,a", "needs the columns id.orig_h"),
    ],
)
def test_invalid_rules_file_is_rejected(capture, text, message):
    (path := capture.with_name("rules.csv")).write_text(text + "\n")
    with pytest.raises(TccError, match=message):
        tcc.audit(capture, labels=path)


def test_flow_grouping_must_have_the_tested_fields(capture):
    with pytest.raises(TccError, match="`port` requires `group = connection`"):
        audit_labels(capture, "{ a = match(port = 80) }", "flows", "group = pair,")


def test_audit_names_single_capture_and_host(capture):
    audit = audit_labels(capture, f'{{ attack = match(client = "{ATTACKER}"), benign = "*" }}')
    assert [(item.label, item.kind, item.name) for item in audit.single_origins] == [
        ("attack", "capture", "mixed.pcap"),
        ("benign", "capture", "mixed.pcap"),
        ("attack", "client", ATTACKER),
        ("benign", "client", CLIENT),
    ]  # the server is every class's, so it tells none apart
    labels = '{ a = match(server_name = "cdn*", end = 1700000440), b = "*" }'
    assert {item.kind for item in audit_labels(capture, labels).single_origins} == {"capture"}


def test_audit_reads_hosts_from_a_table_only_if_it_has_them(tmp_path):
    clients = ["10.0.0.1"] * 20 + [f"10.0.1.{index}" for index in range(20)]
    frame = pl.DataFrame({"Src IP": clients, "Dst IP": clients[::-1], "size": [1, 2, 3, 4] * 10})
    frame = frame.with_columns(label=pl.Series(["a"] * 20 + ["b"] * 20))
    frame.write_csv(path := tmp_path / "flows.csv")
    assert tcc.audit(path).single_origins == ()
    frame.with_columns(pl.Series("Dst IP", clients[20:] * 2)).write_csv(path)
    assert [(item.label, item.name) for item in tcc.audit(path).single_origins] == [
        ("a", clients[0])
    ]
    frame.drop("Src IP", "Dst IP").write_csv(path)
    assert tcc.audit(path).single_origins == ()


def test_unlabelled_data_is_benign_only_for_an_anomaly_detector(capture):
    pl.DataFrame({"size": range(50), "rate": [0.5, 1.5] * 25}).write_csv(capture.with_name("a.csv"))
    for source, row_count in (('sessions("mixed.pcap")', 60), ('table("a.csv")', 50)):
        text = f"data {{ source = {source} }}\n"
        spec = write_spec(capture.parent, text + "unknown { false_reject_rate = 5% }")
        assert tcc.audit(spec).classes == {"benign": row_count}
        with pytest.raises(TccError, match=r"has no class|label column"):
            tcc.audit(write_spec(capture.parent, text))


def test_new_captures_take_stored_rules_or_another_table(capture):
    def read_labels(labels, path=None):
        spec = f'data {{ source = sessions("mixed.pcap", length = 64 B, labels = {labels}) }}'
        data = load_dataset(tcc.load(write_spec(capture.parent, spec)).settings.data)
        features = deserialize_features(serialize_features(data.features))
        assert str(capture.parent) not in repr(features)
        files = read_examples(override_build_labels(features, path, None), data.classes, capture)
        return np.bincount(files.files["mixed.pcap"].labels).tolist(), files.warnings

    rules = f'{{ malicious = match(address = "{ATTACKER}"), benign = "*" }}'
    counts, warnings = read_labels(rules)
    assert counts == [45, 15]
    assert warnings[0].startswith("45 of 60 sessions match no rule")
    assert read_labels(rules, write_zeek_log(capture)) == ([30, 30], ())
    with pytest.raises(TccError, match="came from a connection table"):
        read_labels('rules("conn.log.labeled")')


@pytest.mark.parametrize("value", ["{path}", 'rules("{path}")', "{{ web = match(port = 80) }}"])
def test_set_overrides_labels(capture, value):
    (path := capture.with_name("rules.csv")).write_text("label,port\nweb,80\n")
    audit = tcc.audit(capture, set=[f"data.source.labels={value.format(path=path)}"])
    assert audit.classes == {"web": 60}


def test_extract_saves_only_labelled_samples(capture, capsys):
    (rules := capture.with_name("rules.csv")).write_text("label,sni\nmail,mail.*\nvideo,cdn.*\n")
    output_path = capture.with_name("sessions.npz")
    summary = run_cli_json(capsys, "extract", capture, "--labels", rules, "--out", output_path)
    assert (summary["sessions"], summary["classes"]) == (40, {"mail": 20, "video": 20})
    with np.load(output_path) as arrays:
        has_name = [b"Mail.Example" in bytes(session) for session in arrays["sessions"]]
        assert has_name == (arrays["labels"] == "mail").tolist()
