"""The symbol names and status codes of the C interface."""

from enum import IntEnum
from typing import NamedTuple

from isorand._core.distributions.base import Distribution
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dtypes import BFLOAT16, BOOLEAN, DTYPES_BY_NAME, DType
from isorand._core.engines.registry import DEFAULT_ENGINE
from isorand._core.platform.abi import HOST_ABI

ABI_VERSION = 1
TARGETS = ("cpu", "cuda")
LIBRARY_NAME, HEADER_NAME = HOST_ABI.library_name, "isorand.h"
RUST_MODULE_NAME, PKG_CONFIG_NAME = "isorand.rs", "isorand.pc"


class Status(IntEnum):
    SUCCESS = 0
    INVALID = 2
    UNSUPPORTED = 3
    WORKSPACE_TOO_SMALL = 4
    INTERNAL = 5
    INVALID_ELEMENT = 6


STATUS_MESSAGES = {
    Status.SUCCESS: "success",
    Status.INVALID: "invalid pointer, count, offset or parameter",
    Status.UNSUPPORTED: "unsupported: no usable driver, GPU or CPU, or a capturing stream",
    Status.WORKSPACE_TOO_SMALL: "workspace too small",
    Status.INTERNAL: "internal error: the driver refused a call",
    Status.INVALID_ELEMENT: "an array parameter has an invalid element or row",
}


class Export(NamedTuple):
    """A method in one dtype. It holds names, so that it can be sent to a worker process."""

    name: str
    dtype_name: str
    engine: str = DEFAULT_ENGINE  # the same for all exports of a library
    has_array_form: bool = True  # whether a distribution also gets `_arrays` entry points

    @property
    def distribution(self) -> Distribution:
        return DISTRIBUTIONS[self.name]

    @property
    def dtype(self) -> DType:
        return DTYPES_BY_NAME[self.dtype_name]

    @property
    def is_elementwise(self) -> bool:
        return self.name in DISTRIBUTIONS


def get_dtype_suffix(dtype: DType) -> str:
    return {BFLOAT16: "bf16", BOOLEAN: "bool"}.get(dtype, f"{dtype.kind}{8 * dtype.itemsize}")
