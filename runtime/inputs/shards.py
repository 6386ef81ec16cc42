"""A shard: the rows of one file, or of a chunk of one, with their metadata."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.runtime.errors import TccError
from tcc.runtime.stored_names import create_converter, describe_parse_error
from tcc.runtime.traffic.options import Options

if TYPE_CHECKING:  # packets need no Polars
    import polars as pl

    from tcc.runtime.traffic.extraction import Extraction

Rows: TypeAlias = "NDArray[np.uint8] | pl.DataFrame"  # an extractor's bytes, or a table's columns

# The `damage` of a table's row, after the extractor's codes:
TRUNCATED_LIST = -16  # the table's packet list ends before the model's packet count
NO_PAYLOAD = -17  # the list has no packet with payload


@frozen(eq=False)
class TableSequences:
    """The packet lists of a table, encoded as the extractor's samples."""

    samples: NDArray[np.uint8]
    layout: str  # the name of the table's layout
    has_headers: bool | None  # whether its sizes include headers; None if its rows do not show it
    stored_count: int | None = None  # a limit on each list's length that the rows suggest
    first_header: str | None = None  # the outermost that its sizes include, if its rows show it


@frozen(eq=False, kw_only=True)
class Shard:
    path: Path
    rows: Rows
    labels: NDArray[Any] | None = None  # integers or text; a table's are one of its columns
    is_test: bool = False  # an .npz's x_test
    has_header: bool = True
    omits_nulls: bool = False  # an absent column is null in every row
    files: NDArray[Any] | None = None  # each row's capture file, if there are several
    times: NDArray[np.float64] | None = None
    extractor: Options | None = None  # if tcc extracted the rows
    extraction: "Extraction | None" = None
    damage: NDArray[Any] | None = None  # why each row's input is incomplete
    packet_counts: NDArray[Any] | None = None  # in each row's sample
    sequences: TableSequences | None = None  # of a table that is read for its packet lists
    notes: tuple[str, ...] = ()
    dropped_columns_note: str = ""  # explains why a required column may be absent


def parse_saved_options(text: str | None, cls: type[Options], path: Path) -> Options | None:
    """Parse the JSON `text` of the options that `tcc extract` saved in `path`."""
    if text is None:
        return None
    from cattrs import BaseValidationError  # format detection needs no cattrs

    try:
        return create_converter(forbid_extra_keys=True).loads(text, cls)
    except (ValueError, TypeError, BaseValidationError) as error:
        raise TccError(
            f"{path} has invalid {cls.event_name} extraction options ({describe_parse_error(error)}"
            "). To train on extracted data, write sessions to .npz and flows to Parquet"
        ) from None
