"""The metrics of repeated builds of one spec, and their means and spreads."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

from attrs import field, frozen


@frozen(kw_only=True)
class Run:
    """One build of a validation. `metrics` omits those that do not apply to it."""

    seed: int
    fold: int | None
    directory: Path
    rows: int  # that were scored
    metrics: dict[str, float]

    @property
    def name(self) -> str:
        return f"seed {self.seed}" + (f", fold {self.fold}" if self.fold else "")


@frozen(kw_only=True)
class Spread:
    mean: float
    standard_deviation: float | None  # of the sample, or None for one run
    minimum: float
    maximum: float


@frozen(kw_only=True)
class Validation:
    """Holds each run of a spec over several seeds or folds, and the `summary` of each metric."""

    name: str
    runs: tuple[Run, ...] = field(repr=False)
    summary: dict[str, Spread]
    findings: tuple[str, ...] = field(repr=False)
    warnings: tuple[str, ...] = field(repr=False)


def summarize_runs(runs: Sequence[Run]) -> dict[str, Spread]:
    """Return each metric's spread over the runs that have it."""
    summary = {}
    for name in dict.fromkeys(name for run in runs for name in run.metrics):
        values = [run.metrics[name] for run in runs if name in run.metrics]
        summary[name] = Spread(
            mean=mean(values),
            standard_deviation=stdev(values) if len(values) > 1 else None,
            minimum=min(values),
            maximum=max(values),
        )
    return summary
