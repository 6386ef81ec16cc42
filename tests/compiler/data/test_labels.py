"""Tests the detection of label columns, class names and test files, including ambiguous ones."""

import numpy as np
import polars as pl
import pytest

import tcc
from tcc.compiler.data.file_names import get_class_name
from tcc.runtime.errors import TccError
from tests.data import create_flow_table, save_csv

FLOWS = create_flow_table(120)
NUMBERS = FLOWS.select("duration", "size")


def cycle_values(*values):
    return pl.Series(np.resize(np.array(values, object), len(FLOWS)).tolist())


def save_files(directory, *names, frame=FLOWS):
    for index, name in enumerate(names):
        save_csv(frame.with_columns(pl.col("duration") + index), directory / name)
    return directory


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {"Attack_label": cycle_values(0, 1), "Attack_type": cycle_values("Normal", "XSS")},
            "Attack_label",
        ),
        ({"attack": cycle_values(0, 1), "category": cycle_values("Normal", "DoS")}, "attack"),
        (
            {"class": cycle_values("normal", "attacker"), "attackType": cycle_values("---", "dos")},
            "class",
        ),
        ({"flow_label": cycle_values(0, 7), "category": cycle_values("chat", "video")}, "category"),
        (
            {
                "target": cycle_values("192.0.2.1", "192.0.2.2"),
                "state": cycle_values("benign", "bot"),
            },
            "state",
        ),
        ({"device": cycle_values("camera", "plug")}, "device"),
    ],
)
def test_unambiguous_label_column_is_detected(tmp_path, columns, expected):
    path = save_csv(NUMBERS.with_columns(**columns), tmp_path / "flows.csv")
    assert tcc.audit(path).label_column == expected


@pytest.mark.parametrize(
    ("columns", "candidates"),
    [
        (
            {
                "application_name": cycle_values("TLS.Chat", "HTTP"),
                "application_category_name": cycle_values("Chat", "Web"),
                "content_type": cycle_values(None, "text/html", "application/json"),
            },
            ["application_name", "application_category_name"],
        ),
        (
            {"ipv6_flow_label": cycle_values(0, 7), "verdict": cycle_values("benign", "attack")},
            ["verdict"],
        ),
        (
            {"class1": cycle_values("a", "b"), "class2": cycle_values("c", "d")},
            ["class1", "class2"],
        ),
        ({"content_type": cycle_values(None, "text/html", "image/png")}, ["content_type"]),
        ({"state": cycle_values("up", "down")}, ["state"]),
        (
            {
                "class": cycle_values("IN", "CH"),
                "verdict": cycle_values("good", "good", "bad", "bad"),
            },
            ["class", "verdict"],
        ),
        (
            {"country": cycle_values("nl", "br"), "device": cycle_values("plug", "hub")},
            ["country", "device"],
        ),
    ],
)
def test_ambiguous_label_error_lists_candidates(tmp_path, columns, candidates):
    path = save_csv(NUMBERS.with_columns(**columns), tmp_path / "flows.csv")
    with pytest.raises(TccError, match="--label") as error:
        tcc.audit(path)
    assert all(f" {name}: " in str(error.value) for name in candidates)


@pytest.mark.parametrize(
    "column", [cycle_values(0, 7).alias("flow_label"), cycle_values("No Label").alias("Label")]
)
def test_false_label_column_does_not_override_directories(tmp_path, column):
    save_files(tmp_path, "benign/a.csv", "attack/a.csv", frame=NUMBERS.with_columns(column))
    assert tcc.audit(tmp_path).classes == {"attack": 120, "benign": 120}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chat.csv", "chat"),
        ("chat_2.csv.gz", "chat"),
        ("pop3.tsv", "pop3"),
        ("1.gafgyt.combo.csv", "gafgyt.combo"),
        ("ARP_Spoofing_train.pcap.csv", "ARP_Spoofing"),
        ("testing-video.parquet", "video"),
    ],
)
def test_class_name_omits_extension_part_number_and_subset(name, expected, tmp_path):
    assert get_class_name(tmp_path / name) == expected


def test_file_names_define_classes(tmp_path):
    audit = tcc.audit(save_files(tmp_path, "chat.csv", "video.csv", frame=FLOWS.drop("label")))
    assert (audit.classes, audit.label_column) == ({"chat": 120, "video": 120}, None)


def test_single_test_file_takes_label_from_name(tmp_path):
    save_files(tmp_path, "train/chat.csv", "train/video.csv", "test/chat.csv", frame=NUMBERS)
    split = tcc.audit(tmp_path).split
    assert (split["chat"].test, split["video"].test) == (120, 0)


@pytest.mark.parametrize(
    "names",
    [
        ("monday.csv", "tuesday.csv"),
        ("2016_01.csv", "2016_02.csv"),
        ("capture1.csv", "capture2.csv"),
        ("train.csv", "test.csv"),
    ],
)
def test_generic_file_names_require_label_option(tmp_path, names):
    with pytest.raises(TccError, match="--label"):
        tcc.audit(save_files(tmp_path, *names, frame=NUMBERS))


def test_file_names_do_not_override_candidate_column(tmp_path):
    frame = NUMBERS.with_columns(action=cycle_values("allow", "deny"))
    with pytest.raises(TccError, match=r"--label 3 +action"):
        tcc.audit(save_files(tmp_path, "paris.csv", "oslo.csv", frame=frame))


def test_mixed_file_name_and_column_labels_raise(tmp_path):
    save_csv(NUMBERS, save_files(tmp_path, "paris.csv") / "oslo.csv")
    with pytest.raises(TccError, match=r"oslo\.csv has no label column"):
        tcc.audit(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("KDDTrain+.txt", "KDDTest+.txt"),
        ("UNSW_NB15_training-set.csv", "UNSW_NB15_testing-set.csv"),
        ("flows.csv", "flows_test.csv"),
        ("flows.csv", "test.csv"),
    ],
)
def test_unambiguous_test_file_is_held_out(tmp_path, names):
    audit = tcc.audit(save_files(tmp_path, *names))
    assert audit.split_by["test"] == "as given"
    assert sum(counts.test for counts in audit.split.values()) == 120


@pytest.mark.parametrize(
    "name", ["Train_Test_Network.csv", "latest.csv", "testbed.csv", "pentest.csv"]
)
def test_name_containing_test_is_split_normally(tmp_path, name):
    audit = tcc.audit(save_files(tmp_path, name, "Network_dataset_1.csv"))
    assert audit.split_by["test"] != "as given"


def test_ambiguous_test_file_requires_split_or_test_setting(tmp_path):
    save_files(tmp_path, "office.csv", "speed_test.csv")
    with pytest.raises(TccError, match=r'(?s)data\.split=random.*test = ".*speed_test\.csv"'):
        tcc.audit(tmp_path)
    assert tcc.audit(tmp_path, set={"data.split": "random"}).split_by["test"] == "at random"
    audit = tcc.audit(tmp_path, set={"data.test": tmp_path / "speed_test.csv"})
    assert audit.split_by["test"] == "as given"


def test_overridden_test_file_is_reported(tmp_path):
    save_files(tmp_path, "KDDTrain+.txt", "KDDTest+.txt", "KDDTest-21.txt")
    (note,) = tcc.audit(tmp_path, set={"data.test": tmp_path / "KDDTest+.txt"}).notes
    assert "KDDTest-21.txt is not used" in note


def test_file_names_differing_by_digit_are_ambiguous(tmp_path):
    save_files(tmp_path, "chat1.csv", "chat2.csv", "video1.csv", frame=NUMBERS)
    with pytest.raises(TccError, match="a directory named for the class"):
        tcc.audit(tmp_path)
