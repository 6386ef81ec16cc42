"""Units and limits. A setting's annotation gives its dimension; its value is in the base unit."""

from enum import Enum
from fractions import Fraction
from typing import Annotated, Any, Generic, TypeVar, get_args, get_origin

from attrs import field, frozen

from tcc.dsl.diagnostic import Span


class Dimension(Enum):
    COUNT = "a plain number"
    SIZE = "a size"
    FREQUENCY = "a frequency"
    TIME = "a time"
    POWER = "a power"
    ENERGY = "an energy"
    RATE = "a data rate"
    RATIO = "a percentage"


Bytes = Annotated[int, Dimension.SIZE]
Hertz = Annotated[float, Dimension.FREQUENCY]
Seconds = Annotated[float, Dimension.TIME]
Watts = Annotated[float, Dimension.POWER]
Joules = Annotated[float, Dimension.ENERGY]
BitsPerSecond = Annotated[float, Dimension.RATE]
Ratio = Annotated[float, Dimension.RATIO]

_MILLI = Fraction(1, 1000)

# The display units of each dimension, in ascending order.
SCALES: dict[Dimension, dict[str, Fraction | int]] = {
    Dimension.COUNT: {"": 1, "K": 10**3, "M": 10**6, "G": 10**9},
    Dimension.SIZE: {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30},
    Dimension.FREQUENCY: {"Hz": 1, "kHz": 10**3, "MHz": 10**6, "GHz": 10**9},
    Dimension.TIME: {"ns": _MILLI**3, "us": _MILLI**2, "ms": _MILLI, "s": 1, "min": 60, "h": 3600},
    Dimension.POWER: {"uW": _MILLI**2, "mW": _MILLI, "W": 1},
    Dimension.ENERGY: {"nJ": _MILLI**3, "uJ": _MILLI**2, "mJ": _MILLI, "J": 1},
    Dimension.RATE: {"bit/s": 1, "kbit/s": 10**3, "Mbit/s": 10**6, "Gbit/s": 10**9},
    Dimension.RATIO: {"%": Fraction(1, 100)},
}
_UNIT_ALIASES: dict[Dimension, dict[str, Fraction | int]] = {
    Dimension.COUNT: {"k": 10**3},
    Dimension.SIZE: {"bytes": 1, "kB": 10**3, "KB": 10**3, "MB": 10**6, "GB": 10**9},
    Dimension.RATE: {"bps": 1, "kbps": 10**3, "Mbps": 10**6, "Gbps": 10**9},
}
UNITS = {
    name: (dimension, Fraction(factor))
    for table in (SCALES, _UNIT_ALIASES)
    for dimension, scale in table.items()
    for name, factor in scale.items()
}
UNITS |= {
    micro + name[1:]: unit
    for name, unit in UNITS.items()
    for micro in "\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}"
    if name.startswith("u")
}


def format_quantity(value: float, dimension: Dimension) -> str:
    """Format `value` to 4 significant digits in the largest unit that fits, as in `10.02 M`."""
    scale = SCALES[dimension]
    smaller_units = [name for name, unit_size in scale.items() if abs(value) >= unit_size]
    unit = smaller_units[-1] if smaller_units else next(iter(scale))
    digits = f"{float(f'{value / float(scale[unit]):.4g}'):g}"
    return f"{digits}{unit}" if unit in ("", "%") else f"{digits} {unit}"


Quantity = TypeVar("Quantity", bound=float, covariant=True)


@frozen
class Limit(Generic[Quantity]):
    """An upper bound, as in `ram < 96 KiB`."""

    value: Quantity
    inclusive: bool = True
    span: Span | None = field(default=None, eq=False, repr=False)

    def is_satisfied_by(self, amount: float) -> bool:
        return amount <= self.value if self.inclusive else amount < self.value


def get_dimension(annotation: Any) -> Dimension | None:
    """Return the dimension of a numeric annotation, or None for any other."""
    if get_origin(annotation) is Annotated:
        dimension: Dimension = get_args(annotation)[1]
        return dimension
    return Dimension.COUNT if annotation in (int, float) else None
