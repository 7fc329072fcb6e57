"""Python functions that native code calls: to link a function by its name, and to report a failure.

A cached Numba function holds no address, only names such as "draw gamma float64 philox ff".
"""

import copy
import ctypes
import struct
import threading
from functools import partial
from typing import Any

from llvmlite import binding

from isorand._core.arrays.conversion import convert_number
from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cpu.kernel import load_kernel
from isorand._core.backends.cpu.native import link_function, link_functions, make_immortal
from isorand._core.distributions.base import ParameterKind
from isorand._core.dtypes import INT64
from isorand._core.integrations.numba import native_functions as native
from isorand._core.integrations.numba.layout import (
    LOOP_STATE_SYMBOL,
    RELEASE_SYMBOL,
    SHARE_SYMBOL,
    SamplerSpec,
    loop_state,
)
from isorand._core.integrations.numba.ownership import (
    REPORT_SYMBOL,
    DrawStatus,
    emit_release_module,
    emit_share_module,
)
from isorand._core.kernels.argument_block import ElementwiseKernelSpec
from isorand._core.kernels.fold_in import NUMBER_CONSTRAINT
from isorand._core.operations.error_messages import validate_constraints
from isorand._core.platform import default_float_mode
from isorand._core.runtime import offsets
from isorand._core.runtime.generator_state import BORROWED_STATE_MESSAGE
from isorand.errors import CaptureError

SHARED_IN_LOOP_MESSAGE = (
    "the iterations of a prange loop must not draw from one generator, since the values would "
    "depend on the threads; draw from rng.fold_in(i) in iteration i"
)
BATCHED_KEYS_MESSAGE = (
    "Numba needs a generator with one stream; this has one for each row. Call fold_in with one "
    "number inside the function"
)
CAPTURED_STATE_MESSAGE = (
    "a CUDA graph has captured this generator, so Numba cannot advance it; pass a child from spawn"
)
LOOP_ERROR_SYMBOL = "isorand_take_loop_error"
_LINK_MESSAGE = "isorand's compilation for a Numba function failed or was interrupted"
_STRUCT_CODES = {"f": "d", "i": "q", "u": "Q"}
_errors_by_thread: dict[int, Exception] = {}
_errors_by_loop: dict[int, Exception] = {}


class PendingError(Exception):
    """Numba raises only constant exceptions. Constructing this one gives the reported error."""

    def __new__(cls) -> Any:
        error = _errors_by_thread.get(threading.get_ident(), RuntimeError(_LINK_MESSAGE))
        # Numba calls this twice for one raise. A copy also keeps tracebacks out of the records.
        return copy.copy(error)


def _read_parameters(request: int, kinds: str) -> tuple[Any, ...]:
    codes = "".join(map(_STRUCT_CODES.__getitem__, kinds))
    return struct.unpack(codes, ctypes.string_at(request, 8 * len(kinds)))


def _raise_parameter_error(name: str, request: int) -> None:
    function, *words = name.split(" ")
    if function == "set_offset":
        (offset,) = _read_parameters(request, "i")
        raise ValueError(f"offset must lie in [0, 2**63) in Numba; got {offset} as an int64")
    numbers = _read_parameters(request, words[-1])
    if function == "fold_in":
        number = convert_number(numbers[0], "number", is_integer=True)
        return validate_constraints([NUMBER_CONSTRAINT], INT64, {"number": number})
    distribution, dtype = SamplerSpec.from_words(*words)[:2]
    values = {
        parameter: convert_number(number, parameter, kind is ParameterKind.INTEGER)
        for (parameter, kind), number in zip(distribution.parameters.items(), numbers, strict=False)
    }
    with default_float_mode():
        validate_constraints(distribution.constraints, dtype, values)


def _create_error(name: str, status: DrawStatus, state: Any, request: int) -> Exception:
    match status:
        case DrawStatus.INVALID_PARAMETER:
            try:
                _raise_parameter_error(name, request)
            except (TypeError, ValueError) as error:
                return copy.copy(error)
            return ValueError(f"a parameter is out of range in {name}")
        case DrawStatus.STREAM_EXHAUSTED:
            return OverflowError(
                f"a draw at offset {state.host_offset} runs past the stream's 2**64 - 1 positions"
            )
        case DrawStatus.SHARED_IN_LOOP:
            return RuntimeError(SHARED_IN_LOOP_MESSAGE)
        case DrawStatus.SHARED_BY_CALLS:
            return RuntimeError(BORROWED_STATE_MESSAGE)
        case DrawStatus.UNUSABLE_STATE if state.has_batched_keys:
            return ValueError(BATCHED_KEYS_MESSAGE)
        case DrawStatus.UNUSABLE_STATE:
            return CaptureError(CAPTURED_STATE_MESSAGE)
    return RuntimeError(_LINK_MESSAGE)


@make_immortal
@ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_uint64] * 4)
def _report_failure(
    name: bytes, status: int, state_address: int, request: int, loop_id: int
) -> None:
    state = offsets.NativeState.from_address(state_address)
    error = _create_error(name.decode(), DrawStatus(status), state, request)
    _errors_by_thread[threading.get_ident()] = error
    if loop_id:
        _errors_by_loop.setdefault(loop_id, error)


@make_immortal
@ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 3)
def _take_loop_error(loop_id: int, outer_id: int) -> bool:
    """If a draw of the loop has failed, make its error this thread's, and return True.

    A nested loop leaves the record to the outermost one, since its own exception may be dropped.
    """
    error = _errors_by_loop.get(loop_id) if outer_id else _errors_by_loop.pop(loop_id, None)
    if error:
        _errors_by_thread[threading.get_ident()] = error
    return error is not None


@make_immortal
@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
def _store_function_address(name: bytes, destination: Any) -> None:
    _errors_by_thread.pop(threading.get_ident(), None)
    destination[0] = load_function(name.decode())


_SYMBOLS = {
    native.LINK_SYMBOL: ctypes.cast(_store_function_address, ctypes.c_void_p).value or 0,
    REPORT_SYMBOL: ctypes.cast(_report_failure, ctypes.c_void_p).value or 0,
    LOOP_ERROR_SYMBOL: ctypes.cast(_take_loop_error, ctypes.c_void_p).value or 0,
    LOOP_STATE_SYMBOL: ctypes.addressof(loop_state),
    RELEASE_SYMBOL: link_function(emit_release_module),
    SHARE_SYMBOL: link_function(emit_share_module, offsets.IMPORTS),
}
for _name, _address in _SYMBOLS.items():
    binding.add_symbol(_name, _address)


@memoize_compilation
def _load_sampler(spec: SamplerSpec) -> dict[str, int]:
    imports = {
        native.REFILL_SYMBOL: load_function(f"refill {spec.engine}"),
        native.KERNEL_SYMBOL: ctypes.addressof(make_immortal(ctypes.c_uint64(0))),
    }
    emit_module = partial(native.emit_sampler_module, spec)
    return link_functions(
        emit_module, native.SAMPLER_FUNCTION_NAMES, _SYMBOLS | offsets.IMPORTS | imports
    )


@memoize_compilation
def load_function(name: str) -> int:
    """Return the address of the native function `name`: its kind, and then its options."""
    function, *words = name.split(" ")
    if function in native.SAMPLER_FUNCTION_NAMES:
        return _load_sampler(SamplerSpec.from_words(*words))[function]
    if function == "kernel":
        spec = SamplerSpec.from_words(*words)
        return load_kernel(ElementwiseKernelSpec.create_contiguous_spec(*spec[:3]))
    emit_module: Any = {
        "refill": native.emit_refill_module,
        "fold_in": native.emit_fold_in_module,
        "set_offset": native.emit_set_offset_module,
    }[function]
    return link_function(partial(emit_module, *words), _SYMBOLS | offsets.IMPORTS)
