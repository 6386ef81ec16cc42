"""Compares benign-only builds of flow-mlp with scikit-learn's anomaly detectors."""

from itertools import product

import numpy as np
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.ensemble import IsolationForest
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer, StandardScaler

import tcc
from tcc.compiler.data.load import prepare_data
from tcc.compiler.data.reading import UNLABELLED
from tcc.compiler.data.split import Subset
from tcc.dsl.load import load_spec
from tests.results.formatting import format_percent
from tests.results.runs import WORK_DIRECTORY
from tests.results.sources import require_shared_path

# The benign label of each table, and patterns that match the others.
TABLES = {
    "cicids2017_days": ("BENIGN", "Web*"),
    "cicids2018_sample.csv": ("Benign", "[!b]*", "Bo*", "Br*"),
    "unsw_nb15.csv": ("0", "1"),
    "nsl_kdd_test21.txt": ("normal", "[!n]*", "n[!o]*"),
    "iscx_vpn_15s_A1.arff": ("Non-VPN", "VPN"),
    "iot23_conn.log.labeled": ("Benign", "Malicious"),
}


def compare_anomaly_detectors():
    rows = [["Table", "Split", "Benign test rows", "Other rows", "tcc", "IsolationForest", "LOF"]]
    rows[0] += ["Benign rejected", "Others rejected", "Cycles"]
    for (name, (benign, *patterns)), split in product(TABLES.items(), ("auto", "random")):
        path = require_shared_path(f"data/tables/{name}")
        hold_out = ", ".join(f'"{pattern}"' for pattern in patterns)
        settings = [f'data.source=table("{path.as_posix()}")', f"unknown.hold_out=[{hold_out}]"]
        settings.append(f"data.split={split}")
        build = tcc.build("flow-mlp", set=settings, out=WORK_DIRECTORY / f"anomalies-{path.stem}")
        split_by = build.manifest.audit.split_by["test"]
        if [name, split_by] == rows[-1][:2]:  # the default split is already random
            continue
        assert build.classes == (benign,)
        summary = build.manifest.unknown_summary
        scores = summary.known, summary.held_out
        areas = summary.auroc, *score_baselines(load_spec("flow-mlp", settings), build.columns)
        rows.append(
            [
                name,
                split_by,
                *(f"{item.rows:,}" for item in scores),
                *(f"{area:.3f}" for area in areas),
                *(format_percent(item.rejected.value) for item in scores),
                f"{build.measured.cycles:,}",
            ]
        )
    return rows


def score_baselines(spec, columns):
    """Return each detector's AUROC on the build's rows, with the better of two scalings."""
    data = prepare_data(spec.data, spec.train.seed)
    frame = data.rows.select(columns).with_columns(
        pl.col(pl.Float32).cast(pl.Float64).replace([np.inf, -np.inf], np.nan),
        pl.col(pl.String).fill_null(""),
    )
    training, benign = (frame.filter(data.subsets == item) for item in (Subset.TRAIN, Subset.TEST))
    benign, others = (
        benign.filter(~data.test_repeats),
        frame.filter(data.held_out_labels != UNLABELLED),
    )
    is_other = np.repeat([False, True], [len(benign), len(others)])
    texts = frame.select(pl.col(pl.String)).columns

    def compute_auroc(detector, scaler):
        one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        imputer = SimpleImputer(strategy="median")
        encoder = make_column_transformer((one_hot, texts), remainder=imputer)
        pipeline = make_pipeline(encoder, scaler, detector).fit(training)
        return roc_auc_score(is_other, -pipeline.score_samples(pl.concat([benign, others])))

    scalers = StandardScaler(), QuantileTransformer(n_quantiles=min(len(training), 1000))
    detectors = IsolationForest(random_state=0), LocalOutlierFactor(novelty=True)
    return [max(compute_auroc(detector, scaler) for scaler in scalers) for detector in detectors]
