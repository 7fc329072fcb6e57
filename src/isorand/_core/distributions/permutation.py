"""Fisher-Yates swap indices, and the sort keys for weighted sampling without replacement."""

import math

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.distributions.exponential import sample_standard_exponential
from isorand._core.distributions.integers import create_lemire_attempt
from isorand._core.dsl import U32, U64, Value, where
from isorand._core.dtypes import FLOAT64, UINT32, UINT64
from isorand._core.engines.sampling_context import SamplingContext

# Above this item count, more than 1 in 64 32-bit words would need Lemire's exact test.
MAX_ONE_WORD_ITEM_COUNT = 2**26


def _define_swap_index(name: str, word_bits: int) -> Distribution:
    """Define the uniform distribution on [step, items), using words of `word_bits` bits."""

    def sample_swap_index(context: SamplingContext, step: Value, items: Value) -> Value:
        type = U32 if word_bits == 32 else U64
        span = items.convert_to(type) - step.convert_to(type)
        attempt = create_lemire_attempt(context, span, span)
        distance = context.retry_until_accepted(
            lambda: attempt(context.sample_u32() if type == U32 else context.sample_u64())
        )
        return step.convert_to(type) + distance

    parameters = dict.fromkeys(("step", "items"), ParameterKind.INTEGER)
    return Distribution(
        name, sample_swap_index, parameters, dtypes=(UINT32, UINT64), default_dtype=UINT64
    )


SWAP_INDEX_32 = _define_swap_index("swap_index_32", 32)
SWAP_INDEX_64 = _define_swap_index("swap_index_64", 64)


def sample_weighted_key(context: SamplingContext, p: Value) -> Value:
    """Sample the key p / E, for a standard exponential E: Efraimidis and Spirakis, 2006.

    The items with the k largest keys are a weighted sample of size k without replacement.
    """
    # The factor 2^200 keeps the key of a subnormal p from underflowing to 0.
    return where((p > 0) & (p < math.inf), p, 0) * 2.0**200 / sample_standard_exponential(context)


WEIGHTED_SAMPLING_KEY = Distribution(
    "weighted_sampling_key", sample_weighted_key, {"p": ParameterKind.DOUBLE}, dtypes=(FLOAT64,)
)
