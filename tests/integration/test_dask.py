"""Lazy Dask draws match in-memory draws for any chunking."""

import copy
import inspect
import os
import pickle
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.sampler_cases import ONE_CASE_PER_METHOD
from helpers.user_samplers import sample_shifted_gamma, simulate_walk
from hypothesis import given
from hypothesis import strategies as st

import isorand

da = pytest.importorskip("dask.array")
isorand_dask = pytest.importorskip("isorand.dask")


def create_generator_pair(**settings):
    return isorand_dask.default_rng(1, **settings), isorand.default_rng(1, **settings)


def create_chunks_strategy(length):
    boundaries = st.sets(st.integers(1, length - 1), max_size=4)
    return boundaries.map(
        lambda boundaries: tuple(np.diff([0, *sorted(boundaries), length]).tolist())
    )


@given(st.tuples(create_chunks_strategy(13), create_chunks_strategy(40)))
def test_arbitrary_chunking_matches_in_memory_draw(chunks):
    rng, reference = create_generator_pair()
    for _ in range(2):
        x = rng.gamma(0.5, size=(13, 40), chunks=chunks)
        assert x.chunks == chunks
        assert_bitwise_equal(x.compute(), reference.gamma(0.5, size=(13, 40)))
    assert rng.state == reference.state


@pytest.mark.parametrize("case", ONE_CASE_PER_METHOD, ids=str)
def test_elementwise_method_matches_in_memory_draw(case):
    rng, reference = create_generator_pair()
    x, expected = case.draw_samples(rng, size=50, chunks=17), case.draw_samples(reference, size=50)
    assert x.dtype == expected.dtype
    assert_bitwise_equal(x.compute(), expected)


MATRIX = np.arange(1.0, 36).reshape(7, 5)
PROBABILITIES = np.array([0.5, 0.25, 0.25])
ARRAY_PARAMETER_CALLS = [
    lambda convert: ("normal", (convert(MATRIX), convert(MATRIX[:, :1])), {}),
    lambda convert: ("normal", (convert(MATRIX[0]), convert(np.array(2.0))), {"size": (7, 5)}),
    lambda convert: ("poisson", (convert(MATRIX[:1, :1] * 9),), {"size": (7, 5)}),
    lambda convert: ("integers", ([0, 2**63 + 1], 2**64), {"size": (7, 2), "dtype": "uint64"}),
    lambda convert: (
        "categorical",
        (),
        {"logits": convert(MATRIX / 9), "top_k": convert(np.arange(1, 8))},
    ),
    lambda convert: ("categorical", (convert(PROBABILITIES),), {"size": (7, 5), "temperature": 2}),
    lambda convert: ("choice", (3, (7, 5)), {"p": convert(PROBABILITIES)}),
    lambda convert: ("choice", (convert(MATRIX), (4, 6)), {"axis": 1}),
    lambda convert: ("dirichlet", (convert(MATRIX), (4, 7)), {}),
    lambda convert: ("dirichlet", (convert(PROBABILITIES),), {}),
    lambda convert: ("multinomial", (convert(np.arange(7) * 9), convert(PROBABILITIES)), {}),
    lambda convert: ("multivariate_hypergeometric", (convert(np.arange(9)), 20, 7), {}),
    lambda convert: ("multivariate_normal", (convert(MATRIX), convert(np.eye(5) + 1)), {}),
    lambda convert: ("wishart", (9, convert(np.eye(5) + 1), 7), {}),
    lambda convert: ("wishart", (9, convert(MATRIX[:, :, None] * np.eye(5))), {}),
    lambda convert: ("multivariate_normal", ([0] * 5, convert(MATRIX[:, :, None] * np.eye(5))), {}),
    lambda convert: (
        "multivariate_normal",
        (convert(MATRIX),),
        {"factor": convert(MATRIX[:, :, None] + [0, 1]), "size": (4, 7)},
    ),
]


@pytest.mark.parametrize("create_call", ARRAY_PARAMETER_CALLS)
def test_eager_and_lazy_array_parameters(device, create_call):
    name, arguments, options = create_call(np.asarray)
    reference = isorand.default_rng(1)
    expected = getattr(reference, name)(*arguments, **options)
    for convert in (np.asarray, lambda x: da.from_array(device.create_array(x), 2)):
        for chunks in (3, "auto"):
            rng, (_, arguments, options) = (
                isorand_dask.default_rng(1, xp=device.xp),
                create_call(convert),
            )
            x = getattr(rng, name)(*arguments, **options, chunks=chunks)
            assert (x.shape, x.dtype, rng.offset) == (
                expected.shape,
                expected.dtype,
                reference.offset,
            )
            actual = x.compute()
            assert isinstance(actual, device.xp.ndarray)
            assert_bitwise_equal(actual, expected)


def test_output_inherits_chunks_from_lazy_parameter():
    rng, reference = create_generator_pair(dtype="float32")
    x = rng.poisson(rng.gamma(9, size=(20, 9), chunks=(6, 4)))
    assert x.chunksize == (6, 4)
    assert_bitwise_equal(x.compute(), reference.poisson(reference.gamma(9, size=(20, 9))))


@pytest.mark.parametrize(
    ("size", "chunks"),
    [
        (None, "auto"),
        ((0, 4), 2),
        (1e3, 1e2),
        ((9, 9), {0: 2}),
        ((9, 9), (-1, "auto")),
        (99, "80B"),
    ],
)
def test_accepted_size_and_chunks_formats(size, chunks):
    rng, reference = create_generator_pair()
    assert_bitwise_equal(
        rng.normal(size=size, chunks=chunks).compute(), reference.normal(size=size)
    )


def test_spawn_fold_in_copies_and_task_names():
    rng, reference = create_generator_pair()
    rows, expected = (generator.spawn(2)[1].fold_in([4, 5, 6], 1) for generator in (rng, reference))
    for _ in range(2):
        assert_bitwise_equal(rows.random((3, 9), chunks=2).compute(), expected.random((3, 9)))
    clones = rng, copy.copy(rng), pickle.loads(pickle.dumps(rng))
    assert len({generator.random(9).name for generator in clones}) == 1
    calls = [((0, 1), {}), ((0, 2), {}), ((0, [1]), {}), ((0, [2]), {}), ((0, 1), {"dtype": "f4"})]
    assert (
        len({create_generator_pair()[0].normal(*a, size=9, **options).name for a, options in calls})
        == 5
    )
    assert "chunks" in inspect.signature(rng.normal).parameters


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda rng: rng.normal(0, -1, 9), ValueError, "scale must be at least 0"),
        (lambda rng: rng.normal(MATRIX, size=9), ValueError, "must broadcast"),
        (lambda rng: rng.normal(size=9, chunks=((4, 4),)), ValueError, "(?i)chunks"),
        (lambda rng: rng.normal(size=(2**40, 2**40)), ValueError, "too large for a Dask array"),
        (lambda rng: rng.normal(da.ones(3)[da.ones(3) > 0]), ValueError, "compute_chunk_sizes"),
        (lambda rng: rng.normal(out=MATRIX), TypeError, "'out'"),
        (lambda rng: rng.choice(9, 3, replace=False), ValueError, "without replacement"),
        (lambda rng: rng.choice([1, 2], dtype="int32"), TypeError, "dtype is for drawing indices"),
        (lambda rng: rng.permutation(9), AttributeError, "cannot be computed in chunks"),
        (lambda rng: isorand_dask.default_rng(1, xp="torch"), TypeError, "numpy or cupy"),
    ],
)
def test_invalid_arguments_raise_before_compute(call, error, message):
    rng = isorand_dask.default_rng(1)
    with pytest.raises(error, match=message):
        call(rng)
    assert rng.offset == 0


def test_graph_construction_failure_restores_offset(monkeypatch):
    def raise_interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    rng = isorand_dask.default_rng(1)
    rng.random(5)
    monkeypatch.setattr(da, "blockwise", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        rng.random(9)
    assert rng.offset == 5


def test_concurrent_calls_reserve_disjoint_positions(monkeypatch):
    thread_count, blockwise = 4, da.blockwise
    barrier = threading.Barrier(thread_count, timeout=60)

    def call_blockwise_together(*arguments, **keywords):
        barrier.wait()
        return blockwise(*arguments, **keywords)

    rng, reference = create_generator_pair()
    monkeypatch.setattr(da, "blockwise", call_blockwise_together)
    with ThreadPoolExecutor(thread_count) as pool:
        arrays = list(pool.map(rng.random, [9] * thread_count))
    actual, expected = np.concatenate(da.compute(*arrays)), reference.random(9 * thread_count)
    assert_bitwise_equal(np.sort(actual), np.sort(expected))
    assert rng.offset == reference.offset


def test_invalid_element_error_names_chunk():
    x = isorand_dask.default_rng(1).normal(0, da.from_array(np.array([1, 1, 1, -3.0]), 2))
    with pytest.raises(ValueError, match=r"scale=-3.0 at index \(1,\)\n.*chunk at \(2,\)"):
        x.compute()


def test_slice_computes_only_required_chunk():
    (rng, reference), size, index = (
        create_generator_pair(),
        (500_000, 250_000),
        np.s_[400_000:400_003, -5:],
    )
    x = rng.normal(size=size, chunks=500)
    assert_bitwise_equal(x[index].compute(), reference.normal(size=size, shard=index))
    assert not any(layer.is_materialized() for layer in x.dask.layers.values())


def test_reduction_has_bounded_peak_memory():
    x = isorand_dask.default_rng(1).standard_normal(2**26, chunks=2**18)
    x[:1].compute()
    tracemalloc.start()
    mean = x.mean().compute(num_workers=2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert abs(mean) < 6 / 2**13
    assert peak_bytes < x.nbytes / 20


def test_result_is_unchanged_after_worker_failure(tmp_path):
    distributed = pytest.importorskip("distributed")
    marker = tmp_path / "killed"

    def kill_once(block, block_id):
        if block_id == (5, 1) and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    rng, reference = create_generator_pair()
    x = rng.normal(rng.random((800, 300), chunks=100)).map_blocks(kill_once, dtype=float)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        actual = client.compute(x).result(timeout=120)
    assert marker.exists()
    assert_bitwise_equal(actual, reference.normal(reference.random((800, 300))))


def test_lazy_user_samples_match_eager():
    (lazy, eager), curve = create_generator_pair(), np.linspace(1, 2, 6)
    walks = lazy.draw_samples(simulate_walk, da.from_array(curve, 2), 6, size=300, chunks=70)
    assert_bitwise_equal(
        pickle.loads(pickle.dumps(walks)).compute(),
        eager.draw_samples(simulate_walk, curve, 6, size=300),
    )
    gammas = lazy.draw_samples(sample_shifted_gamma, shape=da.from_array(curve, 4))
    assert gammas.chunks == ((4, 2),)
    assert_bitwise_equal(gammas.compute(), eager.draw_samples(sample_shifted_gamma, curve))
    with pytest.raises(ValueError, match="shape must be at least 0"):
        lazy.draw_samples(sample_shifted_gamma, -1.0, size=3)
    assert lazy.offset == eager.offset


def test_lazy_user_samples_keep_trace_of_call():
    number, lazy = [1.0], isorand_dask.default_rng(1)
    sampler = isorand.define_sampler(lambda rng: number[0])
    first = lazy.draw_samples(sampler, size=2)
    number[0], lazy.offset = 2.0, 0
    assert (first + lazy.draw_samples(sampler, size=2)).compute().tolist() == [3, 3]
