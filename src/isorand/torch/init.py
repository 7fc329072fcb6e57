"""`torch.nn.init`'s random initializers, independent of the device and of sharding."""

import math
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.graph import increment_version
from torch.utils._python_dispatch import _disable_current_modes

from isorand._core.arrays.conversion import convert_scalar
from isorand._core.arrays.dtensor import get_local_blocks, get_local_shard, is_dtensor
from isorand._core.arrays.torch_transformations import get_tracer_name, require_untraced
from isorand._core.dtypes import FLOAT_DTYPES, resolve_dtype
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.integrations.lazy_fold_in import LazyFoldInGenerator
from isorand._core.integrations.torch.noise_state import draw_host_state
from isorand._core.validation import validate_choice
from isorand._docstrings import add_shared_docs
from isorand.generator import Generator

__all__ = [
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
]
_INITIALIZER_DOCS = """
    Parameters
    ----------
    tensor : torch.Tensor
        The tensor of floats to fill. A DTensor receives its shard of the unsharded weights.
    mean : float, default 0.0
        The mean of the normal distribution.
    std : float, default 1.0
        The standard deviation of the normal distribution.
    gain : float, default 1.0
        A factor that scales the result.
    a : float, default 0
        The negative slope of the leaky ReLU that follows the layer.
    mode : {"fan_in", "fan_out"}, default "fan_in"
        Whether the variance is preserved in the forward or in the backward pass.
    nonlinearity : str, default "leaky_relu"
        The name of the activation function that follows the layer.
    generator : isorand.Generator, optional
        Its offset advances by the unsharded element count. By default the samples follow
        ``torch.manual_seed``, and every rank must then have the same seed.

    Returns
    -------
    torch.Tensor
        `tensor`.

    Raises
    ------
    ValueError
        If a parameter is out of range.
    TypeError
        If `tensor` is not a tensor of floats, or `generator` is not an isorand generator.
    """


def _validate_tensor(tensor: object) -> bool:
    """Raise unless `tensor` can be initialised, and return whether it has storage."""
    if not isinstance(tensor, torch.Tensor) or resolve_dtype(tensor.dtype) not in FLOAT_DTYPES:
        raise TypeError(f"tensor must be a tensor of floats; got {tensor!r:.80}")
    has_storage = not (tensor.is_meta or is_fake(tensor))
    if has_storage or get_tracer_name():
        require_untraced("an initialiser")
    return has_storage


@hide_from_dynamo
def _fill_tensor(
    tensor: torch.Tensor, generator: Generator | None, method_name: str, *parameters: object
) -> torch.Tensor:
    has_storage = _validate_tensor(tensor)
    if generator is None:
        with _disable_current_modes():
            generator = Generator(draw_host_state())
    elif not isinstance(generator, Generator | LazyFoldInGenerator):
        raise TypeError(f"generator must be an isorand Generator; got {generator!r:.80}")
    draw_samples = getattr(generator, method_name)
    if not has_storage:
        # Advance the offset anyway, so that it stays equal on ranks that hold different layers.
        size, dtype = int(tensor.numel()), tensor.dtype
        with _disable_current_modes():
            empty = torch.empty(0, dtype=dtype, device="cpu")
            draw_samples(*parameters, size=size, shard=slice(0), out=empty)
        return tensor
    # The native dispatcher declines a tensor that requires grad. `detach` shares its version.
    out = tensor.detach() if type(tensor) is torch.nn.Parameter else tensor
    with torch.no_grad():
        draw_samples(*parameters, out=out)
    return tensor


def _compute_fans(tensor: torch.Tensor) -> tuple[int, int]:
    """Return fan_in and fan_out: each channel count times the size of the convolution kernel."""
    if len(tensor.shape) < 2:
        raise ValueError(
            f"a fan needs two axes or more; the tensor has shape {tuple(tensor.shape)}"
        )
    output_channels, input_channels, *kernel_shape = tensor.shape
    return input_channels * math.prod(kernel_shape), output_channels * math.prod(kernel_shape)


def _compute_xavier_std(tensor: torch.Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_compute_fans(tensor)), 1))


def _compute_kaiming_std(tensor: torch.Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fan = _compute_fans(tensor)[validate_choice(mode, "mode", ("fan_in", "fan_out")) == "fan_out"]
    return float(torch.nn.init.calculate_gain(nonlinearity, a)) / math.sqrt(max(fan, 1))


def _fill_centered_uniform(
    tensor: torch.Tensor, std: float, generator: Generator | None
) -> torch.Tensor:
    bound = math.sqrt(3) * std
    return uniform_(tensor, -bound, bound, generator)


def _orthonormalize_matrix(matrix: torch.Tensor) -> Any:
    """Orthonormalize the columns, or the rows of a wide matrix, in order as Gram-Schmidt does.

    Making the diagonal of R positive removes the dependence on the QR algorithm's signs. For a
    matrix of standard normal samples, the result then has the uniform (Haar) distribution.
    """
    if matrix.shape[0] < matrix.shape[1]:
        return _orthonormalize_matrix(matrix.T).T
    q, r = torch.linalg.qr(matrix)
    return q.mul_(torch.where(r.diagonal() < 0, -1, 1))


@add_shared_docs(_INITIALIZER_DOCS)
def uniform_(
    tensor: torch.Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> torch.Tensor:
    """Fill a tensor with uniform samples from the open interval (a, b).

    Parameters
    ----------
    a : float, default 0.0
        The lower bound.
    b : float, default 1.0
        The upper bound.

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> rng = isorand.default_rng(42)
    >>> isorand.torch.init.uniform_(torch.empty(3), -1, 1, generator=rng)
    tensor([ 0.2259, -0.0628, -0.8535])
    """
    return _fill_tensor(tensor, generator, "uniform", a, b)


@add_shared_docs(_INITIALIZER_DOCS)
def normal_(
    tensor: torch.Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> torch.Tensor:
    """Fill a tensor with normal samples.

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> rng = isorand.default_rng(42)
    >>> isorand.torch.init.normal_(torch.empty(3), std=0.02, generator=rng)
    tensor([-0.0057,  0.0016,  0.0290])
    """
    return _fill_tensor(tensor, generator, "normal", mean, std)


@add_shared_docs(_INITIALIZER_DOCS)
def trunc_normal_(
    tensor: torch.Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> torch.Tensor:
    """Fill a tensor with normal samples conditioned on the open interval (a, b).

    As in PyTorch, the bounds are absolute values, not multiples of `std`.

    Parameters
    ----------
    a : float, default -2.0
        The lower bound.
    b : float, default 2.0
        The upper bound.

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> rng = isorand.default_rng(42)
    >>> isorand.torch.init.trunc_normal_(torch.empty(3), generator=rng)
    tensor([ 0.2736, -0.0752, -1.3246])
    """
    return _fill_tensor(tensor, generator, "truncated_normal", mean, std, a, b)


@add_shared_docs(_INITIALIZER_DOCS)
def xavier_uniform_(
    tensor: torch.Tensor, gain: float = 1.0, generator: Generator | None = None
) -> torch.Tensor:
    """Fill a tensor with uniform samples of mean 0, by Glorot and Bengio's rule.

    The variance is ``2 * gain**2 / (fan_in + fan_out)``. The fans are ``tensor.shape[1]`` and
    ``tensor.shape[0]``, each times the product of the later axes' lengths.

    Raises
    ------
    ValueError
        If `tensor` has fewer than two axes.

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> rng = isorand.default_rng(42)
    >>> isorand.torch.init.xavier_uniform_(torch.empty(2, 2), generator=rng)
    tensor([[ 0.2767, -0.0769],
            [-1.0454, -0.3898]])
    """
    return _fill_centered_uniform(tensor, _compute_xavier_std(tensor, gain), generator)


@add_shared_docs(_INITIALIZER_DOCS)
def xavier_normal_(
    tensor: torch.Tensor, gain: float = 1.0, generator: Generator | None = None
) -> torch.Tensor:
    """Fill a tensor with normal samples of mean 0, by Glorot and Bengio's rule.

    The variance is ``2 * gain**2 / (fan_in + fan_out)``. The fans are ``tensor.shape[1]`` and
    ``tensor.shape[0]``, each times the product of the later axes' lengths.

    Raises
    ------
    ValueError
        If `tensor` has fewer than two axes.

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> rng = isorand.default_rng(42)
    >>> isorand.torch.init.xavier_normal_(torch.empty(2, 2), generator=rng)
    tensor([[-0.2030,  0.0557],
            [ 1.0268,  0.2900]])
    """
    return normal_(tensor, 0.0, _compute_xavier_std(tensor, gain), generator)


@add_shared_docs(_INITIALIZER_DOCS)
def kaiming_uniform_(
    tensor: torch.Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> torch.Tensor:
    """Fill a tensor with uniform samples of mean 0, by the rule of He et al.

    The variance is ``gain**2 / fan``, where PyTorch's ``calculate_gain`` gives the gain.

    Raises
    ------
    ValueError
        If `tensor` has fewer than two axes.

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> rng = isorand.default_rng(42)
    >>> isorand.torch.init.kaiming_uniform_(torch.empty(2, 2), generator=rng)
    tensor([[ 0.3913, -0.1088],
            [-1.4784, -0.5513]])
    """
    return _fill_centered_uniform(
        tensor, _compute_kaiming_std(tensor, a, mode, nonlinearity), generator
    )


@add_shared_docs(_INITIALIZER_DOCS)
def kaiming_normal_(
    tensor: torch.Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> torch.Tensor:
    """Fill a tensor with normal samples of mean 0, by the rule of He et al.

    The variance is ``gain**2 / fan``, where PyTorch's ``calculate_gain`` gives the gain.

    Raises
    ------
    ValueError
        If `tensor` has fewer than two axes.

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> rng = isorand.default_rng(42)
    >>> isorand.torch.init.kaiming_normal_(torch.empty(2, 2), generator=rng)
    tensor([[-0.2870,  0.0788],
            [ 1.4521,  0.4101]])
    """
    return normal_(tensor, 0.0, _compute_kaiming_std(tensor, a, mode, nonlinearity), generator)


@hide_from_dynamo
@add_shared_docs(_INITIALIZER_DOCS)
def orthogonal_(
    tensor: torch.Tensor, gain: float = 1, generator: Generator | None = None
) -> torch.Tensor:
    """Fill a tensor with `gain` times a uniformly random matrix of orthonormal rows or columns.

    Axes after the first are flattened. The QR factorization is PyTorch's, in float64 on the
    tensor's device, so the result's last bits may depend on the device.

    Raises
    ------
    ValueError
        If `tensor` has fewer than two axes.

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> rng = isorand.default_rng(42)
    >>> isorand.torch.init.orthogonal_(torch.empty(2, 2), generator=rng)
    tensor([[-0.9371,  0.3491],
            [ 0.3491,  0.9371]])
    """
    has_storage, gain = _validate_tensor(tensor), convert_scalar(gain, "gain")
    if tensor.ndim < 2:
        raise ValueError(f"tensor must have 2 or more dimensions; got shape {tuple(tensor.shape)}")
    blocks = get_local_blocks(tensor) if has_storage and is_dtensor(tensor) else None
    if not has_storage or not tensor.numel() or blocks == []:
        _fill_tensor(torch.empty(tensor.shape, device="meta"), generator, "standard_normal")
        return tensor
    normals = torch.empty(tensor.shape, dtype=torch.float64, device=tensor.device)
    _fill_tensor(normals, generator, "standard_normal")
    weights = _orthonormalize_matrix(normals.flatten(1)).mul_(gain).reshape(tensor.shape)
    if tensor.dtype != torch.float64:
        weights = weights.float()  # PyTorch rounds to a half type once or twice, by platform
    with torch.no_grad():
        if blocks is None:
            return tensor.copy_(weights)
        for block in blocks:
            get_local_shard(tensor)[block.local_slices] = weights[block.global_slices]
    increment_version(tensor)
    return tensor
