"""Whether an array library is capturing a CUDA graph on its current stream.

Every GPU draw calls these functions. They use a library only if the program has imported it; the
first `import_module` then waits for any other thread that is still initializing the library.
"""

import sys
from functools import cache
from importlib import import_module
from typing import Any

from isorand._core.backends.cuda import driver

_import_library = cache(import_module)
# Each library's function from a device to its current stream, once that library may use CUDA.
_get_torch_stream: Any = None
_get_cupy_stream: Any = None


def is_torch_capturing(device: int) -> bool:
    global _get_torch_stream
    if _get_torch_stream is None:
        if sys.modules.get("torch") is None or not _import_library("torch").cuda._initialized:
            return False
        _get_torch_stream = _import_library("torch")._C._cuda_getCurrentRawStream
    cuda_stream = _get_torch_stream(device)
    return cuda_stream > 0 and driver.is_capturing(cuda_stream)


def is_cupy_capturing(device: int) -> bool:
    global _get_cupy_stream
    if _get_cupy_stream is None:
        if sys.modules.get("cupy") is None:
            return False
        _get_cupy_stream = _import_library("cupy").cuda.get_current_stream
    cuda_stream = _get_cupy_stream(device).ptr
    return cuda_stream > 0 and driver.is_capturing(cuda_stream)


def is_any_library_capturing(device: int) -> bool:
    return is_torch_capturing(device) or is_cupy_capturing(device)
