"""Integer parameters given as longdouble keep every bit."""

import dask.array as da
import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal

import isorand
import isorand.dask

pytestmark = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant < 63, reason="longdouble cannot hold a 64-bit integer"
)
ODD_INTEGER = 2**62 + 1  # float64 rounds it to 2**62
CONTAINERS = {
    "scalar": np.longdouble,
    "0-d array": lambda value: np.array(value, np.longdouble),
    "list": lambda value: [np.longdouble(value)] * 20,
    "array": lambda value: np.full(20, value, np.longdouble),
    "byte-swapped array": lambda value: np.full(20, value, np.dtype("g").newbyteorder()),
}


@pytest.fixture(params=CONTAINERS)
def convert(request, device):
    if device.name == "cuda" and request.param in ("array", "byte-swapped array"):
        pytest.skip("a GPU draw does not accept NumPy arrays")
    return CONTAINERS[request.param]


@pytest.mark.parametrize(
    ("low", "dtype"), [(ODD_INTEGER, "int64"), (-ODD_INTEGER, "int64"), (2**64 - 3, "uint64")]
)
def test_integer_bounds_are_exact(device, convert, low, dtype):
    for bounds in ((convert(low), low + 1), (low, convert(low + 1))):
        assert device.draw_samples("integers", *bounds, size=20, dtype=dtype).tolist() == [low] * 20


def test_trial_counts_are_exact(device, convert):
    n = convert(ODD_INTEGER)
    assert device.draw_samples("binomial", n, 1.0, size=20).tolist() == [ODD_INTEGER] * 20
    assert device.draw_samples("multinomial", n, [1.0], size=20).tolist() == [[ODD_INTEGER]] * 20


def test_fold_in_numbers_are_exact(device, convert):
    number = convert(ODD_INTEGER)
    expected = device.create_rng().fold_in(np.full(np.shape(number), ODD_INTEGER).tolist())
    assert device.create_rng().fold_in(number).state == expected.state


@pytest.mark.parametrize("text", ["4611686018427387904.5", "nan", "inf"])
def test_non_integer_is_rejected(device, convert, text):
    with pytest.raises(ValueError, match="low must be"):
        device.draw_samples("integers", convert(np.longdouble(text)), 2**63, size=20)


def test_real_parameter_is_rounded_to_float64(device, convert):
    samples = device.draw_samples("exponential", convert(np.longdouble("0.1")), size=20)
    assert_bitwise_equal(samples, device.draw_samples("exponential", 0.1, size=20))
    with pytest.raises(ValueError, match="scale must be"):
        device.draw_samples("exponential", convert(np.longdouble("1e400")), size=20)


def test_plan_and_dask_bounds_are_exact():
    low, expected = CONTAINERS["array"](ODD_INTEGER), [ODD_INTEGER] * 20
    plan = isorand.Plan(
        "integers", low=list(low), high=ODD_INTEGER + 1, size=20, dtype="int64", seed=0
    )
    assert plan.run(np.empty(20, "int64")).tolist() == expected
    for bound in (low, da.from_array(low, 7)):
        samples = isorand.dask.default_rng(0).integers(bound, ODD_INTEGER + 1)
        assert samples.compute(scheduler="sync").tolist() == expected
