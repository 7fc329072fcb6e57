"""Building and launching the benchmarks' CUDA C kernels, which use cuRAND's device API."""

import subprocess
from collections.abc import Mapping
from pathlib import Path

BLOCK_SIZE = 256  # as in curand_device.cuh


def build_cuda_module(
    source_name: str,
    path: Path,
    architecture: str,
    is_fast_math: bool,
    macros: Mapping[str, float] | None = None,
) -> Path:
    """Compile the file `source_name` of this directory to `path`, a .cubin or .ptx file.

    The source may include generated headers from the directory of `path`.
    """
    from cuda.pathfinder import find_nvidia_header_directory

    command = ["nvcc", "-O3", "-std=c++17", f"-{path.suffix[1:]}", f"-arch={architecture}"]
    command += ["-Xcompiler", f"-idirafter,{find_nvidia_header_directory('curand')}"]
    command += [f"-D{name}=({value!r})" for name, value in (macros or {}).items()]
    command += [f"-I{path.parent}"] + ["--use_fast_math"] * is_fast_math
    subprocess.run([*command, Path(__file__).with_name(source_name), "-o", path], check=True)
    return path


def list_block_counts() -> list[int]:
    """Return the grid sizes to try for a kernel with a grid-stride loop."""
    import cupy

    multiprocessor_count = cupy.cuda.Device().attributes["MultiProcessorCount"]
    return [multiprocessor_count * x for x in (8, 24, 64)]
