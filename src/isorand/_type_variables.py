"""The type variables and protocols from which a type checker infers a generator's array type.

The protocols match modules by their attributes, so checking a program loads no array library that
it does not import itself.
"""

from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar

import numpy.typing as npt

from isorand.typing import Array

if TYPE_CHECKING:
    import typing_extensions  # `typing.TypeVar` has no default before Python 3.13

    ArrayT = typing_extensions.TypeVar("ArrayT", covariant=True, default=Any)
else:
    ArrayT = TypeVar("ArrayT", covariant=True)

NumPyArray: TypeAlias = npt.NDArray[Any]
NumPyArrayT = TypeVar("NumPyArrayT", bound=NumPyArray)
ItemsT = TypeVar("ItemsT", bound=Array)
OutT = TypeVar("OutT", bound=Array)


class _NumPyModule(Protocol):
    @property
    def recarray(self) -> object: ...


class _TorchModule(Protocol[ArrayT]):
    @property
    def Tensor(self) -> type[ArrayT]: ...


class _JaxModule(Protocol[ArrayT]):
    @property
    def bfloat16(self) -> object: ...  # NumPy has none

    def ones_like(self, array: Any, /) -> ArrayT: ...


NumPyNamespace: TypeAlias = _NumPyModule | Literal["numpy"]
# A library whose array type does not depend on the device. Its overload must precede NumPy's, which
# a value of type `ModuleType` or `Any` also matches.
ArrayNamespace: TypeAlias = _TorchModule[ArrayT] | _JaxModule[ArrayT]
CpuDevice: TypeAlias = Literal["cpu"] | None
