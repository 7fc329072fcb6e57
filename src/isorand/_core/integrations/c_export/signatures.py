"""The arguments of each entry point, from which its plan, C declaration and Rust wrapper follow."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from isorand._core.distributions.base import Constraint, Distribution, ParameterKind
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dtypes import FLOAT64, FLOAT_DTYPES, INDEX_DTYPES, INT64, DType
from isorand._core.integrations.c_export.abi import Export, get_dtype_suffix
from isorand._core.operations.error_messages import format_constraint
from isorand._core.runtime.bindings import get_parameter_slot
from isorand._core.validation import MAX_ELEMENT_COUNT

MAX_CATEGORY_COUNT = 2**31 - 1
# The `dtype` of `categorical` is that of its weights or logits.
_COMPOUND_DTYPES = {
    "categorical": FLOAT_DTYPES,
    "categorical_logits": FLOAT_DTYPES,
    "multinomial": INDEX_DTYPES,
    "permutation": INDEX_DTYPES,
}
EXPORTABLE_DTYPES = {name: x.dtypes for name, x in DISTRIBUTIONS.items()} | _COMPOUND_DTYPES
# The operation and options of each distribution that an option selects.
_OPERATION_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "integers": ("integers", {"endpoint": False}),
    "integers_with_endpoint": ("integers", {"endpoint": True}),
    "standard_exponential": ("standard_exponential", {"method": "zig"}),
    "standard_exponential_inv": ("standard_exponential", {"method": "inv"}),
}


class ArgumentKind(Enum):
    LENGTH = auto()
    SCALAR = auto()
    ARRAY = auto()
    STRIDE = auto()  # of the preceding array, in elements


class Argument(NamedTuple):
    name: str
    kind: ArgumentKind
    dtype: DType = INT64  # of the value, or of an array's elements
    parameter: str = ""  # the operation's name for it, if it has one
    shape: tuple[str, ...] = ()  # of an array, as the names of lengths
    stride: str = ""  # the name of a one-dimensional array's stride; otherwise it is in C order
    max_length: int = MAX_ELEMENT_COUNT - 1


class Signature(NamedTuple):
    """The arguments that precede the seed or stream. Lengths come first."""

    name: str  # with the dtype suffix
    operation: str
    arguments: tuple[Argument, ...]
    out: Argument
    options: Mapping[str, Any]  # the operation's constant arguments
    summary: str  # the equivalent call in Python
    notes: tuple[str, ...] = ()  # for the header and the Rust module, such as the constraints
    # Scalars that get a plan of their own if all of a group have their `special_value`.
    special_groups: tuple[tuple[str, ...], ...] = ()

    def get_symbol_prefix(self, target: str) -> str:
        return f"isorand_{target}_{self.name}"

    def list_arguments(self, kind: ArgumentKind) -> list[Argument]:
        return [argument for argument in self.arguments if argument.kind is kind]

    def get_slot(self, name: str) -> int:
        """Return the binding slot of the argument `name`."""
        return get_parameter_slot([argument.name for argument in self.arguments].index(name))


_COUNT = Argument("n", ArgumentKind.LENGTH)
_ROW_LENGTHS = (
    _COUNT,
    Argument("row_count", ArgumentKind.LENGTH),
    Argument("category_count", ArgumentKind.LENGTH, max_length=MAX_CATEGORY_COUNT),
)


def _describe_output(dtype: DType, *shape: str) -> Argument:
    return Argument("out", ArgumentKind.ARRAY, dtype, shape=shape)


def _describe_rows(name: str, dtype: DType) -> Argument:
    return Argument(name, ArgumentKind.ARRAY, dtype, name, ("row_count", "category_count"))


def _get_argument_name(parameter: str) -> str:
    return "param_n" if parameter == _COUNT.name else parameter


def _format_constraint(constraint: Constraint) -> str:
    names = tuple(map(_get_argument_name, constraint.parameter_names))
    return format_constraint(constraint._replace(parameter_names=names))


def _list_elementwise_signatures(distribution: Distribution, dtype: DType) -> list[Signature]:
    """Return the signature with scalar parameters and, if there are any, the one with arrays."""
    operation, options = _OPERATION_OPTIONS.get(distribution.name, (distribution.name, {}))
    scalars, arrays = list[Argument](), list[Argument]()
    for parameter, kind in distribution.parameters.items():
        name = _get_argument_name(parameter)
        scalar_dtype, array_dtype = FLOAT64, dtype.compute_dtype
        if kind is ParameterKind.INTEGER:
            scalar_dtype = array_dtype = INT64
        stride = Argument(f"{name}_stride", ArgumentKind.STRIDE)
        scalars.append(Argument(name, ArgumentKind.SCALAR, scalar_dtype, parameter))
        arrays += (
            Argument(name, ArgumentKind.ARRAY, array_dtype, parameter, ("n",), stride.name),
            stride,
        )
    call_arguments = [x.name for x in scalars] + [f"{k}={x!r}" for k, x in options.items()]
    summary = f"{operation}({', '.join([*call_arguments, 'size=n'])})"
    forms = {"": scalars, "_arrays": arrays} if arrays else {"": scalars}
    return [
        Signature(
            f"{distribution.name}{infix}_{get_dtype_suffix(dtype)}",
            operation,
            (_COUNT, *arguments),
            _describe_output(dtype, "n"),
            options,
            summary.replace("'", '"'),
            tuple(map(_format_constraint, distribution.constraints)),
        )
        for infix, arguments in forms.items()
    ]


def _describe_categorical(name: str, entries: str, dtype: DType) -> Signature:
    groups = ("temperature",), ("top_k", "top_p", "min_p")
    settings = [Argument(x, ArgumentKind.SCALAR, FLOAT64, x) for group in groups for x in group]
    keywords = ", ".join(f"{x}={x}" for x in (entries, *(x.name for x in settings)))
    return Signature(
        name,
        "categorical",
        (*_ROW_LENGTHS, _describe_rows(entries, dtype), *settings),
        _describe_output(INT64, "n", "row_count"),
        {},
        f"categorical({keywords}, size=(n, row_count))",
        ("out is int64", "temperature=1, top_k=0, top_p=1 and min_p=0 have no effect"),
        groups,
    )


def _describe_multinomial(name: str, dtype: DType) -> Signature:
    trial_count = Argument("trial_count", ArgumentKind.SCALAR, INT64, "n")
    return Signature(
        name,
        "multinomial",
        (*_ROW_LENGTHS, trial_count, _describe_rows("pvals", FLOAT64)),
        _describe_output(dtype, "n", "row_count", "category_count"),
        {},
        "multinomial(trial_count, pvals, size=(n, row_count))",
    )


def list_signatures(export: Export) -> list[Signature]:
    dtype = export.dtype
    name = f"{export.name}_{get_dtype_suffix(dtype)}"
    match export.name:
        case "categorical":
            return [_describe_categorical(name, "weights", dtype)]
        case "categorical_logits":
            return [_describe_categorical(name, "logits", dtype)]
        case "multinomial":
            return [_describe_multinomial(name, dtype)]
        case "permutation":
            arguments, out = (_COUNT._replace(parameter="x"),), _describe_output(dtype, "n")
            return [Signature(name, "permutation", arguments, out, {}, "permutation(n)")]
    signatures = _list_elementwise_signatures(export.distribution, dtype)
    return signatures if export.has_array_form else signatures[:1]
