"""Eager draws: a jitted function for each descriptor, and their entries in the plan cache.

`split_call` has the role of the native signature. A hit converts only new scalars and host arrays.
"""

import marshal
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import jax
import numpy as np

from isorand._core.arrays.conversion import convert_parameter
from isorand._core.arrays.jax_adapter import contains_tracer, get_staging_trace, is_host_readable
from isorand._core.dispatch import plan_cache
from isorand._core.integrations.jax.descriptor import STATE_WORD_COUNT, CallDescriptor
from isorand._core.integrations.jax.plan_table import UNSET_ERROR_INDEX
from isorand._core.integrations.jax.primitive import (
    PackedArray,
    convert_array,
    describe_argument,
    eager_draw_primitive,
)
from isorand._core.kernels.argument_block import pack_words
from isorand._core.operations.operation import Operation, Role
from isorand._core.platform import default_float_mode
from isorand._core.runtime.launch_plan import OutputSpec

_NUMBER_TYPES = frozenset({float, int, np.float64, np.float32, np.int64, np.int32})
_CONSTANT_TYPES = frozenset({type(None), bool, int, float, str})
# Unlike equality, `marshal` distinguishes -0.0 from 0.0, and True from 1. Later versions of its
# format depend on reference counts.
_MARSHAL_VERSION = 2
_UNSET_ERROR_WORD = pack_words([UNSET_ERROR_INDEX])
_UINT32 = np.dtype(np.uint32)
_STATE_LAYOUT = struct.Struct(f"{STATE_WORD_COUNT}Q")
allow_uploads = partial(jax.transfer_guard_host_to_device, "allow")
# The signature, which selects the descriptor and the device; the scalars; the arrays; the callback.
# A `NamedTuple` would add 5% to a draw.
SplitCall: TypeAlias = tuple[Hashable, dict[str, Any], list[Any], Callable[[Any], Any] | None]


@lru_cache(maxsize=1024)
def get_eager_function(descriptor: CallDescriptor) -> Any:
    def run_isorand_draw(*operands: Any) -> Any:
        return eager_draw_primitive.bind(*operands, descriptor=descriptor)

    return jax.jit(run_isorand_draw)


def has_invalid_element(error_word: Any) -> bool:
    """Wait for `error_word`, which is the last result of a checked call."""
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(error_word).tobytes() != _UNSET_ERROR_WORD


@lru_cache(maxsize=1024)
def _classify_parameters(operation: Operation) -> list[tuple[str, bool, float | None, Role]]:
    """Return each name, whether a number is an operand, the number that is not, and the role."""
    return [
        (name, x.is_numeric and not x.is_grid_size, x.special_value, x.role)
        for name, x in operation.parameters.items()
    ]


def _is_host_array(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.ndim > 0
    return type(value) in (list, tuple) and not contains_tracer(value)


def split_call(
    operation: Operation, common: Sequence[Any], values: Sequence[Any]
) -> SplitCall | None:
    """Return None unless the call is eager, and its arguments are of common types and unsharded."""
    state, size, dtype, _, shard, cuda_stream, check = common
    constants = [check, *size] if type(size) is tuple else [check, size]
    if (
        state.has_array_keys
        or not (shard is cuda_stream is None and _CONSTANT_TYPES.issuperset(map(type, constants)))
        or not (dtype is None or isinstance(dtype, (str, type, np.dtype)))
        or get_staging_trace() is not None
    ):
        return None
    config = jax.config
    signature = [operation, state.settings_id, type(size), type(dtype), dtype]
    signature += config.jax_enable_x64, config.jax_default_device
    numbers, arrays, callback = {}, [], None
    for value, (name, is_operand, special_value, role) in zip(
        values, _classify_parameters(operation), strict=True
    ):
        signature.append(value_type := type(value))
        if is_operand and value_type in _NUMBER_TYPES and value != special_value:
            numbers[name] = value
        elif value_type in _CONSTANT_TYPES:
            constants += name, value
        elif role is Role.PLACEMENT:
            signature.append(value)
        elif role is Role.CALLBACK:
            callback = value
        elif isinstance(value, jax.Array) and is_host_readable(value):
            arrays.append(value)
            signature += value.shape, value.dtype
        elif is_operand and _is_host_array(value):
            with default_float_mode():
                array = convert_array(convert_parameter(value, name, role is Role.INTEGER), name)
            arrays.append(array.words if type(array) is PackedArray else array)
            signature.append(describe_argument(array))
        else:
            return None
    signature.append(marshal.dumps(constants, _MARSHAL_VERSION))
    return tuple(signature), numbers, arrays, callback


class EagerEntry(plan_cache.CacheEntry):
    """A validated call, of which only the state, the scalars and the arrays' values may change."""

    def __init__(
        self,
        descriptor: CallDescriptor,
        output: OutputSpec,
        increment: int,
        device: Any,
        encode_numbers: Callable[[dict[str, Any]], bytes],
    ) -> None:
        """Operands are committed to `device` unless it is None. `encode_numbers` validates too."""
        self.output, self.increment = output, increment
        self._function, self._is_checked = get_eager_function(descriptor), descriptor.is_checked
        self._device, self._encode_numbers = device, encode_numbers
        self._latest_numbers = b"", b""  # marshalled, and encoded

    def encode_numbers(self, numbers: dict[str, Any]) -> bytes:
        """Return the words of the scalars, or raise if one is invalid."""
        if not numbers:
            return b""
        numbers_key = marshal.dumps([*numbers.values()], _MARSHAL_VERSION)
        latest_key, scalar_bytes = self._latest_numbers
        if numbers_key != latest_key:
            scalar_bytes = self._encode_numbers(numbers)
            self._latest_numbers = numbers_key, scalar_bytes
        return scalar_bytes

    def draw_samples(self, start: Any, scalar_bytes: bytes, arrays: list[Any]) -> Any:
        """Draw from the `PhiloxState` `start`. Return None if an array parameter is invalid."""
        operands = np.frombuffer(_STATE_LAYOUT.pack(*start) + scalar_bytes, _UINT32), *arrays
        if self._device is None and jax.config.jax_transfer_guard_host_to_device is None:
            results = self._function(*operands)
        else:
            with allow_uploads():
                if self._device is not None:
                    operands = jax.device_put(operands, self._device)
                results = self._function(*operands)
        return None if self._is_checked and has_invalid_element(results[-1]) else results[0]


def cache_entry(call: SplitCall, names: Iterable[str], array_count: int, entry: EagerEntry) -> None:
    """Do nothing unless `call` agrees with the conversion on the scalars' names and the arrays."""
    signature, numbers, arrays, _ = call
    if list(numbers) == list(names) and len(arrays) == array_count:
        plan_cache.insert_entry(signature, entry)
