"""`categorical`, `draw_tokens` and `compute_token_probabilities`: rows of scores and settings."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from isorand._core.distributions.base import Constraint
from isorand._core.distributions.cdf_table import MAX_TABLE_LENGTH
from isorand._core.dtypes import FLOAT64, FLOAT_DTYPES, INDEX_DTYPES, UINT64, DType
from isorand._core.kernels import categorical as kernels
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.exponential_race import CHILDREN_PER_BLOCK
from isorand._core.kernels.keyword_arguments import mark_constexpr
from isorand._core.kernels.race_batch import BATCH_SIZE
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE
from isorand._core.kernels.thread_groups import SINGLE_THREAD
from isorand._core.kernels.token_leaves import BATCH_ENTRY_COUNT, LEAF_SIZE, TILE_SIZE
from isorand._core.kernels.token_samples import draw_samples
from isorand._core.kernels.token_tree import HEADER_LENGTH
from isorand._core.kernels.token_weights import (
    LOGITS,
    SETTING_CONSTRAINTS,
    TEMPERED_WEIGHTS,
    WEIGHTS,
)
from isorand._core.kernels.top_p_bracket import BRACKET_WORD_COUNT, MIN_DENSE_ROW_LENGTH
from isorand._core.operations import row_validation
from isorand._core.operations.array_spec import (
    ArraySpec,
    create_divisor,
    create_iota,
    pack_elements,
    pack_rows,
)
from isorand._core.operations.error_messages import (
    read_element,
    unravel_index,
    validate_constraints,
)
from isorand._core.operations.operation import (
    CallSpec,
    Operation,
    Parameter,
    Role,
    create_scalar_check,
)
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.shapes import broadcast_shapes
from isorand._core.runtime.launch_plan import OutputSpec, ScalarCheck, Shape
from isorand._core.validation import validate_boolean, validate_integer

# Each distinct token reads all of its row's leaf summaries, in one launch.
MAX_DISTINCT_COUNT = 2**16
# The value of each setting that has no effect.
_NO_TRUNCATION = {"top_k": 0.0, "top_p": 1.0, "min_p": 0.0}
_NEUTRAL_SETTINGS = {"temperature": 1.0} | _NO_TRUNCATION
_SETTING_PARAMETERS = {
    name: Parameter(Role.REAL, is_optional=True, special_value=neutral)
    for name, neutral in _NEUTRAL_SETTINGS.items()
}
# The longest rows that one GPU thread and one warp process.
_MAX_THREAD_ROW_LENGTH, _MAX_WARP_ROW_LENGTH = 4 * LEAF_SIZE, 8 * TILE_SIZE
_SAMPLE_COST = 32  # in elements, for each level of a tree
_BLOCKS_PER_MULTIPROCESSOR = 2
_MIN_FAST_PATH_SAMPLE_COUNT = 64  # the fast path doubles a kernel's compile time


def _is_integral(_: object, number: Any) -> Any:
    magnitude = abs(number)
    is_large = (magnitude >= 2**52) & (magnitude < np.inf)
    return is_large | ((magnitude < 2**52) & (magnitude + 2**52 - 2**52 == magnitude))


_CONSTRAINTS = (Constraint(("top_k",), "be an integer", _is_integral), *SETTING_CONSTRAINTS)


def _select_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: arguments.get(name) for name in _NEUTRAL_SETTINGS}
    return _NEUTRAL_SETTINGS | {name: value for name, value in given.items() if value is not None}


def _pack_setting(name: str, value: Any, shape: Shape) -> Any:
    """A filter that has no effect is a constant, which removes its code from the kernels."""
    if isinstance(value, ArraySpec):
        return pack_elements(value, shape)
    neutral = _NO_TRUNCATION.get(name)
    return mark_constexpr(neutral) if value == neutral else value


def _get_batch_shapes(name: str, arguments: Mapping[str, Any]) -> dict[str, Shape]:
    settings = _select_settings(arguments).items()
    shapes = {key: value.shape for key, value in settings if isinstance(value, ArraySpec)}
    return {name: arguments[name].shape[:-1]} | shapes


def validate_row_length(call: CallSpec, name: str) -> None:
    length = call.get_vectors(name).shape[-1]
    validate_integer(length, f"the length of {name}", 1, MAX_TABLE_LENGTH)


def _raise_row_error(
    name: str, shape: Shape, arguments: Mapping[str, Any], row_number: int
) -> None:
    settings = {
        key: read_element(value, shape, row_number)[0]
        for key, value in _select_settings(arguments).items()
    }
    location = f" at index {unravel_index(row_number, shape)}"
    validate_constraints(_CONSTRAINTS, FLOAT64, settings, location)
    row, index = read_element(arguments[name], shape, row_number, core_ndim=1)
    if name == "weights":
        return row_validation.validate_weights(name, row, index)
    row_validation.validate_entries(name, row, index, row < np.inf, "be finite or -inf")
    if (row == -np.inf).all():
        raise ValueError(f"logits must not all be -inf{row_validation.format_row_index(index)}")
    raise ValueError(
        f"distinct_count={arguments['distinct_count']} exceeds the number of tokens that have a "
        f"finite logit and pass the filters"
        f"{row_validation.format_row_index(unravel_index(row_number, shape))}; with check=False, "
        "the missing tokens are -1"
    )


def allocate_token_trees(
    builder: PlanBuilder, row_count: int, length: int, dtype: DType
) -> dict[str, Any]:
    """Allocate a `TreeLayout` for each row. Return the kernel arguments that locate them."""
    leaf_count = -(-length // LEAF_SIZE)
    # Within a factor of 2^0.5 of the square root, which makes the two upper races cheapest.
    fanout = 1 << max(leaf_count - 1, CHILDREN_PER_BLOCK**2).bit_length() // 2
    branch_count = -(-leaf_count // fanout)
    padded_branch_count = -(-branch_count // CHILDREN_PER_BLOCK) * CHILDREN_PER_BLOCK
    element_count = HEADER_LENGTH + 5 * branch_count * fanout + padded_branch_count
    trees = builder.allocate_workspace((row_count, element_count), dtype)
    return {"trees": trees.address, "pitch": element_count * dtype.itemsize, "fanout": fanout}


class _TokenBatch:
    """Adds the launches for the scores in `arguments[name]`, broadcast to rows of `shape`."""

    def __init__(
        self, builder: PlanBuilder, name: str, arguments: Mapping[str, Any], shape: Shape
    ) -> None:
        self._builder, self._shape, entries = builder, shape, arguments[name]
        self._row_count = prod(shape)
        self._length: int = entries.shape[-1]
        self._dtype: DType = entries.dtype.compute_dtype
        self._raise_error = partial(_raise_row_error, name, shape)
        settings = _select_settings(arguments)
        self._is_truncated = any(settings[key] != x for key, x in _NO_TRUNCATION.items())
        has_scalar_top_k = not isinstance(settings["top_k"], ArraySpec) and settings["top_k"] != 0
        self._may_be_dense = settings["top_p"] != 1 and not has_scalar_top_k
        self._settings: dict[str, Any] = {
            key: _pack_setting(key, x, shape)
            for key, x in settings.items()
            if self._is_truncated or key not in _NO_TRUNCATION
        }
        weight_kind = WEIGHTS if settings["temperature"] == 1 else TEMPERED_WEIGHTS
        self._score_arguments: dict[str, Any] = {
            "entries": pack_rows(entries, shape),
            "length": self._length,
            "score_kind": LOGITS if name == "logits" else weight_kind,
        }

    def _select_group_size(self) -> int:
        """Return the number of threads that process a row's summaries, or one of its tiles."""
        if not self._builder.on_gpu or self._length <= _MAX_THREAD_ROW_LENGTH:
            return SINGLE_THREAD
        return WARP_SIZE if self._length <= _MAX_WARP_ROW_LENGTH else BLOCK_SIZE

    def _add_tile_kernel(
        self, body: Callable[..., None], can_use_blocks: bool = False, **arguments: Any
    ) -> None:
        """With `can_use_blocks`, each of a few tiles has a block, for a lower latency."""
        tile_count = -(-self._length // TILE_SIZE)
        group_size = min(self._select_group_size(), WARP_SIZE)
        if can_use_blocks and self._row_count * tile_count <= 2 * self._count_resident_blocks():
            group_size = BLOCK_SIZE
        self._builder.add_kernel(
            body,
            self._row_count * tile_count,
            self._length // tile_count + 1,
            group_size,
            **arguments,
            tiles=create_divisor(tile_count),
            group_size=mark_constexpr(group_size),
            **self._score_arguments,
        )

    def _divide_row(self) -> Axis:
        """Return the segments of a dense row: as many as fill a GPU, and one on a CPU."""
        max_segment_count = max(self._count_resident_blocks() // self._row_count, 1)
        batch_count = -(-self._length // (BATCH_ENTRY_COUNT * max_segment_count))
        segment_length = batch_count * BATCH_ENTRY_COUNT
        return Axis.from_length(-(-self._length // segment_length), segment_length)

    def _count_resident_blocks(self) -> int:
        """Return how many blocks with `has_few_blocks` a GPU runs at once, or 0 on a CPU."""
        if not self._builder.on_gpu:
            return 0
        return _BLOCKS_PER_MULTIPROCESSOR * self._builder.get_multiprocessor_count()

    def _add_row_kernel(
        self, body: Callable[..., None], step_count: int | None = None, **arguments: Any
    ) -> dict[str, Any]:
        """Summarize the rows, and run `body` for each. Return the arguments that locate trees.

        `step_count` is the number of distinct tokens, if `body` removes each from its tree.
        """
        builder = self._builder
        trees = allocate_token_trees(builder, self._row_count, self._length, self._dtype)
        workspace, has_one_tile = dict(trees), self._length <= TILE_SIZE
        item_count = self._row_count
        # A bracket's leaf weights are relative to the row's maximum, which a removal changes.
        if self._may_be_dense and step_count is None and self._length > MIN_DENSE_ROW_LENGTH:
            shape = self._row_count, BRACKET_WORD_COUNT
            workspace["brackets"] = builder.allocate_workspace(shape, UINT64).address
            segments = self._divide_row()
            arguments |= {"row_count": create_divisor(self._row_count), "segments": segments}
            item_count = self._row_count * segments.length
        if not has_one_tile:
            self._add_tile_kernel(
                kernels.summarize_tiles, can_use_blocks=True, **workspace, **self._settings
            )
        # The selection of a threshold uses a whole block's shared memory.
        group_size = self._select_group_size()
        group_size = BLOCK_SIZE if self._is_truncated and builder.on_gpu else group_size
        read_count = self._length if self._is_truncated or has_one_tile else self._length // 8
        builder.add_kernel(
            body,
            item_count,
            (step_count or 1) * (read_count + 4 * _SAMPLE_COST),
            group_size,
            raise_error=self._raise_error,
            **arguments,
            **workspace,
            group_size=mark_constexpr(group_size),
            has_few_blocks=self._row_count * group_size
            <= BLOCK_SIZE * self._count_resident_blocks(),
            **self._score_arguments,
            **self._settings,
        )
        return trees

    def add_row_draws(
        self, has_log_probabilities: bool = False, distinct_count: int | None = None
    ) -> None:
        """Fill the output, which has one sample for each row."""
        self._add_row_kernel(
            kernels.draw_from_rows,
            distinct_count,
            out=pack_elements(self._builder.out),
            sample_positions=self._builder.pack_sample_positions(),
            has_log_probabilities=has_log_probabilities,
            distinct_count=distinct_count,
        )

    def _estimate_break_even_count(self, has_trees: bool) -> int:
        """Return the sample count from which it is faster to store every entry's weight first."""
        if self._builder.on_gpu:
            return 2**17 + self._row_count * (128 + self._length // 8)
        return 2**8 + self._row_count * (16 + self._length // 16 if has_trees else 2**7)

    def add_sampling(self) -> None:
        """Fill the output with indices, at one position each."""
        builder, out = self._builder, self._builder.out
        needs_trees = self._is_truncated or self._length > LEAF_SIZE
        has_many_samples = out.size >= self._estimate_break_even_count(needs_trees)
        needs_trees = needs_trees or has_many_samples
        # A CPU draws from short rows faster with a lane for each.
        if (
            needs_trees
            and out.size == self._row_count
            and (builder.on_gpu or self._length > TILE_SIZE)
        ):
            return self.add_row_draws()
        arguments = self._add_row_kernel(kernels.build_trees) if needs_trees else self._settings
        score_arguments = self._score_arguments
        if has_many_samples:
            shape = self._row_count, -(-self._length // LEAF_SIZE) * LEAF_SIZE
            weights = pack_rows(builder.allocate_workspace(shape, self._dtype))
            self._add_tile_kernel(kernels.write_entry_weights, out=weights, **arguments)
            replacements = {"entries": weights, "score_kind": WEIGHTS, "has_final_weights": True}
            score_arguments = score_arguments | replacements
        builder.add_kernel(
            draw_samples,
            out.size,
            (3 if self._length > LEAF_SIZE else 1) * _SAMPLE_COST,
            SINGLE_THREAD,
            BATCH_SIZE,
            raise_error=None if needs_trees else self._raise_error,
            out=pack_elements(out),
            sample_positions=builder.pack_sample_positions(),
            rows=pack_elements(create_iota(self._shape), out.shape)
            if self._row_count > 1
            else None,
            has_fast_path=not builder.on_gpu and out.size >= _MIN_FAST_PATH_SAMPLE_COUNT,
            **arguments,
            **score_arguments,
        )

    def add_probabilities(self, is_logarithm: bool) -> None:
        self._add_tile_kernel(
            kernels.write_probabilities,
            out=pack_rows(self._builder.out),
            is_logarithm=is_logarithm,
            **self._add_row_kernel(kernels.build_trees),
        )


def _get_entries_name(arguments: Mapping[str, Any]) -> str:
    if (arguments["weights"] is None) == (arguments["logits"] is None):
        raise TypeError("categorical needs either weights or logits")
    return "weights" if arguments["logits"] is None else "logits"


class _TokenOperation(Operation):
    algorithm = "exponential races down a tree of weight sums"

    def get_scalar_check(self, call: CallSpec, output: OutputSpec) -> ScalarCheck | None:
        return create_scalar_check(_CONSTRAINTS, FLOAT64, _select_settings(call.arguments))


class CategoricalOperation(_TokenOperation):
    name = "categorical"

    def __init__(self) -> None:
        rows = Parameter(Role.REAL, core_ndim=1, is_optional=True)
        self.parameters = {"weights": rows, "logits": rows} | _SETTING_PARAMETERS

    def infer_output(self, call: CallSpec) -> OutputSpec:
        name = _get_entries_name(call.arguments)
        validate_row_length(call, name)
        shapes = _get_batch_shapes(name, call.arguments)
        return call.infer_output(call.select_dtype(INDEX_DTYPES), shapes)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        if builder.out.size:
            name = _get_entries_name(arguments)
            shape = broadcast_shapes(tuple(_get_batch_shapes(name, arguments).values())) or ()
            _TokenBatch(builder, name, arguments, shape).add_sampling()


def _convert_distinct_count(value: Any, name: str) -> int | None:
    return None if value is None else validate_integer(value, name, 1, MAX_DISTINCT_COUNT)


class DrawTokensOperation(_TokenOperation):
    """The output's last axis holds a token, and the bits of its log probability as a float."""

    name = "draw_tokens"

    def __init__(self) -> None:
        self.parameters = {
            "logits": Parameter(Role.REAL, core_ndim=1),
            **_SETTING_PARAMETERS,
            "distinct_count": Parameter(Role.OPTION, convert=_convert_distinct_count),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        validate_row_length(call, "logits")
        count, length = call.arguments["distinct_count"], call.arguments["logits"].shape[-1]
        if count is not None and count > length:
            raise ValueError(
                f"distinct_count must be at most the length of a row of logits, {length}; "
                f"got {count}"
            )
        shapes = _get_batch_shapes("logits", call.arguments)
        core_shape = (2,) if count is None else (count, 2)
        return call.infer_output(call.select_dtype(INDEX_DTYPES), shapes, core_shape, count or 1)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        if builder.out.size:
            batch = _TokenBatch(builder, "logits", arguments, builder.output.shard.shape)
            batch.add_row_draws(True, arguments["distinct_count"])


class TokenProbabilitiesOperation(_TokenOperation):
    name = "compute_token_probabilities"

    def __init__(self) -> None:
        self.parameters = {
            "logits": Parameter(Role.REAL, core_ndim=1),
            **_SETTING_PARAMETERS,
            "log": Parameter(Role.OPTION, convert=validate_boolean),
            "placement": Parameter(Role.PLACEMENT),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        validate_row_length(call, "logits")
        logits, shapes = call.arguments["logits"], _get_batch_shapes("logits", call.arguments)
        dtype = call.select_dtype(FLOAT_DTYPES, logits.dtype.compute_dtype)
        return call.infer_output(dtype, shapes, logits.shape[-1:], positions_per_sample=0)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        builder.is_random = False
        if builder.out.size:
            batch = _TokenBatch(builder, "logits", arguments, builder.output.shard.shape)
            batch.add_probabilities(arguments["log"])
