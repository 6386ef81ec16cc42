"""Counts the sessions, packet sequences or flows of captures, and optionally saves them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.atomic import check_not_input
from tcc.runtime.traffic.discovery import collect_captures
from tcc.runtime.traffic.export import check_destination, save_extractions
from tcc.runtime.traffic.extraction import Extraction
from tcc.runtime.traffic.options import Options
from tcc.runtime.traffic.read import count_samples, read_captures
from tcc.runtime.traffic.skips import CaptureStats

EventLabels = tuple[NDArray[np.str_], list[str]]  # each sample's label or "", and warnings
EventLabeller = Callable[[Mapping[Path, Extraction]], EventLabels]


def extract_captures(
    captures: Sequence[Path],
    options: Options,
    output_path: Path | None,
    label_events: EventLabeller | None = None,
) -> dict[str, Any]:
    """Count the samples in `captures`, save them to any `output_path`, and return statistics."""
    files = collect_captures(captures)
    paths, labels = files.paths, {} if label_events else files.labels
    classes, label_warnings = dict.fromkeys(labels.values(), 0), list[str]()
    if output_path:
        check_destination(output_path, options)
        check_not_input(output_path, paths)
    if not (output_path or label_events):
        counts = dict(zip(paths, count_samples(paths, options), strict=True))
    else:
        extractions = dict(zip(paths, read_captures(paths, options), strict=True))
        if label_events:
            event_labels, label_warnings = label_events(extractions)
            event_labels = _drop_unlabelled_samples(extractions, event_labels)
            names, sizes = np.unique_counts(event_labels)
            classes = dict(sorted(zip(names.tolist(), sizes.tolist(), strict=True)))
        if output_path:
            saved_labels = event_labels if label_events else labels
            save_extractions(output_path, extractions, saved_labels, options)
        counts = {path: (len(result.events), result.tally) for path, result in extractions.items()}
    for path, name in labels.items():
        classes[name] += counts[path][0]
    noun = f"{options.event_name}s"
    sample_count = sum(count for count, _ in counts.values())
    file_stats = (stats for _, stats in counts.values())
    stats = sum(file_stats, CaptureStats(warnings=files.warnings))
    warnings = [f"the class `{name}` has no {noun}" for name, count in classes.items() if not count]
    warnings += [] if sample_count else [f"found no {noun} in {stats.describe()}"]
    return {
        "packets": stats.packet_count,
        noun: sample_count,
        "payload_bytes": stats.payload_bytes,
        "duplicate_bytes": stats.duplicate_bytes,
        "incomplete": stats.incomplete_count,
        "files": len(counts),
        "classes": classes,
        "skipped": stats.skip_counts,
        "evicted": stats.evicted_count,
        "warnings": [*stats.warnings, *label_warnings, *warnings],
    }


def _drop_unlabelled_samples(
    extractions: dict[Path, Extraction], labels: NDArray[np.str_]
) -> NDArray[np.str_]:
    """Remove the samples whose label is empty from `extractions`, and return the other labels."""
    is_labelled, start = labels != "", 0
    for path, part in extractions.items():
        is_kept = is_labelled[start : (start := start + len(part.events))]
        extractions[path] = Extraction(part.samples[is_kept], part.events[is_kept], part.tally)
    return np.compress(is_labelled, labels)
