"""`isorand.torch.init`, compared with `torch.nn.init`."""

import subprocess
import sys

import pytest
import torch
from helpers.arrays import assert_bitwise_equal
from helpers.statistical_assertions import SIGNIFICANCE_LEVEL
from scipy import stats

import isorand
from isorand.debug import get_plan_cache_info
from isorand.torch import init

INITIALISER_CALLS = [
    ("uniform_", (-1, 3)),
    ("normal_", (1, 0.02)),
    ("trunc_normal_", (0.5, 2, -1, 4)),
    ("xavier_uniform_", (3,)),
    ("xavier_normal_", ()),
    ("kaiming_uniform_", (5**0.5,)),
    ("kaiming_normal_", (0, "fan_out", "tanh")),
]


@pytest.mark.parametrize(("name", "arguments"), INITIALISER_CALLS)
def test_distribution_matches_pytorch(device, name, arguments):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.empty(60, 200, 3, 3, device=device.name))
    assert getattr(init, name)(weight, *arguments) is weight
    reference = getattr(torch.nn.init, name)(torch.empty(weight.shape), *arguments)
    assert (
        stats.ks_2samp(weight.detach().cpu().ravel(), reference.ravel()).pvalue > SIGNIFICANCE_LEVEL
    )
    torch.manual_seed(0)
    assert_bitwise_equal(weight, getattr(init, name)(torch.empty(weight.shape), *arguments))
    assert not weight.cpu().equal(getattr(init, name)(torch.empty(weight.shape), *arguments))


def test_parameter_fill_hits_native_plan_cache_and_increments_version(device):
    weight = torch.nn.Parameter(torch.empty(99, device=device.name))
    loss = init.normal_(weight).square().sum()
    before = get_plan_cache_info()
    init.normal_(weight, std=0.5)
    assert get_plan_cache_info() == before._replace(native_hits=before.native_hits + 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_meta_tensor_advances_generator():
    rng = isorand.default_rng(1)
    init.kaiming_normal_(torch.empty(5, 4, device="meta"), generator=rng)
    init.xavier_uniform_(torch.empty(0, 0), generator=rng)
    expected = isorand.default_rng(1).normal(size=29, dtype="float32")[20:]
    assert_bitwise_equal(init.normal_(torch.empty(9), generator=rng), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: init.xavier_normal_(x[0]), ValueError, "two axes"),
        (lambda x: init.kaiming_normal_(x, mode="in"), ValueError, "mode must be one of"),
        (lambda x: init.orthogonal_(x[0]), ValueError, "2 or more dimensions"),
        (lambda x: init.orthogonal_(x.long()), TypeError, "tensor of floats"),
        (lambda x: init.orthogonal_(x, gain="2"), TypeError, "gain must be real"),
        (lambda x: init.normal_(x, std=-1), ValueError, "at least 0"),
        (lambda x: init.normal_(x.long()), TypeError, "tensor of floats"),
        (lambda x: init.normal_(x, generator=torch.Generator()), TypeError, "isorand Generator"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda rng, x: rng.normal([x[0], x[1]]),
        lambda rng, x: rng.normal(scale=([1.0], [x[1]])),
        lambda rng, x: rng.poisson(x),
        lambda rng, x: rng.categorical(logits=x),
        lambda rng, x: rng.categorical([1, 2], temperature=x[0]),
        lambda rng, x: rng.choice(2, p=x / 2),
    ],
)
def test_parameter_requiring_grad_is_rejected(call):
    with pytest.raises(ValueError, match="requires grad"):
        call(isorand.default_rng(0, xp=torch), torch.ones(2, requires_grad=True))


@pytest.mark.parametrize(
    ("device_name", "rank_count"), [("cpu", 4), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
def test_sharded_weights_match_unsharded_weights(project_root, tmp_path, device_name, rank_count):
    command = [
        sys.executable,
        project_root / "tests/helpers/dtensor_checks.py",
        tmp_path / "store",
        device_name,
        str(rank_count),
    ]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert process.stdout.split() == ["agreed"] * rank_count
