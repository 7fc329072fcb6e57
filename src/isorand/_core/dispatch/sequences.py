"""What cuRAND's generators and the quasi-Monte Carlo engines do before they call a dispatcher.

They must know the output's size, dtype and device to compute the words that depend on their
position. `DrawCache` keeps the result of that validation, so a repeated draw costs one lookup.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from math import prod
from operator import attrgetter
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.adapter import array_readers
from isorand._core.arrays.device_array import DeviceArray
from isorand._core.arrays.placement import ArrayPlacement
from isorand._core.arrays.transfers import bind_stream
from isorand._core.arrays.view import CPU, ArrayView
from isorand._core.backends.cuda import driver
from isorand._core.backends.cuda.driver import PER_THREAD_STREAM
from isorand._core.dispatch.context import ExecutionContext
from isorand._core.dispatch.dispatcher import create_dispatcher, redirect_jax_draws, run_operation
from isorand._core.dtypes import UINT8, DType, resolve_dtype
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.operation import CallSpec, Operation
from isorand._core.operations.sequences import SamplingMethod, SequenceOperation
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.launch_plan import Shape
from isorand.errors import CaptureError
from isorand.typing import Array, CudaStreamLike, DTypeLike, Size

CAPTURE_ERROR = "this draw cannot be captured in a CUDA graph: replays would repeat its values"
_MAX_CACHED_DRAWS = 256  # for each generator
_DrawT = TypeVar("_DrawT")
_OperationT = TypeVar("_OperationT", bound=Operation)
# By class of `out`: a getter of its shape, dtype and device, which must be plain attributes.
_layout_getters: dict[type, Callable[[Any], Hashable]] = {
    type(None): id,
    np.ndarray: attrgetter("shape", "dtype"),
}


@cache
def _load_dispatcher(operation_class: Any, *options: Hashable) -> Any:
    operation = operation_class(*options)
    handler = redirect_jax_draws(operation, partial(run_operation, operation))
    return operation, create_dispatcher(operation, handler)


def load_dispatcher(
    operation_class: type[_OperationT], *options: Hashable
) -> tuple[_OperationT, Callable[..., Any]]:
    """Return the shared instance of `operation_class(*options)`, and its dispatcher."""
    return _load_dispatcher(operation_class, *options)  # type: ignore[no-any-return]


def create_eager_context(
    state: GeneratorState, out: Array | None, cuda_stream: CudaStreamLike
) -> ExecutionContext:
    """Validate `out`, and raise under a transformation or during a CUDA graph capture."""
    context = ExecutionContext.from_arguments(state, out, cuda_stream)
    if context.placement.device != CPU and driver.is_capturing(context.cuda_stream):
        raise CaptureError(CAPTURE_ERROR)
    return context


def select_dtype(
    context: ExecutionContext, dtype: DTypeLike, allowed: Sequence[DType], default: DType
) -> DType:
    """As in JAX, a default dtype and the types `float` and `int` have the library's width."""
    view, adapter = context.output_view, context.placement.adapter
    if dtype is float or dtype is int:
        dtype = adapter.canonicalize_dtype(resolve_dtype(dtype)).name
    if adapter.canonicalize_dtype(default) in allowed:
        default = adapter.canonicalize_dtype(default)
    out = view and ArraySpec(0, view.shape, view.strides, view.dtype)
    return CallSpec({}, default, dtype=dtype, out=out).select_dtype(allowed, default)


def _has_plain_attributes(out: Array | None) -> bool:
    return out is None or type(out) is np.ndarray or type(out) in array_readers


@dataclass(frozen=True, slots=True)
class DrawRequest:
    """A validated draw, without its position, its memory and its parameter values."""

    method: SamplingMethod
    shape: Shape
    dtype: DType
    placement: ArrayPlacement
    device: int  # that of `placement`
    is_jax: bool  # if so, it is not cached, since JAX's trace and default dtypes may change
    get_current_stream: Callable[[], int]  # the CUDA stream of a call that names none

    @classmethod
    def from_context(
        cls,
        method: SamplingMethod,
        shape: Shape,
        dtype: DType,
        context: ExecutionContext,
        out: Array | None,
    ) -> "DrawRequest":
        adapter, device = context.placement
        get_current_stream = adapter.create_stream_getter(device)
        if not _has_plain_attributes(out):  # it may bring its own stream, and is never cached
            get_current_stream = partial(int, context.cuda_stream)
        return cls(
            method, shape, dtype, context.placement, device, adapter.is_jax, get_current_stream
        )

    @property
    def element_count(self) -> int:
        return prod(self.shape)

    @property
    def on_gpu(self) -> bool:
        return self.device != CPU

    def get_ordering_key(self, cuda_stream: int | None) -> Hashable:
        """Draws with equal keys run in order, so one may read the memory that another wrote."""
        if self.is_jax:  # a JAX array that was computed under one mesh is invalid under another
            return self.placement, import_module("jax").sharding.get_abstract_mesh()
        if self.device == CPU:
            return CPU
        handle = self.get_current_stream() if cuda_stream is None else cuda_stream
        return self.placement, handle, handle == PER_THREAD_STREAM and threading.get_ident()


def create_empty_output(
    request: DrawRequest,
    state: GeneratorState,
    out: Array | None,
    cuda_stream: int | None,
    *parameters: object,
) -> Any:
    """Validate the method's two `parameters`, and return an array with no elements."""
    _, dispatch = load_dispatcher(SequenceOperation, request.method)
    return dispatch(state, request.shape, request.dtype, out, None, cuda_stream, True, *parameters)


class DrawCache(Generic[_DrawT]):
    """Maps the arguments that determine a `DrawRequest` to what its generator derived from it.

    A hit skips no check of the call: the dispatcher still validates `out` and the parameters.
    """

    def __init__(self) -> None:
        self._draws: dict[tuple[Any, ...], _DrawT] = {}

    def find_draw(
        self, method_name: str, size: Size, dtype: DTypeLike, out: Array | None
    ) -> _DrawT | None:
        try:
            return self._draws[method_name, size, dtype, type(out), _layout_getters[type(out)](out)]
        # An argument may be unhashable, and a nested tensor has no shape.
        except (KeyError, TypeError, RuntimeError):
            return None

    def insert_draw(
        self, method_name: str, size: Size, dtype: DTypeLike, out: Array | None, draw: _DrawT
    ) -> None:
        """Do nothing unless `out` has plain attributes and the other arguments are hashable."""
        if not _has_plain_attributes(out):
            return
        if (array_class := type(out)) not in _layout_getters:
            # CuPy's `device` is slow to create and to compare, unlike PyTorch's.
            device_name = "device" if hasattr(out, "get_device") else "data.device_id"
            _layout_getters[array_class] = attrgetter("shape", "dtype", device_name)
        layout = _layout_getters[array_class](out)
        if len(self._draws) >= _MAX_CACHED_DRAWS:
            self._draws.clear()
        try:
            self._draws[method_name, size, dtype, array_class, layout] = draw
        except TypeError:
            return


@dataclass(frozen=True, slots=True)
class RawStateBuffer:
    """Memory that a generator keeps between draws."""

    view: ArrayView
    # For a dispatcher: the ndarray, which it keeps alive for the CPU threads, or the GPU address.
    argument: Any

    @classmethod
    def from_view(cls, view: ArrayView) -> "RawStateBuffer":
        return cls(view, view.owner if view.device == CPU else view.address)


@dataclass(slots=True)
class JaxStateBuffer:
    """A `RawStateBuffer` for JAX, whose arrays are immutable. A draw replaces `array`."""

    array: Any

    @property
    def view(self) -> ArrayView:
        """A view of a copy on the host, for which the host waits."""
        return arrays.load_adapter("numpy").create_view(np.asarray(self.array), "state", None)

    @property
    def argument(self) -> "JaxStateBuffer":
        return self


StateBuffer: TypeAlias = RawStateBuffer | JaxStateBuffer


def allocate_state_buffer(byte_count: int, context: ExecutionContext) -> StateBuffer:
    adapter, device = context.placement
    if adapter.is_jax:
        return JaxStateBuffer(np.zeros(byte_count, np.uint8))
    adapter = arrays.load_adapter("numpy") if device == CPU else adapter
    view = adapter.allocate_array((byte_count,), UINT8, device, context.cuda_stream)
    return RawStateBuffer.from_view(view)


class DeviceConstant:
    """A constant array, with a copy on each GPU that has used it."""

    def __init__(self, array: np.ndarray) -> None:
        self._content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self._copies: dict[int, DeviceArray] = {}
        self._jax_copies: dict[Hashable, Any] = {}  # by ordering key
        self._addresses: dict[tuple[int, int], int] = {}  # by device and CUDA stream

    def create_argument_getter(self, request: DrawRequest) -> Callable[[int | None], Any]:
        """Return a function of a call's `cuda_stream` that returns the dispatcher's argument.

        That is a JAX array, or as in `RawStateBuffer`.
        """
        if request.is_jax:
            return lambda _: self._get_jax_copy(request)
        device, get_stream = request.device, request.get_current_stream
        if device == CPU:
            return lambda _: self._content
        return lambda handle: self.get_device_argument(
            device, get_stream() if handle is None else handle
        )

    def _get_jax_copy(self, request: DrawRequest) -> Any:
        if (key := request.get_ordering_key(None)) not in self._jax_copies:
            adapter = request.placement.adapter
            self._jax_copies[key] = adapter.copy_from_host(self._content, request.device)
        return self._jax_copies[key]

    def get_device_argument(self, device: int, cuda_stream: int) -> Any:
        if device == CPU:
            return self._content
        address = self._addresses.get((device, cuda_stream))
        return address or self._register_stream(device, cuda_stream)

    def _register_stream(self, device: int, cuda_stream: int) -> int:
        """Return the copy's address, and order its release after the work on `cuda_stream`."""
        if (copy := self._copies.get(device)) is None:
            copy = DeviceArray(self._content.shape, UINT8, device, cuda_stream)
            view = copy._create_view(cuda_stream, is_write=True)
            bind_stream(view, cuda_stream).copy_to_device(view.address, self._content.tobytes())
            copy.wait()  # so that any stream may read it
            copy = self._copies.setdefault(device, copy)  # another thread may have been first
        address = copy._create_view(cuda_stream, is_write=False).address
        self._addresses[device, cuda_stream] = address
        return address
