"""`compute_token_probabilities` and `draw_tokens`."""

import itertools

import numpy as np
import pytest
import torch
from helpers.arrays import assert_bitwise_equal, get_numpy_dtype, to_numpy
from helpers.compound_cases import create_logits, create_normals
from helpers.devices import GPU_SLEEP_CYCLES
from helpers.statistical_assertions import assert_chi_square_fit
from helpers.token_reference import compute_reference_probabilities
from scipy import special

import isorand

SETTING_NAMES = "temperature", "top_k", "top_p", "min_p"
SETTING_ROWS = [
    (1, 0, 1, 0),
    (0.7, 0, 0.9, 0),
    (1, 0, 0.99, 0),
    (1.5, 0, 0.4, 1e-5),
    (0.7, 0, 0.95, 0.01),
    (0.7, 0, 1, 0.05),
    (2, 1, 1, 0),
    (0.7, 50, 0.9, 0),
    (1, 1024, 1, 0),
    (1, 6000, 0.7, 0),
    (3, 40, 0.95, 0.2),
    (1, 0, 0, 0),
]
DISTRIBUTIONS = {
    "peaked": lambda x: 3 * x,
    "flat": lambda x: x / 2,
    "negative": lambda x: 3 * x - 100,
    "sorted": lambda x: np.sort(3 * x),
    "ties": lambda x: np.round(x) * 1.1,
    "masked": lambda x: np.where(np.arange(x.shape[1]) % 1000 == 3, x, -np.inf),
}


def create_arguments(device, logits, setting_rows):
    columns = zip(SETTING_NAMES, np.array(setting_rows, float).T, strict=True)
    settings = {name: device.create_array(column.copy()) for name, column in columns}
    return {"logits": device.create_array(logits), **settings}


def compute_probabilities(device, logits, setting_rows, **options):
    arguments = create_arguments(device, logits, setting_rows)
    return to_numpy(isorand.compute_token_probabilities(**arguments, **options))


def draw_tokens(device, logits, setting_rows, rng=None, **options):
    arguments = create_arguments(device, logits, setting_rows)
    return tuple(map(to_numpy, (rng or device.create_rng()).draw_tokens(**arguments, **options)))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("dtype", "length"),
    [
        ("float32", 7),
        ("float32", 1000),
        ("float32", 50_257),
        ("bfloat16", 13_001),
        ("float64", 13_001),
    ],
)
def test_probabilities_match_sorted_reference(device, dtype, length, distribution):
    x = DISTRIBUTIONS[distribution](create_normals(0, len(SETTING_ROWS), length))
    x = x.astype(get_numpy_dtype(dtype))
    actual = compute_probabilities(device, x, SETTING_ROWS)
    expected = [
        compute_reference_probabilities(a, *b) for a, b in zip(x, SETTING_ROWS, strict=True)
    ]
    assert actual.dtype == ("float64" if dtype == "float64" else "float32")
    np.testing.assert_allclose(actual, expected, rtol=1e-13 if dtype == "float64" else 1e-5)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_bracket_changes_no_bit(device, distribution):
    """A dense row's threshold is selected in a bracket, except for distinct tokens."""
    settings = list(itertools.product([0.5, 4, 1e3], [0], [0.05, 0.5, 0.9, 0.999, 1 - 1e-9], [0]))
    x = DISTRIBUTIONS[distribution](create_normals(1, len(settings), 33_001)).astype("float32")
    expected = draw_tokens(device, x, settings, distinct_count=1)
    for actual, column in zip(draw_tokens(device, x, settings), expected, strict=True):
        assert_bitwise_equal(actual, column[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("row_count", [1, 20, 100, 300])
def test_blocks_share_dense_rows_in_any_order(row_count):
    """The row count sets the number of blocks for each row. Every third row is not dense."""
    import cupy

    scales = np.resize([1, 0.1, 5], (row_count, 1))
    x = (scales * create_normals(2, row_count, 33_001)).astype("float32")
    expected, logits = isorand.default_rng(0).draw_tokens(x, top_p=0.9), cupy.asarray(x)
    for _ in range(5):
        actual = isorand.default_rng(0, xp=cupy).draw_tokens(logits, top_p=0.9)
        for pair in zip(actual, expected, strict=True):
            assert_bitwise_equal(*pair)


def test_log_probabilities_do_not_underflow(device):
    x = 30 * create_logits(2, 3000)
    actual = compute_probabilities(device, x, [(0.5, 0, 1, 0), (0.5, 100, 1, 0)], log=True)
    x[1, x[1] < np.sort(x[1])[-100]] = -np.inf
    np.testing.assert_allclose(actual, special.log_softmax(2.0 * x.astype(float), 1), 1e-6, 1e-6)


def test_zero_temperature_gives_first_maximum_probability_one(device):
    x, settings = np.round(create_logits(2, 3000) / 4), [(0, 0, 1, 0), (0, 5, 0.5, 0)]
    is_first = np.arange(3000) == x.argmax(axis=1)[:, None]
    assert (compute_probabilities(device, x, settings) == is_first).all()
    assert (np.exp(compute_probabilities(device, x, settings, log=True)) == is_first).all()
    tokens, log_probabilities = draw_tokens(device, x, settings, distinct_count=9, check=False)
    assert tokens[0].tolist() == np.argsort(-x[0], kind="stable")[:9].tolist()
    assert (np.exp(log_probabilities) == (np.arange(9) == 0)).all()


def test_probabilities_broadcast_into_strided_output(device):
    x, top_k = create_logits(3, 1, 40), np.array([1, 7.0])
    out = device.create_array(np.zeros((40, 2, 3), "float16")).T
    arguments = {"logits": device.create_array(x), "top_k": device.create_array(top_k)}
    assert isorand.compute_token_probabilities(**arguments, out=out) is out
    expected = [[compute_reference_probabilities(row, 1, int(k)) for k in top_k] for [row] in x]
    np.testing.assert_allclose(to_numpy(out), expected, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("length", [20, 50_257])
def test_tokens_match_categorical_and_probabilities(device, length):
    x = create_logits(len(SETTING_ROWS), length)
    tokens, log_probabilities = draw_tokens(device, x, SETTING_ROWS)
    arguments = create_arguments(device, x, SETTING_ROWS)
    assert_bitwise_equal(tokens, device.create_rng().categorical(**arguments, size=(2, len(x)))[0])
    expected = compute_probabilities(device, x, SETTING_ROWS, log=True)[np.arange(len(x)), tokens]
    assert_bitwise_equal(log_probabilities, expected.astype(float))


@pytest.mark.parametrize("settings", [(1, 0, 1, 0), (2, 3, 1, 0)])
def test_ordered_pairs_have_exact_probabilities(device, settings):
    x, support = np.full(2000, -np.inf, "float32"), [3, 4, 70, 1999]
    x[support] = 0.5, -1, 1, 0
    p = compute_reference_probabilities(x, *settings)[support]
    tokens, _ = draw_tokens(device, np.tile(x, (5000, 1)), [settings] * 5000, distinct_count=2)
    first, second = np.searchsorted(support, tokens.T)
    expected = [(i != j) * p[i] * p[j] / (1 - p[i]) for i, j in np.ndindex(4, 4)]
    assert_chi_square_fit(np.bincount(4 * first + second, minlength=16), np.array(expected))


@pytest.mark.parametrize("settings", [(1, 0, 1, 0), (0.01, 0, 1, 0), (1, 40, 1, 0), (1, 0, 0.9, 0)])
def test_distinct_tokens_equal_repeated_masked_draws(device, settings):
    """At a temperature of 0.01, later tokens have weights that underflow beside the first."""
    x, rng, reference_rng = create_logits(1, 9000), device.create_rng(), isorand.default_rng(0)
    tokens, log_probabilities = draw_tokens(device, x, [settings], rng, distinct_count=25)
    expected = compute_probabilities(device, x, [settings], log=True)
    assert_bitwise_equal(log_probabilities, expected[0, tokens].astype(float))
    x[expected == -np.inf] = -np.inf
    for token in tokens[0]:
        assert token == reference_rng.categorical(logits=x[0], temperature=settings[0])
        x[0, token] = -np.inf
    assert rng.offset == 25


def test_exhausted_row_raises_or_is_padded_if_unchecked(device):
    x, settings, rng = create_logits(2, 1500), [(1, 4, 1, 0), (1, 2, 1, 0)], device.create_rng()
    with pytest.raises(ValueError, match=r"distinct_count=4 exceeds .* in row 1"):
        draw_tokens(device, x, settings, rng, distinct_count=4)
    assert rng.offset == 0
    tokens, log_probabilities = draw_tokens(device, x, settings, distinct_count=4, check=False)
    assert sorted(tokens[1]) == [-1, -1, *sorted(np.argsort(x[1])[-2:])]
    assert ((log_probabilities == -np.inf) == (tokens == -1)).all()


@pytest.mark.parametrize(
    ("entries", "settings", "message"),
    [
        ([0, np.nan], (1, 5, 1, 0), r"finite or -inf; got nan at index \(1, 1\)"),
        ([np.inf, 0], (0, 0, 1, 0), "got inf"),
        ([-np.inf, -np.inf], (1, 0, 0.5, 0), "must not all be -inf in row 1"),
        ([0, 0], (1, 0, 2, 0), "top_p must lie"),
        ([0, 0], (np.nan, 0, 1, 0), "temperature must be"),
    ],
)
def test_invalid_row_raises_or_gives_sentinels(device, entries, settings, message):
    x, settings = np.tile(np.float32([[0, 1], entries]), 750), [(1, 0, 1, 0), settings]
    for function in (compute_probabilities, draw_tokens):
        with pytest.raises(ValueError, match=message):
            function(device, x, settings)
    tokens, log_probabilities = draw_tokens(device, x, settings, check=False)
    assert (tokens == -1).tolist() == np.isnan(log_probabilities).tolist() == [False, True]
    is_nan = np.isnan(compute_probabilities(device, x, settings, check=False))
    assert not is_nan[0].any() and is_nan[1].all()


@pytest.mark.parametrize(
    ("count", "error", "message"),
    [
        (0, ValueError, "distinct_count"),
        (4, ValueError, "at most the length of a row of logits, 3; got 4"),
        (2**16 + 1, ValueError, "65536"),
        ("2", TypeError, "distinct_count"),
    ],
)
def test_invalid_distinct_count(count, error, message):
    with pytest.raises(error, match=message):
        isorand.default_rng(0).draw_tokens([0.0, 1, 2], distinct_count=count)


def test_result_types():
    token, log_probability = isorand.default_rng(0).draw_tokens([0.0, -np.inf])
    assert (type(token), token, type(log_probability), log_probability) == (int, 0, float, 0)
    rng = isorand.default_rng(0, xp=torch)
    tokens, log_probabilities = rng.draw_tokens(torch.zeros(3, 4).double(), dtype="int32")
    assert (tokens.dtype, log_probabilities.dtype) == (torch.int32, torch.float32)
    torch.testing.assert_close(log_probabilities.exp(), torch.full((3,), 0.25))


def run_server_step(rng, seeds, logits, top_p):
    options = {"temperature": 0.7, "top_p": top_p, "check": False}
    return (
        isorand.compute_token_probabilities(logits, **options),
        *rng.draw_tokens(logits, **options),
        *rng.fold_in(seeds, seeds + 1).draw_tokens(logits, distinct_count=2, **options),
    )


def create_step_inputs(row_count, length):
    return np.arange(row_count), create_logits(row_count, length), np.linspace(0.9, 1, row_count)


def test_compiled_with_dynamic_shapes(device):
    rng = isorand.default_rng(0, xp=torch, device=device.name)
    reference_rng = isorand.default_rng(0)
    compiled = torch.compile(run_server_step, fullgraph=True, dynamic=True, backend="aot_eager")
    for inputs in itertools.starmap(create_step_inputs, [(5, 1500), (7, 1600)]):
        actual = compiled(rng, *(torch.tensor(x, device=device.name) for x in inputs))
        for pair in zip(actual, run_server_step(reference_rng, *inputs), strict=True):
            assert_bitwise_equal(*pair)
    assert rng.offset == reference_rng.offset


def test_vmap_of_probabilities():
    _, logits, top_p = map(torch.tensor, create_step_inputs(3, 1500))

    def compute_row(x, p):
        return isorand.compute_token_probabilities(x, temperature=0.7, top_p=p)

    assert_bitwise_equal(torch.vmap(compute_row)(logits, top_p), compute_row(logits, top_p))
    assert_bitwise_equal(
        torch.vmap(compute_row, (None, 0))(logits, top_p), compute_row(logits, top_p[:, None])
    )


@pytest.mark.gpu
def test_device_array_results():
    x = create_logits(3, 1500)
    actual = isorand.default_rng(0, device="cuda").draw_tokens(x.tolist())
    for array, expected in zip(actual, isorand.default_rng(0).draw_tokens(x.tolist()), strict=True):
        assert_bitwise_equal(array.to_numpy(), np.ascontiguousarray(expected))


@pytest.mark.gpu
def test_graph_replays_keep_their_workspaces():
    import cupy

    rng, reference_rng = isorand.default_rng(0, xp=cupy), isorand.default_rng(0)
    host_inputs = create_step_inputs(3, 1500)
    inputs = list(map(cupy.asarray, host_inputs))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(2):  # caches native entries, which the capture must not use
            run_server_step(isorand.default_rng(1, xp=cupy), *inputs)
        stream.synchronize()
        stream.begin_capture()
        outputs = run_server_step(rng, *inputs)
        graph = stream.end_capture()
        unrelated_arrays = [cupy.zeros(size, "uint8") for size in range(512, 8192, 256)]
        for _ in range(2):
            graph.launch()
            stream.synchronize()
            for pair in zip(outputs, run_server_step(reference_rng, *host_inputs), strict=True):
                assert_bitwise_equal(*pair)
        assert not any(to_numpy(x).any() for x in unrelated_arrays)


@pytest.mark.gpu
def test_unchecked_calls_do_not_wait_for_gpu():
    rng = isorand.default_rng(0, xp=torch, device="cuda")
    inputs = [torch.tensor(x, device="cuda") for x in create_step_inputs(3, 1500)]
    for _ in range(2):  # the first iteration loads the kernels
        torch.cuda.synchronize()
        torch.cuda._sleep(GPU_SLEEP_CYCLES)
        run_server_step(rng, *inputs)
    assert not torch.cuda.current_stream().query()
