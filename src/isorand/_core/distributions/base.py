"""The definition of a distribution: its sampler, its parameters and their constraints."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from isorand._core.dsl import F64, Type, Value
from isorand._core.dtypes import COUNT_DTYPES, FLOAT_DTYPES, INT64, DType


class ParameterKind(Enum):
    """The form in which a sampler receives a parameter."""

    REAL = "rounded to the compute dtype"
    DOUBLE = "float64"
    INTEGER = "a 128-bit integer"


class FallbackSource(Enum):
    """Why a fast path defers about 0.4% of its lanes or more."""

    REJECTION = "a rejection method, in every dtype"
    ZIGGURAT = "a ziggurat, in float64"


class Constraint(NamedTuple):
    """A condition on the parameters in `parameter_names`.

    `predicate(dtype, *values)` must accept both Python numbers and `Value`s, because scalars are
    validated on the host and arrays in the kernel.
    """

    parameter_names: tuple[str, ...]
    text: str  # completes "<names> must ..."; formatted with `dtype`
    predicate: Callable[..., Any]
    suggests_dtype: bool = False  # whether the error names a wider dtype that satisfies it


@dataclass(frozen=True, eq=False, repr=False)
class Distribution:
    """An elementwise distribution, with the properties that kernels are specialized on."""

    name: str
    sampler: Callable[..., Value]  # called as sampler(context, *parameters)
    parameters: dict[str, ParameterKind] = field(default_factory=dict)
    constraints: tuple[Constraint, ...] = ()
    dtypes: tuple[DType, ...] = FLOAT_DTYPES
    default_dtype: DType | None = None  # None means the generator's float dtype
    positions_per_block: int = 4  # consecutive positions that share a Philox block
    # Whether a sample usually consumes at most one 32-bit word, for every dtype.
    uses_one_word: bool = False
    # Whether the constraints are checked when the output has no elements.
    validates_empty_output: bool = True
    # Maps the parameters to a `DiscreteDistribution`, from which kernels build a guide table.
    describe_discrete: Callable[..., Any] | None = None
    # Whether the float64 sampler needs more registers than a GPU thread has.
    has_high_register_pressure: bool = False
    # Whether the float64 fast path is usually ziggurats and a few more operations.
    has_short_fast_path: bool = False
    # Whether a GPU's float64 fast path is about as fast as its stores.
    is_store_bound: bool = False
    # Whether the float32 fast path is a chain of lookups and polynomials, which more lanes overlap.
    is_latency_bound: bool = False
    # Whether the float32 sampler takes only a few operations for each word, as a uniform does.
    is_engine_bound: bool = False
    fallback_source: FallbackSource | None = None  # None if fallbacks are rarer
    # For `Plan.info`; a pair is float32's and float64's. Naming it registers a public operation.
    algorithm: str | tuple[str, str] = ""
    # These are for user-defined samplers.
    can_fail: bool = False  # whether the kernel may report an error with only scalar parameters
    has_variable_cost: bool = False  # as for `KernelLaunch`
    has_several_results: bool = False
    max_lane_count: int = 64  # of a CPU's step

    def __repr__(self) -> str:
        return self.name

    def get_compute_type(self, dtype: DType) -> Type:
        """Return the sampler's float type: always F64 for counts, which `dtype` must not affect."""
        return F64 if self.default_dtype else dtype.compute_dtype.storage_type


def require_finite(name: str) -> Constraint:
    return Constraint(
        (name,),
        "be finite in {dtype.compute_dtype}",
        lambda dtype, x: abs(x) <= dtype.compute_dtype.max_value,
    )


def require_non_negative(name: str) -> Constraint:
    text = "be at least 0 and finite in {dtype.compute_dtype}"
    return Constraint(
        (name,), text, lambda dtype, x: (x >= 0) & (x <= dtype.compute_dtype.max_value)
    )


def require_positive(name: str) -> Constraint:
    """Require a finite value that is still positive after rounding to the compute dtype."""
    text = "be above 0 and finite in {dtype.compute_dtype}"
    return Constraint(
        (name,),
        text,
        lambda dtype, x: (
            (x > dtype.compute_dtype.smallest_positive / 2) & (x <= dtype.compute_dtype.max_value)
        ),
    )


def define_continuous(
    name: str,
    sampler: Callable[..., Value],
    *constraints: Constraint,
    algorithm: str | tuple[str, str],
    has_high_register_pressure: bool = False,
    has_short_fast_path: bool = False,
    is_store_bound: bool = False,
    is_latency_bound: bool = False,
    fallback_source: FallbackSource | None = None,
) -> Distribution:
    """Define a continuous distribution from one constraint per parameter, in parameter order."""
    parameters = {constraint.parameter_names[0]: ParameterKind.REAL for constraint in constraints}
    return Distribution(
        name,
        sampler,
        parameters,
        constraints,
        has_high_register_pressure=has_high_register_pressure,
        has_short_fast_path=has_short_fast_path,
        is_store_bound=is_store_bound,
        is_latency_bound=is_latency_bound,
        fallback_source=fallback_source,
        algorithm=algorithm,
    )


def define_discrete(
    name: str,
    sampler: Callable[..., Value],
    parameters: dict[str, ParameterKind],
    *constraints: Constraint,
    algorithm: str,
    describe_discrete: Callable[..., Any] | None = None,
    uses_one_word: bool = False,
    has_high_register_pressure: bool = False,
    is_latency_bound: bool = False,
    fallback_source: FallbackSource | None = None,
) -> Distribution:
    """Define a distribution of counts, which are int64 by default."""
    uses_one_word, has_high_register_pressure = (
        x or describe_discrete is not None for x in (uses_one_word, has_high_register_pressure)
    )
    return Distribution(
        name,
        sampler,
        parameters,
        constraints,
        COUNT_DTYPES,
        INT64,
        uses_one_word=uses_one_word,
        describe_discrete=describe_discrete,
        is_latency_bound=is_latency_bound,
        has_high_register_pressure=has_high_register_pressure,
        fallback_source=fallback_source,
        algorithm=algorithm,
    )


def require_probability(name: str) -> Constraint:
    return Constraint((name,), "lie in [0, 1]", lambda _, p: (p >= 0) & (p <= 1))
