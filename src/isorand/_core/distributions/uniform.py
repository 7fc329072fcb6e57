"""Uniform floats on an open interval: round to nearest, then clamp inward."""

from collections.abc import Callable

from isorand._core.distributions.base import Constraint, Distribution, ParameterKind
from isorand._core.dsl import F32, F64, I32, Value, clamp, constant, fma, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import (
    convert_to_unit_binade,
    sample_open_uniform,
    sample_rounded_uniform,
)
from isorand._core.math.casts import find_next_above, find_next_below


def sample_unit_interval(context: SamplingContext) -> Value:
    if context.dtype is context.dtype.compute_dtype:
        return sample_open_uniform(context)
    return clamp_to_open_interval(
        context, sample_rounded_uniform(context), constant(0, F64), constant(1, F64)
    )


def _clamp_inward(context: SamplingContext, x: Value, low: Value, high: Value) -> Value:
    first, last = find_next_above(low, context.dtype), find_next_below(high, context.dtype)
    is_empty, start = first > last, low.convert_to(x.type)
    return clamp(x, where(is_empty, start, first), where(is_empty, start, last))


def _clamp_lazily(
    context: SamplingContext,
    compute_fast: Callable[[], Value],
    compute_exact: Callable[[], Value],
    low: Value,
    high: Value,
) -> Value:
    """Clamp `compute_exact()` inward. `compute_fast()` must equal it or be outside (low, high)."""

    def compute_clamped() -> Value:
        return _clamp_inward(context, compute_exact(), low, high)

    # Scalar limits are computed once. With arrays it is cheaper to test that neither is reached.
    if low.lane_count == high.lane_count == 1 or context.dtype is not context.dtype.compute_dtype:
        return compute_clamped()
    x = compute_fast()
    # Exclude 0, because clamping can change the sign of a zero that equals a limit.
    is_interior = (x > low.convert_to(x.type)) & (x < high.convert_to(x.type)) & (x != 0)
    return context.branch_to_fallback(~is_interior, compute_clamped, x)


def clamp_to_open_interval(context: SamplingContext, x: Value, low: Value, high: Value) -> Value:
    """Clamp `x` to the dtype's values strictly between two float64s; `low` if there are none."""
    return _clamp_lazily(context, lambda: x, lambda: x, low, high)


def map_to_interval(
    context: SamplingContext, transform: Callable[[Value, Value], Value], low: Value, high: Value
) -> Value:
    """Return `transform(length_scale, inverse_scale)`, clamped strictly inside (low, high).

    `length_scale` is 1/2 if `high - low` overflows the compute dtype, and otherwise 1. `transform`
    multiplies its lengths by it, and must not consume random words.
    """

    def transform_scaled() -> Value:
        overflows = high - low > context.dtype.compute_dtype.max_value
        length_scale = where(overflows, low.make_constant(0.5), 1)
        return transform(length_scale, where(overflows, constant(2, context.float_type), 1))

    def transform_unscaled() -> Value:
        return transform(low.make_constant(1), constant(1, context.float_type))

    return _clamp_lazily(context, transform_unscaled, transform_scaled, low, high)


def sample_uniform(context: SamplingContext, low: Value, high: Value) -> Value:
    # The same value as `sample_rounded_uniform`, as `step * significand + start`, so that
    # `inverse_scale` multiplies two constants instead of every sample.
    if context.float_type == F64:
        significand, step, start = convert_to_unit_binade(context.sample_u64()), 1.0, 2.0**-53 - 1
    else:
        significand, step, start = (
            (context.sample_u32() >> 1).bitcast_to(I32).convert_to(F32),
            2.0**-31,
            2.0**-32,
        )

    def transform_unit(length_scale: Value, inverse_scale: Value) -> Value:
        u = fma(significand, inverse_scale * step, inverse_scale * start)
        return fma(
            u,
            (high * length_scale - low * length_scale).convert_to(context.float_type),
            low.convert_to(context.float_type),
        )

    return map_to_interval(context, transform_unit, low, high)


def require_finite_interval(low: str, high: str) -> tuple[Constraint, ...]:
    return tuple(
        Constraint((bound,), "be finite in {dtype}", lambda dtype, x: abs(x) <= dtype.max_value)
        for bound in (low, high)
    )


ORDERED_BOUNDS_CONSTRAINT = Constraint(
    ("low", "high"), "satisfy low <= high", lambda _, low, high: low <= high
)
RANDOM = Distribution(
    "random",
    sample_unit_interval,
    is_engine_bound=True,
    algorithm="scaled words, clamped inside the interval",
)
UNIFORM = Distribution(
    "uniform",
    sample_uniform,
    {"low": ParameterKind.DOUBLE, "high": ParameterKind.DOUBLE},
    (*require_finite_interval("low", "high"), ORDERED_BOUNDS_CONSTRAINT),
    is_engine_bound=True,
    algorithm="scaled words, clamped inside the interval",
)
