"""The state of XORWOW, MRG32k3a and Philox: each subsequence's offset, and its engine state.

The offsets are authoritative. The engine states are a cache that saves jumping to those offsets, so
they are dropped after a failure, and when the device or the CUDA stream changes.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from isorand._core.arrays.conversion import HostSequence
from isorand._core.arrays.view import CPU
from isorand._core.dispatch.context import ExecutionContext
from isorand._core.dispatch.sequences import (
    DrawRequest,
    JaxStateBuffer,
    StateBuffer,
    allocate_state_buffer,
    create_eager_context,
    load_dispatcher,
)
from isorand._core.dtypes import UINT32
from isorand._core.engines.counter_layout import MAX_POSITION_COUNT
from isorand._core.engines.jump_ahead import JumpableEngine
from isorand._core.operations.curand.subsequence_kernels import (
    CPU_LANE_COUNT,
    InterleaveUnit,
    get_interleave_unit,
)
from isorand._core.operations.curand.subsequences import JumpOperation, SubsequenceOperation
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.serialization import parse_large_integer
from isorand._core.validation import validate_boolean, validate_integer
from isorand.curand._engine_state import Draw, EngineState
from isorand.curand.kinds import Kind
from isorand.typing import Array, Size

# For ranges of subsequences that need different jumps. With more, a table of steps is cheaper.
_MAX_JUMP_LAUNCHES = 3
_MAX_DISCARDED_WORDS = 16  # a unit has at most four steps of four words
_ResultT = TypeVar("_ResultT")


class SubsequenceOffsets:
    """Subsequence i is at `base_steps` plus `extra_steps[bound]` for each `bound` above i."""

    def __init__(self, subsequence_count: int) -> None:
        self.subsequence_count, self.base_steps = subsequence_count, 0
        self.extra_steps: dict[int, int] = {}
        # The original values of changed entries. `extra_steps` may be too long to copy.
        self.undo_log: dict[int, int] = {}

    def add_units(self, first_subsequence: int, unit_count: int, steps_per_unit: int) -> None:
        row_count, stop = divmod(first_subsequence + unit_count, self.subsequence_count)
        self.base_steps += row_count * steps_per_unit
        for bound, change in ((first_subsequence, -steps_per_unit), (stop, steps_per_unit)):
            self.undo_log.setdefault(bound, self.extra_steps.get(bound, 0))
            if (total := self.extra_steps.pop(bound, 0) + change) and bound:
                self.extra_steps[bound] = total

    def list_ranges(self) -> list[tuple[int, int, int]]:
        """Return (start, stop, steps) for each range of equal offsets, in descending order."""
        ranges, stop, steps = [], self.subsequence_count, self.base_steps
        for start in (*sorted(self.extra_steps, reverse=True), 0):
            ranges.append((start, stop, steps))
            stop, steps = start, steps + self.extra_steps.get(start, 0)
        return ranges


@dataclass(slots=True)
class _StateCache:
    ordering_key: Hashable
    current: StateBuffer
    spare: StateBuffer
    pending_steps: SubsequenceOffsets | None = None  # skipped, but not yet applied to `current`


class SubsequenceState(EngineState):
    """Draws of one `InterleaveUnit` only add to `_uncommitted_count`, which keeps them cheap."""

    def __init__(self, kind: Kind, engine: JumpableEngine, subsequence_count: int, seed: int):
        super().__init__(kind)
        self._engine, self._subsequence_count = engine, subsequence_count
        self._seed_words = engine.initialize_state(seed)
        self._cache: _StateCache | None = None
        self._unit = self._word_unit = get_interleave_unit(engine, "bits", UINT32)
        # Elements that were drawn, and that the following attributes do not include.
        self._uncommitted_count = 0
        self._offsets = SubsequenceOffsets(subsequence_count)
        self._column = 0  # of the next element, in a row of one unit of each subsequence
        self._committed_offset = 0

    def _count_words_per_element(self, unit: InterleaveUnit) -> int:
        return unit.step_count * self._engine.words_per_step // unit.element_count

    def _select_unit(self, request: DrawRequest) -> InterleaveUnit:
        if request.method.name == "poisson":  # it skips one word for each count
            return self._word_unit
        return get_interleave_unit(self._engine, request.method.name, request.dtype)

    def _count_discarded_elements(self, new_unit: InterleaveUnit) -> int:
        """Count the rest of a partial unit, whose words `new_unit` would use a second time."""
        old_unit = self._unit
        used_count = (self._column + self._uncommitted_count) % old_unit.element_count
        if not used_count or new_unit == old_unit:
            return 0
        differs_only_in_pairing = new_unit[:2] == old_unit[:2]
        return used_count % 2 if differs_only_in_pairing else old_unit.element_count - used_count

    def get_offset(self) -> int:
        words_per_element = self._count_words_per_element(self._unit)
        return self._committed_offset + self._uncommitted_count * words_per_element

    def compute_increment(self, request: DrawRequest) -> int:
        unit = self._select_unit(request)
        discarded = self._count_discarded_elements(unit) * self._count_words_per_element(self._unit)
        return discarded + request.element_count * self._count_words_per_element(unit)

    def _run_atomically(self, function: Callable[..., _ResultT], *arguments: object) -> _ResultT:
        """Return `function(*arguments)`, and restore the offsets if it raises."""
        offsets = self._offsets
        position = self._unit, self._uncommitted_count, self._column, self._committed_offset
        base_steps = offsets.base_steps
        undo_log = offsets.undo_log = {}
        try:
            return function(*arguments)
        except BaseException:
            self._unit, self._uncommitted_count, self._column, self._committed_offset = position
            self._cache, offsets.base_steps = None, base_steps
            restored = offsets.extra_steps | undo_log
            offsets.extra_steps = {bound: steps for bound, steps in restored.items() if steps}
            raise

    def _add_elements(self, element_count: int, is_skipped: bool) -> None:
        unit_size, step_count = self._unit.element_count, self._unit.step_count
        subsequence, used_count = divmod(self._column, unit_size)
        units = subsequence, (used_count + element_count) // unit_size, step_count
        self._offsets.add_units(*units)
        if is_skipped and (cache := self._cache):
            cache.pending_steps = cache.pending_steps or SubsequenceOffsets(self._subsequence_count)
            cache.pending_steps.add_units(*units)
        self._column = (self._column + element_count) % (self._subsequence_count * unit_size)
        self._committed_offset += element_count * self._count_words_per_element(self._unit)

    def _commit_elements(self) -> None:
        if self._uncommitted_count:
            self._add_elements(self._uncommitted_count, is_skipped=False)
            self._uncommitted_count = 0

    def _switch_unit(self, unit: InterleaveUnit) -> None:
        self._commit_elements()
        if discarded_count := self._count_discarded_elements(unit):
            self._add_elements(discarded_count, is_skipped=True)
        subsequence, used_count = divmod(self._column, self._unit.element_count)
        self._unit, self._column = unit, subsequence * unit.element_count + used_count

    def advance_offset(self, increment: int) -> None:
        def skip_words() -> None:
            self._switch_unit(self._word_unit)
            self._add_elements(increment, is_skipped=True)

        self._run_atomically(skip_words)

    def create_draw(self, request: DrawRequest) -> Draw:
        operation, dispatch = load_dispatcher(
            SubsequenceOperation, request.method, self._engine, self._subsequence_count
        )
        element_count, dtype, unit = (
            request.element_count,
            request.dtype,
            self._select_unit(request),
        )
        tiling = operation.select_tiling(element_count, dtype, request.on_gpu)
        pitch, unit_size = tiling.pitch, unit.element_count
        words_per_element = self._count_words_per_element(unit)
        max_start_offset = self._max_offset - element_count * words_per_element
        # A CPU starts at the first subsequence of a vector.
        column_alignment = unit_size * (1 if request.on_gpu else CPU_LANE_COUNT)
        aligned_tile_counts = tiling.count_tiles(0)

        def draw_samples(
            state: GeneratorState,
            size: Size,
            out: Any,
            cuda_stream: int | None,
            mean: object,
            stddev: object,
            is_prepared: bool = False,
        ) -> Any:
            cache = self._cache
            if not is_prepared and not (
                cache is not None
                and cache.pending_steps is None
                and cache.ordering_key == request.get_ordering_key(cuda_stream)
                and self._unit == unit
                and self._committed_offset + self._uncommitted_count * words_per_element
                <= max_start_offset
            ):
                arguments = state, size, out, cuda_stream, mean, stddev
                return self._run_atomically(prepare_and_draw, *arguments)
            column = (self._column + self._uncommitted_count) % pitch
            skipped_columns = column % column_alignment
            block_count, segment_count, tile_count = (
                tiling.count_tiles(skipped_columns) if skipped_columns else aligned_tile_counts
            )
            self._cache = None  # a failed launch leaves it inconsistent
            assert cache
            source = cache.current
            if segment_count > 1:  # every segment reads the source, so none may overwrite it
                cache.current, cache.spare = cache.spare, source
            samples = dispatch(
                state,
                size,
                dtype,
                out,
                None,
                cuda_stream,
                True,
                mean,
                stddev,
                source.argument,
                cache.current.argument,
                (column - skipped_columns) // unit_size,
                skipped_columns,
                block_count,
                segment_count,
                tile_count,
            )
            self._uncommitted_count += element_count
            self._cache = cache
            return samples

        def prepare_and_draw(
            state: GeneratorState,
            size: Size,
            out: Any,
            cuda_stream: int | None,
            mean: object,
            stddev: object,
        ) -> Any:
            if self.get_offset() > max_start_offset - _MAX_DISCARDED_WORDS:
                self.validate_increment(request)
            self._switch_unit(unit)
            self._update_cache(request, state, out, cuda_stream)
            return draw_samples(state, size, out, cuda_stream, mean, stddev, is_prepared=True)

        return draw_samples

    def _update_cache(
        self,
        request: DrawRequest,
        state: GeneratorState,
        out: Array | None,
        cuda_stream: int | None,
    ) -> None:
        """Bring the engine states to the committed offsets, on the device of `request`."""
        cache, ordering_key = self._cache, request.get_ordering_key(cuda_stream)
        if cache is None or cache.ordering_key != ordering_key:
            context, self._cache = create_eager_context(state, out, cuda_stream), None
            byte_count = 4 * self._subsequence_count * self._engine.state_word_count
            current, spare = (allocate_state_buffer(byte_count, context) for _ in range(2))
            self._jump_states(state, context, current, self._offsets, starts_from_seed=True)
            self._cache = _StateCache(ordering_key, current, spare)
        elif pending_steps := cache.pending_steps:
            context, self._cache = create_eager_context(state, out, cuda_stream), None
            self._jump_states(state, context, cache.current, pending_steps, starts_from_seed=False)
            cache.pending_steps, self._cache = None, cache

    def _jump_states(
        self,
        state: GeneratorState,
        context: ExecutionContext,
        buffer: StateBuffer,
        offsets: SubsequenceOffsets,
        starts_from_seed: bool,
    ) -> None:
        ranges, step_table = offsets.list_ranges(), None
        # A JAX array cannot be updated in parts, so one launch writes all of a new one.
        if len(ranges) > (1 if isinstance(buffer, JaxStateBuffer) else _MAX_JUMP_LAUNCHES):
            starts, stops, step_counts = np.array(ranges[::-1], np.uint64).T
            step_table = HostSequence(np.repeat(step_counts, (stops - starts).astype(int)))
            ranges = [(0, self._subsequence_count, 0)]
        _, dispatch = load_dispatcher(JumpOperation, self._engine)
        cuda_stream = None if context.placement.device == CPU else context.cuda_stream
        for start, stop, steps in ranges:
            if not (starts_from_seed or steps or step_table):
                continue
            item_count = stop - start // CPU_LANE_COUNT * CPU_LANE_COUNT
            words = self._subsequence_count, start, stop, steps, step_table, int(starts_from_seed)
            common: tuple[object, ...]
            if isinstance(buffer, JaxStateBuffer):
                common = state, buffer.array.shape, None, None, None, None, True
                source = None if starts_from_seed else buffer.array
                buffer.array = dispatch(*common, item_count, source, *words, *self._seed_words)
            else:
                common = state, None, None, buffer.view.owner, None, cuda_stream, True
                dispatch(*common, item_count, None, *words, *self._seed_words)

    def encode_state(self) -> dict[str, object]:
        if self._uncommitted_count:
            self._run_atomically(self._commit_elements)
        subsequence, used_count = divmod(self._column, self._unit.element_count)
        steps = [[start, str(steps)] for start, _, steps in reversed(self._offsets.list_ranges())]
        return {"next": subsequence, "used": used_count, "turn": list(self._unit), "steps": steps}

    def restore_state(self, offset: int, saved: Mapping[str, Any]) -> None:
        element_count, step_count, is_paired = saved["turn"]
        self._unit = unit = InterleaveUnit(
            validate_integer(element_count, "turn", 1, 4),
            validate_integer(step_count, "turn", 1, 4),
            validate_boolean(is_paired, "turn"),
        )
        max_index, offsets = self._subsequence_count - 1, self._offsets
        used_count = validate_integer(saved["used"], "used", 0, unit.element_count - 1)
        subsequence = validate_integer(saved["next"], "next", 0, max_index)
        self._column = subsequence * unit.element_count + used_count
        starts = [
            validate_integer(x, "a subsequence index", 0, max_index) for x, _ in saved["steps"]
        ]
        steps = [parse_large_integer(x, "steps", MAX_POSITION_COUNT) for _, x in saved["steps"]]
        if starts[:1] != [0] or starts != sorted(set(starts)):
            raise ValueError("steps must list subsequences in ascending order, from 0")
        offsets.base_steps = steps[-1]
        offsets.extra_steps = {bound: steps[i] - steps[i + 1] for i, bound in enumerate(starts[1:])}
        total_steps = sum((stop - start) * count for start, stop, count in offsets.list_ranges())
        partial_unit_words = used_count * self._count_words_per_element(unit)
        self._committed_offset = total_steps * self._engine.words_per_step + partial_unit_words
        if self._committed_offset != offset:
            raise ValueError(
                f"offset is {offset}, but the subsequences are at {self._committed_offset}"
            )
