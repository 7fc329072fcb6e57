"""`override_random_ops`: its lifetime, PyTorch's generators, compiled code and whole programs."""

import hashlib
import runpy
import threading
from functools import partial

import pytest
import torch
from helpers.dispatch_paths import expect_native_hits
from helpers.subprocesses import run_python
from helpers.torch_random_cases import create_ramp
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset
from torch.utils.flop_counter import FlopCounterMode

import isorand
import isorand.torch
from isorand._core.integrations.torch import aten_generators
from isorand.debug import clear_plan_cache
from isorand.torch import override_random_ops

EXTERNAL_DRAW_WARNING = "outside isorand has advanced"
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.deep)]
DIFFUSION_DIGESTS = {
    "weights": "ef1d6ebfd7618af9",
    "batches": "ba20c624e4338782",
    "timesteps": "c50640c1ff769d46",
    "noise": "1283fc970e1cace9",
    "masks": "73ac95c18a14ac9c",
}


def run_seeded(function, *arguments, seed=3):
    torch.manual_seed(seed)
    return function(*arguments)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def test_samples_are_those_of_the_state_from_the_cpu_generator(device):
    words = run_seeded(partial(torch.randint, 2**62, (3,))) & -8
    key, c3, position = words.tolist()
    rng = isorand.default_rng(0, xp=torch, dtype="float32")
    stream = [key % 2**32, key >> 32, c3 % 2**32]
    rng.state = rng.state | {"stream": stream, "offset": str(position)}
    with override_random_ops():
        actual = run_seeded(lambda: torch.randn(100, device=device.name))
    assert_identical(actual, rng.standard_normal(100))


def test_native_hits_use_the_state_of_each_call(device, override):
    def draw_samples():
        x = create_ramp((4, 8), device.name).abs()
        return torch.rand_like(x), torch.randint_like(x, 9), torch._standard_gamma(x)

    def draw_in_python():
        clear_plan_cache()
        return draw_samples()

    expected = run_seeded(lambda: [draw_in_python() for _ in range(3)])
    with expect_native_hits():
        assert_identical(run_seeded(lambda: [draw_samples() for _ in range(3)]), expected)


def test_closing_the_last_handle_restores_pytorch(device):
    import torch._inductor.config as inductor_config

    def draw_samples():
        x = torch.nn.init.trunc_normal_(torch.empty(64, device=device.name))
        return run_seeded(lambda: functional.dropout(torch.rand_like(x))).tolist()

    def describe_pytorch():
        names = "uniform_", "dropout", "lstm.input", "scaled_dot_product_attention", "add.Tensor"
        tables = [torch._C._dispatch_dump(f"aten::{name}") for name in names]
        return tables, inductor_config.fallback_random, torch.nn.init._no_grad_trunc_normal_

    original_samples, original_description = draw_samples(), describe_pytorch()
    torch.manual_seed(0)
    outer = override_random_ops()
    try:
        samples = draw_samples()
        assert samples != original_samples
        assert describe_pytorch()[0][-1] == original_description[0][-1]
        with pytest.raises(KeyError), override_random_ops(fused_dropout=True):
            assert draw_samples() == samples
            raise KeyError
        assert draw_samples() == samples
    finally:
        outer.close()
    outer.close()
    assert (draw_samples(), describe_pytorch()) == (original_samples, original_description)
    with pytest.raises(RuntimeError, match="handle is closed"), outer:
        pass
    with pytest.raises(TypeError, match="fused_dropout"):
        override_random_ops(fused_dropout="yes")


def test_other_threads_use_the_override(override):
    results = []
    thread = threading.Thread(target=lambda: results.append(run_seeded(torch.rand, 8)))
    thread.start()
    thread.join()
    assert_identical(results[0], run_seeded(torch.rand, 8))


def test_default_generators_share_one_sequence(device, override):
    def draw_samples(*device_names):
        return [torch.rand(8, device=name) for name in device_names]

    mixed = run_seeded(draw_samples, "cpu", device.name, device.name, "cpu", device.name)
    assert_identical(mixed, run_seeded(draw_samples, *["cpu"] * 5))
    assert len({tuple(x.tolist()) for x in mixed}) == 5


def test_restored_state_repeats_samples(device, override):
    draw_samples = partial(torch.randn, 8, device=device.name)
    draw_samples()
    state = torch.get_rng_state()
    with torch.random.fork_rng(devices=[0] if device.name == "cuda" else []):
        expected = draw_samples()
    assert_identical(draw_samples(), expected)
    torch.set_rng_state(state)
    assert_identical(draw_samples(), expected)


def test_explicit_generator_matches_on_both_devices(device, override):
    def draw_samples(generator):
        return [torch.randn(4, generator=generator, device=generator.device) for _ in range(3)]

    default_state = torch.get_rng_state()
    generator, seed = torch.Generator(device.name), 2**63 + 5
    expected = draw_samples(torch.Generator().manual_seed(seed))
    assert_identical(draw_samples(generator.manual_seed(seed)), expected)
    state, expected = generator.get_state(), draw_samples(generator)
    assert_identical(draw_samples(torch.Generator(device.name).set_state(state)), expected)
    assert not torch.equal(draw_samples(generator.manual_seed(5))[0], expected[0])
    assert torch.equal(torch.get_rng_state(), default_state)


class FakeCudaGenerator:
    """The seed and offset of a CUDA generator, so that their handling is tested without a GPU."""

    def __init__(self, seed):
        self._cdata = id(self)
        self.manual_seed(seed)

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        assert offset % 4 == 0
        self.offset = offset


@pytest.fixture
def cuda_generator(monkeypatch, override):
    generator = FakeCudaGenerator(0)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(aten_generators, "is_torch_capturing", lambda _: False)
    yield generator
    generator.manual_seed(0)
    aten_generators.shared_sequence.clear_history()


def draw_cpu_states(count, generator=None):
    return [aten_generators.draw_operator_state(torch.empty(0), generator) for _ in range(count)]


def draw_cuda_states(count, generator=None):
    return [aten_generators.draw_uncaptured_cuda_state(0, generator) for _ in range(count)]


def test_cuda_offset_indexes_the_cpu_sequence(cuda_generator):
    seed = 2**40 + 7
    expected = draw_cpu_states(2100, torch.Generator().manual_seed(seed))
    generator = FakeCudaGenerator(seed)
    assert draw_cuda_states(5, generator) == expected[:5]
    offset = generator.get_offset()
    generator.set_offset(offset * 410)
    assert draw_cuda_states(50, generator) == expected[2050:]
    generator.set_offset(offset)
    assert draw_cuda_states(2000, generator) == expected[5:2005]
    cuda_generator.manual_seed(seed)  # unlike the CPU's seed
    assert draw_cuda_states(3) == expected[:3]


def test_rewinding_one_or_both_default_generators(cuda_generator):
    expected = draw_cpu_states(9, torch.Generator().manual_seed(0))
    assert draw_cpu_states(1) + draw_cuda_states(2) + draw_cpu_states(1) == expected[:4]
    cuda_generator.set_offset(0)
    assert draw_cpu_states(1) == expected[4:5]
    assert draw_cuda_states(3) == [*expected[1:3], expected[5]]
    torch.default_generator.manual_seed(0)
    cuda_generator.manual_seed(0)
    assert draw_cpu_states(7) + draw_cuda_states(2) == expected


def test_externally_moved_offset_selects_its_own_state(cuda_generator):
    states = []
    for offset in (4, 8, 4):  # as DTensor does for each shard, inside `fork_rng`
        torch.default_generator.manual_seed(0)
        cuda_generator.set_offset(offset)
        with pytest.warns(RuntimeWarning, match=EXTERNAL_DRAW_WARNING):
            states += draw_cuda_states(1)
    assert states[0] == states[2] != states[1]


def test_fused_kernel_consumes_a_fixed_state_count(cuda_generator):
    expected = draw_cpu_states(3, torch.Generator().manual_seed(0))
    with aten_generators.isolate_cuda_generator(0, 2):
        cuda_generator.set_offset(cuda_generator.get_offset() + 4096)
        assert draw_cuda_states(1)[0] not in expected
    assert draw_cuda_states(1) == expected[2:]


@pytest.mark.gpu
def test_cuda_seed_and_state_control_cuda_samples(override):
    draw_samples = partial(torch.rand, 8, device="cuda")
    draw_samples()
    state, expected = torch.cuda.get_rng_state(), draw_samples()
    torch.rand(1)
    torch.cuda.set_rng_state(state)
    assert_identical(draw_samples(), expected)
    torch.cuda.manual_seed_all(9)
    assert_identical(draw_samples(), torch.rand(8, generator=torch.Generator().manual_seed(9)))
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        draw_samples(generator=torch.Generator())


@pytest.mark.gpu
@pytest.mark.filterwarnings(f"ignore:.*{EXTERNAL_DRAW_WARNING}")
def test_cuda_graph_replays_differ_and_follow_the_seed():
    x = torch.ones(16, 256, device="cuda")

    def draw_samples():
        return torch.randn_like(x), functional.dropout(x), torch.multinomial(x, 2, True)

    def replay_graph():
        graph.replay()
        return [output.clone() for output in outputs]

    with override_random_ops():
        draw_samples()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = draw_samples()
        torch.cuda.synchronize()
        first, second = run_seeded(replay_graph), replay_graph()
        assert not any(map(torch.equal, first, second))
        assert_identical(run_seeded(replay_graph), first)
        assert first[0].std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.gpu
def test_fused_dropout_keeps_other_samples_equal_to_the_cpu():
    def run_layers(device_name):
        dtype = torch.float16 if device_name == "cuda" else torch.float32
        x = create_ramp((2, 2, 64, 64), device_name).to(dtype)
        attention = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        torch.nn.LSTM(64, 8, 3, dropout=0.5).to(device_name)(x[0].float())
        return attention, torch.rand(8, device=device_name)

    with override_random_ops(fused_dropout=True):
        attention, samples = run_seeded(run_layers, "cuda")
        assert_identical(run_seeded(run_layers, "cuda")[0], attention)
        assert not torch.equal(run_layers("cuda")[0], attention)
        assert_identical(samples, run_seeded(run_layers, "cpu")[1])


@pytest.mark.gpu
def test_direct_call_of_a_fused_kernel_warns():
    x = torch.ones(2, 2, 64, 64, device="cuda", dtype=torch.float16)
    torch.manual_seed(0)
    with pytest.warns(RuntimeWarning, match=EXTERNAL_DRAW_WARNING), override_random_ops():
        torch._scaled_dot_product_flash_attention(x, x, x, 0.5)


def apply_noisy_block(x):
    x = functional.dropout(x.sin(), 0.5) * torch.randn_like(x) + torch.rand(()).to(x.device)
    return isorand.torch.dropout(x, 0.5).square()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_recomputes_the_same_samples(device, override, use_reentrant):
    def compute_gradient(block):
        x = create_ramp((8, 16), device.name).requires_grad_()
        block(block(x)).sum().backward()
        return x.grad, torch.rand(4, device=device.name)

    checkpointed_block = partial(checkpoint, apply_noisy_block, use_reentrant=use_reentrant)
    expected = run_seeded(compute_gradient, apply_noisy_block)
    assert_identical(run_seeded(compute_gradient, checkpointed_block), expected)


def test_modes_and_transforms_draw_the_eager_values(device, override):
    x = create_ramp((8, 16), device.name)
    expected = run_seeded(apply_noisy_block, x)
    for context in (torch.inference_mode(), FlopCounterMode(display=False), torch.device("cpu")):
        with context:
            assert_identical(run_seeded(apply_noisy_block, x), expected)
    expected = run_seeded(torch.randn_like, x)
    assert_identical(run_seeded(torch.vmap(torch.randn_like, randomness="different"), x), expected)
    assert functional.dropout(torch.randn(3, device="meta")).is_meta


def draw_mixed_samples(x):
    """Return dependent draws, and independent ones that a compiler would prefer to reorder."""
    first, second = torch.rand_like(x.T), torch.randn(16, 8, device=x.device)
    results = [functional.dropout(x, 0.3)]
    for draw_samples in (
        torch.bernoulli,
        torch.poisson,
        torch.randn_like,
        lambda x: torch.normal(x, 2.0),
        lambda x: x.clone().uniform_(-1, 2),
        lambda x: x.clone().exponential_(2),
        lambda x: torch.randint_like(x, 100),
        lambda x: x.clone().bernoulli_(0.3),
        lambda x: functional.dropout1d(x, 0.5),
        lambda x: functional.rrelu(-x, training=True),
    ):
        results.append(draw_samples(results[-1].abs().clamp(0.25, 0.75)))
    return *results, torch.maximum(second, x.T), torch.minimum(first, x.T)


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_code_draws_the_eager_values(device, backend):
    x = create_ramp((8, 16), device.name)
    compiled = torch.compile(draw_mixed_samples, backend=backend, fullgraph=True)
    original = run_seeded(compiled, x)
    torch.manual_seed(0)
    with override_random_ops():
        expected = run_seeded(draw_mixed_samples, x)
        assert_identical(run_seeded(compiled, x), expected)
    assert_identical(run_seeded(compiled, x), original)


def repeat_identical_draws(x):
    samplers = (
        torch.rand_like,
        torch.randn_like,
        torch.bernoulli,
        torch._sample_dirichlet,
        lambda x: torch.randint_like(x, 100),
        lambda x: x.clone().exponential_(),
        lambda x: torch.zeros_like(x).uniform_(),
    )
    return torch.stack([draw_samples(x.detach()) for draw_samples in samplers * 2]) * x


@pytest.mark.parametrize("backend", BACKENDS)
def test_training_graph_does_not_merge_identical_draws(device, override, backend):
    x = create_ramp((8, 16), device.name).requires_grad_()
    compiled = torch.compile(repeat_identical_draws, backend=backend, fullgraph=True)
    assert_identical(run_seeded(compiled, x), run_seeded(repeat_identical_draws, x))


def test_importing_inductor_does_not_copy_override_decompositions():
    code = """
import torch, isorand.torch
with isorand.torch.override_random_ops():
    from torch._inductor.decomposition import decompositions
print([x for x in decompositions.values() if "isorand" in getattr(x, "func", x).__module__])
"""
    assert run_python(code) == "[]"


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_attention_and_checkpoint_match_eager(device, override, backend):
    def compute_attention(x):
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    def compute_loss(x):
        return checkpoint(compute_attention, x, use_reentrant=False).square().sum()

    def compute_gradient(function):
        x = create_ramp((1, 2, 16, 8), device.name).requires_grad_()
        return torch.autograd.grad(function(x), x), torch.rand(4, device=device.name)

    compiled = torch.compile(compute_loss, backend=backend, fullgraph=True)
    expected = run_seeded(compute_gradient, compute_loss)
    torch.testing.assert_close(run_seeded(compute_gradient, compiled), expected)


@pytest.mark.filterwarnings("ignore:.*LeafSpec.*")
def test_exported_program_decomposes_before_during_and_after_the_override():
    def run_decomposed():
        program = torch.export.export(layer, (x,)).run_decompositions()
        return run_seeded(program.module(), x)

    layer, x = torch.nn.Dropout(), torch.ones(64)
    original = run_decomposed()
    with override_random_ops():
        assert_identical(run_decomposed(), run_seeded(layer, x))
    assert_identical(run_decomposed(), original)


class NoiseDataset(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(4)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_worker_uses_the_override(device, override):
    def load_batch():
        torch.rand(1, device=device.name)
        return next(iter(DataLoader(NoiseDataset(), 2, num_workers=1, timeout=60)))

    batch = run_seeded(load_batch)
    worker_seed = run_seeded(lambda: (torch.rand(1), torch.empty((), dtype=torch.int64).random_()))
    torch.manual_seed(worker_seed[1].item())
    assert_identical(batch, torch.stack([torch.rand(4), torch.rand(4)]))


def compute_digest(tensors):
    digest = hashlib.sha256(b"".join(x.detach().cpu().numpy().tobytes() for x in tensors))
    return digest.hexdigest()[:16]


def test_diffusion_example_has_pinned_random_tensors(device, override, project_root):
    example = runpy.run_path(project_root / "examples/portable_diffusion.py")
    records, losses = example["train_denoiser"](device.name)
    assert {name: compute_digest(tensors) for name, tensors in records.items()} == DIFFUSION_DIGESTS
    assert losses[-1] == pytest.approx(1.325, abs=2e-3)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_hugging_face_gpt2_matches_on_both_devices(device, attention):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=128, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0,
        eos_token_id=0, attn_implementation=attention,
    )  # fmt: skip

    def train_model(device_name):
        model = transformers.GPT2LMHeadModel(config).to(device_name).train()
        weights, masks, batches, losses = (
            [x.detach().clone() for x in model.parameters()],
            [],
            [],
            [],
        )
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.register_forward_hook(lambda _, __, output: masks.append(output != 0))
        for batch in DataLoader(torch.randint(128, (8, 16)), 4, shuffle=True):
            batches.append(batch := batch.to(device_name))
            losses.append(model(batch, labels=batch).loss)
            losses[-1].backward()
        # These gradients depend on every attention mask, which no hook can observe.
        gradient = model.transformer.h[0].attn.c_attn.weight.grad
        return (weights, masks, batches, torch.rand(4, device=device_name)), (losses, gradient)

    with override_random_ops():
        random_tensors, results = run_seeded(train_model, device.name)
        expected_tensors, expected_results = run_seeded(train_model, "cpu")
    assert len(random_tensors[1]) >= 10 and not any(mask.all() for mask in random_tensors[1])
    assert_identical(random_tensors, expected_tensors)
    torch.testing.assert_close(results, expected_results, check_device=False)
    assert not torch.equal(run_seeded(train_model, "cpu")[0][0][0], expected_tensors[0][0])
