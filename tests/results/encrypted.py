"""Measures the shipped specs for encrypted traffic, beside gradient boosting on the same rows."""

import json

import polars as pl

from tests.results.formatting import format_percent
from tests.results.runs import WORK_DIRECTORY, run_build, run_tcc
from tests.results.sources import require_shared_path

F401 = "--target", "nucleo-f401re"
# A title, a spec, its data, and a file of later traffic in that directory.
TASKS = [
    ("CESNET", "packet-cnn", "sequences/cesnet", None),
    ("FG-Net", "packet-cnn", "sequences/fgnet", "later.parquet"),
    ("Mobile apps", "encrypted-apps", "mobile-apps", None),
]
HOLD_OUT_STRIDE, HOLD_OUT_COUNT = 5, 3


def measure_accuracy():
    rows = [["Data", "Spec", "int8", "Range", "Trees", "Unseen: int8", "Unseen: trees"]]
    rows[0] += ["Cycles", "Flash", "RAM"]
    for title, spec, name, later_name in TASKS:
        data = require_shared_path(f"data/{name}")
        options = "--out", WORK_DIRECTORY / f"encrypted-{data.name}", "--json", *F401
        options += ("--eval", data / later_name) if later_name else ()
        result = run_tcc("validate", spec, "--data", data, "--seeds", 3, *options)
        summary, keys = result.read_json()["summary"], ("accuracy", "baseline_accuracy")
        unseen = [summary[key] for key in keys]
        network, trees = (summary.get(f"{key}_with_repeats", summary[key]) for key in keys)
        rows.append(
            [
                title,
                f"`{spec}`",
                *_format_spread(network),
                *(format_percent(spread["mean"]) for spread in (trees, *unseen)),
                f"{summary['cycles']['maximum']:,.0f}",
                *(
                    f"{summary[key]['maximum'] / 1024:.0f} KiB"
                    for key in ("flash_bytes", "ram_bytes")
                ),
            ]
        )
        if later_name:
            spread = _format_spread(summary[f"accuracy:{data / later_name}"])
            rows.append([f"{title}, two weeks later", f"`{spec}`", *spread, *[""] * 6])
    return rows


def measure_unknown_classes():
    data = require_shared_path("data/sequences/fgnet")
    classes = sorted(set(pl.read_parquet(data / "train.parquet")["label"]))
    rows = [["Classes left out", "Their flows", "Rejected", "Known flows rejected", "AUROC"]]
    rows[0] += ["Cycles", "Flash"]
    for seed in range(HOLD_OUT_COUNT):
        held_out = f"unknown.hold_out={json.dumps(classes[seed::HOLD_OUT_STRIDE])}"
        options = "--set", "unknown.false_reject_rate=5%", "--set", held_out, "--seed", seed
        manifest = run_build(f"unknown-{seed}", "packet-cnn", "--data", data, *options, *F401)
        summary, measured = manifest["unknown_summary"], manifest["measured"]
        rows.append(
            [
                f"Every fifth, from number {seed + 1}",
                f"{summary['held_out']['rows']:,}",
                *(format_percent(summary[key]["rejected"]) for key in ("held_out", "known")),
                f"{summary['auroc']:.3f}",
                f"{measured['cycles']:,}",
                f"{measured['flash_bytes'] / 1024:.0f} KiB",
            ]
        )
    return rows


def _format_spread(spread):
    extremes = (f"{100 * spread[key]:.1f}" for key in ("minimum", "maximum"))
    return format_percent(spread["mean"]), "-".join(extremes)
