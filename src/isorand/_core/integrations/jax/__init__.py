"""Draws as JAX primitives, which XLA runs through a foreign function (FFI) handler."""
