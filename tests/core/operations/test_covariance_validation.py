"""Covariance matrices that are symmetric and semidefinite only up to rounding or `tol`."""

import itertools
import re

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern

import isorand


def compute_posterior_covariance(kernel, training_count, test_count=100, **options):
    inputs = np.linspace(0, 1, training_count)[:, None]
    model = GaussianProcessRegressor(kernel, optimizer=None, **options)
    model.fit(inputs, np.sin(6 * inputs[:, 0]))
    return model.predict(np.linspace(0, 1, test_count)[:, None], return_cov=True)[1]


def recover_covariance(device, cov, **options):
    """Return F'F, for the factor F that maps the seed's standard normals to the samples."""
    size = len(cov)
    samples = device.draw_samples(
        "multivariate_normal", [0] * size, device.create_array(cov), 3 * size, **options
    )
    normals = isorand.default_rng(0).standard_normal((3 * size, size))
    assert_bitwise_equal(
        samples, isorand.default_rng(0).multivariate_normal([0] * size, cov, 3 * size, **options)
    )
    factor = np.linalg.lstsq(normals, samples, rcond=None)[0]
    return factor.T @ factor


def is_accepted_by_numpy(cov, method="svd"):
    try:
        np.random.default_rng(0).multivariate_normal(
            np.zeros(len(cov)), cov, check_valid="raise", method=method
        )
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("check_valid", ["raise", "ignore"])
@pytest.mark.parametrize("kernel", [RBF(0.1), RBF(0.3), RBF(1.0), Matern(0.3, nu=2.5)], ids=str)
def test_gaussian_process_posterior(device, kernel, check_valid):
    for training_count, alpha in itertools.product((4, 10, 34), (1e-10, 1e-13)):
        cov = compute_posterior_covariance(kernel, training_count, alpha=alpha)
        assert is_accepted_by_numpy(cov)
        actual = recover_covariance(device, cov, check_valid=check_valid)
        deviations = np.sqrt(abs(np.diag(cov)))
        assert (abs(actual - cov) <= 1e-12 + 1e-8 * np.outer(deviations, deviations)).all()


@pytest.mark.parametrize("scale", [1e-200, 1e-12, 1e12, 1e200])
def test_scaled_posterior(device, scale):
    cov = compute_posterior_covariance(RBF(0.3), 10)
    actual = recover_covariance(device, cov * scale) / scale
    np.testing.assert_allclose(actual, cov, rtol=0, atol=1e-5 * cov.max())


def test_posterior_next_to_large_variance(device):
    cov = np.pad(compute_posterior_covariance(RBF(0.3), 10), (0, 1))
    cov[-1, -1] = 1e18
    actual = recover_covariance(device, cov)
    np.testing.assert_allclose(actual[:-1, :-1], cov[:-1, :-1], rtol=0, atol=1e-12)


def test_posterior_computed_in_float32(device):
    points = np.linspace(0, 1, 100, dtype="float32")[:, None]
    prior = RBF(0.2)(points).astype("float32")
    cross = prior[::33]
    cov = prior - cross.T @ np.linalg.solve(cross[:, ::33], cross)
    np.testing.assert_allclose(recover_covariance(device, cov), cov, rtol=0, atol=3e-5)


def test_wishart_accepts_posterior(device):
    scale = compute_posterior_covariance(RBF(0.3), 10, test_count=40)
    sample = device.draw_samples("wishart", 1e12, device.create_array(scale)) / 1e12
    np.testing.assert_allclose(sample, scale, rtol=0, atol=1e-4 * scale.max())


@pytest.mark.parametrize("size", [1, 2, 5, 40])
@pytest.mark.parametrize("scale", [0, 1e-12, 1e-6, 1, 1e3])
def test_largest_perturbation_that_numpy_accepts(device, size, scale):
    rng = np.random.default_rng(size)
    root, noise = rng.normal(size=(size, size // 2)), rng.normal(size=(size, size))
    for perturbation, method in [
        (-np.ones((size, size)), "svd"),
        (noise, "svd"),
        (noise + noise.T, "svd"),
        (-np.eye(size), "eigh"),
    ]:
        candidates = (scale * root @ root.T + 0.8**i * perturbation for i in range(20, 200))
        cov = next(x for x in candidates if is_accepted_by_numpy(x, method))
        error = abs(recover_covariance(device, cov) - cov).max()
        assert error <= 3e-8 * (size + 1) * (1 + abs(cov).max())


@pytest.mark.parametrize(
    ("cov", "message"),
    [
        ([[1, 0.5], [0, 1]], "symmetric; got cov[0, 1]=0.5 and cov[1, 0]=0.0 (tol=1e-08)"),
        ([[1, 2], [2, 1]], "got cov[1, 0]=2.0 and a minimum eigenvalue of -1 (tol=1e-08)"),
        ([[1e12, 0, 0], [0, 1, 2], [0, 2, 1]], "semidefinite; got cov[2, 1]=2.0"),
        ([[1e-6, 2e-6], [2e-6, 1e-6]], "minimum eigenvalue of -1e-06"),
        (np.diag([1] * 199 + [-1e-6]), "semidefinite; got cov[199, 199]=-1e-06"),
        (np.eye(50) - 1.001 / 50, "minimum eigenvalue of -0.001"),
    ],
)
def test_invalid_matrix_error_names_entry(device, cov, message):
    assert not is_accepted_by_numpy(cov)
    rng, mean, cov = device.create_rng(), [0] * len(cov), device.create_array(cov, "float64")
    with pytest.raises(ValueError, match=re.escape(message)):
        rng.multivariate_normal(mean, cov)
    with pytest.raises(ValueError, match=re.escape(message.replace("cov", "scale"))):
        rng.wishart(1000, cov)
    assert rng.offset == 0
    assert np.isfinite(to_numpy(rng.multivariate_normal(mean, cov, tol=2))).all()
    assert np.isfinite(to_numpy(rng.multivariate_normal(mean, cov, check_valid="ignore"))).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_variance_does_not_hide_indefinite_block(device, dtype):
    cov = device.create_array([[1e12, 0, 0], [0, 1, 1.01], [0, 1.01, 1]], dtype)
    with pytest.raises(ValueError, match="positive semidefinite"):
        device.create_rng().multivariate_normal([0, 0, 0], cov)


@pytest.mark.parametrize("check_valid", ["raise", "ignore"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_entry_is_named(device, value, check_valid):
    cov = device.create_array([[1, 0], [0, value]])
    with pytest.raises(ValueError, match=re.escape(f"finite in float64; got cov[1, 1]={value}")):
        device.create_rng().multivariate_normal([0, 0], cov, check_valid=check_valid)
