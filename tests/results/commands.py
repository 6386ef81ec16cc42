"""Times each command and its Python function, on a typical input and on one ten times larger."""

import shutil
import time
from functools import cache
from tempfile import TemporaryDirectory

import pytest

import tcc as api
from tests.data import CAPTURES
from tests.results import workloads
from tests.results.formatting import format_duration, format_memory
from tests.results.runs import WORK_DIRECTORY, run_tcc

SCALES = 1, 10
API_FUNCTION_NAMES = {"data": "audit", "eval": "evaluate"}
PROTOCOLS = CAPTURES.parent / "protocols.tcspec"
OUTPUT_DIRECTORY = WORK_DIRECTORY / "timed"
SPEC_LABEL = f"{workloads.LAYER_COUNT} stages"
TABLE_LABEL = f"{workloads.ROW_COUNT:,} rows of {workloads.COLUMN_COUNT}"
CAPTURE_LABEL = f"A capture of {workloads.CAPTURE_MB} MB"


def time_commands():
    write_table = workloads.write_table
    return _time_jobs(
        ("check", SPEC_LABEL, lambda scale: ([workloads.write_model_spec(scale)], {})),
        ("fmt", SPEC_LABEL, lambda scale: ([workloads.write_model_spec(scale)], {})),
        ("analyze", SPEC_LABEL, lambda scale: ([workloads.write_model_spec(scale)], {})),
        ("data", TABLE_LABEL, lambda scale: ([write_table(scale)], {})),
        (
            "data",
            f"{workloads.SESSION_COUNT:,} sessions",
            lambda scale: ([workloads.write_session_arrays(scale)], {}),
        ),
        (
            "extract",
            CAPTURE_LABEL,
            lambda scale: (
                [workloads.write_capture(scale)],
                {"out": WORK_DIRECTORY / "sessions.npz"},
            ),
        ),
        (
            "classify",
            CAPTURE_LABEL,
            lambda scale: ([_build_spec(PROTOCOLS), workloads.write_capture(scale)], {}),
        ),
        (
            "classify",
            TABLE_LABEL,
            lambda scale: ([_build_spec("flow-mlp"), write_table(scale)], {}),
        ),
        (
            "classify",
            "The same, by a cascade",
            lambda scale: ([_build_spec("flow-cascade"), write_table(scale)], {}),
        ),
        ("edge", "The same", lambda scale: ([_build_spec("flow-cascade"), write_table(scale)], {})),
        ("eval", TABLE_LABEL, lambda scale: ([_build_spec("flow-mlp"), write_table(scale)], {})),
        (
            "eval",
            "The same, by a cascade",
            lambda scale: ([_build_spec("flow-cascade"), write_table(scale)], {}),
        ),
        (
            "tune",
            TABLE_LABEL,
            lambda scale: (
                [_build_spec("flow-cascade")],
                {"data": write_table(scale), "out": OUTPUT_DIRECTORY},
            ),
        ),
        ("bench", TABLE_LABEL, lambda scale: ([_build_spec("flow-mlp"), write_table(scale)], {})),
        (
            "replay",
            "40 sessions",
            lambda scale: ([_build_spec(PROTOCOLS), _copy_captures(scale)], {}),
        ),
    )


def time_builds():
    def bind_spec(spec, write_data=workloads.write_table):
        return lambda scale: ([spec], {"data": write_data(scale), "out": OUTPUT_DIRECTORY})

    return _time_jobs(
        (
            "build",
            f"A `.tflite` of {workloads.LAYER_COUNT} layers",
            lambda scale: ([workloads.write_tflite(scale)], {"out": OUTPUT_DIRECTORY}),
        ),
        (
            "build",
            f"The demo's network, {workloads.SESSION_COUNT:,} sessions",
            bind_spec(PROTOCOLS, workloads.write_session_arrays),
        ),
        ("build", f"`flow-mlp`, {TABLE_LABEL}", bind_spec("flow-mlp")),
        ("build", "`flow-cascade`, the same", bind_spec("flow-cascade")),
        ("search", "Four small networks, the same", bind_spec(workloads.write_search_spec())),
    )


def _time_jobs(*jobs):
    rows = [["", "Usual input", "Command", "Ten times that", "Function", "Ten times that"]]
    for command, input_label, create_arguments in jobs:
        runs = [_time_command(command, *create_arguments(scale)) for scale in SCALES]
        # The first call only warms the imports.
        _, *calls = (_time_function(command, *create_arguments(scale)) for scale in (1, *SCALES))
        rows.append([f"`{command}`", input_label, *runs, *calls])
    return rows


def _time_command(command, arguments, options):
    """Return the formatted time and peak memory of a command, run with an empty cache."""
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    with TemporaryDirectory() as cache_directory:
        run = run_tcc(command, *arguments, *flags, cache_directory=cache_directory)
    return f"{format_duration(run.seconds)}, {format_memory(run.peak_bytes)}"


def _time_function(command, arguments, options):
    if not (function := getattr(api, API_FUNCTION_NAMES.get(command, command), None)):
        return ""
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    with TemporaryDirectory() as cache_directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCC_CACHE", cache_directory)
        start = time.perf_counter()
        function(*arguments, **options)
        return format_duration(time.perf_counter() - start)


@cache
def _build_spec(spec):
    directory, data = (
        WORK_DIRECTORY / f"usual-{getattr(spec, 'stem', spec)}",
        workloads.write_table(1),
    )
    run_tcc("build", spec, "--out", directory, "--data", CAPTURES if spec == PROTOCOLS else data)
    return directory


def _copy_captures(count):
    directory = workloads.INPUT_DIRECTORY / f"{count} captures"
    directory.mkdir(exist_ok=True)
    for number in range(count):
        shutil.copy(CAPTURES / "mqtt/mqtt-1.pcap", directory / f"{number}.pcap")
    return directory
