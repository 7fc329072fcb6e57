"""Makes the first calls of a process, and prints their processor times as JSON. See startup.py."""

import json
import sys
import time
from collections import Counter
from typing import Any

import numpy as np

SMALL_CALLS = [
    "random(10)",
    "normal(size=10)",
    "uniform(0, 2, 10)",
    "integers(10, size=10)",
    "exponential(2.0, 10)",
    "gamma(2.5, size=10)",
    "beta(2, 3, 10)",
    "poisson(3.0, 10)",
    "binomial(10, 0.3, 10)",
    "shuffle(np.arange(12))",
    "permutation(10)",
    "choice(3, p=p)",
    "multinomial(10, p)",
    "dirichlet(p)",
    "multivariate_normal(p, np.eye(3))",
]
times: Counter[str] = Counter()


def time_function(owner: Any, function_name: str, label: str) -> None:
    function = getattr(owner, function_name)

    def call_timed(*arguments: Any) -> Any:
        start = time.process_time()
        result = function(*arguments)
        times[label] += time.process_time() - start
        return result

    setattr(owner, function_name, call_timed)


def time_compiler_phases() -> None:
    from llvmlite import binding, ir

    from isorand._core.backends import kernel_cache

    time_function(kernel_cache, "load_or_compile", "compilation")
    time_function(ir.Module, "__repr__", "printing")
    time_function(binding, "parse_assembly", "parsing")
    time_function(binding.ModuleRef, "verify", "parsing")
    time_function(binding.ModulePassManager, "run", "optimization")
    for function_name in ("emit_object", "emit_assembly"):
        time_function(binding.TargetMachine, function_name, "code generation")


def main(device: str, *calls: str) -> None:
    start = time.process_time()
    import isorand

    times["import"] = time.process_time() - start
    if device == "cuda":  # exclude the driver's initialization
        isorand.default_rng(0, device=device).bits(9)
    time_compiler_phases()
    namespace = {"np": np, "p": np.array([0.2, 0.3, 0.5])}
    for call in calls:
        start = time.process_time()
        namespace.setdefault("rng", isorand.default_rng(0, device=device, threads=1))
        eval(f"rng.{call}", namespace)
        times[call] = time.process_time() - start
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
