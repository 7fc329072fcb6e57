"""Cross-lane operations: shuffles, concatenation, reductions and vector bitcasts."""

import operator
from collections.abc import Callable, Iterable, Sequence

from isorand._core.dsl.trace import get_current_trace
from isorand._core.dsl.types import F32, I32, U32, U64, Type
from isorand._core.dsl.values import Value, call_intrinsic, constant, where

# LLVM extracts a variable lane through the stack, which is slow on a GPU.
_MAX_SELECT_CHAIN_LENGTH = 4


def make_constant_vector(numbers: Iterable[float], type: Type) -> Value:
    items = list(numbers)
    if len(items) == 1:
        return constant(items[0], type)
    return Value(type.to_llvm(len(items))(items), type, len(items))


def extract_lane(value: Value, index: int) -> Value:
    if value.lane_count == 1:
        return value
    return Value(
        get_current_trace().builder.extract_element(value.ir, I32.to_llvm()(index)), value.type
    )


def select_lane(value: Value, index: Value) -> Value:
    """Return the lane of `value` at the scalar U32 `index`, which is known only at run time."""
    if value.lane_count > _MAX_SELECT_CHAIN_LENGTH:
        return Value(get_current_trace().builder.extract_element(value.ir, index.ir), value.type)
    selected = extract_lane(value, 0)
    for lane in range(1, value.lane_count):
        selected = where(index == lane, extract_lane(value, lane), selected)
    return selected


def shuffle_lanes(indices: Iterable[int], first: Value, second: Value | None = None) -> Value:
    """Select lanes by `indices`. The lanes of `second` are indexed after those of `first`."""
    index_vector = make_constant_vector(indices, I32)
    other = first if second is None else second
    node = get_current_trace().builder.shuffle_vector(first.ir, other.ir, index_vector.ir)
    return Value(node, first.type, index_vector.lane_count)


def rotate_lanes(value: Value, distance: Value, modulus: int) -> Value:
    """Rotate `value` so that lane `i` receives lane `i + distance % modulus`, cyclically.

    `distance` is a scalar U32, and `modulus` is a power of two.
    """
    for shift in (1 << k for k in reversed(range(modulus.bit_length() - 1))):
        rotated_value = shuffle_lanes(
            [(i + shift) % value.lane_count for i in range(value.lane_count)], value
        )
        value = where(distance & shift != 0, rotated_value, value)
    return value


def concatenate_lanes(parts: Sequence[Value]) -> Value:
    """Concatenate `parts`, which must have equal lane counts and be a power of two in number."""
    if len(parts) == 1:
        return parts[0]
    first, second = (
        concatenate_lanes(parts[: len(parts) // 2]),
        concatenate_lanes(parts[len(parts) // 2 :]),
    )
    if first.lane_count == 1:
        return shuffle_lanes([0, 2], first.broadcast_lanes(2), second.broadcast_lanes(2))
    return shuffle_lanes(range(2 * first.lane_count), first, second)


def split_lanes(value: Value, part_count: int) -> list[Value]:
    """Split `value` into `part_count` equal parts; the inverse of `concatenate_lanes`."""
    part_length = value.lane_count // part_count
    starts = range(0, value.lane_count, part_length)
    return [
        extract_lane(value, i)
        if part_length == 1
        else shuffle_lanes(range(i, i + part_length), value)
        for i in starts
    ]


def reduce_lanes(value: Value, operation: Callable[[Value, Value], Value]) -> Value:
    """Reduce the lanes to a scalar with an associative and commutative `operation`."""
    return (
        value
        if value.lane_count == 1
        else reduce_lanes(operation(*split_lanes(value, 2)), operation)
    )


def count_true_lanes(mask: Value) -> Value:
    """Return the number of set lanes, as U32."""
    return call_intrinsic("ctpop", bitcast_vector(mask, Type("u", mask.lane_count)).convert_to(U32))


def scan_lanes(value: Value, operation: Callable[[Value, Value], Value], identity: int) -> Value:
    """Return the inclusive scan of the lanes with an associative `operation`."""
    lane_count = value.lane_count
    padding = value.make_constant(identity).broadcast_lanes(lane_count)
    for distance in (1 << k for k in range(lane_count.bit_length() - 1)):
        indices = range(lane_count - distance, 2 * lane_count - distance)
        value = operation(value, shuffle_lanes(indices, padding, value))
    return value


def compute_prefix_sums(value: Value) -> Value:
    """Return the inclusive prefix sums of an integer vector."""
    return scan_lanes(value, operator.add, 0)


def interleave_lanes(parts: Sequence[Value]) -> Value:
    """Return lane 0 of each of `parts`, then lane 1 of each, and so on."""
    lane_count, concatenated = parts[0].lane_count, concatenate_lanes(parts)
    indices = [part * lane_count + i for i in range(lane_count) for part in range(len(parts))]
    return concatenated if 1 in (lane_count, len(parts)) else shuffle_lanes(indices, concatenated)


def bitcast_vector(value: Value, type: Type) -> Value:
    """Reinterpret the bits of `value` as lanes of `type`, least significant first."""
    lane_count = value.lane_count * value.type.bits // type.bits
    return Value(
        get_current_trace().builder.bitcast(value.ir, type.to_llvm(lane_count)), type, lane_count
    )


def insert_arithmetic_fence(value: Value) -> Value:
    """Return `value` behind a fence, so that LLVM cannot merge shuffles into slower ones."""
    return bitcast_vector(
        call_intrinsic("arithmetic.fence", bitcast_vector(value, F32)), value.type
    )


def shuffle_within_128_bits(pattern: Sequence[int], first: Value, second: Value) -> Value:
    """Apply the shuffle `pattern` to each pair of 128-bit segments of `first` and `second`.

    This compiles to one instruction per register.
    """
    segment_length = len(pattern)
    offsets = [i if i < segment_length else i - segment_length + first.lane_count for i in pattern]
    indices = [start + i for start in range(0, first.lane_count, segment_length) for i in offsets]
    return insert_arithmetic_fence(shuffle_lanes(indices, first, second))


def deinterleave_lanes(first: Value, second: Value) -> tuple[Value, Value]:
    """Return the even lanes and the odd lanes of `first` and `second`, per 128-bit segment."""
    lane_indices = range(256 // first.type.bits)
    return shuffle_within_128_bits(lane_indices[::2], first, second), shuffle_within_128_bits(
        lane_indices[1::2], first, second
    )


def join_words(high: Value, low: Value) -> Value:
    """Combine the U32 values `high` and `low` into a U64."""
    if high.lane_count == 1:
        return (high.convert_to(U64) << 32) | low.convert_to(U64)
    indices = [i + offset for i in range(low.lane_count) for offset in (0, low.lane_count)]
    return bitcast_vector(shuffle_lanes(indices, low, high), U64)
