"""Draws whose parameters require grad: autograd's contract, layouts, errors and other devices."""

import runpy

import numpy as np
import pytest
import torch
from helpers.gradient_cases import create_torch_rng
from helpers.ptx import assemble_kernel
from scipy import stats
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import isorand
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.integrations.torch.gradients import compute_parameter_gradients
from isorand._core.operations.gradients import DIFFERENTIABLE_PARAMETERS
from isorand._core.operations.registry import OPERATIONS
from isorand.debug import clear_plan_cache

DIFFERENTIABLE_METHODS = sorted({method for method, _ in DIFFERENTIABLE_PARAMETERS})
MATRIX = [[2, 1.2, 0.1], [1.2, 1, 0.3], [0.1, 0.3, 3]]  # its pivots are 0, 2, 1
VECTORS = {"alpha": [0.05, 2, 30], "mean": [1, -2, 0.5]}
ORDERED_VALUES = {"low": -1, "high": 2, "left": -1, "mode": 0.5, "right": 3}


QUICK_CASES = {("dirichlet", "float32"), ("multivariate_normal", "float32")}


def create_leaf(device, values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device.name, requires_grad=True)


def create_parameters(device_name, method, dtype):
    """Return valid parameters that mix the regimes of the method's derivative."""
    options = {"dtype": dtype, "device": device_name, "requires_grad": True}
    parameters = {}
    for name, parameter in OPERATIONS[method].parameters.items():
        if name == "factor":  # it excludes `cov`
            continue
        if parameter.is_scalar:
            parameters[name] = torch.tensor(4.5, dtype=dtype, requires_grad=True)
        elif parameter.core_ndim:
            parameters[name] = torch.tensor(
                MATRIX if parameter.core_ndim == 2 else VECTORS[name], **options
            )
        elif name in ORDERED_VALUES:
            parameters[name] = torch.full((3,), ORDERED_VALUES[name], **options)
        elif parameter.is_numeric:
            parameters[name] = torch.tensor([0.05, 2, 30], **options)
    return parameters


def compute_all_gradients(device_name, method, dtype):
    rng = isorand.default_rng(3, xp=torch, device=device_name, dtype=dtype)
    parameters = create_parameters(device_name, method, dtype)
    samples = getattr(rng, method)(**parameters, size=(1501, 3))
    grad_output = rng.standard_normal(samples.shape)
    return [x.cpu() for x in torch.autograd.grad(samples, list(parameters.values()), grad_output)]


def test_continuous_parameters_have_derivatives():
    continuous = {k: x for k, x in DISTRIBUTIONS.items() if x.default_dtype is None}
    expected = {(name, parameter) for name, x in continuous.items() for parameter in x.parameters}
    assert expected and expected <= DIFFERENTIABLE_PARAMETERS


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", DIFFERENTIABLE_METHODS)
def test_gradients_have_the_same_bits_on_cpu_and_gpu(method, dtype):
    actual, expected = (compute_all_gradients(x, method, dtype) for x in ("cuda", "cpu"))
    for gpu_gradient, cpu_gradient in zip(actual, expected, strict=True):
        assert gpu_gradient.numpy().tobytes() == cpu_gradient.numpy().tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [48, 49, 5000])
def test_long_dirichlet_gradient_has_the_same_bits_on_cpu_and_gpu(length):
    gradients = []
    for device_name in ("cpu", "cuda"):
        rng = isorand.default_rng(0, xp=torch, device=device_name, dtype="float32")
        alpha = rng.lognormal(-5, 3, (37, length)).requires_grad_()
        gradients += torch.autograd.grad(rng.dirichlet(alpha), alpha, rng.normal(size=alpha.shape))
    assert torch.equal(gradients[0], gradients[1].cpu())


@pytest.mark.parametrize("method", ["normal", "dirichlet", "multivariate_normal"])
def test_samples_and_offset_do_not_depend_on_requires_grad(device, method):
    parameters = create_parameters(device.name, method, torch.float32)
    rng, reference = create_torch_rng(device), create_torch_rng(device)
    detached = {name: x.detach() for name, x in parameters.items()}
    for _ in range(3):  # later calls would be native ones
        samples = getattr(rng, method)(**parameters, size=(5, 3))
        assert samples.requires_grad
        assert torch.equal(samples, getattr(reference, method)(**detached, size=(5, 3)))
    assert rng.offset == reference.offset


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((), ()),
        ((), (40_000,)),
        ((1, 1), (1, 1)),
        ((37,), (1100, 37)),
        ((37, 1), (37, 1100)),
        ((3, 1, 5, 1), (2, 3, 34, 5, 70)),
        ((3,), (0, 3)),
    ],
)
def test_broadcast_axes_are_summed(device, shape, size):
    loc, scale = (create_leaf(device, np.ones(shape), torch.float64) for _ in range(2))
    samples = create_torch_rng(device, dtype="float64").normal(loc, scale, size)
    noise = create_torch_rng(device, dtype="float64").standard_normal(size)
    grad_output = create_torch_rng(device, 1, "float64").standard_normal(size[::-1])
    grad_output = grad_output.permute(*reversed(range(len(size)))) if size else grad_output
    actual = torch.autograd.grad(samples, (loc, scale), grad_output)
    expected = [x.sum_to_size(shape) for x in (grad_output, grad_output * noise)]
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-11)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gradient_is_rounded_from_float32(device, dtype):
    gradients = []
    for sample_dtype in (dtype, torch.float32):
        shape = create_leaf(device, [0.03125, 1, 2.5] * 100, sample_dtype)
        samples = create_torch_rng(device).standard_gamma(shape, dtype=sample_dtype)
        gradients += torch.autograd.grad(samples, shape, torch.ones_like(samples))
    assert torch.equal(gradients[0], gradients[1].to(dtype))


@pytest.mark.deep
@pytest.mark.parametrize("method", ["dirichlet", "multivariate_normal", "wishart"])
def test_half_precision_vector_gradients_are_close_to_float32(device, method):
    gradients = []
    for dtype in (torch.bfloat16, torch.float32):
        parameters = create_parameters(device.name, method, torch.bfloat16)
        leaves = [x.detach().to(dtype).requires_grad_() for x in parameters.values()]
        samples = getattr(create_torch_rng(device), method)(*leaves, size=50, dtype=dtype)
        gradients.append([x.float() for x in torch.autograd.grad(samples[..., 0].sum(), leaves)])
    torch.testing.assert_close(*gradients, rtol=0.01, atol=1e-4)


def test_other_parameters_may_be_lists_and_cpu_scalars(device):
    scale, locs = torch.tensor(2.0, requires_grad=True), [1.0, 2.0, 3.0]
    samples = create_torch_rng(device).lognormal(locs, scale)
    locs[0] = 100.0
    samples.sum().backward()
    noise = create_torch_rng(device).standard_normal(3)
    torch.testing.assert_close(scale.grad, (samples * noise).sum().cpu())


@pytest.mark.parametrize(
    "method", [pytest.param("normal", marks=pytest.mark.deep), "multivariate_normal"]
)
def test_gradients_of_shards_sum_to_the_whole(device, method):
    parameters = create_parameters(device.name, method, torch.float64)
    size, gradients = (4, 6, 3) if method == "normal" else (4, 6), []
    for shard in (None, np.s_[0], np.s_[1:, ::-2], np.s_[1:, :5:2]):
        draw = getattr(create_torch_rng(device, dtype="float64"), method)
        loss = draw(**parameters, size=size, shard=shard).sin().sum()
        gradients.append(torch.autograd.grad(loss, list(parameters.values())))
    torch.testing.assert_close([sum(x) for x in zip(*gradients[1:], strict=True)], gradients[0])


def test_batched_streams_have_each_row_s_gradient(device):
    rng = create_torch_rng(device, 2**64 - 1, "float64")
    rows = rng.fold_in(torch.tensor([7, 9], device=device.name))
    rows.offset = 2**63 + 5
    scale = create_leaf(device, np.ones((2, 3)), torch.float64)
    samples = rows.normal(0, scale)
    torch.testing.assert_close(torch.autograd.grad(samples.sum(), scale)[0], samples.detach())


def test_multivariate_normal_passes_gradcheck(device):
    def draw_samples(mean, root):
        return (
            create_torch_rng(device, dtype="float64")
            .multivariate_normal(mean, root + root.T, (150, 2))
            .sin()
            .sum(0)
        )

    mean, root = (create_leaf(device, x, torch.float64) for x in (np.eye(2, 3), MATRIX))
    assert torch.autograd.gradcheck(draw_samples, (mean, root), check_batched_grad=False)


@pytest.mark.parametrize("size", [3, *(pytest.param(x, marks=pytest.mark.deep) for x in (1, 19))])
def test_wishart_gradient_matches_finite_differences(device, size):
    def draw_samples(root):
        scale = root @ root.T + torch.eye(size, device=device.name)
        return create_torch_rng(device).wishart(size + 1, scale, 3)

    root = create_torch_rng(device, 1, "float64").normal(0, 0.3, (size, size)).requires_grad_()
    options = {"eps": 1e-4, "atol": 0.02, "rtol": 0.02, "fast_mode": True}
    assert torch.autograd.gradcheck(
        lambda x: draw_samples(x).double(), root, check_batched_grad=False, **options
    )


def test_singular_covariance_has_no_gradient(device):
    mean, cov = create_leaf(device, [0, 0]), create_leaf(device, np.ones((2, 2)))
    loss = create_torch_rng(device).multivariate_normal(mean, cov.detach(), 5).sum()
    assert torch.autograd.grad(loss, mean)[0].tolist() == [5, 5]
    loss = create_torch_rng(device).multivariate_normal(mean, cov, 5).sum()
    with pytest.raises(ValueError, match="cov is singular"):
        loss.backward()
    create_torch_rng(device).multivariate_normal(mean, cov, 5, check=False).sum().backward()
    assert cov.grad.isnan().any()


def test_invalid_parameter_raises_or_gives_nan(device):
    rng, shape = create_torch_rng(device), create_leaf(device, [1, -1, np.nan])
    with pytest.raises(ValueError, match="shape must be at least 0"):
        rng.standard_gamma(shape)
    assert rng.offset == 0
    rng.standard_gamma(shape, check=False).backward(torch.ones_like(shape))
    assert shape.grad.isnan().tolist() == [False, True, True]


def test_zero_grad_output_masks_an_overflowed_sample(device):
    mean = create_leaf(device, [0, 1000])
    samples = create_torch_rng(device).lognormal(mean, torch.ones_like(mean))
    samples.backward(samples.new_tensor([1, 0]))
    assert samples[1].isinf() and mean.grad.tolist() == [samples[0].item(), 0]


def test_second_derivative_of_linear_method(device):
    def draw_samples(loc, scale):
        return create_torch_rng(device, dtype="float64").normal(loc, scale, (4, 3)).sin()

    parameters = (
        create_leaf(device, [1, 2, 3], torch.float64),
        torch.tensor(2.0, dtype=torch.float64, requires_grad=True),
    )
    assert torch.autograd.gradgradcheck(draw_samples, parameters)


def test_other_second_derivatives_raise(device):
    shape = create_leaf(device, [1, 2])
    samples = create_torch_rng(device).standard_gamma(shape)
    (gradient,) = torch.autograd.grad(samples, shape, torch.ones_like(shape), create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative of standard_gamma"):
        (gradient + shape).sum().backward()


def test_nested_func_grad_is_correct_or_raises(device):
    def compute_loss(method, x):
        return getattr(create_torch_rng(device), method)(x, size=4).square().sum()

    x = torch.tensor(2.0, device=device.name)
    differentiate_twice = torch.func.grad(torch.func.grad(compute_loss, 1), 1)
    expected = 2 * compute_loss("exponential", x) / x**2
    torch.testing.assert_close(differentiate_twice("exponential", x), expected)
    with pytest.raises(NotImplementedError, match="second derivative of power"):
        differentiate_twice("power", x)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_forward_mode_raises(device, requires_grad):
    loc = torch.ones(3, device=device.name, requires_grad=requires_grad)
    with (
        forward_ad.dual_level(),
        pytest.raises((ValueError, NotImplementedError), match=r"forward.mode"),
    ):
        create_torch_rng(device).normal(forward_ad.make_dual(loc, torch.ones_like(loc)))


def test_in_place_changes_are_detected_or_harmless(device):
    rng, scale = create_torch_rng(device), create_leaf(device, [1, 2])
    samples = rng.normal(0, scale)
    expected = samples.detach() / scale * 3
    torch.testing.assert_close(torch.autograd.grad(samples.mul_(3).sum(), scale)[0], expected)
    with pytest.raises(RuntimeError, match="inplace"):
        rng.standard_gamma(scale).mul_(3).sum().backward()
    samples = rng.normal(0, parameter := scale * 1)
    parameter.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        samples.sum().backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_draw_from_a_child_stream(device, use_reentrant):
    rng, scale = create_torch_rng(device), create_leaf(device, [1, 2])
    samples = checkpoint(lambda x: rng.fold_in(1).normal(0, x), scale, use_reentrant=use_reentrant)
    samples.sum().backward()
    torch.testing.assert_close(scale.grad, samples.detach() / scale)


def test_unsupported_calls_raise_except_under_no_grad(device):
    rng, x = create_torch_rng(device), create_leaf(device, [1, 2])
    out = torch.empty_like(x)
    for call, message in [
        (lambda: rng.poisson(x), "lam requires grad, but this call has no derivative"),
        (lambda: rng.categorical(logits=x), "logits requires grad"),
        (lambda: rng.normal(x, out=out), "loc requires grad, but out="),
        (lambda: device.create_rng().normal(x), "xp=torch"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
        with torch.no_grad():
            call()
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    "method", ["normal", pytest.param("dirichlet", marks=pytest.mark.deep), "multivariate_normal"]
)
def test_backward_pass_can_be_traced_and_batched(device, method):
    parameters = create_parameters(device.name, method, torch.float32)
    rng = create_torch_rng(device, 5)
    samples = getattr(rng, method)(**parameters, size=(5, 3))
    grad_outputs, state = rng.standard_normal((2, *samples.shape)), torch.tensor([5, 0, 0])
    leaves = list(parameters.values())
    expected = [torch.autograd.grad(samples, leaves, x, retain_graph=True) for x in grad_outputs]

    def compute_gradients(grad_output, state, samples, *values):
        arguments = dict(zip(parameters, values, strict=True))
        gradients = compute_parameter_gradients(
            method, state, {"factor": None, **arguments}, samples, grad_output, arguments
        )
        return tuple(gradients.values())

    inputs = state, *(x.detach() for x in (samples, *leaves))
    graph = make_fx(compute_gradients, tracing_mode="fake")(grad_outputs[0], *inputs)
    torch.testing.assert_close(graph(grad_outputs[1], *inputs), expected[1], rtol=0, atol=0)
    stacked = [torch.stack(x) for x in zip(*expected, strict=True)]
    batched = torch.vmap(lambda x: compute_gradients(x, *inputs))(grad_outputs)
    torch.testing.assert_close(batched, stacked, rtol=0, atol=0)
    batched = torch.autograd.grad(samples, leaves, grad_outputs, is_grads_batched=True)
    torch.testing.assert_close(batched, stacked, rtol=0, atol=0)


def test_wishart_df_gradient_matches_implicit_chisquare_gradient(device):
    """The first diagonal element is scale[0, 0] times the chi-square variate at its position."""
    df, scale = torch.tensor(3.0, requires_grad=True), torch.tensor(MATRIX, device=device.name)
    samples = create_torch_rng(device).wishart(df, scale, 50)[:, 0, 0]
    x = samples.detach().double().cpu().numpy() / MATRIX[0][0]
    slopes = (stats.chi2.cdf(x, 3 - 1e-5) - stats.chi2.cdf(x, 3 + 1e-5)) / 2e-5
    expected = MATRIX[0][0] * (slopes / stats.chi2.pdf(x, 3)).sum()
    assert torch.autograd.grad(samples.sum(), df)[0].item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("method", "dtype"),
    [
        pytest.param(
            method, dtype, marks=[] if (method, dtype) in QUICK_CASES else pytest.mark.deep
        )
        for method in DIFFERENTIABLE_METHODS
        for dtype in ("float32", "float64")
    ],
)
def test_gradient_kernels_assemble(method, dtype, tmp_path, monkeypatch):
    """Build the backward pass for a GPU, in place of running it."""
    parameters = create_parameters("cpu", method, getattr(torch, dtype))
    rng = isorand.default_rng(0, xp=torch, dtype=dtype)
    samples, specs = getattr(rng, method)(**parameters, size=(40, 3)), set()

    def record_gpu_kernels(call, *_):
        plan = call.operation.build_plan(call.spec._replace(device=0), call.output)
        specs.update(launch.spec for launch in plan.launches)
        return torch.zeros(call.output.shape, dtype=getattr(torch, call.output.dtype.name)), None

    clear_plan_cache()
    monkeypatch.setattr(NormalizedCall, "execute_plan", record_gpu_kernels)
    samples.backward(torch.ones_like(samples))
    assert specs
    for spec in specs:
        assemble_kernel(spec, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("uses_lists", [False, True])
def test_cuda_graph_replays_forward_and_backward(uses_lists):
    rng, reference = (isorand.default_rng(0, xp=torch, device="cuda") for _ in range(2))
    b = [2] * 300 if uses_lists else 2.0
    if uses_lists:
        rng, reference = rng.fold_in([1, 2, 3, 4]), reference.fold_in([1, 2, 3, 4])
    a = torch.full((300,), 0.7, device="cuda", requires_grad=True)

    def run_step(generator):
        samples = generator.beta(a, b, (4, 300), check=False)
        return samples.detach(), torch.autograd.grad(samples.sum(), a)[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step(rng), run_step(reference)
    with torch.cuda.graph(graph, stream=stream):
        results = run_step(rng)
    for _ in range(3):
        graph.replay()
        torch.testing.assert_close(results, run_step(reference), rtol=0, atol=0)
    torch.testing.assert_close(run_step(rng), run_step(reference), rtol=0, atol=0)


def test_vae_example_learns(device, project_root):
    losses = runpy.run_path(str(project_root / "examples/vae.py"))["train_model"](device.name, 120)
    assert np.mean(losses[-10:]) < 0.62 * losses[0]
