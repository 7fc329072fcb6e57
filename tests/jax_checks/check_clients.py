"""Keys from Flax and NumPyro, inside those libraries' own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.jax_generators import create_reference_rng, create_rng
from numpyro import distributions
from numpyro.infer import SVI, Predictive, Trace_ELBO


class Gamma(distributions.Gamma):
    def sample(self, key, sample_shape=()):
        size = sample_shape + self.batch_shape
        return create_rng(key).gamma(self.concentration, 1 / self.rate, size=size)


def test_numpyro_predictive_passes_its_keys():
    def run_model():
        key = numpyro.deterministic("key", numpyro.prng_key())
        numpyro.sample("rate", Gamma(2.0, 4.0), rng_key=key)

    samples = Predictive(run_model, num_samples=5, parallel=True)(jax.random.PRNGKey(0))
    expected = create_reference_rng(samples["key"]).gamma(2.0, 0.25, size=5)
    assert_bitwise_equal(samples["rate"], expected)
    assert len(set(expected)) == 5


def test_numpyro_svi_finds_conjugate_posterior():
    counts = np.array([3, 5, 4, 6])

    def run_model():
        rate = numpyro.sample("rate", distributions.Gamma(2.0, 1.0))
        numpyro.sample("counts", distributions.Poisson(rate), obs=counts)

    def run_guide():
        shape, rate = jnp.exp(numpyro.param("logs", jnp.ones(2)))
        numpyro.sample("rate", Gamma(shape, rate))

    optimizer = numpyro.optim.Adam(lambda step: 0.1 / (1 + step / 200))
    inference = SVI(run_model, run_guide, optimizer, Trace_ELBO(num_particles=64))
    result = inference.run(jax.random.key(0), 2000, progress_bar=False)
    np.testing.assert_allclose(np.exp(result.params["logs"]), [2 + counts.sum(), 5], rtol=0.1)


def test_flax_linen_initialises_and_drops_out():
    linen = pytest.importorskip("flax.linen")

    def initialize_weights(key, shape):
        return create_rng(key).normal(size=shape)

    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            weights, key = self.param("weights", initialize_weights, (8,)), self.make_rng("dropout")
            return x + weights * create_rng(key).bernoulli(0.5, size=8), key

    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True, "dropout": True}}
    model = linen.scan(linen.remat(Layer), length=3, **axes)()
    rngs, x = {"params": jax.random.key(0), "dropout": jax.random.key(1)}, jnp.zeros(8)
    variables = jax.jit(model.init)(rngs, x, None)
    assert len(np.unique(variables["params"]["weights"])) == 24

    def compute_loss(variables):
        y, keys = model.apply(variables, x, None, rngs=rngs)
        return y.sum(), keys

    gradients, keys = jax.jit(jax.grad(compute_loss, has_aux=True))(variables)
    masks = create_reference_rng(keys).bernoulli(0.5, size=(3, 8))
    assert gradients["params"]["weights"].tolist() == masks.tolist()


def test_flax_nnx_streams_advance_under_jit():
    nnx = pytest.importorskip("flax.nnx")
    draw = nnx.jit(lambda rngs: create_rng(rngs.noise()).normal(size=8))
    rngs, reference_rngs = nnx.Rngs(noise=3), nnx.Rngs(noise=3)
    for _ in range(2):
        assert_bitwise_equal(
            draw(rngs), create_reference_rng(reference_rngs.noise()).normal(size=8)
        )
