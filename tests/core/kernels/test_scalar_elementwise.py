"""A CPU draw without `size` runs scalar code, which must equal the vector kernel."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.sampler_cases import CASES

import isorand
from isorand.debug import clear_plan_cache

DRAW_COUNT = 3000


def assert_scalars_equal_array(case, engine):
    rng, reference = (isorand.default_rng(5, engine=engine) for _ in range(2))
    expected = case.draw_samples(reference, size=DRAW_COUNT)
    actual = [case.draw_samples(rng) for _ in range(DRAW_COUNT)]
    assert_bitwise_equal(np.array(actual, expected.dtype), expected)
    assert rng.offset == reference.offset


@pytest.mark.parametrize("case", [x for x in CASES if x.dtype != "bfloat16"], ids=str)
def test_scalars_equal_array(case):
    assert_scalars_equal_array(case, "philox")


@pytest.mark.parametrize(
    "case", [x for x in CASES if x.method == "gamma" and x.dtype == "float64"], ids=str
)
def test_ars_scalars_equal_array(case):
    assert_scalars_equal_array(case, "ars")


@pytest.mark.parametrize("options", [{}, {"size": ()}, {"out": np.zeros(())}], ids=str)
def test_scalar_plan_does_not_serve_arrays(options):
    expected = isorand.default_rng(5).normal(size=101)
    clear_plan_cache()
    rng = isorand.default_rng(5)
    assert rng.normal(**options) == expected[0]
    actual = rng.normal(out=np.zeros(100)) if "out" in options else rng.normal(size=100)
    assert_bitwise_equal(actual, expected[1:])
