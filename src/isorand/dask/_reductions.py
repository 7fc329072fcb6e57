"""A reduction as a Dask graph: a task for each range of strips, and a binary tree of merges.

That tree is the top of the one that an eager reduction follows, so the results have the same bits.
"""

import copy
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from math import isnan
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.delayed import Delayed, delayed
from dask.highlevelgraph import HighLevelGraph

from isorand._core.dispatch.bins import Bins, resolve_bins
from isorand._core.dispatch.keys import decode_state, encode_state
from isorand._core.dispatch.reductions import (
    ReductionCall,
    StripCounts,
    merge_results,
    reduce_strips,
    reserve_draw,
)
from isorand._core.dispatch.samplers import Sampler, require_sampler
from isorand._core.operations.reductions import round_up_to_power_of_two
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.settings import Settings
from isorand._core.validation import validate_integer
from isorand._reduction_results import (
    Histogram,
    Moments,
    create_histogram,
    create_moments,
    report_nonfinite_samples,
)
from isorand.typing import Chunks, DTypeLike, IntegerLike

_MAX_TASK_COUNT, _MAX_AUTOMATIC_TASK_COUNT = 2**16, 2**10
# An automatic task has the work of this many first calls of a long reduction on one CPU thread.
_MIN_AUTOMATIC_CALL_COUNTS = {"numpy": 16, "cupy": 2**10}


@dataclass(frozen=True)
class ReductionTask:
    """What all tasks of a reduction share. Each also receives its strips and the arguments."""

    state: dict[str, Any]
    xp: str
    engine: str
    call: ReductionCall  # without `values`

    def reduce_range(self, strips: range, values: list[object]) -> Any:
        # Dask runs tasks in parallel, so each uses one thread.
        settings = Settings.from_arguments(self.xp, None, "float64", 1, self.engine)
        keys, position, _ = decode_state(self.state, self.engine)
        create_state = partial(GeneratorState, settings, keys, position)
        convert_array = import_module(self.xp).asarray
        values = [convert_array(x) if getattr(x, "ndim", 0) else x for x in values]
        call = self.call._replace(values=values)
        return reduce_strips(call, create_state, call.count_strips(create_state()), strips)


def _create_placeholder(value: object) -> Any:
    """Return a host array in place of a Dask or CuPy array, with its shape and dtype."""
    if not isinstance(value, da.Array) and not hasattr(value, "__cuda_array_interface__"):
        return value
    if any(map(isnan, value.shape)):
        raise ValueError("an argument has chunks of unknown size; call its compute_chunk_sizes")
    if not value.ndim:
        raise TypeError("an argument must be a number or have an axis; got a 0-d lazy or GPU array")
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)


def _capture_value(value: object) -> Any:
    """Return `value` as an argument of `delayed`, which the caller's later changes do not reach."""
    if not isinstance(value, da.Array):
        return copy.deepcopy(value)
    # `delayed` cannot convert the arrays of Dask's query planner.
    merged = value.rechunk(-1)
    return Delayed(next(flatten(merged.__dask_keys__())), dict(merged.__dask_graph__()))


def _select_task_size(chunks: Chunks, counts: StripCounts, sample_count: int, xp: str) -> int:
    """Return the strips for each task: a power of two, so that a task is a node of the tree."""
    if isinstance(chunks, str) and chunks == "auto":
        min_size = counts.initial * _MIN_AUTOMATIC_CALL_COUNTS[xp]
        even_size = round_up_to_power_of_two(-(-counts.total // _MAX_AUTOMATIC_TASK_COUNT))
        return max(min_size, even_size)
    chunk_size = validate_integer(chunks, "chunks", 1)
    size = round_up_to_power_of_two(chunk_size * counts.total // sample_count)
    if counts.total > size * _MAX_TASK_COUNT:
        raise ValueError(
            f"chunks={chunk_size} would divide sample_count={sample_count} into more than "
            f"{_MAX_TASK_COUNT} tasks"
        )
    return size


def _create_result(bins: Bins | None, output: Any) -> Moments | Histogram:
    if bins is None:
        return create_moments(output)
    return report_nonfinite_samples(*create_histogram(bins.edges, output))


def _build_graph(task: ReductionTask, values: Delayed, strips: range, task_size: int) -> Delayed:
    bins = task.call.bins
    name = f"{'histogram' if bins else 'moments'}-{tokenize(task, values.key, task_size)}"
    layer: dict[Any, Any] = {}

    def add_node(node_strips: range) -> Any:
        key = name, node_strips.start, node_strips.stop
        if len(node_strips) <= task_size:
            layer[key] = task.reduce_range, node_strips, values.key
            return key
        left_count = round_up_to_power_of_two(len(node_strips)) // 2
        children = map(add_node, (node_strips[:left_count], node_strips[left_count:]))
        merge = partial(merge_results, bins is not None, is_final=node_strips == strips)
        layer[key] = merge, *children
        return key

    layer[name] = partial(_create_result, bins), add_node(strips)
    return Delayed(name, HighLevelGraph.from_collections(name, layer, [values]))


def create_lazy_reduction(
    state: GeneratorState,
    xp: str,
    sampler: Sampler,
    arguments: tuple[object, ...],
    keywords: dict[str, Any],
    sample_count: IntegerLike,
    dtype: DTypeLike,
    check: bool,
    chunks: Chunks,
    bins_and_range: tuple[Any, Any] | None = None,
) -> Any:
    """Reserve the draw's positions from `state`, and return the `Delayed` of its reduction."""
    require_sampler(sampler)
    values = sampler.bind_arguments(arguments, keywords)
    placeholders = tuple(map(_create_placeholder, values))
    call, _ = ReductionCall.from_values(state, sampler, placeholders, sample_count, dtype, check)
    if bins_and_range:
        call = call._replace(bins=resolve_bins(*bins_and_range, call.sampler.program.dtype))
    counts = call.count_strips(GeneratorState(state.settings._replace(threads=1), state.keys))
    task_size = _select_task_size(chunks, counts, call.sample_count, xp)
    lazy_values = delayed(list(map(_capture_value, values)), pure=True)
    with reserve_draw(state, counts) as (keys, position):
        engine = state.settings.engine
        saved_state = encode_state(keys, position, 0, engine)
        task = ReductionTask(saved_state, xp, engine, call._replace(values=()))
        return _build_graph(task, lazy_values, range(counts.total), task_size)
