"""`verify_draft_tokens`: the acceptance and correction steps of speculative decoding."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from isorand._core.dtypes import FLOAT64, INDEX_DTYPES, INT64
from isorand._core.kernels import draft_verification as kernels
from isorand._core.kernels.draft_verification import PADDING_TOKEN, SUM_SEGMENT_LENGTH
from isorand._core.kernels.keyword_arguments import PackedArgument, mark_constexpr
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE
from isorand._core.kernels.token_leaves import TILE_SIZE
from isorand._core.operations import row_validation
from isorand._core.operations.array_spec import ArraySpec, create_divisor, pack_rows
from isorand._core.operations.categorical import allocate_token_trees, validate_row_length
from isorand._core.operations.error_messages import read_element
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder, select_group_size
from isorand._core.runtime.launch_plan import OutputSpec, Shape

_TOKENS, _DRAFT, _TARGET = "draft_tokens", "draft_probabilities", "target_probabilities"
_STEP_COST = 32  # in elements


def _validate_distributions(name: str, array: Any, shape: Shape, request: int, count: int) -> None:
    """Raise unless the first `count` rows of `request` are probabilities."""
    rows, request_index = read_element(array, shape, request, core_ndim=2)
    tolerance = row_validation.get_sum_tolerance(array.dtype)
    for step, row in enumerate(rows[:count]):
        index = (*request_index, step)
        row_validation.validate_weights(name, row, index)
        if not abs((total := row.sum(dtype=float)) - 1) <= tolerance:
            in_row = row_validation.format_row_index(index)
            raise ValueError(f"{name} must sum to 1 within {tolerance:.2g}; got {total}{in_row}")


def _raise_request_error(shape: Shape, arguments: Mapping[str, Any], request: int) -> None:
    tokens, index = read_element(arguments[_TOKENS], shape, request, core_ndim=1)
    vocabulary_size = arguments[_TARGET].shape[-1]
    is_padding = tokens == PADDING_TOKEN
    is_index = (tokens >= 0) & (tokens < vocabulary_size) & (tokens == np.floor(tokens))
    for is_valid, requirement in (
        (is_index | is_padding, f"be integers from 0 to {vocabulary_size - 1}, or -1 as padding"),
        (is_padding == np.logical_or.accumulate(is_padding), "have only -1 after a -1"),
    ):
        row_validation.validate_entries(_TOKENS, tokens, index, is_valid, requirement)
    token_count = int(is_index.sum())
    if arguments[_DRAFT] is not None:
        _validate_distributions(_DRAFT, arguments[_DRAFT], shape, request, token_count)
    _validate_distributions(_TARGET, arguments[_TARGET], shape, request, token_count + 1)
    raise ValueError(f"the probabilities of request {request} must sum to 1")


def _pack_first_steps(array: ArraySpec, shape: Shape) -> PackedArgument:
    """Pack the first row of each matrix in `array`."""
    row_shape, strides = ((*x[:-2], x[-1]) for x in (array.shape, array.strides))
    return pack_rows(array._replace(shape=row_shape, strides=strides), shape)


def _add_segment_sums(builder: PlanBuilder, array: ArraySpec, shape: Shape) -> PackedArgument:
    """Return the sums of the segments of each matrix in `array`, as one row."""
    *batch_shape, step_count, length = array.shape
    segment_count, cost = -(-length // SUM_SEGMENT_LENGTH), min(length, SUM_SEGMENT_LENGTH)
    sums = builder.allocate_workspace((*batch_shape, step_count * segment_count), FLOAT64)
    group_size = select_group_size(cost) if builder.on_gpu else BLOCK_SIZE
    builder.add_kernel(
        kernels.sum_probabilities,
        sums.size,
        cost,
        group_size,
        out=sums.address,
        rows=pack_rows(array),
        vocabulary_size=length,
        segments=create_divisor(segment_count),
        group_size=mark_constexpr(group_size),
    )
    return pack_rows(sums, shape)


class VerifyDraftTokensOperation(Operation):
    """For K draft tokens, the output's last axis holds K + 1 tokens and then the accepted count."""

    name = "verify_draft_tokens"
    algorithm = "speculative sampling"

    def __init__(self) -> None:
        self.parameters = {
            _TOKENS: Parameter(Role.INTEGER, core_ndim=1),
            _DRAFT: Parameter(Role.REAL, core_ndim=2, is_optional=True),
            _TARGET: Parameter(Role.REAL, core_ndim=2),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        tokens = call.arguments[_TOKENS]
        if not isinstance(tokens, ArraySpec) or not tokens.shape:
            raise ValueError(f"{_TOKENS} must be a sequence or an array; got one number")
        validate_row_length(call, _TARGET)
        draft_length, vocabulary_size = tokens.shape[-1], call.arguments[_TARGET].shape[-1]
        batch_shapes = {_TOKENS: tokens.shape[:-1]}
        for name, step_count in ((_TARGET, draft_length + 1), (_DRAFT, draft_length)):
            if call.arguments[name] is None:
                continue
            shape = call.get_vectors(name).shape
            if shape[-2:] != (step_count, vocabulary_size):
                raise ValueError(
                    f"{name} must have shape (..., {step_count}, {vocabulary_size}), for "
                    f"{_TOKENS} of shape {tokens.shape} and a vocabulary of {vocabulary_size}; "
                    f"got {shape}"
                )
            batch_shapes[name] = shape[:-2]
        dtype = call.select_dtype(INDEX_DTYPES)
        return call.infer_output(dtype, batch_shapes, (draft_length + 2,), draft_length + 1)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        shape, tokens = builder.output.shard.shape, arguments[_TOKENS]
        request_count, draft_length = prod(shape), tokens.shape[-1]
        if not request_count:
            return
        arrays = {"target": arguments[_TARGET]}
        if draft_length and arguments[_DRAFT] is not None:
            arrays["draft"] = arguments[_DRAFT]
        length = arguments[_TARGET].shape[-1]
        common: dict[str, Any] = {
            "counts": builder.allocate_workspace(shape, INT64).address,
            "tokens": pack_rows(tokens, shape),
            "draft_length": draft_length,
            "vocabulary_size": length,
        }
        sums: dict[str, Any] = {}
        for name, array in arrays.items():
            common |= {name: _pack_first_steps(array, shape), f"{name}_pitch": array.strides[-2]}
            if builder.is_checked:  # otherwise an error would depend on which rows a draw reads
                sums[f"{name}_sums"] = _add_segment_sums(builder, array, shape)
                sums[f"{name}_tolerance"] = row_validation.get_sum_tolerance(array.dtype)
        positions, step_cost = builder.pack_sample_positions(), _STEP_COST * (draft_length + 1)
        builder.add_kernel(
            kernels.count_accepted_tokens,
            request_count,
            step_cost,
            WARP_SIZE,
            **common,
            sample_positions=positions,
            **sums,
        )
        dtype = kernels.select_residual_dtype(x.dtype for x in arrays.values())
        common |= allocate_token_trees(builder, request_count, length, dtype)
        tile_count = -(-length // TILE_SIZE)
        builder.add_kernel(
            kernels.summarize_residuals,
            request_count * tile_count,
            min(length, TILE_SIZE) + _STEP_COST,
            WARP_SIZE,
            **common,
            tiles=create_divisor(tile_count),
        )
        builder.add_kernel(
            kernels.write_verified_tokens,
            request_count,
            length // 8 + step_cost,
            BLOCK_SIZE,
            raise_error=partial(_raise_request_error, shape),
            out=pack_rows(builder.out),
            sample_positions=positions,
            **common,
        )
