"""SciPy, pandas, scikit-learn and NumPy's C code share a generator's stream and offset."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.arrays import assert_bitwise_equal
from helpers.subprocesses import run_python
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

import isorand
from isorand import default_rng

MAX_OFFSET = 2**64 - 1
DATA = np.arange(20.0) ** 2
FRAME = pd.DataFrame({"x": DATA})


def create_random_state(rng):
    return np.random.RandomState(rng.bit_generator)


def predict_with_random_forest(rng):
    model = RandomForestClassifier(3, random_state=create_random_state(rng)).fit(
        DATA[:, None], DATA % 3
    )
    return model.predict_proba(DATA[:, None])


def run_permutation_test(rng):
    def compute_mean_difference(x, y, axis):
        return x.mean(axis) - y.mean(axis)

    return stats.permutation_test(
        (DATA[:9], DATA[9:]), compute_mean_difference, n_resamples=9, rng=rng
    )


CONSUMERS = {
    "norm": lambda rng: stats.norm(1, 2).rvs(9, random_state=rng),
    "by inversion": lambda rng: stats.burr(2, 3).rvs((2, 5), random_state=rng),
    "randint": lambda rng: stats.randint(0, 1000).rvs(9, random_state=rng),
    "C without the lock": lambda rng: stats.nchypergeom_fisher(140, 80, 60, 0.5).rvs(
        size=30, random_state=rng
    ),
    "random_table": lambda rng: stats.random_table([50, 70], [60, 60]).rvs(9, random_state=rng),
    "Normal": lambda rng: stats.Normal().sample(9, rng=rng),
    "bootstrap": lambda rng: (
        stats.bootstrap(
            (DATA,), np.mean, n_resamples=9, method="basic", rng=rng
        ).bootstrap_distribution
    ),
    "permutation_test": lambda rng: run_permutation_test(rng).null_distribution,
    "Sobol": lambda rng: stats.qmc.Sobol(2, rng=rng).random(4),
    "Halton": lambda rng: stats.qmc.Halton(3, rng=rng).random(4),
    "LatinHypercube": lambda rng: stats.qmc.LatinHypercube(2, rng=rng).random(4),
    "sample": lambda rng: FRAME.sample(9, random_state=rng).to_numpy(),
    "weighted sample": lambda rng: FRAME.sample(4, weights="x", random_state=rng).to_numpy(),
    "split": lambda rng: train_test_split(DATA, random_state=create_random_state(rng))[0],
    "forest": predict_with_random_forest,
}


@pytest.mark.parametrize("name", CONSUMERS)
def test_consumer_is_reproducible_and_advances_state(name):
    run_consumer, rng, reference = CONSUMERS[name], default_rng(3), default_rng(4)
    first, reference.state = run_consumer(rng), rng.state
    second = run_consumer(rng)
    assert not np.array_equal(first, second)
    assert_bitwise_equal(run_consumer(default_rng(3)), first)
    assert_bitwise_equal(run_consumer(reference), second)


def test_scipy_and_pandas_use_isorand_samplers():
    rng, reference = default_rng(3), default_rng(3)
    assert_bitwise_equal(
        stats.gamma(2.5).rvs(99, random_state=rng), reference.standard_gamma(2.5, 99)
    )
    assert_bitwise_equal(
        FRAME.sample(5, random_state=rng).index.to_numpy(), reference.choice(20, 5, False)
    )
    assert np.random.default_rng(rng) is rng


def test_all_numpy_generator_methods_are_overridden():
    public_names = [name for name in vars(np.random.Generator) if not name.startswith("_")]
    numpy_class = np.random.Generator
    assert [
        n for n in public_names if getattr(isorand.Generator, n) is getattr(numpy_class, n)
    ] == []


@pytest.mark.parametrize("offset", [0, 2**34 - 3, MAX_OFFSET - 20])
def test_c_interface_reads_generator_stream(offset):
    rng, reference = default_rng([1, 2]), default_rng([1, 2])
    rng.offset = reference.offset = offset
    numpy_rng, interface = np.random.Generator(rng.bit_generator), rng.bit_generator.ctypes
    assert_bitwise_equal(numpy_rng.random(5), reference.random(5))
    assert_bitwise_equal(rng.normal(size=3), reference.normal(size=3))
    assert_bitwise_equal(numpy_rng.integers(2**32, size=5, dtype="u4"), reference.bits(5))
    assert_bitwise_equal(rng.bit_generator.random_raw(2), reference.bits(2, "uint64"))
    assert interface.next_uint64(interface.state) == reference.bits(dtype="uint64")
    assert rng.offset == reference.offset


def test_c_interface_tracks_seed_offset_and_state():
    random_state = create_random_state(rng := default_rng(1))
    rng.seed(2)
    assert random_state.rand() == default_rng(2).random()
    rng.offset = 7
    saved_state = random_state.get_state(legacy=False)
    assert random_state.rand() == default_rng(2).random(8)[7]
    random_state.set_state(saved_state)
    assert rng.offset == 7
    with pytest.raises(ValueError, match="isorand bit generator"):
        rng.bit_generator.state = np.random.PCG64(1).state


def test_c_and_python_threads_use_disjoint_positions():
    rng = default_rng(1)
    samplers = [create_random_state(rng).random_sample, rng.random] * 4
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda sampler: [sampler(500) for _ in range(50)], samplers))
    assert_bitwise_equal(np.sort(outputs, None), np.sort(default_rng(1).random(200_000)))


def test_draw_past_end_of_stream_raises():
    random_state = create_random_state(rng := default_rng(1))
    rng.random(9)
    rng.offset = MAX_OFFSET - 5
    for draw in (random_state.normal, rng.random):
        with pytest.raises(OverflowError, match="runs past"):
            draw(size=1000)
        assert rng.offset == MAX_OFFSET - 5
    random_state.rand(5)
    assert rng.offset == MAX_OFFSET


def test_row_streams_have_no_bit_generator():
    random_state, rows = create_random_state(rng := default_rng(1)), default_rng(1).fold_in([1, 2])
    rng.state = rows.state
    for call in (lambda: rows.bit_generator, random_state.rand):
        with pytest.raises(ValueError, match="one stream"):
            call()
    rng.seed(1)
    assert random_state.rand() == default_rng(1).random()


def test_tensor_generator_supports_scipy_through_bit_generator(device):
    rng = default_rng(1, xp=torch, device=device.name)
    x = stats.uniform.rvs(size=5, random_state=np.random.Generator(rng.bit_generator))
    assert_bitwise_equal(np.append(x, rng.random(3).cpu()), default_rng(1).random(8))


@pytest.mark.gpu
def test_c_interface_is_rejected_while_generator_is_captured():
    random_state = create_random_state(rng := default_rng(1, xp=torch, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rng.random(10)
    graph.replay()
    for call in (lambda: rng.bit_generator, random_state.rand):
        with pytest.raises(isorand.CaptureError, match="spawn"):
            call()
    assert rng.offset == 10


def test_random_state_keeps_generator_alive():
    random_state = create_random_state(default_rng(1))
    gc.collect()
    other_states = [create_random_state(default_rng(2)) for _ in range(100)]
    assert random_state.rand() == default_rng(1).random() != other_states[0].rand()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickle_preserves_type_and_shared_state(protocol):
    rng = default_rng(1, dtype="float32")
    restored, random_state = pickle.loads(pickle.dumps((rng, create_random_state(rng)), protocol))
    assert type(restored) is isorand.Generator
    assert random_state.rand() == default_rng(1).random()
    assert (restored.offset, rng.offset, restored.random(1).dtype) == (1, 0, np.float32)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_copies_are_independent(clone):
    rng = default_rng(1)
    bit_generator_copy, rng_copy = clone(rng.bit_generator), clone(rng)
    assert (type(rng_copy), type(bit_generator_copy)) == (type(rng), type(rng.bit_generator))
    assert (
        bit_generator_copy.random_raw()
        == rng_copy.bit_generator.random_raw()
        == rng.bits(dtype="uint64")
    )


def test_bit_generator_spawn_matches_generator_spawn():
    (child,) = np.random.Generator(default_rng(1).bit_generator).spawn(1)
    assert child.random() == default_rng(1).spawn(1)[0].random()


def test_bit_generator_lock_is_released_in_forked_child():
    code = """
import isorand, numpy as np, os, signal, threading
bit_generator = isorand.default_rng(1).bit_generator
random_state = np.random.RandomState(bit_generator)
thread = threading.Thread(target=bit_generator.lock.acquire)
thread.start(), thread.join()
if not os.fork():
    signal.alarm(60)
    os._exit(random_state.rand() != isorand.default_rng(1).random())
print(os.wait()[1])
"""
    assert run_python(code) == "0"
