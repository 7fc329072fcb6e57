"""Von Mises on (-pi, pi), by rejection from a normal (large kappa) or a wrapped Cauchy proposal.

Both are exact, so no value of kappa needs a normal or uniform approximation.
"""

import math

from isorand._core.distributions.base import Constraint, Distribution, FallbackSource, ParameterKind
from isorand._core.distributions.exponential import sample_standard_exponential
from isorand._core.distributions.normal import sample_normal_and_uniform
from isorand._core.distributions.uniform import clamp_to_open_interval
from isorand._core.dsl import Value, apply_sign, fma, minimum, select_branch, sqrt, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import sample_signed_uniform
from isorand._core.math.casts import floor
from isorand._core.math.exponential import exp
from isorand._core.math.fitted import evaluate_polynomial
from isorand._core.math.logarithm import log_in_range
from isorand._core.math.trigonometry import atan2_first_quadrant, cos_pi, sin_pi

_TAU_LOW = float.fromhex("0x1.1a62633145c07p-52")  # 2 pi - math.tau

# From this kappa upward, the normal proposal's rejection rate is at most 12%, and is lower than
# the wrapped Cauchy proposal's.
MIN_NORMAL_PROPOSAL_KAPPA = 1.5
# The normal proposal is the angle y + y^3 / 24 + QUINTIC_COEFFICIENT y^5, for a normal y with
# variance 1 / (kappa - PRECISION_OFFSET).
QUINTIC_COEFFICIENT, PRECISION_OFFSET = 1 / 16, 0.58


def sample_with_normal_proposal(context: SamplingContext, kappa: Value) -> Value:
    """Sample the angle from the mean, for kappa >= MIN_NORMAL_PROPOSAL_KAPPA.

    For the angle w = 2 asin(y / 2), the density's exponent would be exactly that of a normal in y.
    A polynomial upper bound on that w gives the acceptance ratio w'(y) exp(-E) <= 1, where
    E = PRECISION_OFFSET y^2 / 2 + kappa D, and D = 1 - cos w - y^2 / 2 lies in
    [0, (QUINTIC_COEFFICIENT - 3 / 640) y^6].
    """
    sigma = 1 / sqrt(kappa - PRECISION_OFFSET)

    def attempt_sample() -> tuple[Value, Value]:
        z, u = sample_normal_and_uniform(context)
        y = z * sigma
        y_squared = y * y
        w = y * evaluate_polynomial(y_squared, [1, 1 / 24, QUINTIC_COEFFICIENT])
        derivative = evaluate_polynomial(y_squared, [1, 1 / 8, 5 * QUINTIC_COEFFICIENT])

        def test_acceptance() -> Value:
            half_angle_sine = sin_pi(w * (1 / math.tau))
            d = fma(half_angle_sine * 2, half_angle_sine, y_squared * -0.5)
            ratio = derivative * exp(fma(-kappa, d, y_squared * (-PRECISION_OFFSET / 2)))
            return (abs(w) < math.pi) & (u.sample_exact_value() < ratio)

        passes_squeeze = u.lower_bound < fma(
            derivative, compute_squeeze_bound(kappa, y_squared), -u.interval_width
        )
        return w, context.accept_with_squeeze(passes_squeeze, test_acceptance)

    return context.retry_until_accepted(attempt_sample)


def compute_squeeze_bound(kappa: Value, y_squared: Value) -> Value:
    """Return a polynomial lower bound on exp(-E) that is negative wherever |w| >= pi."""
    max_exponent = y_squared * fma(
        y_squared * y_squared, kappa * (QUINTIC_COEFFICIENT - 3 / 640), PRECISION_OFFSET / 2
    )
    return evaluate_polynomial(max_exponent, [1, -1, 1 / 2, -1 / 6])


def sample_with_cauchy_proposal(context: SamplingContext, kappa: Value) -> Value:
    """Sample the angle from the mean: Best and Fisher, Appl. Stat. 28(2), 1979.

    The proposal is written as tan(theta / 2) = g cot(pi s), which unlike the paper's cosines keeps
    its precision at small kappa.
    """
    two_kappa = kappa * 2
    min_c = 0.5 + 0.5 / (sqrt(fma(two_kappa, two_kappa, 1)) + two_kappa)  # c as in the paper
    g = sqrt(min_c / (min_c + two_kappa))

    def attempt_sample() -> tuple[tuple[Value, Value], Value]:
        s = sample_signed_uniform(context)
        y, x = g * cos_pi(s), sin_pi(s)
        c = fma(two_kappa, y * y / fma(x, x, y * y), min_c)
        return (y, x), sample_standard_exponential(context) >= c - 1 - log_in_range(c)

    y, x = context.retry_until_accepted(attempt_sample)
    return apply_sign(atan2_first_quadrant(y, abs(x)) * 2, x)


def sample_centered_angle(context: SamplingContext, kappa: Value) -> Value:
    """Sample the angle from the mean."""
    return select_branch(
        kappa >= MIN_NORMAL_PROPOSAL_KAPPA,
        lambda: sample_with_normal_proposal(
            context, minimum(kappa, context.dtype.compute_dtype.max_value / 16)
        ),
        lambda: sample_with_cauchy_proposal(context, kappa),
        likely=True,
    )


def sample_vonmises(context: SamplingContext, mu: Value, kappa: Value) -> Value:
    period_count = floor(fma(mu, 1 / math.tau, 0.5))
    reduced_mu = fma(period_count, -_TAU_LOW, fma(period_count, -math.tau, mu)).convert_to(
        context.float_type
    )
    theta = reduced_mu + sample_centered_angle(context, kappa)
    theta = theta - where(abs(theta) > math.pi, apply_sign(theta.make_constant(math.tau), theta), 0)
    return clamp_to_open_interval(
        context, theta, mu.make_constant(-math.pi), mu.make_constant(math.pi)
    )


VONMISES = Distribution(
    "vonmises",
    sample_vonmises,
    {"mu": ParameterKind.DOUBLE, "kappa": ParameterKind.REAL},
    (
        # Above 2^52, adjacent float64 values are a radian or more apart.
        Constraint(("mu",), "lie in [-2**52, 2**52]", lambda _, mu: abs(mu) <= 2.0**52),
        Constraint(("kappa",), "be at least 0", lambda _, kappa: kappa >= 0),
    ),
    has_high_register_pressure=True,
    fallback_source=FallbackSource.REJECTION,
    algorithm="rejection from a bent normal or a wrapped Cauchy",
)
