"""One module for each distribution: its parameters, their constraints, and its sampler.

A sampler is a function of a `SamplingContext` and the parameters. It is written in the DSL and
traced for every target, so its arguments are `Value`s, each a vector of SIMD lanes.
"""
