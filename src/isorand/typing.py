"""Type aliases for annotating the arguments of isorand's functions.

==================  ==========================================================================
``Array``           An array of any library that supports DLPack or the CUDA Array Interface.
``Chunks``          The chunk shape of a Dask array.
``CudaStreamLike``  A PyTorch or CuPy stream, a handle, or an object with ``__cuda_stream__``.
``Device``          A device's name, a GPU's index, or a PyTorch, CuPy or JAX device.
``DTypeLike``       A dtype's name, or a NumPy or PyTorch dtype.
``Index``           The slices that select a shard.
``IntegerLike``     An integer, or an integral float such as ``1e6``.
``Namespace``       An array library's module, or its name.
``Parameter``       A parameter of a distribution: a number, a sequence or an array.
``Population``      The items to choose from or to permute, or their count.
``Scalar``          A Python or NumPy number.
``Seed``            A seed of `~isorand.default_rng`.
``Size``            The shape of a draw.
==================  ==========================================================================
"""

from collections.abc import Mapping, Sequence
from types import EllipsisType, ModuleType
from typing import Any, Protocol, SupportsFloat, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt


class _DLPackArray(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


class _TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


class _CuPyOrJaxDevice(Protocol):
    @property
    def id(self) -> int: ...


class _CudaStreamProtocol(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class _CuPyStream(Protocol):
    @property
    def ptr(self) -> int: ...


IntegerLike: TypeAlias = SupportsIndex | float  # a float must be integral, such as 1e6
Array: TypeAlias = _DLPackArray | _CudaArray
Scalar: TypeAlias = float | np.number[Any] | np.bool
Parameter: TypeAlias = npt.ArrayLike | SupportsFloat | Array
Population: TypeAlias = Parameter | Sequence[Any]  # the items, or their count
Size: TypeAlias = IntegerLike | Sequence[IntegerLike] | None
Index: TypeAlias = (
    slice | IntegerLike | EllipsisType | tuple[slice | IntegerLike | EllipsisType, ...] | None
)
_AxisChunks: TypeAlias = IntegerLike | str | Sequence[int] | None
Chunks: TypeAlias = _AxisChunks | Sequence[_AxisChunks] | Mapping[int, _AxisChunks]  # Dask's
DTypeLike: TypeAlias = npt.DTypeLike | _TorchDType | None
Namespace: TypeAlias = ModuleType | str
Device: TypeAlias = str | int | _TorchDevice | _CuPyOrJaxDevice | None
CudaStreamLike: TypeAlias = int | _CudaStreamProtocol | _TorchStream | _CuPyStream | None
Seed: TypeAlias = (
    IntegerLike
    | npt.ArrayLike
    | np.random.SeedSequence
    | np.random.BitGenerator
    | np.random.Generator
    | np.random.RandomState
    | None
)
# The results of sampling methods in the source. Generated stubs replace them with exact types.
Samples: TypeAlias = Any  # `out`, or an array of the generator's array library
Item: TypeAlias = Any  # a scalar or an array, depending on the shapes of the arguments
