"""Dividing the CPU's fast path into loops over a batch changes no value."""

from functools import partial
from operator import or_

import numpy as np
import pytest
from helpers import philox_reference
from helpers.arrays import assert_bitwise_equal
from helpers.devices import Device

import isorand
from isorand._core.backends.cpu.target import BATCH_SIZE, BATCHED_TILE_SIZE, MAX_CAUSE_COUNT
from isorand._core.distributions.base import Distribution, FallbackSource, ParameterKind
from isorand._core.dsl import F64, U32, U64, constant, select_branch
from isorand._core.dsl.control import iterate_countdown
from isorand._core.dsl.memory import LookupTable
from isorand._core.dtypes import INT64

CPU = Device("cpu")
SIZE = 2 * BATCH_SIZE + 100  # two whole batches, a partial one, and a remainder for the exact path
NEXT_INDEX = (np.arange(256) * 37 + 11) % 256
NEXT_INDEX_TABLE = LookupTable("next_index", F64, [(2.0**52 + x, 0) for x in NEXT_INDEX])


def compute_reference_words(word_index):
    rng = CPU.create_rng()
    words = [philox_reference.compute_primary_word(rng, i, word_index) for i in range(SIZE)]
    return np.array(words)


def look_up_next_index(index):
    return NEXT_INDEX_TABLE[index & 255][0].bitcast_to(U64).convert_to(U32)


def run_sampler(sampler, *values):
    parameters = {f"x{i}": ParameterKind.INTEGER for i in range(len(values))}
    distribution = Distribution(sampler.__name__, sampler, parameters, dtypes=(INT64,))
    return CPU.run_distribution(distribution, *values, size=SIZE, dtype="int64")


def test_words_of_scalar_branches():
    """The second branch reads more words than a batch stores."""

    def sum_words(context, selector):
        def sum_next_words(word_count):
            return sum(context.sample_u32().convert_to(U64) for _ in range(word_count))

        return select_branch(selector == 0, lambda: sum_next_words(2), lambda: sum_next_words(8))

    words = [compute_reference_words(word_index) for word_index in range(10)]
    assert_bitwise_equal(run_sampler(sum_words, 0), sum(words[:2]))
    assert_bitwise_equal(run_sampler(sum_words, 1), sum(words[2:]))


def test_words_of_vector_branch():
    """The recording step has words of 0, so it does not take the branch."""

    def select_word(context):
        word = context.sample_u32()
        result = select_branch(word > 2**31, context.sample_u32, lambda: word)
        return result.convert_to(U64)

    first, second = map(compute_reference_words, range(2))
    assert_bitwise_equal(run_sampler(select_word), np.where(first > 2**31, second, first))


def test_dependent_and_looped_lookups():
    def follow_indices(context):
        index = look_up_next_index(look_up_next_index(context.sample_u32()))
        (index,) = iterate_countdown(3, lambda _, x: (look_up_next_index(x),), index)
        return index.convert_to(U64)

    expected = compute_reference_words(0) & 255
    for _ in range(5):
        expected = NEXT_INDEX[expected]
    assert_bitwise_equal(run_sampler(follow_indices), expected)


@pytest.mark.parametrize(
    "index", [0, 40, BATCH_SIZE - 1, BATCH_SIZE, BATCHED_TILE_SIZE - 1, BATCHED_TILE_SIZE + 33]
)
def test_failed_speculation_at_batch_boundaries(index):
    shapes = np.full(BATCHED_TILE_SIZE + SIZE, 2.5)
    shapes[index] = 0.5
    large, small = (isorand.default_rng(0).standard_gamma(x, shapes.size) for x in (2.5, 0.5))
    expected = np.where(shapes < 1, small, large)
    assert_bitwise_equal(isorand.default_rng(0).standard_gamma(shapes), expected)
    assert_bitwise_equal(isorand.default_rng(0).standard_gamma(shapes, out=shapes), expected)


def test_overlapping_causes_of_fallbacks():
    """There are more causes than masks, and most lanes have several."""
    bit_count = MAX_CAUSE_COUNT + 2

    def copy_low_bits(context):
        word, result = context.sample_u32(), constant(0, U32)
        for bit in (1 << i for i in range(bit_count)):
            result = context.branch_to_fallback(word & bit != 0, partial(or_, result, bit), result)
        return result.convert_to(U64)

    distribution = Distribution(
        "copy_low_bits", copy_low_bits, dtypes=(INT64,), fallback_source=FallbackSource.REJECTION
    )
    actual = CPU.run_distribution(distribution, size=SIZE, dtype="int64")
    assert_bitwise_equal(actual, compute_reference_words(0) % 2**bit_count)
