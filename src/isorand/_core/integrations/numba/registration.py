"""Importing this module registers the type, the methods and the compiler pass with Numba."""

from functools import cache

from _isorand_numba import register_typeof
from isorand._core.integrations.numba import sharing_pass as sharing_pass
from isorand._core.integrations.numba.generator_type import GeneratorType

register_typeof()
get_generator_type = cache(GeneratorType)
