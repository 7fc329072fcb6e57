"""Inspecting what a call runs: its kernels' code, and the plan cache's counters."""

from typing import Any, NamedTuple

from isorand._core.arrays.view import CPU
from isorand._core.backends.cpu.kernel import emit_kernel_module
from isorand._core.backends.cpu.native import compile_assembly
from isorand._core.backends.cuda import ptx
from isorand._core.backends.cuda.target import select_ptx_architecture
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dispatch.plan_arguments import resolve_planned_call
from isorand._core.dispatch.plan_cache import PlanCacheInfo, clear_plan_cache, get_plan_cache_info
from isorand._core.dispatch.samplers import Sampler
from isorand._core.engines.registry import DEFAULT_ENGINE
from isorand._core.kernels.tracing import KernelSpec
from isorand._core.operations.plan_builder import ANY_GPU
from isorand._core.platform import default_float_mode
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.settings import Settings
from isorand._core.validation import validate_choice, validate_integer
from isorand._docstrings import SETTINGS_DOCS, add_shared_docs
from isorand.generator import Generator
from isorand.typing import DTypeLike, Size

__all__ = [
    "KernelCode",
    "PlanCacheInfo",
    "clear_plan_cache",
    "get_plan_cache_info",
    "inspect_kernels",
]


class KernelCode(NamedTuple):
    """One kernel of a draw.

    Attributes
    ----------
    llvm_ir : str
        The LLVM IR as traced, before optimization.
    assembly : str
        PTX, or this CPU's assembly language.
    """

    llvm_ir: str
    assembly: str


def _generate_code(spec: KernelSpec, architecture: int | None) -> KernelCode:
    if architecture is None:
        module = emit_kernel_module(spec)
        return KernelCode(str(module), compile_assembly(module))
    return KernelCode(
        str(ptx.emit_ptx_module(spec, architecture)), ptx.compile_ptx(spec, architecture).decode()
    )


@add_shared_docs(SETTINGS_DOCS)
def inspect_kernels(
    name: str | Sampler,
    *,
    size: Size = None,
    dtype: DTypeLike = None,
    target: str = "cpu",
    compute_capability: int = 90,
    engine: str = DEFAULT_ENGINE,
    **parameters: Any,
) -> list[KernelCode]:
    """Return the code of the kernels that a draw launches.

    Parameters
    ----------
    name : str or Sampler
        A sampling method of `isorand.Generator`, or a user-defined sampler.
    size : int or tuple of ints, optional
        The shape of the draw.
    dtype : dtype, optional
        The dtype of the samples; by default the method's.
    target : {"cpu", "cuda"}, default "cpu"
        The device to generate code for. PTX needs no GPU.
    compute_capability : int, default 90
        The GPU architecture; 90 is sm_90.
    **parameters
        The method's other arguments. Arrays must be on the CPU.

    Returns
    -------
    list of KernelCode
        The distinct kernels, in the order of launch.

    Raises
    ------
    ValueError
        If an argument is invalid.
    UnsupportedError
        If `name` is unknown, or the distribution does not support `dtype`.

    Examples
    --------
    >>> from isorand import debug
    >>> (kernel,) = debug.inspect_kernels("random", size=1000, target="cuda")
    >>> ".target sm_90" in kernel.assembly
    False
    """
    operation, arguments = resolve_planned_call(name, parameters, dtype, Generator)
    architecture = None
    if validate_choice(target, "target", ("cpu", "cuda")) == "cuda":
        capability = validate_integer(compute_capability, "compute_capability", 1)
        architecture = select_ptx_architecture(capability)
    state = GeneratorState(Settings.from_arguments("numpy", "cpu", "float64", 1, engine))
    shard, check = arguments.get("shard"), arguments.get("check", True)
    with default_float_mode():
        common = CommonArguments(state, size, dtype, None, shard, None, check)
        call = NormalizedCall(operation, common, operation.bind_arguments(arguments))
        spec = call.spec._replace(device=CPU if architecture is None else ANY_GPU)
        launches = operation.build_plan(spec, call.output).launches
        return [_generate_code(x, architecture) for x in dict.fromkeys(x.spec for x in launches)]
