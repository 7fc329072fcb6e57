"""`LaunchPlan`: the immutable description of one call's kernel launches."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

from isorand._core.distributions.base import Constraint
from isorand._core.dtypes import DType
from isorand._core.kernels.argument_block import Header
from isorand._core.kernels.tracing import KernelSpec
from isorand._core.runtime.bindings import Reference, Slot, Word

Shape: TypeAlias = tuple[int, ...]
# Raises for the index that a checked kernel reported, given the call's arguments and `out`.
ErrorHandler: TypeAlias = Callable[[Mapping[str, Any], int], None]

# Every distribution's `positions_per_block` divides this, so a launch can depend on the offset only
# through its alignment, `offset % ALIGNMENT_COUNT`.
ALIGNMENT_COUNT = 8
ALL_ALIGNMENTS = (1 << ALIGNMENT_COUNT) - 1
WORKSPACE_ALIGNMENT = 16
_KEY, _C3, _OFFSET, _ERROR_ADDRESS = map(
    Reference, (Slot.KEY, Slot.C3, Slot.OFFSET, Slot.ERROR_ADDRESS)
)


class Shard(NamedTuple):
    """The part of a draw to generate: a range or one index for each axis of the global shape."""

    indices: tuple[range | int, ...]
    shape: Shape


class OutputSpec(NamedTuple):
    """What a call returns, and how many positions it consumes."""

    global_shape: Shape  # of the samples, before sharding
    shard: Shard
    dtype: DType
    core_shape: Shape = ()  # of one sample
    positions_per_sample: int = 1

    @property
    def shape(self) -> Shape:
        return self.shard.shape + self.core_shape

    def compute_offset_increment(self, batch_ndim: int) -> int:
        """The first `batch_ndim` axes index batched keys, and consume no positions."""
        return prod(self.global_shape[batch_ndim:]) * self.positions_per_sample


class KernelLaunch(NamedTuple):
    spec: KernelSpec
    # The argument block: a `Header`, then the kernel's arguments. Each reference is a relocation.
    words: tuple[Word, ...]
    raise_error: ErrorHandler | None = None  # set if the host waits for the kernel's check
    alignment_mask: int = ALL_ALIGNMENTS  # bit i: whether to launch at offset alignment i
    cost_per_item: int = 1  # in elements; decides whether a CPU launch releases the GIL
    # The address of a word. If that is 0, the kernel has no effect, and a CPU may skip it.
    guard_address: Word | None = None
    # Whether a CPU must measure the cost of items to size its chunks. It may compute some twice.
    has_variable_cost: bool = False

    @property
    def header(self) -> Header:
        return Header._make(self.words[: len(Header._fields)])


def create_header(
    work_item_count: Word, items_per_worker: Word = 0, skip: int = 0, is_checked: bool = False
) -> Header:
    """Return the header of a launch whose first position is `skip` past the call's offset."""
    position, error_address = (
        _OFFSET + skip if skip else _OFFSET,
        _ERROR_ADDRESS if is_checked else 0,
    )
    return Header(_KEY, _C3, position, work_item_count, items_per_worker, error_address)


class ScalarCheck(NamedTuple):
    """Constraints on scalars, which the host evaluates before the first launch."""

    constraints: tuple[Constraint, ...]
    dtype: DType
    operands: Mapping[str, float | Reference]  # by the constraints' parameter names


class LaunchPlan(NamedTuple):
    """Holds no pointer, offset or scalar argument: launches refer to those by binding slot."""

    device: int
    launches: Sequence[KernelLaunch]
    output: OutputSpec | None = None  # None if the plan serves every size
    offset_increment: Word = 0
    workspace_size: int = 0
    scalar_check: ScalarCheck | None = None

    @property
    def has_variable_cost(self) -> bool:
        return any(launch.has_variable_cost for launch in self.launches)
