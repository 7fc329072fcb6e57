"""CUDA graph replays continue a generator's sequence, and unsupported captures raise."""

import gc
import pickle
import re
import time
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import staged_method
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.devices import GPU_SLEEP_CYCLES
from helpers.subprocesses import run_python

import isorand
from isorand import CaptureError, Plan
from isorand._core.arrays import get_array_adapter
from isorand._core.backends.cuda import driver
from isorand._core.kernels.tracing import CustomKernelSpec
from isorand._core.runtime.bindings import Slot, create_bindings
from isorand._core.runtime.launch_plan import KernelLaunch, LaunchPlan, create_header
from isorand._core.runtime.linked_plan import LinkedPlan

pytestmark = pytest.mark.gpu
N = 10_003


class TorchLibrary:
    xp = torch

    def create_array(self, values):
        return torch.as_tensor(np.asarray(values), device="cuda")

    @contextmanager
    def capture_graph(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.zeros(1, device="cuda")  # avoids PyTorch's empty-graph warning
            yield graph


class CuPyLibrary:
    def __init__(self):
        self.xp = __import__("cupy")
        self.create_array = self.xp.asarray

    @contextmanager
    def capture_graph(self):
        torch.cuda.synchronize()
        graph = SimpleNamespace()
        with self.xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                yield graph
            finally:
                graph.replay = stream.end_capture().launch
        graph.stream = stream


@pytest.fixture(params=[TorchLibrary, CuPyLibrary])
def library(request):
    return request.param()


def create_generator_pair(library, seed=5):
    return isorand.default_rng(seed, xp=library.xp, device="cuda"), isorand.default_rng(seed)


def test_replays_and_eager_draws_share_one_sequence(library):
    def draw_samples(rng):
        return rng.normal(size=N), rng.poisson(4, 2**17 + 1), rng.bernoulli(0.3, 5)

    rng, reference = create_generator_pair(library)
    draw_samples(rng), draw_samples(reference)
    with library.capture_graph() as graph:
        outputs = draw_samples(rng)
    assert rng.offset == reference.offset
    for _ in range(3):
        graph.replay()
        for out, expected in zip(outputs, draw_samples(reference), strict=True):
            assert_bitwise_equal(out, expected)
        graph.replay(), draw_samples(reference)
        assert_bitwise_equal(rng.normal(size=N), reference.normal(size=N))
        graph.replay(), draw_samples(reference)
        assert_bitwise_equal(rng.normal(out=np.empty(7)), reference.normal(size=7))
        graph.replay(), draw_samples(reference)
        assert rng.bytes(9) == reference.bytes(9)
    graph.replay(), draw_samples(reference)
    assert rng.state == reference.state == pickle.loads(pickle.dumps(rng)).state


def test_capture_of_natively_cached_call_advances_on_replay(library):
    rng, reference = create_generator_pair(library)
    out = library.create_array(np.zeros(N))
    for scale in (1, 2, 3):
        rng.normal(0, scale, out=out), reference.normal(size=N)
    with library.capture_graph() as graph:
        rng.normal(0, 4, out=out)
    assert rng.offset == 3 * N
    for _ in range(2):
        graph.replay()
        assert_bitwise_equal(out, reference.normal(0, 4, N))


def test_documented_graph_example_runs(project_root):
    (code,) = re.findall(
        r"```py\n(.*?)```", (project_root / "docs/plans.md").read_text(), re.DOTALL
    )
    exec(code, {})


def test_foreign_array_is_captured_with_explicit_cuda_stream():
    rng, reference = create_generator_pair(library := CuPyLibrary())
    out = library.create_array(np.zeros(N))
    device_array = isorand.default_rng(0, device="cuda").normal(size=N)
    with TorchLibrary().capture_graph() as graph:
        for array in (out, device_array):
            rng.normal(out=array, cuda_stream=torch.cuda.current_stream())
    for _ in range(2):
        graph.replay(), torch.cuda.synchronize()
        assert_bitwise_equal(
            np.stack([to_numpy(out), to_numpy(device_array)]), reference.normal(size=(2, N))
        )


def test_eager_draws_between_replays_do_not_synchronize():
    rng, reference = create_generator_pair(library := TorchLibrary())
    with library.capture_graph() as graph:
        rng.normal(size=N)
    graph.replay(), rng.normal(size=N), torch.cuda._sleep(GPU_SLEEP_CYCLES)
    graph.replay()
    last = rng.normal(size=N)
    assert not torch.cuda.current_stream().query()
    assert_bitwise_equal(last, reference.normal(size=(4, N))[3])


def test_concurrent_graphs_use_disjoint_positions():
    rng, reference = create_generator_pair(library := TorchLibrary())
    graphs, outputs = [], torch.zeros((2, 200, 3), dtype=torch.int64, device="cuda")
    for rows in outputs:
        with library.capture_graph() as graph:
            for row in rows:
                rng.bits(out=row)
        graphs.append(graph)
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)
            graph.replay()
    assert rng.offset == 1200
    assert_bitwise_equal(
        np.sort(to_numpy(outputs), axis=None), np.sort(reference.bits(1200, "int64"))
    )


def test_replay_with_shards_row_streams_and_array_parameters(library):
    def draw_samples(rng, rows, rows_from_host, loc):
        yield rng.normal(size=(8, 64), shard=np.s_[1::2, 4:20])
        yield rng.normal(size=3, shard=np.s_[:0])
        yield rng.normal(loc, [1, 2, 3], (6, 3), check=False)
        yield rng.normal(loc, out=loc, check=False)
        yield rows.normal(size=(4, 9))
        yield rows_from_host.normal(size=(2, 9))

    arguments, reference_arguments = (
        (
            rng,
            rng.fold_in(create_array(np.arange(4))),
            rng.fold_in([7, 9]),
            create_array(np.ones(3)),
        )
        for rng, create_array in zip(
            create_generator_pair(library), (library.create_array, np.array), strict=True
        )
    )
    with library.capture_graph() as graph:
        outputs = list(draw_samples(*arguments))
    for _ in range(5):  # covers every offset alignment within a Philox group
        graph.replay()
        for out, expected in zip(outputs, draw_samples(*reference_arguments), strict=True):
            assert_bitwise_equal(out, expected)
    assert [rng.state for rng in arguments[:3]] == [rng.state for rng in reference_arguments[:3]]


def test_graph_retains_captured_resources(library):
    rng, reference = create_generator_pair(library)
    rows = rng.fold_in(library.create_array(np.arange(50)))
    reference_rows = reference.fold_in(np.arange(50))
    plan = Plan(
        "normal", size=(9, 2), dtype="float64", seed=5, device="cuda", loc=[3, 4], check=False
    )
    plan_output = library.create_array(np.zeros((9, 2)))
    with library.capture_graph() as graph:
        out = rows.normal([1, 2], size=(50, 2), check=False)
        plan.run(plan_output)
    del rng, rows, plan
    gc.collect()
    # These allocations reuse any memory that was freed prematurely.
    allocations = [library.create_array(np.full(n, -1)) for n in (2, 100) * 20]
    with library.capture_graph():
        allocations += [library.xp.empty_like(allocations[0]) for _ in range(9)]
    for _ in range(2):
        graph.replay()
        assert_bitwise_equal(out, reference_rows.normal([1, 2], size=(50, 2)))
        assert_bitwise_equal(plan_output, reference.normal([3, 4], size=(9, 2)))


def test_graph_destruction_releases_resources(library):
    rng, reference = create_generator_pair(library)
    rows = rng.fold_in(library.create_array(np.arange(3)))
    with library.capture_graph() as graph:
        rng.normal(size=N), rows.normal(size=(3, 2))
    graph.replay()
    state_weakref = weakref.ref(rows._state)
    del graph, rows
    gc.collect()
    deadline = time.monotonic() + 10  # the driver releases user objects on its own thread
    while (
        rng.offset != N or "captured" in repr(rng) or state_weakref()
    ) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert "offset=10003" in repr(rng)
    assert state_weakref() is None
    assert_bitwise_equal(rng.normal(size=N), reference.normal(size=(2, N))[1])


def test_replay_uses_updated_seed_offset_or_state(library):
    rng, reference = create_generator_pair(library)
    with library.capture_graph() as graph:
        out = rng.normal(size=N)
    saved_state = rng.state
    for update_state in (
        lambda generator: generator.seed([1, 2**70]),
        lambda generator: setattr(generator, "offset", 2**40 + 1),
        lambda generator: setattr(generator, "state", saved_state),
    ):
        graph.replay()
        update_state(rng), update_state(reference)
        graph.replay()
        assert_bitwise_equal(out, reference.normal(size=N))


def test_replay_recomputes_captured_fold_in(library):
    rng, reference = create_generator_pair(library)
    ids = library.create_array(np.arange(4))
    with library.capture_graph() as graph:
        rows = rng.fold_in(3, ids)
        outputs = rows.normal(size=(4, 5)), rows.normal(size=(4, 5)), rows.fold_in(1).normal()
    for _ in range(3):
        ids += 10
        graph.replay()
        reference_rows = reference.fold_in(3, to_numpy(ids))
        assert_bitwise_equal(
            np.hstack([to_numpy(x) for x in outputs[:2]]), reference_rows.normal(size=(4, 10))
        )
        assert_bitwise_equal(outputs[2], reference_rows.fold_in(1).normal())
    for generator in (rng, rows):
        with pytest.raises(CaptureError, match="would not see new ones"):
            generator.seed(6)
        generator.state = generator.state
    assert rng.state == reference.state


def test_replay_restarts_offset_for_later_graphs_and_draws(library):
    rng, reference = create_generator_pair(library)
    seeds, steps = (library.create_array(np.arange(4) + i) for i in range(2))
    with library.capture_graph() as deriving_graph:
        rows = rng.fold_in(seeds, steps)
        first = rows.bits(size=(4, 3))
    with library.capture_graph() as drawing_graph:
        second = rows.bits(size=(4, 2))
    for _ in range(2):
        steps += 1
        expected = reference.fold_in(to_numpy(seeds)).fold_in(to_numpy(steps)).bits(size=(4, 8))
        deriving_graph.replay()
        assert rows.offset == 3
        assert_bitwise_equal(first, expected[:, :3])
        for start in (3, 5):
            drawing_graph.replay()
            assert_bitwise_equal(second, expected[:, start : start + 2])
        assert_bitwise_equal(rows.bits(), expected[:, 7])


def test_captured_fold_in_adds_no_graph_node():
    library = CuPyLibrary()
    rng, _ = create_generator_pair(library)
    logits, seeds = library.create_array(np.zeros((4, 2000))), library.create_array(np.arange(4))

    def count_nodes(create_rng):
        with library.capture_graph():
            create_rng().categorical(logits=logits, check=False)
            cuda_stream = library.xp.cuda.get_current_stream().ptr
            graph = driver.get_api().cuStreamGetCaptureInfo(cuda_stream)[3]
            return driver.get_api().cuGraphGetNodes(graph)[-1]

    assert count_nodes(lambda: rng.fold_in(seeds, seeds)) == count_nodes(lambda: rng) == 3


def test_plan_replays_and_eager_runs_share_one_sequence(library):
    plan = Plan("gamma", size=N, dtype="float32", seed=5, device="cuda", shape=2.5)
    reference = isorand.default_rng(5, dtype="float32")
    out = library.create_array(np.zeros(N, "float32"))
    plan.run(out), reference.gamma(2.5, size=N)
    with library.capture_graph() as graph:
        plan.run(out)
        with pytest.raises(CaptureError, match="offset="):
            plan.run(out, offset=0)
    for step in (graph.replay, graph.replay, lambda: plan.run(out), graph.replay):
        step()
        assert_bitwise_equal(out, reference.gamma(2.5, size=N))
    assert_bitwise_equal(
        plan.run(out, offset=0), isorand.default_rng(5).gamma(2.5, size=N, dtype="float32")
    )
    assert plan.offset == 5 * N


def test_replay_of_multi_kernel_draw(library):
    rng, _ = create_generator_pair(library, seed=100)
    with staged_method.install_method(), library.capture_graph() as graph:
        out = rng.staged(9)
    for first_value in (100, 109):
        graph.replay()
        assert to_numpy(out).tolist() == list(range(first_value, first_value + 9))


def launch_with_host_state(address, cuda_stream):
    """Launch a kernel whose argument block holds its position, as an eager draw's does."""
    spec, bindings = CustomKernelSpec(staged_method.write_positions), create_bindings()
    bindings[Slot.CUDA_STREAM] = cuda_stream
    launch = KernelLaunch(spec, (*create_header(3, 3), address))
    LinkedPlan(LaunchPlan(0, (launch,))).execute_launches(bindings)


def test_unsupported_capture_raises_and_preserves_offset(library):
    rng, reference = create_generator_pair(library)
    loc = library.create_array(np.zeros(3))
    device_array_rng = isorand.default_rng(0, device="cuda")
    foreign = (CuPyLibrary if library.xp is torch else TorchLibrary)().create_array(np.zeros(3))
    plan = Plan("normal", size=3, dtype=float, seed=0, device="cuda")
    dropped = device_array_rng.normal(size=3, cuda_stream=torch.cuda.Stream())
    device_array, *_ = (
        device_array_rng.normal(size=3),
        device_array_rng.normal(out=foreign),
        plan.run(foreign),
    )
    address = loc.data_ptr() if library.xp is torch else loc.data.ptr
    with library.capture_graph() as graph:
        out = rng.normal(size=N)
        del dropped
        cuda_stream = get_array_adapter(out).get_current_stream(0)
        for unsupported_call, message in [
            (lambda: rng.normal(loc), "check=False"),
            (lambda: device_array_rng.normal(size=3), "outside it"),
            (lambda: device_array_rng.normal(out=device_array), "outside it"),
            (lambda: device_array_rng.normal(out=foreign), "outside it"),
            (lambda: plan.run(foreign), "outside it"),
            (lambda: rng.offset, "during a capture"),
            (lambda: rng.seed(1), "during a capture"),
            (lambda: rng.normal(out=np.empty(3)), "during a capture"),
            (
                lambda: isorand.default_rng(0, device="cuda").normal(cuda_stream=cuda_stream),
                "DeviceArray",
            ),
            (lambda: launch_with_host_state(address, cuda_stream), "repeat"),
        ]:
            with pytest.raises(CaptureError, match=message):
                unsupported_call()
    for _ in range(2):
        graph.replay()
        assert_bitwise_equal(out, reference.normal(size=N))
        with pytest.raises(ValueError, match="scale"):
            rng.normal(0, loc - 1)
        with pytest.raises(ValueError, match="scale"):
            rng.normal(0, -np.ones(3), out=np.empty(3))
    rng.offset = 2**64 - 5
    with pytest.raises(OverflowError):
        rng.normal(size=5)


def test_first_use_in_global_capture_then_thread_and_offset_overflow(tmp_path):
    code = """
import cupy, isorand, threading
out, stream = cupy.zeros(5, "uint32"), cupy.cuda.Stream()
stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
rng = isorand.default_rng(0)
rng.bits(out=out, cuda_stream=stream)
plan = isorand.Plan("bits", size=2, dtype="uint32", seed=0, device="cuda")
plan.run(out[3:], cuda_stream=stream)
graph = stream.end_capture()
graph.launch(stream), graph.launch(stream), stream.synchronize()
words = isorand.default_rng(0).bits(15).tolist()
print(out.tolist() == words[5:8] + words[2:4])
thread = threading.Thread(target=lambda: rng.bits(out=out, cuda_stream=stream.ptr))
thread.start(), thread.join()
print(out.tolist() == words[10:])
rng.offset = 2**64 - 8
graph.launch(stream), stream.synchronize()
try:
    graph.launch(stream), stream.synchronize()
except RuntimeError:
    print("stopped", flush=True)
__import__("os")._exit(0)
"""
    assert run_python(code, ISORAND_CACHE_DIR=tmp_path).split() == ["True", "True", "stopped"]
