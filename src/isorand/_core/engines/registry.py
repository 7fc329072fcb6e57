"""The engines that a generator can have, by the value of `engine=`."""

from isorand._core.engines.ars import ARS
from isorand._core.engines.philox_simd import PHILOX

# Add new engines at the end: exported PyTorch graphs identify an engine by its index.
ENGINES = {engine.name: engine for engine in (PHILOX, ARS)}
DEFAULT_ENGINE = PHILOX.name
