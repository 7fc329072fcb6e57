"""Dropout and the Gumbel softmax."""

import torch

from isorand._core.arrays.conversion import convert_scalar
from isorand._core.integrations.lazy_fold_in import LazyFoldInGenerator
from isorand._core.integrations.torch.operators import compute_dropout, compute_gumbel_logits
from isorand._docstrings import add_shared_docs
from isorand.generator import Generator

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MIN_TEMPERATURE = 2.0**-126  # its reciprocal is finite in float32
_LAYER_DOCS = """
    Parameters
    ----------
    x : torch.Tensor
        The input, on a CPU or a CUDA device.
    p : float, default 0.5
        The probability that an element is zeroed.
    key : isorand.Generator, optional
        The stream of the noise, usually from ``fold_in``. It is read at offset 0 and not advanced.
        By default the noise follows ``torch.manual_seed``.
    """


def _validate_inputs(x: object, name: str, key: object) -> None:
    if not isinstance(x, torch.Tensor) or x.dtype not in _FLOAT_DTYPES:
        actual = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
        raise TypeError(
            f"{name} must be a float64, float32, float16 or bfloat16 tensor; got {actual}"
        )
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        raise ValueError(f"{name} is on {x.device}; it must be on a CPU or a CUDA device")
    if x.layout is not torch.strided or x.is_nested or hasattr(x, "device_mesh"):
        raise TypeError(
            f"{name} must be a dense tensor, and not a sparse, nested or distributed one"
        )
    if key is not None and not isinstance(key, (Generator, LazyFoldInGenerator)):
        raise TypeError(f"key must be an isorand Generator, as from fold_in; got {key!r:.80}")


def _convert_to_float(value: object, name: str) -> float:
    return float(value) if isinstance(value, (float, int)) else convert_scalar(value, name)


def _validate_probability(p: object) -> float:
    probability = _convert_to_float(p, "p")
    if not 0 <= probability <= 1:
        raise ValueError(f"p must lie in [0, 1]; got p={p}")
    return probability


@add_shared_docs(_LAYER_DOCS)
def dropout(
    x: torch.Tensor, p: float = 0.5, training: bool = True, *, key: Generator | None = None
) -> torch.Tensor:
    """Zero each element with probability `p`, and scale the others by ``1 / (1 - p)``.

    The backward pass recomputes the mask, so none is stored. With `key`, an element is zeroed
    where ``key.bernoulli(p, size=x.shape)`` at offset 0 is true.

    Parameters
    ----------
    training : bool, default True
        If False, `x` is returned as it is.

    Returns
    -------
    torch.Tensor
        A tensor with the shape, dtype and device of `x`.

    Raises
    ------
    ValueError
        If `p` is outside [0, 1].
    TypeError
        If `x` is not a dense tensor of floats, or `key` is not a generator.

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> isorand.torch.dropout(torch.ones(6), 0.5, key=isorand.default_rng(42).fold_in(0))
    tensor([0., 0., 2., 2., 0., 0.])
    """
    if type(p) is not float or not 0.0 <= p <= 1.0:
        p = _validate_probability(p)
    if not training:
        return x
    _validate_inputs(x, "x", key)
    return compute_dropout(x, p, key) if p else x


@add_shared_docs(_LAYER_DOCS)
class Dropout(torch.nn.Dropout):  # type: ignore[misc]
    """`dropout` as a module, and a subclass of ``torch.nn.Dropout``.

    Parameters
    ----------
    inplace : bool, default False
        Accepted for compatibility with PyTorch. The input is never overwritten.

    Raises
    ------
    ValueError
        If `p` is outside [0, 1].

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> isorand.torch.Dropout(0.5).eval()(torch.ones(3))
    tensor([1., 1., 1.])
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(_validate_probability(p))

    @add_shared_docs(_LAYER_DOCS)
    def forward(self, x: torch.Tensor, *, key: Generator | None = None) -> torch.Tensor:
        """Apply `dropout` in training mode, and return the input in evaluation mode.

        Returns
        -------
        torch.Tensor
            A tensor with the shape, dtype and device of `x`.

        Examples
        --------
        >>> import isorand.torch
        >>> import torch
        >>> isorand.torch.Dropout(0.5)(torch.ones(6), key=isorand.default_rng(42).fold_in(0))
        tensor([0., 0., 2., 2., 0., 0.])
        """
        return dropout(x, self.p, self.training, key=key)


@add_shared_docs(_LAYER_DOCS)
def gumbel_softmax(
    logits: torch.Tensor,
    tau: "float | torch.Tensor" = 1.0,
    hard: bool = False,
    *,
    dim: int = -1,
    key: Generator | None = None,
) -> torch.Tensor:
    """Draw a differentiable relaxation of a categorical sample.

    It is the softmax of ``(logits + noise) / tau``, where the noise is standard Gumbel.

    Parameters
    ----------
    logits : torch.Tensor
        Unnormalized log probabilities.
    tau : float or torch.Tensor, default 1.0
        The temperature. A tensor may require grad, and gives NaN where it is not positive.
    hard : bool, default False
        Whether the result is exactly one-hot. It then has the gradient of the soft result.
    dim : int, default -1
        The axis of the categories.

    Returns
    -------
    torch.Tensor
        A tensor like `logits` that sums to 1 along `dim`.

    Raises
    ------
    ValueError
        If `tau` is a number that is not positive in float32.
    TypeError
        If `logits` is not a dense tensor of floats, or `key` is not a generator.

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> key = isorand.default_rng(42).fold_in(0)
    >>> isorand.torch.gumbel_softmax(torch.tensor([0.0, 1.0, 2.0]), hard=True, key=key)
    tensor([0., 0., 1.])
    """
    _validate_inputs(logits, "logits", key)
    if isinstance(tau, torch.Tensor):
        # Validating `tau` on a GPU would synchronize, so an invalid value gives NaN.
        scores = compute_gumbel_logits(logits, 1.0, key) / tau.where(tau > 0, torch.nan)
    elif _convert_to_float(tau, "tau") >= _MIN_TEMPERATURE:
        scores = compute_gumbel_logits(logits, _convert_to_float(tau, "tau"), key)
    else:
        raise ValueError(f"tau must be above 0 in float32; got tau={tau}")
    probabilities = scores.softmax(dim).to(logits.dtype)
    if not hard or not probabilities.numel():
        return probabilities
    # The difference is 0 except for NaN, and propagates the gradient.
    zeros, index = probabilities - probabilities.detach(), scores.argmax(dim, keepdim=True)
    return zeros.scatter_add_(dim, index, torch.ones_like(index, dtype=zeros.dtype))
