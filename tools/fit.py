"""Computes every constant in src/isorand/_core/math/fitted.json with mpmath.

Run `python tools/fit.py` to rewrite the file. Samples depend on every bit of the constants, so a
change here changes the pinned digests.
"""

import itertools
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import mpmath as mp
import numpy as np

FITTED = Path(__file__).parents[1] / "src/isorand/_core/math/fitted.json"
ZIGGURAT_LAYERS = 1024
mp.mp.dps = 50

Function = Callable[[mp.mpf], mp.mpf]


def round_to_float(x: mp.mpf, bits: int) -> float:
    return float(np.float32(float(x))) if bits == 32 else float(x)


def fit_polynomial(
    function: Function, low: float, high: float, term_count: int, bits: int
) -> list[float]:
    """Return the Chebyshev interpolant's coefficients, in ascending powers of x."""
    coefficients = mp.chebyfit(cache(function), [mp.mpf(low), mp.mpf(high)], term_count)
    return [round_to_float(c, bits) for c in coefficients[::-1]]


def compute_log_remainder(t: mp.mpf) -> mp.mpf:
    """Return Q(t) in log(1 + t) = t - t^2/2 + t^3/3 + t^4 Q(t)."""
    return -mp.hyp2f1(1, 4, 5, -t) / 4


def compute_exp_remainder(r: mp.mpf) -> mp.mpf:
    """Return P(r) in exp(r) = 1 + r + r^2 P(r)."""
    return mp.hyp1f1(1, 3, r) / 2


def compute_upper_quantile(p: mp.mpf) -> mp.mpf:
    """Return the x that a standard normal exceeds with probability p."""
    with mp.workdps(90):
        return mp.sqrt(2) * mp.erfinv(1 - 2 * p)


def fit_quantile_table(
    quantile: Function, octave_count: int, segment_count: int, divide_by_endpoint: bool = False
) -> list[list[float]]:
    """Return a cubic per segment of p >= 2^-16, indexed by the leading bits of float32(2^32 p).

    Each octave has `segment_count` segments. A cubic's argument is the distance to `endpoint`, the
    largest float32 of its segment, so that the quantile keeps its relative accuracy near 0. With
    `divide_by_endpoint`, the cubic approximates the quantile divided by `endpoint`.
    """
    rows = [[0.0] * 4 for _ in range(16 * segment_count)]
    for exponent in range(16, 16 + octave_count):
        for segment in range(segment_count):
            width = mp.mpf(2) ** exponent / segment_count
            endpoint = (segment_count + segment + 1) * width - mp.mpf(2) ** (exponent - 23)

            def compute_quantile(t: mp.mpf, endpoint: mp.mpf = endpoint) -> mp.mpf:
                return quantile((endpoint - t) / 2**32) / (endpoint if divide_by_endpoint else 1)

            if quantile(endpoint / 2**32) < 1e-6:
                row = [
                    round_to_float(compute_quantile(0), 32),
                    *fit_polynomial(
                        lambda t, f=compute_quantile: (f(t) - f(0)) / t, 1e-3, width, 3, 32
                    ),
                ]
            else:
                row = fit_polynomial(compute_quantile, 0, width, 4, 32)
            rows[((exponent + 127) * segment_count + segment) % len(rows)] = row
    return rows


def fit_normal_quantile_table() -> list[list[float]]:
    rows = fit_quantile_table(compute_upper_quantile, 15, 8, divide_by_endpoint=True)
    # Words that round to p = 1/2 represent p within 2^-26 of it.
    rows[(31 + 127) * 8 % 128][0] = round_to_float(
        compute_upper_quantile(0.5 - mp.mpf(2) ** -27) / (9 * 2**28), 32
    )
    return rows


def fit_normal_tail() -> list[float]:
    """Fit x - sqrt(2) r as a polynomial in 1/r - 0.2, where r = sqrt(-log p) and p >= 2^-126."""

    def compute_residual(s: mp.mpf) -> mp.mpf:
        r = 1 / (s + mp.mpf(0.2))
        return compute_upper_quantile(mp.exp(-r * r)) - mp.sqrt(2) * r

    return fit_polynomial(compute_residual, 1 / 9.35 - 0.2, 1 / 3.32 - 0.2, 7, 32)


def fit_radius_table() -> list[list[float]]:
    """Fit sqrt(-2 log u) in the layout of `fit_quantile_table`: in u, then in 2^16 (1 - u)."""
    rows = [[0.0] * 4 for _ in range(256)]
    for exponent in (*range(-16, -1), *range(16)):
        for segment in range(8):
            width = mp.mpf(2) ** exponent / 8
            endpoint = (9 + segment) * width - mp.mpf(2) ** (exponent - 23)

            def compute_radius(t: mp.mpf, endpoint: mp.mpf = endpoint) -> mp.mpf:
                return mp.sqrt(
                    -2 * mp.log(endpoint - t if endpoint < 1 else 1 - (endpoint - t) / 2**16)
                )

            rows[((exponent + 127) * 8 + segment) % 256] = fit_polynomial(
                compute_radius, 0, width, 4, 32
            )
    return rows


def fit_normal_centre(term_count: int, bits: int) -> list[float]:
    """Fit x / (1 - 2p) as a polynomial in w - 3.125, where w = -log(4p (1 - p)) <= 6.25."""

    def compute_ratio(t: mp.mpf) -> mp.mpf:
        y = mp.sqrt(-mp.expm1(-t - 3.125))
        return compute_upper_quantile((1 - y) / 2) / y

    return fit_polynomial(compute_ratio, -3.125, 3.125, term_count, bits)


def compute_sinpi_over_x(square: mp.mpf) -> mp.mpf:
    return mp.pi * mp.sincpi(mp.sqrt(square)).real


def compute_sine_remainder(square: mp.mpf) -> mp.mpf:
    """Return P(x^2) in sin(x) = x + x^3 P(x^2)."""
    return -mp.hyp1f2(1, 2, 2.5, -square / 4) / 6


def compute_arctangent_over_x(square: mp.mpf) -> mp.mpf:
    return mp.hyp2f1(0.5, 1, 1.5, -square)


def compute_scaled_survival(t: mp.mpf) -> mp.mpf:
    """Return (x + 4) exp(x^2 / 2) P(Z > x), where t = (x - 4) / (x + 4)."""
    x = 4 * (1 + t) / (1 - t)
    return (x + 4) * mp.exp(x * x / 2) * mp.ncdf(-x)


def fit_log_survival(max_x: float, term_count: int) -> list[float]:
    """Fit log P(Z > x) on [0, max_x], by least squares on the error in x divided by max(1, x).

    Coefficients are rounded to float32 in ascending order, and the remaining ones are refitted
    after each, so that they compensate for its rounding error.
    """
    points = [max_x * mp.sinpi(mp.mpf(i) / 400) ** 2 for i in range(1, 201)]
    weights = [mp.ncdf(-x) / mp.npdf(x) / max(1, x) for x in points]
    coefficients = [round_to_float(-mp.log(2), 32)]  # so that P(Z > 0) is exactly 1/2
    while len(coefficients) < term_count:
        rows, residuals = [], []
        for x, weight in zip(points, weights, strict=True):
            rows.append([weight * x**k for k in range(len(coefficients), term_count)])
            residuals.append(weight * (mp.log(mp.ncdf(-x)) - mp.polyval(coefficients[::-1], x)))
        coefficients.append(
            round_to_float(mp.qr_solve(mp.matrix(rows), mp.matrix(residuals))[0][0], 32)
        )
    return coefficients


def compute_stirling_error(k: int) -> float:
    return float(mp.loggamma(k + 1) - (k * mp.log(k) - k + mp.log(2 * mp.pi * k) / 2))


def build_ziggurat(density: Function, inverse: Function, rate: Function, bracket: tuple) -> dict:
    """Return layers of equal area, bisecting within `bracket` for the edge where the tail starts.

    The base layer is a rectangle up to that edge, followed by an exponential envelope.
    """

    def build_layers(edge: mp.mpf) -> tuple[list[mp.mpf], list[mp.mpf]]:
        height = density(edge)
        area = height * (edge + 1 / rate(edge))
        edges, heights = [area / height, edge], [mp.mpf(0), height]
        while len(heights) <= ZIGGURAT_LAYERS and heights[-1] < 1:
            heights.append(heights[-1] + area / edges[-1])
            edges.append(inverse(min(heights[-1], 1)))
        return edges, heights

    low, high = map(mp.mpf, bracket)
    for _ in range(90):
        middle = (low + high) / 2
        low, high = (middle, high) if build_layers(middle)[1][-1] >= 1 else (low, middle)
    edges, heights = build_layers(high)
    edges[-1] = mp.mpf(0)
    return {
        "edges": [float(x) for x in edges],
        "heights": [float(y) for y in heights],
        "rate": float(rate(high)),
    }


def compute_gamma_elasticity(a: mp.mpf, x: mp.mpf, min_term: float = 1e-16) -> mp.mpf:
    """Return d log x / d log a at a constant Gamma(a) CDF, from the CDF's power series."""
    with mp.workdps(70):  # the terms cancel in the upper tail
        term, total, index = mp.mpf(1), mp.mpf(0), 1
        weight = mp.digamma(a + 1) - mp.log(x)
        while term > min_term:
            total += term * weight
            term, weight, index = term * x / (a + index), weight + 1 / (a + index), index + 1
        return total


def fit_gamma_elasticity() -> list[list[list[float]]]:
    """Fit P and Q in elasticity = g + w (g P(s, t) + v Q(s, t)), for every shape a >= 0.

    Here w = 1 / (a + 1), t = 2w - 1, r = w x, v = 2 / (r + 2), s = 1 - 2v and g = log(r) / (r - 1).
    The least-squares fit of the relative error covers tail probabilities down to about e^-50. A
    ridge term limits the cancellation between P and Q.
    """
    shapes = [(6, 5), (7, 7)]  # the term counts in s and in t
    nodes = [[mp.sinpi((i + 0.5) / mp.mpf(2 * n)) ** 2 for i in range(n)] for n in (14, 36)]
    rows, residuals = [], []
    for w in nodes[0]:
        for r in (*(2 / v - 2 for v in nodes[1]), mp.mpf(1e-4), mp.mpf(1e-6), mp.mpf(1e-12)):
            if r - 1 - mp.log(r) > 50 * w:
                continue
            g, v, expected = (
                mp.log(r) / (r - 1),
                2 / (r + 2),
                compute_gamma_elasticity(1 / w - 1, r / w),
            )
            residuals.append(1 - g / expected)
            rows.append(
                [
                    factor * w / expected * (1 - 2 * v) ** i * (2 * w - 1) ** j
                    for factor, (s_count, t_count) in zip((g, v), shapes, strict=True)
                    for i in range(s_count)
                    for j in range(t_count)
                ]
            )
    columns = list(zip(*rows, strict=True))
    gram = mp.eye(len(columns)) * 1e-12
    for i, column in enumerate(columns):
        for j in range(i + 1):
            gram[i, j] = gram[j, i] = gram[i, j] + mp.fdot(column, columns[j])
    solution = iter(mp.cholesky_solve(gram, [mp.fdot(column, residuals) for column in columns]))
    return [
        [[round_to_float(next(solution), 32) for _ in range(t_count)] for _ in range(s_count)]
        for s_count, t_count in shapes
    ]


def compute_precise_gamma_elasticity(a: mp.mpf, x: mp.mpf) -> mp.mpf:
    """Return `compute_gamma_elasticity(a, x)` within 1e-25, in either tail."""
    if x < 1.2 * (a + 2):
        return compute_gamma_elasticity(a, x, 1e-30)
    fraction, derivative = mp.mpf(1), mp.mpf(0)  # Legendre's continued fraction, and its d/da
    for k in range(200, 0, -1):
        term = k * (a - k) / fraction
        fraction, derivative = x - a + 2 * k - 1 + term, (k - term * derivative) / fraction - 1
    return (1 - a * (mp.digamma(a + 1) - mp.log(x) + derivative / fraction)) / fraction


def fit_central_gamma_elasticity() -> list[list[float]]:
    """Fit (1 + r) (1 - w) elasticity as a polynomial in 4w - 1 and log(r) + 1/2, for every a >= 0.

    Here w = 1 / (a + 2), r = w x and -2 <= log(r) <= 1. The factors cancel the pole at a = -1 and
    the decay in r. The polynomial is a Chebyshev interpolant without its negligible terms.
    """
    node_count, half_width = 24, mp.mpf(1.5)
    nodes = [mp.cospi((i + mp.mpf(0.5)) / node_count) for i in range(node_count)]

    def compute_scaled_elasticity(t: mp.mpf, s: mp.mpf) -> mp.mpf:
        w, r = (t + 1) / 4, mp.exp(s * half_width - 0.5)
        return (1 + r) * (1 - w) * compute_precise_gamma_elasticity(1 / w - 2, r / w)

    values = mp.matrix([[compute_scaled_elasticity(t, s) for s in nodes] for t in nodes])
    transform = mp.matrix([[mp.chebyt(k, x) for k in range(node_count)] for x in nodes]) ** -1
    series = transform * values * transform.T
    indices = list(itertools.product(range(node_count), repeat=2))
    significant = [index for index in indices if abs(series[index]) > 2.0**-53]
    # `evaluate_polynomial` needs two terms in each row.
    kept = {(i, j) for i, j in indices if any(i <= m and j <= max(n, 1) for m, n in significant)}
    for index in set(indices) - kept:
        series[index] = 0
    # Column k holds the monomial coefficients of the Chebyshev polynomial T_k.
    basis = mp.eye(node_count)
    for k, i in itertools.product(range(2, node_count), range(node_count)):
        basis[i, k] = (2 * basis[i - 1, k - 1] if i else 0) - basis[i, k - 2]
    monomials = basis * series * basis.T
    rows = (
        [float(monomials[i, j] / half_width**j) for j in range(node_count) if (i, j) in kept]
        for i in range(node_count)
    )
    return [row for row in rows if row]


def compute_digamma_minus_log(t: mp.mpf) -> mp.mpf:
    """Return digamma(a + 1) - log(a + 2), where t = 4 / (a + 2) - 1."""
    return mp.digamma(4 / (t + 1) - 1) - mp.log(4 / (t + 1))


def fit_poisson_cdf(count: int) -> list[float]:
    """Fit P(X <= count) as a polynomial in the Poisson mean, from 0 to 1."""
    return fit_polynomial(lambda mean: mp.gammainc(count + 1, mean, regularized=True), 0, 1, 7, 32)


def compute_gauss_legendre_rule(node_count: int) -> list[list[float]]:
    """Return the [node, weight] pairs of Gauss-Legendre quadrature on [0, 1]."""
    nodes, weights = mp.gauss_quadrature(node_count, "legendre01")
    return [[float(node), float(weight)] for node, weight in zip(nodes, weights, strict=True)]


def compute_derivative_constants() -> dict:
    """Return the constants that only gradients depend on."""
    return {
        "gamma_elasticity32": fit_gamma_elasticity(),
        "gamma_elasticity64": fit_central_gamma_elasticity(),
        "digamma_minus_log64": fit_polynomial(compute_digamma_minus_log, -1, 1, 21, 64),
        "gauss_legendre32": compute_gauss_legendre_rule(14),
        "gauss_legendre64": compute_gauss_legendre_rule(28),
    }


def split_constant(x: mp.mpf, term_count: int, bits: int) -> list[float]:
    """Return `term_count` floats of decreasing magnitude whose sum approximates `x`."""
    terms: list[float] = []
    for _ in range(term_count):
        terms.append(round_to_float(x - mp.fsum(terms), bits))
    return terms


def fit_odd_series(function: Function, max_x: float, term_count: int, bits: int) -> list[float]:
    """Fit P in function(x) = x + x^3 P(x^2), for |x| <= max_x."""

    def compute_remainder(square: mp.mpf) -> mp.mpf:
        x = mp.sqrt(square) or mp.mpf(1e-12)
        return (function(x) - x) / x**3

    return fit_polynomial(compute_remainder, 0, max_x * max_x, term_count, bits)


def fit_ndtri_tail(max_v: float, term_count: int, bits: int) -> list[float]:
    """Fit x / sqrt(2w) - 1 as a polynomial in v - 4, where w = -log P(Z > x) and v = log w."""

    def compute_residual(t: mp.mpf) -> mp.mpf:
        w = mp.exp(t + 4)
        x = mp.sqrt(2 * w - mp.log(4 * mp.pi * w))
        for _ in range(6):  # Newton's method
            survival = mp.ncdf(-x)
            x += (mp.log(survival) + w) * survival / mp.npdf(x)
        return x / mp.sqrt(2 * w) - 1

    return fit_polynomial(compute_residual, 2.03 - 4, max_v - 4, term_count, bits)


def compute_inverse_pi_words() -> list[int]:
    """Return the 64-bit words of 1 / pi, from the most significant. The first two are 0."""
    with mp.workprec(1400):
        bits = int(mp.ldexp(1 / mp.pi, 64 * 19))
    return [bits >> 64 * i & 2**64 - 1 for i in reversed(range(21))]


def compute_ufunc_constants() -> dict:
    """Return the constants that only the functions of user-defined samplers depend on."""
    constants = {
        "inverse_pi_words": compute_inverse_pi_words(),
        "normal_centre32": fit_normal_centre(10, 32),
        "radian_sine64": fit_polynomial(compute_sine_remainder, 0, 2.468, 8, 64),
        "survival32": fit_polynomial(compute_scaled_survival, -1, 0.57, 11, 32),
        "ndtri_tail32": fit_ndtri_tail(4.64, 9, 32),
        "ndtri_tail64": fit_ndtri_tail(6.62, 26, 64),
        "log_erfc32": fit_polynomial(lambda t: mp.log(mp.erfc(t + 1)), 0, 3, 9, 32),
        "log_erfc64": fit_polynomial(lambda t: mp.log(mp.erfc(t + 1)), 0, 5, 25, 64),
    }
    # Each entry is a function of a term count and a bit width, and the term count for each width.
    fits = {
        "half_pi": (partial(split_constant, mp.pi / 2), 3, 3),
        "log2_of_e": (partial(split_constant, 1 / mp.ln2), 2, 2),
        "log10_of_e": (partial(split_constant, 1 / mp.ln10), 2, 2),
        "log10_of_two": (partial(split_constant, mp.log10(2)), 2, 2),
        "twelfth": (partial(split_constant, mp.mpf(1) / 12), 2, 2),
        # (2^r - 1) / r
        "binary_exp": (
            partial(fit_polynomial, lambda r: mp.ln2 * mp.hyp1f1(1, 2, r * mp.ln2), -0.5, 0.5),
            6,
            12,
        ),
        # P(u^2) in 2 atanh(u / 2) = u + u^3 / 12 + u^5 P(u^2)
        "extended_log": (
            partial(fit_polynomial, lambda s: mp.hyp2f1(1, 2.5, 3.5, s / 4) / 80, 0, 0.1178),
            3,
            8,
        ),
        "inverse_cbrt": (
            partial(fit_polynomial, lambda f: 1 / mp.cbrt(1 + f), -0.293, 0.415),
            5,
            11,
        ),
        "tangent": (partial(fit_odd_series, mp.tan, 0.79), 7, 15),
        "arcsine": (partial(fit_odd_series, mp.asin, 0.5), 5, 13),
        # erf(x) / x - 1, in x^2
        "erf": (
            partial(
                fit_polynomial, lambda s: 2 / mp.sqrt(mp.pi) * mp.hyp1f1(0.5, 1.5, -s) - 1, 0, 1
            ),
            7,
            13,
        ),
        # log Gamma(2 + t) / t
        "log_gamma": (partial(fit_polynomial, lambda t: mp.loggamma(2 + t) / t, -0.5, 0.5), 10, 20),
    }
    for name, (fit, *term_counts) in fits.items():
        for bits, term_count in zip((32, 64), term_counts, strict=True):
            constants[f"{name}{bits}"] = fit(term_count, bits)
    return constants


def compute_constants() -> dict:
    sqrt_two = float(mp.sqrt(2))
    half_log_two = 0.3466
    return {
        "log32": fit_polynomial(compute_log_remainder, 1 / sqrt_two - 1, sqrt_two - 1, 7, 32),
        "log64": fit_polynomial(compute_log_remainder, 1 / sqrt_two - 1, sqrt_two - 1, 19, 64),
        "exp32": fit_polynomial(compute_exp_remainder, -half_log_two, half_log_two, 5, 32),
        "exp64": fit_polynomial(compute_exp_remainder, -half_log_two, half_log_two, 11, 64),
        "sine32": fit_polynomial(compute_sinpi_over_x, 0, 0.25, 5, 32),
        "sine64": fit_polynomial(compute_sinpi_over_x, 0, 0.25, 9, 64),
        "arctangent32": fit_polynomial(compute_arctangent_over_x, 0, 1, 10, 32),
        "arctangent64": fit_polynomial(compute_arctangent_over_x, 0, 1, 21, 64),
        "log_survival32": fit_log_survival(12.5, 14),
        "survival64": fit_polynomial(compute_scaled_survival, -1, 0.82, 24, 64),
        "stirling_errors": [compute_stirling_error(k) for k in range(1, 8)],
        "stirling_series": [float(mp.bernoulli(n) / (n * (n - 1))) for n in range(2, 20, 2)],
        "normal_quantile": fit_normal_quantile_table(),
        "exponential_quantile": fit_quantile_table(lambda p: -mp.log(p), 16, 16),
        "normal_tail": fit_normal_tail(),
        "normal_centre64": fit_normal_centre(23, 64),
        "radius": fit_radius_table(),
        "radian_sine32": fit_polynomial(compute_sine_remainder, 0, 2.468, 4, 32),
        "radian_cosine": fit_polynomial(
            lambda s: -mp.hyp1f2(1, 1.5, 2, -s / 4) / 2, 0, 2.468, 5, 32
        ),
        "normal_ziggurat": build_ziggurat(
            lambda x: mp.exp(-x * x / 2), lambda y: mp.sqrt(-2 * mp.log(y)), lambda x: x, (3, 5)
        ),
        "exponential_ziggurat": build_ziggurat(
            lambda x: mp.exp(-x), lambda y: -mp.log(y), lambda x: mp.mpf(1), (8, 11)
        ),
        "poisson_cdf32": [fit_poisson_cdf(count) for count in range(8)],
        **compute_derivative_constants(),
        **compute_ufunc_constants(),
    }


if __name__ == "__main__":
    lines = [
        f"{json.dumps(name)}: {json.dumps(value)}" for name, value in compute_constants().items()
    ]
    FITTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
