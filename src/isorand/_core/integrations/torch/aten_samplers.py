"""Kernels for ATen's sampling operators. PyTorch's other samplers are composites of these.

A call with a nonempty output takes exactly one state from its generator, on any device. Samples are
indexed in C order, so their values do not depend on the strides of the output.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from isorand._core.distributions import aten
from isorand._core.integrations.torch.aten_generators import draw_operator_state
from isorand._core.integrations.torch.aten_kernels import (
    Kernel,
    raise_original_error,
    replace_kernel,
)
from isorand._core.integrations.torch.explicit_state import run_from_state
from isorand._core.operations.elementwise import ElementwiseOperation
from isorand._core.operations.inverse_cdf import InverseCdfOperation
from isorand._core.operations.operation import Operation
from isorand._core.operations.registry import OPERATIONS

BERNOULLI = ElementwiseOperation(aten.ATEN_BERNOULLI)
_BINOMIAL = ElementwiseOperation(aten.ATEN_BINOMIAL)
_CAUCHY = ElementwiseOperation(aten.ATEN_CAUCHY)
_EXPONENTIAL = ElementwiseOperation(aten.ATEN_EXPONENTIAL)
_GAMMA = ElementwiseOperation(aten.ATEN_GAMMA)
_GEOMETRIC = ElementwiseOperation(aten.ATEN_GEOMETRIC)
_INTEGRAL_FLOAT = ElementwiseOperation(aten.INTEGRAL_FLOAT)
_INVERSE_CDF = InverseCdfOperation()
_LOGNORMAL = ElementwiseOperation(aten.ATEN_LOGNORMAL)
_NORMAL = ElementwiseOperation(aten.ATEN_NORMAL)
_POISSON = ElementwiseOperation(aten.ATEN_POISSON)
_RANKING_KEY = ElementwiseOperation(aten.RANKING_KEY)

SIGNIFICAND_BITS = {torch.float64: 53, torch.float32: 24, torch.float16: 11, torch.bfloat16: 8}
_MAX_FLOATS = {dtype: torch.finfo(dtype).max for dtype in SIGNIFICAND_BITS}
_FULL_RANGE_DTYPES = (torch.int64, torch.float64, torch.float32, torch.bfloat16)
_MIN_INT64, _MAX_INT64 = -(2**63), 2**63 - 1
_MAX_CATEGORY_COUNT = 2**24  # PyTorch's limit


def _replace_sampler(*names: str) -> Callable[[Kernel], Kernel]:
    """Like `replace_kernel`, but a `ValueError` or `TypeError` becomes PyTorch's error."""

    def add_sampler(sampler: Kernel) -> Kernel:
        for name in names:
            replace_kernel(name)(_translate_errors(name, sampler))
        return sampler

    return add_sampler


def _translate_errors(name: str, sampler: Kernel) -> Kernel:
    def run_sampler(*arguments: object, **options: object) -> Any:
        try:
            return sampler(*arguments, **options)
        except (ValueError, TypeError) as error:
            message = f"{name}: {error}"
        raise_original_error(name, arguments, options)
        raise RuntimeError(message)

    return run_sampler


def fill_tensor(
    operation: Operation,
    out: torch.Tensor,
    generator: torch.Generator | None,
    arguments: dict[str, Any],
    check: bool = True,
) -> torch.Tensor:
    """Fill and return `out`. Without `check`, or in a CUDA graph, errors give NaN or -1."""
    if out.numel():
        state = draw_operator_state(out, generator)
        # The caller supplies the derivative, and increments the version.
        alias = out.data if out.requires_grad else out
        run_from_state(
            operation, state, arguments, out.device, out=alias, check=check and type(state) is tuple
        )
    return out


def _require_argument(is_valid: bool, message: str, *values: object) -> None:
    if not is_valid:
        raise ValueError(message.format(*values))


def _require_float(tensor: torch.Tensor) -> None:
    if tensor.dtype not in SIGNIFICAND_BITS:
        raise TypeError(f"dtype must be float64, float32, float16 or bfloat16; got {tensor.dtype}")


def _require_same_device(tensor: torch.Tensor, other: torch.Tensor) -> None:
    if tensor.device != other.device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device; got {tensor.device} and {other.device}"
        )


def _convert_to_array(parameter: torch.Tensor) -> torch.Tensor:
    """A 0-d CPU tensor would be validated as a number, unlike the same tensor on a GPU."""
    return parameter if parameter.ndim else parameter.unsqueeze(0)


def _resize_output(out: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if out.shape != shape and out.numel():
        warnings.warn(
            f"An output with one or more elements was resized from {list(out.shape)} to "
            f"{list(shape)}; pass an `out` of that shape, or an empty one",
            stacklevel=1,
        )
    return out.resize_(shape) if out.shape != shape else out


@_replace_sampler("uniform_")
def fill_uniform(
    out: torch.Tensor,
    low: float = 0.0,
    high: float = 1.0,
    *,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    parts = torch.view_as_real(out) if out.is_complex() else out
    _require_float(parts)
    limit = _MAX_FLOATS[parts.dtype]
    if not (-limit <= low <= high <= limit and high - low <= limit):
        raise ValueError(f"from={low} and to={high} must be an interval within {parts.dtype}")
    fill_tensor(OPERATIONS["uniform"], parts, generator, {"low": low, "high": high})
    return out


@_replace_sampler("normal_")
def fill_normal(
    out: torch.Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    _require_argument(std >= 0, "std must be at least 0; got {}", std)
    parts = out
    if out.is_complex():  # each part has half of the variance
        parts, std = torch.view_as_real(out), std / math.sqrt(2)
    fill_tensor(_NORMAL, parts, generator, {"loc": mean, "scale": std})
    return out


@_replace_sampler(
    *(
        f"normal.{overload}{suffix}"
        for overload in ("Tensor_float", "float_Tensor", "Tensor_Tensor")
        for suffix in ("", "_out")
    )
)
def draw_normal(
    mean: torch.Tensor | float,
    std: Any = 1.0,
    *,
    generator: torch.Generator | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, torch.Tensor)]
    if has_std_tensor := isinstance(std, torch.Tensor):
        _require_argument(not std.is_complex(), "std must be real; got {}", std.dtype)
    else:
        _require_argument(std >= 0, "std must be at least 0; got {}", std)
    shape = torch.broadcast_tensors(*tensors)[0].shape
    out = tensors[0].new_empty(shape) if out is None else _resize_output(out, shape)
    for tensor in tensors:
        if tensor.ndim or not tensor.is_cpu:
            _require_same_device(out, tensor)
    if not out.is_complex():
        return fill_tensor(_NORMAL, out, generator, {"loc": mean, "scale": std}, has_std_tensor)
    # PyTorch adds a real mean to the real part only, and gives each part half of the variance.
    scale = std.unsqueeze(-1) if has_std_tensor else std
    noise = torch.empty_like(out)
    arguments = {"loc": 0.0, "scale": scale * math.sqrt(0.5)}
    fill_tensor(_NORMAL, torch.view_as_real(noise), generator, arguments)
    return torch.add(noise, mean, out=out)


@_replace_sampler("log_normal_")
def fill_lognormal(
    out: torch.Tensor,
    mean: float = 1.0,
    std: float = 2.0,
    *,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    _require_argument(std > 0, "std must be above 0; got {}", std)
    return fill_tensor(_LOGNORMAL, out, generator, {"mean": mean, "sigma": std})


@_replace_sampler("exponential_")
def fill_exponential(
    out: torch.Tensor, rate: float = 1.0, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    _require_argument(rate > 0, "lambd must be above 0; got {}", rate)
    return fill_tensor(_EXPONENTIAL, out, generator, {"scale": 1 / rate})


@_replace_sampler("cauchy_")
def fill_cauchy(
    out: torch.Tensor,
    median: float = 0.0,
    sigma: float = 1.0,
    *,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    _require_argument(sigma > 0, "sigma must be above 0; got {}", sigma)
    _require_float(out)
    return fill_tensor(_CAUCHY, out, generator, {"median": median, "sigma": sigma})


@_replace_sampler("geometric_")
def fill_geometric(
    out: torch.Tensor, p: float, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    _require_argument(0 < p < 1, "p must lie in (0, 1); got {}", p)
    return fill_tensor(_GEOMETRIC, out, generator, {"p": p})


@_replace_sampler("bernoulli_.float")
def fill_bernoulli(
    out: torch.Tensor, p: float = 0.5, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    _require_argument(0 <= p <= 1, "p must lie in [0, 1]; got {}", p)
    return fill_tensor(BERNOULLI, out, generator, {"p": p})


@_replace_sampler("bernoulli_.Tensor")
def fill_bernoulli_from_tensor(
    out: torch.Tensor, p: torch.Tensor, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    if out.numel():
        _require_float(p)
    if p.device != out.device:
        p = p.to(out.device)
    return fill_tensor(BERNOULLI, out, generator, {"p": p})


@_replace_sampler("bernoulli.out")
def draw_bernoulli(
    p: torch.Tensor, *, generator: torch.Generator | None = None, out: torch.Tensor
) -> torch.Tensor:
    return fill_bernoulli_from_tensor(out.resize_(p.shape), p, generator=generator)


def _round_down(number: int, bit_count: int) -> int:
    """Return the largest integer up to `number` that has at most `bit_count` significant bits."""
    shift = max(number.bit_length() - bit_count, 0)
    return number >> shift << shift


def _fill_integral_floats(
    out: torch.Tensor, low: int, high: int, generator: torch.Generator | None
) -> torch.Tensor:
    """Round the bounds inward, so that no sample rounds to a value outside [low, high]."""
    bit_count, limit = SIGNIFICAND_BITS[out.dtype], _MAX_FLOATS[out.dtype]
    low, high = -_round_down(-low, bit_count), _round_down(high, bit_count)
    if not -limit <= low <= high <= limit:
        raise ValueError(f"[{low}, {high}] must be an interval within {out.dtype}")
    return fill_tensor(_INTEGRAL_FLOAT, out, generator, {"low": low, "high": high})


@cache
def _get_integer_limits(dtype: torch.dtype) -> tuple[int, int]:
    if dtype is torch.bool:
        return 0, 1
    limits = torch.iinfo(dtype)
    return limits.min, min(limits.max, _MAX_INT64)


@_replace_sampler("random_.from")
def fill_integers(
    out: torch.Tensor, low: int, stop: int | None, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Without `stop`, the range ends at the largest consecutive integer of the dtype."""
    dtype = out.dtype
    is_full_range = stop is None and low == _MIN_INT64
    if is_full_range:
        _require_argument(dtype in _FULL_RANGE_DTYPES, "{} cannot hold the range of int64", dtype)
    if dtype in SIGNIFICAND_BITS:
        if is_full_range:
            return _fill_integral_floats(out, low, _MAX_INT64, generator)
        max_exact = 2 ** SIGNIFICAND_BITS[dtype]
        high = max_exact if stop is None else stop - 1
        _fill_integral_floats(out, low, high, generator)
        if low < -max_exact or high > max_exact:
            warnings.warn(
                f"[{low}, {high}] is out of bounds for a discrete uniform distribution in {dtype}, "
                f"whose integers are consecutive only up to {max_exact}",
                stacklevel=1,
            )
        return out
    min_value, max_value = _get_integer_limits(dtype)
    high = max_value if stop is None else stop - 1
    if not min_value <= low <= high <= max_value:
        raise ValueError(f"[{low}, {high}] must be an interval within {dtype}")
    arguments = {"low": low, "high": high, "endpoint": True}
    return fill_tensor(OPERATIONS["integers"], out, generator, arguments)


@_replace_sampler("random_", "random_.to")
def fill_integers_from_zero(
    out: torch.Tensor, stop: int | None = None, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    return fill_integers(out, 0, stop, generator=generator)


@_replace_sampler("randperm.generator_out")
def draw_permutation(
    count: int, *, generator: torch.Generator | None, out: torch.Tensor
) -> torch.Tensor:
    dtype = out.dtype
    if dtype in SIGNIFICAND_BITS:  # PyTorch lets bfloat16 round
        max_index = _MAX_INT64 if dtype is torch.bfloat16 else 2 ** SIGNIFICAND_BITS[dtype]
    else:
        max_index = -2 if dtype is torch.bool else _get_integer_limits(dtype)[1]
    _require_argument(0 <= count <= max_index + 1, "n={} must fit {}", count, dtype)
    out.resize_(count)
    is_index_dtype = dtype is torch.int64 or dtype is torch.int32
    indices = out if is_index_dtype else out.new_empty(count, dtype=torch.int64)
    fill_tensor(OPERATIONS["permutation"], indices, generator, {"x": count})
    return out if is_index_dtype else out.copy_(indices)


@_replace_sampler("multinomial", "multinomial.out")
def draw_categories(
    weights: torch.Tensor,
    count: int,
    replacement: bool = False,
    *,
    generator: torch.Generator | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    _require_float(weights)
    _require_argument(weights.ndim in (1, 2), "input must have 1 or 2 axes; got {}", weights.ndim)
    length = weights.shape[-1]
    _require_argument(0 < length <= _MAX_CATEGORY_COUNT, "{} categories are not allowed", length)
    is_count_valid = count > 0 and (replacement or count <= length)
    _require_argument(is_count_valid, "cannot draw {} of {} categories", count, length)
    shape = (*weights.shape[:-1], count)
    if out is None:
        out = weights.new_empty(shape, dtype=torch.int64)
    else:
        _require_same_device(out, weights)
        _require_argument(out.dtype is torch.int64, "out must be int64; got {}", out.dtype)
        out.resize_(shape)
    if replacement or count == 1:
        # As in PyTorch, one draw is stable under small changes of the weights, and many are cheap.
        operation = OPERATIONS["categorical"] if count == 1 else _INVERSE_CDF
        return fill_tensor(operation, out, generator, {"weights": weights.unsqueeze(-2)})
    arguments = {
        "weight": weights,
        "max_weight": weights.amax(-1, keepdim=True),
        "index": torch.arange(length, dtype=torch.int32, device=weights.device),
    }
    keys = weights.new_empty(weights.shape, dtype=torch.float64)
    return out.copy_(fill_tensor(_RANKING_KEY, keys, generator, arguments).topk(count).indices)


def _draw_like(
    operation: Operation, generator: torch.Generator | None, check: bool, **parameters: torch.Tensor
) -> torch.Tensor:
    """Return samples with the dtype and device of the first of the broadcast `parameters`."""
    first, *others = tensors = parameters.values()
    _require_float(first)
    out = first.new_empty(size=(torch.broadcast_tensors(*tensors)[0] if others else first).shape)
    if first.ndim and not others:
        return fill_tensor(operation, out, generator, parameters, check)
    arguments = {name: _convert_to_array(tensor) for name, tensor in parameters.items()}
    fill_tensor(operation, _convert_to_array(out), generator, arguments, check)
    return out


@_replace_sampler("poisson")
def draw_poisson(rate: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    return _draw_like(_POISSON, generator, True, lam=rate)


@_replace_sampler("binomial")
def draw_binomial(
    count: torch.Tensor, p: torch.Tensor, generator: torch.Generator | None = None
) -> torch.Tensor:
    _require_same_device(count, p)
    _require_argument(count.dtype is p.dtype, "count is {}, but prob is {}", count.dtype, p.dtype)
    return _draw_like(_BINOMIAL, generator, False, n=count, p=p)


@_replace_sampler("_standard_gamma")
def draw_gamma(shape: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    return _draw_like(_GAMMA, generator, False, shape=shape)


@_replace_sampler("_sample_dirichlet")
def draw_dirichlet(alpha: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    """Samples lie strictly inside (0, 1), so that their `log_prob` is finite."""
    _require_float(alpha)
    min_alpha = 1e-300 if alpha.dtype is torch.float64 else 1e-34  # which `dirichlet` accepts
    out = _draw_like(OPERATIONS["dirichlet"], generator, False, alpha=alpha.clamp_min(min_alpha))
    limits = torch.finfo(alpha.dtype)
    return out.clamp_(limits.tiny, 1 - limits.eps / 2)


@_replace_sampler("rrelu_with_noise", "rrelu_with_noise.out")
def apply_rrelu(
    x: torch.Tensor,
    noise: torch.Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """In training, store each element's slope in `noise`."""
    _require_argument(x.shape == noise.shape, "noise must have the shape {}", x.shape)
    out = x.new_empty(x.shape) if out is None else _resize_output(out, x.shape)
    if training:
        _require_float(x)
        fill_uniform(noise, float(lower), float(upper), generator=generator)
        return torch.mul(x, noise.masked_fill_(~(x <= 0), 1), out=out)
    return torch.ops.aten.leaky_relu.out(x, (lower + upper) / 2, out=out)


@_replace_sampler("rrelu_with_noise_")
def apply_rrelu_in_place(x: torch.Tensor, *arguments: object) -> torch.Tensor:
    return apply_rrelu(x, *arguments, out=x)
