"""No accepted combination of extreme parameters gives NaN."""

from itertools import product

import numpy as np
import pytest
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal, to_numpy

from isorand import curand
from isorand._core.distributions.base import ParameterKind
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dtypes import DTYPES_BY_NAME

SAMPLES_PER_CASE = 64
INTEGER_EXTREMES = [0, 1, 2, 10**9 - 1, 2**53 + 1, 2**63 - 1]
FLOAT_METHODS = [
    name
    for name, distribution in DISTRIBUTIONS.items()
    if distribution.parameters and DTYPES_BY_NAME["float64"] in distribution.dtypes
]


def get_float_extremes(dtype):
    limits = np.finfo(dtype)
    tiny, huge = float(limits.tiny), float(limits.max)
    magnitudes = [0.0, 5e-324, float(limits.smallest_subnormal), tiny, tiny**0.5, 1e-17]
    magnitudes += [1 - 2**-53, 1.0, 1 + 2**-52, 2.0, 9e18, huge**0.5, huge, 1.7e308, np.inf]
    return [*dict.fromkeys(magnitudes), -0.0, -1.0, -huge, -1.7e308, -np.inf]


def get_accepted_cases(method, dtype):
    distribution = DISTRIBUTIONS[method]
    axes = [
        INTEGER_EXTREMES if kind is ParameterKind.INTEGER else get_float_extremes(dtype)
        for kind in distribution.parameters.values()
    ]
    cases = (dict(zip(distribution.parameters, case, strict=True)) for case in product(*axes))
    return [
        tuple(case.values())
        for case in cases
        if all(
            x.predicate(DTYPES_BY_NAME[dtype], *map(case.get, x.parameter_names))
            for x in distribution.constraints
        )
    ]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])
@pytest.mark.parametrize("method", FLOAT_METHODS)
def test_extreme_parameters_give_no_nan(device, method, dtype):
    cases = get_accepted_cases(method, dtype)
    assert cases
    columns = [
        device.create_array(np.repeat(x, SAMPLES_PER_CASE)) for x in zip(*cases, strict=True)
    ]
    samples = device.draw_samples(method, *columns, dtype=dtype).reshape(len(cases), -1)
    assert [cases[i] for i in np.flatnonzero(np.isnan(samples).any(axis=1))] == []
    scalar_samples, sample = (
        device.xp.empty(samples.shape, dtype),
        getattr(device.create_rng(), method),
    )
    for case, row in zip(cases, scalar_samples, strict=True):
        sample(*case, out=row)
    assert_bitwise_equal(scalar_samples, samples)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])
@pytest.mark.parametrize("method", ["normal", "lognormal"])
@pytest.mark.parametrize("kind", ["xorwow", "sobol32"])
def test_curand_extreme_parameters_give_no_nan(device, kind, method, dtype):
    sample = getattr(curand.Generator(kind, xp=device.xp), method)
    for mean, stddev in get_accepted_cases(method, dtype):
        assert not np.isnan(to_numpy(sample(256, mean, stddev, dtype))).any(), (mean, stddev)
