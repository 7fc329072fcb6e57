"""`factor=`, and batches of matrices in `multivariate_normal` and `wishart`."""

import re

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.compound_cases import create_normals

import isorand
from isorand._core.operations import matrix_products
from isorand.debug import clear_plan_cache


def create_covariances(*shape):
    roots = np.round(8 * create_normals(1, *shape, shape[-1] + 1))
    return roots @ roots.swapaxes(-1, -2)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 7), "float64"),
        ((21, 1), "float64"),
        ((131, 70), "float32"),
        ((2, 1, 9, 4), "float64"),
        pytest.param((2, 1, 70, 130), "float64", marks=pytest.mark.deep),
        pytest.param((11, 3), "float16", marks=pytest.mark.deep),
    ],
)
def test_factor_times_normals(device, shape, dtype):
    factor, mean, size = create_normals(1, *shape), create_normals(2, 5, shape[-2]), (6, 2, 5)
    rng, arrays = device.create_rng(), list(map(device.create_array, (mean, factor)))
    actual = rng.multivariate_normal(arrays[0], factor=arrays[1], size=size, dtype=dtype)
    reference = isorand.default_rng(0, dtype="float64" if dtype == "float64" else "float32")
    normals = reference.standard_normal((*size, shape[-1], 1))
    expected = mean + (factor @ normals)[..., 0]
    np.testing.assert_allclose(
        to_numpy(actual), expected, atol=20 * shape[-1] * np.finfo(dtype).eps, rtol=0
    )
    assert (actual.dtype, rng.offset) == (dtype, reference.offset)
    # A few samples read the factor directly, and many read a copy.
    options = {"factor": arrays[1], "size": size, "shard": np.s_[:1, :, :1], "dtype": dtype}
    few = device.draw_samples("multivariate_normal", arrays[0][0], **options)
    assert_bitwise_equal(few, to_numpy(actual)[:1, :, :1])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("tile", matrix_products._SHARED_TILES, ids=lambda x: str(x.panel_width))
def test_gpu_tiles_give_cpu_products(monkeypatch, tile, order, dtype):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(matrix_products, "_select_shared_tile", lambda *_: tile)
    clear_plan_cache()
    factor = np.array(create_normals(1, 2, 75, 139), order=order)
    factor[0, 3], factor[1, 74, 138], factor[1, 5] = -0.0, np.inf, 5e-324

    def draw_samples(xp):
        rng, options = isorand.default_rng(0, xp=xp, dtype=dtype), {"check": False}
        vectors = rng.multivariate_normal(
            [-0.0] * 75, factor=xp.asarray(factor), size=(69, 2), **options
        )
        return vectors, rng.wishart(80, xp.asarray(create_covariances(75)), 3)

    for actual, expected in zip(draw_samples(cupy), draw_samples(np), strict=True):
        assert_bitwise_equal(to_numpy(actual), expected)
    clear_plan_cache()


@pytest.mark.parametrize("method", ["multivariate_normal", "wishart"])
@pytest.mark.parametrize(
    ("batch_shape", "size", "length"),
    [
        ((300,), None, 3),
        ((2, 1, 3), (5, 2, 4, 3), 9),
        pytest.param((3,), (7, 3), 70, marks=pytest.mark.deep),
        pytest.param((2, 1), (2, 3), 260, marks=pytest.mark.deep),
    ],
)
def test_batch_equals_single_matrices(device, method, batch_shape, size, length):
    matrices, shape = create_covariances(*batch_shape, length), size or batch_shape
    first = length + 0.5 if method == "wishart" else list(range(length))
    actual = device.draw_samples(method, first, device.create_array(matrices), size)
    rng, expected = isorand.default_rng(0), []
    for matrix in np.broadcast_to(matrices, (*shape, length, length)).reshape(-1, length, length):
        expected.append(getattr(rng, method)(first, matrix))
    assert_bitwise_equal(actual, np.reshape(expected, (*shape, *expected[0].shape)))


@pytest.mark.parametrize("name", ["cov", "factor"])
def test_shards_streams_and_plans(device, name):
    matrices = create_covariances(4, 1, 3)[..., : 3 if name == "cov" else 2]
    matrices, mean, size = device.create_array(matrices), [1, 2, 3], (4, 6)
    expected = device.draw_samples("multivariate_normal", mean, size=size, **{name: matrices})
    options = {name: matrices[::-2], "size": size, "shard": np.s_[::-2, 1:5]}
    actual = device.draw_samples("multivariate_normal", mean, **options)
    assert_bitwise_equal(actual, expected[::-2, 1:5])
    rng = device.create_rng()
    rows = rng.fold_in(np.arange(4)).multivariate_normal(mean, size=size, **{name: matrices})
    row = rng.fold_in(2).multivariate_normal(mean, size=6, **{name: matrices[2, 0]})
    assert_bitwise_equal(to_numpy(rows[2]), to_numpy(row))
    plan = isorand.Plan(
        "multivariate_normal",
        seed=0,
        size=size,
        dtype="float64",
        device=device.name,
        mean=mean,
        **{name: matrices},
    )
    workspace = device.xp.empty(plan.workspace_size, "uint8")
    out = plan.run(device.xp.empty((*size, 3)), workspace=workspace)
    assert_bitwise_equal(to_numpy(out), expected)


def test_repeated_and_empty_batches(device):
    cov = device.create_array(create_covariances(3))
    actual = device.draw_samples("wishart", 4, device.xp.broadcast_to(cov, (5, 3, 3)))
    assert_bitwise_equal(actual, device.draw_samples("wishart", 4, cov, 5))
    empty = device.create_array(np.zeros((0, 3, 3)))
    assert device.draw_samples("wishart", 4, empty).shape == (0, 3, 3)
    assert device.draw_samples("multivariate_normal", [0] * 3, factor=empty).shape == (0, 3)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("cov", np.nan, "cov[1, 0] must be finite in float64; got cov[1, 0, 2, 2]=nan"),
        ("cov", -1, "cov[1, 0] must be positive semidefinite; got cov[1, 0, 2, 2]=-1.0"),
        ("factor", np.inf, "factor[1, 0] must be finite in float64; got factor[1, 0, 2, 2]=inf"),
    ],
)
@pytest.mark.parametrize("sample_count", [3, 40])
def test_error_names_batch_index(device, name, value, message, sample_count):
    matrices = np.tile(np.eye(3), (3, 2, 1, 1))
    matrices[1, 0, 2, 2] = matrices[2, 1, 0, 0] = value
    rng, options = (
        device.create_rng(),
        {name: device.create_array(matrices), "size": (sample_count, 3, 2)},
    )
    with pytest.raises(ValueError, match=re.escape(message)):
        rng.multivariate_normal([0, 0, 0], **options)
    assert rng.offset == 0
    samples = to_numpy(rng.multivariate_normal([0, 0, 0], **options, check=False))
    assert np.argwhere(np.isnan(samples).any(axis=(0, 3))).tolist() == [[1, 0], [2, 1]]


def test_mean_error_with_batched_covariance(device):
    mean = np.zeros((5, 2, 3))
    mean[3, 1, 2] = np.inf
    arrays = map(device.create_array, (mean, create_covariances(2, 3)))
    with pytest.raises(ValueError, match=re.escape("got inf at index (3, 1, 2)")):
        device.draw_samples("multivariate_normal", *arrays)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "exactly one of cov and factor; got neither"),
        ({"cov": np.eye(2), "factor": np.eye(2)}, TypeError, "got both"),
        ({"factor": 1.0}, ValueError, "factor must be a sequence or an array"),
        ({"factor": [1, 2]}, ValueError, "factor must be a matrix"),
        ({"factor": np.ones((2, 0))}, ValueError, "factor must not be empty"),
        ({"factor": np.ones((3, 2))}, ValueError, "same length; got shapes (2,) and (3, 2)"),
        ({"factor": [[1], [1e300]], "dtype": "f4"}, ValueError, "float32; got factor[1, 0]=1e+300"),
        ({"cov": np.ones((3, 2, 2)), "size": 4}, ValueError, "cov has batch shape (3,)"),
        ({"cov": np.ones((2, 2, 3))}, ValueError, "square matrix"),
    ],
)
def test_invalid_matrix_arguments(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        isorand.default_rng(0).multivariate_normal([0, 0], **options)
