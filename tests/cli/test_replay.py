import json
import re

import pytest

from tcc.cli import main
from tests.backends.firmware.extractor.flow_traffic import generate_long_flows
from tests.cli.harness import read_manifest, run_cli_json
from tests.data import CAPTURES
from tests.runtime.traffic import wire
from tests.runtime.traffic.network import write_capture
from tests.specs import write_spec

# As in the shipped specs, the source is a public data set that --data replaces.
SPEC = """
data { source = dataset("iscx-12", length = 48 B) }
model m { conv(8, 4, 2), relu, global_maxpool, dense(classes) }
train { epochs = 10 }
"""
FLOW_SPEC = """
data { source = flows("captures", quartile_packets = 8) }
model m { dense(classes) }
budget { ram <= 10 KiB }
train { epochs = 3 }
"""


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    directory = tmp_path_factory.mktemp("replay")
    arguments = write_spec(directory, SPEC), "--data", CAPTURES, "--out", directory / "build"
    assert main(["build", *map(str, arguments)]) == 0
    return directory / "build"


@pytest.fixture
def run_command(capsys, build):
    def run_on_build(command, path, status=0):
        capsys.readouterr()
        assert main([command, str(build), str(path), "--json"]) == status
        return capsys.readouterr()

    return run_on_build


def assert_firmware_agrees_with_classify(run_command, path):
    replay = json.loads(run_command("replay", path).out)
    classes = [json.loads(line)["class"] for line in run_command("classify", path).out.splitlines()]
    assert [verdict["class"] for verdict in replay["verdicts"]] == classes
    assert (replay["differences"], len(set(classes)) > 1) == (0, True)


def test_firmware_matches_host_verdicts(run_command):
    assert_firmware_agrees_with_classify(run_command, CAPTURES)


def test_firmware_matches_host_verdicts_on_iot_captures(run_command, shared):
    assert_firmware_agrees_with_classify(run_command, shared / "data/iot-devices/EdimaxPlug1101W")


def test_session_table_overflow_prints_warning(run_command, tmp_path):
    connections = [wire.Connection(port) for port in range(1000, 1020)]
    frames = [tcp.send(b"x") for _ in range(2) for tcp in connections]
    (tmp_path / "busy.pcap").write_bytes(wire.build_pcap(frames))
    assert "overflows the firmware's 16 slots" in run_command("replay", tmp_path / "busy.pcap").err


def test_replay_fails_on_capture_without_sessions(run_command, tmp_path):
    (tmp_path / "quiet.pcap").write_bytes(wire.build_pcap([wire.build_request(b"")]))
    assert "nothing to compare" in run_command("replay", tmp_path / "quiet.pcap", status=1).err


def test_flow_model_gets_the_slots_that_fit_its_budget(capsys, tmp_path):
    spec, output = write_spec(tmp_path, FLOW_SPEC), tmp_path / "build"
    arguments = spec, "--data", CAPTURES, "--out", output
    assert main(["build", *map(str, arguments)]) == 0
    slot_count = int(re.search(r"FLOW_SLOTS (\d+)", (output / "spec_flows.h").read_text())[1])
    assert f"has only {slot_count} of them" in " ".join(capsys.readouterr().err.split())

    batch = generate_long_flows(0, 400, window_s=15)
    frames = [
        (time_ns, bytes(batch.data[start:end]))
        for start, end, _, time_ns, _ in batch.records.tolist()
    ]
    for path in write_capture(tmp_path / "busy.pcap", frames), sorted(CAPTURES.glob("*/*"))[0]:
        assert main(["replay", str(output), str(path), "--json"]) == 0
        result = capsys.readouterr()
        assert json.loads(result.out)["flows"] > 0
        assert path.name != "busy.pcap" or f"overflows the firmware's {slot_count}" in result.err

    analysis = run_cli_json(
        capsys, "analyze", spec, "--data", CAPTURES, "--target", "nucleo-f401re"
    )
    estimate = analysis["targets"]["nucleo-f401re"]["front_end"]
    measured = read_manifest(output)["measured"]["front_end"]
    assert all(
        measured[key] <= estimate[key] < 2 * measured[key] for key in ("flash_bytes", "ram_bytes")
    )
