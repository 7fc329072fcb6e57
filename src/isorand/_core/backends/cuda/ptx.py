"""Compilation of kernels to PTX. It needs no GPU."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from isorand._core.backends import kernel_cache
from isorand._core.backends.compiler import (
    create_target_machine,
    memoize_compilation,
    optimize_module,
    truncate_stored_registers,
)
from isorand._core.backends.cuda.byte_table import COPY_COUNTS
from isorand._core.backends.cuda.target import (
    MAX_SHARED_BYTES,
    CudaTarget,
    count_shared_bytes,
    uses_shared_tables,
)
from isorand._core.backends.cuda.warp import read_special_register
from isorand._core.dsl import F32, U64, Value
from isorand._core.dsl.trace import trace_function
from isorand._core.engines.registry import ENGINES
from isorand._core.kernels.argument_block import (
    MAX_WORD_COUNT,
    ArgumentReader,
    ElementwiseKernelSpec,
)
from isorand._core.kernels.tracing import IndirectStateKernel, KernelSpec, trace_kernel

# The driver compiles this PTX version for any newer GPU as well as PTX that names that GPU.
_TRIPLE, _FEATURES = "nvptx64-nvidia-cuda", "+ptx70"
_get_target_machine = memoize_compilation(create_target_machine)


def _select_register_limit(spec: KernelSpec, kernel: Any) -> int | None:
    """Return the limit on registers per thread for `kernel`, or None for the default.

    Without a limit, ptxas gives a long kernel so many registers that one block fills a
    multiprocessor, and it schedules long float64 polynomials worse. The thresholds and limits below
    were the fastest in benchmarks.
    """
    instructions = [x for block in kernel.blocks for x in block.instructions]
    inner_spec = spec.spec if isinstance(spec, IndirectStateKernel) else spec
    callees = [x.callee for x in instructions if x.opname == "call"]
    instruction_count = len(instructions) - sum(isinstance(x, ir.InlineAsm) for x in callees)
    if instruction_count > 4000:
        is_float32 = (
            isinstance(inner_spec, ElementwiseKernelSpec) and inner_spec.compute_type == F32
        )
        return 80 if is_float32 else 128
    if isinstance(inner_spec, ElementwiseKernelSpec) and inner_spec.is_load_heavy:
        return 128 if any(map(uses_shared_tables, kernel.module.globals)) else 80
    # Inline assembly has no `name` attribute.
    float64_fma_count = sum(getattr(x, "name", "") == "llvm.fma.v4f64" for x in callees)
    return 80 if instruction_count > 2500 or float64_fma_count >= 15 else None


def emit_ptx_module(spec: KernelSpec, architecture: int) -> ir.Module:
    """Trace `spec` as an LLVM module whose kernel, `fill`, takes the argument block by value."""
    inner_spec = spec.spec if isinstance(spec, IndirectStateKernel) else spec
    # Only tracing shows how much shared memory a kernel leaves for the AES table.
    for copy_count in COPY_COUNTS if ENGINES[inner_spec.engine].uses_aes else (0,):
        module = _trace_module(spec, CudaTarget(architecture, copy_count))
        if count_shared_bytes(module) <= MAX_SHARED_BYTES:
            break
    return module


def _trace_module(spec: KernelSpec, target: CudaTarget) -> ir.Module:
    module = ir.Module()
    argument_block_type = ir.ArrayType(U64.to_llvm(), MAX_WORD_COUNT)
    kernel = ir.Function(module, ir.FunctionType(ir.VoidType(), [argument_block_type]), "fill")
    kernel.calling_convention = "ptx_kernel"
    with trace_function(kernel, target) as kernel_trace:
        reader = ArgumentReader(
            lambda index: Value(kernel_trace.builder.extract_value(kernel.args[0], index), U64)
        )
        trace_kernel(spec, target, reader, read_special_register("ctaid.x").convert_to(U64))
        kernel_trace.builder.ret_void()
        target.initialize_byte_tables()
    argument_block_type.count = reader.word_count
    if limit := target.register_limit or _select_register_limit(spec, kernel):
        # LLVM 20 reads only this form. LLVM 22 converts it to a function attribute.
        module.add_named_metadata("nvvm.annotations", [kernel, "maxnreg", ir.IntType(32)(limit)])
    return module


def load_module_ptx(emit_module: Callable[[], ir.Module], architecture: int) -> bytes:
    """Return the PTX of `emit_module()` for `sm_{architecture}`, through the kernel cache."""
    target_options = _TRIPLE, f"sm_{architecture}", _FEATURES

    def compile_module(module: ir.Module) -> bytes:
        llvm_machine = _get_target_machine(*target_options)
        ptx = llvm_machine.emit_assembly(optimize_module(module, llvm_machine))
        return truncate_stored_registers(ptx).encode()

    return kernel_cache.load_or_compile(emit_module, target_options, compile_module)


def load_ptx_code(spec: KernelSpec, architecture: int) -> bytes:
    """Return the PTX of the kernel `spec` for `sm_{architecture}`."""
    return load_module_ptx(lambda: emit_ptx_module(spec, architecture), architecture)


compile_ptx = memoize_compilation(load_ptx_code)
