"""DSL values and their arithmetic.

There is no implicit promotion: the operands of an operation must have the same type, and a Python
number takes the type of the other operand.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from isorand._core.dsl.builder import TextValue
from isorand._core.dsl.trace import get_current_trace
from isorand._core.dsl.types import BOOL, F32, I32, I64, I128, U64, Type

Operand: TypeAlias = "Value | float"
_BinaryOperator: TypeAlias = "Callable[[Value, Operand], Value]"


def _make_operator(
    float_opcode: str, signed_opcode: str, unsigned_opcode: str = "", reflected: bool = False
) -> _BinaryOperator:
    """Create an operator method from the builder's method name for each kind of type.

    An empty name means that the operator is unsupported, except that `unsigned_opcode` defaults to
    `signed_opcode`.
    """

    def apply_operator(self: Value, other: Operand) -> Value:
        a, b = unify_operands(other, self) if reflected else unify_operands(self, other)
        opcode = {"f": float_opcode, "i": signed_opcode}.get(
            a.type.kind, unsigned_opcode or signed_opcode
        )
        if not opcode:
            raise TypeError(
                f"{float_opcode or signed_opcode or unsigned_opcode} does not support {a.type}"
            )
        if opcode in ("shl", "ashr", "lshr"):
            # Targets disagree on shift counts of the bit width or more.
            b = b & (a.type.bits - 1)
        if opcode in ("udiv", "urem"):
            # An inactive lane may hold a zero divisor, which would trap.
            b = maximum(b, 1)
        return Value(getattr(get_current_trace().builder, opcode)(a.ir, b.ir), a.type, a.lane_count)

    return apply_operator


_divide_floats = _make_operator("fdiv", "")


def _get_unextended_vector(x: Operand) -> Value | None:
    """Return the source vector if `x` is a vector that was extended to I128, otherwise None."""
    if not isinstance(x, Value) or x.type != I128 or x.lane_count == 1:
        return None
    if (kind := {"sext": "i", "zext": "u"}.get(getattr(x.ir, "opname", ""))) is None:
        return None
    (source,) = x.ir.sources
    return Value(source, Type(kind, source.type.element.width), x.lane_count)


def _make_comparison(symbol: str) -> _BinaryOperator:
    """Create the operator method for the comparison `symbol`."""

    def compare_with_scalar(
        predicate: Callable[[Value, Value], Value], narrow: Value, scalar: Value
    ) -> Value:
        """Compare a vector with an I128 scalar, without widening the vector.

        A `scalar` outside the range of `narrow.type` compares with every lane as it does with 0.
        """
        truncated = scalar.convert_to(narrow.type)
        return where(
            truncated.convert_to(I128) == scalar,
            predicate(narrow, truncated),
            predicate(scalar.make_constant(0), scalar),
        )

    def compare_values(self: Value, other: Operand) -> Value:
        if isinstance(other, Value) and 1 in (self.lane_count, other.lane_count):
            if (narrow := _get_unextended_vector(self)) is not None:
                return compare_with_scalar(compare_values, narrow, other)
            if (narrow := _get_unextended_vector(other)) is not None:
                return compare_with_scalar(lambda x, y: compare_values(y, x), narrow, self)
        a, b = unify_operands(self, other)
        if a.type == I128 and a.lane_count > 1 and get_current_trace().target.has_simd:
            # Compare 64-bit halves, because LLVM would scalarise an I128 vector comparison.
            high_a, high_b = (a >> 64).convert_to(I64), (b >> 64).convert_to(I64)
            low_result = compare_values(a.convert_to(U64), b.convert_to(U64))
            return where(high_a == high_b, low_result, compare_values(high_a, high_b))
        float_opcode = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        opcode = {"f": float_opcode, "i": "icmp_signed"}.get(a.type.kind, "icmp_unsigned")
        return Value(
            getattr(get_current_trace().builder, opcode)(symbol, a.ir, b.ir), BOOL, a.lane_count
        )

    return compare_values


class Value:
    """A typed SSA value: a vector, or if `lane_count == 1` a scalar that all lanes share."""

    __slots__ = ("ir", "lane_count", "type")

    def __init__(self, node: Any, type: Type, lane_count: int = 1) -> None:
        self.ir, self.type, self.lane_count = node, type, lane_count

    __add__ = __radd__ = _make_operator("fadd", "add")
    __mul__ = __rmul__ = _make_operator("fmul", "mul")
    __sub__ = _make_operator("fsub", "sub")
    __rsub__ = _make_operator("fsub", "sub", reflected=True)
    __floordiv__ = _make_operator("", "", "udiv")
    __mod__ = _make_operator("", "", "urem")
    __and__ = __rand__ = _make_operator("", "and_")
    __or__ = __ror__ = _make_operator("", "or_")
    __xor__ = __rxor__ = _make_operator("", "xor")
    __lshift__ = _make_operator("", "shl")
    __rlshift__ = _make_operator("", "shl", reflected=True)
    __rshift__ = _make_operator("", "ashr", "lshr")
    __lt__, __le__ = _make_comparison("<"), _make_comparison("<=")
    __gt__, __ge__ = _make_comparison(">"), _make_comparison(">=")
    __eq__, __ne__ = _make_comparison("=="), _make_comparison("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError(
            "a Value has no truth value at trace time; use where, select_branch or emit_if"
        )

    def __truediv__(self, other: Operand) -> Value:
        divisor = other if isinstance(other, Value) else self.make_constant(other)
        return get_current_trace().target.emit_division(
            self, divisor, lambda: _divide_floats(self, divisor)
        )

    def __rtruediv__(self, other: float) -> Value:
        return self.make_constant(other) / self

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        if self.type.kind != "f":
            return 0 - self
        return Value(get_current_trace().builder.fneg(self.ir), self.type, self.lane_count)

    def __abs__(self) -> Value:
        return call_intrinsic("fabs", self)

    def make_constant(self, number: float) -> Value:
        """Return `number` as a scalar constant of this value's type."""
        return constant(number, self.type)

    def bitcast_to(self, type: Type) -> Value:
        """Reinterpret each lane's bits as `type`, which must have the same bit width."""
        return Value(
            get_current_trace().builder.bitcast(self.ir, type.to_llvm(self.lane_count)),
            type,
            self.lane_count,
        )

    def convert_to(self, type: Type) -> Value:
        """Convert each lane to `type`.

        Integer conversions wrap, conversions to float round to nearest, and conversions from float
        to integer truncate and saturate.
        """
        source_type, llvm_type = self.type, type.to_llvm(self.lane_count)
        if source_type.kind == "f" and type.kind != "f":
            name = f"llvm.fpto{'s' if type.kind == 'i' else 'u'}i.sat"
            name += f".{type.get_intrinsic_suffix(self.lane_count)}"
            name += f".{source_type.get_intrinsic_suffix(self.lane_count)}"
            return Value(
                get_current_trace().call_function(name, llvm_type, [self.ir]), type, self.lane_count
            )
        if source_type.kind == "f":
            name = "fpext" if type.bits > source_type.bits else "fptrunc"
        elif type.kind == "f":
            name = "sitofp" if source_type.kind == "i" else "uitofp"
        elif type.bits < source_type.bits:
            name = "trunc"
        else:
            name = "sext" if source_type.kind == "i" else "zext"
        return Value(
            getattr(get_current_trace().builder, name)(self.ir, llvm_type), type, self.lane_count
        )

    def broadcast_lanes(self, lane_count: int) -> Value:
        """Broadcast a scalar to `lane_count` lanes. A vector of that length is returned as is."""
        if self.lane_count == lane_count:
            return self
        if self.lane_count != 1:
            raise TypeError(
                f"cannot broadcast a vector of {self.lane_count} lanes to {lane_count} lanes"
            )
        vector_type = self.type.to_llvm(lane_count)
        if isinstance(self.ir, TextValue):
            return Value(TextValue(vector_type, f"splat ({self.ir})"), self.type, lane_count)
        builder, undefined = get_current_trace().builder, ir.Constant(vector_type, ir.Undefined)
        first = builder.insert_element(undefined, self.ir, I32.to_llvm()(0))
        zeros = ir.Constant(I32.to_llvm(lane_count), None)
        return Value(builder.shuffle_vector(first, undefined, zeros), self.type, lane_count)


def constant(number: float, type: Type) -> Value:
    """Return `number` as a scalar constant of `type`. Floats round and integers wrap."""
    if type.kind == "f":
        rounded = struct.unpack("f", struct.pack("f", number))[0] if type == F32 else float(number)
        text = "0x" + struct.pack(">d", rounded).hex()
    elif isinstance(number, int):
        text = str(number % (1 << type.bits))
    else:
        raise TypeError(f"a constant of {type} must be an int; got {number!r}")
    return Value(TextValue(type.to_llvm(), text), type)


def get_constant_number(value: Value) -> float | None:
    """Return the number in `value` if it is a result of `constant`, and otherwise None."""
    if not isinstance(value.ir, TextValue) or value.lane_count > 1:
        return None
    text, type = value.ir.get_reference(), value.type
    if type.kind == "f":
        return float(struct.unpack(">d", bytes.fromhex(text[2:]))[0])
    is_negative = type.kind == "i" and int(text) >> (type.bits - 1)
    return int(text) - (is_negative << type.bits)


def unify_operands(*operands: Operand, lane_count: int = 1) -> Sequence[Value]:
    """Return `operands` as values of one type and one lane count, at least `lane_count`."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    type = values[0].type
    for value in values:
        if value.type != type:
            raise TypeError(f"operands must have the same type; got {[x.type for x in values]}")
        if value.lane_count > lane_count:
            lane_count = value.lane_count
    return [
        (x if isinstance(x, Value) else constant(x, type)).broadcast_lanes(lane_count)
        for x in operands
    ]


def call_intrinsic(name: str, *operands: Operand) -> Value:
    """Call `llvm.<name>`, an intrinsic whose operands and result all have one type."""
    values = unify_operands(*operands)
    type, lane_count = values[0].type, values[0].lane_count
    nodes = [value.ir for value in values]
    node = get_current_trace().call_function(
        f"llvm.{name}.{type.get_intrinsic_suffix(lane_count)}", type.to_llvm(lane_count), nodes
    )
    return Value(node, type, lane_count)


def where(mask: Value, if_true: Operand, if_false: Operand) -> Value:
    """Select `if_true` in the lanes of `mask`, and `if_false` in the other lanes."""
    a, b = unify_operands(if_true, if_false, lane_count=mask.lane_count)
    return Value(get_current_trace().builder.select(mask.ir, a.ir, b.ir), a.type, a.lane_count)


def minimum(a: Value, b: Operand) -> Value:
    """Return the smaller operand, or `b` if either is NaN."""
    return where(a < b, a, _prepare_bound(a, b))


def maximum(a: Value, b: Operand) -> Value:
    """Return the larger operand, or `b` if either is NaN."""
    return where(a > b, a, _prepare_bound(a, b))


def clamp(x: Value, lower: Value, upper: Value) -> Value:
    """Clamp the float `x` to [`lower`, `upper`], which must not be NaN. A NaN `x` gives `upper`."""
    # Normalise a zero `lower` to +0 and a zero `upper` to -0. Only then do selects and min/max
    # instructions agree on the sign of a zero result.
    lower, upper = lower + 0, -(0 - upper)
    return get_current_trace().target.clamp(
        x, lower, upper, lambda: maximum(minimum(x, upper), lower)
    )


def _prepare_bound(a: Value, b: Operand) -> Operand:
    """Return `b` in the target's fastest form for a minimum or maximum with `a`."""
    # Scalar operations keep the ordinary constant, so that LLVM can hoist them out of loops.
    if isinstance(b, Value) or a.lane_count < get_current_trace().lane_count:
        return b
    return get_current_trace().target.prepare_min_max_constant(a.make_constant(b))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """Return `a * b + c` with a single rounding."""
    return call_intrinsic("fma", a, b, c)


def sqrt(x: Value) -> Value:
    return get_current_trace().target.emit_sqrt(x, lambda: call_intrinsic("sqrt", x))


def apply_sign(magnitude: Value, sign: Value) -> Value:
    """Return the non-negative float `magnitude` with the top bit of `sign` as its sign bit.

    `sign` may have any type of the same bit width.
    """
    unsigned_type = magnitude.type.unsigned
    return (
        magnitude.bitcast_to(unsigned_type)
        | (sign.bitcast_to(unsigned_type) & 1 << (unsigned_type.bits - 1))
    ).bitcast_to(magnitude.type)


def multiply_wide(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the high and low halves of the full product of two U32 or two U64 values."""
    return get_current_trace().target.multiply_wide(*unify_operands(a, b))


def bit_length(x: Value) -> Value:
    """Return the number of bits needed to represent the unsigned integer `x`."""
    name, is_zero_poison = (
        f"llvm.ctlz.{x.type.get_intrinsic_suffix(x.lane_count)}",
        constant(False, BOOL),
    )
    return x.type.bits - Value(
        get_current_trace().call_function(name, x.ir.type, [x.ir, is_zero_poison.ir]),
        x.type,
        x.lane_count,
    )


def count_trailing_zeros(x: Value) -> Value:
    """Return the number of trailing zero bits of `x`, which must not be 0."""
    name, is_zero_poison = (
        f"llvm.cttz.{x.type.get_intrinsic_suffix(x.lane_count)}",
        constant(True, BOOL),
    )
    return Value(
        get_current_trace().call_function(name, x.ir.type, [x.ir, is_zero_poison.ir]),
        x.type,
        x.lane_count,
    )
