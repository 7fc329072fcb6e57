"""The JAX version of `NormalizedCall`: it turns a dispatcher's arguments into a primitive's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from isorand._core import arrays
from isorand._core.arrays import jax_adapter
from isorand._core.arrays.conversion import convert_parameter
from isorand._core.arrays.placement import get_placement
from isorand._core.arrays.transfers import copy_array_to_numpy
from isorand._core.arrays.view import CPU
from isorand._core.dispatch import plan_cache
from isorand._core.dispatch.call import is_special_value, validate_scalar_arguments
from isorand._core.dispatch.dispatcher import run_operation
from isorand._core.dispatch.keys import get_host_keys
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dispatch.samplers import Sampler
from isorand._core.dispatch.sequences import JaxStateBuffer
from isorand._core.dtypes import DTYPES_BY_NAME, DType, resolve_dtype
from isorand._core.integrations.jax import derivatives, partitioning  # noqa: F401 (they add rules)
from isorand._core.integrations.jax.descriptor import (
    PACKED,
    WORDS_PER_SCALAR,
    CallDescriptor,
    WindowAxis,
    list_parameters,
)
from isorand._core.integrations.jax.eager import (
    EagerEntry,
    SplitCall,
    allow_uploads,
    cache_entry,
    get_eager_function,
    has_invalid_element,
    split_call,
)
from isorand._core.integrations.jax.primitive import (
    KEY_AXIS_COUNT,
    Call,
    PackedArray,
    ScalarIndex,
    convert_array,
    describe_argument,
)
from isorand._core.kernels.argument_block import pack_words
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.registry import INTERNAL_OPERATIONS
from isorand._core.operations.shapes import split_shard_offset
from isorand._core.platform import default_float_mode
from isorand._core.runtime.bindings import encode_scalar
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.launch_plan import OutputSpec
from isorand._core.validation import validate_boolean, validate_element_count, validate_shape
from isorand.errors import UnsupportedError


def stack_tracers(value: Any) -> Any:
    """Convert a list or a tuple that holds a tracer to an array."""
    is_sequence = type(value) in (list, tuple)
    return jnp.asarray(value) if is_sequence and jax_adapter.contains_tracer(value) else value


def resolve_requested_dtype(dtype: Any) -> DType | None:
    """As in JAX, `float` and `int` mean the default width."""
    if dtype is float or dtype is int:
        return jax_adapter.canonicalize_dtype(resolve_dtype(dtype))
    return None if dtype is None else resolve_dtype(dtype)


class _Arguments:
    """An operation's arguments, divided into arrays, constants and scalars."""

    def __init__(self, operation: Operation, raw_arguments: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}  # as in `Call`
        self.numbers: dict[str, float] = {}
        self.written_buffers: list[JaxStateBuffer] = []
        self.has_arrays = False
        for _, name, parameter in list_parameters(operation):
            self.values[name] = self._convert_argument(name, parameter, raw_arguments[name])

    def _convert_argument(self, name: str, parameter: Parameter, value: Any) -> Any:
        if isinstance(value, PackedArray):
            return value
        if isinstance(value, JaxStateBuffer):
            self.written_buffers += [value] * parameter.is_written
            return value.array
        value = parameter.convert(value, name) if parameter.convert else value
        is_constant = parameter.role is Role.OPTION or parameter.is_grid_size
        if is_constant or (value is None and parameter.is_optional):
            return value
        is_integer = parameter.role is Role.INTEGER
        is_traced_scalar = isinstance(value, Tracer) and name == "df"  # see `_draw_wishart`
        if parameter.is_scalar and isinstance(value, jax.Array) and not is_traced_scalar:
            jax_adapter.ADAPTER.require_concrete(value, name)
            value = np.asarray(value)
        value = convert_parameter(stack_tracers(value), name, is_integer)
        if type(value) is float or type(value) is int:
            if is_special_value(parameter, value):
                return value
            self.numbers[name] = value
            return ScalarIndex(len(self.numbers) - 1)
        if parameter.is_scalar and not (isinstance(value, Tracer) and value.ndim == 0):
            raise TypeError(f"{name} must be one number; got an array")
        self.has_arrays = True
        return convert_array(value, name)


def _infer_output(operation: Operation, spec: CallSpec, is_narrowed: bool) -> OutputSpec:
    """A default dtype follows JAX's. With `is_narrowed`, the caller converts a 64-bit output."""
    output = operation.infer_output(spec)
    dtype = jax_adapter.canonicalize_dtype(output.dtype)
    if dtype is not output.dtype and not is_narrowed:
        if spec.dtype is not None:
            raise UnsupportedError(jax_adapter.describe_narrowing(output.dtype))
        output = operation.infer_output(spec._replace(dtype=dtype))
    validate_element_count(output.shape)
    return output


@dataclass(slots=True)
class _PreparedDraw:
    """What a call's shapes, dtypes and options determine."""

    descriptor: CallDescriptor  # of the whole draw, without its shard
    spec: CallSpec
    output: OutputSpec
    increment: int

    def encode_numbers(self, numbers: Mapping[str, Any], check: bool = True) -> bytes:
        """Return the scalars' part of the words. With `check`, raise if one is invalid."""
        operation, values, words = self.descriptor.operation, {}, list[Any]()
        with default_float_mode():
            for name, number in numbers.items():
                is_integer = operation.parameters[name].role is Role.INTEGER
                values[name] = value = convert_parameter(number, name, is_integer)
                words += (*encode_scalar(value, is_integer), 0)[:WORDS_PER_SCALAR]
            if check:
                validate_scalar_arguments(operation, self.spec, self.output, values)
        return pack_words(words)


def _prepare_draw(
    descriptor: CallDescriptor, default_dtype_name: str, dtype: DType | None, shard: Any = None
) -> _PreparedDraw:
    """The `size` of `descriptor` is the caller's, and its `dtype` is not set yet."""
    operation, is_narrowed = descriptor.operation, descriptor.result_dtype is not None
    default_dtype = jax_adapter.canonicalize_dtype(DTYPES_BY_NAME[default_dtype_name])
    spec = descriptor.create_call_spec()._replace(
        default_dtype=default_dtype, dtype=dtype, shard=shard, check=False
    )
    output = _infer_output(operation, spec, is_narrowed)
    size = output.global_shape if descriptor.size is None else descriptor.size
    is_random = operation not in INTERNAL_OPERATIONS
    descriptor = descriptor._replace(
        size=size if is_random else None, dtype=None if is_narrowed else output.dtype.name
    )
    increment = output.compute_offset_increment(len(spec.batch_shape)) if is_random else 0
    return _PreparedDraw(descriptor, spec, output, increment)


@lru_cache(maxsize=1024)
def _prepare_whole_draw(is_x64: bool, *arguments: Any) -> _PreparedDraw:
    """`is_x64` is only part of the cache's key."""
    return _prepare_draw(*arguments)


def _select_shard(call: Call, output: OutputSpec) -> tuple[Call, int]:
    """Return the call of the shard of `output`, and its first position relative to the offset."""
    key_ndim = len(call.descriptor.key_shape or ())
    indices = output.shard.indices
    if key_ndim:
        key_indices = (np.array(x, np.int32) for x in indices[:key_ndim])
        keys = call.keys
        for axis, index in reversed(list(enumerate(key_indices))):
            keys = keys.take(index, axis)
        call = call._replace(keys=keys)
    axes = zip(output.global_shape[key_ndim:], indices[key_ndim:], strict=True)
    window = tuple(WindowAxis(length, x.step if isinstance(x, range) else 0) for length, x in axes)
    call = call.update_descriptor(size=output.shard.shape, window=window or None)
    return call, split_shard_offset(output, key_ndim)[1]


def _draw_wishart(call: Call, spec: CallSpec, output: OutputSpec) -> Any:
    """Kernels expect the host to have checked `df`, so replace a traced one that is invalid."""
    check, df = call.descriptor.operation.get_scalar_check(spec, output), call.arguments["df"]
    assert check is not None
    size = output.core_shape[0]
    is_valid = check.constraints[0].predicate(check.dtype, df.astype(float), size)
    call = call._replace(arguments={**call.arguments, "df": jnp.where(is_valid, df, size)})
    return jnp.where(is_valid, call.update_descriptor().bind_primitive(), jnp.nan)


def _raise_parameter_error(
    operation: Operation, common: CommonArguments, values: Sequence[Any], dtype: DType, start: Any
) -> NoReturn:
    """Repeat a call that failed at the `PhiloxState` `start` with NumPy, which names the cause."""
    settings = common.state.settings._replace(xp="numpy", device=CPU)
    host_state = GeneratorState(settings, common.state.keys, start.position)
    host_values = []
    for (name, parameter), value in zip(operation.parameters.items(), values, strict=True):
        value = value if parameter.role <= Role.OPTION else None
        is_array = parameter.is_numeric and arrays.get_array_adapter(value)
        host_values.append(copy_array_to_numpy(value, name) if is_array else value)
    run_operation(operation, None, *common._replace(state=host_state, dtype=dtype), *host_values)
    raise ValueError(f"an array parameter of {operation.name} is invalid")


def _is_unpartitioned(operand: Any) -> bool:
    return type(operand) is np.ndarray or jax_adapter.is_host_readable(operand)


def _draw_eagerly(
    descriptor: CallDescriptor, operands: Sequence[Any], written_buffers: list[JaxStateBuffer]
) -> Any:
    """Return the samples, or None if the call is checked and a parameter is invalid."""
    samples, *results = get_eager_function(descriptor)(*operands)
    if descriptor.is_checked and has_invalid_element(results.pop()):
        return None
    for buffer, array in zip(written_buffers, results, strict=True):
        buffer.array = array
    return samples


def draw_samples(operation: Operation, common: Sequence[Any], values: Sequence[Any]) -> Any:
    """Run a dispatcher's call whose output is a JAX array. `common` has its `CommonArguments`."""
    split = split_call(operation, common, values)
    if split is None or (entry := plan_cache.find_entry(split[0])) is None:
        return convert_and_draw(operation, CommonArguments._make(common), values, split=split)
    state, (_, numbers, array_operands, callback) = common[0], split
    scalar_bytes = entry.encode_numbers(numbers)
    with state.reserve_offsets(entry.increment) as start:
        samples = entry.draw_samples(start, scalar_bytes, array_operands)
        if samples is None:
            common = CommonArguments._make(common)
            _raise_parameter_error(operation, common, values, entry.output.dtype, start)
        return callback(samples) if callback else samples


def convert_and_draw(
    operation: Operation,
    common: CommonArguments,
    values: Sequence[Any],
    result_dtype: str | None = None,
    split: SplitCall | None = None,
) -> Any:
    """See `CallDescriptor.result_dtype`. With `split`, the call is cached if that is possible."""
    state, settings = common.state, common.state.settings
    raw_arguments = dict(zip(operation.parameters, values, strict=True))
    by_role = {x.role: raw_arguments[name] for name, x in operation.parameters.items()}
    if common.cuda_stream is not None:
        raise ValueError("XLA chooses the stream of a JAX array's draw; cuda_stream must be None")
    if operation not in INTERNAL_OPERATIONS:
        jax_adapter.require_seeding_trace(state.seeding_trace)
    keys = state.jax_keys.words if state.jax_keys else None
    if state.batched_keys is not None:
        keys = get_host_keys(state.batched_keys)[..., None].view(np.uint32)
    with default_float_mode():
        arguments = _Arguments(operation, raw_arguments)
        descriptor = CallDescriptor(
            operation,
            tuple(map(describe_argument, arguments.values.values())),
            settings.engine,
            settings.threads,
            key_shape=None if keys is None else keys.shape[:-KEY_AXIS_COUNT],
            size=None if common.size is None else validate_shape(common.size),
            result_dtype=result_dtype,
        )
        request = descriptor, settings.dtype, resolve_requested_dtype(common.dtype)
        if common.shard is None:
            draw = _prepare_whole_draw(jax.config.jax_enable_x64, *request)
        else:
            draw = _prepare_draw(*request, common.shard)
    has_traced_df = operation.name == "wishart" and "df" not in arguments.numbers
    scalar_bytes = draw.encode_numbers(arguments.numbers, check=not has_traced_df)
    call, shard_offset = Call(draw.descriptor, None, keys, arguments.values), 0
    if common.shard is not None:
        call, shard_offset = _select_shard(call, draw.output)
    can_fail = (arguments.has_arrays or operation.can_fail_with_scalars) and result_dtype != PACKED
    is_checked = can_fail and validate_boolean(common.check, "check") and state.jax_keys is None
    is_eager = jax_adapter.get_staging_trace() is None
    placement = by_role.get(Role.PLACEMENT) or get_placement(settings.xp, settings.device)
    jax_device = jax_adapter.get_committed_device(*placement) if is_eager else None
    state.validate_increment(draw.increment, draw.output.global_shape)
    with state.reserve_offsets(draw.increment) as start, allow_uploads():
        assert not isinstance(start, int)  # only a draw into GPU memory gets an address
        # `keys` replace this key. XLA would broadcast words that are all 0 in an extra kernel.
        key = start.key if keys is None else 1
        content = pack_words((key, start.c3, start.position + shard_offset)) + scalar_bytes
        call = Call(call.descriptor, np.frombuffer(content, np.uint32), *call[2:])
        operands = call.list_operands()
        if jax_device is not None:
            operands = jax.device_put(operands, jax_device)
            call = Call.from_operands(call.descriptor, operands)
        if has_traced_df:
            samples = _draw_wishart(call, draw.spec, draw.output)
        elif is_eager and all(map(_is_unpartitioned, operands)):
            descriptor = call.descriptor._replace(is_checked=is_checked)
            samples = _draw_eagerly(descriptor, operands, arguments.written_buffers)
            if split:
                fields = descriptor, draw.output, draw.increment, jax_device, draw.encode_numbers
                cache_entry(split, arguments.numbers, len(operands) - 1, EagerEntry(*fields))
        else:
            samples = call.bind_primitive()
        if samples is None:
            _raise_parameter_error(operation, common, values, draw.output.dtype, start)
        callback = by_role.get(Role.CALLBACK)
        return callback(samples) if callback else samples


def draw_user_samples(sampler: Sampler, common: CommonArguments, values: Sequence[Any]) -> Any:
    """Run a call of `draw_samples`. Integer results follow JAX's default dtype too."""
    values, float_dtype = list(map(stack_tracers, values)), common.state.settings.get_float_dtype()
    dtype = resolve_requested_dtype(common.dtype)
    operation, _ = sampler.resolve_operation(values, dtype, float_dtype)
    result_dtype = jax_adapter.canonicalize_dtype(operation.program.dtype)
    if dtype is None and result_dtype is not operation.program.dtype:
        operation, _ = sampler.resolve_operation(values, result_dtype, float_dtype)
    parameters = zip(values, operation.parameters.values(), strict=True)
    values = [value if x.is_numeric else None for value, x in parameters]  # a program has options
    return draw_samples(operation, common, values)
