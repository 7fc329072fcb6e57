"""Guarantees of `isorand.curand` other than equality with cuRAND's values."""

import copy
import json
import pickle
import runpy

import numpy as np
import pytest
import torch
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.devices import GPU_SLEEP_CYCLES
from helpers.statistical_assertions import SIGNIFICANCE_LEVEL
from scipy import stats

from isorand import CaptureError, curand, qmc
from isorand._core.tables import load_table
from isorand.curand import Generator, Kind

KINDS = [kind for kind in Kind if kind is not Kind.DEFAULT]
PSEUDO_KINDS = [kind for kind in KINDS if not kind.is_quasi_random]
CALLS = [("bits",), ("uniform", "float64"), ("normal", 1, 2), ("lognormal", 0, 1, "float64")]
CALLS += [("uniform",), ("poisson", 30), ("normal", 0, 1, "float64"), ("poisson", 1e9)]


def create_generator(kind, **options):
    return Generator(kind, **({} if Kind(kind).is_quasi_random else {"seed": 2**63 + 5}) | options)


def call_method(generator, call, size, **options):
    return getattr(generator, call[0])(size, *call[1:], **options)


def sample_all_calls(generator, size=1001):
    return [to_numpy(call_method(generator, call, size + 40 * i)) for i, call in enumerate(CALLS)]


def assert_all_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_bitwise_equal(*pair)


@pytest.mark.parametrize("kind", KINDS)
def test_output_is_independent_of_device_and_thread_count(device, kind):
    reference_generator, generator = (
        create_generator(kind, threads=1),
        create_generator(kind, xp=device.xp, threads=3),
    )
    for size in (1, 1_200_001):
        assert_all_same(
            sample_all_calls(generator, size), sample_all_calls(reference_generator, size)
        )


def test_mtgp32_dynamic_ordering_is_portable_with_distinct_subsequences(device):
    blocks = Generator("mtgp32", ordering="dynamic", xp=device.xp).bits((2000, 256))
    assert_bitwise_equal(blocks, Generator("mtgp32", ordering="dynamic").bits((2000, 256)))
    reseeded_blocks = Generator("mtgp32", ordering="dynamic", seed=200).bits((2000, 256))
    assert len(np.unique(np.vstack([to_numpy(blocks), reseeded_blocks]), axis=0)) == 4000


@pytest.mark.parametrize("call", CALLS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_split_calls_match_single_call(device, kind, call):
    sizes, generator = [1, 0, 2, 255, 3, 300_001, 17], create_generator(kind, xp=device.xp)
    chunks = [to_numpy(call_method(generator, call, size)) for size in sizes]
    assert_bitwise_equal(
        np.concatenate(chunks),
        call_method(reference_generator := create_generator(kind), call, sum(sizes)),
    )
    assert generator.offset == reference_generator.offset


@pytest.mark.parametrize("kind", ["xorwow", "philox4_32_10"])
def test_float64_output_advances_offset_by_words_without_reuse(kind):
    words = create_generator(kind).bits(2**20)
    generator = create_generator(kind, offset=1001)
    doubles = generator.uniform(1003, "float64")
    assert 0 <= generator.offset - (1001 + 2 * 1003) < 4
    subsequent_words = generator.bits(2**19)
    # A double's leading 32 bits are those of its second word.
    second_words = (doubles * 2**32).astype("u8")
    assert np.isin(second_words >> 11, words >> 11).all()
    assert np.isin(second_words, subsequent_words).sum() <= 2
    assert np.isin(words[:1001], subsequent_words).sum() <= 2


@pytest.mark.parametrize("kind", KINDS)
def test_state_pickle_and_copy(device, kind):
    generator = create_generator(kind, xp=device.xp)
    initial_state = generator.state
    initial_samples = sample_all_calls(generator)
    generator.normal(3)
    clones = [copy.deepcopy(generator), pickle.loads(pickle.dumps(generator)), Generator()]
    clones[-1].state = json.loads(json.dumps(generator.state))
    expected = [generator.normal(1), *sample_all_calls(generator, 100_000)]
    for clone in clones:
        assert_all_same([clone.normal(1), *sample_all_calls(clone, 100_000)], expected)
        assert clone.state == generator.state
    generator.state = initial_state
    assert_all_same(sample_all_calls(generator), initial_samples)


@pytest.mark.parametrize("kind", KINDS)
def test_out_determines_device_and_may_be_strided(device, kind):
    generator, reference_generator = create_generator(kind), create_generator(kind)
    for index in (np.s_[1:-1, 1], np.s_[::-1], np.s_[3:40, ::2], np.s_[1:]):
        out, expected = device.xp.zeros((3001, 3), "float32"), np.zeros((3001, 3), "float32")
        assert generator.normal(out=(view := out[index])) is view
        expected[index] = reference_generator.normal(expected[index].shape)
        assert_bitwise_equal(out, expected)
        assert_bitwise_equal(generator.bits(7), reference_generator.bits(7))
    assert_bitwise_equal(
        create_generator(kind, xp=torch).uniform((2, 3)),
        create_generator(kind).uniform(6).reshape(2, 3),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_stream_may_change_between_calls(kind):
    generator, cuda_streams = (
        create_generator(kind, xp=torch, device="cuda"),
        [torch.cuda.Stream() for _ in "ab"],
    )
    generator.uniform(9)
    generator.offset = 0
    with torch.cuda.stream(cuda_streams[0]):
        torch.cuda._sleep(GPU_SLEEP_CYCLES)
    generator.cuda_stream = cuda_streams[0]
    chunks = [generator.uniform(5000), generator.uniform(5000, cuda_stream=cuda_streams[1])]
    assert kind == "mtgp32" or not cuda_streams[0].query()
    chunks.append(generator.uniform(5000))
    torch.cuda.synchronize()
    assert_bitwise_equal(torch.cat(chunks), create_generator(kind).uniform(15_000))
    assert_bitwise_equal(
        create_generator(kind, device="cuda").uniform(99), create_generator(kind).uniform(99)
    )


@pytest.mark.parametrize("lam", [0.3, 30, 16_384, 4e5, 2**26 + 1, 3e9])
@pytest.mark.parametrize("kind", ["sobol32", "scrambled_sobol64"])
def test_quasi_random_poisson_matches_inverse_cdf(device, kind, lam):
    word_generator, count_generator = (
        create_generator(kind, offset=12_345, xp=device.xp) for _ in range(2)
    )
    for size in (100, 100_000):  # without and with guide tables
        u = (to_numpy(word_generator.bits(size)) + 0.5) / 2 ** int(kind[-2:])
        k = to_numpy(count_generator.poisson(size, lam)).astype(float)
        assert (stats.poisson.cdf(k - 1, lam) <= u + 1e-10).all()
        assert (u <= stats.poisson.cdf(k, lam) + 1e-10).all()


@pytest.mark.parametrize("kind", PSEUDO_KINDS)
def test_pseudo_random_poisson_fits_distribution(kind):
    generator = create_generator(kind)
    counts, words = generator.poisson(200_000, 1e6), create_generator(kind).bits(200_000)
    assert counts.dtype == np.uint32
    assert stats.kstest(counts, stats.norm(1e6, 1e3).cdf).pvalue > SIGNIFICANCE_LEVEL
    assert abs(np.corrcoef(counts, generator.poisson(200_000, 1e6))[0, 1]) < 0.01
    assert abs(np.corrcoef(counts, words)[0, 1]) < 0.01


@pytest.mark.parametrize("kind", ["scrambled_sobol32", "scrambled_sobol64"])
def test_default_scrambling_preserves_net_property(kind):
    x, y = Generator(kind, dimensions=2).bits((2, 1024)) >> int(kind[-2:]) - 10
    for k in range(11):
        assert len(np.unique(x >> k << 10 | y >> 10 - k)) == 1024
    assert not np.array_equal(x ^ x[0], Generator("sobol32").bits(1024) >> 22)


@pytest.mark.parametrize("kind", PSEUDO_KINDS)
def test_setting_seed_restarts_stream(kind):
    offset = 0 if kind == "mtgp32" else 50
    generator = create_generator(kind, offset=offset)
    generator.normal(33)
    generator.seed = 9
    assert_bitwise_equal(generator.bits(999), Generator(kind, seed=9, offset=offset).bits(999))


def test_option_with_same_subsequences_keeps_their_offsets():
    generator, reference_generator = create_generator("xorwow"), create_generator("xorwow")
    generator.uniform(1000, "float64"), reference_generator.uniform(1000, "float64")
    generator.ordering, generator.dimensions = "legacy", 1
    assert_bitwise_equal(generator.bits(20_000), reference_generator.bits(20_000))


def test_skipped_words_count_towards_offset_overflow():
    generator = Generator("philox4_32_10", offset=2**64 - 4)
    generator.uniform(1, "float64")
    with pytest.raises(OverflowError):
        generator.bits(1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["xorwow", "mtgp32", "sobol32"])
def test_graph_capture_is_rejected(kind):
    generator, out = create_generator(kind, xp=torch, device="cuda"), torch.ones(9, device="cuda")
    sobol = qmc.Sobol(2, xp=torch, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        out.zero_()
        for call in (generator.uniform, generator.poisson, sobol.random):
            with pytest.raises(CaptureError):
                call(4)
    assert generator.offset == sobol.num_generated == 0


def test_packaged_tables_match_build_script(project_root):
    for name, build_table in runpy.run_path(project_root / "tools/tables.py")["BUILDERS"].items():
        table = build_table()
        np.testing.assert_array_equal(load_table(name, len(table)), table)


def test_kind_and_ordering_aliases():
    for alias in (101, 101.0, np.int32(101), " XORWOW", "CURAND_RNG_PSEUDO_XORWOW", Kind.XORWOW):
        assert Generator(alias).kind is Kind.XORWOW
    assert Generator(200).kind is Generator("CURAND_RNG_QUASI_DEFAULT").kind is Kind.SOBOL32
    assert Generator(ordering="CURAND_ORDERING_PSEUDO_LEGACY").ordering is curand.Ordering.LEGACY
    assert [k for k in Kind if k.is_quasi_random] == [k for k in Kind if "sobol" in k]
    assert [k for k in Kind if k.is_64_bit] == ["sobol64", "scrambled_sobol64"]
    assert Generator(seed=1e3).uniform(1e3).shape == (1000,)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("Generator('sobol32', seed=1)", ValueError, "takes no seed"),
        ("Generator('sobol64').seed = 1", ValueError, "takes no seed"),
        ("Generator(dimensions=2)", ValueError, "has no dimensions"),
        ("Generator('sobol32', dimensions=20_001)", ValueError, "at most 20000"),
        ("Generator('mtgp32').offset = 1", ValueError, "takes no offset"),
        ("Generator('sobol32', dimensions=3).bits(10)", ValueError, "multiple of the 3 dimensions"),
        ("Generator('mrg32k3a', seed=0xAAAAAAAA55555555)", ValueError, "all-zero state"),
        ("Generator('mt19937')", ValueError, "kind must be one of"),
        ("Generator(seed=-1)", ValueError, "seed must be at least 0"),
        ("Generator(seed=1e19)", ValueError, "too large to be exact"),
        ("Generator(offset=2**64 - 5).uniform(3, 'float64')", OverflowError, "past the end"),
        ("Generator('sobol32', offset=2**32).bits(1)", OverflowError, "past the end"),
        ("g.normal(4, 0, -1)", ValueError, "stddev must be at least 0"),
        ("g.normal(4, [0, 1])", TypeError, "mean must be one number"),
        ("g.poisson(4, float('nan'))", ValueError, "lam must lie"),
        ("g.uniform(4, 'float16')", TypeError, "float32, float64"),
        ("g.uniform()", TypeError, "needs a size"),
        ("g.uniform(4, out=np.empty(5))", ValueError, "out has shape"),
        ("g.bits(out=np.empty(5, 'u8'))", TypeError, "uint32"),
        ("g.bits(4, cuda_stream=0)", ValueError, "on the cpu"),
        ("g.state = g.state | {'version': 2}", ValueError, "version 1"),
        ("g.state = g.state | {'lanes': {}}", ValueError, "malformed"),
        ("g.state = g.state | {'kind': 'mtgp32'}", ValueError, "malformed"),
        ("Generator(202, direction_vectors=[[1]], scramble_constants=[1])", ValueError, "shapes"),
        (
            "Generator(201, direction_vectors=[[1]], scramble_constants=[1])",
            ValueError,
            "scrambled",
        ),
    ],
)
def test_error_names_cause_and_keeps_state(code, error, message):
    g = Generator()
    with pytest.raises(error, match=message):
        exec(code, {"Generator": Generator, "g": g, "np": np})
    assert_bitwise_equal(g.bits(3), Generator().bits(3))
