"""Converting a row of weights to integers, whose sums do not depend on order.

Each chunk of a row is scaled to its own maximum, so that one pass over the row suffices, and is
rounded to 2^-52 of that maximum. The chunk sums are then rescaled to the row's maximum, such that
their total fits in 63 bits.
"""

import math
import operator
from typing import NamedTuple

from isorand._core.dsl import F64, I64, U64, Value, Variable, constant, fma, maximum, minimum, where
from isorand._core.dsl.values import bit_length
from isorand._core.dtypes import FLOAT64, UINT64
from isorand._core.kernels.rows import Row, RowsArgument
from isorand._core.kernels.target import WARP_SIZE
from isorand._core.kernels.thread_groups import LaneRange, PrefixScan, ThreadGroup

CHUNK_SIZE = 1024


class RowWeights:
    """The weights of one row in the compute type. An invalid entry loads as +inf."""

    def __init__(self, entries: RowsArgument, length: Value, row: Value) -> None:
        self._row, self.length, self.dtype = entries[row], length, entries.dtype.compute_dtype

    def load_weights(self, lane_range: LaneRange) -> Value:
        """Load weights, with 0 in inactive lanes."""
        x = self._row.load_range(lane_range).convert_to(self.dtype.storage_type)
        return where(x >= 0, x, math.inf)

    def load_quantized_weights(self, lane_range: LaneRange, max_weight: Value) -> Value:
        """Load weights as U64 values, such that the F64 `max_weight` would be 2^52."""
        ratio_plus_one = fma(self.load_weights(lane_range).convert_to(F64), 1 / max_weight, 1)
        return ratio_plus_one.bitcast_to(U64) - (0x3FF << 52)


class ChunkSummary(NamedTuple):
    """The largest weight of a chunk, and the sum of its weights quantized to that maximum."""

    max_weight: Value  # clamped, as F64
    sum: Value


class RowChunks:
    """The chunks of one row. For each row, `summaries` holds all maxima and then all sums."""

    def __init__(
        self, group: ThreadGroup, weights: RowWeights, summaries: Value, row: Value
    ) -> None:
        self._group, self._weights = group, weights
        self.chunk_count = (weights.length + CHUNK_SIZE - 1) // CHUNK_SIZE
        self._maxima = Row(summaries + 16 * self.chunk_count * row, FLOAT64)
        self._sums = Row(self._maxima.get_address(self.chunk_count), UINT64)

    def get_bounds(self, chunk: Value) -> tuple[Value, Value]:
        return chunk * CHUNK_SIZE, minimum((chunk + 1) * CHUNK_SIZE, self._weights.length)

    def compute_summary(self, chunk: Value) -> ChunkSummary:
        group, weights = self._group, self._weights
        lane_count = group.get_lane_count(8 if group.size > 1 else 1, registers=2)
        # At least the smallest normal number, so that its reciprocal is finite.
        type = weights.dtype.storage_type
        running_max = Variable.from_value(
            constant(2.0 ** (1 - type.exponent_bias), type), lane_count
        )
        with group.iterate_range(*self.get_bounds(chunk), lane_count) as lane_range:
            running_max.set_value(
                maximum(weights.load_weights(lane_range), running_max.get_value())
            )
        max_weight = group.reduce_values(running_max.get_value(), maximum).convert_to(F64)
        total = Variable.from_value(constant(0, U64), lane_count)
        with group.iterate_range(*self.get_bounds(chunk), lane_count) as lane_range:
            total.set_value(
                total.get_value() + weights.load_quantized_weights(lane_range, max_weight)
            )
        return ChunkSummary(max_weight, group.reduce_values(total.get_value(), operator.add))

    def store_summary(self, chunk: Value, summary: ChunkSummary) -> None:
        self._maxima.set_element(chunk, summary.max_weight)
        self._sums.set_element(chunk, summary.sum)

    def load_summary(self, chunk: Value) -> ChunkSummary:
        return ChunkSummary(self._maxima.get_element(chunk), self._sums.get_element(chunk))

    def compute_scale(self, chunk_max: Value, max_weight: Value) -> Value:
        """Return the factor that converts a chunk's quantized weights to the row's scale."""
        headroom_scale = (0x3FF - bit_length(self.chunk_count - 1) << 52).bitcast_to(F64)
        return chunk_max / max_weight * headroom_scale

    def scan_chunks(self) -> tuple[Value, PrefixScan]:
        """Return the row's maximum and the scan of its chunk sums, from the stored summaries."""
        group = self._group
        lane_count = self._group.get_lane_count(4 if self._group.size > WARP_SIZE else 1)
        running_max = Variable.from_value(constant(-math.inf, F64), lane_count)
        with group.iterate_range(0, self.chunk_count, lane_count) as lane_range:
            running_max.set_value(
                maximum(self._maxima.load_range(lane_range, -math.inf), running_max.get_value())
            )
        max_weight = group.reduce_values(running_max.get_value(), maximum)

        def load_chunk_sums(lane_range: LaneRange) -> Value:
            return rescale_sums(
                self._sums.load_range(lane_range),
                self.compute_scale(self._maxima.load_range(lane_range, -math.inf), max_weight),
            )

        return max_weight, PrefixScan(
            group, constant(0, U64), self.chunk_count, load_chunk_sums, lane_count
        )

    def scan_entries(self, chunk: Value, chunk_max: Value, is_long: bool = False) -> PrefixScan:
        """Return the scan of the quantized weights in `chunk`."""
        lane_count = self._group.get_lane_count(8 if is_long else 4 if self._group.size > 1 else 1)
        return PrefixScan(
            self._group,
            *self.get_bounds(chunk),
            lambda lane_range: self._weights.load_quantized_weights(lane_range, chunk_max),
            lane_count,
        )

    def is_valid_distribution(self, max_weight: Value, total: Value, tolerance: Value) -> Value:
        """Return whether the row's weights are valid, and `total` is positive.

        If `tolerance` is nonzero, the weights must also sum to 1 within `tolerance`.
        """
        weight_sum = (
            total.bitcast_to(I64).convert_to(F64)
            * max_weight
            * (0x3FF - 52 + bit_length(self.chunk_count - 1) << 52).bitcast_to(F64)
        )
        sums_to_one = (tolerance == 0) | (abs(weight_sum - 1) <= tolerance)
        return (max_weight < math.inf) & (total != 0) & sums_to_one


def rescale_sums(sums: Value, scale: Value) -> Value:
    """Multiply the U64 `sums` by `scale`. It is monotonic, so zero weights stay zero."""
    return (sums.bitcast_to(I64).convert_to(F64) * scale).convert_to(I64).bitcast_to(U64)
