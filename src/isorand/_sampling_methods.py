"""The sampling methods of `Generator`. The generated stub of this module has their overloads."""

from typing import Generic

from isorand._compound_methods import CompoundMethods
from isorand._elementwise_methods import ElementwiseMethods
from isorand._sampler_methods import SamplerMethods
from isorand._type_variables import ArrayT


class SamplingMethods(ElementwiseMethods, CompoundMethods, SamplerMethods, Generic[ArrayT]):
    pass
