"""Keyword arguments for custom kernels, so that a launch and its kernel agree on the order."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from isorand._core.dsl import F64
from isorand._core.kernels.argument_block import Axis, get_float_bits
from isorand._core.kernels.matrix_tiles import PanelsArgument
from isorand._core.kernels.rows import ElementsArgument, RowsArgument, SamplePositions
from isorand._core.kernels.shared_tiles import read_tile_grid
from isorand._core.kernels.tracing import CustomKernelSpec, KernelContext
from isorand._core.symbolic.integers import SymbolicInteger

_READERS: dict[str, Callable[..., Any]] = {
    "word": lambda context: context.reader.read_word(),
    "real": lambda context: context.reader.read_word().bitcast_to(F64),
    "axis": lambda context: context.reader.read_fields(Axis),
    "constexpr": lambda _, value: value,
    "elements": ElementsArgument,
    "rows": RowsArgument,
    "panels": PanelsArgument,
    "grid": read_tile_grid,
    "origins": SamplePositions,
}


class PackedArgument(NamedTuple):
    """A kernel argument, split into its compile-time and run-time parts.

    `reader_spec` is a key of `_READERS` followed by that reader's compile-time arguments. `words`
    is the data that the reader consumes from the argument block.
    """

    reader_spec: tuple[Hashable, ...]
    words: tuple[Any, ...] = ()  # integers, or references that a plan relocates


def mark_constexpr(value: Hashable) -> PackedArgument:
    """Mark `value` as a compile-time constant that the kernel is specialized for."""
    return PackedArgument(("constexpr", value))


def invoke_body(
    context: KernelContext, body: Callable[..., None], names: tuple[str, ...], *reader_specs: Any
) -> None:
    """Read each argument from the argument block, and trace `body` with them as keywords."""
    arguments = [
        _READERS[reader_name](context, *reader_arguments)
        for reader_name, *reader_arguments in reader_specs
    ]
    body(context, **dict(zip(names, arguments, strict=True)))


def bind_kernel_arguments(
    body: Callable[..., None], arguments: Mapping[str, Any]
) -> tuple[CustomKernelSpec, list[Any]]:
    """Return the kernel spec for `body` and the words of its `arguments`.

    `body` receives an int as a U64, a float as an F64, an `Axis` as an `Axis` of U64, and a
    `PackedArgument` as its reader's result. Any other value is a compile-time constant.
    """
    reader_specs, words = [], list[Any]()
    value_words: tuple[Any, ...]
    for value in arguments.values():
        value_type = type(value)
        if value_type is int or value_type is SymbolicInteger:
            reader_spec, value_words = ("word",), (value,)
        elif value_type is PackedArgument:
            reader_spec, value_words = value
        elif value_type is float:
            reader_spec, value_words = ("real",), (get_float_bits(value),)
        elif value_type is Axis:
            reader_spec, value_words = ("axis",), value
        else:
            reader_spec, value_words = ("constexpr", value), ()  # type: ignore[assignment]
        reader_specs.append(reader_spec)
        words += value_words
    return CustomKernelSpec(invoke_body, (body, tuple(arguments), *reader_specs)), words
