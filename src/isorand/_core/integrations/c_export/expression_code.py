"""Native code for symbolic expressions. They are signed 128-bit integers, which LLVM narrows."""

import operator
from collections.abc import Iterable, Mapping
from functools import reduce

from isorand._core.dsl import I64, I128, U64, Value, constant, where
from isorand._core.dsl.values import bit_length
from isorand._core.symbolic.expressions import Expression, Operand, Operator, list_subexpressions


def _emit_quotient(dividend: Value, divisor: Value) -> Value:
    """Round down, using `x // y == ~(~x // y)` for a negative `x`."""
    sign = dividend >> 127
    magnitude = (dividend ^ sign).bitcast_to(I128.unsigned)
    return (magnitude // divisor.bitcast_to(I128.unsigned)).bitcast_to(I128) ^ sign


def _emit_operation(kind: Operator, operands: list[Value]) -> Value:
    first, last = operands[0], operands[-1]
    match kind:
        case Operator.SUM:
            return sum(map(operator.mul, operands[1::2], operands[2::2]), first)
        case Operator.PRODUCT:
            return reduce(operator.mul, operands)
        case Operator.QUOTIENT:
            return _emit_quotient(first, last)
        case Operator.REMAINDER:
            return first - _emit_quotient(first, last) * last
        case Operator.POWER_OF_TWO:
            return 1 << first
        case Operator.BIT_LENGTH:
            return bit_length(first)
    return where(first >= 0, operands[1], last)


class ExpressionEmitter:
    """Emits each expression once. A result is valid only in the blocks that its code dominates."""

    def __init__(self, bindings: Mapping[int, Value]) -> None:
        """`bindings` has the U64 word of each slot that an expression reads."""
        self._bindings = bindings
        self._values: dict[Expression, Value] = {}

    def create_scope(self) -> "ExpressionEmitter":
        """Return an emitter for a conditional block, which reuses this one's results."""
        scope = ExpressionEmitter(self._bindings)
        scope._values.update(self._values)
        return scope

    def emit_expressions(self, roots: Iterable[Operand]) -> None:
        for expression in list_subexpressions(roots, self._values):
            kind, operands = expression.operator, expression.operands
            if kind is Operator.BINDING:
                assert isinstance(operands[0], int)
                value = self._bindings[operands[0]].bitcast_to(I64).convert_to(I128)
            else:
                value = _emit_operation(kind, list(map(self.emit_value, operands)))
            self._values[expression] = value

    def emit_value(self, operand: Operand) -> Value:
        if isinstance(operand, int):
            return constant(operand, I128)
        self.emit_expressions([operand])
        return self._values[operand]

    def emit_word(self, operand: Operand) -> Value:
        """Return `operand` modulo 2^64."""
        return self.emit_value(operand).convert_to(U64)
