import json
import pickle

import numpy as np
import pytest
import torch
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal, to_numpy
from helpers.statistical_assertions import SIGNIFICANCE_LEVEL, assert_binomial_count
from scipy import stats

import isorand
from isorand.qmc import Halton, LatinHypercube, Sobol

pytestmark = pytest.mark.filterwarnings("ignore:The balance properties")
ENGINES = [Sobol, Halton, LatinHypercube]
parametrize_engines = pytest.mark.parametrize("engine", ENGINES)


@pytest.mark.parametrize(("d", "n"), [(1, 70_001), (3, 40_001), (40, 3001), (2500, 130)])
@pytest.mark.parametrize("name", ["Sobol", "Halton"])
def test_unscrambled_points_match_scipy(device, name, d, n):
    sampler = getattr(isorand.qmc, name)(d, scramble=False, xp=device.xp)
    scipy_sampler = getattr(stats.qmc, name)(d, scramble=False)
    for size in (1, 6, n):
        assert_bitwise_equal(sampler.random(size), scipy_sampler.random(size))
    assert_bitwise_equal(sampler.fast_forward(77).random(), scipy_sampler.fast_forward(77).random())
    assert sampler.num_generated == scipy_sampler.num_generated
    assert_bitwise_equal(sampler.reset().random(5), scipy_sampler.reset().random(5))


@pytest.mark.parametrize("bits", [20, 32, 64])
def test_direction_numbers_match_scipy(device, bits):
    sampler = Sobol(21_201, scramble=False, bits=bits, xp=device.xp)
    scipy_sampler = stats.qmc.Sobol(21_201, scramble=False, bits=bits)
    assert_bitwise_equal(sampler.random_base2(4), scipy_sampler.random_base2(4))
    for k in range(min(bits, 52)):  # the Gray code of 2^(k + 1) - 1 is 2^k
        point = sampler.reset().fast_forward(2 ** (k + 1) - 1).random()
        assert_bitwise_equal(point[0], scipy_sampler._sv[:, k] * 2.0**-bits)


def test_halton_index_above_32_bits(device):
    def compute_radical_inverse(i, base):
        return (i % base + compute_radical_inverse(i // base, base)) / base if i else 0

    start = 2**49 + 2**32 - 3
    points = to_numpy(Halton(4, scramble=False, xp=device.xp).fast_forward(start).random(9))
    expected = [
        [compute_radical_inverse(start + i, base) for base in (2, 3, 5, 7)] for i in range(9)
    ]
    np.testing.assert_allclose(points, expected, rtol=0, atol=1e-15)


@pytest.mark.parametrize("method", ["random", "normal"])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])
@parametrize_engines
def test_shards_devices_and_layouts_agree(device, engine, dtype, method):
    def sample_points(xp=device.xp, **options):
        sampler = engine(11, rng=7, xp=xp, dtype=dtype).fast_forward(2**32 - 1000)
        result = getattr(sampler, method)(30_001, **options)
        assert sampler.num_generated == 2**32 + 29_001
        return result

    expected = sample_points(np, workers=1)
    for shard in (
        np.s_[:],
        np.s_[5:9000, 3:8],
        np.s_[::-7, ::-2],
        np.s_[4],
        np.s_[:, 2],
        np.s_[:0],
    ):
        assert_bitwise_equal(sample_points(shard=shard), expected[shard])
    out = device.xp.zeros((11, 30_003), dtype)
    sample_points(out=out.T[1:-1])
    assert_bitwise_equal(out.T[1:-1], expected)
    assert not out[:, [0, -1]].any()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("bits", [32, 64])
def test_coordinates_are_below_one_and_normals_are_finite(device, dtype, bits):
    sobol = Sobol(1, scramble=False, bits=bits, xp=device.xp, dtype=dtype)
    max_point_index = 2 ** (bits + 1) // 3  # its Gray code is all ones
    assert 0.99 < float(to_numpy(sobol.fast_forward(max_point_index).random())[0, 0]) < 1
    largest, smallest = (
        float(to_numpy(sobol.reset().fast_forward(i).normal())[0, 0]) for i in (max_point_index, 0)
    )
    assert -10 < smallest < -6 < 6 < largest < 10
    halton = Halton(1, scramble=False, xp=device.xp, dtype=dtype)
    assert -9 < float(to_numpy(halton.normal())[0, 0]) < -8
    assert 0.99 < float(to_numpy(halton.fast_forward(2**50 - 2).random())[0, 0]) < 1


def test_failed_constructor_spawns_no_child():
    rng = isorand.default_rng(0)
    with pytest.raises(ValueError):
        Sobol(-1, rng=rng)
    assert rng.state["spawned"] == 0


def test_minimum_normal_depends_on_bits():
    assert Sobol(1, bits=8, rng=1).normal(256).min() == pytest.approx(stats.norm.ppf(2**-9))


@parametrize_engines
def test_normals_are_quantiles_of_points(device, engine):
    sampler = engine(5, rng=1, xp=device.xp)
    expected = stats.norm.ppf(to_numpy(sampler.random(50_000)))
    np.testing.assert_allclose(to_numpy(sampler.reset().normal(50_000)), expected, 0, 1e-10)
    np.testing.assert_allclose(
        to_numpy(sampler.reset().normal(50_000, dtype="f4")), expected, 0, 1e-3
    )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])
def test_scrambling_preserves_stratification(dtype):
    def count_cells(points, *divisions):
        return len(np.unique((points.astype(float) * divisions).astype(int), axis=0))

    points = Sobol(2, rng=3, dtype=dtype).random_base2(10)
    assert all(count_cells(points, 2**k, 2 ** (10 - k)) == 1024 for k in range(11))
    assert count_cells(Halton(3, rng=3, dtype=dtype).random(8 * 9 * 25), 8, 9, 25) == 8 * 9 * 25
    for n in (1, 2, 255, 257, 500_009):
        points = LatinHypercube(3, rng=n, dtype=dtype).random(n)
        assert all(count_cells(points[:, [j]], n) == n for j in range(1 if n > 999 else 3))
    for p in (2, 17, 19):
        points = LatinHypercube(p + 1, strength=2, rng=p, dtype=dtype).random(p * p)
        assert all(count_cells(points[:, [j]], p * p) == p * p for j in range(p + 1))
        assert all(
            count_cells(points[:, [i, j]], p, p) == p * p for j in range(p + 1) for i in range(j)
        )
    centred = LatinHypercube(1, scramble=False, rng=0).random(4)
    assert sorted(centred.ravel()) == [0.125, 0.375, 0.625, 0.875]


@parametrize_engines
def test_scrambled_point_is_uniform_with_independent_dimensions(engine):
    points = np.array([engine(3, rng=seed).random(5)[3] for seed in range(600)])
    assert all(stats.kstest(column, "uniform").pvalue > SIGNIFICANCE_LEVEL for column in points.T)
    assert abs(np.corrcoef(points.T) - np.eye(3)).max() < 0.18


def test_sobol_scrambling_randomizes_every_lower_digit():
    """Before scrambling, points 0 and 1 differ in the first binary digit and no other."""
    dimension_count, digit_count = 2000, 30
    first, second = (Sobol(dimension_count, rng=3).random(2) * 2**digit_count).astype(int)
    *lower_counts, leading_count = (((first ^ second) >> k & 1).sum() for k in range(digit_count))
    assert leading_count == dimension_count
    for count in lower_counts:
        assert_binomial_count(count, dimension_count, 0.5)


def test_latin_permutations_are_uniform_and_independent(device):
    ranks = (to_numpy(LatinHypercube(120_000, rng=0, xp=device.xp).random(5)) * 5).astype(int)
    counts = np.unique(5 ** np.arange(5) @ ranks, return_counts=True)[1]
    assert len(counts) == 120 and stats.chisquare(counts).pvalue > SIGNIFICANCE_LEVEL
    engine = LatinHypercube(2, rng=0, xp=device.xp)
    (x, y), (z, _) = (to_numpy(engine.random(10**6)).T for _ in range(2))
    order = np.arange(10**6) / 10**6
    for a, b in [(x, y), (x, z), (x, order), (x[1:], x[:-1]), (x[1000:], x[:-1000])]:
        assert stats.chi2_contingency(np.histogram2d(a, b, 100)[0]).pvalue > SIGNIFICANCE_LEVEL


@parametrize_engines
def test_state_pickle_and_seeds(engine):
    sampler = engine(4)
    sampler.random(9)
    clones = [pickle.loads(pickle.dumps(sampler)), engine(1, scramble=False, xp=torch)]
    clones[1].state = json.loads(json.dumps(sampler.state))
    expected = sampler.random(9)
    for clone in clones:
        assert_bitwise_equal(clone.random(9), expected)
    assert_bitwise_equal(engine(4, seed=3).random(9), engine(4.0, rng=3).random(9))
    for parent in (isorand.default_rng(0), np.random.default_rng(0)):
        assert not (engine(2, rng=parent).random(9) == engine(2, rng=parent).random(9)).any()
    assert engine(0).random(3).shape == (3, 0)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("Sobol(21_202)", ValueError, "d must be at most 21201"),
        ("Sobol(2, bits=65)", ValueError, "bits must be at most 64"),
        ("Sobol(2, bits=4).random(17)", ValueError, r"has 2\*\*4 points"),
        ("Sobol(2, scramble='no')", TypeError, "True or False"),
        ("Sobol(2, rng=1, seed=1)", TypeError, "not both"),
        ("Halton(2, optimization='lloyd')", ValueError, "optimization must be None"),
        ("Halton(2).fast_forward(2**50 + 1)", ValueError, "too many"),
        ("LatinHypercube(2, strength=2).random(16)", ValueError, "square of a prime"),
        ("LatinHypercube(5, strength=2).random(9)", ValueError, "d must be at most 4"),
        ("s.random_base2(3)", ValueError, "no power of two"),
        ("s.random(-1)", ValueError, "n must be at least 0"),
        ("s.random(dtype=int)", TypeError, "dtype must be one of"),
        ("s.random(out=np.empty((4, 3)))", ValueError, "out has shape"),
        ("s.random(shard=np.s_[:2])", ValueError, "shard needs n"),
        ("s.state = Halton(2).state", ValueError, "engine 'sobol'"),
        ("s.state = s.state | {'d': 3, 'index': '-1'}", ValueError, "malformed"),
    ],
)
def test_error_names_cause_and_keeps_state(code, error, message):
    s = Sobol(2).fast_forward(1)
    initial_state = s.state
    with pytest.raises(error, match=message):
        exec(code, globals() | {"s": s})
    assert s.state == initial_state
