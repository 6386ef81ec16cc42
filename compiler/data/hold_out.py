"""Selects the labels that `unknown.hold_out` excludes from training."""

from collections.abc import Collection, Sequence

from tcc.compiler.data.classes import Patterns, find_class, format_names, select_classes
from tcc.dsl.data_settings import Unknown, list_names
from tcc.dsl.diagnostic import suggest_name
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.label_normalization import normalize_label


def select_known_classes(
    settings: Unknown | None,
    labels: Collection[str],
    patterns: Patterns,
    test_labels: Collection[str] = (),
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the model's classes, and the held-out labels among `labels` and `test_labels`."""
    classes = select_classes(labels, patterns, test_labels)
    if not settings or not settings.hold_out:
        return classes, ()
    all_labels = list(dict.fromkeys((*labels, *test_labels)))
    if isinstance(settings.hold_out, tuple):
        held_out = _match_labels(list_names(settings.hold_out), all_labels, patterns)
    else:
        names = set(map(normalize_label, _sample_classes(classes, settings.hold_out)))
        held_out = [
            label
            for label in all_labels
            if normalize_label(find_class(label, patterns) or "") in names
        ]
    known_classes = {find_class(label, patterns) for label in labels if label not in held_out}
    if not known_classes - {None}:
        raise TccError(f"`hold_out` leaves no class to train on: it has {format_names(held_out)}")
    return tuple(name for name in classes if name in known_classes), tuple(held_out)


def _match_labels(hold_out: Sequence[str], labels: Sequence[str], patterns: Patterns) -> list[str]:
    """Return the `labels` that match a pattern in `hold_out`, or whose class does."""
    matches = set[str]()
    for pattern in hold_out:
        new_matches = {
            label
            for label in labels
            for name in (label, find_class(label, patterns))
            if name and find_class(name, {"held out": (pattern,)})
        }
        if not new_matches:
            hint = suggest_name(pattern, labels, f"the labels are {format_names(labels)}")
            raise TccError(f"{pattern!r} in `hold_out` matches no label in the data; {hint}")
        matches |= new_matches
    return [label for label in labels if label in matches]


def _sample_classes(classes: Sequence[str], fraction: float) -> list[str]:
    """Return `fraction` of `classes`, and at least one, evenly spaced and ending at the last."""
    count = max(round(fraction * len(classes)), 1)
    return [classes[(index + 1) * len(classes) // count - 1] for index in range(count)]
