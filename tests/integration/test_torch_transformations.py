"""Under a PyTorch transformation, a draw gives the eager samples or raises and keeps its state."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers.arrays import assert_bitwise_equal
from helpers.subprocesses import run_in_subprocess, run_python
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import isorand
from isorand import curand, qmc
from isorand.torch import dropout, gumbel_softmax, init

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*"),
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
]

LARGE_SIZE = 2**14  # minimum size of the in-place CPU shuffle


def shuffle_and_slice(rng, items):
    rng.shuffle(items)
    return items[:4]


def create_sampler(name, device_name, seed=1):
    """Return a function that draws 4 samples, and a function that reads the generator's offset."""
    settings = {"xp": torch, "device": device_name}
    out = torch.empty(4, dtype=torch.float64, device=device_name)
    if name == "plan":
        plan = isorand.Plan("normal", size=4, dtype="float64", seed=seed, device=device_name)
        return lambda: plan.run(out).clone(), lambda: plan.offset
    if name == "curand":
        generator = curand.Generator(seed=seed, **settings)
        return lambda: generator.normal(4), lambda: generator.offset
    if name == "sobol":
        engine = qmc.Sobol(4, rng=seed, **settings)
        return lambda: engine.random(1)[0], lambda: engine.num_generated
    rng = isorand.default_rng(seed, **settings)
    items = torch.arange(1.0, LARGE_SIZE + 1, device=device_name)
    alpha = items[:4].clone()
    draw = {
        "scalar": lambda: rng.normal(size=4),
        "out": lambda: rng.normal(out=out).clone(),
        "array": lambda: rng.gamma(alpha),
        "dirichlet": lambda: rng.dirichlet(alpha),
        "choice": lambda: rng.choice(items, 4),
        "shuffle": lambda: shuffle_and_slice(rng, items).clone(),
        "init": lambda: init.normal_(out, generator=rng).clone(),
    }[name]
    return draw, lambda: rng.offset


SAMPLERS = [
    "scalar",
    "out",
    "array",
    "dirichlet",
    "choice",
    "shuffle",
    "init",
    "plan",
    "curand",
    "sobol",
]
parametrize_samplers = pytest.mark.parametrize("sampler_name", SAMPLERS)
parametrize_reentrant = pytest.mark.parametrize("use_reentrant", [False, True])


def create_warm_pair(name, device):
    """Return a sampler whose launch is cached, its offset getter, and a sampler in equal state."""
    draw, get_offset = create_sampler(name, device.name)
    draw_expected, _ = create_sampler(name, device.name)
    for _ in range(3):
        assert_bitwise_equal(draw(), draw_expected())
    return draw, get_offset, draw_expected


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def run_in_fake_mode(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return function(x)


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx_pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "jit_trace": lambda f, x: torch.jit.trace(f, x, check_trace=False),
    "export": lambda f, x: torch.export.export(FunctionModule(f), (x,), strict=False).module(),
}
REJECTING_TRANSFORMATIONS = TRACERS | {
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(f),
    "fake_mode": run_in_fake_mode,
    "vmap_error": lambda f, x: torch.vmap(f)(x),
    "vmap_different": lambda f, x: torch.vmap(f, randomness="different")(x),
    "vmap_chunks": lambda f, x: torch.vmap(f, randomness="same", chunk_size=2)(x),
    "vmap_grad": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x),
}


# The others support the methods of `Generator`; test_torch_operators.py has those cases.
GENERATOR_REJECTING_NAMES = [
    "jit_trace",
    "symbolic_trace",
    "vmap_error",
    "vmap_chunks",
    "vmap_grad",
]


@parametrize_samplers
def test_tracers_and_vmap_raise_and_preserve_state(device, sampler_name):
    draw, get_offset, draw_expected = create_warm_pair(sampler_name, device)
    x = torch.zeros(3, 4, device=device.name)
    names = {
        "init": [*TRACERS, "fake_mode", *GENERATOR_REJECTING_NAMES],
        **dict.fromkeys(["plan", "curand", "sobol"], REJECTING_TRANSFORMATIONS),
    }.get(sampler_name, GENERATOR_REJECTING_NAMES)
    for name in names:
        offset = get_offset()
        with pytest.raises(RuntimeError, match="fold_in" if "vmap" in name else "draw outside"):
            REJECTING_TRANSFORMATIONS[name](lambda x: x + draw(), x)
        assert (type(get_offset()), get_offset()) == (int, offset), name
        assert_bitwise_equal(draw(), draw_expected())


@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_reject_functions_of_tensor_values(device, tracer):
    rng, x = isorand.default_rng(1), torch.ones(4, device=device.name)
    uniforms = x / 2
    for _ in range(3):
        isorand.multinomial_counts(x, uniforms)
    with pytest.raises(RuntimeError, match="draw outside"):
        TRACERS[tracer](lambda x: isorand.multinomial_counts(x, uniforms), x)
    for function in (
        lambda x: dropout(x, key=rng.fold_in(x.long())),
        lambda x: dropout(x, key=rng.fold_in(x.long()[0])),
    ):
        if tracer == "jit_trace":
            with pytest.raises(RuntimeError, match="draw outside"):
                TRACERS[tracer](function, x)
        else:
            traced = TRACERS[tracer](function, x)
            for step in range(2, 6):
                assert_bitwise_equal(traced(x * step), function(x * step))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("layer", [dropout, gumbel_softmax])
def test_traced_layers_draw_on_each_call(device, tracer, layer):
    x = torch.ones(99, device=device.name)
    traced = TRACERS[tracer](lambda x: layer(x), x)
    assert not traced(x).equal(traced(x))


def test_vmap_rejects_layer_key_and_accepts_row_streams(device):
    rng = isorand.default_rng(1, xp=torch, device=device.name)
    ids, x = torch.arange(3, device=device.name), torch.ones(3, 4, device=device.name)
    with pytest.raises(RuntimeError, match="fold_in"):
        torch.vmap(partial(dropout, key=rng), randomness="different")(x)
    actual = torch.vmap(torch.mul)(x, rng.fold_in(ids).normal(size=(len(ids), 4)))
    assert_bitwise_equal(actual, torch.stack([rng.fold_in(i).normal(size=4) for i in range(3)]))


def run_in_context(context, draw, x):
    with context:
        return draw()


def run_in_backward_hook(draw, x):
    samples, x = [], x.clone().requires_grad_()
    y = x.sin()
    y.register_hook(lambda _: samples.append(draw()))
    y.sum().backward()
    return samples[0]


def run_in_checkpointed_backward_hook(draw, x):
    samples = []

    def run_block(x):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(lambda _: samples.append(draw()))
        return y.cos()

    checkpoint(run_block, x.clone().requires_grad_(), use_reentrant=True).sum().backward()
    return samples[0]


EAGER_CONTEXTS = {
    "device": lambda draw, x: run_in_context(torch.device("cpu"), draw, x),
    "flop_counter": lambda draw, x: run_in_context(FlopCounterMode(display=False), draw, x),
    "inference_mode": lambda draw, x: run_in_context(torch.inference_mode(), draw, x),
    "dual_level": lambda draw, x: run_in_context(forward_ad.dual_level(), draw, x),
    "backward_hook": run_in_backward_hook,
    "checkpointed_backward_hook": run_in_checkpointed_backward_hook,
    "vmap_same": lambda draw, x: torch.vmap(lambda x: x * draw(), randomness="same")(x)[1],
}
FUNCTION_TRANSFORMS = {
    "grad": lambda draw, x: torch.func.grad(lambda x: (x * draw()).sum())(x),
    "jvp": lambda draw, x: torch.func.jvp(lambda x: x * draw(), (x,), (x,))[1],
    "functionalize": lambda draw, x: torch.func.functionalize(lambda x: x * draw())(x),
}


@parametrize_samplers
def test_eager_contexts_give_eager_samples(device, sampler_name):
    draw, _, draw_expected = create_warm_pair(sampler_name, device)
    x = torch.ones(4, dtype=torch.float64, device=device.name)
    # torch.func forbids in-place updates of captured tensors, such as a shuffle.
    for run in (
        EAGER_CONTEXTS | ({} if sampler_name == "shuffle" else FUNCTION_TRANSFORMS)
    ).values():
        assert_bitwise_equal(run(draw, x).double(), draw_expected().double())


@parametrize_samplers
@parametrize_reentrant
def test_checkpoint_rejects_outer_generator(device, sampler_name, use_reentrant):
    draw, get_offset, draw_expected = create_warm_pair(sampler_name, device)
    weight = torch.ones(4, device=device.name, requires_grad=True)
    y = checkpoint(lambda w: w * draw(), weight, use_reentrant=use_reentrant)
    offset = get_offset()
    with pytest.raises(RuntimeError, match="fold_in"):
        y.sum().backward()
    assert get_offset() == offset
    assert_bitwise_equal(y, weight * draw_expected())
    assert_bitwise_equal(draw(), draw_expected())


CHECKPOINT_OPTIONS = {
    "reentrant": {"use_reentrant": True},
    "non_reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]),
    },
}


@pytest.mark.parametrize("options", CHECKPOINT_OPTIONS.values(), ids=CHECKPOINT_OPTIONS)
def test_checkpoint_accepts_generator_seeded_inside(device, options):
    settings = {"xp": torch, "device": device.name}
    rng, engine = isorand.default_rng(**settings), qmc.Sobol(4, rng=1, **settings)
    plan = isorand.Plan("normal", size=4, dtype="float64", seed=1, device=device.name)
    generator = curand.Generator(**settings)
    ones = torch.ones(4, dtype=torch.float64, device=device.name)

    def run_block(weight, step):
        child = rng.fold_in(step, 0)
        rng.offset = generator.offset = 8 * step
        noise = (
            child.normal(size=4)
            + child.dirichlet(ones)
            + child.spawn(1)[0].gamma(ones)
            + rng.fold_in(ones.long() * step).random(4)
            + rng.normal(size=4)
            + generator.normal(4)
            + engine.reset().random(1)[0]
            + plan.run(torch.empty_like(ones), offset=step)
        )
        return dropout(weight * noise, 0.1)

    for step in range(4):
        weight = ones.clone().requires_grad_()
        y = checkpoint(run_block, weight, step, **options)
        y.sum().backward()
        torch.testing.assert_close(weight.grad, y, rtol=1e-14, atol=0)


@parametrize_reentrant
@pytest.mark.parametrize("origin", ["spawn", "entropy", "outer_child", "outer_checkpoint"])
def test_checkpoint_rejects_irreproducible_generator(device, use_reentrant, origin):
    rng = isorand.default_rng(1, xp=torch, device=device.name)
    run, outer_child = partial(checkpoint, use_reentrant=use_reentrant), rng.fold_in(1)

    def run_nested(weight):
        child = rng.fold_in(1)
        return run(lambda w: w * child.normal(size=4), weight.sin()).sin()

    run_block = {
        "spawn": lambda w: w * rng.spawn(1)[0].normal(size=4),
        "entropy": lambda w: w * isorand.default_rng(xp=torch, device=device.name).normal(size=4),
        "outer_child": lambda w: w * outer_child.normal(size=4),
        "outer_checkpoint": run_nested,
    }[origin]
    y = run(run_block, torch.ones(4, device=device.name, requires_grad=True))
    with pytest.raises(RuntimeError, match="fold_in"):
        y.sum().backward()


def multiply_by_child_noise(rng, weight):
    return weight * rng.fold_in(1).normal(size=4)


def multiply_by_offset_noise(rng, weight):
    rng.offset = 8
    return weight * rng.normal(size=4)


@parametrize_reentrant
@pytest.mark.parametrize("kind", ["child", "offset", "compiled", "nested"])
def test_checkpoint_rejects_reseeding_between_passes(device, use_reentrant, kind):
    rng = isorand.default_rng(1, xp=torch, device=device.name)
    run = partial(checkpoint, use_reentrant=use_reentrant)
    # In PyTorch 2.11, an error inside a non-reentrant checkpoint corrupts the saved tensor hooks.
    run_inner = partial(checkpoint, multiply_by_child_noise, use_reentrant=True)
    run_block = {
        "child": multiply_by_child_noise,
        "offset": multiply_by_offset_noise,
        "compiled": torch.compile(multiply_by_child_noise, backend="aot_eager", fullgraph=True),
        "nested": lambda rng, w: run_inner(rng, w.square()).square(),
    }[kind]
    weight = torch.ones(4, dtype=torch.float64, device=device.name, requires_grad=True)
    stale_output = run(run_block, rng, weight)
    rng.seed(2)
    output = run(run_block, rng, weight)
    rng.seed(2)  # the same key
    output.sum().backward()
    torch.testing.assert_close(weight.grad, output * (4 if kind == "nested" else 1))
    with pytest.raises(RuntimeError, match="reseeded after the forward pass"):
        stale_output.sum().backward()


@parametrize_reentrant
def test_checkpoint_accepts_reseeding_inside_or_on_another_thread(device, use_reentrant):
    def run_block(weight, seed):
        if seed:
            rng.seed(seed)
        return multiply_by_child_noise(rng, weight)

    def check_gradient(*seeds):
        weight = torch.ones(4, dtype=torch.float64, device=device.name, requires_grad=True)
        y = sum(checkpoint(run_block, weight, x, use_reentrant=use_reentrant) for x in seeds)
        y.sum().backward()
        torch.testing.assert_close(weight.grad, y)

    rng = isorand.default_rng(1, xp=torch, device=device.name)
    check_gradient(2, 3)
    check_gradient(2, None)
    rng.seed(4)
    with ThreadPoolExecutor(1) as executor:  # a new thread numbers its autograd nodes from 0
        executor.submit(check_gradient, None).result()


@parametrize_reentrant
def test_dropout_gradient_when_mode_covers_only_forward_pass(device, use_reentrant):
    x = torch.ones(999, device=device.name, requires_grad=True)
    with FlopCounterMode(display=False):
        y = checkpoint(lambda x: dropout(x).square(), x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert_bitwise_equal(x.grad, 2 * y)


@pytest.mark.parametrize("layer", [dropout, gumbel_softmax])
def test_layer_derivatives_under_function_transforms(device, layer):
    function = partial(layer, key=isorand.default_rng(1))
    x = torch.linspace(-1, 1, 9, dtype=torch.float64, device=device.name)
    steps = 1e-6 * torch.eye(9, dtype=x.dtype, device=x.device)
    expected = torch.stack([(function(x + h) - function(x - h)) / 2e-6 for h in steps], dim=1)
    torch.testing.assert_close(torch.func.jacrev(function)(x), expected)
    torch.testing.assert_close(torch.func.jacfwd(function)(x), expected)
    with forward_ad.dual_level(), FlopCounterMode(display=False):
        tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent
    torch.testing.assert_close(tangent, expected @ x)


def test_backward_accepts_gradients_without_memory(device):
    x, key = torch.ones(9, device=device.name, requires_grad=True), isorand.default_rng(1)
    y = dropout(x, key=key)
    jacobian = torch.autograd.functional.jacobian(partial(dropout, key=key), x, vectorize=True)
    assert_bitwise_equal(jacobian, y.diag())
    rng = isorand.default_rng(1, xp=torch, device=device.name)
    for samples in (y, rng.gamma(x), rng.normal(x[0], size=4)):
        assert not torch.autograd.grad(samples.sgn().sum(), x)[0].any()


def test_per_sample_gradients_use_forward_mask(device):
    def compute_loss(x):
        return (y := dropout(x)).sum(), y

    per_sample = torch.vmap(torch.func.grad(compute_loss, has_aux=True), randomness="different")
    gradients, outputs = per_sample(torch.ones(3, 99, device=device.name))
    assert_bitwise_equal(gradients, outputs)
    assert len(outputs.unique(dim=0)) == 3


def test_dual_tensors_are_rejected(device):
    rng = isorand.default_rng(1, xp=torch, device=device.name)
    x = torch.ones(4, dtype=torch.float64, device=device.name)
    for call in (rng.normal, rng.shuffle, lambda x: rng.normal(out=x), lambda x: rng.normal(x[0])):
        for _ in range(3):
            call(x)
        with forward_ad.dual_level(), pytest.raises(ValueError, match="tangent"):
            call(forward_ad.make_dual(x.clone(), x.clone()))


class WrapperTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, like):
        return cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), storage_offset=4, dtype=like.dtype, device=like.device
        )

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise TypeError(f"{func} needs a tensor with memory of its own")


def slice_and_resize_storage(tensor, byte_count):
    view = tensor[4:]
    tensor.untyped_storage().resize_(byte_count)
    return view


def call_with_storageless_tensors(device_name):
    """Run in a subprocess, since a failure is a segmentation fault or an illegal GPU address."""
    rng = isorand.default_rng(1, xp=torch, device=device_name)
    options = {"size": LARGE_SIZE, "dtype": "float64", "seed": 1, "device": device_name}
    plan = isorand.Plan("normal", **options)
    workspace_plan = isorand.Plan("categorical", weights=[1.0] * 99, **options | {"dtype": "int64"})
    indices = torch.empty(LARGE_SIZE, dtype=torch.int64, device=device_name)
    calls = {
        "out": lambda x: rng.normal(out=x),
        "parameter": rng.gamma,
        "weights": rng.categorical,
        "fold_in": rng.fold_in,
        "plan": plan.run,
        "workspace": lambda x: workspace_plan.run(indices, workspace=x),
        "curand": lambda x: curand.Generator().normal(out=x),
        "counts": lambda x: isorand.multinomial_counts(x, x),
        "shuffle": rng.shuffle,
        "permuted": rng.permuted,
        "dropout": dropout,
        "init": init.normal_,
        "scalar_parameter": lambda x: rng.normal(x.as_strided((), ())),
    }

    def create_ones():
        return torch.ones(LARGE_SIZE + 4, dtype=torch.float64, device=device_name)

    for name, call in calls.items():
        for _ in range(3):
            call(create_ones()[4:])
        byte_counts = [] if name == "scalar_parameter" else [0, create_ones().nbytes - 1]
        tensors = [slice_and_resize_storage(create_ones(), count) for count in byte_counts]
        tensors.append(WrapperTensor(create_ones()[4:]))
        if name not in ("shuffle", "permuted", "dropout", "init"):  # these accept such tensors
            tensors.append(FakeTensorMode().from_tensor(create_ones())[4:])
            tensors.append(torch._to_functional_tensor(create_ones()[4:]))
        offset = rng.offset
        for tensor in tensors:
            with pytest.raises((TypeError, isorand.InvalidProblemError), match="memory of its own"):
                call(tensor)
        assert rng.offset == offset, name
    freed = create_ones()
    scalar = freed[4]
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="storage has 0 bytes"):
        rng.normal(scalar)
    with pytest.raises(TypeError, match="storage has 64 bytes"):
        rng.uniform(out=slice_and_resize_storage(create_ones(), 64))


def test_storageless_tensors_are_rejected(device):
    run_in_subprocess(call_with_storageless_tensors, device.name)


@pytest.mark.parametrize("name", init.__all__)
def test_initialiser_advances_generator_under_fake_mode(device, name):
    initialise, rng = getattr(init, name), isorand.default_rng(1)
    torch.manual_seed(1)
    initialise(torch.empty(3, 5))
    expected_state = torch.get_rng_state()
    torch.manual_seed(1)
    with FakeTensorMode():
        weight = torch.nn.Parameter(torch.empty(3, 5, device=device.name))
        assert initialise(weight) is initialise(weight, generator=rng) is weight
    assert rng.offset == 15
    assert_bitwise_equal(torch.get_rng_state(), expected_state)


@pytest.mark.parametrize("layer", [dropout, gumbel_softmax])
@pytest.mark.parametrize("budget", [0.0, 0.01, 0.5])
def test_compiled_gradient_with_activation_memory_budget(device, layer, budget, backend=None):
    torch.compiler.reset()
    backend = backend or ("aot_eager" if device.name == "cpu" else "inductor")
    function = torch.compile(
        lambda x: torch.stack([layer(x), layer(x)]).square(), fullgraph=True, backend=backend
    )
    x = torch.ones(999, dtype=torch.float64, device=device.name, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        outputs = [function(x), function(x)]
        gradients = [torch.autograd.grad(y.sum(), x)[0] for y in outputs]
    assert len(torch.cat(outputs).unique(dim=0)) == 4
    for y, gradient in zip(outputs, gradients, strict=True):
        expected = 2 * y if layer is dropout else 2 * (y - y.sqrt() * y.sum(1, keepdim=True))
        torch.testing.assert_close(gradient, expected.sum(0))


@pytest.mark.deep
def test_inductor_gradient_with_zero_activation_memory_budget(device):
    test_compiled_gradient_with_activation_memory_budget(device, dropout, 0.0, "inductor")


def compile_first_draws(device_name):
    """Run in a subprocess, so that each draw compiles or loads its kernel inside torch.compile."""
    settings = {"xp": torch, "device": device_name}

    def create_model():
        rng, engine = isorand.default_rng(1, **settings), qmc.Halton(4, rng=1, **settings)
        generator = curand.Generator(**settings)

        def run_model(x, step):
            plan = isorand.Plan("laplace", size=4, dtype="float32", seed=1, device=device_name)
            child = rng.fold_in(step)
            step += 1
            return (
                rng.gamma(x + 1)
                + child.categorical(logits=x)
                + rng.fold_in(3).normal(size=4)
                + rng.permutation(x)
                + rng.offset
                + engine.random(1)[0]
                + generator.uniform(4)
                + plan.run(torch.empty_like(x))
                + isorand.multinomial_counts(x, x)
                + init.uniform_(torch.empty_like(x), generator=rng.fold_in(4))
            )

        return run_model

    traced_files = set()
    translator = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    run_translator = translator.run

    def record_and_run(self):
        traced_files.add(self.f_code.co_filename)
        return run_translator(self)

    translator.run = record_and_run
    x = torch.linspace(0.25, 1, 4, device=device_name)
    compiled, eager = torch.compile(create_model(), backend="eager"), create_model()
    actual = [compiled(x, torch.tensor(step)) for step in range(4)]
    for step, samples in enumerate(actual):
        assert_bitwise_equal(samples, eager(x, torch.tensor(step)))
    assert __file__ in traced_files
    package = isorand.__path__[0] + "/"
    package_files = {
        name.removeprefix(package) for name in traced_files if name.startswith(package)
    }
    # Dynamo inlines the methods and their traced versions, and none of the launch path.
    launch_packages = ("backends", "distributions", "dsl", "kernels", "runtime", "dispatch/call")
    prefixes = tuple(f"_core/{name}" for name in launch_packages)
    assert not [name for name in package_files if name.startswith(prefixes)], package_files


def test_compile_does_not_trace_launch_path(device):
    run_in_subprocess(compile_first_draws, device.name)


def test_fullgraph_error_names_alternative():
    torch.compiler.reset()
    rng = isorand.default_rng(1)
    with pytest.raises(RuntimeError, match="xp=torch, or draw outside"):
        torch.compile(lambda x: x + rng.normal(), fullgraph=True)(torch.ones(4))
    assert rng.offset == 0


def test_compile_skips_numpy_generator_created_before_torch_import():
    code = """
import isorand
rng, reference = isorand.default_rng(1), isorand.default_rng(1)
rng.normal(), reference.normal()
import torch
function = torch.compile(lambda x: x + rng.normal() + rng.gamma(2.0), backend="eager")
x = torch.zeros((), dtype=torch.float64)
for _ in range(3):
    assert function(x).item() == reference.normal() + reference.gamma(2.0)
print(sorted({each.co_filename for each in torch._dynamo.utils.get_compilation_metrics()}))
"""
    assert run_python(code) == "['<string>']"
