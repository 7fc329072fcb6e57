"""Generators in Numba functions give the values of the same calls in Python."""

import gc
import sys
import weakref

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.float_modes import use_float_modes
from helpers.philox_reference import compute_primary_word
from helpers.sampler_cases import CASES, ONE_CASE_PER_METHOD

from isorand import default_rng

numba = pytest.importorskip("numba")
MAX_OFFSET = 2**64 - 1
ENGINES = ["philox", "ars"]
# It takes each route: scalar draws without and with a buffer, a small array, the kernel.
CASE_SOURCE = """
def draw_case(rng, out, {parameters}):
    for i in range(40):
        out[i] = rng.{method}({parameters}{options})
        rng.offset += 9
    for i in range(40, len(out)):
        out[i] = rng.{method}({parameters}{options})
    return out, [rng.{method}({parameters}size=size, {options}) for size in (3, 200)]
"""


def check_cases(cases, engine, sample_count):
    """`cases` differ only in their parameters."""
    method, _, dtype, options = cases[0]
    keywords = ", ".join(f"{k}={v!r}" for k, v in (("dtype", dtype), *options))
    names = "".join(f"p{i}, " for i in range(len(cases[0].parameters)))
    exec(CASE_SOURCE.format(method=method, parameters=names, options=keywords), namespace := {})
    draw_case = numba.njit(fastmath=True)(namespace["draw_case"])
    for case in cases:
        rng, reference = (default_rng([1, 2], engine=engine) for _ in range(2))
        rng.offset = reference.offset = 2**34 - 701  # the counter carries into its second word
        expected = case.draw_samples(reference, size=360 + sample_count + 203)
        scalars, arrays = draw_case(rng, np.empty(sample_count, dtype), *case.parameters)
        actual = np.concatenate([scalars, *arrays])
        assert_bitwise_equal(actual, np.append(expected[:400:10], expected[400:]))
        assert rng.offset == reference.offset


def group_cases(cases):
    groups = {}
    for case in cases:
        if "float16" not in case.dtype:
            groups.setdefault((case.method, case.dtype, case.options), []).append(case)
    return [pytest.param(x, id=str(x[0]._replace(parameters=()))) for x in groups.values()]


@pytest.mark.parametrize(
    ("method", "dtype", "engine"),
    [
        ("gamma", "float64", "philox"),
        ("normal", "float32", "ars"),
        ("bernoulli", "bool", "philox"),
        ("poisson", "int64", "philox"),
    ],
)
def test_routes_match_python(method, dtype, engine):
    check_cases([x for x in CASES if (x.method, x.dtype) == (method, dtype)], engine, 3000)


@pytest.mark.deep
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("cases", group_cases(CASES))
def test_all_cases(cases, engine):
    check_cases(cases, engine, 100_000)


def test_result_types():
    context = numba.core.registry.cpu_target.typing_context
    generator_type = numba.typeof(default_rng(1, dtype="float32"))
    context.refresh()
    for case in ONE_CASE_PER_METHOD:
        method_type = context.resolve_getattr(generator_type, case.method)
        argument_types = tuple(map(numba.typeof, case.parameters))
        signature = method_type.get_call_type(context, argument_types, {"size": numba.int64})
        expected = getattr(default_rng(1, dtype="float32"), case.method)(*case.parameters, size=0)
        assert signature.return_type == numba.typeof(expected), case


@numba.njit
def draw_normals(rng, scales):
    out = np.empty(len(scales))
    for i in range(len(scales)):
        out[i] = rng.normal(0.0, scales[i])
    return out


@pytest.mark.parametrize("run_length", [1, 33, 700])
def test_changing_parameters(run_length):
    scales = np.repeat(np.arange(1.0, 2 + 5000 // run_length), run_length)
    assert_bitwise_equal(draw_normals(default_rng(1), scales), default_rng(1).normal(0, scales))


def test_changing_small_means():
    """About 300 of the draws are close to a step of the CDF."""

    @numba.njit
    def draw_counts(rng, means):
        return rng.poisson(means)

    means = 16 * default_rng(0).random(2_000_000) ** 2
    assert_bitwise_equal(draw_counts(default_rng(1), means), default_rng(1).poisson(means))


def test_changing_means_below_one():
    """About 25 of the counts exceed those that the fitted CDF covers."""

    @numba.njit
    def draw_counts(rng, means):
        return rng.poisson(means)

    means = 1 - default_rng(0).random(3_000_000) ** 16
    counts = draw_counts(default_rng(1), means)
    assert counts.max() > 8
    assert_bitwise_equal(counts, default_rng(1).poisson(means))


def test_squeeze_of_one_trial():
    """With n=1, the squeeze's bound 1 - mean equals P(0)."""

    @numba.njit
    def draw_counts(rng, p):
        return rng.binomial(1, p)

    p = default_rng(0).random(1_000_000)
    assert_bitwise_equal(draw_counts(default_rng(1), p), default_rng(1).binomial(1, p))


def test_interleaved_draws_and_aliased_arguments():
    @numba.njit
    def draw_rows(first, second, row_count):
        out = np.empty((row_count, 4))
        for i in range(row_count):
            out[i, 0], out[i, 1] = first.normal(), first.normal()
            out[i, 2] = first.gamma(shape=2.5)
            out[i, 3] = (second if i % 200 == 0 else first).normal(scale=3.0)
        return out

    def draw_column(method, column, *parameters):
        return getattr(default_rng(1), method)(*parameters, size=(500, 4))[:, column]

    columns = [("normal", 0), ("normal", 1), ("gamma", 2, 2.5), ("normal", 3, 0, 3)]
    expected = np.stack([draw_column(*x) for x in columns], 1)
    assert_bitwise_equal(draw_rows(rng := default_rng(1), rng, 500), expected)


def test_loop_has_no_reference_counting():
    """An atomic increment costs more than a sample. Only the function's exits need one."""

    @numba.njit
    def add_draws(rng, out):
        for i in range(len(out)):
            out[i] = rng.normal() + rng.normal() + rng.gamma(2.5) + rng.gamma(out[i])

    add_draws(default_rng(1), np.ones(1))
    function = add_draws.inspect_llvm(add_draws.signatures[0]).split("\ndefine ")[1]
    blocks = function.split("\n\n")
    assert "isorand" in function
    assert not [block for block in blocks[1:] if "NRT_incref" in block]


def test_argument_forms_match_python():
    def draw_arrays(rng, column, row, strided):
        return (
            rng.normal(column, row),
            rng.normal(size=()),
            rng.normal(1, 2, (2, 40), out=np.empty((2, 40))),
            rng.normal(strided[::-1], out=strided),
            rng.integers(row, 1e6, (2, 3), dtype=int),
            rng.integers(0, size=0),
            rng.integers(-3, np.uint64(3), 9, np.dtype(np.int8), True),
        )

    def create_arguments():
        return default_rng(1), np.ones((2, 1), "f4"), np.arange(3), np.ones((3, 4)).T[::2]

    actual_arguments, expected_arguments = create_arguments(), create_arguments()
    results = numba.njit(draw_arrays)(*actual_arguments), draw_arrays(*expected_arguments)
    for actual, expected in zip(*results, strict=True):
        assert_bitwise_equal(actual, expected)
    assert actual_arguments[0].offset == expected_arguments[0].offset


def test_bits_match_reference_philox():
    rng = default_rng(5)
    words = numba.njit(lambda rng: [rng.bits() for _ in range(100)])(rng)
    assert words == [compute_primary_word(rng, position) for position in range(100)]


@numba.njit
def derive_child(rng, number):
    child = rng.fold_in(number, "name")
    child.normal()
    return child, child, rng


@pytest.mark.parametrize("engine", ENGINES)
def test_returned_generators(engine):
    rng = default_rng(1, engine=engine, threads=1)
    for number in (5, -1):
        child, alias, parent = derive_child(rng, number)
        expected = rng.fold_in(number, "name")
        expected.normal()
        assert (child is alias, parent is rng, rng.offset) == (True, True, 0)
        assert (child.state, repr(child)) == (expected.state, repr(expected))
        assert_bitwise_equal(draw_normals(child, np.ones(3)), expected.normal(size=3))
        assert child.normal() == expected.normal()


def test_calls_release_references():
    rng = default_rng(1)
    reference_count = sys.getrefcount(rng)
    child = weakref.ref(derive_child(rng, 1)[0]._state)
    draw_normals(rng, np.ones(1))
    gc.collect()
    assert (child(), sys.getrefcount(rng)) == (None, reference_count)


def test_offset_advances_before_exception():
    rng = default_rng(1)
    with pytest.raises(ValueError, match=r"scale must be at least 0 .* got scale=-2.0"):
        draw_normals(rng, np.append(np.ones(100), -2))
    assert rng.offset == 100
    assert rng.normal() == default_rng(1).normal(size=101)[100]


def test_failed_call_takes_no_position():
    @numba.njit
    def run_call(rng, index, x):
        if index == 0:
            rng.normal(0.0, x)
        elif index == 1:
            rng.normal(0.0, x[-1], size=100)
        elif index == 2:
            rng.normal(x, size=5)
        elif index == 3:
            rng.normal(size=5, out=x)
        elif index == 4:
            rng.integers(x[0] / 2, 9)
        elif index == 5:
            rng.fold_in(x[0] / 2)
        else:
            rng.offset = -1

    rng = default_rng(1)
    rng.offset = 7
    messages = ["scale=-1", "scale=-1", "broadcast", "shape of out", "low", "number", "got -1"]
    for index, message in enumerate(messages):
        with pytest.raises((TypeError, ValueError), match=message):
            run_call(rng, index, np.array([1.0, 1.0, -1.0]))
        assert rng.offset == 7


def test_end_of_stream():
    rng, reference = default_rng(1), default_rng(1)
    rng.offset = reference.offset = MAX_OFFSET - 2000
    assert_bitwise_equal(draw_normals(rng, np.ones(2000)), reference.normal(size=2000))
    with pytest.raises(OverflowError, match="runs past"):
        draw_normals(rng, np.ones(1))
    assert rng.offset == MAX_OFFSET


@pytest.mark.parametrize("mode", ["flush", "upward"])
def test_values_ignore_float_mode(mode):
    scales = np.linspace(1e-310, 1e-305, 300)
    expected = draw_normals(default_rng(1), scales)
    with use_float_modes(mode):
        actual = draw_normals(default_rng(1), scales)
    assert_bitwise_equal(actual, expected)


def test_stored_generator_shares_state_with_python():
    rng = default_rng(1)
    generators = numba.typed.List([rng])
    draw_stored = numba.njit(lambda generators, scales: draw_normals(generators[0], scales))
    scales = np.ones(100)
    samples = [draw_stored(generators, scales), rng.normal(size=5), draw_stored(generators, scales)]
    assert_bitwise_equal(np.concatenate(samples), default_rng(1).normal(size=205))
    rng.seed(2)
    rng.offset = 205
    assert_bitwise_equal(draw_stored(generators, scales), default_rng(2).normal(size=305)[205:])
    scales = np.linspace(1e-310, 1e-305, 300)
    with use_float_modes("flush"):
        actual = draw_stored(generators, scales)
    assert_bitwise_equal(actual, default_rng(2).normal(0, np.append(np.ones(305), scales))[305:])
    rng.state = rng.fold_in([1, 2]).state
    with pytest.raises(ValueError, match="one stream"):
        draw_stored(generators, scales)


def test_jitclass_and_object_mode_share_state_with_python():
    @numba.experimental.jitclass([("rng", numba.typeof(default_rng(0)))])
    class Model:
        def __init__(self, rng):
            self.rng = rng.fold_in(1)

    @numba.njit
    def draw_around_python(rng):
        first = rng.normal()
        with numba.objmode(second="float64"):
            second = rng.normal()
        return first, second, rng.normal()

    model = Model(default_rng(1))
    samples = [model.rng.normal(), *draw_around_python(model.rng), model.rng.normal()]
    assert samples == default_rng(1).fold_in(1).normal(size=5).tolist()


GLOBAL_RNG = default_rng(1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rng: rng.permutation(5), "permutation is not available in Numba"),
        (lambda rng: rng.bit_generator, "bit_generator is not available in Numba"),
        (lambda rng: rng.normal(dtype="float16"), "dtype must be one of float64, float32"),
        (lambda rng: rng.normal(size=5, shard=1), "shard must be None"),
        (lambda rng: rng.normal(size=1e3), "size must be an integer"),
        (lambda rng: rng.normal(1j), "loc must be a real number"),
        (lambda rng: rng.gamma(), "missing a required argument: 'shape'"),
        (lambda rng: rng.integers(5, endpoint=rng.offset > 0), "endpoint must be a constant"),
        (lambda rng: rng.fold_in(np.arange(3)), "integers or constant strings"),
        (lambda _: GLOBAL_RNG.normal(), "must be an argument"),
    ],
)
def test_unsupported_call_raises(function, message):
    with pytest.raises(numba.TypingError, match=message):
        numba.njit(function)(default_rng(1))


def test_batched_keys_raise():
    with pytest.raises(ValueError, match="one stream"):
        draw_normals(default_rng(1).fold_in([1, 2]), np.ones(1))


def test_numpy_generator_shares_stream_in_one_call():
    def draw_alternately(rng, numpy_rng):
        return rng.normal(), numpy_rng.random(), rng.normal()

    def create_arguments():
        return (rng := default_rng(1)), np.random.Generator(rng.bit_generator)

    actual = numba.njit(draw_alternately)(*create_arguments())
    assert actual == draw_alternately(*create_arguments())
