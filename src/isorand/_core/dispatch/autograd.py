"""Redirecting an eager draw whose parameters require grad to PyTorch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any

from isorand._core.arrays.conversion import requires_gradient
from isorand._core.operations.operation import Operation

# Set by `integrations`, and called as draw_with_gradients(operation, common_arguments, values).
draw_with_gradients: Callable[..., Any]


def needs_autograd(operation: Operation, values: Sequence[object]) -> bool:
    """Return whether some of `values` require grad, and all of those have a derivative."""
    names = [k for k, x in zip(operation.parameters, values, strict=True) if requires_gradient(x)]
    if not names:
        return False
    # Imported here, so that programs without gradients do not load the derivatives.
    from isorand._core.operations.gradients import DIFFERENTIABLE_PARAMETERS

    return all((operation.name, name) in DIFFERENTIABLE_PARAMETERS for name in names)
