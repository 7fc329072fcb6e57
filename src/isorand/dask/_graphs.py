"""A draw as one layer of a Dask graph, in which each task generates a shard."""

import itertools
from collections.abc import Mapping
from importlib import import_module
from math import prod
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.layers import ArraySliceDep

from isorand import Generator
from isorand._core.arrays.numpy_adapter import to_numpy_dtype
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.dispatcher import run_operation
from isorand._core.dispatch.keys import encode_state
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.engines.counter_layout import PhiloxStream
from isorand._core.operations.operation import Operation
from isorand._core.operations.sampler import SamplerOperation
from isorand._core.operations.shapes import resolve_output_shape
from isorand._core.platform import default_float_mode
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.launch_plan import Shape
from isorand._core.runtime.settings import Settings
from isorand._core.validation import validate_integer
from isorand.dask._operands import Operand, create_operand
from isorand.typing import Chunks, Index, Size

_Operands = Mapping[str, Operand]


class TaskSpec(NamedTuple):
    """What all tasks of a draw share. Each also receives its slices and its operands' blocks."""

    state: dict[str, Any]
    xp: str
    default_dtype: str
    engine: str
    method_name: str
    global_shape: Shape
    options: dict[str, Any]  # every argument that is not an array
    operand_names: tuple[str, ...]
    sampler_operation: SamplerOperation | None  # a sampler's trace, so workers need no user code

    def _draw_samples(self, rng: Generator, arguments: dict[str, Any], shard: Index) -> Any:
        if self.sampler_operation is None:
            return getattr(rng, self.method_name)(**arguments, size=self.global_shape, shard=shard)
        common = CommonArguments(
            rng._state, self.global_shape, None, None, shard, None, arguments["check"]
        )
        values = self.sampler_operation.bind_arguments(arguments)
        return run_operation(self.sampler_operation, None, *common, *values)

    def draw_shard(self, slices: tuple[slice, ...], *blocks: Any) -> Any:
        xp, shard = import_module(self.xp), slices[: len(self.global_shape)]
        # Dask runs tasks in parallel, so each uses one thread.
        rng = Generator(0, xp=xp, dtype=self.default_dtype, threads=1, engine=self.engine)
        rng.state = self.state
        blocks = tuple(xp.asanyarray(block) if block.ndim else block for block in blocks)
        arguments = self.options | dict(zip(self.operand_names, blocks, strict=True))
        try:
            return self._draw_samples(rng, arguments, shard)
        except (ValueError, IndexError, RuntimeError) as error:
            error.add_note(f"Indices are relative to the chunk at {tuple(x.start for x in shard)}.")
            raise


class _SampleSpec(NamedTuple):
    dtype: np.dtype[Any]
    core_shape: Shape
    position_count: int


def _resolve_global_shape(size: Size, key_shape: Shape, operands: _Operands) -> Shape:
    batch_shapes = {name: operand.batch_shape for name, operand in operands.items()}
    global_shape, _ = resolve_output_shape(size, None, None, key_shape, batch_shapes, "batch shape")
    if prod(global_shape) >= 2**63:
        raise ValueError(f"size {global_shape} is too large for a Dask array")
    return global_shape


def _infer_sample(
    operation: Operation,
    settings: Settings,
    sample_count: int,
    options: Mapping[str, Any],
    operands: _Operands,
) -> _SampleSpec:
    """Validate the call for an empty shard, which reads no array element and launches no kernel."""
    arguments = {**options, **{name: x.create_placeholder() for name, x in operands.items()}}
    dtype = arguments.get("dtype")
    population = arguments["a"] if operation.name == "choice" and "a" in operands else None
    if population is not None:
        if dtype is not None:
            raise TypeError("dtype is for drawing indices; items keep their array's dtype")
        arguments["a"] = len(population)
    common = CommonArguments(
        GeneratorState(settings),
        sample_count,
        dtype,
        None,
        slice(0),
        None,
        arguments.get("check", True),
    )
    with default_float_mode():
        output = NormalizedCall(operation, common, operation.bind_arguments(arguments)).output
    if population is not None:
        return _SampleSpec(population.dtype, population.shape[1:], output.positions_per_sample)
    return _SampleSpec(to_numpy_dtype(output.dtype), output.core_shape, output.positions_per_sample)


def _resolve_chunks(
    chunks: Chunks, global_shape: Shape, sample: _SampleSpec, operands: _Operands
) -> Any:
    """Return the chunks of the sample axes, and then of the core axes."""
    ndim, core_shape = len(global_shape), sample.core_shape
    if isinstance(chunks, str) and chunks == "auto":
        arrays = (x.array for x in operands.values() if x.is_lazy and x.batch_shape == global_shape)
        chunks = next((array.chunks[:ndim] for array in arrays), chunks)
    if isinstance(chunks, tuple | list) and len(chunks) == ndim:
        chunks = (*chunks, *core_shape)
    elif not isinstance(chunks, tuple | list | dict | str | None):
        chunks = validate_integer(chunks, "chunks", -1)
    if not isinstance(chunks, tuple | list | dict):
        chunks = (*[chunks] * ndim, *core_shape)
    try:
        return normalize_chunks(chunks, (*global_shape, *core_shape), dtype=sample.dtype)
    except ZeroDivisionError:
        message = f"chunks of length 0 cannot fill size {global_shape}; got {chunks}"
        raise ValueError(message) from None


def _build_layer(task: TaskSpec, chunks: Any, sample: _SampleSpec, operands: _Operands) -> Any:
    """A task generates whole samples, so only the final rechunk can split the core axes."""
    output_axes, ndim = tuple(range(len(chunks))), len(task.global_shape)
    task_chunks = (*chunks[:ndim], *((length,) for length in sample.core_shape))
    # Dask expands an `ArraySliceDep` only for the tasks that it runs.
    inputs = [ArraySliceDep(task_chunks), output_axes]
    unused_axes = itertools.count(len(output_axes))
    for operand in operands.values():
        batch_axes = output_axes[ndim - len(operand.batch_shape) : ndim]
        core_axes = itertools.islice(unused_axes, operand.core_ndim)
        inputs += [operand.align_chunks(task_chunks[:ndim]), (*batch_axes, *core_axes)]
    result = da.blockwise(
        task.draw_shard,
        output_axes,
        *inputs,
        token=task.method_name,  # with a fixed `name`, the query planner would not lower `inputs`
        adjust_chunks=dict(enumerate(task_chunks)),
        align_arrays=False,
        concatenate=True,
        meta=import_module(task.xp).empty((0,) * len(task_chunks), sample.dtype),
    )
    return result.rechunk(chunks)


def create_lazy_array(
    state: GeneratorState,
    xp: str,
    operation: Operation,
    /,
    size: Size,
    chunks: Chunks,
    **arguments: Any,
) -> da.Array:
    """Reserve the draw's positions from `state`, and return its Dask array.

    `arguments` are the method's other arguments, including those that have their default values.
    """
    method_name = operation.name
    axis = arguments.pop("axis") if method_name == "choice" else 0
    converted = {name: create_operand(operation, name, x, axis) for name, x in arguments.items()}
    operands = {name: operand for name, operand in converted.items() if operand}
    options = {name: value for name, value in arguments.items() if name not in operands}
    global_shape = _resolve_global_shape(size, state.batch_shape, operands)
    sample_count = prod(global_shape[len(state.batch_shape) :])  # for each key
    sample = _infer_sample(operation, state.settings, sample_count, options, operands)
    chunks = _resolve_chunks(chunks, global_shape, sample, operands)
    with state.reserve_offsets(sample_count * sample.position_count) as start:
        assert not isinstance(start, int)  # only a draw into GPU memory gets an address
        keys = state.batched_keys or PhiloxStream(start.key, start.c3)
        task = TaskSpec(
            encode_state(keys, start.position, 0, state.settings.engine),
            xp,
            state.settings.dtype,
            state.settings.engine,
            method_name,
            global_shape,
            options,
            tuple(operands),
            operation if isinstance(operation, SamplerOperation) else None,
        )
        result = _build_layer(task, chunks, sample, operands)
        if (
            method_name == "choice"
            and "a" in operands
            and (axis := axis % operands["a"].array.ndim)
        ):
            sample_axes = range(len(global_shape))
            item_axes = range(len(global_shape), result.ndim)
            result = result.transpose((*item_axes[:axis], *sample_axes, *item_axes[axis:]))
        return result
