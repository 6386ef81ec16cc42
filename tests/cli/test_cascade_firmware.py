"""End-to-end tests of a cascade whose device tier is a microcontroller, with no mocks."""

import json
import shutil
from functools import cache

import numpy as np
import onnxruntime
import pytest
from attrs import evolve

from tcc.backends.firmware.client import connect
from tcc.backends.firmware.deployment_check import check_deployment
from tcc.backends.firmware.preprocessing import pack_rows
from tcc.cli import main
from tcc.compiler.cascade.metrics import create_exit_outputs
from tcc.pipeline.builds import load_build
from tcc.runtime.artifact.manifest import load_artifact
from tcc.runtime.board.protocol import FrameKind
from tcc.runtime.errors import TccError
from tests.cli.harness import (
    create_traffic,
    get_cli_error,
    read_files,
    read_manifest,
    run_classify,
    run_cli,
    run_cli_json,
)
from tests.data import CAPTURES, save_csv
from tests.specs import write_spec

DEVICE_SECTION = "device { target = nucleo-f401re }\n"
FLOWS_SPEC = """
data { source = table("flows.csv") }
model m {
  dense(6), relu, exit first { dense(classes) }
  dense(8), relu, exit "second */" { dense(classes) }
  dense(7)
  on cloud { relu, dense(24), relu, dense(classes) }
}
train { epochs = 15 }
thresholds { using = nsga2(30, generations = 10), rejected <= 15%, sent <= 40 B, pick = error }
"""
SESSIONS_SPEC = """
data { source = sessions("captures", length = 64 B) }
model m {
  embed(1), exit early { global_avgpool, dense(classes) }
  conv(8, 4, 4), relu, maxpool(4), flatten
  on cloud { dense(classes) }
}
train { epochs = 20 }
thresholds { using = nsga2(20, generations = 5), rejected <= 0%, pick = error }
"""


def build_cascade(directory, spec, *options):
    arguments = (
        write_spec(directory, DEVICE_SECTION + spec),
        "--target",
        "edge-cloud",
        "--out",
        directory / "out",
    )
    assert main(["build", *map(str, (*arguments, *options))]) == 0
    return directory / "out"


@cache  # the gateway tests share these two builds
def build_flows(directory):
    save_csv(create_traffic(), directory / "flows.csv")
    save_csv(create_traffic(300, seed=1), directory / "new.csv")
    return build_cascade(directory, FLOWS_SPEC)


@cache
def build_sessions(directory):
    directory.mkdir()
    return build_cascade(directory, SESSIONS_SPEC, "--data", CAPTURES)


@pytest.fixture(scope="module")
def flows(tmp_path_factory):
    return build_flows(tmp_path_factory.getbasetemp() / "firmware-flows")


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    return build_sessions(tmp_path_factory.getbasetemp() / "firmware-sessions")


def classify_on_firmware(build_directory, rows):
    """Send raw `rows` to the firmware's serial port, and its offloaded tensors to ONNX Runtime."""
    manifest, artifact = read_manifest(build_directory), load_artifact(build_directory)
    cloud_session, verdicts = onnxruntime.InferenceSession(build_directory / "cloud.onnx"), []
    with connect(build_directory, load_build(build_directory).manifest.target) as client:
        for row in pack_rows(artifact.features, rows.to_dict(as_series=False)):
            [reply] = client.send_request(FrameKind.ADDON, row.tobytes())
            scores, (exit_index,), activations = np.split(np.frombuffer(reply[4:], np.int8), [2, 3])
            assert len(activations) == (7 if exit_index < 0 else 0)
            if exit_index >= 0:
                verdicts.append((manifest["classes"][scores.argmax()], "device", False))
                continue
            [[probabilities]] = cloud_session.run(
                ["output.probabilities"], {"input": activations[None]}
            )
            is_rejected = (
                probabilities.max() < manifest["thresholds"][-1][probabilities.argmax()] / 65536
            )
            verdicts.append((manifest["classes"][probabilities.argmax()], "cloud", is_rejected))
    return verdicts


def classify_on_host(capsys, build_directory, path):
    return [
        (verdict["class"], verdict["tier"], verdict["rejected"])
        for verdict in run_classify(capsys, build_directory, path)
    ]


def test_firmware_and_cloud_graph_match_host_verdicts(flows, capsys):
    verdicts = classify_on_firmware(flows, create_traffic(300, seed=1))
    assert verdicts == classify_on_host(capsys, flows, flows.parent / "new.csv")
    assert {verdict[1:] for verdict in verdicts} == {
        ("device", False),
        ("cloud", False),
        ("cloud", True),
    }
    manifest = read_manifest(flows)
    assert manifest["origin"]["agreement"] > 0.97
    assert manifest["goals"]["limits"]["offloaded"] == 40 / (7 + 100)
    assert "the whole firmware takes" in (flows / "report.html").read_text("utf-8")


@pytest.mark.parametrize("options", [("--pick", "energy"), ("--data", "flows.csv")])
def test_tune_rewrites_only_thresholds(flows, tmp_path, capsys, monkeypatch, options):
    build_directory = shutil.copytree(flows, tmp_path / "out")
    monkeypatch.chdir(flows.parent)
    run_cli(capsys, "tune", build_directory, *options)
    original_files, tuned_files = read_files(flows), read_files(build_directory)
    changed_names = {
        str(name)
        for name in original_files.keys() | tuned_files.keys()
        if original_files[name] != tuned_files[name]
    }
    assert {"spec_thresholds.c", "firmware.bin"} <= changed_names
    assert not {name for name in changed_names if "piece" in name}
    assert classify_on_firmware(build_directory, create_traffic(300, seed=1)) == classify_on_host(
        capsys, build_directory, "new.csv"
    )


def test_deployment_check_detects_threshold_mismatch(sessions):
    build = load_build(sessions)
    manifest, files = build.manifest, {name: build.read_file(name) for name in build.manifest.files}
    inputs = np.random.default_rng(0).integers(256, size=(20, 64), dtype=np.uint8)
    _, probabilities = build.classifier.predict_exits(inputs)
    exit_outputs, firmware = create_exit_outputs(probabilities, np.zeros(20)), manifest.firmware
    check_deployment(manifest, firmware, files, inputs, exit_outputs)
    early_thresholds, last_thresholds = manifest.thresholds
    inverted_thresholds = (
        tuple(0 if threshold else 65537 for threshold in early_thresholds),
        last_thresholds,
    )
    with pytest.raises(TccError, match="differ from the build's verdicts"):
        check_deployment(
            evolve(manifest, thresholds=inverted_thresholds), firmware, files, inputs, exit_outputs
        )


def test_replay_matches_device_tier_verdicts(sessions, capsys):
    replay = run_cli_json(capsys, "replay", sessions, CAPTURES)
    assert replay["differences"] == 0
    firmware_classes = [verdict["class"] for verdict in replay["verdicts"] if verdict["class"]]
    host_classes = [
        verdict["class"]
        for verdict in run_classify(capsys, sessions, CAPTURES)
        if verdict["tier"] == "device"
    ]
    assert 0 < len(firmware_classes) < replay["sessions"]
    assert sorted(firmware_classes) == sorted(host_classes)


def test_estimate_covers_device_tier_and_bounds_flash(sessions, capsys):
    spec = sessions.parent / "spec.tcspec"
    spec.write_text(spec.read_text() + "build { target = edge-cloud }")
    estimate = run_cli_json(capsys, "analyze", spec, "--data", CAPTURES)["targets"]["nucleo-f401re"]
    measured = json.loads((sessions / "manifest.json").read_text())["tiers"][0]["details"]
    measured = measured["firmware"]["measured"]
    assert estimate["cycles"] == pytest.approx(measured["cycles"], rel=0.25)
    assert estimate["flash_bytes"] >= measured["flash_bytes"]


@pytest.mark.parametrize(
    ("extra_section", "message"),
    [
        ("budget { flash < 2 KiB }", "over budget: `flash`"),
        ("budget { latency < 10 us }", "over budget: `latency`"),
        ("cloud { target = server, send = float32 }", "cannot send float32"),
        ("calibrate { method = per_bin }", "cannot be `per_bin`"),
    ],
)
def test_unsupported_device_setting_fails_before_training(tmp_path, capsys, extra_section, message):
    spec, options = (
        write_spec(tmp_path, DEVICE_SECTION + SESSIONS_SPEC + extra_section),
        ("--target", "edge-cloud"),
    )
    stderr = get_cli_error(
        capsys, "build", spec, *options, "--data", CAPTURES, "--out", tmp_path / "out"
    )
    assert message in stderr
    assert "train " not in stderr
