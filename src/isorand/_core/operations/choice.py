"""`choice`: indices below a number, with or without replacement and weights."""

from bisect import bisect_left
from collections.abc import Mapping
from math import prod
from typing import Any

from isorand._core.distributions.base import Constraint
from isorand._core.distributions.integers import INTEGERS_EXCLUSIVE
from isorand._core.dtypes import INDEX_DTYPES
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.categorical import validate_row_length
from isorand._core.operations.indexing import is_contiguous
from isorand._core.operations.inverse_cdf import InverseCdfBatch
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.permutation import (
    ITEM_COUNT_BOUNDS,
    MAX_SWAPPED_ITEMS_PER_STEP,
    add_permutation_prefix,
    select_index_dtype,
    validate_item_count,
)
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.weighted_without_replacement import add_top_key_selection
from isorand._core.runtime.launch_plan import OutputSpec, ScalarCheck
from isorand._core.validation import validate_boolean, validate_shape
from isorand.typing import Size

_FITS_DTYPE = Constraint(
    ("a",), "give indices that fit {dtype}", lambda dtype, a: a - 1 <= dtype.max_value
)
_IS_NOT_EMPTY = Constraint(
    ("a",), "not be empty or 0, unless no samples are taken", lambda _, a: a > 0
)


def bind_choice_arguments(item_count: int, replace: bool, p: object, size: Size) -> tuple[Any, ...]:
    """Return `a`, the item count if plans take it at run time; `item_count`, if they are built for
    it, or a bound on `a`; `replace`; and `p`.
    """
    if replace is not True and replace is not False:
        replace = validate_boolean(replace, "replace")
    if p is None and replace:
        return item_count, None, True, None
    if p is None and type(size) is int and 0 < MAX_SWAPPED_ITEMS_PER_STEP * size < item_count:
        return (
            item_count,
            ITEM_COUNT_BOUNDS[bisect_left(ITEM_COUNT_BOUNDS, item_count)],
            False,
            None,
        )
    return None, item_count, replace, p


class ChoiceOperation(Operation):
    name = "choice"
    algorithm = "Lemire's rejection, integer weights, Fisher-Yates or an exponential race"

    def __init__(self) -> None:
        self.parameters = {
            "a": Parameter(Role.INTEGER, is_optional=True),
            "item_count": Parameter(Role.OPTION, is_elementwise_if_none=True),
            "replace": Parameter(Role.OPTION),
            "p": Parameter(Role.REAL, core_ndim=1, is_optional=True),
            "placement": Parameter(Role.PLACEMENT),
            "callback": Parameter(Role.CALLBACK),
        }

    def bind_arguments(self, method_arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        item_count = validate_item_count(method_arguments["a"], "a")
        replace, p = method_arguments["replace"], method_arguments["p"]
        return *bind_choice_arguments(item_count, replace, p, None), None, None

    def infer_output(self, call: CallSpec) -> OutputSpec:
        item_count, p = call.arguments["item_count"], call.arguments["p"]
        if item_count is None:
            return call.infer_output(call.select_dtype(INDEX_DTYPES), {})
        if p is not None:
            validate_row_length(call, "p")
            if p.shape != (item_count,):
                raise ValueError(
                    f"p must have one entry for each of the {item_count} items; got shape {p.shape}"
                )
        is_bound = call.arguments["a"] is not None  # then the scalar check covers the dtype
        dtype = select_index_dtype(call, 0 if is_bound else item_count)
        if call.arguments["replace"]:
            return call.infer_output(dtype, {})
        if call.shard is not None:
            raise ValueError("a draw without replacement is one sample, and has no shards")
        # Each index into the batch axes is one sample, and the other axes hold its items.
        shape = call.out.shape if call.out and call.size is None else call.batch_shape
        shape = shape if call.size is None else validate_shape(call.size)
        batch_ndim = len(call.batch_shape)
        core_shape = shape[batch_ndim:]
        if (step_count := prod(core_shape)) > item_count:
            raise ValueError(
                f"size {shape or 1} takes more than the {item_count} items, without replacement"
            )
        positions_per_sample = item_count if p is not None and step_count else step_count
        samples = call._replace(size=shape[:batch_ndim])
        output = samples.infer_output(dtype, {}, core_shape, positions_per_sample)
        if (
            len(core_shape) != 1
            and call.out
            and call.out.size
            and not is_contiguous(call.out.layout)
        ):
            raise ValueError("out must be contiguous for a sample of several axes")
        return output

    def get_scalar_check(self, call: CallSpec, output: OutputSpec) -> ScalarCheck | None:
        if (item_count := call.arguments["a"]) is None:
            return None
        constraints = (_FITS_DTYPE, _IS_NOT_EMPTY) if all(output.shape) else (_FITS_DTYPE,)
        return ScalarCheck(constraints, output.dtype, {"a": item_count})

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        out, p = builder.out, arguments["p"]
        if not out.size:
            return
        if arguments["replace"] and p is None:
            builder.add_elementwise(INTEGERS_EXCLUSIVE, out, {"low": 0, "high": arguments["a"]})
            return
        if arguments["replace"]:
            InverseCdfBatch(builder, "p", p, is_normalized=True).add_sampling(out)
            return
        if len(core_shape := builder.output.core_shape) != 1:
            row_shape = (*builder.output.shard.shape, prod(core_shape))
            out = ArraySpec.create_contiguous(out.address, row_shape, out.dtype)
        if p is None:
            add_permutation_prefix(builder, out, arguments["item_count"], arguments["a"])
        else:
            add_top_key_selection(builder, out, p)

    def describe_algorithm(self, call: CallSpec, output: OutputSpec) -> tuple[str, str]:
        return self.algorithm, "integer" if call.arguments["p"] is None else "float64"
