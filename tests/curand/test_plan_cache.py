"""Repeated draws reuse one plan at every position, and skip none of the call's checks."""

import copy

import numpy as np
import pytest
import torch
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.dispatch_paths import expect_native_hits

from isorand.curand import Generator

KINDS = ["xorwow", "mrg32k3a", "philox4_32_10", "mtgp32", "sobol64"]
# The size is odd, so that each draw starts at another alignment.
SIZE, WARM_UP_COUNT, DRAW_COUNT = 1001, 2, 9


@pytest.mark.parametrize("uses_out", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_equal_draws_hit_plan_cache_natively(device, kind, uses_out):
    generator = Generator(kind, xp=device.xp)
    options = {"out": device.xp.empty(SIZE, "float32")} if uses_out else {"size": SIZE}
    chunks = [to_numpy(generator.uniform(**options)).copy() for _ in range(WARM_UP_COUNT)]
    with expect_native_hits():
        chunks += [to_numpy(generator.uniform(**options)).copy() for _ in range(DRAW_COUNT)]
    assert_bitwise_equal(np.concatenate(chunks), Generator(kind).uniform(SIZE * len(chunks)))


@pytest.mark.parametrize("kind", KINDS)
def test_alternating_methods_and_changing_scalars_hit_natively(kind):
    generator, out = Generator(kind), torch.empty(1000)

    def draw_both_methods(generator, mean):
        return generator.uniform(out=out).clone(), generator.normal(mean=mean, out=out).clone()

    for _ in range(WARM_UP_COUNT):
        draw_both_methods(generator, 0.0)
    reference = copy.copy(generator)
    with expect_native_hits():
        results = [draw_both_methods(generator, mean) for mean in range(DRAW_COUNT)]
    for mean, (uniforms, normals) in enumerate(results):
        reference = copy.copy(reference)  # a copy derives its engine states from the offsets
        assert_bitwise_equal(uniforms, reference.uniform(1000))
        assert_bitwise_equal(normals, reference.normal(1000, mean))


@pytest.mark.parametrize("kind", ["xorwow", "mtgp32", "sobol32"])
def test_poisson_hits_natively_as_rate_changes(device, kind):
    generator = Generator(kind, xp=device.xp)
    generator.poisson(SIZE, 1.0)
    with expect_native_hits():
        for lam in range(DRAW_COUNT):
            generator.poisson(SIZE, lam)


@pytest.mark.parametrize("kind", ["xorwow", "mtgp32", "sobol64"])
def test_repeated_draw_still_validates_and_keeps_state(kind):
    generator, out, read_only = Generator(kind), np.empty(5, "f4"), np.empty(5, "f4")
    read_only.flags.writeable = False
    for _ in range(WARM_UP_COUNT):
        generator.normal(out=out), generator.normal((1, 5))
    reference = copy.copy(generator)
    for options, error, message in [
        ({"out": out, "stddev": -1.0}, ValueError, "stddev must be at least 0"),
        ({"out": read_only}, ValueError, "read-only"),
        ({"out": out, "cuda_stream": 0}, ValueError, "on the cpu"),
        ({"size": (1, 5 + 0j)}, TypeError, "size must be an integer"),
    ]:
        with pytest.raises(error, match=message):
            generator.normal(**options)
        assert generator.state == reference.state
    assert_bitwise_equal(generator.normal(out=out), reference.normal(5))


@pytest.mark.parametrize(("kind", "max_offset"), [("xorwow", 2**64 - 1), ("sobol32", 2**32)])
def test_repeated_draw_stops_at_end_of_stream(kind, max_offset):
    generator = Generator(kind, offset=max_offset - 9)
    for _ in range(3):
        generator.bits(3)
    with pytest.raises(OverflowError, match="past the end"):
        generator.bits(3)
    assert generator.offset == max_offset


def test_size_may_be_unhashable_or_an_iterator():
    generator = Generator()
    sizes = [[2, 3], iter([2, 3]), np.array([2, 3]), (np.array(2), 3)]
    assert_bitwise_equal(np.stack([generator.bits(x) for x in sizes]), Generator().bits((4, 2, 3)))
