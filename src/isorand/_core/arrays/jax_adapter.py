"""JAX's arrays, keys, devices and traces. XLA allocates every output, and no kernel runs here."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace

from isorand._core.arrays.adapter import ArrayAdapter, DrawHooks, NativeCheck
from isorand._core.arrays.exchange_adapter import ExchangeAdapter
from isorand._core.arrays.view import CPU, ArrayView, format_device
from isorand._core.dtypes import DType, resolve_dtype
from isorand.errors import DeviceError, UnsupportedError

ENABLE_X64_HINT = 'call jax.config.update("jax_enable_x64", True)'
# Eager execution and differentiation, which run the Python function once for each result.
_EAGER_TRACES = frozenset({"EvalTrace", "JVPTrace", "LinearizeTrace", "JaxprTrace"})


def _get_default_device() -> Any:
    configured = jax.config.jax_default_device
    return (
        jax.local_devices(backend=configured)[0]
        if isinstance(configured, str | None)
        else configured
    )


def _get_ordinal(device: Any) -> int:
    if device.platform not in ("cpu", "gpu"):
        raise ValueError(f"JAX's device {device} is neither a CPU nor a CUDA device")
    return CPU if device.platform == "cpu" else int(device.local_hardware_id)


def normalize_device(device: Any) -> Any:
    """Convert None or a `jax.Device` to a label such as "cuda:0"."""
    device = _get_default_device() if device is None else device
    return format_device(_get_ordinal(device)) if isinstance(device, jax.Device) else device


def _is_one_of_several_cpus(device: Any) -> bool:
    is_cpu = isinstance(device, jax.Device) and device.platform == "cpu"
    return is_cpu and len(jax.local_devices(backend="cpu")) > 1


def get_library_name(device: Any) -> str:
    """Return "jax.numpy:ID" if `device` is one of several CPU devices, which share one ordinal."""
    return f"jax.numpy:{device.id}" if _is_one_of_several_cpus(device) else "jax.numpy"


def _get_placement(device: int, cpu_device_id: int | None) -> Any:
    """Return the JAX device, or None for the default one, whose arrays stay uncommitted."""

    def is_requested(candidate: Any) -> bool:
        return _get_ordinal(candidate) == device and cpu_device_id in (None, candidate.id)

    if is_requested(_get_default_device()):
        return None
    try:
        return next(
            filter(is_requested, jax.local_devices(backend="cpu" if device == CPU else "cuda"))
        )
    except (RuntimeError, StopIteration) as error:
        label = format_device(device) if cpu_device_id is None else f"cpu:{cpu_device_id}"
        raise DeviceError(f"this JAX cannot use {label}") from error


def _require_concrete(array: Any, name: str) -> None:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"{name} is being traced by JAX, but this call needs its values; only a Generator with "
            "xp=jax.numpy takes traced arguments, and then out must be None"
        )


def contains_tracer(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(contains_tracer(x) for x in value if type(x) not in (float, int))
    return isinstance(value, jax.core.Tracer)


def is_host_readable(array: Any) -> bool:
    """Return whether `array` has values, of which one device has all."""
    return not isinstance(array, jax.core.Tracer) and bool(array.is_fully_replicated)


def get_staging_trace() -> Any:
    """Return a weak reference to the innermost trace that runs Python once for many results."""
    trace = find_top_trace(())
    while type(trace).__name__ in _EAGER_TRACES:
        trace = getattr(trace, "parent_trace", None)
    return None if trace is None else weakref.ref(trace)


def require_seeding_trace(seeding_trace: object) -> None:
    """Raise unless a generator that was created in `seeding_trace` may change its state now."""
    trace = get_staging_trace()
    if trace is not None and trace is not seeding_trace:
        raise TypeError(
            "this generator was created outside the function that jax.jit, vmap, shard_map, "
            "checkpoint, cond or a loop is tracing, so its samples would repeat in every call, row "
            "or iteration; inside that function, create one from a key with "
            "`isorand.default_rng(key, xp=jax.numpy)`, or call `rng.fold_in(index)`"
        )


def reject_traced_entropy(seed: object) -> None:
    """`seed` is None or a stateful generator, so each call of the function would need new bits."""
    if get_staging_trace() is not None:
        source = "seed=None" if seed is None else f"a {type(seed).__name__} as seed"
        raise TypeError(
            f"{source} would take entropy once, while JAX traces the function, and repeat its "
            "samples in every call; pass a key from jax.random"
        )


def get_seed_device(seed: object) -> Any:
    """Return the device to which the array `seed` is committed, or None."""
    if not isinstance(seed, jax.Array) or isinstance(seed, jax.core.Tracer) or not seed.committed:
        return None
    return _get_array_device(seed)


@cache
def _get_raw_key_shape(implementation_name: str) -> tuple[int, ...]:
    return tuple(jax.eval_shape(lambda: jax.random.PRNGKey(0, impl=implementation_name)).shape)


def _get_key_data(seed: Any) -> Any:
    """Return uint32 words on the last axis, with the most significant first, or None."""
    is_traced = isinstance(seed, jax.core.Tracer)
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(seed)
    raw_shapes = (2,), _get_raw_key_shape(jax.config.jax_default_prng_impl)
    if seed.dtype == np.uint32 and seed.shape[-1:] in raw_shapes:
        return seed
    if is_traced and (seed.ndim or not jnp.issubdtype(seed.dtype, jnp.integer)):
        raise TypeError(f"a traced seed must be a key or one integer; got {jax.typeof(seed)}")
    return jax.random.key_data(jax.random.key(seed, impl="threefry2x32")) if is_traced else None


def convert_key(seed: object) -> Any:
    """Return the words of `JaxKeys`, as an ndarray if the host can read them, or None for a seed.

    The first two words of a key are the stream's key. Any others enter c3, which is 0 for the key
    of a seed, since that repeats its first two.
    """
    with nullcontext() if get_staging_trace() is None else jax.ensure_compile_time_eval():
        data = _get_key_data(seed)
    if data is None:
        return None
    xp, data = (np, np.asarray(data)) if is_host_readable(data) else (jnp, data)
    words = [data[..., i] for i in range(data.shape[-1])]
    zero = words[0] & 0  # with the keys' sharding
    high, low = [zero, *words][-2:] if len(words) < 2 else words[:2]
    c3 = reduce(xp.bitwise_xor, words) if len(words) > 2 else zero
    return xp.stack([low, high, c3, zero], -1).reshape(*zero.shape, 2, 2)


def canonicalize_dtype(dtype: DType) -> DType:
    if dtype.itemsize < 8:
        return dtype
    return resolve_dtype(jax.dtypes.canonicalize_dtype(dtype.name))


def describe_narrowing(dtype: DType) -> str:
    narrowed = canonicalize_dtype(dtype)
    return f'JAX would narrow {dtype} to {narrowed}; pass dtype="{narrowed}", or {ENABLE_X64_HINT}'


def get_committed_device(adapter: Any, device: int) -> Any:
    """Return the `jax.Device` on which an eager call must run, or None for JAX's own choice."""
    return _get_placement(device, adapter.cpu_device_id)


def _get_array_device(array: Any) -> Any:
    """A tracer or a sharded array has the default device, whose arrays are not committed."""
    if isinstance(array, jax.core.Tracer) or len(array.devices()) > 1:
        return _get_default_device()
    return next(iter(array.devices()))


class JaxAdapter(ExchangeAdapter):
    is_jax, namespace = True, jnp

    def __init__(self, cpu_device_id: int | None = None) -> None:
        self.cpu_device_id = cpu_device_id

    def get_jax_device(self, device: int) -> Any:
        """Return the `jax.Device` on which outputs for the ordinal `device` are allocated."""
        return _get_placement(device, self.cpu_device_id) or _get_default_device()

    def select_for_array(self, array: Any) -> ArrayAdapter:
        device = _get_array_device(array)
        return get_adapter(device.id) if _is_one_of_several_cpus(device) else ADAPTER

    def require_concrete(self, array: Any, name: str) -> None:
        _require_concrete(array, name)

    def require_eager_execution(self, seeding_token: object | None) -> None:
        if get_staging_trace() is not None:
            raise TypeError(
                "inside jax.jit, vmap, shard_map, checkpoint or a traced loop this draw would run "
                "once, and repeat its samples in every call or row; draw outside the function and "
                "pass the samples in"
            )

    def create_draw_hooks(self, device: int) -> DrawHooks:
        return DrawHooks((NativeCheck(get_staging_trace, None),))

    def create_view(self, array: Any, argument_name: str, cuda_stream: int | None) -> ArrayView:
        _require_concrete(array, argument_name)
        return super().create_view(array, argument_name, cuda_stream)._replace(writable=False)

    def get_device(self, array: Any) -> int:
        return _get_ordinal(_get_array_device(array))

    def enable_64_bit_dtypes(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = jax.enable_x64(True)
        return context

    def canonicalize_dtype(self, dtype: DType) -> DType:
        return canonicalize_dtype(dtype)

    def convert_traced_items(self, items: Any) -> Any:
        if isinstance(items, jax.Array):
            return items
        if contains_tracer(items):
            return jnp.asarray(items)
        is_numeric = type(items) is np.ndarray and items.dtype.kind in "biuf"
        if is_numeric and get_staging_trace() is not None:
            return self.copy_from_host(items, _get_ordinal(_get_default_device()))
        return items

    def take_elements(self, array: Any, indices: Any, axis: int, along_axis: bool) -> Any:
        """Under explicit sharding, JAX indexes only an axis that is not sharded."""
        partitions = list(jax.typeof(array).sharding.spec)
        if partitions[axis] is not None:
            partitions[axis] = None
            array = jax.reshard(array, jax.typeof(array).sharding.update(spec=jax.P(*partitions)))
        return super().take_elements(array, indices, axis, along_axis)

    def mark_invalid_items(
        self, gather: Callable[[Any], Any], axis: int, weights: Any, check: bool, indices: Any
    ) -> Any:
        """Return `gather(indices)`, with NaN, -1 or False where invalid `weights` gave -1."""
        items, operands = (
            gather(indices),
            (x for x in (weights, indices) if isinstance(x, jax.Array)),
        )
        was_checked = check and all(map(is_host_readable, operands))
        if was_checked or jnp.issubdtype(items.dtype, jax.dtypes.prng_key):
            return items
        sentinel = np.nan if jnp.issubdtype(items.dtype, jnp.inexact) else -int(items.dtype != bool)
        other_axes = *range(axis), *range(axis + indices.ndim, items.ndim)
        is_invalid = jnp.expand_dims(indices < 0, other_axes)
        return jnp.where(is_invalid, np.array(sentinel).astype(items.dtype), items)

    def validate_shuffle_input(self, array: Any, argument_name: str) -> None:
        raise TypeError(
            f"{argument_name} is a JAX array, which is immutable; permutation gives a new one"
        )

    def copy_from_host(self, array: Any, device: int) -> Any:
        """Floats are rounded, as in `jax.numpy.asarray`."""
        with np.errstate(over="ignore"):
            narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if array.dtype.kind != "f" and not np.array_equal(narrowed, array):
            raise UnsupportedError(
                f"JAX would change these items by narrowing them to {narrowed.dtype}; "
                f"give a JAX array, or {ENABLE_X64_HINT}"
            )
        return jax.device_put(narrowed, _get_placement(device, self.cpu_device_id))


@cache
def get_adapter(cpu_device_id: int) -> JaxAdapter:
    """Return the adapter that allocates on the CPU device with this ID."""
    return JaxAdapter(cpu_device_id)


ADAPTER = JaxAdapter()
