"""The public functions for numba-cuda: their typing, and the conversion of their arguments.

A stream is a tuple of uint64: the key, c3, and one zero for each engine before its own. Its type
therefore identifies the engine.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numba.cuda import types
from numba.cuda.core.errors import TypingError
from numba.cuda.extending import intrinsic, overload

from isorand._core.distributions.base import ParameterKind
from isorand._core.dsl import F32, F64, U32, U64
from isorand._core.dtypes import FLOAT64
from isorand._core.engines.registry import DEFAULT_ENGINE, ENGINES
from isorand._core.integrations.device_code import samplers
from isorand._core.integrations.device_code.fragment import Fragment, Operand
from isorand._core.integrations.device_code.numba_lowering import emit_fragments, emit_samples
from isorand._core.integrations.device_code.python_interface import (
    DeviceFunction,
    execute_source,
    select_sampler,
)
from isorand._core.kernels.inline_samples import InlineSampler
from isorand.errors import UnsupportedError

_STREAM_TYPES = {types.UniTuple(types.uint64, 2 + i): name for i, name in enumerate(ENGINES)}
# Numba binds keywords and defaults from the signatures of real functions, so these are generated.
_PUBLIC_FUNCTION = """
def {name}({parameters}):
    '''{docstring}'''
    raise_host_call_error("{name}")

@overload({name}, target="cuda")
def select_implementation({parameters}):
    draw_samples = create_intrinsic(dtype)

    def call_intrinsic({parameters}):
        return draw_samples(stream, position, ({arguments}))

    return call_intrinsic
"""


def encode_stream(words: Sequence[int], engine: str) -> tuple[np.uint64, ...]:
    """Return the kernel argument for the stream (k0, k1, c3) of `engine`."""
    k0, k1, c3 = words
    return tuple(map(np.uint64, [k0 | k1 << 32, c3, *[0] * list(ENGINES).index(engine)]))


def raise_host_call_error(name: str) -> None:
    raise UnsupportedError(
        f"isorand.numba_cuda.{name} can be called only in a numba.cuda.jit function; "
        "on the host, use a Generator"
    )


def _select_engine(stream_type: Any) -> str:
    if isinstance(stream_type, types.Integer):
        return DEFAULT_ENGINE
    if stream_type not in _STREAM_TYPES:
        raise TypingError(f"stream must be an integer or come from get_stream; got {stream_type}")
    return _STREAM_TYPES[stream_type]


def _validate_number_type(type: Any, name: str, is_integer: bool) -> None:
    if not isinstance(type, types.Integer | types.Boolean) and (
        is_integer or not isinstance(type, types.Float)
    ):
        raise TypingError(
            f"{name} must be {'an integer' if is_integer else 'a number'}; got {type}"
        )


def _convert_float(builder: Any, value: Any, source: Operand, result: Operand) -> Any:
    """Convert between float32 and float64 in assembly, since `fastmath` would flush subnormals."""
    rounding = ".rn" if result.type == F32 else ""
    statement = f"cvt{rounding}.f{result.type.bits}.f{source.type.bits} {result.name},{source.name}"
    fragment = Fragment((result,), (source,), (statement,))
    return emit_fragments(builder, [fragment], DEFAULT_ENGINE, {source.name: value})[result.name]


def _convert_stream(context: Any, builder: Any, value: Any, type: Any) -> dict[str, Any]:
    if isinstance(type, types.Integer):
        return {"key": context.cast(builder, value, type, types.uint64), "c3": U32.to_llvm()(0)}
    c3 = builder.trunc(builder.extract_value(value, 1), U32.to_llvm())
    return {"key": builder.extract_value(value, 0), "c3": c3}


def _convert_parameters(
    context: Any, builder: Any, sampler: InlineSampler, values: Any, value_types: Any
) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each operand, from the tuple `values`."""
    operands = iter(samplers.list_parameter_operands(sampler))
    for index, kind in enumerate(sampler.distribution.parameters.values()):
        operand, value, type = (
            next(operands),
            builder.extract_value(values, index),
            value_types[index],
        )
        if kind is ParameterKind.INTEGER:
            low = context.cast(builder, value, type, types.uint64)
            high = (
                builder.ashr(low, low.type(63)) if getattr(type, "signed", False) else low.type(0)
            )
            yield operand.name, low
            yield next(operands).name, builder.trunc(high, U32.to_llvm())
            continue
        source = Operand("source", F32 if type == types.float32 else F64)
        if source.type == F64:
            value = context.cast(builder, value, type, types.float64)
        is_converted = source.type != operand.type
        yield (
            operand.name,
            _convert_float(builder, value, source, operand) if is_converted else value,
        )


def _resolve_sample_type(dtype: Any) -> Any:
    """Return the Numba type of the `dtype` argument, which may be omitted."""
    if isinstance(dtype, types.Omitted):
        dtype = dtype.value
    if isinstance(dtype, type):
        return getattr(types, "boolean" if dtype is np.bool_ else dtype.__name__)
    if not isinstance(dtype, types.DTypeSpec):
        raise TypingError(f"dtype must be a type such as np.float32; got {dtype}")
    return dtype.dtype


@cache
def _create_sample_intrinsic(function: DeviceFunction, sample_type: Any) -> Any:
    distribution, width = function
    try:
        sampler = select_sampler(distribution.name, str(sample_type).removeprefix("__nv_"))
    except UnsupportedError as error:
        raise TypingError(str(error)) from None
    result_type = sample_type if width == 1 else types.UniTuple(sample_type, width)

    def draw_samples(_: Any, stream: Any, position: Any, parameters: Any) -> Any:
        engine = _select_engine(stream)
        _validate_number_type(position, "position", is_integer=True)
        for (name, kind), type in zip(distribution.parameters.items(), parameters, strict=True):
            _validate_number_type(type, name, is_integer=kind is ParameterKind.INTEGER)

        def generate_code(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
            inputs = _convert_stream(context, builder, arguments[0], stream)
            inputs["position"] = context.cast(builder, arguments[1], position, types.uint64)
            inputs.update(_convert_parameters(context, builder, sampler, arguments[2], parameters))
            value_type = context.get_value_type(sample_type)
            operands = emit_samples(builder, sampler, width, engine, inputs)
            samples = [builder.trunc(x, value_type) for x in operands]
            return samples[0] if width == 1 else context.make_tuple(builder, result_type, samples)

        return result_type(stream, position, parameters), generate_code

    return intrinsic(draw_samples)


def _create_intrinsic(function: DeviceFunction, dtype: Any) -> Any:
    return _create_sample_intrinsic(function, _resolve_sample_type(dtype))


def define_public_function(function: DeviceFunction, generator_class: type) -> Any:
    """Return `function` for numba-cuda, with the defaults of `generator_class`."""
    default_dtype = function.distribution.default_dtype or FLOAT64
    source = _PUBLIC_FUNCTION.format(
        name=function.name,
        parameters=f"{function.format_parameters(generator_class)}, dtype=np.{default_dtype}",
        docstring=function.format_docstring(default_dtype, "A tuple of {width} samples."),
        arguments="".join(f"{name}, " for name in function.distribution.parameters),
    )
    namespace = {
        "__name__": "isorand.numba_cuda",
        "create_intrinsic": partial(_create_intrinsic, function),
        "np": np,
        "overload": overload,
        "raise_host_call_error": raise_host_call_error,
    }
    return execute_source(source, f"numba_cuda.{function.name}", namespace)[function.name]


def create_child_stream_function(domain: int, name: str) -> Callable[[Any, Any], Any]:
    """Return device code for the child in `domain` of a stream and an integer called `name`."""

    @intrinsic
    def derive_child(_: Any, stream: Any, index: Any) -> Any:
        engine = _select_engine(stream)
        _validate_number_type(index, name, is_integer=True)
        result_type = next(x for x, x_engine in _STREAM_TYPES.items() if x_engine == engine)

        def generate_code(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
            inputs = _convert_stream(context, builder, arguments[0], stream)
            inputs["index"] = context.cast(builder, arguments[1], index, types.uint64)
            inputs["domain"] = U32.to_llvm()(domain)
            values = emit_fragments(builder, [samplers.compile_child_stream()], engine, inputs)
            words = [values["child_key"], builder.zext(values["child_c3"], U64.to_llvm())]
            padding = [U64.to_llvm()(0)] * (len(result_type) - len(words))
            return context.make_tuple(builder, result_type, words + padding)

        return result_type(stream, index), generate_code

    return derive_child  # type: ignore[no-any-return]
