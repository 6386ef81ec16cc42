"""A build's stored permutation importances, and the findings that follow from them."""

from collections.abc import Iterator
from typing import Literal

from attrs import frozen

from tcc.compiler.metrics import Rate
from tcc.runtime.traffic.handshake import HTTP_HOST, SERVER_NAME

PartKind = Literal["input", "column", "packet", "bytes"]

MIN_REPORTED_LOSS = 0.01


@frozen
class PartImportance:
    name: str
    kind: PartKind
    row_count: int  # of the sampled rows, those that have this part
    loss: Rate  # of accuracy on all sampled rows; negative if shuffling helped

    @property
    def is_significant(self) -> bool:
        return self.loss.low > 0 and self.loss.value >= MIN_REPORTED_LOSS


@frozen(kw_only=True)
class Importance:
    split: Literal["test", "validation"]
    row_count: int
    accuracy: float  # on those rows, before any shuffle
    parts: tuple[PartImportance, ...]  # by descending loss
    masks_server_name: bool = False


def format_loss(loss: Rate) -> str:
    return f"{100 * loss.value:.1f} points ({100 * loss.low:.1f} to {100 * loss.high:.1f})"


def list_importance_findings(importance: Importance | None) -> Iterator[str]:
    """Yield a warning if the accuracy depends on a server name."""
    for part in importance.parts if importance else ():
        if part.kind != "bytes" or part.name not in (SERVER_NAME, HTTP_HOST):
            continue
        if not (importance and part.is_significant):
            continue
        cause = "Encrypted Client Hello" if part.name == SERVER_NAME else "HTTPS"
        effect = f"shuffling it loses {format_loss(part.loss)}. {cause} will hide it"
        if importance.masks_server_name:
            yield f"The {part.name} is masked, but accuracy depends on its length: {effect}."
        else:
            yield (
                f"Accuracy depends on the {part.name}: {effect}. `mask_server_name = true` "
                "measures the model without it."
            )
