from fractions import Fraction

import numpy as np
import pytest
from helpers import philox_reference
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.devices import Device

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.distributions.integers import INTEGERS_EXCLUSIVE
from isorand._core.dsl import U64, where
from isorand._core.dtypes import INT64
from isorand._core.engines.philox import LOW_32_MASK, compute_philox_block
from isorand._core.engines.philox_simd import PHILOX

# Random123's tests/kat_vectors: counter, key, block.
VECTORS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]
OFFSETS = [0, 3, 2**32 - 150, 2**34 - 150, 2**64 - 701]


@pytest.mark.parametrize("line", VECTORS)
def test_published_vectors(line):
    words = [int(word, 16) for word in line.split()]
    assert [word & LOW_32_MASK for word in compute_philox_block(words[:6])] == words[6:]
    assert philox_reference.compute_philox(words[:4], words[4:6]) == words[6:]


def test_seed_zero_bits_match_first_vector(device):
    expected = [int(word, 16) for word in VECTORS[0].split()[6:]]
    assert device.draw_samples("bits", 4).tolist() == expected
    assert device.draw_samples("bits", 1000)[:4].tolist() == expected


@pytest.mark.parametrize("offset", OFFSETS)
def test_primary_words_match_reference(device, offset):
    rng = device.create_rng([5, 6])  # counter word 3 is nonzero
    positions = range(offset, offset + 700)
    words_32 = [philox_reference.compute_primary_word(rng, p) for p in positions]
    words_64 = [
        philox_reference.compute_primary_word(rng, p) << 32
        | philox_reference.compute_primary_word(rng, p, 1)
        for p in positions
    ]

    def sample_at_offset(method, dtype):
        rng.offset = offset
        return to_numpy(getattr(rng, method)(700, dtype)).tolist()

    assert sample_at_offset("bits", "uint32") == words_32
    assert sample_at_offset("bits", "uint64") == words_64
    assert sample_at_offset("random", "float64") == [
        ((word >> 12) + 0.5) / 2**52 for word in words_64
    ]
    np.testing.assert_allclose(
        sample_at_offset("random", "float32"), (np.array(words_32) | 1) / 2**32, rtol=2**-23
    )


def select_sampled_word(context, index):
    """Return word `index` of 16: six primary words, then five from each of two slow paths."""
    words = [context.sample_u32() for _ in range(6)]
    for _ in range(2):
        words += context.branch_to_slow_path(
            index >= 0, lambda: tuple(context.sample_u32() for _ in range(5)), (*words[:5],)
        )
    return sum(where(index == k, word, 0) for k, word in enumerate(words)).convert_to(U64)


def test_words_are_not_reused(device):
    distribution = Distribution(
        "many words", select_sampled_word, {"index": ParameterKind.INTEGER}, dtypes=(INT64,)
    )
    actual = [
        device.run_distribution(distribution, index, size=50, dtype="int64") for index in range(16)
    ]
    rng = device.create_rng()
    for position, words in enumerate(np.transpose(actual).tolist()):
        a, b, c, d = (
            philox_reference.compute_retry_block(rng, position, site, 0) for site in range(4)
        )
        primary_words = [
            philox_reference.compute_primary_word(rng, position, word_index)
            for word_index in range(6)
        ]
        assert words == [*primary_words, *a, b[0], *c, d[0]]


def compute_word_for_key(context, key):
    key = key.convert_to(U64)
    counter = [key.make_constant(word) for word in range(4)]
    return PHILOX.compute_blocks([*counter, key, key >> 32])[0].convert_to(U64)


def test_blocks_with_a_key_for_each_lane(device):
    distribution = Distribution(
        "lane keys", compute_word_for_key, {"key": ParameterKind.INTEGER}, dtypes=(INT64,)
    )
    keys = np.arange(300) * 3**30
    expected = [
        philox_reference.compute_philox([0, 1, 2, 3], [key & LOW_32_MASK, key >> 32])[0]
        for key in keys.tolist()
    ]
    actual = device.run_distribution(distribution, device.create_array(keys), dtype="int64")
    assert actual.tolist() == expected


def test_integer_seed_is_philox_key(device):
    assert device.create_rng(0x1122334455667788).state["stream"] == [0x55667788, 0x11223344, 0]


def test_children_derive_from_parent_philox_block(device):
    rng = device.create_rng([1, 2])
    assert (
        rng.fold_in(2**40 + 3).state["stream"]
        == philox_reference.compute_block(rng, 2**40 + 3, 3 << 28)[:3]
    )
    assert rng.spawn(3)[2].state["stream"] == philox_reference.compute_block(rng, 2, 4 << 28)[:3]


@pytest.mark.parametrize(
    "span", [7, 2**26 - 3, 2**31 - 2**25, 2**31 - 2**25 - 1, 3 * 10**9, 2**63 + 12345]
)
def test_integers_match_lemire_reference(device, span):
    rng = device.create_rng(9)
    word_count = 1 if span < 2**27 or span == 2**31 - 2**25 else 2
    bits = 32 * word_count

    def sample_reference(position):
        attempt, words = (
            0,
            [philox_reference.compute_primary_word(rng, position, k) for k in range(word_count)],
        )
        while True:
            high, low = divmod(int.from_bytes(np.array(words, ">u4").tobytes()) * span, 2**bits)
            if low >= 2**bits % span:
                return high
            words = philox_reference.compute_retry_block(rng, position, 0, attempt)[:word_count]
            attempt += 1

    assert to_numpy(rng.integers(span, size=2000, dtype="uint64")).tolist() == [
        *map(sample_reference, range(2000))
    ]


def test_array_span_has_scalar_rejection_threshold(device):
    for span in (2**17 + 1, 2**26 - 5, 2**26, 2**26 + 1, 2**30 - 10**6, 2**32, 2**32 + 1):
        spans = device.create_array(np.full(10**6, span))
        assert_bitwise_equal(
            device.create_rng().integers(spans), device.create_rng().integers(span, size=10**6)
        )


@pytest.mark.parametrize("span", [7, 1001, 2**26 - 3])
def test_lemire_rejection_threshold_is_exact(span):
    threshold, retry_word = 2**32 % span, 2**31
    rejected, accepted = (low * pow(span, -1, 2**32) % 2**32 for low in (threshold - 1, threshold))
    actual = Device("cpu").sample_with_words(
        INTEGERS_EXCLUSIVE, 0, span, primary_words=[rejected, accepted], retry_words=retry_word
    )
    assert actual.tolist() == [retry_word * span >> 32, accepted * span >> 32]


def test_bernoulli_compares_every_bit_of_p(device):
    rng = device.create_rng(4)

    def compute_exact_uniform(position):
        word = philox_reference.compute_block(rng, position // 8, 1 << 28)[position % 8 // 2]
        half_word = word >> 16 * (position % 2) & 0xFFFF
        first, second = (
            philox_reference.compute_retry_block(rng, position, site, 0)[0] for site in (1, 0)
        )
        return Fraction(half_word << 64 | first << 32 | second, 2**80)

    exact = [compute_exact_uniform(position) for position in range(1000)]
    p = [float(u) for u in exact]  # so every comparison is decided in its last bits
    expected = [u < Fraction(q) for u, q in zip(exact, p, strict=True)]
    assert to_numpy(rng.bernoulli(device.create_array(p))).tolist() == expected
    assert 400 < sum(expected) < 600
