"""The kernels of XORWOW, MRG32k3a and Philox, whose subsequences are interleaved in the output.

A state buffer holds word 0 of every subsequence's state, then word 1, and so on.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from isorand._core.dsl import F64, U32, U64, Value, Variable, constant, emit_if, where
from isorand._core.dsl.memory import load_value, store_value
from isorand._core.dsl.vectors import extract_lane, make_constant_vector, shuffle_lanes
from isorand._core.dtypes import DType
from isorand._core.engines.jump_ahead import JumpableEngine
from isorand._core.kernels.argument_block import ArrayAccess
from isorand._core.kernels.array_access import ArrayArgument
from isorand._core.kernels.columns import ColumnGrid, ColumnKernel, ColumnTile
from isorand._core.kernels.tracing import KernelContext
from isorand._core.operations.curand.conversions import (
    NORMAL_METHODS,
    convert_subsequence_words,
    count_words_per_element,
)

CPU_LANE_COUNT = 16


class InterleaveUnit(NamedTuple):
    """The consecutive elements that one subsequence writes before the next one does."""

    element_count: int
    step_count: int
    is_paired: bool  # whether adjacent elements share their words


@cache
def get_interleave_unit(engine: JumpableEngine, method: str, dtype: DType) -> InterleaveUnit:
    is_paired = method in NORMAL_METHODS
    element_count = max(engine.words_per_step, 1 + is_paired)
    word_count = element_count * count_words_per_element(engine, dtype)
    return InterleaveUnit(element_count, word_count // engine.words_per_step, is_paired)


class DrawArguments(NamedTuple):
    """Two F64 parameters follow these words."""

    source: Any  # the address of the state buffer
    target: Any  # equals `source`, unless there are several segments
    first_subsequence: Any  # that of column 0


class JumpArguments(NamedTuple):
    """The seed's state follows. Work items are subsequences, from a multiple of CPU_LANE_COUNT."""

    states: Any  # the address of the new states
    source: Any  # that of the old states, which may be the same
    subsequence_count: Any
    start: Any  # the range of subsequences to advance
    stop: Any
    step_count: Any
    step_table: Any  # the address of additional steps for each subsequence, or 0
    starts_from_seed: Any  # whether to ignore the content of `source`


def _get_lane_count(context: KernelContext) -> int:
    return CPU_LANE_COUNT if context.target.thread_count == 1 else 1


def _list_word_addresses(
    engine: JumpableEngine, states: Value, subsequence_count: Value, subsequence: Value
) -> list[Value]:
    word_indices = range(engine.state_word_count)
    return [states + (subsequence_count * i + subsequence) * 4 for i in word_indices]


def jump_subsequences(context: KernelContext, engine: JumpableEngine) -> None:
    arguments, lane_count = context.reader.read_fields(JumpArguments), _get_lane_count(context)
    seed_state = [
        context.reader.read_word().convert_to(U32) for _ in range(engine.state_word_count)
    ]
    with context.iterate_items(lane_count) as item:
        first = (arguments.start & -CPU_LANE_COUNT) + item
        indices = first + make_constant_vector(range(lane_count), U64)
        addresses, source_addresses = (
            _list_word_addresses(engine, states, arguments.subsequence_count, first)
            for states in (arguments.states, arguments.source)
        )
        is_selected = (indices >= arguments.start) & (indices < arguments.stop)
        starts_from_seed = arguments.starts_from_seed != 0
        step_count = Variable.from_value(arguments.step_count, lane_count)
        with emit_if(arguments.step_table != 0):
            step_count.set_value(
                step_count.get_value()
                + load_value(arguments.step_table + 8 * first, U64, lane_count, align=8)
            )
        old_state = [load_value(x, U32, lane_count, align=4) for x in source_addresses]
        state: Sequence[Value] = [
            where(starts_from_seed, *pair) for pair in zip(seed_state, old_state, strict=True)
        ]
        state = engine.skip_ahead(state, where(starts_from_seed, indices, 0), engine.log2_spacing)
        new_state = engine.skip_ahead(state, step_count.get_value())
        for address, new_word, old_word in zip(addresses, new_state, old_state, strict=True):
            store_value(address, where(is_selected, new_word, old_word), align=4)


class _SubsequenceGenerator:
    """The `ColumnGenerator` of a `JumpableEngine`."""

    def __init__(
        self,
        context: KernelContext,
        grid: ColumnGrid,
        engine: JumpableEngine,
        subsequence_count: int,
        method: str,
        dtype: DType,
    ) -> None:
        self._grid, self._seed = grid, context.header.key
        self._arguments = context.reader.read_fields(DrawArguments)
        self._parameters = [context.reader.read_word().bitcast_to(F64) for _ in range(2)]
        self._engine, self._method, self._dtype = engine, method, dtype
        self._subsequence_count = constant(subsequence_count, U64)
        self._unit = get_interleave_unit(engine, method, dtype)
        self._lane_count = _get_lane_count(context)
        self.column_count = self._lane_count * self._unit.element_count
        self.conversion_rows = (
            8 // self.column_count if self._unit.is_paired and self._lane_count == 1 else 1
        )
        self.unroll_count = self.conversion_rows if self._unit.is_paired else engine.rotation_period

    def _list_addresses(self, states: Value, column: Value) -> list[Value]:
        subsequence_count = self._subsequence_count
        index = self._arguments.first_subsequence + column // self._unit.element_count
        subsequence = where(index < subsequence_count, index, index - subsequence_count)
        return _list_word_addresses(self._engine, states, subsequence_count, subsequence)

    def initialize_state(self, tile: ColumnTile, column: Value) -> Sequence[Value]:
        addresses = self._list_addresses(self._arguments.source, column)
        state = [load_value(address, U32, self._lane_count, align=4) for address in addresses]
        unit_stops = column + make_constant_vector(
            range(self._unit.element_count, self.column_count + 1, self._unit.element_count), U64
        )
        # An earlier draw generated row 0 of the subsequences that precede the first element.
        is_ahead = (unit_stops <= self._grid.skipped_columns) & (tile.row > 0)
        row_count = tile.row - is_ahead.convert_to(U64)
        return self._engine.skip_ahead(state, row_count * self._unit.step_count)

    def advance_state(
        self, state: Sequence[Value], valid: Value | None
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        next_state, words, unit_size = state, [], self._unit.element_count
        for _ in range(self._unit.step_count):
            next_state, step_words = self._engine.advance_state(next_state, self._seed)
            words += step_words
        if valid is not None:  # a state advances only if its unit's last element is written
            last_columns = range(unit_size - 1, self.column_count, unit_size)
            is_complete = (
                extract_lane(valid, last_columns[0])
                if self._lane_count == 1
                else shuffle_lanes(last_columns, valid)
            )
            next_state = [where(is_complete, *pair) for pair in zip(next_state, state, strict=True)]
        return next_state, words

    def convert_words(self, words: Sequence[Value]) -> Value:
        return convert_subsequence_words(
            self._engine, self._method, self._dtype, words, self._parameters
        )

    def finalize_state(self, tile: ColumnTile, column: Value, state: Sequence[Value]) -> None:
        with emit_if(tile.is_last):
            addresses = self._list_addresses(self._arguments.target, column)
            for address, word in zip(addresses, state, strict=True):
                store_value(address, word, align=4)


def generate_elements(
    context: KernelContext,
    engine: JumpableEngine,
    subsequence_count: int,
    method: str,
    access: ArrayAccess,
) -> None:
    out = ArrayArgument(context.reader, access, context.target)
    # A constant pitch lets adjacent rows share one address register.
    pitch = subsequence_count * get_interleave_unit(engine, method, access.dtype).element_count
    grid = context.reader.read_fields(ColumnGrid)._replace(pitch=constant(pitch, U64))
    generator = _SubsequenceGenerator(
        context, grid, engine, subsequence_count, method, access.dtype
    )
    ColumnKernel(context, out, grid, generator).emit_kernel()
