"""Generators in Numba's CPU functions. Only a generator's first use by Numba imports this package.

Numba compiles only a lookup in a `LookaheadCache`. Every sample comes from isorand's own machine
code, which Numba's `fastmath` cannot change and its on-disk cache does not store.
"""
