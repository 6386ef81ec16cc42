"""Fuses a byte embedding, its convolution and a global max pool into one op of table lookups."""

from collections.abc import Iterator, Sequence

import numpy as np
from attrs import evolve

from tcc.backends.c.kernels.kernel import ceil_div
from tcc.backends.c.lower import LoweredOp, create_copy_op
from tcc.compiler.ir.ops import Shape
from tcc.compiler.quantization.model import FULL_RANGE

_FILTER_STEP, _MAX_SPLIT_COUNT = 8, 8


def generate_fusions(ops: Sequence[LoweredOp], embed: LoweredOp) -> Iterator[list[LoweredOp]]:
    """Yield `ops` with `embed` fused into all the filters after it, and then into ever fewer.

    The table needs flash for each fused filter. The other filters keep the unfused ops.
    """
    conv = _find_sole_consumer(ops, embed)
    pool = conv and _find_sole_consumer(ops, conv)
    if not conv or not pool or not _can_fuse(embed, conv, pool):
        return

    def replace_ops(*replacements: LoweredOp) -> list[LoweredOp]:
        index, other_ops = ops.index(pool) - 2, [op for op in ops if op not in (embed, conv, pool)]
        return [*other_ops[:index], *replacements, *other_ops[index:]]

    yield replace_ops(evolve(_fuse_ops(embed, conv), name=pool.name))
    filter_count = conv.output.channels
    step = _FILTER_STEP * ceil_div(filter_count, _FILTER_STEP * _MAX_SPLIT_COUNT)
    for fused_count in reversed(range(step, filter_count, step)):
        first_fused = filter_count - fused_count
        narrow_conv = _select_filters(conv, range(first_fused))
        narrow_pool = evolve(
            pool,
            name=f"{conv.name}_pool",
            inputs=(narrow_conv.output,),
            output=Shape(1, 1, first_fused),
        )
        fused_op = _fuse_ops(embed, _select_filters(conv, range(first_fused, filter_count)))
        concat = evolve(
            create_copy_op(pool.name, pool.node_name, narrow_pool.name, pool.output, pool.layer),
            producers=(narrow_pool.name, fused_op.name),
            inputs=(narrow_pool.output, fused_op.output),
            input_zero_points=(pool.zero_point,) * 2,
            offsets=(Shape(0, 0, 0), Shape(0, 0, first_fused)),
            view_offsets=(0, 0),
        )
        yield replace_ops(embed, narrow_conv, narrow_pool, fused_op, concat)


def _find_sole_consumer(ops: Sequence[LoweredOp], op: LoweredOp) -> LoweredOp | None:
    """Return the only consumer of `op`, if it reads the output in the shape that `op` writes."""
    consumers = [consumer for consumer in ops if op.name in consumer.producers]
    return consumers[0] if len(consumers) == 1 and consumers[0].inputs == (op.output,) else None


def _can_fuse(embed: LoweredOp, conv: LoweredOp, pool: LoweredOp) -> bool:
    is_byte_embedding = embed.row_counts == (256,) and embed.input_line_bytes == 1
    # A rescale that cannot overflow is monotonic, so it commutes with the maximum.
    is_monotonic = conv.kind == "conv" and conv.has_right_shift_only
    is_max = pool.is_global_pool and pool.reduction == "max" and pool.layer.limits == FULL_RANGE
    return is_byte_embedding and is_monotonic and is_max and not conv.columns.has_padding


def _fuse_ops(embed: LoweredOp, conv: LoweredOp) -> LoweredOp:
    return evolve(
        conv,
        name=f"{conv.name}_lookup",
        kind="lookup_conv",
        producers=embed.producers,
        view_offsets=embed.view_offsets,
        inputs=embed.inputs,
        output=Shape(1, 1, conv.output.channels),
        embedding=embed,
    )


def _select_filters(conv: LoweredOp, filters: range) -> LoweredOp:
    conv = evolve(conv, output=conv.output._replace(channels=len(filters)))
    if not conv.bounds:
        return conv
    indices = np.array(filters)
    sums = conv.bounds.sums.apply_monotonic(lambda bound: bound[indices])
    layer = evolve(conv.layer, arithmetic=conv.params[indices])
    return evolve(conv, layer=layer, bounds=evolve(conv.bounds, sums=sums))
