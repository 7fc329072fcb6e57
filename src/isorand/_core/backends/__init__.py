"""Compiling, caching and launching kernels. No target knows a distribution by name."""
