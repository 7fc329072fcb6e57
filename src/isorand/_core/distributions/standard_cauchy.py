"""Cauchy: cot(pi s), for s uniform on [-1/2, 1/2]. Both tails are at s = 0, where s is precise."""

from isorand._core.distributions.base import define_continuous
from isorand._core.dsl import Value
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import sample_signed_uniform
from isorand._core.math.trigonometry import cos_pi, sin_pi


def sample_standard_cauchy(context: SamplingContext) -> Value:
    s = sample_signed_uniform(context)
    return cos_pi(s) / sin_pi(s)


STANDARD_CAUCHY = define_continuous(
    "standard_cauchy", sample_standard_cauchy, algorithm="inverse CDF"
)
