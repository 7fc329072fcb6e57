"""Raw bits. uint32 is the engine's standard sequence; uint64 has that word as its high half."""

from isorand._core.distributions.base import Distribution
from isorand._core.dsl import Value
from isorand._core.dtypes import INT32, INT64, UINT32, UINT64
from isorand._core.engines.sampling_context import SamplingContext


def sample_bits(context: SamplingContext) -> Value:
    return context.sample_u64() if context.dtype.itemsize == 8 else context.sample_u32()


BITS = Distribution(
    "bits",
    sample_bits,
    dtypes=(UINT32, UINT64, INT32, INT64),
    default_dtype=UINT32,
    uses_one_word=True,
    algorithm="{engine} words",
)
