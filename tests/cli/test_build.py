"""End-to-end tests of `tcc build` and `tcc classify`, with no mocks."""

import json
import shutil
from importlib.resources import files

import numpy as np
import pytest
from attrs import evolve

from tcc.cli import main
from tcc.compiler.data.dataset import Examples
from tcc.compiler.data.load import load_dataset
from tcc.compiler.data.sources import override_source
from tcc.compiler.elaborate.expand import elaborate_model
from tcc.compiler.training.config import resolve_config
from tcc.compiler.training.train import train_model
from tcc.dsl.load import load_spec
from tcc.pipeline.builds import load_build
from tests.backends.tflite.test_write import predict_probabilities
from tests.cli.harness import get_cli_error, list_heavy_imports, read_files, run_classify
from tests.specs import write_spec

CAPTURES = files("tcc.examples") / "captures"
CLASS_NAMES = ["10", "2", '<script>*/"\N{EN DASH}']
MODEL = "model m { conv(6, 4, 2), batchnorm, relu, global_maxpool, dense(classes) }\n"
SPEC = 'data { source = sessions("rows.npz", length = 16 B) }\ntrain { epochs = 20 }\n' + MODEL


def save_rows(path, seed=0, count=300):
    """Save sessions in which each class has a disjoint range of byte values."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    inputs = (labels[:, None] * 80 + rng.integers(80, size=(count, 16))).astype(np.uint8)
    np.savez(path, sessions=inputs, labels=np.array(CLASS_NAMES)[labels])
    return inputs, [CLASS_NAMES[label] for label in labels]


def run_build(*arguments):
    return main(["build", *map(str, arguments)])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with spec.tcspec, its data, and its build in out/."""
    directory = tmp_path_factory.mktemp("project") / "my \N{GREEK SMALL LETTER ALPHA} model"
    spec = write_spec(directory, SPEC)
    save_rows(directory / "rows.npz")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCC_CACHE", str(directory / "cache"))
        assert run_build(spec, "--out", directory / "out") == 0
        yield directory


def test_build_writes_files_and_metrics(project):
    manifest = json.loads((project / "out/manifest.json").read_text())
    expected_files = {
        "model.tflite",
        "model.elf",
        "firmware.elf",
        "firmware.bin",
        "report.html",
        "spec.c",
    }
    assert expected_files <= manifest["files"].keys()
    assert (manifest["format_version"], manifest["entry"]) == (1, "spec_run")
    assert sorted(manifest["classes"]) == CLASS_NAMES
    assert manifest["learned"]["features_origin"] == "arrays"
    assert manifest["learned"]["metrics"]["int8"]["accuracy"]["value"] > 0.9
    assert manifest["measured"]["basis"] == "emulated"
    assert manifest["measured"]["layers"]["conv_1"]["cycles"] > 0


def test_classify_matches_tflite_micro_with_class_names(project, tmp_path, capsys):
    inputs, labels = save_rows(tmp_path / "new.npz", seed=1, count=50)
    lines = run_classify(capsys, project / "out", tmp_path / "new.npz")
    expected = predict_probabilities((project / "out/model.tflite").read_bytes(), inputs)
    assert [line["id"] for line in lines] == list(range(50))
    assert [line["confidence"] for line in lines] == expected.max(axis=1).tolist()
    assert np.mean([line["class"] for line in lines] == np.array(labels)) > 0.9
    assert {(line["tier"], line["rejected"]) for line in lines} == {("device", False)}


def test_large_batch_uses_compiled_c_with_equal_outputs(project):
    build = load_build(project / "out")
    inputs = np.random.default_rng(0).integers(-128, 128, (500, 16), np.int8)
    run = build.int8_tier.run_int8
    np.testing.assert_array_equal(run(np.tile(inputs, (1000, 1)))[-500:], run(inputs))
    assert list((project / "cache/objects").iterdir())


def test_report_shows_manifest_metrics(project):
    page = (project / "out/report.html").read_text("utf-8")
    cycles = load_build(project / "out").manifest.measured.layers["conv_1"].cycles
    for text in ("conv_1", f"<td>{cycles:,}</td>", "gradient boosting", "majority class"):
        assert text in page


def test_cached_rebuild_is_identical_without_heavy_imports(project, tmp_path):
    assert list_heavy_imports(project / "spec.tcspec", "--out", tmp_path) == "[]"
    assert read_files(tmp_path) == read_files(project / "out")


def test_new_target_or_data_path_reuses_cached_training(project, tmp_path, capsys):
    data_path = shutil.copy(project / "rows.npz", tmp_path / "moved.npz")
    options = "--data", data_path, "--target", "stm32f746g-disco", "--name", "other", "--json"
    assert run_build(project / "spec.tcspec", "--out", tmp_path / "out", *options) == 0
    captured = capsys.readouterr()
    assert captured.err.count("cached") == 5
    manifest = json.loads(captured.out)
    assert (manifest["entry"], manifest["measured"]["basis"]) == ("other_run", "estimated")


def test_test_rows_do_not_affect_weights(project, tmp_path, monkeypatch):
    spec = write_spec(tmp_path, SPEC.replace("16 B)", '16 B), test = "test.npz"'))
    save_rows(tmp_path / "rows.npz")
    for seed in (1, 2):
        monkeypatch.setenv("TCC_CACHE", str(tmp_path / f"cache{seed}"))
        save_rows(tmp_path / "test.npz", seed, count=40 * seed)
        assert run_build(spec, "--out", tmp_path / str(seed)) == 0
    first_build, second_build = (load_build(tmp_path / seed) for seed in "12")
    assert first_build.read_file("model.tflite") == second_build.read_file("model.tflite")
    assert second_build.manifest.learned.metrics.int8.rows == 80


def test_tflite_builds_without_heavy_imports(project, tmp_path, capsys):
    packages = "jax", "tensorflow", "sklearn", "polars"
    arguments = project / "out/model.tflite", "--out", tmp_path
    assert list_heavy_imports(*arguments, packages=packages) == "[]"
    spec_verdicts, tflite_verdicts = (
        run_classify(capsys, output_directory, project / "rows.npz")
        for output_directory in (project / "out", tmp_path)
    )
    classes = load_build(project / "out").manifest.classes
    assert [line["class"] for line in spec_verdicts] == [
        classes[int(line["class"])] for line in tflite_verdicts
    ]


def test_tflite_build_uses_device_target_of_spec(project, tmp_path):
    spec = write_spec(tmp_path, "device { target = stm32f746g-disco }")
    arguments = project / "out/model.tflite", "--using", spec, "--out", tmp_path / "out"
    assert main(["build", *map(str, arguments)]) == 0
    manifest = load_build(tmp_path / "out").manifest
    assert manifest.target.name == "stm32f746g-disco"
    assert {"target", "measured"} <= set(dir(manifest))


def test_measured_overrun_preserves_previous_build(project, tmp_path, capsys):
    output_directory = shutil.copytree(project / "out", tmp_path / "out")
    budget_spec = write_spec(tmp_path, "budget { latency < 1 us }")
    message = get_cli_error(
        capsys,
        "build",
        output_directory / "model.tflite",
        "--using",
        budget_spec,
        "--out",
        output_directory,
    )
    assert "over budget: `latency`" in message
    assert "as built" in message
    assert read_files(output_directory) == read_files(project / "out")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (SPEC + "budget { params < 40 }", [], "`params` is 75, but the budget allows under 40"),
        (
            SPEC.replace("relu,", "relu, exit early { flatten, dense(classes) },"),
            [],
            "several exits",
        ),
        (SPEC.replace("dense(classes)", "on cloud { dense(classes) }"), [], "exits or tiers"),
        (SPEC.replace("20 }", "20, class_weights = { x = 2 } }"), [], "unknown class `x`"),
        (SPEC, ["--target", "nucleo"], "unknown target"),
    ],
    ids=["budget", "exits", "tiers", "weights", "target"],
)
def test_invalid_spec_fails_before_training(tmp_path, capsys, text, options, expected):
    save_rows(tmp_path / "rows.npz")
    message = get_cli_error(
        capsys, "build", write_spec(tmp_path, text), "--out", tmp_path / "out", *options
    )
    assert expected in message
    assert not any(line.startswith("train ") for line in message.splitlines())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "class_count"),
    [
        ("session-cnn-paper", 12),
        ("vpn-diff", 2),
        ("vpn-type", 6),
        ("nonvpn-type", 6),
        ("traffic-cat", 6),
        ("vpn-nonvpn", 12),
    ],
)
def test_paper_task_reduces_training_loss(shared, name, class_count):
    spec = load_spec(name)
    data = load_dataset(override_source(spec.data, shared / "data/iscx/12class-payload"))
    assert len(data.classes) == class_count
    training, validation = (
        Examples(subset.inputs[:: len(subset) // 400], subset.labels[:: len(subset) // 400])
        for subset in (data.train, data.validation)
    )
    graph = elaborate_model(spec, 784, data.classes)
    config = resolve_config(evolve(spec.train, epochs=3, starts=1), graph, data)
    first_epoch, *_, last_epoch = train_model(graph, training, validation, config).history
    assert last_epoch.loss < first_epoch.loss


def test_leak_fails_build(shared, tmp_path, capsys):
    data = shared / "data/iscx/vpn6-leaky"
    assert "leaks" in get_cli_error(
        capsys, "build", "session-cnn", "--data", data, "--out", tmp_path
    )


@pytest.mark.parametrize(
    ("name", "corrupt", "expected"),
    [
        ("manifest.json", lambda data: data[:99], "is corrupt"),
        ("manifest.json", lambda data: data.replace(b'version": 1', b'version": 7'), "format 7"),
        ("model.tflite", lambda data: data + b"!", "has changed since it was built"),
    ],
)
def test_classify_rejects_corrupt_build(project, tmp_path, capsys, name, corrupt, expected):
    output_directory = shutil.copytree(project / "out", tmp_path / "out")
    (output_directory / name).write_bytes(corrupt((output_directory / name).read_bytes()))
    assert expected in get_cli_error(capsys, "classify", output_directory, project / "rows.npz")


def test_classify_rejects_non_build_directory(tmp_path, capsys):
    assert "is not a build" in get_cli_error(capsys, "classify", tmp_path, tmp_path)


def test_capture_verdicts_include_endpoints(project, tmp_path, capsys):
    assert run_build(project / "spec.tcspec", "--data", CAPTURES, "--out", tmp_path) == 0
    lines = run_classify(capsys, tmp_path, CAPTURES / "ssh")
    assert [line["id"] for line in lines] == list(range(len(lines)))
    assert np.mean([line["class"] == "ssh" for line in lines]) > 0.9
    assert main(["classify", str(tmp_path), lines[0]["file"]]) == 0
    fields = capsys.readouterr().out.splitlines()[0].split("\t")
    assert fields[:2] == ["0", lines[0]["class"]]
    assert fields[4].endswith(f":{lines[0]['source_port']}")


def test_heavy_tailed_columns_stay_accurate_in_int8(project, tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=1500)
    size = np.where(labels, 300, 100) * rng.lognormal(0, 0.15, len(labels))
    size[::50] *= 1e7
    table = np.column_stack([size, rng.pareto(0.3, len(labels)), labels])
    np.savetxt(tmp_path / "t.csv", table, "%.6g", ",", header="size,gap,kind", comments="")
    options = "--data", tmp_path / "t.csv", "--label", "kind", "--out", tmp_path / "out"
    assert run_build("flow-mlp", *options) == 0
    assert load_build(tmp_path / "out").manifest.learned.metrics.int8.accuracy.value > 0.95
