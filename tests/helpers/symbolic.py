"""A reference evaluator for symbolic expressions, and plans to compare it with."""

from math import prod

from isorand._core.dtypes import FLOAT32, FLOAT64, INT64
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.operation import CallSpec
from isorand._core.operations.registry import OPERATIONS
from isorand._core.runtime.bindings import (
    IntegerReference,
    RealReference,
    Reference,
    Slot,
    get_parameter_slot,
)
from isorand._core.symbolic.expressions import Operator

*LENGTH_SLOTS, ROWS_SLOT, SCALAR_SLOT = map(get_parameter_slot, range(5))


def create_evaluator(bindings):
    """Return a function of an operand. `bindings` maps slots to integers."""
    values = {}

    def evaluate_operand(operand):
        if isinstance(operand, int):
            return operand
        if operand not in values:
            values[operand] = apply_operator(operand.operator, operand.operands)
        return values[operand]

    def apply_operator(operator, operands):
        if operator is Operator.SELECT:
            return evaluate_operand(operands[1 if evaluate_operand(operands[0]) >= 0 else 2])
        first, *rest = map(evaluate_operand, operands)
        return {
            Operator.BINDING: lambda: bindings[first],
            Operator.SUM: lambda: first + sum(map(prod, zip(rest[::2], rest[1::2], strict=True))),
            Operator.PRODUCT: lambda: first * prod(rest),
            Operator.QUOTIENT: lambda: first // rest[0],
            Operator.REMAINDER: lambda: first % rest[0],
            Operator.POWER_OF_TWO: lambda: 2**first,
            Operator.BIT_LENGTH: first.bit_length,
        }[operator]()

    return evaluate_operand


def build_compound_plan(name, device, count, row_count, category_count):
    rows = ArraySpec.create_contiguous(Reference(ROWS_SLOT), (row_count, category_count), FLOAT32)
    shape, arguments = {
        "permutation": ((count,), {"x": count}),
        "categorical": ((count, row_count), {"logits": rows, "top_k": RealReference(SCALAR_SLOT)}),
        "multinomial": (
            (count, row_count, category_count),
            {"n": IntegerReference(SCALAR_SLOT), "pvals": rows},
        ),
    }[name]
    operation, out = (
        OPERATIONS[name],
        ArraySpec.create_contiguous(Reference(Slot.OUT), shape, INT64),
    )
    call = CallSpec(dict.fromkeys(operation.parameters) | arguments, FLOAT64, device, out=out)
    return operation.build_plan(call, operation.infer_output(call))
