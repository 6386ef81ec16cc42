"""Compares `flow-mlp` in int8 with LightGBM on the unquantized columns of the same split."""

from statistics import mean

import polars as pl

import tcc
from tests.results.formatting import format_percent
from tests.results.runs import WORK_DIRECTORY
from tests.results.sources import require_shared_path

SEEDS = range(3)
DATA_SETS = {  # title: (path in data/, label column)
    "ISCX VPN": ("tables/iscx_vpn_15s_A1.arff", "class1"),
    "NSL-KDD": ("tables/nsl_kdd_test21.txt", 42),
    "UNSW-NB15, `label`": ("tables/unsw_nb15.csv", "label"),
    "UNSW-NB15, `attack_cat`": ("tables/unsw_nb15.csv", "attack_cat"),
    "CIC-IDS2017": ("tables/cicids2017_days", "Label"),
    "CSE-CIC-IDS2018": ("tables/cicids2018_sample.csv", "label"),
    "IoT-23": ("tables/iot23_conn.log.labeled", "label"),
    "MAWIFlow": ("mawiflow", None),
}


def compare_with_lightgbm():
    headings = ["Data", "Test rows", "`flow-mlp`", "LightGBM", "With L2", "Difference", "Cycles"]
    return [headings, *map(measure_data_set, DATA_SETS)]


def measure_data_set(title):
    """Return the means over `SEEDS`. The difference is from the better LightGBM, in points."""
    path, label = DATA_SETS[title]
    options = {"data": require_shared_path(f"data/{path}"), "label": label}
    results = [_measure_seed(options | {"seed": seed}) for seed in SEEDS]
    row_count, cycles, *accuracies = map(mean, zip(*results, strict=True))
    difference = f"{100 * (accuracies[0] - max(accuracies[1:])):+.1f}"
    percentages = map(format_percent, accuracies)
    return [title, f"{row_count:,.0f}", *percentages, difference, f"{cycles:,.0f}"]


def _measure_seed(options):
    build = tcc.build("flow-mlp", out=WORK_DIRECTORY / "flow-mlp", **options)
    split = tcc.split("flow-mlp", **options)
    predicted = tcc.probabilities(build, split.test.inputs).argmax(axis=1)
    accuracy = float((predicted == split.test.labels).mean())
    # With its defaults, LightGBM diverges on classes of a few rows. An L2 penalty prevents that.
    tree_accuracies = (_score_lightgbm(split, reg_lambda) for reg_lambda in (0, 1))
    return len(split.test), build.measured.cycles, accuracy, *tree_accuracies


def _score_lightgbm(split, reg_lambda):
    from lightgbm import LGBMClassifier

    frame = pl.concat([split.train.inputs, split.test.inputs])
    categories = [index for index, dtype in enumerate(frame.dtypes) if dtype == pl.String]
    matrix = frame.with_columns(pl.col(pl.String).rank("dense")).cast(pl.Float32).to_numpy()
    model = LGBMClassifier(reg_lambda=reg_lambda, n_jobs=1, verbose=-1)
    model.fit(matrix[: len(split.train)], split.train.labels, categorical_feature=categories)
    return float((model.predict(matrix[len(split.train) :]) == split.test.labels).mean())
