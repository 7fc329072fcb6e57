"""Noise fused with the read of an input array: dropout, and Gumbel noise for logits."""

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.distributions.bernoulli import sample_bernoulli
from isorand._core.distributions.gumbel import sample_gumbel
from isorand._core.dsl import Value, fma, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.casts import convert_to_storage, get_invalid_sentinel


def _convert_to_output(context: SamplingContext, x: Value) -> Value:
    """Convert `x` to the output's storage type. NaN payloads vary by target, so use one NaN."""
    return where(x != x, get_invalid_sentinel(context.dtype), convert_to_storage(x, context.dtype))


def apply_dropout(context: SamplingContext, x: Value, p: Value) -> Value:
    """Return x * 0 with probability `p`, and otherwise x / (1 - p)."""
    scale = where(p < 1, 1 / (1 - p), 0).convert_to(context.float_type)
    # Multiply by the mask, as PyTorch does: a dropped inf or NaN is NaN, and a dropped -1 is -0.
    masked = x * fma(sample_bernoulli(context, p).convert_to(context.float_type), -scale, scale)
    return _convert_to_output(context, masked)


def add_gumbel_noise(context: SamplingContext, x: Value, tau: Value) -> Value:
    """Return (x + G) / tau, for a standard Gumbel variate G."""
    return _convert_to_output(
        context,
        sample_gumbel(context, x, x.make_constant(1)) * (1 / tau).convert_to(context.float_type),
    )


DROPOUT = Distribution(
    "dropout",
    apply_dropout,
    {"x": ParameterKind.REAL, "p": ParameterKind.DOUBLE},
    positions_per_block=8,
    uses_one_word=True,
)
GUMBEL_LOGITS = Distribution(
    "gumbel_logits", add_gumbel_noise, {"x": ParameterKind.REAL, "tau": ParameterKind.DOUBLE}
)
