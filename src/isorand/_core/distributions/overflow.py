"""Constraints that keep the probability of a count overflowing its dtype at most 2**-64.

Array kernels evaluate them for each element, so each one is a polynomial inequality that implies
a tail bound. The same operations run on Python numbers and on SIMD lanes.
"""

from collections.abc import Callable
from typing import Any

from isorand._core.distributions.base import Constraint
from isorand._core.dsl import F64, I64, Value

TAIL_EXPONENT = 44.37  # exp(-44.37) < 2**-64
TAIL_Z_SCORE = 9.1  # a standard normal exceeds it with probability below 2**-64


def create_overflow_constraint(
    names: tuple[str, ...],
    predicate: Callable[..., Any],
    safe_max_count: float = float("inf"),
    dtype_text: str = "{dtype}",
) -> Constraint:
    """Return the constraint `predicate(max_count, *parameters)`, with every argument a float.

    `max_count` is the dtype's largest value. If it is at least `safe_max_count`, the distribution's
    other constraints already exclude overflow, and no code is emitted.
    """
    return Constraint(
        names,
        f"give counts that overflow {dtype_text} with probability at most 2**-64",
        lambda dtype, *values: (
            dtype.max_value >= safe_max_count
            or predicate(float(dtype.max_value), *map(_convert_to_float, values))
        ),
        suggests_dtype=True,
    )


def _convert_to_float(value: Any) -> Any:
    """Convert a parameter to float64. Other constraints reject integers outside int64."""
    if not isinstance(value, Value):
        return float(value)
    return value if value.type == F64 else value.convert_to(I64).convert_to(F64)
