"""The objectives and limits of the threshold search, in the form that a build stores."""

import re
from collections.abc import Sequence
from typing import Literal

from attrs import field, frozen

from tcc.dsl.diagnostic import suggest_name
from tcc.dsl.settings import Nsga2, Objective, Thresholds
from tcc.runtime.errors import TccError
from tcc.runtime.stored_names import OMIT_DEFAULT

LIMIT_NAMES = ("rejected", "offloaded", "false_alarms", "latency")
_BENIGN_PATTERN = re.compile(r"(benign|normal|0|0\.0|false)\.?", re.IGNORECASE)

SelectionCriterion = Literal["knee", Objective]


@frozen(kw_only=True)
class ThresholdObjectives:
    minimize: tuple[Objective, ...]
    using: Nsga2
    limits: dict[str, float]  # fractions of events, and the mean latency in seconds
    pick: SelectionCriterion
    benign: int | None  # a class index
    seed: int
    track: bool = field(default=False, metadata=OMIT_DEFAULT)

    def __attrs_post_init__(self) -> None:
        if "false_alarms" in self.limits and self.benign is None:
            hint = "add `benign = CLASS` to the spec's thresholds"
            raise TccError(f"the `false_alarms` limit requires a benign class: {hint}")


def resolve_objectives(
    settings: Thresholds, classes: Sequence[str], seed: int = 0, offload_bytes: int = 0
) -> ThresholdObjectives:
    """Resolve `settings`, converting a `sent` limit to `offloaded` at `offload_bytes` per event."""
    limits = {name: limit.value for name in LIMIT_NAMES if (limit := getattr(settings, name))}
    if settings.sent and settings.sent.value < offload_bytes:
        limits["offloaded"] = min(limits.get("offloaded", 1), settings.sent.value / offload_bytes)
    return ThresholdObjectives(
        minimize=settings.minimize,
        using=settings.using,
        limits=limits,
        pick=settings.pick,
        benign=find_benign_index(settings.benign, classes),
        seed=seed,
        track=settings.track,
    )


def find_benign_index(benign: str | int | None, classes: Sequence[str]) -> int | None:
    """Return the benign class's index. A numeric name is inferred only if there are two classes."""
    if benign is None:
        candidates = (name for name in classes if len(classes) == 2 or not name[:1].isdigit())
        return next(map(classes.index, filter(_BENIGN_PATTERN.fullmatch, candidates)), None)
    if str(benign) not in classes:
        hint = suggest_name(str(benign), classes)
        raise TccError(f"`benign` must name a class, got {benign!r}; {hint}")
    return classes.index(str(benign))
