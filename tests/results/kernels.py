"""Compares the generated C with CMSIS-NN, published records and LiteRT."""

import gzip
import json
from functools import cache

import numpy as np
from attrs import evolve

from tcc.backends.c.emit import generate_sources
from tcc.backends.firmware.host import detect_host_isa
from tcc.backends.firmware.toolchain import Compiler
from tcc.backends.importers.tflite.read import read_tflite
from tcc.pipeline.benchmark import measure_seconds_per_input
from tests.backends.c.parity import link_model, make_edge_case_inputs, make_target
from tests.backends.models import run_tflite_micro
from tests.benchmarks.test_kernels import BATCH_SIZE, MODELS, RUNNERS
from tests.results.formatting import format_ratio
from tests.results.sources import locate_iscx, require_shared_path

SESSION_COUNT, REPEAT_COUNT = 16, 6

# Per model: millions of cycles on a physical Cortex-M4, the publisher, and the board's wait states.
RECORDS = {
    "session_cnn": (9.69, "X-CUBE-AI, in Chehade et al.", 2),
    "mlperf_kws": (5.18, "X-CUBE-AI 9.0, MLPerf Tiny v1.2", 5),
    "mlperf_ic": (19.8, "X-CUBE-AI 9.0, MLPerf Tiny v1.2", 5),
    "mlperf_vww": (10.7, "X-CUBE-AI 9.0, MLPerf Tiny v1.2", 5),
    "mlperf_ad": (0.486, "Plumerai, MLPerf Tiny v1.1", 5),
}


def compare_with_cmsis_nn():
    baselines = json.loads(require_shared_path("models/cmsis_nn.json").read_bytes())["models"]
    speed_headings = ["Worst cycles", "CMSIS-NN's", "Faster", "On real sessions"]
    rows = [["Model", *speed_headings, "RAM", "CMSIS-NN's", "Flash against CMSIS-NN's"]]
    for name in MODELS:
        baseline, (emulator, worst_cycles) = baselines[name], _measure_worst_case(name, 2)
        sessions = _sample_iscx_sessions() if baseline["family"] == "sessions" else []
        cycles = [emulator.measure_call(session).cycles for session in sessions]
        rows.append(
            [
                f"`{name}`",
                f"{worst_cycles:,}",
                f"{baseline['cycles']:,}",
                format_ratio(baseline["cycles"], worst_cycles, 2),
                format_ratio(baseline["cycles"], np.mean(cycles), 2) if cycles else "",
                f"{emulator.ram_bytes:,} B",
                f"{baseline['ram_bytes']:,} B",
                format_ratio(emulator.flash_bytes, baseline["flash_bytes"], 2),
            ]
        )
    return rows


def compare_with_records():
    rows = [["Model", "Record", "By", "Wait states", "tcc, emulated", "Record against tcc"]]
    for name, (record, publisher, wait_states) in RECORDS.items():
        megacycles = _measure_worst_case(name, wait_states)[1] / 1e6
        cells = f"{megacycles:#.3g} M", format_ratio(record, megacycles, 2)
        rows.append([f"`{name}`", f"{record} M", publisher, wait_states, *cells])
    return rows


def compare_with_litert():
    single_heading = f"tcc with `{detect_host_isa()}`, one input a call"
    rows = [["Model", single_heading, "LiteRT", "Faster", "tcc, in batches"]]
    for name in MODELS:
        data = require_shared_path(f"models/{name}.tflite").read_bytes()
        shape = BATCH_SIZE, read_tflite(data).graph.input.size
        inputs = np.random.default_rng(0).integers(-127, 128, shape, np.int8)
        runs = [create_runner(data) for create_runner in RUNNERS.values()]
        timings = [measure_seconds_per_input(runs, inputs) for _ in range(REPEAT_COUNT)]
        batched, single, litert = np.min(timings, axis=0) * 1e6
        cells = f"{single:.1f}", f"{litert:.1f}", format_ratio(litert, single), f"{batched:.1f}"
        rows.append([f"`{name}`", *cells])
    return rows


@cache
def _measure_worst_case(name, wait_states):
    data = require_shared_path(f"models/{name}.tflite").read_bytes()
    model, target = read_tflite(data), evolve(make_target(), wait_states=wait_states)
    emulator = link_model(generate_sources(model, target, name="model"), Compiler(target))
    unpadded_inputs = make_edge_case_inputs(model.graph.input.size)[[5, 7, 9]]
    runs = [emulator.measure_call(row) for row in unpadded_inputs]
    assert [run.output.tolist() for run in runs] == run_tflite_micro(data, unpadded_inputs).tolist()
    return emulator, max(run.cycles for run in runs)


def _sample_iscx_sessions():
    """Return ISCX test sessions at evenly spaced quantiles of length."""
    idx_bytes = gzip.decompress((locate_iscx() / "t10k-images-idx3-ubyte.gz").read_bytes())
    sessions = np.frombuffer(idx_bytes, np.uint8, offset=16).reshape(-1, 784)
    sorted_rows = sessions[np.argsort(np.argmax(sessions[:, ::-1] > 0, axis=1), kind="stable")]
    step = len(sessions) / SESSION_COUNT
    return (sorted_rows[np.arange(step / 2, len(sessions), step).astype(int)] ^ 0x80).view(np.int8)
