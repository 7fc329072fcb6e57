"""The operations of XORWOW, MRG32k3a and Philox: drawing from subsequences, and jumping them."""

from collections.abc import Mapping
from typing import Any

from isorand._core.dtypes import UINT8, DType
from isorand._core.engines.jump_ahead import JumpableEngine
from isorand._core.kernels.columns import CPU_BLOCK_COLUMNS
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.tracing import CustomKernelSpec
from isorand._core.operations.array_spec import encode_array
from isorand._core.operations.curand.subsequence_kernels import (
    DrawArguments,
    JumpArguments,
    generate_elements,
    get_interleave_unit,
    jump_subsequences,
)
from isorand._core.operations.operation import CallSpec, Operation
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.sequences import (
    TILE_PARAMETER_NAMES,
    ColumnTiling,
    SamplingMethod,
    SequenceOperation,
    create_word_parameter,
    encode_word,
)
from isorand._core.runtime.launch_plan import OutputSpec

_CPU_JUMP_CHUNK_SIZE = 2**13  # in subsequences
_MIN_CPU_SEGMENT_ROWS = 512
_MIN_GPU_NORMAL_SEGMENT_ROWS = 128  # amortizes the table that each block first copies


class SubsequenceOperation(SequenceOperation):
    """A row of the output holds one `InterleaveUnit` of each subsequence."""

    name = "subsequences"
    integer_names = (*DrawArguments._fields, *TILE_PARAMETER_NAMES)

    def __init__(
        self, method: SamplingMethod, engine: JumpableEngine, subsequence_count: int
    ) -> None:
        super().__init__(method)
        self._engine, self._subsequence_count = engine, subsequence_count

    def select_tiling(self, element_count: int, dtype: DType, on_gpu: bool) -> ColumnTiling:
        unit = get_interleave_unit(self._engine, self.method.name, dtype)
        segment_rows = self._engine.rows_per_segment
        if not on_gpu:
            segment_rows = max(4 * segment_rows, _MIN_CPU_SEGMENT_ROWS)
        elif unit.is_paired:
            segment_rows = max(segment_rows, _MIN_GPU_NORMAL_SEGMENT_ROWS)
        block_columns = BLOCK_SIZE * unit.element_count if on_gpu else CPU_BLOCK_COLUMNS
        pitch = self._subsequence_count * unit.element_count
        return ColumnTiling(1, element_count, pitch, block_columns, segment_rows)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        out = builder.out
        tiling = self.select_tiling(out.size, out.dtype, builder.on_gpu)
        access, out_words = encode_array(out, out.shape)
        options = self._engine, self._subsequence_count, self.method.name, access
        builder.add_launch(
            CustomKernelSpec(generate_elements, options),
            (
                *out_words,
                *tiling.encode_grid(arguments),
                *(encode_word(arguments[name]) for name in DrawArguments._fields),
                *self.encode_real_parameters(arguments),
            ),
            arguments["tile_count"],
            tiling.count_tiles_per_worker(builder.on_gpu),
        )


class JumpOperation(Operation):
    """Stores a range of advanced states in `out`, as bytes. A `source` of None means `out`."""

    name = "jump_subsequences"

    def __init__(self, engine: JumpableEngine) -> None:
        self._engine = engine
        seed_names = [f"seed_word_{index}" for index in range(engine.state_word_count)]
        self._word_names = (*JumpArguments._fields[2:], *seed_names)  # after the two addresses
        names = "work_item_count", "source", *self._word_names
        self.parameters = {name: create_word_parameter(name) for name in names}

    def infer_output(self, call: CallSpec) -> OutputSpec:
        return call.infer_output(UINT8, {}, positions_per_sample=0)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        addresses = builder.out.address, encode_word(arguments["source"] or builder.out)
        builder.add_launch(
            CustomKernelSpec(jump_subsequences, (self._engine,)),
            (*addresses, *(encode_word(arguments[name]) for name in self._word_names)),
            arguments["work_item_count"],
            BLOCK_SIZE if builder.on_gpu else _CPU_JUMP_CHUNK_SIZE,
        )
