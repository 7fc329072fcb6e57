"""Compiled programs that outlive their generators, their threads or their process."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.jax_generators import SEED, create_reference_rng, create_rng
from helpers.subprocesses import run_in_subprocess

import isorand
import isorand.jax


def create_draw():
    """The sampler is a local function, which another process could not import."""
    sampler = isorand.define_sampler(lambda rng, shift: rng.random() + shift)
    return lambda rng: rng.normal(size=8) + rng.draw_samples(sampler, 2.0, size=8)


def create_sharded_draw(method_name):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
    return jax.jit(
        lambda key: getattr(create_rng(key), method_name)(size=8),
        out_shardings=jax.NamedSharding(mesh, jax.P("x")),
    )


def run_cached_draws(directory):
    """Return the number of cache hits. The two programs differ only in their draws' methods."""
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    key, events = np.uint32([0, SEED]), []
    programs = {name: create_sharded_draw(name).lower(key) for name in ("normal", "random")}
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    for name, program in programs.items():
        expected = getattr(create_reference_rng(), name)(size=8)
        assert_bitwise_equal(program.compile()(key), expected)
    return events.count("/jax/compilation_cache/cache_hits")


def run_stored_programs(directory):
    isorand.jax.register_ffi_target()
    exported = jax.export.deserialize(bytearray(Path(directory, "exported").read_bytes()))
    np.save(Path(directory, "samples.npy"), exported.call(jax.random.key(SEED)))
    print(run_cached_draws(directory))


def test_export_and_persistent_cache_serve_another_process(tmp_path):
    pytest.importorskip("flatbuffers")  # for `serialize`
    draw = create_draw()
    checks = [jax.export.DisabledSafetyCheck.custom_call(isorand.jax.FFI_TARGET_NAME)]
    export = jax.export.export(jax.jit(lambda key: draw(create_rng(key))), disabled_checks=checks)
    (tmp_path / "exported").write_bytes(export(jax.random.key(0)).serialize())
    assert run_cached_draws(str(tmp_path)) == 0
    assert run_in_subprocess(run_stored_programs, tmp_path) == "2"
    assert_bitwise_equal(np.load(tmp_path / "samples.npy"), draw(create_reference_rng()))


def test_executable_outlives_sampler_and_runs_on_threads():
    expected = np.stack([create_draw()(create_reference_rng(seed)) for seed in range(8)])
    compiled = jax.jit(lambda seed: create_draw()(create_rng(seed))).lower(0).compile()
    jax.clear_caches()
    gc.collect()
    with ThreadPoolExecutor(4) as executor:
        assert_bitwise_equal(np.stack(list(executor.map(compiled, range(8)))), expected)


def test_repeated_calls_read_new_keys():
    """On a GPU, XLA captures a program of this many launches in a graph, and replays it."""

    def draw_all(rng):
        return [*(rng.normal(size=8) for _ in range(5)), rng.permutation(8, dtype="int32")]

    function = jax.jit(lambda seed: draw_all(create_rng(seed)))
    for seed in range(4):
        pairs = zip(function(seed), draw_all(create_reference_rng(seed)), strict=True)
        for actual, expected in pairs:
            assert_bitwise_equal(actual, expected)


def test_draw_from_traced_key_broadcasts_no_state():
    lowered = jax.jit(lambda key: create_rng(key).fold_in(jnp.int32(1)).random(8)).lower(
        jax.random.key(0)
    )
    assert not re.search(r"u32\[6\].* broadcast\(", lowered.compile().as_text())


def test_cuda_lowering_needs_no_gpu():
    checks = [jax.export.DisabledSafetyCheck.custom_call(isorand.jax.FFI_TARGET_NAME)]
    function = jax.jit(lambda key: create_rng(key).normal(size=8))
    lowered = function.trace(jax.random.key(0)).lower(lowering_platforms=("cuda",))
    assert isorand.jax.FFI_TARGET_NAME in lowered.as_text()
    export = jax.export.export(function, platforms=["cuda"], disabled_checks=checks)
    assert isorand.jax.FFI_TARGET_NAME in export(jax.random.key(0)).mlir_module()
    export = jax.export.export(function, platforms=["cpu", "cuda"], disabled_checks=checks)
    samples = export(jax.random.key(0)).call(jax.random.key(SEED))
    assert_bitwise_equal(samples, create_reference_rng().normal(size=8))


def test_cuda_export_of_plan_that_depends_on_gpu_properties():
    checks = [jax.export.DisabledSafetyCheck.custom_call(isorand.jax.FFI_TARGET_NAME)]
    function = jax.jit(lambda key: create_rng(key).permutation(10**7))
    export = jax.export.export(function, platforms=["cuda"], disabled_checks=checks)
    assert isorand.jax.FFI_TARGET_NAME in export(jax.random.key(0)).mlir_module()
