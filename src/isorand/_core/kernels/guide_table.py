"""Guide tables for the CDF of a discrete distribution with scalar parameters.

Each worker builds its own tables if it has enough work items. They are only an optimization: a
random word close to a CDF value is reported as ambiguous and falls back to the regular sampler, so
results do not depend on whether the tables exist.
"""

from isorand._core.distributions.discrete.distribution import DiscreteDistribution
from isorand._core.dsl import (
    F64,
    I32,
    U8,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_loop,
    emit_range_loop,
    fma,
    get_current_trace,
    maximum,
    minimum,
    sqrt,
    where,
)
from isorand._core.dsl.values import bit_length
from isorand._core.kernels.target import KernelTarget, ThreadBlock
from isorand._core.math.casts import convert_integral_float, floor
from isorand._core.math.exponential import exp

_CELL_BITS = 14
# A cell holds either the sample minus the table's first value, or this marker.
_AMBIGUOUS = 255
# The range from 6.5 standard deviations below the mean to 4.7 above must fit in a byte.
_MAX_VARIANCE = 512
# With fewer work items, the tables cost more than they save.
_MIN_WORK_ITEMS = 2**14
# In units of 2^-32. It exceeds the CDF's rounding error and the mass below the first value.
_CDF_MARGIN = 4
_FILL_LANE_COUNT = 32
# Up to this many entries, each has so many cells that the whole block should fill them.
_MAX_BLOCKWISE_ENTRIES = 24


class GuideTable:
    """A worker's CDF table, and its cells, which the leading bits of a random word index."""

    def __init__(
        self,
        target: KernelTarget,
        distribution: DiscreteDistribution,
        item_count: Value,
        swizzle: bool = False,
    ) -> None:
        """Emit code that builds the tables if `is_built` is true at run time.

        Set `swizzle` if the words of adjacent GPU threads differ only in their high bits. Their
        cells would otherwise all lie in one bank of shared memory.
        """
        self._swizzle, self._target, block = swizzle, target, target.create_thread_block()
        self.is_built = (item_count >= _MIN_WORK_ITEMS) & (distribution.variance <= _MAX_VARIANCE)
        self._cells = block.allocate_buffer("guide_cells", U8, 2**_CELL_BITS)
        self._cdf = block.allocate_buffer("guide_steps", U32, _AMBIGUOUS + 1)
        standard_deviation = sqrt(distribution.variance)
        first_value = floor(maximum(fma(standard_deviation, -6.5, distribution.mean), 0))
        last_value = minimum(
            minimum(
                floor(fma(standard_deviation, 6, distribution.mean + 8)),
                first_value + _AMBIGUOUS - 1,
            ),
            distribution.max_count,
        )
        self._first_value = convert_integral_float(first_value, U32)
        self._length = convert_integral_float(last_value - first_value + 1, U32)
        with emit_if(self.is_built):
            self._build_tables(block, distribution, first_value)

    def _build_tables(
        self, block: ThreadBlock, distribution: DiscreteDistribution, first_value: Value
    ) -> None:
        masses = block.allocate_buffer("guide_masses", U64, _AMBIGUOUS)
        zero = constant(0, U32)
        get_current_trace().is_outlining = True
        with block.distribute_range(zero, self._length, 8) as (start, indices):
            k = first_value + indices.bitcast_to(I32).convert_to(F64)
            masses.store_value(
                start,
                convert_integral_float(
                    exp(distribution.log_pmf(k, k - distribution.mean)) * 2**50, U64
                ),
            )
        get_current_trace().is_outlining = False
        self._target.synchronize_block()
        with emit_if(block.is_first_thread()):
            total = Variable.from_value(constant(0, U64))
            with emit_range_loop(zero, self._length) as entry:
                total.set_value(total.get_value() + masses.load_value(entry))
                cdf_value = minimum(
                    maximum(total.get_value() >> 18, _CDF_MARGIN), 2**32 - 1 - _CDF_MARGIN
                )
                self._cdf.store_value(entry, cdf_value.convert_to(U32))
        self._target.synchronize_block()
        self._fill_cells(block)
        self._target.synchronize_block()

    def _fill_cells(self, block: ThreadBlock) -> None:
        """Fill the cells, with one thread group for each CDF entry.

        The group writes the entry's own cells, then the ambiguous cells around its CDF value.
        """
        target, last_entry = self._target, self._length - 1
        group_size = where(
            self._length > _MAX_BLOCKWISE_ENTRIES,
            last_entry.make_constant(target.warp_size),
            target.thread_count,
        )
        with emit_range_loop(
            target.get_thread_id() // group_size,
            self._length + 1,
            group_size.make_constant(target.thread_count) // group_size,
        ) as entry:
            previous_cdf, cdf_value = (
                self._cdf.load_value(minimum(i, last_entry)) for i in (entry - 1, entry)
            )
            start = where(entry == 0, 0, _get_cell_index(previous_cdf + _CDF_MARGIN) + 1)
            stop = where(
                entry > last_entry, 2**_CELL_BITS, _get_cell_index(cdf_value + _CDF_MARGIN) + 1
            )
            unambiguous_stop = _get_cell_index(cdf_value - _CDF_MARGIN)
            with block.distribute_range(start, stop, _FILL_LANE_COUNT, group_size) as (
                first,
                cells,
            ):
                entries = where(cells < unambiguous_stop, entry.convert_to(U8), _AMBIGUOUS)
                self._cells.store_value(self._swizzle_cell(first), entries, aligned=False)

    def _swizzle_cell(self, cell: Value) -> Value:
        return cell ^ cell >> 5 & 0x7C if self._swizzle else cell

    def lookup_cell(self, word: Value) -> tuple[Value, Value]:
        """Return the sample for the leading bits of `word`, and whether it is ambiguous."""
        entry = get_current_trace().target.gather_elements(
            self._cells, self._swizzle_cell(_get_cell_index(word))
        )
        return self._first_value + entry, entry == _AMBIGUOUS

    def search_cdf(self, word: Value) -> tuple[Value, Value]:
        """Return the sample by binary search for `word`, and whether it is (rarely) ambiguous."""
        lane_count, last_entry = word.lane_count, self._length - 1
        entry = Variable.from_value(constant(0, U32), lane_count)
        is_ambiguous = Variable.from_value(~self.is_built, lane_count)
        with emit_if(self.is_built):
            stride = Variable.from_value(1 << bit_length(self._length) - 1)
            with emit_loop() as exit_loop_unless:
                probe = entry.get_value() + stride.get_value()
                cdf_value = get_current_trace().target.gather_elements(
                    self._cdf, minimum(probe - 1, last_entry)
                )
                entry.set_value(where(word >= cdf_value, probe, entry.get_value()))
                # The search always probes both CDF values that are adjacent to `word`.
                is_ambiguous.set_value(
                    is_ambiguous.get_value() | (word - cdf_value + _CDF_MARGIN <= 2 * _CDF_MARGIN)
                )
                stride.set_value(stride.get_value() >> 1)
                exit_loop_unless(stride.get_value() > 0)
        value = self._first_value + entry.get_value()
        return value, is_ambiguous.get_value() | (entry.get_value() > last_entry) | (
            word <= 2 * _CDF_MARGIN
        )


def _get_cell_index(word: Value) -> Value:
    return word >> (32 - _CELL_BITS)
