"""ctypes bindings to NVIDIA's cuRAND: the reference and benchmark baseline for `isorand.curand`."""

import ctypes
from ctypes import byref, c_double, c_float, c_size_t, c_uint64, c_void_p
from functools import cache, partial

import numpy as np

KINDS = {
    "default": 100,
    "xorwow": 101,
    "mrg32k3a": 121,
    "mtgp32": 141,
    "philox4_32_10": 161,
    "sobol32": 201,
    "scrambled_sobol32": 202,
    "sobol64": 203,
    "scrambled_sobol64": 204,
}
_ALL_KINDS = KINDS | {"mt19937": 142}  # not implemented by isorand
ORDERINGS = {"best": 100, "default": 101, "seeded": 102, "legacy": 103, "dynamic": 104}
_METHOD_SUFFIXES = {
    "uniform": "Uniform",
    "normal": "Normal",
    "lognormal": "LogNormal",
    "poisson": "Poisson",
}


class CurandError(Exception):
    """A cuRAND function returned a nonzero status."""


@cache
def load_library():
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("curand").abs_path)


def call_function(name, *arguments):
    if status := getattr(load_library(), f"curand{name}")(*arguments):
        raise CurandError(f"curand{name} returned {status}")


def get_version():
    version = ctypes.c_int()
    call_function("GetVersion", byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 100}.{version.value % 100}"


def get_scrambled_sobol_tables(bits):
    """Return cuRAND's scrambled direction vectors and scramble constants; `bits` is 32 or 64."""
    vectors, constants = (ctypes.POINTER(getattr(ctypes, f"c_uint{bits}"))() for _ in range(2))
    call_function(f"GetDirectionVectors{bits}", byref(vectors), {32: 102, 64: 104}[bits])
    call_function(f"GetScrambleConstants{bits}", byref(constants))
    return np.ctypeslib.as_array(vectors, (20_000, bits)), np.ctypeslib.as_array(
        constants, (20_000,)
    )


class Generator:
    """A cuRAND host generator if `xp` is NumPy, or a device generator if `xp` is CuPy."""

    def __init__(self, kind, seed=None, offset=0, ordering="default", dimensions=1, xp=np):
        self.kind, self.xp, self.handle = kind, xp, c_void_p()
        call_function("CreateGenerator" + "Host" * (xp is np), byref(self.handle), _ALL_KINDS[kind])
        if seed is not None:
            call_function("SetPseudoRandomGeneratorSeed", self.handle, c_uint64(seed))
        if offset:
            call_function("SetGeneratorOffset", self.handle, c_uint64(offset))
        if ordering != "default":
            call_function("SetGeneratorOrdering", self.handle, ORDERINGS[ordering])
        if dimensions != 1:
            call_function("SetQuasiRandomGeneratorDimensions", self.handle, dimensions)

    def __del__(self):
        load_library().curandDestroyGenerator(self.handle)

    def create_fill_function(self, method, out, *parameters):
        is_double = out.dtype == np.float64 or method == "poisson"
        name = "LongLong" * (out.dtype == np.uint64) + _METHOD_SUFFIXES.get(method, "")
        name += "Double" * (out.dtype == np.float64)
        address = c_void_p(out.ctypes.data if self.xp is np else out.data.ptr)
        c_parameters = map(c_double if is_double else c_float, parameters)
        fill = partial(
            call_function,
            f"Generate{name}",
            self.handle,
            address,
            c_size_t(out.size),
            *c_parameters,
        )
        fill.owners = self, out  # keeps the handle and the output buffer alive
        return fill

    def draw_samples(self, method, size, dtype, *parameters):
        out = self.xp.empty(size, dtype)
        self.create_fill_function(method, out, *parameters)()
        return out
