"""Arguments, reference functions and error bounds for the ufuncs of user-defined samplers.

Run this module to print the digests of tests/reproducibility/ufunc_digests.json.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import mpmath as mp
import numpy as np
from scipy import special

import isorand
from helpers.arrays import to_numpy
from helpers.devices import Device
from helpers.sampler_cases import compute_digest

FLOAT_DTYPES = ["float32", "float64"]
# Beyond this argument, the tails of `erfc` and `ndtr` round to 0. mpmath is slow for huge ones.
MAX_TAIL_ARGUMENT = 50


class AccuracyCase(NamedTuple):
    max_ulp_error: float
    reference_function: Callable  # of mpmath numbers; an invalid argument gives a complex or NaN
    # Where terms cancel, the error is in ulp of the larger of |result| and this function's value.
    get_min_magnitude: Callable = lambda *_: 0


def compute_normal_quantile(p):
    if not 0 < p < 1:
        return {0: -mp.inf, 1: mp.inf}.get(p, mp.nan)
    x = mp.mpf(special.ndtri(float(p)))
    return x - (mp.ncdf(x) - p) / mp.npdf(x)  # a Newton step doubles the digits of the estimate


def compute_logit(p):
    return mp.inf if p == 1 else mp.log(p / (1 - p))


def compute_log_gamma(x):
    return mp.inf if x <= 0 and x == int(x) else mp.loggamma(x).real


def compute_power(x, y):
    """Saturate results that are far out of range, for which mpmath is slow."""
    if x < 0 and y != int(y):
        return mp.nan
    sign = -1 if x < 0 and int(y) % 2 else 1
    return sign * mp.exp(clamp_argument(y * mp.log(abs(x)), 2000))


def clamp_argument(x, limit):
    return max(-limit, min(x, limit))


def saturate_function(function, limit=2000):
    return lambda x: function(clamp_argument(x, limit))


ACCURACY_CASES = {
    "sqrt": AccuracyCase(0.5, mp.sqrt),
    "square": AccuracyCase(0.5, lambda x: x * x),
    "reciprocal": AccuracyCase(0.5, lambda x: 1 / x),
    "cbrt": AccuracyCase(1, lambda x: mp.sign(x) * mp.cbrt(abs(x))),
    "hypot": AccuracyCase(1.5, mp.hypot),
    "power": AccuracyCase(1.1, compute_power),
    "exp": AccuracyCase(1.1, saturate_function(mp.exp)),
    "exp2": AccuracyCase(1.1, saturate_function(lambda x: mp.power(2, x))),
    "expm1": AccuracyCase(2.5, saturate_function(mp.expm1)),
    "log": AccuracyCase(1.5, mp.log),
    "log2": AccuracyCase(2, lambda x: mp.log(x) / mp.ln2),
    "log10": AccuracyCase(1.5, mp.log10),
    "log1p": AccuracyCase(3, mp.log1p),
    "logaddexp": AccuracyCase(
        2, lambda a, b: max(a, b) + mp.log1p(mp.exp(-min(abs(a - b), 2000))), lambda *_: 1
    ),
    "deg2rad": AccuracyCase(1, mp.radians),
    "rad2deg": AccuracyCase(1, mp.degrees),
    "sin": AccuracyCase(3, mp.sin),
    "cos": AccuracyCase(3, mp.cos),
    "tan": AccuracyCase(4, mp.tan),
    "arcsin": AccuracyCase(2.5, mp.asin),
    "arccos": AccuracyCase(1.5, mp.acos),
    "arctan": AccuracyCase(3, mp.atan),
    "arctan2": AccuracyCase(3, mp.atan2),
    "sinh": AccuracyCase(2.5, saturate_function(mp.sinh)),
    "cosh": AccuracyCase(2.5, saturate_function(mp.cosh)),
    "tanh": AccuracyCase(3, saturate_function(mp.tanh)),
    "arcsinh": AccuracyCase(4, mp.asinh),
    "arccosh": AccuracyCase(4, mp.acosh),
    "arctanh": AccuracyCase(4, mp.atanh),
    "erf": AccuracyCase(1.5, saturate_function(mp.erf, MAX_TAIL_ARGUMENT)),
    "erfc": AccuracyCase(7, saturate_function(mp.erfc, MAX_TAIL_ARGUMENT)),
    "ndtr": AccuracyCase(7, saturate_function(mp.ncdf, MAX_TAIL_ARGUMENT)),
    "ndtri": AccuracyCase(6, compute_normal_quantile),
    "gammaln": AccuracyCase(
        8, compute_log_gamma, lambda x: np.where(x < 0, np.maximum(special.gammaln(-x), 1), 0)
    ),
    "expit": AccuracyCase(3, saturate_function(mp.sigmoid)),
    "logit": AccuracyCase(4, compute_logit),
}


def get_ufunc(name):
    return getattr(np, name, None) or getattr(special, name)


def get_argument_count(name):
    return 3 if name == "clip" else get_ufunc(name).nin


@cache
def define_ufunc_sampler(name):
    ufunc = get_ufunc(name)
    functions = {
        1: lambda rng, x: ufunc(x),
        2: lambda rng, x, y: ufunc(x, y),
        3: lambda rng, x, y, z: ufunc(x, y, z),
    }
    return isorand.define_sampler(functions[get_argument_count(name)])


def evaluate_sampler(device, sampler, *arguments, **options):
    """Return the results of `sampler`, which computes in the dtype of a float first argument."""
    rng = device.create_rng(dtype=arguments[0].dtype if arguments[0].dtype.kind == "f" else None)
    arguments = [device.create_array(x) if np.ndim(x) else x.item() for x in arguments]
    return to_numpy(rng.draw_samples(sampler, *arguments, **options))


def evaluate_ufunc(device, name, *arguments, **options):
    return evaluate_sampler(device, define_ufunc_sampler(name), *arguments, **options)


def sample_floats(dtype, count_per_range, seed=0):
    """Return finite floats from each of 12 ranges. Their bits do not depend on the platform."""
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)

    def sample_binades(min_exponent, max_exponent):
        mantissas = rng.choice([-1, 1], count_per_range) * (1 + rng.random(count_per_range))
        return np.ldexp(mantissas, rng.integers(min_exponent, max_exponent, count_per_range))

    overflow_threshold = limits.maxexp * 0.7
    ranges = [
        *(rng.uniform(-1, 1, count_per_range) * x for x in (0.5, 1, 3, 10, 40)),
        # NumPy's `uniform` may fuse this multiplication and addition, which rounds once.
        (-1.2 + (1.02 + 1.2) * rng.random(count_per_range)) * overflow_threshold,
        sample_binades(limits.minexp - limits.nmant, limits.maxexp),
        sample_binades(limits.minexp - limits.nmant, limits.minexp + 2),
        sample_binades(limits.maxexp - 3, limits.maxexp),
        sample_binades(-30, 45),
        sample_binades(-limits.nmant, -1) + 1,
        sample_binades(-limits.nmant, -1) + rng.integers(-4, 4, count_per_range),
    ]
    return np.concatenate(ranges).clip(-limits.max, limits.max).astype(dtype)


def sample_arguments(name, dtype, count_per_range):
    """Return `sample_floats` for each argument. Half of the tuples mix different ranges."""
    arguments = [sample_floats(dtype, count_per_range, i) for i in range(get_argument_count(name))]
    for index, argument in enumerate(arguments[1:]):
        np.random.default_rng(index).shuffle(argument[::2])
    return arguments


def combine_arguments(name, values):
    """Return the arguments of every tuple of `values`."""
    return [x.ravel() for x in np.meshgrid(*[values] * get_argument_count(name))]


def create_special_floats(dtype):
    limits = np.finfo(dtype)
    largest_odd = 2.0 ** (limits.nmant + 1) - 1
    extremes = [limits.smallest_subnormal, limits.smallest_normal, limits.max, np.inf, np.nan]
    values = np.array([0, 1e-20, 0.5, 1, 1.5, 2, 2.5, 3, 1e10, largest_odd, *extremes], dtype)
    return np.concatenate([values, -values])


def create_digest_arguments(name, dtype):
    special_arguments = combine_arguments(name, create_special_floats(dtype))
    parts = zip(sample_arguments(name, dtype, 1000), special_arguments, strict=True)
    return [np.concatenate(pair) for pair in parts]


def compute_ufunc_digest(device, name, dtype):
    return compute_digest(evaluate_ufunc(device, name, *create_digest_arguments(name, dtype)))


if __name__ == "__main__":
    digests = {
        f"{name}:{dtype}": compute_ufunc_digest(Device("cpu"), name, dtype)
        for name in ACCURACY_CASES
        for dtype in FLOAT_DTYPES
    }
    print(json.dumps(digests, indent=0))
