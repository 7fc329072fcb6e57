"""The Sobol sequence in Gray-code order, with the direction numbers of Joe and Kuo (2008).

The table has one column per dimension. Its rows are zero, the 64 direction numbers, and the digital
shift.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from isorand._core.dsl import U32, U64, Value, Variable, constant, emit_loop, where
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.values import count_trailing_zeros
from isorand._core.dsl.vectors import extract_lane
from isorand._core.engines.point_sequence import PointSequence, TableReader
from isorand._core.tables import load_table

MAX_DIMENSIONS = 21201
TABLE_ROW_COUNT = 66
_MAX_DEGREE = 18  # of the primitive polynomials


@lru_cache(maxsize=8)
def build_unscrambled_table(dimension_count: int) -> np.ndarray:
    """Return the read-only table of the first `dimension_count` dimensions."""
    polynomials, *initial_numbers = load_table("joe_kuo", _MAX_DEGREE + 1)[:, :dimension_count]
    degrees, columns = np.frexp(polynomials)[1] - 1, np.arange(dimension_count)
    lags = np.arange(1, _MAX_DEGREE + 1)[:, None]
    taps = ((lags <= degrees) & (polynomials >> abs(degrees - lags))).astype(np.uint64)
    table = np.zeros((TABLE_ROW_COUNT, dimension_count), np.uint64)
    for k in range(1, 65):
        previous_rows = table[max(k - _MAX_DEGREE, 0) : k][::-1]
        oldest_term = table[np.maximum(k - degrees, 0), columns] >> degrees.astype(np.uint64)
        table[k] = np.bitwise_xor.reduce(previous_rows * taps[:k]) ^ oldest_term
        if k <= _MAX_DEGREE:
            np.copyto(
                table[k], initial_numbers[k - 1].astype(np.uint64) << 64 - k, where=k <= degrees
            )
        # The first dimension is the van der Corput sequence.
        table[k, :1] = 1 << 64 - k
    table.flags.writeable = False
    return table


def build_scrambled_table(words: np.ndarray) -> np.ndarray:
    """Build a table with Matousek's linear scramble and a digital shift.

    `words` holds 65 random uint64 values for each dimension.
    """
    unscrambled = build_unscrambled_table(len(words))
    table = np.zeros_like(unscrambled)
    for digit in range(64):
        bit = 1 << 63 - digit
        # Direction number k has no nonzero digits after its k-th.
        rows = slice(digit + 1, -1)
        table[rows] ^= (unscrambled[rows] >> 63 - digit & 1) * (words[:, digit] & bit - 1 | bit)
    table[-1] = words[:, 64]
    return table


class Sobol64Sequence(PointSequence):
    """The 64-bit Sobol sequence. Its state is the coordinate and `index >> log2_stride`."""

    table_type = U64
    has_low_register_pressure = True

    def initialize_state(self, index: Value, read_table: TableReader) -> Sequence[Value]:
        x, gray_code = (
            Variable.from_value(read_table(TABLE_ROW_COUNT - 1), index.lane_count),
            Variable.from_value(index ^ index >> 1),
        )
        row = Variable.from_value(constant(1, U64))
        with emit_loop() as exit_loop_unless:
            exit_loop_unless(reduce_any(gray_code.get_value() != 0))
            x.set_value(
                x.get_value()
                ^ where(
                    gray_code.get_value().convert_to(self.table_type) & 1 != 0,
                    read_table(row.get_value()),
                    0,
                )
            )
            gray_code.set_value(gray_code.get_value() >> 1)
            row.set_value(row.get_value() + 1)
        return x.get_value(), extract_lane(index, 0) >> self.log2_stride

    def advance_state(
        self, state: Sequence[Value], read_table: TableReader
    ) -> tuple[Sequence[Value], Value]:
        # Adding 2^log2_stride to the index flips two bits of its Gray code: bit log2_stride - 1,
        # and the bit at which the carry stops.
        x, step_index = state
        carry_row = self.log2_stride + count_trailing_zeros(~step_index | 1 << 63) + 1
        return (x ^ read_table(self.log2_stride) ^ read_table(carry_row), step_index + 1), x


class Sobol32Sequence(Sobol64Sequence):
    """The 32-bit Sobol sequence, which uses the high words of the 64-bit table."""

    table_type = U32
