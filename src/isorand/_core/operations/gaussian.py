"""`multivariate_normal` and `wishart`, from a pivoted Cholesky factor or the caller's factor."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from isorand._core.arrays.conversion import convert_scalar
from isorand._core.distributions.bartlett import BARTLETT
from isorand._core.distributions.base import Constraint
from isorand._core.distributions.normal import STANDARD_NORMAL
from isorand._core.dtypes import DType
from isorand._core.kernels.cholesky import DEFAULT_TOLERANCE
from isorand._core.operations.array_spec import ArraySpec, create_iota
from isorand._core.operations.error_messages import read_element, unravel_index
from isorand._core.operations.factorization import (
    add_factorization,
    collapse_repeated_matrices,
    format_entry,
    format_matrix_name,
)
from isorand._core.operations.matrix_products import (
    MatrixBatch,
    add_copy,
    add_product,
    select_right_layout,
    transpose_matrices,
)
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.row_validation import validate_entries
from isorand._core.runtime.launch_plan import OutputSpec, ScalarCheck, Shape
from isorand._core.validation import validate_choice

_DF_CONSTRAINT = Constraint(
    ("df", "len(scale)"),
    "satisfy df > len(scale) - 1, with df finite in {dtype}",
    lambda dtype, df, size: (df > size - 1) & (df <= dtype.max_value),
)


def _get_square_shape(call: CallSpec, name: str) -> Shape:
    shape = call.get_vectors(name).shape
    if len(shape) < 2 or shape[-2] != shape[-1]:
        raise ValueError(f"{name} must be a square matrix, or a batch of them; got shape {shape}")
    return shape


def _get_factor_shape(call: CallSpec) -> Shape:
    shape = call.get_vectors("factor").shape
    if len(shape) < 2:
        raise ValueError(f"factor must be a matrix, or a batch of them; got shape {shape}")
    return shape


def _get_batch_shapes(name: str, matrix_shape: Shape) -> dict[str, Shape]:
    """A single matrix broadcasts to any shape, so errors do not mention it."""
    return {name: matrix_shape[:-2]} if len(matrix_shape) > 2 else {}


def get_tolerance(arguments: Mapping[str, Any]) -> float:
    """Return the factorization's tolerance for the arguments of either method."""
    if arguments.get("check_valid") == "ignore":
        return math.inf
    return float(arguments.get("tol", DEFAULT_TOLERANCE))


def _raise_mean_error(output: OutputSpec, arguments: Mapping[str, Any], sample: int) -> None:
    row, index = read_element(arguments["mean"], output.shard.shape, sample, core_ndim=1)
    dtype = output.dtype.compute_dtype
    validate_entries("mean", row, index, abs(row) <= dtype.max_value, f"be finite in {dtype}")


def _raise_factor_error(
    batch_shape: Shape, dtype: DType, arguments: Mapping[str, Any], matrix_index: int
) -> None:
    matrix, batch_index = read_element(arguments["factor"], batch_shape, matrix_index, core_ndim=2)
    with np.errstate(over="ignore"):
        index = unravel_index(int(np.isfinite(matrix.astype(dtype.name)).argmin()), matrix.shape)
    entry = format_entry("factor", (*batch_index, *index), matrix[index])
    subject = format_matrix_name("factor", batch_index)
    raise ValueError(f"{subject} must be finite in {dtype}; got {entry}")


class MultivariateNormalOperation(Operation):
    name = "multivariate_normal"
    algorithm = "pivoted Cholesky factor times normals"

    def __init__(self) -> None:
        convert_check = partial(validate_choice, choices=("warn", "raise", "ignore"))
        convert_method = partial(validate_choice, choices=("svd", "eigh", "cholesky"))
        matrices = Parameter(Role.REAL, core_ndim=2, is_optional=True)
        self.parameters = {
            "mean": Parameter(Role.REAL, core_ndim=1),
            "cov": matrices,
            "check_valid": Parameter(Role.OPTION, convert=convert_check),
            "tol": Parameter(Role.OPTION, convert=convert_scalar),
            "method": Parameter(Role.OPTION, convert=convert_method),
            "factor": matrices,
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        arguments = call.arguments
        if arguments["check_valid"] != "ignore" and not arguments["tol"] >= 0:
            raise ValueError(f"tol must be at least 0; got {arguments['tol']}")
        has_factor = arguments["factor"] is not None
        if has_factor == (arguments["cov"] is not None):
            found = "both" if has_factor else "neither"
            raise TypeError(f"multivariate_normal takes exactly one of cov and factor; got {found}")
        name, mean = "factor" if has_factor else "cov", call.get_vectors("mean")
        shape = _get_factor_shape(call) if has_factor else _get_square_shape(call, name)
        if mean.shape[-1] != shape[-2]:
            subject = "mean and each column of factor" if has_factor else "mean and cov"
            shapes = f"{mean.shape} and {shape}"
            raise ValueError(f"{subject} must have the same length; got shapes {shapes}")
        batch_shapes = {"mean": mean.shape[:-1], **_get_batch_shapes(name, shape)}
        return call.infer_output(call.select_float_dtype(), batch_shapes, shape[-2:-1], shape[-1])

    def describe_algorithm(self, call: CallSpec, output: OutputSpec) -> tuple[str, str]:
        algorithm, precision = super().describe_algorithm(call, output)
        return algorithm if call.arguments["factor"] is None else "factor times normals", precision

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        out, dtype = builder.out, builder.out.dtype.compute_dtype
        matrices = collapse_repeated_matrices(arguments["cov"] or arguments["factor"])
        if not matrices.size:
            return
        right: MatrixBatch | ArraySpec = transpose_matrices(matrices)
        raise_factor_error = partial(_raise_factor_error, matrices.shape[:-2], dtype)
        if arguments["cov"]:
            right, _ = add_factorization(builder, matrices, "cov", get_tolerance(arguments), dtype)
        if not out.size:
            return
        normals = builder.allocate_workspace((*out.shape[:-1], matrices.shape[-1]), dtype)
        builder.add_elementwise(STANDARD_NORMAL, normals, {})
        add_product(
            builder,
            out,
            normals,
            right,
            arguments["mean"],
            raise_addend_error=partial(_raise_mean_error, builder.output),
            raise_right_error=raise_factor_error,
        )


class WishartOperation(Operation):
    name = "wishart"
    algorithm = "Bartlett's decomposition"

    def __init__(self) -> None:
        self.parameters = {
            "df": Parameter(Role.REAL, is_scalar=True),
            "scale": Parameter(Role.REAL, core_ndim=2),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        shape = _get_square_shape(call, "scale")
        batch_shapes = _get_batch_shapes("scale", shape)
        return call.infer_output(
            call.select_float_dtype(), batch_shapes, shape[-2:], shape[-1] ** 2
        )

    def get_scalar_check(self, call: CallSpec, output: OutputSpec) -> ScalarCheck:
        operands = {"df": call.arguments["df"], "len(scale)": float(output.core_shape[0])}
        return ScalarCheck((_DF_CONSTRAINT,), output.dtype.compute_dtype, operands)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        out, dtype = builder.out, builder.out.dtype.compute_dtype
        scale: ArraySpec = collapse_repeated_matrices(arguments["scale"])
        if not scale.size:
            return
        factors, _ = add_factorization(builder, scale, "scale", DEFAULT_TOLERANCE, dtype)
        if not out.size:
            return
        size, triangles = out.shape[-1], builder.allocate_workspace(out.shape, dtype)
        indices = {"row": create_iota((size, 1)), "column": create_iota((size,))}
        builder.add_elementwise(BARTLETT, triangles, {"df": arguments["df"], **indices})
        layout = select_right_layout(builder, out.shape, dtype)
        roots = layout._replace(is_packed=False).allocate_workspace(builder)
        add_product(
            builder, roots.array, triangles, factors.append_row_axis(), is_left_triangular=True
        )
        right = add_copy(builder, roots.array, dtype) if layout.is_packed else roots
        left = transpose_matrices(roots.array)
        add_product(builder, out, left, right.append_row_axis(), is_gram=True)
