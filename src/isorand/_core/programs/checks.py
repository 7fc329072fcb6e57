"""The conditions under which a program fails, and where each is evaluated."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import NamedTuple

from isorand._core.distributions.base import Constraint, ParameterKind
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.programs.program import Form, Node, Opcode, Program

_FITS_DTYPE = Constraint(
    ("result",),
    "lie in [{dtype.min_value}, {dtype.max_value}] for {dtype}",
    lambda dtype, x: (x >= dtype.min_value) & (x <= dtype.max_value),
)
VALUE_CONSTRAINTS = {
    "power": Constraint(
        ("exponent",),
        "be at least 0 for an integer base (write a float base, as in 2.0 ** x)",
        lambda _, exponent: exponent >= 0,
    ),
    # The operand has already wrapped to int64.
    "uint64 conversion": Constraint(("element",), "be less than 2**63", lambda _, x: x >= 0),
}


class Stage(Enum):
    TRACE = "all operands are constants"
    HOST = "all operands are constants or scalar arguments"
    KERNEL = "some operand is known only in the kernel"


class CheckOperand(NamedTuple):
    node_index: int
    kind: ParameterKind


class Check(NamedTuple):
    """A condition of the node at `node_index`, whose `dtype` the constraint receives."""

    node_index: int
    stage: Stage
    # None for a table's bounds, and for the iteration limit of a loop without a count.
    constraint: Constraint | None = None
    operands: tuple[CheckOperand, ...] = ()


def _select_stage(program: Program, operands: tuple[CheckOperand, ...]) -> Stage:
    scalar_names = {x.name for x in program.arguments if x.form == Form.SCALAR}
    stage = Stage.TRACE
    for node_index, kind in operands:
        node = program.nodes[node_index]
        if node.opcode == Opcode.CONSTANT:
            continue
        is_scalar = node.opcode == Opcode.ARGUMENT and node.name in scalar_names
        if not is_scalar or (kind is ParameterKind.INTEGER and node.type.kind == "f"):
            return Stage.KERNEL
        stage = Stage.HOST
    return stage


def _get_constraints(
    program: Program, node_index: int, node: Node
) -> tuple[Mapping[str, ParameterKind], tuple[Constraint, ...]]:
    """Return the names and kinds of the operands of `node`, and the constraints on them."""
    if node.opcode == Opcode.DRAW:
        distribution = DISTRIBUTIONS[node.name]
        return distribution.parameters, distribution.constraints
    if node.opcode == Opcode.NARROW:
        return {"result": ParameterKind.INTEGER}, (_FITS_DTYPE,)
    if node.opcode == Opcode.CHECK:
        constraint = VALUE_CONSTRAINTS[node.name]
        return dict.fromkeys(constraint.parameter_names, ParameterKind.INTEGER), (constraint,)
    if node.opcode == Opcode.ITERATION and node.operands:
        limit = program.get_iteration_limit(node_index)
        constraint = Constraint(("count",), f"be at most {limit}", lambda _, count: count <= limit)
        return {"count": ParameterKind.INTEGER}, (constraint,)
    return {}, ()


def generate_checks(program: Program) -> Iterator[Check]:
    """Yield every check of `program`, in the order of its nodes."""
    for node_index, node in enumerate(program.nodes):
        if node.opcode in (Opcode.LOOKUP, Opcode.CONDITION):
            yield Check(node_index, Stage.KERNEL)
        kinds, constraints = _get_constraints(program, node_index, node)
        operands_by_name = dict(
            zip(kinds, map(CheckOperand, node.operands, kinds.values()), strict=True)
        )
        for constraint in constraints:
            operands = tuple(operands_by_name[name] for name in constraint.parameter_names)
            yield Check(node_index, _select_stage(program, operands), constraint, operands)
