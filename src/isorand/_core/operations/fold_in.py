"""Deriving batched keys: a Philox stream for each element of an array of numbers."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

from isorand._core.arrays.conversion import convert_number
from isorand._core.dtypes import INT64
from isorand._core.kernels.fold_in import NUMBER_CONSTRAINT, derive_streams
from isorand._core.kernels.thread_groups import SINGLE_THREAD
from isorand._core.operations.array_spec import ArraySpec, pack_elements
from isorand._core.operations.error_messages import (
    read_element,
    unravel_index,
    validate_constraints,
)
from isorand._core.operations.operation import (
    CallSpec,
    Operation,
    Parameter,
    Role,
    create_scalar_check,
)
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.shapes import broadcast_shapes, create_full_shard
from isorand._core.runtime.launch_plan import OutputSpec, ScalarCheck, Shape

_NUMBER_NAMES = "number", "next_number"
_CONSTRAINTS = {x: NUMBER_CONSTRAINT._replace(parameter_names=(x,)) for x in _NUMBER_NAMES}
_CHILD_COST = 8  # in elements


def _select_operands(arguments: Mapping[str, Any]) -> dict[str, Any]:
    operands = {name: arguments[name] for name in ("key", "c3", *_NUMBER_NAMES)}
    if parents := arguments["parent_keys"]:
        keys = parents._replace(shape=parents.shape[:-1], strides=parents.strides[:-1])
        operands |= {"key": keys, "c3": keys._replace(address=keys.address + 8)}
    return operands


def _raise_number_error(shape: Shape, arguments: Mapping[str, Any], index: int) -> None:
    for value in (arguments[name] for name in _NUMBER_NAMES if arguments[name] is not None):
        number = convert_number(read_element(value, shape, index)[0], "number", is_integer=True)
        location = f" at index {unravel_index(index, shape)}"
        validate_constraints([NUMBER_CONSTRAINT], INT64, {"number": number}, location)


class FoldInOperation(Operation):
    """The parent is either `key` and `c3`, or `parent_keys`. Keys are signed, as int64 holds them.

    `generator_state` is the address of the children's `DeviceGeneratorState`, if each replay of a
    CUDA graph must restart their offset.
    """

    name = "fold_in"

    def __init__(self) -> None:
        optional_integer = Parameter(Role.INTEGER, is_optional=True)
        self.parameters = {
            "number": Parameter(Role.INTEGER),
            "next_number": optional_integer,
            "key": optional_integer,
            "c3": optional_integer,
            "parent_keys": Parameter(Role.INTEGER, core_ndim=1, is_optional=True),
            "domain": Parameter(Role.OPTION),
            "generator_state": optional_integer,
            "placement": Parameter(Role.PLACEMENT),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        operands = _select_operands(call.arguments)
        arrays = (operands[name] for name in (*_NUMBER_NAMES, "key"))
        shapes = tuple(x.shape for x in arrays if isinstance(x, ArraySpec))
        if (shape := broadcast_shapes(((), *shapes))) is None:
            found = " and ".join(map(str, shapes))
            raise ValueError(f"the numbers and the streams must broadcast; got shapes {found}")
        return OutputSpec(shape, create_full_shard(shape), INT64, (2,), positions_per_sample=0)

    def get_scalar_check(self, call: CallSpec, output: OutputSpec) -> ScalarCheck | None:
        numbers = {x: call.arguments[x] for x in _NUMBER_NAMES if call.arguments[x] is not None}
        return create_scalar_check([_CONSTRAINTS[x] for x in numbers], INT64, numbers)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        builder.is_random, shape = False, builder.output.shard.shape
        operands = _select_operands(arguments)
        arrays = {name: x for name, x in operands.items() if isinstance(x, ArraySpec)}
        # Every integer is a valid number, so only floats make the host wait for a check.
        has_floats = any(x.dtype.kind == "f" for x in arrays.values())
        if builder.out.size:
            builder.add_kernel(
                derive_streams,
                prod(shape),
                _CHILD_COST,
                SINGLE_THREAD,
                raise_error=partial(_raise_number_error, shape) if has_floats else None,
                out=builder.out.address,
                **operands | {name: pack_elements(x, shape) for name, x in arrays.items()},
                domain=arguments["domain"],
                generator_state=arguments["generator_state"],
            )
