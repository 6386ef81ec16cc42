"""The dimensions of a detector, which determine its cost before it is fitted."""

from collections.abc import Sequence
from math import ceil

from attrs import frozen

from tcc.compiler.unknown.columns import list_code_elements
from tcc.dsl.data_settings import Unknown
from tcc.dsl.diagnostic import SpecError
from tcc.runtime.inputs.columns import Column

CODE_ALIGNMENT = 4  # the C reads a code in words
MAX_FEATURES = 8192
MAX_PROJECTION_WIDTH = 48
_TABLE_PROTOTYPES = 1024
_CLASS_PROTOTYPES, _MIN_PROTOTYPES, _MAX_PROTOTYPES = 96, 384, 3072


@frozen(kw_only=True)
class DetectorPlan:
    feature_count: int
    code_width: int
    lookup_bytes: int  # 0 if the encoder is a projection
    group_count: int
    prototype_count: int  # an upper bound
    is_count_explicit: bool = False  # the spec sets `prototypes`

    @property
    def max_group_size(self) -> int:
        """The most prototypes that one event is compared with: twice a group's mean."""
        return min(self.prototype_count, ceil(2 * self.prototype_count / self.group_count))


def plan_detector(
    settings: Unknown, feature_count: int, columns: Sequence[Column], group_count: int
) -> DetectorPlan:
    """Return the plan without a budget. `columns` is empty unless the features are a table row."""
    if feature_count > MAX_FEATURES:
        message = f"`unknown` reads at most {MAX_FEATURES:,} values, got {feature_count:,}"
        raise SpecError(message, hint="add an exit to the device, or pool before the split point")
    elements = list_code_elements(columns)
    projection_width = min(feature_count + 1, MAX_PROJECTION_WIDTH)  # one is a constant
    default_count = min(max(_CLASS_PROTOTYPES * group_count, _MIN_PROTOTYPES), _MAX_PROTOTYPES)
    prototype_count = settings.prototypes or (_TABLE_PROTOTYPES if columns else default_count)
    return DetectorPlan(
        feature_count=feature_count,
        code_width=align_width(len(elements) or projection_width),
        lookup_bytes=sum(len(element.values) for element in elements),
        group_count=group_count,
        prototype_count=max(prototype_count, group_count),
        is_count_explicit=bool(settings.prototypes),
    )


def align_width(width: int) -> int:
    return width + -width % CODE_ALIGNMENT
