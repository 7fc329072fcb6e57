import numpy as np
import pytest
import torch
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal, get_numpy_dtype, to_numpy
from helpers.compound_cases import create_logits, create_normals, create_weights
from helpers.devices import Device
from helpers.statistical_assertions import SIGNIFICANCE_LEVEL, assert_chi_square_fit
from helpers.token_reference import compute_reference_probabilities
from scipy import special, stats

import isorand
from isorand._core.distributions.base import ParameterKind, define_discrete
from isorand._core.distributions.cdf_table import bisect_sums
from isorand._core.dsl import U64, constant


def assert_frequencies_match(samples, probabilities):
    assert_chi_square_fit(
        np.bincount(to_numpy(samples).ravel(), minlength=len(probabilities)), probabilities
    )


@pytest.mark.parametrize("length", [1, 2, 16, 17, 1023, 1024, 1025, 70_001])
def test_choice_search_and_table_paths_match_inverse_cdf(device, length):
    w = create_weights(length, length) + (np.arange(length) == 0)
    p, rng, n = device.create_array(w / w.sum()), device.create_rng(), 200_000
    samples = to_numpy(rng.choice(length, n, p=p))
    u, cdf = isorand.default_rng(0).bits(n) / 2**32, np.cumsum(w) / w.sum()
    lower, upper = (
        np.searchsorted(cdf, u + margin, "right") for margin in (-1e-12, 2**-32 + 1e-12)
    )
    assert ((lower <= samples) & (samples <= upper) & (w[samples] > 0)).all()
    rng.offset = 0
    assert_bitwise_equal(
        np.concatenate([to_numpy(rng.choice(length, 5, p=p)) for _ in range(30)]), samples[:150]
    )


def test_bisection_ties_skip_zero_weights():
    def search_sums(_, sums, threshold):
        bounds = (constant(index, U64).broadcast_lanes(threshold.lane_count) for index in (0, 5))
        return bisect_sums(sums.convert_to(U64), threshold.convert_to(U64), *bounds)

    parameters = dict.fromkeys(["sums", "threshold"], ParameterKind.INTEGER)
    distribution = define_discrete("bisect", search_sums, parameters, algorithm="bisection")
    sums, thresholds = np.cumsum([0, 0, 5, 0, 4, 1]), np.arange(10)
    assert_bitwise_equal(
        Device("cpu").run_distribution(distribution, sums.ctypes.data, thresholds),
        sums.searchsorted(thresholds, "right"),
    )


def test_choice_first_word_ties_are_resolved_by_extra_bits(device):
    thresholds = (isorand.default_rng(0).bits(400) + 0.25) / 2**32
    rows, rng = device.create_array(np.stack([thresholds, 1 - thresholds], 1)), device.create_rng()
    search_samples = np.concatenate([to_numpy(rng.choice(2, 1, p=p)) for p in rows])
    assert stats.binomtest(int(search_samples.sum()), 400, 0.75).pvalue > SIGNIFICANCE_LEVEL
    for i in range(8):
        assert to_numpy(device.create_rng().choice(2, 9000, p=rows[i]))[i] == search_samples[i]


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, "int32", "bool"])
def test_zero_weights_are_never_sampled(device, dtype):
    w = np.array([0, 0, 1, 0, 1, 1, 0], get_numpy_dtype(dtype))
    for rows in (w, np.tile(w, (60_000, 1))):
        assert_frequencies_match(
            device.create_rng().categorical(device.create_array(rows), size=60_000),
            w.astype(float) / 3,
        )


@pytest.mark.parametrize("scale", [1e-320, 1e-300, 1e308])
def test_weights_of_extreme_magnitude(device, scale):
    w = np.tile([0.5, 0, 1, 1.5], 600) * scale
    expected = np.tile([1, 0, 2, 3], 600) / 3600
    assert_frequencies_match(
        device.create_rng().categorical(device.create_array(w), size=200_000), expected
    )


def test_category_count_above_float32_precision(device):
    w = device.xp.ones(2**24, "float32")
    w[: 2**23] = 2
    assert_frequencies_match(
        device.create_rng().categorical(w, size=10**5) >= 2**23, np.array([2, 1]) / 3
    )
    samples = to_numpy(
        device.create_rng().categorical(device.xp.ones(45_000_000, "float32"), size=300)
    )
    assert stats.kstest(samples / 45e6, "uniform").pvalue > SIGNIFICANCE_LEVEL


def test_tail_mass_with_one_dominant_logit(device):
    x = np.zeros(129_280, "float32")
    x[77] = 17
    tail_count = (
        to_numpy(device.create_rng().categorical(logits=device.create_array(x), size=10**6)) != 77
    ).sum()
    assert stats.binomtest(int(tail_count), 10**6, 5.324e-3).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("length", [5, 700, 2049, 50_003])
def test_truncation_matches_sorted_reference(device, length, dtype):
    truncations = [(1, 1, 0), (3, 1, 0), (50, 0.9, 0), (512, 1, 0), (513, 0.99, 0), (0, 0.6, 0)]
    truncations += [
        (-1, 1, 0.01),
        (10**9, 0, 0),
        (40, 0.95, 0.2),
        (0, 1, 0),
        (0, 1, 1),
        (5000, 0.5, 0),
    ]
    x = create_logits(len(truncations), length).astype(get_numpy_dtype(dtype))
    x[:, 1::4] = -np.inf
    x[2] = np.round(x[2].astype(float) / 4)  # threshold ties overflow the candidate list
    temperatures = np.linspace(0.5, 3, len(truncations))
    top_k, top_p, min_p = (device.create_array(column) for column in zip(*truncations, strict=True))
    samples = device.create_rng().categorical(
        logits=device.create_array(x),
        temperature=device.create_array(temperatures),
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        size=(100_000, len(truncations)),
    )
    for row, column, temperature, truncation in zip(
        x, to_numpy(samples).T, temperatures, truncations, strict=True
    ):
        expected = compute_reference_probabilities(row, temperature, *truncation)
        assert_frequencies_match(column, expected)
        assert np.isin(np.flatnonzero(expected > 3e-4), column).all()


def test_truncation_and_temperature_apply_to_weights(device):
    w = create_weights(0, 9000)
    with np.errstate(divide="ignore"):
        x = np.log(w)
    for options in (
        {"top_k": 7, "min_p": 0.85},
        {"top_p": 0.01},
        {"temperature": 0.1, "top_k": 99},
    ):
        assert_frequencies_match(
            device.create_rng().categorical(device.create_array(w), size=10**5, **options),
            compute_reference_probabilities(x, **options),
        )


def test_unit_temperature_is_equal_as_scalar_and_array(device):
    for w in ([20.0, 2], [3.0, 1], [1e-320, 3e-320]):
        rows, ones = device.create_array([w] * 999), device.xp.ones(999)
        samples = [
            device.create_rng().categorical(rows, min_p=min(w) / max(w), temperature=t)
            for t in (1, ones)
        ]
        assert_bitwise_equal(*samples)


def test_argmax_resolves_smallest_difference(device):
    adjacent, subnormal = (
        device.create_array([10**15, 10**15 + 1]),
        device.create_array([0, 1e-44], "float32"),
    )
    for options in (
        {"weights": adjacent, "temperature": 0},
        {"weights": adjacent, "top_k": 1, "temperature": 0.5},
        {"logits": subnormal, "temperature": 0},
        {"weights": subnormal, "temperature": 0.1},
    ):
        assert to_numpy(device.create_rng().categorical(**options, size=99)).all()


def test_zero_temperature_selects_first_maximum(device):
    x = np.round(create_logits(50, 5000) / 4)
    for size in (None, (3000, 50)):
        samples = to_numpy(
            device.create_rng().categorical(logits=device.create_array(x), temperature=0, size=size)
        )
        assert (samples == x.argmax(axis=1)).all()


def test_extreme_logits_and_temperatures(device):
    low, high = np.finfo("f4").min, np.finfo("f4").max
    for x, t, expected in [
        ([low] * 1500 + [0, 0], 1, [0] * 1500 + [0.5, 0.5]),
        ([-np.inf] * 1500 + [low, low], 1, [0] * 1500 + [0.5, 0.5]),
        ([low, high, -np.inf], 1, [0, 1, 0]),
        ([low, high], float(high), special.softmax([-1, 1])),
        ([1, -np.inf, 9], 1e300, [0.5, 0, 0.5]),
        ([1, 1.001, 1], 1e-300, [0, 1, 0]),
    ]:
        samples = device.create_rng().categorical(
            logits=device.create_array(x, "float32"), temperature=t, size=999
        )
        assert_frequencies_match(samples, np.array(expected))


def test_token_depends_only_on_row_seed_step_and_logits(device):
    x, seeds, steps = create_logits(6, 30_000), np.array([5, 9, 5, 2**40, 1, 7]), np.arange(6) % 2
    top_k, top_p = np.array([0, 50, 0, 3, 2000, 50]), np.linspace(0.5, 1, 6)
    batched_rng = (
        device.create_rng().fold_in(device.create_array(seeds)).fold_in(device.create_array(steps))
    )
    arrays = map(device.create_array, (x, top_k, top_p))
    tokens = to_numpy(
        batched_rng.categorical(
            **dict(zip(("logits", "top_k", "top_p"), arrays, strict=True)), check=False
        )
    )
    for i, token in enumerate(tokens):
        row_rng = isorand.default_rng(0).fold_in(seeds[i], steps[i])
        assert row_rng.categorical(logits=x[i], top_k=top_k[i], top_p=top_p[i]) == token


def test_strided_rows_and_tensors(device):
    x = create_normals(0, 3000, 8).astype("float32")
    expected = isorand.default_rng(0).categorical(logits=x.T[::2, ::-1].copy(), top_k=9)
    assert_bitwise_equal(
        device.create_rng().categorical(logits=device.create_array(x).T[::2, ::-1], top_k=9),
        expected,
    )
    tensor = torch.tensor(x.T[::2, ::-1].copy(), device=device.name)
    rng = isorand.default_rng(0, xp=torch, device=device.name)
    assert_bitwise_equal(rng.categorical(logits=tensor, top_k=9), expected)


def test_choice_accepts_rounding_error_in_probability_sum(device):
    p = special.softmax(create_logits(5000))
    assert p.sum(dtype=float) != 1
    assert_frequencies_match(
        device.create_rng().choice(5000, 10**6, p=device.create_array(p)), p / p.sum(dtype=float)
    )


@pytest.mark.parametrize("size", [None, (9000, 2)])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [[1, 2], [3, -1]]}, r"at least 0 and finite; got -1 at index \(1, 1\)"),
        ({"weights": [[1, 2], [np.nan, 1]]}, r"got nan at index \(1, 0\)"),
        ({"weights": [[1, 2], [np.inf, 1]], "top_k": 1}, "got inf"),
        ({"weights": [[1, 2], [-1, 1]], "temperature": 2}, "got -1"),
        ({"weights": [[1, 2], [0, 0]]}, "must not all be 0 in row 1"),
        ({"weights": [[1] * 2000, [0] * 2000]}, "must not all be 0 in row 1"),
        ({"logits": [[1, 2], [np.nan, 1]], "top_p": 0.5}, "finite or -inf; got nan"),
        ({"logits": [[1] * 2000, [1] * 1999 + [np.inf]]}, r"got inf at index \(1, 1999\)"),
        ({"logits": [[1, 2], [-np.inf] * 2], "min_p": 0.1}, "must not all be -inf in row 1"),
        (
            {"logits": [1, 2], "temperature": [1, -1]},
            r"temperature must be at least 0.*index \(1,\)",
        ),
        ({"logits": [1, 2], "top_k": [1, -2]}, "top_k must be at least 1"),
        ({"logits": [1, 2], "top_k": [1, 1.5]}, "top_k must be an integer"),
        ({"logits": [1, 2], "top_p": [1, 1.5]}, "top_p must lie"),
        ({"logits": [1, 2], "min_p": [0, np.nan]}, "min_p must lie"),
    ],
)
def test_invalid_row_raises_or_gives_sentinel_if_unchecked(device, options, message, size):
    rng = device.create_rng()
    arrays = {
        key: device.create_array(x) if isinstance(x, list) else x for key, x in options.items()
    }
    if options.keys() & {"top_k", "top_p", "min_p"}:  # with equal layouts, these share kernels
        settings = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0} | options
        arrays = {
            key: device.create_array(
                np.full((2, 2) if key in ("weights", "logits") else 2, x, float)
            )
            for key, x in settings.items()
        }
    with pytest.raises(ValueError, match=message):
        rng.categorical(**arrays, size=size)
    assert rng.offset == 0
    samples = to_numpy(rng.categorical(**arrays, size=size, check=False))
    assert (samples[..., 0] >= 0).all() and (samples[..., 1] == -1).all()
