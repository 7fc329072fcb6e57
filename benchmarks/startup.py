"""Times the first calls of a process, with an empty kernel cache and with a filled one.

python benchmarks/startup.py cpu --write docs/benchmarks/startup-avx2.md
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from first_calls import SMALL_CALLS
from report import format_header, format_row, format_title, run_benchmark

LARGE_CALLS = ["normal(size=10**6)", "gamma(2.5, size=10**6)"]
LLVM_PHASES = ["printing", "parsing", "optimization", "code generation"]
COLUMNS = ["empty cache", "next process", "empty cache, `ISORAND_TIER=optimized`", "next process"]


def measure_calls(device: str, calls: Sequence[str], tier: str) -> list[dict[str, float]]:
    """Return the times of a process with an empty cache, and of the next process."""
    command = [sys.executable, str(Path(__file__).with_name("first_calls.py")), device, *calls]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {
            "ISORAND_TIER": tier,
            "ISORAND_CACHE_DIR": cache_directory,
            "CUDA_CACHE_PATH": cache_directory,
            "PYTHONDONTWRITEBYTECODE": "",
            "OMP_NUM_THREADS": "1",  # idle BLAS threads would add processor time
        }
        return [json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)]


def format_times(label: str, times: Iterator[float]) -> str:
    return format_row(label, *(f"{1e3 * time:.0f}" for time in times))


def report_calls(title: str, device: str, calls: Sequence[str]) -> Iterator[str]:
    runs = [run for tier in ("auto", "optimized") for run in measure_calls(device, calls, tier)]
    for run in runs:
        compilation = run.get("compilation", 0)
        run["total"] = sum(run[call] for call in calls)
        run["tracing, cache files"] = compilation - sum(run.get(x, 0) for x in LLVM_PHASES)
        run["plans, linking, sampling"] = run["total"] - compilation
    yield f"\n## {title}\n"
    yield from format_header("call", *COLUMNS)
    for call in calls:
        yield format_times(f"`{call}`", (run[call] for run in runs))
    yield format_times("**total**", (run["total"] for run in runs))
    for phase in ("tracing, cache files", *LLVM_PHASES, "plans, linking, sampling"):
        yield format_times(f"of which {phase}", (run.get(phase, 0) for run in runs))
    yield f"\nImporting isorand after NumPy adds {1e3 * min(run['import'] for run in runs):.0f}."


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    yield from format_title("startup", device, ["llvmlite"])
    yield "Processor time in milliseconds. A column is one process, making the calls in order."
    for title, calls in (("Small calls", SMALL_CALLS), ("Large calls", LARGE_CALLS)):
        if selected := [call for call in calls if re.search(pattern or "", call)]:
            yield from report_calls(title, device, selected)


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
