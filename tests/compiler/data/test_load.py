import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from attrs import evolve

from tcc.cli import main
from tcc.compiler.data.describe import describe_dataset
from tcc.compiler.data.load import load_dataset
from tcc.compiler.data.sources import override_source
from tcc.dsl.data_settings import Data, Dataset, Flows, Sessions, Table
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.encoding import read_inputs
from tests.data import (
    CAPTURES,
    create_flow_table,
    create_session_arrays,
    create_table_settings,
    save_csv,
    save_idx,
)


def load_checked_dataset(settings, seed=0):
    dataset = load_dataset(settings, seed)
    assert describe_dataset(settings, seed) == (dataset.train.inputs.shape[1], dataset.classes)
    return dataset


def get_sorted_rows(*examples):
    return sorted(row.tobytes() for subset in examples for row in subset.inputs)


def copy_captures(directory, names=("ssh", "tls")):
    for name in names:
        shutil.copytree(CAPTURES / name, directory / name)
    return directory


def test_idx_classes_sort_numerically_and_t10k_is_test_data(tmp_path):
    inputs, labels = create_session_arrays()
    labels = np.array([10, 2, 7])[labels]
    save_idx(tmp_path, "train", inputs[:590], labels[:590])
    save_idx(tmp_path, "t10k", inputs[587:], labels[587:])
    dataset = load_checked_dataset(
        override_source(Data(source=Dataset("iscx-12", length=64)), tmp_path)
    )
    assert dataset.classes == ("2", "7", "10")
    np.testing.assert_array_equal(dataset.test.inputs, inputs[587:, :64])
    assert [int(dataset.classes[index]) for index in dataset.test.labels] == labels[587:].tolist()
    assert dataset.test_repeats.tolist() == [True] * 3 + [False] * 10


def test_describe_sessions_avoids_heavy_imports():
    code = f"""if True:
        import pathlib, sys
        from tcc.compiler.data.describe import describe_dataset
        from tcc.compiler.data.sources import override_source
        describe_dataset(override_source(None, pathlib.Path({str(CAPTURES)!r})))
        print(*{{"polars", "sklearn", "numba", "pooch", "jax"}} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_byte_leak_raises_unless_accepted(tmp_path):
    inputs, labels = create_session_arrays()
    inputs[:, 20:23], inputs[:, 23] = (192, 168, 1), 40 + labels
    np.savez(tmp_path / "a.npz", x=inputs, y=labels)
    settings = Data(source=Sessions(tmp_path, 96), accept_leaks="bytes 20-21")
    with pytest.raises(TccError, match=r'accept_leaks = \["bytes 20-23"\]'):
        load_checked_dataset(settings)
    dataset = load_checked_dataset(evolve(settings, accept_leaks="bytes 20-23"))
    assert dataset.audit.leaks[0].action == "accepted"
    assert dataset.features.extractor is None


@pytest.mark.parametrize("source", [Sessions(CAPTURES), Sessions(CAPTURES, headers=True)])
def test_sample_captures_split_by_file_without_leaks(source):
    audit = load_checked_dataset(Data(source=source)).audit
    assert (audit.leaks, audit.split_by["test"], audit.test_repeats) == ((), "by file", 0)


@pytest.mark.parametrize("source", [Sessions, Flows, Table])
def test_capture_inference_matches_training_inputs(tmp_path, source):
    dataset = load_checked_dataset(Data(source=source(copy_captures(tmp_path))))
    inference_rows = get_sorted_rows(*read_inputs(dataset.features, tmp_path))
    assert inference_rows == get_sorted_rows(dataset.train, dataset.validation, dataset.test)


@pytest.mark.parametrize(("name", "flags"), [("a.npz", ["--headers"]), ("a.parquet", ["--flows"])])
def test_extracted_file_trains_features_that_accept_captures(tmp_path, name, flags):
    captures = copy_captures(tmp_path / "captures")
    assert main(["extract", str(captures), "--out", str(tmp_path / name), *flags]) == 0
    dataset = load_checked_dataset(override_source(None, tmp_path / name))
    assert dataset.audit.split_by["test"] == "by file"
    inference_rows = get_sorted_rows(*read_inputs(dataset.features, captures))
    assert inference_rows == get_sorted_rows(dataset.train, dataset.validation, dataset.test)


def test_flow_features_accept_extracted_csv_and_reject_scaled_csv(tmp_path):
    captures, path = copy_captures(tmp_path / "captures"), tmp_path / "flows.csv"
    assert main(["extract", str(captures), "--flows", "--out", str(path)]) == 0
    features = load_checked_dataset(Data(source=Flows(captures))).features
    assert get_sorted_rows(*read_inputs(features, path)) == get_sorted_rows(
        *read_inputs(features, captures)
    )
    save_csv(pl.read_csv(path).with_columns(pl.col("^MOORE.*$") / 1000), path)
    with pytest.raises(TccError, match="already scaled"):
        next(read_inputs(features, path))


def test_crop_preserves_split_and_inference_inputs(tmp_path):
    settings = Data(source=Sessions(copy_captures(tmp_path), headers=True))
    full_dataset, cropped_dataset = (
        load_checked_dataset(settings),
        load_checked_dataset(evolve(settings, crop=50)),
    )
    np.testing.assert_array_equal(
        cropped_dataset.validation.inputs, full_dataset.validation.inputs[:, :50]
    )
    inference_rows = get_sorted_rows(*read_inputs(cropped_dataset.features, tmp_path))
    assert inference_rows == get_sorted_rows(
        cropped_dataset.train, cropped_dataset.validation, cropped_dataset.test
    )


def test_crop_rejects_table(tmp_path):
    with pytest.raises(TccError, match="`crop = 2` requires sessions"):
        load_checked_dataset(create_table_settings(create_flow_table(), tmp_path, crop=2))


def test_train_and_test_directories_define_split(tmp_path):
    copy_captures(tmp_path / "train")
    copy_captures(tmp_path / "test", ["tls"])
    dataset = load_checked_dataset(Data(source=Sessions(tmp_path)))
    assert (dataset.classes, set(dataset.test.labels)) == (("ssh", "tls"), {1})


@pytest.mark.parametrize("has_test_directory", [True, False])
def test_validation_directory_is_subset_not_class(tmp_path, has_test_directory):
    copy_captures(tmp_path / "train")
    copy_captures(tmp_path / "val", ["ssh"])
    if has_test_directory:
        copy_captures(tmp_path / "test", ["tls"])
    dataset = load_checked_dataset(Data(source=Sessions(tmp_path)))
    assert (dataset.classes, set(dataset.validation.labels)) == (("ssh", "tls"), {0})
    assert set(dataset.test.labels) == ({1} if has_test_directory else {0, 1})


def test_label_patterns_assign_classes_and_reject_overlap():
    labels = {"secure": ("ssh*", "tls*"), "plain": ("http*", "mqtt*", "post*", "redis*")}
    assert load_checked_dataset(Data(source=Sessions(CAPTURES, labels=labels))).classes == (
        "plain",
        "secure",
    )
    with pytest.raises(TccError, match="matches the patterns of both"):
        load_checked_dataset(Data(source=Sessions(CAPTURES, labels=labels | {"web": "http*"})))


def test_empty_class_raises(tmp_path):
    (copy_captures(tmp_path) / "quiet").mkdir()
    (tmp_path / "quiet/a.pcap").write_bytes(b"")
    with pytest.raises(TccError, match=r"`quiet` has no usable session.*is empty"):
        load_checked_dataset(Data(source=Sessions(tmp_path)))


def test_test_file_does_not_affect_fitting(tmp_path):
    outlier_frame = create_flow_table(seed=2).with_columns(
        size=-1e30, proto=pl.lit("gre"), label=pl.lit("new")
    )
    baseline_dataset, outlier_dataset = (
        load_checked_dataset(
            create_table_settings(
                create_flow_table(), tmp_path, test=save_csv(frame, tmp_path / "held.csv")
            )
        )
        for frame in (create_flow_table(seed=1), outlier_frame)
    )
    assert (baseline_dataset.features, baseline_dataset.classes) == (
        outlier_dataset.features,
        outlier_dataset.classes,
    )
    np.testing.assert_array_equal(baseline_dataset.train.inputs, outlier_dataset.train.inputs)
    np.testing.assert_array_equal(
        baseline_dataset.validation.inputs, outlier_dataset.validation.inputs
    )
    assert outlier_dataset.audit.split["new"].dropped == {"not among the classes": 600}


def test_held_out_rows_do_not_affect_fitting(tmp_path):
    frame = create_flow_table().with_columns(ts=1.6e9 + pl.int_range(600))
    outlier_frame = frame.with_columns(
        pl.when(pl.col("ts") > 1.6e9 + 550).then(1e30).otherwise("size").alias("size")
    )
    assert (
        load_checked_dataset(create_table_settings(frame, tmp_path)).features
        == load_checked_dataset(create_table_settings(outlier_frame, tmp_path)).features
    )


def test_seed_determines_split(tmp_path):
    baseline_rows, same_seed_rows, other_seed_rows = (
        load_checked_dataset(create_table_settings(create_flow_table(), tmp_path), seed).test
        for seed in (1, 1, 2)
    )
    assert (
        get_sorted_rows(baseline_rows)
        == get_sorted_rows(same_seed_rows)
        != get_sorted_rows(other_seed_rows)
    )


def test_data_seed_overrides_training_seed(tmp_path):
    test_rows = load_checked_dataset(
        create_table_settings(create_flow_table(), tmp_path, seed=1), seed=2
    ).test
    assert get_sorted_rows(test_rows) == get_sorted_rows(
        load_checked_dataset(create_table_settings(create_flow_table(), tmp_path), seed=1).test
    )


def test_audit_counts_every_dropped_row(tmp_path):
    frame = pl.concat(
        [
            create_flow_table(),
            create_flow_table(7, seed=1).with_columns(label=pl.lit(None, pl.String)),
        ]
    )
    dataset = load_checked_dataset(
        create_table_settings(frame, tmp_path, classes=("scan", "normal"), balance="undersample")
    )
    audit, kept_count = (
        dataset.audit,
        len(dataset.train) + len(dataset.validation) + len(dataset.test),
    )
    assert dataset.classes == ("scan", "normal")
    assert audit.classes == dict(create_flow_table()["label"].value_counts().iter_rows())
    assert audit.split["(no label)"].dropped == {"without a label": 7}
    assert kept_count + sum(sum(counts.dropped.values()) for counts in audit.split.values()) == 607
    assert len(set(np.bincount(dataset.train.labels))) == 1


def test_class_patterns_merge_labels(tmp_path):
    dataset = load_checked_dataset(
        create_table_settings(
            create_flow_table(), tmp_path, classes={"ok": "normal", "attack": "*"}, test=0.0
        )
    )
    labels = np.r_[dataset.train.labels, dataset.validation.labels]
    assert np.bincount(labels)[0] == (create_flow_table()["label"] == "normal").sum()
    assert (dataset.classes, len(labels)) == (("ok", "attack"), 600)


def test_held_out_label_joins_class_or_is_reported(tmp_path):
    new_rows = create_flow_table(30, seed=1).with_columns(label=pl.lit("worm"))
    test_path = save_csv(
        pl.concat([create_flow_table(20, seed=2), new_rows]), tmp_path / "later.csv"
    )
    unmerged_dataset = load_checked_dataset(
        create_table_settings(create_flow_table(), tmp_path, test=test_path)
    )
    assert len(unmerged_dataset.test) == 20
    assert "30 held-out rows are not scored" in " ".join(unmerged_dataset.audit.notes)
    classes = {"ok": "normal", "bad": ("scan", "flood", "worm")}
    merged_dataset = load_checked_dataset(
        create_table_settings(create_flow_table(), tmp_path, test=test_path, classes=classes)
    )
    assert (len(merged_dataset.test), merged_dataset.audit.notes) == (50, ())


def test_held_out_capture_label_joins_class(tmp_path):
    copy_captures(tmp_path / "train")
    copy_captures(tmp_path / "test", ["http"])
    dataset = load_checked_dataset(
        Data(source=Sessions(tmp_path), classes={"shell": "ssh", "web": ("tls", "http")})
    )
    assert set(dataset.test.labels) == {1}


def test_conflicts_determine_max_accuracy(tmp_path):
    duplicates = (
        create_flow_table()
        .head(1)
        .select(pl.all().exclude("label"))
        .join(pl.DataFrame({"label": ["x"] * 5 + ["y"] * 2}), how="cross")
    )
    audit = load_checked_dataset(
        create_table_settings(pl.concat([create_flow_table(), duplicates]), tmp_path)
    ).audit
    assert (audit.duplicates, audit.conflicts, audit.ceiling) == (7, 8, pytest.approx(604 / 607))


def test_tables_concatenate_by_column_name(tmp_path):
    save_csv(create_flow_table(), tmp_path / "a.csv")
    create_flow_table(seed=1).select("label", "proto", SIZE="size", duration=None).write_parquet(
        tmp_path / "b.pq"
    )
    (tmp_path / "README.txt").write_text("Two days of flows")
    dataset = load_checked_dataset(Data(source=Table(tmp_path)))
    assert (dataset.audit.rows, dataset.features.input_length) == (1200, 5)


def test_partial_column_is_excluded_and_mismatched_schema_raises(tmp_path):
    save_csv(create_flow_table().with_columns(more=1), tmp_path / "a.csv")
    save_csv(create_flow_table(seed=1), tmp_path / "b.csv")
    assert load_checked_dataset(Data(source=Table(tmp_path))).audit.left_out == {
        "more": "some files lack it"
    }
    save_csv(create_flow_table().select("size", "label"), tmp_path / "c.csv")
    with pytest.raises(TccError, match=r"lacks the column"):
        load_checked_dataset(Data(source=Table(tmp_path)))


def test_column_names_allow_regex_characters(tmp_path):
    csv_text = create_flow_table().write_csv().replace("duration,size,proto", "*,^a.*$,count")
    (tmp_path / "a.csv").write_text(csv_text)
    assert load_checked_dataset(Data(source=Table(tmp_path))).features.input_length == 5


def test_benign_value_identifies_label_column(tmp_path):
    frame = create_flow_table().rename({"label": "kind"}).with_columns(level=1)
    assert load_checked_dataset(create_table_settings(frame, tmp_path)).audit.label_column == "kind"


def test_directory_names_label_tables(tmp_path):
    for (name,), frame in (
        create_flow_table().partition_by("label", as_dict=True, include_key=False).items()
    ):
        save_csv(frame, tmp_path / name / "a.csv")
    assert load_checked_dataset(Data(source=Table(tmp_path))).classes == ("flood", "normal", "scan")


@pytest.mark.parametrize(
    ("frame", "label", "cause"),
    [
        (create_flow_table(), "lable", "did you mean `label`"),
        (create_flow_table(), "0", "must be from 1 to 4, got 0"),
        (create_flow_table(2000), "duration", "cannot be the label"),
        (create_flow_table().select("proto", "size"), None, "--label 1 +proto"),
        (
            create_flow_table().with_columns(pl.format("{} B", "size").alias("size")),
            None,
            "is numeric, but",
        ),
        (create_flow_table().filter(label="scan"), None, "2 classes, got only 'scan'"),
        (create_flow_table().select("label", id=pl.int_range(600)), None, "every column is"),
        (create_flow_table().unique("label"), None, "too few distinct rows"),
    ],
)
def test_untrainable_table_raises_with_cause(tmp_path, frame, label, cause):
    with pytest.raises(TccError, match=cause):
        load_checked_dataset(override_source(create_table_settings(frame, tmp_path), label=label))


def test_session_source_rejects_table(tmp_path):
    with pytest.raises(TccError, match="such as flow-mlp"):
        load_checked_dataset(
            Data(source=Sessions(save_csv(create_flow_table(), tmp_path / "a.csv")))
        )


@pytest.mark.parametrize(
    ("name", "label", "row_count", "class_count", "leaks"),
    [
        ("iscx/12class-payload", None, 32_437, 12, ""),
        ("iot-devices", None, 551, 10, ""),
        ("mawiflow", None, 60_000, 2, ""),
        ("tables/cicids2017_days", None, 2005, 4, "Destination Port"),
        ("tables/cicids2018_sample.csv", None, 180, 15, "column 1 dst_port timestamp"),
        ("tables/unsw_nb15.csv", None, 4528, 2, "id attack_cat"),
        ("tables/unsw_nb15.csv", "attack_cat", 4528, 9, "id label"),
        ("tables/nsl_kdd_test21.txt", None, 5925, 36, ""),
        ("tables/iscx_vpn_15s_A1.arff", None, 6253, 2, ""),
        (
            "tables/iot23_conn.log.labeled",
            None,
            7715,
            2,
            "ts uid id.orig_h id.orig_p id.resp_h id.resp_p detailed-label",
        ),
    ],
)
def test_public_dataset_loads_unmodified(shared, name, label, row_count, class_count, leaks):
    dataset = load_checked_dataset(override_source(None, shared / "data" / name, label))
    assert len(dataset.train) + len(dataset.validation) + len(dataset.test) == row_count
    assert len(set(dataset.train.labels)) == class_count
    assert " ".join(leak.name for leak in dataset.audit.leaks) == leaks


def test_iscx_timestamp_leak_raises(shared):
    with pytest.raises(TccError, match="bytes 24-27: Unix times from 2015"):
        load_checked_dataset(override_source(None, shared / "data/iscx/vpn6-leaky"))


@pytest.mark.parametrize(("offset", "takes_captures"), [(0, True), (20, False), (54, False)])
def test_arrays_with_headers_have_no_extractor(tmp_path, offset, takes_captures):
    inputs, labels = create_session_arrays()
    inputs[:, offset : offset + 5] = list(b"GET /")
    np.savez(tmp_path / "a.npz", x=inputs, y=labels)
    features = load_checked_dataset(Data(source=Sessions(tmp_path, 96))).features
    assert (features.extractor is not None) == takes_captures
