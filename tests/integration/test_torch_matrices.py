"""`factor=` and batches of matrices under PyTorch's autograd, vmap and tracing."""

import re

import pytest
import torch
from helpers.gradient_cases import create_torch_rng


def create_normals(device, seed, *shape):
    return create_torch_rng(device, seed, "float64").standard_normal(shape)


def create_covariances(device, *shape):
    roots = create_normals(device, 1, *shape, 2 * shape[-1])
    return roots @ roots.mT


def draw_vectors(device, name, matrices, **options):
    mean = torch.zeros(matrices.shape[-2], dtype=torch.float64, device=device.name)
    rng = create_torch_rng(device, dtype="float64")
    return rng.multivariate_normal(mean, **{name: matrices}, **options)


def test_factor_gradient_matches_matmul(device):
    factor, size = create_normals(device, 1, 2, 1, 4, 3).requires_grad_(), (70, 2, 3)
    expected = (factor @ create_normals(device, 0, *size, 3, 1))[..., 0]
    for shard in (None, (slice(1, None, 2),)):
        actual = draw_vectors(device, "factor", factor, size=size, shard=shard)
        losses = actual.sin().sum(), expected[shard or ...].sin().sum()
        gradients = [torch.autograd.grad(x, factor, retain_graph=True) for x in losses]
        torch.testing.assert_close(*gradients, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("length", [3, 150, pytest.param(270, marks=pytest.mark.deep)])
def test_batched_covariance_gradient_matches_finite_differences(device, length):
    cov, direction = (
        create_covariances(device, 2, length),
        create_normals(device, 2, 2, length, length),
    )
    direction = direction + direction.mT

    def compute_loss(x):
        return (draw_vectors(device, "cov", x, size=(5, 2)) / length).sin().sum()

    (gradient,) = torch.autograd.grad(compute_loss(cov.requires_grad_()), cov)
    losses = [compute_loss(cov.detach() + step * direction) for step in (1e-6, -1e-6)]
    expected = (losses[0] - losses[1]) / 2e-6
    torch.testing.assert_close((gradient * direction).sum(), expected, rtol=1e-5, atol=0)


@pytest.mark.deep
def test_batched_wishart_gradients_equal_those_of_shards(device):
    scale = create_covariances(device, 2, 3).requires_grad_()
    df = torch.tensor(4.5, dtype=torch.float64, requires_grad=True)

    def compute_loss(matrices, shard=None):
        rng = create_torch_rng(device, dtype="float64")
        return rng.wishart(df, matrices, (5, 2), shard=shard).sin().sum()

    losses = compute_loss(scale), sum(compute_loss(scale[i], (..., i)) for i in range(2))
    torch.testing.assert_close(*(torch.autograd.grad(x, (df, scale)) for x in losses))


def test_singular_error_names_batch_index(device):
    cov = create_covariances(device, 3, 3)
    cov[1] = 1
    with pytest.raises(ValueError, match=re.escape("cov[1] is singular")):
        draw_vectors(device, "cov", cov.requires_grad_()).sum().backward()
    draw_vectors(device, "cov", cov, check=False).sum().backward()
    assert cov.grad.isnan().sum((1, 2)).tolist() == [0, 9, 0]


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("name", ["cov", "factor"])
def test_vmap_of_gradient_equals_loop(device, name, randomness):
    matrices = create_covariances(device, 4, 2, 3)[..., : 3 if name == "cov" else 2]
    rng, mean = create_torch_rng(device, dtype="float64"), matrices.new_zeros(3)

    def compute_loss(x):
        samples = rng.multivariate_normal(mean, size=(5, 2), **{name: x})
        return samples.sin().sum(), samples

    compute_gradient = torch.func.grad(compute_loss, has_aux=True)
    actual = torch.vmap(compute_gradient, randomness=randomness)(matrices)
    final_offset, rng.offset, rows = rng.offset, 0, []
    for matrix in matrices:
        rng.offset *= randomness == "different"
        leaf = matrix.clone().requires_grad_()
        loss, samples = compute_loss(leaf)
        rows.append((*torch.autograd.grad(loss, leaf), samples.detach()))
    assert rng.offset == final_offset
    expected = [torch.stack(x) for x in zip(*rows, strict=True)]
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)


def test_traced_draws_infer_batch_shape(device):
    rng, reference = (create_torch_rng(device, dtype="float64") for _ in range(2))
    scale = create_covariances(device, 4, 3)

    def draw_samples(generator, x):
        return generator.multivariate_normal(x[0, 0], factor=x[..., :2]), generator.wishart(4.0, x)

    compiled = torch.compile(draw_samples, fullgraph=True, backend="eager")
    expected = draw_samples(reference, scale)
    torch.testing.assert_close(compiled(rng, scale), expected, rtol=0, atol=0)
    assert rng.offset == reference.offset
