"""Imports each TFLite operator as an IR op, with the integer parameters of TFLite Micro."""

from collections.abc import Callable
from math import inf, prod
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tcc.backends.importers.tflite.flatbuffer import Operator, Tensor
from tcc.compiler.ir import ops
from tcc.compiler.ir.ops import Op, Shape
from tcc.compiler.ir.window import POINT_WINDOW, Window, create_window
from tcc.compiler.quantization import fixed_point
from tcc.compiler.quantization import model as int8
from tcc.compiler.quantization.fixed_point import Integers, create_rescale
from tcc.compiler.quantization.model import ADD_HEADROOM_BITS, Int8Layer, LookupTable, Quantization

MAX_DILATION = 64
MAX_SOFTMAX_CLASSES = 4095  # their sum must fit twelve integer bits
_FUSED_ACTIVATION_BOUNDS = {0: (-inf, inf), 1: (0, inf), 2: (-1, 1), 3: (0, 6)}
_CLAMP_BOUNDS = {"QUANTIZE": (-inf, inf), "RELU": (0, inf), "RELU6": (0, 6)}
_TANH_OUTPUT = Quantization(1 / 128, 0)
_ALL_INT8 = np.arange(-128, 128)


class UnsupportedError(Exception):
    """Raised for an operator that tcc cannot compile. Its message states the violated limit."""


@frozen
class ImportedOp:
    """Holds an IR op, its int8 parameters, and each input tensor with the shape it is read in."""

    op: Op
    layer: Int8Layer
    inputs: tuple[tuple[Tensor, Shape], ...]


def get_shape(tensor: Tensor) -> Shape:
    dims = (1, 1, 1, *tensor.dims)
    if prod(dims[:-3]) != 1 or 0 in dims:
        raise UnsupportedError(f"shape must be non-empty with batch size 1, got {tensor.dims}")
    return Shape(*dims[-3:])


def get_quantization(tensor: Tensor) -> Quantization:
    """Return the tensor's int8 quantization, subtracting 128 from a uint8 zero point."""
    if tensor.type not in ("int8", "uint8") or len(tensor.scales) != 1:
        actual = f"{tensor.type} with {len(tensor.scales)} scales"
        raise UnsupportedError(f"tensors must be int8 with 1 scale, got {actual}")
    scale = float(tensor.scales[0])
    zero_point = int(tensor.zero_points[0]) - 128 * (tensor.type == "uint8")
    if not 0 < scale < inf:
        raise UnsupportedError(f"scale must be positive and finite, got {scale}")
    if not -128 <= zero_point <= 127:
        raise UnsupportedError(f"zero point must be in [-128, 127], got {zero_point}")
    return Quantization(scale, zero_point)


def get_constant(tensor: Tensor, description: str) -> NDArray[Any]:
    if tensor.values is None:
        raise UnsupportedError(f"{description} must be constant, not computed or compressed")
    return tensor.values


def _compute_limits(operator: Operator, bounds: tuple[float, float] | None = None) -> int8.Limits:
    code = getattr(operator.options, "FusedActivationFunction", int)()
    if code not in _FUSED_ACTIVATION_BOUNDS:
        raise UnsupportedError(f"fused activation must be none or a ReLU, got code {code}")
    bounds = bounds or _FUSED_ACTIVATION_BOUNDS[code]
    low, high = get_quantization(operator.output).quantize_array(bounds).tolist()
    return low, high


def _create_op(
    operator: Operator,
    op: Op,
    params: Any = None,
    input_shape: Shape | None = None,
    inputs: tuple[Tensor, ...] = (),
) -> ImportedOp:
    """Return an `ImportedOp` with the fused activation. `inputs` defaults to the first input."""
    layer = Int8Layer(get_quantization(operator.output), params, _compute_limits(operator))
    views = tuple((x, input_shape or get_shape(x)) for x in inputs or operator.inputs[:1])
    return ImportedOp(op, layer, views)


def _read_window(options: Any, size: tuple[int, ...]) -> Window:
    stride = options.StrideH(), options.StrideW()
    if min(*size, *stride) < 1:
        raise ValueError(f"window size and stride must be at least 1, got {size} and {stride}")
    return create_window((size[0], size[1]), stride, "valid" if options.Padding() else "same")


def _read_conv_params(operator: Operator, kernel: NDArray[Any]) -> int8.ConvParams:
    x, weights, *bias = operator.inputs
    if weights.type != "int8":
        raise UnsupportedError(f"weights must be int8, got {weights.type}")
    if weights.zero_points.any():
        raise UnsupportedError(f"weight zero point must be 0, got {np.unique(weights.zero_points)}")
    scales = np.broadcast_to(weights.scales.astype(np.float64), len(kernel))
    multipliers = get_quantization(x).scale * scales / get_quantization(operator.output).scale
    if not ((multipliers >= 0) & (multipliers < 2**30)).all():
        actual = f"{multipliers.min():g} to {multipliers.max():g}"
        factor = "input scale x weight scale / output scale"
        raise UnsupportedError(f"{factor} must be in [0, 2^30), got {actual}")
    biases = get_constant(bias[0], "biases") if bias else np.zeros(len(kernel))
    with np.errstate(invalid="ignore"):  # validation rejects a float bias later
        biases = biases.reshape(len(kernel)).astype(np.int64)
    return int8.ConvParams(kernel, biases, create_rescale(multipliers))


def _remove_dilation(
    operator: Operator, kernel: NDArray[Any]
) -> tuple[NDArray[Any], Window, Shape]:
    """Return a kernel, a window and an input shape that give the same output without dilation."""
    x, (row_step, column_step) = get_shape(operator.inputs[0]), operator.dilation
    filter_count, rows, columns, channels = kernel.shape
    window = _read_window(operator.options, (rows, columns))
    is_simple = x.rows == rows == 1 and window == create_window((1, columns), (1, 1), "valid")
    if is_simple and column_step > 1 and x.columns % column_step == 0:
        # Reshaped to rows of `column_step` positions, a sequence has its taps in one column.
        folded_shape = Shape(x.columns // column_step, column_step, x.channels)
        return kernel.swapaxes(1, 2), Window(window.columns, window.rows), folded_shape
    if not 1 <= min(row_step, column_step) <= max(row_step, column_step) <= MAX_DILATION:
        raise UnsupportedError(f"dilation must be 1 to {MAX_DILATION}, got {operator.dilation}")
    size = (rows - 1) * row_step + 1, (columns - 1) * column_step + 1
    expanded_kernel = np.zeros((filter_count, *size, channels), np.int8)
    expanded_kernel[:, ::row_step, ::column_step] = kernel
    return expanded_kernel, _read_window(operator.options, size), x


def _import_conv(operator: Operator) -> ImportedOp:
    weights, is_depthwise = get_constant(operator.inputs[1], "weights"), operator.kind != "CONV_2D"
    weights = weights.transpose(3, 1, 2, 0) if is_depthwise else weights
    kernel, window, x = _remove_dilation(operator, weights)
    if not is_depthwise and kernel.shape[3] != x.channels:
        raise UnsupportedError(f"filters must have {x.channels} channels, got {kernel.shape[3]}")
    filters = len(kernel)
    op = ops.Depthwise(window, filters // x.channels) if is_depthwise else ops.Conv(filters, window)
    return _create_op(operator, op, _read_conv_params(operator, kernel), x)


def _import_dense(operator: Operator) -> ImportedOp:
    weights, x = get_constant(operator.inputs[1], "weights"), get_shape(operator.inputs[0])
    if operator.options and operator.options.WeightsFormat():
        raise UnsupportedError(f"weights_format must be 0, got {operator.options.WeightsFormat()}")
    units, depth = weights.shape
    params = _read_conv_params(operator, weights.reshape(units, 1, 1, depth))
    if x.size == depth:
        return _create_op(operator, ops.Dense(units), params)
    input_shape = x if x.channels == depth else Shape(1, x.size // depth, depth)
    return _create_op(operator, ops.Conv(units, POINT_WINDOW), params, input_shape)


def _import_pool(operator: Operator) -> ImportedOp:
    options = operator.options
    size = options.FilterHeight(), options.FilterWidth()
    reduction: ops.Reduction = "max" if operator.kind == "MAX_POOL_2D" else "average"
    return _create_op(operator, ops.Pool(reduction, _read_window(options, size)))


def _import_reduction(operator: Operator) -> ImportedOp:
    x = operator.inputs[0]
    axis_values = get_constant(operator.inputs[1], "axes").ravel().tolist()
    axes = {axis % len(x.dims) for axis in axis_values}
    is_reduced = [axis in axes for axis, size in enumerate(x.dims) if size > 1]
    if is_reduced != sorted(is_reduced, reverse=True):
        raise UnsupportedError(f"axes must be the leading axes of {x.dims}, got {sorted(axes)}")
    length, shape = prod(x.dims[axis] for axis in axes), get_shape(x)
    input_shape = (
        shape if shape.position_count == length else Shape(1, length, shape.size // length)
    )
    if operator.kind == "REDUCE_MAX":
        _check_same_quantization(x, operator.output)
        return _create_op(operator, ops.GlobalPool("max"), input_shape=input_shape)
    scale_ratio = get_quantization(x).scale / get_quantization(operator.output).scale
    rescale = fixed_point.create_mean_rescale(scale_ratio, length)
    return _create_op(operator, ops.GlobalPool("average"), rescale, input_shape)


def _check_same_quantization(*tensors: Tensor) -> None:
    if len(pairs := {(q.scale, q.zero_point) for q in map(get_quantization, tensors)}) > 1:
        raise UnsupportedError(f"tensors must share one (scale, zero point), got {sorted(pairs)}")


def _get_binary_operands(operator: Operator) -> tuple[Tensor, Tensor, Integers | None]:
    """Return both operands, and a per-channel constant's values minus its zero point, or None."""
    x, y = sorted(operator.inputs, key=lambda tensor: tensor.values is not None)
    shape = get_shape(operator.output)
    if get_shape(x) == shape and y.values is not None and get_shape(y).position_count == 1:
        values = np.broadcast_to(y.values.ravel().astype(np.int64), shape.channels)
        return x, y, values - get_quantization(y).zero_point
    if get_shape(x) != shape or get_shape(y) != shape:
        expected = f"the output shape {operator.output.dims}, or one may be a per-channel constant"
        raise UnsupportedError(f"operands must have {expected}; got {x.dims} and {y.dims}")
    return x, y, None


def _import_add(operator: Operator) -> ImportedOp:
    x, y, constant = _get_binary_operands(operator)
    is_subtraction = operator.kind == "SUB"
    if is_subtraction and (constant is None or x is not operator.inputs[0]):
        operand = operator.inputs[1]
        actual = f"{'a computed tensor' if operand.values is None else 'shape'} {operand.dims}"
        raise UnsupportedError(f"second operand must be a per-channel constant, got {actual}")
    x_scale, y_scale, output_scale = (get_quantization(t).scale for t in (x, y, operator.output))
    common_scale = 2 * max(x_scale, y_scale)
    terms = create_rescale(x_scale / common_scale), create_rescale(y_scale / common_scale)
    total = create_rescale(common_scale / (output_scale * 2**ADD_HEADROOM_BITS))
    if constant is None:
        return _create_op(operator, ops.Add(), int8.AddParams(terms, total), inputs=(x, y))
    constant = terms[1](constant << ADD_HEADROOM_BITS) * (-1 if is_subtraction else 1)
    return _create_op(operator, ops.Add(), int8.AddParams(terms[:1], total, constant), inputs=(x,))


def _import_multiply(operator: Operator) -> ImportedOp:
    x, y, constant = _get_binary_operands(operator)
    x_scale, y_scale, output_scale = (get_quantization(t).scale for t in (x, y, operator.output))
    if (scale_ratio := x_scale * y_scale / output_scale) >= 2**30:
        factor = "product of the input scales / output scale"
        raise UnsupportedError(f"{factor} must be below 2^30, got {scale_ratio:g}")
    params = int8.MulParams(create_rescale(scale_ratio), constant)
    return _create_op(operator, ops.Multiply(), params, inputs=(x, y) if constant is None else (x,))


def _import_pad(operator: Operator) -> ImportedOp:
    x, paddings, *fill = operator.inputs
    _check_same_quantization(x, operator.output)
    if fill and get_constant(fill[0], "fill value").item() != get_quantization(x).zero_point:
        expected = f"the input's zero point, {get_quantization(x).zero_point}"
        raise UnsupportedError(f"fill value must be {expected}, got {fill[0].values}")
    padding = np.pad(get_constant(paddings, "paddings"), ((3, 0), (0, 0)))[-3:].T
    if padding.min() < 0:
        raise ValueError(f"padding must not be negative, got {padding.min()}")
    return _create_op(operator, ops.Pad(*(Shape(*side) for side in padding.tolist())))


def _import_concat(operator: Operator) -> ImportedOp:
    _check_same_quantization(*operator.inputs, operator.output)
    rank = len(operator.output.dims)
    op = ops.Concat(max(0, operator.options.Axis() % rank + 3 - rank))
    layer = Int8Layer(get_quantization(operator.output))
    return ImportedOp(op, layer, tuple((x, get_shape(x)) for x in operator.inputs))


def _import_slice(operator: Operator) -> ImportedOp:
    x, y = operator.inputs[0], operator.output
    _check_same_quantization(x, y)
    begin = get_constant(operator.inputs[1], "begin").tolist()
    axes = [
        axis for axis, pair in enumerate(zip(x.dims, y.dims, strict=True)) if len(set(pair)) > 1
    ]
    axis, *other_axes = axes or [0]
    if other_axes:
        raise UnsupportedError(f"only one axis may be sliced, got {y.dims} from {x.dims}")
    shape = Shape(prod(x.dims[:axis]), x.dims[axis], prod(x.dims[axis + 1 :]))
    return _create_op(operator, ops.Slice(begin[axis], y.dims[axis]), input_shape=shape)


def _import_clamp(operator: Operator) -> ImportedOp:
    """Import a requantization or an unfused ReLU.

    RELU6 rescales as in LiteRT. TFLite Micro wrongly ignores the output's scale.
    """
    x, y = get_quantization(operator.inputs[0]), get_quantization(operator.output)
    op = ops.Clamp(*_CLAMP_BOUNDS[operator.kind])
    rows = create_rescale(x.scale / y.scale)(_ALL_INT8 - x.zero_point) + y.zero_point
    limits = _compute_limits(operator, (op.low, op.high))
    return _create_op(operator, op, LookupTable(np.clip(rows, *limits)))


def _import_logistic(operator: Operator) -> ImportedOp:
    x = get_quantization(operator.inputs[0])
    rows = fixed_point.build_logistic_table(x.scale, x.zero_point)
    return _create_op(operator, ops.Logistic(), LookupTable(rows))


def _import_tanh(operator: Operator) -> ImportedOp:
    """Import TANH as in TFLite Micro, or as in LiteRT if the output is not `_TANH_OUTPUT`."""
    x, y = get_quantization(operator.inputs[0]), get_quantization(operator.output)
    if y == _TANH_OUTPUT:
        rows = fixed_point.build_tanh_table(x.scale, x.zero_point)
    else:
        rows = y.quantize_array(np.tanh(x.dequantize_array(_ALL_INT8))).astype(np.int64)
    return _create_op(operator, ops.LookupActivation("tanh"), LookupTable(rows))


def _import_leaky_relu(operator: Operator) -> ImportedOp:
    x, y = get_quantization(operator.inputs[0]), get_quantization(operator.output)
    values = _ALL_INT8 - x.zero_point
    multipliers = x.scale * np.where(values < 0, operator.options.Alpha(), 1) / y.scale
    rows = np.clip(create_rescale(multipliers)(values) + y.zero_point, *int8.FULL_RANGE)
    return _create_op(operator, ops.LookupActivation("leaky_relu"), LookupTable(rows))


def _import_softmax(operator: Operator) -> ImportedOp:
    if (count := get_shape(operator.output).channels) > MAX_SOFTMAX_CLASSES:
        raise UnsupportedError(f"class count must be at most {MAX_SOFTMAX_CLASSES}, got {count}")
    scale = operator.options.Beta() * get_quantization(operator.inputs[0]).scale
    if not scale > 2**-26:
        raise UnsupportedError(f"beta x input scale must be above 2^-26, got {scale:g}")
    rows = fixed_point.build_softmax_table(scale)
    return _create_op(operator, ops.Softmax(), LookupTable(rows))


IMPORTERS: dict[str, Callable[[Operator], ImportedOp]] = {
    **dict.fromkeys(("ADD", "SUB"), _import_add),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), _import_pool),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _import_conv),
    **dict.fromkeys(("MEAN", "REDUCE_MAX"), _import_reduction),
    **dict.fromkeys(("PAD", "PADV2"), _import_pad),
    **dict.fromkeys(_CLAMP_BOUNDS, _import_clamp),
    "CONCATENATION": _import_concat,
    "FULLY_CONNECTED": _import_dense,
    "LEAKY_RELU": _import_leaky_relu,
    "LOGISTIC": _import_logistic,
    "MUL": _import_multiply,
    "SLICE": _import_slice,
    "SOFTMAX": _import_softmax,
    "TANH": _import_tanh,
}
