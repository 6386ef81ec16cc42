"""Tests that every cost metric and budget check of a table model includes its preprocessing."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tcc
from tcc.backends.firmware.preprocessing import make_slowest_cells, pack_rows
from tcc.cli import main
from tcc.pipeline.builds import load_build
from tests.backends.firmware.builds import require_programs, run_qemu
from tests.cli.harness import run_cli_json
from tests.data import create_flow_table, save_csv

SPEC = """data { source = table("flows.csv") }
model m { dense(8), relu, dense(classes) }
train { epochs = 1 }
"""
CASCADE_SPEC = """data { source = table("flows.csv") }
model m { dense(8), relu, exit early { dense(classes) }, on cloud { dense(classes) } }
train { epochs = 1 }
device { target = nucleo-f401re }
cloud { target = server }
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("preprocessing")
    noise = np.random.default_rng(0).exponential(size=(20, 600))
    save_csv(
        create_flow_table().with_columns(**{f"x{i}": x for i, x in enumerate(noise)}),
        root / "flows.csv",
    )
    (root / "m.tcspec").write_text(SPEC)
    tcc.build(root / "m.tcspec", out=root / "build")
    return root


@pytest.fixture(scope="module")
def build(directory):
    return load_build(directory / "build")


def test_manifest_cycles_match_independent_counter(shared, build, tmp_path):
    def measure_cycles(elf, entry, row, output_bytes):
        (tmp_path / "row").write_bytes(row.tobytes())
        command = [sys.executable, shared / "tools/m4meter.py", build.folder / elf, entry]
        sizes = f"--input-size={row.size}", f"--output-size={output_bytes}"
        output = subprocess.check_output([*command, tmp_path / "row", *sizes])
        return json.loads(output)["cycles_with_wait_states"]["max"]

    manifest, row = build.manifest, pack_rows(build.features, make_slowest_cells(build.features))[0]
    inputs = np.ones(manifest.input_bytes, np.int8)
    cycles = measure_cycles("firmware.elf", "prepare_request_row", row, manifest.input_bytes)
    cycles += measure_cycles("model.elf", manifest.entry, inputs, manifest.output_bytes)
    assert manifest.measured.cycles == pytest.approx(cycles, rel=0.03)
    assert manifest.measured.latency_seconds == manifest.measured.cycles / 84e6
    assert manifest.measured.energy_joules == 0.25 * manifest.measured.latency_seconds


def test_analyze_bench_and_report_match_manifest(directory, build, capsys):
    measured = build.manifest.measured
    estimate = run_cli_json(capsys, "analyze", directory / "m.tcspec")["targets"]["nucleo-f401re"]
    assert estimate["cycles"] == pytest.approx(measured.cycles, rel=0.1)
    emulated = run_cli_json(capsys, "bench", build.folder)["emulated"]
    assert emulated["max_cycles"] == pytest.approx(measured.cycles, rel=0.01)
    assert emulated["layers"]["preprocessing"] == measured.front_end.cycles > measured.cycles / 3
    report = (build.folder / "report.html").read_text(encoding="utf-8")
    assert f"with its preprocessing, takes {measured.cycles:,} cycles" in report


@require_programs("qemu-system-arm")
def test_bench_sends_raw_rows_to_board(build, capsys):
    with run_qemu(build.folder / "firmware.bin") as port:
        assert (
            run_cli_json(capsys, "bench", build.folder, "--port", port)["board"]["clock_hz"] == 16e6
        )


def test_latency_budget_includes_preprocessing(directory, build, capsys):
    measured, spec = build.manifest.measured, directory / "tight.tcspec"
    limit_us = 1.3 * (measured.cycles - measured.front_end.cycles / 2) / 84
    spec.write_text(
        f"{SPEC}build {{ target = nucleo-f401re }}\nbudget {{ latency <= {limit_us:.1f} us }}"
    )
    assert main(["check", str(spec)]) != 0
    assert "`preprocessing` takes the most" in " ".join(capsys.readouterr().err.split())


def test_search_trials_include_preprocessing(directory, build):
    spec = directory / "space.tcspec"
    space = SPEC.replace("dense(8)", "dense(4 | 6 | 8)")
    spec.write_text(space + "search { generations = 1, children = 2, finalists = 1 }")
    result = tcc.search(spec, out=directory / "search", workers=1)
    measured = build.manifest.measured
    for trial in result.trials:
        assert measured.front_end.cycles < trial.estimated.cycles < 1.1 * measured.cycles
    assert result.best.outcome.measured.cycles == pytest.approx(
        result.best.estimated.cycles, rel=0.1
    )


def test_first_exit_cost_includes_preprocessing(directory, build):
    (directory / "cascade.tcspec").write_text(CASCADE_SPEC)
    cascade = tcc.build(directory / "cascade.tcspec", out=directory / "cascade").cascade
    firmware = cascade.firmware
    preprocessing_cycles = firmware.measured.layers["preprocessing"].cycles
    assert preprocessing_cycles == pytest.approx(build.manifest.measured.front_end.cycles, rel=0.05)
    assert preprocessing_cycles < firmware.seconds[0] * 84e6 <= firmware.measured.cycles


def test_cascade_cost_without_exits_matches_firmware(directory):
    layers = "dense(8), relu, {} dense(128), relu, dense(64), relu, dense(classes)"
    cascade_layers = layers.format("exit early { dense(classes) }, on cloud {") + " }"
    specs = {
        "plain": SPEC.replace("dense(8), relu, dense(classes)", layers.format("")),
        "split": re.sub(r"model m .*", f"model m {{ {cascade_layers} }}", CASCADE_SPEC),
    }
    builds = {}
    for name, text in specs.items():
        (directory / f"{name}.tcspec").write_text(text)
        builds[name] = tcc.build(directory / f"{name}.tcspec", out=directory / name)
    expected_seconds = builds["plain"].measured.latency_seconds
    seconds = builds["split"].cascade.costs.seconds_without_exits
    assert seconds == pytest.approx(expected_seconds, rel=0.2)


def test_tune_adds_preprocessing_once_to_version_0_1_cascade(tmp_path):
    released_directory = shutil.copytree(
        Path(__file__).parents[1] / "released", tmp_path / "released"
    )
    stored_manifest = tcc.open_build(released_directory / "cascade").cascade
    expected = tcc.build(released_directory / "flows.tcspec", out=tmp_path / "new").cascade.costs
    for _ in range(2):
        tuned_manifest = tcc.tune(
            released_directory / "cascade", point=stored_manifest.point
        ).cascade
        assert tuned_manifest.costs.legs[0].seconds == pytest.approx(
            expected.legs[0].seconds, rel=0.15
        )
        added_joules = tuned_manifest.outcome.joules - stored_manifest.outcome.joules
        assert added_joules > 0
        assert tuned_manifest.front[0].energy - stored_manifest.front[0].energy == pytest.approx(
            added_joules
        )


def test_tune_adds_preprocessing_to_stored_firmware_costs(directory, tmp_path):
    (directory / "cascade.tcspec").write_text(CASCADE_SPEC)
    expected = tcc.build(directory / "cascade.tcspec", out=tmp_path / "old").cascade
    manifest = json.loads((path := tmp_path / "old/manifest.json").read_text())
    firmware, costs = manifest["tiers"][0]["details"]["firmware"], manifest["costs"]
    cycles = firmware["measured"]["layers"].pop("preprocessing")["cycles"]
    firmware["measured"]["cycles"] -= cycles
    for seconds in firmware["seconds"], costs["legs"][0]["seconds"]:
        seconds[0] -= cycles / 84e6
    del costs["includes_preprocessing"]
    path.write_text(json.dumps(manifest))
    tuned_build = tcc.tune(tmp_path / "old", point=expected.point)
    assert tuned_build.measured.cycles == expected.firmware.measured.cycles
    assert tuned_build.cascade.outcome.joules == pytest.approx(expected.outcome.joules)


def test_resume_adds_preprocessing_to_version_0_1_trials(directory, build):
    spec, output_directory = directory / "stored.tcspec", directory / "stored"
    space = SPEC.replace("dense(8)", "dense(4 | 6 | 8)")
    spec.write_text(space + "search { generations = 1, children = 2, finalists = 1 }")
    expected = tcc.search(spec, out=output_directory, workers=1).trials
    header, *lines = map(json.loads, (output_directory / "journal.jsonl").read_text().splitlines())
    for trial in filter(None, (line["trial"] for line in lines)):
        del trial["includes_preprocessing"]
        for usage in filter(None, (trial["estimated"], trial["outcome"]["measured"])):
            usage["cycles"] -= build.manifest.measured.front_end.cycles
    (output_directory / "journal.jsonl").write_text(
        "".join(json.dumps(x) + "\n" for x in (header, *lines))
    )
    resumed_trials = tcc.search(spec, out=output_directory, workers=1).trials
    expected_cycles = [trial.usage.cycles for trial in expected]
    assert [trial.usage.cycles for trial in resumed_trials] == pytest.approx(
        expected_cycles, rel=0.05
    )
