"""Token weights as integers, so that the order of the additions has no effect on their sums."""

import operator
from typing import NamedTuple

from isorand._core.dsl import (
    F32,
    F64,
    I64,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    maximum,
    minimum,
)
from isorand._core.dsl.values import bit_length
from isorand._core.kernels.token_tree import TokenTree
from isorand._core.kernels.token_weights import Filters
from isorand._core.math.casts import floor


class WeightQuantizer:
    """Rounds the weights of a row of `length` entries to U64 multiples of a unit."""

    def __init__(self, length: Value) -> None:
        # Adding this power of two rounds a weight to a multiple of the unit. It exceeds a leaf's
        # weight, and makes the unit so large that the row's total is below 2^63.
        exponent = maximum(bit_length(length), 16) - 10
        self._addend = (0x3FF + exponent << 52).bitcast_to(F64)

    def quantize_weight(self, weight: Value) -> Value:
        return (weight.convert_to(F64) + self._addend).bitcast_to(U64) - self._addend.bitcast_to(
            U64
        )

    def dequantize_weight(self, amount: Value) -> Value:
        return amount.bitcast_to(I64).convert_to(F64) * (self._addend * 2.0**-52)


class TopPTarget(NamedTuple):
    """What top-p keeps of a row without top-k. The weights are F32 approximations."""

    kept_amount: Value
    dropped_weight: Value
    total_weight: Value
    partial_weights: Value  # each lane's sum over the leaves of `TokenTree.iterate_maxima`


def compute_top_p_target(tree: TokenTree, max_score: Value, filters: Filters) -> TopPTarget:
    """Sum the row's weight from its leaves' summaries. All results are 0 for other filters."""
    quantizer, total = WeightQuantizer(tree.scores.length), Variable.from_value(constant(0, U64))
    partial_weights = Variable.from_value(constant(0, F32), tree.lane_count)
    with emit_if((filters.top_p < 1) & ~filters.has_top_k(tree.scores.length)):
        sums = Variable.from_value(constant(0, U64), tree.lane_count)
        with tree.iterate_untruncated_weights(max_score) as (_, weights):
            sums.set_value(sums.get_value() + quantizer.quantize_weight(weights))
            partial_weights.set_value(partial_weights.get_value() + weights.convert_to(F32))
        total.set_value(tree.group.reduce_values(sums.get_value(), operator.add))
    total_weight = quantizer.dequantize_weight(total.get_value()).convert_to(F32)
    dropped_weight = total_weight * (1 - filters.top_p).convert_to(F32)
    kept_amount = round_up_share(total.get_value(), filters.top_p)
    return TopPTarget(kept_amount, dropped_weight, total_weight, partial_weights.get_value())


def round_up_share(total: Value, fraction: Value) -> Value:
    """Return ceil(`total` * `fraction`) for a U64 `total`, clamped to [1, `total`]."""
    share = -floor(total.bitcast_to(I64).convert_to(F64) * -fraction)
    return minimum(maximum(share.convert_to(I64).bitcast_to(U64), 1), total)
