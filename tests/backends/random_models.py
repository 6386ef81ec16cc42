"""Seeded random int8 models: edge-case graphs, and typical model families."""

import numpy as np

from tests.backends.models import ModelBuilder, count_outputs


def draw_choice(rng, *choices):
    return choices[rng.integers(len(choices))]


def make_edge_case_model(seed):
    """Return the .tflite bytes of a random model with edge-case shapes, padding and weights."""
    rng = np.random.default_rng(seed)
    length = int(rng.integers(20, 120))
    dims = draw_choice(
        rng,
        (1, 1, length, 1),
        (1, 1, length, 1),
        (1, length // 2, 1, draw_choice(rng, 1, 3, 70)),
        (1, *rng.integers(3, 14, 2), draw_choice(rng, 1, 3, 8, 21)),
    )
    model = ModelBuilder(dims, seed, zero_point=draw_choice(rng, -128, -128, 0, 83))
    x = model.input
    if dims[1] == dims[3] == 1 and rng.random() < 0.25:
        x = model.add_embedding(x, draw_choice(rng, 1, 4, 7, 66))
    for _ in range(rng.integers(2, 7)):
        x = draw_choice(
            rng,
            _add_random_conv,
            _add_random_conv,
            _add_random_conv,
            _add_random_depthwise,
            _add_random_pool,
            _add_random_branch,
            _add_random_other_op,
        )(model, x, rng)
    head = draw_choice(rng, "MEAN", "REDUCE_MAX", "flatten", None)
    if head:
        x = model.add_flatten(x) if head == "flatten" else model.add_reduction(x, head)
        x = model.add_dense(x, rng.integers(1, 14), per_channel=rng.random() < 0.5)
    return model.serialize(model.add_softmax(x) if head and rng.random() < 0.3 else x)


def _draw_window(x, rng, max_size=7):
    max_size = min(max_size, 4) if min(x.dims[1:3]) > 1 else max_size
    size = [int(rng.integers(1, max_size + 1)) if n > 1 else 1 for n in x.dims[1:3]]
    stride = [draw_choice(rng, 1, 1, 1, 2, 2, 3, 5) if n > 4 else 1 for n in x.dims[1:3]]
    is_valid = all(
        count_outputs(n, k, 1, "valid") > 0 for n, k in zip(x.dims[1:3], size, strict=True)
    )
    return size, stride, draw_choice(rng, "same", "valid") if is_valid else "same"


def _draw_overrides(rng, shape, axis=0):
    """Draw extreme weights, zero filters, extreme scales, or no override."""
    filters, depth = shape[axis], np.prod(shape) / shape[axis]
    filter_shape = [filters if index == axis else 1 for index in range(4)]
    match draw_choice(
        rng, "default", "default", "default", "extreme", "one sign", "dead", "scales"
    ):
        case "extreme":
            return {"weights": rng.choice([-128, 127], shape), "factor": 0.004 / depth**0.5}
        case "one sign":
            return {"weights": rng.choice([-127, 127], filter_shape), "factor": 0.008 / depth}
        case "dead":
            is_nonzero = rng.random(filter_shape) < 0.6
            return {"weights": rng.integers(-127, 128, shape) * is_nonzero}
        case "scales":
            multiplier = 2.0 ** rng.uniform(-34, 1, filters)
            return {"factor": multiplier, "bias": (rng.normal(0, 50, filters) / multiplier) % 2**29}
    return (
        {"zero_point": draw_choice(rng, -128, -128, -128, -100, 0, 127)}
        if rng.random() < 0.3
        else {}
    )


def _add_random_conv(model, x, rng):
    filters, window = draw_choice(rng, 1, 2, 3, 5, 8, 13, 30, 67), _draw_window(x, rng)
    activation = draw_choice(rng, "relu", "relu", None, "relu6", "relu1")
    overrides = _draw_overrides(rng, (filters, *window[0], x.dims[3]))
    if window[2] == "same" and rng.random() < 0.1:
        overrides["dilation"] = (2, 2)
    return model.add_conv(x, filters, *window, activation, **overrides)


def _add_random_depthwise(model, x, rng):
    multiplier, window = draw_choice(rng, 1, 1, 1, 2), _draw_window(x, rng)
    overrides = _draw_overrides(rng, (1, *window[0], multiplier * x.dims[3]), axis=3)
    return model.add_conv(
        x, multiplier, *window, draw_choice(rng, "relu", None), depthwise=True, **overrides
    )


def _add_random_pool(model, x, rng):
    activation = draw_choice(rng, None, None, None, "relu1")
    window = _draw_window(x, rng, 5) if rng.random() < 0.9 else (x.dims[1:3], (1, 1), "valid")
    return model.add_pool(x, draw_choice(rng, "max", "average"), *window, activation)


def _add_random_branch(model, x, rng):
    size = _draw_window(x, rng)[0]
    if rng.random() < 0.4:
        pool_output = model.add_pool(x, "max", size, (1, 1), "same")
        return model.add_concatenation(
            [x, pool_output, x][: rng.integers(2, 4)], rng.integers(1, 4)
        )
    body = model.add_conv(x, draw_choice(rng, 4, 9), size)
    body = _add_random_branch(model, body, rng) if rng.random() < 0.2 else body
    if body.dims[1:3] != x.dims[1:3]:
        return body
    body = model.add_conv(body, x.dims[3], _draw_window(x, rng)[0], activation=None)
    return model.add_sum(*draw_choice(rng, (x, body), (body, x)), draw_choice(rng, "relu", None))


def _add_random_other_op(model, x, rng):
    match draw_choice(rng, "pad", "logistic", "rescale", "constant", "reshape", "dense", "softmax"):
        case "pad":
            padding = rng.integers(0, 3, (4, 2))
            is_axis_padded = [[False], [x.dims[1] > 1], [True], [rng.random() < 0.4]]
            return model.add_pad(x, padding * is_axis_padded)
        case "logistic":
            return model.add_logistic(x)
        case "rescale":
            return model.add_unary(draw_choice(rng, "QUANTIZE", "RELU"), x, x.scale * 0.8, -20)
        case "constant":
            return model.add_sum(x, model.add_random_constant(x.dims[-1:]))
        case "reshape":
            return model.add_reshape(x, [1, *rng.permutation(x.dims[1:])])
        case "dense":
            return model.add_dense(x, 6, "relu")
    return model.add_softmax(x) if x.dims[3] < 200 else x


def make_session_model(seed):
    """Return a model drawn from the published search space, within its limits."""
    rng = np.random.default_rng(seed)
    while True:
        model, params, macs, max_tensor_size = ModelBuilder((1, 1, 784, 1), seed), 0, 0, 0
        x = model.input
        for _ in range(rng.integers(1, 6)):
            filters, size, stride = map(int, rng.integers([16, 3, 1], [141, 8, 7]))
            weights = filters * size * x.dims[3]
            padding = draw_choice(rng, "same", "valid") if x.dims[2] >= size else "same"
            x = model.add_conv(x, filters, (1, size), (1, stride), padding)
            params, macs = params + weights, macs + weights * x.dims[2]
            max_tensor_size = max(max_tensor_size, filters * x.dims[2])
            if reduction := draw_choice(rng, "max", "average", None):
                size, stride = rng.integers(2, 4, 2)
                x = model.add_pool(x, reduction, (1, size), (1, stride), "same")
        if params < 120_000 and macs < 5_500_000 and max_tensor_size < 22_000:
            return model.serialize(
                model.add_softmax(model.add_dense(model.add_reduction(x, "MEAN"), 12))
            )


def make_embedding_model(seed):
    """Return a small network with a byte embedding and depthwise blocks."""
    rng = np.random.default_rng(seed)
    model = ModelBuilder((1, draw_choice(rng, 128, 256, 400)), seed)
    x = model.add_embedding(model.input, draw_choice(rng, 4, 8, 12, 16))
    for _ in range(rng.integers(1, 4)):
        size, stride = (1, rng.integers(3, 8)), (1, rng.integers(1, 4))
        if rng.random() < 0.5:
            x, size, stride = model.add_conv(x, 1, size, stride, depthwise=True), (1, 1), (1, 1)
        x = model.add_conv(x, rng.integers(12, 65), size, stride)
    x = model.add_reduction(x, draw_choice(rng, "MEAN", "REDUCE_MAX"))
    return model.serialize(model.add_softmax(model.add_dense(x, 12)))


def make_image_model(seed):
    """Return a 2-D network of residual and depthwise blocks."""
    rng = np.random.default_rng(seed)
    model = ModelBuilder((1, *rng.integers(16, 40, 2), draw_choice(rng, 1, 3)), seed)
    width = draw_choice(rng, 8, 12, 16)
    x = model.add_conv(model.input, width, (3, 3), draw_choice(rng, (1, 1), (2, 2)))
    for _ in range(rng.integers(2, 4)):
        if rng.random() < 0.6:
            body = model.add_conv(model.add_conv(x, width, (3, 3)), width, (3, 3), activation=None)
            x = model.add_sum(x, body, "relu")
        width *= 2
        if rng.random() < 0.5:
            x = model.add_conv(model.add_conv(x, 1, (3, 3), (2, 2), depthwise=True), width, (1, 1))
        else:
            x = model.add_pool(model.add_conv(x, width, (3, 3)), "max", (2, 2), (2, 2))
    return model.serialize(model.add_softmax(model.add_dense(model.add_reduction(x, "MEAN"), 10)))


def make_dense_model(seed):
    rng = np.random.default_rng(seed)
    model = ModelBuilder((1, rng.integers(20, 400)), seed, zero_point=3)
    x = model.input
    for _ in range(rng.integers(1, 5)):
        x = model.add_dense(x, rng.integers(16, 200), "relu")
    return model.serialize(model.add_softmax(model.add_dense(x, rng.integers(2, 20))))


FAMILIES = (make_session_model, make_embedding_model, make_image_model, make_dense_model)
