"""Rejects operators that violate the int8 specification, as TFLite Micro or LiteRT does."""

from math import isclose

from tcc.backends.importers.tflite.flatbuffer import Operator, Tensor
from tcc.backends.importers.tflite.operators import UnsupportedError, get_quantization
from tcc.compiler.quantization.model import ADD_HEADROOM_BITS

# The allowed numbers of inputs, where that is not 1.
_INPUT_COUNTS = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "MEAN", "REDUCE_MAX", "PAD", "GATHER"), (2,)),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "PADV2"), (2, 3)),
    "SLICE": (3,),
}
_PADDING_CODES = 0, 1  # SAME and VALID

# The same tolerances as in the runtimes.
_PROBABILITY_SCALE_TOLERANCE = 1e-3  # relative
_POOL_SCALE_TOLERANCE = 1e-6  # absolute
_BIAS_SCALE_TOLERANCE = 0.02  # in steps of the output


def validate_operator(operator: Operator) -> None:
    op_name, options = operator.kind, operator.options
    input_count, arities = len(operator.inputs), _INPUT_COUNTS.get(op_name, (1,))
    if op_name != "CONCATENATION" and input_count not in arities:
        raise UnsupportedError(f"input count must be one of {list(arities)}, got {input_count}")
    if op_name != "QUANTIZE" and any(tensor.type == "uint8" for tensor in operator.inputs):
        raise UnsupportedError("inputs must be int8, got a uint8 input")
    if hasattr(options, "Padding") and options.Padding() not in _PADDING_CODES:
        raise UnsupportedError(f"padding must be 0 (SAME) or 1 (VALID), got {options.Padding()}")
    match op_name:
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED":
            _validate_filters(operator)
        case "MAX_POOL_2D" | "AVERAGE_POOL_2D":
            _validate_pool(operator)
        case "SOFTMAX" | "LOGISTIC":
            _validate_probabilities(operator.output)
        case "ADD" | "SUB":
            _validate_add(operator)
        case "MEAN" | "REDUCE_MAX":
            x, axes = operator.inputs
            if axes.type != "int32" or axes.values is None:
                actual = f"{'non-constant' if axes.values is None else 'constant'} {axes.type}"
                raise UnsupportedError(f"axes must be an int32 constant, got {actual}")
            for axis in axes.values.ravel().tolist():
                _validate_axis(axis, x)
        case "CONCATENATION":
            _validate_axis(options.Axis(), operator.output)
            if code := options.FusedActivationFunction():
                hint = f"fused_activation_function must be 0 (NONE), got {code}; use a separate op"
                raise UnsupportedError(f"fused activation is unsupported: {hint}")
        case "GATHER" if options.BatchDims():
            raise UnsupportedError(f"batch_dims must be 0, got {options.BatchDims()}")


def _validate_filters(operator: Operator) -> None:
    x, weights, *biases = operator.inputs
    actual, is_per_channel = weights.quantized_dimension, len(weights.scales) > 1
    expected = 3 if operator.kind == "DEPTHWISE_CONV_2D" else 0
    if actual not in ((expected,) if is_per_channel else range(len(weights.dims))):
        raise UnsupportedError(f"weight quantized_dimension must be {expected}, got {actual}")
    for bias in biases:
        if bias.type != "int32":
            raise UnsupportedError(f"bias must be int32, got {bias.type}")
        if operator.kind == "FULLY_CONNECTED" and not is_per_channel:
            product = get_quantization(x).scale * float(weights.scales[0])
            scale = float(bias.scales[0]) if len(bias.scales) == 1 else 0.0
            tolerance = _BIAS_SCALE_TOLERANCE * get_quantization(operator.output).scale
            if not isclose(scale, product, abs_tol=tolerance):
                expected_scale = f"input scale x weight scale, {product:g}"
                raise UnsupportedError(f"bias scale must be {expected_scale}, got {scale:g}")


def _validate_pool(operator: Operator) -> None:
    x, y = get_quantization(operator.inputs[0]), get_quantization(operator.output)
    if x.zero_point != y.zero_point or abs(x.scale - y.scale) > _POOL_SCALE_TOLERANCE:
        raise UnsupportedError(f"output quantization must equal the input's {x}, got {y}")


def _validate_probabilities(output: Tensor) -> None:
    y = get_quantization(output)
    if y.zero_point != -128 or not isclose(y.scale, 1 / 256, rel_tol=_PROBABILITY_SCALE_TOLERANCE):
        actual = f"({y.scale:g}, {y.zero_point})"
        raise UnsupportedError(f"output (scale, zero point) must be (1/256, -128), got {actual}")


def _validate_add(operator: Operator) -> None:
    input_scale = max(get_quantization(tensor).scale for tensor in operator.inputs)
    output_scale, max_ratio = get_quantization(operator.output).scale, 2 ** (ADD_HEADROOM_BITS - 1)
    if input_scale >= output_scale * max_ratio:
        limit = f"{output_scale * max_ratio:g} ({max_ratio:,} x the output scale)"
        raise UnsupportedError(f"input scale must be below {limit}, got {input_scale:g}")


def _validate_axis(axis: int, tensor: Tensor) -> None:
    if not -(rank := len(tensor.dims)) <= axis < rank:
        raise UnsupportedError(f"axis must be in [-{rank}, {rank}), got {axis}")
