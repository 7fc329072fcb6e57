"""The LLVM optimization pipeline for all targets, and the lock that serializes compilation."""

import re
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from llvmlite import binding, ir

from isorand._core.platform import create_fork_blocking_lock
from isorand._core.platform.abi import get_code_model

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# fork() waits for this lock. A child forked during a compilation would inherit LLVM's own locks in
# the held state, without the thread that releases them.
compile_lock = create_fork_blocking_lock()


def memoize_compilation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Memoize `function` without eviction. Each result is computed once, under the compile lock."""
    results: dict[Any, Result] = {}

    @wraps(function)
    def call_memoized(*arguments: Any) -> Result:
        try:
            return results[arguments]
        except KeyError:
            pass
        with compile_lock:
            if arguments not in results:
                results[arguments] = function(*arguments)  # type: ignore[call-arg]
            return results[arguments]

    return call_memoized  # type: ignore[return-value]


@cache
def _initialize_llvm() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()  # for inline assembly


def create_target_machine(triple: str, cpu: str, features: str, is_optimized: bool = True) -> Any:
    _initialize_llvm()
    target = binding.Target.from_triple(triple)
    level, code_model = 2 if is_optimized else 0, get_code_model(triple)
    return target.create_target_machine(cpu, features, opt=level, reloc="pic", codemodel=code_model)


def parse_module(module: ir.Module, llvm_machine: binding.TargetMachine) -> Any:
    """Parse and verify the `ir.Module` for `llvm_machine`. Return the `ModuleRef`."""
    module.triple, module.data_layout = llvm_machine.triple, str(llvm_machine.target_data)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    return parsed


def optimize_module(module: ir.Module, llvm_machine: binding.TargetMachine) -> Any:
    """Like `parse_module`, but also run the optimization pipeline."""
    parsed = parse_module(module, llvm_machine)
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    # The IR is already vectorized, and unrolling would only increase the compile time.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(llvm_machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


_NARROW_STORE_PATTERN = re.compile(r"(\bst\.[\w.]*[bu](8|16|32)\s+\[[^\]]*\], )(%rd?)(\d+);")


def truncate_stored_registers(ptx: str) -> str:
    """Precede each store from a wider register with an explicit truncation.

    If a float instruction wrote that register, ptxas would convert its value to an integer instead
    of storing its low bits. A function's arguments and result are stores too.

    It is in this module because the kernel cache's content key includes this module's source.
    """

    def rewrite_store(match: re.Match[str]) -> str:
        store, store_bits, prefix, number = match.groups()
        bits, register_bits = max(int(store_bits), 16), 64 if prefix == "%rd" else 32
        if bits == register_bits:
            return match[0]
        truncation = f"cvt.u{bits}.u{register_bits} low, {prefix}{number};"
        return f"{{.reg .b{bits} low; {truncation} {store}low;}}"

    return _NARROW_STORE_PATTERN.sub(rewrite_store, ptx)
