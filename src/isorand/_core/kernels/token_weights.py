"""The scores of a row (its logits or weights), their settings, and their floating-point weights."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple, Protocol

from isorand._core.distributions.base import Constraint
from isorand._core.dsl import (
    F32,
    F64,
    I64,
    U64,
    Operand,
    Value,
    constant,
    fma,
    get_current_trace,
    maximum,
    minimum,
    update_masked_lanes,
    where,
)
from isorand._core.dsl.values import call_intrinsic
from isorand._core.dtypes import FLOAT64, DType
from isorand._core.kernels.rows import Row
from isorand._core.kernels.thread_groups import LaneRange
from isorand._core.math.casts import find_next_above, floor
from isorand._core.math.exponential import add_to_exponent, exp
from isorand._core.math.logarithm import (
    LN_2,
    evaluate_log1p_quadratic_factor,
    log,
    reduce_subnormal_log_argument,
)
from isorand._core.math.ufuncs.exponential import compute_reduced_exp2

# The kinds of scores. Tempered weights are weights whose temperature may differ from 1.
WEIGHTS, LOGITS, TEMPERED_WEIGHTS = "weights", "logits", "tempered weights"
# Up to this temperature, a difference of logits that overflows has weight 0 anyway. Above it,
# logits are halved first.
_MAX_SUBTRACTION_TEMPERATURE = 2.0**100
SETTING_CONSTRAINTS = (
    Constraint(
        ("temperature",), "be at least 0 and finite", lambda _, t: (t >= 0) & (t < math.inf)
    ),
    Constraint(("top_k",), "be at least 1, or 0 or -1 for no limit", lambda _, k: k >= -1),
    Constraint(("top_p",), "lie in [0, 1]", lambda _, p: (p >= 0) & (p <= 1)),
    Constraint(("min_p",), "lie in [0, 1]", lambda _, p: (p >= 0) & (p <= 1)),
)


def _has_min_max_instructions(x: Value) -> bool:
    """On a GPU, a float32 `maxnum` is one instruction, where `maximum` is two."""
    return x.type == F32 and get_current_trace().target.address_space != 0


def select_larger(a: Value, b: Operand) -> Value:
    """Return `maximum(a, b)`, except for the sign of a zero. `b` must not be NaN."""
    return call_intrinsic("maxnum", a, b) if _has_min_max_instructions(a) else maximum(a, b)


def select_smaller(a: Value, b: Operand) -> Value:
    """Return `minimum(a, b)`, except for the sign of a zero. `b` must not be NaN."""
    return call_intrinsic("minnum", a, b) if _has_min_max_instructions(a) else minimum(a, b)


def _keep_lanes(x: Value) -> Value:
    return x


class Filters(NamedTuple):
    """The truncation settings of one row, as F64."""

    top_k: Value
    top_p: Value
    min_p: Value

    def are_valid(self) -> Value:
        results = [
            constraint.predicate(FLOAT64, x)
            for constraint, x in zip(SETTING_CONSTRAINTS[1:], self, strict=True)
        ]
        return reduce(operator.and_, results, floor(self.top_k) == self.top_k)

    def has_top_k(self, length: Value) -> Value:
        return (self.top_k > 0) & (self.top_k < length.bitcast_to(I64).convert_to(F64))

    def has_only_top_p(self, length: Value) -> Value:
        return ~self.has_top_k(length) & (self.top_p < 1) & (self.min_p == 0)

    def are_active(self, length: Value) -> Value:
        return self.has_top_k(length) | (self.top_p < 1) | (self.min_p > 0)

    def need_total_weight(self, length: Value) -> Value:
        """Return whether the distribution depends on the sum of the untruncated weights."""
        return ~self.has_top_k(length) & ((self.top_p < 1) | (self.min_p == 0))


class Weighting:
    """The map from a score to its weight, in the float type `dtype`, relative to a larger score."""

    def __init__(self, score_kind: str, dtype: DType, temperature: Value) -> None:
        self._score_kind, self.dtype, self.temperature = score_kind, dtype, temperature
        self.type = dtype.storage_type
        self.zero_weight_score = -math.inf if score_kind == LOGITS else 0
        rounded_temperature = abs(temperature.convert_to(self.type))
        self._is_tempered = rounded_temperature != 1
        log2_scale = (1 / LN_2) / rounded_temperature
        # It is finite and positive, so that neither 0 nor -inf times it is NaN.
        self._log2_scale = maximum(minimum(log2_scale, dtype.max_value), dtype.smallest_positive)
        is_halved = rounded_temperature > _MAX_SUBTRACTION_TEMPERATURE
        self._logit_factor = where(is_halved, constant(0.5, self.type), 1)
        self._difference_scale = where(is_halved, 2 * self._log2_scale, self._log2_scale)

    def is_valid_row(self, max_score: Value) -> Value:
        """Return whether the temperature is valid, and the scores define a distribution."""
        has_valid_temperature: Value = SETTING_CONSTRAINTS[0].predicate(FLOAT64, self.temperature)
        return has_valid_temperature & (max_score > self.zero_weight_score) & (max_score < math.inf)

    def clamp_reference(self, max_score: Value) -> Value:
        """Clamp `max_score` so that it is safe to subtract (logits) or divide by (weights)."""
        if self._score_kind == LOGITS:
            return select_larger(max_score, -self.dtype.max_value)
        return select_larger(max_score, self.dtype.smallest_positive)

    def compute_weight(
        self,
        score: Value,
        max_score: Value,
        sum_lanes: Callable[[Value], Value] = _keep_lanes,
        can_branch: bool = True,
    ) -> Value:
        """Return weight(`score`) / weight(`clamp_reference(max_score)`), for `score <= max_score`.

        The result is exactly 0 for `zero_weight_score`, and inaccurate if it is subnormal.
        With `sum_lanes`, it is the sum of several weights, whose common factor is applied once.
        Unless `can_branch`, no call of `sum_lanes` is conditional on the scores.
        """
        reference = self.clamp_reference(max_score)
        if self._score_kind == LOGITS:
            return sum_lanes(self._compute_power(self._scale_difference(score, reference)))
        # A power of two keeps the reciprocal finite and normal, and the sum of a leaf finite.
        scale = where(reference < 1, reference.make_constant(2.0**64), 2.0**-6)
        total = sum_lanes(score) * scale  # a sum that does not wait for the maximum is faster
        if not can_branch:
            total = where(total == math.inf, sum_lanes(score * scale), total)
        elif sum_lanes is not _keep_lanes:
            total = update_masked_lanes(total == math.inf, lambda: sum_lanes(score * scale), total)
        weight = total * (1 / (reference * scale))
        if self._score_kind == WEIGHTS:
            return weight

        def compute_tempered_weight() -> Value:
            log_ratio = minimum(_compute_log_ratio(score, reference), 0)
            return sum_lanes(where(score > 0, self._compute_power(log_ratio * self._log2_scale), 0))

        return update_masked_lanes(self._is_tempered, compute_tempered_weight, weight)

    def _scale_difference(self, logit: Value, max_logit: Value) -> Value:
        """Return (`logit` - `max_logit`) / (temperature log(2))."""
        factor = self._logit_factor
        return fma(logit, factor, -factor * max_logit) * self._difference_scale

    def _compute_power(self, exponent: Value) -> Value:
        """Return 2^`exponent`. An exponent of -bias gives the bits of 0."""
        exponent = select_larger(exponent, -self.type.exponent_bias)
        return add_to_exponent(*compute_reduced_exp2(exponent))

    def compute_log_probability(self, logit: Value, max_logit: Value, total: Value) -> Value:
        """`total` is the sum of the row's weights relative to `max_logit`."""
        return self._scale_difference(logit, max_logit) * LN_2 - log(total)

    def compute_min_score(self, weight: Value, max_score: Value) -> Value:
        """Return the smallest score whose weight relative to `max_score` is `weight`.

        The logarithm has the precision of `weight`.
        """
        log_ratio = where(weight == 0, -math.inf, log(weight).convert_to(F64) * self.temperature)
        weight = weight.convert_to(F64)
        score = (
            max_score.convert_to(F64) + log_ratio
            if self._score_kind == LOGITS
            else max_score.convert_to(F64) * where(self.temperature == 1, weight, exp(log_ratio))
        )
        rounded = score.convert_to(self.type)
        return where(rounded.convert_to(F64) < score, find_next_above(score, self.dtype), rounded)


def _compute_log_ratio(x: Value, y: Value) -> Value:
    """Return log(x / y) for any positive floats, including those whose quotient underflows."""

    def split_log(value: Value) -> tuple[Value, Value]:
        exponent, f = reduce_subnormal_log_argument(value)
        return exponent, fma(evaluate_log1p_quadratic_factor(f) * f, f, f)

    (x_exponent, x_remainder), (y_exponent, y_remainder) = split_log(x), split_log(y)
    return fma(x_exponent - y_exponent, LN_2, x_remainder - y_remainder)


class Scores(Protocol):
    """One row of scores."""

    @property
    def length(self) -> Value: ...

    @property
    def weighting(self) -> Weighting: ...

    def load_scores(self, lane_range: LaneRange) -> Value:
        """Load scores in the compute type. An invalid entry loads as +inf.

        Inactive lanes get `zero_weight_score`. A range of one lane must be active.
        """


class ArrayScores(NamedTuple):
    """`Scores` that are a row of an array."""

    row: Row
    length: Value
    weighting: Weighting

    def load_scores(self, lane_range: LaneRange) -> Value:
        zero_weight_score, is_float = self.weighting.zero_weight_score, self.row.dtype.kind == "f"
        x = self.row.load_range(lane_range, zero_weight_score if is_float else 0)
        x = x.convert_to(self.weighting.type)
        if zero_weight_score == 0:
            return where(x >= 0, x, math.inf)
        return select_smaller(x, math.inf) if is_float else where(lane_range.valid, x, -math.inf)


def load_score(scores: Scores, index: Value) -> Value:
    """Load the score at the scalar U32 `index`, or `zero_weight_score` past the end of the row."""
    last_index = scores.length.convert_to(index.type) - 1
    lane_range = LaneRange(minimum(index, last_index).convert_to(U64), 1, 1, scores.length)
    return where(
        index <= last_index,
        scores.load_scores(lane_range),
        constant(scores.weighting.zero_weight_score, scores.weighting.type),
    )
