"""The functions that an entry point's launches call, and the object code of its CPU kernels."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from isorand._core.backends.cpu.float_mode import get_body_name
from isorand._core.backends.cpu.functions import call_function, define_function, emit_return
from isorand._core.backends.cpu.host import CpuSpec
from isorand._core.backends.cpu.kernel import emit_kernel_module
from isorand._core.backends.cpu.native import load_object_code
from isorand._core.backends.fingerprint import compute_fingerprint
from isorand._core.dsl import emit_if
from isorand._core.integrations.c_export.cpu_dispatch import is_cpu_supported
from isorand._core.integrations.c_export.cuda_launcher import (
    LAUNCHER_NAME,
    define_kernel_descriptor,
)
from isorand._core.integrations.c_export.emitting import declare_function
from isorand._core.kernels.tracing import KernelSpec
from isorand._core.runtime.executor import LinkedLaunch


def _get_kernel_name(spec: KernelSpec, cpu: CpuSpec) -> str:
    """Exports that need the same kernel get the same name, and share its code."""
    if (fingerprint := compute_fingerprint(spec)) is None:
        raise TypeError(f"an exported kernel must not be specialized for a length; got {spec}")
    digest = hashlib.sha256(fingerprint.encode()).hexdigest()
    return f"kernel_{digest:.20}_{cpu.vector_bits}_aes{cpu.aes_bits}"


def link_cpu_kernel(module: Any, spec: KernelSpec, cpus: Sequence[CpuSpec]) -> LinkedLaunch:
    """Return a launch, without words, of the first variant that the executing CPU supports.

    The caller must have checked that it supports the last of `cpus`.
    """
    name = f"select_{_get_kernel_name(spec, cpus[0])}"
    with define_function(module, name, 3) as arguments:
        for cpu in cpus[:-1]:
            with emit_if(is_cpu_supported(cpu)):
                emit_return(call_function(get_body_name(_get_kernel_name(spec, cpu)), *arguments))
        emit_return(call_function(get_body_name(_get_kernel_name(spec, cpus[-1])), *arguments))
    module.globals[name].linkage = "internal"
    return LinkedLaunch(module.globals[name], 0, (), is_cpu_kernel=True)


def link_cuda_kernel(module: Any, spec: KernelSpec) -> LinkedLaunch:
    """Embed the kernel in `module`, and return a launch of it without words."""
    launcher = module.globals.get(LAUNCHER_NAME) or declare_function(module, LAUNCHER_NAME)
    return LinkedLaunch(launcher, define_kernel_descriptor(module, spec), ())


def compile_cpu_kernels(specs: Iterable[KernelSpec], cpus: Sequence[CpuSpec]) -> dict[str, bytes]:
    """Return the object code of each kernel for each of `cpus`, by name."""
    variants = {_get_kernel_name(spec, cpu): (spec, cpu) for spec in specs for cpu in cpus}
    return {
        name: load_object_code(partial(emit_kernel_module, spec, cpu, name), cpu)
        for name, (spec, cpu) in variants.items()
    }
