import itertools

import numpy as np
import pytest
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal, to_numpy
from helpers.compound_cases import create_covariance, create_normals, create_probabilities
from helpers.statistical_assertions import SIGNIFICANCE_LEVEL, assert_chi_square_fit
from scipy import special, stats

import isorand

parametrize_dtypes = pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])


def assert_fits_enumerated_pmf(rows, total, pmf):
    outcomes = [
        x for x in itertools.product(range(total + 1), repeat=rows.shape[1]) if sum(x) == total
    ]
    codes = (total + 1) ** np.arange(rows.shape[1])
    counts = np.bincount(rows @ codes, minlength=total * codes[-1] + 1)[np.array(outcomes) @ codes]
    assert counts.sum() == len(rows)
    assert_chi_square_fit(counts, pmf(outcomes))


def assert_uniform(u):
    assert stats.kstest(u, "uniform").pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("p", [[0.3, 0.7], [0.2, 0.5, 0.3], [0.1, 0, 0.2, 0.3, 0.4, 0]])
def test_multinomial_by_enumeration(device, p):
    assert_fits_enumerated_pmf(
        device.draw_samples("multinomial", 4, p, 400_000), 4, stats.multinomial(4, p).pmf
    )


@pytest.mark.parametrize("colors", [[3, 7], [5, 2, 4], [3, 0, 4, 1, 5]])
def test_hypergeometric_by_enumeration(device, colors):
    rows = device.draw_samples("multivariate_hypergeometric", colors, 6, 400_000)
    assert_fits_enumerated_pmf(rows, 6, stats.multivariate_hypergeom(colors, 6).pmf)


@pytest.mark.parametrize("n", [10**5, 10**9, 2**63 - 1])
def test_large_counts_over_many_categories(device, n):
    p = (create_probabilities(0, 1001) + 1e-3) / 2.001
    rows = device.draw_samples("multinomial", n, device.create_array(p), 400)
    assert (rows.sum(axis=1) == n).all()
    assert_uniform(stats.chi2(1000).cdf(((rows - n * p) ** 2 / (n * p)).sum(axis=1)))
    colors = np.floor(p * 9e8)
    rows, total = (
        device.draw_samples("multivariate_hypergeometric", colors.tolist(), 10**8, 400),
        colors.sum(),
    )
    mean = 1e8 * colors / total
    assert_uniform(
        stats.chi2(1000).cdf(((rows - mean) ** 2 / mean).sum(axis=1) / (1 - 1e8 / total))
    )


def test_multinomial_last_category_batches_and_edge_cases(device):
    n = 10**15
    assert device.draw_samples("multinomial", 7, [1.0]).tolist() == [7]
    assert device.draw_samples("multinomial", 0, [0.5, 0.5]).tolist() == [0, 0]
    for p, expected in [
        ([0.2, 0.3, 0], [0.2, 0.3, 0.5]),
        ([0.2, 0.3, 0.9], [0.2, 0.3, 0.5]),
        (device.create_array([0.1] * 10 + [0], "float32"), [0.1] * 10 + [0]),
        (device.create_array([0.9997, 0], "float32"), [0.9997, 3e-4]),
        ([1 - 1e-10, 1e-10], [1, 1e-10]),
    ]:
        np.testing.assert_allclose(
            device.draw_samples("multinomial", n, p) / n, expected, rtol=0.02
        )
    rows = device.draw_samples(
        "multinomial", [[10], [20], [30]], [[0, 1, 0], [1, 0, 0]], dtype="int32"
    )
    assert rows.tolist() == [[[0, k, 0], [k, 0, 0]] for k in (10, 20, 30)]


@parametrize_dtypes
@pytest.mark.parametrize(
    "alpha", [[0.3, 2, 9], [0.05] * 30, np.linspace(0.5, 3, 5000).tolist()], ids=len
)
def test_dirichlet_marginals(device, alpha, dtype):
    rows = device.draw_samples("dirichlet", alpha, 2_000_000 // len(alpha), dtype=dtype).astype(
        float
    )
    np.testing.assert_allclose(rows.sum(axis=1), 1, rtol=4 * np.finfo(dtype).eps)
    assert_uniform(stats.beta(alpha[0], sum(alpha[1:])).cdf(rows[:, 0].clip(0, 1)))
    assert_uniform(stats.beta(sum(alpha[:2]), sum(alpha[2:])).cdf(rows[:, :2].sum(axis=1)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8193,), (3, 20_011)])
@pytest.mark.parametrize("scale", [1, 1e-4])
def test_rows_shared_by_gpu_blocks_match_the_cpu(shape, scale):
    import cupy

    weights = np.random.default_rng(0).dirichlet(np.ones(shape[-1]), shape[:-1]) * scale

    def draw_rows(xp):
        rng, rows = isorand.default_rng(0, xp=xp), xp.asarray(weights)
        return rng.dirichlet(rows * shape[-1]), rng.multinomial(10**9, rows)

    for actual, expected in zip(draw_rows(cupy), draw_rows(np), strict=True):
        assert_bitwise_equal(to_numpy(actual), expected)


@pytest.mark.parametrize("method", ["dirichlet", "multinomial"])
def test_invalid_entry_of_a_long_row_is_reported(device, method):
    weights = np.full((3, 20_011), 1e-5)
    weights[1:, 15_000] = -1
    trial_counts = [5] if method == "multinomial" else []
    with pytest.raises(ValueError, match=r"\(1, 15000\)"):
        device.draw_samples(method, *trial_counts, device.create_array(weights))


@pytest.mark.parametrize("length", [3, 20, 70])
def test_dirichlet_reports_first_invalid_row_and_keeps_valid_rows(device, length):
    alpha = np.ones((1001, length))
    expected = to_numpy(device.create_rng().dirichlet(device.create_array(alpha)))
    alpha[[613, 614, 1000], 1], expected[[613, 614, 1000]] = -1, np.nan
    with pytest.raises(ValueError, match=r"\(613, 1\)"):
        device.create_rng().dirichlet(device.create_array(alpha))
    assert_bitwise_equal(
        device.create_rng().dirichlet(device.create_array(alpha), check=False), expected
    )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dirichlet_at_extreme_concentrations(device, dtype):
    rows = device.draw_samples("dirichlet", [1e-3] * 3, 10**6, dtype=dtype).astype(float)
    assert abs((rows.max(axis=1) > 0.99).mean() - 3 * stats.beta(1e-3, 2e-3).sf(0.99)) < 7e-4
    rows = device.draw_samples("dirichlet", [1e-30, 0, 3e-30], 10**5, dtype=dtype).astype(float)
    assert set(np.unique(rows)) == {0, 1} and not rows[:, 1].any()
    assert stats.binomtest(int(rows[:, 0].sum()), 10**5, 0.25).pvalue > SIGNIFICANCE_LEVEL
    assert not np.isnan(device.draw_samples("dirichlet", [1e-4] * 4, 10**5, dtype=dtype)).any()
    assert (device.draw_samples("dirichlet", [3e38] * 4, 9, dtype=dtype) == 0.25).all()
    assert (device.draw_samples("dirichlet", [1e-3], 999, dtype=dtype) == 1).all()


@parametrize_dtypes
@pytest.mark.parametrize(("size", "rank"), [(1, 1), (3, 3), (9, 4), (70, 90), (300, 120)])
def test_multivariate_normal_is_covariance_factor_times_normals(device, size, rank, dtype):
    scales = 10.0 ** np.linspace(-9, 9, size)
    cov, n = create_covariance(size, rank) * np.outer(scales, scales), 4 * size + 3
    rows = device.draw_samples(
        "multivariate_normal", [0] * size, device.create_array(cov), n, dtype=dtype
    )
    normals = isorand.default_rng(0).standard_normal((n, size), dtype).astype(float)
    factor = np.linalg.lstsq(normals, rows / scales, rcond=None)[0]
    tolerance = 1000 * np.finfo(dtype).eps * create_covariance(size, rank).max()
    np.testing.assert_allclose(
        factor.T @ factor, create_covariance(size, rank), rtol=0, atol=tolerance
    )
    assert np.linalg.matrix_rank(factor, 1e-3) == min(size, rank)


def test_singular_covariances_and_batched_means(device):
    normals = isorand.default_rng(0).standard_normal((4, 3))
    means = np.arange(12.0).reshape(4, 3)
    rows = device.draw_samples("multivariate_normal", means.tolist(), np.diag([4.0, 9, 0]).tolist())
    assert_bitwise_equal(rows, normals * [2, 3, 0] + means)
    factor = create_normals(0, 40, 5).astype("f4")
    rows = device.draw_samples(
        "multivariate_normal", [0] * 40, device.create_array(factor @ factor.T), 100
    )
    assert np.linalg.matrix_rank(rows, 0.1) == 5
    assert np.isfinite(
        device.draw_samples("multivariate_normal", [0, 0], [[1, 2], [2, 1]], check_valid="ignore")
    ).all()
    assert np.isnan(
        device.draw_samples("multivariate_normal", [0, 0], [[1, 2], [2, 1]], check=False)
    ).all()


def test_float16_covariance_keeps_smallest_eigenvalue(device):
    cov = device.create_array([[1, 1 - 2**-11], [1 - 2**-11, 1]], "float16")
    differences = device.draw_samples("multivariate_normal", [0, 0], cov, 10**5) @ [1, -1]
    assert differences.var() == pytest.approx(2**-10, rel=0.03)


@parametrize_dtypes
@pytest.mark.parametrize(("size", "df"), [(1, 0.5), (3, 2.7), (10, 40)])
def test_wishart(device, size, df, dtype):
    scale, n = create_covariance(size, size + 5), 30_000
    w = device.draw_samples("wishart", df, device.create_array(scale), n, dtype=dtype).astype(float)
    assert_bitwise_equal(w, w.transpose(0, 2, 1))
    for v in create_normals(0, 3, size):
        assert_uniform(stats.chi2(df).cdf(v @ w @ v / (v @ scale @ v)))
    variances = df * (scale**2 + np.outer(np.diag(scale), np.diag(scale)))
    assert abs((w.mean(axis=0) - df * scale) / np.sqrt(variances / n)).max() < 5
    if dtype == "float64":
        gamma_shapes = (df - np.arange(size)) / 2
        log_determinants = np.linalg.slogdet(w)[1] - np.linalg.slogdet(2 * scale)[1]
        assert (
            abs(log_determinants.mean() - special.digamma(gamma_shapes).sum())
            < 5 * log_determinants.std() / n**0.5
        )


@pytest.mark.parametrize(
    ("category_count", "sample_count"), [(1, 5), (5, 3), (7, 100_001), (5000, 3001)]
)
def test_multinomial_counts_matches_searchsorted(device, category_count, sample_count):
    cdf = np.cumsum([np.roll(create_probabilities(1, category_count), i) for i in range(3)], axis=1)
    u = isorand.default_rng(0).random((2, 3, sample_count))
    u[0, :, 0], u[1, :, 0] = cdf[:, 0], 0
    counts = isorand.multinomial_counts(device.create_array(cdf), device.create_array(u))
    assert type(counts) is type(device.create_array(u))
    for i, j in np.ndindex(2, 3):
        last_index = np.searchsorted(cdf[j], cdf[j, -1])
        indices = np.minimum(np.searchsorted(cdf[j], u[i, j], "right"), last_index)
        assert_bitwise_equal(to_numpy(counts)[i, j], np.bincount(indices, minlength=category_count))


def test_uniform_equal_to_one_maps_to_last_nonzero_category(device):
    cdf = device.create_array([0, 0.5, 0.9999999, 0.9999999], "float32")
    assert to_numpy(isorand.multinomial_counts(cdf, [0, 0.5, 1, 1])).tolist() == [0, 1, 3, 0]
    assert isorand.multinomial_counts([0.5, 1], []).tolist() == [0, 0]
