"""`LinkedPlan`: a `LaunchPlan` with its kernels compiled, as an image for `execute_plan`."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from isorand._core.arrays.view import CPU
from isorand._core.backends.cpu import kernel as cpu_kernel
from isorand._core.backends.cpu import thread_pool, timed_chunks
from isorand._core.backends.cpu.target import TILE_SIZE
from isorand._core.backends.cuda import driver, error_buffer
from isorand._core.backends.cuda import kernel as cuda_kernel
from isorand._core.kernels.argument_block import NO_ERROR_INDEX, pack_words
from isorand._core.runtime.bindings import Slot, resolve_word
from isorand._core.runtime.executor import (
    ALL_CHUNKS,
    INVALID_ELEMENT,
    RECORD_SIZE,
    LinkedLaunch,
    build_image,
)
from isorand._core.runtime.launch_plan import ALIGNMENT_COUNT, KernelLaunch, LaunchPlan
from isorand._core.runtime.library import load_runtime
from isorand._core.runtime.scalar_checks import link_scalar_check
from isorand.errors import CaptureError

# Ctrl-C is handled between chunks, and the largest takes a few milliseconds.
MAX_CHUNK_SIZE = 2**20
# Waking a thread costs about as much as this many cheap samples.
MIN_CHUNK_SIZE = 2**17


def _link_launch(launch: KernelLaunch, device: int, cpu_function: int) -> LinkedLaunch:
    is_checked = launch.raise_error is not None
    if device == CPU:
        function, handle = cpu_function or cpu_kernel.load_kernel(launch.spec), 0
    else:
        function = cuda_kernel.load_launcher(is_checked)
        handle = cuda_kernel.load_kernel(launch.spec, device)
    return LinkedLaunch(
        function, handle, launch.words, device == CPU, is_checked, launch.alignment_mask
    )


def compute_chunk_size(work_item_count: int, thread_count: int) -> int:
    """Return the chunk size for a CPU launch that does not choose its own.

    It is a multiple of `TILE_SIZE` that gives each thread about the same number of work items.
    """
    chunks_per_thread = max(-(-work_item_count // (thread_count * MAX_CHUNK_SIZE)), 1)
    tiles_per_chunk = -(-work_item_count // (thread_count * chunks_per_thread * TILE_SIZE))
    return max(tiles_per_chunk * TILE_SIZE, MIN_CHUNK_SIZE)


class LinkedPlan:
    def __init__(self, plan: LaunchPlan, cpu_functions: Sequence[int] | None = None) -> None:
        """`cpu_functions` has an address for each launch, in place of its optimized kernel's."""
        self.plan, self.is_optimized = plan, cpu_functions is None
        records = [link_scalar_check(plan.scalar_check)] if plan.scalar_check else []
        self._first_kernel = len(records)
        functions = zip(plan.launches, cpu_functions or [0] * len(plan.launches), strict=True)
        records += [_link_launch(launch, plan.device, function) for launch, function in functions]
        self.record_count = len(records)
        self._image = ctypes.create_string_buffer(pack_words(build_image(records)))
        self.image_address = ctypes.addressof(self._image)
        self.needs_error_buffer = plan.device != CPU and any(x.is_checked for x in records)

    def execute_launches(
        self,
        bindings: Any,
        thread_count: int = 1,
        arguments: Mapping[str, Any] | None = None,
        owners: object = None,
    ) -> None:
        """Run the plan, and raise if a launch fails or reports an invalid element of `arguments`.

        `owners` is kept alive for as long as a CPU thread may be running.
        """
        if self.plan.device == CPU:
            status = self.execute_in_chunks(bindings, thread_count, owners)
            error_index = bindings[Slot.ERROR_INDEX]
        else:
            status, error_index = self._execute_on_gpu(bindings)
        if not status:
            return
        launch = self.plan.launches[bindings[Slot.FAILED_LAUNCH] - self._first_kernel]
        if status == INVALID_ELEMENT and launch.raise_error:
            launch.raise_error(arguments or {}, error_index)
            raise ValueError(f"a parameter is invalid at flat index {error_index}")
        if status == cuda_kernel.CAPTURING and launch.raise_error:
            raise CaptureError(
                "the check of array parameters cannot be captured in a CUDA graph, because the "
                "host waits for it; pass check=False"
            )
        if status == cuda_kernel.CAPTURING:
            raise CaptureError(
                "this draw cannot be captured in a CUDA graph: replays would repeat its values"
            )
        driver.check_status(status, "launching a kernel")

    def _execute_on_gpu(self, bindings: Any) -> tuple[int, int]:
        """Return the status and the index that a checked kernel reported."""
        arguments = self.image_address, self.record_count, ctypes.addressof(bindings), 0, ALL_CHUNKS
        if not self.needs_error_buffer:
            return load_runtime().execute_plan(*arguments), NO_ERROR_INDEX
        buffer = error_buffer.acquire_error_buffer(self.plan.device)
        bindings[Slot.ERROR_ADDRESS], bindings[Slot.HOST_ERROR_FLAG] = buffer[:2]
        status = load_runtime().execute_plan(*arguments)
        return status, error_buffer.release_error_buffer(buffer)

    def execute_in_chunks(
        self, bindings: Any, thread_count: int, owners: object, timed_start: int = 0
    ) -> int:
        """Run a CPU plan, sharing each launch's chunks among threads. Return the status.

        The work items before `timed_start` of a launch of variable cost are already complete.
        """
        execute_plan, address = load_runtime().execute_plan, ctypes.addressof(bindings)
        bindings[Slot.ERROR_ADDRESS] = address + 8 * Slot.ERROR_INDEX
        if status := execute_plan(self.image_address, self._first_kernel, address, 0, 0):
            return status
        for index, launch in enumerate(self.plan.launches, self._first_kernel):
            if not launch.alignment_mask >> bindings[Slot.OFFSET] % ALIGNMENT_COUNT & 1:
                continue
            guard = launch.guard_address
            if guard and not ctypes.c_uint64.from_address(resolve_word(guard, bindings)).value:
                continue
            header = launch.header
            item_count = resolve_word(header.work_item_count, bindings)
            chunk_size = resolve_word(header.items_per_worker, bindings)
            chunk_size = chunk_size or compute_chunk_size(item_count, thread_count)

            def run_chunk(
                chunk_index: int,
                chunk_size: int = chunk_size,
                record: int = self.image_address + RECORD_SIZE * index,
                _keep_alive: object = (self, bindings, owners),
            ) -> None:
                execute_plan(record, 1, address, chunk_size, chunk_index)

            if launch.has_variable_cost:
                timed_chunks.run_timed_chunks(
                    run_chunk,
                    item_count,
                    thread_count,
                    lambda: bindings[Slot.ERROR_INDEX] != NO_ERROR_INDEX,
                    timed_start,
                )
            elif item_count <= chunk_size:
                run_chunk(0)
            else:
                thread_pool.run_parallel_chunks(
                    run_chunk, -(-item_count // chunk_size), thread_count
                )
            if bindings[Slot.ERROR_INDEX] != NO_ERROR_INDEX:
                bindings[Slot.FAILED_LAUNCH] = index
                return INVALID_ELEMENT
        return 0
