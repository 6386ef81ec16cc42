"""Compares reading and preprocessing a flow table with pandas and scikit-learn."""

import numpy as np
import polars as pl
import pytest

from tcc.compiler.data.load import load_dataset
from tcc.dsl.data_settings import Data, Table
from tcc.runtime.tables.read import read_table


@pytest.fixture(scope="module", params=[10_000, 1_000_000])
def path(request, shared, tmp_path_factory):
    """The path of a table sampled from UNSW-NB15, with jitter so that most rows are distinct."""
    count, rng = request.param, np.random.default_rng(0)
    source_table = pl.read_csv(shared / "data/tables/unsw_nb15.csv")
    jittered_columns = (
        (pl.col(name) * pl.Series(rng.uniform(0.8, 1.2, count))).round(4)
        for name in ("dur", "rate", "sload", "dload", "sjit")
    )
    path = tmp_path_factory.mktemp("tables") / f"{count:,} rows.csv"
    sampled_rows = source_table[rng.integers(len(source_table), size=count)]
    sampled_rows.with_columns(*jittered_columns, id=pl.int_range(count)).write_csv(path)
    return path


def read_with_pandas(path):
    return pytest.importorskip("pandas").read_csv(path)


def prepare_with_pandas(path):
    """Preprocess the table with pandas. It is given the leaking columns, which tcc must detect."""
    from sklearn.model_selection import GroupShuffleSplit
    from sklearn.preprocessing import OneHotEncoder, QuantileTransformer

    frame = read_with_pandas(path).drop(columns=["id", "attack_cat"])
    labels = frame.pop("label")
    groups = pytest.importorskip("pandas").util.hash_pandas_object(frame, index=False)
    train, _ = next(GroupShuffleSplit(1, test_size=0.2, random_state=0).split(frame, None, groups))
    numbers, texts = frame.select_dtypes("number"), frame.select_dtypes(exclude="number")
    scaler = QuantileTransformer(n_quantiles=17).fit(numbers.iloc[train])
    encoder = OneHotEncoder(max_categories=24, handle_unknown="ignore", sparse_output=False)
    encoder.fit(texts.iloc[train])
    return np.hstack([scaler.transform(numbers), encoder.transform(texts)], dtype="f4"), labels


def prepare_with_tcc(path):
    return load_dataset(Data(source=Table(path)))


@pytest.mark.parametrize("read", [read_table, read_with_pandas])
def test_reader_loads_table(benchmark, path, read):
    benchmark.group = f"read a table: {path.stem}"
    benchmark.pedantic(read, (path,), rounds=3, warmup_rounds=1)


@pytest.mark.parametrize("prepare", [prepare_with_tcc, prepare_with_pandas])
def test_preprocessing_encodes_table(benchmark, path, prepare):
    benchmark.group = f"read, audit, split and scale a table: {path.stem}"
    benchmark.pedantic(prepare, (path,), rounds=2, warmup_rounds=1)
