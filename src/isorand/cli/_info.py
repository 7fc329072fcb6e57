"""`isorand info`."""

import argparse
from math import isfinite

import llvmlite
import numpy as np

from isorand import __version__
from isorand._core.backends import cache_files
from isorand._core.backends.cpu.host import get_host_cpu
from isorand._core.backends.cuda import driver
from isorand._core.platform import get_cpu_count
from isorand.errors import DeviceError


def run_command(_: argparse.Namespace) -> None:
    print(f"isorand {__version__} (llvmlite {llvmlite.__version__}, NumPy {np.__version__})")
    cpu, thread_count = get_host_cpu(), get_cpu_count()
    aes = f"{cpu.aes_bits}-bit AES" if cpu.aes_bits else "no AES"
    print(f"cpu     {cpu.cpu}, {cpu.vector_bits}-bit vectors, {aes}, {thread_count} threads")
    try:
        for device in range(driver.get_device_count()):
            description = f"{driver.get_multiprocessor_count(device)} multiprocessors"
            print(f"cuda:{device}  {driver.get_device_name(device)}, {description}")
    except DeviceError as error:
        print(f"cuda    none: {error}")
    used, limit = (
        x / 2**20 for x in (cache_files.measure_cache_size(), cache_files.get_size_limit())
    )
    print(f"cache   {cache_files.get_cache_directory()}")
    print(
        f"        {used:.1f} MiB used, "
        + (f"limit {limit:.1f} MiB" if isfinite(limit) else "no limit")
    )
