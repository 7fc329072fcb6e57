"""The gradient of a covariance matrix, through the pivoted Cholesky factor F of a draw.

For samples Z F with the gradient G, let S be half of the lower triangle of F G'Z, mirrored. The
symmetric gradient of F'F is F^-1 S F^-T (Murray, "Differentiation of the Cholesky decomposition",
2016). The pivot order is held constant. Wishart samples are R'R, for R = U F and Bartlett's U.
"""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

from isorand._core.dtypes import FLOAT64
from isorand._core.kernels import matrix_gradient
from isorand._core.kernels.keyword_arguments import mark_constexpr
from isorand._core.kernels.target import WARP_SIZE
from isorand._core.kernels.thread_groups import SINGLE_THREAD
from isorand._core.operations.array_spec import ArraySpec, create_divisor, pack_rows
from isorand._core.operations.error_messages import unravel_index
from isorand._core.operations.factorization import (
    Factorization,
    add_factorization,
    format_matrix_name,
)
from isorand._core.operations.matrix_products import (
    add_copy,
    add_product,
    select_right_layout,
    select_tile,
    transpose_matrices,
)
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.shapes import create_full_shard
from isorand._core.operations.summation import add_sum
from isorand._core.runtime.launch_plan import OutputSpec, Shape

# A product over samples is split into chunks, so that small matrices still fill a GPU.
_MIN_CHUNK_LENGTH, _MAX_PARTIAL_SUM_COUNT = 128, 2**21
_MIN_WARP_INVERSION_SIZE = 16  # from which a GPU warp, not a thread, finds a column of an inverse


def _reshape_array(x: ArraySpec, shape: Shape) -> ArraySpec:
    return ArraySpec.create_contiguous(x.address, shape, x.dtype)


def _add_product(
    builder: PlanBuilder, left: ArraySpec, right: ArraySpec, out: ArraySpec | None = None
) -> ArraySpec:
    """Return `left @ right` in float64, for two batches of the same shape."""
    out = out or builder.allocate_workspace((*left.shape[:-1], right.shape[-1]), FLOAT64)
    add_product(builder, out, left, add_copy(builder, right, FLOAT64).append_row_axis())
    return out


def _add_outer_product_sum(
    builder: PlanBuilder, out: ArraySpec, left: ArraySpec, right: ArraySpec
) -> None:
    """Set `out[b]` to the sum of the outer products of the rows of `left[b]` and `right[b]`."""
    (matrix_count, row_count, _), matrix_shape = left.shape, out.shape[1:]
    entry_count = out.size // matrix_count
    chunk_length = max(_MIN_CHUNK_LENGTH, -(-row_count * entry_count // _MAX_PARTIAL_SUM_COUNT))
    full_count, remainder = divmod(row_count, chunk_length)
    sums = builder.allocate_workspace(
        (matrix_count, full_count + bool(remainder), *matrix_shape), FLOAT64
    )
    for first, count, length in ((0, full_count, chunk_length), (full_count, 1, remainder)):
        if not count * length:
            continue
        left_chunks, right_chunks = (
            ArraySpec(
                x.address + first * chunk_length * x.strides[1],
                (matrix_count, count, length, x.shape[2]),
                (x.strides[0], chunk_length * x.strides[1], *x.strides[1:]),
                x.dtype,
            )
            for x in (left, right)
        )
        chunk_sums = sums._replace(
            address=sums.address + first * sums.strides[1],
            shape=(matrix_count, count, *matrix_shape),
        )
        _add_product(builder, transpose_matrices(left_chunks), right_chunks, chunk_sums)
    add_sum(builder, _reshape_array(out, (matrix_count, 1, *matrix_shape)), sums)


def _add_symmetrization(
    builder: PlanBuilder,
    matrices: ArraySpec,
    lower_weight: float,
    upper_weight: float,
    out: ArraySpec | None = None,
) -> ArraySpec:
    out = out or builder.allocate_workspace(matrices.shape, FLOAT64)
    builder.add_kernel(
        matrix_gradient.symmetrize_matrices,
        matrices.size,
        out=pack_rows(out),
        matrices=pack_rows(matrices),
        lower_weight=lower_weight,
        upper_weight=upper_weight,
        size=create_divisor(matrices.shape[-1]),
    )
    return out


def _raise_singular_error(
    name: str, batch_shape: Shape, arguments: Mapping[str, Any], matrix_index: int
) -> None:
    subject = format_matrix_name(name, unravel_index(matrix_index, batch_shape))
    raise ValueError(
        f"{subject} is singular, so samples have no derivative with respect to it; add a small "
        f"multiple of the identity, or pass {name}.detach()"
    )


def _add_inversion(builder: PlanBuilder, factorization: Factorization, name: str) -> ArraySpec:
    """Return the inverse of each factor, with one batch axis."""
    factors, pivots = factorization
    assert pivots
    matrix_count, size = pivots.shape
    shape = matrix_count, size, size
    out = select_right_layout(builder, shape, FLOAT64, allows_packing=False)
    out = out.allocate_workspace(builder)
    coefficients, group_size = factors.array, SINGLE_THREAD
    rows_per_thread, lane_count, _ = select_tile(builder, size, FLOAT64)
    if builder.on_gpu and size >= _MIN_WARP_INVERSION_SIZE:
        # The threads of a warp read adjacent rows, so columns must be contiguous.
        transposes = add_copy(builder, transpose_matrices(coefficients), coefficients.dtype)
        coefficients, group_size = transpose_matrices(transposes.array), WARP_SIZE
        rows_per_thread = lane_count = 1
    column_tile_count = -(-size // lane_count)
    builder.add_kernel(
        matrix_gradient.invert_factors,
        matrix_count * column_tile_count,
        size * (size // 16 + 4),
        group_size,
        raise_error=partial(_raise_singular_error, name, factors.batch_shape),
        out=out.pack_argument(),
        factors=pack_rows(coefficients),
        pivots=pack_rows(pivots),
        size=size,
        column_tiles=create_divisor(column_tile_count),
        group_size=mark_constexpr(group_size),
        rows_per_thread=mark_constexpr(rows_per_thread),
        lane_count=mark_constexpr(lane_count),
    )
    return out.array


class FactorOperation(Operation):
    """A draw's factor of each matrix, or the factor's inverse, for forward-mode derivatives."""

    name, is_stateless = "factor", True

    def __init__(self) -> None:
        self.parameters = {
            "matrices": Parameter(Role.REAL, core_ndim=2),
            "tolerance": Parameter(Role.OPTION),
            "is_inverse": Parameter(Role.OPTION),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        shape = call.arguments["matrices"].shape
        return call.infer_output(call.select_float_dtype(), {"matrices": shape[:-2]}, shape[-2:])

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        builder.is_random = False
        matrices, tolerance, out = arguments["matrices"], arguments["tolerance"], builder.out
        factorization = add_factorization(builder, matrices, "matrices", tolerance, out.dtype, True)
        result = factorization.factors.array
        if arguments["is_inverse"]:
            result = _add_inversion(builder, factorization, "matrices")
        add_sum(builder, out, _reshape_array(result, out.shape))  # a copy in the dtype of `out`


class FactorGradientOperation(Operation):
    """The gradient of one parameter of `multivariate_normal` or `wishart`.

    `noise` holds the draw's normals or Bartlett factors, in its compute dtype. It and `grad_output`
    are contiguous and not empty, and have the samples of each matrix in turn. For `df`, the output
    is the gradient of `noise`.
    """

    is_stateless = True

    def __init__(self, method_name: str, parameter_name: str) -> None:
        self.name = f"{method_name}_{parameter_name}_gradient"
        self._is_wishart, self._parameter_name = method_name == "wishart", parameter_name
        self._matrix_name = "scale" if self._is_wishart else parameter_name
        self.parameters = {
            **dict.fromkeys((self._matrix_name, "noise", "grad_output"), Parameter(Role.REAL)),
            "tolerance": Parameter(Role.OPTION),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        _, shape, _, dtype = call.arguments[self._matrix_name]
        if self._parameter_name == "df":
            shape, dtype = call.arguments["noise"].shape, FLOAT64
        return OutputSpec(shape, create_full_shard(shape), dtype)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        builder.is_random = False
        name, out = self._matrix_name, builder.out
        matrices, noise, gradient = (arguments[x] for x in (name, "noise", "grad_output"))
        matrix_count = prod(matrices.shape[:-2])
        shape = (matrix_count, *matrices.shape[-2:])

        def stack_rows(x: ArraySpec) -> ArraySpec:
            length = x.shape[-1]
            return _reshape_array(x, (matrix_count, x.size // (matrix_count * length), length))

        if name == "factor":
            _add_outer_product_sum(builder, *map(stack_rows, (out, gradient, noise)))
            return
        tolerance = arguments["tolerance"]
        factorization = add_factorization(builder, matrices, name, tolerance, noise.dtype, True)
        factors = _reshape_array(factorization.factors.array, shape)
        if self._is_wishart:
            roots = _reshape_array(_add_product(builder, stack_rows(noise), factors), noise.shape)
            gradient = _add_product(
                builder, roots, _add_symmetrization(builder, gradient, 1.0, 1.0)
            )
        if self._parameter_name == "df":
            _add_product(
                builder, stack_rows(gradient), transpose_matrices(factors), stack_rows(out)
            )
            return
        product = builder.allocate_workspace(shape, FLOAT64)
        _add_outer_product_sum(builder, product, stack_rows(gradient), stack_rows(noise))
        product = _add_symmetrization(builder, _add_product(builder, factors, product), 0.5, 0.0)
        inverses = _add_inversion(builder, factorization, name)
        product = _add_product(builder, product, transpose_matrices(inverses))
        _add_symmetrization(builder, _add_product(builder, inverses, product), 0.5, 0.5, out)
