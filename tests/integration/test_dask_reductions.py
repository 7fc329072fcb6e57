"""Lazy reductions have the bits of eager ones, for any chunks and any number of workers."""

import os
import signal

import numpy as np
import pytest
from helpers.reduction_cases import assert_same_histogram, assert_same_moments, sample_walk
from helpers.user_samplers import sample_shifted_gamma
from hypothesis import given
from hypothesis import strategies as st

import isorand

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
isorand_dask = pytest.importorskip("isorand.dask")

SHAPES = np.array([1.0, 2.0, 3.0])


def create_generator_pair(offset=3):
    rng, reference = isorand_dask.default_rng(1), isorand.default_rng(1)
    rng.offset = reference.offset = offset
    return rng, reference


@given(st.integers(1, 40_000), st.integers(1000, 50_000) | st.just("auto"), st.booleans())
def test_arbitrary_chunks(sample_count, chunks, has_array):
    rng, reference = create_generator_pair()
    arguments = sample_shifted_gamma, SHAPES if has_array else 1.5, 1e9
    lazy = rng.compute_moments(*arguments, sample_count=sample_count, chunks=chunks)
    expected = reference.compute_moments(*arguments, sample_count=sample_count)
    assert rng.state == reference.state
    assert_same_moments(lazy.compute(), expected)


def test_histogram_with_lazy_parameter():
    rng, reference = create_generator_pair()
    options = {"shift": 0.0, "sample_count": 9999, "bins": 9, "range": (1, 4)}
    shapes = da.from_array(SHAPES, chunks=2)
    lazy = rng.compute_histogram(sample_shifted_gamma, shapes, chunks=1000, **options)
    expected = reference.compute_histogram(sample_shifted_gamma, SHAPES, **options)
    assert_same_histogram(lazy.compute(), expected)


def test_batched_keys_and_mutated_parameter():
    rng, reference = (x.fold_in(np.arange(6).reshape(2, 3)) for x in create_generator_pair())
    shapes = SHAPES.copy()
    lazy = rng.compute_moments(sample_shifted_gamma, shapes, 0.0, sample_count=5000, chunks=700)
    shapes[:] = 9
    expected = reference.compute_moments(sample_shifted_gamma, SHAPES, 0.0, sample_count=5000)
    assert_same_moments(lazy.compute(), expected)


def test_graph_size_is_bounded():
    rng, _ = create_generator_pair(0)
    assert len(rng.compute_moments(sample_walk, 9, sample_count=1e12).dask) <= 2 * 2**10 + 2
    with pytest.raises(ValueError, match="more than 65536 tasks"):
        rng.compute_moments(sample_walk, 9, sample_count=1e12, chunks=1000)
    with pytest.raises(ValueError, match="shape must be"):
        rng.compute_moments(sample_shifted_gamma, -1.0, 0.0, sample_count=9)
    assert rng.offset == 10**12


@pytest.mark.gpu
def test_cupy_tasks():
    rng = isorand_dask.default_rng(1, xp="cupy")
    lazy = rng.compute_moments(sample_shifted_gamma, SHAPES, 0.0, sample_count=9999, chunks=3000)
    expected = isorand.default_rng(1).compute_moments(
        sample_shifted_gamma, SHAPES, 0.0, sample_count=9999
    )
    assert_same_moments(lazy.compute(), expected)


def test_cluster_with_killed_worker(tmp_path):
    class KillOnce(distributed.WorkerPlugin):
        """Kills the first worker that finishes a merge, together with the results that it holds."""

        def transition(self, key, start, finish, **_):
            if finish == "memory" and isinstance(key, tuple) and key[2] - key[1] > 2**9:
                try:
                    marker.touch(exist_ok=False)
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)

    marker, (rng, reference) = tmp_path / "killed", create_generator_pair()
    arguments, options = (sample_shifted_gamma, 1.5, 0.0), {"sample_count": 1e6}
    lazy_moments = rng.compute_moments(*arguments, chunks=3e4, **options)
    lazy_histogram = rng.compute_histogram(*arguments, range=(0, 5), chunks=1e5, **options)
    expected_moments = reference.compute_moments(*arguments, **options)
    expected_histogram = reference.compute_histogram(*arguments, range=(0, 5), **options)
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            local_directory=tmp_path,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.register_plugin(KillOnce())
        assert_same_moments(client.compute(lazy_moments).result(timeout=120), expected_moments)
        assert marker.exists()
        one_worker = client.compute(lazy_histogram, workers=[min(client.nthreads())]).result(
            timeout=120
        )
        assert_same_histogram(one_worker, expected_histogram)
