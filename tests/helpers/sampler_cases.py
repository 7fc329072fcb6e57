"""One test case for each parameter regime of each sampler, and the digests of their output.

To update the pinned digests:

    PYTHONPATH=tests python -m helpers.sampler_cases > tests/reproducibility/digests.json
    PYTHONPATH=tests python -m helpers.sampler_cases ars > tests/reproducibility/digests-ars.json
"""

import hashlib
import json
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from helpers.arrays import FLOAT_DTYPES, to_numpy
from helpers.compound_cases import COMPOUND_CASES
from helpers.devices import Device
from isorand import curand, qmc

WIDE_DTYPES = FLOAT_DTYPES[:2]


class Case(NamedTuple):
    method: str
    parameters: tuple
    dtype: str
    options: tuple = ()

    def __str__(self):
        arguments = [*map(str, self.parameters), *(f"{k}={v}" for k, v in self.options)]
        return f"{self.method}({','.join(arguments)}):{self.dtype}"

    def draw_samples(self, rng, parameters=None, **options):
        parameters = self.parameters if parameters is None else parameters
        method = getattr(rng, self.method)
        return method(*parameters, dtype=self.dtype, **dict(self.options), **options)


def _create_cases(method, dtypes, /, *regimes, **options):
    return [Case(method, p, d, tuple(options.items())) for p in regimes or [()] for d in dtypes]


CASES = [
    *_create_cases("bits", ["uint32", "uint64"]),
    *_create_cases("random", FLOAT_DTYPES),
    *_create_cases("uniform", FLOAT_DTYPES, (-1.5, 3.1), (1, 1.01), (-1e-40, 1e-38)),
    *_create_cases("uniform", ["float32"], (-3.4e38, 3e38)),
    *_create_cases("uniform", ["float64"], (-1.7e308, 1e308)),
    *_create_cases("standard_normal", FLOAT_DTYPES),
    *_create_cases("normal", FLOAT_DTYPES, (0.1, 3.3), (0, 1e-39)),
    *_create_cases("lognormal", FLOAT_DTYPES, (0.1, 0.7), (0, 300)),
    *_create_cases("standard_exponential", FLOAT_DTYPES),
    *_create_cases("standard_exponential", WIDE_DTYPES, method="inv"),
    *_create_cases("exponential", FLOAT_DTYPES, (1.7,)),
    *_create_cases("standard_gamma", WIDE_DTYPES, (0,), (0.01,), (0.7,), (1,), (2.5,), (1e9,)),
    *_create_cases("gamma", FLOAT_DTYPES, (0.3, 2.1), (7.5, 0.3)),
    *_create_cases("bernoulli", ["bool", "float32"], (0.3,), (1e-5,)),
    *_create_cases(
        "integers", ["int64"], (-5, 1000), (0, 3 * 10**9), (0, 2**32), (-(2**62), 2**63 - 9)
    ),
    *_create_cases("integers", ["int32", "uint8", "int16"], (0, 100)),
    *_create_cases("integers", ["uint64"], (0, 2**64 - 1), (3, 2**25 + 7), endpoint=True),
    *_create_cases("beta", FLOAT_DTYPES, (2, 3)),
    *_create_cases("beta", WIDE_DTYPES, (1e-3, 1e-3), (0.5, 40)),
    *_create_cases("chisquare", WIDE_DTYPES, (0.3,), (5,)),
    *_create_cases("standard_t", WIDE_DTYPES, (0.05,), (5,)),
    *_create_cases("f", WIDE_DTYPES, (0.002, 0.002), (5, 7)),
    *_create_cases("noncentral_chisquare", WIDE_DTYPES, (0.5, 2), (2, 0), (3, 40)),
    *_create_cases("noncentral_f", WIDE_DTYPES, (0.5, 0.7, 1), (3, 5, 2)),
    *_create_cases("laplace", WIDE_DTYPES, (0.1, 2)),
    *_create_cases("logistic", WIDE_DTYPES, (0.1, 2)),
    *_create_cases("gumbel", WIDE_DTYPES, (0.1, 2)),
    *_create_cases("pareto", WIDE_DTYPES, (0.01,), (3,)),
    *_create_cases("power", WIDE_DTYPES, (0.01,), (3,)),
    *_create_cases("rayleigh", WIDE_DTYPES, (1.3,)),
    *_create_cases("weibull", WIDE_DTYPES, (0.01,), (2,)),
    *_create_cases("standard_cauchy", FLOAT_DTYPES),
    *_create_cases("triangular", WIDE_DTYPES, (-1, 0.3, 4)),
    *_create_cases("wald", WIDE_DTYPES, (2, 3), (1e10, 1e-9)),
    *_create_cases("vonmises", WIDE_DTYPES, (0, 0), (1, 1.4), (10, 4), (0, 1e20)),
    *_create_cases("truncated_normal", FLOAT_DTYPES, (1, 2, -3, 4)),
    *_create_cases(
        "truncated_normal",
        WIDE_DTYPES,
        (0, 1, -np.inf, np.inf),
        (0, 1, -1e6, -5.5),
        (0, 1, 0.1, 0.2),
    ),
    *_create_cases("poisson", ["int64", "int32", "float32"], (4,), (100,)),
    *_create_cases("poisson", ["int64", "float32"], (3e9,)),
    *_create_cases("poisson", ["int32"], (2e9,)),
    *_create_cases("poisson", ["int64"], (1e-4,), (15.9,), (16,), (16384,), (1e6,), (9e18,)),
    *_create_cases("binomial", ["int64", "uint32"], (25, 0.9), (100, 0.3), (10**7, 0.6)),
    *_create_cases("binomial", ["uint32"], (10**10, 0.3)),
    *_create_cases("binomial", ["int64"], (10**12, 0.3)),
    *_create_cases(
        "hypergeometric", ["int64"], (50, 30, 60), (500, 300, 200), (10**7, 10**8, 10**6)
    ),
    *_create_cases("negative_binomial", ["int64"], (0.5, 0.3), (40, 0.2), (3, 1e-9)),
    *_create_cases("geometric", ["int64", "int32", "float64"], (0.1,)),
    *_create_cases("geometric", ["int32"], (1e-7,)),
    *_create_cases("geometric", ["float64"], (1e-18,)),
    *_create_cases("geometric", ["int64"], (1e-17,)),
    *_create_cases("logseries", ["int64"], (0.3,), (1 - 1e-12,)),
    *_create_cases("zipf", ["int64"], (1.02,), (2.5,)),
    *_create_cases("zipf", ["int32"], (1 + 2**-52,)),
]
ONE_CASE_PER_METHOD = list({(case.method, case.options): case for case in reversed(CASES)}.values())
# SIZE is large enough to reach every slow path. OFFSET is odd, and the range of positions includes
# a carry into counter word 1.
SIZE, OFFSET, SEED = 300_007, 2**34 - 100_003, 0x0123456789ABCDEF


@cache
def load_pinned_digests(engine="philox"):
    file_name = "digests.json" if engine == "philox" else f"digests-{engine}.json"
    return json.loads((Path(__file__).parents[1] / "reproducibility" / file_name).read_text())


def compute_digest(array):
    return hashlib.sha256(np.ascontiguousarray(to_numpy(array)).tobytes()).hexdigest()[:16]


def draw_pinned_case(case, device, **settings):
    rng = device.create_rng(SEED, **settings)
    rng.offset = OFFSET
    return case.draw_samples(rng, size=SIZE)


def draw_layout_cases(device):
    """Return samples by case name, for strided and broadcast layouts and for derived streams."""
    rng, ramp = device.create_rng(SEED), device.create_array(np.arange(1, 1004) / 256)
    batched_rng = rng.fold_in(device.create_array(np.arange(50) ** 2))
    return {
        "array parameters": rng.gamma(ramp, ramp[:77, None], dtype="float32"),
        "shard": rng.normal(size=(300, 1001), shard=np.s_[3::2, 5:994]),
        "row streams": batched_rng.standard_exponential(size=(50, 1003)),
        "half parameters": rng.bernoulli((ramp / 4).astype("float16"), size=(40, 1003)),
        "mixed rates": rng.poisson(ramp**12, size=(40, 1003)),
        "spawn": rng.spawn(3)[2].bits(1000),
        "long seed": device.create_rng([1, 2**70]).bits(1000),
    }


def _create_curand_case(kind, method, dtype):
    return lambda device: getattr(curand.Generator(kind, xp=device.xp), method)(SIZE, dtype=dtype)


def _create_qmc_case(engine_class, method, dtype, point_count=101**2, **engine_options):
    return lambda device: getattr(
        engine_class(7, rng=SEED, xp=device.xp, **engine_options), method
    )(point_count, dtype=dtype)


def _create_compound_case(call):
    def draw_case(device):
        rng = device.create_rng(SEED)
        rng.offset = OFFSET
        return call(rng, device.create_array)

    return draw_case


# Calls that launch custom kernels, by their key in digests.json. The bits and uniforms of
# isorand.curand are compared with NVIDIA's library instead.
CUSTOM_KERNEL_CASES = {
    name: _create_compound_case(call) for name, call in COMPOUND_CASES.items()
} | {
    f"curand {kind} {method} {dtype}": _create_curand_case(kind, method, dtype)
    for kind, method, dtype in [
        ("xorwow", "normal", "float32"),
        ("xorwow", "poisson", "uint32"),
        ("mrg32k3a", "lognormal", "float32"),
        ("philox4_32_10", "normal", "float64"),
        ("mtgp32", "normal", "float64"),
        ("scrambled_sobol32", "poisson", "uint32"),
        ("scrambled_sobol64", "normal", "float32"),
    ]
}
CUSTOM_KERNEL_CASES |= {
    "Sobol": _create_qmc_case(qmc.Sobol, "normal", "float64"),
    "Halton": _create_qmc_case(qmc.Halton, "random", "float64"),
    "LatinHypercube": _create_qmc_case(qmc.LatinHypercube, "random", "float16", point_count=2000),
    "LatinHypercube normal": _create_qmc_case(qmc.LatinHypercube, "normal", "bfloat16"),
    "LatinHypercube of strength 2": _create_qmc_case(
        qmc.LatinHypercube, "random", "float32", strength=2
    ),
}


def compute_all_digests(device):
    digests = {str(case): compute_digest(draw_pinned_case(case, device)) for case in CASES}
    # cuRAND's kinds and the quasi-random sequences take no `engine`.
    names = CUSTOM_KERNEL_CASES if device.engine == "philox" else COMPOUND_CASES
    digests |= {name: compute_digest(CUSTOM_KERNEL_CASES[name](device)) for name in names}
    return digests | {
        name: compute_digest(array) for name, array in draw_layout_cases(device).items()
    }


def compute_case_digest(name, device):
    """Return the digest of the elementwise or custom-kernel case `name`."""
    if name in CUSTOM_KERNEL_CASES:
        return compute_digest(CUSTOM_KERNEL_CASES[name](device))
    return compute_digest(draw_pinned_case(next(x for x in CASES if str(x) == name), device))


if __name__ == "__main__":
    print(json.dumps(compute_all_digests(Device("cpu", *sys.argv[1:])), indent=0))
