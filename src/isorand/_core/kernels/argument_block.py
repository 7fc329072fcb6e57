"""Kernel specialization keys, and the argument block of 64-bit words that a launch passes.

The argument block of an elementwise kernel holds a `Header`, the output array, each parameter, and
then a `RunLayout` if there are several runs of positions. An array is its address followed by its
`Axis` entries. A real scalar takes one word and an integer scalar two.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dsl import F64, I128, U32, U64, Type, Value
from isorand._core.dsl.memory import load_value
from isorand._core.dtypes import DType
from isorand._core.engines.registry import DEFAULT_ENGINE

NO_ERROR_INDEX = 2**64 - 1
# The maximum lanes per step, and a GPU thread's work items per tile.
RUN_PADDING = 64
# The work item count from which indices need U64. With U32, `divide_index` needs one spare bit, and
# inactive items past the end need a margin.
MIN_WIDE_INDEX_ITEMS = 2**31 - 2**20
MAX_WORD_COUNT = 2**12  # of an argument block
FieldsT = TypeVar("FieldsT", bound=NamedTuple)


class ArrayAccess(NamedTuple):
    """The properties of an array argument that a kernel is specialized for."""

    dtype: DType
    axis_count: int  # 0 means contiguous


class ElementwiseKernelSpec(NamedTuple):
    """Everything that the code of an elementwise kernel depends on."""

    distribution: Distribution
    out: ArrayAccess
    parameters: tuple[ArrayAccess | None, ...]  # None means a scalar
    run_axis_count: int = 0  # 0 means that all positions form one contiguous run
    has_batched_keys: bool = False
    # Whether adjacent groups of work items belong to adjacent runs.
    is_transposed: bool = False
    is_padded: bool = False  # whether each run has a multiple of RUN_PADDING items
    # Whether there are axes and at least MIN_WIDE_INDEX_ITEMS work items.
    needs_wide_index: bool = False
    in_place_index: int | None = None  # of an array parameter whose elements are those of `out`
    is_scalar: bool = False  # whether each CPU worker computes one element, with scalar code
    engine: str = DEFAULT_ENGINE  # `PlanBuilder.add_launch` sets it

    @classmethod
    def create_contiguous_spec(
        cls, distribution: Distribution, dtype: DType, engine: str = DEFAULT_ENGINE
    ) -> "ElementwiseKernelSpec":
        """Return the spec for a contiguous output with scalar parameters."""
        parameters = (None,) * len(distribution.parameters)
        return cls(distribution, ArrayAccess(dtype, 0), parameters, engine=engine)

    @property
    def compute_type(self) -> Type:
        return self.distribution.get_compute_type(self.out.dtype)

    @property
    def uses_guide_table(self) -> bool:
        """Whether the distribution supports a guide table and all parameters are scalars."""
        return self.distribution.describe_discrete is not None and not any(self.parameters)

    @property
    def is_load_heavy(self) -> bool:
        """Whether more than one parameter is an array of 8-byte elements."""
        return sum(x.dtype.itemsize == 8 for x in self.parameters if x) > 1

    @property
    def uses_transposed_indexer(self) -> bool:
        return self.is_transposed and self.is_padded

    @property
    def has_axes(self) -> bool:
        return bool(self.run_axis_count) or any(
            x.axis_count for x in (self.out, *self.parameters) if x
        )

    @property
    def index_type(self) -> Type:
        """The type of element indices. Splitting one among axes costs a third as much in U32."""
        return U32 if self.has_axes and not self.needs_wide_index else U64


class PhiloxState(NamedTuple):
    """The key, counter word 3 and first position of a draw: the first words of its `Header`."""

    key: Any
    c3: Any
    position: Any


class Header(NamedTuple):
    """The first words of every argument block: ints on the host, and Values in a kernel."""

    key: Any
    c3: Any
    position: Any  # position of the first element
    work_item_count: Any  # see indexers.py
    items_per_worker: Any  # 0 lets the target choose
    # Receives the lowest index with an invalid parameter; 0 disables reporting.
    error_address: Any


class RunLayout(NamedTuple):
    """The number of runs of consecutive positions, and their common length.

    In the argument block it is followed by an `Axis` (of the groups in a run or, if
    `is_transposed`, of the runs), then the strided layouts of the runs' positions and keys.
    """

    run_count: Any
    run_length: Any  # elements per run


class Axis(NamedTuple):
    """An array axis, with the constants that divide by its length. Axes go innermost first."""

    length: Any
    magic: Any
    shift: Any
    stride: Any

    @classmethod
    def from_length(cls, length: int, stride: int) -> "Axis":
        # Granlund and Montgomery, PLDI 1994; exact for dividends below 2^63.
        shift = (length - 1).bit_length()
        return cls(length, -(-(1 << (63 + shift)) // length), shift, stride)


def pack_words(words: Iterable[int]) -> bytes:
    """Pack `words` as unsigned 64-bit integers, modulo 2^64."""
    unsigned = [word % 2**64 for word in words]
    return struct.pack(f"{len(unsigned)}Q", *unsigned)


def get_float_bits(number: float) -> int:
    return int.from_bytes(struct.pack("d", number), "little")


def emit_scalar_words(values: Iterable[Value]) -> Iterator[Value]:
    """Yield the U64 words from which `read_scalar` reads the F64 or I128 `values`."""
    for value in values:
        yield from (
            [value.bitcast_to(U64)]
            if value.type == F64
            else [value.convert_to(U64), (value >> 64).convert_to(U64)]
        )


class ArgumentReader:
    """Emits sequential reads of a kernel's argument block."""

    def __init__(self, load_word: Callable[[int], Value]) -> None:
        self._load_word = load_word
        self.word_count = 0
        self.indirect_words: tuple[int, ...] = ()  # as in `IndirectStateKernel`

    def read_word(self) -> Value:
        index, self.word_count = self.word_count, self.word_count + 1
        word = self._load_word(index)
        return load_value(word, U64, align=8) if index in self.indirect_words else word

    def read_fields(self, layout: type[FieldsT]) -> FieldsT:
        return layout._make(self.read_word() for _ in layout._fields)

    def read_scalar(self, kind: ParameterKind) -> Value:
        if kind is ParameterKind.INTEGER:
            return self.read_word().convert_to(I128) | (self.read_word().convert_to(I128) << 64)
        return self.read_word().bitcast_to(F64)
