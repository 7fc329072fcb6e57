"""NumPy's and SciPy's ufuncs as DSL functions, with the same bits on every target.

Unlike the other functions of `math`, these accept every float, including NaN. Only the sign and
payload of a NaN result depend on the target. docs/sampler-reference.md gives the error bounds.
"""

import math
import operator
from collections.abc import Callable
from functools import partial

from isorand._core import dsl
from isorand._core.dsl import BOOL, Value, constant
from isorand._core.dsl.values import call_intrinsic
from isorand._core.math.casts import floor, round_to_even
from isorand._core.math.ufuncs import (
    arithmetic,
    exponential,
    hyperbolic,
    integers,
    logarithm,
    power,
    special,
    trigonometry,
)

Implementation = Callable[..., Value]


def _return_operand(x: Value) -> Value:
    return x


def _apply_to_truth_values(operation: Implementation) -> Implementation:
    return lambda *operands: operation(*(x if x.type == BOOL else x != 0 for x in operands))


_COMMON_PREDICATES: dict[str, Implementation] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": _apply_to_truth_values(operator.and_),
    "logical_or": _apply_to_truth_values(operator.or_),
    "logical_xor": _apply_to_truth_values(operator.xor),
    "logical_not": _apply_to_truth_values(operator.invert),
}
_NUMBER_FUNCTIONS: dict[str, Implementation] = {
    **_COMMON_PREDICATES,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "positive": _return_operand,
    "square": lambda x: x * x,
}
_DISCRETE_FUNCTIONS: dict[str, Implementation] = {
    **_COMMON_PREDICATES,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    **dict.fromkeys(["floor", "ceil", "trunc"], _return_operand),
    **dict.fromkeys(["minimum", "fmin"], dsl.minimum),
    **dict.fromkeys(["maximum", "fmax"], dsl.maximum),
    "clip": lambda x, lower, upper: dsl.minimum(dsl.maximum(x, lower), upper),
    **dict.fromkeys(["isnan", "isinf"], lambda _: constant(False, BOOL)),
    "isfinite": lambda _: constant(True, BOOL),
}
_BOOLEAN_FUNCTIONS: dict[str, Implementation] = {
    **_DISCRETE_FUNCTIONS,
    "add": operator.or_,
    "multiply": operator.and_,
    "absolute": _return_operand,
}
_INTEGER_FUNCTIONS: dict[str, Implementation] = {
    **_NUMBER_FUNCTIONS,
    **_DISCRETE_FUNCTIONS,
    "absolute": integers.absolute,
    "sign": integers.sign,
    "floor_divide": integers.floor_divide,
    "remainder": integers.remainder,
    "fmod": integers.fmod,
    "reciprocal": integers.reciprocal,
    "power": integers.power,
    "left_shift": integers.shift_left,
    "right_shift": integers.shift_right,
}
_FLOAT_FUNCTIONS: dict[str, Implementation] = {
    **_NUMBER_FUNCTIONS,
    "divide": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "floor_divide": arithmetic.floor_divide,
    "remainder": arithmetic.remainder,
    "fmod": arithmetic.fmod,
    "floor": floor,
    "ceil": partial(call_intrinsic, "ceil"),
    "trunc": partial(call_intrinsic, "trunc"),
    "rint": round_to_even,
    **dict.fromkeys(["absolute", "fabs"], operator.abs),
    "sign": arithmetic.sign,
    "signbit": arithmetic.has_sign_bit,
    "copysign": arithmetic.copysign,
    "minimum": arithmetic.minimum,
    "maximum": arithmetic.maximum,
    "fmin": arithmetic.fmin,
    "fmax": arithmetic.fmax,
    "clip": arithmetic.clip,
    "isnan": arithmetic.is_nan,
    "isinf": arithmetic.is_infinite,
    "isfinite": arithmetic.is_finite,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "logaddexp": logarithm.logaddexp,
    "power": power.power,
    "sqrt": power.compute_square_root,
    "cbrt": power.cbrt,
    "hypot": power.hypot,
    **dict.fromkeys(["deg2rad", "radians"], lambda x: x * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: x * (180 / math.pi)),
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "arcsin": trigonometry.arcsin,
    "arccos": trigonometry.arccos,
    "arctan": trigonometry.arctan,
    "arctan2": trigonometry.arctan2,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "arcsinh": hyperbolic.arcsinh,
    "arccosh": hyperbolic.arccosh,
    "arctanh": hyperbolic.arctanh,
    "erf": special.erf,
    "erfc": special.erfc,
    "ndtr": special.ndtr,
    "ndtri": special.ndtri,
    "gammaln": special.gammaln,
    "expit": special.expit,
    "logit": special.logit,
}
_FUNCTIONS_BY_KIND = {"b": _BOOLEAN_FUNCTIONS, "i": _INTEGER_FUNCTIONS, "f": _FLOAT_FUNCTIONS}

# `UFUNCS[ufunc.__name__][type.kind]` takes values that all have `type`. If a kind is missing, the
# caller converts the operands to the next kind that is present, in the order "b", "i", "f".
UFUNCS: dict[str, dict[str, Implementation]] = {
    name: {kind: table[name] for kind, table in _FUNCTIONS_BY_KIND.items() if name in table}
    for name in sorted({*_INTEGER_FUNCTIONS, *_FLOAT_FUNCTIONS})
}
# The ufuncs that return BOOL. The others return the type of their operands.
PREDICATE_NAMES = frozenset([*_COMMON_PREDICATES, "isnan", "isinf", "isfinite", "signbit"])
