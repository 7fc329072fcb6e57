"""Native code completes a repeated call, with the values and the errors of the Python path."""

import gc
import itertools
import sys
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.compound_cases import COMPOUND_CASES, create_logits, shuffle_and_return
from helpers.dispatch_paths import OpaqueInt, expect_native_hits
from helpers.sampler_cases import CASES
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

import isorand
from isorand._core.arrays import load_adapter
from isorand._core.dispatch import plan_cache
from isorand._core.operations.operation import Role
from isorand._core.operations.registry import OPERATIONS
from isorand._core.runtime.launch_plan import ALIGNMENT_COUNT
from isorand._core.runtime.linked_plan import LinkedPlan
from isorand.debug import clear_plan_cache, get_plan_cache_info

REPEAT_COUNT = 4
RAMP = np.arange(1.0, 36).reshape(7, 5)
# One case for each method and option.
ELEMENTWISE_CASES = list({(x.method, x.options): x for x in reversed(CASES)}.values())


class Library(NamedTuple):
    """An array library on one device. It keeps every array alive, so each has a new address."""

    xp: Any
    device: str
    arrays: list

    def create_rng(self):
        return isorand.default_rng(3, xp=self.xp, device=self.device)

    def create_array(self, values):
        copy = np.array(values)
        array = torch.tensor(copy, device=self.device) if self.xp is torch else self.xp.array(copy)
        self.arrays.append(array)
        return array


@pytest.fixture(
    params=[
        "numpy-cpu",
        "torch-cpu",
        pytest.param("torch-cuda", marks=pytest.mark.gpu),
        pytest.param("cupy-cuda", marks=pytest.mark.gpu),
    ]
)
def library(request):
    name, device_name = request.param.split("-")
    # Native code can read a library's arrays only once its adapter is loaded.
    return Library(load_adapter(name).namespace, device_name, [])


def assert_native_matches_python(create_rng, draw, step_count=REPEAT_COUNT):
    """Assert that after `draw(rng, 0)`, each `draw(rng, step)` is native, and equals a miss."""
    reference, rng, expected_results = create_rng(), create_rng(), []
    for step in range(step_count):
        clear_plan_cache()
        expected_results.append(draw(reference, step))
        assert get_plan_cache_info().misses
    clear_plan_cache()
    results = [draw(rng, 0)]
    for step in range(1, step_count):
        with expect_native_hits():
            results.append(draw(rng, step))
    for actual, expected in zip(results, expected_results, strict=True):
        assert type(actual) is type(expected)
        assert_bitwise_equal(actual, expected)
    assert rng.offset == reference.offset


@pytest.mark.parametrize("case", ELEMENTWISE_CASES, ids=str)
def test_elementwise_method_hits_at_any_size(library, case):
    sizes = [5, 1, 1000, (3, 7), (2, 1, 4), 2**18 + 1, 2**20 + 3]
    assert_native_matches_python(
        library.create_rng, lambda rng, step: case.draw_samples(rng, size=sizes[step]), len(sizes)
    )


@pytest.mark.parametrize("case", ELEMENTWISE_CASES, ids=str)
def test_elementwise_method_hits_without_size(device, case):
    assert_native_matches_python(device.create_rng, lambda rng, _: case.draw_samples(rng))


@pytest.mark.parametrize("has_items", [False, True])
def test_uniform_choice_hits_at_any_size(library, has_items):
    def draw_samples(rng, step):
        a = library.create_array(np.arange(9.0 + step)) if has_items else 9 + step
        return rng.choice(a, [5, 1, (3, 7), 2**18 + 1][step])

    assert_native_matches_python(library.create_rng, draw_samples)


@pytest.mark.parametrize(
    "options", [{"replace": False}, {"p": np.full(50, 0.02)}], ids=["distinct", "p"]
)
def test_other_choices_have_a_plan_for_each_size(options):
    expected = isorand.default_rng(0).choice(50, 50, **options)
    for size in (50, 50, 3, 4, 3):
        assert_bitwise_equal(isorand.default_rng(0).choice(50, size, **options), expected[:size])


def shuffle_range(rng, length):
    rng.shuffle(items := np.arange(length))
    return items


@pytest.mark.parametrize("draw", [isorand.Generator.permutation, shuffle_range])
def test_permutation_lengths_share_a_plan(draw):
    lengths = [1, 2, *range(17, 33)]
    # The plan for batched keys is built for the exact length.
    expected = [isorand.default_rng(0).fold_in([7]).permutation(n)[0] for n in lengths]
    clear_plan_cache()
    for _ in range(2):
        for length, order in zip(lengths, expected, strict=True):
            assert_bitwise_equal(draw(rng := isorand.default_rng(0).fold_in(7), length), order)
            assert rng.offset == length
    assert get_plan_cache_info()[:3] == (len(lengths), len(lengths) - 2, 2)


SHARDED_DRAWS = {
    "normal": lambda rng, _, **options: rng.normal(**options),
    "bits": lambda rng, _, **options: rng.bits(**options),
    "dirichlet": lambda rng, alpha, **options: rng.dirichlet(alpha, **options),
}


@pytest.mark.parametrize("name", SHARDED_DRAWS)
@pytest.mark.parametrize(
    ("size", "shards"),
    [
        (50, np.s_[7:12, :5, 45:, 45:99, np.int64(1) : 6]),
        ((6, 11), [np.s_[1:3, 2:7], np.s_[4:, 5:10], np.s_[:2, 6:]]),
        ((6, 11, 3), [np.s_[2, 1:5], np.s_[5, 7:], np.s_[0, :4]]),
        ((6, 11), [3, 0, 5]),
    ],
)
def test_shard_hits_at_any_start(device, name, size, shards):
    draw, rng, reference = SHARDED_DRAWS[name], device.create_rng(), device.create_rng()
    alpha = Library(device.xp, device.name, []).create_array(np.ones(3))
    draw(device.create_rng(), alpha, size=size, shard=shards[0])
    for shard in shards:
        expected = to_numpy(draw(reference, alpha, size=size))[shard]
        with expect_native_hits():
            assert_bitwise_equal(draw(rng, alpha, size=size, shard=shard), expected)
    assert rng.offset == reference.offset


@pytest.mark.parametrize("key_shape", [(), (4,)])
def test_shards_with_steps_or_keys_share_a_plan(key_shape):
    rng = isorand.default_rng(0).fold_in(np.arange(4) if key_shape else 1)
    whole = rng.normal(size=(4, 30))
    clear_plan_cache()
    for start in (-1, 20, 13, 20):
        rng.offset, shard = 0, np.s_[1:3, start : start - 9 : -2]
        assert_bitwise_equal(rng.normal(size=(4, 30), shard=shard), whole[shard])
    assert get_plan_cache_info()[:3] == (1, 2, 1)


def test_failed_shard_restores_offset():
    rng = isorand.default_rng(0)
    rng.normal(0, 1, 9, shard=np.s_[1:3]), rng.normal(0, 1, 9, shard=8)
    with pytest.raises(ValueError, match="scale"):
        rng.normal(0, -1, 9, shard=np.s_[5:7])
    with pytest.raises(ValueError, match="shard"):
        rng.normal(0, 1, 9, shard=9)
    assert rng.offset == 18


def test_contiguous_parameter_and_output_hit_at_any_size(library):
    def draw_samples(rng, step):
        shape = library.create_array(np.linspace(0.1, 9, 3 * 50**step))
        return rng.gamma(shape, out=library.create_array(np.zeros(len(shape))))

    assert_native_matches_python(library.create_rng, draw_samples)


@pytest.mark.parametrize("name", COMPOUND_CASES)
def test_compound_method_hits_at_new_addresses(device, name):
    library = Library(device.xp, device.name, [])
    assert_native_matches_python(
        library.create_rng, lambda rng, _: COMPOUND_CASES[name](rng, library.create_array), 2
    )


# Each is a function of a generator, `Library.create_array` and a step that changes its values.
CALLS = {
    "normal": lambda rng, new, i: rng.normal(-i, 0.5**i, 9),
    "normal, NumPy scalars": lambda rng, new, i: rng.normal(np.int64(i), np.float64(i), 9),
    "normal, array": lambda rng, new, i: rng.normal(new(RAMP + i), 2.0 + i),
    "normal, out": lambda rng, new, i: rng.normal(i, out=new(np.zeros(9 + i))),
    "normal, strided out": lambda rng, new, i: rng.normal(i, out=new(RAMP)[::2, 1:]),
    "normal, unchecked": lambda rng, new, i: rng.normal(0, new(RAMP - 9 * i), check=False),
    "gamma, each regime": lambda rng, new, i: rng.gamma(0.01 * 10**i, size=99, dtype="float32"),
    "poisson, each regime": lambda rng, new, i: rng.poisson(100.0**i, 99),
    "poisson, transposed": lambda rng, new, i: rng.poisson(new(RAMP + i).T, (3, 5, 7)),
    "integers": lambda rng, new, i: rng.integers(-i, 1000 ** (2 * i), 99),
    "categorical": lambda rng, new, i: rng.categorical(
        logits=new(RAMP), temperature=2.0 + i, top_k=2 + i, top_p=0.9 - i / 10, size=(9, 7)
    ),
    "choice": lambda rng, new, i: rng.choice(10 + i, 99),
    "choice, items": lambda rng, new, i: rng.choice(new(RAMP + i), 9),
    "choice, weighted items": lambda rng, new, i: rng.choice(
        new(RAMP + i), 9, p=new(np.roll([0.5, 0.25, 0.25, 0, 0], i)), axis=1
    ),
    "choice, distinct items": lambda rng, new, i: rng.choice(new(RAMP + i), 3, replace=False),
    "permutation": lambda rng, new, i: rng.permutation(9, out=new(np.zeros(9, "int64"))),
    "permutation, items": lambda rng, new, i: rng.permutation(new(RAMP + i)),
    "permuted": lambda rng, new, i: rng.permuted(new(RAMP + i), axis=1),
    "shuffle, vector": lambda rng, new, i: shuffle_and_return(rng, new(RAMP.ravel() + i)),
    "shuffle, rows": lambda rng, new, i: shuffle_and_return(rng, new(RAMP + i)),
    "shuffle, columns": lambda rng, new, i: shuffle_and_return(rng, new(RAMP + i), 1),
    "shuffle, list": lambda rng, new, i: shuffle_and_return(rng, list(range(i, i + 9))),
    "dirichlet": lambda rng, new, i: rng.dirichlet(new(RAMP + i), out=new(RAMP)),
    "multinomial": lambda rng, new, i: rng.multinomial(10**i, new([0.25, 0.75]), 9),
    "multivariate_hypergeometric": lambda rng, new, i: rng.multivariate_hypergeometric(
        new([5 + i, 7]), 3 + i, 9
    ),
    "multivariate_normal": lambda rng, new, i: rng.multivariate_normal(
        new([i, 0.5]), new(np.eye(2) + i), 9
    ),
    "draw_tokens": lambda rng, new, i: rng.draw_tokens(
        new(RAMP), temperature=2.0 + i, distinct_count=2
    )[0],
    "verify_draft_tokens": lambda rng, new, i: rng.verify_draft_tokens(
        new([i % 2]), new([[0.5, 0.5]]), new([[0.25, 0.75]] * 2), size=9
    )[0],
    "wishart": lambda rng, new, i: rng.wishart(2.5 + i, new(np.eye(2) + i), 9),
}


@pytest.mark.parametrize("name", CALLS)
def test_call_hits_with_new_scalars_and_addresses(library, name):
    assert_native_matches_python(
        library.create_rng, lambda rng, step: CALLS[name](rng, library.create_array, step)
    )


def test_cases_cover_registry():
    names = {case.method for case in ELEMENTWISE_CASES} | {x.split(",")[0] for x in CALLS}
    assert names >= set(OPERATIONS)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, x: rng.normal(x, 2.0, (7, 5)),
        lambda rng, x: rng.normal(size=(7, 3), dtype="float32"),
        lambda rng, x: rng.gamma(x[1], x[:5, :1], size=(7, 11), shard=np.s_[2:, 3:8]),
        lambda rng, x: rng.bits(size=(7, 16), shard=np.s_[::2, 4:8]),
        lambda rng, x: rng.bernoulli(0.3, out=x.reshape(5, 7).T),
        lambda rng, x: rng.categorical(x, size=7),
    ],
)
@pytest.mark.parametrize("is_batched", [False, True])
def test_one_plan_serves_every_offset_alignment(library, draw, is_batched):
    def draw_at_offset(rng, step):
        if is_batched:
            ids = np.arange(7) + step  # on a CPU, NumPy holds the keys of every library
            rng = rng.fold_in(ids if library.device == "cpu" else library.create_array(ids))
            assert rng._state.batch_shape == (7,)
        rng.offset = 2**32 - 4 + step
        return draw(rng, library.create_array(RAMP + step))

    assert_native_matches_python(library.create_rng, draw_at_offset, ALIGNMENT_COUNT + 1)


@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, i: rng.normal([i, 2], (0.5, i), (3, 2)),
        lambda rng, i: rng.integers([-i, 2**62 + i], 2**62 + 9),
        lambda rng, i: rng.poisson([[0.5, i], [7, 99]]),
        lambda rng, i: rng.dirichlet([1 + i, 0.5], 3),
        lambda rng, i: rng.dirichlet([1 + i, 0.5], 2**17),  # in several chunks
        lambda rng, i: rng.choice(3, 9, p=[i / 4, 0.25, 0.75 - i / 4]),
        lambda rng, i: rng.choice([i, 5, 7], 9),
        lambda rng, i: rng.multinomial([i, 9], [0.25, 0.75]),
    ],
)
def test_short_lists_hit_on_cpu(xp, draw):
    assert_native_matches_python(lambda: isorand.default_rng(3, xp=xp), draw)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("gamma", {"shape": 2.5}), ("dirichlet", {"alpha": np.array([1.0, 2, 3])})],
)
@pytest.mark.parametrize("has_offset", [False, True])
def test_plan_run_hits(library, name, parameters, has_offset):
    parameters = {k: library.create_array(x) if np.ndim(x) else x for k, x in parameters.items()}

    def create_plan():
        options = {"size": 9, "dtype": "float16", "seed": 3, "device": library.device}
        plan = isorand.Plan(name, **options, **parameters)
        assert (plan.workspace_size > 0) == (name == "dirichlet")
        return plan

    def run_plan(plan, step):
        out = library.create_array(np.zeros(plan.shape, "float16"))
        workspace = library.create_array(np.zeros(plan.workspace_size + 16, "uint8"))
        return plan.run(
            out, offset=2**40 * step + step if has_offset else None, workspace=workspace
        )

    assert_native_matches_python(create_plan, run_plan)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32], ids=str)
def test_host_scalar_tensor_hits_at_any_size(device, dtype):
    load_adapter("torch")
    rng, reference = (isorand.default_rng(0, xp=torch, device=device.name) for _ in range(2))
    method = "normal" if dtype.is_floating_point else "integers"
    numbers = torch.tensor([-9, -3, 2], dtype=dtype)
    for generator in (rng, reference):
        getattr(generator, method)(numbers[0], 5, size=1)
    for size, number in enumerate(numbers, 2):
        expected = getattr(reference, method)(number.item(), 5, size=size)
        with expect_native_hits():
            assert_bitwise_equal(getattr(rng, method)(number, 5, size=size), expected)


def test_scalar_tensor_keeps_its_kind_in_a_sampler():
    sampler = isorand.define_sampler(lambda rng, number: number + 1)
    rng = isorand.default_rng(0, xp=torch)
    for number in (3, 3, 4, 0.5, 0.5, 1.5):
        assert rng.draw_samples(sampler, torch.tensor(number)).item() == number + 1


@pytest.mark.parametrize("size", [[3, 4], np.int32(3), (np.uint8(3), 4), np.array(3)], ids=repr)
def test_size_forms_hit(size):
    assert_native_matches_python(lambda: isorand.default_rng(0), lambda rng, _: rng.random(size))


def test_size_list_is_reread():
    rng, size = isorand.default_rng(0), [3, 4]
    for size[1] in (4, 4, 5, 4):
        assert rng.random(size).shape == tuple(size)


def test_hit_rereads_array_and_increments_tensor_version(device):
    load_adapter("torch")  # otherwise the first call has no signature, and caches no native entry
    rng, logits = isorand.default_rng(0, xp=torch, device=device.name), create_logits(9, 3, 2000)
    tensor = torch.ones(3, 2000, device=device.name)
    out = torch.empty(3, dtype=int, device=device.name)
    rng.categorical(logits=tensor, top_k=9, out=out)
    rng.offset = 0
    for step, expected in enumerate(isorand.default_rng(0).categorical(logits=logits, top_k=9)):
        version = out._version
        tensor.copy_(torch.tensor(logits[step]))
        with expect_native_hits():
            assert rng.categorical(logits=tensor, top_k=9, out=out) is out
        assert_bitwise_equal(out, expected)
        assert out._version > version


def get_outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options).tobytes()
    except (ValueError, OverflowError) as error:
        return error.args


def test_bounds_beyond_int64_hit():
    rng, reference = isorand.default_rng(0), isorand.default_rng(0)
    for generator in (rng, reference):
        generator.integers(0, 9, 5, dtype="uint64")
    with expect_native_hits():
        samples = rng.integers(2**63, 2**64, 5, dtype="uint64")
    low = np.full(5, 2**63, "uint64")
    assert (samples == reference.integers(low, 2**64 - 1, dtype="uint64", endpoint=True)).all()
    for high in (2**64 + 1, 2**65 + 5, 2**128 + 5):
        with pytest.raises(ValueError, match="high"):
            rng.integers(0, high, 5, dtype="uint64")


@pytest.mark.parametrize("case", [x for x in ELEMENTWISE_CASES if x.parameters], ids=str)
def test_native_scalar_check_matches_python(case):
    reals = [np.nan, -np.inf, -1.0, -0.0, 0.0, 5e-324, 0.5, 1.0, 2, 1e19, 1.7e308, np.inf]
    integers = [-(2**63), -1, 0, 1, 7, 2**32, 2**63 - 1, 2**63, 2**64]
    parameters = [x for x in OPERATIONS[case.method].parameters.values() if x.is_numeric]
    stride = 2 if len(parameters) > 3 else 1
    axes = [integers if x.role is Role.INTEGER else reals[::stride] for x in parameters]
    rng, reference = isorand.default_rng(0), isorand.default_rng(0)
    case.draw_samples(isorand.default_rng(0), size=3)
    for values in itertools.product(*axes):
        expected = get_outcome(case.draw_samples, reference, values, size=OpaqueInt(3))
        hit_count = get_plan_cache_info().native_hits
        assert get_outcome(case.draw_samples, rng, values, size=3) == expected, values
        assert get_plan_cache_info().native_hits - hit_count == isinstance(expected, bytes), values
    assert rng.offset == reference.offset > 0


def test_hit_checks_scalar_against_dtype_range(device):
    rng = device.create_rng()
    rng.poisson(1.0, 3, dtype="int32")
    with expect_native_hits():
        rng.poisson(2e9, 3, dtype="int32")
    with pytest.raises(ValueError, match="int32"):
        rng.poisson(3e9, 3, dtype="int32")
    assert rng.offset == 6


def test_hit_checks_arrays_overlap_and_end_of_stream(library):
    rng, memory = library.create_rng(), library.create_array(np.ones(20))
    rng.dirichlet(memory[:8], out=memory[12:])
    with expect_native_hits():
        rng.dirichlet(memory[8:16], out=memory[:8])
        rng.dirichlet(memory[:8], out=memory[8:16])
    for alpha, out in ((np.s_[:8], np.s_[7:15]), (np.s_[7:15], np.s_[:8])):
        with pytest.raises(ValueError, match="must not overlap alpha"):
            rng.dirichlet(memory[alpha], out=memory[out])
    memory[3] = -1
    with pytest.raises(ValueError, match="alpha must be at least 0"):
        rng.dirichlet(memory[:8], out=memory[12:])
    assert rng.offset == 24
    rng.offset, memory[3] = 2**64 - 9, 1
    with expect_native_hits():
        rng.dirichlet(memory[:8], out=memory[12:])
    rng.offset = 2**64 - 8
    with pytest.raises(OverflowError):
        rng.dirichlet(memory[:8], out=memory[12:])
    assert rng.offset == 2**64 - 8


@pytest.mark.parametrize("start", [0, 1, 999])
def test_hit_detects_elementwise_output_that_overlaps_parameter(library, start):
    values = np.linspace(0.1, 9, 2000)
    expected = isorand.default_rng(3).gamma(values[:1000])
    for _ in range(2):
        memory = library.create_array(values)
        library.create_rng().gamma(memory[:1000], out=memory[1000:])
        actual = library.create_rng().gamma(memory[:1000], out=memory[start : start + 1000])
        assert_bitwise_equal(actual, expected)


@pytest.mark.parametrize("key", [np.s_[:], np.s_[::2]])
def test_hit_rejects_read_only_and_self_overlapping_output(key):
    rng, out = isorand.default_rng(0), np.zeros(8)[key]
    for draw in (lambda x: rng.normal(out=x), rng.shuffle):
        out.flags.writeable = True
        draw(out)
        with expect_native_hits():
            draw(out)
        with pytest.raises(ValueError, match="overlaps itself"):
            draw(np.lib.stride_tricks.as_strided(out, strides=(0,)))
        out.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            draw(out)
    assert rng.offset == 4 * out.size


def test_hit_checks_size_against_output(library):
    rng, out = library.create_rng(), library.create_array(np.zeros((2, 3)))
    rng.normal(size=(2, 3), out=out)
    for size in (6, (3, 2), (2, 4), (2, 3, 1), (2, -3)):
        with pytest.raises(ValueError, match="size"):
            rng.normal(size=size, out=out)
    assert rng.offset == 6


def test_plan_hit_checks_workspace_and_offset(library):
    options = {"size": None, "dtype": "int64", "seed": 0, "device": library.device}
    plan = isorand.Plan("permutation", x=4, **options)
    length = plan.workspace_size // 8
    memory = library.create_array(np.zeros(length + 8, "int64"))
    out, workspace = memory[:4], memory[4 : 4 + length]
    plan.run(out, workspace=workspace)
    with expect_native_hits():
        plan.run(out, workspace=workspace)
    for start, message in [(2, "overlaps out"), (5, "aligned")]:
        with pytest.raises(isorand.InvalidProblemError, match=message):
            plan.run(out, workspace=memory[start : start + length])
    with pytest.raises(isorand.BufferTooSmallError):
        plan.run(out)
    with pytest.raises(isorand.InvalidProblemError, match="offset must be at least 0"):
        plan.run(out, offset=-1, workspace=workspace)
    with pytest.raises(OverflowError):
        plan.run(out, offset=2**64 - 4, workspace=workspace)
    assert plan.offset == 8


def assert_variants_are_distinguished(draw, variants):
    """Assert that the cache entries of the other variants never change a variant's result."""
    expected_results = []
    for variant in variants:
        clear_plan_cache()
        expected_results.append(draw(variant))
    for _ in range(2):
        for variant, expected in zip(variants, expected_results, strict=True):
            assert_bitwise_equal(draw(variant), expected)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [1.0, 0.5, 1, 0.0, -0.0, 2]),
        ("top_k", [None, 0, 1, 2, 35]),
        ("top_p", [None, 1.0, 0.5, 1]),
        ("min_p", [None, 0.0, 0.5, -0.0, 0]),
    ],
)
def test_special_values_select_their_own_plans(device, name, values):
    logits = device.create_array(np.log(RAMP))
    assert_variants_are_distinguished(
        lambda x: device.create_rng().categorical(logits=logits, size=(99, 7), **{name: x}), values
    )
    with pytest.raises(ValueError, match=name):
        device.create_rng().categorical(logits=logits, size=(99, 7), **{name: -1.5})


def test_sign_of_zero_reaches_kernel(device):
    assert_variants_are_distinguished(
        lambda loc: device.create_rng().normal(loc, 0.0, 99), [0.0, -0.0, 0]
    )


def test_changed_dtype_or_layout_selects_another_plan(library):
    square = library.create_array(RAMP[:5])
    arrays = [library.create_array(RAMP[:5].astype(x)) for x in ("int64", "float32", "int32")]
    arrays += [square, square.T, square.reshape(25), square[:1], square[:, :1]]
    arrays += [square[::2], square[:, :3].T]  # both are strided, and their shapes are equal
    assert_variants_are_distinguished(lambda loc: library.create_rng().normal(loc), arrays)

    def fill_output(variant):
        dtype, is_transposed = variant
        out = library.create_array(np.zeros((5, 5), dtype))
        return library.create_rng().normal(out=out.T if is_transposed else out)

    variants = list(itertools.product(["float64", "float32"], [False, True]))
    assert_variants_are_distinguished(fill_output, variants)


def test_changed_check_option_selects_another_plan(library):
    rng, invalid_scale = library.create_rng(), library.create_array(-RAMP)
    clear_plan_cache()
    for _ in range(2):
        assert np.isnan(to_numpy(rng.normal(0, invalid_scale, check=False))).all()
        with pytest.raises(ValueError, match="scale"):
            rng.normal(0, invalid_scale, check=True)


def test_changed_settings_select_another_plan(device):
    assert_variants_are_distinguished(
        lambda dtype: device.create_rng(dtype=dtype).normal(size=9), ["float64", "float32"]
    )
    for xp in (np, torch, np, torch):
        result = isorand.default_rng(0, xp=xp).normal(size=9)
        assert isinstance(result, torch.Tensor) == (xp is torch)


def test_byte_order_and_list_item_type_select_another_plan():
    assert_variants_are_distinguished(
        lambda x: isorand.default_rng(0).normal(x),
        [np.arange(4.0), np.arange(4.0).astype(">f8"), [0, 1, 2, 3], [0.0, 1, 2, 3.5]],
    )


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_fake_tensor_mode_bypasses_cached_plan():
    rng, out = isorand.default_rng(0, xp=torch), torch.empty(2**15, dtype=torch.int64)
    p = [0.5, 0.5]
    for draw in (lambda: rng.normal(p, size=(4, 2)), lambda: rng.choice(2, 2**15, p=p, out=out)):
        draw(), draw()
        offset, expected = rng.offset, out.clone()
        with FakeTensorMode(allow_non_fake_inputs=True):
            result = draw()
        assert result is out or isinstance(result, FakeTensor)
        assert rng.offset == offset
        assert out.equal(expected)


def test_sequences_and_zero_dimensional_arrays_are_reread(device):
    for sequence_type, _ in itertools.product((tuple, list), range(REPEAT_COUNT)):
        for weights in ([1] + [0] * 49, [0] * 49 + [1], [0] * 99 + [1]):
            index = device.create_rng().categorical(sequence_type(weights))
            assert to_numpy(index) == weights.index(1)
            np.full(len(weights), -1), gc.collect(0)  # reuses the memory of a freed copy
    for create_array, n in itertools.product((np.array, torch.tensor), range(REPEAT_COUNT)):
        counts = device.create_rng().multinomial(create_array(n), device.create_array([1.0]))
        assert to_numpy(counts) == n
    for n in range(REPEAT_COUNT):
        assert device.create_rng().choice(9, np.array([n])).shape == (n,)


def test_repeated_fold_in_rereads_its_numbers(device):
    rng = device.create_rng()
    for step in range(REPEAT_COUNT):
        seeds = np.arange(3) + 10 * step
        rows = rng.fold_in(device.create_array(seeds)).fold_in(device.create_array(seeds**2))
        expected = [isorand.default_rng(0).fold_in(x, x * x, 7).bits() for x in seeds]
        assert to_numpy(rows.fold_in(7).bits()).tolist() == expected


def test_eviction_keeps_hot_entry_and_frees_old_plans(monkeypatch):
    def count_linked_plans():
        gc.collect()
        return sum(type(x) is LinkedPlan for x in gc.get_objects())

    monkeypatch.setattr(plan_cache, "MAX_ENTRY_COUNT", 64)
    clear_plan_cache()
    rng, initial_count = isorand.default_rng(0), count_linked_plans()
    rng.normal(size=3)
    for item_count in range(1, 500):
        rng.permutation(item_count)
        assert get_plan_cache_info().entry_count <= 64
        with expect_native_hits():
            rng.normal(size=3)
    assert 0 < count_linked_plans() - initial_count <= 64
    with expect_native_hits():
        rng.permutation(490)
    miss_count = get_plan_cache_info().misses
    assert sorted(rng.permutation(2)) == [0, 1]
    assert get_plan_cache_info().misses == miss_count + 1


def test_entry_survives_eviction_during_its_own_call():
    class EvictingList(list):
        def __setitem__(self, index, item):
            clear_plan_cache(), gc.collect(0)
            super().__setitem__(index, item)

    expected = shuffle_and_return(isorand.default_rng(0), list(range(9)))
    assert shuffle_and_return(isorand.default_rng(0), EvictingList(range(9))) == expected


@pytest.mark.parametrize("name", CALLS)
def test_cache_retains_no_array_or_generator(library, name):
    clear_plan_cache()
    rng = library.create_rng()
    results = [CALLS[name](rng, library.create_array, step) for step in range(2)]
    objects = [rng._state, *library.arrays, *(x for x in results if type(x) is not list)]
    references = list(map(weakref.ref, objects))
    del rng, results, objects
    library.arrays.clear()
    if any(reference() is not None for reference in references):
        gc.collect()
    assert all(reference() is None for reference in references)


def test_hits_and_failed_hits_leak_no_references(library):
    rng, size, scale, values = library.create_rng(), (7, 5), 2.5, [0.25] * 5
    array, out, negative = (library.create_array(x) for x in (RAMP, RAMP, -RAMP))
    rows = rng.fold_in(library.create_array(np.arange(7)))

    def draw_all():
        rng.normal(array, scale, size), rng.normal(values, scale, size, out=out), rng.normal()
        rows.normal(size=size), rng.choice(array, size), rng.shuffle(values), rng.permutation(9999)
        for invalid_scale in (-scale, negative):
            with suppress(ValueError):
                rng.normal(array, invalid_scale, size)

    def count_references():
        gc.collect()
        objects = [rng._state, rows._state.batch_descriptor, size, scale, values, array, out]
        objects += [negative, *plan_cache.entries, *plan_cache.entries.values()]
        return list(map(sys.getrefcount, objects))

    clear_plan_cache()
    for _ in range(800):  # fills the bounded caches of the interpreter and the libraries
        draw_all()
    expected, block_count = count_references(), sys.getallocatedblocks()
    for _ in range(800):
        draw_all()
    assert count_references() == expected
    assert sys.getallocatedblocks() - block_count < 400


@pytest.mark.parametrize("name", CALLS)
def test_launch_plan_holds_no_pointer_offset_or_scalar(device, name):
    def build_plans(step):
        clear_plan_cache()
        rng = device.create_rng(step)
        rng.offset = 1001 * step
        CALLS[name](rng, library.create_array, step)
        return [
            # An error handler is a new closure in each plan.
            x.plan._replace(launches=[y._replace(raise_error=None) for y in x.plan.launches])
            for x in plan_cache.entries.values()
            if isinstance(x, plan_cache.PlanEntry)
        ]

    library = Library(device.xp, device.name, [])
    assert build_plans(1) == build_plans(2) != []


@pytest.mark.parametrize(("length", "uses_stack"), [(12, True), (50_000, False)])
def test_short_shuffle_uses_stack_workspace(length, uses_stack):
    rng, items = isorand.default_rng(0), np.arange(length)
    rng.shuffle(items)
    clear_plan_cache()
    rng.shuffle(items)
    (entry,) = (x for key, x in plan_cache.entries.items() if isinstance(key, bytes))
    assert entry.uses_stack_workspace == uses_stack
