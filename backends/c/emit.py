"""Emits a scheduled int8 model as a C file and its header."""

import re
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from pathlib import Path

from attrs import evolve, frozen

from tcc.backends.c.estimate import compute_footprint
from tcc.backends.c.lower import count_line_bytes
from tcc.backends.c.memory import BlockRole
from tcc.backends.c.schedule import Schedule, select_schedule
from tcc.backends.c.stages import Stage, StageEdge, list_edges
from tcc.backends.targets.families import get_cpu_profile
from tcc.backends.templating import create_renderer, format_linear, make_identifier
from tcc.compiler.analysis.cost import Arena, Buffer, Footprint
from tcc.compiler.ir.graph import INPUT, Graph, Node
from tcc.compiler.ir.ops import GlobalPool, Pool, Reshape
from tcc.compiler.quantization.model import Int8Model
from tcc.dsl.settings import Goal, Target

_PACKAGE = Path(__file__).parent
_render = create_renderer(_PACKAGE / "templates", *_PACKAGE.glob("kernels/*/templates"))


@frozen
class CSources:
    prefix: str
    files: Mapping[str, str]
    input_bytes: int
    output_bytes: int
    layers: Mapping[str, str]  # the layer name of each C function, for profiling
    estimate: Footprint
    arenas: tuple[Arena, ...] = ()

    @property
    def entry(self) -> str:
        return f"{self.prefix}_run"


@frozen
class StageCall:
    """Holds the C expressions for one step of `stage`, whose first output line is `line` in C."""

    stage: Stage
    ready_conditions: list[str]
    first_needed_line: str | None  # None if the buffer never discards a line
    input_pointers: list[str]
    compute_conditions: list[str]
    buffer: str


def generate_sources(
    model: Int8Model,
    target: Target,
    *,
    name: str,
    classes: Sequence[str] = (),
    goal: Goal = "speed",
    flash_bytes: int | None = None,
    ram_bytes: int | None = None,
    source_graph: Graph | None = None,
) -> CSources:
    """Return the C for `model`. Layer names and spec lines come from `source_graph`, if given."""
    schedule = select_schedule(model, get_cpu_profile(target), goal, flash_bytes, ram_bytes)
    source_nodes = _match_source_nodes(model.graph, source_graph or model.graph)
    return emit_sources(model, schedule, target, name, classes, source_nodes)


def emit_sources(
    model: Int8Model,
    schedule: Schedule,
    target: Target,
    name: str,
    classes: Sequence[str] = (),
    source_nodes: Mapping[str, Node] = {},
) -> CSources:
    prefix, graph = make_identifier(name), model.graph
    sizes = graph.input.size, graph.shapes[graph.output].size
    layers = [_emit_layer(schedule, index, source_nodes) for index in range(len(schedule.stages))]
    groups = _build_calls(schedule)
    render = partial(_render, name=name, prefix=prefix, PREFIX=prefix.upper(), classes=classes)
    header = render("model.h.j2", model=model, sizes=sizes)
    code = render("model.c.j2", schedule=schedule, layers=layers, groups=groups)
    layer_names = {node_name: node.name for node_name, node in source_nodes.items()}
    function_layers = {
        function: layer_names.get(stage.lowered.node_name, stage.lowered.node_name)
        for stage, text in zip(schedule.stages, layers, strict=True)
        for function in re.findall(rf"\b({stage.name}_\w+)\(", text)
    }
    footprint = compute_footprint(schedule, target)
    usages = {layer_names.get(key, key): usage for key, usage in footprint.layers.items()}
    files = {f"{prefix}.h": header, f"{prefix}.c": code}
    arena = build_arena_layout(schedule, layer_names)
    footprint = evolve(footprint, layers=usages)
    return CSources(prefix, files, *sizes, function_layers, footprint, (arena,))


def build_arena_layout(schedule: Schedule, layer_names: Mapping[str, str]) -> Arena:
    """Return the arena's layout for the report, with live masks as ranges of stage indices."""
    buffers = []
    for block, offset in schedule.memory.offsets.items():
        spans = tuple(run.span() for run in re.finditer("1+", f"{block.live_mask:b}"[::-1]))
        buffers.append(Buffer(block.stage, block.role, offset, block.size_bytes, spans))
    node_names = (stage.lowered.node_name for stage in schedule.stages)
    return Arena(tuple(layer_names.get(name, name) for name in node_names), tuple(buffers))


def _emit_layer(schedule: Schedule, index: int, source_nodes: Mapping[str, Node]) -> str:
    stage = schedule.stages[index]
    return _render(
        "layer.c.j2",
        **stage.kernel.get_variables(),
        lowered=stage.lowered,
        kernel=stage.kernel,
        source_node=source_nodes.get(stage.lowered.node_name),
        constant_rows=schedule.constant_rows.get(stage.name),
        scratch=_format_address(schedule, index, "scratch"),
        state=_format_address(schedule, index, "state"),
    )


def _match_source_nodes(graph: Graph, source_graph: Graph) -> dict[str, Node]:
    """Map each node name to the first unused `source_graph` node of equal op, sizes and MACs."""

    def get_signature(graph: Graph, node: Node) -> tuple[object, ...]:
        op_type = node.op.kind if isinstance(node.op, Pool | GlobalPool) else type(node.op)
        sizes = graph.get_input_shape(node).size, graph.shapes[node.name].size
        return op_type, sizes, graph.count_macs(node)

    unused_nodes: dict[tuple[object, ...], list[Node]] = {}
    for node in source_graph.nodes:
        unused_nodes.setdefault(get_signature(source_graph, node), []).append(node)
    nodes = (node for node in graph.nodes if not isinstance(node.op, Reshape))
    candidates = {node.name: unused_nodes.get(get_signature(graph, node)) for node in nodes}
    return {name: matches.pop(0) for name, matches in candidates.items() if matches}


def _format_address(schedule: Schedule, stage_index: int, role: BlockRole) -> str | None:
    for block, offset in schedule.memory.offsets.items():
        if (block.stage, block.role) == (stage_index, role):
            return f"ARENA({offset})"
    return None


def _build_calls(schedule: Schedule) -> list[list[StageCall]]:
    """Return the calls of each stage group, in the order that the memory plan simulates."""
    edges, groups = list_edges(schedule.stages), schedule.memory.groups
    return [[_build_call(schedule, group, index, edges) for index in group] for group in groups]


def _build_call(schedule: Schedule, group: range, index: int, edges: list[StageEdge]) -> StageCall:
    stages, stage = schedule.stages, schedule.stages[index]
    ready_conditions, needed_lines = [f"{stage.name}.end < {stage.limit}"], []
    for edge in edges:
        producer, consumer, window = stages[edge.producer], stages[edge.consumer], edge.window
        if edge.consumer == index and edge.producer in group:
            end_offset = window.offset + window.line_count
            end = format_linear(f"{stage.name}.end", window.stride, end_offset)
            if window.get_first_line(stage.steps[-1]) + window.line_count > producer.limit:
                end = f"min_s32({end}, {producer.limit})"
            ready_conditions.append(f"{producer.name}.end >= {end}")
        elif edge.producer == index:
            line = format_linear(f"{consumer.name}.end", window.stride, window.offset)
            start_line = str(window.get_first_line(consumer.start))
            needed_lines.append(line if edge.consumer in group else start_line)
    discards_lines = schedule.memory.buffers[index].first != stage.start and needed_lines
    first_needed_line = reduce("min_s32({}, {})".format, needed_lines) if discards_lines else None

    computed_steps = stage.computed_steps
    conditions = [f"line >= {computed_steps[0]}"] * (stage.steps[0] < computed_steps[0])
    conditions += [f"line < {stage.height}"] * (stage.steps[-1] > computed_steps[-1])
    if rows := schedule.constant_rows.get(stage.name):
        first_byte = format_linear("line", rows.stride, -rows.lookbehind)
        conditions.append(f"{first_byte} < unpadded_size")
    input_indices = range(len(stage.lowered.inputs))
    inputs = [_format_pointer(schedule, group, stage, i) for i in input_indices]
    buffer = _format_address(schedule, index, "lines") or "output"
    ready_conditions = list(dict.fromkeys(ready_conditions))
    return StageCall(stage, ready_conditions, first_needed_line, inputs, conditions, buffer)


def _format_pointer(schedule: Schedule, group: range, stage: Stage, input_index: int) -> str:
    """Return a C pointer to the first line that a step reads from input `input_index`."""
    name, base_line = stage.lowered.producers[input_index], "0"
    base = format_linear("input", 1, stage.lowered.view_offsets[input_index])
    if name != INPUT:
        index = [candidate.name for candidate in schedule.stages].index(name)
        producer, buffer = schedule.stages[index], schedule.memory.buffers[index]
        base = str(_format_address(schedule, index, "lines"))
        if producer.lowered.is_global_pool:
            return base
        is_sliding = index in group and buffer.first != producer.start
        base_line = f"{name}.first" if is_sliding else str(buffer.first)
    line = _format_first_line(stage, input_index)
    if line == base_line:
        return base
    if base_line != "0":
        line += f" + {base_line[1:]}" if base_line.startswith("-") else f" - {base_line}"
    line_bytes = count_line_bytes(stage.lowered.inputs[input_index])
    return f"{base} + {format_linear(f'({line})' if ' ' in line else line, line_bytes, 0)}"


def _format_first_line(stage: Stage, input_index: int) -> str:
    window, height = stage.kernel.windows[input_index], stage.lowered.inputs[input_index].rows
    min_line, max_line = (window.get_first_line(stage.computed_steps[index]) for index in (0, -1))
    if min_line == max_line:
        return str(min(max(min_line, 0), height) if window.is_clipped else min_line)
    line = format_linear("line", window.stride, window.offset)
    line = f"max_s32({line}, 0)" if window.is_clipped and min_line < 0 else line
    return f"min_s32({line}, {height})" if window.is_clipped and max_line > height else line
