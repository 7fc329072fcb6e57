"""Branches that keep the handling of rare arguments out of a function's usual path.

They are never speculated, because a user's loop would then iterate on invalid values.
"""

from collections.abc import Callable

from isorand._core.dsl import (
    U32,
    Value,
    Variable,
    constant,
    emit_if,
    emit_range_loop,
    get_current_trace,
    where,
)
from isorand._core.dsl.control import mask_active_lanes, reduce_any
from isorand._core.dsl.values import unify_operands
from isorand._core.dsl.vectors import extract_lane, shuffle_lanes


def branch_to_general_case(
    is_usual: Value, usual_result: Value, compute_general: Callable[[], Value]
) -> Value:
    """Return `usual_result` if `is_usual` is set in every active lane, else `compute_general()`.

    `compute_general` must return the bits of `usual_result` in the lanes of `is_usual`. Otherwise a
    lane's result would depend on the other lanes.
    """
    # Scalar code has no branch, so that LLVM can hoist it out of loops.
    if is_usual.lane_count < get_current_trace().lane_count:
        return compute_general()
    return _emit_unlikely_branch(is_usual, usual_result, compute_general)


def recompute_rare_lanes(
    is_usual: Value, usual_result: Value, compute_lane: Callable[..., Value], *operands: Value
) -> Value:
    """Return `usual_result` in the lanes of `is_usual`, and `compute_lane(*operands)` elsewhere.

    `compute_lane` is emitted once, for scalars, in a loop over all lanes. It must terminate and
    access only valid memory for any operands.
    """
    return _emit_unlikely_branch(
        is_usual,
        usual_result,
        lambda: where(is_usual, usual_result, _map_lanes(compute_lane, *operands)),
    )


def _emit_unlikely_branch(
    is_usual: Value, usual_result: Value, compute_result: Callable[[], Value]
) -> Value:
    result = Variable.from_value(usual_result)
    with emit_if(reduce_any(mask_active_lanes(~is_usual)), likely=False):
        result.set_value(compute_result())
    return result.get_value()


def _map_lanes(compute_lane: Callable[..., Value], *operands: Value) -> Value:
    """Apply `compute_lane` to each lane of `operands`. Its result must have their type."""
    lane_count = max(x.lane_count for x in operands)
    if lane_count == 1:
        return compute_lane(*operands)
    # Each iteration shifts the vectors down by one lane and appends its result. Indexing them would
    # need local memory on a GPU.
    queues = [Variable.from_value(x) for x in unify_operands(*operands)]
    with emit_range_loop(constant(0, U32), lane_count):
        result = compute_lane(*(extract_lane(queue.get_value(), 0) for queue in queues))
        for queue in queues:
            queue.set_value(
                shuffle_lanes(
                    range(1, lane_count + 1), queue.get_value(), result.broadcast_lanes(lane_count)
                )
            )
    return queues[0].get_value()
