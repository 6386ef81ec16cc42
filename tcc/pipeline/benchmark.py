"""Times a single model in the emulator, on the host, in LiteRT and on a board."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from timeit import Timer

import numpy as np
from attrs import frozen

from tcc.backends.firmware.client import connect
from tcc.backends.firmware.emulator import Emulator
from tcc.backends.firmware.image import read_image
from tcc.backends.firmware.int8_tier import quantize_inputs
from tcc.backends.firmware.preprocessing import (
    compute_reference_inputs,
    make_slowest_cells,
    pack_rows,
)
from tcc.backends.firmware.verify import (
    Int8Rows,
    check_outputs,
    make_unpadded_inputs,
    sample_by_length,
    sum_cycles_by_layer,
)
from tcc.backends.targets.families import get_cpu_profile
from tcc.compiler.analysis.cost import PREPROCESSING
from tcc.pipeline.builds import Build
from tcc.runtime.artifact.manifest import TFLITE_FILE
from tcc.runtime.board.protocol import FrameKind
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.encoding import read_inputs
from tcc.runtime.inputs.flow_statistics import FlowFeatures
from tcc.runtime.inputs.packet_sequences import PacketFeatures
from tcc.runtime.inputs.session_bytes import SessionFeatures
from tcc.runtime.inputs.table_columns import TableFeatures

EMULATED_INPUT_COUNT = 16
HOST_INPUT_COUNT = 64
BATCH_SECONDS = 0.1  # on one core: long enough to amortize starting a thread on every core
MAX_BATCH_BYTES = 1 << 26
BatchFunction = Callable[[Int8Rows], Int8Rows]  # (n, input bytes) to (n, output bytes)

ROUND_COUNT = 10
ROUND_SECONDS = 0.02


@frozen
class EmulatedTiming:
    basis: str
    method: str
    clock_hz: float
    mean_cycles: int  # the sum of `layers`, plus the cycles between layers
    max_cycles: int
    layers: dict[str, int]  # mean cycles, except the worst case for a table's preprocessing


@frozen
class HostTiming:
    """Holds the wall time per input, in seconds. `litert` is None if LiteRT is not installed."""

    single: float
    batched: float
    litert: float | None


@frozen
class BoardTiming:
    clock_hz: int
    cycles: tuple[int, ...]  # per input; empty without a cycle counter, as in QEMU


@frozen
class Benchmark:
    name: str
    target: str
    inputs: str
    emulated: EmulatedTiming | None  # None for a Linux target
    host: HostTiming
    isa: str  # of this machine's kernels
    board: BoardTiming | None


def benchmark_build(build: Build, data_path: Path | None, port: str | None) -> Benchmark:
    manifest = build.firmware
    if port and not manifest.target.is_microcontroller:
        raise TccError(
            f"--port requires firmware, but {build.folder} is for {manifest.target.name}"
        )
    inputs, description = make_unpadded_inputs(manifest.input_bytes), "full length, the worst case"
    if data_path:
        batches = read_inputs(build.input_features, data_path)
        arrays = [quantize_inputs(batch.inputs, manifest.input) for batch in batches]
        if not any(map(len, arrays)):
            raise TccError(f"{data_path} contains no event to classify")
        inputs = np.concatenate(arrays)
        description = f"a sample of the {len(inputs):,} in {data_path}"
    sample = sample_by_length(inputs, EMULATED_INPUT_COUNT)
    board = _time_on_board(build, port, sample) if port else None
    emulation = _time_in_emulator(build, sample) if manifest.target.is_microcontroller else None
    host = _time_on_host(build, sample_by_length(inputs, HOST_INPUT_COUNT))
    isa = build.int8_tier.compile_for_host().isa
    return Benchmark(manifest.name, manifest.target.name, description, emulation, host, isa, board)


def _time_on_board(build: Build, port: str, inputs: Int8Rows) -> BoardTiming:
    """Time `inputs` on the board. A table model runs raw rows instead, to time preprocessing."""
    manifest, run = build.firmware, build.int8_tier.run_int8
    with connect(build.folder, manifest.target, port) as client:

        def time_rows(rows: Int8Rows, expected: Int8Rows, frame_kind: FrameKind) -> BoardTiming:
            responses = [client.classify(row, frame_kind) for row in rows]
            check_outputs("the board", np.array([item.output for item in responses]), expected)
            cycles = tuple(response.cycles for response in responses if response.cycles)
            return BoardTiming(client.clock_hz, cycles)

        timing = time_rows(inputs, run(inputs), FrameKind.CLASSIFY)
        match features := build.features if manifest.learned else None:
            case None | SessionFeatures() | PacketFeatures():
                return timing
            case FlowFeatures() | TableFeatures():
                cells = make_slowest_cells(features)
                expected = run(compute_reference_inputs(features, manifest.input, cells))
                return time_rows(pack_rows(features, cells), expected, FrameKind.ADDON)


def _time_in_emulator(build: Build, inputs: Int8Rows) -> EmulatedTiming:
    manifest, cpu = build.firmware, get_cpu_profile(build.firmware.target)
    build.read_file("model.elf")  # verifies its checksum
    image = read_image(build.folder / "model.elf")
    sizes = manifest.input_bytes, manifest.output_bytes
    calls = list(map(Emulator(image, manifest.entry, *sizes, manifest.target).measure_call, inputs))
    totals = sum((sum_cycles_by_layer(call, manifest.functions) for call in calls), Counter[str]())
    layers = {name: totals[name] // len(calls) for name in manifest.measured.layers}
    if preprocessing_cycles := manifest.measured.front_end.cycles:
        layers.pop(PREPROCESSING, None)
        layers = {PREPROCESSING: preprocessing_cycles, **layers}
    cycles = [preprocessing_cycles + call.cycles for call in calls]
    mean_cycles, clock_hz = sum(cycles) // len(cycles), manifest.target.clock
    return EmulatedTiming(cpu.basis, cpu.method, clock_hz, mean_cycles, max(cycles), layers)


def _time_on_host(build: Build, inputs: Int8Rows) -> HostTiming:
    run = build.int8_tier.compile_for_host()
    litert = load_litert(build.read_file(TFLITE_FILE))
    single_runs = [disable_batching(run), litert] if litert else [disable_batching(run)]
    single_seconds, *litert_seconds = measure_seconds_per_input(single_runs, inputs)
    row_count = min(round(BATCH_SECONDS / single_seconds), MAX_BATCH_BYTES // inputs.shape[1])
    batch = np.tile(inputs, (1 + row_count // len(inputs), 1))
    (batched_seconds,) = measure_seconds_per_input([run], batch)
    return HostTiming(single_seconds, batched_seconds, litert_seconds[0] if litert else None)


def measure_seconds_per_input(runs: list[BatchFunction], inputs: Int8Rows) -> list[float]:
    """Return each function's wall time per input, in the fastest of `ROUND_COUNT` rounds.

    The functions alternate, so that a change in the machine's load affects them equally.
    """
    timers = [Timer(partial(run, inputs)) for run in runs]
    call_counts = {timer: max(1, round(ROUND_SECONDS / timer.timeit(1))) for timer in timers}
    rounds = [
        [timer.timeit(count) / count / len(inputs) for timer, count in call_counts.items()]
        for _ in range(ROUND_COUNT)
    ]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def disable_batching(run: BatchFunction) -> BatchFunction:
    """Wrap `run` to call it once per input, as when events are classified on arrival."""
    return lambda inputs: np.concatenate([run(row) for row in inputs[:, None]])


def load_litert(tflite: bytes) -> BatchFunction | None:
    """Return a function that runs `tflite` in LiteRT, or None if LiteRT is not installed.

    It uses the default kernels and one thread, and invokes the interpreter once per input.
    """
    if find_spec("ai_edge_litert") is None:
        return None
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=tflite, num_threads=1)
    interpreter.allocate_tensors()
    input_details = interpreter.get_input_details()[0]
    output_index = interpreter.get_output_details()[0]["index"]

    def run_batch(inputs: Int8Rows) -> Int8Rows:
        outputs, rows = [], inputs.astype(input_details["dtype"], copy=False)
        for row in rows.reshape(-1, *input_details["shape"]):
            interpreter.set_tensor(input_details["index"], row)
            interpreter.invoke()
            outputs.append(interpreter.get_tensor(output_index).ravel())
        return np.array(outputs)

    return run_batch
