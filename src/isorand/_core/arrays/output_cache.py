"""A NumPy memory handler (NEP 49) that avoids most page faults of large outputs, on Linux.

glibc maps new pages for every allocation above 32 MiB, and the kernel takes about as long to
provide them as a sampler takes to fill them. This handler aligns a block, so that all of its pages
can be huge ones. It also keeps the last freed block for the next output, and marks it with
MADV_FREE so that the kernel can reclaim it. The array owns its memory as usual.
"""

import ctypes
import os
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

import numpy as np
from llvmlite import ir
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from isorand._core.backends.byte_sizes import parse_byte_size
from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cpu.functions import (
    StructView,
    call_function,
    define_function,
    emit_return,
)
from isorand._core.backends.cpu.native import link_functions, make_immortal
from isorand._core.dsl import U32, U64, Value, constant, emit_if
from isorand._core.dsl.memory import load_value, store_value, update_atomically
from isorand._core.platform import HAS_LINUX_MADVISE

SIZE_VARIABLE, DEFAULT_SIZE = "ISORAND_OUTPUT_CACHE_SIZE", "256 MiB"
MIN_BLOCK_BYTES = 2**25
HUGE_PAGE_BYTES = 2**21
_MADV_NORMAL, _MADV_FREE, _MADV_HUGEPAGE = 0, 8, 14
# Indices in NumPy's C API table, which are part of its ABI.
_SET_HANDLER_INDEX, _GET_HANDLER_INDEX, _DEFAULT_HANDLER_INDEX = 304, 305, 306
_CAPSULE_NAME = b"mem_handler"
_FUNCTION_NAMES = ("malloc", "calloc", "realloc", "free")


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`. Each function takes `context` first."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *((name, ctypes.c_uint64) for name in ("context", *_FUNCTION_NAMES)),
    )


class _Cache(ctypes.Structure):
    """The handler's context."""

    _fields_ = (
        ("block", ctypes.c_uint64),  # or null. Its first word holds its size in bytes.
        ("max_bytes", ctypes.c_uint64),
        ("new_block_advice", ctypes.c_uint64),
    )


def _exchange_block(cache: StructView, block: Value) -> Value:
    return update_atomically("xchg", cache.get_address("block"), block, "acq_rel")


def _emit_malloc(cache: StructView, size: Value) -> None:
    block = _exchange_block(cache, constant(0, U64))
    # The subtraction wraps around if the block is too small.
    with emit_if(block != 0), emit_if(load_value(block, U64) - size <= size // 8):
        emit_return(block)
    call_function("free", block)
    padded_size = size + HUGE_PAGE_BYTES - 1 & -HUGE_PAGE_BYTES
    block = call_function("aligned_alloc", constant(HUGE_PAGE_BYTES, U64), padded_size)
    with emit_if(block != 0):
        call_function("madvise", block, padded_size, cache["new_block_advice"])
    emit_return(block)


def _emit_free(cache: StructView, block: Value, size: Value) -> None:
    with emit_if((size >= MIN_BLOCK_BYTES) & (size <= cache["max_bytes"])):
        # The kernel may zero the advised pages, so they exclude the block's first word. They are
        # whole huge pages, because advice for part of one would split it.
        start = block + U64.size + HUGE_PAGE_BYTES - 1 & -HUGE_PAGE_BYTES
        stop = block + size & -HUGE_PAGE_BYTES
        status = call_function("madvise", start, stop - start, constant(_MADV_FREE, U64))
        with emit_if(status.convert_to(U32) == 0):
            store_value(block, size)
            emit_return(call_function("free", _exchange_block(cache, block)))
    emit_return(call_function("free", block))


def emit_handler_module() -> ir.Module:
    module = ir.Module()
    with define_function(module, "output_malloc", 2) as (context, size):
        _emit_malloc(StructView(_Cache, context), size)
    for name in ("calloc", "realloc"):
        with define_function(module, f"output_{name}", 3) as (_, *arguments):
            emit_return(call_function(name, *arguments))
    with define_function(module, "output_free", 3) as (context, block, size):
        _emit_free(StructView(_Cache, context), block, size)
    return module


def _create_handler_capsule(max_bytes: int) -> object:
    uses_huge_pages = _multiarray_umath._get_madvise_hugepage()
    cache = _Cache(0, max_bytes, _MADV_HUGEPAGE if uses_huge_pages else _MADV_NORMAL)
    names = [f"output_{name}" for name in _FUNCTION_NAMES]
    addresses = link_functions(emit_handler_module, names, is_optimized=False)
    handler = _Handler(b"isorand_output_cache", 1, ctypes.addressof(cache), *addresses.values())
    make_immortal((cache, handler, _CAPSULE_NAME))  # an array may outlive this module
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    create_capsule = prototype(("PyCapsule_New", ctypes.pythonapi))
    return create_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None)


@memoize_compilation
def _load_handler_setter() -> Callable[[], None]:
    """Return a function that selects the handler, unless the caller has selected its own."""
    max_bytes = parse_byte_size(os.environ.get(SIZE_VARIABLE) or DEFAULT_SIZE, SIZE_VARIABLE)
    capsule = _create_handler_capsule(int(min(max_bytes, 2**63)))
    prototype = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_void_p
    )
    read_capsule = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    api = read_capsule(_multiarray_umath._ARRAY_API, None)
    set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(api[_SET_HANDLER_INDEX])
    get_handler = ctypes.PYFUNCTYPE(ctypes.py_object)(api[_GET_HANDLER_INDEX])
    default_capsule = ctypes.py_object.from_address(api[_DEFAULT_HANDLER_INDEX]).value

    def select_handler() -> None:
        if get_handler() is default_capsule:
            set_handler(capsule)

    return select_handler


def allocate_large_array(shape: Any, dtype: np.dtype) -> np.ndarray:
    """Return `np.empty(shape, dtype)`, through the handler if it has `MIN_BLOCK_BYTES` or more."""
    # NumPy's handler is a context variable, so a copy of the context confines it to this array.
    context = copy_context()
    if HAS_LINUX_MADVISE and np.prod(shape, dtype=float) * dtype.itemsize >= MIN_BLOCK_BYTES:
        context.run(_load_handler_setter())
    return context.run(np.empty, shape, dtype)
