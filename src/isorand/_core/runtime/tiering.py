"""Tiered compilation on the CPU: when a plan runs unoptimized code, and which code that is.

Both tiers give the same values. Only Python runs an unoptimized plan, and the call that promotes
a plan compiles it synchronously. So no compiled code is ever patched, and no thread is started.
"""

import atexit
import os
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from isorand._core.arrays.view import CPU
from isorand._core.backends import kernel_cache
from isorand._core.backends.compiler import compile_lock
from isorand._core.backends.cpu import kernel as cpu_kernel
from isorand._core.distributions.base import Distribution
from isorand._core.kernels.argument_block import ElementwiseKernelSpec
from isorand._core.kernels.generic_elementwise import convert_argument_block
from isorand._core.kernels.keyword_arguments import invoke_body
from isorand._core.kernels.parameter_validation import validate_parameters
from isorand._core.kernels.tracing import CustomKernelSpec, KernelSpec
from isorand._core.runtime.bindings import resolve_word
from isorand._core.runtime.launch_plan import KernelLaunch, LaunchPlan
from isorand._core.runtime.linked_plan import LinkedPlan
from isorand._core.validation import validate_choice

# In elements. Unoptimized code takes at most about a fifth as long for them as a promotion.
PROMOTION_COST = 2**18
# A kernel that reaches this cost in two processes is promoted too. Otherwise a script that stays
# below PROMOTION_COST would be slow on every run.
RECURRING_PROMOTION_COST = PROMOTION_COST // 8
# The overhead of a call that runs in Python, in elements.
MIN_CALL_COST = 2**9

# The total cost of the plans that have needed each kernel. Threads may lose an increment.
_kernel_costs: Counter[KernelSpec] = Counter()
_is_exiting = False


@atexit.register
def _stop_promotions() -> None:
    """Wait for a daemon thread's promotion, since exit() destroys the globals that LLVM uses."""
    global _is_exiting
    _is_exiting = True
    with compile_lock:
        pass


@cache
def get_tier() -> str:
    """Return the value of ISORAND_TIER."""
    tier = os.environ.get("ISORAND_TIER", "").strip().lower() or "auto"
    return validate_choice(tier, "ISORAND_TIER", ("auto", "optimized", "unoptimized"))


@cache
def _has_unoptimized_tier(spec: KernelSpec) -> bool:
    """Return whether the launches of `spec` state their cost.

    Other custom kernels choose their own work items, and users' code may loop for any time.
    """
    if isinstance(spec, ElementwiseKernelSpec):
        has_known_cost = type(spec.distribution) is Distribution
    else:
        bodies = invoke_body, validate_parameters
        has_known_cost = isinstance(spec, CustomKernelSpec) and spec.body in bodies
    return has_known_cost and cpu_kernel.has_fingerprint(spec)


@cache
def _is_recurring(spec: KernelSpec) -> bool:
    """Return whether another process has used `spec` for RECURRING_PROMOTION_COST too."""
    return kernel_cache.record_use(spec)


def _is_promoted(spec: KernelSpec) -> bool:
    if not _has_unoptimized_tier(spec):
        return True
    if get_tier() == "unoptimized":
        return False
    cost = _kernel_costs[spec]
    return (
        cost >= PROMOTION_COST
        or cpu_kernel.is_kernel_compiled(spec)
        or (cost >= RECURRING_PROMOTION_COST and _is_recurring(spec))
    )


def _estimate_cost(plan: LaunchPlan, bindings: Any) -> int:
    return sum(
        resolve_word(launch.header.work_item_count, bindings) * launch.cost_per_item
        for launch in plan.launches
        if launch.alignment_mask & 1  # one of each launch's alignment variants
        and launch.guard_address is None  # a repetition, which is usually skipped
    )


def _record_call(plan: LaunchPlan, cost: int) -> bool:
    """Add the `cost` of a call to each of its kernels. Return whether all are promoted."""
    specs = {launch.spec for launch in plan.launches}
    for spec in specs:
        _kernel_costs[spec] += max(cost, MIN_CALL_COST)
    return {*map(_is_promoted, specs)} == {True}  # no short circuit, so that each records its use


def _get_generic_arguments(spec: KernelSpec) -> tuple[Any, ...]:
    """Return the elementwise spec and the options of the generic loop that replaces `spec`."""
    if isinstance(spec, CustomKernelSpec) and spec.body is validate_parameters:
        elementwise_spec: Any = spec.options[0]
        return elementwise_spec._replace(engine=spec.engine), False, spec.options[1]
    return (spec,) if isinstance(spec, ElementwiseKernelSpec) else ()


def _link_launch(launch: KernelLaunch) -> tuple[KernelLaunch, int]:
    """Return the launch with the argument block of its tier, and its function's address."""
    if _is_promoted(launch.spec):
        return launch, cpu_kernel.load_kernel(launch.spec)
    if not (arguments := _get_generic_arguments(launch.spec)):
        return launch, cpu_kernel.load_unoptimized_kernel(launch.spec)
    spec, *options = arguments
    sampler = cpu_kernel.load_scalar_sampler(spec.distribution, spec.out.dtype, spec.engine)
    words = convert_argument_block(spec, launch.words, sampler, *options)
    return launch._replace(words=words), cpu_kernel.load_generic_loop()


def _link_unoptimized_plan(plan: LaunchPlan) -> LinkedPlan:
    """Link a CPU plan without its scalar check, which `NormalizedCall` has already evaluated."""
    pairs = [_link_launch(launch) for launch in plan.launches]
    plan = plan._replace(launches=[launch for launch, _ in pairs], scalar_check=None)
    return LinkedPlan(plan, [address for _, address in pairs])


class TieredPlan:
    """A `LaunchPlan`, and its linked form in each tier."""

    def __init__(self, plan: LaunchPlan) -> None:
        self.plan = plan
        self._optimized: LinkedPlan | None = None
        self._unoptimized: LinkedPlan | None = None

    def link_optimized(self) -> LinkedPlan:
        # `cached_property` has a lock in Python 3.11, which a forked child could inherit.
        self._optimized = self._optimized or LinkedPlan(self.plan)
        return self._optimized

    def select_tier(self, bindings: Any, load_dispatcher: Callable[[], object]) -> LinkedPlan:
        """Return the plan for one call, which counts towards a promotion.

        A promotion also calls `load_dispatcher`, so that the next call compiles nothing.
        """
        if self._optimized:
            return self._optimized
        if self.plan.device == CPU and get_tier() != "optimized":
            cost = _estimate_cost(self.plan, bindings)
            if not _record_call(self.plan, cost):
                self._unoptimized = self._unoptimized or _link_unoptimized_plan(self.plan)
                return self._unoptimized
            if self._unoptimized and cost < PROMOTION_COST:
                with compile_lock:
                    return self._unoptimized if _is_exiting else self._promote_plan(load_dispatcher)
        return self._promote_plan(load_dispatcher)

    def _promote_plan(self, load_dispatcher: Callable[[], object]) -> LinkedPlan:
        load_dispatcher()
        return self.link_optimized()
