"""Reproduces the MAWIFlow tables of Simioni et al., and measures a microcontroller cascade."""

from calendar import month_name
from functools import cache
from statistics import mean

from tcc.compiler.cascade.cost_model import (
    ENVELOPE_BYTES,
    compute_exit_costs,
    compute_local_exit_costs,
)
from tcc.pipeline.builds import load_build
from tests.results.formatting import format_interval, format_percent
from tests.results.runs import WORK_DIRECTORY, run_build, run_tcc
from tests.results.sources import list_mawiflow_months, locate_iscx

SEEDS = range(5)

# The results of Simioni et al. for AlexNet and MobileNetV2.
PUBLISHED_RESULTS = {
    "Offloaded": ("10%", "8%"),
    "Rejected": ("8%", "6%"),
    "Device energy against no exits: both exits local": ("12%", "47%"),
    "The same, offloading": ("1%", "41%"),
    "Bytes per offloaded event": ("7,200", "14,500"),
    "ECE at the early exit, before and after": ("", ""),
    "ECE at the last exit": ("", ""),
    "Change in the exits' mean ECE": ("-38%", "-40%"),
    "Error of accepted events": ("", ""),
    "Error with no exits": ("", ""),
}


def measure_year():
    columns = {
        "error_of_all": "Error of all",
        "rejected": "Rejected",
        "offloaded": "Offloaded",
        "false_alarms": "False alarms",
        "detected": "Attacks detected",
    }
    rows = [["`flow-cascade`", "Thresholds", "Error of accepted", *columns.values()]]
    rows.append(["Our aim, at most", "", "10%", "11.5%", "10%", "10%", "", ""])
    for seed in SEEDS:
        for name, evaluation in _evaluate_thresholds(seed).items():
            outcome = evaluation["total"]["outcome"]
            error = format_interval(outcome["error"], decimals=2)  # one would round it to the aim
            rates = (format_percent(outcome[key]) for key in columns)
            rows.append([f"Seed {seed}" if seed else "As shipped", name, error, *rates])
    return rows


def measure_months():
    columns = {"error": "Error of accepted", "rejected": "Rejected", "offloaded": "Offloaded"}
    rows = [["As shipped: fixed / tracked", *columns.values()]]
    files = [evaluation["files"].values() for evaluation in _evaluate_thresholds(0).values()]
    for month, *pair in zip(month_name[2:], *files, strict=True):
        cells = ([format_percent(scores["outcome"][key]) for scores in pair] for key in columns)
        rows.append([month, *map(" / ".join, cells)])
    return rows


@cache
def _evaluate_thresholds(seed):
    """Return the year's evaluations of one `flow-cascade` build, without and with tracking."""
    tracked = _evaluate_year("flow-cascade", seed)
    run_tcc("tune", WORK_DIRECTORY / "flow-cascade", "--no-track")
    return {"Fixed": _evaluate_later_months("flow-cascade"), "Tracked": tracked}


def compare_with_paper():
    alexnet, mobilenet = (
        _measure_paper_column("alexnet-exits"),
        _measure_paper_column("mobilenet-exits"),
    )
    rows = [["February to December", "`alexnet-exits`", "Paper", "`mobilenet-exits`", "Paper"]]
    for (title, paper_cells), *tcc_cells in zip(
        PUBLISHED_RESULTS.items(), alexnet, mobilenet, strict=True
    ):
        rows.append([title, tcc_cells[0], paper_cells[0], tcc_cells[1], paper_cells[1]])
    return rows


def measure_firmware_cascade():
    search_directory = WORK_DIRECTORY / "search-cascade"
    options = "--target", "edge-cloud", "--data", locate_iscx()
    run_tcc(
        "search",
        "session-cascade-search",
        *options,
        "--time",
        "7m",
        "--workers",
        1,
        "--out",
        search_directory,
    )
    run_build("chip", "session-cascade", *options)
    run_build("chip-searched", search_directory / "best.tcspec")
    shipped_cascade, searched_cascade = (
        load_build(WORK_DIRECTORY / name).cascade for name in ("chip", "chip-searched")
    )

    def format_row(title, record, accuracy, offloaded, cost):
        sent_bytes = offloaded * (record.tiers[0].sends.size_bytes + ENVELOPE_BYTES)
        cells = (
            f"{sent_bytes:.0f} B",
            f"{cost.seconds * 1e3:.1f} ms",
            f"{cost.joules * 1e3:.3f} mJ",
        )
        return [title, format_percent(accuracy), format_percent(offloaded), *cells]

    def format_exit_row(title, exit_index):
        accuracy, cost = (
            shipped_cascade.calibrated.exits[exit_index].alone.accuracy,
            compute_exit_costs(shipped_cascade.costs)[exit_index],
        )
        return format_row(title, shipped_cascade, accuracy.value, float(cost.offloaded), cost)

    def format_cascade_row(title, record):
        outcome = record.outcome
        return format_row(
            title, record, 1 - outcome.error_of_all.value, outcome.offloaded.value, outcome
        )

    return [
        [
            "`session-cascade`",
            "Accuracy",
            "Offloaded",
            "Sent a session",
            "Mean wait",
            "Device energy",
        ],
        format_exit_row("The device's exit alone", 0),
        format_cascade_row("As built", shipped_cascade),
        format_exit_row("The cloud's exit for every session", -1),
        format_cascade_row("The best of a 7-minute search on one core", searched_cascade),
    ]


def _evaluate_year(spec, seed=0):
    """Train on January, and return the evaluation on February to December."""
    january = list_mawiflow_months()[0]
    run_build(spec, spec, "--target", "edge-cloud", "--data", january, "--seed", seed)
    return _evaluate_later_months(spec)


def _evaluate_later_months(name):
    return run_tcc("eval", WORK_DIRECTORY / name, *list_mawiflow_months()[1:], "--json").read_json()


def _measure_paper_column(spec):
    total, record = _evaluate_year(spec)["total"], load_build(WORK_DIRECTORY / spec).cascade
    outcome, costs = total["outcome"], record.costs
    exit_counts = zip(outcome["ended"], compute_local_exit_costs(costs), strict=True)
    local_joules = sum(count * cost.joules for count, cost in exit_counts) / outcome["rows"]
    baseline_joules = costs.seconds_without_exits * costs.power_watts
    ece_before, ece_after = map(mean, zip(*total["ece"].values(), strict=True))
    return [
        format_percent(outcome["offloaded"]),
        format_percent(outcome["rejected"]),
        format_percent(local_joules / baseline_joules),
        format_percent(outcome["joules"] / baseline_joules),
        f"{record.tiers[0].sends.size_bytes:,}",
        *("{:.3f}, {:.3f}".format(*pair) for pair in total["ece"].values()),
        f"{ece_after / ece_before - 1:+.0%}",
        format_percent(outcome["error"]),
        format_percent(total["without_exits"]["error"]),
    ]
