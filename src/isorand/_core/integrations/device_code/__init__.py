"""Samplers for users' GPU kernels: CUDA C++, Triton and numba-cuda.

All three receive the same PTX as inline assembly. Their compilers cannot contract, approximate or
flush its arithmetic, and `ptxas` still schedules it together with the user's code.
"""
