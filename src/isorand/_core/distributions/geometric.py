"""Geometric(p): the number of trials up to the first success, floor(E / -log(1 - p)) + 1.

E is a standard exponential. For p >= MIN_ONE_WORD_PROBABILITY it comes from one word in float32,
and is recomputed in float64 only if the quotient is within its error bound of an integer.
"""

from isorand._core.distributions.base import Constraint, ParameterKind, define_discrete
from isorand._core.distributions.discrete.sampler import convert_count
from isorand._core.distributions.exponential import sample_standard_exponential
from isorand._core.distributions.overflow import TAIL_EXPONENT, create_overflow_constraint
from isorand._core.dsl import F32, F64, U32, Value, fma, select_branch, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import is_in_tail, refine_tail_uniform
from isorand._core.math.casts import convert_integral_float, floor
from isorand._core.math.logarithm import log1p, log_signed_uniform
from isorand._core.math.quantile import look_up_exponential_quantile

# At this p, 1 sample in 25 is too close to a step of the CDF for float32 to decide.
MIN_ONE_WORD_PROBABILITY = 2**-12


def sample_trial_count(context: SamplingContext, log_failure: Value) -> Value:
    """Sample a geometric count in float64, where `log_failure` is log(1 - p)."""
    return convert_count(
        floor(sample_standard_exponential(context) * (1 / abs(log_failure))) + 1, context.dtype
    )


def sample_geometric(context: SamplingContext, p: Value) -> Value:
    def sample_from_one_word() -> Value:
        word, scale = (
            context.sample_u32(),
            -1 / log_signed_uniform(where(p < 0.5, -p, 1 - p).convert_to(F32)),
        )
        e = look_up_exponential_quantile(word.convert_to(F32))
        failure_count = floor(e * scale)
        # Covers the errors of the quantile table and of `scale`, and the word's quantization.
        max_error = fma(e, scale * 4e-6, scale * 6e-7)
        is_ambiguous = is_in_tail(word) | (abs(e * scale - failure_count - 0.5) > 0.5 - max_error)

        def compute_in_float64() -> Value:
            return convert_integral_float(
                floor(log_signed_uniform(refine_tail_uniform(context, word, F64)) / log1p(-p)), U32
            )

        k = context.branch_to_slow_path(
            is_ambiguous, compute_in_float64, convert_integral_float(failure_count, U32)
        )
        return convert_count((k & 2**23 - 1) + 1, context.dtype)

    return select_branch(
        p >= MIN_ONE_WORD_PROBABILITY,
        sample_from_one_word,
        lambda: sample_trial_count(context, log1p(-p)),
        likely=True,
    )


SUCCESS_PROBABILITY_CONSTRAINT = Constraint(
    ("p",), "lie in (0, 1]", lambda _, p: (p > 0) & (p <= 1)
)
GEOMETRIC = define_discrete(
    "geometric",
    sample_geometric,
    {"p": ParameterKind.DOUBLE},
    SUCCESS_PROBABILITY_CONSTRAINT,
    # P(X > m) = (1 - p)^m <= exp(-p m)
    create_overflow_constraint(("p",), lambda max_count, p: p >= TAIL_EXPONENT / max_count),
    uses_one_word=True,
    is_latency_bound=True,
    algorithm="a function of an exponential variate",
)
