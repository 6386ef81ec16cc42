"""The representation of a flow as statistics that tcc computes from its packets."""

from typing import Any

import numpy as np
from attrs import evolve, field, frozen
from numpy.typing import NDArray

from tcc.runtime.errors import TccError
from tcc.runtime.inputs.representation import FeatureOrigin, Inputs, Labelling, check_same_options
from tcc.runtime.inputs.shards import Rows, Shard
from tcc.runtime.inputs.table_columns import ColumnFeatures
from tcc.runtime.traffic.options import FlowOptions, Options

PACKET_COUNT_COLUMN = "MOORE_total_packets_a_b"
_PACKET_COUNT_COLUMNS = PACKET_COUNT_COLUMN, "MOORE_total_packets_b_a"


@frozen(kw_only=True)
class FlowFeatures(ColumnFeatures):
    origins = ("captures",)

    origin: FeatureOrigin = "captures"
    extractor: FlowOptions
    labelling: Labelling = field(factory=Labelling)

    def convert_samples(self, samples: NDArray[Any]) -> Rows:
        import polars as pl  # packets need no Polars

        from tcc.runtime.traffic.moore import FLOW_FEATURES

        return pl.DataFrame(samples.astype(np.float64), list(FLOW_FEATURES), orient="row")

    def encode_samples(self, samples: NDArray[Any]) -> Inputs:
        from tcc.runtime.traffic.moore import FLOW_FEATURES  # loading a build needs no kernels

        names = tuple(column.name for column in self.columns)
        if names == FLOW_FEATURES:
            return samples
        if missing := [name for name in names if name not in FLOW_FEATURES]:
            raise TccError(f"the build's column {missing[0]!r} is not one of tcc's flow statistics")
        return samples.take([FLOW_FEATURES.index(name) for name in names], axis=1)

    def scale_inputs(self, raw_inputs: Inputs) -> Inputs:
        return self._scale_columns(raw_inputs.T)

    def check_shard(self, shard: Shard) -> None:
        """Raise unless tcc extracted `shard`. MAWIFlow has the same columns in other units."""
        from tcc.runtime.inputs import frames

        if shard.extractor:
            check_same_options(replace_bound(shard.extractor, self.extractor), self.extractor)
            return
        try:
            frames.select_columns(shard.rows, [PACKET_COUNT_COLUMN])
        except TccError as error:
            raise TccError(
                f"{error}. This build was trained on captures, so its input must be a capture or "
                "a table that `tcc extract --flows` wrote"
            ) from None
        if frames.has_fractions(shard.rows, PACKET_COUNT_COLUMN):
            raise TccError(
                f"column {PACKET_COUNT_COLUMN} must contain integer packet counts, got fractions: "
                "the table appears to be already scaled. Pass the output of `tcc extract --flows`"
            )


def replace_bound(options: Options, other: Options | None) -> Options:
    """Return `options` with the `quartile_packets` of `other`, if both are for flows.

    That bound affects only the quartiles of long flows, so a mismatch is a warning and no error.
    """
    if isinstance(options, FlowOptions) and isinstance(other, FlowOptions):
        return evolve(options, quartile_packets=other.quartile_packets)
    return options


def describe_bound_mismatch(shard: Shard, expected: Options | None) -> tuple[str, ...]:
    """Return a warning if the `quartile_packets` of `expected` would change a row of `shard`."""
    from tcc.runtime.inputs.frames import select_columns
    from tcc.runtime.tables.cells import cast_to_float

    actual = shard.extractor
    if not (isinstance(actual, FlowOptions) and isinstance(expected, FlowOptions)):
        return ()
    if actual.quartile_packets == expected.quartile_packets:
        return ()
    bounds = actual.quartile_packets, expected.quartile_packets
    try:
        forward, backward = map(cast_to_float, select_columns(shard.rows, _PACKET_COUNT_COLUMNS))
    except TccError:  # the table has only some of the statistics
        subject = "long flows"
    else:
        if not (count := int(np.sum(forward + backward > min(filter(None, bounds))))):
            return ()
        subject = f"{count:,} of its {len(forward):,} flows"
    actual_text, expected_text = (f"the first {n:,}" if n else "all" for n in bounds)
    option = f"--quartile-packets {bounds[1]}" if bounds[1] else "--exact-quartiles"
    return (
        f"{shard.path.name} has quartiles of {actual_text} packets of a flow, but the model reads "
        f"those of {expected_text}, which changes {subject}: extract it again with {option}",
    )
