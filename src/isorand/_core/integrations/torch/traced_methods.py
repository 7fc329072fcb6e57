"""The traced versions of the dispatchers and of `dispatch.ordering`. Dynamo traces this module.

Each has the signature of the function that it replaces, and calls only PyTorch operators.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from isorand._core.arrays.placement import get_library_device
from isorand._core.arrays.torch_adapter import ADAPTER
from isorand._core.dispatch.samplers import Sampler
from isorand._core.integrations.lazy_fold_in import TracedStream
from isorand._core.integrations.torch.draw_geometry import (
    count_positions,
    get_core_shape,
    get_shard_shape,
)
from isorand._core.integrations.torch.probability_operator import SETTING_NAMES
from isorand._core.integrations.torch.program_operator import (
    INTEGER,
    OPTION,
    REAL,
    TENSOR,
    find_tracing_error,
    trace_program,
)
from isorand._core.integrations.torch.sampler_operators import (
    OPERAND_TYPE,
    OPERATOR_PARAMETERS,
    describe_missing_derivative,
)
from isorand._core.integrations.torch.traced_arguments import (
    INTEGER_TYPES,
    SEQUENCE_TYPES,
    convert_dtype,
    convert_length,
    convert_shard,
    convert_size,
    convert_to_tensor,
    reject_call,
    split_operand,
)
from isorand._core.integrations.torch.traced_streams import get_batch_shape, reserve_offsets
from isorand._core.operations.gradients import DIFFERENTIABLE_PARAMETERS
from isorand._core.runtime.generator_state import GeneratorState
from isorand.typing import CudaStreamLike, DTypeLike, Index, Size

_NOT_A_TENSOR_DRAW = (
    "only draws of tensors can be traced; create the generator with xp=torch, or draw outside the "
    "function and pass the samples in"
)


def _select_device(state: GeneratorState | TracedStream, target: object) -> torch.device:
    """`target` is `out` or the items, which decide the device, or None."""
    if target is None and state.settings.xp == "torch":
        return get_library_device("torch", state.settings.device)
    if not isinstance(target, torch.Tensor):
        reject_call(_NOT_A_TENSOR_DRAW)
    if hasattr(type(target), "placements"):
        reject_call("a draw into a DTensor cannot be traced; draw outside the function")
    return target.device


def _requires_gradient(tensor: torch.Tensor) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def _validate_derivatives(
    method_name: str, name: str, tensor: torch.Tensor, out: torch.Tensor | None
) -> None:
    if forward_ad._current_level >= 0 and not torch._C._are_functorch_transforms_active():
        reject_call(f"{name} may have a forward-mode tangent, which a traced draw would drop")
    if not _requires_gradient(tensor):
        return
    if (method_name, name) not in DIFFERENTIABLE_PARAMETERS:
        reject_call(describe_missing_derivative(method_name, name), ValueError)
    if out is not None:
        reject_call(f"{name} requires grad, so out must be None", ValueError)


def _store_result(out: torch.Tensor | None, values: torch.Tensor) -> torch.Tensor:
    if out is None:
        return values
    (out.detach() if out.requires_grad else out).copy_(values.detach())
    return out


def _validate_destination(out: torch.Tensor, name: str) -> None:
    if _requires_gradient(out) and not out.is_leaf:
        reject_call(f"{name} is part of an autograd graph; use torch.no_grad()", ValueError)


def _validate_stream(cuda_stream: CudaStreamLike) -> None:
    if cuda_stream is not None:
        reject_call("a traced draw runs on PyTorch's current stream; cuda_stream must be None")


def _infer_size(
    shapes: list[Any], core_ndim: int, out: torch.Tensor | None, batch_shape: list[Any]
) -> Any:
    if out is not None:
        return list(out.shape[: max(out.ndim - core_ndim, 0)])
    shape = list(torch.broadcast_shapes(*shapes)) if shapes else []
    return shape if len(shape) > len(batch_shape) else batch_shape


def _resolve_geometry(
    state: GeneratorState | TracedStream,
    size: Any,
    dtype: DTypeLike,
    out: torch.Tensor | None,
    shard: Any,
    shapes: list[Any],
    core_shape: list[Any],
) -> tuple[list[Any], Any, list[Any]]:
    """Return the size, the encoded shard, and the size without the axes of batched keys.

    `shapes` are those of the parameters that broadcast, without their core axes.
    """
    if size is None and shard is not None:
        reject_call("shard needs size, the shape of the whole draw", ValueError)
    batch_shape = get_batch_shape(state)
    if size is None:
        size = _infer_size(shapes, len(core_shape), out, batch_shape)
    else:
        size = convert_size(size)
    shard = None if shard is None else convert_shard(size, shard)
    if out is not None:
        _validate_destination(out, "out")
        if out.dtype != dtype or list(out.shape) != get_shard_shape(size, shard) + core_shape:
            reject_call("out must have the dtype and the shape of the draw", ValueError)
    return size, shard, size[len(batch_shape) :]


def _get_thread_count(state: GeneratorState | TracedStream) -> int | None:
    return None if state.settings.threads is None else operator.index(state.settings.threads)


def draw_samples(
    name: str,
    state: GeneratorState | TracedStream,
    size: Size,
    dtype: DTypeLike,
    out: torch.Tensor | None,
    shard: Index,
    cuda_stream: CudaStreamLike,
    check: bool,
    *values: Any,
    device: torch.device | None = None,
) -> torch.Tensor:
    """`values` are those of `OPERATOR_PARAMETERS[name]`."""
    device = _select_device(state, out) if device is None else device
    _validate_stream(cuda_stream)
    arguments, inputs = {}, []
    for parameter, value in zip(OPERATOR_PARAMETERS[name], values):  # noqa: B905
        if parameter.schema_type == OPERAND_TYPE:
            value, scalar = split_operand(value, parameter.name, device)
            inputs += [value, scalar]
        else:
            if parameter.schema_type == "SymInt":
                value = convert_length(value, parameter.name)
            elif parameter.core_ndim and value is not None:
                value = convert_to_tensor(value, parameter.name, device)
                if value.ndim < parameter.core_ndim:
                    reject_call(f"{parameter.name} has too few axes", ValueError)
            inputs.append(value)
        if isinstance(value, torch.Tensor):
            _validate_derivatives(name, parameter.name, value, out)
        arguments[parameter.name] = value
    if dtype is None and out is not None:
        dtype = out.dtype
    dtype = convert_dtype(name, dtype, state.settings.dtype)
    shapes = [
        arguments[x.name].shape[: arguments[x.name].ndim - x.core_ndim]
        for x in OPERATOR_PARAMETERS[name]
        if x.is_broadcast and isinstance(arguments[x.name], torch.Tensor)
    ]
    core_shape = get_core_shape(name, arguments)
    size, shard, row_size = _resolve_geometry(state, size, dtype, out, shard, shapes, core_shape)
    philox_state = reserve_offsets(state, count_positions(name, arguments, row_size))
    samples = getattr(torch.ops.isorand, name).default(
        philox_state, size, dtype, device, shard, check, _get_thread_count(state), *inputs
    )
    return _store_result(out, samples)


def compute_probabilities(
    dtype: DTypeLike,
    out: torch.Tensor | None,
    cuda_stream: CudaStreamLike,
    check: bool,
    *values: object,
) -> torch.Tensor:
    logits, *settings, log = values
    if not isinstance(logits, torch.Tensor) or not logits.ndim:
        reject_call("in a traced call, logits must be a tensor with at least one axis")
    _validate_stream(cuda_stream)
    name, inputs = "compute_token_probabilities", []
    _validate_derivatives(name, "logits", logits, out)
    for setting_name, value in zip(SETTING_NAMES, settings):  # noqa: B905
        tensor, number = split_operand(value, setting_name, logits.device)
        if tensor is not None:
            _validate_derivatives(name, setting_name, tensor, out)
        inputs += [tensor, number]
    if dtype is None and out is not None:
        dtype = out.dtype
    if dtype is None:
        is_narrow = logits.is_floating_point() and logits.dtype != torch.float64
        dtype = torch.float32 if is_narrow else torch.float64
    dtype = convert_dtype(name, dtype, "float64")
    result = torch.ops.isorand.compute_token_probabilities.default(
        dtype, check, log, logits, *inputs
    )
    if out is not None:
        _validate_destination(out, "out")
        if out.dtype != dtype or out.shape != result.shape:
            reject_call("out must have the dtype and the shape of the result", ValueError)
    return _store_result(out, result)


def _classify_argument(
    value: object, name: str, device: torch.device
) -> tuple[str, Any, tuple[Any, ...]]:
    """Return the operator's source of a sampler's argument, its value, and its `ArgumentType`."""
    if value is None or isinstance(value, (bool, str)):
        return OPTION, None, (None, None, value)
    tensor, number = split_operand(value, name, device)
    if isinstance(number, torch.SymFloat):
        tensor = torch.ones((), dtype=torch.float64, device="cpu") * number  # type: ignore[operator]
    if tensor is None:
        if isinstance(number, INTEGER_TYPES):
            return INTEGER, number, ("int64", None, None)
        return REAL, number, ("float64", None, None)
    _validate_derivatives("draw_samples", name, tensor, None)
    is_number = tensor.ndim == 0 and tensor.device.type == "cpu"
    return TENSOR, tensor.detach(), (tensor.dtype, None if is_number else tensor.ndim, None)


def draw_user_samples(
    sampler: Sampler,
    state: GeneratorState | TracedStream,
    size: Size,
    dtype: DTypeLike,
    out: torch.Tensor | None,
    shard: Index,
    cuda_stream: CudaStreamLike,
    check: bool,
    *values: object,
) -> torch.Tensor:
    """Run the call `sampler.dispatch(state, ...)`."""
    device, names = _select_device(state, out), sampler.signature.names
    _validate_stream(cuda_stream)
    arguments = [_classify_argument(x, name, device) for x, name in zip(values, names)]  # noqa: B905
    types = tuple([argument_type for _, _, argument_type in arguments])
    if dtype is None and out is not None:
        dtype = out.dtype
    call = _read_revision(sampler), types, dtype, state.settings.dtype
    if is_dynamo_compiling() and (error := find_tracing_error(*call)):
        reject_call(error)
    text, dtype_name, result_shape, table_names = trace_program(*call)
    dtype = getattr(torch, dtype_name)
    shapes = [
        value.shape
        for (source, value, _), name in zip(arguments, names)  # noqa: B905
        if source == TENSOR and name not in table_names
    ]
    core_shape = list(result_shape)
    size, shard, row_size = _resolve_geometry(state, size, dtype, out, shard, shapes, core_shape)
    philox_state = reserve_offsets(state, count_positions("draw_samples", {}, row_size))
    options = philox_state, size, dtype, device, shard, check, _get_thread_count(state)
    sources = "".join([source for source, _, _ in arguments])
    lists = [[x for source, x, _ in arguments if source == key] for key in (TENSOR, INTEGER, REAL)]
    return _store_result(
        out, torch.ops.isorand.draw_samples.default(*options, text, sources, *lists)
    )


def _read_revision(sampler: Sampler) -> str:
    return super(Sampler, sampler).__getattribute__("revision")


def dispatch_sampler(
    sampler: object, common: Any, arguments: tuple[object, ...], keywords: dict[str, object]
) -> torch.Tensor:
    if not isinstance(sampler, Sampler):
        reject_call("sampler must be decorated with isorand.define_sampler", TypeError)
    _read_revision(sampler)  # this also updates `signature`
    return draw_user_samples(
        sampler, *common, *sampler.signature.bind_values(*arguments, **keywords)
    )


def create_traced_dispatcher(name: str) -> Callable[..., Any]:
    def dispatch_traced_call(*arguments: object) -> Any:
        return dispatch_call(name, *arguments)

    return dispatch_traced_call


def dispatch_call(name: str, *arguments: Any) -> torch.Tensor:
    """Run the call `dispatchers.<name>(*arguments)`."""
    if name not in ("choice", "permutation", "shuffle"):
        return draw_samples(name, *arguments)
    if name == "shuffle" or arguments[-1] is not None:  # the callback moves items of the host's
        reject_call(_NOT_A_TENSOR_DRAW)
    if name == "permutation":
        return draw_samples(name, *arguments[:-2])
    *common, a, item_count, replace, p, _, _ = arguments
    return draw_samples(name, *common, item_count if a is None else a, replace, p)


def _is_item_count(value: object) -> bool:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return bool(value.ndim == 0)
    return not isinstance(value, SEQUENCE_TYPES)


def _convert_items(
    state: GeneratorState | TracedStream,
    items: object,
    name: str,
    dtype: DTypeLike = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    if dtype is not None or out is not None:
        reject_call("dtype and out are for drawing indices, not items", TypeError)
    is_sequence = isinstance(items, SEQUENCE_TYPES)
    return convert_to_tensor(items, name, _select_device(state, None if is_sequence else items))


def _normalize_axis(axis: object, ndim: int) -> int:
    if not (isinstance(axis, int) and -ndim <= axis < ndim):
        reject_call("axis is out of bounds for the items", np.exceptions.AxisError)
    return operator.index(axis) % ndim


def _draw_orders(
    state: GeneratorState | TracedStream,
    line_shape: list[int] | None,
    count: int,
    device: torch.device,
    cuda_stream: CudaStreamLike,
) -> torch.Tensor:
    return draw_samples(
        "permutation", state, line_shape, None, None, None, cuda_stream, True, count, device=device
    )


def choose_items(
    state: GeneratorState | TracedStream,
    a: Any,
    size: Size,
    replace: bool,
    p: object,
    axis: Any,
    dtype: DTypeLike,
    out: torch.Tensor | None,
    shard: Index,
    cuda_stream: CudaStreamLike,
    check: bool,
) -> torch.Tensor:
    common = state, size, dtype, out, shard, cuda_stream, check
    if _is_item_count(a):
        return draw_samples("choice", *common, a, replace, p)
    if isinstance(a, range):
        items, item_count, device = None, len(a), _select_device(state, None)
        _convert_items(state, (), "a", dtype, out)
        _normalize_axis(axis, 1)
    else:
        items = _convert_items(state, a, "a", dtype, out)
        axis = _normalize_axis(axis, items.ndim)
        item_count, device = items.shape[axis], items.device
    indices = draw_samples("choice", *common, item_count, replace, p, device=device)
    if p is not None and not check:
        indices = indices % item_count  # invalid weights give -1
    if items is None:
        return indices * a.step + a.start
    return ADAPTER.take_elements(items, indices, axis, False)


def permute_items(
    state: GeneratorState | TracedStream,
    x: object,
    axis: object,
    dtype: DTypeLike,
    out: torch.Tensor | None,
    cuda_stream: CudaStreamLike,
) -> torch.Tensor:
    if _is_item_count(x):
        return draw_samples("permutation", state, None, dtype, out, None, cuda_stream, True, x)
    items = _convert_items(state, x, "x", dtype, out)
    axis = _normalize_axis(axis, items.ndim)
    order = _draw_orders(state, None, items.shape[axis], items.device, cuda_stream)
    return ADAPTER.take_elements(items, order, axis, False)


def shuffle_items(
    state: GeneratorState | TracedStream, x: object, axis: object, cuda_stream: CudaStreamLike
) -> None:
    if not isinstance(x, torch.Tensor):
        reject_call("only a tensor can be shuffled in a traced function")
    if get_batch_shape(state) or not x.ndim:
        reject_call("shuffle needs one stream, and items with an axis", ValueError)
    _validate_destination(x, "x")
    _store_result(x, permute_items(state, x, axis, None, None, cuda_stream))


def permute_lines(
    state: GeneratorState | TracedStream,
    x: object,
    axis: object,
    out: torch.Tensor | None,
    cuda_stream: CudaStreamLike,
) -> torch.Tensor:
    items = _convert_items(state, x, "x")
    if out is not None:
        if _select_device(state, out) != items.device or out.shape != items.shape:
            reject_call("out must have the library, device and shape of x", ValueError)
        if out.dtype != items.dtype:
            reject_call("in a traced draw, out must have the dtype of x", TypeError)
        _validate_destination(out, "out")
    batch_ndim = len(get_batch_shape(state))
    lines, line_axis = items.reshape(-1), 0
    if axis is not None:
        lines, line_axis = items, _normalize_axis(axis, items.ndim)
    if line_axis < batch_ndim:
        reject_call("permuted needs an axis after those of the streams", ValueError)
    line_shape = [*lines.shape[:line_axis], *lines.shape[line_axis + 1 :]]
    orders = _draw_orders(state, line_shape, lines.shape[line_axis], items.device, cuda_stream)
    permuted = ADAPTER.take_elements(lines, orders, line_axis, True)
    return _store_result(out, permuted.reshape(items.shape))
