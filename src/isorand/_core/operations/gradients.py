"""The operations that multiply `grad_output` by a sample's derivative, from the draw's state."""

from collections.abc import Mapping
from math import prod
from typing import Any

from isorand._core.derivatives.base import define_gradient
from isorand._core.derivatives.registry import BARTLETT_GRADIENT, DERIVATIVES, DIRICHLET_GRADIENT
from isorand._core.distributions.bartlett import BARTLETT
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.kernels.keyword_arguments import mark_constexpr
from isorand._core.kernels.simplex_gradient import compute_row_centers
from isorand._core.operations.array_spec import pack_rows
from isorand._core.operations.dirichlet import DirichletOperation
from isorand._core.operations.elementwise import ElementwiseOperation
from isorand._core.operations.factor_gradient import FactorGradientOperation, FactorOperation
from isorand._core.operations.operation import Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder, select_group_size


class DirichletGradientOperation(DirichletOperation):
    name = "dirichlet_alpha_gradient"

    def __init__(self) -> None:
        vectors = Parameter(Role.REAL, core_ndim=1)
        self.parameters = dict.fromkeys(("grad_output", "alpha", "samples"), vectors)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        out = builder.out
        if not out.size:
            return
        *batch_shape, length = out.shape
        centers = builder.allocate_workspace((*batch_shape, 2), out.dtype)
        group_size = select_group_size(length)
        builder.add_kernel(
            compute_row_centers,
            prod(batch_shape),
            length,
            group_size,
            out=pack_rows(centers),
            samples=pack_rows(arguments["samples"]),
            grad_output=pack_rows(arguments["grad_output"]),
            length=length,
            group_size=mark_constexpr(group_size),
        )
        pivot = centers._replace(shape=(*batch_shape, 1))
        remainder = pivot._replace(address=centers.address + out.dtype.itemsize)
        values = {**arguments, "pivot": pivot, "remainder": remainder}
        builder.add_elementwise(DIRICHLET_GRADIENT, out, values)


# By method and parameter. Each output has the samples' shape and their compute dtype, and remains
# to be summed over the parameter's broadcast axes. None means that it would equal `grad_output`.
PRODUCT_OPERATIONS: dict[tuple[str, str], Operation | None] = {
    **{
        (name, parameter): derivative.compute
        and ElementwiseOperation(define_gradient(DISTRIBUTIONS[name], parameter, derivative))
        for name, derivatives in DERIVATIVES.items()
        for parameter, derivative in derivatives.items()
    },
    ("dirichlet", "alpha"): DirichletGradientOperation(),
    ("multivariate_normal", "mean"): None,
}
FACTOR_OPERATIONS = {
    (name, parameter): FactorGradientOperation(name, parameter)
    for name, parameters in (
        ("multivariate_normal", ("cov", "factor")),
        ("wishart", ("df", "scale")),
    )
    for parameter in parameters
}
BARTLETT_OPERATION = ElementwiseOperation(BARTLETT)
BARTLETT_GRADIENT_OPERATION = ElementwiseOperation(BARTLETT_GRADIENT)
DIRICHLET_PRODUCT_OPERATION = ElementwiseOperation(DIRICHLET_GRADIENT)
FACTOR_OPERATION = FactorOperation()
# With PRODUCT_OPERATIONS, these give the tangents of vectors and matrices in forward mode.
TANGENT_OPERATIONS = (
    BARTLETT_OPERATION,
    BARTLETT_GRADIENT_OPERATION,
    DIRICHLET_PRODUCT_OPERATION,
    FACTOR_OPERATION,
)
DIFFERENTIABLE_PARAMETERS = frozenset((*PRODUCT_OPERATIONS, *FACTOR_OPERATIONS))
# The methods whose gradients read the samples. The others regenerate all that they need.
SAMPLE_READING_METHODS = frozenset(
    name for (name, _), x in PRODUCT_OPERATIONS.items() if x and "samples" in x.parameters
)
