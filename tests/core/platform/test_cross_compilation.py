"""Host code compiles and links for macOS, Windows and musl, and follows their ABIs."""

import re
from functools import partial

import pytest
from helpers.cross_linking import MACOS_CPU, MUSL_CPU, WINDOWS_CPU, link_for_system
from llvmlite import ir

from isorand._core.backends.compiler import create_target_machine, optimize_module
from isorand._core.backends.cpu import host
from isorand._core.backends.cpu.functions import call_function, define_function, emit_return
from isorand._core.backends.cpu.kernel import emit_kernel_module
from isorand._core.backends.cuda.kernel import emit_launcher_module
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.distributions.uniform import RANDOM
from isorand._core.dsl import F64, U64, Type
from isorand._core.dtypes import FLOAT64
from isorand._core.engines.registry import ENGINES
from isorand._core.integrations import precompilation
from isorand._core.integrations.jax import handler
from isorand._core.integrations.numba import native_functions as numba_functions
from isorand._core.integrations.numba.layout import SamplerSpec
from isorand._core.kernels.argument_block import ElementwiseKernelSpec
from isorand._core.math.casts import round_to_even
from isorand._core.runtime import bitgen

pytestmark = pytest.mark.linux
SYSTEM_CPUS = {"macos": MACOS_CPU, "windows": WINDOWS_CPU, "musl": MUSL_CPU}


def link_jobs(cpu, dtypes_by_method, engine, includes_runtime):
    """Link the modules that `isorand compile` writes for `dtypes_by_method`."""
    selection = precompilation.Selection({}, engine, [cpu], [], True, False)
    runtime_jobs, jobs = (
        precompilation.remove_duplicate_jobs(precompilation.generate_jobs(x))
        for x in (selection, selection._replace(dtypes_by_method=dtypes_by_method))
    )
    assert len(jobs) > len(runtime_jobs)
    for job in jobs[0 if includes_runtime else len(runtime_jobs) :]:
        assert link_for_system(job.emit_module, job.target)


@pytest.mark.parametrize(
    ("system", "engine"),
    [
        ("macos", "ars"),
        ("windows", "philox"),
        pytest.param("musl", "philox", marks=pytest.mark.deep),
    ],
)
def test_runtime_links(system, engine):
    dtypes_by_method = {"poisson": [DISTRIBUTIONS["poisson"].default_dtype]}
    link_jobs(SYSTEM_CPUS[system], dtypes_by_method, engine, includes_runtime=True)


@pytest.mark.deep
@pytest.mark.parametrize("name", precompilation.METHOD_NAMES)
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("system", SYSTEM_CPUS)
def test_kernel_linking(system, engine, name):
    dtypes = precompilation.get_supported_dtypes(name)
    # An engine's code does not depend on the output dtype.
    dtypes_by_method = {name: dtypes if engine == "philox" else dtypes[:1]}
    link_jobs(SYSTEM_CPUS[system], dtypes_by_method, engine, includes_runtime=False)


@pytest.mark.parametrize(
    "emit_module",
    [
        handler.emit_handler_module,
        partial(numba_functions.emit_refill_module, "philox"),
        partial(numba_functions.emit_fold_in_module, "philox", "i"),
        numba_functions.emit_set_offset_module,
        partial(numba_functions.emit_sampler_module, SamplerSpec(RANDOM, FLOAT64, "philox", "")),
        partial(bitgen._emit_module, RANDOM, FLOAT64, "philox"),
        partial(emit_launcher_module, True),
    ],
    ids=["jax", "refill", "fold_in", "set_offset", "numba", "bitgen", "cuda"],
)
@pytest.mark.parametrize("system", ["macos", pytest.param("windows", marks=pytest.mark.deep)])
def test_integration_links(system, emit_module):
    assert link_for_system(emit_module, SYSTEM_CPUS[system])


def emit_unary_module(emit_result):
    module = ir.Module()
    with define_function(module, "run", 1) as (word,):
        emit_return(emit_result(word))
    return module


def divide_wide_integers(word):
    wide = word.convert_to(Type("u", 128))
    return ((wide << 70) + 1) // wide


def round_word(word):
    return round_to_even(word.convert_to(F64) * 0.1).convert_to(U64)


@pytest.mark.parametrize("system", SYSTEM_CPUS)
def test_rounding_needs_no_c23_function(system):
    assert link_for_system(partial(emit_unary_module, round_word), SYSTEM_CPUS[system])


@pytest.mark.parametrize("system", ["macos", "musl"])
@pytest.mark.parametrize("name", ["PyErr_Format", "PyLong_AsLong", "roundeven", "__udivti3"])
def test_unportable_call_is_unresolved(system, name):
    emit_result = divide_wide_integers if name == "__udivti3" else partial(call_function, name)
    with pytest.raises(LookupError, match=f"'{name}'"):
        link_for_system(partial(emit_unary_module, emit_result), SYSTEM_CPUS[system])


def test_windows_kernel_probes_stack_and_saves_vector_registers():
    """Philox's inline assembly uses 14 vector registers, and xmm6 to xmm15 are callee-saved."""
    spec = ElementwiseKernelSpec.create_contiguous_spec(DISTRIBUTIONS["normal"], FLOAT64)
    llvm_machine = create_target_machine(*WINDOWS_CPU[:3])
    with host.use_target_cpu(WINDOWS_CPU):
        assembly = llvm_machine.emit_assembly(
            optimize_module(emit_kernel_module(spec), llvm_machine)
        )
    prologue, _, body = assembly.partition("body_of_run:")[2].partition(".LBB")
    assert "#APP" in body and "__chkstk" in prologue
    used = {int(x) for x in re.findall(r"%[xy]mm(\d+)", body)}
    saved = {int(x) for x in re.findall(r"vmov\w+\s+%xmm(\d+), -?\d+\(%r[sb]p\)", prologue)}
    assert saved >= used - set(range(6)) and len(used) >= 14


def test_apple_cpu_has_aes_without_detected_features(monkeypatch):
    monkeypatch.delenv("ISORAND_CPU", raising=False)
    monkeypatch.setattr(host.binding, "get_process_triple", lambda: MACOS_CPU.triple)
    monkeypatch.setattr(host.binding, "get_host_cpu_features", host.binding.FeatureMap)
    assert host.get_host_cpu.__wrapped__() == MACOS_CPU
