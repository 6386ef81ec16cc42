"""Renaming a Python class or field must not change a stored key or the identity of a search.

`released/keys.txt` has a line for each kind of JSON object that tcc stores or prints, with its
keys. `released/constructs.json` has the hashes that version 0.1.0 computed for `constructs.tcspec`.
"""

import json
from pathlib import Path
from random import Random
from typing import get_args, get_type_hints

import attrs
import pytest

import tcc
from tcc.backends.firmware.record import FirmwareRecord
from tcc.compiler.cascade.evaluation import CascadeScores
from tcc.compiler.cascade.metrics import ExitOutputs
from tcc.compiler.cascade.record import CascadeRecord
from tcc.compiler.data.scoring import PerFileEvaluation
from tcc.compiler.elaborate.space import draw_candidate
from tcc.compiler.search.journal import _JournalEntry
from tcc.compiler.search.problem import compute_fingerprint
from tcc.compiler.search.space import compute_graph_key
from tcc.pipeline.benchmark import Benchmark
from tcc.pipeline.manifest import BuildManifest, dump_json
from tcc.runtime.artifact.manifest import CASCADE, FIRMWARE
from tcc.runtime.inference.profile import Profile
from tcc.runtime.inputs.session_bytes import SessionFeatures
from tcc.runtime.inputs.table_columns import TableFeatures
from tcc.runtime.stored_names import (
    format_stored_repr,
    get_converter,
    get_stored_key,
)
from tcc.runtime.traffic.options import FlowOptions

RELEASED = Path(__file__).with_name("released")
HASHES = json.loads((RELEASED / "constructs.json").read_text())
STORED_TYPES = (
    BuildManifest,
    CascadeRecord,
    FirmwareRecord,
    ExitOutputs,
    _JournalEntry,
    Profile,
    SessionFeatures,
    TableFeatures,
    FlowOptions,
    Benchmark,
    PerFileEvaluation,
    CascadeScores,
)


def find_record_types(annotation):
    """Yield the attrs classes that `annotation` contains, at any depth."""
    if isinstance(annotation, type) and attrs.has(annotation):
        yield annotation
        children = get_type_hints(annotation).values()
    else:
        children = get_args(annotation)
    for child in children:
        yield from find_record_types(child)


def collect_key_sets():
    record_types = {nested for root in STORED_TYPES for nested in find_record_types(root)}
    manifests = (
        dump_json(tcc.open_build(RELEASED / build_name).manifest)
        for build_name in (FIRMWARE, CASCADE)
    )
    top_level_keys = [set(json.loads(manifest)) for manifest in manifests]  # of several classes
    return top_level_keys + [
        set(map(get_stored_key, attrs.fields(record_type))) for record_type in record_types
    ]


@pytest.fixture(scope="module")
def spec():
    return tcc.load(RELEASED / "constructs.tcspec").settings


def test_released_keys_are_unchanged():
    key_sets = collect_key_sets()
    lines = (RELEASED / "keys.txt").read_text().splitlines()
    assert [line for line in lines if not any(set(line.split()) <= keys for keys in key_sets)] == []


def test_search_fingerprints_are_unchanged(spec):
    parts = {
        "model": spec.get_model(None),
        "blocks": tuple(spec.blocks.values()),
        "lengths": spec.lengths,
        "tiers": tuple(spec.tiers.items()),
        "target": spec.get_target("chip"),
        "budget": spec.budget,
        "train": spec.train,
        "calibrate": spec.calibrate,
        "thresholds": spec.thresholds,
    }
    assert {name: compute_fingerprint(part) for name, part in parts.items()} == HASHES[
        "fingerprints"
    ]


def test_network_keys_are_unchanged(spec):
    graphs = [
        draw_candidate(spec, spec.get_model(None), 256, 3, Random(seed)).graph for seed in range(8)
    ]
    assert list(map(compute_graph_key, graphs)) == HASHES["networks"]


def test_renamed_class_and_field_keep_stored_names():
    @attrs.frozen
    class Renamed:
        stored_name = "Original"
        index: int = attrs.field(metadata={"key": "place"})

    assert get_converter().unstructure(Renamed(3)) == {"place": 3}
    assert get_converter().structure({"place": 3}, Renamed) == Renamed(3)
    assert format_stored_repr((Renamed(3),)) == "(Original(place=3),)"
