"""The blocked Cholesky factorization and the packed products of large matrices."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.compound_cases import create_covariance, create_normals
from helpers.ptx import assemble_ptx, list_inexact_instructions

import isorand
from isorand._core.dispatch.dispatcher import run_operation
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.operations import factorization, matrix_products
from isorand._core.operations.gradients import FACTOR_OPERATION
from isorand._core.operations.plan_builder import PlanBuilder
from isorand.debug import clear_plan_cache, inspect_kernels

SIZE = 267  # blocked on both targets, with a partial last panel and partial tiles


def create_posterior(size):
    """Return a Gaussian-process posterior, which needs several diagonal shifts."""
    points = np.linspace(0, 1, size)
    prior = np.exp(-((points[:, None] - points) ** 2) / 0.18)
    cross = prior[:: size // 9]
    return prior - cross.T @ np.linalg.solve(cross[:, :: size // 9], cross)


def create_scaled_low_rank(size, rank):
    factor = create_normals(1, size, rank) * np.exp(3 * create_normals(2, size, 1))
    factor[::7] = 0
    return factor @ factor.T


MATRICES = {
    "full rank": lambda n: create_covariance(n, 2 * n),
    "equal ratios": lambda n: np.eye(n) + 0.5,
    "rank of whole panels": lambda n: create_covariance(n, 192),
    "zero variances": lambda n: create_scaled_low_rank(n, n // 2),
    "zero": lambda n: np.zeros((n, n)),
    "asymmetric rounding": lambda n: (
        create_covariance(n, 2 * n) * (1 + 1e-12 * create_normals(3, n, n))
    ),
    "posterior": create_posterior,
    "needs every attempt": lambda n: (np.eye(n) - 2 / n) * 1e-30,
    "indefinite": lambda n: np.eye(n) - 1.001 / n,
}


@pytest.fixture
def draw_unblocked(monkeypatch):
    """Draw on the CPU with the kernels of small matrices, which define the values."""

    def draw_samples(method, *parameters, **options):
        with monkeypatch.context() as patch:
            patch.setattr(factorization, "_MIN_BLOCKED_SIZE", 10**9)
            patch.setattr(matrix_products, "_MIN_LARGE_LENGTH", 10**9)
            clear_plan_cache()
            samples = getattr(isorand.default_rng(0), method)(*parameters, **options)
        clear_plan_cache()
        return samples

    return draw_samples


def compare_with_unblocked(device, draw_unblocked, cov, **options):
    mean, options = [0] * len(cov), {"size": 7, "check_valid": "ignore", **options}
    actual = device.draw_samples("multivariate_normal", mean, device.create_array(cov), **options)
    assert_bitwise_equal(actual, draw_unblocked("multivariate_normal", mean, cov, **options))


@pytest.mark.parametrize("name", MATRICES)
def test_blocked_factor_has_unblocked_bits(device, draw_unblocked, name):
    compare_with_unblocked(device, draw_unblocked, MATRICES[name](SIZE))


@pytest.mark.deep
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("size", [96, 97, 144, 255, 256, 257, 321, 530])
def test_blocked_factor_sizes_and_dtypes(device, draw_unblocked, size, dtype):
    for create_matrix in MATRICES.values():
        cov = np.asfortranarray(create_matrix(size), "float32" if dtype == "float16" else None)
        compare_with_unblocked(device, draw_unblocked, cov, dtype=dtype)


@pytest.mark.deep
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_tiles_of_512_bit_vectors(draw_unblocked, monkeypatch, dtype):
    scale = create_posterior(SIZE)
    expected = draw_unblocked("wishart", SIZE, scale, dtype=dtype)
    for module in (factorization, matrix_products):
        monkeypatch.setattr(module, "get_target_cpu", lambda: SimpleNamespace(vector_bits=512))
    assert_bitwise_equal(isorand.default_rng(0).wishart(SIZE, scale, dtype=dtype), expected)
    clear_plan_cache()


def test_large_wishart_has_unblocked_bits(device, draw_unblocked):
    scale = create_covariance(SIZE, 300)
    actual = device.draw_samples("wishart", SIZE + 0.5, device.create_array(scale), 2)
    assert_bitwise_equal(actual, draw_unblocked("wishart", SIZE + 0.5, scale, 2))


@pytest.mark.parametrize("rank", [100, 400])
def test_large_factor_reproduces_covariance(device, rank):
    cov, sample_count = create_covariance(SIZE, rank), 2 * SIZE
    arguments = [0] * SIZE, device.create_array(cov), sample_count
    samples = device.draw_samples("multivariate_normal", *arguments)
    factor = np.linalg.lstsq(create_normals(0, sample_count, SIZE), samples, rcond=None)[0]
    np.testing.assert_allclose(factor.T @ factor, cov, rtol=0, atol=1e-11 * cov.max())


def test_thread_count_does_not_change_values():
    scale = np.stack([create_covariance(600, 700), create_posterior(600)])
    actual, expected = (isorand.default_rng(0, threads=x).wishart(600, scale) for x in (4, 1))
    assert_bitwise_equal(actual, expected)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({(260, 3): np.inf}, "cov[1] must be finite in float64; got cov[1, 260, 3]=inf"),
        ({(200, 90): 0.5}, "symmetric; got cov[1, 90, 200]=0.0 and cov[1, 200, 90]=0.5"),
        ({(5, 250): 2, (250, 5): 2}, "got cov[1, 250, 5]=2.0 and a minimum eigenvalue of -1"),
    ],
)
def test_large_invalid_matrix_in_batch(device, entries, message):
    cov = np.stack([create_posterior(SIZE), np.eye(SIZE), np.eye(SIZE)])
    for index, value in entries.items():
        cov[1][index] = value
    rng, mean, cov = device.create_rng(), [0] * SIZE, device.create_array(cov)
    with pytest.raises(ValueError, match=re.escape(message)):
        rng.multivariate_normal(mean, cov)
    assert rng.offset == 0
    samples = to_numpy(rng.multivariate_normal(mean, cov, check=False))
    assert np.isnan(samples[1]).all()
    assert_bitwise_equal(samples[0], device.draw_samples("multivariate_normal", mean, cov[0]))
    assert_bitwise_equal(samples[2], create_normals(0, 3, SIZE)[2])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("size", [5, 71])
def test_inverse_factor(device, size, dtype):
    def compute_factor(rng, matrices, is_inverse):
        common = CommonArguments(rng._state, None, dtype, None, None, None, True)
        return to_numpy(run_operation(FACTOR_OPERATION, None, *common, matrices, 1e-8, is_inverse))

    cov = np.stack([create_covariance(size, 2 * size), np.eye(size) + 0.5])
    inverse = compute_factor(device.create_rng(), device.create_array(cov), True)
    assert_bitwise_equal(inverse, compute_factor(isorand.default_rng(0), cov, True))
    product = compute_factor(isorand.default_rng(0), cov, False) @ inverse
    np.testing.assert_allclose(product - np.eye(size), 0, atol=size * np.finfo(dtype).eps)


@pytest.mark.gpu
def test_gpu_batch_with_one_block_for_each_matrix(monkeypatch):
    """Its matrices need different numbers of panels and attempts."""
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(PlanBuilder, "get_multiprocessor_count", lambda _: 2)
    cov = np.stack([create_matrix(SIZE + 1) for create_matrix in MATRICES.values()])
    actual, expected = (
        isorand.default_rng(0, xp=xp).multivariate_normal(
            [0] * (SIZE + 1), xp.asarray(cov), check_valid="ignore"
        )
        for xp in (cupy, np)
    )
    assert_bitwise_equal(to_numpy(actual), expected)


@pytest.mark.gpu
def test_concurrent_gpu_factorizations():
    """Together they have more blocks than can be resident."""
    cupy = pytest.importorskip("cupy")
    cov, mean = create_posterior(800), np.zeros(800)
    arrays = cupy.asarray(mean), cupy.asarray(cov)
    cupy.cuda.runtime.deviceSynchronize()
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in range(6)], []
    for stream in streams:
        with stream:
            rng = isorand.default_rng(0, xp=cupy)
            results.append(rng.multivariate_normal(*arrays, check=False))
    cupy.cuda.runtime.deviceSynchronize()
    expected = isorand.default_rng(0).multivariate_normal(mean, cov)
    for actual in results:
        assert_bitwise_equal(to_numpy(actual), expected)


@pytest.mark.parametrize("capability", [pytest.param(75, marks=pytest.mark.deep), 90])
def test_blocked_gpu_kernels_assemble(capability, tmp_path):
    options = {"target": "cuda", "compute_capability": capability}
    kernels = inspect_kernels("wishart", df=SIZE, scale=np.eye(SIZE), **options)
    assert any("ld.volatile" in x.assembly for x in kernels)  # the wait for a phase
    for kernel in kernels:
        assert not list_inexact_instructions(kernel.assembly)
        assemble_ptx(kernel.assembly, tmp_path, architecture=f"sm_{capability}")
