"""SVG charts in percentage coordinates, so that they scale to any width while text does not."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from math import ceil, floor, log10
from typing import Literal

from attrs import frozen
from rich.cells import cell_len

from tcc.dsl.units import SCALES, Dimension

TICK_COUNT = 5
MAX_CATEGORY_TICKS, MAX_LABEL_WIDTH = 12, 17
LOG_SCALE_RATIO = 30  # an axis is logarithmic if max / min exceeds this

Point = tuple[float, float]
Color = Literal["blue", "orange", "green", "grey"]


@frozen
class ChartAxis:
    title: str
    low: float
    high: float
    ticks: Mapping[float, str]
    kind: Literal["linear", "log", "category"] = "linear"

    @property
    def label_width(self) -> int:
        return max(map(cell_len, self.ticks.values()))

    def to_percent(self, value: float) -> float:
        """Return the position of `value` on the axis, clamped to [0, 100]."""
        scale = log10 if self.kind == "log" else float
        low, high, clamped = map(scale, (self.low, self.high, min(max(value, self.low), self.high)))
        return round(100 * (clamped - low) / (high - low), 1)


@frozen
class Series:
    name: str
    points: Sequence[Point]  # two corners per box, if `kind` is "boxes"
    color: Color = "blue"
    kind: Literal["line", "steps", "reference", "scatter", "dots", "ring", "boxes"] = "line"
    band: Sequence[Point] = ()  # the polygon of the confidence intervals
    tooltips: Sequence[str] = ()  # one per point or box

    @property
    def is_named(self) -> bool:
        """An unnamed series is context: it is drawn faintly, behind the others, with no legend."""
        return bool(self.name)


@frozen
class Chart:
    title: str
    x: ChartAxis
    y: ChartAxis
    series: Sequence[Series]

    def project_point(self, x: float, y: float) -> Point:
        return self.x.to_percent(x), round(100 - self.y.to_percent(y), 1)

    def format_path(self, points: Iterable[Point], style: str = "line") -> str:
        positions = [self.project_point(*point) for point in points]
        if style == "scatter":  # a zero-length segment with round caps renders as a dot
            return "".join(f"M{x:g} {y:g}h0" for x, y in dict.fromkeys(positions))
        step = "H{:g}V{:g}" if style == "steps" else "L{:g} {:g}"
        return "".join((step if i else "M{:g} {:g}").format(*xy) for i, xy in enumerate(positions))


def create_axis(
    title: str, values: Iterable[float], unit: float = 1, suffix: str = ""
) -> ChartAxis:
    """Return a linear axis with round ticks that span all `values`."""
    scaled_values = [value / unit for value in values] or [0.0]
    low, high = min(scaled_values), max(scaled_values)
    step = _round_step(((high - low) or abs(high) / 10 or 1) / TICK_COUNT)
    first_tick, last_tick = floor(round(low / step, 9)), ceil(round(high / step, 9))
    if first_tick == last_tick:
        first_tick, last_tick = (first_tick - 1, last_tick) if first_tick else (0, 1)
    ticks = {i * step * unit: f"{i * step:,.9g}{suffix}" for i in range(first_tick, last_tick + 1)}
    return ChartAxis(title, min(ticks), max(ticks), ticks)


def create_percent_axis(title: str, fractions: Iterable[float]) -> ChartAxis:
    return create_axis(title, fractions, 0.01, "%")


def create_integer_axis(title: str, maximum: int) -> ChartAxis:
    step = max(1, round(_round_step(max(maximum, 1) / TICK_COUNT)))
    ticks = range(0, maximum + 1, step)
    return ChartAxis(title, 0, max(maximum, 1), {tick: f"{tick:,}" for tick in ticks})


def create_quantity_axis(title: str, values: Sequence[float], dimension: Dimension) -> ChartAxis:
    """Return an axis in a unit that suits `values`, logarithmic if they span a wide range."""
    low, high = min(values), max(values)
    units = list(SCALES[dimension].items())
    symbol, size = next((entry for entry in reversed(units) if high >= 2 * entry[1]), units[0])
    unit = float(size)
    if not 0 < low * LOG_SCALE_RATIO < high:
        return create_axis(f"{title} ({symbol})", values, unit)
    powers = range(floor(log10(low / unit)), ceil(log10(high / unit)) + 1)
    mantissas = (1, 3) if len(powers) <= TICK_COUNT else (1,)
    ticks = [mantissa * 10.0**power * unit for power in powers for mantissa in mantissas]
    ticks = ticks[max(0, bisect_right(ticks, low) - 1) : bisect_left(ticks, high) + 1]
    labels = {tick: f"{tick / unit:,g}" for tick in ticks}
    return ChartAxis(f"{title} ({symbol}, log scale)", ticks[0], ticks[-1], labels, "log")


def create_category_axis(title: str, labels: Sequence[str]) -> ChartAxis:
    """Return an axis on which the value `i` stands for `labels[i]`."""
    ticks = list(enumerate(map(_truncate_label, labels)))[:: ceil(len(labels) / MAX_CATEGORY_TICKS)]
    return ChartAxis(title, -0.5, len(labels) - 0.5, dict(ticks), "category")


def _truncate_label(label: str) -> str:
    """Remove the middle of a long label, since labels often differ at only one end."""
    if cell_len(label) <= MAX_LABEL_WIDTH:
        return label
    end_length = MAX_LABEL_WIDTH * len(label) // cell_len(label) // 2
    return f"{label[:end_length]}…{label[-end_length:]}"


def _round_step(step: float) -> float:
    power = 10.0 ** floor(log10(step))
    return next(power * digit for digit in (1, 2, 2.5, 5, 10) if power * digit >= step * 0.999)
