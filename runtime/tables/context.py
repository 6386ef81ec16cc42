"""The options and state that the table reader shares with the parser of one input."""

from collections import Counter
from collections.abc import Callable

from attrs import Factory, define

from tcc.runtime.tables.position import DelimitedState, ResumableFormat, TablePosition


@define
class ReadContext:
    on_bad_row: Callable[[str], None]  # receives the reason; the row is dropped unless it raises
    text_keys: frozenset[str] = frozenset()  # normalized names of columns never parsed as numbers
    chunk_bytes: int = 1 << 16  # of text
    chunk_cells: int = 1 << 17  # of Parquet
    list_keys: frozenset[str] = frozenset()  # of columns whose lists or bytes are kept whole
    start: TablePosition = Factory(TablePosition)
    is_growing: bool = False  # more text may follow the input's end, so nothing is finalized
    on_position: Callable[[TablePosition], None] | None = None
    # Set by the parser:
    offset: int | None = None  # of the last block's end, if reading can resume there
    buffered_bytes: int = 0
    delimiter: str | None = None
    has_header: bool = True
    omits_nulls: bool = False  # as JSON does, so that a chunk may lack a whole column
    extractor: str | None = None
    partial_keys: set[str] = Factory(set)  # columns that some of the input's headers lack
    dropped_columns_note: str = ""
    notes: Counter[str] = Factory(Counter)  # message with a `{}` for its count

    def report_position(
        self,
        table_format: ResumableFormat,
        line_count: int = 0,
        state: DelimitedState | None = None,
    ) -> None:
        """Report that every row before `offset` has been yielded."""
        if self.on_position and self.offset is not None:
            position = TablePosition(
                format=table_format,
                offset=self.offset,
                buffered_bytes=self.buffered_bytes,
                line_count=line_count,
                delimited=state,
                extractor=self.extractor,
            )
            self.on_position(position)

    def pop_notes(self) -> tuple[str, ...]:
        notes, self.notes = self.notes, Counter()
        return tuple(note.replace("{}", f"{count:,}", 1) for note, count in (+notes).items())
