"""`verify_draft_tokens`: its distribution, its definition, and its errors."""

import itertools
import re

import numpy as np
import pytest
import torch
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.compound_cases import create_drafts, create_normals
from helpers.devices import GPU_SLEEP_CYCLES
from helpers.statistical_assertions import assert_chi_square_fit
from helpers.token_reference import compute_gumbel_change_probability
from scipy.special import softmax

import isorand


def verify_tokens(device, *arrays, rng=None, **options):
    arrays = (x if x is None else device.create_array(x) for x in arrays)
    results = (rng or device.create_rng()).verify_draft_tokens(*arrays, **options)
    return tuple(map(to_numpy, results))


def verify_request(rng, tokens, draft, target):
    """The definition in docs/tokens.md, from `random` and `categorical`."""
    draft = np.eye(target.shape[1], dtype=target.dtype)[tokens] if draft is None else draft
    dtype = np.result_type(draft, target, "float32")
    uniforms, count = rng.random(len(tokens)), 0
    while count < len(tokens) and tokens[count] >= 0:
        q, p = draft[count].astype(dtype), target[count].astype(dtype)
        if not uniforms[count] * float(q[tokens[count]]) < float(p[tokens[count]]):
            weights = np.maximum(p - q, 0) if (p > q).any() else p
            break
        count += 1
    else:
        weights = target[count].astype(dtype)
    return [*tokens[:count], rng.categorical(weights), *[-1] * (len(tokens) - count)], count


def assert_matches_definition(device, tokens, draft, target, **options):
    rng, reference_rng = device.create_rng(), isorand.default_rng(0, engine=device.engine)
    drafts = [None] * len(tokens) if draft is None else draft
    expected = [verify_request(reference_rng, *x) for x in zip(tokens, drafts, target, strict=True)]
    actual_tokens, counts = verify_tokens(device, tokens, draft, target, rng=rng, **options)
    assert list(zip(actual_tokens.tolist(), counts.tolist(), strict=True)) == expected
    assert rng.offset == reference_rng.offset
    return counts


def draw_with_numpy(rng, probabilities):
    return rng.multinomial(1, probabilities).argmax(-1)


@pytest.mark.parametrize("is_greedy_draft", [False, True])
def test_sequences_follow_target_model(device, is_greedy_draft):
    """Enumerate the sequences of two Markov chains on three tokens."""
    target = np.array([[0.5, 0.2, 0.3], [0.1, 0, 0.9], [0.3, 0.6, 0.1]])
    draft = np.array([[0.2, 0.8, 0], [0.3, 0.3, 0.4], [0.3, 0.6, 0.1]])
    draft = np.eye(3)[[0, 0, 1]] if is_greedy_draft else draft
    rng, sequences = np.random.default_rng(0), np.zeros((200_000, 4), int)
    for step in (1, 2):
        sequences[:, step] = draw_with_numpy(rng, draft[sequences[:, step - 1]])
    sequences[:, 1:], counts = verify_tokens(
        device,
        sequences[:, 1:3],
        None if is_greedy_draft else draft[sequences[:, :2]],
        target[sequences[:, :3]],
    )
    for step in (2, 3):  # the target model completes the sequences
        completions = draw_with_numpy(rng, target[sequences[:, step - 1]])
        sequences[:, step] = np.where(step > counts + 1, completions, sequences[:, step])

    outcomes = itertools.product(range(3), repeat=3)
    expected = np.array([target[0, a] * target[a, b] * target[b, c] for a, b, c in outcomes])
    observed = np.bincount(sequences[:, 1:] @ [9, 3, 1], minlength=27)
    assert not observed[expected == 0].any()
    assert_chi_square_fit(observed[expected > 0], expected[expected > 0])
    # No exact method accepts more: a step accepts the overlap of its two distributions.
    overlap = np.minimum(draft, target)
    survival = [1, overlap[0].sum(), overlap[0] @ overlap.sum(1), 0]
    assert_chi_square_fit(np.bincount(counts), -np.diff(survival))


@pytest.mark.parametrize(
    ("draft_length", "vocabulary_size"), [(2, 1), (0, 9), (3, 33), (40, 5), (2, 1024), (3, 20_011)]
)
def test_matches_definition(device, draft_length, vocabulary_size):
    assert_matches_definition(device, *create_drafts(30, draft_length, vocabulary_size))


@pytest.mark.parametrize(
    ("draft_dtype", "target_dtype"), [("float16", "float16"), ("float64", "float32")]
)
def test_other_dtypes_and_strides(device, draft_dtype, target_dtype):
    tokens, draft, target = create_drafts(30, 3, 1100)
    draft = (draft / draft.sum(2, float, keepdims=True)).astype(draft_dtype, order="F")
    target = target.astype(target_dtype, order="F")
    assert_matches_definition(device, tokens.astype("int32"), draft, target, dtype="int32")


def test_deterministic_drafts(device):
    tokens, _, target = create_drafts(200, 2, 3)
    assert set(assert_matches_definition(device, tokens, None, target)) == {0, 1, 2}


def test_padded_drafts_ignore_unused_rows(device):
    tokens, draft, target = create_drafts(40, 3, 50)
    is_padding = np.arange(3) >= np.arange(40)[:, None] % 4
    tokens[is_padding], draft[is_padding], target[:, 1:][is_padding] = -1, np.nan, np.nan
    assert set(assert_matches_definition(device, tokens, draft, target)) == {0, 1, 2, 3}


def test_empty_residual_draws_from_target(device):
    tokens, _, target = create_drafts(9, 1, 20_011)
    draft = target[:, :1].copy()
    for request, (token,) in enumerate(tokens):
        target[request, 0, token], draft[request, 0, token] = 0, draft[request, 0, token] + 1e-9
    assert not assert_matches_definition(device, tokens, draft, target, check=False).any()


def test_request_is_independent_of_batch(device):
    arrays, seeds = create_drafts(9, 3, 2100), np.arange(9) * 7
    rng = device.create_rng().fold_in(device.create_array(seeds), 5)
    tokens, counts = verify_tokens(device, *arrays, rng=rng)
    for i, seed in enumerate(seeds):
        single = (
            isorand.default_rng(0).fold_in(seed, 5).verify_draft_tokens(*(x[i] for x in arrays))
        )
        assert (single[0].tolist(), single[1]) == (tokens[i].tolist(), counts[i])


def test_broadcasting_and_packed_output(device):
    tokens, draft, target = create_drafts(6, 3, 50)
    out = device.create_array(np.zeros((5, 6, 2), "int64")).T
    actual = verify_tokens(device, tokens, draft[0], target[:2, None], out=out)
    arrays = np.tile(tokens, (2, 1)), np.stack([draft[0]] * 12), target[:2].repeat(6, 0)
    expected_tokens, expected_counts = verify_tokens(device, *arrays)
    assert_bitwise_equal(actual[0], expected_tokens.reshape(2, 6, 4))
    assert_bitwise_equal(to_numpy(out[..., -1]), expected_counts.reshape(2, 6))
    assert verify_tokens(device, tokens[:0], draft[:0], target[:0])[0].shape == (0, 4)


def test_residual_draw_is_stable_under_rounding():
    """At most three times as many tokens change as with the Gumbel-max trick."""
    request_count, vocabulary_size = 5000, 4000
    logits = 2 * create_normals(0, vocabulary_size)
    q = softmax(logits + create_normals(1, vocabulary_size)).astype("float32")
    logits[0] = -np.inf  # so that draft token 0 is always rejected
    tokens, residuals = [], []
    for noise in (0, 0.01 * create_normals(2, vocabulary_size)):
        p, rng = softmax(logits + noise).astype("float32"), isorand.default_rng(0)
        tokens.append(rng.verify_draft_tokens([0], [q], [p, p], size=request_count)[0][:, 0])
        residual = np.maximum(p - q, 0, dtype=float)
        residuals.append(residual / residual.sum())
    assert 0 < np.not_equal(*tokens).mean() <= 3 * compute_gumbel_change_probability(*residuals)


@pytest.mark.parametrize(
    ("argument", "index", "value", "message"),
    [
        (0, (1, 2), 50, "integers from 0 to 49, or -1 as padding; got 50 at index (1, 2)"),
        (0, (1, 0), -2, "got -2 at index (1, 0)"),
        (0, (1, 1), -1, "draft_tokens must have only -1 after a -1"),
        (1, (1, 0), np.nan, "draft_probabilities must be at least 0 and finite; got nan"),
        (2, (1, 0), -0.5, "target_probabilities must be at least 0 and finite; got -0.5"),
        (2, (1, 0), np.inf, "got inf at index (1, 0, 0)"),
        (2, 1, 0, "target_probabilities must not all be 0 in row (1, 0)"),
    ],
)
def test_invalid_request(device, argument, index, value, message):
    arrays = create_drafts(3, 3, 50)
    expected_tokens, expected_counts = verify_tokens(device, *arrays)
    arrays[argument][index], rng = value, device.create_rng()
    with pytest.raises(ValueError, match=re.escape(message)):
        verify_tokens(device, *arrays, rng=rng)
    assert rng.offset == 0
    expected_tokens[1], expected_counts[1] = -1, -1
    tokens, counts = verify_tokens(device, *arrays, check=False)
    assert (tokens.tolist(), counts.tolist()) == (
        expected_tokens.tolist(),
        expected_counts.tolist(),
    )


@pytest.mark.parametrize(("argument", "step"), [(1, 2), (2, 3)])
@pytest.mark.parametrize(("value", "message"), [(0.01, "must sum to 1"), (np.nan, "got nan")])
def test_check_reads_rows_after_rejection(device, argument, step, value, message):
    arrays = create_drafts(3, 3, 20_011)
    arrays[0][:, 0] = arrays[2][:, 0].argmin(1)  # target probability 0
    arrays[argument][2, step, -1] = value
    with pytest.raises(ValueError, match=rf"{message}.* \(2, {step}"):
        verify_tokens(device, *arrays)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, None, [[1]]), "draft_tokens must be a sequence"),
        (([0.5], None, [[1, 0]] * 2), "0.5"),
        (([0], 1, [[1]] * 2), "draft_probabilities must be a sequence"),
        (([0], None, [[1, 0]]), "target_probabilities must have shape (..., 2, 2)"),
        (([0], [[1]], [[1, 0]] * 2), "draft_probabilities must have shape (..., 1, 2)"),
        (([[0]] * 2, None, [[[1]] * 2] * 3), "must broadcast"),
    ],
)
def test_invalid_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        isorand.default_rng(0).verify_draft_tokens(*arguments)


def test_compiled_with_dynamic_shapes(device):
    rng = isorand.default_rng(0, xp=torch, device=device.name)
    reference_rng = isorand.default_rng(0)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def verify_twice(seeds, *arrays):
        streams = rng.fold_in(seeds)
        return *rng.verify_draft_tokens(*arrays), *streams.verify_draft_tokens(*arrays, check=False)

    for shape in [(5, 3, 50), (7, 2, 60)]:
        seeds, arrays = np.arange(shape[0]), create_drafts(*shape)
        actual = verify_twice(*(torch.tensor(x, device=device.name) for x in (seeds, *arrays)))
        rngs = reference_rng, reference_rng.fold_in(seeds)
        expected = [x.tolist() for source in rngs for x in source.verify_draft_tokens(*arrays)]
        assert [x.tolist() for x in actual] == expected
    assert rng.offset == reference_rng.offset


@pytest.mark.gpu
def test_graph_replays_continue_the_stream():
    import cupy

    arrays, reference_rng = create_drafts(9, 3, 2100), isorand.default_rng(0)
    rng, inputs = isorand.default_rng(0, xp=cupy), list(map(cupy.asarray, arrays))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        tokens, _ = rng.verify_draft_tokens(*inputs, check=False)
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch()
            stream.synchronize()
            assert_bitwise_equal(tokens, reference_rng.verify_draft_tokens(*arrays)[0])


@pytest.mark.gpu
def test_unchecked_call_does_not_wait_for_gpu():
    rng = isorand.default_rng(0, xp=torch, device="cuda")
    arrays = [torch.tensor(x, device="cuda") for x in create_drafts(9, 3, 2100)]
    for _ in range(2):  # the first iteration loads the kernels
        torch.cuda._sleep(GPU_SLEEP_CYCLES)
        rng.verify_draft_tokens(*arrays, check=False)
        is_stream_busy = not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
    assert is_stream_busy


@pytest.mark.gpu
def test_device_array_results():
    arguments = [[0, 1], [1, 1]], [[0.5, 0.5]] * 2, [[0.75, 0.25]] * 3
    actual = isorand.default_rng(0, device="cuda").verify_draft_tokens(*arguments)
    expected = isorand.default_rng(0).verify_draft_tokens(*arguments)
    assert [x.to_numpy().tolist() for x in actual] == [x.tolist() for x in expected]
