"""Exports the C library, then builds and runs c_api.cu. Requires a GPU, nvcc and cuRAND."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


def report_c_api() -> Iterator[str]:
    from cuda.pathfinder import find_nvidia_header_directory, load_nvidia_dynamic_lib

    yield "\n## From C\n\n2^28 float32 uniforms on (-1.5, 3.1), in G samples/s: the median of five"
    yield "batches. cuRAND has the faster of XORWOW and Philox in its faster ordering, and is"
    yield "followed by an affine pass with 16-byte loads and stores.\n"
    curand_path = Path(load_nvidia_dynamic_lib("curand").abs_path)
    curand_headers = find_nvidia_header_directory("curand")
    with tempfile.TemporaryDirectory() as build_directory:
        export_command = [sys.executable, "-m", "isorand", "export", build_directory]
        export_command += ["uniform", "--dtype", "f32", "--target", "cuda"]
        subprocess.run(export_command, check=True, capture_output=True)
        executable = Path(build_directory, "c_api")
        build_command = ["nvcc", "-O2", "-I", build_directory]
        build_command += ["-Xcompiler", f"-idirafter,{curand_headers}"]
        build_command += [Path(__file__).with_suffix(".cu"), "-o", executable]
        build_command += ["-L", build_directory, "-lisorand"]
        build_command += ["-L", curand_path.parent, f"-l:{curand_path.name}"]
        build_command += ["-Xlinker", f"-rpath={build_directory}:{curand_path.parent}"]
        subprocess.run(build_command, check=True)
        yield subprocess.check_output([executable], text=True).strip()
