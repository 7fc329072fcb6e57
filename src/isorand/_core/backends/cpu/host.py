"""Host CPU detection, and the x86-64 microarchitecture levels."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding

from isorand._core.backends.cpu.aes import AES_BLOCK_BITS
from isorand._core.backends.cpu.target import CpuTarget, ScalarTarget
from isorand._core.platform.abi import SystemAbi, get_jit_triple, get_system_abi

# The values of ISORAND_CPU, by increasing vector width. Each maps to LLVM's name for the level and
# the CPU feature that indicates support for it.
X86_LEVELS = {
    "baseline": ("x86-64", "sse2"),
    "avx2": ("x86-64-v3", "avx2"),
    "avx512": ("x86-64-v4", "avx512vl"),
}
_DEFAULT_MXCSR, _DEFAULT_FPCR = 0x1F80, 0
# The features that each level adds to the one before it, from the x86-64 psABI.
_X86_LEVEL_FEATURES = (
    "sse2",
    "cx16 sahf popcnt sse3 sse4.1 sse4.2 ssse3 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "avx512f avx512bw avx512cd avx512dq avx512vl",
)


class CpuSpec(NamedTuple):
    """A CPU to compile for. The first three fields are the arguments of `create_target_machine`."""

    triple: str
    cpu: str
    features: str
    vector_bits: int
    has_float16_conversion: bool
    is_optimized: bool = True  # if False, code is scalar and compiled at -O0
    aes_bits: int = 0  # the widest register that its AES instructions accept

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def abi(self) -> SystemAbi:
        return get_system_abi(self.triple)

    @property
    def default_float_mode(self) -> int:
        """The MXCSR or FPCR value for round-to-nearest, with subnormals enabled and no traps."""
        return _DEFAULT_MXCSR if self.is_x86 else _DEFAULT_FPCR

    def create_target(self) -> CpuTarget:
        if not self.is_optimized:
            return ScalarTarget(self.has_float16_conversion, self.aes_bits, self.is_x86)
        return CpuTarget(self.vector_bits, self.has_float16_conversion, self.aes_bits, self.is_x86)

    def enable_aes(self, has_vaes: bool = False) -> "CpuSpec":
        """Return this CPU with AES instructions. With `has_vaes`, they accept a whole vector."""
        has_vaes = has_vaes and self.vector_bits > AES_BLOCK_BITS
        features = filter(None, [self.features, "+aes,+vaes" if has_vaes else "+aes"])
        aes_bits = self.vector_bits if has_vaes else AES_BLOCK_BITS
        return self._replace(features=",".join(features), aes_bits=aes_bits)

    def list_aes_variants(self) -> list["CpuSpec"]:
        """Return this CPU with each width of AES instructions that it can have, widest first."""
        return list(dict.fromkeys(self.enable_aes(has_vaes) for has_vaes in (True, False)))


@cache
def get_host_cpu() -> CpuSpec:
    """Return this process's CPU, or the x86-64 level that ISORAND_CPU selects.

    AES instructions belong to no level. Every level but "baseline" keeps those of this CPU.
    """
    features = binding.get_host_cpu_features()
    level = os.environ.get("ISORAND_CPU", "").strip().lower()
    cpu = _select_vector_level(features, level)
    # LLVM detects no features on Apple's CPUs, all of which have AES instructions.
    has_aes = features.get("aes") or not (cpu.is_x86 or cpu.abi.aarch64_aes_query)
    if level == "baseline" or not has_aes:
        return cpu
    return cpu.enable_aes(features.get("vaes", False))


def _select_vector_level(features: Any, level: str) -> CpuSpec:
    triple = get_jit_triple(binding.get_process_triple())
    supported = [name for name, (_, feature) in X86_LEVELS.items() if features.get(feature)]
    if level and level not in supported:
        raise ValueError(f"ISORAND_CPU must be one of {supported} on this CPU; got {level!r}")
    if not supported:
        return CpuSpec(triple, "generic", features.flatten(), 128, has_float16_conversion=True)
    # A level's generic tuning schedules this code better than the tuning for a specific CPU model.
    cpu, level_index = (
        X86_LEVELS[level or supported[-1]][0],
        supported.index(level or supported[-1]),
    )
    if level:
        return get_x86_level_cpu(level)
    return CpuSpec(triple, cpu, features.flatten(), 128 << level_index, features["f16c"])


def get_x86_level_cpu(level: str) -> CpuSpec:
    """Return the generic CPU of `level`, a key of `X86_LEVELS`."""
    level_index = list(X86_LEVELS).index(level)
    triple = get_jit_triple(binding.get_process_triple())
    return CpuSpec(triple, X86_LEVELS[level][0], "", 128 << level_index, level_index > 0)


@cache
def get_portable_cpus() -> tuple[CpuSpec, ...]:
    """Return the generic CPUs of this one's vector width whose code it can run, best first."""
    host, features = get_host_cpu(), binding.get_host_cpu_features()
    if not host.is_x86:
        return _list_usable_variants(host._replace(features="", aes_bits=0), host)
    level_index = [name for name, _ in X86_LEVELS.values()].index(host.cpu)
    if not all(map(features.get, " ".join(_X86_LEVEL_FEATURES[: level_index + 1]).split())):
        return ()
    return _list_usable_variants(get_x86_level_cpu(list(X86_LEVELS)[level_index]), host)


def _list_usable_variants(cpu: CpuSpec, host: CpuSpec) -> tuple[CpuSpec, ...]:
    return tuple(x for x in (*cpu.list_aes_variants(), cpu) if x.aes_bits <= host.aes_bits)


def select_portable_cpus(levels: Sequence[str], uses_aes: bool) -> list[CpuSpec]:
    """Return the CPUs to compile for, so that the hosts of `levels` find their code.

    `levels` defaults to that of this CPU.
    """
    host = get_host_cpu()
    if levels and not host.is_x86:
        raise ValueError(f"x86-64 levels need an x86-64 host; this one is {host.triple}")
    if not levels and not get_portable_cpus():
        return [host]
    cpus = [*map(get_x86_level_cpu, levels)] or [get_portable_cpus()[-1]]
    if not uses_aes:
        return cpus
    # Nearly every CPU with wider vectors has AES instructions.
    cpus_without_aes = [cpu for cpu in cpus if cpu.vector_bits == 128 or not host.aes_bits]
    return [variant for cpu in cpus for variant in cpu.list_aes_variants()] + cpus_without_aes


_target_cpu: ContextVar[CpuSpec | None] = ContextVar("target_cpu", default=None)


def get_target_cpu() -> CpuSpec:
    """Return the CPU for which host code is being traced."""
    return _target_cpu.get() or get_host_cpu()


@contextmanager
def use_target_cpu(cpu: CpuSpec) -> Iterator[None]:
    token = _target_cpu.set(cpu)
    try:
        yield
    finally:
        _target_cpu.reset(token)
