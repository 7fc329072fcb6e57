"""`choice`, `permutation`, `permuted` and `shuffle` of items: indices first, then the items.

The items are moved in the dispatcher's callback, so a failure there rolls the offset back.
"""

from collections.abc import Callable, MutableSequence
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from isorand._core.arrays.placement import ArrayPlacement, get_array_placement, get_placement
from isorand._core.arrays.view import CPU, compute_c_strides
from isorand._core.dispatch.dispatcher import dispatchers
from isorand._core.dispatch.interception import find_traced_module
from isorand._core.dispatch.items import (
    assign_items,
    convert_items,
    gather_items,
    get_list_placement,
    select_stream,
    validate_mutable_items,
    validate_permuted_out,
)
from isorand._core.operations.choice import bind_choice_arguments
from isorand._core.operations.permutation import remove_axis, validate_item_count
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.launch_plan import Shape
from isorand._core.validation import normalize_axis, validate_integer
from isorand.typing import Array, CudaStreamLike, DTypeLike, Index, IntegerLike, Population

_MAX_MATERIALIZED_RANGE_LENGTH = 2**16
# From this many elements, swapping a copy is faster than drawing indices and gathering.
_MIN_SWAPPED_COPY_SIZE = 2**14
_UNTRACED_TYPES = (int, np.ndarray)  # the dispatcher redirects a traced call with a count


def _is_item_count(value: object) -> bool:
    return type(value) is not list and (
        isinstance(value, Number) or getattr(value, "ndim", None) == 0
    )


def _reject_index_options(dtype: DTypeLike, out: Array | None) -> None:
    if dtype is not None or out is not None:
        name = "out" if dtype is None else "dtype"
        raise TypeError(f"{name} is for drawing indices; items keep their array's dtype and device")


def _map_range_indices(
    placement: ArrayPlacement,
    items: range,
    cuda_stream: CudaStreamLike,
    is_sized: bool,
    indices: Any,
) -> Any:
    with placement.adapter.use_stream(placement.device, select_stream(placement, cuda_stream)):
        values = (np.int64(indices) if type(indices) is int else indices) * items.step + items.start
    return np.asarray(values) if is_sized and isinstance(values, np.generic) else values


def _gather_sized_items(gather: Callable[[Any], Any], indices: Any) -> Any:
    """With `size=()`, return a 0-d array where `take` would return a scalar."""
    return gather(indices) if indices.ndim else gather(indices.reshape(1)).reshape(())


def _wrap_negative_indices(
    placement: ArrayPlacement,
    cuda_stream: CudaStreamLike,
    count: int,
    gather: Callable[..., Any],
    indices: Any,
) -> Any:
    """Unchecked invalid weights give -1, which is a device-side assertion in PyTorch's indexing."""
    with placement.adapter.use_stream(placement.device, select_stream(placement, cuda_stream)):
        indices = indices % count
    return gather(np.asarray(indices) if isinstance(indices, np.generic) else indices)


def _get_vector(state: GeneratorState, items: Any, axis: IntegerLike | None) -> np.ndarray | None:
    """Return `items` as a 1-d ndarray, if the generator's own indices can index it."""
    xp, device, _, _, _ = state.settings
    is_plain = type(items) is list or type(items) is np.ndarray
    if not (is_plain and xp == "numpy" and device == CPU and type(axis) is int and axis == 0):
        return None
    if type(items) is list and not (items and type(items[0]) in (int, float, str)):
        return None  # it may be nested, and would be converted twice
    array = np.asarray(items)
    # Indexing would return a view of a structured item.
    return array if array.ndim == 1 and array.dtype.kind != "V" else None


def choose_items(
    state: GeneratorState,
    a: object,
    size: Any,
    replace: bool,
    p: object,
    axis: IntegerLike | None,
    dtype: Any,
    out: Any,
    shard: Index,
    cuda_stream: CudaStreamLike,
    check: bool,
) -> Any:
    placement: ArrayPlacement | None = None
    gather: Callable[[Any], Any] | None = None
    vector = None  # set for one item of an ndarray, which needs neither a placement nor a callback
    if type(a) is int and 0 <= a < 2**63:
        item_count = a
    elif size is dtype is out is None and (vector := _get_vector(state, a, axis)) is not None:
        item_count = len(vector)
    elif type(a) is not np.ndarray and (traced := find_traced_module(state, a, p)):
        return traced.choose_items(
            state, a, size, replace, p, axis, dtype, out, shard, cuda_stream, check
        )
    elif _is_item_count(a):
        item_count = validate_item_count(a, "a")
    else:
        _reject_index_options(dtype, out)
        if isinstance(a, range) and len(a) > _MAX_MATERIALIZED_RANGE_LENGTH:
            axis = normalize_axis(axis, 1)
            placement, item_count = get_list_placement(state.settings), len(a)
            max_end = int(placement.adapter.get_index_dtype().max_value) // 2
            validate_integer(max(abs(a[0]), abs(a[-1])), "the ends of a", 0, max_end)
            gather = partial(_map_range_indices, placement, a, cuda_stream, size is not None)
        else:
            items = convert_items(state.settings, a, "a")
            placement, axis = get_array_placement(items), normalize_axis(axis, items.ndim)
            item_count = items.shape[axis]
            gather = partial(gather_items, placement, items, axis, cuda_stream, False)
            if size is not None and isinstance(items, np.ndarray) and items.ndim == 1:
                gather = partial(_gather_sized_items, gather)
        if p is not None and placement.adapter.is_jax:
            jax_adapter: Any = placement.adapter
            gather = partial(jax_adapter.mark_invalid_items, gather, axis, p, check)
        elif p is not None and not check:
            gather = partial(_wrap_negative_indices, placement, cuda_stream, item_count, gather)
        dtype = placement.adapter.get_index_dtype().name
    arguments = bind_choice_arguments(item_count, replace, p, size)
    result = dispatchers.choice(
        state, size, dtype, out, shard, cuda_stream, check, *arguments, placement, gather
    )
    return result if vector is None else vector[result]


def _apply_orders(
    state: GeneratorState,
    placement: ArrayPlacement,
    line_shape: Shape | None,
    item_count: int,
    cuda_stream: CudaStreamLike,
    callback: Callable[[Any], Any],
) -> Any:
    dtype = placement.adapter.get_index_dtype().name
    return dispatchers.permutation(
        state, line_shape, dtype, None, None, cuda_stream, True, item_count, placement, callback
    )


def _swap_in_place(
    state: GeneratorState, items: Any, axis: int, is_per_line: bool, cuda_stream: CudaStreamLike
) -> None:
    dispatchers.shuffle(state, None, None, items, None, cuda_stream, True, axis, is_per_line)


def permute_items(
    state: GeneratorState,
    x: Population,
    axis: IntegerLike,
    dtype: DTypeLike,
    out: Array | None,
    cuda_stream: CudaStreamLike,
) -> Any:
    if type(x) not in _UNTRACED_TYPES and (traced := find_traced_module(state, x)):
        return traced.permute_items(state, x, axis, dtype, out, cuda_stream)
    if type(x) is int or _is_item_count(x):
        count = x if type(x) is int else validate_item_count(x, "x")
        return dispatchers.permutation(
            state, None, dtype, out, None, cuda_stream, True, count, None, None
        )
    items = convert_items(state.settings, x, "x")
    _reject_index_options(dtype, out)
    placement, axis = get_array_placement(items), normalize_axis(axis, items.ndim)
    is_vector = type(items) is np.ndarray and items.ndim == 1 and state.batched_keys is None
    if is_vector and len(items) >= _MIN_SWAPPED_COPY_SIZE:
        _shuffle_unlocked(state, items := items.copy(), 0, cuda_stream)
        return items
    gather = partial(gather_items, placement, items, axis, cuda_stream, False)
    return _apply_orders(state, placement, None, items.shape[axis], cuda_stream, gather)


def _permute_sequence(items: MutableSequence[object], order: np.ndarray) -> None:
    for index, item in enumerate(np.fromiter(items, object, len(items))[order].tolist()):
        items[index] = item


def _has_dense_items(placement: ArrayPlacement, items: Any, axis: int) -> bool:
    """Return whether each index along `axis` is one contiguous range of CPU memory."""
    view = placement.adapter.create_byte_view(items)
    if view is None:
        return False
    shape, strides = remove_axis(view.shape, axis), remove_axis(view.strides, axis)
    axes = zip(shape, strides, compute_c_strides(shape, 1), strict=True)
    return all(length == 1 or stride == dense_stride for length, stride, dense_stride in axes)


def shuffle_items(
    state: GeneratorState, x: Population, axis: IntegerLike, cuda_stream: CudaStreamLike
) -> None:
    with state.lock:
        _shuffle_unlocked(state, x, axis, cuda_stream)


def _shuffle_unlocked(state: GeneratorState, x: Any, axis: object, cuda_stream: Any) -> None:
    if state.has_batched_keys:
        raise ValueError("shuffle needs one stream; with a stream for each row, use permuted")
    if isinstance(x, MutableSequence):
        normalize_axis(axis, 1)
        callback = partial(_permute_sequence, x)
        _apply_orders(state, get_placement("numpy", CPU), None, len(x), cuda_stream, callback)
        return
    if type(x) is not np.ndarray and (traced := find_traced_module(state, x)):
        traced.shuffle_items(state, x, axis, cuda_stream)
        return
    placement, axis = validate_mutable_items(x, "x"), normalize_axis(axis, x.ndim)
    if _has_dense_items(placement, x, axis):
        _swap_in_place(state, x, axis, False, cuda_stream)
        return

    def assign_in_order(order: Any) -> None:
        values = gather_items(placement, x, axis, cuda_stream, False, order)
        assign_items(placement, x, values, cuda_stream)

    _apply_orders(state, placement, None, x.shape[axis], cuda_stream, assign_in_order)


def permute_lines(
    state: GeneratorState,
    x: Population,
    axis: IntegerLike | None,
    out: Array | None,
    cuda_stream: CudaStreamLike,
) -> Any:
    if type(x) is not np.ndarray and (traced := find_traced_module(state, x, out)):
        return traced.permute_lines(state, x, axis, out, cuda_stream)
    if out is None:
        return _permute_lines_unlocked(state, x, axis, out, cuda_stream)
    with state.lock:
        return _permute_lines_unlocked(state, x, axis, out, cuda_stream)


def _permute_lines_unlocked(
    state: GeneratorState,
    x: Population,
    axis: IntegerLike | None,
    out: Array | None,
    cuda_stream: CudaStreamLike,
) -> Any:
    items = convert_items(state.settings, x, "x")
    placement = get_array_placement(items)
    if out is not None:
        validate_permuted_out(out, items)
    axis = None if axis is None else normalize_axis(axis, items.ndim)
    if state.batch_shape and (axis is None or axis < len(state.batch_shape)):
        raise ValueError("with a stream for each row, permuted needs an axis after the streams'")
    lines, axis = (items.reshape(-1), 0) if axis is None else (items, axis)

    def store_result(permuted: Any) -> Any:
        if out is None:
            return permuted.reshape(items.shape)
        if permuted is not out:
            assign_items(placement, out, permuted.reshape(items.shape), cuda_stream)
        return out

    adapter = placement.adapter
    view = adapter.create_byte_view(lines)
    if view is not None and view.size >= _MIN_SWAPPED_COPY_SIZE * view.shape[-1]:
        result = out if lines is items and x is out else adapter.namespace.empty_like(lines)
        if result is not out:
            adapter.assign_values(result, lines)
        _swap_in_place(state, result, axis, True, cuda_stream)
        return store_result(result)

    def gather_lines(orders: Any) -> Any:
        return store_result(gather_items(placement, lines, axis, cuda_stream, True, orders))

    line_shape = remove_axis(tuple(lines.shape), axis)
    return _apply_orders(state, placement, line_shape, lines.shape[axis], cuda_stream, gather_lines)
