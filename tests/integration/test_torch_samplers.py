"""User-defined samplers under torch.compile, torch.export and vmap give the eager samples."""

import io

import pytest
import torch
from helpers.arrays import assert_bitwise_equal
from helpers.torch_marks import COMPILER_MARKS
from helpers.user_samplers import sample_shifted_gamma, simulate_walk
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import isorand

pytestmark = COMPILER_MARKS


@pytest.fixture
def create_rng(device):
    return lambda: isorand.default_rng(1, xp=torch, device=device.name)


@pytest.fixture
def x(device):
    return torch.linspace(1, 2, 6, dtype=torch.float64, device=device.name)


def draw_both(rng, x, step_count, shift):
    walks = rng.draw_samples(simulate_walk, x, step_count, size=len(x))
    return walks[:, 1] + rng.draw_samples(sample_shifted_gamma, x, shift=shift)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.deep)])
def test_compiled_draws_match_eager(create_rng, x, backend):
    counter, rng, reference = CompileCounterWithBackend(backend), create_rng(), create_rng()
    compiled = torch.compile(draw_both, fullgraph=True, backend=counter)
    for length in (6, 5, 4, 3):
        arguments = x[:length].clone(), length - 1, length / 8
        assert_bitwise_equal(compiled(rng, *arguments), draw_both(reference, *arguments))
    assert (rng.offset, counter.frame_count) == (reference.offset, 2)


def test_compiled_function_follows_changed_sampler(create_rng):
    number, rng = [1.0], create_rng()
    sampler, counter = (
        isorand.define_sampler(lambda rng: number[0]),
        CompileCounterWithBackend("eager"),
    )
    compiled = torch.compile(
        lambda: rng.draw_samples(sampler, size=2), fullgraph=True, backend=counter
    )
    for number[0] in (1.0, 1.0, 2.0, 2.0):
        assert compiled().tolist() == number * 2
    assert counter.frame_count == 2


def test_tracing_error_reaches_caller_of_compiled_function(create_rng):
    sampler, rng = isorand.define_sampler(lambda rng: max(rng.normal(), 0)), create_rng()
    with pytest.raises(TypeError, match="no truth value"):
        torch.compile(lambda: rng.draw_samples(sampler, size=2), backend="eager")()


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_round_trips(create_rng, x, strict):
    rng = create_rng()

    class Model(torch.nn.Module):
        def forward(self, x):
            return draw_both(rng.fold_in(3), x, 4, 0.5)

    buffer = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (x,), strict=strict), buffer)
    buffer.seek(0)
    assert_bitwise_equal(torch.export.load(buffer).module()(x), Model()(x))


def test_vmap_matches_rows(create_rng, x):
    rng, ids = create_rng(), torch.tensor([5, 3], device=x.device)

    def draw_row(row_id, table, shape):
        child = rng.fold_in(row_id)
        walks = child.draw_samples(simulate_walk, table, 6, size=6)
        return walks[:, 0] + child.draw_samples(sample_shifted_gamma, shape, size=6)

    tables = torch.stack([x, 2 * x])
    expected = torch.stack([draw_row(int(ids[i]), tables[i], float(x[i])) for i in range(2)])
    assert_bitwise_equal(torch.vmap(draw_row, randomness="different")(ids, tables, x[:2]), expected)


def test_vmap_with_different_randomness_and_batched_scalar(create_rng, x):
    rng = create_rng()
    draw_rows = torch.vmap(
        lambda a: rng.draw_samples(sample_shifted_gamma, a), randomness="different"
    )
    assert_bitwise_equal(draw_rows(x), create_rng().draw_samples(sample_shifted_gamma, x))
    with pytest.raises(ValueError, match="shape must be at least 0"):
        draw_rows(-x)


def test_gradient_of_argument_is_rejected(create_rng, x):
    rng = create_rng()

    def draw_sum(shape):
        return rng.fold_in(0).draw_samples(sample_shifted_gamma, shape).sum()

    for function in (draw_sum, torch.func.grad(draw_sum)):
        with pytest.raises(ValueError, match="shape requires grad"):
            function(x.clone().requires_grad_())
    gradient = torch.func.grad(lambda scale: scale * draw_sum(x))(x[0])
    assert_bitwise_equal(gradient, draw_sum(x))


def test_opcheck(create_rng, x):
    rng = create_rng()
    graph = make_fx(lambda table: rng.draw_samples(simulate_walk, table, 6, size=6))(x).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.isorand.draw_samples.default)
    arguments = torch.tensor([1, 0, 5]), *node.args[1:-3], [x], *node.args[-2:]
    torch.library.opcheck(node.target, arguments)
