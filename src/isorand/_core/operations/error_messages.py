"""Errors that name the violated constraint, the parameter and its value."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from isorand._core.arrays.conversion import convert_number
from isorand._core.arrays.transfers import copy_to_numpy
from isorand._core.arrays.view import ArrayView
from isorand._core.distributions.base import Constraint, Distribution, ParameterKind
from isorand._core.dtypes import FLOAT32, FLOAT64, INT64, DType
from isorand._core.runtime.launch_plan import Shape


class _GenericDType:
    """Formats a constraint's text for no particular dtype."""

    compute_dtype = "the dtype (float32 for halves)"
    min_value, max_value = "the minimum", "the maximum"

    def __str__(self) -> str:
        return "the dtype"


def format_constraint(constraint: Constraint, dtype: DType | None = None) -> str:
    *leading_names, last_name = constraint.parameter_names
    subject = " and ".join(filter(None, (", ".join(leading_names), last_name)))
    return f"{subject} must {constraint.text.format(dtype=dtype or _GenericDType())}"


def validate_constraints(
    constraints: Sequence[Constraint], dtype: DType, values: Mapping[str, Any], location: str = ""
) -> None:
    """Raise for the first violated constraint whose parameters are all in `values`."""
    for constraint in constraints:
        operands = tuple(map(values.get, constraint.parameter_names))
        if None in operands or constraint.predicate(dtype, *operands):
            continue
        found = ", ".join(f"{name}={values[name]}" for name in constraint.parameter_names)
        hint = _suggest_dtype(constraint, dtype, operands) if constraint.suggests_dtype else ""
        raise ValueError(f"{format_constraint(constraint, dtype)}; got {found}{location}{hint}")


def _suggest_dtype(constraint: Constraint, dtype: DType, operands: Sequence[Any]) -> str:
    """Return the end of an error message, naming a dtype for which `operands` are valid."""
    for candidate in (FLOAT32 if dtype.kind == "f" else INT64, FLOAT64):
        if constraint.predicate(candidate, *operands):
            return f'; use dtype="{candidate}"'
    return "; no dtype supports these values"


def unravel_index(flat_index: int, shape: Shape) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat_index, shape))) if shape else ()


def raise_parameter_error(
    distribution: Distribution,
    values: Mapping[str, Any],
    dtype: DType,
    shape: Shape,
    flat_index: int,
) -> None:
    """Raise for the element of an output of `shape` that a kernel has reported."""
    numbers = {
        name: convert_number(
            read_element(values[name], shape, flat_index)[0], name, kind is ParameterKind.INTEGER
        )
        for name, kind in distribution.parameters.items()
    }
    location = f" at index {unravel_index(flat_index, shape)}"
    validate_constraints(distribution.constraints, dtype, numbers, location)
    raise ValueError(f"a parameter is out of range{location}: {numbers}")


def read_element(
    value: Any, shape: Shape, flat_index: int, core_ndim: int = 0
) -> tuple[Any, tuple[int, ...]]:
    """Copy one sample's part of a parameter to the host. Return it and its index in `value`."""
    index = unravel_index(flat_index, shape)
    if not isinstance(value, ArrayView):
        return value, index
    batch_ndim = len(value.shape) - core_ndim
    trailing_index = index[len(index) - batch_ndim :]
    own_index = tuple(i if n > 1 else 0 for i, n in zip(trailing_index, value.shape, strict=False))
    byte_offset = sum(i * stride for i, stride in zip(own_index, value.strides, strict=False))
    element = copy_to_numpy(
        value._replace(
            address=value.address + byte_offset,
            shape=value.shape[batch_ndim:],
            strides=value.strides[batch_ndim:],
        )
    )
    return element if core_ndim else element.item(), own_index
