"""The searches for one Poisson sample give SciPy's count, or report an ambiguity near a step."""

import numpy as np
import pytest
from scipy import stats

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.distributions.discrete.poisson_search import search_fitted_cdf, search_unrolled
from isorand._core.dsl import F32, where
from isorand._core.dsl.vectors import concatenate_lanes, split_lanes

SLOPE = 2.0**18


def define_search(name, search):
    """Return a distribution whose sample is the count of `search`, or -1 if that is ambiguous."""

    def search_lanes(_, *parameters):
        lanes = zip(*(split_lanes(x, x.lane_count) for x in parameters), strict=True)
        results = (search(*x) for x in lanes)
        return concatenate_lanes([where(flag, -1, k.convert_to(F32)) for k, flag in results])

    return Distribution(name, search_lanes, dict.fromkeys("xyz", ParameterKind.REAL))


FITTED = define_search(
    "fitted_search", lambda mean, level, _: search_fitted_cdf(mean, level, SLOPE)
)
UNROLLED = define_search("unrolled_search", search_unrolled)


@pytest.mark.parametrize(
    ("search", "max_mean", "slope", "max_count"),
    [(FITTED, 1, SLOPE, 7), (UNROLLED, 1, SLOPE, 39), (UNROLLED, 16, 2.0**15, 39)],
    ids=["fitted", "unrolled, narrow ramps", "unrolled"],
)
def test_counts_near_cdf_steps(device, search, max_mean, slope, max_count):
    rng = np.random.default_rng(0)
    means = rng.uniform(0, max_mean, 100_000).astype("float32").astype(float)
    steps = stats.poisson.cdf(rng.integers(0, 2 * max_mean + 8, means.size), means)
    u = np.clip(steps + rng.uniform(-3, 3, means.size) / slope, 1e-12, 1 - 1e-12)
    arguments = (
        device.create_array(x, "float32") for x in (means, u * slope + 0.5, np.exp(-means) * slope)
    )
    counts = device.run_distribution(search, *arguments, dtype="float32")
    expected = stats.poisson.ppf(u, means)
    lower, upper = (stats.poisson.cdf(expected - i, means) for i in (1, 0))
    is_clear = (np.minimum(u - lower, upper - u) > 1 / slope) & (expected <= max_count)
    assert ((counts == expected) | ((counts == -1) & ~is_clear)).all()
    assert is_clear.mean() > 0.2
