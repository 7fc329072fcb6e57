"""The counters of user-defined samplers, against the layout of docs/counter-layout.md."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.devices import Device
from helpers.philox_reference import compute_block
from helpers.sampler_cases import CASES, OFFSET, SEED, SIZE, Case, compute_digest
from helpers.user_samplers import simulate_compound_loss

import isorand

# One word in 66 is rejected, and the draw continues with retry blocks.
SPAN = 66_076_420
FIRST_POSITION, SAMPLE_COUNT = 2**34 - 151, 301  # unaligned, and with a carry into c1


def derive_step_stream(stream, step_index):
    child = isorand.default_rng(0, engine=stream.engine)
    child.state = child.state | {"stream": compute_block(stream, step_index, 6 << 28)[:3]}
    return child


def compute_step_word(stream, position, step_index, word_index=0):
    return compute_block(stream, position // 4, 1 << 31 | step_index << 5 | word_index)[
        position % 4
    ]


def compute_step_integer(stream, position, step_index):
    """Lemire's rejection, on the words of one step."""
    word, attempt = compute_step_word(stream, position, step_index), 0
    while word * SPAN % 2**32 < 2**32 % SPAN:
        word = compute_block(derive_step_stream(stream, step_index), position, 2 << 28 | attempt)[0]
        attempt += 1
    return word * SPAN >> 32


@isorand.define_sampler
def collect_words(rng, inner_count):
    def run_outer_iteration(_, state):
        word = rng.bits()
        inner_sum = isorand.run_loop(inner_count, lambda _, total: total + rng.integers(SPAN), 0)
        return state[0] ^ word, state[1] + inner_sum

    first, second = rng.bits(), rng.bernoulli(0.25)
    return first, second, *isorand.run_loop(2, run_outer_iteration, (0, 0)), rng.integers(SPAN)


def compute_expected_words(stream, position, inner_count):
    outer = derive_step_stream(stream, 2)
    inner_streams = [derive_step_stream(outer, step_index) for step_index in (1, 3)]
    return [
        compute_block(stream, position // 4, 0)[position % 4],
        compute_step_word(stream, position, 1, 31) % 2**16 < 2**14,
        compute_step_word(outer, position, 0) ^ compute_step_word(outer, position, 2),
        sum(
            compute_step_integer(x, position, i) for x in inner_streams for i in range(inner_count)
        ),
        compute_step_integer(stream, position, 3),
    ]


@pytest.mark.parametrize("engine", ["philox", "ars"])
@pytest.mark.parametrize("first_position", [3, FIRST_POSITION])
def test_words_match_documented_layout(device, engine, first_position):
    rng, inner_counts = Device(device.name, engine).create_rng(SEED), np.arange(SAMPLE_COUNT) % 4
    rng.offset = first_position
    actual = rng.draw_samples(collect_words, device.create_array(inner_counts))
    expected = [
        compute_expected_words(rng, first_position + index, count)
        for index, count in enumerate(inner_counts)
    ]
    assert_bitwise_equal(actual, np.array(expected, np.int64))
    assert rng.offset == first_position + SAMPLE_COUNT


def check_single_draw(device, case):
    def draw_once(rng):
        return getattr(rng, case.method)(*case.parameters, **dict(case.options))

    rng, reference = device.create_rng(SEED), device.create_rng(SEED)
    rng.offset = reference.offset = OFFSET
    actual = rng.draw_samples(isorand.define_sampler(draw_once), size=SIZE, dtype=case.dtype)
    assert_bitwise_equal(actual, case.draw_samples(reference, size=SIZE))


@pytest.mark.parametrize(
    "case",
    [
        Case("bernoulli", (0.3,), "bool"),
        Case("bits", (), None),
        Case("bits", (), "uint64"),
        Case("random", (), "float16"),
        Case("uniform", (1, 1.01), "float32"),
        Case("integers", (0, 2**64 - 1), "uint64", (("endpoint", True),)),
        Case("poisson", (100,), "int32"),
    ],
    ids=str,
)
def test_single_draw_equals_built_in_method(device, case):
    check_single_draw(device, case)


@pytest.mark.deep
@pytest.mark.parametrize("case", CASES, ids=str)
def test_single_draws_of_all_cases(device, case):
    check_single_draw(device, case)


@pytest.mark.deep
@pytest.mark.parametrize(
    "case", [x for x in CASES if x.dtype in ("float32", "float64", "int64")], ids=str
)
def test_path_agreement_in_loops(device, case):
    """Calls of 3 samples take only the exact path, and long calls take the fast path."""

    @isorand.define_sampler
    def repeat_draw(rng):
        method, options = getattr(rng, case.method), dict(case.options)
        return isorand.run_loop(
            50, lambda _, total: total + method(*case.parameters, dtype=case.dtype, **options), 0
        )

    expected, rng = (
        to_numpy(device.create_rng().draw_samples(repeat_draw, size=384)),
        device.create_rng(),
    )
    parts = [to_numpy(rng.draw_samples(repeat_draw, size=3)) for _ in range(128)]
    assert_bitwise_equal(np.concatenate(parts), expected)


def test_parameter_keeps_float64_precision_in_float32_draw(device):
    sampler = isorand.define_sampler(lambda rng, low, high: rng.uniform(low, high))
    bounds, options = (1 + 2.0**-30, 1 + 2.0**-20), {"size": 1000, "dtype": "float32"}
    assert_bitwise_equal(
        device.create_rng().draw_samples(sampler, *bounds, **options),
        device.create_rng().uniform(*bounds, **options),
    )


def test_nested_loops_match_pinned_digest(device):
    rng = device.create_rng(SEED)
    rng.offset = OFFSET
    losses = rng.draw_samples(simulate_compound_loss, 3.0, 2.5, size=SIZE)
    assert compute_digest(losses) == "5c413f9bbec4b799"
