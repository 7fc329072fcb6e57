"""The base of the cuRAND and quasi-Monte Carlo operations, whose position only the host knows.

Their callers compute each word that depends on the position, and pass it as an integer parameter.
One plan therefore serves a draw at every position.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from isorand._core.distributions.base import Constraint
from isorand._core.dtypes import resolve_dtype
from isorand._core.kernels.columns import ColumnGrid
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.operation import (
    CallSpec,
    Operation,
    Parameter,
    Role,
    create_scalar_check,
)
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.shapes import create_full_shard
from isorand._core.runtime.bindings import Word
from isorand._core.runtime.launch_plan import OutputSpec, ScalarCheck, Shape
from isorand._core.validation import validate_element_count, validate_shape

CPU_CHUNK_SIZE = 2**18  # in elements
TILE_PARAMETER_NAMES = ("skipped_columns", "block_count", "segment_count", "tile_count")
_GRID_SIZE_NAMES = ("tile_count", "tiles_per_worker", "work_item_count")
_REAL_PARAMETER_COUNT = 2


class SamplingMethod(NamedTuple):
    """A conversion of a sequence's words to elements, with at most two real parameters."""

    name: str
    parameter_names: tuple[str, ...] = ()
    constraints: tuple[Constraint, ...] = ()


def validate_output_shape(shape: Shape, out_shape: Shape | None) -> None:
    if out_shape is None:
        validate_element_count(shape)
    elif out_shape != shape:
        raise ValueError(f"out has shape {out_shape}, but the draw has {shape}")


def create_word_parameter(name: str) -> Parameter:
    """Return the parameter for an integer, an array or None. `target` is the next engine state."""
    is_written, is_grid_size = name == "target", name in _GRID_SIZE_NAMES
    return Parameter(
        Role.INTEGER, is_optional=True, is_written=is_written, is_grid_size=is_grid_size
    )


class SequenceOperation(Operation):
    """Its parameters are two reals, then those that a subclass names. `dtype` is required.

    This class itself launches nothing, which serves empty draws.
    """

    name = "empty_sequence"
    integer_names: Sequence[str] = ()  # each is an integer, an array, or None for 0
    option_names: Sequence[str] = ()

    def __init__(self, method: SamplingMethod) -> None:
        self.method = method
        real_names = (*method.parameter_names, "optional_0", "optional_1")[:_REAL_PARAMETER_COUNT]
        self._real_names = real_names
        self.parameters = {
            **{
                name: Parameter(Role.REAL, 0, name not in method.parameter_names, is_scalar=True)
                for name in real_names
            },
            **{name: create_word_parameter(name) for name in self.integer_names},
            **dict.fromkeys(self.option_names, Parameter(Role.OPTION)),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        out = call.out
        shape = out.shape if out and call.size is None else validate_shape(call.size)
        validate_output_shape(shape, out and out.shape)
        # With no position reserved, kernels stay direct, and the launcher refuses graph capture.
        dtype = resolve_dtype(call.dtype)
        return OutputSpec(shape, create_full_shard(shape), dtype, positions_per_sample=0)

    def get_scalar_check(self, call: CallSpec, output: OutputSpec) -> ScalarCheck | None:
        values = {name: call.arguments[name] for name in self.method.parameter_names}
        return create_scalar_check(self.method.constraints, output.dtype, values)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        pass

    def encode_real_parameters(self, arguments: Mapping[str, Any]) -> list[Word]:
        return [encode_word(arguments[name]) for name in self._real_names]


def encode_word(argument: Any) -> Word:
    """Return the word of a scalar, the address of an array, or 0 for None."""
    return argument.address if isinstance(argument, ArraySpec) else argument or 0


@dataclass(frozen=True, slots=True)
class ColumnTiling:
    """The part of a column kernel's geometry that does not depend on the position."""

    run_count: int
    run_length: int  # in elements
    pitch: int  # columns per row
    block_columns: int
    segment_rows: int

    def count_tiles(self, skipped_columns: int) -> tuple[int, int, int]:
        """Return the blocks per row, the segments per run, and the tiles of all runs."""
        pitch, last_index = self.pitch, skipped_columns + self.run_length - 1
        block_count = (last_index if last_index < pitch else pitch - 1) // self.block_columns + 1
        segment_count = last_index // (pitch * self.segment_rows) + 1
        return block_count, segment_count, self.run_count * block_count * segment_count

    def encode_grid(self, arguments: Mapping[str, Any]) -> ColumnGrid:
        """`arguments` holds the references to `TILE_PARAMETER_NAMES`."""
        return ColumnGrid(
            arguments["skipped_columns"],
            self.run_length,
            self.pitch,
            arguments["block_count"],
            self.segment_rows,
            arguments["segment_count"],
        )

    def count_tiles_per_worker(self, on_gpu: bool) -> int:
        """A GPU block takes one tile, and a CPU chunk about `CPU_CHUNK_SIZE` elements."""
        if on_gpu:
            return 1
        tile_count = self.count_tiles(0)[-1]
        return -(-tile_count * CPU_CHUNK_SIZE // (self.run_count * self.run_length))
