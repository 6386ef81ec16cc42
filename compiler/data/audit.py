"""The audit of a data set: its classes, split, duplicates and leaks."""

from typing import Literal

from attrs import field, frozen

LeakKind = Literal["index", "id", "file", "address", "time", "label"]


@frozen
class Leak:
    """A column or byte range that can identify the label for the wrong reason."""

    name: str  # a column name, or a range such as "bytes 24-27"
    kind: LeakKind
    evidence: str
    action: Literal["left out", "accepted", "stops the build"] = "stops the build"


@frozen(kw_only=True)
class SubsetCounts:
    train: int = 0
    validation: int = 0
    test: int = 0
    dropped: dict[str, int] = field(factory=dict)  # by reason


@frozen
class SingleOrigin:
    """The one capture or host that a class comes from."""

    label: str
    kind: Literal["capture", "client", "server"]
    name: str  # a file name or an address


@frozen
class LabelConflict:
    """Two rules of different classes that match the same events."""

    labels: tuple[str, ...]
    rules: tuple[str, ...]
    event_count: int
    examples: tuple[str, ...]


@frozen
class UnusedRule:
    label: str
    rule: str


@frozen(kw_only=True)
class LabelReport:
    """The result of labelling mixed captures. The counts are complete, and the lists are not."""

    table: str | None  # the connection table, whose labelled rows count as rules
    event_name: str
    event_count: int
    rule_count: int
    default: str | None  # the class of unmatched events; without one, they are dropped
    unmatched_count: int
    unmatched_destinations: dict[str, int]  # the most frequent server names or addresses
    unmatched_examples: tuple[str, ...]
    conflict_count: int  # events that two classes match, which are dropped
    conflicts: tuple[LabelConflict, ...]
    unused_rule_count: int
    unused_rules: tuple[UnusedRule, ...]
    diagnoses: tuple[str, ...]

    @property
    def matched_count(self) -> int:
        return self.event_count - self.unmatched_count - self.conflict_count


@frozen(kw_only=True)
class Audit:
    classes: dict[str, int]  # row count by label, before any row is merged or dropped
    leaks: tuple[Leak, ...]
    label_column: str | None
    rows: int
    inputs: int
    duplicates: int  # rows that repeat an earlier one
    conflicts: int  # rows that are identical to a row of another class
    ceiling: float  # the maximum accuracy, given those conflicts
    test_repeats: int  # test rows that repeat a training or validation row
    split: dict[str, SubsetCounts]
    split_by: dict[str, str]  # how the test and validation rows were chosen
    left_out: dict[str, str]  # excluded columns that are not leaks, each with the reason
    notes: tuple[str, ...]
    training_files: tuple[str, ...] = ()  # the fingerprint of each file that has training rows
    test_files: tuple[str, ...] = ()  # and of each file that was given as test data
    label_rules: LabelReport | None = None
    single_origins: tuple[SingleOrigin, ...] = ()
