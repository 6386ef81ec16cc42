"""The manifest's record of a detector's size and scores. Attribute names are its JSON keys."""

from attrs import frozen

from tcc.compiler.metrics import Rate


@frozen(kw_only=True)
class RejectionScores:
    """The number of rows in one set of events, and the fraction of them that is unknown."""

    name: str
    rows: int
    rejected: Rate


@frozen(kw_only=True)
class UnknownSummary:
    feature_count: int
    code_width: int
    prototype_count: int
    calibration_rows: int  # of the validation set
    known: RejectionScores  # named for its split: "test", or "validation" if there is none
    held_out: RejectionScores | None = None  # all the rows of `held_out_classes`
    held_out_classes: tuple[RejectionScores, ...] = ()
    auroc: float | None = None  # of the held-out rows against the known ones
    findings: tuple[str, ...] = ()
