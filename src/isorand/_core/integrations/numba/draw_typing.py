"""The sampler and the result type that the argument types of a sampling method select."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numba.core import errors, types
from numba.np.numpy_support import as_dtype, from_dtype

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dtypes import DTYPES_BY_NAME, DType, resolve_dtype
from isorand._core.integrations.numba.generator_type import GeneratorType
from isorand._core.integrations.numba.layout import SamplerSpec
from isorand._core.operations.elementwise import ElementwiseOperation
from isorand._core.operations.operation import Role

_UNSUPPORTED_OPTIONS = {"shard": None, "cuda_stream": None, "check": True}


class Argument(NamedTuple):
    type: Any
    value: Any = None  # its LLVM value, during lowering


class TypedDraw(NamedTuple):
    spec: SamplerSpec
    parameters: list[Argument]  # in the distribution's order; `value` may be a Python default
    size: Argument | None
    out: Argument | None
    result_type: Any


def _get_constant(name: str, argument_type: Any) -> Any:
    if isinstance(argument_type, types.Omitted):
        return argument_type.value
    if isinstance(argument_type, types.NoneType):
        return None
    if not isinstance(argument_type, types.Literal):
        raise errors.TypingError(f"{name} must be a constant in Numba; got {argument_type}")
    return argument_type.literal_value


def _is_none(argument_type: Any) -> bool:
    is_omitted = isinstance(argument_type, types.Omitted)
    return argument_type.value is None if is_omitted else isinstance(argument_type, types.NoneType)


def get_number_kind(name: str, number_type: Any) -> str:
    """Return the kind of the 64-bit type that holds every value of `number_type`."""
    number_type = types.unliteral(number_type)
    if isinstance(number_type, types.Float):
        return "f"
    if not isinstance(number_type, types.Integer | types.Boolean):
        raise errors.TypingError(f"{name} must be a real number; got {number_type}")
    return "u" if number_type == types.uint64 else "i"


def _resolve_dtype(dtype_type: Any) -> DType:
    if isinstance(dtype_type, types.DTypeSpec):
        return resolve_dtype(as_dtype(dtype_type.dtype))
    if isinstance(dtype_type, types.Function):  # float, int or bool
        return resolve_dtype(dtype_type.typing_key)
    return resolve_dtype(_get_constant("dtype", dtype_type))


def _select_dtype(
    distribution: Distribution, default_name: str, dtype_type: Any, out: Argument | None
) -> DType:
    dtype = distribution.default_dtype or DTYPES_BY_NAME[default_name]
    if out:
        dtype = out_dtype = resolve_dtype(as_dtype(out.type.dtype), "the dtype of out")
    if not _is_none(dtype_type):
        dtype = _resolve_dtype(dtype_type)
    if out and dtype is not out_dtype:
        raise errors.TypingError(f"out has dtype {out_dtype}, but dtype={dtype} was requested")
    allowed = [x for x in distribution.dtypes if x.kind != "f" or x.itemsize > 2]
    if dtype not in allowed:
        names = ", ".join(map(str, allowed))
        raise errors.TypingError(f"dtype must be one of {names} in Numba; got {dtype}")
    return dtype


def _count_size_axes(size_type: Any) -> int:
    lengths = size_type if isinstance(size_type, types.BaseTuple) else [size_type]
    if not all(isinstance(x, types.Integer) for x in lengths):
        raise errors.TypingError(f"size must be an integer or a tuple of integers; got {size_type}")
    return len(lengths)


def _convert_parameter(argument: Argument | int) -> Argument:
    if not isinstance(argument, Argument):  # `integers` without `high` has the constant low 0
        return Argument(types.int64, argument)
    if isinstance(argument.type, types.Omitted):
        return Argument(types.float64, argument.type.value)
    return argument


def resolve_draw(
    operation: ElementwiseOperation, generator_type: GeneratorType, arguments: Mapping[str, Any]
) -> TypedDraw:
    """`arguments` has an `Argument` for each parameter of the method."""
    for name, default in _UNSUPPORTED_OPTIONS.items():
        if name in arguments and _get_constant(name, arguments[name].type) is not default:
            raise errors.TypingError(f"{name} must be {default} in Numba")
    given = {name: None if _is_none(x.type) else x for name, x in arguments.items()}
    for name, parameter in operation.parameters.items():
        if parameter.role is Role.OPTION and parameter.convert:
            given[name] = parameter.convert(_get_constant(name, arguments[name].type), name)
        elif given[name] is None and not parameter.is_optional:
            raise errors.TypingError(f"{name} must be a real number; got None")
    distribution, values = operation.select_distribution(given)
    parameters = [_convert_parameter(values[name]) for name in distribution.parameters]
    kinds, axis_counts = "", []
    for (name, kind), (value_type, _) in zip(
        distribution.parameters.items(), parameters, strict=True
    ):
        is_array = isinstance(value_type, types.Array)
        number_kind = get_number_kind(name, value_type.dtype if is_array else value_type)
        kinds += number_kind if kind is ParameterKind.INTEGER else "f"
        axis_counts += [value_type.ndim] if is_array else []
    size, out = given["size"], given["out"]
    if out and not (isinstance(out.type, types.Array) and out.type.mutable):
        raise errors.TypingError(f"out must be a writable array; got {out.type}")
    dtype = _select_dtype(distribution, generator_type.float_dtype, arguments["dtype"].type, out)
    result_type = from_dtype(np.dtype(dtype.name))
    if size or out or any(axis_counts):
        ndim = _count_size_axes(size.type) if size else out.type.ndim if out else max(axis_counts)
        if max(axis_counts, default=0) > ndim or (out and out.type.ndim != ndim):
            raise errors.TypingError(
                f"out must have the {ndim} axes of the draw, and no parameter may have more"
            )
        result_type = out.type if out else types.Array(result_type, ndim, "C")
    spec = SamplerSpec(distribution, dtype, generator_type.engine, kinds)
    return TypedDraw(spec, parameters, size, out, result_type)
