"""The engines where SciPy takes a `QMCEngine`, and `integers`."""

import json
import pickle

import numpy as np
import pytest
import torch
from helpers.arrays import assert_bitwise_equal
from helpers.subprocesses import run_python
from scipy import integrate, special, stats
from scipy.stats import sampling

from isorand import qmc

ENGINE_CLASSES = [qmc.Sobol, qmc.Halton, qmc.LatinHypercube]


@pytest.mark.parametrize("scramble", [True, False])
@pytest.mark.parametrize("engine_class", ENGINE_CLASSES)
def test_qmc_quad(engine_class, scramble):
    def integrate_exponential():
        engine = engine_class(2, scramble=scramble, rng=1)
        return integrate.qmc_quad(lambda x: np.exp(x.sum(0)), [0, 0], [1, 1], qrng=engine)

    integral, standard_error = integrate_exponential()
    # Plain Monte Carlo's standard error is 0.013.
    assert abs(integral - np.expm1(1) ** 2) < 6 * standard_error < 0.03
    assert integrate_exponential() == (integral, standard_error)


@pytest.mark.parametrize("engine_class", ENGINE_CLASSES)
def test_scipy_samplers_transform_engine_points(engine_class):
    normals = stats.qmc.MultivariateNormalQMC([0, 0], engine=engine_class(2, rng=1)).random(64)
    np.testing.assert_allclose(normals, special.ndtri(engine_class(2, rng=1).random(64)), atol=1e-6)
    points = engine_class(1, rng=1).random(64)[:, 0]
    counts = stats.qmc.MultinomialQMC([0.3, 0.7], 64, engine=engine_class(1, rng=1)).random()
    assert counts[0, 0] == np.sum(points < 0.3)
    inversion = sampling.FastGeneratorInversion(stats.norm())
    samples = inversion.qrvs(64, qmc_engine=engine_class(1, rng=1))
    np.testing.assert_allclose(special.ndtr(samples), points, atol=1e-9)


@pytest.mark.parametrize("engine_class", ENGINE_CLASSES)
def test_distribution_sample_is_stratified(engine_class):
    engine = engine_class(1, rng=1)
    first, second = (stats.Normal().sample((64, 2), rng=engine) for _ in range(2))
    assert len(np.unique([first, second])) == 256
    for column in special.ndtr(first).T:
        assert sorted(np.floor(column * 64)) == list(range(64))
    assert_bitwise_equal(stats.Normal().sample((64, 2), rng=engine.reset()), first)


def test_saved_state_includes_replicates():
    engine, restored = qmc.Sobol(1, rng=1), qmc.Sobol(3)
    stats.Normal().sample(4, rng=engine)
    restored.state, unpickled = json.loads(json.dumps(engine.state)), pickle.dumps(engine)
    expected = stats.Normal().sample(4, rng=engine)
    for other in (restored, pickle.loads(unpickled)):
        assert_bitwise_equal(stats.Normal().sample(4, rng=other), expected)


def test_scipy_may_be_imported_after_engine_creation():
    code = """
import sys
from isorand import qmc
engine = qmc.Sobol(1)
assert not isinstance(engine, dict) and "scipy" not in sys.modules
from scipy.stats.qmc import QMCEngine
print(isinstance(engine, QMCEngine))
"""
    assert run_python(code) == "True"


@pytest.mark.parametrize(
    "bounds",
    [
        {"l_bounds": 10},
        {"l_bounds": [-5, 0, 7], "u_bounds": np.array([5, 1000, 8])},
        {"l_bounds": -3, "u_bounds": [0, 1, 2], "endpoint": True},
    ],
)
def test_integers_match_scipy(device, bounds):
    engine = qmc.Sobol(3, scramble=False, xp=torch, device=device.name, dtype="float32")
    expected = stats.qmc.Sobol(3, scramble=False).integers(**bounds, n=64)
    actual = engine.integers(**bounds, n=64)
    assert (actual.device, engine.num_generated) == (engine.device, 64)
    assert_bitwise_equal(actual.cpu().numpy(), expected)


def test_integers_are_exact_at_large_bounds():
    low = 2**62 + 1
    values = qmc.LatinHypercube(2, rng=1).integers(low, u_bounds=low + 50, n=50)
    assert_bitwise_equal(np.sort(values, 0), np.tile(low + np.arange(50)[:, None], 2))
    assert qmc.Halton(2).integers(5, n=0).shape == (0, 2)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"l_bounds": 0}, "enclose 1 to"),
        ({"l_bounds": -(2**63), "u_bounds": 5}, "enclose 1 to"),
        ({"l_bounds": 2.5}, "l_bounds must be an integer"),
        ({"l_bounds": 0, "u_bounds": [1, 2, 3]}, "u_bounds .* length d=2"),
    ],
)
def test_invalid_bounds_leave_index_unchanged(bounds, message):
    engine = qmc.Sobol(2)
    with pytest.raises((TypeError, ValueError), match=message):
        engine.integers(**bounds)
    assert engine.num_generated == 0
