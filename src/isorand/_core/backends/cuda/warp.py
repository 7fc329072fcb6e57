"""NVVM intrinsics for thread indices, barriers, warp votes and warp shuffles."""

from typing import Any

from llvmlite import ir

from isorand._core.dsl import BOOL, U32, Value, constant, get_current_trace, maximum, where
from isorand._core.dsl.vectors import bitcast_vector, concatenate_lanes, split_lanes
from isorand._core.kernels.target import WARP_SIZE

_FULL_WARP_MASK = 0xFFFFFFFF


def _call_nvvm(name: str, result_type: ir.Type, *arguments: Value | int) -> Any:
    values = (constant(x, U32) if isinstance(x, int) else x for x in arguments)
    return get_current_trace().call_function(
        f"llvm.nvvm.{name}", result_type, [value.ir for value in values]
    )


def read_special_register(name: str) -> Value:
    """Read a PTX special register, such as "tid.x"."""
    return Value(_call_nvvm(f"read.ptx.sreg.{name}", U32.to_llvm()), U32)


def synchronize_warp() -> None:
    _call_nvvm("bar.warp.sync", ir.VoidType(), _FULL_WARP_MASK)


def synchronize_block() -> None:
    _call_nvvm("barrier0", ir.VoidType())  # LLVM 20's name, which LLVM 22 also parses


def reduce_any_in_warp(condition: Value) -> Value:
    return Value(_call_nvvm("vote.any.sync", BOOL.to_llvm(), _FULL_WARP_MASK, condition), BOOL)


def shuffle_from_lane(value: Value, lane_id: Value | int) -> Value:
    """Return the U32 `value` of the thread with index `lane_id` in this warp."""
    node = _call_nvvm(
        "shfl.sync.idx.i32", U32.to_llvm(), _FULL_WARP_MASK, value, lane_id, WARP_SIZE - 1
    )
    return Value(node, U32)


def shuffle_value(value: Value, lane_id: Value) -> Value:
    """`shuffle_from_lane` for a scalar of any type."""
    if value.type.bits < U32.bits:
        return shuffle_from_lane(value.convert_to(U32), lane_id).convert_to(value.type)
    words = split_lanes(bitcast_vector(value, U32), value.type.size // 4)
    return bitcast_vector(
        concatenate_lanes([shuffle_from_lane(word, lane_id) for word in words]), value.type
    )


def reduce_max_in_warp(value: Value, architecture: int) -> Value:
    """Return the maximum of the U32 `value` over the threads of the warp."""
    if architecture >= 80:
        return Value(_call_nvvm("redux.sync.umax", U32.to_llvm(), value, _FULL_WARP_MASK), U32)
    lane_id = read_special_register("tid.x") % WARP_SIZE
    for distance in (1, 2, 4, 8, 16):
        value = maximum(value, shuffle_from_lane(value, lane_id ^ distance))
    return value


def compute_warp_prefix_sum(value: Value) -> Value:
    """Return the inclusive prefix sum of the U32 `value` over the threads of the warp."""
    lane_id = read_special_register("tid.x") % WARP_SIZE
    for distance in (1, 2, 4, 8, 16):
        value = value + where(lane_id >= distance, shuffle_from_lane(value, lane_id - distance), 0)
    return value
