"""Writes .tflite files directly, so that tests can use graphs that no converter emits."""

from math import prod

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from attrs import frozen
from tflite_micro.python.tflite_micro import runtime

ACTIVATIONS = {None: 0, "relu": 1, "relu1": 2, "relu6": 3, "tanh": 4}
PADDINGS = {"same": 0, "valid": 1}


@frozen
class TensorHandle:
    index: int
    dims: tuple
    scale: float | None
    zero_point: int


def run_tflite_micro(data, inputs):
    """Return the outputs of TFLite Micro, a row for each input."""
    interpreter = runtime.Interpreter.from_bytes(data, arena_size=1 << 23)
    outputs = []
    for row in inputs:
        interpreter.set_input(row.reshape(interpreter.get_input_details(0)["shape"]), 0)
        interpreter.invoke()
        outputs.append(interpreter.get_output(0).ravel().copy())
    return np.array(outputs)


def run_litert_reference(data, inputs):
    """Return the outputs of LiteRT's reference kernels, a row for each input."""
    interpreter = Interpreter(
        model_content=data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    (input_details,) = interpreter.get_input_details()
    (output_details,) = interpreter.get_output_details()
    outputs = []
    for row in inputs:
        interpreter.set_tensor(input_details["index"], row.reshape(input_details["shape"]))
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(output_details["index"]).ravel())
    return np.array(outputs)


def count_outputs(length, size, stride, padding):
    return (length - (1 if padding == "same" else size)) // stride + 1


class ModelBuilder:
    """Builds a .tflite file. Each layer gets scales that spread its output over the int8 range."""

    def __init__(self, dims, seed=0, scale=1 / 255, zero_point=-128, dtype="int8"):
        self.rng = np.random.default_rng(seed)
        self.file, self.graph = schema.ModelT(), schema.SubGraphT()
        self.file.version, self.file.subgraphs = 3, [self.graph]
        self.file.buffers, self.file.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators = [], []
        self.input = self.add_tensor(dims, None if dtype == "float32" else scale, zero_point, dtype)

    def add_tensor(self, dims, scale=None, zero_point=0, dtype="int8", values=None, axis=0):
        tensor = schema.TensorT()
        tensor.shape, tensor.type = list(dims), getattr(schema.TensorType, dtype.upper())
        if scale is not None:
            scale = np.float32(scale)
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.atleast_1d(scale).tolist()
            tensor.quantization.zeroPoint = [int(zero_point)] * scale.size
            tensor.quantization.quantizedDimension = axis
        if values is not None:
            tensor.buffer = len(self.file.buffers)
            self.file.buffers.append(schema.BufferT())
            self.file.buffers[-1].data = np.frombuffer(np.asarray(values, dtype).tobytes(), "u1")
        self.graph.tensors.append(tensor)
        return TensorHandle(
            len(self.graph.tensors) - 1, tuple(map(int, dims)), scale, int(zero_point)
        )

    def add_int32_constant(self, values):
        return self.add_tensor(np.shape(values), dtype="int32", values=values)

    def add_operator(self, op_name, inputs, output, options=None, **fields):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, op_name)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex = len(self.file.operatorCodes)
        operator.inputs, operator.outputs = [x.index for x in inputs], [output.index]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, options + "T")(**fields)
        self.file.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return output

    def serialize(self, *outputs):
        self.graph.inputs, self.graph.outputs = [self.input.index], [y.index for y in outputs]
        builder = flatbuffers.Builder()
        builder.Finish(self.file.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def add_tensor_like(self, x, dims=None):
        return self.add_tensor(dims or x.dims, x.scale, x.zero_point)

    def _add_weights(self, x, shape, dims, activation, axis=0, per_channel=True, **overrides):
        """Add a layer's tensors. `overrides` may set weights, bias, zero_point or factor."""
        filters, depth = shape[axis], prod(shape) // shape[axis]
        weights = overrides.get("weights")
        if weights is None:
            weights = self.rng.normal(0, 45, shape).clip(-127, 127).round()
        weights = np.broadcast_to(weights, shape)
        sum_deviation = 45 * 60 * depth**0.5
        multiplier = overrides.get("factor", 40 / sum_deviation * self.rng.uniform(0.5, 2, filters))
        multiplier = np.broadcast_to(multiplier, filters)[: filters if per_channel else 1]
        bias = np.broadcast_to(
            overrides.get("bias", self.rng.normal(0, sum_deviation, filters)), filters
        )
        zero_point = overrides.get("zero_point", -128 if activation else self.rng.integers(-40, 40))
        y = self.add_tensor(dims, self.rng.uniform(0.01, 0.05), zero_point)
        scales = np.float32(multiplier * y.scale / x.scale)
        kernel = self.add_tensor(shape, scales, values=weights, axis=axis)
        return [x, kernel, self.add_tensor([filters], scales * x.scale, 0, "int32", bias)], y

    def _compute_window_options(self, x, size, stride, padding, dilation=(1, 1)):
        spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
        dims = [
            count_outputs(*axis, padding) for axis in zip(x.dims[1:3], spans, stride, strict=True)
        ]
        return [1, *dims], {
            "padding": PADDINGS[padding],
            "strideH": stride[0],
            "strideW": stride[1],
        }

    def add_conv(
        self, x, filters, size, stride=(1, 1), padding="same", activation="relu", **overrides
    ):
        """Add a convolution. With `depthwise`, `filters` is the depth multiplier."""
        depthwise, dilation = overrides.pop("depthwise", False), overrides.pop("dilation", (1, 1))
        dims, fields = self._compute_window_options(x, size, stride, padding, dilation)
        fields |= {"fusedActivationFunction": ACTIVATIONS[activation]}
        fields |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
        if depthwise:
            shape, fields["depthMultiplier"] = (1, *size, filters * x.dims[3]), filters
            tensors = self._add_weights(x, shape, [*dims, shape[3]], activation, 3, **overrides)
            return self.add_operator(
                "DEPTHWISE_CONV_2D", *tensors, "DepthwiseConv2DOptions", **fields
            )
        shape = (filters, *size, x.dims[3])
        tensors = self._add_weights(x, shape, [*dims, filters], activation, **overrides)
        return self.add_operator("CONV_2D", *tensors, "Conv2DOptions", **fields)

    def add_dense(self, x, units, activation=None, **overrides):
        tensors = self._add_weights(
            x, (units, x.dims[-1]), [*x.dims[:-1], units], activation, **overrides
        )
        fields = {"fusedActivationFunction": ACTIVATIONS[activation], "keepNumDims": True}
        return self.add_operator("FULLY_CONNECTED", *tensors, "FullyConnectedOptions", **fields)

    def add_pool(self, x, reduction, size, stride, padding="valid", activation=None):
        dims, fields = self._compute_window_options(x, size, stride, padding)
        fields |= {"filterHeight": size[0], "filterWidth": size[1]}
        fields |= {"fusedActivationFunction": ACTIVATIONS[activation]}
        y = self.add_tensor_like(x, [*dims, x.dims[3]])
        return self.add_operator(f"{reduction.upper()}_POOL_2D", [x], y, "Pool2DOptions", **fields)

    def add_reduction(self, x, op_name, axes=(1, 2)):
        dims = [size for axis, size in enumerate(x.dims) if axis not in axes]
        scale = x.scale * (self.rng.uniform(0.3, 1.1) if op_name == "MEAN" else 1)
        y = self.add_tensor(dims, scale, x.zero_point)
        return self.add_operator(op_name, [x, self.add_int32_constant(axes)], y, "ReducerOptions")

    def add_sum(self, x, y, activation=None):
        total = self.add_tensor(x.dims, 0.7 * (x.scale + y.scale), -128 if activation else -9)
        activation_code = ACTIVATIONS[activation]
        return self.add_operator(
            "ADD", [x, y], total, "AddOptions", fusedActivationFunction=activation_code
        )

    def add_difference(self, x, y):
        return self.add_operator(
            "SUB", [x, y], self.add_tensor(x.dims, x.scale + y.scale, 4), "SubOptions"
        )

    def add_product(self, x, y, activation=None):
        dims, activation_code = np.broadcast_shapes(x.dims, y.dims), ACTIVATIONS[activation]
        product = self.add_tensor(dims, 110 * x.scale * y.scale, -100 if activation else 11)
        return self.add_operator(
            "MUL", [x, y], product, "MulOptions", fusedActivationFunction=activation_code
        )

    def add_random_constant(self, dims):
        return self.add_tensor(dims, 0.011, 5, values=self.rng.integers(-128, 128, dims))

    def add_pad(self, x, padding):
        y = self.add_tensor_like(x, (np.sum(padding, axis=1) + x.dims).tolist())
        return self.add_operator("PAD", [x, self.add_int32_constant(padding)], y)

    def add_concatenation(self, inputs, axis):
        dims = list(inputs[0].dims)
        dims[axis] = sum(x.dims[axis] for x in inputs)
        y = self.add_tensor_like(inputs[0], dims)
        return self.add_operator("CONCATENATION", inputs, y, "ConcatenationOptions", axis=axis)

    def add_reshape(self, x, dims):
        return self.add_operator(
            "RESHAPE", [x, self.add_int32_constant(dims)], self.add_tensor_like(x, dims)
        )

    def add_flatten(self, x):
        return self.add_reshape(x, [1, prod(x.dims)])

    def add_unary(self, op_name, x, scale, zero_point, dtype="int8"):
        return self.add_operator(op_name, [x], self.add_tensor(x.dims, scale, zero_point, dtype))

    def add_logistic(self, x):
        return self.add_unary("LOGISTIC", x, 1 / 256, -128)

    def add_softmax(self, x, beta=1.0):
        y = self.add_tensor(x.dims, 1 / 256, -128)
        return self.add_operator("SOFTMAX", [x], y, "SoftmaxOptions", beta=beta)

    def add_embedding(self, x, width, max_magnitude=128):
        length = prod(x.dims)
        cast_input = self.add_unary("CAST", x, None, 0, "int32")
        indices = self.add_tensor(x.dims, dtype="int32")
        self.add_operator(
            "ADD", [cast_input, self.add_int32_constant([128])], indices, "AddOptions"
        )
        flat_indices = self.add_tensor([1, 1, length], dtype="int32")
        self.add_operator(
            "RESHAPE", [indices, self.add_int32_constant(flat_indices.dims)], flat_indices
        )
        rows = self.rng.integers(-max_magnitude, max_magnitude, [256, width])
        table = self.add_tensor(rows.shape, 0.011, 5, values=rows)
        y = self.add_tensor_like(table, [1, 1, length, width])
        return self.add_operator("GATHER", [table, flat_indices], y, "GatherOptions")
