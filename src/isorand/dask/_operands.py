"""The array parameters of a lazy draw, and their rechunking to match the output."""

from collections.abc import Mapping, Sequence
from math import isnan
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from isorand._core.arrays.conversion import HostSequence, convert_parameter
from isorand._core.dispatch.sampler_signature import get_requested_dtype
from isorand._core.dispatch.samplers import Sampler, require_sampler
from isorand._core.dtypes import DTYPES_BY_NAME
from isorand._core.operations.operation import Operation, Role
from isorand._core.operations.sampler import SamplerOperation
from isorand._core.runtime.launch_plan import Shape
from isorand._core.validation import normalize_axis
from isorand.typing import DTypeLike, IntegerLike


class Operand(NamedTuple):
    array: Any
    core_ndim: int  # the trailing axes, which every task needs in full

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.array, da.Array)

    @property
    def batch_shape(self) -> Shape:
        return tuple(self.array.shape[: self.array.ndim - self.core_ndim])

    def create_placeholder(self) -> np.ndarray:
        """Return an array of this dtype and core shape, for the validation of an empty shard."""
        core_shape = self.array.shape[len(self.batch_shape) :]
        shape = core_shape if core_shape and not self.batch_shape else (0, *core_shape)
        return np.broadcast_to(np.zeros((), self.array.dtype), shape)

    def align_chunks(self, sample_chunks: tuple[Shape, ...]) -> Any:
        """Return a Dask array whose blocks broadcast against `sample_chunks`."""
        trailing_chunks = sample_chunks[len(sample_chunks) - len(self.batch_shape) :]
        axes = zip(self.batch_shape, trailing_chunks, strict=True)
        chunks = (*(-1 if length == 1 else x for length, x in axes), *[-1] * self.core_ndim)
        if self.is_lazy:
            return self.array.rechunk(chunks)
        return da.from_array(self.array, chunks, asarray=False)


def create_operand(
    operation: Operation, name: str, value: Any, axis: IntegerLike | None
) -> Operand | None:
    """Return None for a scalar or an option. `axis` is that of `choice`, and becomes axis 0."""
    parameter = operation.parameters.get(name)
    if parameter is None or not parameter.is_numeric:
        return None
    is_population = (operation.name, name) == ("choice", "a")
    if isinstance(value, da.Array):
        if any(map(isnan, value.shape)):
            raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes")
        if is_population and not value.ndim:
            raise TypeError("a must be an integer or an array with an axis; got a 0-d Dask array")
    elif not (isinstance(value, list | tuple) or np.ndim(value)):
        return None
    elif is_population:
        value = value if hasattr(value, "__array_function__") else np.asarray(value)
    else:
        value = _convert_eager_array(value, name, parameter.role is Role.INTEGER)
    if is_population:
        # Dask's query planner has no `moveaxis`.
        axis = normalize_axis(axis, value.ndim)
        value = value.transpose((axis, *range(axis), *range(axis + 1, value.ndim)))
    # All samples share a population and its probabilities, so those have no batch axes.
    is_shared = operation.name == "choice"
    return Operand(value, value.ndim if is_shared else min(parameter.core_ndim, value.ndim))


def trace_lazy_call(
    sampler: Sampler,
    arguments: Sequence[object],
    keywords: Mapping[str, Any],
    dtype: DTypeLike,
    default_dtype_name: str,
) -> tuple[SamplerOperation, dict[str, Any]]:
    """Return a sampler's operation and its arguments by name, without computing a Dask array."""
    require_sampler(sampler)
    values = sampler.bind_arguments(arguments, keywords)
    if "chunks" in sampler.signature.names:
        raise TypeError("chunks is an argument of a lazy draw; rename the sampler's parameter")
    placeholders = [
        np.zeros((1,) * max(x.ndim, 1), x.dtype) if isinstance(x, da.Array) else x for x in values
    ]
    operation, _ = sampler.resolve_operation(
        placeholders, get_requested_dtype(dtype, None), DTYPES_BY_NAME[default_dtype_name]
    )
    return operation, dict(zip(operation.parameters, values, strict=True))


def _convert_eager_array(value: object, name: str, is_integer: bool) -> Any:
    value = convert_parameter(value, name, is_integer)
    if isinstance(value, HostSequence):
        return value.array
    if not hasattr(value, "__array_function__"):
        raise TypeError(f"{name} must be a list, or a NumPy, CuPy or Dask array; got {type(value)}")
    return value
