"""The float64 ziggurat for a decreasing density: Marsaglia and Tsang, J. Stat. Softw. 5(8), 2000.

The density is covered by 1024 layers of equal area. The base layer ends in an exponential envelope,
so its tail takes the same acceptance test as the wedge of any other layer.
"""

from collections.abc import Callable
from itertools import pairwise

from isorand._core.dsl import BOOL, F64, Value, constant, fma, select_branch
from isorand._core.dsl.memory import LookupTable
from isorand._core.dsl.vectors import join_words
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import convert_to_open_uniform, sample_open_uniform
from isorand._core.math.exponential import exp
from isorand._core.math.fitted import get_coefficients
from isorand._core.math.logarithm import log

_LAYER_BITS = 10


def sample_ziggurat(
    context: SamplingContext,
    table_name: str,
    log_density: Callable[[Value], Value],
    spare_bit_count: int = 1,
) -> tuple[Value, Value]:
    """Return a sample, and a U64 whose top `spare_bit_count` bits are independent of it."""
    layers = get_coefficients(table_name)
    edges = LookupTable(f"{table_name}_edges", F64, list(pairwise(layers["edges"])))
    heights = LookupTable(f"{table_name}_heights", F64, list(pairwise(layers["heights"])))

    def attempt_sample() -> tuple[tuple[Value, Value], Value]:
        # From the low end of the word: the layer index, the spare bits, then the uniform.
        high, low = context.sample_u32(), context.sample_u32()
        word, layer = join_words(high, low), low & (2**_LAYER_BITS - 1)
        outer_edge, inner_edge = edges[layer]
        x = convert_to_open_uniform(word, min(52, 64 - _LAYER_BITS - spare_bit_count)) * outer_edge

        def test_wedge_or_tail() -> tuple[Value, Value]:
            bottom, top = heights[layer]
            u = sample_open_uniform(context)

            def sample_tail() -> tuple[Value, Value]:
                envelope = sample_open_uniform(context)
                return inner_edge - log(envelope) / layers["rate"], u * envelope * top

            proposal, height = select_branch(
                layer == 0, sample_tail, lambda: (x, fma(u, top - bottom, bottom))
            )
            return proposal, height < exp(log_density(proposal))

        proposal, is_accepted = context.branch_to_slow_path(
            x >= inner_edge, test_wedge_or_tail, (x, constant(True, BOOL))
        )
        return (proposal, word << 64 - _LAYER_BITS - spare_bit_count), is_accepted

    return context.retry_until_accepted(attempt_sample)
