"""Computing a loop's draws ahead on a GPU, for a tile of iterations at a time.

If a draw defers 1% of its lanes, most warps need its exact path in every iteration. A draw whose
parameters the loop does not change can be computed before its iteration, so the fallbacks of a
whole tile share one run of the exact path. The values are the same.
"""

from isorand._core.distributions.base import FallbackSource
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dsl import I32, U32, U64, Value, Variable, apply_mask, constant, emit_loop
from isorand._core.dsl.control import mask_active_lanes, reduce_any
from isorand._core.dsl.vectors import concatenate_lanes, split_lanes
from isorand._core.dtypes import DTYPES_BY_NAME
from isorand._core.engines.counter_layout import GroupWordSource, PhiloxStream
from isorand._core.engines.draw_layout import GROUP_SIZE
from isorand._core.kernels.sample_tiles import PrivateTile, select_private_row_count
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE, KernelTarget, TilingConfig
from isorand._core.programs.draws import Draw
from isorand._core.programs.program import FUNCTION_SCOPE, Node, Opcode, Program

_MIN_ROW_COUNT = 4  # a shorter tile would not repay the exchange of fallbacks


def has_frequent_fallbacks(node: Node) -> bool:
    """Return whether `node` is a draw of which most warps defer some lane within a few steps."""
    source = DISTRIBUTIONS[node.name].fallback_source if node.opcode == Opcode.DRAW else None
    is_ziggurat = source is FallbackSource.ZIGGURAT and node.dtype == "float64"
    return source is FallbackSource.REJECTION or is_ziggurat


def select_tiled_draws(program: Program) -> tuple[list[int], int]:
    """Return the node indices of the draws that get a `DrawTile`, and the rows of each tile."""
    indices: list[int] = []
    row_bytes = row_count = 0
    for index, node in enumerate(program.nodes):
        # A loop without a count might use few of the rows.
        if node.scope == FUNCTION_SCOPE or not program.nodes[node.scope].operands:
            continue
        is_invariant = all(program.nodes[x].scope != node.scope for x in node.operands)
        if is_invariant and has_frequent_fallbacks(node):
            row_bytes += DTYPES_BY_NAME[node.dtype].itemsize * GROUP_SIZE
            if select_private_row_count(row_bytes) < _MIN_ROW_COUNT:
                break
            indices.append(index)
            row_count = select_private_row_count(row_bytes)
    return indices, row_count


def is_any_active_in_warp(target: KernelTarget, mask: Value) -> Value:
    """Return whether `mask` is set in an active lane of any thread of the warp."""
    return ~target.reduce_all_in_warp(~reduce_any(mask_active_lanes(mask)))


class DrawTile:
    """The samples of one draw in `row_count` consecutive iterations."""

    def __init__(self, target: KernelTarget, node: Node, row_count: int) -> None:
        self._target, self._row_count, stride = target, row_count, BLOCK_SIZE * GROUP_SIZE
        self._tiling = TilingConfig(
            GROUP_SIZE, stride, WARP_SIZE * GROUP_SIZE, stride * row_count, exact_lane_count=1
        )
        self._tile = PrivateTile(self._tiling, DTYPES_BY_NAME[node.dtype].storage_type)

    def load_samples(self, iteration: Value) -> Value:
        return self._tile.load_row(iteration % self._row_count, 0)

    def fill_rows(
        self, draw: Draw, words: GroupWordSource, step_count: int, iteration_count: Value
    ) -> None:
        """Compute `draw` for each lane's next `iteration_count` iterations, as far as they fit.

        The loop's body has `step_count` steps. All threads of the warp must call this together.
        """
        target, stride, first_step = self._target, self._tiling.stride, draw.step_index
        assert first_step is not None
        fallback_queue = target.create_fallback_queue(self._tiling, constant(0, U32))
        counter = Variable.from_value(constant(0, U32))
        with emit_loop() as exit_loop_unless:
            row = counter.get_value()
            is_needed = is_any_needed = row.convert_to(I32) < iteration_count
            if is_needed.lane_count > 1:
                is_any_needed = is_any_active_in_warp(target, is_needed)
            exit_loop_unless((row < self._row_count) & is_any_needed)
            with apply_mask(is_needed):
                row_draw = draw._replace(step_index=first_step + row * step_count)
                samples, fallback_mask = row_draw.emit_fast_path(words)
            self._tile.store_row(row, 0, samples)
            fallback_queue.add_items(row * stride, fallback_mask, None)
            counter.set_value(row + 1)

        def compute_item(item: Value) -> list[Value]:
            item_draw = draw._replace(step_index=first_step + item // stride * step_count)
            return [self._emit_exact_path(item_draw, words, item)]

        self._tile.replace_fallbacks(fallback_queue, compute_item)

    def _emit_exact_path(self, draw: Draw, words: GroupWordSource, item: Value) -> Value:
        """Return the sample of `item`, with the words and parameters of the thread that owns it."""
        owner_lane = item // GROUP_SIZE % WARP_SIZE

        def read_from_owner(value: Value) -> Value:
            lanes = split_lanes(value, value.lane_count)
            return concatenate_lanes([self._target.shuffle_from_lane(x, owner_lane) for x in lanes])

        c3, c0, c1 = (
            read_from_owner(x.convert_to(U32)).convert_to(U64)
            for x in (words.stream.c3, words.c0, words.c1)
        )
        owner_words = GroupWordSource(PhiloxStream(read_from_owner(words.stream.key), c3), c0, c1)
        # A scalar parameter is equal in all threads.
        parameters = [read_from_owner(x) if x.lane_count > 1 else x for x in draw.parameters]
        return draw._replace(parameters=parameters).emit_exact_lane(owner_words, item % GROUP_SIZE)
