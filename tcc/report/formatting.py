"""Number formats that the reports and the terminal share. It imports neither Jinja nor Rich."""

from functools import partial

from tcc.compiler.metrics import Rate
from tcc.dsl.units import Dimension, format_quantity

format_time = partial(format_quantity, dimension=Dimension.TIME)
format_energy = partial(format_quantity, dimension=Dimension.ENERGY)
format_size = partial(format_quantity, dimension=Dimension.SIZE)


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage that reads 0.0% only for 0, and 100.0% only for 1."""
    if 0 < fraction < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= fraction < 1 else f"{fraction:.1%}"


def format_rate(rate: Rate | None) -> str:
    return f"{rate.value:.1%}" if rate else "-"


def format_interval(rate: Rate | None) -> str:
    return f"{rate.value:.1%} ({100 * rate.low:.1f}-{100 * rate.high:.1f})" if rate else "-"


def format_nonbreaking(value: float, dimension: Dimension) -> str:
    return format_quantity(value, dimension).replace(" ", "\N{NO-BREAK SPACE}")


def format_area(area: float | None) -> str:
    """Format the area under a curve, which reads 1.000 only for a perfect ranking."""
    return "-" if area is None else ">0.999" if 0.9995 <= area < 1 else f"{area:.3f}"


def format_points(difference: float) -> str:
    return f"{100 * difference:+.2f}"
