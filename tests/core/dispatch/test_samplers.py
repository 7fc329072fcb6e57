"""`draw_samples`: its arguments and options, plans, CUDA graphs, threads and interrupts."""

import pickle
from functools import partial

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.dispatch_paths import expect_native_hits
from helpers.user_samplers import count_trials, sample_shifted_gamma, simulate_walk

import isorand
from isorand._core.backends.cpu import timed_chunks
from isorand.debug import clear_plan_cache, inspect_kernels

VOLATILITIES = np.linspace(1, 2, 6)


def draw_walks(device, rng=None, **options):
    rng, volatilities = rng or device.create_rng(), device.create_array(VOLATILITIES)
    return to_numpy(rng.draw_samples(simulate_walk, volatilities, 6, **options))


def test_argument_forms_share_values_and_native_path(device):
    expected, rng = device.create_rng().standard_gamma(2.5, size=200) + 1, device.create_rng()
    shapes = device.create_array(np.full(200, 2.5))
    for arguments, keywords in [
        ((2.5, 1.0), {}),
        ((np.float32(2.5),), {}),
        ((), {"shift": 1.0, "shape": 2.5}),
        ((shapes,), {}),
    ]:
        rng.draw_samples(sample_shifted_gamma, *arguments, **keywords, size=200), rng.seed(0)
        with expect_native_hits():
            actual = rng.draw_samples(sample_shifted_gamma, *arguments, **keywords, size=200)
        assert_bitwise_equal(actual, expected)


def test_argument_type_selects_trace():
    @isorand.define_sampler
    def combine_arguments(_, x, *, mode=None):
        return x + {None: 0, True: 1, "ten": 10}[mode]

    rng = isorand.default_rng()
    for _ in range(2):
        results = [
            rng.draw_samples(combine_arguments, x) for x in (2**60 + 1, 2.5, np.int32(3), [1, 2])
        ]
        assert list(map(repr, results)) == [repr(2**60 + 1), "2.5", "3", "array([1, 2])"]
        assert [rng.draw_samples(combine_arguments, 1, mode=x) for x in (True, "ten")] == [2, 11]


def test_table_of_output_length_is_not_broadcast(device):
    sampler, rng = isorand.define_sampler(lambda _, table: table[-1]), device.create_rng()
    for length in (3, 3, 5, 5):
        table = device.create_array(np.arange(length))
        assert rng.draw_samples(sampler, table, size=length).tolist() == [length - 1] * length
        assert rng.draw_samples(sampler, table) == length - 1
    assert rng.offset == 20


@pytest.mark.parametrize(
    ("arguments", "keywords", "error_type", "message"),
    [
        ((), {}, TypeError, r"sample_shifted_gamma\(\) missing .* 'shape'"),
        ((1, 2, 3), {}, TypeError, "3 were given; pass size .* by keyword"),
        ((1,), {"shape": 1}, TypeError, "multiple values"),
        ((1,), {"scale": 1}, TypeError, "unexpected keyword"),
        ((len,), {}, TypeError, "shape must be real.*functools.partial"),
        ((2**63,), {}, ValueError, "shape must be at most"),
        (([1, 2],), {"size": 3}, ValueError, "shape has shape"),
        ((1,), {"out": np.empty(2), "dtype": "float32"}, TypeError, "out has dtype"),
    ],
)
def test_invalid_arguments(arguments, keywords, error_type, message):
    with pytest.raises(error_type, match=message):
        isorand.default_rng().draw_samples(sample_shifted_gamma, *arguments, **keywords)


def test_object_default_is_not_an_argument():
    def transform_sum(rng, x, transform=abs, shift=0.0):
        return transform(x + shift)

    rng, sampler = isorand.default_rng(), isorand.define_sampler(transform_sum)
    assert rng.draw_samples(sampler, -2.0, shift=-1.0) == 3
    assert (
        rng.draw_samples(isorand.define_sampler(partial(transform_sum, transform=np.square)), 3)
        == 9
    )
    with pytest.raises(TypeError, match="transform cannot be passed"):
        rng.draw_samples(sampler, 1.0, 2.0)


def test_undecorated_function_is_rejected():
    with pytest.raises(TypeError, match="define_sampler"):
        isorand.default_rng().draw_samples(lambda rng: 0)


def test_shard_and_strided_output(device):
    expected, rng = draw_walks(device, size=(30, 41)), device.create_rng()
    shard = np.s_[3::2, 5:38]
    assert_bitwise_equal(draw_walks(device, rng, size=(30, 41), shard=shard), expected[shard])
    assert rng.offset == 30 * 41
    assert_bitwise_equal(draw_walks(device, out=device.xp.empty((2, 41, 30)).T), expected)


def test_batched_keys_match_single_streams(device):
    rng = device.create_rng()
    rows = draw_walks(device, rng.fold_in(device.create_array([4, 9, 2])), size=(3, 701))
    assert_bitwise_equal(rows[1], draw_walks(device, rng.fold_in(9), size=701))


def test_output_may_be_an_argument(device):
    shapes = device.create_array(np.linspace(1, 2, 500))
    expected = device.create_rng().draw_samples(sample_shifted_gamma, shapes)
    assert device.create_rng().draw_samples(sample_shifted_gamma, shapes, out=shapes) is shapes
    assert_bitwise_equal(shapes, expected)


def test_plan_matches_generator(device):
    options = {"size": 300, "dtype": "float64", "seed": 0, "device": device.name}
    plan = isorand.Plan(simulate_walk, volatilities=VOLATILITIES.tolist(), step_count=6, **options)
    expected, out = draw_walks(device, size=600), device.xp.empty(plan.shape)
    assert_bitwise_equal(plan.run(out), expected[:300])
    assert_bitwise_equal(plan.run(out), expected[300:])
    assert_bitwise_equal(plan.run(out, offset=7), expected[7:307])
    with pytest.raises(isorand.InvalidProblemError, match="shape must be at least 0"):
        isorand.Plan(sample_shifted_gamma, shape=-1, **options)


def test_inspected_ptx_has_one_block_for_four_samples():
    (kernel,) = inspect_kernels(
        count_trials, probability=0.5, size=10**6, dtype="f4", target="cuda"
    )
    # At most the 20 products of a block: in the loop, in the exact path and for their streams.
    assert 20 < kernel.assembly.count("mul.wide.u32 t") <= 5 * 20


@pytest.mark.gpu
def test_cuda_graph_replays_advance():
    import cupy

    rng, reference = isorand.default_rng(0, xp=cupy), isorand.default_rng(0)
    out = cupy.empty(1001, "int64")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        rng.draw_samples(count_trials, 0.3, out=out, check=False), rng.seed(0)
        stream.begin_capture()
        rng.draw_samples(count_trials, 0.3, out=out, check=False)
        graph = stream.end_capture()
        for _ in range(2):
            graph.launch(stream), stream.synchronize()
            assert_bitwise_equal(out, reference.draw_samples(count_trials, 0.3, size=1001))


def test_sampler_pickles_by_name():
    assert pickle.loads(pickle.dumps(count_trials)) is count_trials


def test_thread_count_does_not_change_values():
    samples = [
        isorand.default_rng(0, threads=threads).draw_samples(count_trials, 0.1, size=300_001)
        for threads in (1, 3)
    ]
    assert_bitwise_equal(*samples)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("item_seconds", [1e-9, 1e-6, 1e-2])
def test_timed_chunks_cover_items_and_follow_cost(monkeypatch, thread_count, item_seconds):
    item_count, chunks = 300_007, []

    def get_simulated_time():
        return sum(map(len, chunks)) * item_seconds / thread_count

    def record_chunk(index, size):
        chunks.append(range(index * size, min((index + 1) * size, item_count)))

    monkeypatch.setattr(timed_chunks, "perf_counter", get_simulated_time)
    timed_chunks.run_timed_chunks(record_chunk, item_count, thread_count, lambda: False)
    assert set().union(*chunks) == set(range(item_count))
    assert sum(map(len, chunks)) < 1.01 * item_count
    assert max(map(len, chunks)) * item_seconds <= max(0.01, 64 * item_seconds)
    assert len(chunks) < 30 + item_count * item_seconds / 1e-4


@pytest.mark.parametrize("chunk_seconds", [0, 100])
def test_native_first_chunk_and_remainder_cover_output(monkeypatch, chunk_seconds):
    """`chunk_seconds` selects whether native code or Python runs the items after the first 64."""
    monkeypatch.setattr(timed_chunks, "_CHUNK_SECONDS", chunk_seconds)
    clear_plan_cache()
    rng = isorand.default_rng(0, threads=1)
    for sampler, arguments in [(count_trials, (0.5,)), (simulate_walk, (VOLATILITIES, 6))]:
        rng.seed(0)
        expected = rng.draw_samples(sampler, *arguments, size=3000)
        for size, offset in [(65, 0), (128, 1), (129, 2), (1023, 3), (1024, 0), (2500, 1)]:
            out = np.empty_like(expected[:size])
            rng.draw_samples(sampler, *arguments, out=out)
            rng.offset, out[:] = offset, -1
            with expect_native_hits():
                rng.draw_samples(sampler, *arguments, out=out)
            assert_bitwise_equal(out, expected[offset : offset + size])
    clear_plan_cache()


@pytest.mark.parametrize("index", [3, 70, 299])
def test_failure_in_any_native_chunk_raises(index):
    rng, probabilities = isorand.default_rng(0), np.full(300, 0.5)
    rng.draw_samples(count_trials, probabilities)
    probabilities[index] = 0
    with pytest.raises(RuntimeError, match=rf"index \({index},\)"):
        rng.draw_samples(count_trials, probabilities)
    assert rng.offset == 300


def test_interrupt_between_chunks_restores_offset(monkeypatch):
    """A long draw with a loop returns to Python after one chunk, where Ctrl-C is handled."""
    rng, out = isorand.default_rng(0, threads=1), np.zeros(100_000, np.int64)
    rng.draw_samples(count_trials, 0.5, out=np.zeros_like(out)), rng.seed(0)

    def read_clock():
        if out.any():
            raise KeyboardInterrupt
        return 0

    monkeypatch.setattr(timed_chunks, "perf_counter", read_clock)
    with pytest.raises(KeyboardInterrupt):
        rng.draw_samples(count_trials, 0.5, out=out)
    assert (rng.offset, np.count_nonzero(out)) == (0, 64)
