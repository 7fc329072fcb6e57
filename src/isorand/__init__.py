"""Random sampling on NVIDIA GPUs and CPUs: one seed, the same numbers everywhere."""

from typing import TYPE_CHECKING

from isorand._core.platform import default_float_mode

with default_float_mode():
    from isorand._compound_methods import compute_token_probabilities, multinomial_counts
    from isorand._core.arrays.device_array import DeviceArray
    from isorand._core.dispatch.samplers import Sampler
    from isorand._core.frontend.loops import run_loop, run_while_loop, sample_until_accepted
    from isorand._reduction_results import Histogram, Moments
    from isorand._sampler_methods import define_sampler
    from isorand.errors import (
        BufferTooSmallError,
        CaptureError,
        DeviceError,
        InvalidProblemError,
        UnsupportedError,
    )
    from isorand.generator import Generator, default_rng
    from isorand.plan import Plan

if not TYPE_CHECKING:  # a type checker would accept every attribute of the package
    from isorand._dask_backend import get_package_attribute as __getattr__  # noqa: F401
del TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "BufferTooSmallError",
    "CaptureError",
    "DeviceArray",
    "DeviceError",
    "Generator",
    "Histogram",
    "InvalidProblemError",
    "Moments",
    "Plan",
    "Sampler",
    "UnsupportedError",
    "compute_token_probabilities",
    "default_rng",
    "define_sampler",
    "multinomial_counts",
    "run_loop",
    "run_while_loop",
    "sample_until_accepted",
]
