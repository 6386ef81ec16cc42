"""The layout of a network's diagram and of its per-layer cost table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from math import log
from typing import Self

from attrs import frozen

from tcc.compiler.analysis.cost import Usage
from tcc.compiler.analysis.outline import LayerRecord
from tcc.compiler.ir.graph import INPUT
from tcc.compiler.ir.ops import Shape

_MERGEABLE_OPS = ("batchnorm", "relu", "clamp", "logistic", "dropout", "reshape")
_FAMILIES = {"pool": "pooling", "dense": "dense", "embed": "dense"}
_FAMILIES |= dict.fromkeys(("conv", "depthwise"), "convolution")


@frozen(eq=False)
class LayerGroup:
    """A layer and the following layers that only transform its output, drawn as one node."""

    name: str
    family: str
    inputs: Sequence["LayerGroup"]
    layers: list[LayerRecord]

    @property
    def ops(self) -> str:
        return " · ".join(layer.op for layer in self.layers)

    @property
    def shape(self) -> Shape:
        return Shape(*self.layers[-1].shape)


@frozen
class DiagramPath:
    """A sequence of groups on one tier: part of the trunk, or a branch from `fork` to an exit."""

    tier: str
    groups: Sequence[LayerGroup]
    fork: LayerGroup | None = None


@frozen
class DiagramLine:
    """Consecutive groups of a path. If `join` is set, they are in a branch of that concat."""

    groups: Sequence[LayerGroup]
    join: LayerGroup | None
    depth: int  # the number of enclosing concats


@frozen
class RowEdges:
    """Holds the graph edges drawn in one table row. A lane is a vertical line for one tensor."""

    lane: int
    input_lanes: Sequence[int]
    passing_lanes: Sequence[int]
    has_consumers: bool


@frozen
class LayerRow:
    name: str
    usage: Usage | None  # None for a layer that generates no code
    group: LayerGroup | None = None
    edges: RowEdges | None = None
    params: int = 0
    macs: int = 0


@frozen
class NetworkDiagram:
    groups: Sequence[LayerGroup]

    @classmethod
    def from_layers(cls, layers: Sequence[LayerRecord]) -> Self:
        consumer_counts = Counter(name for layer in layers for name in layer.inputs)
        groups, groups_by_layer = list[LayerGroup](), dict[str, LayerGroup]()
        for layer in layers:
            inputs = [groups_by_layer[name] for name in layer.inputs]
            if inputs and _can_merge(layer, inputs[0].layers[-1], consumer_counts):
                group = inputs[0]
            else:
                family = _FAMILIES.get(layer.op.split()[0], "other")
                groups.append(group := LayerGroup(layer.name, family, inputs, []))
            group.layers.append(layer)
            groups_by_layer[layer.name] = group
        return cls(groups)

    def compute_paths(self) -> list[DiagramPath]:
        """Return each tier's part of the trunk, followed by that tier's branches."""
        paths, visited = list[DiagramPath](), set[LayerGroup]()
        exits = [group for group in self.groups if group.layers[-1].exit]
        for exit_group in exits[-1:] + exits[:-1]:
            ancestors = self._find_ancestors(exit_group)
            unvisited = [group for group in self.groups if group in ancestors - visited]
            for tier, members in groupby(unvisited, lambda group: group.layers[0].tier):
                groups = list(members)
                paths.append(DiagramPath(tier, groups, groups[0].inputs[0] if visited else None))
            visited |= ancestors
        tiers = [path.tier for path in paths]
        return sorted(paths, key=lambda path: tiers.index(path.tier))

    def split_lines(self, groups: Sequence[LayerGroup]) -> list[DiagramLine]:
        """Split the `groups` of a path so that each branch of a concat has its own line."""
        branches: dict[LayerGroup, list[tuple[LayerGroup, int]]] = {group: [] for group in groups}
        for join in (group for group in groups if group.layers[0].op == "concat"):
            ancestors = [self._find_ancestors(branch_end) for branch_end in join.inputs]
            shared_groups = set.intersection(*ancestors)
            for index, members in enumerate(ancestors):
                for group in branches.keys() & (members - shared_groups):
                    branches[group].append((join, index))  # the innermost concat comes first
        return [
            DiagramLine(list(members), joins[0][0] if joins else None, len(joins))
            for joins, members in groupby(groups, branches.__getitem__)
        ]

    def _find_ancestors(self, last_group: LayerGroup) -> set[LayerGroup]:
        """Return `last_group` and every group that it depends on."""
        ancestors = {last_group}
        for group in reversed(self.groups):
            ancestors.update(group.inputs if group in ancestors else ())
        return ancestors

    def compute_box_size(self, shape: Shape) -> tuple[int, int]:
        """Return the (width, height) of the box for `shape`, from its channels and positions."""
        max_channels = max(group.shape.channels for group in self.groups)
        max_positions = max(group.shape.position_count for group in self.groups)
        width = (log(shape.channels) / log(max_channels + 1)) ** 2
        height = (log(shape.position_count) / log(max_positions + 1)) ** 2
        return round(4 + 40 * width), round(5 + 47 * height)

    def compute_rows(self, layer_usages: Mapping[str, Usage]) -> list[LayerRow]:
        """Return a row per layer group, then a row per other compiled step, such as softmax."""
        rows, by_layer = [], dict(layer_usages)
        for group, edges in zip(self.groups, self._assign_lanes(), strict=True):
            usages = [by_layer.pop(item.name) for item in group.layers if item.name in by_layer]
            total = Usage(
                sum(usage.cycles for usage in usages),
                sum(usage.flash_bytes for usage in usages),
                max((usage.ram_bytes for usage in usages), default=0),
            )
            params = sum(layer.params for layer in group.layers)
            macs = sum(layer.macs for layer in group.layers)
            rows.append(LayerRow(group.name, total if usages else None, group, edges, params, macs))
        return rows + [LayerRow(name, usage) for name, usage in by_layer.items()]

    def _assign_lanes(self) -> Iterator[RowEdges]:
        last_consumers = {producer: group for group in self.groups for producer in group.inputs}
        lanes: dict[LayerGroup, int] = {}
        for group in self.groups:
            input_lanes = [lanes[producer] for producer in group.inputs]
            lanes = {key: lane for key, lane in lanes.items() if last_consumers[key] is not group}
            candidates = *sorted(input_lanes), *range(len(lanes) + 1)
            lane = next(lane for lane in candidates if lane not in lanes.values())
            yield RowEdges(lane, input_lanes, list(lanes.values()), group in last_consumers)
            if group in last_consumers:
                lanes[group] = lane


def _can_merge(
    layer: LayerRecord, producer: LayerRecord, consumer_counts: Mapping[str, int]
) -> bool:
    is_only_consumer = layer.inputs == (producer.name,) and consumer_counts[producer.name] == 1
    is_boundary = producer.exit or producer.name == INPUT or producer.tier != layer.tier
    return layer.op in _MERGEABLE_OPS and is_only_consumer and not is_boundary
