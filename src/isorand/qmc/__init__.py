"""Quasi-random points with the interface of `scipy.stats.qmc`, the same on every device."""

from isorand._core.platform import default_float_mode

with default_float_mode():
    from isorand.qmc.engine import QMCEngine
    from isorand.qmc.halton import Halton
    from isorand.qmc.latin_hypercube import LatinHypercube
    from isorand.qmc.sobol import Sobol

__all__ = ["Halton", "LatinHypercube", "QMCEngine", "Sobol"]
