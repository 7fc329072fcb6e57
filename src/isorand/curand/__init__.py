"""cuRAND's host API, with cuRAND's values, on a GPU or a CPU and without NVIDIA's library."""

from isorand._core.platform import default_float_mode

with default_float_mode():
    from isorand.curand.generator import Generator
    from isorand.curand.kinds import Kind, Ordering

__all__ = ["Generator", "Kind", "Ordering"]
