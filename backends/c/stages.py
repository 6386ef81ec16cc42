"""Stages: lowered ops with their kernels, and the range of lines that each must compute."""

from collections.abc import Iterable, Sequence

from attrs import evolve, frozen

from tcc.backends.c.kernels import list_kernels
from tcc.backends.c.kernels.kernel import InputWindow, Kernel, ceil_div
from tcc.backends.c.lower import LoweredOp, create_copy_op
from tcc.backends.targets.families import CpuProfile
from tcc.compiler.ir.graph import INPUT
from tcc.compiler.quantization.model import Int8Layer, Quantization


@frozen(eq=False)
class Stage:
    """An op that runs its kernel once per band, over the lines from `start` up to `limit`.

    The steps of a global pool count input lines, and all write the same small output.
    """

    lowered: LoweredOp
    kernel: Kernel
    start: int = 0
    limit: int = 0
    is_padded: bool = False  # whether it also writes the padding lines that its consumers read

    @property
    def name(self) -> str:
        return self.lowered.name

    @property
    def height(self) -> int:
        return (self.lowered.input if self.lowered.is_global_pool else self.lowered.output).rows

    @property
    def line_bytes(self) -> int:
        return 0 if self.lowered.is_global_pool else self.lowered.output_line_bytes

    @property
    def steps(self) -> range:
        return range(self.start, self.limit, self.kernel.band)

    @property
    def computed_steps(self) -> range:
        return range(self.kernel.first_line, min(self.limit, self.height), self.kernel.band)

    def get_input_lines(self, input_index: int) -> range:
        """Return all the lines that the stage reads from an input, padding included."""
        window, steps = self.kernel.windows[input_index], self.computed_steps
        start = window.get_first_line(steps[0])
        end = window.get_first_line(steps[-1]) + window.line_count
        if window.is_clipped:
            return range(max(start, 0), min(end, self.lowered.inputs[input_index].rows))
        return range(start, end)

    def needs_padding(self, input_index: int) -> bool:
        lines = self.get_input_lines(input_index)
        return lines.start < 0 or lines.stop > self.lowered.inputs[input_index].rows


@frozen
class StageEdge:
    """Records that stage index `consumer` reads stage index `producer` through `window`."""

    producer: int
    consumer: int
    window: InputWindow


def build_stages(choices: Iterable[tuple[LoweredOp, Kernel]], cpu: CpuProfile) -> list[Stage]:
    """Return a stage per op, plus copy stages where a kernel would overrun an unpadded buffer."""
    stages: dict[str, Stage] = {}

    def add_stage(op: LoweredOp, kernel: Kernel | None = None) -> Stage:
        stage = Stage(op, kernel or list_kernels(op, cpu)[0])
        return stages.setdefault(op.name, evolve(stage, limit=stage.height))

    for op, kernel in choices:
        producer = op.producers[0]
        is_unpadded = producer == INPUT or stages[producer].lowered.is_global_pool
        if is_unpadded and Stage(op, kernel, limit=op.output.rows).needs_padding(0):
            name = f"{op.name}_input"
            layer = Int8Layer(Quantization(1, op.input_zero_points[0]))
            copy = create_copy_op(name, op.node_name, producer, op.input, layer)
            add_stage(evolve(copy, view_offsets=op.view_offsets))
            op = evolve(op, producers=(name,), view_offsets=(0,))
        last_stage = add_stage(op, kernel)
    if not kernel.is_clipped and (kernel.first_line or last_stage.height % kernel.band):
        node_name, shape = op.node_name, op.output
        add_stage(create_copy_op("output_copy", node_name, last_stage.name, shape, op.layer))
    return _infer_line_ranges(list(stages.values()))


def _infer_line_ranges(stages: list[Stage]) -> list[Stage]:
    """Set each stage's line range to the lines that its consumers read, and return `stages`."""
    uses_by_producer: dict[str, list[tuple[Stage, int]]] = {}
    for position, stage in reversed(list(enumerate(stages))):
        uses, kernel = uses_by_producer.get(stage.name, []), stage.kernel
        ranges = [consumer.get_input_lines(index) for consumer, index in uses]
        if not ranges or stage.lowered.is_global_pool:
            ranges = [range(stage.height)]
        lines_before = kernel.first_line - min(lines.start for lines in ranges)
        stages[position] = evolve(
            stage,
            start=kernel.first_line - max(0, ceil_div(lines_before, kernel.band)) * kernel.band,
            limit=max(1, *(lines.stop for lines in ranges)),
            is_padded=any(consumer.needs_padding(index) for consumer, index in uses),
        )
        for index, producer in enumerate(stage.lowered.producers):
            uses_by_producer.setdefault(producer, []).append((stages[position], index))
    return stages


def list_edges(stages: Sequence[Stage]) -> list[StageEdge]:
    indices, edges = {stage.name: index for index, stage in enumerate(stages)}, []
    for consumer, stage in enumerate(stages):
        for name, window in zip(stage.lowered.producers, stage.kernel.windows, strict=True):
            if name != INPUT:
                if (producer := stages[indices[name]]).lowered.is_global_pool:
                    window = InputWindow(0, 0, producer.height, is_clipped=True)
                edges.append(StageEdge(indices[name], consumer, window))
    return edges
