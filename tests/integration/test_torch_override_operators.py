"""Each operator's contract under `override_random_ops`, against PyTorch's kernels and SciPy."""

import math
import re
from functools import partial

import pytest
import torch
from helpers.torch_random_cases import (
    GATE_COUNTS,
    call_overload,
    create_ramp,
    find_seeded_overloads,
)
from scipy import stats
from torch.nn import functional

from isorand.debug import clear_plan_cache
from isorand.torch import override_random_ops

OVERLOADS = find_seeded_overloads()
FLOAT_DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SAMPLE_COUNT = 20_000
MIN_P_VALUE = 1e-5


def mark_deep(values, quick_count=1):
    """Keep the first `quick_count` values in the default run."""
    deep_values = [pytest.param(x, marks=pytest.mark.deep) for x in values[quick_count:]]
    return [*values[:quick_count], *deep_values]


def run_seeded(function, *arguments, seed=3):
    """Return the result, and the state of the CPU generator afterwards."""
    torch.manual_seed(seed)
    return function(*arguments), torch.get_rng_state()


def count_consumed_states(generator_state, seed=3):
    """Return n if PyTorch's CPU generator has produced 3 n words since it was seeded."""
    generator = torch.Generator().manual_seed(seed)
    for count in range(8):
        if torch.equal(generator.get_state(), generator_state):
            return count
        torch.empty(3, dtype=torch.int64).random_(generator=generator)
    return None


def test_seeded_overload_state_count_and_values(device):
    assert len(OVERLOADS) > 100
    results = {}
    with override_random_ops():
        for name, overload in OVERLOADS.items():
            results[name] = (
                *run_seeded(call_overload, overload, device.name),
                run_seeded(call_overload, overload, "cpu")[0],
                run_seeded(call_overload, overload, device.name, seed=4)[0],
            )
    for name, (actual, generator_state, on_cpu, reseeded) in results.items():
        original, _ = run_seeded(call_overload, OVERLOADS[name], device.name)
        assert count_consumed_states(generator_state) == 1, name
        assert (actual.shape, actual.dtype) == (original.shape, original.dtype), name
        assert actual.device == original.device, name
        assert not torch.equal(actual, original) and not torch.equal(actual, reseeded), name
        # These combine the mask with PyTorch's arithmetic, whose rounding depends on the device.
        is_exact = not re.match("|".join([*GATE_COUNTS, ".*attention", ".*alpha"]), name)
        tolerance = 0 if is_exact else 5e-3
        torch.testing.assert_close(actual.cpu(), on_cpu, rtol=tolerance, atol=tolerance, msg=name)


def fill_samples(method, *parameters):
    return lambda x: getattr(x, method)(*parameters)


CONTINUOUS_CASES = {
    "uniform_": (fill_samples("uniform_", -2, 5), stats.uniform(-2, 7)),
    "normal_": (fill_samples("normal_", 1, 3), stats.norm(1, 3)),
    "normal": (lambda x: torch.normal(x + 1, x + 3), stats.norm(1, 3)),
    "log_normal_": (fill_samples("log_normal_", 1, 0.5), stats.lognorm(0.5, scale=math.e)),
    "exponential_": (fill_samples("exponential_", 4), stats.expon(scale=0.25)),
    "cauchy_": (fill_samples("cauchy_", 1, 2), stats.cauchy(1, 2)),
    "gamma": (lambda x: torch._standard_gamma(x + 0.5), stats.gamma(0.5)),
    "beta": (lambda x: torch.distributions.Beta(x + 2, x + 5).sample(), stats.beta(2, 5)),
    "trunc_normal_": (
        partial(torch.nn.init.trunc_normal_, mean=1, std=2, a=0, b=4),
        stats.truncnorm(-0.5, 1.5, 1, 2),
    ),
    "rrelu": (lambda x: -torch.rrelu(x - 1, 0.25, 0.75, True), stats.uniform(0.25, 0.5)),
}
DISCRETE_CASES = {
    "bernoulli_": (fill_samples("bernoulli_", 0.2), stats.bernoulli(0.2)),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.75), stats.bernoulli(0.75)),
    "geometric_": (fill_samples("geometric_", 0.3), stats.geom(0.3)),
    "random_": (fill_samples("random_", -3, 4), stats.randint(-3, 4)),
    "poisson": (lambda x: torch.poisson(x + 4), stats.poisson(4)),
    "binomial": (lambda x: torch.binomial(x + 10, x + 0.75), stats.binom(10, 0.75)),
    "dropout": (lambda x: functional.dropout(x + 0.75, 0.25), stats.bernoulli(0.75)),
}


@pytest.mark.parametrize("dtype", mark_deep(FLOAT_DTYPES[:2]))
@pytest.mark.parametrize("name", CONTINUOUS_CASES)
def test_continuous_samples_fit_distribution(device, override, name, dtype):
    draw_samples, reference = CONTINUOUS_CASES[name]
    samples = draw_samples(torch.zeros(SAMPLE_COUNT, dtype=dtype, device=device.name))
    assert stats.kstest(samples.cpu(), reference.cdf).pvalue > MIN_P_VALUE


@pytest.mark.parametrize("dtype", mark_deep(FLOAT_DTYPES))
@pytest.mark.parametrize("name", DISCRETE_CASES)
def test_discrete_samples_fit_distribution(device, override, name, dtype):
    draw_samples, reference = DISCRETE_CASES[name]
    samples = draw_samples(torch.zeros(SAMPLE_COUNT, dtype=dtype, device=device.name))
    values, counts = samples.cpu().double().unique(return_counts=True)
    assert reference.pmf(values).sum() > 0.999
    for value, count in zip(values.tolist(), counts.tolist(), strict=True):
        assert stats.binomtest(count, SAMPLE_COUNT, reference.pmf(value)).pvalue > MIN_P_VALUE


def test_complex_samples_have_independent_parts(device, override):
    zeros = torch.zeros(SAMPLE_COUNT, dtype=torch.complex64, device=device.name)
    for samples, reference in (
        (torch.randn_like(zeros), stats.norm(0, math.sqrt(0.5))),
        (torch.normal(zeros + 1j, 2.0) - 1j, stats.norm(0, math.sqrt(2))),
        (torch.rand_like(zeros), stats.uniform()),
    ):
        parts = samples.real.cpu(), samples.imag.cpu()
        assert min(stats.kstest(x, reference.cdf).pvalue for x in parts) > MIN_P_VALUE
        assert stats.pearsonr(*parts).pvalue > MIN_P_VALUE


@pytest.mark.parametrize("replacement", [True, False])
def test_multinomial_pairs_have_exact_probabilities(device, override, replacement):
    weights = torch.tensor([1.0, 0.0, 2.0, 5.0], dtype=torch.float64)
    rows = weights.float().to(device.name).expand(SAMPLE_COUNT, 4)
    first, second = torch.multinomial(rows, 2, replacement).cpu().T
    p = weights / weights.sum()
    joint = p.outer(p) if replacement else (p / (1 - p)).outer(p).fill_diagonal_(0)
    counts, expected = (first * 4 + second).bincount(minlength=16), joint.flatten() * SAMPLE_COUNT
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > MIN_P_VALUE


def test_multinomial_lists_zero_weights_last_in_index_order(device, override):
    weights = torch.tensor([0.0, 0.0, 3.0, 0.0], device=device.name)
    assert torch.multinomial(weights, 4).tolist() == [2, 0, 1, 3]


@pytest.mark.parametrize("dtype", mark_deep(FLOAT_DTYPES))
def test_small_concentrations_have_finite_log_prob(device, override, dtype):
    concentration = torch.full((1000, 3), 1e-3, dtype=dtype, device=device.name)
    for distribution in (
        torch.distributions.Gamma(concentration, torch.ones_like(concentration)),
        torch.distributions.Beta(concentration, concentration),
        torch.distributions.Dirichlet(concentration, validate_args=dtype.itemsize > 2),
    ):
        assert distribution.log_prob(distribution.sample()).isfinite().all(), distribution
    assert torch._standard_gamma(concentration).min() == torch.finfo(dtype).tiny


@pytest.mark.parametrize(
    "dtype",
    mark_deep([torch.uint8, torch.bfloat16, torch.bool, torch.int8, torch.int32, torch.float16], 2),
)
def test_random_has_the_original_default_range(device, dtype):
    def get_range():
        samples = torch.empty(50_000, dtype=dtype, device=device.name).random_().double()
        return samples.min().item(), samples.max().item()

    expected = get_range()
    torch.manual_seed(0)
    with override_random_ops():
        assert get_range() == pytest.approx(expected, abs=2**20 * (dtype is torch.int32))


def test_random_stays_below_an_inexact_bound(device, override):
    with pytest.warns(UserWarning, match="out of bounds"):
        samples = torch.empty(9999, dtype=torch.bfloat16, device=device.name).random_(1001, 1024)
    assert (samples.min().item(), samples.max().item()) == (1004, 1020)
    words = torch.empty(100, dtype=torch.int64, device=device.name).random_(-(2**63), None)
    assert words.min() < -(2**62) and words.max() > 2**62


INVALID_CALLS = [
    lambda x: x.uniform_(2, 1),
    lambda x: x.uniform_(-3e38, 3e38),
    lambda x: x.long().uniform_(),
    lambda x: x.normal_(0, -1),
    lambda x: x.long().normal_(),
    lambda x: x[:1].expand(4).normal_(),
    lambda x: torch.normal(x, -x),
    lambda x: torch.normal(x, x[:3]),
    lambda x: x.log_normal_(0, 0),
    lambda x: x.exponential_(0),
    lambda x: x.cauchy_(0, 0),
    lambda x: x.long().cauchy_(),
    lambda x: x.geometric_(1),
    lambda x: x.bernoulli_(1.5),
    lambda x: torch.bernoulli(x * 2),
    lambda x: torch.bernoulli(x.long()),
    lambda x: x.random_(5, 5),
    lambda x: x.byte().random_(300),
    lambda x: x.half().random_(10**6),
    lambda x: x.to(torch.complex64).random_(),
    lambda x: torch.poisson(-x),
    lambda x: torch.poisson(x.long()),
    lambda x: torch.randperm(300, dtype=torch.uint8, device=x.device),
    lambda x: torch.randperm(3000, dtype=torch.float16, device=x.device),
    lambda x: torch.multinomial(x, 5),
    lambda x: torch.multinomial(x, 0),
    lambda x: torch.multinomial(x * 0, 2),
    lambda x: torch.multinomial(x * 0, 2, True),
    lambda x: torch.multinomial(-x, 1),
    lambda x: torch.multinomial(x / 0, 2),
    lambda x: torch.multinomial(x.long(), 2),
    lambda x: torch.dropout(x, 1.5, True),
    lambda x: torch.dropout(x, -1, False),
]


@pytest.mark.parametrize("index", range(len(INVALID_CALLS)))
def test_invalid_call_raises_the_original_cpu_error(device, index):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        INVALID_CALLS[index](torch.ones(4))
    torch.manual_seed(0)
    with override_random_ops(), pytest.raises(expected.type) as actual:
        INVALID_CALLS[index](torch.ones(4, device=device.name))
    assert str(actual.value) == str(expected.value)


def test_values_do_not_depend_on_strides(device, override):
    x = create_ramp((6, 16), device.name)
    for function in (torch.randn_like, partial(functional.dropout, p=0.5)):
        expected, _ = run_seeded(function, x)
        actual, _ = run_seeded(function, x.T.contiguous().T)
        assert torch.equal(actual, expected) and actual.stride() == (1, 6)


@pytest.mark.parametrize("training", [False, True])
def test_rrelu_output_is_contiguous(device, override, training):
    x = create_ramp((6, 16), device.name, -1, 1).T
    actual, _ = run_seeded(partial(functional.rrelu, training=training), x)
    expected, _ = run_seeded(partial(functional.rrelu, training=training), x.contiguous())
    assert actual.is_contiguous() and torch.equal(actual, expected)
    assert torch.equal(actual < x / 8, x < 0)


def test_empty_and_scalar_tensors_keep_their_shapes(device, override):
    for function in (
        torch.rand_like,
        torch.bernoulli,
        torch.poisson,
        torch._standard_gamma,
        lambda x: torch.normal(x, x),
        lambda x: torch.binomial(x * 4, x),
        lambda x: torch.native_dropout(x, 0.5, True)[0],
        lambda x: torch.dropout(x, 0.5, True),
    ):
        for shape in ((), (0, 3)):
            assert function(torch.full(shape, 0.5, device=device.name)).shape == shape


def test_dropout_routes_share_mask(device, override):
    x = create_ramp((32, 64), device.name)
    keep_mask, _ = run_seeded(lambda: torch.empty_like(x).bernoulli_(0.7).bool())
    routes = [
        lambda: functional.dropout(x, 0.3),
        lambda: functional.dropout(x.clone(), 0.3, inplace=True),
        lambda: functional.dropout2d(x[..., None, None], 0.3).view_as(x),
        lambda: torch.native_dropout(x, 0.3, True)[0],
        lambda: x * torch.native_dropout(x, 0.3, True)[1] / 0.7,
        lambda: torch.func.vjp(partial(functional.dropout, p=0.3), x)[0],
    ]
    if x.is_cuda:
        routes.append(lambda: torch._fused_dropout(x, 0.7)[0])
    for route in routes:
        torch.testing.assert_close(run_seeded(route)[0], x * keep_mask / 0.7)
    assert functional.dropout(x, 0.3, training=False) is x
    assert not functional.dropout(x, 1.0).any()


@pytest.mark.parametrize(
    "function",
    [
        partial(functional.dropout, p=0.5),
        lambda x: torch.native_dropout(x, 0.5, True)[0],
        lambda x: functional.dropout1d(x * 1, 0.5, inplace=True),
        lambda x: functional.rrelu(x - 0.5, training=True),
        lambda x: functional.rrelu(x - 0.5, training=True, inplace=True),
        lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ],
)
def test_gradient_matches_finite_differences(device, override, function):
    x = create_ramp((2, 4), device.name).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: run_seeded(function, x)[0], x)
    assert torch.autograd.gradgradcheck(lambda x: run_seeded(function, x)[0], x)


def test_rrelu_backward_after_plan_cache_miss(device, override):
    x = create_ramp((2, 4), device.name).requires_grad_()
    clear_plan_cache()
    samples = functional.rrelu(x - 2, training=True)
    samples.sum().backward()
    torch.testing.assert_close(x.grad * (x - 2), samples)


def test_in_place_sampler_is_tracked_by_autograd(device, override):
    weight = torch.nn.Parameter(torch.ones(4, device=device.name))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        weight.normal_()
    for initialize in (torch.nn.init.normal_, torch.nn.init.trunc_normal_):
        loss = weight.square().sum()
        initialize(weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    concentration = torch.full((SAMPLE_COUNT,), 2.0, device=device.name, requires_grad=True)
    torch.distributions.Gamma(concentration, 1.0).rsample().sum().backward()
    assert concentration.grad.mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_applies_the_dropout_mask_to_its_weights(device, override, is_causal):
    query, value = (create_ramp((2, 2, 16, 8), device.name, low, 1) for low in (-1, 0))
    allowed = torch.ones(16, 16, dtype=torch.bool, device=device.name).tril()
    options = {"is_causal": True} if is_causal else {"attn_mask": allowed}
    attend = partial(functional.scaled_dot_product_attention, scale=0.5, dropout_p=0.4, **options)
    weights = (query @ query.mT * 0.5).masked_fill(~allowed, -math.inf).softmax(-1)
    expected = run_seeded(functional.dropout, weights, 0.4)[0] @ value
    torch.testing.assert_close(run_seeded(attend, query, query, value)[0], expected)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("create_layer", [partial(torch.nn.LSTM, proj_size=3), torch.nn.GRU])
def test_recurrent_layers_match_the_cpu_implementation(device, create_layer, is_packed):
    layer = create_layer(4, 6, 3, batch_first=True, dropout=0.5, bidirectional=True).double()
    x = create_ramp((3, 5, 4), "cpu").double()
    x = torch.nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2], True) if is_packed else x

    def run_layer(x):
        output, hidden = layer(x)
        output = output.data if is_packed else output
        return output, hidden, torch.autograd.grad(output.sum(), layer.weight_ih_l0)

    # The original CPU kernel calls the replaced `dropout` between its layers.
    name = f"aten::{type(layer).__name__.lower()}.{'data' if is_packed else 'input'}"
    original_kernel = torch.library.get_kernel(name, "CPU")
    key_set = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    with override_random_ops():
        with pytest.MonkeyPatch.context() as patch:
            function = partial(original_kernel.call_boxed, key_set)
            patch.setattr(torch._VF, type(layer).__name__.lower(), function, raising=False)
            expected, expected_state = run_seeded(run_layer, x)
        vars(torch._VF).pop(type(layer).__name__.lower(), None)
        layer.to(device.name)
        actual, actual_state = run_seeded(run_layer, x.to(device.name))
    torch.testing.assert_close(actual, expected, check_device=False)
    assert torch.equal(actual_state, expected_state)


def _is_random_operator(info):
    return "wrapper_set_seed" in getattr(getattr(info.op, "__code__", None), "co_names", ())


@pytest.mark.deep
def test_pytorch_operator_database_keeps_its_contract(device):
    """Compare with the original kernels on PyTorch's own sample inputs and error inputs."""
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    def describe_outputs(info, sample):
        x = sample.input.clone() if isinstance(sample.input, torch.Tensor) else sample.input
        result = info.op(x, *sample.args, **sample.kwargs)
        tensors = [x for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x)]
        return [(x.shape, x.dtype, x.device) for x in tensors]

    infos = [x for x in op_db if _is_random_operator(x) and not x.name.startswith("torch.ops")]
    assert len(infos) >= 25
    sample_count = error_count = 0
    for info in infos:
        if "lowrank" in info.name or "pool" in info.name:
            dtypes = {torch.float32}
        else:
            dtypes = info.supported_dtypes(device.name)
        for dtype in sorted(dtypes, key=str):
            samples = list(info.sample_inputs(device.name, dtype))
            expected = [describe_outputs(info, sample) for sample in samples]
            torch.manual_seed(0)
            with override_random_ops():
                actual = [describe_outputs(info, sample) for sample in samples]
            assert actual == expected, (info.name, dtype)
            sample_count += len(samples)
        # On CUDA, some of PyTorch's messages differ from those of its CPU kernels.
        for case in list(info.error_inputs("cpu") if info.error_inputs_func else ()):
            with override_random_ops(), pytest.raises(case.error_type, match=case.error_regex):
                describe_outputs(info, case.sample_input)
            error_count += 1
    print(f"{len(infos)} operators, {sample_count} samples, {error_count} errors")
