"""Compare `isorand.curand` with cuRAND's host generators and, on a GPU, its device generators."""

import zlib
from functools import cache

import numpy as np
import pytest
from helpers import nvidia_curand as nvidia
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.devices import Device

from isorand import curand

PSEUDO_KINDS = ["xorwow", "mrg32k3a", "philox4_32_10", "mtgp32"]
QUASI_KINDS = ["sobol32", "scrambled_sobol32", "sobol64", "scrambled_sobol64"]
SKIP_AHEAD_KINDS = PSEUDO_KINDS[:3]
OUTPUTS = [("bits", None), *((m, t) for m in ("uniform", "normal") for t in ("float32", "float64"))]
OUTPUTS += [("lognormal", "float32"), ("lognormal", "float64")]
# In units of the dtype's epsilon times max(1, |x|). On a GPU cuRAND approximates its sines.
TOLERANCE = {"float32": 12, "float64": 24}
GPU_SINE_TOLERANCE = 64


def sample_random_words(label, n, bits=64):
    return np.random.default_rng(zlib.crc32(label.encode())).integers(2**bits, size=n, dtype="u8")


@cache
def load_scramble_options(kind):
    if not kind.startswith("scrambled"):
        return {}
    names = ("direction_vectors", "scramble_constants")
    return dict(zip(names, nvidia.get_scrambled_sobol_tables(int(kind[-2:])), strict=True))


class GeneratorPair:
    def __init__(self, device, kind, **options):
        self.reference = nvidia.Generator(kind, xp=device.xp, **options)
        self.generator = curand.Generator(
            kind, xp=device.xp, **options, **load_scramble_options(kind)
        )
        self.device, self.kind = device, kind

    def assert_outputs_match(self, method, dtype, *sizes):
        dtype = dtype or ("uint64" if "64" in self.kind else "uint32")
        parameters = (0.25, 0.5) if "normal" in method else ()
        for size in sizes:
            expected = to_numpy(self.reference.draw_samples(method, size, dtype, *parameters))
            dtype_argument = () if method == "bits" else (dtype,)
            actual = to_numpy(getattr(self.generator, method)(size, *parameters, *dtype_argument))
            if not parameters:
                assert_bitwise_equal(actual, expected)
                continue
            uses_approximate_sine = (
                self.device.name == "cuda" and dtype == "float32" and self.kind in SKIP_AHEAD_KINDS
            )
            error = abs(actual - expected) / np.maximum(abs(expected), 1) / np.finfo(dtype).eps
            assert error.max() <= (
                GPU_SINE_TOLERANCE if uses_approximate_sine else TOLERANCE[dtype]
            )


@pytest.mark.parametrize(
    ("kind", "first", "second", "last", "crc"),
    [
        ("default", 0xBD7F03B6, 0xEBC63FB7, 0x48FB87DD, 0xD4215761),
        ("xorwow", 0xBD7F03B6, 0xEBC63FB7, 0x48FB87DD, 0xD4215761),
        ("mrg32k3a", 0x2083CD07, 0x14537E00, 0xA2C1FF73, 0x527E2A93),
        ("philox4_32_10", 0x6627E8D5, 0xE169C58D, 0x327C6047, 0x233655AB),
        ("mtgp32", 0x1583A42B, 0x4794680A, 0xDE1E2808, 0x46B5A5B0),
    ],
)
def test_known_words(device, kind, first, second, last, crc):
    words = to_numpy(curand.Generator(kind, xp=device.xp).bits(600_000))
    assert (*words[[0, 1, -1]], zlib.crc32(words)) == (first, second, last, crc)


@pytest.mark.parametrize(("method", "dtype"), OUTPUTS)
@pytest.mark.parametrize("ordering", ["default", "best", "legacy"])
@pytest.mark.parametrize("kind", PSEUDO_KINDS)
def test_pseudo_random_kinds(device, kind, ordering, method, dtype):
    (seed,) = sample_random_words(f"{kind}{ordering}{method}{dtype}", 1).tolist()
    allows_odd_size = "normal" not in method or kind not in SKIP_AHEAD_KINDS[:2]
    pair = GeneratorPair(device, kind, seed=seed, ordering=ordering)
    pair.assert_outputs_match(
        method, dtype, 2 + allows_odd_size, 1000, 600_002 + allows_odd_size, 30 + allows_odd_size
    )


@pytest.mark.parametrize("kind", ["default", *PSEUDO_KINDS])
def test_large_outputs(device, kind):
    # MRG32k3a's legacy ordering has few subsequences, so this size spans several segments.
    pair = GeneratorPair(
        device, kind, seed=2**64 - 2, ordering="legacy" if kind == "mrg32k3a" else "best"
    )
    pair.assert_outputs_match("bits", None, 77, 2**25 + 12_345, 9000)


@pytest.mark.parametrize("bits", [3, 13, 19, 35, 64])
@pytest.mark.parametrize("kind", SKIP_AHEAD_KINDS)
def test_offsets(device, kind, bits):
    seed, offset = sample_random_words(f"{kind}{bits}", 2).tolist()
    pair = GeneratorPair(device, kind, seed=seed, offset=offset >> 65 - bits | 1, ordering="legacy")
    pair.assert_outputs_match("bits", None, 5, 300_000)
    pair.assert_outputs_match("uniform", "float32", 1001)
    offset = (offset >> 65 - bits | 1) & (-4 if kind == "philox4_32_10" else -1)
    for method, dtype in OUTPUTS if bits < 30 or kind != "mrg32k3a" else OUTPUTS[-1:]:  # slow
        GeneratorPair(device, kind, seed=seed, offset=offset).assert_outputs_match(
            method, dtype, 9000
        )


@pytest.mark.parametrize("kind", SKIP_AHEAD_KINDS)
def test_offset_that_uses_all_jump_matrices(kind):
    GeneratorPair(
        Device("cpu"), kind, seed=3, offset=2**63 - 1, ordering="legacy"
    ).assert_outputs_match("bits", None, 9000)


@pytest.mark.parametrize("kind", PSEUDO_KINDS)
def test_mixed_output_types_in_sequence(device, kind):
    pair = GeneratorPair(device, kind, seed=11, offset=0 if kind == "mtgp32" else 4444)
    for size, (method, dtype) in zip(range(1004, 10**6, 30_004), OUTPUTS * 2, strict=False):
        pair.assert_outputs_match(method, dtype, size)
        pair.reference.draw_samples("poisson", 1004, "uint32", 4), pair.generator.poisson(1004, 4)
        pair.assert_outputs_match("bits", None, size)


@pytest.mark.parametrize(("method", "dtype"), OUTPUTS)
@pytest.mark.parametrize("kind", QUASI_KINDS)
def test_quasi_random_kinds(device, kind, method, dtype):
    (offset,) = sample_random_words(f"{kind}{method}", 1, int(kind[-2:]) - 2).tolist()
    for dimensions, start, point_count in [(1, 0, 300_001), (7, offset | 1, 5003), (20_000, 3, 9)]:
        pair = GeneratorPair(device, kind, dimensions=dimensions, offset=start)
        pair.assert_outputs_match(method, dtype, *(dimensions * n for n in (1, point_count, 3)))


@pytest.mark.parametrize("kind", ["xorwow", "sobol32"])
def test_options_set_after_generation(device, kind):
    pair = GeneratorPair(device, kind, offset=50)
    pair.assert_outputs_match("bits", None, 100)
    if kind == "xorwow":
        pair.generator.ordering = "legacy"
        nvidia.call_function(
            "SetGeneratorOrdering", pair.reference.handle, nvidia.ORDERINGS["legacy"]
        )
    else:
        pair.generator.dimensions = 5
        nvidia.call_function("SetQuasiRandomGeneratorDimensions", pair.reference.handle, 5)
    pair.assert_outputs_match("bits", None, 100)


@pytest.mark.parametrize("ordering", nvidia.ORDERINGS)
@pytest.mark.parametrize("kind", nvidia.KINDS)
def test_accepted_orderings_match_curand(device, kind, ordering):
    if ordering == "dynamic" and device.name == "cpu":
        expected = "sobol" not in kind  # cuRAND supports this ordering only on a GPU
    else:
        reference_generator, enum_value = (
            nvidia.Generator(kind, xp=device.xp),
            nvidia.ORDERINGS[ordering],
        )
        expected = (
            nvidia.load_library().curandSetGeneratorOrdering(reference_generator.handle, enum_value)
            == 0
        )
    try:
        generator = curand.Generator(nvidia.KINDS[kind], ordering=nvidia.ORDERINGS[ordering])
    except ValueError:
        generator = None
    # cuRAND's Sobol kinds reject the enum value of the default pseudo-random ordering.
    assert bool(generator) == expected or (ordering == "default" and "sobol" in kind)
    assert not generator or (generator.kind, generator.ordering) == (kind, ordering)
