"""Small synthetic data sets in the input formats that tcc reads."""

import gzip
import struct
from pathlib import Path

import numpy as np
import polars as pl

import tcc.examples
from tcc.dsl.data_settings import Data, Table

CAPTURES = Path(tcc.examples.__file__).parent / "captures"


def create_flow_table(count=600, seed=0):
    """Return three overlapping classes that differ only in a heavy-tailed `size` column."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    return pl.DataFrame(
        {
            "duration": rng.exponential(size=count).round(4),
            "size": np.exp(rng.normal(4 + 3 * labels)).round(),
            "proto": rng.choice(["tcp", "udp", "icmp"], count),
            "label": np.array(["normal", "scan", "flood"])[labels],
        }
    )


def save_csv(frame, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.write_csv(path)
    return path


def create_table_settings(frame, directory, **settings):
    """Save `frame` as a CSV file, and return a `data` section that reads it."""
    return Data(source=Table(save_csv(frame, directory / "flows.csv")), **settings)


def create_session_arrays(count=600, length=96, classes=3, seed=0):
    """Return random session bytes and their labels, in ascending label order."""
    rng = np.random.default_rng(seed)
    labels = np.sort(rng.integers(classes, size=count))
    return rng.integers(256, size=(count, length), dtype=np.uint8), labels


def encode_idx(array):
    array = np.asarray(array, np.uint8)
    return (
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
    )


def save_idx(directory, prefix, inputs, labels, suffix=".gz"):
    compress = gzip.compress if suffix else bytes
    (directory / f"{prefix}-images-idx3-ubyte{suffix}").write_bytes(compress(encode_idx(inputs)))
    (directory / f"{prefix}-labels-idx1-ubyte{suffix}").write_bytes(compress(encode_idx(labels)))
