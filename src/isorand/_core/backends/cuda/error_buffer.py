"""Reporting of invalid parameters by GPU kernels, with no device-to-host copy if all are valid.

An error buffer is two 64-bit words of GPU memory: the lowest index with an invalid parameter, and
the address of a flag in mapped host memory.
"""

import ctypes
from collections import defaultdict

from isorand._core.backends.cuda import driver, graphs
from isorand._core.kernels.argument_block import NO_ERROR_INDEX, pack_words


class ErrorBuffer:
    """A buffer that kernels of any context of the device can use. It is never freed."""

    def __init__(self, device: int) -> None:
        self.device, api = device, driver.get_api()
        self._bound_stream = graphs.get_auxiliary_stream(driver.get_primary_context(device))
        with self._bound_stream.activate_context(), driver.use_relaxed_capture_mode():
            options = api.CU_MEMHOSTALLOC_PORTABLE | api.CU_MEMHOSTALLOC_DEVICEMAP
            flag_address = driver.call_api("cuMemHostAlloc", 8, options)
            self.host_error_flag = ctypes.c_uint64.from_address(flag_address)
            self.address = self._bound_stream.allocate_memory(16)
            self._clear_error()

    def _clear_error(self) -> None:
        self.host_error_flag.value = 0
        content = pack_words([NO_ERROR_INDEX, ctypes.addressof(self.host_error_flag)])
        self._bound_stream.copy_to_device(self.address, content)
        self._bound_stream.synchronize()

    def pop_error_index(self) -> int:
        """Return the index and clear the buffer. The kernel that set the flag must be complete."""
        index = self._bound_stream.read_uint64(self.address)
        self._clear_error()
        return index


# A buffer after its two addresses, which native code reads: the buffer's and the host flag's.
AcquiredBuffer = tuple[int, int, ErrorBuffer]
# For each device, the cleared buffers that no thread is using.
_free_buffers: defaultdict[int, list[AcquiredBuffer]] = defaultdict(list)


def acquire_error_buffer(device: int) -> AcquiredBuffer:
    try:
        return _free_buffers[device].pop()
    except IndexError:
        buffer = ErrorBuffer(device)
        return buffer.address, ctypes.addressof(buffer.host_error_flag), buffer


def release_error_buffer(acquired: AcquiredBuffer) -> int:
    """Return the index that a completed kernel recorded, or NO_ERROR_INDEX."""
    buffer = acquired[2]
    index = buffer.pop_error_index() if buffer.host_error_flag.value else NO_ERROR_INDEX
    _free_buffers[buffer.device].append(acquired)
    return index
