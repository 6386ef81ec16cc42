"""Map the labels in the data to the model's classes."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from tcc.dsl.diagnostic import suggest_name
from tcc.runtime.directories import get_natural_sort_key
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.label_normalization import normalize_label

MAX_CLASSES = 1000

Patterns = Mapping[str, tuple[str, ...]]


def choose_spellings(row_counts: Mapping[str, int]) -> dict[str, str]:
    """Map each label in `row_counts` to its most frequent spelling."""
    names: dict[str, str] = {}
    labels = sorted(row_counts, key=lambda label: (-row_counts[label], label))
    texts = {label: unicodedata.normalize("NFC", label).strip() for label in labels}
    return {label: names.setdefault(normalize_label(text), text) for label, text in texts.items()}


def sort_labels(labels: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct labels, sorted by value if all are numbers, and otherwise by name."""
    distinct_labels = set(labels)
    if all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", label) for label in distinct_labels):
        return tuple(sorted(distinct_labels, key=lambda label: (float(label), label)))
    return tuple(sorted(distinct_labels, key=lambda label: (get_natural_sort_key(label), label)))


def format_names(names: Sequence[str], limit: int = 40) -> str:
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def find_class(label: str, patterns: Patterns) -> str | None:
    """Return the class of `label`, or None if the spec does not select it.

    An exact name takes precedence over a pattern, and a pattern over "*", so that
    `{ benign = "BENIGN", attack = "*" }` is unambiguous.
    """
    if not patterns:
        return label
    ranks = {
        name: max((_rank_match(label, pattern) for pattern in class_patterns), default=0)
        for name, class_patterns in patterns.items()
    }
    best_rank = max(ranks.values())
    names = [name for name, rank in ranks.items() if rank == best_rank]
    if best_rank and len(names) > 1:
        raise TccError(f"the label {label!r} matches two classes in `classes`: {names[:2]}")
    return names[0] if best_rank else None


def select_classes(
    labels: Iterable[str], patterns: Patterns, held_out_labels: Collection[str] = ()
) -> tuple[str, ...]:
    """Return the model's classes, in the spec's order if it names them.

    A class may include labels that are only in `held_out_labels`, such as NSL-KDD's new attacks.
    """
    labels = sort_labels(labels)
    for pattern in (pattern for class_patterns in patterns.values() for pattern in class_patterns):
        if not any(_rank_match(label, pattern) for label in (*labels, *held_out_labels)):
            hint = suggest_name(pattern, labels, f"the labels are {format_names(labels)}")
            raise TccError(f"{pattern!r} in `classes` matches no label in the data; {hint}")
    matched_classes = {find_class(label, patterns) for label in labels}
    if names := [name for name in patterns if name not in matched_classes]:
        raise TccError(f"in `classes`, every label matching {names[0]!r} belongs to another class")
    return tuple(patterns or labels)


def _rank_match(label: str, pattern: str) -> int:
    label, pattern = normalize_label(label), normalize_label(pattern)
    if pattern == "*":
        return 1
    return 3 if label == pattern else 2 if fnmatchcase(label, pattern) else 0
