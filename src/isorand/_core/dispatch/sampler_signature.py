"""The parameters of a user-defined sampler, and the types of the arguments of one call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from operator import is_
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.conversion import HostSequence, convert_parameter
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dtypes import DType, resolve_dtype
from isorand._core.frontend.arguments import ArgumentType
from isorand._core.runtime.bindings import MAX_PARAMETER_COUNT
from isorand._core.validation import validate_integer

_MAX_ARGUMENT_COUNT = MAX_PARAMETER_COUNT - 5  # a histogram adds five parameters, and a plan two
_RESERVED_NAMES = frozenset(CommonArguments._fields) - {"state"}
_PARTIAL_ADVICE = (
    "a value that is not a number or an array with define_sampler(functools.partial(...))"
)


def _get_array_type(array: object, name: str) -> ArgumentType:
    if hasattr(array, "dtype") and hasattr(array, "shape"):
        return ArgumentType(
            resolve_dtype(array.dtype, f"the dtype of {name}").name, len(array.shape)
        )
    adapter = arrays.get_array_adapter(array)
    assert adapter is not None
    view = adapter.create_view(array, name, None)
    return ArgumentType(view.dtype.name, len(view.shape))


def get_argument_type(value: object, name: str) -> ArgumentType:
    """Classify `value` as the native dispatcher does for `Role.DYNAMIC`."""
    if type(value) is float:
        return ArgumentType("float64")
    if value is None or isinstance(value, bool | np.bool_ | str):
        return ArgumentType(None, option=bool(value) if isinstance(value, np.bool_) else value)
    try:
        converted = convert_parameter(value, name)
    except TypeError as error:
        raise TypeError(f"{error}. Bind {_PARTIAL_ADVICE}") from None
    if not isinstance(converted, float):
        return _get_array_type(
            converted.array if type(converted) is HostSequence else converted, name
        )
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, Integral):
        return ArgumentType("float64")
    validate_integer(number, name, -(2**63), 2**63 - 1)
    return ArgumentType("int64")


def get_requested_dtype(dtype: object, out: object) -> DType | None:
    """Return `dtype`, or else that of `out`. An invalid `out` is reported later."""
    if dtype is None and arrays.get_array_adapter(out):
        dtype = _get_array_type(out, "out").dtype
    return None if dtype is None else resolve_dtype(dtype)


def _list_signature_sources(function: object) -> list[Any]:
    """Return the objects from which `inspect.signature(function)` follows."""
    if isinstance(function, partial):
        keywords = function.keywords
        return [*keywords, *keywords.values(), *_list_signature_sources(function.func)]
    if isinstance(function, MethodType):
        return _list_signature_sources(function.__func__)
    if hasattr(function, "__wrapped__"):
        return _list_signature_sources(function.__wrapped__)
    if isinstance(function, FunctionType):
        return [function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values()]
    method = type(function).__call__
    return _list_signature_sources(method) if isinstance(method, FunctionType) else []


def _has_object_default(parameter: inspect.Parameter) -> bool:
    """Return whether the default is an object that no kernel can receive, such as a function."""
    if parameter.default is parameter.empty or parameter.kind is parameter.POSITIONAL_ONLY:
        return False
    try:
        get_argument_type(parameter.default, parameter.name)
    except TypeError:
        return True
    except ValueError:  # reported by a call that uses the default
        pass
    return False


def _validate_parameters(signature: inspect.Signature) -> None:
    parameters = list(signature.parameters.values())
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise TypeError(f"a sampler's first parameter must be the generator; got {signature}")
    if parameters[0].name in ("self", "cls"):
        raise TypeError(
            f"a sampler's first parameter must be the generator; got {signature}. For a method, "
            "remove the decorator and call isorand.define_sampler(instance.method)"
        )
    for x in parameters[1:]:
        if x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD):
            raise TypeError(f"each parameter of a sampler must have its own name; got {x}")
        if x.name in _RESERVED_NAMES:
            raise TypeError(
                f"{x.name} is an argument of draw_samples; rename the sampler's parameter"
            )


def _compile_binder(name: str, parameters: Sequence[inspect.Parameter]) -> Callable[..., Any]:
    """Return a function that has `parameters` and returns their values as a tuple.

    `Signature.bind` would cost several times as much as a small draw.
    """
    plain = inspect.Signature([inspect.Parameter(x.name, x.kind) for x in parameters])
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(f"def bind{plain}: return ({''.join(f'{x.name},' for x in parameters)})", namespace)
    binder: FunctionType = namespace["bind"]
    optional = [x for x in parameters if x.default is not x.empty]
    binder.__defaults__ = tuple(x.default for x in optional if x.kind is not x.KEYWORD_ONLY)
    binder.__kwdefaults__ = {x.name: x.default for x in optional if x.kind is x.KEYWORD_ONLY}
    binder.__qualname__ = name
    return binder


class SamplerSignature:
    """The parameters of a function after `rng`, except those whose default is another object."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        signature = inspect.signature(function)
        _validate_parameters(signature)
        self._function, self._sources = function, _list_signature_sources(function)
        self.parameters: dict[str, inspect.Parameter] = {}
        self._fixed_names: list[str] = []
        for x in list(signature.parameters.values())[1:]:
            if _has_object_default(x):
                self._fixed_names.append(x.name)
            else:
                self.parameters[x.name] = x.replace(kind=x.KEYWORD_ONLY) if self._fixed_names else x
        self.names, parameters = tuple(self.parameters), list(self.parameters.values())
        if len(parameters) > _MAX_ARGUMENT_COUNT:
            raise TypeError(
                f"a sampler may have at most {_MAX_ARGUMENT_COUNT} parameters after the generator; "
                f"got {len(parameters)}. Pass the others in an array, and index it"
            )
        self.bind_values = _compile_binder(name, parameters)
        # A call with this many positional arguments and no keywords needs no `bind_values`.
        is_positional = all(x.kind is not x.KEYWORD_ONLY for x in parameters)
        self.positional_count = len(parameters) if is_positional else -1

    def is_current(self) -> bool:
        """Return whether the function still has the same code and defaults."""
        sources = _list_signature_sources(self._function)
        return len(sources) == len(self._sources) and all(map(is_, sources, self._sources))

    def bind_arguments(
        self, arguments: Sequence[object], keywords: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        """`bind_values`, with advice in its error."""
        try:
            return self.bind_values(*arguments, **keywords)  # type: ignore[no-any-return]
        except TypeError as error:
            message = str(error)
        if self._fixed_names:
            message += f"; {', '.join(self._fixed_names)} cannot be passed. Bind {_PARTIAL_ADVICE}"
        elif len(arguments) > len(self.names):
            message += "; pass size and the method's other options by keyword"
        raise TypeError(message)
