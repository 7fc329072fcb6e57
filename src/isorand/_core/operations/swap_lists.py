"""A Fisher-Yates shuffle through one linked list for each swap index, in global memory."""

from typing import Any

from isorand._core.kernels import fisher_yates
from isorand._core.kernels.thread_groups import SINGLE_THREAD
from isorand._core.operations.array_spec import ArraySpec, create_divisor, pack_rows
from isorand._core.operations.plan_builder import PlanBuilder


def add_swap_lists(
    builder: PlanBuilder, out: ArraySpec, swap_indices: ArraySpec, item_count: int
) -> None:
    """Link the steps, and trace each one back to its item.

    The workspace holds every row's list heads, then any links that need their own memory.
    """
    dtype, step_count = swap_indices.dtype, swap_indices.shape[-1]
    row_count = swap_indices.size // step_count
    bucket_count = 2 << (step_count - 1).bit_length()
    head_count = min(item_count, bucket_count)
    # On a CPU, links that reused the memory of the swap indices would overwrite them.
    has_shared_lists = item_count > bucket_count or not builder.on_gpu
    shape = row_count, head_count + step_count * has_shared_lists
    memory = builder.allocate_workspace(shape, dtype, padding=4)
    separate_links = memory.address + row_count * head_count * dtype.itemsize
    arguments: dict[str, Any] = {
        "heads": memory.address,
        "links": separate_links if has_shared_lists else swap_indices.address,
        "swap_indices": swap_indices.address,
        "index_dtype": dtype,
        "step_count": step_count,
        "list_count": head_count,
        "mask": bucket_count - 1,
        "step_axis": create_divisor(step_count),
    }
    vector_count = -(-memory.size * dtype.itemsize // 16)
    builder.add_kernel(fisher_yates.clear_memory, vector_count, memory=memory.address)
    if builder.on_gpu:
        builder.add_kernel(fisher_yates.link_steps_concurrently, swap_indices.size, 4, **arguments)
    else:
        work = swap_indices.size, 4, SINGLE_THREAD, step_count
        builder.add_kernel(fisher_yates.link_steps_sequentially, *work, **arguments)
    builder.add_kernel(
        fisher_yates.resolve_permutation,
        swap_indices.size,
        8,
        out=pack_rows(out),
        has_shared_lists=has_shared_lists,
        **arguments,
    )
