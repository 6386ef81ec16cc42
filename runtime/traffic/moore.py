"""Computes 58 of the Moore flow features, under the names of the MAWIFlow data set.

See Moore, Zuev and Crogan, "Discriminators for use in flow-based classification" (2005).
Each feature is a ratio of integers, rounded once to the nearest float32 (ties to even). The
firmware's flow_statistics.c therefore gives the same bits without floating point.
"""

from collections.abc import Callable
from math import ldexp
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.traffic.frames import SECOND_NS, Integers
from tcc.runtime.traffic.headers import ACK, FIN, PSH, RST, SYN, URG

_STATISTICS = ("minimum", "quartileFirst", "median", "avg", "quartileThird", "maximum", "variance")
_MINIMUM, _MEAN, _MAXIMUM, _VARIANCE, _QUARTILES = 0, 3, 5, 6, (1, 2, 4)
_COUNTS = (
    "total_packets",
    "ack_pkts_sent",
    "pure_acks_sent",
    "pushed_pkts_sent",
    "syn_pkts_sent",
    "fin_pkts_sent",
    "urgent_pkts_sent",
    "throughput",
)
FLOW_FEATURES = (
    *(
        f"MOORE_{statistic}{quantity}{direction}"
        for quantity in ("InterArrivalTime", "DataWire")
        for direction in ("", "_a_b", "_b_a")
        for statistic in _STATISTICS
    ),
    *(f"MOORE_{name}_{direction}" for name in _COUNTS for direction in ("a_b", "b_a")),
)

# A flow's index and a value share one integer, which sorts many times faster than two keys.
_VALUE_BITS = 44
MAX_FLOWS = 1 << 63 - _VALUE_BITS
MAX_FRAME_BYTES = (1 << 19) - 1  # larger frames count as this size, which offloading cannot exceed
TIE_BITS = 1 << 28  # the low 29 bits of a float64 that is halfway between two float32 values
MAX_ERROR_ULPS = 16  # of a few float64 operations


@frozen(eq=False)
class FlowPackets:
    """Holds the packet columns of up to `MAX_FLOWS` flows, sorted by flow and then by time."""

    flows: Integers  # counted from 0, with none missing
    times_ns: Integers
    is_backward: NDArray[np.bool_]
    is_sampled: NDArray[np.bool_]  # whether it counts towards its flow's quartiles
    wire_bytes: Integers
    payload_bytes: Integers
    flags: Integers


class _Values(NamedTuple):
    """Holds the inter-arrival times or the sizes of the flows' packets, sorted by flow."""

    flows: Integers
    values: Integers
    is_sampled: NDArray[np.bool_]
    scale: int  # the number of a value's units in a feature's unit


def compute_features(packets: FlowPackets, durations_ns: Integers) -> NDArray[np.float32]:
    """Return a row of `FLOW_FEATURES` for each flow, in seconds and bytes."""
    count = len(durations_ns)
    time_stats, size_stats = [], []
    directions = map(np.flatnonzero, (~packets.is_backward, packets.is_backward))
    selections: list[slice | Integers] = [slice(None), *directions]
    for selection in selections:
        flows, is_sampled = packets.flows[selection], packets.is_sampled[selection]
        has_gap = flows[1:] == flows[:-1]
        gaps_ns = np.diff(packets.times_ns[selection])[has_gap]
        gaps = _Values(flows[1:][has_gap], gaps_ns, is_sampled[1:][has_gap], SECOND_NS)
        sizes = _Values(flows, packets.wire_bytes[selection], is_sampled, 1)
        time_stats.append(_compute_statistics(gaps, count))
        size_stats.append(_compute_statistics(sizes, count))
    count_columns = _compute_counts(packets, durations_ns)
    return np.hstack([*time_stats, *size_stats, *count_columns], dtype=np.float32)


def _compute_statistics(series: _Values, flow_count: int) -> NDArray[np.float32]:
    """Return `_STATISTICS` of each flow's values, or zeros for a flow that has none.

    Quartiles are interpolated, and the variance is the population variance.
    """
    flows, values, is_sampled, scale = series
    table = np.zeros((flow_count, len(_STATISTICS)), np.float32)
    starts, sizes = _find_runs(flows)
    rows = flows[starts]
    table[rows, _MINIMUM] = np.minimum.reduceat(values, starts) / scale
    table[rows, _MAXIMUM] = np.maximum.reduceat(values, starts) / scale
    table[rows, _MEAN], table[rows, _VARIANCE] = _compute_moments(values, starts, sizes, scale)
    if not is_sampled.all():
        flows, values = flows[is_sampled], values[is_sampled]
        starts, sizes = _find_runs(flows)
        rows = flows[starts]
    sorted_values = np.sort(flows << _VALUE_BITS | values) & (1 << _VALUE_BITS) - 1
    for quarters, column in enumerate(_QUARTILES, 1):
        rank = (sizes - 1) * quarters
        lower, upper = sorted_values[starts + (rank >> 2)], sorted_values[starts + (rank + 3 >> 2)]
        table[rows, column] = (4 * lower + (upper - lower) * (rank & 3)) / (4 * scale)
    return table


def _find_runs(flows: Integers) -> tuple[Integers, Integers]:
    """Return the start and the size of each run of equal values."""
    is_boundary = np.ones(len(flows) + 1, np.bool_)
    is_boundary[1:-1] = flows[1:] != flows[:-1]
    (bounds,) = is_boundary.nonzero()
    return bounds[:-1], bounds[1:] - bounds[:-1]


def _compute_moments(
    values: Integers, starts: Integers, sizes: Integers, scale: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the mean and the variance of each run of `values`, in units of `scale`."""
    sums = np.add.reduceat(values, starts)
    # Subtracting a flow's first value keeps the rounding error relative to its variance.
    first_values = values[starts]
    deviations = values - first_values.repeat(sizes)
    deviations = deviations - ((sums - first_values * sizes) / sizes).repeat(sizes)
    variances = np.add.reduceat(deviations**2, starts) / sizes / scale**2

    def get_mean_ratio(index: int) -> tuple[int, int]:
        return int(sums[index]), int(sizes[index]) * scale

    def compute_variance_ratio(index: int) -> tuple[int, int]:
        run = values[starts[index] :][: sizes[index]].tolist()
        return len(run) * sum(map(mul, run, run)) - sum(run) ** 2, (len(run) * scale) ** 2

    return (
        _round_estimates(sums / sizes / scale, MAX_ERROR_ULPS, get_mean_ratio),
        _round_estimates(variances, MAX_ERROR_ULPS + 2 * sizes, compute_variance_ratio),
    )


def _round_estimates(
    estimates: NDArray[np.float64],
    error_ulps: Integers | int,
    compute_ratio: Callable[[int], tuple[int, int]],
) -> NDArray[np.float32]:
    """Round exact ratios to float32, given `estimates` that are within `error_ulps` of them.

    `compute_ratio(index)` is called only for an estimate so near a tie that its error matters.
    """
    tie_distances = np.abs((estimates.view(np.int64) & 2 * TIE_BITS - 1) - TIE_BITS)
    for index in np.flatnonzero(tie_distances <= error_ulps).tolist():
        numerator, denominator = compute_ratio(index)
        # Rounding to odd at about 40 bits leaves the later rounding to 24 bits unchanged.
        shift = 40 + denominator.bit_length() - numerator.bit_length()
        quotient, remainder = divmod(numerator << max(shift, 0), denominator << max(-shift, 0))
        estimates[index] = ldexp(quotient | (remainder != 0), -shift)
    return estimates.astype(np.float32)


def _compute_counts(packets: FlowPackets, durations_ns: Integers) -> list[NDArray[Any]]:
    bins = 2 * packets.flows + packets.is_backward

    def sum_by_direction(weights: NDArray[np.generic] | None) -> NDArray[np.float64]:
        sums = np.bincount(bins, weights, minlength=2 * len(durations_ns))
        return sums.reshape(-1, 2).astype(np.float64, copy=False)

    def get_throughput_ratio(index: int) -> tuple[int, int]:
        return int(payload_bytes.flat[index]) * SECOND_NS, int(durations_ns[index // 2])

    is_pure_ack = (packets.flags & (ACK | SYN | FIN | RST) == ACK) & (packets.payload_bytes == 0)
    is_ack, *other_flags = (packets.flags & flag != 0 for flag in (ACK, PSH, SYN, FIN, URG))
    counts = map(sum_by_direction, (None, is_ack, is_pure_ack, *other_flags))
    payload_bytes = sum_by_direction(packets.payload_bytes)
    seconds = np.where(durations_ns > 0, durations_ns / SECOND_NS, np.inf)
    estimates = (payload_bytes / seconds[:, None]).ravel()
    throughputs = _round_estimates(estimates, MAX_ERROR_ULPS, get_throughput_ratio)
    return [*counts, throughputs.reshape(-1, 2)]
