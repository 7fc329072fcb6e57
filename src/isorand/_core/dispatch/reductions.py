"""Running reductions: a short one as one call of its dispatcher, and a long one as several.

Each call of a long reduction takes an aligned power-of-two range of strips, whose size adapts to
the measured time. That bounds the workspace and the delay of Ctrl-C, and changes no result.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple, TypeVar

from isorand._core.arrays.device_array import DeviceArray
from isorand._core.arrays.placement import ArrayPlacement, get_array_placement, get_placement
from isorand._core.arrays.transfers import bind_stream
from isorand._core.arrays.view import CPU
from isorand._core.backends.cuda import driver
from isorand._core.dispatch import interception
from isorand._core.dispatch.bins import Bins
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.dispatcher import bind_parameters, create_dispatcher, run_operation
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dispatch.samplers import Sampler
from isorand._core.dispatch.sequences import load_dispatcher
from isorand._core.dtypes import resolve_dtype
from isorand._core.engines.counter_layout import PhiloxStream
from isorand._core.frontend.dependencies import Guard
from isorand._core.operations.operation import Parameter, Role
from isorand._core.operations.reductions import (
    COMMON_PARAMETERS,
    GPU_GROUP_COUNT,
    MAX_ELEMENT_COUNT,
    MergeMomentsOperation,
    MomentsOperation,
    ReductionOperation,
    SampleHistogramOperation,
    round_down_to_power_of_two,
)
from isorand._core.operations.sampler import SamplerOperation
from isorand._core.platform import default_float_mode
from isorand._core.runtime.generator_state import GeneratorState, Keys
from isorand._core.runtime.settings import Settings
from isorand._core.validation import validate_integer
from isorand.errors import CaptureError
from isorand.typing import DTypeLike, IntegerLike

# The samples for each CPU thread in a long reduction's first call, by `Program.has_variable_cost`.
_INITIAL_CPU_SAMPLE_COUNTS = {False: 2**21, True: 2**15}
_MAX_LEAF_GROUP_COUNT = 2**19  # work items times results in one call; it bounds the workspace
_MAX_GROWING_CALL_SECONDS = 0.05  # after a longer call, the next is no larger
_PROGRESS_DELAY_SECONDS = 1.0
_ResultT = TypeVar("_ResultT")


class ReductionCall(NamedTuple):
    """The arguments of a reduction, without its generator."""

    sampler: SamplerOperation
    values: Sequence[object]  # of the sampler's parameters
    sample_count: int
    check: bool
    bins: Bins | None = None  # None for moments

    @classmethod
    def from_values(
        cls,
        state: GeneratorState,
        sampler: Sampler,
        values: Sequence[object],
        sample_count: IntegerLike,
        dtype: object,
        check: bool,
    ) -> tuple["ReductionCall", Guard | None]:
        """Trace `sampler` if necessary. Also return the guard under which the trace stays valid."""
        count = validate_integer(sample_count, "sample_count", 1, MAX_ELEMENT_COUNT - 1)
        dtype = None if dtype is None else resolve_dtype(dtype)
        float_dtype = state.settings.get_float_dtype()
        operation, guard = sampler.resolve_operation(values, dtype, float_dtype)
        # JAX's default dtype can change between two calls of one signature.
        return cls(operation, values, count, check), None if state.settings.uses_jax else guard

    def load_dispatcher(self) -> tuple[ReductionOperation, Callable[..., Any]]:
        return _load_reduction(self.sampler, self.bins is not None)

    def bind_arguments(
        self,
        state: GeneratorState,
        strips: range | None = None,
        callback: Callable[[Any], Any] | None = None,
    ) -> tuple[Any, ...]:
        """Return the dispatcher's arguments: for the final result, or that of `strips` alone."""
        placement = select_placement(*state.settings[:2])
        first_strip, strip_count = (0, None) if strips is None else (strips.start, len(strips))
        options: tuple[object, ...] = self.sample_count, strip_count
        table: tuple[Any, ...] = ()
        if self.bins:
            options, table = options + self.bins.options, (self.bins.get_table(placement),)
        common = state, None, None, None, None, None, self.check
        return *common, *self.values, options, first_strip, placement, callback, *table

    def count_strips(self, state: GeneratorState) -> "StripCounts":
        """Validate the call, without reading an array element or launching a kernel."""
        return StripCounts.from_arguments(self.load_dispatcher()[0], self.bind_arguments(state))


@lru_cache(maxsize=64)
def select_placement(xp: str, device: int) -> ArrayPlacement:
    """JAX may lack 64-bit types, so its generators reduce into NumPy's or isorand's arrays."""
    placement = get_placement(xp, device)
    return placement if placement.adapter.has_raw_memory else get_placement("numpy", device)


class StripCounts(NamedTuple):
    """The size of a reduction, and of the calls into which it may be divided, in strips."""

    total: int
    initial: int
    maximum: int
    samples_per_strip: int  # of all streams and columns
    offset_increment: int
    is_capturing: bool

    @classmethod
    def from_arguments(
        cls, operation: ReductionOperation, arguments: Sequence[object]
    ) -> "StripCounts":
        common = CommonArguments._make(arguments[: len(CommonArguments._fields)])
        with default_float_mode():
            call = NormalizedCall(operation, common, arguments[len(common) :])
        common.state.validate_increment(call.offset_increment)
        partition, program = (
            operation.partition_draw(call.spec.arguments),
            operation.sampler.program,
        )
        groups_per_strip = max(prod(call.spec.batch_shape), 1) * partition.groups_per_row
        on_gpu, initial_group_count = call.spec.device != CPU, GPU_GROUP_COUNT
        if not on_gpu:
            thread_count = common.state.settings.thread_count
            sample_count = _INITIAL_CPU_SAMPLE_COUNTS[program.has_variable_cost] * thread_count
            initial_group_count = sample_count // partition.samples_per_group
        max_group_count = _MAX_LEAF_GROUP_COUNT // program.result_count
        initial, maximum = (
            round_down_to_power_of_two(min(count, max_group_count) // groups_per_strip)
            for count in (initial_group_count, max_group_count)
        )
        return cls(
            partition.strip_count if all(call.output.shape) else 1,
            initial,
            maximum,
            groups_per_strip * partition.samples_per_group,
            call.offset_increment,
            on_gpu and driver.is_capturing(call.context.cuda_stream),
        )

    @property
    def is_short(self) -> bool:
        """A power-of-two `sample_count` has one more strip, for an offset inside a group."""
        return self.total <= 2 * self.initial + 1


class _LongReduction(NamedTuple):
    """What a dispatcher returns in place of a result, if one call would take too long."""

    counts: StripCounts


def _handle_call(
    operation: ReductionOperation, signature: bytes | None, *arguments: Any, guard: Guard = ()
) -> Any:
    """Only a short call enters the plan cache, so native code never runs a long one."""
    _, strip_count, *_ = arguments[len(CommonArguments._fields) + len(operation.sampler.parameters)]
    if strip_count is None:
        counts = StripCounts.from_arguments(operation, arguments)
        if not counts.is_short:
            return _LongReduction(counts)
    return run_operation(operation, signature, *arguments, guard=guard)


@lru_cache(maxsize=256)
def _load_reduction(
    sampler: SamplerOperation, is_histogram: bool
) -> tuple[ReductionOperation, Callable[..., Any]]:
    operation = SampleHistogramOperation(sampler) if is_histogram else MomentsOperation(sampler)
    return operation, create_dispatcher(operation, partial(_handle_call, operation))


def convert_output(array: Any) -> Any:
    """Copy a `DeviceArray`, which supports no indexing or arithmetic, to NumPy."""
    return array.to_numpy() if type(array) is DeviceArray else array


def merge_results(is_histogram: bool, first: Any, second: Any, is_final: bool) -> Any:
    """Merge the partial results of two ranges of strips that are siblings in the binary tree."""
    if is_histogram:
        return first + second
    _, dispatch = load_dispatcher(MergeMomentsOperation)
    common = GeneratorState(Settings("numpy", CPU, "float64", 1)), *[None] * 5, False
    return dispatch(*common, first, second, is_final, get_array_placement(first))


def _wait_for_array(array: Any) -> None:
    adapter, device = get_array_placement(array)
    if device != CPU:
        view = adapter.create_view(array, "out", None)
        bind_stream(view, adapter.get_current_stream(device)).synchronize()


def reduce_strips(
    call: ReductionCall,
    create_state: Callable[[], GeneratorState],
    counts: StripCounts,
    strips: range,
    report_progress: Callable[[int], object] | None = None,
) -> Any:
    """Return the result of `strips`, a node of the binary tree. It is final if they are all.

    `create_state` returns a new state at the draw's first position.
    """
    _, dispatch = call.load_dispatcher()
    merge, is_final = partial(merge_results, call.bins is not None), len(strips) == counts.total
    if is_final and counts.is_short:
        return convert_output(dispatch(*call.bind_arguments(create_state())))
    nodes: list[tuple[int, Any]] = []  # the strip count and the result of each unmerged subtree
    completed_count, size = 0, counts.initial
    while call_strips := strips[completed_count : completed_count + size]:
        while len(nodes) > 1 and nodes[-2][0] == nodes[-1][0]:
            (node_size, first), (_, second) = nodes[-2:]
            nodes[-2:] = [(2 * node_size, merge(first, second, False))]
        start_time = time.perf_counter()
        result = convert_output(dispatch(*call.bind_arguments(create_state(), call_strips)))
        _wait_for_array(result)
        is_fast = time.perf_counter() - start_time < _MAX_GROWING_CALL_SECONDS
        nodes.append((size, result))
        completed_count += size
        if is_fast and size < counts.maximum and completed_count % (2 * size) == 0:
            size *= 2
        if report_progress:
            report_progress(len(call_strips) * counts.samples_per_strip)
    _, result = nodes.pop()
    while nodes:
        result = merge(nodes.pop()[1], result, is_final and not nodes)
    return result


@contextmanager
def _show_progress(sample_count: int) -> Iterator[Callable[[int], object] | None]:
    """Yield a function that advances a progress bar, or None if stderr is not a terminal."""
    is_terminal = getattr(sys.stderr, "isatty", None)
    if getattr(sys.stderr, "closed", False) or not (is_terminal and is_terminal()):
        yield None
        return
    from tqdm import tqdm  # it would add a third to isorand's import time

    options = {"unit": " samples", "unit_scale": True, "leave": False}
    with tqdm(total=sample_count, delay=_PROGRESS_DELAY_SECONDS, **options) as progress_bar:
        yield progress_bar.update


@contextmanager
def reserve_draw(state: GeneratorState, counts: StripCounts) -> Iterator[tuple[Keys, int]]:
    """Yield a reduction's keys and first position, and restore the offset if the block raises."""
    with state.reserve_offsets(counts.offset_increment) as start:
        assert not isinstance(start, int)  # only a draw into GPU memory gets an address
        yield state.batched_keys or PhiloxStream(start.key, start.c3), start.position


def _complete_call(
    call: ReductionCall, state: GeneratorState, create_result: Callable[[Any], Any], result: object
) -> Any:
    """Return the dispatcher's `result`, or run the reduction if that is a `_LongReduction`."""
    if type(result) is not _LongReduction:
        return result
    counts = result.counts
    if counts.is_capturing:
        raise CaptureError(
            f"a reduction with sample_count={call.sample_count} takes several launches, between "
            "which the host waits, so it cannot be captured in a CUDA graph"
        )
    with (
        reserve_draw(state, counts) as (keys, position),
        _show_progress(counts.total * counts.samples_per_strip) as report_progress,
    ):
        create_state = partial(GeneratorState, state.settings, keys, position)
        return create_result(
            reduce_strips(call, create_state, counts, range(counts.total), report_progress)
        )


def _find_jax_module(state: GeneratorState, values: Sequence[object]) -> Any:
    """Return the module that runs the reduction if JAX is tracing it, and otherwise None."""
    module = interception.jax_module_loader("reductions") if state.settings.uses_jax else None
    return module if module and module.is_traced(state, values) else None


def run_reduction(
    call: ReductionCall, state: GeneratorState, create_result: Callable[[Any], _ResultT]
) -> _ResultT:
    """Return `create_result(output)`. The offset is unchanged if anything raises."""
    if jax_module := _find_jax_module(state, call.values):
        return jax_module.run_reduction(call, state, create_result)  # type: ignore[no-any-return]
    _, dispatch = call.load_dispatcher()
    result = dispatch(*call.bind_arguments(state, None, create_result))
    return _complete_call(call, state, create_result, result)  # type: ignore[no-any-return]


def _handle_moments_call(sampler: Sampler, signature: bytes | None, *arguments: Any) -> Any:
    common = CommonArguments._make(arguments[: len(CommonArguments._fields)])
    *values, (sample_count, _), _, _, create_result = arguments[len(common) :]
    state = common.state
    call, guard = ReductionCall.from_values(
        state, sampler, values, sample_count, common.dtype, common.check
    )
    result = _handle_call(
        call.load_dispatcher()[0],
        None if guard is None else signature,
        *common,
        *call.bind_arguments(state, None, create_result)[len(common) :],
        guard=guard or (),
    )
    return _complete_call(call, state, create_result, result)


def run_moments(
    state: GeneratorState,
    sampler: Sampler,
    values: tuple[object, ...],
    sample_count: IntegerLike,
    dtype: DTypeLike,
    check: bool,
    create_result: Callable[[Any], _ResultT],
) -> _ResultT:
    """`run_reduction` without bins, in which native code checks that the trace is still valid."""
    xp, device, _, _, _ = state.settings
    if xp != "numpy" and _find_jax_module(state, values):
        call, _ = ReductionCall.from_values(state, sampler, values, sample_count, dtype, check)
        return run_reduction(call, state, create_result)
    if (dispatch := sampler.moments_dispatchers.get(len(values))) is None:
        parameters = [Parameter(Role.DYNAMIC)] * len(values) + [*COMMON_PARAMETERS.values()]
        dispatch = bind_parameters(parameters, False, partial(_handle_moments_call, sampler))
        sampler.moments_dispatchers[len(values)] = dispatch
    common = state, None, dtype, None, None, None, check
    own_arguments = (sample_count, None), 0, select_placement(xp, device), create_result
    return dispatch(*common, *values, *own_arguments)  # type: ignore[no-any-return]
