"""Fixed-point multiplication and nonlinear functions, bit-exact with TFLite Micro.

Numbers are 32-bit words. Qn has n integer bits and 31 - n fraction bits.
"""

from math import exp

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike, NDArray

Integers = NDArray[np.int64]
MAX_Q0 = 2**31 - 1


def multiply_high(a: Integers | int, b: Integers | int) -> Integers:
    """Return the product of two Q0 numbers, rounding halves up."""
    product: Integers = np.multiply(a, b, dtype=np.int64)
    return (product + (1 << 30)) >> 31


def shift_right(x: Integers, bits: Integers | int) -> Integers:
    """Divide by `2**bits`, rounding halves away from zero."""
    half = np.left_shift(1, bits, dtype=np.int64) >> 1
    quotient: Integers = (x + half - ((x < 0) & (half > 0))) >> bits
    return quotient


def wrap_int32(x: Integers) -> Integers:
    return x.astype(np.int32).astype(np.int64)


@frozen(eq=False)
class Rescale:
    """A per-channel factor of `multiplier / 2**31 * 2**shift`. Applying it rounds twice."""

    multiplier: Integers
    shift: Integers

    def __call__(self, x: Integers) -> Integers:
        if (self.shift > 0).any():
            x = wrap_int32(x << np.maximum(self.shift, 0))
        return shift_right(multiply_high(x, self.multiplier), np.maximum(-self.shift, 0))

    def __getitem__(self, channels: NDArray[np.intp] | NDArray[np.bool_]) -> "Rescale":
        return Rescale(self.multiplier[channels], self.shift[channels])


def create_rescale(scale: ArrayLike) -> Rescale:
    fraction, shift = np.frexp(np.atleast_1d(np.asarray(scale, np.float64)))
    multiplier = np.trunc(fraction * 2**31 + np.copysign(0.5, fraction)).astype(np.int64)
    has_carry = multiplier == 2**31
    multiplier, shift = multiplier >> has_carry, shift + has_carry
    return Rescale(np.where(shift < -31, 0, multiplier), np.where(shift < -31, 0, shift))


def create_mean_rescale(scale: float, count: int) -> Rescale:
    """Return the rescale from a sum of `count` values to their mean, truncated as in TFLite."""
    rescale = create_rescale(scale)
    bits = np.minimum(count.bit_length() - 1, 31 + rescale.shift)
    return Rescale((rescale.multiplier << bits) // count, rescale.shift - bits)


def _to_fixed_point(value: float, integer_bits: int = 0) -> int:
    return round(value * (1 << (31 - integer_bits)))


def _compute_exp(x: Integers, integer_bits: int) -> Integers:
    """Return exp(x) in Q0 for `x` <= 0, where `x` has `integer_bits` integer bits."""
    # A Taylor series covers x modulo 1/4, and each higher bit contributes a constant factor.
    quarter = 1 << (29 - integer_bits)
    last_quarter = (x & (quarter - 1)) - quarter
    y = (last_quarter << integer_bits) + _to_fixed_point(1 / 8)
    square = multiply_high(y, y)
    higher_terms = shift_right(multiply_high(square, square), 2) + multiply_high(square, y)
    series = y + shift_right(multiply_high(higher_terms, _to_fixed_point(1 / 3)) + square, 1)
    result = _to_fixed_point(exp(-1 / 8)) + multiply_high(_to_fixed_point(exp(-1 / 8)), series)
    for bit in range(integer_bits + 2):
        product = multiply_high(result, _to_fixed_point(exp(-(2**bit) / 4)))
        result = np.where((last_quarter - x) & (quarter << bit), product, result)
    return np.where(x == 0, MAX_Q0, result)


def _compute_shifted_reciprocal(x: Integers) -> Integers:
    """Return 1 / (1 + x) in Q0, by three Newton steps in Q2."""
    half = (x + MAX_Q0 + 1) >> 1
    estimate = _to_fixed_point(48 / 17, 2) + multiply_high(half, _to_fixed_point(-32 / 17, 2))
    for _ in range(3):
        error = _to_fixed_point(1, 2) - multiply_high(half, estimate)
        estimate = estimate + 4 * multiply_high(estimate, error)
    return np.minimum(2 * estimate, MAX_Q0)


def _scale_steps(steps: Integers, scale: float, integer_bits: int) -> tuple[Integers, int]:
    """Return `steps * scale` in fixed point, and the largest step count that does not overflow."""
    fraction_bits = 31 - integer_bits
    rescale = create_rescale(min(scale * 2**fraction_bits, MAX_Q0))
    radius = int(((1 << integer_bits) - 1) * 2.0 ** (fraction_bits - int(rescale.shift[0])))
    return rescale(np.clip(steps, -radius, radius)), radius


def build_logistic_table(scale: float, zero_point: int) -> Integers:
    """Return the logistic function's output for each input from -128 to 127."""
    steps = np.arange(-128, 128) - zero_point
    x, radius = _scale_steps(steps, scale, integer_bits=4)
    sigmoid = _compute_shifted_reciprocal(_compute_exp(-np.abs(x), integer_bits=4))
    curve = np.select([steps > 0, steps < 0], [sigmoid, MAX_Q0 - sigmoid], _to_fixed_point(1 / 2))
    table = np.minimum(shift_right(curve, 23) - 128, 127)
    return np.select([steps <= -radius, steps >= radius], [-128, 127], table)


def build_tanh_table(scale: float, zero_point: int) -> Integers:
    """Return tanh(x) = 2 / (1 + exp(-2x)) - 1 for each input from -128 to 127."""
    steps = np.arange(-128, 128) - zero_point
    x, radius = _scale_steps(steps, scale, integer_bits=4)
    exponential = _compute_exp(-np.abs(x), integer_bits=5)  # the same word is 2x in Q5
    curve = np.sign(steps) * (2 * _compute_shifted_reciprocal(exponential) - 2**31)
    table = np.minimum(shift_right(curve, 24), 127)
    return np.select([steps <= -radius, steps >= radius], [-128, 127], table)


def build_softmax_table(scale: float) -> Integers:
    """Return exp(-i * scale) in Q0 for each distance i, 0 to 255, below the largest logit."""
    steps = np.arange(256)
    x, radius = _scale_steps(-steps, scale, integer_bits=5)
    return np.where(steps <= radius, _compute_exp(x, integer_bits=5), 0)


def compute_int8_softmax(logits: Integers, table: Integers) -> Integers:
    exponential = table[logits.max(axis=-1, keepdims=True) - logits]
    total = shift_right(exponential, 12).sum(axis=-1, keepdims=True)  # Q12, and at least 1
    bits = np.frexp(total)[1].astype(np.int64)
    reciprocal = _compute_shifted_reciprocal((total << 32 >> bits) - 2**31)
    return np.minimum(shift_right(multiply_high(reciprocal, exponential), bits + 3) - 128, 127)
