"""`engine="ars"` has pinned values, and every interface that takes a generator uses it."""

import copy
import json
import pickle

import numpy as np
import pytest
from helpers import philox_reference
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.sampler_cases import (
    compute_case_digest,
    compute_digest,
    draw_layout_cases,
    load_pinned_digests,
)
from helpers.subprocesses import run_python

import isorand
from isorand.cli import main
from isorand.debug import inspect_kernels

EXPECTED_DIGESTS = load_pinned_digests("ars")
LAYOUT_NAMES = list(EXPECTED_DIGESTS)[list(EXPECTED_DIGESTS).index("array parameters") :]
DEFAULT_NAMES = [
    "bits():uint32",
    "standard_normal():float32",
    "standard_gamma(0.7):float64",
    "bernoulli(1e-05):bool",
    "poisson(100):int32",
    "categorical, short rows",
    "choice, most",
    "permutation, row streams",
    "dirichlet, short",
]


def create_rng(seed=7, **settings):
    return isorand.default_rng(seed, engine="ars", **settings)


@pytest.mark.parametrize(
    "name",
    DEFAULT_NAMES
    + [
        pytest.param(name, marks=pytest.mark.deep)
        for name in EXPECTED_DIGESTS
        if name not in DEFAULT_NAMES + LAYOUT_NAMES
    ],
)
def test_digest(ars_device, name):
    assert compute_case_digest(name, ars_device) == EXPECTED_DIGESTS[name]


@pytest.mark.deep
def test_layout_digests(ars_device):
    actual = {name: compute_digest(x) for name, x in draw_layout_cases(ars_device).items()}
    assert actual == {name: EXPECTED_DIGESTS[name] for name in LAYOUT_NAMES}


def test_digests_differ_between_engines():
    """Only the cases that do not depend on the random words have one digest for both engines."""
    philox_digests = load_pinned_digests()
    equal_names = [k for k, digest in EXPECTED_DIGESTS.items() if philox_digests.get(k) == digest]
    assert set(equal_names) == {
        "compute_token_probabilities",
        "standard_gamma(0):float64",
        "standard_gamma(0):float32",
        "uniform(1,1.01):bfloat16",
        "uniform(-1e-40,1e-38):float16",
    }


def test_unoptimized_tier():
    code = """
from helpers.devices import Device
from helpers.sampler_cases import compute_case_digest
import sys
print(*(compute_case_digest(name, Device("cpu", "ars")) for name in sys.argv[1:]))
"""
    names = ["standard_gamma(0.7):float64", "dirichlet, short"]
    output = run_python(code, *names, ISORAND_TIER="unoptimized")
    assert output.split() == [EXPECTED_DIGESTS[name] for name in names]


def test_engines_do_not_share_cached_plans(device):
    generators = [isorand.default_rng(1, xp=device.xp, engine=x) for x in ("philox", "ars") * 3]
    for rng in generators:
        assert to_numpy(rng.bits(4)).tolist() == philox_reference.compute_block(rng, 0, 0)


def test_offsets_shards_and_strides(ars_device):
    def draw_samples(offset=0, **options):
        rng = ars_device.create_rng(3)
        rng.offset = 2**34 - 9000 + offset
        return to_numpy(rng.standard_normal(dtype="float32", **options))

    whole = draw_samples(size=(40, 501))
    assert_bitwise_equal(draw_samples(501 * 3 + 2, size=499), whole[3, 2:])
    for shard in (np.s_[1::3, 5:400], np.s_[:, 7:10]):
        assert_bitwise_equal(draw_samples(size=(40, 501), shard=shard), whole[shard])
    assert_bitwise_equal(draw_samples(out=ars_device.xp.empty((501, 40), "float32").T), whole)


@pytest.mark.parametrize("names", [[5, 2**63 - 1, 0], ["a", "decoder.weight", ""]], ids=str)
@pytest.mark.parametrize("row_length", [5, 301])
def test_batched_keys_equal_single_children(ars_device, names, row_length):
    rng = ars_device.create_rng(3)
    rows = to_numpy(rng.fold_in(names, 4).bits((3, row_length)))
    for row, name in zip(rows, names, strict=True):
        child = rng.fold_in(name).fold_in(4)
        assert child.engine == "ars"
        assert_bitwise_equal(child.bits(row_length), row)


@isorand.define_sampler
def draw_second_word(rng):
    rng.bits()
    return rng.bits()


def test_user_sampler_words_match_reference(ars_device):
    rng, c2 = ars_device.create_rng([5, 6]), 8 << 28 | 1 << 5  # word 0 of step 1
    expected = [philox_reference.compute_block(rng, i // 4, c2)[i % 4] for i in range(300)]
    words = to_numpy(rng.draw_samples(draw_second_word, size=300))
    assert words.tolist() == expected


@isorand.define_sampler
def sum_gamma_variates(rng, shape):
    count = rng.bernoulli(0.5) + 2
    return isorand.run_loop(count, lambda _, total: total + rng.standard_gamma(shape), 0.0)


def test_user_sampler_with_loop_and_slow_paths(ars_device):
    def draw_samples(offset, size):
        rng = ars_device.create_rng(3)
        rng.offset = offset
        return to_numpy(rng.draw_samples(sum_gamma_variates, 1.5, size=size, dtype="float32"))

    samples = draw_samples(0, 20_003)
    assert compute_digest(samples) == "a65d179ac975a1a7"
    assert abs(samples.mean() - 3.75) < 0.07  # 4.7 standard errors
    # A draw this short has no complete step, so it takes only the exact path.
    assert_bitwise_equal(draw_samples(1001, 3), samples[1001:1004])


@isorand.define_sampler
def draw_normal_pair(rng):
    return rng.normal(), rng.normal()


def test_reductions_use_the_same_samples(ars_device):
    samples = create_rng().draw_samples(draw_normal_pair, size=3001)
    moments = ars_device.create_rng(7).compute_moments(draw_normal_pair, sample_count=3001)
    np.testing.assert_allclose(to_numpy(moments.mean), samples.mean(axis=0), rtol=1e-10)
    counts, _ = ars_device.create_rng(7).compute_histogram(
        draw_normal_pair, sample_count=3001, bins=8, range=(-4, 4)
    )
    assert to_numpy(counts).tolist() == [np.histogram(x, 8, (-4, 4))[0].tolist() for x in samples.T]


def test_state_names_its_engine():
    rng = create_rng(0x1122334455667788)
    rng.bits(5)
    fields = {"shape": [], "stream": [0x55667788, 0x11223344, 0], "offset": "5", "spawned": 0}
    assert rng.state == {"version": 1, "engine": "ars4x32-7", **fields}
    restored = create_rng(None)
    restored.state = json.loads(json.dumps(rng.state))
    copies = restored, copy.copy(rng), copy.deepcopy(rng), pickle.loads(pickle.dumps(rng))
    expected = rng.bits(9)
    for other in copies:
        assert "engine=ars" in repr(other)
        assert_bitwise_equal(other.bits(9), expected)


@pytest.mark.parametrize(("engine", "other_engine"), [("ars", "philox"), ("philox", "ars")])
def test_state_of_another_engine_is_rejected(engine, other_engine):
    rng, other = (isorand.default_rng(i, engine=x) for i, x in enumerate((engine, other_engine)))
    state = rng.state
    with pytest.raises(ValueError, match=f"created with engine='{other_engine}'"):
        rng.state = other.state
    with pytest.raises(ValueError, match=f"generator has engine='{engine}'"):
        rng.bit_generator.state = other.bit_generator.state
    assert rng.state == state


def test_seed_and_default_rng_keep_the_engine():
    rng = create_rng(1)
    rng.seed(7)
    assert rng.state == create_rng().state
    assert isorand.default_rng(rng) is create_rng(rng) is rng
    with pytest.raises(ValueError, match="keeps its settings"):
        create_rng(isorand.default_rng(1))


@pytest.mark.parametrize("engine", ["aes", "", None, 7, ["ars"]])
def test_unknown_engine_is_rejected(engine):
    message = "engine must be one of 'philox', 'ars'"
    with pytest.raises(ValueError, match=message):
        isorand.default_rng(0, engine=engine)
    with pytest.raises(isorand.InvalidProblemError, match=message):
        isorand.Plan("bits", size=1, dtype="uint32", seed=0, engine=engine)


def test_bit_generator():
    rng, reference = create_rng(), create_rng()
    assert_bitwise_equal(np.random.Generator(rng.bit_generator).random(9), reference.random(9))
    assert rng.bit_generator.spawn(1)[0].state["state"] == reference.spawn(1)[0].state


def test_plan(ars_device):
    options = {"size": 300, "dtype": "uint32", "seed": 7, "device": ars_device.name}
    plan, out = isorand.Plan("bits", engine="ars", **options), ars_device.xp.empty(300, "uint32")
    expected = create_rng().bits(600)
    assert (plan.engine, plan.info.method) == ("ars", "ARS4x32-7 words")
    assert_bitwise_equal(plan.run(out, offset=5), expected[5:305])
    assert_bitwise_equal(plan.run(out), expected[:300])
    assert_bitwise_equal(plan.run(out), expected[300:])


def test_dask():
    lazy = pytest.importorskip("isorand.dask")
    rng = pickle.loads(pickle.dumps(lazy.default_rng(7, engine="ars"))).fold_in(2)
    actual = rng.bits(500, chunks=130).compute(scheduler="sync")
    assert_bitwise_equal(actual, create_rng().fold_in(2).bits(500))
    assert rng.engine == "ars"
    lazy_words = lazy.default_rng(7, engine="ars").draw_samples(draw_second_word, size=9, chunks=4)
    expected = create_rng().draw_samples(draw_second_word, size=9)
    assert_bitwise_equal(lazy_words.compute(scheduler="sync"), expected)


def test_plan_of_user_sampler():
    plan = isorand.Plan(draw_second_word, size=9, dtype="uint32", seed=7, engine="ars")
    expected = create_rng().draw_samples(draw_second_word, size=9)
    assert_bitwise_equal(plan.run(np.empty(9, "uint32")), expected)


def test_command(capsys, tmp_path):
    arguments = "sample bits --size 300 --seed 7 --offset 3 --engine ARS -o"
    assert main([*arguments.split(), str(tmp_path / "x.npy")]) == 0
    assert "seed 7, engine ars" in capsys.readouterr().out
    assert_bitwise_equal(np.load(tmp_path / "x.npy"), create_rng().bits(303)[3:])


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_inspect_kernels(target):
    for engine in ("philox", "ars"):
        (kernel,) = inspect_kernels("bits", size=9, target=target, engine=engine)
        assert ("aes" in kernel.llvm_ir) == (engine == "ars")


@pytest.mark.gpu
def test_cuda_graph_replays_continue_the_stream():
    cupy = __import__("cupy")
    rng, reference = create_rng(xp=cupy), create_rng()
    out = cupy.empty(5003, "float32")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        rng.standard_normal(out=out)
        graph = stream.end_capture()
        for _ in range(2):
            graph.launch()
            stream.synchronize()
            assert_bitwise_equal(out, reference.standard_normal(5003, "float32"))
    assert rng.state == reference.state
