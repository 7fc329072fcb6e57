"""Dropout and Gumbel softmax, compared with masks and noise from a CPU generator."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal, to_numpy
from scipy import stats
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import isorand
from isorand._core.integrations.torch.operators import compute_gumbel_logits
from isorand.debug import get_plan_cache_info
from isorand.torch import Dropout, dropout, gumbel_softmax

ROOT_KEY = isorand.default_rng(2**64 - 5)
LAYERS = {
    "dropout": lambda x, **key: dropout(x, 0.4, **key),
    "gumbel_softmax": lambda x, **key: gumbel_softmax(x, 0.7, **key),
}
parametrize_layers = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def create_input(device, *shape, dtype="float32"):
    return isorand.default_rng(1, xp=torch, device=device.name).normal(size=shape, dtype=dtype)


def compute_expected_dropout(x, p, *fold_in_values):
    """Return dropout computed with PyTorch's GPU arithmetic, with every NaN canonicalized."""
    x, compute_dtype = x.detach().cpu(), torch.promote_types(x.dtype, torch.float32)
    keep_mask = ~torch.from_numpy(ROOT_KEY.fold_in(*fold_in_values).bernoulli(p, size=x.shape))
    y = (
        x.to(compute_dtype)
        * keep_mask
        * torch.tensor(1 / (1 - p) if p < 1 else 0, dtype=compute_dtype)
    ).to(x.dtype)
    return y.where(y == y, torch.tensor(np.nan, dtype=y.dtype))


def compute_gradient(y, x):
    return torch.autograd.grad((y * y.detach().roll(1)).sum(), x)[0]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dropout_of_arbitrary_bit_patterns(device, dtype):
    # Random bits cover each 16-bit float several times, and are enough to tie with the threshold.
    itemsize, torch_dtype = np.dtype(dtype.removeprefix("b")).itemsize, getattr(torch, dtype)
    x = torch.from_numpy(isorand.default_rng(0).bits(2 * 500_003 * itemsize)).view(torch_dtype)[
        :500_003
    ]
    x[:99] = torch.tensor([np.inf, -np.inf, -0.0] * 33)
    for p in (0.1, 0.5, 1e-5, 1):
        expected = compute_expected_dropout(x, p, 1)
        for length in (len(x), 256 * 1953, 256):  # full warps use a separate GPU kernel
            y = dropout(x[:length].to(device.name), p, key=ROOT_KEY.fold_in(1))
            assert_bitwise_equal(y, expected[:length])


LAYOUTS = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1:, ::3],
    "unaligned": lambda x: x.ravel()[1:],
    "expanded": lambda x: x[:1].expand(7, -1),
    "channels last": lambda x: x.view(2, 4, 9, 37).to(memory_format=torch.channels_last),
    "channels last, in groups": lambda x: x.view(3, 37, 3, 8).to(memory_format=torch.channels_last),
    "heads": lambda x: x.view(3, 37, 3, 8).transpose(1, 2),
    "negated": lambda x: x._neg_view(),
    "scalar": lambda x: x[3, 3],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dropout_mask_is_independent_of_strides(device, layout):
    x = LAYOUTS[layout](create_input(device, 8, 333, dtype="bfloat16"))
    y = dropout(x, 0.3, key=ROOT_KEY.fold_in(2))
    assert_bitwise_equal(y, compute_expected_dropout(x, 0.3, 2))
    assert y.stride() == torch.empty_like(x).stride()


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((5, 16, 32, 401), (2, 0, 3, 1), "float32"),
        ((99, 7, 7, 128), (0, 3, 1, 2), "bfloat16"),
        ((9, 33_333), (1, 0), "float64"),
        ((2, 300, 16, 64), (0, 2, 1, 3), "float16"),
        ((2, 300, 16, 64), (0, 2, 1, 3), "float32"),
    ],
)
def test_memory_order_traversal_handles_ties_and_tails(device, shape, axes, dtype):
    x, key = create_input(device, *shape, dtype=dtype).permute(axes), ROOT_KEY.fold_in(2)
    assert_bitwise_equal(dropout(x, 0.3, key=key), compute_expected_dropout(x, 0.3, 2))
    expected = compute_gumbel_logits(x.cpu().contiguous(), 0.7, key)
    for logits in (x, x.contiguous()):
        assert_bitwise_equal(compute_gumbel_logits(logits, 0.7, key), expected)


def test_dropout_key_is_not_advanced_and_supports_row_streams(device):
    x, key = create_input(device, 3, 101), ROOT_KEY.fold_in(2)
    assert dropout(x, key=key).equal(dropout(x, key=key))
    assert key.offset == 0
    for ids in ([5, 0, 9], torch.tensor([5, 0, 9], device=device.name)):
        y = dropout(x, key=ROOT_KEY.fold_in(ids))
        assert_bitwise_equal(
            y, torch.stack([compute_expected_dropout(x[i], 0.5, int(ids[i])) for i in range(3)])
        )


@parametrize_layers
def test_default_key_follows_manual_seed_across_devices(device, layer):
    def call_twice(seed, x):
        torch.manual_seed(seed)
        return torch.stack([layer(x), layer(x)]).cpu()

    x = create_input(device, 9, 99)
    y = call_twice(1, x)
    assert not y[0].equal(y[1])
    assert y.equal(call_twice(1, x))
    assert not y.equal(call_twice(2, x))
    torch.testing.assert_close(y, call_twice(1, x.cpu()))


def test_default_key_drop_counts_are_binomial(device):
    torch.manual_seed(0)
    ones = torch.ones(10**5, device=device.name)
    drop_counts = to_numpy(sum(dropout(ones, 0.3) == 0 for _ in range(4)))
    assert (
        stats.chisquare(np.bincount(drop_counts), stats.binom.pmf(range(5), 4, 0.3) * 1e5)[1] > 1e-6
    )


def test_dropout_module_and_identity_cases(device):
    x, module = create_input(device, 99), Dropout(0.3, inplace=True)
    assert_bitwise_equal(module(x, key=ROOT_KEY.fold_in(1)), compute_expected_dropout(x, 0.3, 1))
    initial_state = torch.get_rng_state()
    assert module.eval()(x) is dropout(x, 0) is dropout(x, 1, training=False) is x
    assert torch.get_rng_state().equal(initial_state)


@parametrize_layers
def test_first_and_second_derivatives_in_both_modes(device, layer):
    x = create_input(device, 3, 5, dtype="float64").requires_grad_()

    def apply_with_fixed_key(x):
        return layer(x, key=ROOT_KEY.fold_in(1))

    assert gradcheck(apply_with_fixed_key, x, check_forward_ad=True)
    assert gradgradcheck(apply_with_fixed_key, x, check_fwd_over_rev=True)


def test_backward_recomputes_mask_without_saved_tensors(device):
    x, saved_tensors = torch.ones(999, device=device.name, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, id):
        y = dropout(x, 0.3)
    dropout(x, 0.3)
    y.sum().backward()
    assert x.grad.equal(y)
    assert not saved_tensors
    with forward_ad.dual_level():
        ones = x.detach()
        y, tangent = forward_ad.unpack_dual(dropout(forward_ad.make_dual(ones, ones)))
    assert tangent.equal(y)


@parametrize_layers
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("key", [None, ROOT_KEY.fold_in(3)], ids=["default", "key"])
def test_checkpointing_preserves_gradient(device, layer, use_reentrant, key):
    def run_block(x):
        return layer(layer(x.sin(), key=key).exp(), key=key).square()

    gradients = []
    for run in (run_block, lambda x: checkpoint(run_block, x, use_reentrant=use_reentrant)):
        torch.manual_seed(1)
        x = create_input(device, 9, 33).requires_grad_()
        run(run(x)).sum().backward()
        gradients.append(x.grad)
    assert_bitwise_equal(*gradients)


def assert_native_hits(run_step, hits_per_step):
    """After a first call, `run_step(p)` must stay in native code for any `p`."""
    run_step(0.5)
    before, probabilities = get_plan_cache_info(), (0.1, 0.25, 0.3, 0.7, 1.0)
    for p in probabilities:
        run_step(p)
    expected_hits = before.native_hits + hits_per_step * len(probabilities)
    assert get_plan_cache_info() == before._replace(native_hits=expected_hits)


@pytest.mark.parametrize("layout", ["transposed", "sliced", "unaligned", "heads"])
@pytest.mark.parametrize("key", [None, ROOT_KEY], ids=["default", "key"])
def test_layers_hit_native_plan_cache(device, layout, key):
    x = LAYOUTS[layout](create_input(device, 8, 333, dtype="bfloat16"))
    assert_native_hits(lambda p: dropout(x, p, key=key), 1)
    assert_native_hits(lambda tau: gumbel_softmax(x, tau, key=key), 1)
    x.requires_grad_()
    assert_native_hits(lambda p: dropout(x, p, key=key).sum().backward(), 2)
    assert_native_hits(lambda tau: gumbel_softmax(x, tau, key=key).sum().backward(), 1)


@pytest.mark.parametrize("ids", [7, [5, 0, 9]], ids=["one stream", "row streams"])
def test_native_hits_use_current_probability_and_key(device, ids):
    x = create_input(device, 3, 256).requires_grad_()
    keys = {p: ROOT_KEY.fold_in(ids, int(100 * p)) for p in (0.5, 0.1, 0.25, 0.3, 0.7, 1.0)}
    expected = {p: compute_expected_dropout(x, p, ids, int(100 * p)) for p in keys}

    def run_step(p):
        y = dropout(x, p, key=keys[p])
        assert_bitwise_equal(y, expected[p])
        assert_bitwise_equal(torch.autograd.grad(y, x, x.detach())[0], expected[p])

    assert_native_hits(run_step, 2)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_dropout_hits_native_plan_cache(device, use_reentrant):
    x = create_input(device, 99).requires_grad_()

    def run_step(p):
        checkpoint(lambda x: dropout(x, p).sin(), x, use_reentrant=use_reentrant).sum().backward()

    assert_native_hits(run_step, 3)


@pytest.mark.parametrize("row_length", [33, 256], ids=["ragged", "whole warps"])
def test_contiguous_inputs_of_any_size_share_one_plan(device, row_length):
    key = ROOT_KEY.fold_in(7, 1)
    inputs = {
        p: create_input(device, row_count, row_length)
        for p, row_count in {0.5: 1, 0.1: 2, 0.25: 3, 0.3: 50, 0.7: 9001, 1.0: 5}.items()
    }
    expected = {p: compute_expected_dropout(x, p, 7, 1) for p, x in inputs.items()}
    assert_native_hits(
        lambda p: assert_bitwise_equal(dropout(inputs[p], p, key=key), expected[p]), 1
    )


def test_dropout_operator_hits_native_plan_cache(device):
    x, state = (
        create_input(device, 99).requires_grad_(),
        torch.tensor([1, 2, 8], device=device.name),
    )
    assert_native_hits(lambda p: torch.ops.isorand.dropout(x, p, state).sum().backward(), 2)


def test_default_key_is_three_words_of_cpu_generator(device):
    x = create_input(device, 999)

    def run_in_both_modes():
        with torch.inference_mode():  # a thread's first call creates its buffer
            first = dropout(x, 0.3)
        return first, dropout(x, 0.3), torch.get_rng_state()

    torch.manual_seed(3)
    with ThreadPoolExecutor(1) as executor:
        *results, final_state = executor.submit(run_in_both_modes).result()
    torch.manual_seed(3)
    for y in results:
        state = torch.randint(2**62, (3,)) & -8
        assert_bitwise_equal(y, torch.ops.isorand.dropout(x, 0.3, state.to(device.name)))
    assert torch.get_rng_state().equal(final_state)


def test_autocast(device):
    x = create_input(device, 8, 8).requires_grad_()
    with torch.autocast(device.name, torch.bfloat16):
        y = dropout(product := x @ x, 0.3, key=ROOT_KEY.fold_in(1))
        z = gumbel_softmax(y, hard=True)
    assert_bitwise_equal(y, compute_expected_dropout(product, 0.3, 1))
    assert (z.dtype, compute_gradient(z, x).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_gumbel_softmax_matches_generator_noise(device, dtype):
    x = create_input(device, 50, 33, dtype=dtype)
    compute_dtype = "float64" if dtype == "float64" else "float32"
    noise = torch.from_numpy(ROOT_KEY.fold_in(1).gumbel(size=(50, 33), dtype=compute_dtype)).to(
        x.device
    )
    for tau, dim in ((0.5, -1), (1e-6, 0)):
        soft, hard = (gumbel_softmax(x, tau, h, dim=dim, key=ROOT_KEY.fold_in(1)) for h in (0, 1))
        torch.testing.assert_close(soft, ((x + noise) / tau).softmax(dim).to(x.dtype))
        assert hard.equal((x + noise == (x + noise).amax(dim, keepdim=True)).to(x.dtype))


def test_hard_samples_follow_logits_with_soft_gradient(device):
    probabilities = torch.tensor([0.5, 0, 0.3, 0.2], device=device.name)
    x, key = probabilities.log().repeat(10**5, 1).requires_grad_(), ROOT_KEY.fold_in(1)
    hard, soft = (gumbel_softmax(x, 2, hard, key=key) for hard in (True, False))
    counts = to_numpy(hard.sum(0)).astype(int)
    assert counts[1] == 0
    assert stats.chisquare(counts[[0, 2, 3]], [5e4, 3e4, 2e4])[1] > 1e-6
    assert_bitwise_equal(*(torch.autograd.grad(y[:, 0].sum(), x)[0] for y in (hard, soft)))


def test_temperature_is_differentiable(device):
    x, key = create_input(device, 3, 5, dtype="float64"), ROOT_KEY.fold_in(1)
    tau = torch.tensor(0.7, dtype=x.dtype, device=x.device, requires_grad=True)
    torch.testing.assert_close(gumbel_softmax(x, tau, key=key), gumbel_softmax(x, 0.7, key=key))
    assert gradcheck(lambda tau: gumbel_softmax(x, tau, key=key), tau)
    assert gumbel_softmax(x, -tau).isnan().all()


ONES = torch.ones(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dropout(ONES, 1.5), ValueError, r"p must lie in \[0, 1\]; got p=1.5"),
        (lambda: Dropout(np.nan), ValueError, "p must lie"),
        (lambda: dropout(ONES, "0.5"), TypeError, "p must be real"),
        (lambda: dropout(ONES, torch.ones(()).requires_grad_()), ValueError, "p requires grad"),
        (lambda: dropout(ONES.long()), TypeError, "got torch.int64"),
        (lambda: dropout(np.ones(3)), TypeError, "got ndarray"),
        (lambda: dropout(ONES.to_sparse()), TypeError, "dense"),
        (lambda: dropout(ONES.to_sparse().requires_grad_()), TypeError, "dense"),
        (lambda: dropout(ONES.long()[:0]), TypeError, "got torch.int64"),
        (lambda: dropout(ONES, key=7), TypeError, "key must be an isorand Generator"),
        (
            lambda: dropout(ONES, key=ROOT_KEY.fold_in([1, 2])),
            ValueError,
            r"streams of shape \(2,\)",
        ),
        (lambda: gumbel_softmax(ONES, 0), ValueError, "tau must be above 0"),
        (lambda: gumbel_softmax(ONES, np.nan), ValueError, "tau must be above 0"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    generator_state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        call()
    assert torch.get_rng_state().equal(generator_state)


def test_dropout_supports_tracing_and_vmap():
    x = torch.ones(4, 99)
    for traced in (make_fx(LAYERS["dropout"])(x), torch.export.export(Dropout(), (x,)).module()):
        assert 0 < (traced(x) == 0).sum() < x.numel()
        assert not traced(x).equal(traced(x))
    for randomness, unique_row_count in (("same", 1), ("different", 4)):
        assert len(torch.vmap(dropout, randomness=randomness)(x).unique(dim=0)) == unique_row_count
    assert dropout(x.to("meta")).shape == x.shape


def test_gumbel_softmax_supports_export_and_vmap():
    class Layer(torch.nn.Module):
        forward = staticmethod(LAYERS["gumbel_softmax"])

    x = torch.ones(4, 99)
    traced = torch.export.export(Layer(), (x,), strict=False).module()
    assert not traced(x).equal(traced(x))
    for randomness, unique_row_count in (("same", 1), ("different", 4)):
        assert (
            len(torch.vmap(gumbel_softmax, randomness=randomness)(x).unique(dim=0))
            == unique_row_count
        )


@pytest.fixture
def compile_function(device):
    """Use aot_eager on a CPU, where Inductor needs a C++ compiler and 20 s for its first graph."""
    torch.compiler.reset()
    backend = "aot_eager" if device.name == "cpu" else "inductor"
    return lambda function, **options: torch.compile(
        function, **{"fullgraph": True, "backend": backend} | options
    )


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compiled_dropout_draws_seeded_mask_per_call(device, compile_function, is_checkpointed):
    def apply_dropout_twice(x):
        return torch.stack([dropout(x * x), dropout(x * x)]).square()

    run = compile_function(
        (lambda x: checkpoint(apply_dropout_twice, x, use_reentrant=False))
        if is_checkpointed
        else apply_dropout_twice
    )
    x = torch.ones(999, device=device.name, requires_grad=True)
    torch.manual_seed(1)
    first, second = run(x), run(x)
    assert len(torch.cat([first, second]).unique(dim=0)) == 4
    assert torch.autograd.grad(first.sum(), x)[0].equal(4 * first.sum(0))
    torch.manual_seed(1)
    assert run(x).equal(first)


def test_compiled_gumbel_softmax_draws_seeded_noise_per_call(device, compile_function):
    run, x = compile_function(gumbel_softmax), create_input(device, 3, 33)
    results = [(torch.manual_seed(1), run(x), run(x))[1:] for _ in range(2)]
    assert results[0][0].equal(results[1][0]) and not results[0][0].equal(results[0][1])


@pytest.mark.parametrize("key_kind", ["generator", "rows", "integer", "tensor"])
def test_compiled_keys_match_eager_without_recompilation(device, compile_function, key_kind):
    def run_model(x, step):
        key = (
            step
            if key_kind in ("generator", "rows")
            else ROOT_KEY.fold_in(step).fold_in(-1, 1e9 + 1)
        )
        return gumbel_softmax(dropout(x, 0.3, key=key), 0.7, key=key)

    run, x = compile_function(run_model), create_input(device, 3, 33).requires_grad_()
    for i in range(2, 14):  # exceeds PyTorch's recompilation limit
        steps = {
            "generator": ROOT_KEY.fold_in(i),
            "rows": ROOT_KEY.fold_in([i, 0, 1]),
            "integer": i,
        }
        step = steps.get(key_kind, torch.tensor(i, device=device.name))
        y, eager = run(x, step), run_model(x, step)
        torch.testing.assert_close((y, compute_gradient(y, x)), (eager, compute_gradient(eager, x)))


@pytest.mark.gpu
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gpu_checkpoint_is_independent_of_cpu_generator(use_reentrant):
    runs = []

    def run_block(x):
        torch.rand(len(runs))  # simulates another GPU's checkpoint between the two runs
        runs.append(1)
        return dropout(x) ** 2

    x = torch.ones(999, device="cuda", requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(run_block, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert len(runs) == 2 and x.grad.equal(2 * y)


def test_compiled_string_keys_match_eager(device, compile_function):
    def run_model(x, names, step):
        return dropout(x, 0.3, key=ROOT_KEY.fold_in(names, step).fold_in("attention"))

    run, x = compile_function(run_model), create_input(device, 3, 33)
    steps = [1, 2, 3, torch.arange(3, device=device.name)]
    for names, step in zip(["a", "b", ["a", "b", "c"], "a"], steps, strict=True):
        expected = compute_expected_dropout(x, 0.3, names, to_numpy(step), "attention")
        assert_bitwise_equal(run(x, names, step), expected)
        assert_bitwise_equal(run_model(x, names, step), expected)


def test_fold_in_result_from_compiled_code_is_generator():
    torch.compiler.reset()
    x = torch.ones(99)
    _, child = torch.compile(lambda x: (x + 1, ROOT_KEY.fold_in(1)), backend="eager")(x)
    assert_bitwise_equal(dropout(x, key=child), compute_expected_dropout(x, 0.5, 1))
    child.offset = 2
    assert [child.random(), child.random()] == ROOT_KEY.fold_in(1).random(4)[2:].tolist()


@pytest.mark.deep
def test_inductor_on_cpu():
    x = torch.ones(4, 99, requires_grad=True)
    run = torch.compile(
        lambda x, i: (dropout(x.T), dropout(x, key=ROOT_KEY.fold_in(i))), fullgraph=True
    )
    for i in range(4):
        unkeyed, keyed = run(x, i)
        assert_bitwise_equal(keyed, compute_expected_dropout(x, 0.5, i))
        assert torch.autograd.grad(unkeyed.sum(), x)[0].equal(unkeyed.T)


def capture_graph(function):
    with torch.cuda.stream(torch.cuda.Stream()):
        function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = function()
    torch.cuda.synchronize()  # PyTorch resets its offset on the capture's stream
    return graph, results


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["eager", "checkpointed", "compiled"])
def test_graph_replays_draw_seeded_mask_per_call(mode):
    def run_block(x):
        return dropout(x).square()

    run = {
        "eager": run_block,
        "checkpointed": lambda x: checkpoint(run_block, x, use_reentrant=False),
        "compiled": torch.compile(run_block, fullgraph=True),
    }[mode]

    def run_step():
        x = torch.ones(9999, device="cuda", requires_grad=True)
        return (
            (y := run(x)).detach(),
            torch.autograd.grad(y.sum(), x)[0],
            gumbel_softmax(x.detach()),
        )

    (graph, (y, grad, soft)), results = capture_graph(run_step), []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        assert grad.equal(2 * y)
        results.append(torch.stack([y, soft]))
    assert results[0].equal(results[2])
    assert (results[0] != results[1]).any(1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_captured_key_requires_tensor_step(wrap):
    torch.compiler.reset()
    x, step = torch.ones(999, device="cuda"), torch.tensor(0, device="cuda")
    run = wrap(lambda step: dropout(x, key=ROOT_KEY.fold_in(step, 3)))
    graph, y = capture_graph(lambda: run(step))
    for i in (4, 5):
        step.fill_(i)
        graph.replay()
        assert_bitwise_equal(y, compute_expected_dropout(x, 0.5, i, 3))
    with pytest.raises(isorand.CaptureError, match="repeat this key"):
        capture_graph(lambda: (x + 1, run(4)))


@pytest.mark.gpu
def test_reduce_overhead_mode_draws_mask_per_replay():
    x = torch.ones(999, device="cuda")
    run = torch.compile(
        lambda x, i: torch.stack([dropout(x), dropout(x, key=ROOT_KEY.fold_in(i))]),
        fullgraph=True,
        mode="reduce-overhead",
    )
    results = torch.stack([run(x, i // 4).clone() for i in range(12)])
    # The first replay after a capture may race with PyTorch's reset of its offset.
    assert len(torch.cat([results[2::4, 0], results[3::4, 0]]).unique(dim=0)) == 6
    assert_bitwise_equal(
        results[:, 1], torch.stack([compute_expected_dropout(x, 0.5, i // 4) for i in range(12)])
    )
