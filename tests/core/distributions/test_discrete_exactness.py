"""Discrete samplers are exact at each CDF step, and the rejection envelope bounds the PMF."""

import dataclasses

import numpy as np
import pytest
from helpers.reference_cdfs import create_hypergeometric_distribution, create_reference_distribution
from scipy import optimize, stats

from isorand._core.distributions.binomial import BINOMIAL
from isorand._core.distributions.discrete import rejection
from isorand._core.distributions.discrete.distribution import MIN_EXPANSION_MEAN
from isorand._core.distributions.discrete.search import MAX_SEARCH_ERROR
from isorand._core.distributions.geometric import GEOMETRIC
from isorand._core.distributions.hypergeometric import HYPERGEOMETRIC
from isorand._core.distributions.poisson import POISSON
from isorand._core.engines.sampling_context import FastPathContext


def sample_log_uniform(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def sample_poisson_parameters(rng):
    return (sample_log_uniform(rng, *[(1e-3, 16), (16, 60), (16, 16384)][rng.integers(3)]),)


def sample_binomial_parameters(rng):
    p = [sample_log_uniform(rng, 1e-12, 0.5), rng.uniform(0.01, 0.5), 0.5][rng.integers(3)]
    return int(sample_poisson_parameters(rng)[0] / p) + 1, p


def sample_hypergeometric_parameters(rng):
    p, f = (min(0.5, sample_log_uniform(rng, 0.005, 1.5)) for _ in range(2))
    total = int(sample_poisson_parameters(rng)[0] / p / f) + 4
    ngood = max(int(total * p), 1)
    return ngood, total - ngood, max(int(total * f), 1)


def compute_cdf_step_words(method, parameters):
    """Return the words adjacent to each CDF step, and the count that each must produce."""
    distribution, k = create_reference_distribution(method, *parameters), np.arange(20_000)
    cdf = distribution.cdf(k) * 2**32
    steps = np.floor(cdf[(cdf > 2) & (cdf < 2**32 - 2)])
    words = np.r_[steps - 1, steps + 1, 1, 2**32 - 2]
    counts = np.searchsorted(cdf, words + 0.5)
    is_unambiguous = np.searchsorted(cdf, words - 0.01) == np.searchsorted(cdf, words + 1.01)
    return words[is_unambiguous], counts[is_unambiguous]


FAMILIES = [
    (POISSON, sample_poisson_parameters),
    (BINOMIAL, sample_binomial_parameters),
    (HYPERGEOMETRIC, sample_hypergeometric_parameters),
]


def use_device_function_bounds(distribution):
    """Return `distribution` with the narrower error bounds that device functions have."""

    def sample_count(context, *parameters):
        context.has_costly_fallbacks = isinstance(context, FastPathContext)
        return distribution.sampler(context, *parameters)

    return dataclasses.replace(distribution, sampler=sample_count)


@pytest.mark.parametrize("is_narrow", [False, True], ids=["kernel", "device function"])
@pytest.mark.parametrize(
    ("distribution", "sample_parameters"), FAMILIES, ids=lambda x: getattr(x, "name", "")
)
def test_words_adjacent_to_cdf_steps(device, distribution, sample_parameters, is_narrow):
    """These words fail first if the fast path underestimates its approximation error."""
    rng = np.random.default_rng(0)
    distribution = use_device_function_bounds(distribution) if is_narrow else distribution
    cases = [sample_parameters(rng) for _ in range(600)]
    words, counts = zip(
        *(compute_cdf_step_words(distribution.name, case) for case in cases), strict=True
    )
    lengths = list(map(len, words))
    parameters = [
        device.create_array(np.repeat(column, lengths)) for column in zip(*cases, strict=True)
    ]
    actual = device.sample_with_words(
        distribution, *parameters, primary_words=np.concatenate(words), retry_words=2**31
    )
    np.testing.assert_array_equal(actual, np.concatenate(counts))


@pytest.mark.parametrize(
    ("distribution", "sample_parameters"), FAMILIES[:2], ids=["poisson", "binomial"]
)
def test_search_with_scalar_parameters(device, distribution, sample_parameters):
    """Lanes share the CDF. In the far tails, a word is close to several of its steps."""
    rng, tail_words = np.random.default_rng(1), np.arange(128, 2**18, 256)
    cases = (sample_parameters(rng) for _ in range(400))
    for parameters in (x for x in cases if np.prod(x) < MIN_EXPANSION_MEAN):
        words, counts = compute_cdf_step_words(distribution.name, parameters)
        cdf = create_reference_distribution(distribution.name, *parameters).cdf(np.arange(100))
        other_words = rng.permutation(np.r_[tail_words, 2**32 - tail_words])
        expected = np.r_[counts, np.searchsorted(cdf * 2**32, other_words + 0.5)]
        actual = device.sample_with_words(
            distribution, *parameters, primary_words=np.r_[words, other_words], retry_words=2**31
        )
        np.testing.assert_array_equal(actual, expected)


def test_fractional_ramps_that_sum_to_an_integer(device):
    """The word is above three steps of the CDF, but its four ramps sum to 2 for some `p`."""
    n, word, slope = 31, 11 * 256, 0.5 / MAX_SEARCH_ERROR

    def compute_ramp_sum(p):
        return np.clip(slope * (word / 2**32 - stats.binom.cdf(range(n), n, p)) + 0.5, 0, 1).sum()

    tie = optimize.brentq(lambda p: compute_ramp_sum(p) - 2, 0.49, 0.5, xtol=1e-15)
    # Every second lane keeps the shared search running past the steps near `word`.
    words = np.tile([word, 2**30], 32)
    for p in tie + np.linspace(-1e-6, 1e-6, 101):
        actual = device.sample_with_words(BINOMIAL, n, p, primary_words=words)
        np.testing.assert_array_equal(actual, stats.binom.ppf(words / 2**32 + 2**-40, n, p))


@pytest.mark.parametrize(
    ("distribution", "cases"),
    [
        (POISSON, [(mean,) for mean in np.linspace(0.3, 15.9, 40)]),
        (HYPERGEOMETRIC, [(n, 3 * n + 7, 1 + n % 60) for n in range(2, 400, 7)]),
    ],
    ids=["poisson", "hypergeometric"],
)
def test_words_at_cdf_steps_agree_for_scalars_and_arrays(device, distribution, cases):
    """These uniforms are within float64 rounding of a step, so the search's start matters."""
    references = (create_reference_distribution(distribution.name, *case) for case in cases)
    cdfs = (reference.cdf(np.arange(60)) * 2**32 for reference in references)
    steps = [np.floor(cdf[(cdf > 2) & (cdf < 2**32 - 2)]) for cdf in cdfs]
    case_indices = np.repeat(range(len(cases)), list(map(len, steps)))
    words = np.concatenate(steps)

    def sample_counts(parameters, retry_words, indices=slice(None)):
        options = {"primary_words": words[indices], "retry_words": retry_words[indices]}
        return device.sample_with_words(distribution, *parameters, **options)

    # Bisect for the last retry word below each step.
    arrays = [device.create_array(column[case_indices]) for column in np.transpose(cases)]
    last_words = np.zeros(words.size, "uint32")
    lower_counts = sample_counts(arrays, last_words)
    for bit in reversed(range(32)):
        candidates = last_words | np.uint32(1 << bit)
        is_below = sample_counts(arrays, candidates) == lower_counts
        last_words = np.where(is_below, candidates, last_words)
    for retry_words in (last_words, last_words + np.uint32(1)):
        actual = [sample_counts(x, retry_words, case_indices == i) for i, x in enumerate(cases)]
        np.testing.assert_array_equal(np.concatenate(actual), sample_counts(arrays, retry_words))


def sample_large_variance_case(name, variance, rng):
    """Return random parameters for about `variance`, the mean, and k -> P(k + 1) / P(k)."""
    p, f = (min(0.5, sample_log_uniform(rng, 0.2, 1)) for _ in range(2))
    if name == "poisson":
        return (variance,), variance, lambda k: variance / (k + 1)
    if name == "binomial":
        p = [p, sample_log_uniform(rng, 1e-9, 0.1)][rng.integers(2)]
        n = int(variance / p / (1 - p))
        return (n, p), n * p, lambda k: (n - k) / (k + 1) * p / (1 - np.longdouble(p))
    total = min(int(variance / (p * (1 - p) * f * (1 - f))), 10**9)
    ngood, nsample = int(total * p), int(total * f)
    nbad_minus_nsample = total - ngood - nsample
    return (
        (ngood, total - ngood, nsample),
        ngood * nsample / total,
        lambda k: (ngood - k) * (nsample - k) / (k + 1) / (nbad_minus_nsample + k + 1),
    )


@pytest.mark.parametrize("distribution", [POISSON, BINOMIAL, HYPERGEOMETRIC], ids=str)
def test_words_adjacent_to_cdf_steps_at_large_variance(device, distribution):
    """The CDF is summed in extended precision."""
    rng = np.random.default_rng(3)
    for variance in [*np.geomspace(2**14 + 9, 2**26 - 9, 20), 2**9 + 9, 2**11, 2**14 - 9]:
        parameters, mean, ratio = sample_large_variance_case(distribution.name, variance, rng)
        k = int(mean - 10 * variance**0.5) + np.arange(int(20 * variance**0.5), dtype=np.longdouble)
        masses = np.cumprod(np.r_[1, ratio(k[:-1])])
        cdf = (np.cumsum(masses) / masses.sum() * 2**32).astype(float)
        steps = np.floor(cdf[(cdf > 2) & (cdf < 2**32 - 2)])
        words = np.r_[steps - 1, steps, steps + 1]
        lower, upper = (k[np.searchsorted(cdf, words + 0.5 + x)] for x in (-0.01, 0.01))
        actual = device.sample_with_words(
            distribution, *parameters, primary_words=words, retry_words=2**31
        )
        assert ((lower <= actual) & (actual <= upper)).all()


@pytest.mark.parametrize("p", [1, 1 - 1e-9, 0.9, 0.5, 0.499, 0.1, 0.003, 2**-12])
def test_words_adjacent_to_geometric_cdf_steps(device, p):
    with np.errstate(divide="ignore"):
        rate = -np.log1p(-p)
    steps = np.floor(np.exp(-rate * np.arange(1, 90_000)) * 2**32)
    words = np.r_[steps[steps > 0] - 1, steps, steps + 1, 2**32 - 1]
    lower, upper = (np.floor(-np.log((words + 0.5 + x) / 2**32) / rate) + 1 for x in (1e-3, -1e-3))
    actual = device.sample_with_words(GEOMETRIC, p, primary_words=words, retry_words=2**31)
    assert ((lower <= actual) & (actual <= upper)).all()


@pytest.mark.parametrize(
    ("distribution", "sample_parameters"), FAMILIES, ids=lambda x: getattr(x, "name", "")
)
def test_guide_table_output_matches_inverse_cdf(device, distribution, sample_parameters):
    """The size is large enough to enable guide tables."""
    rng, n = np.random.default_rng(2), 2**25 if device.name == "cuda" else 2**20
    words = device.create_rng().bits(n)
    for parameters in (sample_parameters(rng) for _ in range(40)):
        cdf = device.create_array(
            create_reference_distribution(distribution.name, *parameters).cdf(np.arange(20_000))
            * 2**32
        )
        lower, upper = (device.xp.searchsorted(cdf, words + margin) for margin in (-0.01, 1.01))
        actual = getattr(device.create_rng(), distribution.name)(*parameters, size=n)
        assert ((lower <= actual) & (actual <= upper)).all()


@pytest.mark.parametrize("lam", [0, 1e-300, 1e-20, 0.5, 15, 100, 16384, 16385, 1e6])
def test_poisson_extreme_tails(device, lam):
    actual = device.sample_with_words(POISSON, lam, primary_words=[0, 2**32 - 1])
    k = np.arange(1_020_000)
    lowest, highest = (
        np.argmax(stats.poisson.cdf(k, lam) > 2**-97),
        np.argmax(stats.poisson.sf(k, lam) <= 2**-97),
    )
    assert actual.tolist() == [lowest, highest]


@pytest.mark.parametrize(
    ("distribution", "sample_parameters"), FAMILIES, ids=lambda x: getattr(x, "name", "")
)
def test_guide_table_matches_array_parameter_path(device, distribution, sample_parameters):
    rng, n = np.random.default_rng(1), 2**25 if device.name == "cuda" else 200_000
    for parameters in (sample_parameters(rng) for _ in range(30)):
        arrays = [device.create_array([value]) for value in parameters]
        scalar, array = (
            getattr(device.create_rng(), distribution.name)(*p, n) for p in (parameters, arrays)
        )
        assert (scalar == array).all()


@pytest.mark.parametrize(
    "distribution",
    [
        *[stats.poisson(lam) for lam in (16384.01, 16384.5, 16384.99, 1e7, 2**26 + 0.5)],
        *[stats.binom(int(16385 / p / (1 - p)), p) for p in (0.5, 0.3, 0.01)],
        *[
            stats.hypergeom(*counts)
            for counts in [(262200, 131100, 131100), (2 * 10**6, 2 * 10**5, 22 * 10**4)]
        ],
    ],
    ids=lambda distribution: f"{distribution.dist.name}{distribution.args}",
)
def test_pmf_is_between_squeeze_and_envelope(distribution):
    u = np.linspace(-0.4999, 0.4999, 400_001)
    b, edge_distance = 2.53 * distribution.std() + 1.15, 0.5 - abs(u)
    k = np.floor(distribution.mean() + 0.5 + u * (b + 2 * 0.0248 * b / edge_distance))
    if distribution.dist.name == "hypergeom":
        total, ngood, nsample = distribution.args
        distribution = create_hypergeometric_distribution(ngood, total - ngood, nsample)
    acceptance_ratio = (
        (distribution.cdf(k) - distribution.cdf(k - 1))
        * (b + 0.0248 * b / edge_distance**2)
        / rejection.ENVELOPE_SCALE
    )
    assert acceptance_ratio.max() < 1
    assert (
        acceptance_ratio[edge_distance >= rejection.SQUEEZE_MIN_EDGE_DISTANCE].min()
        > rejection.SQUEEZE_LEVEL
    )
