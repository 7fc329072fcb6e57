"""Running PyTorch's own random operators on isorand."""

from contextlib import ExitStack
from typing import Self

from isorand._core.dynamo import hide_from_dynamo
from isorand._core.integrations.torch.aten_installation import install_override
from isorand._core.platform import create_fork_safe_lock
from isorand._core.validation import validate_boolean
from isorand._docstrings import add_shared_docs

_lock = create_fork_safe_lock()
_open_handles: list["RandomOpsOverride"] = []  # the last one's option applies
_installation = ExitStack()
_OPTION_DOCS = """
    Parameters
    ----------
    fused_dropout : bool, default False
        Whether to keep the fused CUDA kernels for attention and recurrent layers with dropout. They
        are faster and need less memory, but their masks are PyTorch's and depend on the device.
    """


def _get_active_option() -> bool | None:
    return _open_handles[-1].fused_dropout if _open_handles else None


def _update_installation(previous_option: bool | None) -> None:
    option = _get_active_option()
    if option != previous_option:
        try:
            _installation.close()  # its warning may be configured to raise
        finally:
            if option is not None:
                _installation.enter_context(install_override(option))


@hide_from_dynamo
@add_shared_docs(_OPTION_DOCS)
class RandomOpsOverride:
    """The handle that `override_random_ops` returns. Dropping it leaves the override active.

    Examples
    --------
    >>> import isorand.torch
    >>> with isorand.torch.override_random_ops() as handle:
    ...     handle.fused_dropout
    False
    """

    def __init__(self, fused_dropout: bool = False) -> None:
        self.fused_dropout = validate_boolean(fused_dropout, "fused_dropout")
        with _lock:
            previous_option = _get_active_option()
            _open_handles.append(self)
            try:
                _update_installation(previous_option)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        """Restore PyTorch's operators, unless another handle is open. A second call does nothing.

        Examples
        --------
        >>> import isorand.torch
        >>> handle = isorand.torch.override_random_ops()
        >>> handle.close()
        """
        with _lock:
            if self in _open_handles:
                previous_option = _get_active_option()
                _open_handles.remove(self)
                _update_installation(previous_option)

    def __enter__(self) -> Self:
        if self not in _open_handles:
            raise RuntimeError("this handle is closed; call override_random_ops() again")
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


@add_shared_docs(_OPTION_DOCS)
def override_random_ops(*, fused_dropout: bool = False) -> RandomOpsOverride:
    """Make PyTorch's random operators give the same bits on the CPU and on every CUDA device.

    The override starts at once, in every thread, and lasts until the result is closed or its
    ``with`` block ends. Samples follow ``torch.manual_seed`` and ``torch.Generator``, as before.

    Returns
    -------
    RandomOpsOverride
        A handle, which is also a context manager.

    Examples
    --------
    >>> import isorand.torch
    >>> import torch
    >>> with isorand.torch.override_random_ops():
    ...     torch.randn(3, generator=torch.Generator().manual_seed(42))
    tensor([ 0.6098, -0.1238,  0.6534])
    """
    return RandomOpsOverride(fused_dropout)
