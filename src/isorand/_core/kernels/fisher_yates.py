"""The forward Fisher-Yates shuffle, in which step i swaps element i with `swap_indices[i]`.

Sequential swapping is fastest on a CPU. Linking gives the same result, at a cost proportional to
the number of steps requested: it puts the steps into one list for each swap index, and then traces
each output back through those lists. At most sizes a GPU uses `swap_buckets` instead.
"""

from typing import Any

from isorand._core.dsl import (
    U8,
    U64,
    Type,
    Value,
    Variable,
    constant,
    emit_loop,
    emit_range_loop,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.memory import (
    gather_lanes,
    load_value,
    prefetch_address,
    store_value,
    update_atomically,
)
from isorand._core.dtypes import DType
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.rows import Row, RowsArgument
from isorand._core.kernels.tracing import KernelContext

# In steps. It is about the number of cache misses that a CPU can have in flight.
_PREFETCH_DISTANCE = 32


def shuffle_by_swapping(
    context: KernelContext,
    items: RowsArgument,
    swap_indices: Value,
    index_dtype: DType,
    length: Value,
    item_size: int | Value,
    iota_length: Value | None,
    out: RowsArgument | None,
) -> None:
    """Apply `length` swaps to each row of `items`. A work item is one row.

    An element has `item_size` bytes. If `iota_length` is given, the row is first set to
    `range(iota_length)`. If `out` is given, each element is copied there once it is final.
    """
    zero = constant(0, U64)

    def swap_bytes(a: Value, b: Value, size: int) -> None:
        word_type, lane_count = (Type("u", 8 * size), 1) if size <= 8 else (U8, size)
        first = load_value(a, word_type, lane_count)
        second = load_value(b, word_type, lane_count)
        store_value(a, second)
        store_value(b, first)

    with context.iterate_items(1) as row:
        row_items = items[row]
        row_swap_indices = Row(swap_indices + index_dtype.itemsize * length * row, index_dtype)
        if iota_length is not None:
            with emit_range_loop(zero, iota_length) as i:
                row_items.set_element(i, i.convert_to(items.dtype.storage_type))
        with emit_range_loop(zero, length) as i:
            prefetch_address(
                row_items.get_address(
                    row_swap_indices.get_element(
                        minimum(i + _PREFETCH_DISTANCE, length - 1)
                    ).convert_to(U64)
                )
            )
            a = row_items.get_address(i)
            b = row_items.get_address(row_swap_indices.get_element(i).convert_to(U64))
            if isinstance(item_size, int):
                swap_bytes(a, b, item_size)
            else:
                for size, start, stop in (
                    (32, zero, item_size & -32),
                    (4, item_size & -32, item_size & -4),
                    (1, item_size & -4, item_size),
                ):
                    with emit_range_loop(start, stop, size) as byte_offset:
                        swap_bytes(a + byte_offset, b + byte_offset, size)
            if out:
                out[row].set_element(i, row_items.get_element(i).convert_to(out.dtype.storage_type))


def clear_memory(context: KernelContext, memory: Value) -> None:
    """Set `memory` to zero. A work item is 16 bytes."""
    with context.iterate_items(1) as item:
        store_value(memory + 16 * item, constant(0, U64).broadcast_lanes(2), 16)


class _Lists:
    """The linked lists of one row, each ordered from its latest step to its earliest.

    An entry is a step index with the top bit set, and any value without that bit terminates a list.
    If there are fewer heads than elements, swap indices with equal low bits share a list. Otherwise
    the links may overwrite the swap indices, which only the earliest step of a list still needs.
    """

    def __init__(
        self,
        row: Value,
        heads: Value,
        links: Value,
        swap_indices: Value,
        index_dtype: DType,
        step_count: Value,
        list_count: Value,
        mask: Value,
    ) -> None:
        self._mask, self._index_dtype = mask, index_dtype
        self._heads = Row(heads + index_dtype.itemsize * list_count * row, index_dtype)
        self._links, self._swap_indices = (
            Row(x + index_dtype.itemsize * step_count * row, index_dtype)
            for x in (links, swap_indices)
        )
        self.entry_flag = 1 << 8 * index_dtype.itemsize - 1

    def encode_entry(self, step: Value) -> Value:
        return step.convert_to(self._index_dtype.storage_type) | self.entry_flag

    def get_head_address(self, swap_index: Value) -> Value:
        return self._heads.get_address(swap_index.convert_to(U64) & self._mask)

    def get_link_address(self, entry: Value) -> Value:
        return self._links.get_address((entry & self.entry_flag - 1).convert_to(U64))

    def load_entry(self, address: Value) -> Value:
        return gather_lanes(address, self._index_dtype.storage_type)

    def load_swap_index(self, step: Value) -> Value:
        return self.load_entry(self._swap_indices.get_address(step.convert_to(U64)))


def link_steps_sequentially(context: KernelContext, step_axis: Axis, **operands: Any) -> None:
    """Link the steps in order. A work item is one step; one thread must process a whole row."""
    with context.iterate_items(1) as item:
        row, step = divide_index(item, step_axis)
        lists = _Lists(row, **operands)
        head = lists.get_head_address(lists.load_swap_index(step))
        entry = lists.encode_entry(step)
        store_value(lists.get_link_address(entry), lists.load_entry(head))
        store_value(head, entry)


def link_steps_concurrently(context: KernelContext, step_axis: Axis, **operands: Any) -> None:
    """Link the steps in any order, without locks. A work item is one step.

    At each link, an atomic maximum keeps the greater entry, and the lesser moves down the list.
    """
    with context.iterate_items(1) as item:
        row, step = divide_index(item, step_axis)
        lists = _Lists(row, **operands)
        address = Variable.from_value(lists.get_head_address(lists.load_swap_index(step)))
        pending_entry = Variable.from_value(lists.encode_entry(step))
        with emit_loop() as exit_loop_unless:
            entry = pending_entry.get_value()
            previous_entry = update_atomically("umax", address.get_value(), entry)
            exit_loop_unless(previous_entry >= lists.entry_flag)
            address.set_value(lists.get_link_address(maximum(entry, previous_entry)))
            pending_entry.set_value(minimum(entry, previous_entry))


def resolve_permutation(
    context: KernelContext,
    out: RowsArgument,
    step_axis: Axis,
    has_shared_lists: bool,
    **operands: Any,
) -> None:
    """Compute the permutation from the linked lists. A work item is one step.

    A step outputs the element that the latest earlier step with the same swap index left there.
    """
    with context.iterate_items(1) as item:
        row, step = divide_index(item, step_axis)
        lists = _Lists(row, **operands)
        current_entry = Variable.from_value(lists.encode_entry(step))
        source_index = Variable.from_value(lists.load_swap_index(step))
        address = Variable.from_value(lists.get_link_address(current_entry.get_value()))
        with emit_loop() as exit_loop_unless:
            entry = lists.load_entry(address.get_value())
            exit_loop_unless(entry >= lists.entry_flag)
            earlier_step, found = entry - lists.entry_flag, entry < current_entry.get_value()
            if has_shared_lists:
                found = found & (lists.load_swap_index(earlier_step) == source_index.get_value())
            source_index.set_value(where(found, earlier_step, source_index.get_value()))
            current_entry.set_value(where(found, entry, current_entry.get_value()))
            address.set_value(
                where(found, lists.get_head_address(earlier_step), lists.get_link_address(entry))
            )
        out[row].set_element(step, source_index.get_value().convert_to(out.dtype.storage_type))
