"""Calling an exported C library through ctypes, on either device."""

import ctypes

import numpy as np

from helpers.arrays import to_numpy
from isorand.cli import main

_GUARD_BYTE_COUNT, _GUARD_VALUE = 64, 0xA5


class CLibrary:
    def __init__(self, directory, device, *export_arguments):
        assert main(["export", str(directory), *export_arguments, "--target", device.name]) == 0
        self.directory, self.device = directory, device
        self._library = ctypes.CDLL(str(directory / "libisorand.so"))

    def call_function(self, name, *arguments):
        """Pass an int as 64 bits, a float as a double, and an array as its address."""
        function = getattr(self._library, f"isorand_{self.device.name}_{name}")
        return function(*map(_convert_argument, arguments))

    def get_workspace_size(self, name, *lengths):
        """Return None if the function fails."""
        byte_count = np.zeros(1, np.uint64)
        status = self.call_function(f"{name}_workspace_size", *lengths, byte_count)
        return None if status else int(byte_count[0])

    def draw_samples(self, name, lengths, parameters, shape, dtype, seed=5, offset=0):
        """Return the status and the output. The call must stay within its workspace."""
        size, xp = self.get_workspace_size(name, *lengths), self.device.xp
        workspace = xp.full(size + _GUARD_BYTE_COUNT, _GUARD_VALUE, np.uint8)
        out = xp.zeros(shape, dtype)
        arguments = *lengths, *parameters, seed, offset, out, workspace, size, 0
        status = self.call_function(f"{name}_run", *arguments)
        assert (to_numpy(workspace[size:]) == _GUARD_VALUE).all()
        return status, to_numpy(out)


def _convert_argument(value):
    if isinstance(value, float):
        return ctypes.c_double(value)
    if isinstance(value, int):
        return ctypes.c_uint64(value)
    return ctypes.c_uint64(value.ctypes.data if isinstance(value, np.ndarray) else value.data.ptr)
