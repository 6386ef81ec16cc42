"""Compares the layers' values and gradients with those of XLA's own ops."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tcc.compiler.ir import ops
from tcc.compiler.ir.window import create_window
from tcc.compiler.training import layers, lookups, maximum_lookups
from tests.compiler.training.models import jit_function

WINDOWS = {
    "overlapping": create_window((3, 2), (2, 1), "same"),
    "with gaps": create_window((1, 2), (2, 3), "valid"),
    "not unrolled": create_window((6, 5), (1, 1), "same"),
}


def assert_same_gradients(function, oracle, *shapes):
    rng = np.random.default_rng(0)
    operands = [rng.normal(size=shape).astype(np.float32) for shape in shapes]

    def differentiate(layer, operands):
        y, compute_gradients = jax.vjp(layer, *operands)
        return y, *compute_gradients(jnp.sin(y))

    actual, expected = jit_function(
        lambda operands: [differentiate(layer, operands) for layer in (function, oracle)]
    )(operands)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-3, atol=2e-3)


def convolve(x, kernel, window):
    padding, groups = window.compute_padding(*x.shape[1:3]), x.shape[-1] // kernel.shape[2]
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, window.stride, padding, None, None, layout, groups)


@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_window_layers_match_xla(window, monkeypatch):
    monkeypatch.setattr(layers, "MAX_PATCH_VALUES", 1)  # the large window runs in chunks

    def apply_layers(x, kernel, depthwise_kernel):
        outputs = [layers.apply_pool(x, reduction, window) for reduction in ("max", "average")]
        outputs += [layers.apply_conv(x, kernel, window)]
        return jnp.concatenate([*outputs, layers.apply_depthwise(x, depthwise_kernel, window)], -1)

    def apply_oracles(x, *kernels):
        padding = (0, 0), *window.compute_padding(*x.shape[1:3]), (0, 0)
        geometry = (1, *window.size, 1), (1, *window.stride, 1), padding
        total, count = (lax.reduce_window(a, 0.0, lax.add, *geometry) for a in (x, x * 0 + 1))
        outputs = lax.reduce_window(x, -np.inf, lax.max, *geometry), total / count
        return jnp.concatenate([*outputs, *(convolve(x, kernel, window) for kernel in kernels)], -1)

    shapes = (2, 7, 8, 3), (*window.size, 3, 5), (*window.size, 1, 6)
    assert_same_gradients(apply_layers, apply_oracles, *shapes)


def test_large_window_does_not_copy_every_patch():
    window = create_window((1, 64), (1, 1), "same")
    x, kernel = np.zeros((128, 1, 784, 32), np.float32), np.zeros((1, 64, 32, 32), np.float32)
    differentiate = jax.grad(lambda *xs: jnp.sin(layers.apply_conv(*xs, window)).sum(), (0, 1))
    memory = jax.jit(differentiate).lower(x, kernel).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * x.nbytes


@pytest.mark.parametrize(("reduction", "oracle"), [("max", jnp.max), ("average", jnp.mean)])
def test_global_pool_of_repeated_values_matches_xla(reduction, oracle):
    repeat_positions = partial(jnp.tile, reps=(1, 1, 400, 1))
    assert_same_gradients(
        lambda x: layers.apply_global_pool(repeat_positions(x), reduction),
        lambda x: oracle(repeat_positions(x), axis=(1, 2), keepdims=True),
        (2, 1, 10, 9),
    )


@pytest.mark.parametrize("depth", [3, 1], ids=["conv", "depthwise"])
def test_convolved_embedding_matches_lookup_then_convolution(depth):
    window = create_window((1, 4), (1, 2), "same")
    op = ops.Conv(6, window) if depth > 1 else ops.Depthwise(window, 2)
    indices = np.random.default_rng(0).integers(5, size=(3, 1, 11))
    assert_same_gradients(
        lambda kernel, table: lookups.convolve_embedding(op, kernel, table, jnp.asarray(indices)),
        lambda kernel, table: convolve(table[indices], kernel, window),
        (1, 4, depth, 6),
        (5, 3),
    )


@pytest.mark.parametrize(("depth", "stride"), [(3, 1), (1, 3)], ids=["conv", "depthwise"])
def test_maximized_convolution_matches_convolution_then_maximum(depth, stride, monkeypatch):
    monkeypatch.setattr(maximum_lookups, "TILE_EXAMPLES", 1)
    monkeypatch.setattr(maximum_lookups, "TILE_POSITIONS", 4)
    window = create_window((1, 4), (1, stride), "valid")
    op = ops.Conv(6, window) if depth > 1 else ops.Depthwise(window, 2)
    lengths = np.arange(42)[:, None, None]  # the padding starts at every offset within a tile
    indices = np.random.default_rng(0).integers(1, 5, (42, 1, 41)) * (np.arange(41) < lengths)
    maximize = partial(maximum_lookups.maximize_convolution, op, indices=jnp.asarray(indices))
    assert_same_gradients(
        maximize,
        lambda kernel, table: convolve(table[indices], kernel, window).max(axis=2, keepdims=True),
        (1, 4, depth, 6),
        (5, 3),
    )
