"""Measures timed searches on two workers, and compares the strategies.

Each search has its own stage cache, so that none reuses another's training. Its figures are stored
when it ends, so a rerun repeats only the search that was interrupted.
"""

import json
from statistics import mean

from attrs import asdict, frozen

from tests.results.flow_tables import DATA_SETS
from tests.results.runs import WORK_DIRECTORY, run_build, run_tcc
from tests.results.sources import locate_iscx, require_shared_path

TARGET = "--target", "nucleo-f401re"
BUDGET_CYCLES_PER_MILLISECOND = 84_000 / 1.3  # the target's clock and margin
WORKER_COUNT = 2
STRATEGIES = ["evolve", "random", "paper"]
SEEDS = range(3)
FLOW_TABLE = "ISCX VPN"
SPACES = {"ISCX": "session-search", "FG-Net": "packet-search", FLOW_TABLE: "flow-search"}


@frozen
class ModelResult:
    """A built model's int8 accuracies and worst-case cycles, and the duration of its search."""

    validation: float
    test: float
    cycles: int
    search_seconds: float = 0.0


def measure_aims():
    """Return a row for each aim, and one for `packet-cnn`, which sets the last aim."""
    reference = _build_packet_cnn()
    half_cycles = reference.cycles // 2
    half_latency = f"{half_cycles / BUDGET_CYCLES_PER_MILLISECOND:.3f}ms"
    searches = [  # the data, minutes, latency budget and seeds, and the aim's accuracy and cycles
        ("ISCX", 5, None, SEEDS, 0.876, None),
        ("ISCX", 5, "1.3ms", [0], 0.865, 84_000),
        ("ISCX", 30, "6.5ms", [0], 0.88, 420_000),
        ("FG-Net", 10, half_latency, [0], reference.test, half_cycles),
    ]
    rows = [["Data", "Model", "Seeds", "Validation", "Test", "Range", "Cycles", "Aim", "Met"]]
    for data, minutes, latency, seeds, min_accuracy, max_cycles in searches:
        results = [_measure_search(data, "evolve", seed, minutes, latency) for seed in seeds]
        title = f"`{SPACES[data]}`, {minutes} min" + (f", {latency}" if latency else "")
        aim = f"{min_accuracy:.2%}" + (f" in {max_cycles:,} cycles" if max_cycles else "")
        is_met = mean(result.test for result in results) >= min_accuracy
        is_met &= not max_cycles or all(result.cycles <= max_cycles for result in results)
        rows.append(
            [data, title, len(seeds), *_format_results(results), aim, "yes" if is_met else "no"]
        )
    return [*rows, ["FG-Net", "`packet-cnn`", 1, *_format_results([reference]), "", ""]]


def compare_strategies():
    rows = [["Data", "Strategy", "Validation", "Test", "Range", "Cycles", "Longest search"]]
    for data in SPACES:
        for strategy in STRATEGIES:
            results = [_measure_search(data, strategy, seed, 5) for seed in SEEDS]
            duration = f"{max(result.search_seconds for result in results):.0f} s"
            rows.append([data, f"`{strategy}`", *_format_results(results), duration])
    return rows


def _format_results(results):
    """Return the mean accuracies, the range of the test accuracy, and the most cycles."""
    test_accuracies = [result.test for result in results]
    test_range = f"{100 * min(test_accuracies):.1f}-{100 * max(test_accuracies):.1f}"
    return (
        f"{mean(result.validation for result in results):.2%}",
        f"{mean(test_accuracies):.2%}",
        test_range if len(results) > 1 else "",
        f"{max(result.cycles for result in results):,}",
    )


def _measure_search(data, strategy, seed, minutes, latency=None):
    directory = WORK_DIRECTORY / "searches" / f"{data}-{strategy}-{minutes}m-{latency}-{seed}"
    result_path, cache = directory / "result.json", {"cache_directory": directory / "cache"}
    if not result_path.exists():
        options = "--strategy", strategy, "--seed", seed, "--time", f"{minutes}m"
        options += "--workers", WORKER_COUNT, "--out", directory, *TARGET, *_get_data_options(data)
        options += ("--set", f"budget.latency={latency}") if latency else ()
        seconds = run_tcc("search", SPACES[data], *options, **cache).seconds
        build = run_tcc(
            "build", directory / "best.tcspec", "--out", directory / "build", "--json", **cache
        )
        result_path.write_text(json.dumps(asdict(_read_result(build.read_json(), seconds))))
    return ModelResult(**json.loads(result_path.read_text()))


def _build_packet_cnn():
    options = *_get_data_options("FG-Net"), *TARGET
    return _read_result(run_build("searches/packet-cnn", "packet-cnn", *options))


def _read_result(manifest, search_seconds=0.0):
    learned = manifest["learned"]
    scores = learned["metrics"]["int8"]  # the aims count the test rows that repeat a training row
    test_accuracy = (scores.get("accuracy_with_repeats") or scores["accuracy"])["value"]
    accuracies = learned["quantizing"]["int8_accuracy"], test_accuracy
    return ModelResult(*accuracies, manifest["measured"]["cycles"], search_seconds)


def _get_data_options(data):
    if data == "ISCX":
        return "--data", locate_iscx()
    path, label = ("sequences/fgnet", None) if data == "FG-Net" else DATA_SETS[data]
    return "--data", require_shared_path(f"data/{path}"), *(("--label", label) if label else ())
