"""Offsets, shards, batched streams, plans, signatures and errors of the multi-kernel methods."""

import inspect

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.compound_cases import COMPOUND_CASES, create_covariance, create_probabilities
from helpers.devices import GPU_SLEEP_CYCLES

import isorand

P, COV = create_probabilities(0, 21).tolist(), create_covariance(3, 3).tolist()
# For each method: its parameters, and the number of positions that one sample consumes.
BATCHED_METHODS = {
    "categorical": ({"weights": P, "top_k": 5}, 1),
    "choice": ({"a": 21, "p": P}, 1),
    "multinomial": ({"n": 1000, "pvals": P}, 21),
    "multivariate_hypergeometric": ({"colors": [50, 9, 0, 300, 7], "nsample": 99}, 5),
    "dirichlet": ({"alpha": [0.01, 2, 5]}, 3),
    "multivariate_normal": ({"mean": [1, 2, 3], "cov": COV}, 3),
    "wishart": ({"df": 4, "scale": COV}, 9),
}
parametrize_methods = pytest.mark.parametrize("name", BATCHED_METHODS)


def call_method(rng, name, **options):
    return getattr(rng, name)(**BATCHED_METHODS[name][0], **options)


@parametrize_methods
def test_split_calls_shards_and_layouts_match_single_call(device, name):
    expected, rng = (
        call_method(isorand.default_rng(0, threads=1), name, size=(50, 31)),
        device.create_rng(),
    )
    assert_bitwise_equal(
        np.concatenate([to_numpy(call_method(rng, name, size=(n, 31))) for n in (1, 0, 49)]),
        expected,
    )
    assert rng.offset == 50 * 31 * BATCHED_METHODS[name][1]
    for shard in (np.s_[7:, 3:9], np.s_[::-3, 5], np.s_[:0]):
        rng.offset = 0
        assert_bitwise_equal(call_method(rng, name, size=(50, 31), shard=shard), expected[shard])
        assert rng.offset == 50 * 31 * BATCHED_METHODS[name][1]
    buffer = device.xp.zeros((*expected.shape[::-1], 2), expected.dtype)
    call_method(device.create_rng(), name, out=buffer.T[1])
    assert_bitwise_equal(buffer.T[1], expected)
    assert not buffer.T[0].any()


@parametrize_methods
def test_batched_row_matches_single_stream(device, name):
    rng = device.create_rng().fold_in([4, 9, 2])
    rng.offset = 5
    rows = to_numpy(call_method(rng, name, size=(3, 40), shard=np.s_[1:, ::2]))
    row_rng = isorand.default_rng(0).fold_in(2)
    row_rng.offset = 5
    assert_bitwise_equal(rows[1], call_method(row_rng, name, size=40)[::2])
    assert rng.offset == row_rng.offset


@parametrize_methods
@pytest.mark.parametrize("row_length", [1, 3])
def test_short_batched_rows_match_single_streams(device, name, row_length):
    """The lanes of one vector then have different keys."""
    row_count, parent = 70, isorand.default_rng(0)
    rng = device.create_rng().fold_in(np.arange(row_count))
    expected = [call_method(parent.fold_in(i), name, size=row_length) for i in range(row_count)]
    assert_bitwise_equal(call_method(rng, name, size=(row_count, row_length)), np.array(expected))


@pytest.mark.parametrize("case", COMPOUND_CASES)
def test_output_is_independent_of_thread_count(case):
    serial, parallel = (
        COMPOUND_CASES[case](isorand.default_rng(0, threads=n), np.array) for n in (1, 5)
    )
    assert_bitwise_equal(parallel, serial)


PLAN_CASES = [(name, parameters, 3000) for name, (parameters, _) in BATCHED_METHODS.items()]
PLAN_CASES += [("permutation", {"x": 3000}, None), ("choice", {"a": 10**9, "replace": False}, 50)]
PLAN_CASES += [("choice", {"a": 21, "p": P, "replace": False}, 4)]


@pytest.mark.parametrize(("name", "parameters", "size"), PLAN_CASES)
def test_plan_stays_within_workspace_size(device, name, parameters, size):
    plan = isorand.Plan(name, size=size, dtype=None, seed=0, device=device.name, **parameters)
    out, rng = device.xp.empty(plan.shape, plan.info.dtype), isorand.default_rng(0)
    workspace = device.xp.full(plan.workspace_size + 16, 0xA5, "uint8")
    for _ in range(2):
        plan.run(out, workspace=workspace[:-16])
        assert_bitwise_equal(
            out, getattr(rng, name)(**parameters, **({"size": size} if size else {}))
        )
    assert (workspace[-16:] == 0xA5).all() and plan.info.method
    if plan.workspace_size:
        with pytest.raises(isorand.BufferTooSmallError):
            plan.run(out, workspace=workspace[:-17])


def test_plan_validates_arrays_and_workspace_on_each_run(device):
    w, out = device.xp.ones((8, 2000)), device.xp.empty(8, int)
    options = {"size": 8, "dtype": None, "seed": 0, "device": device.name}
    plan = isorand.Plan("categorical", **options, weights=w)
    workspace = device.xp.empty(plan.workspace_size, "uint8")
    for _ in range(4):
        plan.run(out, workspace=workspace)
    with pytest.raises(isorand.InvalidProblemError, match="workspace overlaps weights"):
        plan.run(out, workspace=w)
    w[3, 0] = np.nan
    with pytest.raises(isorand.InvalidProblemError, match="got nan"):
        plan.run(out, workspace=workspace)
    assert plan.offset == 32
    with pytest.raises(isorand.InvalidProblemError, match="at least 8 entries above 0"):
        isorand.Plan("choice", **options, a=9, p=[1] + [0] * 8, replace=False)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "parameters", "size"), PLAN_CASES)
def test_graph_replay_matches_eager_sequence(name, parameters, size):
    import torch

    rng, reference_rng = isorand.default_rng(0, xp=torch, device="cuda"), isorand.default_rng(0)
    parameters = parameters | ({"size": size} if size else {})
    tensors = {
        k: torch.tensor(np.array(x)).cuda() if isinstance(x, list) else x
        for k, x in parameters.items()
    }
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = getattr(rng, name)(**tensors, **({"check": False} if size else {}))
    for _ in range(3):
        graph.replay()
        assert_bitwise_equal(out, getattr(reference_rng, name)(**parameters))


@pytest.mark.gpu
def test_unchecked_categorical_does_not_wait_for_gpu():
    import torch

    rng, x = isorand.default_rng(0, xp=torch, device="cuda"), torch.randn(8, 50_000).cuda()
    ids = torch.arange(8).cuda()
    for _ in range(2):  # the first iteration loads the kernels
        torch.cuda._sleep(GPU_SLEEP_CYCLES)
        rng.fold_in(ids).fold_in(ids).categorical(logits=x, top_k=ids, top_p=0.9, check=False)
        is_stream_busy = not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
    assert is_stream_busy


@pytest.mark.parametrize(
    "name", [k for k, v in vars(np.random.Generator).items() if k[0] != "_" and callable(v)]
)
def test_method_signatures_match_numpy(name):
    actual, expected = (
        inspect.signature(getattr(module.default_rng(0), name)).parameters
        for module in (isorand, np.random)
    )
    positional = [
        [p.name for p in x.values() if p.kind != p.KEYWORD_ONLY] for x in (actual, expected)
    ]
    assert positional[0] == positional[1]
    exceptions = "dtype", "cov"  # `cov` is optional, because `factor` can replace it
    assert all(actual[k].default == p.default for k, p in expected.items() if k not in exceptions)
    assert all(p.default is not p.empty for p in actual.values() if p.name not in expected)


@pytest.mark.parametrize(
    "call",
    [
        "choice(5)",
        "choice(5, ())",
        "choice(5, replace=False)",
        "choice(5, (2, 2), False)",
        "choice(np.int64(5), p=[0.2] * 5)",
        "choice([1.5, 2])",
        "choice(['a', 'b'], 3)",
        "choice(np.eye(3), axis=1)",
        "choice(np.eye(3), 2, False, [0.5, 0.25, 0.25])",
        "permutation(4)",
        "permutation([[1, 2], [3, 4]])",
        "permuted([[1, 2], [3, 4]])",
        "multinomial(3, [0.5, 0.5])",
        "multinomial([3, 4], [0.5, 0.5], (0, 2))",
        "dirichlet([1, 2], 3)",
        "multivariate_normal([0, 0], np.eye(2), (2, 1))",
        "multivariate_hypergeometric([3, 4], 2, method='count')",
    ],
)
def test_result_types_and_shapes_match_numpy(call):
    actual, expected = (
        eval(f"rng.{call}", {"np": np, "rng": module.default_rng(0)})
        for module in (isorand, np.random)
    )
    assert (type(actual), np.shape(actual), np.asarray(actual).dtype) == (
        type(expected),
        np.shape(expected),
        np.asarray(expected).dtype,
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("categorical()", TypeError, "either weights or logits"),
        ("categorical([])", ValueError, "weights must not be empty"),
        ("categorical(3)", ValueError, "got one number"),
        ("categorical([1, 2], top_p=2)", ValueError, "top_p must lie"),
        ("categorical([[1, 2]] * 3, size=2)", ValueError, "must broadcast"),
        ("categorical([1, 2], dtype='float32')", TypeError, "int64, int32"),
        ("choice(0)", ValueError, "must not be empty or 0"),
        ("choice(-1)", ValueError, "a must be at least 0"),
        ("choice({1, 2})", TypeError, "a must be an integer, a sequence or an array"),
        ("choice(3, 4, False)", ValueError, "more than the 3 items"),
        ("choice(3, 2, False, shard=np.s_[:1])", ValueError, "has no shards"),
        ("choice(3, 2, 'no')", TypeError, "replace must be True or False"),
        ("choice(3, p=[0.5, 0.5])", ValueError, "one entry for each"),
        ("choice(2, p=[0.5, 0.6])", ValueError, "p must sum to 1; got 1.1"),
        ("choice(2, 999, p=[0.5, 0.4])", ValueError, "p must sum to 1; got 0.9"),
        ("choice(2, 1, False, [2, -1])", ValueError, "p must be at least 0"),
        ("choice(3, 3, False, [0.5, 0.5, 0])", ValueError, "at least 3 entries above 0"),
        ("choice(2**40, dtype='int32')", ValueError, "indices that fit int32"),
        ("choice([1, 2], dtype='int32')", TypeError, "for drawing indices"),
        ("permutation([1, 2], axis=1)", ValueError, "axis 1 is out of bounds"),
        ("permutation(2.5)", ValueError, "must be an integer"),
        ("permutation(1e18 * 9)", ValueError, "too large"),
        ("shuffle((1, 2))", TypeError, "must be a list"),
        ("shuffle(np.broadcast_to(1, 5))", ValueError, "read-only"),
        ("permuted([1, 2], out=np.empty(3))", ValueError, "out must have"),
        ("multinomial(-1, [1.0])", ValueError, "n must be at least 0"),
        ("multinomial([1, -1], [1.0])", ValueError, "n must be at least 0"),
        ("multinomial([1, 1.5], [1.0])", ValueError, "n must be an integer"),
        ("multinomial(2**31, [1.0], dtype='int32')", ValueError, "n must be at most"),
        ("multinomial(1, [0.7, 0.7, 0])", ValueError, "sum to at most 1; got 1.4"),
        ("multinomial(1, [[0.5, 0.5], [-0.5, 1]])", ValueError, r"got -0.5 at index \(1, 0\)"),
        ("multinomial(1, [0.5, np.nan])", ValueError, "got nan"),
        ("multinomial(1, [])", ValueError, "must not be empty"),
        ("multivariate_hypergeometric([1, 2], 4)", ValueError, "at most the sum of colors, 3"),
        ("multivariate_hypergeometric([1, -2], 1)", ValueError, "non-negative integers"),
        ("multivariate_hypergeometric([10**9, 2], 1)", ValueError, "less than 10"),
        ("multivariate_hypergeometric([1], 1, method='x')", ValueError, "method must be one of"),
        ("dirichlet([1, -1])", ValueError, "alpha must be at least 0"),
        ("dirichlet([0, 0])", ValueError, "must not all be 0"),
        ("dirichlet([1, 0, 1e-40], dtype='f4')", ValueError, r"at least 1e-305.*index \(2,\)"),
        ("dirichlet([1, 1e300], dtype='f4')", ValueError, "finite in float32"),
        ("multivariate_normal([0, 0], [[1, 2], [2, 1]])", ValueError, "positive semidefinite"),
        ("multivariate_normal([0, 0], [[1, 0], [0, -1e-6]])", ValueError, "positive semidefinite"),
        ("multivariate_normal([0, 0], [[0, 1], [1, 0]], 0)", ValueError, "positive semidefinite"),
        ("multivariate_normal([0, 0], [[1, 0.5], [0, 1]])", ValueError, "symmetric"),
        ("multivariate_normal([0, 0], [[1, 0], [0, np.inf]])", ValueError, "cov must be finite"),
        ("multivariate_normal([0, np.nan], [[1, 0], [0, 1]])", ValueError, "mean must be finite"),
        ("multivariate_normal([0], [[1, 0], [0, 1]])", ValueError, "same length"),
        ("multivariate_normal([0], [1])", ValueError, "square matrix"),
        ("wishart(1, [[1e300]], dtype='f4')", ValueError, "finite in float32"),
        ("wishart(1, [[1, 0], [0, 1]])", ValueError, r"df > len\(scale\) - 1.*got df=1"),
        ("wishart(3, [[-1]])", ValueError, "scale must be positive semidefinite"),
    ],
)
def test_error_names_cause_and_keeps_offset(device, call, error, message):
    rng = device.create_rng()
    with pytest.raises(error, match=message):
        eval(f"rng.{call}", {"np": np, "rng": rng})
    assert rng.offset == 0


@pytest.mark.parametrize(
    ("cdf", "uniforms", "message"),
    [
        ([0.5, 0.4, 1], [0.1], "never decrease; got 0.4"),
        ([0.5, np.nan, 1], [0.1], "got nan"),
        ([0.5, 0.9], [0.1], "must end at 1"),
        ([0.5, 1], [[0.1], [1.5]], r"lie in \[0, 1\]; got 1.5 at index \(1, 0\)"),
        ([0.5, 1], [0.1] * 5000 + [np.nan], "got nan"),
    ],
)
def test_multinomial_counts_rejects_invalid_cdf_and_uniforms(device, cdf, uniforms, message):
    with pytest.raises(ValueError, match=message):
        isorand.multinomial_counts(device.create_array(cdf), device.create_array(uniforms))
