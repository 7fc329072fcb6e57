"""Lazy Dask arrays that equal the in-memory draw for any chunking, scheduling or task retry."""

from isorand.dask.generator import Generator, default_rng

__all__ = ["Generator", "default_rng"]
