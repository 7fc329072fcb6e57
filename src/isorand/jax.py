"""Running exported JAX programs that contain draws.

Tracing a draw needs nothing from this module: use ``isorand.default_rng(key, xp=jax.numpy)``.
"""

from isorand._core.integrations.jax import lowering as _lowering

__all__ = ["FFI_TARGET_NAME", "register_ffi_target"]

FFI_TARGET_NAME = _lowering.TARGET_NAME
"""The custom call of every draw, for ``jax.export.DisabledSafetyCheck.custom_call``."""


def register_ffi_target() -> None:
    """Register isorand's custom call with XLA, for the CPU and for CUDA.

    Call it before running a deserialized program in a process that traces no draw of its own.
    Further calls do nothing.

    Examples
    --------
    >>> import isorand.jax
    >>> isorand.jax.register_ffi_target()
    """
    _lowering.register_handlers()
