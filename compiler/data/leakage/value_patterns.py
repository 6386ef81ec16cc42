"""Statistical tests that detect timestamps, counters, addresses and ports in numeric data."""

from datetime import UTC, datetime
from ipaddress import IPv4Network
from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_ROWS = 20  # fewer rows can match any pattern by chance

_MIN_TIME_S, _MAX_TIME_S = 9.0e8, 2.2e9  # 1998 to 2039
_TICK_RATES = (1e0, 1e3, 1e6, 1e9)  # per second
_MAX_CAPTURE_PERIOD_S = 4 * 365 * 86_400
_MONTH_S = 30 * 86_400
_MAX_PACKET_BYTES = 1600
_PRIVATE_NETWORKS = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16"),
    *("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24"),  # which anonymisers map to
)
_SERVICE_PORTS = np.array(
    [
        *(21, 22, 23, 25, 53, 67, 80, 88, 110, 123, 135, 137, 139, 143, 161, 389, 443, 445, 465),
        *(502, 554, 587, 636, 853, 993, 995, 1194, 1433, 1723, 1883, 1900, 2323, 3306, 3389, 3478),
        *(5060, 5222, 5353, 5355, 5432, 5683, 5900, 6379, 6667, 7547, 8000, 8080, 8443, 8883, 8888),
    ]
)
_FIRST_EPHEMERAL_PORT = 32_768
_MAX_PORT = 0xFFFF


def sample_indices(row_count: int, max_count: int) -> NDArray[np.intp]:
    """Return at most `max_count` sorted row indices, sampled at random with a fixed seed."""
    if row_count <= max_count:  # above it, a stride could alias with a class
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, max_count, replace=False))


def find_unix_times(
    numbers: NDArray[Any], min_fraction: float, *, require_clusters: bool = True
) -> tuple[NDArray[np.bool_], float] | None:
    """Return a mask of the Unix times in `numbers` and their tick rate, or None if too few match.

    At least `min_fraction` must match. With `require_clusters`, times that span many years must
    fall into few months, which distinguishes separate captures from a quantity of similar size.
    """
    median = float(np.median(numbers))
    tick_rate = next((hz for hz in _TICK_RATES if _MIN_TIME_S < median / hz < _MAX_TIME_S), 0)
    if not tick_rate:
        return None
    is_near = np.abs(numbers - median) < _MAX_CAPTURE_PERIOD_S / 2 * tick_rate
    if is_near.mean() >= min_fraction:
        return is_near, tick_rate
    if (is_time := _is_in_time_range(numbers, tick_rate)).mean() < min_fraction:
        return None
    unique_times = np.unique(numbers[is_time])
    month_count = len(np.unique(unique_times // (_MONTH_S * tick_rate)))
    is_clustered = month_count <= min(_MAX_CAPTURE_PERIOD_S / _MONTH_S, len(unique_times) / 5)
    return (is_time, tick_rate) if is_clustered or not require_clusters else None


def is_unix_time(numbers: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the `numbers` that are in the range of Unix times in s, ms, us or ns."""
    return np.asarray(np.any([_is_in_time_range(numbers, hz) for hz in _TICK_RATES], axis=0))


def _is_in_time_range(numbers: NDArray[Any], tick_rate: float) -> NDArray[np.bool_]:
    return (numbers > _MIN_TIME_S * tick_rate) & (numbers < _MAX_TIME_S * tick_rate)


def is_binary_timestamp(numbers: NDArray[Any], tick_rate: int, labels: NDArray[np.integer]) -> bool:
    """Return whether the low bytes of `numbers` vary as a timestamp's do.

    Many protocols' fields are in the range of Unix times by chance.
    """
    # Seconds, and a finer clock's fractions of them, take any value.
    counters = (numbers // tick_rate, numbers >> 8) if tick_rate > 1 else (numbers,)
    middle_shifts = range(8, int(numbers.max()).bit_length() - 8, 8)
    has_padding = any(np.mean(numbers >> shift & 0xFF == 0) > 0.5 for shift in middle_shifts)
    ends_in_length = np.mean(numbers & 0xFFFF <= _MAX_PACKET_BYTES) > 0.9
    if has_padding or ends_in_length or not all(map(_has_uniform_low_byte, counters)):
        return False
    # A field that follows a class's tag starts near zero. A timestamp starts at any value.
    has_random_start = []
    for label in np.unique(labels):
        unique_times = np.unique(numbers[labels == label])
        start_time, span = int(unique_times[0]), int(unique_times[-1] - unique_times[0])
        if len(unique_times) >= 5:
            modulus = 256 ** ((span.bit_length() + 7) // 8)
            zero_tolerance = 8 * span / len(unique_times) + min(modulus, 1 << 16) / 128
            has_random_start.append(start_time % modulus > zero_tolerance)
    return 2 * sum(has_random_start) >= len(has_random_start) > 0


def _has_uniform_low_byte(numbers: NDArray[Any]) -> bool:
    counts = np.bincount(numbers.astype(np.uint8))
    return bool(counts @ (counts - 1) < 0.04 * len(numbers) ** 2)  # collision probability


def describe_times(seconds: NDArray[Any]) -> str:
    start, end = (datetime.fromtimestamp(time, UTC) for time in (seconds.min(), seconds.max()))
    return f"Unix times from {start:%Y-%m-%d} to {end:%Y-%m-%d}"


def is_monotonic(numbers: NDArray[Any]) -> bool:
    """Return whether 95% of steps in `numbers` rise, or 95% fall, which allows a reset per file."""
    rising_fraction = np.mean(numbers[1:] > numbers[:-1])
    falling_fraction = np.mean(numbers[1:] < numbers[:-1])
    return len(numbers) >= MIN_ROWS and bool(max(rising_fraction, falling_fraction) >= 0.95)


def is_collision_free(numbers: NDArray[Any]) -> bool:
    """Return whether integers repeat far less often than random values in their range would.

    This detects a row number even after shuffling or sampling.
    """
    row_count, span = len(numbers), float(numbers.max()) - float(numbers.min()) + 1
    expected_repeats = row_count + span * np.expm1(-row_count / span)
    values = np.sort(numbers)  # many times faster than np.unique's hashing
    repeat_count = np.count_nonzero(values[1:] == values[:-1])
    return bool(expected_repeats >= 10 and repeat_count <= expected_repeats / 10)


def is_private_address(numbers: NDArray[Any]) -> NDArray[np.bool_]:
    networks = map(IPv4Network, _PRIVATE_NETWORKS)
    masks = [(numbers >= int(network[0])) & (numbers <= int(network[-1])) for network in networks]
    return np.asarray(np.any(masks, axis=0))


def is_integral(numbers: NDArray[Any]) -> bool:
    return bool((numbers == np.floor(numbers)).all())


def is_text(rows: NDArray[np.uint8]) -> bool:
    """Return whether more than 70% of `rows` consist only of printable ASCII and whitespace."""
    is_printable = ((rows >= 32) & (rows < 127)) | np.isin(rows, (9, 10, 13))
    return bool(is_printable.all(axis=1).mean() > 0.7)


def compute_neighbour_recall(keys: NDArray[Any], labels: NDArray[np.integer]) -> float | None:
    """Return the mean recall of predicting each label from the adjacent row in `keys` order.

    Return None if the recall is not well above chance.
    """
    permutation = np.random.default_rng(0).permutation(len(keys))  # or ties would keep file order
    sorted_labels = labels[permutation[np.argsort(keys[permutation], kind="stable")]]
    row_counts = np.bincount(sorted_labels)
    is_correct = sorted_labels[1:] == sorted_labels[:-1]
    correct_counts = np.bincount(sorted_labels[1:][is_correct], minlength=len(row_counts))
    is_scored = row_counts >= 5
    if is_scored.sum() < 2:
        return None
    recall = float(np.mean(correct_counts[is_scored] / (row_counts[is_scored] - 1)))
    chance_recall, margin = 1 / is_scored.sum(), 2 / np.sqrt(len(keys))
    return recall if recall - chance_recall >= 0.25 * (1 - chance_recall) + margin else None


def has_typical_ports(numbers: NDArray[np.float64]) -> bool:
    """Return whether `numbers` are in the port range, and 20% are well-known or ephemeral ports."""
    if not _are_in_port_range(numbers):
        return False
    is_typical = np.isin(numbers, _SERVICE_PORTS) | (numbers >= _FIRST_EPHEMERAL_PORT)
    return bool(is_typical[numbers > 0].mean() >= 0.2)


def has_port_distribution(numbers: NDArray[np.float64]) -> bool:
    """Return whether `numbers` are distributed like well-known or ephemeral port numbers."""
    if not _are_in_port_range(numbers):
        return False
    ports = numbers[numbers > 0]  # exporters write 0 or -1 for a protocol without ports
    if len(ports) < min(MIN_ROWS, len(numbers)):
        return False
    services = ports[np.isin(ports, _SERVICE_PORTS)]
    # A count or a size that often equals a port is as often one more or one less.
    neighbours = np.setdiff1d(np.r_[_SERVICE_PORTS - 1, _SERVICE_PORTS + 1], _SERVICE_PORTS)
    if np.isin(ports, neighbours).sum() > 0.2 * len(services) + 0.01 * len(ports):
        return False
    service_count = len(np.unique(services))
    is_mostly_services = len(services) > 0.4 * len(ports) and (443 in services or service_count > 2)
    if is_mostly_services or (len(services) >= 0.9 * len(ports) and service_count >= 2):
        return bool(services.max() > 25)
    # Checksums and IP identifiers cover the whole range evenly; window sizes take few values.
    ephemeral_ports = ports[ports >= _FIRST_EPHEMERAL_PORT]
    distinct_count = len(np.unique(ephemeral_ports))
    is_varied = distinct_count >= max(MIN_ROWS, min(len(ephemeral_ports) / 4, 1000))
    return is_varied and len(services) + len(ephemeral_ports) >= 0.85 * len(ports)


def _are_in_port_range(numbers: NDArray[np.float64]) -> bool:
    is_in_range = (numbers == np.floor(numbers)) & (numbers >= -1) & (numbers <= _MAX_PORT)
    return bool((numbers > 0).any() and is_in_range.mean() >= 0.99)
