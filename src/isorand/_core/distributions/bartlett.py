"""The Bartlett (1933) factor: an upper triangular U such that U'U is Wishart(df, I)."""

from collections.abc import Callable

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.distributions.gamma import FactoredGamma, sample_half_chisquare
from isorand._core.distributions.normal import sample_standard_normal
from isorand._core.dsl import F64, I32, Value, apply_mask, sqrt, update_masked_lanes, where
from isorand._core.engines.sampling_context import SamplingContext


def _compute_chi(gamma: FactoredGamma) -> Value:
    return sqrt(gamma.multiply_by(2))


def sample_bartlett_element(
    context: SamplingContext,
    df: Value,
    row: Value,
    column: Value,
    compute_diagonal: Callable[[FactoredGamma], Value] = _compute_chi,
) -> Value:
    """Sample U[row, column]: normal above the diagonal, chi(df - row) on it, and 0 below it.

    `compute_diagonal` maps a Gamma((df - row) / 2) variate to the result on the diagonal.
    """
    i, j = row.convert_to(I32), column.convert_to(I32)

    def sample_chi() -> Value:
        row_df = (df - i.convert_to(F64)).convert_to(context.float_type)
        return compute_diagonal(sample_half_chisquare(context, row_df))

    with apply_mask(i < j):
        off_diagonal = where(i < j, sample_standard_normal(context), 0)
    return update_masked_lanes(i == j, sample_chi, off_diagonal)


BARTLETT = Distribution(
    "wishart",
    sample_bartlett_element,
    {"df": ParameterKind.DOUBLE, "row": ParameterKind.INTEGER, "column": ParameterKind.INTEGER},
)
