"""The Halton sequence: the radical inverse of the index, in one prime base per dimension.

Scrambling maps digit k to (a_k digit + c_k) mod base (Matousek, 1998), which makes each pair of
points as independent as full permutations would. The table has one column per dimension. Its rows
are the base, its reciprocal, the first point, and then a, c and the weight of each digit.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from isorand._core.dsl import (
    F64,
    I64,
    U64,
    Value,
    Variable,
    constant,
    emit_loop,
    fma,
    maximum,
    minimum,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.engines.point_sequence import PointSequence, TableReader
from isorand._core.math.casts import floor

MAX_DIMENSIONS = 100_000
# Below this index, multiplication by the base's reciprocal extracts every digit exactly.
MAX_POINTS = 2**50
DIGIT_COUNT = 54


def generate_primes(prime_count: int) -> np.ndarray:
    """Return the first `prime_count` primes."""
    bound = 16 + int(1.2 * prime_count * math.log(prime_count + 1) + 2 * prime_count)
    sieve = np.arange(bound) > 1
    for k in range(2, math.isqrt(bound) + 1):
        sieve[k * k :: k] = False
    return np.flatnonzero(sieve)[:prime_count]


def build_table(
    dimension_count: int, sample_integers: Callable[[np.ndarray], np.ndarray] | None
) -> np.ndarray:
    """Build the sequence's table, scrambled unless `sample_integers` is None.

    `sample_integers(bounds)` must return a uniform integer in [0, bound) for each of `bounds`.
    """
    bases = generate_primes(dimension_count)
    digits = np.ones((dimension_count, DIGIT_COUNT, 3))
    digits[..., 1] = 0
    if sample_integers:
        bounds = np.broadcast_to(bases[:, None, None] - [1, 0], (dimension_count, DIGIT_COUNT, 2))
        digits[..., :2] += sample_integers(bounds)
    first_point, weight = np.zeros(dimension_count), np.ones(dimension_count)
    for k in range(DIGIT_COUNT):
        # Repeated division reproduces SciPy's rounding.
        digits[:, k, 2] = weight = weight / bases
        first_point += digits[:, k, 1] * weight
    return np.vstack(
        [bases, 1 / bases, first_point, digits.reshape(dimension_count, 3 * DIGIT_COUNT).T]
    )


class HaltonSequence(PointSequence):
    table_type = F64

    def initialize_state(self, index: Value, read_table: TableReader) -> Sequence[Value]:
        # Clamp the index, because inactive lanes may hold any value.
        return (minimum(index, MAX_POINTS).bitcast_to(I64).convert_to(F64),)

    def advance_state(
        self, state: Sequence[Value], read_table: TableReader
    ) -> tuple[Sequence[Value], Value]:
        (index,), base, base_reciprocal = state, read_table(0), read_table(1)

        def divide_by_base(dividend: Value) -> tuple[Value, Value]:
            quotient = floor((dividend + 0.5) * base_reciprocal)
            return quotient, fma(-quotient, base, dividend)

        x, remaining_digits = (
            Variable.from_value(read_table(2), index.lane_count),
            Variable.from_value(index),
        )
        row = Variable.from_value(constant(3, U64))
        # A lane with no remaining digits adds exactly 0.
        with emit_loop() as exit_loop_unless:
            exit_loop_unless(reduce_any(remaining_digits.get_value() > 0))
            a, c, weight = (read_table(row.get_value() + i) for i in range(3))
            quotient, digit = divide_by_base(remaining_digits.get_value())
            x.set_value(x.get_value() + (divide_by_base(fma(a, digit, c))[1] - c) * weight)
            remaining_digits.set_value(quotient)
            row.set_value(row.get_value() + 3)
        return (index + (1 << self.log2_stride).convert_to(F64),), minimum(
            maximum(x.get_value(), 0), 1 - 2**-53
        )
