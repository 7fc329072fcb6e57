"""Latin hypercube designs in which each point is computed independently of the others.

Each dimension permutes its strata with a keyed Feistel network on pairs of digits (Black and
Rogaway, 2002), followed by a uniform rotation that makes each point's stratum exactly uniform. The
table has a single row, which holds the dimension indices.
"""

from collections.abc import Sequence

from isorand._core.dsl import (
    F64,
    I32,
    I64,
    U32,
    U64,
    Value,
    fma,
    maximum,
    minimum,
    multiply_wide,
    sqrt,
    where,
)
from isorand._core.dsl.control import iterate_masked
from isorand._core.dsl.vectors import join_words
from isorand._core.engines.philox_simd import compute_blocks
from isorand._core.engines.point_sequence import PointSequence, TableReader
from isorand._core.engines.uniform_conversion import convert_to_open_uniform
from isorand._core.math.casts import convert_integral_float, floor

MAX_POINTS = 2**40
CENTERED_MARGIN = -1
# A Feistel network with a smaller radix would need more rounds.
_MIN_RADIX = 16
_JITTER_DOMAIN, _KEY_DOMAIN = 0, 1
# The multipliers of the Feistel round function (xxHash's and MurmurHash3's).
_HASH_MULTIPLIER_A, _HASH_MULTIPLIER_B = 0x9E3779B1, 0x85EBCA6B
_GOLDEN_RATIO_32 = 0x9E3779B9
# The bits of the float64 2^52, whose ulp is 1.
_TWO_POW_52_BITS = 0x433 << 52


def _divide_with_remainder(dividend: Value, divisor: Value) -> tuple[Value, Value]:
    """Return the quotient and remainder of two integer-valued floats."""
    quotient = floor(dividend / divisor)
    return quotient, fma(-quotient, divisor, dividend)


def _permute_index(index: Value, n: Value, keys: Sequence[Value]) -> Value:
    """Apply the permutation of [0, n) that eight U32 `keys` select to the float64 `index`.

    The first six keys are the Feistel round keys, and the last two select the rotation.
    """
    radix = maximum(floor(sqrt(n - 1)) + 1, _MIN_RADIX)
    modulus = convert_integral_float(radix, U32)

    def encrypt_digits(x: Value, left: Value, right: Value) -> tuple[tuple[Value, ...], Value]:
        for key in keys[:6]:
            hashed = (right ^ key) * _HASH_MULTIPLIER_A
            total = left + multiply_wide((hashed ^ hashed >> 15) * _HASH_MULTIPLIER_B, modulus)[0]
            left, right = right, minimum(total, total - modulus)
        x = fma(left.bitcast_to(I32).convert_to(F64), radix, right.bitcast_to(I32).convert_to(F64))
        # Cycle walking: encrypt again until the result is below n.
        return (x, left, right), x >= n

    digits = (
        convert_integral_float(digit, U32)
        for digit in _divide_with_remainder(minimum(index, n - 1), radix)
    )
    rotation = multiply_wide(join_words(*keys[6:]), convert_integral_float(n, U64))[0]
    rotated = (
        iterate_masked(encrypt_digits, index, *digits)[0]
        + (rotation | _TWO_POW_52_BITS).bitcast_to(F64)
        - 2**52
    )
    return where(rotated < n, rotated, rotated - n)


class LatinHypercubeSequence(PointSequence):
    """A Latin hypercube of n points.

    Its `parameters` are n and `margin`: the fraction at the start of each stratum that no point
    falls in, or CENTERED_MARGIN to put each point at the center of its stratum.
    """

    table_type = U64

    def _compute_block(self, index: Value, dimension: Value, domain: int) -> list[Value]:
        key, c3 = self.stream
        return compute_blocks([index, index >> 32 | domain << 16, dimension, c3, key, key >> 32])

    def initialize_state(self, index: Value, read_table: TableReader) -> Sequence[Value]:
        first, second = (
            self._compute_block(index * 0 + i, read_table(0), _KEY_DOMAIN) for i in range(2)
        )
        return minimum(index, MAX_POINTS).bitcast_to(I64).convert_to(F64), *first, *second

    def compute_stratum(self, index: Value, dimension: Value, keys: Sequence[Value]) -> Value:
        """Return the index in [0, n) of the stratum of point `index` in `dimension`."""
        return _permute_index(index, self.parameters[0], keys)

    def advance_state(
        self, state: Sequence[Value], read_table: TableReader
    ) -> tuple[Sequence[Value], Value]:
        (index, *keys), (n, margin) = state, self.parameters
        high, low, *_ = self._compute_block(
            convert_integral_float(index, U64), read_table(0), _JITTER_DOMAIN
        )
        # Exceeds the rounding error of the sum and the quotient below, in strata.
        rounding_margin = n * 2**-50
        jitter = minimum(
            maximum(convert_to_open_uniform(join_words(high, low)), margin + rounding_margin),
            1 - rounding_margin,
        )
        jitter = where(margin == CENTERED_MARGIN, 0.5, jitter)
        x = (self.compute_stratum(index, read_table(0), keys) + jitter) / n
        return (index + (1 << self.log2_stride).convert_to(F64), *keys), x


class OrthogonalLatinHypercubeSequence(LatinHypercubeSequence):
    """An orthogonal-array-based Latin hypercube of n = p^2 points (Tang, JASA 88, 1993).

    Its projection onto any two dimensions also has one point in each cell of a p by p grid.
    """

    def compute_stratum(self, index: Value, dimension: Value, keys: Sequence[Value]) -> Value:
        p, j = sqrt(self.parameters[0]), dimension.convert_to(I32).convert_to(F64)
        row, column = _divide_with_remainder(index, p)
        level = where(j == p, column, _divide_with_remainder(fma(j, column, row), p)[1])
        tweak = convert_integral_float(level + 1, U32) * _GOLDEN_RATIO_32
        offset_in_level = _permute_index(
            where(j == p, row, column), p, [key + tweak for key in keys[::-1]]
        )
        return fma(_permute_index(level, p, keys), p, offset_in_level)
