"""Invalid input raises the same descriptive error on every device and keeps the offset."""

import re

import numpy as np
import pytest
from helpers.arrays import FLOAT_DTYPES, to_numpy
from helpers.sampler_cases import CASES

import isorand

NAN, INF = float("nan"), float("inf")
INVALID_PARAMETERS = [
    ("normal", (NAN, 1), {}, "loc must be finite in float64; got loc=nan"),
    ("normal", (0, -1), {}, "scale must be at least 0 and finite in float64; got scale=-1.0"),
    ("normal", (1e39, 1), {"dtype": "float32"}, "loc must be finite in float32; got loc=1e+39"),
    ("lognormal", (0, INF), {}, "sigma must be at least 0 and finite in float64; got sigma=inf"),
    ("exponential", (NAN,), {}, "scale must be at least 0 and finite in float64; got scale=nan"),
    ("standard_gamma", (NAN,), {}, "shape must be at least 0 and finite in float64; got shape=nan"),
    ("gamma", (-2, 1), {}, "shape must be at least 0 and finite in float64; got shape=-2.0"),
    ("gamma", (INF, 1), {}, "shape must be at least 0 and finite in float64; got shape=inf"),
    ("uniform", (2, 1), {}, "low and high must satisfy low <= high; got low=2.0, high=1.0"),
    ("uniform", (-INF, 1), {}, "low must be finite in float64; got low=-inf"),
    (
        "uniform",
        (0, 1e5),
        {"dtype": "float16"},
        "high must be finite in float16; got high=100000.0",
    ),
    ("bernoulli", (1.5,), {}, "p must lie in [0, 1]; got p=1.5"),
    ("bernoulli", (NAN,), {}, "p must lie in [0, 1]; got p=nan"),
    ("integers", (5, 5), {}, "low and high must satisfy low < high; got low=5, high=5"),
    ("integers", (0, 257), {"dtype": "uint8"}, "high must leave no value above 255 for uint8"),
    ("integers", (-1, 9), {"dtype": "uint64"}, "low must be at least 0 for uint64; got low=-1"),
    ("integers", (0, 2.5), {}, "high must be an integer; got 2.5"),
    ("integers", (NAN, 2), {}, "low must be an integer; got nan"),
    *[
        ("poisson", (x,), {}, f"lam must lie in [0, 9.2e18]; got lam={x}")
        for x in (NAN, INF, -10.0)
    ],
    ("binomial", (10, NAN), {}, "p must lie in [0, 1]; got p=nan"),
    ("binomial", (-1, 0.5), {}, "n must lie in [0, 2**63); got n=-1"),
    ("binomial", (10.5, 0.5), {}, "n must be an integer; got 10.5"),
    ("hypergeometric", (3, 3, 7), {}, "must satisfy 0 <= nsample <= ngood + nbad"),
    ("hypergeometric", (10**9, 3, 1), {}, "ngood must lie in [0, 10**9)"),
    ("negative_binomial", (1e21, 0.1), {}, "n and p must keep (n + 10 sqrt(n)) (1 - p) / p below"),
    ("negative_binomial", (0, 0.1), {}, "n must be above 0"),
    ("geometric", (0,), {}, "p must lie in (0, 1]; got p=0.0"),
    ("logseries", (1,), {}, "p must lie in [0, 1); got p=1.0"),
    ("zipf", (1,), {}, "a must be above 1; got a=1.0"),
    ("beta", (0, 1), {}, "a must be above 0 and finite in float64; got a=0.0"),
    ("beta", (1, 1e-50), {"dtype": "float32"}, "b must be above 0 and finite in float32"),
    ("triangular", (0, 3, 2), {}, "left, mode and right must satisfy left <= mode <= right"),
    ("triangular", (1, 1, 1), {}, "left and right must satisfy left < right"),
    ("vonmises", (0, -1), {}, "kappa must be at least 0; got kappa=-1.0"),
    ("truncated_normal", (0, 1, 2, 1), {}, "low and high must satisfy low <= high"),
    ("truncated_normal", (0, 0, 1, 2), {}, "scale must be above 0"),
    ("truncated_normal", (0, 1, INF, INF), {}, "low must be below the maximum of float64"),
]


def assert_rejected(rng, error, message, call):
    rng.offset = 7
    with pytest.raises(error, match=re.escape(message)):
        call()
    assert rng.offset == 7


@pytest.mark.parametrize(("method", "invalid", "options", "message"), INVALID_PARAMETERS)
def test_invalid_parameters(device, method, invalid, options, message):
    rng, valid = (
        device.create_rng(),
        next(case.parameters for case in CASES[::-1] if case.method == method),
    )
    sample, valid = getattr(rng, method), {"uniform": (0, 1), "integers": (0, 1)}.get(method, valid)
    sample(*valid, size=5, **options)  # so that the next call reaches the native dispatcher
    assert_rejected(rng, ValueError, message, lambda: sample(*invalid, size=5, **options))
    for index in (0, 1234, 3002):
        is_invalid = np.arange(3003) >= index
        arrays = [
            device.create_array(np.where(is_invalid, invalid_value, valid_value))
            for invalid_value, valid_value in zip(invalid, valid, strict=True)
        ]
        assert_rejected(rng, ValueError, message, lambda arrays=arrays: sample(*arrays, **options))


@pytest.mark.parametrize("case", {c.method: c for c in CASES if c.parameters}.values(), ids=str)
def test_nan_parameter_is_rejected(device, case):
    for i in range(len(case.parameters)):
        parameters = [*case.parameters[:i], NAN, *case.parameters[i + 1 :]]
        with pytest.raises(ValueError, match="nan"):
            case.draw_samples(device.create_rng(), parameters)


def test_parameters_must_broadcast_to_size(device):
    with pytest.raises(ValueError, match="must broadcast"):
        device.create_rng().binomial(1, [0.3, 0.7], size=(2, 1))


def test_error_names_first_invalid_element_and_next_call_succeeds(device):
    rng, scale = device.create_rng(), np.ones((700, 1000), "float32")
    scale[[300, 600], [5, 1]] = -3, -4
    message = "got scale=-3.0 at index (300, 5)"
    assert_rejected(rng, ValueError, message, lambda: rng.normal(0, device.create_array(scale)))
    assert np.isfinite(to_numpy(rng.normal(0, device.create_array(abs(scale))))).all()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_unchecked_invalid_floats_are_nan(device, dtype):
    shape = device.create_array([2, NAN, -1, 0.5] * 100)
    x = device.draw_samples("gamma", shape, dtype=dtype, check=False).astype(float)
    assert np.isnan(x).tolist() == [False, True, True, False] * 100


def test_unchecked_invalid_integers_are_minus_one(device):
    assert device.draw_samples(
        "integers", device.create_array([1, 0, -5]), check=False
    ).tolist() == [0, -1, -1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": -1}, ValueError, "size must be at least 0; got -1"),
        ({"size": (2, -3)}, ValueError, "size must be at least 0; got -3"),
        ({"size": 2.5}, ValueError, "size must be an integer; got 2.5"),
        ({"size": "10"}, TypeError, "size must be an integer; got '10'"),
        ({"size": 10**30}, ValueError, "size must be below 2**63"),
        ({"size": (2**31, 2**31)}, ValueError, "too large for any memory"),
        ({"dtype": "int32"}, TypeError, "dtype must be one of float64, float32, float16, bfloat16"),
        ({"dtype": "nonsense"}, TypeError, "got 'nonsense'"),
        ({"loc": "1"}, TypeError, "loc must be real numbers"),
        ({"loc": None}, TypeError, "loc must be real numbers; got None"),
        ({"loc": 1j}, TypeError, "loc must be real"),
        ({"loc": 10**400}, ValueError, "loc must be finite"),
        ({"loc": [[1], [2, 3]]}, ValueError, "loc is not a regular array"),
        ({"loc": np.ma.masked}, ValueError, "loc has masked entries"),
        ({"size": ""}, TypeError, "size must be an integer"),
        ({"loc": np.ma.masked_equal([1, 2], 2)}, ValueError, "loc has masked entries"),
        (
            {"loc": [1, 2], "scale": [1, 2, 3]},
            ValueError,
            "loc has shape (2,), scale has shape (3,)",
        ),
        ({"loc": [1, 2], "size": (2, 1)}, ValueError, "broadcast to the output's shape (2, 1)"),
        ({"shard": np.s_[:2]}, ValueError, "shard needs size"),
        ({"size": 5, "shard": np.s_[:, :]}, ValueError, "too many indices"),
        ({"size": 5, "shard": 5}, ValueError, "an index in shard must be at most 4"),
        ({"size": 5, "shard": [1, 2]}, TypeError, "an index in shard must be an integer"),
        ({"loc": [1, 2], "check": None}, TypeError, "check must be True or False; got None"),
        ({"out": [0.0]}, TypeError, "out must be an array; got list"),
    ],
)
def test_invalid_arguments(device, options, error, message):
    rng = device.create_rng()
    rng.normal(size=3)
    assert_rejected(rng, error, message, lambda: rng.normal(**options))


def test_boolean_option_rejects_other_types():
    rng = isorand.default_rng(0)
    assert_rejected(
        rng, TypeError, "endpoint must be True or", lambda: rng.integers(5, endpoint="no")
    )
    assert_rejected(
        rng, TypeError, "check must be True or", lambda: rng.dirichlet([1, 2], check=None)
    )


def test_invalid_out(device):
    rng, xp = device.create_rng(), device.xp
    out = rng.normal(out=xp.zeros(6))
    initial_values = to_numpy(out).copy()
    as_strided = xp.lib.stride_tricks.as_strided
    for error, message, options in [
        (ValueError, "out has shape (6,), but size has (5,)", {"size": 5, "out": out}),
        (ValueError, "out has shape (6,), but size has (2, 3)", {"size": (2, 3), "out": out}),
        (TypeError, "out has dtype float64, but dtype=float32", {"dtype": "float32", "out": out}),
        (TypeError, "the dtype of out must be one of", {"out": out.view("int64")}),
        (TypeError, "got complex128", {"out": out.view("complex128")}),
        (ValueError, "out overlaps itself", {"out": as_strided(out, (3,), (0,))}),
        (ValueError, "out overlaps itself", {"out": as_strided(out, (3, 3), (8, 8))}),
        (ValueError, "scale must be at least 0", {"scale": -1, "out": out}),
        (ValueError, "scale must be at least 0", {"scale": out, "out": out}),
    ]:
        assert_rejected(rng, error, message, lambda options=options: rng.normal(**options))
        assert (to_numpy(out) == initial_values).all()


def test_invalid_host_out_and_cuda_stream():
    rng = isorand.default_rng(0)
    read_only = rng.normal(out=np.zeros(4))
    read_only.flags.writeable = False
    assert_rejected(rng, ValueError, "out is read-only", lambda: rng.normal(out=read_only))
    assert_rejected(rng, TypeError, "got >f8", lambda: rng.normal(out=np.zeros(4, ">f8")))
    assert_rejected(
        rng, ValueError, "the draw is on the cpu", lambda: rng.normal(size=3, cuda_stream=0)
    )


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"seed": 1.5}, ValueError, "seed must be an integer"),
        ({"seed": 1e30}, ValueError, "too large to be exact"),
        ({"seed": "abc"}, TypeError, "seed must be None, non-negative integers"),
        ({"xp": re}, TypeError, "xp must be one of"),
        ({"device": "tpu"}, ValueError, "device must be 'cpu', 'cuda' or 'cuda:N'"),
        ({"dtype": int}, TypeError, "must be a float type"),
        ({"threads": 0}, ValueError, "threads must be at least 1"),
    ],
)
def test_invalid_generator_settings(settings, error, message):
    with pytest.raises(error, match=re.escape(message)):
        isorand.default_rng(**settings)


def test_invalid_streams_and_offsets():
    rng = isorand.default_rng(0)
    batched_rng = rng.fold_in([1, 2, 3])
    assert_rejected(
        rng, ValueError, "offset must be at least 0", lambda: setattr(rng, "offset", -1)
    )
    assert_rejected(
        rng, ValueError, "offset must be at most", lambda: setattr(rng, "offset", 2**64)
    )
    assert_rejected(rng, ValueError, "n_children must be at least 0", lambda: rng.spawn(-1))
    assert_rejected(rng, ValueError, "must lie in [-2**63, 2**64)", lambda: rng.fold_in(2**64))
    assert_rejected(
        rng, ValueError, "must be an integer; got 0.5", lambda: rng.fold_in(np.array([0.5]))
    )
    assert_rejected(
        batched_rng,
        ValueError,
        "size must start with (3,)",
        lambda: batched_rng.normal(size=(2, 3)),
    )
    assert_rejected(batched_rng, ValueError, "one stream", lambda: batched_rng.bytes(12))
    assert_rejected(batched_rng, ValueError, "must broadcast", lambda: batched_rng.fold_in([1, 2]))
