"""PyTorch's operators, gradients and layers use the engine of the generator that they are given."""

import io

import pytest
import torch
from helpers.arrays import assert_bitwise_equal
from helpers.torch_marks import COMPILER_MARKS
from torch.fx.experimental.proxy_tensor import make_fx

import isorand
import isorand.torch

pytestmark = COMPILER_MARKS


@pytest.fixture
def create_rng(device):
    return lambda engine="ars": isorand.default_rng(1, xp=torch, device=device.name, engine=engine)


@pytest.fixture
def x(device):
    return torch.linspace(1, 2, 200, dtype=torch.float64, device=device.name)


def draw_from_children(rng, x):
    rows = rng.fold_in(torch.arange(2, device=x.device), "name")
    child = rng.fold_in(3)
    return rng.normal(x) + child.normal(x) + child.normal(x) + rows.normal(size=(2, len(x)))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.deep)])
def test_compiled_function_follows_each_generator(create_rng, x, backend):
    function = torch.compile(draw_from_children, fullgraph=True, backend=backend)
    for engine in ("philox", "ars", "philox"):
        rng, reference = create_rng(engine), create_rng(engine)
        assert_bitwise_equal(function(rng, x), draw_from_children(reference, x))
        assert rng.state == reference.state


def test_traced_graph_with_batched_keys(create_rng, x):
    rng, reference = (create_rng().fold_in([4, 5]) for _ in range(2))
    graph = make_fx(lambda x: x * rng.normal(size=(2, 200)) + rng.fold_in(1).normal(size=(2, 200)))(
        x
    )
    reference.offset = rng.offset
    expected = x * reference.normal(size=(2, 200)) + reference.fold_in(1).normal(size=(2, 200))
    assert_bitwise_equal(graph(x), expected)


@pytest.mark.deep
def test_exported_program_keeps_the_engine(create_rng, x):
    class DrawingModule(torch.nn.Module):
        rng = create_rng()

        def forward(self, x):
            return draw_from_children(self.rng, x)

    torch.export.save(torch.export.export(DrawingModule(), (x,)), file := io.BytesIO())
    file.seek(0)
    assert_bitwise_equal(torch.export.load(file).module()(x), draw_from_children(create_rng(), x))


@isorand.define_sampler
def draw_second_normal(rng, loc):
    rng.normal()
    return rng.normal(loc)


def test_traced_user_sampler(create_rng, x):
    rng = create_rng()
    graph = make_fx(lambda x: rng.fold_in(2).draw_samples(draw_second_normal, x))(x)
    assert_bitwise_equal(graph(x), create_rng().fold_in(2).draw_samples(draw_second_normal, x))


def test_vmap(create_rng, x):
    rng, ids = create_rng(), torch.arange(3, device=x.device)
    keyed_rows = torch.vmap(lambda i: rng.fold_in(i).normal(x))(ids)
    assert_bitwise_equal(keyed_rows, create_rng().fold_in(ids).normal(x, size=(3, 200)))
    rows = torch.vmap(rng.normal, randomness="different")(x.expand(3, 200))
    assert_bitwise_equal(rows, create_rng().normal(x, size=(3, 200)))


@pytest.mark.parametrize("route", ["native", "python", "batched", "compiled", "functional"])
def test_gradient_regenerates_the_same_noise(create_rng, x, route):
    rng, reference = (create_rng().fold_in([4] if route == "batched" else 4) for _ in range(2))
    shard = slice(None) if route == "python" else None

    def compute_loss(scale):
        return rng.normal(0.0, scale, size=(1, 200), shard=shard).sum()

    if route == "functional":
        gradient = torch.func.grad(compute_loss)(x)
    else:
        compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
        loss = (compiled if route == "compiled" else compute_loss)(x.requires_grad_())
        (gradient,) = torch.autograd.grad(loss, x)
    assert_bitwise_equal(gradient, reference.normal(size=(1, 200))[0])


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("number", [3, [3, 4]], ids=str)
def test_dropout_key(create_rng, x, is_compiled, number):
    rng, x = create_rng(), x.view(2, 100).requires_grad_()
    key = rng.fold_in(number)

    def apply_dropout(x):
        lazy_key = rng.fold_in(torch.tensor(number))
        return isorand.torch.dropout(x, key=key) + isorand.torch.dropout(x, key=lazy_key)

    compiled = torch.compile(apply_dropout, fullgraph=True, backend="aot_eager")
    result = (compiled if is_compiled else apply_dropout)(x)
    scales = 4.0 * ~rng.fold_in(number).bernoulli(0.5, size=x.shape)
    assert_bitwise_equal(result.detach(), x.detach() * scales)
    assert_bitwise_equal(torch.autograd.grad(result.sum(), x)[0], scales.double())


def test_gumbel_softmax_key(create_rng, x):
    expected = (x + create_rng().gumbel(size=200)).softmax(-1)
    torch.testing.assert_close(isorand.torch.gumbel_softmax(x, key=create_rng()), expected)


def test_initializer(create_rng, x):
    isorand.torch.init.normal_(x, generator=create_rng())
    assert_bitwise_equal(x, create_rng().normal(size=200))


def test_state_of_unknown_length_is_rejected():
    options = [4], torch.uint32, torch.device("cpu"), None, True, None
    with pytest.raises(ValueError, match="must have length 3 or 4; got 5"):
        torch.ops.isorand.bits(torch.zeros(5, dtype=torch.int64), *options)
