"""Draws under jit, vmap, loops and checkpointing, against those of NumPy arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.compound_cases import COMPOUND_CASES
from helpers.jax_generators import SEED, create_reference_rng, create_rng, draw_under_jit
from helpers.sampler_cases import ONE_CASE_PER_METHOD
from helpers.user_samplers import count_trials, sample_shifted_gamma, simulate_walk

import isorand
from isorand import qmc
from isorand._core.operations.registry import OPERATIONS

KEY = jax.random.key(SEED)
KEYS = jax.random.split(KEY, 3)
VECTOR, MATRIX = np.float32([0.25, 0.25, 0.5]), np.float32([[2, 1, 0], [1, 3, 1], [0, 1, 4]])
ROWS = np.float32([VECTOR, VECTOR[::-1], [0.125, 0.75, 0.125]])
INT32 = {"dtype": "int32"}
# Each case draws with one row of ROWS as its parameter.
ROW_CASES = {
    "normal": lambda rng, x: rng.normal(x, 0.1, size=(2, 3)),
    "categorical": lambda rng, x: rng.categorical(logits=x, top_k=2, size=4, **INT32),
    "choice": lambda rng, x: rng.choice(3, 4, p=x, **INT32),
    "permutation": lambda rng, x: rng.permutation(x),
    "dirichlet": lambda rng, x: rng.dirichlet(x, 2),
    "draw_samples": lambda rng, x: rng.draw_samples(simulate_walk, x, 3, size=2),
}
DEEP_ROW_CASES = {
    "choice without replacement": lambda rng, x: rng.choice(x, 2, replace=False),
    "weighted choice without replacement": lambda rng, x: rng.choice(3, 2, False, x, **INT32),
    "permuted": lambda rng, x: rng.permuted(x[:, None] + MATRIX, axis=1),
    "multinomial": lambda rng, x: rng.multinomial(9, x, 2, **INT32),
    "multivariate_hypergeometric": lambda rng, x: rng.multivariate_hypergeometric(
        8 * x, 5, **INT32
    ),
    "multivariate_normal": lambda rng, x: rng.multivariate_normal(x, MATRIX * x[0], 2),
    "wishart": lambda rng, x: rng.wishart(x[0] + 3, MATRIX, 2),
    "multinomial_counts": lambda rng, x: isorand.multinomial_counts([0.2, 1], x, **INT32),
    "verify_draft_tokens": lambda rng, x: rng.verify_draft_tokens(
        [1, 2], x + 0 * ROWS[1:], ROWS, **INT32
    )[0],
    "draw_tokens": lambda rng, x: rng.draw_tokens(x, top_p=0.9, distinct_count=2, **INT32)[1],
    "compute_token_probabilities": lambda rng, x: isorand.compute_token_probabilities(x, top_k=2),
    "shard": lambda rng, x: rng.normal(x, size=(4, 9), shard=np.s_[1, 8:2:-2]),
}


@pytest.mark.parametrize(
    "draw",
    [pytest.param(x, id=name) for name, x in ROW_CASES.items()]
    + [pytest.param(x, id=name, marks=pytest.mark.deep) for name, x in DEEP_ROW_CASES.items()],
)
def test_jit_and_vmap_match_separate_draws(draw):
    def draw_row(key, row):
        return draw(create_rng(key), row)

    expected = np.array([[draw(create_reference_rng(key), row) for row in ROWS] for key in KEYS])
    assert_bitwise_equal(jax.jit(draw_row)(KEYS[1], ROWS[2]), expected[1, 2])
    over_rows = jax.vmap(draw_row, (None, 1))
    assert_bitwise_equal(jax.jit(jax.vmap(over_rows, (0, None)))(KEYS, ROWS.T), expected)
    over_keys = jax.jit(jax.vmap(draw_row, (0, None)))
    assert_bitwise_equal(over_keys(KEYS, ROWS[0]), expected[:, 0])


def test_cases_cover_registry():
    names = {*ROW_CASES, *DEEP_ROW_CASES, *(case.method for case in ONE_CASE_PER_METHOD)}
    assert names >= OPERATIONS.keys()


@pytest.mark.deep
@pytest.mark.parametrize("case", ONE_CASE_PER_METHOD, ids=str)
def test_elementwise_method_with_constant_and_traced_parameters(case):
    expected = case.draw_samples(create_reference_rng(), size=1000)
    with jax.enable_x64(True):
        constant = draw_under_jit(lambda rng: case.draw_samples(rng, size=1000))
        parameters = list(map(np.asarray, case.parameters))
        traced = draw_under_jit(lambda rng, *x: case.draw_samples(rng, x, size=1000), *parameters)
    assert_bitwise_equal(constant, expected)
    assert_bitwise_equal(traced, expected)


@pytest.mark.deep
@pytest.mark.parametrize("name", [name for name in COMPOUND_CASES if name != "shuffle"])
def test_compound_algorithm_under_jit(name):
    draw = COMPOUND_CASES[name]
    with jax.enable_x64(True):
        actual = draw_under_jit(lambda rng: draw(rng, jax.lax.optimization_barrier))
    assert_bitwise_equal(actual, draw(create_reference_rng(dtype="float64"), np.asarray))


@pytest.mark.parametrize("engine", ["philox", pytest.param("ars", marks=pytest.mark.deep)])
def test_offsets_and_children_of_traced_key(engine):
    def draw_all(rng, number):
        rng.offset = 2**32 - 2
        generators = rng, rng, *rng.spawn(2), rng.fold_in(number), rng.fold_in("layer", -3, number)
        return [x.normal(size=5) for x in generators]

    actual = jax.jit(lambda key, x: draw_all(create_rng(key, engine=engine), x))(KEY, -5)
    assert_bitwise_equal(
        np.array(actual), np.array(draw_all(create_reference_rng(engine=engine), -5))
    )


def test_raw_keys_and_integers_as_traced_seeds():
    draw = jax.jit(lambda seed: create_rng(seed).normal(size=5))
    for seed in (SEED, jax.random.PRNGKey(SEED), jax.random.key(SEED, impl="rbg")):
        assert_bitwise_equal(draw(seed), create_reference_rng().normal(size=5))
    key = jax.random.split(jax.random.key(SEED, impl="unsafe_rbg"))[1]
    assert_bitwise_equal(draw(key), create_reference_rng(key).normal(size=5))


def test_loops_and_branches():
    rng, reference_rng = create_rng(), create_reference_rng()
    by_key = np.stack([create_reference_rng(key).normal(size=5) for key in KEYS])
    by_step = reference_rng.fold_in(np.arange(3)).normal(size=(3, 5))

    def draw_by_key(key):
        return create_rng(key).normal(size=5)

    def draw_by_step(step):
        return rng.fold_in(step).normal(size=5)

    assert_bitwise_equal(jax.lax.map(jax.checkpoint(draw_by_key), KEYS), by_key)
    assert_bitwise_equal(jax.lax.map(draw_by_step, jnp.arange(3)), by_step)
    assert_bitwise_equal(jax.vmap(draw_by_step)(jnp.arange(3)), by_step)
    select_draw = jax.vmap(
        lambda i, key: jax.lax.cond(i == 1, lambda: draw_by_key(key), lambda: draw_by_step(i))
    )
    expected = np.stack([by_step[0], by_key[1], by_step[2]])
    assert_bitwise_equal(select_draw(jnp.arange(3), KEYS), expected)
    assert_bitwise_equal(jax.jit(lambda: draw_by_step(2))(), by_step[2])
    assert rng.offset == 0


REPEATING_TRANSFORMATIONS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "checkpoint": jax.checkpoint,
    "jacfwd": jax.jacfwd,
    "scan": lambda f: lambda x: jax.lax.map(f, x),
    "while_loop": lambda f: lambda x: jax.lax.while_loop(lambda _: False, f, x),
    "cond": lambda f: lambda x: jax.lax.cond(True, f, f, x),
    "shard_map": lambda f: jax.shard_map(
        f, mesh=jax.sharding.Mesh(jax.devices()[:1], ("i",)), in_specs=jax.P(), out_specs=jax.P()
    ),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f)),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
}


@pytest.mark.parametrize("name", REPEATING_TRANSFORMATIONS)
def test_outer_generator_raises(name):
    def use_generator(rng):
        for use in (
            rng.normal,
            lambda: rng.permutation(np.arange(3.0)),
            lambda: rng.draw_samples(sample_shifted_gamma, 2.0),
            lambda: rng.compute_moments(sample_shifted_gamma, 2.0, sample_count=9),
            lambda: rng.spawn(1),
            lambda: rng.seed(1),
        ):
            with pytest.raises(TypeError, match=r"would repeat.*fold_in"):
                REPEATING_TRANSFORMATIONS[name](lambda x, use=use: (use(), x)[1])(jnp.ones(2))
        assert rng.offset == 0

    use_generator(create_rng())
    jax.eval_shape(lambda key: use_generator(create_rng(key)), KEY)


def test_host_draws_of_outer_generator_raise():
    rng, engine = create_rng(), qmc.LatinHypercube(4, xp=jnp)
    jax.eval_shape(lambda: create_rng().shuffle([1, 2, 3]))
    for draw in (
        lambda: engine.random(out=np.empty((1, 4))),
        lambda: rng.shuffle([1, 2, 3]),
        lambda: rng.choice(["a", "b"]),
        lambda: rng.bytes(4),
        lambda: rng.normal(out=np.empty(2, "float32")),
    ):
        draw()  # the plan cache now holds the call
        with pytest.raises(TypeError, match="would repeat"):
            jax.eval_shape(draw)


def test_traced_misuse_names_cause():
    for call, error_type, message in [
        (lambda key: create_rng(None), TypeError, "seed=None would take entropy once"),
        (lambda key: create_rng(np.random.default_rng(0)), TypeError, "Generator as seed would"),
        (lambda key: isorand.default_rng(key), TypeError, "needs xp=jax.numpy"),
        (lambda key: create_rng(jnp.ones(2)), TypeError, "a key or one integer"),
        (lambda key: create_rng(key).state, TypeError, "key is traced"),
        (lambda key: create_rng(key).bit_generator, TypeError, "key is traced"),
        (lambda key: create_rng(key).normal(out=np.empty(2)), TypeError, "key is traced"),
        (lambda key: create_rng(key).shuffle([1, 2]), TypeError, "key is traced"),
        (lambda key: create_rng(key).fold_in(jnp.ones(())), TypeError, "must be an integer"),
        (lambda key: create_rng(key).normal(scale=-1), ValueError, "scale must be at least 0"),
        (lambda key: create_rng(key).normal(size=jnp.sum(2)), TypeError, "size"),
        (lambda key: create_rng(key).permutation(jnp.sum(2)), TypeError, "concrete value"),
        (lambda key: isorand.default_rng(0).normal(jnp.ones(2)), TypeError, "loc is being traced"),
    ]:
        with pytest.raises(error_type, match=message):
            jax.eval_shape(call, KEY)


def test_bad_traced_parameters_give_sentinels():
    def draw_all(rng, x):
        return rng.normal(0.0, x), rng.categorical(x[:, None], **INT32), rng.normal(0.0, list(x))

    scaled, indices, listed = draw_under_jit(draw_all, np.float32([1, -1, np.nan]))
    assert np.isnan(scaled).tolist() == np.isnan(listed).tolist() == [False, True, True]
    assert indices.tolist() == [0, -1, -1]


def test_bad_traced_weights_choose_no_item():
    def choose_items(rng, p):
        return rng.choice(MATRIX, 2, p=p, axis=1), rng.choice(np.int32([5, 6, 7]), 2, p=p)

    columns, numbers = draw_under_jit(choose_items, -VECTOR)
    assert columns.shape == (3, 2) and np.isnan(columns).all()
    assert numbers.tolist() == [-1, -1]


@pytest.mark.deep
def test_bad_traced_degrees_of_freedom_give_nan():
    draw = jax.jit(lambda df: create_rng().wishart(df, MATRIX))
    assert [np.isnan(draw(df)).all() for df in (2.0, np.nan, 2.5)] == [True, True, False]


def test_subnormal_samples_are_not_flushed():
    expected = create_reference_rng().normal(0, 1e-39, size=400_000)
    assert np.count_nonzero(expected) > 399_000
    assert_bitwise_equal(draw_under_jit(lambda rng: rng.normal(0, 1e-39, size=400_000)), expected)


def test_threads_share_launch_of_variable_cost():
    actual = jax.jit(
        lambda key: create_rng(key, threads=3).draw_samples(count_trials, 0.1, size=5001)
    )
    expected = create_reference_rng().draw_samples(count_trials, 0.1, size=5001, **INT32)
    assert_bitwise_equal(actual(KEY), expected)


@pytest.mark.parametrize("is_x64", [False, True])
def test_reductions_match_numpy(is_x64):
    def reduce_draws(rng, shape):
        options = {"sample_count": 1001, "dtype": "float32"}
        moments = rng.compute_moments(sample_shifted_gamma, shape, **options)
        return moments, rng.compute_histogram(sample_shifted_gamma, shape, range=(1, 2), **options)

    float_dtype = "float64" if is_x64 else "float32"
    expected_moments, expected = reduce_draws(create_reference_rng(), VECTOR)
    with jax.enable_x64(is_x64):
        moments, histogram = draw_under_jit(reduce_draws, VECTOR)
    assert_bitwise_equal(np.array(moments), np.array(expected_moments, float_dtype))
    assert histogram.counts.tolist() == expected.counts.tolist()
    assert histogram.above_count.tolist() == expected.above_count.tolist()
