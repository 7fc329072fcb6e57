"""Functions of signed integers. As in NumPy, overflow wraps and division by 0 gives 0."""

from isorand._core.dsl import Value, where
from isorand._core.dsl.control import iterate_masked
from isorand._core.dsl.values import get_constant_number
from isorand._core.math.ufuncs.power import multiply_repeatedly


def absolute(x: Value) -> Value:
    return where(x < 0, -x, x)


def sign(x: Value) -> Value:
    return (x > 0).convert_to(x.type) - (x < 0).convert_to(x.type)


def _divide_truncating(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the quotient rounded toward 0 and its remainder, or zeros if `b` is 0."""
    dividend, divisor = (absolute(x).bitcast_to(x.type.unsigned) for x in (a, b))
    magnitude = (dividend // divisor).bitcast_to(a.type)
    quotient = where((a ^ b) < 0, -magnitude, magnitude)
    return where(b == 0, 0, quotient), where(b == 0, 0, a - quotient * b)


def _divide_flooring(a: Value, b: Value) -> tuple[Value, Value]:
    """Return Python's `divmod(a, b)`, or zeros if `b` is 0."""
    quotient, residue = _divide_truncating(a, b)
    is_rounded_up = (residue != 0) & ((residue ^ b) < 0)
    return where(is_rounded_up, quotient - 1, quotient), where(is_rounded_up, residue + b, residue)


def floor_divide(a: Value, b: Value) -> Value:
    return _divide_flooring(a, b)[0]


def remainder(a: Value, b: Value) -> Value:
    return _divide_flooring(a, b)[1]


def fmod(a: Value, b: Value) -> Value:
    return _divide_truncating(a, b)[1]


def reciprocal(x: Value) -> Value:
    """Return 1 / x rounded toward 0, or 0 if `x` is 0."""
    return where(absolute(x) == 1, x, 0)


def power(base: Value, exponent: Value) -> Value:
    """Return `base ** exponent`. The result for a negative `exponent` is unspecified."""
    if (number := get_constant_number(exponent)) is not None and number >= 0:
        return multiply_repeatedly(base, int(number))

    def process_bit(result: Value, square: Value, bits: Value) -> tuple[tuple[Value, ...], Value]:
        return (where(bits & 1 != 0, result * square, result), square * square, bits >> 1), bits > 1

    return iterate_masked(
        process_bit,
        base.make_constant(1),
        base,
        exponent.bitcast_to(exponent.type.unsigned),
    )[0]


def _is_valid_shift(count: Value) -> Value:
    return count.bitcast_to(count.type.unsigned) < count.type.bits


def shift_left(x: Value, count: Value) -> Value:
    """Return `x << count`, or 0 if `count` is negative or at least the bit width."""
    return where(_is_valid_shift(count), x << count, 0)


def shift_right(x: Value, count: Value) -> Value:
    """Return `x >> count`. A `count` that is negative or at least the bit width gives 0 or -1."""
    return x >> where(_is_valid_shift(count), count, x.type.bits - 1)
