"""Kernels that run a sampler over an output array, written once for all targets."""
