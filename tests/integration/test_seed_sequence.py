"""`bit_generator.seed_seq` and `jumped`, and the clients that use them: Dask, emcee and PyMC."""

import copy
import inspect
import pickle

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.philox_reference import compute_philox
from helpers.subprocesses import run_in_subprocess

import isorand
from isorand import default_rng
from isorand.bit_generator import BitGenerator


def test_seed_sequence_matches_numpy_for_its_entropy():
    sequence = default_rng(2**32 + 7).bit_generator.seed_seq
    expected = np.random.SeedSequence([7, 1, 0])
    assert isinstance(sequence, np.random.SeedSequence)
    assert sequence.state == expected.state
    assert_bitwise_equal(sequence.pool, expected.pool)
    for dtype in (np.uint32, np.uint64):
        assert_bitwise_equal(sequence.generate_state(9, dtype), expected.generate_state(9, dtype))


@pytest.mark.parametrize("name", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_children_seed_numpy_bit_generators(name):
    bit_generator_class, rng = getattr(np.random, name), default_rng(1)
    children = [*rng.bit_generator.seed_seq.spawn(2), *rng.bit_generator.seed_seq.spawn(1)]
    expected = np.random.SeedSequence([1, 0, 0]).spawn(3)
    actual = [bit_generator_class(child).random_raw() for child in children]
    assert actual == [bit_generator_class(child).random_raw() for child in expected]
    assert len(set(actual)) == rng.bit_generator.seed_seq.n_children_spawned == 3
    first, second = (bit_generator_class(x[1]).spawn(2)[1] for x in (children, expected))
    assert first.random_raw() == second.random_raw()
    assert first.seed_seq.state == second.seed_seq.state
    assert default_rng(first.seed_seq).state == default_rng(1).spawn(2)[1].spawn(2)[1].state


@pytest.mark.parametrize("engine", ["philox", "ars"])
def test_seed_sequence_restarts_its_stream(engine):
    rng = default_rng([1, 2], engine=engine)
    expected, sequence = rng.bits(5, "uint64"), rng.bit_generator.seed_seq
    for _ in range(2):
        assert_bitwise_equal(BitGenerator(sequence).random_raw(5), expected)
    assert_bitwise_equal(default_rng(sequence, engine=engine).bits(5, "uint64"), expected)
    assert rng.offset == 5


def test_bit_generator_accepts_integer_seed():
    assert BitGenerator(5).random_raw() == default_rng(5).bits(dtype="uint64")


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_seed_sequence_copy_is_independent(clone):
    (sequence,) = default_rng(1).bit_generator.seed_seq.spawn(1)
    sequence.spawn(2)
    cloned = clone(sequence)
    assert cloned.spawn(1)[0].state == sequence.spawn(1)[0].state


def test_jumped_advances_high_counter_word():
    rng = default_rng(9)
    rng.offset = 8
    jumped = rng.bit_generator.jumped(3)
    assert rng.bit_generator.jumped().jumped(2).state == jumped.state
    words = np.random.Generator(jumped).integers(2**32, size=4, dtype="u4")
    assert words.tolist() == list(compute_philox((2, 0, 0, 3), (9, 0)))
    assert rng.offset == 8
    assert jumped.jumped(2**32 - 3).seed_seq.entropy == [9, 0, 0]
    with pytest.raises(ValueError, match="jumps"):
        jumped.jumped(-1)


DASK_CALLS = {
    "random": (),
    "normal": (1.0, 2.0),
    "integers": (3, 99),
    "multinomial": (9, [0.25, 0.75]),
    "choice": (99,),
}


@pytest.mark.parametrize("engine", ["philox", "ars"])
@pytest.mark.parametrize("name", DASK_CALLS)
def test_dask_chunks_are_draws_of_children(name, engine):
    da = pytest.importorskip("dask.array")
    draw = getattr(da.random.default_rng(default_rng(1, engine=engine)), name)
    children = default_rng(1, engine=engine).spawn(4)
    expected = np.concatenate([getattr(x, name)(*DASK_CALLS[name], size=5) for x in children])
    arrays = [draw(*DASK_CALLS[name], size=10, chunks=5) for _ in range(2)]
    assert_bitwise_equal(da.concatenate(arrays).compute(), expected)


def test_dask_array_is_repeatable_and_on_host():
    da, torch = pytest.importorskip("dask.array"), pytest.importorskip("torch")
    x = da.random.default_rng(default_rng(xp=torch)).normal(size=10, chunks=5)
    assert type(x.blocks[0].compute()) is np.ndarray
    assert_bitwise_equal(x.compute(), pickle.loads(pickle.dumps(x)).compute())


def test_dask_permutation():
    da = pytest.importorskip("dask.array")
    x = da.random.default_rng(default_rng(1)).permutation(20)
    assert_bitwise_equal(x.compute(), default_rng(1).permutation(20))


def test_names_for_dask_are_not_public():
    assert not {"arange", "random"} & set(dir(isorand))
    assert not hasattr(isorand, "zeros")
    with pytest.raises(TypeError, match=r"call isorand\.default_rng"):
        isorand.random.default_rng(42)


@pytest.mark.deep
def test_dask_methods_accept_isorand_generator():
    da = pytest.importorskip("dask.array")
    rng = da.random.default_rng(default_rng(1))
    values = {"p": 0.5, "left": 1, "right": 3, "pvals": [0.5, 0.5]}
    for name, method in inspect.getmembers(rng, inspect.ismethod):
        # Dask omits the last axis of multivariate_hypergeometric, with NumPy's generators too.
        if name[0] != "_" and name not in ("permutation", "multivariate_hypergeometric"):
            parameters = inspect.signature(method).parameters.values()
            required = [x for x in parameters if x.default is x.empty and x.name != "kwargs"]
            x = method(*(values.get(x.name, 2) for x in required), size=6, chunks=4)
            assert len(x.compute()) == 6, name


def test_emcee_chain_follows_seed_sequence():
    emcee = pytest.importorskip("emcee")

    def run_chain(rng):
        (sequence,) = rng.bit_generator.seed_seq.spawn(1)
        random_state = np.random.RandomState(np.random.MT19937(sequence)).get_state()
        sampler = emcee.EnsembleSampler(8, 2, lambda x: -0.5 * x @ x)
        start = emcee.State(default_rng(0).normal(size=(8, 2)), random_state=random_state)
        return sampler.run_mcmc(start, 10).coords

    first = run_chain(rng := default_rng(1))
    assert_bitwise_equal(run_chain(default_rng(1)), first)
    assert not np.array_equal(run_chain(rng), first)


def check_pymc_sampling():
    import pymc as pm

    def sample_posterior(rng, core_count):
        (sequence,) = rng.bit_generator.seed_seq.spawn(1)
        options = {"tune": 20, "chains": 2, "cores": core_count, "progressbar": False}
        trace = pm.sample(20, **options, random_seed=sequence, compute_convergence_checks=False)
        return trace.posterior["x"].to_numpy()

    with pm.Model():
        x = pm.Normal("x")
        first = sample_posterior(rng := isorand.default_rng(1), 1)
        assert not np.array_equal(*first)
        assert not np.array_equal(sample_posterior(rng, 1), first)
        assert_bitwise_equal(sample_posterior(default_rng(1), 2), first)
    draws = [pm.draw(x, random_seed=default_rng(seed)) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.deep
def test_pymc_sampling_follows_seed_sequence():
    pytest.importorskip("pymc")
    run_in_subprocess(check_pymc_sampling, PYTENSOR_FLAGS="cxx=")
