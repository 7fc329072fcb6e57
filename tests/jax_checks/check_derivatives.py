"""Forward- and reverse-mode derivatives, against closed forms, differences and PyTorch's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.jax_generators import SEED, create_reference_rng, create_rng
from helpers.sampler_cases import CASES
from helpers.user_samplers import sample_shifted_gamma
from scipy import stats

import isorand
from isorand._core.derivatives.registry import DERIVATIVES

KEY = jax.random.key(SEED)
MATRIX = np.array([[2.0, 1.0, 0.3], [1.0, 5.0, 1.0], [0.3, 1.0, 4.0]])  # pivoting reorders it


def test_normal_has_closed_form_derivatives():
    def draw_samples(loc, scale):
        return create_rng(KEY).normal(loc, scale, size=(4, 3))

    normals, loc = create_reference_rng().normal(size=(4, 3)), jnp.zeros(3)
    assert_bitwise_equal(jax.jit(jax.jacfwd(draw_samples, 1))(loc, 2.0), normals)
    assert_bitwise_equal(jax.jit(jax.jacrev(draw_samples, 1))(loc, 2.0), normals)
    gradients = jax.grad(lambda *x: jax.checkpoint(draw_samples)(*x).sum(), (0, 1))(loc, 2.0)
    assert gradients[0].tolist() == [4, 4, 4]
    np.testing.assert_allclose(gradients[1], normals.sum(), rtol=1e-5)
    second = jax.jit(jax.hessian(lambda scale: (draw_samples(loc, scale) ** 2).sum()))(2.0)
    np.testing.assert_allclose(second, 2 * (normals**2).sum(), rtol=1e-5)


def test_python_numbers_as_primals_and_tangents():
    normals = create_reference_rng().normal(size=3)
    _, tangents = jax.jvp(lambda scale: create_rng().normal(0.0, scale, 3), (0.1,), (2.0,))
    assert_bitwise_equal(tangents, 2 * normals)
    assert np.isnan(jax.grad(lambda scale: create_rng().normal(0.0, scale, 3).sum())(-1.0))


def test_gamma_derivative_keeps_cdf_constant_in_scan_and_vmap():
    def draw_samples(shape, key):
        return create_rng(key).standard_gamma(shape)

    def sum_draws(shapes, keys):
        return jax.lax.map(lambda pair: draw_samples(*pair), (shapes, keys)).sum()

    shapes, keys = np.float32([0.3, 2.5, 40]), jax.random.split(KEY, 3)
    samples, derivatives = jax.jit(jax.vmap(jax.value_and_grad(draw_samples)))(shapes, keys)
    assert_bitwise_equal(jax.jit(jax.grad(sum_draws))(shapes, keys), derivatives)
    shapes = shapes.astype(float)
    quantiles = stats.gamma.cdf(np.asarray(samples, float), shapes)
    high, low = (stats.gamma.ppf(quantiles, shapes + step) for step in (1e-6, -1e-6))
    np.testing.assert_allclose(derivatives, (high - low) / 2e-6, rtol=1e-4)


def test_gradient_of_vmap_sums_over_keys():
    def sum_draws(scale, keys):
        return jax.vmap(lambda key: create_rng(key).normal(0.0, scale))(keys).sum()

    keys = jax.random.split(KEY, 3)
    expected = sum(create_reference_rng(key).normal() for key in keys)
    np.testing.assert_allclose(jax.jit(jax.grad(sum_draws))(2.0, keys), expected, rtol=1e-5)


def test_covariance_derivatives_match_differences():
    def draw_samples(rng, cov):
        return rng.multivariate_normal([1, 2, 3], cov, size=5, shard=np.s_[1::2])

    direction = np.array([[1.0, 0.5, -1], [0.5, 0, 2], [-1, 2, 1]])
    high, low = (
        draw_samples(create_reference_rng(dtype="float64"), MATRIX + step * direction)
        for step in (1e-6, -1e-6)
    )
    with jax.enable_x64(True):
        for differentiate in (jax.jacfwd, jax.jacrev):
            jacobian = jax.jit(differentiate(lambda cov: draw_samples(create_rng(), cov)))(MATRIX)
            actual = np.tensordot(jacobian, direction)
            np.testing.assert_allclose(actual, (high - low) / 2e-6, rtol=1e-6, atol=1e-8)


def test_dirichlet_derivatives_follow_from_gammas():
    def normalize_gammas(alpha):
        gammas = create_rng().standard_gamma(alpha, size=(2, 3))
        return gammas / gammas.sum(-1, keepdims=True)

    alpha = np.float32([1.5, 2, 7])
    expected = jax.jit(jax.jacfwd(normalize_gammas))(alpha)
    for differentiate in (jax.jacfwd, jax.jacrev):
        actual = jax.jit(differentiate(lambda alpha: create_rng().dirichlet(alpha, 2)))(alpha)
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_missing_derivatives_raise():
    for draw, order, error_type, message in [
        (lambda x: create_rng().poisson(x, dtype="float32"), 1, ValueError, r"stop_gradient\(lam"),
        (lambda x: create_rng().draw_samples(sample_shifted_gamma, x), 1, ValueError, "shape is"),
        (lambda x: create_rng().draw_tokens([x, 1.0])[1], 1, ValueError, "logits is being"),
        (lambda x: create_rng().standard_gamma(x), 2, NotImplementedError, "second derivative"),
    ]:
        with pytest.raises(error_type, match=message):
            jax.eval_shape(jax.grad(jax.grad(draw)) if order == 2 else jax.grad(draw), 2.0)


def test_integer_samples_are_constants():
    def select_logit(logits):
        return logits[create_rng().categorical(logits=logits)]

    assert jax.grad(select_logit)(jnp.array([-99.0, 0, -99])).tolist() == [0, 1, 0]


def compute_both_gradients(draw, parameters, dtype):
    """Return JAX's gradients of a weighted sum of samples, and then PyTorch's."""
    torch = pytest.importorskip("torch")
    parameters = [np.array(x, dtype) for x in parameters]
    tensors = [torch.tensor(x, requires_grad=True) for x in parameters]
    samples = draw(isorand.default_rng(SEED, xp=torch, dtype=dtype, device="cpu"), *tensors)
    weights = create_reference_rng(dtype=dtype).normal(size=samples.shape)
    expected = torch.autograd.grad(samples, tensors, torch.tensor(weights))

    @jax.jit
    def compute_gradients(*parameters):
        return jax.vjp(lambda *x: draw(create_rng(dtype=dtype), *x), *parameters)[1](weights)

    with jax.enable_x64(True):
        return zip(compute_gradients(*parameters), expected, strict=True)


@pytest.mark.deep
@pytest.mark.parametrize("method", DERIVATIVES)
def test_elementwise_gradients_have_bits_of_pytorch(method):
    values = [
        case.parameters for case in CASES if case.method == method and case.dtype == "float32"
    ]
    parameters = np.repeat(np.array(values, float).T, 20, axis=1)
    pairs = compute_both_gradients(lambda rng, *x: getattr(rng, method)(*x), parameters, "float32")
    for actual, expected in pairs:
        assert_bitwise_equal(actual, expected)


@pytest.mark.deep
@pytest.mark.parametrize(
    ("draw", "parameters"),
    [
        (lambda rng, alpha: rng.dirichlet(alpha, 50), [[1e-3, 0.5, 9]]),
        (lambda rng, *x: rng.multivariate_normal(*x, (4, 2)), [[1, 2, 3], [MATRIX, MATRIX * 2]]),
        (lambda rng, x: rng.multivariate_normal([1, 2, 3], factor=x, size=4), [MATRIX[:, :2]]),
        (lambda rng, *x: rng.wishart(*x, 4), [5.5, MATRIX]),
    ],
    ids=["dirichlet", "cov", "factor", "wishart"],
)
def test_compound_gradients_match_pytorch(draw, parameters):
    for actual, expected in compute_both_gradients(draw, parameters, "float64"):
        np.testing.assert_allclose(actual, expected, rtol=1e-9)
