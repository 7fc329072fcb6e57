"""Host memory with guard pages, and address space limits."""

import ctypes
import mmap
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

_PROT_NONE, _PAGE_NOACCESS = 0, 1


def _forbid_access(page):
    arguments = ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(page.size)
    if sys.platform == "win32":
        old_protection = ctypes.byref(ctypes.c_uint32())
        assert ctypes.windll.kernel32.VirtualProtect(*arguments, _PAGE_NOACCESS, old_protection)
    else:
        assert ctypes.CDLL(None).mprotect(*arguments, _PROT_NONE) == 0


def allocate_guarded_pages(byte_count):
    """Return a uint8 array of at least `byte_count` bytes, between two inaccessible pages."""
    page_size = mmap.PAGESIZE
    pages = np.frombuffer(
        mmap.mmap(-1, (-(-byte_count // page_size) + 2) * page_size), "u1"
    ).reshape(-1, page_size)
    for guard_page in (pages[0], pages[-1]):
        _forbid_access(guard_page)
    return pages[1:-1].reshape(-1)


def get_mapped_byte_count():
    return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE


@contextmanager
def limit_address_space(byte_count):
    """Let the process map at most `byte_count` additional bytes within the `with` block."""
    import resource  # Windows lacks it

    original_limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (get_mapped_byte_count() + byte_count, original_limits[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, original_limits)
