"""Extracts sessions, packet sequences or flows from captures, ordered by their first packets."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar, assert_never

from tcc.runtime.errors import TccError
from tcc.runtime.traffic import jit
from tcc.runtime.traffic.capture import CHUNK_BYTES, CaptureSeries, group_series
from tcc.runtime.traffic.extraction import Extraction, merge_extractions, split_by_file
from tcc.runtime.traffic.flows import FlowTable
from tcc.runtime.traffic.frames import Frames
from tcc.runtime.traffic.headers import Packets
from tcc.runtime.traffic.options import FlowOptions, Options, SequenceOptions, SessionOptions
from tcc.runtime.traffic.packets import dissect_frames
from tcc.runtime.traffic.sessions import SessionTable
from tcc.runtime.traffic.skips import CaptureStats

T = TypeVar("T")
_Parts = Iterator[tuple[int, Extraction, bool]]


def read_sessions(path: Path | str, options: SessionOptions | None = None) -> Extraction:
    return read_capture(Path(path), options or SessionOptions())


def read_sequences(path: Path | str, options: SequenceOptions | None = None) -> Extraction:
    return read_capture(Path(path), options or SequenceOptions())


def read_flows(path: Path | str, options: FlowOptions | None = None) -> Extraction:
    return read_capture(Path(path), options or FlowOptions())


def read_labelled_captures(labels: Mapping[Path, str], options: Options) -> dict[Path, Extraction]:
    """Read the captures in `labels`. Raise `TccError` if a class yields no sample."""
    extractions = dict(zip(labels, read_captures(list(labels), options), strict=True))
    usable_classes = {labels[path] for path in labels if len(extractions[path].events)}
    for name in sorted(set(labels.values()) - usable_classes):
        file_stats = (extractions[path].tally for path in labels if labels[path] == name)
        stats = sum(file_stats, CaptureStats())
        reasons = "; ".join([stats.describe(), *stats.warnings])
        message = f"the class `{name}` has no usable {options.event_name} in its captures"
        raise TccError(f"{message}. Capture statistics: {reasons}")
    return extractions


def read_capture(path: Path, options: Options) -> Extraction:
    return merge_extractions(list(stream_capture(path, options)))


def read_captures(paths: Sequence[Path], options: Options) -> Iterator[Extraction]:
    """Yield an extraction for each path, in order.

    A conversation that continues in the next file of a rotated capture belongs to its first file.
    """
    return _reduce_files(paths, options, lambda part: part, merge_extractions)


def count_samples(paths: Sequence[Path], options: Options) -> Iterator[tuple[int, CaptureStats]]:
    """Yield the sample count and statistics of each path, without keeping the samples."""

    def add_counts(counts: list[tuple[int, CaptureStats]]) -> tuple[int, CaptureStats]:
        sample_counts, stats = zip(*counts, strict=True)
        return sum(sample_counts), sum(stats, CaptureStats())

    return _reduce_files(paths, options, lambda part: (len(part.events), part.tally), add_counts)


def stream_capture(path: Path | str, options: Options) -> Iterator[Extraction]:
    """Yield extractions as samples finish. Their `tally` values sum to the capture's totals."""
    return (part for _, part, _ in _stream_series([Path(path)], options))


def create_table(options: Options) -> SessionTable | FlowTable:
    """Return a session or flow table for `options`."""
    match options:
        case SessionOptions() | SequenceOptions():
            return SessionTable(options)
        case FlowOptions():
            return FlowTable(options)
        case _:
            assert_never(options)


def _stream_series(paths: Sequence[Path], options: Options) -> _Parts:
    """Yield (file index, partial extraction, whether it is that file's last) for `paths`."""
    series, table = CaptureSeries(paths), create_table(options)
    open_counts, file_stats = [0] * len(paths), [CaptureStats()] * len(paths)
    completed_count = 0

    def split_part(part: Extraction, current_index: int) -> _Parts:
        file_stats[current_index] += part.tally
        for index, file_part in split_by_file(part, current_index):
            open_counts[index] -= len(file_part.events)
            yield index, file_part, False

    def complete_files(part: Extraction, end_index: int) -> _Parts:
        nonlocal completed_count
        while (index := completed_count) < end_index and open_counts[index] == 0:
            capture, completed_count = series.captures[index], index + 1
            capture.warnings += _list_warnings(capture.name, file_stats[index], options)
            stats = CaptureStats(warnings=tuple(capture.warnings))
            yield index, Extraction(part.samples[:0].copy(), part.events[:0].copy(), stats), True

    for frames, packets in _prefetch_batches(series, options):
        for part in table.flush() if frames.is_restart else ():
            yield from split_part(part, frames.file_index)
        first_number, part = table.event_count, table.process_frames(frames, packets)
        open_counts[frames.file_index] += table.event_count - first_number
        yield from split_part(part, frames.file_index)
        yield from complete_files(part, frames.file_index)
    for part in table.flush():
        yield from split_part(part, len(paths) - 1)
    yield from complete_files(part, len(paths))


def _list_warnings(capture_name: str, stats: CaptureStats, options: Options) -> Iterator[str]:
    if stats.evicted_count:
        yield (
            f"{capture_name} has more than {options.max_open:,} conversations open at once: "
            f"{stats.evicted_count:,} were closed early"
        )
    if stats.split_count:
        yield (
            f"{capture_name} was captured with segmentation offload: the oversized TCP segments "
            f"of {stats.split_count:,} sequences were split at the handshake's MSS, "
            "which can differ from the size on the wire"
        )
    if stats.coalesced_count:
        yield (
            f"{capture_name} has {stats.coalesced_count:,} sequences with a packet that exceeds "
            "Ethernet's MTU and no MSS to split it at, so they are incomplete. Capture with "
            "segmentation offload disabled: ethtool -K DEVICE tso off gso off gro off lro off"
        )


def _prefetch_batches(series: CaptureSeries, options: Options) -> Iterator[tuple[Frames, Packets]]:
    """Yield each batch with its parsed headers, prefetching on a thread if the input is large."""
    decapsulate = options.decapsulate
    batches = ((frames, dissect_frames(frames, decapsulate=decapsulate)) for frames in series)
    # Only a file's read always returns, so only then is joining the thread safe on Ctrl-C.
    if not _is_large([capture.path for capture in series.captures]):
        yield from batches
        return
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, batches, None)
        while batch := future.result():
            future = executor.submit(next, batches, None)
            yield batch


def _is_large(paths: Sequence[Path]) -> bool:
    return sum(path.stat().st_size for path in paths if path.is_file()) > CHUNK_BYTES


def _reduce_files(
    paths: Sequence[Path],
    options: Options,
    convert: Callable[[Extraction], T],
    combine: Callable[[list[T]], T],
) -> Iterator[T]:
    """For each of `paths` in order, `convert` its partial extractions and yield their `combine`."""

    def reduce_series(indices: list[int]) -> Iterator[tuple[int, T]]:
        parts: dict[int, list[T]] = defaultdict(list)
        for index, part, is_last in _stream_series([paths[index] for index in indices], options):
            parts[index].append(convert(part))
            if is_last:
                yield indices[index], combine(parts.pop(index))

    if _is_large(paths):
        jit.request_compilation()
    results_by_index, next_index = {}, 0
    for index, result in _map_in_threads(reduce_series, group_series(paths)):
        results_by_index[index] = result
        while next_index in results_by_index:
            yield results_by_index.pop(next_index)
            next_index += 1


def _map_in_threads(
    read: Callable[[list[int]], Iterator[T]], groups: list[list[int]]
) -> Iterator[T]:
    """Apply `read` to each group in a thread pool. Kernels, NumPy and zlib release the GIL."""
    if len(groups) == 1:  # stays on this thread, where Ctrl-C reaches it
        yield from read(groups[0])
        return
    with ThreadPool() as pool:
        for group_items in pool.imap(lambda group: list(read(group)), groups):
            yield from group_items
