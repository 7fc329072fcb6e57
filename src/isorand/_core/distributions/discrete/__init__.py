"""The sampler that the Poisson, binomial and hypergeometric distributions share.

Up to a variance of 2^26, a count is the exact inverse CDF of one uniform, following Giles, ACM TOMS
42(1), 2016. A float32 estimate with a known error bound almost always determines the count. It
comes from a sequential search if the mean is small, and from a Cornish-Fisher expansion otherwise.
If the estimate is ambiguous, the tail is summed in float64; where that sum would be long, a float64
estimate is tried first.

Above that variance the float32 estimate is ambiguous too often, so transformed rejection is used.
"""
