"""Custom kernels, which define their own loops, and the entry point that traces any kernel."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import NamedTuple

from isorand._core.dsl import U64, Value, emit_range_loop, minimum
from isorand._core.dsl.memory import load_value
from isorand._core.engines.block_engine import use_engine
from isorand._core.engines.registry import DEFAULT_ENGINE, ENGINES
from isorand._core.kernels.argument_block import (
    ArgumentReader,
    ElementwiseKernelSpec,
    Header,
    PhiloxState,
)
from isorand._core.kernels.elementwise import ElementwiseKernel
from isorand._core.kernels.error_reporting import report_error
from isorand._core.kernels.sampler import SamplerKernel
from isorand._core.kernels.scalar_elementwise import compute_one_element
from isorand._core.kernels.target import KernelTarget
from isorand._core.programs.distribution import ProgramDistribution


class KernelContext(NamedTuple):
    """The first argument of a custom kernel's body.

    The first word after the header must be the address of an output.
    """

    target: KernelTarget
    header: Header
    reader: ArgumentReader
    worker_id: Value

    @property
    def start(self) -> Value:
        """The first work item of this worker. Each kernel defines what a work item is."""
        return self.worker_id * self.header.items_per_worker  # type: ignore[no-any-return]

    @property
    def stop(self) -> Value:
        """The exclusive end of this worker's work items."""
        return minimum(self.start + self.header.items_per_worker, self.header.work_item_count)

    def iterate_items(self, lane_count: int) -> AbstractContextManager[Value]:
        """Emit a loop over the worker's items, `lane_count` per thread and iteration."""
        thread_offset = self.target.get_thread_id().convert_to(U64) * lane_count
        return emit_range_loop(
            self.start + thread_offset, self.stop, self.target.thread_count * lane_count
        )

    def report_error(self, is_invalid: Value, index: Value) -> None:
        """Report the lowest `index` among the lanes where `is_invalid` is set."""
        report_error(self.target, self.header, is_invalid, index)


class CustomKernelSpec(NamedTuple):
    """The kernel that `body(context, *options)` emits.

    The launch chooses `items_per_worker`; 0 lets the target choose.
    """

    body: Callable[..., None]
    options: tuple[Hashable, ...] = ()
    # If False, the kernel reads no `PhiloxState`, so a CUDA graph may capture it as it is.
    is_random: bool = True
    engine: str = DEFAULT_ENGINE  # `PlanBuilder.add_launch` sets it

    def __repr__(self) -> str:
        return repr([_get_stable_name(part) for part in (self.body, *self.options)])


def _get_stable_name(value: object) -> object:
    """Replace a function by its qualified name, which is the same in every process."""
    return f"{value.__module__}.{value.__qualname__}" if isinstance(value, FunctionType) else value


class IndirectStateKernel(NamedTuple):
    """A kernel that loads its `PhiloxState` from memory, so that CUDA graph replays can differ.

    The launch passes the state's address in `Header.key`. `Header.position` is relative to the
    position in that state.
    """

    spec: ElementwiseKernelSpec | CustomKernelSpec
    has_separate_key: bool = False  # whether the key and c3 are at the address in `Header.c3`
    indirect_words: tuple[int, ...] = ()  # the indices of words that hold their values' addresses


KernelSpec = ElementwiseKernelSpec | CustomKernelSpec | IndirectStateKernel


def trace_kernel(
    spec: KernelSpec, target: KernelTarget, reader: ArgumentReader, worker_id: Value
) -> None:
    """Emit the code of the kernel that `spec` describes, for the worker `worker_id`."""
    header = reader.read_fields(Header)
    if isinstance(spec, IndirectStateKernel):
        key_address = header.c3 if spec.has_separate_key else header.key
        addresses = PhiloxState(key_address, key_address + 8, header.key + 16)
        key, c3, base_position = (load_value(x, U64, align=8) for x in addresses)
        reader.indirect_words = spec.indirect_words
        header = header._replace(key=key, c3=c3, position=base_position + header.position)
        spec = spec.spec
    with use_engine(ENGINES[spec.engine]):
        if isinstance(spec, CustomKernelSpec):
            spec.body(KernelContext(target, header, reader, worker_id), *spec.options)
        elif spec.is_scalar:
            compute_one_element(spec, target, header, reader, worker_id)
        elif isinstance(spec.distribution, ProgramDistribution):
            SamplerKernel(spec, target, header, reader, worker_id).emit_kernel()
        else:
            ElementwiseKernel(spec, target, header, reader, worker_id).emit_kernel()
