"""PyTorch layers, initialisers and operators whose noise is independent of the device."""

from isorand._core.platform import default_float_mode

with default_float_mode():
    import isorand._core.integrations.torch.sampler_operators  # noqa: F401  (for loaded programs)
    from isorand.torch import init
    from isorand.torch._override import RandomOpsOverride, override_random_ops
    from isorand.torch.layers import Dropout, dropout, gumbel_softmax

__all__ = [
    "Dropout",
    "RandomOpsOverride",
    "dropout",
    "gumbel_softmax",
    "init",
    "override_random_ops",
]
