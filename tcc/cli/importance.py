"""The terminal summary of a build's permutation importances."""

from tcc.cli.output import Blocks
from tcc.compiler.importance.record import Importance

_MAX_LISTED_PARTS = 5


def format_importance(importance: Importance | None) -> Blocks:
    parts = [part for part in importance.parts if part.is_significant] if importance else []
    losses = (
        f"{part.name} {100 * part.loss.value:.1f} ({100 * part.loss.low:.1f}-"
        f"{100 * part.loss.high:.1f})"
        for part in parts[:_MAX_LISTED_PARTS]
    )
    if parts:
        yield f"Points of accuracy lost when shuffled: {', '.join(losses)}."
