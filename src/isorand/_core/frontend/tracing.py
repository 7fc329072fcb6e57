"""Tracing a sampler's function for the types of one call."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dtypes import DTYPES_BY_NAME, UINT32, DType
from isorand._core.frontend.arguments import ArgumentType, TracedArgument
from isorand._core.frontend.builder import ProgramBuilder, use_builder
from isorand._core.frontend.generator import TracedGenerator
from isorand._core.frontend.values import (
    TracedValue,
    add_operand,
    convert_operand,
    promote_operands,
)
from isorand._core.operations.sampler import SamplerOperation, get_sampler_operation
from isorand._core.programs.program import Argument, Form, Opcode, Program
from isorand._core.validation import format_value
from isorand.errors import UnsupportedError

_NUMBER_TYPES = (TracedValue, int, float)


class CallTypes(NamedTuple):
    """All that a trace may know of a call."""

    arguments: tuple[ArgumentType, ...]
    dtype: DType | None  # that of `dtype` or `out`
    default_dtype: DType  # the generator's float dtype

    @property
    def float_dtype(self) -> DType:
        """The dtype of float results."""
        return self.dtype if self.dtype and self.dtype.kind == "f" else self.default_dtype


def _describe_function(function: Callable[..., Any]) -> str:
    function = function.func if isinstance(function, partial) else function
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def _convert_results(result: object, description: str) -> list["TracedValue | float"]:
    items = list(result) if isinstance(result, tuple | list) else [result]
    is_valid = [isinstance(x, _NUMBER_TYPES) or getattr(x, "shape", None) == () for x in items]
    if not (items and all(is_valid)):
        raise TypeError(
            f"{description} must return a number or a tuple of numbers; got {format_value(result)}"
        )
    return list(map(convert_operand, items))


def _select_output_dtype(result_dtype: str, types: CallTypes, description: str) -> DType:
    """Results convert to their own kind or a higher one, as under NumPy's "same_kind" rule."""
    kind = DTYPES_BY_NAME[result_dtype].kind
    if types.dtype is None:
        return types.default_dtype if kind == "f" else DTYPES_BY_NAME[result_dtype]
    if types.dtype.kind not in {"f": "f", "i": "fiu", "b": "fiub"}[kind]:
        raise UnsupportedError(
            f"{description} returns {result_dtype}, which dtype={types.dtype} cannot hold; convert "
            "the result with astype, or pass another dtype"
        )
    return types.dtype


def _is_raw_word(builder: ProgramBuilder, result: object) -> bool:
    """Return whether `result` is that of `rng.bits()`, which is traced as an int64."""
    if not isinstance(result, TracedValue):
        return False
    return builder.nodes[result.get_node(is_unrounded=True)].dtype == UINT32.name


def _retype_sole_draw(
    builder: ProgramBuilder, result: "TracedValue | float", dtype: DType
) -> int | None:
    """If `result` is a draw that nothing else uses, make it in `dtype`, and return its node.

    The sampler then equals the built-in method in every dtype, such as float16 or uint64.
    """
    if not isinstance(result, TracedValue):
        return None
    own_nodes = draw, _ = result.get_node(is_unrounded=True), result.get_node()
    node = builder.nodes[draw]
    if node.opcode != Opcode.DRAW or dtype not in DISTRIBUTIONS[node.name].dtypes:
        return None
    others = (x for index, x in enumerate(builder.nodes) if index not in own_nodes)
    is_used = any(operand in own_nodes for x in others for operand in x.operands)
    has_own_precision = node.type.kind == "f" and node.dtype != builder.float_dtype
    if is_used or has_own_precision:
        return None
    builder.nodes[draw] = node._replace(dtype=dtype.name)
    return draw


def _add_result(
    builder: ProgramBuilder, result: "TracedValue | float", dtype: DType, description: str
) -> int:
    own_dtype = promote_operands(builder, [result])
    node_index = add_operand(builder, result, own_dtype)
    source = DTYPES_BY_NAME[own_dtype]
    if (
        dtype.kind == "f"
        or dtype.min_value <= source.min_value <= source.max_value <= dtype.max_value
    ):
        return node_index
    node_index = builder.add_node(Opcode.NARROW, dtype.name, node_index)
    builder.locations[node_index] = description
    return node_index


def _trace_program(
    function: Callable[..., Any],
    parameters: Mapping[str, inspect.Parameter],
    types: CallTypes,
    max_iterations: int,
    method_class: type,
) -> tuple[Program, tuple[str, ...]]:
    """Return the program, and the source locations of its nodes."""
    builder, description = (
        ProgramBuilder(types.float_dtype.compute_dtype),
        _describe_function(function),
    )
    with use_builder(builder):
        values = {
            name: option if dtype is None else TracedArgument(builder, name, dtype, ndim)
            for name, (dtype, ndim, option) in zip(parameters, types.arguments, strict=True)
        }
        keywords = {
            k: x for k, x in values.items() if parameters[k].kind is parameters[k].KEYWORD_ONLY
        }
        positional = [value for name, value in values.items() if name not in keywords]
        try:
            returned = function(TracedGenerator(method_class), *positional, **keywords)
        except ValueError as error:
            # NumPy replaces the error of `array[index] = traced_value`, which has the remedy.
            if isinstance(error.__cause__, TypeError) and "with a sequence" in str(error):
                raise error.__cause__.with_traceback(error.__traceback__) from None
            raise
        results, is_tuple = (
            _convert_results(returned, description),
            isinstance(returned, tuple | list),
        )
        dtype = _select_output_dtype(promote_operands(builder, results), types, description)
        if types.dtype is None and _is_raw_word(builder, returned):
            dtype = UINT32
        draw = None if is_tuple else _retype_sole_draw(builder, results[0], dtype)
        result_nodes = (
            [_add_result(builder, x, dtype, description) for x in results]
            if draw is None
            else [draw]
        )
    arguments = tuple(
        x.create_argument() if isinstance(x, TracedArgument) else Argument(name, Form.OPTION.value)
        for name, x in values.items()
    )
    program = Program(
        arguments,
        tuple(builder.nodes),
        tuple(result_nodes),
        (len(results),) if is_tuple else (),
        dtype.name,
        builder.float_dtype,
        max_iterations,
    )
    return program, tuple(builder.locations)


def trace_sampler(
    function: Callable[..., Any],
    parameters: Mapping[str, inspect.Parameter],
    types: CallTypes,
    max_iterations: int,
    method_class: type,
    previous_program: Program | None,
) -> SamplerOperation:
    """`parameters` are those of `function` after `rng`, and `method_class` has `rng`'s methods.

    A result other than `previous_program` must be confirmed by a second trace.
    """
    arguments = function, parameters, types, max_iterations, method_class
    program, locations = _trace_program(*arguments)
    if program != previous_program and program != _trace_program(*arguments)[0]:
        raise TypeError(
            f"two traces of {_describe_function(function)} differ, so it uses another random "
            "generator or changes its own inputs. That would give every sample the same number; "
            "draw from the sampler's first parameter, and pass other values as arguments"
        )
    return get_sampler_operation(program, locations)
