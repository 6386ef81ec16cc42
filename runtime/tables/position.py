"""The point between two chunks at which a table's reader can resume, with the reader's state."""

from typing import Literal

from attrs import Factory, define, evolve, frozen

from tcc.runtime.tables.dialect import Dialect

ResumableFormat = Literal["delimited", "json", "parquet"]


@frozen(kw_only=True)
class DelimitedState:
    """Holds what the parser of delimited text has learned, and the lines that it holds back."""

    dialect: Dialect
    has_spaced_fields: bool
    has_header: bool
    header: list[str]
    text_names: list[str]  # of the columns that have had a non-numeric cell
    has_rows: bool
    has_numbers: bool
    data_words: set[str]
    attributes: list[str]
    pending_lines: list[str]
    footer: list[list[str]]
    totals: list[list[str]]


@frozen
class SequenceState:
    """Holds what earlier chunks have shown about a table's packet lists."""

    columns: tuple[str, ...] = ()
    has_headers: bool | None = None
    has_reported_conversions: bool = False


@frozen(kw_only=True)
class TablePosition:
    format: ResumableFormat | None = None  # None until it is detected
    offset: int = 0  # in bytes of decompressed text, or in rows of Parquet
    buffered_bytes: int = 0  # read beyond `offset`; rereading them keeps later chunks the same
    line_count: int = 0
    delimited: DelimitedState | None = None
    extractor: str | None = None
    seen_keys: frozenset[str] = frozenset()
    has_decimal_commas: bool = False
    has_comma_lists: bool = False
    sequences: SequenceState = Factory(SequenceState)

    def move_to_next_file(self) -> "TablePosition":
        """Return the start of a file that continues this table, with or without a header."""
        state = self.delimited and evolve(self.delimited, pending_lines=[], footer=[], totals=[])
        return evolve(self, offset=0, buffered_bytes=0, line_count=0, delimited=state)


@define(eq=False)
class TableCursor:
    """Tells a reader where to start, and follows it.

    The reader replaces `position` once its caller has taken every row before the new one.
    """

    position: TablePosition = Factory(TablePosition)
    is_growing: bool = False  # the input's end may be in the middle of a line or of a row
    sequences: SequenceState = Factory(SequenceState)  # as of the latest chunk
