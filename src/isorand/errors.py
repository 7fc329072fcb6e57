"""Exception classes. Each derives from the closest built-in exception."""


class InvalidProblemError(ValueError):
    """A plan's size, seed, device or parameters are invalid, or an array does not match it."""


class UnsupportedError(TypeError):
    """The distribution is unknown, or does not support the requested dtype."""


class BufferTooSmallError(ValueError):
    """An output or workspace buffer is smaller than the plan requires."""


class CaptureError(RuntimeError):
    """The operation is incompatible with CUDA graph capture or replay."""


class DeviceError(RuntimeError):
    """No usable GPU is available, or a CUDA driver call failed."""
