"""Traced values: results and types against NumPy's, and errors at the user's line."""

import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.user_samplers import sample_shifted_gamma, trace_program
from scipy import special

import isorand

CAPTURED_TABLE = np.arange(3.0)


def evaluate_exact_expressions(x, y, k, flag):
    """Each of these is exactly specified, so NumPy is the reference to the bit."""
    return (
        *(x + y, 2 - x, x * k, 1 / y, x // y, x % y, x**2, -x, abs(x), np.sqrt(abs(x))),
        *(
            k + flag,
            7 - k,
            k / 4,
            k // 3,
            -7 % (abs(k) + 1),
            k**2,
            k << 2,
            k >> 1,
            ~k,
            k ^ 5,
            k | 1,
        ),
        *(x < y, x >= 0.5, k < 1, k == 2, x != x, flag & (x > 0), ~flag | (k < 0), *divmod(k, 4)),
        *(np.where(flag, x, k), np.where(k, 1, 2.5), np.clip(x, -1, y), np.clip(k, None, 2)),
        *(x.clip(0), np.round(x), np.floor(x), np.maximum(x, 0), np.full_like(k, 3)),
        *(x.astype(np.float32), (x * 3).astype(np.int32), y.astype(bool), flag.astype(float)),
        np.float64(3) * x,
    )


def test_expressions_match_numpy(device):
    source = np.random.default_rng(0)
    arrays = *source.normal(0, 3, (2, 203)), source.integers(-9, 9, 203), source.random(203) < 0.5
    sampler = isorand.define_sampler(
        lambda _, x, y, k, flag: evaluate_exact_expressions(x, y, k, flag)
    )
    actual = device.create_rng().draw_samples(sampler, *map(device.create_array, arrays))
    assert_bitwise_equal(actual, np.stack(evaluate_exact_expressions(*arrays), -1, dtype=float))


def test_scipy_ufunc_and_canonical_nan(device):
    sampler = isorand.define_sampler(lambda _, x: (special.ndtr(x), -np.log(x)))
    x = np.linspace(-2, 2, 100, dtype=np.float32)
    actual = to_numpy(device.create_rng().draw_samples(sampler, device.create_array(x), dtype="f4"))
    np.testing.assert_allclose(actual[:, 0], special.ndtr(x.astype(float)), rtol=1e-6)
    assert (actual[:50, 1].view(np.uint32) == 0x7FC00000).all()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (lambda rng, x, k: x, "float32"),
        (lambda rng, x, k: k, "int64"),
        (lambda rng, x, k: x * np.sqrt(2), "float32"),
        (lambda rng, x, k: x + k, "float32"),
        (lambda rng, x, k: k / 2, "float32"),
        (lambda rng, x, k: np.exp(k), "float32"),
        (lambda rng, x, k: x.astype(np.float64) + x, "float64"),
        (lambda rng, x, k: k.astype(np.int32) + 1, "int32"),
        (lambda rng, x, k: k.astype(np.int32) + k, "int64"),
        (lambda rng, x, k: (x > 0) + 1, "int64"),
        (lambda rng, x, k: divmod(7, k)[1].round(), "int64"),
        (lambda rng, x, k: np.isnan(x), "bool"),
        (lambda rng, x, k: np.where(x > 0, 1, 0.5), "float32"),
        (lambda rng, x, k: rng.normal(), "float32"),
        (lambda rng, x, k: rng.normal(dtype=np.float64), "float64"),
        (lambda rng, x, k: rng.poisson(x), "int64"),
        (lambda rng, x, k: rng.bits(), "int64"),
        (lambda rng, x, k: rng.bernoulli(), "bool"),
        (lambda rng, x, k: isorand.run_loop(k, lambda i, s: s + i, False), "int64"),
        (lambda rng, x, k: isorand.run_loop(k, lambda i, s: (s[1], x), (0, 0))[0], "float32"),
    ],
)
def test_promotion_in_float16_draw(expression, expected):
    dtypes = []

    def record_dtype(rng, x, k):
        dtypes.append(expression(rng, x, k).dtype)
        return x

    trace_program(record_dtype, 1.5, 2, dtype="float16")
    assert set(dtypes) == {np.dtype(expected)}


def leak_loop_value(rng, x):
    outer = SimpleNamespace()
    isorand.run_loop(2, lambda *_: setattr(outer, "value", rng.normal()), None)
    return outer.value + x


@pytest.mark.parametrize(
    ("function", "error_type", "advice"),
    [
        (lambda rng, x: 1.0 if x > 0 else 0.0, TypeError, "np.where"),
        (lambda rng, x: max(x, 0), TypeError, "np.maximum"),
        (lambda rng, x: math.exp(x), TypeError, "np.exp(x)"),
        (lambda rng, x: np.float32(x), TypeError, "astype"),
        (lambda rng, x: round(x, 2), TypeError, "np.round(x)"),
        (lambda rng, x: np.zeros(2).__setitem__(0, x), TypeError, "a list instead of an array"),
        (lambda rng, x: {0: 1.0}[rng.poisson()], TypeError, "np.where"),
        (lambda rng, x: x.sum(), AttributeError, "isorand.run_loop"),
        (lambda rng, x: isorand.run_loop(max, 2, 0), TypeError, "run_loop(count, body, state)"),
        (lambda rng, x: range(rng.poisson()), TypeError, "isorand.run_loop"),
        (lambda rng, x: CAPTURED_TABLE[rng.integers(3)], TypeError, "as an argument"),
        (lambda rng, x: CAPTURED_TABLE * x, TypeError, "as an argument"),
        (lambda rng, x: special.j0(x), isorand.UnsupportedError, "gammaln"),
        (lambda rng, x: np.sum(x), isorand.UnsupportedError, "np.clip"),
        (lambda rng, x: np.exp(x, out=x), TypeError, "assign the result"),
        (lambda rng, x: x > 0 & x < 1, TypeError, "parentheses"),
        (lambda rng, x: x + 1j, TypeError, "real number"),
        (lambda rng, x: rng.poisson() ** -1, ValueError, "-1.0"),
        (lambda rng, x: rng.poisson() + 2**63, OverflowError, "int64"),
        (lambda rng, x: x.astype(np.uint8), isorand.UnsupportedError, "int32"),
        (lambda rng, x: x[0] + x, TypeError, "two arguments"),
        (lambda rng, x: x[0.5], TypeError, "astype(np.int64)"),
        (lambda rng, x: x[0, 0], IndexError, "x[i0]"),
        (lambda rng, x: len(x), TypeError, "x.size"),
        (lambda rng, x: rng.normal()[0], TypeError, "array argument"),
        (lambda rng, x: rng.normal(size=3), TypeError, "several calls"),
        (lambda rng, x: rng.normal(mean=3), TypeError, "rng.normal"),
        (lambda rng, x: rng.choice(3), AttributeError, "integers"),
        (lambda rng, x: rng.binomial(2.5, x), ValueError, "n must be an integer"),
        (lambda rng, x: rng.gamma(-1), ValueError, "shape=-1.0 in rng.gamma"),
        (lambda rng, x: isorand.run_loop(x, max, 0), TypeError, "astype(np.int64)"),
        (lambda rng, x: isorand.run_loop(2**27, lambda i, s: s, 0), ValueError, "at most 67108864"),
        (lambda rng, x: isorand.run_loop(2, lambda i, s: s[0], (0, 0)), TypeError, "structure"),
        (lambda rng, x: isorand.run_while_loop(abs, abs, x), TypeError, "comparison"),
        (lambda rng, x: isorand.sample_until_accepted(rng.normal), TypeError, "is_accepted"),
        (lambda rng, x: [rng.normal() for _ in range(257)], ValueError, "isorand.run_loop"),
        (lambda rng, x: None, TypeError, "a tuple of numbers"),
    ],
)
def test_error_names_line_and_remedy(function, error_type, advice):
    with pytest.raises(error_type) as raised:
        trace_program(function, np.ones(3))
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(raised.value)
    assert advice in str(raised.value)


def test_value_cannot_leave_loop_except_as_state():
    with pytest.raises(TypeError, match="return it in the loop's state"):
        trace_program(leak_loop_value, 1.0)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: isorand.run_loop(2, max, 0), RuntimeError, "define_sampler"),
        (lambda: sample_shifted_gamma(isorand.default_rng(), 1), TypeError, "rng.draw_samples("),
        (lambda: isorand.define_sampler(3), TypeError, "needs a function"),
        (lambda: isorand.define_sampler(max_iterations=0), ValueError, "max_iterations"),
        (lambda: isorand.define_sampler(lambda: 0), TypeError, "first parameter"),
        (lambda: isorand.define_sampler(lambda self, rng: 0), TypeError, "instance.method"),
        (lambda: isorand.define_sampler(lambda rng, *x: 0), TypeError, "its own name"),
        (lambda: isorand.define_sampler(lambda rng, size: 0), TypeError, "rename"),
        (lambda: trace_program(lambda rng, x: x[0], 1.0), TypeError, "must be an array"),
        (lambda: trace_program(lambda rng: 0.5, dtype="int32"), TypeError, "cannot hold"),
    ],
)
def test_invalid_definition_or_context(call, error_type, message):
    with pytest.raises(error_type, match=re.escape(message)):
        call()


def test_nested_sampler_is_inlined():
    def add_inline(rng, shape):
        return (rng.standard_gamma(shape) + 1.0) * (rng.standard_gamma(2) + 3)

    def add_by_calls(rng, shape):
        return sample_shifted_gamma(rng, shape) * rng.draw_samples(sample_shifted_gamma, 2, shift=3)

    assert trace_program(add_by_calls, 2.0) == trace_program(add_inline, 2.0)
