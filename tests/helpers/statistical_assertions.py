"""Goodness-of-fit assertions, with a Bonferroni correction over the whole suite.

Seeds are fixed, so a pass is repeatable. If a correct sampler's values change, the probability
that any assertion fails is below MAX_TEST_COUNT * SIGNIFICANCE_LEVEL = 0.1%.
"""

import numpy as np
from scipy import stats

MAX_TEST_COUNT = 10_000
SIGNIFICANCE_LEVEL = 1e-3 / MAX_TEST_COUNT


def assert_binomial_count(success_count, trial_count, probability):
    """Two-sided exact binomial test."""
    tail_probabilities = (
        stats.binom.cdf(success_count, trial_count, probability),
        stats.binom.sf(success_count - 1, trial_count, probability),
    )
    assert 2 * min(tail_probabilities) > SIGNIFICANCE_LEVEL, (
        f"expected {trial_count * probability:.1f} successes, got {success_count}"
    )


def assert_bin_counts(counts, probabilities, n=None):
    """Apply an exact binomial test to each bin, and a chi-square test to the large bins.

    The exact test detects errors in low-probability bins. `n` is the sample count, by default the
    sum of `counts`.
    """
    counts, probabilities = np.asarray(counts), np.asarray(probabilities)
    n = n or counts.sum()
    tail_probabilities = np.minimum(
        stats.binom.cdf(counts, n, probabilities), stats.binom.sf(counts - 1, n, probabilities)
    )
    worst_index = tail_probabilities.argmin()
    assert 2 * tail_probabilities[worst_index] * len(counts) > SIGNIFICANCE_LEVEL, (
        worst_index,
        counts[worst_index],
        n * probabilities[worst_index],
    )
    is_large = n * probabilities > 100
    if is_large.sum() > 1:
        expected = n * probabilities[is_large]
        statistic = ((counts[is_large] - expected) ** 2 / expected).sum()
        assert stats.chi2.sf(statistic, is_large.sum()) > SIGNIFICANCE_LEVEL, (
            statistic / is_large.sum()
        )


def assert_chi_square_fit(counts, probabilities):
    """Apply a chi-square test, merging the bins with an expected count below 5.

    Use this where the bins are too numerous and sparse for `assert_bin_counts`.
    """
    counts, expected = np.asarray(counts), np.asarray(probabilities) * np.sum(counts)
    assert not counts[expected == 0].any()
    is_sparse = expected < 5
    counts, expected = (np.append(x[~is_sparse], x[is_sparse].sum()) for x in (counts, expected))
    if np.count_nonzero(expected) > 1:
        assert (
            stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue
            > SIGNIFICANCE_LEVEL
        )


def _compute_quantiles(distribution, cdf_levels, sf_levels):
    """Invert the CDF at `cdf_levels` and the survival function at `sf_levels`.

    This bisects over float64 bit patterns, because many of SciPy's `ppf` methods are slow or fail.
    """
    low, high = (
        np.full(len(cdf_levels) + len(sf_levels), sign * (0x7FE << 52)) for sign in (-1, 1)
    )
    for _ in range(64):
        middle = (low >> 1) + (high >> 1)
        x = np.copysign(abs(middle).view(float), middle)
        left, right = x[: len(cdf_levels)], x[len(cdf_levels) :]
        is_below_quantile = np.r_[
            distribution.cdf(left) < cdf_levels, distribution.sf(right) > sf_levels
        ]
        is_below_quantile = np.where(np.isnan(distribution.cdf(x)), x < 0, is_below_quantile)
        low, high = (
            np.where(is_below_quantile, middle, low),
            np.where(is_below_quantile, high, middle),
        )
    return np.copysign(abs(high).view(float), high)


def compute_bins(distribution, dtype, n):
    """Return upper bin edges representable in `dtype`, and bin probabilities, for `n` samples."""
    tail_levels, dtype = np.geomspace(1 / n, 0.004, 20), np.dtype(dtype)
    with np.errstate(all="ignore"):
        upper_edges = _compute_quantiles(
            distribution, np.r_[tail_levels, np.arange(1, 200) / 200], tail_levels
        )
        if dtype.kind in "iu":
            upper_edges = np.unique(
                np.round(upper_edges[upper_edges < np.iinfo(dtype).max * 0.99]).astype(dtype)
            )
            thresholds = upper_edges.astype(float)
        else:
            upper_edges = np.unique(upper_edges.astype(dtype))
            # Values up to half an ulp above an edge round to that edge.
            ulps = np.nextafter(upper_edges, np.array(np.inf, dtype)).astype(
                float
            ) - upper_edges.astype(float)
            thresholds = upper_edges.astype(float) + ulps / 2
            # Half an ulp must be representable in float64.
            is_usable = np.isfinite(thresholds) & (abs(thresholds) > 1e-300)
            upper_edges, thresholds = upper_edges[is_usable], thresholds[is_usable]
        cdf_values, sf_values = (
            np.r_[0, distribution.cdf(thresholds), 1],
            np.r_[1, distribution.sf(thresholds), 0],
        )
    assert len(upper_edges) > 0
    return upper_edges, np.maximum(
        np.where(cdf_values[1:] < 0.5, np.diff(cdf_values), -np.diff(sf_values)), 0
    )


def assert_fits_distribution(samples, distribution):
    upper_edges, probabilities = compute_bins(distribution, samples.dtype, samples.size)
    sorted_samples = np.sort(
        samples.astype("float32") if samples.itemsize == 2 else samples, axis=None
    )
    assert not np.isnan(sorted_samples[-1])
    cumulative_counts = np.searchsorted(
        sorted_samples, upper_edges.astype(sorted_samples.dtype), side="right"
    )
    assert_bin_counts(np.diff(np.r_[0, cumulative_counts, samples.size]), probabilities)


def assert_uncorrelated(x, y):
    z = np.corrcoef(x, y)[0, 1] * np.sqrt(len(x))
    assert 2 * stats.norm.sf(abs(z)) > SIGNIFICANCE_LEVEL
