"""Tests the properties that every input representation must have."""

import json
import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
from attrs import evolve

from tcc.runtime.errors import TccError
from tcc.runtime.inputs.columns import NumberColumn, TextColumn
from tcc.runtime.inputs.features import Features, deserialize_features, serialize_features
from tcc.runtime.inputs.flow_statistics import PACKET_COUNT_COLUMN, FlowFeatures
from tcc.runtime.inputs.packet_sequences import PacketFeatures
from tcc.runtime.inputs.representation import Labelling
from tcc.runtime.inputs.session_bytes import SessionFeatures
from tcc.runtime.inputs.table_columns import TableFeatures
from tcc.runtime.traffic.options import FlowOptions, SequenceOptions, SessionOptions
from tcc.runtime.traffic.read import read_captures
from tests.data import CAPTURES

COUNT = NumberColumn(PACKET_COUNT_COLUMN, (0.0, 10.0, 1010.0), (5, 105, 255), missing=0)
SESSIONS = SessionFeatures(input_length=40, extractor=SessionOptions(length=40, timeout_s=None))
FLOWS = FlowFeatures(columns=(COUNT,), extractor=FlowOptions(window_s=5.0))
TABLE = TableFeatures(columns=(COUNT, TextColumn("proto", ("tcp", "udp"))))
PACKETS = PacketFeatures(options=SequenceOptions(count=4, length=9, gaps=True))
EXAMPLES = [SESSIONS, FLOWS, TABLE, PACKETS]


def test_examples_cover_every_representation():
    assert {type(features) for features in EXAMPLES} == set(get_args(Features))


@pytest.mark.parametrize("features", EXAMPLES)
def test_features_round_trip_through_json(features):
    features = evolve(features, labelling=Labelling(column="y", classes={"é": ("a*", "b")}))
    assert deserialize_features(serialize_features(features)) == features


@pytest.mark.parametrize("features", [FLOWS, TABLE])
def test_column_features_share_one_json_format(features):
    fields = json.loads(serialize_features(features))
    assert " ".join(fields) == "format_version kind columns low high origin extractor labelling"
    assert fields["kind"] == "table"


@pytest.mark.parametrize(
    ("substring", "replacement", "cause"),
    [('version": 1', 'version": 2', "format 2"), ("5, 105", "5", "corrupt"), ("{", "", "corrupt")],
)
def test_invalid_features_json_raises(substring, replacement, cause):
    with pytest.raises(TccError, match=cause):
        deserialize_features(serialize_features(TABLE).replace(substring, replacement))


@pytest.mark.parametrize("features", [features for features in EXAMPLES if features.extractor])
def test_samples_and_rows_encode_identically(features):
    (extraction,) = read_captures([next((CAPTURES / "ssh").iterdir())], features.extractor)
    expected = features.encode_rows(features.convert_samples(extraction.samples), raw=True)
    assert len(expected) > 0
    np.testing.assert_array_equal(features.encode_samples(extraction.samples), expected)


@pytest.mark.parametrize("features", EXAMPLES)
def test_generated_inputs_quantize_to_input_length(features):
    inputs = features.generate_inputs(7, np.random.default_rng(0))
    tensor = features.quantize_inputs(inputs, scale=2 / 255, zero_point=0)
    assert (tensor.shape, tensor.dtype) == ((7, features.input_length), np.int8)


def test_batch_module_does_not_import_polars():
    code = "import sys, tcc.runtime.inputs.batch; sys.exit('polars' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
