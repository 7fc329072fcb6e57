"""Lowering a draw on one device to a custom call, and registering the handlers with XLA."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from isorand._core.arrays.numpy_adapter import to_numpy_dtype
from isorand._core.arrays.view import CPU
from isorand._core.backends.compiler import memoize_compilation
from isorand._core.integrations.jax import plan_table
from isorand._core.integrations.jax.descriptor import (
    PACKED,
    CallDescriptor,
    encode_call,
    infer_output,
)
from isorand._core.integrations.jax.handler import HANDLER_NAMES
from isorand._core.kernels.argument_block import pack_words
from isorand._core.operations.plan_builder import ANY_GPU
from isorand._core.platform import default_float_mode

TARGET_NAME = "isorand_draw"
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}


@memoize_compilation
def register_handlers() -> None:
    for platform, name in HANDLER_NAMES.items():
        capsule = jax.ffi.pycapsule(ctypes.c_void_p(plan_table.load_handlers()[name]))
        jax.ffi.register_ffi_target(TARGET_NAME, capsule, _XLA_PLATFORMS[platform])


def _list_devices(context: Any, platform: str) -> list[int]:
    """Return the ordinals for which to link a call now. The handler links it for any other."""
    if platform == "cpu":
        return [CPU]
    backend = context.module_context.backend  # None for an export. A topology's has no devices.
    devices = backend.local_devices() if backend and backend.platform == "gpu" else []
    return [device.local_hardware_id for device in devices]


def _lower_call(
    platform: str, context: Any, *operands: Any, descriptor: CallDescriptor
) -> Sequence[Any]:
    """The primitive's results are the output, each written operand, and the error word."""
    result_aval, *aliased_avals = context.avals_out
    aliased_indices, avals_in = descriptor.list_written_operands(), context.avals_in
    if descriptor.is_checked:
        aliased_indices.append(len(operands))
        operands, avals_in = (*operands, _create_error_word()), [*avals_in, aliased_avals[-1]]
    if not result_aval.size:
        empty_array = mlir.ir_constant(np.zeros(result_aval.shape, result_aval.dtype))
        return [empty_array, *(operands[index] for index in aliased_indices)]
    register_handlers()
    devices = _list_devices(context, platform)
    with default_float_mode():
        plans = [plan_table.build_plan(descriptor, device) for device in devices or [ANY_GPU]]
    workspace_size = max(plan.workspace_size for plan in plans)
    text = encode_call(descriptor, workspace_size)
    for device in devices:
        plan_table.link_call(text, device)
    output_aval = result_aval
    if is_narrowed := descriptor.result_dtype not in (None, PACKED):
        output_aval = result_aval.update(dtype=to_numpy_dtype(infer_output(descriptor).dtype))
    workspace_avals = [ShapedArray((workspace_size,), jnp.uint8)] if workspace_size else []
    aliases = {x: i for i, x in enumerate(aliased_indices, 1 + len(workspace_avals))}
    avals_out = [output_aval, *workspace_avals, *aliased_avals]
    output, *other_results = jax.ffi.ffi_lowering(TARGET_NAME, operand_output_aliases=aliases)(
        context.replace(avals_in=avals_in, avals_out=avals_out),
        *operands,
        call=text,
        digest=plan_table.compute_digest(text),
    )
    if is_narrowed:
        element_type = mlir.dtype_to_ir_type(result_aval.dtype)
        result_type = mlir.ir.RankedTensorType.get(result_aval.shape, element_type)
        output = stablehlo.convert(result_type, output)
    return [output, *other_results[len(workspace_avals) :]]


def _create_error_word() -> Any:
    return mlir.ir_constant(np.frombuffer(pack_words([plan_table.UNSET_ERROR_INDEX]), np.uint32))


def register_custom_call(primitive: Any) -> None:
    """Lower `primitive`, which has a `descriptor`, to one custom call on each platform."""
    for platform in HANDLER_NAMES:
        mlir.register_lowering(primitive, partial(_lower_call, platform), platform=platform)
