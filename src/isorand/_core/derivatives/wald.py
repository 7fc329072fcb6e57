"""Implicit derivatives of the inverse Gaussian distribution.

The sampler selects a root with a probability that depends on the parameters, so the derivative of
the selected root would be biased. With r = x / mean, q^2 = z^2 + 4 scale / mean and
c = 1 - q P(Z > q) / pdf(q), differentiating the CDF gives

    dx/dmean = 2 (1 - c) r^2 / (1 + r)        dx/dscale = (x / scale) (1 - r + 2 c r) / (1 + r).
"""

from isorand._core.distributions.wald import sample_wald_root
from isorand._core.dsl import F64, Value, fma, minimum, sqrt, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.quantile import compute_scaled_mills_ratio

# Above this value of mean / scale, the derivatives equal their limits, and y^2 could overflow.
_MAX_PARAMETER_RATIO = 2.0**480


def differentiate_wald(context: SamplingContext, mean: Value, scale: Value) -> tuple[Value, Value]:
    """Return the derivatives with respect to `mean` and `scale`."""
    root = sample_wald_root(context, mean, scale)
    z_squared = root.z.convert_to(F64) * root.z.convert_to(F64)
    parameter_ratio = minimum(mean.convert_to(F64) / scale.convert_to(F64), _MAX_PARAMETER_RATIO)
    y = z_squared * parameter_ratio * 0.5
    excess = y + sqrt(y * (y + 2))  # the sampler's d - 1, without cancellation
    r = where(root.uses_larger_root, excess + 1, 1 / (excess + 1))
    complement = where(root.uses_larger_root, -excess, excess * r)
    mills_ratio, c = compute_scaled_mills_ratio(sqrt(z_squared + 4 / parameter_ratio))
    weight = r / (r + 1)
    return (
        (mills_ratio * 2 * r * weight).convert_to(context.float_type),
        (parameter_ratio * weight * fma(c * 2, r, complement)).convert_to(context.float_type),
    )
