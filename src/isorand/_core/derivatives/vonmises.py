"""The implicit derivative of a von Mises angle with respect to kappa.

With y(t) = 1 - cos t and its mean m = 1 - I1(kappa) / I0(kappa), the derivative at the angle w > 0
is the integral of (y(t) - m) exp(kappa (y(w) - y(t))) from 0 to w, or minus that from w to pi.
The integrand has one sign on one of those intervals, so quadrature on it does not cancel.
"""

import math

from isorand._core.distributions.vonmises import sample_centered_angle
from isorand._core.dsl import Value, maximum, minimum, sqrt, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.bessel import compute_bessel_ratio
from isorand._core.math.exponential import exp
from isorand._core.math.quadrature import MAX_DECAY, average_over_interval
from isorand._core.math.trigonometry import atan2_first_quadrant, sin_pi


def _compute_versine(angle: Value) -> Value:
    """Return 1 - cos(angle), for an angle in [0, pi]."""
    half_angle_sine = sin_pi(angle * (1 / math.tau))
    return half_angle_sine * half_angle_sine * 2


def differentiate_vonmises_kappa(context: SamplingContext, mu: Value, kappa: Value) -> Value:
    signed_angle = sample_centered_angle(context, kappa)
    kappa = minimum(abs(kappa), context.dtype.compute_dtype.max_value / 16)
    angle = abs(signed_angle)
    versine = _compute_versine(angle)
    _, mean_versine = compute_bessel_ratio(kappa.make_constant(1), kappa)
    max_versine = minimum(versine + MAX_DECAY[kappa.type.bits] / kappa, 2)
    max_angle = atan2_first_quadrant(sqrt(max_versine), sqrt(2 - max_versine)) * 2
    is_inner = versine < mean_versine
    start, length = where(is_inner, 0, angle), where(is_inner, angle, maximum(max_angle - angle, 0))

    def evaluate_integrand(offset: Value) -> tuple[Value, ...]:
        y = _compute_versine(start + offset)
        return (abs(y - mean_versine) * exp((versine - y) * kappa),)

    (average,) = average_over_interval(evaluate_integrand, 1, length, kappa.type)
    return average * where(signed_angle < 0, length, -length)
