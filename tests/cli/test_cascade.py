"""End-to-end tests of `build`, `classify`, `eval` and `tune` on a cascade, with no mocks."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import polars as pl
import pytest
from sklearn.metrics import f1_score

from tcc.cli import main
from tests.cli.harness import (
    ATTACK_LABEL,
    create_traffic,
    get_cli_error,
    list_heavy_imports,
    read_files,
    read_manifest,
    run_classify,
    run_cli,
    run_cli_json,
)
from tests.data import CAPTURES, save_csv
from tests.specs import write_spec

SPEC = """
data { source = table("flows.csv") }
model m {
  on device { dense(6), relu, exit early { dense(classes) } }
  on edge { dense(24), relu, exit middle { dense(classes) } }
  on cloud { dense(24), relu, dense(classes) }
}
train { epochs = 15 }
cloud { target = server, delay = 12 ms }
thresholds { using = nsga2(30, generations = 10), rejected <= 15%, offloaded <= 40%, pick = error }
"""


def read_onnx_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.onnx")}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with spec.tcspec, flows.csv, new.csv and the build in out/."""
    directory = tmp_path_factory.mktemp("cascade") / "my \N{GREEK SMALL LETTER ALPHA} cascade"
    save_csv(create_traffic(), directory / "flows.csv")
    save_csv(create_traffic(2000, seed=1), directory / "new.csv")
    arguments = write_spec(directory, SPEC), "--target", "edge-cloud", "--out", directory / "out"
    assert main(["build", *map(str, arguments)]) == 0
    return directory


@pytest.fixture
def build_copy(project, tmp_path):
    return shutil.copytree(project / "out", tmp_path / "out")


def test_build_writes_graph_per_tier_and_report(project):
    manifest, page = (
        read_manifest(project / "out"),
        (project / "out/report.html").read_text("utf-8"),
    )
    assert set(read_onnx_files(project / "out")) == {"device.onnx", "edge.onnx", "cloud.onnx"}
    assert [tier["sends"] and tier["sends"]["dtype"] for tier in manifest["tiers"]] == [
        "int8",
        "int8",
        None,
    ]
    assert manifest["origin"]["agreement"] > 0.98
    assert (
        manifest["outcome"]["error"]["value"] < manifest["outcome"]["error_of_all"]["value"] < 0.15
    )
    assert page.count("ideal</span>") == page.count("events end here") == 3
    assert "&lt;b&gt;=flood" in page
    assert ATTACK_LABEL not in page


def test_classify_matches_plain_onnx_runtime(project, capsys):
    manifest, rows = read_manifest(project / "out"), create_traffic(2000, seed=1)
    protocols = json.loads((project / "out/features.json").read_text())["columns"][2]["values"]
    tensor = np.float32(
        [rows["x"], rows["y"], [protocols.index(protocol) for protocol in rows["proto"]]]
    ).T
    expected = [None] * len(rows)
    for tier, thresholds in zip(manifest["tiers"], manifest["thresholds"], strict=True):
        session = onnxruntime.InferenceSession(project / "out" / tier["model"])
        [scores] = session.run([f"{tier['exits'][0]}.probabilities"], {"input": tensor})
        for index, row in enumerate(scores):
            is_confident = row.max() >= thresholds[row.argmax()] / 65536
            if expected[index] is None and (is_confident or not tier["sends"]):
                expected[index] = (
                    index,
                    manifest["classes"][row.argmax()],
                    tier["name"],
                    not is_confident,
                )
        if tier["sends"]:
            [tensor] = session.run(["handoff"], {"input": tensor})
    verdicts = run_classify(capsys, project / "out", project / "new.csv")
    assert [
        (verdict["id"], verdict["class"], verdict["tier"], verdict["rejected"])
        for verdict in verdicts
    ] == expected
    assert {verdict[2:] for verdict in expected} >= {("device", False), ("cloud", True)}


def test_mode_selects_classifying_tier(project, capsys):
    cascade_verdicts, local_verdicts, offload_verdicts = (
        run_classify(capsys, project / "out", project / "new.csv", "--mode", mode)
        for mode in ("cascade", "local", "offload")
    )
    assert local_verdicts == [verdict | {"tier": "device"} for verdict in cascade_verdicts]
    assert {verdict["tier"] for verdict in offload_verdicts} == {"cloud"}
    pairs = [
        (cascade_verdict, offload_verdict)
        for cascade_verdict, offload_verdict in zip(cascade_verdicts, offload_verdicts, strict=True)
        if cascade_verdict["tier"] == "cloud"
    ]
    assert [cascade_verdict["class"] for cascade_verdict, _ in pairs] == [
        offload_verdict["class"] for _, offload_verdict in pairs
    ]


def test_eval_matches_classify_and_scikit_learn(project, tmp_path, capsys):
    verdicts = pl.DataFrame(run_classify(capsys, project / "out", project / "new.csv"))
    verdicts = verdicts.with_columns(truth=create_traffic(2000, seed=1)["label"])
    accepted_verdicts = verdicts.filter(~pl.col("rejected"))
    report_path = tmp_path / "new.html"
    total = run_cli_json(
        capsys, "eval", project / "out", project / "new.csv", "--report", report_path
    )["total"]
    assert (
        total["outcome"]["error"]["value"]
        == (accepted_verdicts["class"] != accepted_verdicts["truth"]).mean()
    )
    assert total["outcome"]["offloaded"]["value"] == (verdicts["tier"] != "device").mean()
    assert total["outcome"]["rejected"]["value"] == verdicts["rejected"].mean()
    f1 = f1_score(accepted_verdicts["truth"], accepted_verdicts["class"], pos_label=ATTACK_LABEL)
    assert total["accepted"]["f1"]["value"] == pytest.approx(f1)
    assert f"{1 - total['outcome']['error']['value']:.1%}</b>" in report_path.read_text("utf-8")


def test_eval_distinguishes_stale_model_from_label_conflicts(project, tmp_path, capsys):
    rows = create_traffic(1500, seed=2)
    flipped_label = (
        pl.when(pl.col("label") == "normal").then(pl.lit(ATTACK_LABEL)).otherwise(pl.lit("normal"))
    )
    conflicting_rows = pl.concat([rows, rows.head(700).with_columns(label=flipped_label)])
    paths = (
        save_csv(create_traffic(seed=3, skew=-1.5), tmp_path / "moved.csv"),
        save_csv(conflicting_rows, tmp_path / "twins.csv"),
    )
    scores_by_file = run_cli_json(capsys, "eval", project / "out", project / "new.csv", *paths)[
        "files"
    ]
    diagnoses = {name: scores["diagnosis"] for name, scores in scores_by_file.items()}
    assert diagnoses == {"new.csv": "steady", "moved.csv": "stale", "twins.csv": "conflicts"}
    assert "stale for moved.csv" in run_cli(capsys, "eval", project / "out", tmp_path).out


def test_threshold_change_skips_training_and_jax(project, tmp_path):
    spec = write_spec(project, SPEC.replace("pick = error", "pick = energy"), "frugal")
    assert list_heavy_imports(spec, "--out", tmp_path / "out") == "[]"
    assert read_onnx_files(tmp_path / "out") == read_onnx_files(project / "out")
    assert read_manifest(tmp_path / "out")["point"] == 0


def test_runtime_avoids_compiler_imports(project):
    script = (
        "import sys, pathlib, tcc.runtime.inference.predictor, tcc.runtime.artifact.manifest as b;"
        "c = b.load_artifact(pathlib.Path(sys.argv[1])); c.features;"
        "tcc.runtime.inference.tier_model.load_onnx_tier(c, c.manifest.tiers[0]);"
        "print({'jax', 'onnx', 'polars', 'scipy', 'tcc.compiler', 'tcc.dsl'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, project / "out"]).strip() == b"set()"
    )


def test_tune_selects_and_restores_front_point(project, build_copy, capsys):
    original_manifest = read_manifest(build_copy)
    assert f"{original_manifest['point']} (in use)" in run_cli(capsys, "tune", build_copy).out
    tuned_manifest = run_cli_json(capsys, "tune", build_copy, "--point", 0)
    assert tuned_manifest["outcome"]["joules"] < original_manifest["outcome"]["joules"]
    assert tuned_manifest["build_id"] == original_manifest["build_id"]
    assert {
        verdict["tier"] for verdict in run_classify(capsys, build_copy, project / "new.csv")
    } == {"device"}
    run_cli(capsys, "tune", build_copy, "--pick", "error")
    assert read_files(build_copy) == read_files(project / "out")


def test_tune_enforces_new_limit(build_copy, capsys):
    assert read_manifest(build_copy)["outcome"]["offloaded"]["value"] > 0.1
    front = run_cli_json(capsys, "tune", build_copy, "--offloaded", "5%")["front"]
    assert 0 < max(point["offloaded"] for point in front) < 0.05


def test_tune_applies_measured_profile(build_copy, tmp_path, capsys):
    profile = tmp_path / "pi.json"
    profile.write_text('{"format_version": 1, "seconds": {"early": 0.5}, "power_watts": 4}')
    manifest = run_cli_json(capsys, "tune", build_copy, "--profile", profile, "--pick", "energy")
    assert (manifest["outcome"]["joules"], manifest["costs"]["legs"][0]["basis"]) == (2, "measured")


def test_tune_recalibrates_without_changing_predictions(project, tmp_path, capsys):
    drifted_path, output_directory = (
        save_csv(create_traffic(seed=3, skew=-0.7), tmp_path / "moved.csv"),
        tmp_path / "out",
    )
    manifest = run_cli_json(
        capsys, "tune", project / "out", "--data", drifted_path, "--out", output_directory
    )
    assert manifest["build_id"] != read_manifest(project / "out")["build_id"]
    test_path = save_csv(create_traffic(seed=4, skew=-0.7), tmp_path / "later.csv")
    result_before, result_after = (
        run_cli_json(capsys, "eval", build, test_path)["total"]
        for build in (project / "out", output_directory)
    )
    assert result_after["ece"]["output"][1] < result_before["ece"]["output"][1] * 0.7
    assert result_after["without_exits"] == result_before["without_exits"]


def test_labelled_rejections_fine_tune_build(project, tmp_path, capsys):
    drifted_flows, rejected_path = (
        create_traffic(6000, seed=5, skew=-0.7),
        tmp_path / "rejected.csv",
    )
    unlabelled_path = save_csv(
        drifted_flows.drop("label").with_row_index("flow"), tmp_path / "moved.csv"
    )
    verdicts = run_classify(capsys, project / "out", unlabelled_path, "--rejected", rejected_path)
    rejected_rows = pl.read_csv(rejected_path)
    assert rejected_rows["flow"].to_list() == [
        verdict["id"] for verdict in verdicts if verdict["rejected"]
    ]
    save_csv(
        rejected_rows.with_columns(label=drifted_flows["label"].gather(rejected_rows["flow"])),
        rejected_path,
    )

    spec, output_directory = project / "spec.tcspec", tmp_path / "out"
    assert (
        "train     cached"
        in run_cli(
            capsys, "build", spec, "--labelled", rejected_path, "--out", output_directory
        ).err
    )
    assert read_manifest(output_directory)["origin"]["fine_tuning"]["kept"]
    test_path = save_csv(create_traffic(seed=6, skew=-0.7), tmp_path / "later.csv")
    result_before, result_after = (
        run_cli_json(capsys, "eval", build, test_path)["total"]
        for build in (project / "out", output_directory)
    )
    assert (
        result_after["without_exits"]["error"]["value"]
        < result_before["without_exits"]["error"]["value"]
    )
    assert "may contain labels" in get_cli_error(
        capsys, "classify", output_directory, test_path, "--rejected", rejected_path
    )


def test_int8_session_cascade_classifies_captures(tmp_path, capsys):
    text = f"""
    data {{ source = sessions("{CAPTURES.as_posix()}", length = 32 B) }}
    model m {{
      embed(4), conv(8, 4, 2), relu, exit a {{ dense(classes) }}
      conv(8, 3), relu, exit b {{ dense(classes) }}
      on cloud {{ dense(16), relu, dense(classes) }}
    }}
    train {{ epochs = 8 }}
    device {{ target = raspberry-pi-3, precision = int8 }}
    cloud {{ target = server, precision = int8, send = input }}
    thresholds {{ using = nsga2(20, generations = 5) }}
    """
    stdout = run_cli(capsys, "build", write_spec(tmp_path, text), "--out", tmp_path / "out").out
    assert "has no effect" in stdout
    assert "own features leave the device" in stdout
    for mode in ("cascade", "offload"):
        verdicts = run_classify(
            capsys, tmp_path / "out", CAPTURES / "ssh/ssh-1.pcap", "--mode", mode
        )
        assert {(verdict["class"], verdict["protocol"]) for verdict in verdicts} == {("ssh", "tcp")}


@pytest.mark.parametrize(
    ("model", "sections", "tiers"),
    [
        ("dense(8), relu, dense(classes)", "", {"device"}),
        (
            "on cloud { dense(8), relu, dense(classes) }",
            "cloud { target = server, send = input }",
            {"cloud"},
        ),
    ],
    ids=["all on the device", "all in the cloud"],
)
def test_single_exit_model_builds_as_cascade(project, tmp_path, capsys, model, sections, tiers):
    text = 'data { source = table("flows.csv"), test = 0% }, train { epochs = 5 }\n'
    spec = write_spec(
        project, f"{text}model m {{ {model} }}\nbuild {{ target = edge-cloud }}\n{sections}", "one"
    )
    assert run_cli_json(capsys, "build", spec, "--out", tmp_path / "out")["outcome"][
        "rows"
    ] == pytest.approx(300, abs=5)
    assert {
        verdict["tier"] for verdict in run_classify(capsys, tmp_path / "out", project / "new.csv")
    } == tiers


@pytest.mark.parametrize("test_fraction", ["20%", "0%"])
def test_build_warns_about_repeated_rows(tmp_path, capsys, test_fraction):
    rows = create_traffic(1000).rename({"y": "size"})
    save_csv(pl.concat([rows, *[rows.head(3)] * 1000]), tmp_path / "flows.csv")
    spec = write_spec(tmp_path, SPEC.replace('.csv")', f'.csv"), test = {test_fraction}'))
    manifest = run_cli_json(capsys, "build", spec, "--out", tmp_path / "out")
    last_exit_scores = manifest["calibrated"]["exits"][-1]["alone"]
    assert last_exit_scores["repeated_rows"] / last_exit_scores["rows"] == pytest.approx(
        0.75, abs=0.05
    )
    assert "identical to a training row" in manifest["findings"][0]


def test_rejected_capture_flows_round_trip(tmp_path, capsys):
    text = f"""
    data {{ source = flows("{CAPTURES.as_posix()}") }}
    model m {{ dense(4), exit early {{ dense(classes) }}, on cloud {{ dense(classes) }} }}
    train {{ epochs = 2 }}
    """
    output_directory, rejected_path = tmp_path / "out", tmp_path / "unsure.csv"
    run_cli(
        capsys,
        "build",
        write_spec(tmp_path, text),
        "--target",
        "edge-cloud",
        "--out",
        output_directory,
    )
    rejecting_thresholds = {
        "thresholds": [[65537] * len(read_manifest(output_directory)["classes"])] * 2
    }
    (output_directory / "manifest.json").write_text(
        json.dumps(read_manifest(output_directory) | rejecting_thresholds)
    )
    verdicts = run_classify(capsys, output_directory, CAPTURES / "ssh", "--rejected", rejected_path)
    assert pl.read_csv(rejected_path)["source_port"].to_list() == [
        verdict["source_port"] for verdict in verdicts
    ]
    assert [
        verdict["class"] for verdict in run_classify(capsys, output_directory, rejected_path)
    ] == [verdict["class"] for verdict in verdicts]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--point", "9999"], "], got 9999"),
        (["--point", "0", "--rejected", "5%"], "--point cannot be combined with"),
        (["--rejected", "5"], "--rejected must be a fraction from 0% to 100%"),
        (["--latency", "1ns"], "no thresholds meet all the limits"),
        (["--profile", "out/features.json"], "is not a profile"),
        (["--profile", "late.json"], "unknown exit 'late'"),
        (["--data", "few.csv"], "requires 200 labelled rows, got 50"),
    ],
)
def test_failed_tune_preserves_build(project, build_copy, monkeypatch, capsys, options, expected):
    monkeypatch.chdir(build_copy.parent)
    save_csv(create_traffic(50), build_copy.parent / "few.csv")
    (build_copy.parent / "late.json").write_text('{"format_version": 1, "seconds": {"late": 1}}')
    assert expected in get_cli_error(capsys, "tune", build_copy, *options)
    assert read_files(build_copy) == read_files(project / "out")


@pytest.mark.parametrize(
    ("changed_fields", "expected"),
    [
        ({"format_version": 99}, "in format 99"),
        ({"thresholds": [[0, 0]]}, "is corrupt"),
        ({"files": {}}, "has changed since it was built"),
    ],
)
def test_classify_rejects_corrupt_build(project, build_copy, capsys, changed_fields, expected):
    (build_copy / "manifest.json").write_text(
        json.dumps(read_manifest(build_copy) | changed_fields)
    )
    assert expected in get_cli_error(capsys, "classify", build_copy, project / "new.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SPEC + "budget { params < 10 }", "over budget"),
        (SPEC.replace("pick = error", "benign = nromal"), "did you mean `normal`"),
        (SPEC.replace("dense(6), relu, ", ""), "would send the raw input"),
    ],
    ids=["budget", "benign", "input"],
)
def test_invalid_spec_fails_before_training(project, tmp_path, capsys, text, expected):
    message = get_cli_error(
        capsys, "build", write_spec(project, text, "faulty"), "--out", tmp_path / "out"
    )
    assert expected in message
    assert not any(line.startswith("train ") for line in message.splitlines())


def test_flow_cascade_meets_limits_over_one_year(shared, tmp_path, capsys):
    january, *months = sorted((shared / "data/mawiflow").glob("*.csv.gz"))
    run_cli(capsys, "build", "flow-cascade", "--data", january, "--out", tmp_path / "out")
    outcome = run_cli_json(capsys, "eval", tmp_path / "out", *months)["total"]["outcome"]
    assert 0.08 < outcome["rejected"]["value"] <= outcome["offloaded"]["value"] <= 0.1
    assert outcome["error_of_all"]["value"] <= 0.115
    assert outcome["error"]["value"] < outcome["error_of_all"]["value"]  # but above the 10% target
