"""Caching a call's plan under its native signature, so that the next one needs no Python."""

import ctypes
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from math import prod
from numbers import Number
from time import perf_counter_ns
from typing import Any

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.adapter import ArrayAdapter, NativeCheck, get_allocator
from isorand._core.arrays.view import CPU, ArrayView
from isorand._core.backends.cpu.timed_chunks import MIN_TIMED_CHUNK_SIZE, get_max_serial_seconds
from isorand._core.backends.cuda import error_buffer
from isorand._core.dispatch import plan_cache
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dispatch.native.entry_runner import (
    MAX_STACK_WORKSPACE_SIZE,
    NEVER,
    AddressGuard,
    NativeEntry,
)
from isorand._core.dispatch.native.numeric_encoding import SCALAR_DTYPES
from isorand._core.dtypes import UINT8
from isorand._core.kernels.argument_block import pack_words
from isorand._core.operations.operation import Role
from isorand._core.runtime.bindings import Bindings, Reference, Slot, get_parameter_slot
from isorand._core.runtime.launch_plan import WORKSPACE_ALIGNMENT, LaunchPlan
from isorand._core.runtime.linked_plan import (
    MAX_CHUNK_SIZE,
    MIN_CHUNK_SIZE,
    LinkedPlan,
    compute_chunk_size,
)

# Shorter CPU draws keep the GIL, because reacquiring it can cost more than they do.
_MIN_GIL_RELEASE_COST = 2**12


def _is_read_natively(call: NormalizedCall, raw: object, view: ArrayView) -> bool:
    """Return whether the address that native code finds for `raw` is all that the draw needs."""
    adapter, device = call.context.placement
    if type(raw) in (list, tuple):
        return device == CPU
    is_same_library = adapter.has_raw_memory and arrays.get_array_adapter(raw) is adapter
    return view.owner is raw and (is_same_library or type(raw) is np.ndarray)


def _needs_python(call: NormalizedCall, plan: LaunchPlan, workspace: ArrayView | None) -> bool:
    (adapter, device), _, is_stream_explicit, out = call.context
    allocates = out is None or (plan.workspace_size > 0 and workspace is None)
    if call.needs_temporary_output or (allocates and is_stream_explicit):
        return True
    if not plan.launches or (call.batched_keys and call.batched_keys.device != device):
        return True
    for name, raw in call.raw_arguments.items():
        if name in call.input_views:
            if not _is_read_natively(call, raw, call.input_views[name]):
                return True
        elif (
            call.operation.parameters[name].is_numeric
            and not isinstance(raw, Number | np.ndarray | None)
            and arrays.get_array_adapter(raw) is not adapter
        ):
            return True  # a 0-d tensor, whose tracers only PyTorch's draw hooks detect
    return workspace is not None and not _is_read_natively(call, workspace.owner, workspace)


def _create_overlap_guard(
    slot: int, view: ArrayView, other_slot: int, other: ArrayView, is_size_generic: bool
) -> AddressGuard:
    if is_size_generic:
        itemsize = view.dtype.itemsize
        return AddressGuard(slot, 0, other_slot, 1, -1, -itemsize, itemsize + other.dtype.itemsize)
    (start, stop), (other_start, other_stop) = view.layout.byte_bounds, other.layout.byte_bounds
    distances = range(other_start - stop + 1, other_stop - start)
    return AddressGuard(slot, 0, other_slot, distances.start, len(distances))


def _generate_guards(call: NormalizedCall, workspace: ArrayView | None) -> Iterator[AddressGuard]:
    views = {
        get_parameter_slot(index): call.input_views[name]
        for index, name in enumerate(call.raw_arguments)
        # The signature implies that an in-place parameter has the address of `out`.
        if name in call.input_views and name not in call.in_place_names
    }
    for slot, written in ((Slot.OUT, call.context.output_view), (Slot.WORKSPACE, workspace)):
        if written is not None:
            yield from (
                _create_overlap_guard(*item, slot, written, call.is_size_generic)
                for item in views.items()
            )
            views[slot] = written
    if workspace is not None:
        yield AddressGuard(Slot.WORKSPACE, WORKSPACE_ALIGNMENT - 1)
    if call.context.placement.device != CPU:
        yield from (AddressGuard(slot, view.dtype.itemsize - 1) for slot, view in views.items())


def _compute_thresholds(plan: LaunchPlan, thread_count: int) -> tuple[int, int]:
    """Return `gil_release_count` and `chunked_count`."""
    if plan.device != CPU:
        return 0, NEVER  # a launch blocks while the driver's queue is full
    if plan.has_variable_cost:
        # The increment of a shard exceeds its item count, and that of batched keys is less.
        item_count = plan.output and prod(plan.output.shard.shape)
        if item_count is None:
            return 0, MIN_TIMED_CHUNK_SIZE + 1
        return 0, 0 if item_count > MIN_TIMED_CHUNK_SIZE else NEVER
    if plan.output is None:
        max_serial_count = MAX_CHUNK_SIZE if thread_count == 1 else 2 * MIN_CHUNK_SIZE
        return _MIN_GIL_RELEASE_COST, max_serial_count + 1
    cost, is_chunked = 0, False
    for launch in plan.launches:
        item_count, chunk_size = launch.header.work_item_count, launch.header.items_per_worker
        if isinstance(item_count, Reference):  # a binding; the work is proportional to the output
            element_count = prod(plan.output.shape)
            cost, is_chunked = cost + element_count, is_chunked or element_count > MIN_CHUNK_SIZE
            continue
        cost += item_count * launch.cost_per_item
        is_chunked |= item_count > (chunk_size or compute_chunk_size(item_count, thread_count))
    return 0 if cost >= _MIN_GIL_RELEASE_COST else NEVER, 0 if is_chunked else NEVER


def _execute_in_chunks(
    plan: LinkedPlan,
    thread_count: int,
    adapter: ArrayAdapter,
    list_lengths: Mapping[int, int],
    packed_bindings: bytes,
    *owners: Any,
) -> int:
    """`owners` are the allocated output and workspace, then the dispatcher's arguments.

    `list_lengths` has the number of words of each list parameter, by binding slot. Native code has
    already run the first chunk of a launch of variable cost.
    """
    bindings = Bindings.from_buffer_copy(packed_bindings)
    # Native code copies lists to its stack, which a second Ctrl-C could unwind under other threads.
    for slot, length in list_lengths.items():
        words = (ctypes.c_uint64 * length)()
        ctypes.memmove(words, bindings[slot], 8 * length)
        bindings[slot], owners = ctypes.addressof(words), (*owners, words)
    try:
        return plan.execute_in_chunks(bindings, thread_count, owners, MIN_TIMED_CHUNK_SIZE)
    except BaseException:  # an interrupted draw has written part of `out`
        out = owners[2 + CommonArguments._fields.index("out")]
        if adapter.mark_written and out is not None:
            adapter.mark_written(out)
        raise


def _set_allocators(entry: NativeEntry, call: NormalizedCall, workspace_size: int) -> None:
    adapter, device = call.context.placement
    if call.returns_scalar:
        entry.scalar_dtype_index = SCALAR_DTYPES.index(call.output.dtype)
    elif call.context.output_view is None:
        allocator = get_allocator(adapter, call.output.dtype, device)
        entry.allocate_output, entry.allocator_argument = allocator.function, allocator.argument
        entry.allocate_large_output = allocator.large_function or allocator.function
        entry.shape = call.output.shape
    if not workspace_size:
        return
    # Other threads must not use this thread's stack, which a second Ctrl-C could unwind.
    max_increment = NEVER - 1 if call.is_size_generic else call.offset_increment
    is_serial = device == CPU and max_increment < entry.chunked_count
    if is_serial and workspace_size <= MAX_STACK_WORKSPACE_SIZE:
        entry.uses_stack_workspace = True
    else:
        allocate, argument, _ = get_allocator(adapter, UINT8, device)
        entry.allocate_workspace = partial(allocate, workspace_size, argument)


def cache_native_entry(
    signature: bytes,
    call: NormalizedCall,
    linked_plan: LinkedPlan,
    workspace: ArrayView | None,
    guard: tuple[NativeCheck, ...] = (),
) -> None:
    """Let native code complete later calls with `signature`, if this one needed no more.

    Those calls must also pass `guard`. An entry with another guard is replaced.
    """
    plan, (adapter, device) = linked_plan.plan, call.context.placement
    cached_entry = plan_cache.entries.get(signature)
    if (cached_entry and cached_entry.guard is guard) or _needs_python(call, plan, workspace):
        return
    thread_count = call.common.state.settings.thread_count
    entry = NativeEntry(
        image_address=linked_plan.image_address,
        record_count=linked_plan.record_count,
        offset_increment=call.offset_increment,
        shard_offset=call.shard_offset,
        positions_per_sample=call.output.positions_per_sample,
    )
    entry.gil_release_count, entry.chunked_count = _compute_thresholds(plan, thread_count)
    if device == CPU and plan.has_variable_cost:
        entry.read_clock = perf_counter_ns
        entry.max_serial_nanoseconds = int(1e9 * get_max_serial_seconds(thread_count))
        if plan.output:
            entry.work_item_count = max(x.header.work_item_count for x in plan.launches)
    list_lengths = {
        get_parameter_slot(index): call.input_views[name].size
        for index, (name, raw) in enumerate(call.raw_arguments.items())
        if name in call.input_views and type(raw) in (list, tuple)
    }
    entry.execute_in_chunks = partial(
        _execute_in_chunks, linked_plan, thread_count, adapter, list_lengths
    )
    if guards := list(_generate_guards(call, workspace if plan.workspace_size else None)):
        entry.guards = pack_words(chain.from_iterable(guards))
    hooks = adapter.create_draw_hooks(device)
    for name, hook in zip(hooks._fields, hooks, strict=True):
        if hook and (name == "get_stream" or not call.operation.is_stateless):
            setattr(entry, name, hook)
    entry.guard = guard
    if call.common.state.uses_jax:  # as in `ExecutionContext`
        guard = (*guard, *arrays.load_adapter("jax.numpy").create_draw_hooks(device).checks)
    if guard:
        entry.checks = (*hooks.checks, *guard)
    _set_allocators(entry, call, 0 if workspace else plan.workspace_size)
    if linked_plan.needs_error_buffer:
        entry.acquire_error_buffer = partial(error_buffer.acquire_error_buffer, device)
        entry.release_error_buffer = error_buffer.release_error_buffer
    # The signature holds these objects' addresses, which must not be reused.
    views = (*call.input_views.values(), call.context.output_view, workspace)
    entry.signature_objects = (
        call.common.dtype,
        [getattr(view.owner, "dtype", None) for view in views if view],
        [
            call.raw_arguments[k]
            for k, x in call.operation.parameters.items()
            if x.role is Role.PLACEMENT
        ],
    )
    plan_cache.insert_entry(signature, entry)
