"""The fitted coefficients that tools/fit.py writes to fitted.json, and polynomial evaluation."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from isorand._core.dsl import Operand, Value, fma, get_current_trace

# The longest chain of dependent FMAs that a CPU overlaps with another register's chain without a
# scheduling barrier.
_MAX_FMA_CHAIN_LENGTH = 4


@cache
def _load_coefficients() -> Any:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())


def get_coefficients(name: str) -> Any:
    return _load_coefficients()[name]


def evaluate_polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """Evaluate a polynomial at `x` by Horner's rule. `coefficients` are in ascending degree."""
    result = fma(coefficients[-1], x, coefficients[-2])
    for step, coefficient in enumerate(reversed(coefficients[:-2]), start=1):
        if step % _MAX_FMA_CHAIN_LENGTH == 0:
            result = get_current_trace().target.insert_scheduling_barrier(result)
        result = fma(result, x, coefficient)
    return result


def evaluate_odd_series(x: Value, coefficients: Sequence[Operand]) -> Value:
    """Return x + x^3 P(x^2), where P has `coefficients` in ascending degree."""
    square = x * x
    return fma(evaluate_polynomial(square, coefficients) * square, x, x)
