"""Transformed rejection, for a variance above `MAX_INVERSION_VARIANCE`."""

from isorand._core.distributions.discrete.distribution import DiscreteDistribution
from isorand._core.dsl import U64, Value, fma, sqrt
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import LazyUniform, sample_open_uniform
from isorand._core.math.casts import convert_signed_integral_float, floor
from isorand._core.math.logarithm import log

# The envelope is the proposal density times ENVELOPE_SCALE. Where the uniform is at least
# SQUEEZE_MIN_EDGE_DISTANCE from 0 and 1, PMF / envelope exceeds SQUEEZE_LEVEL.
ENVELOPE_SCALE, SQUEEZE_LEVEL, SQUEEZE_MIN_EDGE_DISTANCE = 1.14, 0.9, 0.07


def sample_by_rejection(context: SamplingContext, distribution: DiscreteDistribution) -> Value:
    """Sample by transformed rejection: Hormann, J. Stat. Comput. Simul. 46, 1993."""
    b = fma(sqrt(distribution.variance), 2.53, 1.15)
    a, mean_floor = b * 0.0248, floor(distribution.mean)
    mean_fraction = distribution.mean - mean_floor

    def attempt_sample() -> tuple[Value, Value]:
        u, v = sample_open_uniform(context) - 0.5, LazyUniform.from_word(context)
        edge_distance = 0.5 - abs(u)
        tail_term = a / edge_distance
        offset = floor(fma(fma(tail_term, 2, b), u, mean_fraction + 0.5))

        def test_acceptance() -> Value:
            k, envelope = mean_floor + offset, ENVELOPE_SCALE / (tail_term / edge_distance + b)
            is_in_support = (k >= 0) & (k <= distribution.max_count)
            log_height = log(v.sample_exact_value() * envelope)
            return is_in_support & (log_height <= distribution.log_pmf(k, offset - mean_fraction))

        passes_squeeze = (edge_distance >= SQUEEZE_MIN_EDGE_DISTANCE) & (
            v.lower_bound < SQUEEZE_LEVEL
        )
        return offset, context.accept_with_squeeze(passes_squeeze, test_acceptance)

    # Add as integers, because the sum can be too large to be exact in float64.
    return mean_floor.convert_to(U64) + convert_signed_integral_float(
        context.retry_until_accepted(attempt_sample)
    )
