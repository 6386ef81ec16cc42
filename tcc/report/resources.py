"""Creates the gauges of a model's resource usage against its limits, and its memory map."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from attrs import frozen

from tcc.backends.firmware.record import Measurements
from tcc.compiler.analysis.cost import Arena
from tcc.compiler.analysis.outline import BudgetUsage
from tcc.dsl.settings import Target
from tcc.dsl.units import Dimension, format_quantity
from tcc.report import charts
from tcc.report.charts import Chart, Color, Point, Series
from tcc.report.formatting import format_nonbreaking, format_percent

_DIMENSIONS = {"latency": Dimension.TIME, "energy": Dimension.ENERGY}
_DIMENSIONS |= dict.fromkeys(("flash", "ram"), Dimension.SIZE)
_BUDGET = "the budget"
_TITLES = {"ram": "RAM", "macs": "MACs", "flops": "FLOPs", "tensor": "largest tensor"}
_BUFFER_STYLES: dict[str, tuple[str, Color]] = {
    "lines": ("activations", "blue"),
    "scratch": ("scratch", "orange"),
    "state": ("accumulators", "green"),
}


@frozen
class Gauge:
    name: str
    amount: str
    basis: str  # how the amount was obtained, such as "estimated"
    status_text: str
    utilization: float | None = None  # amount / limit


def create_budget_gauges(usages: Sequence[BudgetUsage], target: Target | None) -> Iterator[Gauge]:
    for usage in usages:
        dimension = _DIMENSIONS.get(usage.name, Dimension.COUNT)
        amount = " of ".join(format_quantity(x, dimension) for x in (usage.amount, usage.limit))
        source = "in the budget" if usage.set_by == _BUDGET else "on the target"
        yield Gauge(_get_title(usage.name, target), amount, "", source, _get_utilization(usage))


def create_gauges(
    amounts: Mapping[str, float | None], basis: str, usages: Sequence[BudgetUsage], target: Target
) -> Iterator[Gauge]:
    """Yield a gauge per resource in `amounts`, against the tightest of that resource's limits."""
    for name, amount in amounts.items():
        if amount is None:
            continue
        dimension, title = _DIMENSIONS[name], _get_title(name, target)
        if not (limits := [usage for usage in usages if usage.name == name]):
            yield Gauge(title, format_quantity(amount, dimension), basis, "no budget set")
            continue
        tightest = max(limits, key=_get_utilization)
        is_budget, utilization = tightest.set_by == _BUDGET, _get_utilization(tightest)
        limit = format_nonbreaking(tightest.limit, dimension)
        status = f"{format_percent(utilization)} of "
        status += f"the {limit} budget" if is_budget else f"the target's {limit}"
        if dimension is not Dimension.SIZE:
            status += f", with a {target.margin:g}x margin"
        elif tightest.amount > amount:
            status += ", with the front end" if is_budget else ", with all the firmware"
        yield Gauge(title, format_quantity(amount, dimension), basis, status, utilization)


def create_memory_gauges(
    measured: Measurements, usages: Sequence[BudgetUsage], target: Target
) -> Iterator[Gauge]:
    sizes = {"flash": measured.flash_bytes, "ram": measured.ram_bytes}
    if not target.is_microcontroller:
        return create_gauges(sizes, "estimated", usages, target)
    usages = usages or [
        BudgetUsage(name.lower(), sum(sections.values()), capacity_bytes, "the target")
        for name, capacity_bytes, sections in compute_memory_regions(measured, target)
    ]
    return create_gauges(sizes, "linked", usages, target)


def compute_memory_regions(
    measured: Measurements, target: Target
) -> list[tuple[str, int, dict[str, int]]]:
    """Return the name, the capacity and the section sizes of flash and of RAM, in bytes."""
    front_end, board = measured.front_end, measured.reserved.board
    flash = {
        "model: weights and code": measured.flash_bytes,
        "front end": front_end.flash_bytes,
        "board code": board.flash_bytes,
    }
    ram = {
        "model: arena": measured.ram_bytes - measured.stack_bytes,
        "front end": front_end.ram_bytes,
        "board code": board.ram_bytes,
        "model: stack": measured.stack_bytes,
    }
    return [("Flash", target.flash, flash), ("RAM", target.ram, ram)]


def plot_arenas(arenas: Sequence[Arena]) -> Chart | None:
    """Plot each buffer's address and lifetime, or return None if `arenas` have no buffers."""
    corners, tooltips = defaultdict[str, list[Point]](list), defaultdict[str, list[str]](list)
    steps, base_address = list[str](), 0
    for arena in arenas:  # a cascade's subgraphs run in order, at increasing addresses
        left = len(steps) - 0.5
        for buffer in arena.buffers:
            address, size = base_address + buffer.offset, buffer.size_bytes
            tooltip = f"{arena.steps[buffer.owner]}: {size:,} B at offset {buffer.offset:,}"
            for start, end in buffer.spans:
                corners[buffer.role] += [(left + start, address + size), (left + end, address)]
                tooltips[buffer.role].append(tooltip)
        steps += arena.steps
        base_address += max((item.offset + item.size_bytes for item in arena.buffers), default=0)
    if not corners:
        return None
    series = [
        Series(name, corners[role], color, "boxes", tooltips=tooltips[role])
        for role, (name, color) in _BUFFER_STYLES.items()
    ]
    x_axis = charts.create_category_axis("layer that is running", steps)
    y_axis = charts.create_quantity_axis("address", (0, base_address), Dimension.SIZE)
    return Chart("The arena's buffers over time", x_axis, y_axis, series)


def _get_title(resource: str, target: Target | None) -> str:
    """Return the title of `resource`. `target` is None for a cascade's ONNX device."""
    if resource == "flash":
        return target.storage_name if target else "weights"
    return _TITLES.get(resource, resource)


def _get_utilization(usage: BudgetUsage) -> float:
    return usage.amount / usage.limit if usage.limit else 0.0
