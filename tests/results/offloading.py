"""Measures offloading latency, and compares throughput with the design of Simioni et al."""

from tests.results.formatting import format_percent, format_ratio
from tests.results.runs import run_benchmarks

_TITLES = {"flow-cascade": "`flow-cascade`", "alexnet-exits": "AlexNet"}


def measure_throughput():
    rows = [["Model", "Design", "Events a second", "Bytes an event", "Faster"]]
    flows, alexnet = _TITLES
    unbatched_test, batched_test = "paper_offloads_events[{}-1-", "paper_offloads_events[{}-10-"
    tcc_test, repeats_test = "tcc_offloads_events[{}-False-", "tcc_offloads_events[{}-True-"
    single_call_title, batched_call_title = (
        "The paper's: a call for each event",
        "The paper's: a call for 10 events",
    )
    for name, design, test, baseline in (
        (flows, single_call_title, unbatched_test, None),
        (flows, "tcc", tcc_test, unbatched_test),
        (alexnet, single_call_title, unbatched_test, None),
        (alexnet, batched_call_title, batched_test, None),
        (alexnet, "tcc", tcc_test, batched_test),
        (alexnet, "tcc, with the traffic's own repeats", repeats_test, batched_test),
    ):
        rate, size = _get_rate_and_size(test.format(name))
        speedup = (
            format_ratio(rate, _get_rate_and_size(baseline.format(name))[0]) if baseline else ""
        )
        rows.append([_TITLES[name], design, f"{rate:,.0f}", size, speedup])
    return rows


def measure_latency():
    cases = [result for result in run_benchmarks("offloading").values() if "devices" in result]
    device_headings = [f"{count} device{'s' * (count != '1')}" for count in cases[0]["devices"]]
    return [["Model", "`--batch`", "Offloaded", "Added round trip", *device_headings]] + [
        [
            _TITLES[case["name"]],
            case["batch"] or "Default",
            f"{case['offload_rate']:.0%}",
            f"{case['round_trip_ms']} ms",
            *map(_format_latencies, case["devices"].values()),
        ]
        for case in cases
    ]


def _get_rate_and_size(prefix):
    [result] = (
        candidate
        for test, candidate in run_benchmarks("offloading").items()
        if test.startswith(prefix)
    )
    return result["events"] / result["seconds"], f"{result['bytes_per_event']:,.0f}"


def _format_latencies(statistics):
    text = f"{statistics['median'] * 1e3:,.0f} / {statistics['p99'] * 1e3:,.0f}"
    return (
        f"{text}, {format_percent(statistics['fallbacks'])} fell back"
        if statistics["fallbacks"]
        else text
    )
