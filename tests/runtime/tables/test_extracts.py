"""Tests that an extracted flow table keeps its extraction options when another tool rewrites it."""

import json

import polars as pl
import pytest

from tcc.cli import main
from tcc.compiler.data.load import load_dataset
from tcc.dsl.data_settings import Data, Table
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.encoding import read_inputs
from tcc.runtime.inputs.features import deserialize_features, serialize_features
from tcc.runtime.tables.names import EXTRACTOR_COLUMN
from tcc.runtime.traffic.moore import FLOW_FEATURES
from tests.data import CAPTURES
from tests.disk import limit_file_size


@pytest.fixture(scope="module")
def extract_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("extract") / "flows.parquet"
    assert main(["extract", str(CAPTURES), "--flows", "--window", "5", "--out", str(path)]) == 0
    return path


@pytest.fixture
def relabelled_frame(extract_path):
    return pl.read_parquet(extract_path).with_columns(label=pl.col("class").is_in(["ssh", "tls"]))


def load_features(path):
    return load_dataset(Data(source=Table(path, label="label"))).features


@pytest.mark.parametrize("method_name", ["write_parquet", "write_csv"])
def test_relabelled_extract_keeps_extraction_options(relabelled_frame, tmp_path, method_name):
    getattr(relabelled_frame, method_name)(path := tmp_path / "relabelled")
    features = load_features(path)
    assert features.extractor.window_s == 5
    assert {column.name for column in features.columns} <= set(FLOW_FEATURES)
    (batch,) = read_inputs(features, CAPTURES / "ssh/ssh-1.pcap")
    assert len(batch.inputs) == relabelled_frame["file"].str.ends_with("ssh-1.pcap").sum()


def test_options_are_read_from_parquet_metadata(extract_path, relabelled_frame, tmp_path):
    """Files from earlier versions have no `EXTRACTOR_COLUMN`, only Parquet metadata."""
    metadata = {"tcc.extractor": pl.read_parquet_metadata(extract_path)["tcc.extractor"]}
    relabelled_frame.drop(EXTRACTOR_COLUMN).write_parquet(
        path := tmp_path / "old", metadata=metadata
    )
    assert load_features(path).extractor.window_s == 5


@pytest.mark.parametrize(
    "transform",
    [
        lambda frame: frame.drop(EXTRACTOR_COLUMN),
        lambda frame: frame.with_columns(pl.col(FLOW_FEATURES) / (pl.col(FLOW_FEATURES).max() + 1)),
    ],
    ids=["without options", "rescaled"],
)
def test_stripped_or_rescaled_extract_has_no_options(relabelled_frame, tmp_path, transform):
    transform(relabelled_frame).write_parquet(path := tmp_path / "changed")
    assert load_features(path).extractor is None


@pytest.mark.parametrize("options", [None, json.dumps({"window_s": 15})])
def test_reader_rejects_rows_with_different_options(relabelled_frame, tmp_path, options):
    other_frame = relabelled_frame.with_columns(pl.lit(options, pl.String).alias(EXTRACTOR_COLUMN))
    pl.concat([relabelled_frame, other_frame]).write_parquet(path := tmp_path / "mixed")
    with pytest.raises(TccError, match="same extraction options in tcc_extractor"):
        load_features(path)


def test_extract_reports_write_error_on_full_disk(tmp_path, capsys):
    arguments = ["extract", str(CAPTURES / "ssh"), "--flows", "--out", str(tmp_path / "a.parquet")]
    with limit_file_size(1000):
        assert main(arguments) == 1
    assert "cannot write" in capsys.readouterr().err


def test_extract_from_before_the_quartile_bound_trains_and_is_accepted(relabelled_frame, tmp_path):
    old_options = pl.lit(json.dumps({"window_s": 5})).alias(EXTRACTOR_COLUMN)
    long_flows = pl.col("MOORE_total_packets_a_b") + 256 * (pl.row_index() < 3)
    relabelled_frame.with_columns(old_options, long_flows).write_parquet(old := tmp_path / "old")
    relabelled_frame.write_parquet(new := tmp_path / "new")
    old_features, new_features = load_features(old), load_features(new)
    assert old_features.extractor.quartile_packets is None
    assert deserialize_features(serialize_features(new_features)).extractor.quartile_packets == 256

    assert next(read_inputs(old_features, new)).warnings == ()  # its flows are all short
    (warning,) = next(read_inputs(new_features, old)).warnings
    assert "changes 3 of its" in warning
    assert warning.endswith("--quartile-packets 256")


def test_build_from_before_the_quartile_bound_has_none(relabelled_frame, tmp_path):
    relabelled_frame.write_parquet(path := tmp_path / "flows")
    stored = json.loads(serialize_features(load_features(path)))
    del stored["extractor"]["quartile_packets"]
    assert deserialize_features(json.dumps(stored)).extractor.quartile_packets is None
