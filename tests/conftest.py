"""Hypothesis settings, the subprocess environment, the `gpu` marker and shared fixtures."""

import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from helpers.devices import Device
from hypothesis import HealthCheck, settings

from isorand import DeviceError
from isorand._core.backends.cuda import driver

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Small draws must exercise the optimized kernels. test_tiering.py covers the other tier.
    os.environ.setdefault("ISORAND_TIER", "optimized")
    # Subprocesses import isorand and `helpers` from this checkout.
    paths = [config.rootpath / "src", config.rootpath / "tests", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    if "ISORAND_CACHE_DIR" not in os.environ:  # workers and subprocesses inherit this fresh cache
        os.environ["ISORAND_CACHE_DIR"] = cache_directory = tempfile.mkdtemp(
            prefix="isorand-tests-"
        )
        config.add_cleanup(lambda: shutil.rmtree(cache_directory))


def pytest_collection_finish():
    """Exempt the million objects of the imported libraries from garbage collection."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    systems = {
        "linux": sys.platform == "linux",
        "posix": os.name == "posix",
        "windows": os.name == "nt",
    }
    for marker, is_current in systems.items():
        if item.get_closest_marker(marker) and not is_current:
            pytest.skip(f"needs {marker}")
    if item.get_closest_marker("gpu"):
        try:
            driver.get_device_count()
        except DeviceError as error:
            pytest.skip(str(error))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Run the test once on the CPU and once on a GPU."""
    return Device(request.param)


@pytest.fixture
def ars_device(device):
    """`device`, whose generators have `engine="ars"`."""
    return Device(device.name, "ars")


@pytest.fixture
def project_root(request) -> Path:
    return request.config.rootpath
