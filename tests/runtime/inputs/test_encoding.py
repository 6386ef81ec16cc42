import numpy as np
import polars as pl
import pytest
from attrs import evolve

from tcc.runtime.errors import TccError
from tcc.runtime.inputs.columns import NumberColumn, TextColumn
from tcc.runtime.inputs.encoding import read_inputs
from tcc.runtime.inputs.session_bytes import SessionFeatures
from tcc.runtime.inputs.table_columns import TableFeatures
from tcc.runtime.traffic.options import SessionOptions
from tcc.runtime.traffic.read import read_sessions
from tests.data import CAPTURES, save_csv

SIZE = NumberColumn("Flow Size", (0.0, 10.0, 1010.0), (5, 105, 255), missing=0)
TABLE = TableFeatures(columns=(SIZE, TextColumn("proto", ("tcp", "6"))), low=0, high=255)
SESSIONS = SessionFeatures(input_length=40, extractor=SessionOptions(length=40, timeout_s=None))
CAPTURE = next((CAPTURES / "ssh").iterdir())


def encode_columns(directory, **columns):
    (batch,) = read_inputs(TABLE, save_csv(pl.DataFrame(columns), directory / "new.csv"))
    return batch


def test_number_column_interpolates_and_clamps():
    numbers = [-np.inf, -1, 0, 2.55, 10, 510, 1010, 1e300, np.nan]
    assert SIZE.encode_levels(numbers).tolist() == [5, 5, 5, 30, 105, 180, 255, 255, 0]


def test_columns_match_by_name_and_unknown_text_encodes_as_zeros(tmp_path):
    batch = encode_columns(
        tmp_path, PROTO=["tcp", "gre", None], more=[1, 2, 3], flow_size=[0, 10, None]
    )
    assert batch.inputs.tolist() == [[5, 255, 0], [105, 0, 0], [0, 0, 0]]


def test_numeric_cells_match_text_values(tmp_path):
    assert encode_columns(tmp_path, flow_size=[0], proto=[6]).inputs.tolist() == [[5, 0, 255]]


def test_text_matches_ignoring_case(tmp_path):
    batch = encode_columns(tmp_path, flow_size=[0], proto=["TCP"])
    assert batch.inputs.tolist() == [[5, 255, 0]]
    assert batch.warnings == ("in column 'proto', read 'TCP' as 'tcp'",)


@pytest.mark.parametrize(
    ("name", "trained_text", "new_text"), [("history", "ShA", "sha"), ("flags", "e s", "e S")]
)
def test_flag_columns_are_case_sensitive(tmp_path, name, trained_text, new_text):
    features = evolve(TABLE, columns=(TextColumn(name, (trained_text,)),))
    frame = pl.DataFrame({"size": [1, 2], name: [trained_text, new_text]})
    path = save_csv(frame, tmp_path / "new.csv")
    assert next(read_inputs(features, path)).inputs.tolist() == [[255], [0]]


def test_parsed_numbers_match_original_spelling(tmp_path):
    features = evolve(TABLE, columns=(TextColumn("flags", ("1b", "02", "0.0")),))
    (path := tmp_path / "new.csv").write_text("size,flags\n1,02\n2,0.0\n")
    assert next(read_inputs(features, path)).inputs.tolist() == [[0, 255, 0], [0, 0, 255]]


def test_omitted_json_field_is_missing(tmp_path):
    (path := tmp_path / "conn.json").write_text('{"proto": "tcp"}\n')
    (batch,) = read_inputs(TABLE, path)
    assert batch.inputs.tolist() == [[0, 255, 0]]
    assert "no record sets 'Flow Size'" in batch.warnings[0]


def test_missing_column_error_names_column(tmp_path):
    with pytest.raises(TccError, match=r"new\.csv: the table lacks the column\(s\) 'Flow Size'"):
        encode_columns(tmp_path, size=[1], proto=["tcp"])


def test_captures_use_training_extractor():
    (batch,) = read_inputs(SESSIONS, CAPTURE)
    np.testing.assert_array_equal(batch.inputs, read_sessions(CAPTURE).samples[:, :40])


@pytest.mark.parametrize("features", [TABLE, evolve(SESSIONS, extractor=None)])
def test_features_without_extractor_reject_captures(features):
    with pytest.raises(TccError, match="tcc did not extract its training features"):
        list(read_inputs(features, CAPTURE))


def test_session_features_reject_table(tmp_path):
    with pytest.raises(TccError, match="reads session bytes"):
        list(
            read_inputs(SESSIONS, save_csv(pl.DataFrame({"a": [1], "b": [2]}), tmp_path / "a.csv"))
        )


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (0, 1), (-3, 0.5)])
def test_levels_include_zero_and_cover_range(low, high):
    features = evolve(TABLE, low=low, high=high)
    assert 0 in features.dequantize_levels()
    assert features.input_range == pytest.approx((low, high), abs=0.51 * (high - low) / 255)
