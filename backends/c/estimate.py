"""The static cost model: a model's cycles, flash and RAM, without training or compiling it."""

from attrs import evolve

from tcc.backends.c.schedule import Schedule, select_schedule
from tcc.backends.targets.families import get_cpu_profile
from tcc.compiler.analysis.cost import Footprint, Usage
from tcc.compiler.ir.graph import Graph
from tcc.compiler.quantization.model import Int8Model
from tcc.compiler.quantization.skeleton import DENSE_SUFFIX, create_skeleton
from tcc.dsl.settings import Goal, Target


def estimate_footprint(
    model: Graph | Int8Model,
    target: Target,
    goal: Goal = "speed",
    flash_bytes: int | None = None,
    ram_bytes: int | None = None,
) -> Footprint:
    """Estimate usage up to the last exit. A `Graph` is costed with typical weights, unpruned."""
    int8_model = create_skeleton(model) if isinstance(model, Graph) else model
    schedule = select_schedule(int8_model, get_cpu_profile(target), goal, flash_bytes, ram_bytes)
    footprint = compute_footprint(schedule, target)
    graph, usages = model if isinstance(model, Graph) else model.graph, footprint.layers
    layers = {name: usages.get(name + DENSE_SUFFIX) or usages.get(name) for name in graph.shapes}
    return evolve(footprint, layers={name: usage for name, usage in layers.items() if usage})


def describe_estimate_method(target: Target) -> str:
    return f"counted from the kernels' instructions, by {get_cpu_profile(target).method}"


def compute_footprint(schedule: Schedule, target: Target) -> Footprint:
    """Return the schedule's usage in the cycles of `target`, in total and by graph node."""
    scale_cycles, layers = get_cpu_profile(target).scale_cycles, dict[str, Usage]()
    for index, stage in enumerate(schedule.stages):
        usage, name = schedule.estimate_usage(index), stage.lowered.node_name
        node_usage = layers.get(name, Usage())
        layers[name] = Usage(
            node_usage.cycles + scale_cycles(usage.cycles),
            node_usage.flash_bytes + usage.flash_bytes,
            max(node_usage.ram_bytes, usage.ram_bytes),
        )
    return Footprint(evolve(schedule.total, cycles=scale_cycles(schedule.total.cycles)), layers)
