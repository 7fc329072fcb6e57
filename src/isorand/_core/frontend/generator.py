"""`TracedGenerator`: the `rng` that a sampler receives, whose draws append nodes to the program."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.frontend.builder import ProgramBuilder, get_current_builder, reject_usage
from isorand._core.frontend.values import TracedValue, convert_operand, resolve_traced_dtype
from isorand._core.operations.elementwise import ElementwiseOperation
from isorand._core.operations.registry import OPERATIONS
from isorand._core.programs.program import WIDE_INTEGER, Opcode
from isorand.errors import UnsupportedError

_ARRAY_OPTIONS = ("size", "out", "shard", "cuda_stream", "check")


def _add_parameter(builder: ProgramBuilder, name: str, value: object, kind: ParameterKind) -> int:
    """A parameter keeps all of its precision, as it does in a built-in draw."""
    operand = convert_operand(value)
    if isinstance(operand, TracedValue):
        return operand.get_node(is_unrounded=operand.dtype.kind == "f")
    if kind is not ParameterKind.INTEGER:
        return builder.add_constant(operand, "float64")
    if operand % 1 != 0:
        reject_usage(f"{name} must be an integer; got {operand}", ValueError)
    return builder.add_constant(operand, WIDE_INTEGER)


def _select_dtype(builder: ProgramBuilder, distribution: Distribution, dtype: object) -> str:
    if dtype is None:
        return (
            distribution.default_dtype.name if distribution.default_dtype else builder.float_dtype
        )
    name = resolve_traced_dtype(dtype)
    if name not in (x.name for x in distribution.dtypes):
        reject_usage(f"{distribution.name} does not support dtype={name}", UnsupportedError)
    return name


class TracedGenerator:
    """Has the elementwise methods of `Generator`. Each call is one draw for each sample."""

    def __init__(self, method_class: type) -> None:
        self._method_class = method_class  # supplies the methods' signatures

    def __getattr__(self, name: str) -> Callable[..., TracedValue]:
        operation = OPERATIONS.get(name)
        if not isinstance(operation, ElementwiseOperation):
            names = sorted(k for k, x in OPERATIONS.items() if isinstance(x, ElementwiseOperation))
            reject_usage(
                f"rng.{name} is not available in a sampler; use an elementwise method: "
                + ", ".join(names),
                AttributeError,
            )
        return partial(self._draw_value, operation)

    def draw_samples(self, sampler: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """The same as `sampler(rng, *arguments, **keywords)`."""
        return sampler(self, *arguments, **keywords)

    def _bind_arguments(self, name: str, positional: Any, keywords: Any) -> dict[str, Any]:
        signature = inspect.signature(getattr(self._method_class, name))
        try:
            bound = signature.bind(self, *positional, **keywords)
        except TypeError as error:
            reject_usage(f"rng.{name}: {error}")
        for option in _ARRAY_OPTIONS:
            if bound.arguments.get(option) is not None:
                reject_usage(
                    f"rng.{name} draws one number in a sampler, so it takes no {option}; pass "
                    f"{option} to draw_samples, and draw several numbers with several calls"
                )
        bound.apply_defaults()
        return bound.arguments

    def _draw_value(
        self, operation: ElementwiseOperation, /, *positional: object, **keywords: object
    ) -> TracedValue:
        builder = get_current_builder("the rng of a sampler")
        method_arguments = self._bind_arguments(operation.name, positional, keywords)
        arguments = {
            name: x.convert(method_arguments[name], name) if x.convert else method_arguments[name]
            for name, x in operation.parameters.items()
        }
        distribution, values = operation.select_distribution(arguments)
        operands = [
            _add_parameter(builder, name, values[name], kind)
            for name, kind in distribution.parameters.items()
        ]
        dtype = _select_dtype(builder, distribution, method_arguments["dtype"])
        draw = builder.add_node(Opcode.DRAW, dtype, *operands, name=distribution.name)
        if dtype == "uint32":  # of `bits`
            return TracedValue(builder.add_conversion(draw, "int64"), draw)
        return TracedValue(draw)
