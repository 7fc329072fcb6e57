"""The CPU levels that a library is compiled for, and their detection at run time."""

from collections.abc import Sequence

from llvmlite import binding, ir

from isorand._core.backends.cpu.aes import AES_BLOCK_BITS
from isorand._core.backends.cpu.functions import call_function, get_symbol_address
from isorand._core.backends.cpu.host import X86_LEVELS, CpuSpec, get_host_cpu, get_x86_level_cpu
from isorand._core.dsl import BOOL, U32, U64, Value, Variable, constant, emit_if, get_current_trace
from isorand._core.dsl.memory import load_value
from isorand._core.integrations.c_export.emitting import get_static_words
from isorand._core.platform.abi import get_export_triple

# Feature bits of `__cpu_model`, which GCC's and Clang's runtimes initialize for their own dispatch.
_AVX2_FEATURES = sum(1 << bit for bit in (9, 10, 14, 16, 17))  # AVX, AVX2, FMA, BMI, BMI2
_AVX512_FEATURES = sum(1 << bit for bit in (15, 20, 21, 22, 23))  # F, VL, BW, DQ, CD
_REQUIRED_FEATURES = {"x86-64-v3": _AVX2_FEATURES, "x86-64-v4": _AVX2_FEATURES | _AVX512_FEATURES}
_AES_FEATURE = 1 << 18
_FEATURES_BYTE_OFFSET = 12
# The runtimes' symbol for VAES depends on their version, so the library executes CPUID itself.
_CPUID_FEATURE_LEAF, _CPUID_VAES_BIT = 7, 1 << 9  # in ECX


def _select_export_triple(cpu: CpuSpec) -> CpuSpec:
    return cpu._replace(triple=get_export_triple(cpu.triple))


def get_baseline_cpu() -> CpuSpec:
    """Return the spec whose code runs on every CPU of the host's architecture."""
    host = get_host_cpu()
    cpu = get_x86_level_cpu("baseline") if host.is_x86 else host._replace(features="", aes_bits=0)
    return _select_export_triple(cpu)


def select_cpus(levels: Sequence[str]) -> tuple[CpuSpec, ...]:
    """Return the specs of `levels`, widest vectors first. The default is the host's level."""
    host = get_host_cpu()
    if not host.is_x86:
        if levels:
            raise ValueError(f"CPU levels can be chosen only on x86-64; this is {host.triple}")
        return (get_baseline_cpu(),)
    levels = levels or [level for level, (cpu, _) in X86_LEVELS.items() if cpu == host.cpu]
    cpus = (get_x86_level_cpu(level) for level in reversed(X86_LEVELS) if level in levels)
    return tuple(map(_select_export_triple, cpus))


def add_aes_variants(cpus: Sequence[CpuSpec]) -> tuple[CpuSpec, ...]:
    """Return each of `cpus` with VAES and with 128-bit AES, and then the last one without AES."""
    return (*(variant for cpu in cpus for variant in cpu.list_aes_variants()), cpus[-1])


def _has_vaes() -> Value:
    """Emit a test for VAES on a CPU with AVX2. The result is cached, since CPUID may trap."""
    binding.initialize_native_asmparser()
    cached_ecx = get_static_words("cpuid_features", 1)  # threads that race store the same word
    with emit_if(cached_ecx.load_value(0) == 0, likely=False):
        builder, word_type = get_current_trace().builder, U32.to_llvm()
        signature = ir.FunctionType(ir.LiteralStructType([word_type] * 4), [word_type] * 2)
        operands = [word_type(_CPUID_FEATURE_LEAF), word_type(0)]
        constraints = "={ax},={bx},={cx},={dx},{ax},{cx}"
        registers = builder.asm(signature, "cpuid", constraints, operands, True)
        ecx = Value(builder.extract_value(registers, 2), U32)
        cached_ecx.store_value(0, ecx.convert_to(U64) | 1 << 32)
    return cached_ecx.load_value(0) & _CPUID_VAES_BIT != 0


def is_cpu_supported(cpu: CpuSpec) -> Value:
    """Emit a test of whether the executing CPU has the features of `cpu`."""
    if cpu.aes_bits and not cpu.is_x86:
        if not (query := cpu.abi.aarch64_aes_query):
            return constant(True, BOOL)
        return call_function(query.function, constant(query.argument, U64)) & query.mask != 0
    required = _REQUIRED_FEATURES.get(cpu.cpu, 0) | (_AES_FEATURE if cpu.aes_bits else 0)
    if not required:
        return constant(True, BOOL)
    features = load_value(get_symbol_address("__cpu_model") + _FEATURES_BYTE_OFFSET, U32)
    is_supported = Variable.from_value(features & required == required)
    if cpu.aes_bits > AES_BLOCK_BITS:
        with emit_if(is_supported.get_value()):
            is_supported.set_value(_has_vaes())
    return is_supported.get_value()
