"""`isorand.torch.init.orthogonal_`, compared with Gram-Schmidt and with the Haar distribution."""

import numpy as np
import pytest
import torch
from helpers.arrays import assert_bitwise_equal
from helpers.statistical_assertions import SIGNIFICANCE_LEVEL
from scipy import stats
from torch._subclasses.fake_tensor import FakeTensorMode

import isorand
from isorand.torch.init import orthogonal_


def compute_gram_schmidt(normals):
    matrix = normals.reshape(len(normals), -1).astype(np.longdouble)
    vectors = matrix if matrix.shape[0] < matrix.shape[1] else matrix.T
    for index, vector in enumerate(vectors):
        vector /= np.sqrt(vector @ vector)
        vectors[index + 1 :] -= np.outer(vectors[index + 1 :] @ vector, vector)
    return torch.from_numpy(matrix.astype(np.float64).reshape(normals.shape))


@pytest.mark.parametrize("shape", [(1, 1), (40, 40), (70, 9), (9, 70), (16, 3, 3, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_values_match_gram_schmidt(device, shape, dtype):
    rng, tensor = isorand.default_rng(3), torch.empty(shape, dtype=dtype, device=device.name)
    assert orthogonal_(tensor, 1.5, rng) is tensor
    assert rng.offset == tensor.numel()
    expected = 1.5 * compute_gram_schmidt(isorand.default_rng(3).standard_normal(shape))
    if dtype == torch.float64:
        torch.testing.assert_close(tensor.cpu(), expected, rtol=0, atol=1e-12)
    else:  # no element of these matrices is near a rounding boundary
        assert_bitwise_equal(tensor, expected.float().to(dtype))


def test_corner_element_has_haar_distribution():
    """Each element of a uniformly random 3 by 3 orthogonal matrix is uniform on (-1, 1)."""
    rng = isorand.default_rng(0)
    corners = [orthogonal_(torch.empty(3, 3), generator=rng)[0, 0].item() for _ in range(1000)]
    assert stats.kstest(corners, stats.uniform(-1, 2).cdf).pvalue > SIGNIFICANCE_LEVEL


def test_strided_parameter_follows_manual_seed_and_increments_version(device):
    weight = torch.nn.Parameter(torch.zeros(4, 2, 6, device=device.name).permute(2, 1, 0))
    loss = weight.square().sum()
    torch.manual_seed(0)
    assert orthogonal_(weight) is weight
    torch.manual_seed(0)
    assert_bitwise_equal(weight, orthogonal_(torch.empty(weight.shape)))
    assert not weight.cpu().equal(orthogonal_(torch.empty(weight.shape)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_without_elements_or_storage_only_advance_offset():
    rng = isorand.default_rng(0)
    for tensor in (torch.empty(0, 3), torch.empty(3, 0), torch.empty(5, 4, device="meta")):
        assert orthogonal_(tensor, generator=rng) is tensor
    with FakeTensorMode():
        orthogonal_(torch.empty(2, 3), generator=rng)
    assert rng.offset == 26
