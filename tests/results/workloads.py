"""Writes synthetic inputs for timing the commands. A `scale` of 1 gives a typical size."""

from functools import cache

import numpy as np
import polars as pl

from tests.backends.models import ModelBuilder
from tests.data import create_flow_table, create_session_arrays, save_csv
from tests.results.runs import WORK_DIRECTORY
from tests.runtime.traffic.synthetic import write_mixed_capture
from tests.specs import write_spec

INPUT_DIRECTORY = WORK_DIRECTORY / "inputs"
LAYER_COUNT, ROW_COUNT, COLUMN_COUNT, SESSION_COUNT, CAPTURE_MB = 5, 50_000, 30, 3_000, 50


def write_model_spec(scale):
    stages = "  conv(16, 3), batchnorm, relu  # a stage\n" * (LAYER_COUNT * scale)
    data = 'data { source = dataset("iscx-12", length = 128 B) }'
    return write_spec(
        INPUT_DIRECTORY, f"{data}\nmodel m {{\n{stages}global_avgpool, dense(classes) }}", scale
    )


def write_search_spec():
    model = "model m { dense(16..64 by 16), relu, dense(8..32 by 8), relu, dense(classes) }"
    settings = "search { children = 4, finalists = 1, generations = 1 }"
    return write_spec(
        INPUT_DIRECTORY, f'data {{ source = table("data") }}\n{model}\n{settings}', "space"
    )


@cache
def write_table(scale):
    frame, rng = create_flow_table(ROW_COUNT * scale, seed=scale), np.random.default_rng(scale)
    noise = rng.lognormal(3, 2, (len(frame), COLUMN_COUNT - frame.width)).round(2)
    return save_csv(pl.DataFrame(noise).hstack(frame), INPUT_DIRECTORY / f"{scale}.csv")


@cache
def write_session_arrays(scale):
    inputs, labels = create_session_arrays(SESSION_COUNT * scale, length=128, seed=scale)
    inputs[:, 20:30] = inputs[:, 20:30] // 2 + 40 * labels[:, None]
    np.savez(path := _prepare_input_path(f"{scale}.npz"), sessions=inputs, labels=labels)
    return path


@cache
def write_capture(scale):
    write_mixed_capture(
        path := _prepare_input_path(f"{scale}.pcap"), CAPTURE_MB * scale * 1e6, seed=scale
    )
    return path


def write_tflite(scale):
    model = ModelBuilder((1, 1, 128, 1))
    x = model.input
    for _ in range(LAYER_COUNT * scale):
        x = model.add_conv(x, 24, (1, 3))
    path = _prepare_input_path(f"{scale}.tflite")
    path.write_bytes(model.serialize(model.add_dense(model.add_reduction(x, "MEAN"), 8)))
    return path


def _prepare_input_path(name):
    INPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    return INPUT_DIRECTORY / name
