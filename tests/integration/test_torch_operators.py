"""Traced and transformed draws give the eager samples, offsets and gradients."""

import copy
import gc
import io
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from helpers.arrays import assert_bitwise_equal
from helpers.sampler_cases import ONE_CASE_PER_METHOD
from helpers.subprocesses import run_python
from helpers.torch_marks import COMPILER_MARKS
from scipy import stats
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import isorand
from isorand._core.operations.registry import OPERATIONS
from isorand._core.runtime.state_handles import RECENT_HANDLE_COUNT

pytestmark = COMPILER_MARKS


@pytest.fixture
def create_rng(device):
    return lambda seed=1, **options: isorand.default_rng(
        seed, xp=torch, device=device.name, **options
    )


@pytest.fixture
def x(device):
    return torch.linspace(1, 2, 4, dtype=torch.float64, device=device.name)


def compile_graph(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def mark_others_deep(names, *default_names):
    return [x if x in default_names else pytest.param(x, marks=pytest.mark.deep) for x in names]


def assert_all_equal(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.device == expected_tensor.device
        assert_bitwise_equal(actual_tensor, expected_tensor)


class DrawingModule(torch.nn.Module):
    def __init__(self, function, rng):
        super().__init__()
        self.function, self.rng = function, rng

    def forward(self, x):
        return self.function(self.rng, x)


def export_function(function, rng, x, strict=False):
    dynamic_shapes = ({0: torch.export.Dim.AUTO},)
    module = DrawingModule(function, rng)
    return torch.export.export(module, (x,), strict=strict, dynamic_shapes=dynamic_shapes)


def trace_with_make_fx(function, rng, x, **options):
    graph = make_fx(lambda x: function(rng, x), **options)(x)
    rng.offset = 0  # tracing with real tensors has drawn once
    return graph


TRACERS = {
    "compile": lambda function, rng, x: partial(compile_graph(function), rng),
    "compile_dynamic": lambda function, rng, x: partial(compile_graph(function, dynamic=True), rng),
    "make_fx": trace_with_make_fx,
    "make_fx_symbolic": partial(trace_with_make_fx, tracing_mode="symbolic"),
    "export": lambda *arguments: export_function(*arguments).module(),
    "export_strict": lambda *arguments: export_function(*arguments, strict=True).module(),
    "export_decomposed": lambda *arguments: (
        export_function(*arguments).run_decompositions({}).module()
    ),
}
DYNAMIC_TRACERS = [name for name in TRACERS if name != "make_fx"]


def draw_mixture(rng, x):
    """Use a discarded draw, two identical calls, a child with two draws, and items."""
    rng.random(3)
    child = rng.fold_in(7).fold_in("noise", 2**64 - 1)
    return (
        rng.normal(x, 0.5),
        rng.normal(x, 0.5),
        child.normal(size=x.shape),
        child.normal(size=(2, x.shape[0])),
        rng.fold_in(x.long()).random((x.shape[0], 2)),
        rng.permutation(x),
    )


def shuffle_copy(rng, x):
    rng.shuffle(items := x.clone())
    return items


def create_covariance(x):
    return torch.diag(x) + 0.25


# Each is called with a float64 vector of 4 positive numbers.
COMPOUND_CALLS = {
    "categorical": lambda rng, x: rng.categorical(logits=x, temperature=0.7, top_k=3, size=5),
    "choice_items": lambda rng, x: rng.choice(x, (2, 3), p=x / x.sum(), check=False),
    "choice_range": lambda rng, x: rng.choice(range(3, 30, 2), 3),
    "choice_unique": lambda rng, x: rng.choice(1000, 3, replace=False),
    "choice_weighted_unique": lambda rng, x: rng.choice(4, 2, False, x / x.sum()),
    "dirichlet": lambda rng, x: rng.dirichlet(x, 2),
    "draw_tokens": lambda rng, x: rng.draw_tokens(x, distinct_count=2, size=5)[0],
    "verify_draft_tokens": lambda rng, x: rng.verify_draft_tokens(
        [3, 0], x.softmax(0).expand(2, -1), (-x).softmax(0).expand(3, -1), size=5
    )[0],
    "multinomial": lambda rng, x: rng.multinomial([5, 50], x / x.sum()),
    "hypergeometric": lambda rng, x: rng.multivariate_hypergeometric([3, 4, 5], 6),
    "multivariate_normal": lambda rng, x: rng.multivariate_normal(x, create_covariance(x), 3),
    "permutation": lambda rng, x: rng.permutation(x.shape[0], dtype="int32"),
    "permuted": lambda rng, x: rng.permuted(torch.outer(x, x), axis=0),
    "permuted_out": lambda rng, x: rng.permuted(x, out=torch.empty_like(x)),
    "shuffle": shuffle_copy,
    "wishart": lambda rng, x: rng.wishart(5.0, create_covariance(x)),
}
ARGUMENT_CALLS = {
    "no_size": lambda rng, x: rng.normal(),
    "empty": lambda rng, x: rng.normal(size=(0, 3)),
    "list": lambda rng, x: rng.normal([[0.1], [2]], x),
    "ndarray": lambda rng, x: rng.normal(np.array(0.5), np.float64(2), (2,)),
    "dtype": lambda rng, x: rng.normal(size=3, dtype=np.float32),
    "out": lambda rng, x: rng.normal(x, out=torch.empty_like(x)),
    "shard": lambda rng, x: rng.normal(size=(3, 9, 4), shard=(-1, slice(None, None, -2))),
    "wide_integers": lambda rng, x: rng.integers(2**63 + 1, 2**64, 3, torch.uint64),
    "properties": lambda rng, x: torch.ones(2, dtype=rng.fold_in(1).dtype, device=rng.device),
}


def create_call_group(calls):
    return lambda rng, x: tuple([call(rng, x) for call in calls])


def create_elementwise_call(case):
    method, parameters, options = case.method, case.parameters, dict(case.options)
    dtype = case.dtype
    return lambda rng, x: getattr(rng, method)(*parameters, size=5, dtype=dtype, **options)


ELEMENTWISE_CALLS = {str(case): create_elementwise_call(case) for case in ONE_CASE_PER_METHOD}


def assert_matches_eager(traced, function, rng, reference, inputs):
    for tensor in inputs:
        assert_all_equal(traced(tensor), function(reference, tensor))
        assert rng.offset == reference.offset


@pytest.mark.parametrize("tracer", mark_others_deep(TRACERS, "compile", "make_fx", "export"))
def test_traced_draws_match_eager(create_rng, x, tracer):
    rng = create_rng()
    traced = TRACERS[tracer](draw_mixture, rng, x)
    assert rng.offset == 0
    inputs = [x, x, torch.cat([x, x])] if tracer in DYNAMIC_TRACERS else [x, x]
    assert_matches_eager(traced, draw_mixture, rng, create_rng(), inputs)


@pytest.mark.parametrize("tracer", ["compile", "make_fx_symbolic"])
def test_traced_argument_forms_match_eager(create_rng, x, tracer):
    function, rng = create_call_group(list(ARGUMENT_CALLS.values())), create_rng()
    assert_matches_eager(TRACERS[tracer](function, rng, x), function, rng, create_rng(), [x, x])


@pytest.mark.parametrize(
    "tracer",
    mark_others_deep(TRACERS, "compile"),
)
def test_traced_compound_methods_match_eager(create_rng, x, tracer):
    function, rng = create_call_group(list(COMPOUND_CALLS.values())), create_rng()
    assert_matches_eager(TRACERS[tracer](function, rng, x), function, rng, create_rng(), [x, x])


@pytest.mark.deep
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_traced_elementwise_methods_match_eager(create_rng, x, tracer):
    function, rng = create_call_group(list(ELEMENTWISE_CALLS.values())), create_rng()
    assert_matches_eager(TRACERS[tracer](function, rng, x), function, rng, create_rng(), [x, x])


def test_inductor_matches_eager(create_rng, x):
    rng = create_rng()
    traced = partial(compile_graph(draw_mixture, "inductor", dynamic=True), rng)
    assert_matches_eager(traced, draw_mixture, rng, create_rng(), [x, x, torch.cat([x, x])])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_unused_draw_advances_offset(create_rng, x, backend):
    def discard_samples(x):
        rng.normal(size=5)
        return x

    rng = create_rng()
    compile_graph(discard_samples, backend)(x)
    assert rng.offset == 5


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_generators_steps_and_scalars_do_not_recompile(create_rng, x, dynamic):
    def run_step(rng, x, step, scale):
        return rng.normal(x, scale), rng.fold_in(step).normal(size=x.shape)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = compile_graph(run_step, counter, dynamic=dynamic)
    frame_counts = []
    for step in range(2, 20):
        seed = 2**63 + step
        arguments = x.repeat(step), step, step / 3
        assert_all_equal(
            compiled(create_rng(seed), *arguments), run_step(create_rng(seed), *arguments)
        )
        frame_counts.append(counter.frame_count)
    assert frame_counts[-1] == frame_counts[2]  # after a static call, and one with a scale of 1


def test_dynamic_compilation_specializes_device_and_threads():
    def record_graph(graph_module, _):
        calls.extend(x.args for x in graph_module.graph.nodes if "isorand.normal" in str(x.target))
        return lambda *_: (None,)

    # The graph never runs, so this needs no GPU.
    rng, calls = isorand.default_rng(1, xp=torch, threads=3), []
    rng._state.settings = rng._state.settings._replace(device=0)
    compile_graph(lambda rng: rng.normal(size=3), record_graph, dynamic=True)(rng)
    assert calls[-1][3:7] == (torch.device("cuda", 0), None, True, 3)


def test_modules_with_own_generators_share_compiled_code(create_rng, x):
    def run_modules(first, second):
        return first(x), second(x)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = compile_graph(run_modules, counter)
    for seeds in ((1, 2), (3, 4), (5, 6)):
        actual, expected = (
            run(*(DrawingModule(isorand.Generator.normal, create_rng(seed)) for seed in seeds))
            for run in (compiled, run_modules)
        )
        assert_all_equal(actual, expected)
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("ignore:.*lru_cache.*")
def test_untraceable_arguments_run_eagerly(create_rng):
    def draw_items(rng):
        letters, numbers = list("abcdef"), np.arange(6)
        rng.shuffle(letters)
        rng.shuffle(numbers)
        letters += map(str, numbers.tolist())
        return letters, list(rng.permutation(letters)), rng.random(np.int64(2)).tolist()

    assert torch.compile(draw_items, backend="eager")(create_rng()) == draw_items(create_rng())


def test_compiled_function_follows_seed_and_offset(create_rng):
    rng, counter = create_rng(), CompileCounterWithBackend("aot_eager")
    compiled = compile_graph(lambda: (rng.normal(size=3), rng.fold_in(1).normal(size=3)), counter)
    for seed in (5, 2**100, 5):
        rng.seed(seed)
        reference = create_rng(seed)
        rng.offset = reference.offset = 2**64 - 4
        assert_all_equal(
            compiled(), (reference.normal(size=3), reference.fold_in(1).normal(size=3))
        )
    assert counter.frame_count == 1
    with pytest.raises(OverflowError):
        compiled()


def test_compiled_draw_from_batched_keys(create_rng, x):
    def draw_rows(rng):
        return rng.normal(size=(4, 3)), rng.permutation(5), rng.fold_in(2).random()

    compiled = compile_graph(draw_rows)
    for ids in ([1, 2, 3, 4], (x * 9).long()):
        rng, reference = create_rng().fold_in(ids), create_rng().fold_in(ids)
        for _ in range(2):
            assert_all_equal(compiled(rng), draw_rows(reference))
        assert rng.offset == reference.offset


@pytest.mark.parametrize("is_batched", [False, True])
def test_returned_child_is_independent_of_later_seeding(create_rng, is_batched):
    def create_parent(seed):
        return create_rng(seed).fold_in([4, 5]) if is_batched else create_rng(seed)

    def create_children(rng):
        used_child = rng.fold_in(2)
        used_child.normal(size=(2, 3))
        return rng.fold_in(1), used_child, rng.fold_in("a"), rng.fold_in(3)

    def draw_from_grandchild(child):
        return child.fold_in(9).normal(size=(2, 3))

    counter = CompileCounterWithBackend("aot_eager")
    compiled = compile_graph(create_children, counter)
    for seed in (1, 2):
        rng = create_parent(seed)
        actual, expected = compiled(rng), create_children(create_parent(seed))
        rng.seed(99)
        assert compile_graph(draw_from_grandchild)(actual[3]).equal(
            draw_from_grandchild(expected[3])
        )
        assert draw_from_grandchild(actual[2]).equal(draw_from_grandchild(expected[2]))
        assert [child.state for child in actual] == [child.state for child in expected]
    assert counter.frame_count == 1


def test_returned_child_is_independent_of_later_changes_to_numbers(create_rng):
    rng, numbers = create_rng(), ([1, 2], np.array([3, 4]), torch.tensor([5, 6]))
    expected = rng.fold_in(*numbers)
    child = compile_graph(lambda: rng.fold_in(*numbers))()
    for array in numbers:
        array[0] = 0
    assert child.state == expected.state


def test_returned_child_is_accepted_as_generator():
    rng = isorand.default_rng(1)
    child = compile_graph(lambda: rng.fold_in(1))()
    assert isinstance(child, isorand.Generator)
    assert isorand.default_rng(child) is child
    actual, expected = (stats.norm.rvs(size=3, random_state=x) for x in (child, rng.fold_in(1)))
    assert_bitwise_equal(actual, expected)


def test_vmap_child_is_independent_of_later_seeding(create_rng, x):
    def draw_after_seeding(index):
        child = rng.fold_in(index)
        rng.seed(99)
        return child.normal(size=3) + child.fold_in(1).normal(size=3)

    rng, indices = create_rng(), x.long()
    actual = torch.vmap(draw_after_seeding)(indices)
    children = create_rng().fold_in(indices)
    assert actual.equal(children.normal(size=(4, 3)) + children.fold_in(1).normal(size=(4, 3)))


def test_passing_returned_child_to_next_call_does_not_recompile(create_rng):
    def run_step(rng):
        return rng.fold_in(1), rng.normal(size=3) + rng.fold_in(2).normal(size=3)

    counter = CompileCounterWithBackend("aot_eager")
    compiled, rng, reference = compile_graph(run_step, counter), create_rng(), create_rng()
    for _ in range(5):
        (rng, actual), (reference, expected) = compiled(rng), run_step(reference)
        assert actual.equal(expected)
    assert counter.frame_count == 2  # for a Generator, and for a child that compiled code returned


def test_child_continues_after_graph_breaks(create_rng):
    def draw_in_stages(rng, step):
        child = rng.fold_in(step)
        first = child.normal(size=3)
        torch._dynamo.graph_break()
        second = child.normal(size=3)
        child.offset += 2
        return child, (first, second, child.normal(size=3))

    compiled = torch.compile(draw_in_stages, backend="aot_eager")
    for step in range(3):
        (child, actual), (reference, expected) = (
            function(create_rng(), step) for function in (compiled, draw_in_stages)
        )
        assert_all_equal((*actual, child.random(2)), (*expected, reference.random(2)))


UNTRACEABLE_CALLS = {
    "seed": (lambda rng, x: rng.seed(3), "seed and draw outside"),
    "spawn": (lambda rng, x: rng.spawn(1), "seed and draw outside"),
    "list_shuffle": (lambda rng, x: rng.shuffle([1, 2, 3]), "seed and draw outside"),
    "cuda_stream": (lambda rng, x: rng.normal(cuda_stream=0), "cuda_stream must be None"),
    "discrete_gradient": (lambda rng, x: rng.poisson(x), "lam requires grad"),
    "out_shape": (lambda rng, x: rng.normal(size=1, out=x.detach()), "shape of the draw"),
}


@pytest.mark.filterwarnings("ignore:.*lru_cache.*")
@pytest.mark.parametrize("name", UNTRACEABLE_CALLS)
def test_untraceable_call_raises_with_fullgraph(create_rng, x, name):
    (function, message), rng = UNTRACEABLE_CALLS[name], create_rng()
    with pytest.raises(RuntimeError, match=message):
        compile_graph(function)(rng, x.requires_grad_())
    assert rng.offset == 0


def test_invalid_parameter_raises_eager_error(create_rng, x):
    with pytest.raises(ValueError, match="scale must"):
        compile_graph(lambda rng, x: rng.normal(scale=-x))(create_rng(), x)


@pytest.mark.parametrize("tracer", ["make_fx", "export"])
def test_tracer_rejects_seeding_inside_function(create_rng, x, tracer):
    for function in (
        lambda rng, x: create_rng().normal(x),
        lambda rng, x: rng.spawn(1)[0].normal(x),
        lambda rng, x: rng.spawn(1)[0].fold_in(1).normal(x),
        lambda rng, x: rng.seed(1),
        lambda rng, x: setattr(rng.fold_in(1), "offset", 4),
    ):
        with pytest.raises(RuntimeError, match="outside"):
            TRACERS[tracer](function, create_rng(), x)


def test_fake_mode_infers_output_and_preserves_offset(create_rng, device):
    rng = create_rng()
    with FakeTensorMode():
        samples = rng.dirichlet(torch.ones(3, device=device.name), 5, dtype="float32")
    assert (samples.shape, samples.dtype, rng.offset) == ((5, 3), torch.float32, 0)


def test_tracing_does_not_leak_generator(create_rng):
    compiled = compile_graph(lambda rng: rng.normal(size=3))
    compiled(create_rng())
    compiled(rng := create_rng())
    state = weakref.ref(rng._state)
    del rng
    other = create_rng()
    for _ in range(RECENT_HANDLE_COUNT):
        compiled(other)
    assert state() is None


def test_copied_program_shares_stream_and_outlives_generator(create_rng, x):
    reference = create_rng()
    program = export_function(draw_mixture, create_rng(), x).module()
    duplicate = copy.deepcopy(program)
    for module in (program, duplicate, program):
        assert_all_equal(module(x), draw_mixture(reference, x))
    del program, module
    gc.collect()
    assert_all_equal(duplicate(x), draw_mixture(reference, x))


def test_loaded_program_resumes_at_saved_offset(create_rng, x, device, tmp_path):
    def add_noise(rng, x):
        return x + rng.normal(size=x.shape) + rng.fold_in(3).normal(size=x.shape)

    rng, reference, path = create_rng(), create_rng(), tmp_path / "program.pt2"
    program = export_function(add_noise, rng, x)
    assert_bitwise_equal(program.module()(x), add_noise(reference, x))
    torch.export.save(program, path)
    expected = [add_noise(reference, x).tolist() for _ in range(2)]
    code = f"""
import torch, isorand.torch
module = torch.export.load({str(path)!r}).module()
x = torch.tensor({x.tolist()}, dtype=torch.float64, device={device.name!r})
print([module(x).tolist() for _ in range(2)])
"""
    assert run_python(code) == str(expected)
    # In the process that saved it, the program keeps drawing from the generator.
    assert torch.export.load(io.BytesIO(path.read_bytes())).module()(x).tolist() == expected[0]
    assert rng.offset == 8


def test_compile_needs_no_import_of_isorand_torch():
    code = """
import sys, isorand
assert "torch" not in sys.modules
import torch
rng, reference = isorand.default_rng(1, xp=torch), isorand.default_rng(1, xp=torch)
compiled = torch.compile(lambda: rng.normal(size=3), fullgraph=True, backend="eager")
print(compiled().equal(reference.normal(size=3)), "isorand.torch" in sys.modules)
"""
    assert run_python(code) == "True False"


def draw_in_loop(function, create_reference, rows):
    return torch.stack([function(create_reference(), row) for row in rows])


@pytest.mark.parametrize(
    "name",
    mark_others_deep(
        ["no_size", "list", "shard", *COMPOUND_CALLS],
        "list",
        "shard",
        "choice_unique",
        "multivariate_normal",
        "permuted",
    ),
)
def test_vmap_matches_loop(create_rng, x, name):
    function, rows = (ARGUMENT_CALLS | COMPOUND_CALLS)[name], torch.stack([x, 2 * x, x.flip(0)])
    rng, reference = create_rng(), create_rng()
    actual = torch.vmap(partial(function, rng), randomness="different")(rows)
    assert_bitwise_equal(actual, draw_in_loop(function, lambda: reference, rows))
    assert rng.offset == reference.offset
    rng = create_rng()
    actual = torch.vmap(partial(function, rng), in_dims=1, randomness="same")(rows.T)
    assert_bitwise_equal(actual, draw_in_loop(function, create_rng, rows))
    assert rng.offset == reference.offset // len(rows)


@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
def test_nested_vmap_matches_batched_draw(create_rng, x, outer, inner):
    rng, reference, means = create_rng(), create_rng(), x.repeat(6).view(2, 3, 4)
    actual = torch.vmap(torch.vmap(rng.normal, randomness=inner), randomness=outer)(means)
    size = (2 if outer == "different" else 1, 3 if inner == "different" else 1, 4)
    assert_bitwise_equal(actual, reference.normal(x, size=size).expand(2, 3, 4))
    assert rng.offset == reference.offset


@pytest.mark.parametrize("wrap", [lambda f: f, compile_graph], ids=["eager", "compiled"])
def test_vmap_with_children(create_rng, x, wrap):
    def draw_row(row_id, mean):
        keyed, shared = rng.fold_in(row_id, 5), rng.fold_in(9)
        return *(child.normal(mean) for child in (keyed, keyed, shared, shared)), rng.normal(mean)

    rng, reference = create_rng(), create_rng()
    ids, means = torch.tensor([8, 1, 3], device=x.device), x.repeat(3, 1)
    keyed, shared = reference.fold_in(ids, 5), reference.fold_in(9)
    expected = [child.normal(means) for child in (keyed, keyed, shared, shared, reference)]
    assert_all_equal(wrap(torch.vmap(draw_row, randomness="different"))(ids, means), expected)
    assert rng.offset == reference.offset
    default_randomness = wrap(torch.vmap(lambda i: rng.fold_in(i, 5).normal(x)))
    assert_bitwise_equal(default_randomness(ids), expected[0])


def compute_loss(rng, x):
    return (rng.gamma(x, x.square()) + rng.fold_in(2).normal(x.sum(), x)).square().sum()


def compute_eager_gradient(function, x):
    return torch.autograd.grad(function(leaf := x.clone().requires_grad_()), leaf)[0]


GRADIENT_FUNCTIONS = {
    "compile": lambda loss: partial(compute_eager_gradient, compile_graph(loss)),
    "grad": torch.func.grad,
    "jacrev": torch.func.jacrev,
    "compiled_grad": lambda loss: compile_graph(torch.func.grad(loss)),
    "inductor": lambda loss: partial(compute_eager_gradient, compile_graph(loss, "inductor")),
}


@pytest.mark.parametrize(
    "name",
    mark_others_deep(GRADIENT_FUNCTIONS, "compile", "grad", "compiled_grad"),
)
def test_gradient_matches_eager(create_rng, x, name):
    rng, reference = create_rng(), create_rng()
    compute_gradient = GRADIENT_FUNCTIONS[name](lambda x: compute_loss(rng, x))
    for _ in range(2):
        expected = compute_eager_gradient(partial(compute_loss, reference), x)
        torch.testing.assert_close(compute_gradient(x), expected, rtol=1e-13, atol=0)
        assert rng.offset == reference.offset


@pytest.mark.parametrize("order", ["vmap_of_grad", "grad_of_vmap"])
def test_per_row_gradients_use_row_noise(create_rng, x, order):
    rows, rng = torch.stack([x, 2 * x, 3 * x]), create_rng()
    vectorize = partial(torch.vmap, randomness="different")
    if order == "vmap_of_grad":
        actual = vectorize(torch.func.grad(lambda x: rng.normal(0.0, x).sum()))(rows)
    else:
        actual = torch.func.grad(lambda x: vectorize(partial(rng.normal, 0.0))(x).sum())(rows)
    assert_bitwise_equal(actual, create_rng().normal(size=rows.shape))


def test_function_transforms_reject_missing_derivatives(create_rng, x):
    rng = create_rng()
    with pytest.raises(ValueError, match="lam requires grad"):
        torch.func.grad(lambda x: (x * rng.poisson(x)).sum())(x)
    with pytest.raises(ValueError, match="tangent"):
        torch.func.jvp(rng.normal, (x,), (x,))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_compiled_checkpoint_recomputes_child_draws(create_rng, x, use_reentrant):
    def run_block(x):
        child = rng.fold_in(4)
        return (child.normal(x, x) * child.normal(size=4)).sin().sum()

    rng = create_rng()
    compiled = compile_graph(lambda x: checkpoint(run_block, x, use_reentrant=use_reentrant))
    torch.testing.assert_close(
        compute_eager_gradient(compiled, x), compute_eager_gradient(run_block, x)
    )


@pytest.mark.parametrize("origin", ["generator", "child"])
@pytest.mark.parametrize("nesting", ["compile_outside", "compile_inside", "make_fx"])
def test_checkpoint_rejects_outer_generator(create_rng, x, origin, nesting):
    def run_block(x, generator):
        return (x * generator.normal(size=4)).sin().sum()

    def run_model(x):
        generator = rng if origin == "generator" else rng.fold_in(1)
        return checkpoint(block, x, generator, use_reentrant=False)

    rng = create_rng()
    block = compile_graph(run_block) if nesting == "compile_inside" else run_block
    model = torch.compile(run_model, backend="aot_eager") if "outside" in nesting else run_model
    step = partial(compute_eager_gradient, model)
    with pytest.raises(RuntimeError, match="checkpointing"):
        make_fx(lambda x: step(x))(x) if nesting == "make_fx" else step(x)


@pytest.mark.filterwarnings("ignore:.*not a leaf Tensor.*")
def test_compiled_recomputation_rejects_seeding_before_backward_pass(create_rng, x):
    def run_layer(x):
        return (rng.fold_in(1).normal(size=4) * x).sin()

    rng, x = create_rng(), x.requires_grad_()
    compiled = compile_graph(lambda x: checkpoint(run_layer, x, use_reentrant=False).sum())
    (expected,), loss = torch.autograd.grad(run_layer(x).sum(), x), compiled(x)
    rng.offset = 5
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected)
    loss = compiled(x)
    rng.seed(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_cond_accepts_only_child_draws(create_rng, x):
    def run_cond(draw_samples):
        return torch.cond(x.sum() > 0, lambda x: x * draw_samples(), lambda x: x + 1, (x,))

    rng, x = create_rng(), x.requires_grad_()
    with pytest.raises(RuntimeError, match="cond may repeat this draw"):
        run_cond(lambda: rng.normal(size=4))
    run_cond(lambda: rng.fold_in(1).normal(size=4)).sum().backward()
    assert_bitwise_equal(x.grad, rng.fold_in(1).normal(size=4))


def test_compiled_autograd_function_draws_in_both_passes(create_rng, x):
    class ScaleByNoise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * rng.normal(size=4)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * rng.normal(size=4)

    rng = create_rng()
    gradient = compute_eager_gradient(compile_graph(lambda x: ScaleByNoise.apply(x).sum()), x)
    assert_bitwise_equal(gradient, create_rng().normal(size=8)[4:])


def test_functionalize_matches_eager(create_rng, x):
    actual = torch.func.functionalize(partial(draw_mixture, create_rng()))(x)
    assert_all_equal(actual, draw_mixture(create_rng(), x))


@pytest.mark.parametrize("budget", mark_others_deep([0.0, 0.01, 0.5], 0.0, 0.01))
def test_activation_memory_budget_does_not_repeat_reservations(create_rng, x, budget):
    def run_model(rng, x):
        return (x * rng.normal(size=4)).sin().mul(rng.normal(size=4)).sin().sum()

    rng, reference = create_rng(), create_rng()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        actual = compute_eager_gradient(
            partial(torch.compile(run_model, backend="aot_eager"), rng), x
        )
    torch.testing.assert_close(actual, compute_eager_gradient(partial(run_model, reference), x))
    assert rng.offset == reference.offset


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "isorand":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def check_operators(function, rng, x):
    """Run `opcheck` on each operator call that `function` makes, and return their names."""
    graph = make_fx(lambda x: function(rng, x))(x)
    with OperatorRecorder() as recorder:
        graph(x)
    for operator, arguments in recorder.calls:
        if operator is torch.ops.isorand.reserve_offsets.default:
            arguments = (*arguments[:2], 0)  # opcheck expects repeated calls to agree
        torch.library.opcheck(operator, arguments)
    return {operator.__name__.partition(".")[0] for operator, _ in recorder.calls}


def test_opcheck(create_rng, x):
    def draw_samples(rng, x):
        return rng.gamma(x), rng.fold_in(x.long()).permutation(3)

    names = check_operators(draw_samples, create_rng(), x.requires_grad_())
    state_names = {"reserve_offsets", "fold_in", "select_state", "advance_state"}
    assert names == {*state_names, "gamma", "permutation"}


@pytest.mark.deep
def test_opcheck_of_every_method(create_rng, x):
    function = create_call_group([*ELEMENTWISE_CALLS.values(), *COMPOUND_CALLS.values()])
    assert check_operators(function, create_rng(), x) >= OPERATIONS.keys()


@pytest.mark.gpu
def test_reduce_overhead_mode_matches_eager():
    def run_model(rng, x, step):
        noise = rng.normal(size=x.shape) + rng.fold_in(step).normal(x.sin(), x.mean())
        return (noise * x).sum()

    rng, reference = (isorand.default_rng(1, xp=torch, device="cuda") for _ in range(2))
    compiled = torch.compile(run_model, fullgraph=True, mode="reduce-overhead")
    x = torch.linspace(1, 2, 99, dtype=torch.float64, device="cuda")
    for index in range(6):
        step = torch.tensor(index, device="cuda")
        actual = compute_eager_gradient(lambda x, step=step: compiled(rng, x, step), x)
        expected = compute_eager_gradient(lambda x, step=step: run_model(reference, x, step), x)
        torch.testing.assert_close(actual, expected)
        assert rng.offset == reference.offset


@pytest.mark.gpu
def test_captured_compiled_draw_requires_tensor_step():
    rng, step = isorand.default_rng(1, xp=torch, device="cuda"), torch.tensor(0, device="cuda")
    draw_child = compile_graph(lambda step: rng.fold_in(step).normal(size=9))
    draw_parent = compile_graph(lambda step: step + 1 + rng.normal(size=9))
    draw_child(step), draw_parent(step)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        samples = draw_child(step)
    for index in (4, 5):
        step.fill_(index)
        graph.replay()
        assert_bitwise_equal(samples, rng.fold_in(index).normal(size=9))
    with pytest.raises(isorand.CaptureError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        draw_parent(step)
    with pytest.raises(isorand.CaptureError, match="has captured"):
        rng.seed(2)


@pytest.mark.gpu
def test_capture_rejects_compiled_draw_from_batched_keys():
    ids = torch.arange(3, device="cuda")
    rng = isorand.default_rng(1, xp=torch, device="cuda").fold_in(ids)
    draw_rows = compile_graph(lambda: rng.normal(size=(3, 9)))
    draw_rows()
    with pytest.raises(isorand.CaptureError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        ids.add_(1)  # PyTorch warns about an empty graph
        draw_rows()
    assert rng.offset == 9
