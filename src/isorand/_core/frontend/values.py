"""`TracedValue`: one number of one sample, whose operations append nodes to the program.

Types promote as in NumPy, with two differences: an integer and a float give that float's type, and
a NumPy scalar is as weak as a Python number. A new float has the type of the draw.
"""

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from isorand._core.dtypes import resolve_dtype
from isorand._core.frontend.builder import ProgramBuilder, get_current_builder, reject_usage
from isorand._core.math.ufuncs import PREDICATE_NAMES, UFUNCS
from isorand._core.programs.program import Opcode
from isorand._core.validation import format_value
from isorand.errors import UnsupportedError

TRACED_DTYPES = ("bool", "int32", "int64", "float32", "float64")  # in the order of promotion
_KINDS = "bif"  # likewise


def get_kind(dtype: str) -> str:
    return dtype[0]


def _make_operator(name: str, is_reflected: bool = False) -> Callable[..., "TracedValue"]:
    def apply_operator(*operands: object) -> "TracedValue":
        return apply_ufunc(name, operands[::-1] if is_reflected else operands)

    return apply_operator


def _make_operator_pair(name: str) -> tuple[Callable[..., "TracedValue"], ...]:
    return _make_operator(name), _make_operator(name, is_reflected=True)


class TracedValue:
    """A number that differs between samples or calls, and so has no value during tracing."""

    def __init__(self, node_index: int, source_index: int | None = None) -> None:
        """`source_index` is the node that `node_index` rounds or widens to a traced type."""
        self._builder = get_current_builder("a traced value")
        self._scope = self._builder.scope
        self._node_index = node_index
        self._source_index = node_index if source_index is None else source_index

    def get_node(self, is_unrounded: bool = False) -> int:
        """Return the index of its node. A parameter has float64's precision if `is_unrounded`."""
        if not self._scope.is_open or self._builder is not get_current_builder("a traced value"):
            reject_usage(
                "this traced value belongs to a loop body or a sampler that has ended; return it "
                "in the loop's state instead of assigning it to an outer variable"
            )
        return self._source_index if is_unrounded else self._node_index

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the number: bool, int32, int64, float32 or float64."""
        return np.dtype(self._builder.nodes[TracedValue.get_node(self)].dtype)

    def __repr__(self) -> str:
        return f"TracedValue({self.dtype if self._scope.is_open else 'expired'})"

    def astype(self, dtype: object) -> "TracedValue":
        """Convert to `dtype`. A float is truncated and saturated to an integer; NaN gives 0."""
        name = resolve_traced_dtype(dtype)
        return TracedValue(self._builder.add_conversion(self.get_node(name == "float64"), name))

    def clip(self, min: object = None, max: object = None) -> "TracedValue":
        """Return `np.clip(self, min, max)`."""
        return _clip_value(self, min, max)

    def round(self, decimals: int = 0) -> "TracedValue":
        """Return `np.round(self, decimals)`."""
        return _round_value(self, decimals)

    __add__, __radd__ = _make_operator_pair("add")
    __sub__, __rsub__ = _make_operator_pair("subtract")
    __mul__, __rmul__ = _make_operator_pair("multiply")
    __truediv__, __rtruediv__ = _make_operator_pair("divide")
    __floordiv__, __rfloordiv__ = _make_operator_pair("floor_divide")
    __mod__, __rmod__ = _make_operator_pair("remainder")
    __pow__, __rpow__ = _make_operator_pair("power")
    __and__, __rand__ = _make_operator_pair("bitwise_and")
    __or__, __ror__ = _make_operator_pair("bitwise_or")
    __xor__, __rxor__ = _make_operator_pair("bitwise_xor")
    __lshift__, __rlshift__ = _make_operator_pair("left_shift")
    __rshift__, __rrshift__ = _make_operator_pair("right_shift")
    __lt__, __gt__ = _make_operator_pair("less")
    __le__, __ge__ = _make_operator_pair("less_equal")
    __eq__: Any = _make_operator("equal")
    __ne__: Any = _make_operator("not_equal")
    __neg__, __pos__ = _make_operator("negative"), _make_operator("positive")
    __abs__, __invert__ = _make_operator("absolute"), _make_operator("invert")

    def __divmod__(self, divisor: object) -> tuple["TracedValue", "TracedValue"]:
        return self // divisor, self % divisor

    def __rdivmod__(self, dividend: object) -> tuple["TracedValue", "TracedValue"]:
        return dividend // self, dividend % self

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: object, **options: object) -> Any:
        if method != "__call__" or options:
            usage = f"the argument {next(iter(options))}" if options else f"the method {method}"
            reject_usage(
                f"{ufunc.__name__} does not support {usage} for traced values; call it with its "
                "operands only, and assign the result"
            )
        return apply_ufunc(ufunc.__name__, operands)

    def __array_function__(self, function: Any, _: object, arguments: Any, keywords: Any) -> Any:
        if function not in _ARRAY_FUNCTIONS:
            names = ", ".join(f"np.{x.__name__}" for x in _ARRAY_FUNCTIONS)
            reject_usage(
                f"{function.__name__} does not support traced values, each of which is one number; "
                f"use operators, ufuncs or {names}",
                UnsupportedError,
            )
        return _ARRAY_FUNCTIONS[function](*arguments, **keywords)

    def __bool__(self) -> NoReturn:
        reject_usage(
            "a traced value has no truth value, because it differs between samples; use np.where "
            "for if, &, | and ~ for and, or and not, np.maximum and np.minimum for max and min, "
            "and isorand.run_while_loop for while"
        )

    def __float__(self, _: object = None) -> NoReturn:
        reject_usage(
            "a traced value cannot be converted to a Python number or stored in an array; use "
            "NumPy's function instead of Python's, such as np.exp(x) or np.round(x), "
            "x.astype(dtype) instead of float(x) or int(x), and a list instead of an array"
        )

    __int__ = __complex__ = __floor__ = __ceil__ = __trunc__ = __round__ = __float__

    def __index__(self) -> NoReturn:
        reject_usage(
            "a traced value cannot be used as a Python integer; use isorand.run_loop for "
            "`for i in range(count)`, and pass an array that it indexes as an argument of the "
            "sampler"
        )

    def __hash__(self) -> NoReturn:
        reject_usage(
            "a traced value cannot be a key of a dict or a set; use np.where, or pass an array "
            "that it indexes as an argument of the sampler"
        )

    if not TYPE_CHECKING:  # mypy would accept every attribute

        def __getattr__(self, name: str) -> NoReturn:
            reject_usage(
                f"a traced value has no attribute {name}; use operators, ufuncs, np.where or "
                "astype, and isorand.run_loop to reduce a table",
                AttributeError,
            )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        reject_usage(
            "a traced value cannot be converted to an array or a NumPy scalar; use a tuple for "
            "several values, x.astype(dtype) for a conversion and scipy.special's ufuncs, such as "
            "ndtr, for scipy.stats, and pass an array that it indexes as an argument of the sampler"
        )

    def __getitem__(self, index: object) -> Any:
        reject_usage(
            "a traced value is one number, and cannot be indexed or unpacked; only an array "
            "argument of the sampler can be indexed"
        )


def resolve_traced_dtype(dtype: object) -> str:
    name = resolve_dtype(dtype).name
    if name not in TRACED_DTYPES:
        reject_usage(
            f"the dtype of a traced value must be one of {', '.join(TRACED_DTYPES)}; got {name}",
            UnsupportedError,
        )
    return name


def convert_operand(operand: object) -> "TracedValue | float":
    """Return a traced value, or a Python bool, int or float."""
    if isinstance(operand, TracedValue):
        return operand
    if isinstance(operand, np.ndarray) and operand.ndim:
        reject_usage(
            f"an array of shape {operand.shape} cannot be combined with a traced value, which is "
            "one number; pass the array as an argument of the sampler"
        )
    number = operand.item() if isinstance(operand, np.ndarray | np.bool_) else operand
    if not isinstance(number, Real):
        reject_usage(f"expected a real number or a traced value; got {format_value(operand)}")
    if isinstance(number, Integral):
        return number if isinstance(number, bool) else int(number)
    return float(number)


def _get_default_dtype(builder: ProgramBuilder, kind: str) -> str:
    return {"b": "bool", "i": "int64", "f": builder.float_dtype}[kind]


def promote_operands(builder: ProgramBuilder, operands: Sequence["TracedValue | float"]) -> str:
    """Return the common dtype. A Python number matters only if it is of a higher kind."""
    dtypes = [x.dtype.name for x in operands if isinstance(x, TracedValue)]
    dtype = max(dtypes, key=TRACED_DTYPES.index, default="bool")
    kinds = [get_kind(type(x).__name__) for x in operands if not isinstance(x, TracedValue)]
    kind = max([get_kind(dtype), *kinds], key=_KINDS.index)
    return dtype if kind == get_kind(dtype) else _get_default_dtype(builder, kind)


def add_operand(builder: ProgramBuilder, operand: "TracedValue | float", dtype: str) -> int:
    """Return the index of a node that has the value of `operand` in `dtype`."""
    if isinstance(operand, TracedValue):
        return builder.add_conversion(operand.get_node(dtype == "float64"), dtype)
    return builder.add_constant(bool(operand) if dtype == "bool" else operand, dtype)


def apply_ufunc(name: str, inputs: Sequence[object]) -> TracedValue:
    builder, operands = get_current_builder("a traced value"), list(map(convert_operand, inputs))
    if name not in UFUNCS:
        reject_usage(
            f"{name} is not supported in a sampler; write it with the supported functions: "
            + ", ".join(sorted(UFUNCS)),
            UnsupportedError,
        )
    dtype = promote_operands(builder, operands)
    kinds = [kind for kind in _KINDS[_KINDS.index(get_kind(dtype)) :] if kind in UFUNCS[name]]
    if not kinds:
        reject_usage(
            f"{name} needs integers or booleans; got {dtype}. Put each comparison in parentheses, "
            "as in (x > 0) & (y > 0), or convert with x.astype(np.int64)"
        )
    if kinds[0] != get_kind(dtype):
        dtype = _get_default_dtype(builder, kinds[0])
    exponent = operands[-1]
    if name == "power" and kinds[0] == "i" and isinstance(exponent, int) and exponent < 0:
        reject_usage(
            f"an integer cannot be raised to the negative power {exponent}; write {exponent}.0",
            ValueError,
        )
    nodes = [add_operand(builder, operand, dtype) for operand in operands]
    if name == "power" and kinds[0] == "i" and isinstance(exponent, TracedValue):
        nodes[-1] = builder.add_node(Opcode.CHECK, dtype, nodes[-1], name=name)
    result_dtype = "bool" if name in PREDICATE_NAMES else dtype
    return TracedValue(builder.add_node(Opcode.UFUNC, result_dtype, *nodes, name=name))


def _select_value(condition: object, *choices: object) -> TracedValue:
    if len(choices) != 2:
        reject_usage("np.where needs a condition and two values in a sampler")
    builder, operands = get_current_builder("np.where"), list(map(convert_operand, choices))
    dtype = promote_operands(builder, operands)
    mask = add_operand(builder, convert_operand(condition), "bool")
    nodes = [add_operand(builder, operand, dtype) for operand in operands]
    return TracedValue(builder.add_node(Opcode.WHERE, dtype, mask, *nodes))


def _clip_value(
    a: object, a_min: object = None, a_max: object = None, *, min: object = None, max: object = None
) -> TracedValue:
    lower, upper = min if a_min is None else a_min, max if a_max is None else a_max
    if lower is None:
        return apply_ufunc("minimum", (a, a if upper is None else upper))
    return apply_ufunc(*(("maximum", (a, lower)) if upper is None else ("clip", (a, lower, upper))))


def _round_value(a: TracedValue, decimals: int = 0) -> TracedValue:
    if decimals != 0:
        reject_usage("np.round needs decimals=0 in a sampler; write np.round(x * 100) / 100")
    return apply_ufunc("rint", (a,)) if a.dtype.kind == "f" else a


def _fill_like(a: TracedValue, fill_value: object, dtype: object = None) -> TracedValue:
    name = a.dtype.name if dtype is None else resolve_traced_dtype(dtype)
    builder = get_current_builder("np.full_like")
    return TracedValue(add_operand(builder, convert_operand(fill_value), name))


_ARRAY_FUNCTIONS: dict[Any, Callable[..., TracedValue]] = {
    np.where: _select_value,
    np.clip: _clip_value,
    np.round: _round_value,
    np.full_like: _fill_like,
    np.zeros_like: lambda a, dtype=None: _fill_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _fill_like(a, 1, dtype),
}
