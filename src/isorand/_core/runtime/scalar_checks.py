"""A plan's `ScalarCheck` as a native function, which `execute_plan` calls before any kernel."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from llvmlite import ir

from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cpu.float_mode import define_ieee_mode_function
from isorand._core.backends.cpu.functions import emit_return
from isorand._core.backends.cpu.native import link_function
from isorand._core.distributions.base import Constraint, ParameterKind
from isorand._core.dsl import BOOL, U64, constant, emit_if
from isorand._core.dsl.memory import load_value
from isorand._core.dtypes import DType
from isorand._core.kernels.argument_block import ArgumentReader
from isorand._core.runtime.bindings import IntegerReference, Word, encode_scalar
from isorand._core.runtime.executor import INVALID_SCALAR, SUCCESS, LinkedLaunch
from isorand._core.runtime.launch_plan import ScalarCheck

# Each operand's name, and whether it is an integer.
_OperandTypes = tuple[tuple[str, bool], ...]


def _get_operand_types(check: ScalarCheck) -> _OperandTypes:
    return tuple(
        (name, isinstance(value, int | IntegerReference)) for name, value in check.operands.items()
    )


def _emit_function(
    module: ir.Module,
    name: str,
    constraints: tuple[Constraint, ...],
    dtype: DType,
    types: _OperandTypes,
) -> Any:
    with define_ieee_mode_function(module, 3, name) as (block, _, _):
        reader = ArgumentReader(lambda index: load_value(block + 8 * index, U64))
        values = {
            name: reader.read_scalar(ParameterKind.INTEGER if is_integer else ParameterKind.DOUBLE)
            for name, is_integer in types
        }
        for constraint in constraints:
            is_valid = constraint.predicate(dtype, *map(values.get, constraint.parameter_names))
            with emit_if(~(constant(True, BOOL) & is_valid), likely=False):  # it may be a bool
                emit_return(INVALID_SCALAR)
        emit_return(SUCCESS)
    return module


def emit_scalar_check(module: ir.Module, function_name: str, check: ScalarCheck) -> None:
    """Define a launcher that evaluates `check` on the block from `encode_scalar_check`."""
    _emit_function(module, function_name, check.constraints, check.dtype, _get_operand_types(check))


def encode_scalar_check(check: ScalarCheck) -> Iterator[Word]:
    for name, is_integer in _get_operand_types(check):
        yield from encode_scalar(check.operands[name], is_integer)


def _emit_module(constraints: tuple[Constraint, ...], dtype: DType, types: _OperandTypes) -> Any:
    return _emit_function(ir.Module(), "run", constraints, dtype, types)


def get_check_emitter(check: ScalarCheck) -> partial[Any]:
    """Return the function that emits the module of `link_scalar_check`."""
    return partial(_emit_module, check.constraints, check.dtype, _get_operand_types(check))


@memoize_compilation
def _compile_function(*arguments: Any) -> int:
    return link_function(partial(_emit_module, *arguments))


def link_scalar_check(check: ScalarCheck) -> LinkedLaunch:
    address = _compile_function(*get_check_emitter(check).args)
    return LinkedLaunch(address, 0, tuple(encode_scalar_check(check)))
