"""Histograms of counts or quantized weights, for the selection of a threshold."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from isorand._core.dsl import (
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_loop,
    emit_range_loop,
    minimum,
    where,
)
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.vectors import reduce_lanes
from isorand._core.kernels.thread_groups import LaneRange, ThreadGroup

BIN_BITS = 11
MAX_BIN_COUNT = 1 << BIN_BITS
_BATCH_SIZE = 256

# Maps entries to the arguments of `WeightHistogram.add_amounts`.
ComputeTerms = Callable[[LaneRange], tuple[Value, Value, Value]]


class BinSearchResult(NamedTuple):
    """The bin in which a histogram's prefix sums reach an amount. All values are U64."""

    shortfall: Value  # what the total lacks. Unless it is 0, the other values are undefined
    bin_index: Value
    bin_amount: Value
    remaining_amount: Value  # what the preceding bins lack


class WeightHistogram:
    """U64 bins in the shared memory of `group`. Every `bin_count` is a U32."""

    def __init__(self, group: ThreadGroup) -> None:
        self._group, self._rank = group, group.thread_rank.convert_to(U32)
        self.bins = group.block.allocate_buffer("bins", U64, MAX_BIN_COUNT)
        self._result = group.block.allocate_buffer("selected_bin", U64, 4)

    def clear_bins(self, bin_count: Value) -> None:
        """Store 0 in the bins that `find_bin` reads, and emit a barrier."""
        group = self._group
        lane_count = group.get_lane_count(1)
        step = group.size * lane_count
        with group.iterate_vectors(bin_count + step - 1 & -step, lane_count) as first:
            self.bins.store_value(first, constant(0, U64).broadcast_lanes(lane_count))
        group.synchronize_threads()

    def add_amounts(self, indices: Value, amounts: Value, mask: Value) -> None:
        """Add the lanes in `mask`."""
        self._group.block.add_atomically(self.bins, *self._mask_terms(indices, amounts, mask))

    def _mask_terms(self, indices: Value, amounts: Value, mask: Value) -> tuple[Value, Value]:
        """The lanes outside `mask` add 0 to scattered bins, which needs no branch."""
        spare_indices = self._rank if self._group.size > 1 else indices % MAX_BIN_COUNT
        return where(mask, indices, spare_indices), where(mask, amounts, 0)

    def add_range(self, start: Value, stop: Value, compute_terms: ComputeTerms) -> None:
        """Add the terms of the entries in `range(start, stop)`.

        A CPU computes a batch of them before it adds any. In one loop, its speed would depend on
        the stack's address, since the stores to the bins can delay the loads of spilled registers.
        """
        group, lane_count = self._group, self._group.get_lane_count(16)
        if group.size > 1:
            with group.iterate_range(start, stop, lane_count) as lane_range:
                self.add_amounts(*compute_terms(lane_range))
            return
        buffers = [Buffer.allocate_on_stack(type, _BATCH_SIZE) for type in (U32, U64)]
        with emit_range_loop(start, stop, _BATCH_SIZE) as first:
            count = minimum(stop - first, _BATCH_SIZE)
            with group.iterate_range(first, first + count, lane_count) as lane_range:
                terms = self._mask_terms(*compute_terms(lane_range))
                for buffer, values in zip(buffers, terms, strict=True):
                    buffer.store_value(lane_range.first - first, values)
            with emit_range_loop(constant(0, U64), count, lane_count) as index:
                for lane in range(lane_count):
                    term = (x.load_value(index + lane) for x in buffers)
                    group.block.add_atomically(self.bins, *term)

    def find_bin(
        self,
        bins: Buffer,
        bin_count: Value,
        get_amount: Callable[[Value], Value],
        gpu_lane_count: int = 1,
    ) -> BinSearchResult:
        """Search `bins` for `get_amount(total)`. Each thread sums some consecutive bins."""
        group, lane_count = self._group, self._group.get_lane_count(gpu_lane_count)
        step = group.size * lane_count
        segment_length = (bin_count + step - 1) // step * lane_count
        start, sums = self._rank * segment_length, Variable.from_value(constant(0, U64), lane_count)
        with emit_range_loop(start, start + segment_length, lane_count) as first:
            sums.set_value(sums.get_value() + bins.load_value(first, lane_count))
        segment_sum = reduce_lanes(sums.get_value(), operator.add)
        preceding_sum, total = group.scan_threads(segment_sum)
        amount = get_amount(total)
        with emit_if((preceding_sum < amount) & (amount - preceding_sum <= segment_sum)):
            index, remaining = map(Variable.from_value, (start, amount - preceding_sum))
            with emit_loop() as exit_loop_unless:
                bin_amount = bins.load_value(index.get_value())
                exit_loop_unless(bin_amount < remaining.get_value())
                remaining.set_value(remaining.get_value() - bin_amount)
                index.set_value(index.get_value() + 1)
            fields = index.get_value().convert_to(U64), bin_amount, remaining.get_value()
            for i, x in enumerate(fields):
                self._result.store_value(i, x)
        group.synchronize_threads()
        shortfall = amount - minimum(total, amount)
        return BinSearchResult(shortfall, *(self._result.load_value(i) for i in range(3)))
