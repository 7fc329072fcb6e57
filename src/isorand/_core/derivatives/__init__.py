"""Reparameterized derivatives of samples with respect to their parameters.

A derivative consumes the same random words as its sampler, in the same order, so it regenerates
the sample's noise from the Philox state. It is independent of any autodiff library.
"""
