"""`compute_moments` and `compute_histogram` as one custom call each, for JAX's transformations."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from isorand._core.arrays import jax_adapter
from isorand._core.arrays.placement import get_placement
from isorand._core.arrays.view import CPU
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dispatch.reductions import ReductionCall
from isorand._core.dtypes import FLOAT64, INT64
from isorand._core.integrations.jax.descriptor import get_reduction
from isorand._core.integrations.jax.methods import convert_and_draw
from isorand._core.runtime.generator_state import GeneratorState
from isorand.errors import UnsupportedError

_ResultT = TypeVar("_ResultT")


def is_traced(state: GeneratorState, values: Sequence[Any]) -> bool:
    """Return whether the host cannot run a reduction, which it would divide into short calls."""
    is_staged = jax_adapter.get_staging_trace() is not None
    return is_staged or state.jax_keys is not None or jax_adapter.contains_tracer(values)


def run_reduction(
    call: ReductionCall, state: GeneratorState, create_result: Callable[[Any], _ResultT]
) -> _ResultT:
    """The sums have 64 bits, and only the results are narrowed to JAX's default dtype."""
    operation = get_reduction(call.load_dispatcher()[0].name, call.sampler)
    result_dtype = jax_adapter.canonicalize_dtype(INT64 if call.bins else FLOAT64)
    if call.bins and call.sample_count > result_dtype.max_value:
        raise UnsupportedError(
            f"counts of sample_count={call.sample_count} samples may not fit {result_dtype}; "
            + jax_adapter.ENABLE_X64_HINT
        )
    options: tuple[Any, ...] = call.sample_count, None
    table: tuple[Any, ...] = ()
    if call.bins:
        options += call.bins.options
        table = (call.bins.get_table(get_placement("numpy", CPU)),)
    parameters = zip(call.values, call.sampler.parameters.values(), strict=True)
    values = [value if x.is_numeric else None for value, x in parameters]
    common = CommonArguments(state, None, None, None, None, None, False)
    arguments = *values, options, 0, None, create_result, *table
    return convert_and_draw(operation, common, arguments, result_dtype.name)  # type: ignore[no-any-return]
