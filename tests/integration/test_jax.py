"""The files of `tests/jax_checks`, in subprocesses, since JAX's threads make a later fork unsafe.

To run one directly: `JAX_NUM_CPU_DEVICES=4 pytest tests/jax_checks/check_NAME.py`.
"""

from pathlib import Path

import pytest
from helpers.subprocesses import run_python

_DIRECTORY = Path(__file__).parents[1] / "jax_checks"
# "programs" is last, because it enables JAX's persistent cache and clears the others.
_CHECK_NAMES = ("eager", "transformations", "derivatives", "clients", "programs")
_RUN_PYTEST = """
import contextlib, pytest, sys
with contextlib.redirect_stdout(sys.stderr):
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


def run_checks(device_name, names, *options):
    """On the CPU, LLVM's optimization of XLA's own kernels would take a third of the time."""
    paths = [_DIRECTORY / f"check_{name}.py" for name in names]
    run_python(
        _RUN_PYTEST,
        *paths,
        *options,
        JAX_PLATFORMS="cpu" if device_name == "cpu" else "cuda,cpu",
        JAX_NUM_CPU_DEVICES=4,
        JAX_DISABLE_MOST_OPTIMIZATIONS=int(device_name == "cpu"),
    )


def test_checks_on_cpu():
    run_checks("cpu", _CHECK_NAMES)


@pytest.mark.gpu
@pytest.mark.parametrize("name", _CHECK_NAMES)
def test_checks_on_gpu(name):
    run_checks("cuda", [name])


def test_sharding_on_host_devices():
    run_checks("cpu", ["sharding"])


@pytest.mark.deep
@pytest.mark.parametrize("name", ["eager", "transformations", "derivatives"])
def test_exhaustive_checks(device, name):
    run_checks(device.name, [name], "-m", "deep")
