import numpy as np
import pytest
from sklearn.inspection import permutation_importance
from sklearn.tree import DecisionTreeClassifier

from tcc.compiler.data.load import load_dataset
from tcc.compiler.importance import measure
from tcc.compiler.importance.record import list_importance_findings
from tcc.compiler.metrics import compute_paired_loss
from tcc.dsl.data_settings import Data, Packets, Sessions, Table
from tests.data import create_flow_table, save_csv
from tests.runtime.traffic.hellos import build_client_hello
from tests.runtime.traffic.wire import Connection, build_pcap

NAMES = "a.example", "a-much-longer-name.example"


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    """Two classes that differ in their server name, which starts at a random offset."""
    directory, rng = tmp_path_factory.mktemp("captures"), np.random.default_rng(0)
    for name in NAMES:
        frames = []
        for port in range(40000, 40200):
            key_share, connection = rng.bytes(rng.integers(16, 64)), Connection(port)
            hello = build_client_hello(name, random=rng.bytes(32), key_share=key_share)
            frames += [connection.send(hello), connection.reply(rng.bytes(10 * len(name)))]
        (directory / name).mkdir()
        (directory / name / "a.pcap").write_bytes(build_pcap(frames))
    return directory


def measure_parts(data, predict_classes, macs=1):
    sample = measure.sample_held_out_rows(data)
    importance = measure.measure_importance(predict_classes, data, sample, macs)
    return importance, {part.name: part for part in importance.parts}


def test_column_losses_match_scikit_learn(tmp_path):
    data = load_dataset(Data(source=Table(save_csv(create_flow_table(5000), tmp_path / "a.csv"))))
    tree = DecisionTreeClassifier(max_depth=4).fit(data.train.inputs, data.train.labels)
    expected = permutation_importance(tree, data.test.inputs, data.test.labels, random_state=0)
    importance, parts = measure_parts(data, tree.predict)
    assert set(parts) == {"duration", "size", "proto"}  # a one-hot column is one part
    for index, name in enumerate(("duration", "size")):
        assert parts[name].loss.low < expected.importances_mean[index] < parts[name].loss.high
    assert [part.name for part in importance.parts if part.is_significant] == ["size"]
    assert measure_parts(data, tree.predict, macs=10**9)[0].row_count == measure.MIN_ROWS


def test_only_the_field_that_a_model_reads_loses_accuracy(captures):
    data = load_dataset(Data(source=Sessions(captures, length=256), split="random"))

    def predict_classes(rows):
        return np.array(
            [data.classes.index(NAMES[NAMES[1].encode() in bytes(row)]) for row in rows]
        )

    importance, parts = measure_parts(data, predict_classes)
    assert parts.pop("TLS server name").loss.value == pytest.approx(0.5, abs=0.15)
    assert {part.loss.value for part in parts.values()} == {0}
    [finding] = list_importance_findings(importance)
    assert "Encrypted Client Hello" in finding
    assert "`mask_server_name = true`" in finding


def test_shuffled_names_stay_well_formed(captures):
    data, names = load_dataset(Data(source=Sessions(captures, length=256))), []
    [part] = (
        part
        for part in measure.list_parts(data.features, data.test.inputs)
        if part.name == "TLS server name"
    )
    for rows in data.test.inputs, part.shuffle_rows(data.test.inputs, np.random.default_rng(0))[1]:
        # The enclosing lengths do not change, so the extension is read without them.
        starts = (ranges[0][0] for ranges in part.ranges.values())
        pairs = zip(rows, starts, strict=True)
        names.append([bytes(row[start + 9 :][: row[start + 8] + 2]) for row, start in pairs])
    assert sorted(names[0]) == sorted(names[1]) != names[1]
    assert set(names[1]) == {name.encode() + b"\0\x10" for name in NAMES}  # then ALPN


def test_packet_rows_have_inputs_positions_and_fields(captures):
    data = load_dataset(Data(source=Packets(captures, count=4, length=64), split="random"))
    tree = DecisionTreeClassifier().fit(data.train.inputs[:, 2:4], data.train.labels)
    importance, parts = measure_parts(data, lambda rows: tree.predict(rows[:, 2:4]))
    assert {"input bytes", "TLS client random", "size of packet 4"} < set(parts)
    significant_names = {part.name for part in importance.parts if part.is_significant}
    assert significant_names == {"input sizes", "size of packet 2"}
    assert list(list_importance_findings(importance)) == []


def test_interval_covers_the_true_loss():
    rng = np.random.default_rng(0)
    samples = ((rng.random(100) < 0.9, rng.random(100) < 0.8) for _ in range(1000))
    losses = [compute_paired_loss(*sample) for sample in samples]
    assert np.mean([loss.low <= 0.1 <= loss.high for loss in losses]) == pytest.approx(
        0.95, abs=0.02
    )
