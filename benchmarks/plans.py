"""Times Plan.run, CUDA graph replay, and an exported CUDA function called from C.

python benchmarks/plans.py cuda --write docs/benchmarks/plans-h100.md
"""

import ctypes
import timeit
from collections.abc import Callable, Iterator
from importlib import import_module

import torch
from c_api import report_c_api
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_host_times

import isorand
from isorand._core.backends.cuda import driver
from isorand._core.backends.cuda import kernel as cuda
from isorand._core.backends.cuda.target import select_ptx_architecture
from isorand._core.distributions.normal import STANDARD_NORMAL
from isorand._core.dtypes import FLOAT32
from isorand._core.kernels.argument_block import ElementwiseKernelSpec, Header, pack_words
from isorand._core.kernels.target import BLOCK_SIZE

SIZES = {"cpu": 16, "cuda": 1024}
CALLS_PER_BATCH = 20


def prepare_raw_launch(out: torch.Tensor) -> dict:
    """Return the globals for `launch(*arguments)`, which launches the normal kernel directly."""
    api = driver.get_api()
    spec = ElementwiseKernelSpec.create_contiguous_spec(STANDARD_NORMAL, FLOAT32)
    kernel = cuda._load_ptx(spec, select_ptx_architecture(driver.get_compute_capability(0)))
    header = Header(0, 0, 0, out.numel(), out.numel(), 0)
    argument_block = ctypes.create_string_buffer(pack_words((*header, out.data_ptr())))
    pointers = (ctypes.c_void_p * 1)(ctypes.addressof(argument_block))
    config = 1, 1, 1, BLOCK_SIZE, 1, 1, 0  # grid, block, shared memory bytes
    arguments = api.CUfunction(kernel), *config, api.CUstream(0), ctypes.addressof(pointers), 0
    driver.call_api("cuLaunchKernel", *arguments)
    keepalive = argument_block, pointers
    return {"launch": api.cuLaunchKernel, "arguments": arguments, "keepalive": keepalive}


def measure_plan_calls(device: str) -> dict[str, float]:
    """Return host microseconds per call."""
    size = SIZES[device]
    library_name = "NumPy" if device == "cpu" else "CuPy"
    namespace = {
        "plan": isorand.Plan("standard_normal", size=size, dtype="float32", seed=0, device=device),
        "rng": isorand.default_rng(0),
        "array": import_module(library_name.lower()).empty(size, "float32"),
        "tensor": torch.empty(size, device=device),
    }
    statements = {
        f"`plan.run(out)`, {library_name}": "plan.run(array)",
        "`plan.run(out)`, PyTorch": "plan.run(tensor)",
        f"`plan.run(out, offset=k)`, {library_name}": "plan.run(array, offset=1024)",
        f"`rng.standard_normal(out=out)`, {library_name}": "rng.standard_normal(out=array)",
        "`rng.standard_normal(out=out)`, PyTorch": "rng.standard_normal(out=tensor)",
        "PyTorch's `out.normal_()`": "tensor.normal_()",
    }
    if device == "cuda":
        namespace |= prepare_raw_launch(namespace["tensor"])
        namespace["captured_rng"] = isorand.default_rng(0)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            namespace["captured_rng"].standard_normal(out=namespace["tensor"])
        namespace["graph"] = graph
        statements = {
            "raw `cuLaunchKernel` through cuda-bindings": "launch(*arguments)",
            **statements,
            "`plan.run(out, cuda_stream=handle)`, PyTorch": "plan.run(tensor, cuda_stream=0)",
            "eager call on a captured generator": "captured_rng.standard_normal(out=tensor)",
        }
    timers = {label: timeit.Timer(code, globals=namespace) for label, code in statements.items()}
    return {label: time * 1e6 for label, time in measure_host_times(timers, device).items()}


def measure_gpu_time(run_batch: Callable) -> float:
    """Return GPU microseconds per call, where `run_batch` makes CALLS_PER_BATCH calls."""
    times = []
    for _ in range(7):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run_batch()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / CALLS_PER_BATCH * 1e3)
    return min(times)


def measure_graph_replays() -> dict[str, float]:
    """Return GPU microseconds per call."""
    rng = isorand.default_rng(0)
    large_out, small_out = torch.empty(2**28, device="cuda"), torch.empty(1024, device="cuda")

    def run_batch(out: torch.Tensor) -> None:
        for _ in range(CALLS_PER_BATCH):
            rng.normal(out=out)

    times = {"2^28 normals, eager": measure_gpu_time(lambda: run_batch(large_out))}
    for size_label, out in [("2^28", large_out), ("1024", small_out)]:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run_batch(out)
        times[f"{size_label} normals in a graph"] = measure_gpu_time(graph.replay)
    return times


def format_table(heading: str, times: dict[str, float]) -> Iterator[str]:
    yield ""
    yield from format_header(heading, "µs")
    for label, time in times.items():
        yield format_row(label, f"{time:.{2 if time < 20 else 0}f}")


def generate_report(device: str, _pattern: str | None) -> Iterator[str]:
    yield from format_title("plans", device, ["torch"])
    yield "Host times are the best of 150 batches of 200 calls. On a CPU they include the samples."
    heading = f"host time, {SIZES[device]} float32 normals"
    yield from format_table(heading, measure_plan_calls(device))
    if device == "cuda":
        yield "\nGPU times are the best of seven batches of 20 calls, between CUDA events."
        yield from format_table("GPU time per call, float32", measure_graph_replays())
        yield from report_c_api()


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
