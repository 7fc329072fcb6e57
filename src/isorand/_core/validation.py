"""Validation and conversion of scalar and shape arguments."""

import operator
import reprlib
from collections.abc import Iterable
from decimal import Decimal
from itertools import islice
from math import prod
from numbers import Number, Rational
from typing import Any

import numpy as np

from isorand._core.symbolic.integers import is_symbolic

MAX_NDIM = 64  # as in NumPy
MAX_ELEMENT_COUNT = 2**60  # exclusive; keeps the byte count of 8-byte elements below 2**63
MAX_INTEGER_BITS = 2**16  # NumPy's time to hash a seed is quadratic in its bit length
_MAX_PRINTED_BITS = 256


class _BoundedRepr(reprlib.Repr):
    def repr_int(self, value: int, level: int) -> str:
        if value.bit_length() <= _MAX_PRINTED_BITS:
            return repr(value)
        return f"{'a negative' if value < 0 else 'an'} integer of {value.bit_length()} bits"


def format_value(value: object) -> str:
    """Return a short `repr` for an error message. Python refuses to print very large integers."""
    formatter = _BoundedRepr()
    formatter.maxstring = formatter.maxother = 80
    formatter.maxlevel = 3
    return formatter.repr(value)


def _convert_to_integer(value: object, name: str) -> int:
    """Convert a number whose type has no `__index__`, such as 1e6, if it equals an integer."""
    if isinstance(value, complex) or not isinstance(value, Number):
        raise TypeError(f"{name} must be an integer; got {format_value(value)}") from None
    real: Any = value
    if isinstance(real, Decimal):
        is_finite = real.is_finite()
        if is_finite and real and real.adjusted() > MAX_INTEGER_BITS:  # `int` would take minutes
            limit = f"at most {MAX_INTEGER_BITS} bits"
            raise ValueError(f"{name} must have {limit}; got {real:.3e}") from None
    else:
        is_finite = real == real and abs(real) != float("inf")
    if not is_finite or real != int(real):
        text = format_value(value) if isinstance(value, Rational) else f"{value!s:.80}"
        raise ValueError(f"{name} must be an integer; got {text}") from None
    return int(real)


def validate_integer(
    value: Any, argument_name: str, min_value: int | None = None, max_value: int | None = None
) -> int:
    """Return `value` as an integer in [`min_value`, `max_value`] and within `MAX_INTEGER_BITS`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = value if is_symbolic(value) else _convert_to_integer(value, argument_name)
    if min_value is not None and number < min_value:
        raise ValueError(
            f"{argument_name} must be at least {min_value}; got {format_value(number)}"
        )
    if max_value is not None and number > max_value:
        raise ValueError(f"{argument_name} must be at most {max_value}; got {format_value(number)}")
    if number.bit_length() > MAX_INTEGER_BITS:
        limit = f"at most {MAX_INTEGER_BITS} bits"
        raise ValueError(f"{argument_name} must have {limit}; got {format_value(number)}")
    return number


def validate_seed(seed: object, max_value: int | None = None) -> int:
    if isinstance(seed, float | np.floating) and float(seed) > 2**53:
        raise ValueError(f"seed {seed} is a float too large to be exact; give an integer")
    return validate_integer(seed, "seed", 0, max_value)


def normalize_axis(axis: object, ndim: int) -> int:
    """Return `axis` in [0, `ndim`), or raise NumPy's `AxisError`."""
    index = validate_integer(axis, "axis", -(2**63), 2**63 - 1)
    if not -ndim <= index < ndim:
        raise np.exceptions.AxisError(index, ndim)
    return index % ndim


def validate_boolean(value: object, argument_name: str) -> bool:
    """Accept only values equal to True or False, and reject other truthy ones such as "no"."""
    is_scalar = not isinstance(value, str) and getattr(value, "ndim", 0) == 0
    if not is_scalar or value not in (True, False):
        raise TypeError(f"{argument_name} must be True or False; got {format_value(value)}")
    return bool(value)


def validate_choice(value: object, argument_name: str, choices: tuple[str, ...]) -> str:
    name = "" if isinstance(value, int | list | tuple) else str(value).strip().lower()
    if name not in choices:
        allowed = ", ".join(map(repr, choices))
        raise ValueError(f"{argument_name} must be one of {allowed}; got {format_value(value)}")
    return name


def validate_element_count(shape: tuple[int, ...]) -> None:
    if prod(filter(None, shape)) >= MAX_ELEMENT_COUNT:
        raise ValueError(f"size {shape} is too large for any memory")


def validate_shape(size: Any) -> tuple[int, ...]:
    if type(size) is int and 0 <= size < MAX_ELEMENT_COUNT:
        return (size,)
    is_sequence = (
        isinstance(size, Iterable) and not isinstance(size, str) and getattr(size, "ndim", 1) > 0
    )
    lengths = (
        tuple(islice(size, MAX_NDIM + 1)) if is_sequence else (size,)
    )  # `size` may be infinite
    if len(lengths) > MAX_NDIM:
        raise ValueError(f"size must have at most {MAX_NDIM} axes; got more")
    shape = tuple(validate_integer(length, "size", 0) for length in lengths)
    if shape and max(shape).bit_length() > _MAX_PRINTED_BITS:  # later errors print the shape
        raise ValueError(f"size is too large for any memory; got {format_value(max(shape))}")
    return shape
