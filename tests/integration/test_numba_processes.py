"""Numba's threads, on-disk cache and entry point, in new processes.

Numba's thread pool would make a later fork of the test process unsafe.
"""

import contextlib
import pickle
import sys
import textwrap
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.subprocesses import run_in_subprocess, run_python

from isorand import default_rng

numba = pytest.importorskip("numba")
prange, structref = numba.prange, pytest.importorskip("numba.experimental.structref")


@numba.njit
def draw_normal(rng):
    return rng.normal()


def check_parallel_loops():
    sys.unraisablehook = (callback_errors := []).append

    @numba.njit(parallel=True)
    def draw_rows(rng, scales):
        out = np.empty((len(scales), 100))
        for i in prange(len(scales)):
            child = rng.fold_in(i)
            for j in prange(100):
                out[i, j] = child.normal(0.0, scales[i])
        return out, rng.normal()

    @numba.njit(parallel=True)
    def draw_in_callee(generators, out):
        for _ in range(2):
            for i in prange(len(out)):
                out[i] = draw_normal(generators[np.int64(i)])

    scales, out = np.arange(1.0, 10), np.empty(4)
    expected = default_rng(1).fold_in(np.arange(9)).normal(0, scales[:, None], (9, 100))
    for thread_count in (1, 2, 4):
        numba.set_num_threads(thread_count)
        rows, last = draw_rows(default_rng(1), scales)
        assert_bitwise_equal(rows, expected)
        assert last == default_rng(1).normal()
    for index in (0, -1):  # in the calling thread and in a worker
        scales = np.ones(9)
        scales[index] = -3
        with pytest.raises(ValueError, match=r"scale=-3\.0"):
            draw_rows(default_rng(1), scales)
    children = default_rng(1).spawn(4)
    draw_in_callee(tuple(children), out)
    assert out.tolist() == [child.normal(size=2)[1] for child in default_rng(1).spawn(4)]
    assert [child.offset for child in children] == [2] * 4
    with pytest.raises(RuntimeError, match=r"rng\.fold_in\(i\)"):
        draw_in_callee((rng := default_rng(1),) * 4, out)
    rng.normal()

    @numba.njit(parallel=True)
    def add_normals(rng):
        total = 0.0
        for _ in prange(100):
            total += rng.normal()
        return total

    with pytest.raises(numba.TypingError, match="must not draw from one generator"):
        add_normals(rng)
    check_concurrent_failure()
    if numba.threading_layer() != "workqueue":  # which supports no nested loop
        check_nested_loops()
    assert not callback_errors


@numba.njit(nogil=True)
def wait_for_flag(rng, flags, index):
    while flags[index] == 0:
        rng.fold_in(0)  # an opaque call, so that the flag is read again


def wait_for_start(flags, future):
    while not flags[0] and not future.done():
        threading.Event().wait(0.01)


def check_concurrent_failure():
    """A loop does not raise the error of another thread's draw."""

    @numba.njit(parallel=True, nogil=True)
    def wait_in_loop(rng, flags):
        for i in prange(1):
            flags[i] = 1
            wait_for_flag(rng, flags, 1)

    flags, exhausted_rng = np.zeros(2, np.int64), default_rng(1)
    exhausted_rng.offset = 2**64 - 1
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(wait_in_loop, default_rng(1), flags)
        try:
            wait_for_start(flags, future)
            with pytest.raises(OverflowError):
                draw_normal(exhausted_rng)
        finally:
            flags[1] = 1
    future.result()


def check_nested_loops():
    """Two threads of one loop draw in turn, and a nested loop runs between their draws."""

    @numba.njit(parallel=True)
    def fill_from_children(rng, out):
        for i in prange(len(out)):
            out[i] = rng.fold_in(i).normal()

    @numba.njit(parallel=True)
    def draw_around_loop(first, second, flags, out):
        for i in prange(2):
            wait_for_flag(first, flags, np.int64(i))
            draw_normal(first if i == 0 else second)
            fill_from_children(first, out[i])
            flags[1] = 1

    rng, out = default_rng(1), np.empty((2, 4))
    draw_around_loop(rng, default_rng(2), np.array([1, 0]), out)
    assert_bitwise_equal(out[1], rng.fold_in(np.arange(4)).normal())
    with pytest.raises(RuntimeError, match=r"rng\.fold_in\(i\)"):
        draw_around_loop(rng, rng, np.array([1, 0]), out)


@pytest.mark.parametrize("layer", ["default", pytest.param("workqueue", marks=pytest.mark.deep)])
def test_parallel_loops(layer):
    run_in_subprocess(check_parallel_loops, NUMBA_NUM_THREADS=4, NUMBA_THREADING_LAYER=layer)


@structref.register
class ModelType(numba.types.StructRef):
    pass


class Model(structref.StructRefProxy):
    pass


structref.define_proxy(Model, ModelType, ["rng"])


def test_threads_never_repeat_stored_generator_values():
    """One thread fills long rows, and the other draws single words until it has finished."""

    @numba.njit(nogil=True)
    def fill_row(generators, row):
        generators[0].bits(out=row)

    def fill_rows(rows):
        for row in rows:
            with contextlib.suppress(RuntimeError):  # the other thread is drawing
                fill_row(generators, row)

    rng, rows, words = default_rng(1), np.zeros((8, 2**18), np.uint64), []
    generators = numba.typed.List([rng])
    fill_rows([rows[0], rows[0, :1]])  # compiles
    rows[0], rng.offset = 0, 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(fill_rows, rows)
        while not future.done():
            words.append(np.zeros(1, np.uint64))
            fill_rows(words[-1:])
    future.result()
    actual = np.sort(np.concatenate([*rows, *words]))
    assert_bitwise_equal(actual[actual != 0], np.sort(default_rng(1).bits(rng.offset, "uint64")))


def test_threads_take_turns_with_stored_child():
    @numba.njit
    def create_model(rng):
        child = rng.fold_in(1)
        return child.normal(), Model(child)

    draw_stored = numba.njit(lambda model: model.rng.normal())
    first, model = create_model(default_rng(1))
    with ThreadPoolExecutor(1) as pool:
        samples = [first, pool.submit(draw_stored, model).result(), draw_stored(model)]
    assert samples == default_rng(1).fold_in(1).normal(size=3).tolist()


def test_nogil_call_excludes_other_draws():
    @numba.njit(nogil=True)
    def draw_and_wait(rng, flags):
        first = rng.normal()
        flags[0] = 1
        wait_for_flag(rng, flags, 1)
        return first, rng.normal()

    draw_from_child = numba.njit(nogil=True)(lambda rng: rng.fold_in(3).normal())
    rng, flags = default_rng(1), np.zeros(2, np.int64)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(draw_and_wait, rng, flags)
        try:
            wait_for_start(flags, future)
            for call in (rng.normal, rng.seed, lambda: draw_normal(rng), lambda: rng.bit_generator):
                with pytest.raises(RuntimeError, match="still running"):
                    call()
            assert draw_from_child(rng) == rng.fold_in(3).normal()
        finally:
            flags[1] = 1
    assert [*future.result(), draw_normal(rng)] == default_rng(1).normal(size=3).tolist()


def test_cached_function_loads_in_new_process(tmp_path):
    source = """
        import numba

        @numba.njit(cache=True)
        def draw_normal(rng):
            return rng.normal()

        @numba.njit(cache=True)
        def draw_normals(rng):
            return draw_normal(rng.fold_in(2)), rng.normal(size=100)[-1]
    """
    (tmp_path / "cached_draws.py").write_text(textwrap.dedent(source), encoding="utf-8")
    code = """
import sys
sys.path.insert(0, sys.argv[1])
import isorand
rng = isorand.default_rng(1)
assert "numba" not in sys.modules
from cached_draws import draw_normals
print(*draw_normals(rng), len(draw_normals.stats.cache_hits))
"""
    expected = f"{default_rng(1).fold_in(2).normal()} {default_rng(1).normal(size=100)[-1]}"
    assert [run_python(code, tmp_path) for _ in range(2)] == [f"{expected} {i}" for i in (0, 1)]


def test_entry_point_does_not_import_isorand(project_root, tmp_path):
    project = tomllib.loads((project_root / "pyproject.toml").read_text(encoding="utf-8"))
    target = project["project"]["entry-points"]["numba_extensions"]["init"]
    (metadata := tmp_path / "example-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: example\nVersion: 1\n", encoding="utf-8")
    (metadata / "entry_points.txt").write_text(f"[numba_extensions]\ninit = {target}\n", "utf-8")
    code = """
import pickle, sys
sys.path.insert(0, sys.argv[1])
import numba.core.entrypoints
numba.core.entrypoints.init_all()
assert "isorand" not in sys.modules
import numpy as np
print(numba.typeof(np.random.default_rng()), numba.typeof(pickle.loads(bytes.fromhex(sys.argv[2]))))
"""
    output = run_python(code, tmp_path, pickle.dumps(default_rng(1)).hex())
    assert output.startswith("NumPyRandomGeneratorType isorand.Generator(philox, float64")
