"""Kernels as host functions: run(argument_block, chunk_index, 0)."""

from functools import cache, partial

from llvmlite import ir

from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cpu.float_mode import define_ieee_mode_function
from isorand._core.backends.cpu.functions import call_address, define_function, emit_return
from isorand._core.backends.cpu.host import CpuSpec, get_target_cpu
from isorand._core.backends.cpu.native import find_object_code, link_function
from isorand._core.backends.fingerprint import compute_fingerprint
from isorand._core.distributions.base import Distribution
from isorand._core.dsl import U64
from isorand._core.dsl.memory import load_value
from isorand._core.dtypes import DType
from isorand._core.engines.block_engine import use_engine
from isorand._core.engines.registry import ENGINES
from isorand._core.kernels.argument_block import ArgumentReader, Header
from isorand._core.kernels.generic_elementwise import (
    SamplerArguments,
    run_generic_loop,
    trace_scalar_sampler,
)
from isorand._core.kernels.tracing import KernelContext, KernelSpec, trace_kernel

_loaded_specs: set[KernelSpec] = set()


def emit_kernel_module(
    spec: KernelSpec, cpu: CpuSpec | None = None, name: str = "run"
) -> ir.Module:
    module, cpu = ir.Module(), cpu or get_target_cpu()
    with define_ieee_mode_function(module, 3, name, cpu=cpu) as (block, chunk_index, _):
        reader = ArgumentReader(lambda index: load_value(block + 8 * index, U64))
        trace_kernel(spec, cpu.create_target(), reader, chunk_index)
        emit_return(0)
    return module


def emit_generic_loop_module() -> ir.Module:
    module = ir.Module()
    with define_ieee_mode_function(module, 3) as (block, chunk_index, _):
        reader = ArgumentReader(lambda index: load_value(block + 8 * index, U64))
        target, header = get_target_cpu().create_target(), reader.read_fields(Header)
        run_generic_loop(KernelContext(target, header, reader, chunk_index), block, call_address)
        emit_return(0)
    return module


def emit_scalar_sampler_module(distribution: Distribution, dtype: DType, engine: str) -> ir.Module:
    module = ir.Module()
    with (
        define_function(module, "run", len(SamplerArguments._fields)) as arguments,
        use_engine(ENGINES[engine]),
    ):
        emit_return(trace_scalar_sampler(distribution, dtype, SamplerArguments(*arguments)))
    return module


@memoize_compilation
def load_kernel(spec: KernelSpec) -> int:
    """Return the optimized function's address."""
    address = link_function(partial(emit_kernel_module, spec))
    _loaded_specs.add(spec)
    return address


@memoize_compilation
def load_unoptimized_kernel(spec: KernelSpec) -> int:
    return link_function(partial(emit_kernel_module, spec), is_optimized=False)


@memoize_compilation
def load_generic_loop() -> int:
    return link_function(emit_generic_loop_module, is_optimized=False)


@memoize_compilation
def load_scalar_sampler(distribution: Distribution, dtype: DType, engine: str) -> int:
    emit_module = partial(emit_scalar_sampler_module, distribution, dtype, engine)
    return link_function(emit_module, is_optimized=False)


def has_fingerprint(spec: KernelSpec) -> bool:
    return compute_fingerprint(spec) is not None


@cache
def _is_kernel_on_disk(spec: KernelSpec) -> bool:
    return find_object_code(partial(emit_kernel_module, spec)) is not None


def is_kernel_compiled(spec: KernelSpec) -> bool:
    """Return whether `load_kernel(spec)` needs no compilation. The disk is consulted only once."""
    return spec in _loaded_specs or _is_kernel_on_disk(spec)
