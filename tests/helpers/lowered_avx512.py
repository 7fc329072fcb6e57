"""A pytest plugin (`-p helpers.lowered_avx512`) that runs the AVX-512 loops on a CPU with AVX2.

Kernels are traced for 512-bit vectors, which LLVM splits. This module replaces the intrinsics that
it cannot split. Subprocesses are not affected.
"""

from isorand._core.backends.cpu import aes, host, register_tables, target
from isorand._core.dsl import F32, F64, U8, U32, U64, Value, get_current_trace
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.trace import Trace
from isorand._core.dsl.vectors import (
    bitcast_vector,
    concatenate_lanes,
    make_constant_vector,
    split_lanes,
)
from isorand._core.engines import philox_avx512
from isorand._core.math.exponential import round_product, scale_by_power_of_two

_AES_INTRINSICS = ("llvm.x86.aesni.aesenc.512", "llvm.x86.aesni.aesenclast.512")
_call_function, _select_vector_level = Trace.call_function, host._select_vector_level


def _permute_lanes(table, indices):
    """Return lanes of `table` as U32, ignoring the high bits of `indices`."""
    entries = Buffer.allocate_on_stack(U32, table.lane_count)
    entries.store_value(0, table)
    return get_current_trace().target.gather_elements(entries, indices & table.lane_count - 1)


def _permute_two_blocks(table, indices):
    columns = [make_constant_vector(x, F32) for x in zip(*table.rows, strict=True)]
    return [_permute_lanes(x, indices).bitcast_to(F32) for x in columns]


def _gather_words(pointer, indices):
    """Load the U32 at each byte offset in `indices`."""
    buffer, offsets = Buffer(pointer, U8), split_lanes(Value(indices, U32, 16), 16)
    words = [buffer.load_value(x, U32.size, aligned=False) for x in offsets]
    return bitcast_vector(concatenate_lanes(words), U32).ir


def _xor_odd_lanes(words, a, b):
    return words ^ (a ^ b) & make_constant_vector([0, 2**32 - 1] * 8, U32)


def _scale_lanes(mantissas, exponents, type):
    mantissas, exponents = (Value(x, type, 512 // type.bits) for x in (mantissas, exponents))
    return scale_by_power_of_two(mantissas, round_product(exponents, 1)[1]).ir


def _apply_aes_round(trace, name, arguments):
    name = name.removesuffix(".512")
    blocks = zip(*(split_lanes(Value(x, U64, 8), 4) for x in arguments), strict=True)
    nodes = [_call_function(trace, name, x.ir.type, [x.ir, key.ir]) for x, key in blocks]
    return concatenate_lanes([Value(node, U64, 2) for node in nodes]).ir


def _call_lowered_function(trace, name, return_type, arguments):
    if name.startswith("llvm.x86.avx512.permvar."):
        table, indices = arguments
        lanes = _permute_lanes(Value(table, U32, 16), Value(indices, U32, 16))
        return trace.builder.bitcast(lanes.ir, table.type)
    if name == "llvm.x86.avx512.vpermi2var.ps.512":
        low, indices, high = (Value(x, U32, 16) for x in arguments)
        return _permute_lanes(concatenate_lanes([low, high]), indices).bitcast_to(F32).ir
    if name.startswith("llvm.x86.avx512.mask.scalef."):
        return _scale_lanes(*arguments[:2], F64 if ".pd." in name else F32)
    if name == "llvm.x86.avx512.mask.gather.dpi.512":
        return _gather_words(*arguments[1:3])
    if name in _AES_INTRINSICS:
        return _apply_aes_round(trace, name, arguments)
    return _call_function(trace, name, return_type, arguments)


def _select_wide_level(features, level):
    cpu = _select_vector_level(features, level)
    return cpu._replace(vector_bits=512) if cpu.vector_bits == 256 else cpu


def pytest_configure():
    Trace.call_function, host._select_vector_level = _call_lowered_function, _select_wide_level
    aes.insert_register_barrier = target.insert_register_barrier = list
    register_tables._permute_two_blocks = _permute_two_blocks
    philox_avx512._xor_odd_lanes = _xor_odd_lanes
    host.get_host_cpu.cache_clear()
