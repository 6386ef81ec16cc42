"""The rules that label each event of a mixed capture, as a build stores them."""

from attrs import frozen


@frozen
class LabelRule:
    """Labels the events that meet all of its conditions. A condition lists alternatives."""

    label: str
    conditions: dict[str, tuple[str, ...]]  # by argument of `match`; none for the default class
    location: str = ""  # its file and row, unless it is in the spec


@frozen(kw_only=True)
class CaptureRules:
    rules: tuple[LabelRule, ...] = ()  # none if a connection table labelled the events
    table_path: str | None = None  # of that table; a build does not store it
    default: str | None = None
    time_zone: str | None = None
    offset_s: float = 0.0
    column: str | None = None

    @property
    def has_source(self) -> bool:
        return bool(self.rules or self.table_path)
