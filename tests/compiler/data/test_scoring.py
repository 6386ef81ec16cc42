import numpy as np
import polars as pl
import pytest

from tcc.compiler.data.duplicates import SeenData
from tcc.compiler.data.load import load_dataset
from tcc.compiler.data.scoring import read_examples, score_files
from tcc.dsl.data_settings import Data, Sessions, Table
from tcc.runtime.errors import TccError
from tests.data import CAPTURES, create_flow_table, create_table_settings, save_csv


def score_constant_model(dataset, path, label=None):
    def predict_first_class(inputs):
        return np.eye(len(dataset.classes), dtype=np.float32)[[0] * len(inputs)]

    seen = SeenData(dataset.row_hashes, dataset.audit.training_files, dataset.audit.test_files)
    data = read_examples(dataset.features, dataset.classes, path, label, seen)
    return score_files(predict_first_class, dataset.classes, data)


def test_scoring_maps_labels_to_training_classes(tmp_path):
    dataset = load_dataset(
        create_table_settings(
            create_flow_table(), tmp_path, classes={"bad": "scan", "ok": "normal"}
        )
    )
    for name, labels in {
        "10": ["scan", "scan", "new", None],
        "9": ["Scan", *["normal"] * 3],
    }.items():
        save_csv(
            create_flow_table(4).with_columns(label=pl.Series(labels)), tmp_path / f"new/{name}.csv"
        )
    evaluation = score_constant_model(dataset, tmp_path / "new")
    accuracies = [(name, scores.accuracy.value) for name, scores in evaluation.files.items()]
    assert accuracies == [("9.csv", 0.25), ("10.csv", 1)]
    assert (evaluation.total.accuracy.value, evaluation.unscored) == (
        0.5,
        {"new": 1, "(no label)": 1},
    )


def test_scoring_warns_about_moved_training_file(tmp_path):
    save_csv(create_flow_table(50, seed=1), tmp_path / "new/test.csv")
    dataset = load_dataset(
        create_table_settings(create_flow_table(), tmp_path, test=tmp_path / "new/test.csv")
    )
    assert not score_constant_model(dataset, tmp_path / "new").warnings
    (tmp_path / "flows.csv").rename(tmp_path / "new/moved.csv")
    (warning,) = score_constant_model(dataset, tmp_path / "new").warnings
    assert "trained on rows of moved.csv, so" in warning


def test_scoring_rejects_data_without_known_classes(tmp_path):
    dataset = load_dataset(create_table_settings(create_flow_table(), tmp_path))
    with pytest.raises(TccError, match="the build's classes are flood, normal, scan"):
        score_constant_model(dataset, tmp_path / "flows.csv", "proto")


@pytest.mark.parametrize("path", [CAPTURES / "tls", next((CAPTURES / "tls").iterdir())])
def test_directory_name_labels_captures(path):
    total_scores = score_constant_model(load_dataset(Data(source=Sessions(CAPTURES))), path).total
    assert [scores.name for scores in total_scores.classes if scores.rows] == ["tls"]


@pytest.mark.parametrize("path", ["new", "new/chat_2.csv", "sorted", "sorted/chat"])
def test_file_names_label_new_tables(tmp_path, path):
    names = "old/chat.csv", "old/video.csv", "new/chat_2.csv", "sorted/chat/a.csv"
    for seed, name in enumerate(names):
        save_csv(create_flow_table(50, seed).drop("label"), tmp_path / name)
    total_scores = score_constant_model(
        load_dataset(Data(source=Table(tmp_path / "old"))), tmp_path / path
    ).total
    assert [(scores.name, scores.rows) for scores in total_scores.classes] == [
        ("chat", 50),
        ("video", 0),
    ]


def test_json_files_allow_omitted_fields(tmp_path):
    create_flow_table().write_ndjson(tmp_path / "a.json")
    for seed, name in enumerate(("b.json", "test.json"), 1):
        create_flow_table(50, seed).select("duration", "label").write_ndjson(tmp_path / name)
    dataset = load_dataset(Data(source=Table(tmp_path)))
    assert (dataset.features.input_length, len(dataset.test)) == (5, 50)
    assert score_constant_model(dataset, tmp_path / "test.json").total.rows == 50
