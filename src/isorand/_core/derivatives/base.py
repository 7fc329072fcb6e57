"""The definition of a derivative, and its vector-Jacobian product as an elementwise kernel."""

from collections.abc import Callable
from typing import NamedTuple

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dsl import Value, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.casts import get_invalid_sentinel


class Derivative(NamedTuple):
    """The derivative of a sample with respect to one parameter."""

    # Called as compute(context, *parameters, *extra_inputs). None is the constant 1.
    compute: Callable[..., Value] | None
    extra_inputs: tuple[str, ...] = ()


UNIT_DERIVATIVE = Derivative(None)


def multiply_absorbing_zero(a: Value, b: Value) -> Value:
    """Return a * b, or 0 if either is 0: a factor that overflowed must not produce NaN."""
    return where((a == 0) | (b == 0), 0, a * b)


def apply_chain_rule(context: SamplingContext, grad_output: Value, derivative: Value) -> Value:
    """Return the product, which is 0 where `grad_output` is. NaN has one payload on all targets."""
    product = where((grad_output == 0) & (derivative == derivative), 0, grad_output * derivative)
    return where(product == product, product, get_invalid_sentinel(context.dtype))


def define_gradient(
    distribution: Distribution,
    parameter_name: str,
    derivative: Derivative,
    subtrahend_names: tuple[str, ...] = (),
) -> Distribution:
    """Return the distribution whose sample is `grad_output` times the derivative.

    Its parameters are `grad_output`, the values to subtract from it in turn, the parameters of
    `distribution`, and the extra inputs. Its dtype must be the compute dtype of the draw.
    """
    compute_derivative = derivative.compute
    assert compute_derivative is not None

    def compute_gradient(context: SamplingContext, grad_output: Value, *inputs: Value) -> Value:
        for subtrahend in inputs[: len(subtrahend_names)]:
            grad_output = grad_output - subtrahend
        derivative = compute_derivative(context, *inputs[len(subtrahend_names) :])
        return apply_chain_rule(context, grad_output, derivative)

    return Distribution(
        f"{distribution.name}_{parameter_name}_gradient",
        compute_gradient,
        {
            **dict.fromkeys(("grad_output", *subtrahend_names), ParameterKind.REAL),
            **distribution.parameters,
            **dict.fromkeys(derivative.extra_inputs, ParameterKind.REAL),
        },
        distribution.constraints,
        positions_per_block=distribution.positions_per_block,
        has_high_register_pressure=True,
    )
