"""The Monte Carlo jobs of `whole_jobs.py`, written once for isorand and for the array libraries.

A job's functions take `xp`, a NumPy-like namespace, and `rng`, which has `standard_normal()` and
`standard_gamma(shape)`. Upper-case numbers are also macros of `whole_jobs.cu`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

STRIKE, RATE, VOLATILITY, STEP_COUNT = 100.0, 0.03, 0.2, 252
LOG_SPOT, TIME_STEP = math.log(100), 1 / STEP_COUNT
LOG_FORWARD = LOG_SPOT + RATE - VOLATILITY**2 / 2
STEP_DRIFT = (RATE - VOLATILITY**2 / 2) * TIME_STEP
STEP_VOLATILITY = VOLATILITY * math.sqrt(TIME_STEP)

# Heston's model, with reversion 1.5, volatility of variance 0.5 and correlation -0.7.
MEAN_VARIANCE, REVERSION_STEP = 0.04, 1.5 * TIME_STEP
SHARED_SHOCK, OWN_SHOCK = 0.5 * -0.7, 0.5 * math.sqrt(1 - 0.7**2)

# Cox, Ingersoll and Ross's rate, with reversion 1.5, mean 0.04 and volatility 0.2. A step is a
# scaled noncentral chi-square with 6 degrees of freedom.
CIR_INITIAL_RATE, CIR_STEP_COUNT, CIR_GAMMA_SHAPE = 0.03, 12, (6 - 1) / 2
CIR_TIME_STEP = 1 / CIR_STEP_COUNT
CIR_SCALE = 0.2**2 * -math.expm1(-1.5 * CIR_TIME_STEP) / (4 * 1.5)
CIR_NONCENTRALITY = math.exp(-1.5 * CIR_TIME_STEP) / CIR_SCALE

# The limit on each claim prevents summing the gamma variates in closed form.
CLAIM_RATE, CLAIM_SHAPE, CLAIM_SCALE, CLAIM_LIMIT = 10.0, 2.5, 400.0, 2000.0

State = tuple[Any, ...]


class Job(NamedTuple):
    title: str
    name: str  # of its CUDA kernel
    path_counts: dict[str, int]  # by device
    advance_state: Callable[[Any, Any, State], State]
    compute_payoff: Callable[[Any, State], Any]
    initial_state: tuple[float, ...]
    step_count: int | None  # None means a Poisson count with mean CLAIM_RATE
    dtype: str = "float32"


def _sample_log_price(xp: Any, rng: Any, _: State) -> State:
    return (LOG_FORWARD + VOLATILITY * rng.standard_normal(),)


def _compute_call_payoff(xp: Any, state: State) -> Any:
    return xp.maximum(xp.exp(state[0]) - STRIKE, 0)


def _advance_asian(xp: Any, rng: Any, state: State) -> State:
    log_price, total = state
    log_price = log_price + (STEP_DRIFT + STEP_VOLATILITY * rng.standard_normal())
    return log_price, total + xp.exp(log_price)


def _compute_asian_payoff(xp: Any, state: State) -> Any:
    return xp.maximum(state[1] / STEP_COUNT - STRIKE, 0)


def _advance_heston(xp: Any, rng: Any, state: State) -> State:
    """Take one Euler step with full truncation."""
    log_price, variance = state
    shared_normal, own_normal = rng.standard_normal(), rng.standard_normal()
    positive = xp.maximum(variance, 0)
    deviation = xp.sqrt(positive * TIME_STEP)
    drift = RATE * TIME_STEP - 0.5 * TIME_STEP * positive
    shock = deviation * (SHARED_SHOCK * shared_normal + OWN_SHOCK * own_normal)
    return (
        log_price + (drift + deviation * shared_normal),
        variance + REVERSION_STEP * (MEAN_VARIANCE - positive) + shock,
    )


def _advance_cir(xp: Any, rng: Any, state: State) -> State:
    rate, total = state
    shifted = rng.standard_normal() + xp.sqrt(rate * CIR_NONCENTRALITY)
    rate = CIR_SCALE * (2 * rng.standard_gamma(CIR_GAMMA_SHAPE) + shifted * shifted)
    return rate, total + rate


def _compute_discount(xp: Any, state: State) -> Any:
    return xp.exp(state[1] * -CIR_TIME_STEP)


def _add_claim(xp: Any, rng: Any, state: State) -> State:
    return (state[0] + xp.minimum(rng.standard_gamma(CLAIM_SHAPE) * CLAIM_SCALE, CLAIM_LIMIT),)


_EUROPEAN = {"cpu": 2**20, "cuda": 3 * 2**26}, _sample_log_price, _compute_call_payoff, (0.0,), 1
_LONG_PATH_COUNTS, _SHORT_PATH_COUNTS = {"cpu": 2**13, "cuda": 2**21}, {"cpu": 2**16, "cuda": 2**22}
JOBS = (
    Job("European call, f32", "european_float32", *_EUROPEAN),
    Job("European call, f64", "european_float64", *_EUROPEAN, "float64"),
    Job(
        "Asian call, 252 steps, f32",
        "asian",
        _LONG_PATH_COUNTS,
        _advance_asian,
        _compute_asian_payoff,
        (LOG_SPOT, 0.0),
        STEP_COUNT,
    ),
    Job(
        "Heston call, 252 steps, f32",
        "heston",
        _LONG_PATH_COUNTS,
        _advance_heston,
        _compute_call_payoff,
        (LOG_SPOT, MEAN_VARIANCE),
        STEP_COUNT,
    ),
    Job(
        "exact CIR bond, 12 steps, f32",
        "cir",
        _SHORT_PATH_COUNTS,
        _advance_cir,
        _compute_discount,
        (CIR_INITIAL_RATE, 0.0),
        CIR_STEP_COUNT,
    ),
    Job(
        "compound Poisson loss, 10 claims, f32",
        "compound_loss",
        _SHORT_PATH_COUNTS,
        _add_claim,
        lambda _, state: state[0],
        (0.0,),
        None,
    ),
)
