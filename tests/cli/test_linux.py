"""End-to-end tests of builds for Linux targets, and of libraries for stored builds."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tcc
from tcc.pipeline import libraries, library_cache
from tcc.runtime.errors import TccError
from tcc.runtime.inference.exit_rule import compute_predictions, find_accepting_exits
from tcc.runtime.inference.tier_model import load_onnx_tier
from tcc.runtime.native.library import get_host_platform, read_library
from tcc.runtime.native.model import NativeTier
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
from tests.runtime.agent.harness import assert_matches_classify, run_edge, update_manifest
from tests.specs import write_spec

HOST = get_host_platform()
RELEASED = Path(__file__).parents[1] / "released"
CAPTURE = CAPTURES / "tls/tls-1.pcap"
CASCADE_SPEC = """
data { source = table("flows.csv") }
block head(width) { dense(width), relu, exit first { dense(classes) } }
model m {
  head(6)
  dense(8), relu, exit "second */" { dense(classes) }
  dense(7)
  on cloud { relu, dense(24), relu, dense(classes) }
}
device { target = nucleo-f401re }
unknown { false_reject_rate = 5% }
train { epochs = 10 }
thresholds { using = nsga2(10, generations = 3) }
"""


@pytest.fixture(scope="module")
def cascade(tmp_path_factory):
    """A cascade for a microcontroller, built with `--target server`."""
    directory = tmp_path_factory.mktemp("linux")
    save_csv(create_traffic(), directory / "flows.csv")
    return tcc.build(write_spec(directory, CASCADE_SPEC), target="server", out=directory / "out")


def test_server_build_has_sources_library_and_runtime(server_build):
    manifest = read_manifest(server_build)
    assert {"model.tflite", "run.sh", "m.c", "m.h", f"libtcc-{HOST}.so"} < manifest["files"].keys()
    assert not any(name.endswith(".elf") for name in manifest["files"])
    assert list(manifest["libraries"]) == [HOST]
    assert manifest["measured"]["basis"] == "estimated"
    assert manifest["measured"]["verified_inputs"] == manifest["libraries"][HOST]["verified_inputs"]
    assert manifest["measured"]["verified_inputs"] > 0


def test_rebuild_is_identical_and_mentions_no_microcontroller(server_build, tmp_path, capsys):
    spec = next(server_build.parent.glob("*.tcspec"))
    outputs = [run_cli(capsys, "build", spec, "--out", tmp_path / "out").out]
    assert read_files(tmp_path / "out") == read_files(server_build)
    outputs.append(run_cli(capsys, "analyze", spec, "--target", "server").out)
    outputs.append((server_build / "report.html").read_text().partition("</style>")[2])
    assert not re.findall(r"(?i)flash|firmware|emulat|\barm\b", " ".join(outputs))
    assert "was exact on" in outputs[0]


def test_stored_library_matches_the_reference_without_compiling(
    server_build, tmp_path, capsys, monkeypatch
):
    reference_build = shutil.copytree(server_build, tmp_path / "copy")
    update_manifest(reference_build, libraries={})
    expected_lines = run_classify(capsys, reference_build, CAPTURES)
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr("tcc.backends.firmware.int8_tier.run_reference", None)
    assert run_classify(capsys, server_build, CAPTURES) == expected_lines
    assert {line["unknown"] for line in expected_lines} == {False, True}
    lines, _ = run_edge(capsys, server_build, CAPTURE)
    assert_matches_classify(capsys, lines, server_build, CAPTURE)


def test_int8_agent_imports_no_heavy_package(server_build):
    script = (
        "import sys; from tcc.cli import main; assert main(sys.argv[1:]) == 0;"
        "print(sorted({'onnxruntime', 'polars', 'numba', 'jinja2'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, "edge", server_build, CAPTURE]
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "[]"


def test_commands_for_firmware_and_cascades_refuse_a_server_build(server_build, capsys):
    assert "not a microcontroller" in get_cli_error(capsys, "replay", server_build, CAPTURE)
    assert "is for server" in get_cli_error(capsys, "bench", server_build, "--port", "loop://")
    assert "is a single-tier build" in get_cli_error(capsys, "tune", server_build)


def test_bench_times_the_host_only(server_build, capsys, monkeypatch):
    monkeypatch.setattr("tcc.pipeline.benchmark.ROUND_COUNT", 1)
    result = run_cli_json(capsys, "bench", server_build)
    assert result["emulated"] is None
    assert result["host"]["single"] > 0


def test_linux_target_replaces_the_device_of_a_cascade(cascade):
    manifest = cascade.cascade
    assert (manifest.costs.legs[0].target, manifest.costs.legs[0].basis) == ("server", "estimated")
    assert manifest.origin.precisions == ("int8", "float32")
    assert set(manifest.libraries) == {"x86_64-linux", "aarch64-linux"}
    assert manifest.libraries[HOST].verified_inputs > 0


@pytest.mark.parametrize(
    ("layers", "setting", "is_cascade", "is_compiled"),
    [
        ("dense(4), dense(classes)", "", False, True),
        ("dense(4), on cloud { dense(classes) }", "", True, True),
        ("dense(4), on cloud { dense(classes) }", "cloud.send=float32", True, False),
        (
            "dense(4), exit a { dense(classes) }, dense(classes)",
            "calibrate.method=per_bin",
            True,
            False,
        ),
    ],
)
def test_device_is_compiled_if_c_can_express_it(layers, setting, is_cascade, is_compiled):
    text = (
        f"model m {{ {layers} }}, device {{ target = nucleo-f401re }}, cloud {{ target = server }}"
    )
    spec = tcc.load(text=text, set=["build.target=server", *filter(None, [setting])])
    assert spec.settings.is_cascade == is_cascade
    method = tcc.analyze(spec, classes=2, length=8).targets["server"].method
    assert ("int8" in method) == is_compiled


def test_analysis_on_a_linux_target_keeps_a_microcontrollers_precision():
    analysis = tcc.analyze("session-cascade", classes=5, target="server")
    assert analysis.targets["server"].fits
    assert "int8" in analysis.targets["server"].method


def test_cascade_library_matches_device_onnx(cascade):
    native_tier = NativeTier(read_library(cascade))
    onnx_tier = load_onnx_tier(cascade, cascade.manifest.tiers[0])
    inputs = cascade.features.encode_rows(create_traffic(1000, seed=1), raw=True)
    inputs[:4] = np.array([np.nan, np.inf, -np.inf, -1], np.float32)[:, None]
    expected = onnx_tier.run(inputs, np.zeros((2, 2), np.int32))
    predicted, scores = compute_predictions(expected.probabilities)
    thresholds = np.quantile(scores, [0.7, 0.5], axis=1, method="lower").T.copy()
    exits = find_accepting_exits(predicted, scores, thresholds)
    assert set(exits) == {0, 1, 2}

    actual = native_tier.run(inputs, thresholds)
    was_run = np.arange(2)[:, None] <= exits
    assert np.array_equal(actual.logits[was_run], expected.logits[was_run])
    assert np.array_equal(actual.probabilities[was_run], expected.probabilities[was_run])
    assert np.array_equal(actual.handoff[exits == 2], expected.handoff[exits == 2])
    assert np.array_equal(actual.unknown_scores, expected.unknown_scores)


def test_recalibration_recompiles_the_libraries(cascade, tmp_path):
    data = save_csv(create_traffic(1000, seed=2, skew=0.5), tmp_path / "new.csv")
    tuned = tcc.tune(cascade, data=data, out=tmp_path / "tuned")
    for library in tuned.manifest.libraries.values():
        assert tuned.manifest.files[library.file] != cascade.manifest.files[library.file]
    assert tuned.manifest.libraries == cascade.manifest.libraries


def test_library_of_another_abi_version_is_not_loaded(server_build, tmp_path):
    directory = shutil.copytree(server_build, tmp_path / "copy")
    stored = read_manifest(directory)["libraries"][HOST]
    update_manifest(directory, libraries={HOST: stored | {"abi_version": 0}})
    with pytest.raises(TccError, match="ABI version 0"):
        read_library(build := tcc.open_build(directory))
    library = read_library(build, library_cache.compile_host_library)
    assert library.data == build.read_file(stored["file"])


def test_released_firmware_gets_a_cached_library(tmp_path, capsys, monkeypatch):
    directory = shutil.copytree(RELEASED / "firmware", tmp_path / "firmware")
    files, data = read_files(directory), RELEASED / "sessions.npz"
    assert_matches_classify(capsys, run_edge(capsys, directory, data)[0], directory, data)
    assert read_files(directory) == files

    (templates := tmp_path / "templates").mkdir()
    (templates / "tier.c").write_text("1")
    monkeypatch.setattr("tcc.backends.__path__", [*tcc.backends.__path__, str(templates)])
    build, results = tcc.open_build(directory), iter([b"first", b"second"])
    monkeypatch.setattr(libraries, "compile_build_library", lambda *_: next(results))
    assert library_cache.compile_host_library(build).data == b"first"
    assert library_cache.compile_host_library(build).data == b"first"
    (templates / "tier.c").write_text("22")
    assert library_cache.compile_host_library(build).data == b"second"
