"""A fuzzer that generates valid calls of the public methods and mutates some of their arguments.

    PYTHONPATH=tests python -m helpers.fuzzer numpy|torch|cupy quick|wide FIRST_SEED STOP_SEED

Each call runs four times on newly allocated arrays, because repeated calls use cached paths. It
must give the same result or the same error each time, and write only to its output. `quick` uses
only a few kernels, because compilation dominates the run time.
"""

import faulthandler
import importlib
import inspect
import itertools
import os
import random
import re
import sys
import warnings
import zlib
from contextlib import nullcontext
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

import isorand
from helpers.arrays import to_numpy
from helpers.generator_factories import get_generator_state
from helpers.guarded_memory import allocate_guarded_pages, limit_address_space
from helpers.sampler_cases import CASES
from isorand import curand, qmc
from isorand._core.arrays.numpy_adapter import NumPyAdapter

NAN, INF, PADDING_BYTE = float("nan"), float("inf"), 0xA5
INVALID_VALUES = [
    None,
    "",
    "3",
    b"3",
    1j,
    NAN,
    INF,
    -INF,
    -1,
    0.5,
    True,
    (),
    [],
    {},
    [[]],
    [None],
    ["a"],
]
INVALID_VALUES += [
    [[1], [2, 3]],
    ...,
    slice(None),
    int,
    Decimal("NaN"),
    Fraction(1, 3),
    np.float16(2),
]
INVALID_VALUES += [2**63 - 1, 2**63, 2**64 - 1, 2**64, -(2**63), 10**400, 1e300, range(10**30)]
EXTREME_NUMBERS = [
    0,
    -0.0,
    1,
    2,
    5e-324,
    1e-300,
    1e-30,
    1 - 2**-53,
    2**31,
    2**32,
    2**53 + 1,
    9e18,
    1.7e308,
]
# Each size is either small or too large for any machine to allocate.
SIZES = [0, 1, 3, 17.0, 257, 4099, (), (0, 5), (3, 0), (2, 3), (1,) * 64, (1,) * 65, 2**47, 2**59]
SIZES += [(2**32, 2**32), (0, 2**62, 2**62), (2**24, 2**24), np.array([2, 3]), itertools.repeat(1)]
SHARDS = [np.s_[1:], np.s_[::-1], np.s_[:0], np.s_[..., ::2], -1, 0, (), (..., ...), np.s_[::0]]
SHARDS += [np.s_[:: 10**30], np.s_[:: -(2**63)], np.s_[-(10**30) : 3], np.s_[-3:], np.s_[-2:, -3:]]
DTYPES = ["float64", "float32", "float16", "int64", "int32", "uint32", "uint8", "bool", "complex64"]
OFFSETS = [0, 0, 0, 1, 2**32 - 3, 2**63 - 1, 2**64 - 300, 2**64 - 1]
SIZE_PARAMETERS = {"size", "x", "length", "n_children", "points", "m", "d", "chunks"}


class ArrayTemplate(NamedTuple):
    """The values and memory layout of an array argument, which is reallocated for each call."""

    values: np.ndarray
    step: int = 1
    transposed: bool = False
    byte_offset: int = 0  # a nonzero value misaligns the array


class GuardedArray:
    """An array surrounded by `PADDING_BYTE` and, on the host, by guard pages.

    On a GPU, only compute-sanitizer detects accesses outside the allocation.
    """

    def __init__(self, array, xp, align_to_end):
        self._template = array
        values, step, _, byte_offset = array
        size = values.nbytes * abs(step) + byte_offset
        self._memory = (
            allocate_guarded_pages(size) if xp.__name__ != "cupy" else np.empty(size, "u1")
        )
        self._memory[:] = PADDING_BYTE
        self._start = (len(self._memory) - size) * align_to_end + byte_offset * (not align_to_end)
        self._create_view(self._memory)[...] = values
        self._initial_bytes = self._memory.copy()
        if xp.__name__ == "cupy":
            self._memory = xp.asarray(self._memory)
        self.array = self._create_view(self._memory)
        if xp.__name__ == "torch" and step > 0 and values.dtype.kind != "V":
            self.array = xp.from_numpy(self.array.view(values.dtype.name))  # not "ulonglong"

    def _create_view(self, memory):
        values, step, transposed, _ = self._template
        flat = memory[self._start :][: values.nbytes * abs(step)].view(values.dtype)[::step]
        return flat.reshape(values.shape[::-1]).T if transposed else flat.reshape(values.shape)

    def assert_unmodified(self, writable):
        final_bytes = to_numpy(self._memory).copy()
        if writable:
            self._create_view(final_bytes)[...] = self._create_view(self._initial_bytes)
        assert (final_bytes == self._initial_bytes).all(), "memory outside the output was written"


def install_guarded_allocator():
    """Make the NumPy adapter allocate outputs and workspaces directly before a guard page."""
    original_create_allocator = NumPyAdapter.create_allocator

    def allocate_array(shape, numpy_dtype):
        unguarded = np.empty(shape, numpy_dtype)
        pages = allocate_guarded_pages(unguarded.nbytes)
        memory = pages[(len(pages) - unguarded.nbytes) // 16 * 16 :][: unguarded.nbytes]
        return memory.view(numpy_dtype).reshape(unguarded.shape)

    def create_allocator(adapter, dtype, device):
        return original_create_allocator(adapter, dtype, device)._replace(function=allocate_array)

    NumPyAdapter.create_allocator = create_allocator


def choose_elementwise_call(chooser, wide):
    quick_cases = [c for c in CASES if (c.method, c.dtype) == ("exponential", "float32")]
    case = chooser.choice(CASES if wide else quick_cases)
    names = list(inspect.signature(getattr(isorand.Generator, case.method)).parameters)[1:]
    shape = chooser.choice([(1,), (15,), (3, 67), (17, 33), (4099,), *[(3, 2**17 + 1)] * wide])
    arguments = dict(zip(names, case.parameters, strict=False)) | dict(case.options)
    for name, value in zip(names, case.parameters, strict=False):
        if chooser.random() < 0.3:
            arguments[name] = ArrayTemplate(np.full(shape, value))
    return case.method, arguments | {"size": shape, "dtype": case.dtype}, shape, case.dtype


def choose_compound_call(chooser, wide):
    n, k = chooser.choice([2, 7, 33, 49, 300, 4099] if wide else [7]), chooser.choice([1, 5, 70])
    matrix_size, subset_size = min(n, 49), min(k, n)
    probabilities, matrix, identity = (
        ArrayTemplate(x) for x in (np.ones(n) / n, np.ones((k, n)), np.eye(matrix_size))
    )
    truncation_options = {"top_k": 3, "top_p": 0.9, "min_p": 0.1, "temperature": 0.7}
    calls = [
        ("choice", {"a": n, "size": k, "p": probabilities}, (k,), "int64"),
        ("permutation", {"x": n}, (n,), "int64"),
        ("bytes", {"length": n}, (), "uint8"),
        ("spawn", {"n_children": k}, (), "uint8"),
        (
            "choice",
            {"a": n, "size": subset_size, "p": probabilities, "replace": False},
            (subset_size,),
            "int64",
        ),
        ("choice", {"a": 10**12, "size": k, "replace": False}, (k,), "int64"),
        ("choice", {"a": matrix, "size": k, "axis": 1}, (k, k), "float64"),
        ("choice", {"a": matrix, "size": k, "axis": 1, "p": probabilities}, (k, k), "float64"),
        (
            "choice",
            {"a": probabilities, "size": subset_size, "replace": False, "p": probabilities},
            (subset_size,),
            "float64",
        ),
        ("permuted", {"x": matrix, "axis": 1}, (k, n), "float64"),
        ("shuffle", {"x": matrix, "axis": 1}, (), "float64"),
        ("categorical", {"weights": probabilities, "size": 99 * k}, (99 * k,), "int64"),
        ("categorical", {"logits": matrix, **truncation_options}, (k,), "int64"),
        ("multinomial", {"n": 99, "pvals": probabilities, "size": k}, (k, n), "int64"),
        ("multivariate_hypergeometric", {"colors": matrix, "nsample": 2}, (k, n), "int64"),
        ("dirichlet", {"alpha": matrix}, (k, n), "float64"),
        (
            "multivariate_normal",
            {"mean": ArrayTemplate(np.ones((k, matrix_size))), "cov": identity},
            (k, matrix_size),
            "f8",
        ),
        (
            "wishart",
            {"df": 99, "scale": identity, "size": 2},
            (2, matrix_size, matrix_size),
            "float64",
        ),
    ]
    return chooser.choice(calls if wide else calls[:4])


class Trial:
    """One fuzzed call, determined by `seed`.

    `prepare_call(arguments)` returns a new generator and a function that makes the call on it.
    """

    def __init__(self, seed, xp, wide):
        self.chooser, self.xp, self.wide = random.Random(seed), xp, wide
        self.offset = self.chooser.choice(OFFSETS)
        factories = (
            [self._build_generator_trial] * 4
            + [self._build_plan_trial] * 2
            + [self._build_curand_trial, self._build_qmc_trial]
        )
        factories += [self._build_layer_trial] * (wide and xp.__name__ != "numpy")
        factories += [self._build_dask_trial, self._build_counts_trial] * wide
        self.prepare_call = self.chooser.choice(
            factories[: -2 if xp.__name__ != "numpy" and wide else None]
        )()
        if "out" in self.parameter_names and self.chooser.random() < 0.5:
            self.arguments["out"] = self._choose_layout(np.zeros(self.shape, self.dtype))
        if "check" in self.parameter_names and self.chooser.random() < 0.3:
            self.arguments["check"] = False  # kernels then run on unvalidated values
        for name in self.chooser.choices(
            self.parameter_names, k=self.chooser.choice([0, 1, 1, 1, 2, 3])
        ):
            self.arguments[name] = self._mutate_argument(name)
        for name in self.chooser.choices(list(self.arguments), k=self.chooser.choice([0, 1])):
            self.arguments[name] = self._mutate_argument(name)

    def _choose_valid_call(self, excluded_names=()):
        choose_call = self.chooser.choice([choose_elementwise_call, choose_compound_call])
        self.method, self.arguments, self.shape, self.dtype = choose_call(self.chooser, self.wide)
        self._record_parameter_names(getattr(isorand.Generator, self.method), excluded_names)

    def _record_parameter_names(self, function, excluded_names=()):
        # The driver cannot validate a stream handle, so a mutated `cuda_stream` would crash it.
        excluded_names = ("self", "cuda_stream", *excluded_names)
        self.parameter_names = [
            x for x in inspect.signature(function).parameters if x not in excluded_names
        ]

    def _build_generator_trial(self):
        self._choose_valid_call()
        is_batched = self.wide and self.chooser.random() < 0.2
        if is_batched:
            self.arguments["rows"] = ArrayTemplate(np.arange(self.shape[0] if self.shape else 1))

        def prepare_call(arguments):
            rng = isorand.default_rng(1, xp=self.xp, threads=arguments.pop("threads", None))
            rng = rng.fold_in(arguments.pop("rows")) if is_batched else rng
            rng.offset = self.offset
            return rng, lambda: getattr(rng, self.method)(**arguments)

        self.parameter_names.append("threads")
        return prepare_call

    def _build_plan_trial(self):
        self._choose_valid_call()
        self.parameter_names.append("offset")
        device = "cuda" if self.xp.__name__ == "cupy" else "cpu"

        def prepare_call(arguments):
            out, offset = arguments.pop("out", None), arguments.pop("offset", None)
            settings = {"size": None, "dtype": self.dtype, "seed": 1, "device": device}
            plan = isorand.Plan(self.method, **settings | arguments)
            plan.offset = self.offset
            size = min(plan.workspace_size, 2**24)
            workspace = GuardedArray(
                ArrayTemplate(np.zeros(-(-size // 16) * 16, "u1")), self.xp, True
            ).array

            def run_plan_twice():
                plan.run(out, offset=offset, workspace=workspace)
                return plan.run(out, offset=plan.offset % 8, workspace=workspace)

            return plan, run_plan_twice

        self.arguments["out"] = self._choose_layout(np.zeros(self.shape, self.dtype))
        return prepare_call

    def _build_curand_trial(self):
        kind = self.chooser.choice(list(curand.Kind) if self.wide else ["sobol32"])
        methods = ["uniform", "bits", "normal", "lognormal", "poisson"]
        self.method = self.chooser.choice(methods if self.wide else methods[:1])
        self.shape = self.chooser.choice([(3,), (3, 67), (4101,)])
        self.dtype = "uint32" if self.method in ("bits", "poisson") else "float32"
        self.arguments = {
            "size": self.shape,
            "kind": kind,
            "offset": self.offset * (kind != "mtgp32"),
        }
        self.arguments["offset"] %= 2**32 if "32" in kind and "sobol" in kind else 2**64
        self._record_parameter_names(getattr(curand.Generator, self.method))
        settings = ["kind", "seed", "offset", "ordering", "dimensions", "threads"]
        self.parameter_names += settings

        def prepare_call(arguments):
            rng = curand.Generator(
                **{x: arguments.pop(x) for x in settings if x in arguments}, xp=self.xp
            )
            return rng, lambda: getattr(rng, self.method)(**arguments)

        return prepare_call

    def _build_qmc_trial(self):
        engine = self.chooser.choice(
            [qmc.LatinHypercube, qmc.Sobol, qmc.Halton][: 1 + 2 * self.wide]
        )
        self.method = self.chooser.choice(["random", "normal"][: 1 + self.wide])
        self.shape, self.dtype = self.chooser.choice([(1, 2), (9, 3), (289, 17)]), "float64"
        self.arguments = {"points": self.shape[0], "d": self.shape[1], "seed": 1}
        self._record_parameter_names(engine.random, ["n"])
        settings = ["d", "seed", "scramble", *{qmc.Sobol: ["bits"]}.get(engine, [])]
        settings += ["strength"] * (engine is qmc.LatinHypercube)
        self.parameter_names += settings

        def prepare_call(arguments):
            engine_options = {x: arguments.pop(x) for x in settings if x in arguments}
            engine_options["seed"] = 1 if engine_options["seed"] is None else engine_options["seed"]
            rng = engine(**engine_options, xp=self.xp)
            rng.fast_forward(self.offset % rng.maxn)
            return rng, lambda: getattr(rng, self.method)(arguments.pop("points"), **arguments)

        return prepare_call

    def _build_layer_trial(self):
        layers, torch = map(importlib.import_module, ["isorand.torch", "torch"])
        self.method, name = self.chooser.choice([("dropout", "x"), ("gumbel_softmax", "logits")])
        self.shape = self.chooser.choice([(1,), (3, 67), (256,), (17, 33), (4099,)])
        self.dtype = self.chooser.choice(DTYPES[:3])
        values = np.ones(self.shape, self.dtype)
        self.arguments = {
            name: ArrayTemplate(values, self.chooser.choice([1, 2]), self.chooser.random() < 0.3)
        }
        self._record_parameter_names(
            getattr(layers, self.method), ["key", "training", "hard", "dim"]
        )

        def prepare_call(arguments):
            # PyTorch broadcasts an array `tau` and raises its own exception types.
            if getattr(arguments.get("tau"), "ndim", 0):
                del arguments["tau"]
            x, key = arguments[name], isorand.default_rng(1)
            if hasattr(x, "__cuda_array_interface__") and min((0, *x.strides)) == 0:
                arguments[name] = torch.from_dlpack(x)
            return key, lambda: getattr(layers, self.method)(**arguments, key=key)

        return prepare_call

    def _build_dask_trial(self):
        self._choose_valid_call(["out", "shard"])
        self.parameter_names.append("chunks")
        # A single chunk: otherwise Dask would enumerate millions of chunks for a large size.
        self.arguments["chunks"] = -1

        def prepare_call(arguments):
            rng = importlib.import_module("isorand.dask").default_rng(1)
            rng.offset = self.offset
            method = getattr(rng, self.method, rng.random)
            return rng, lambda: method(**arguments)

        return prepare_call

    def _build_counts_trial(self):
        n, k = self.chooser.choice([1, 7, 300]), self.chooser.choice([0, 5, 4099])
        self.method, self.shape, self.dtype = "multinomial_counts", (3, n), "int64"
        self.arguments = {
            "cdf": ArrayTemplate(np.arange(1, n + 1) / n),
            "uniforms": ArrayTemplate(np.ones((3, k)) / 3),
        }
        self._record_parameter_names(isorand.multinomial_counts)
        return lambda arguments: (
            isorand.default_rng(1),
            lambda: isorand.multinomial_counts(**arguments),
        )

    def _choose_layout(self, values):
        step, draw_uniform = self.chooser.choice([1, 1, 1, 2, -1]), self.chooser.random
        byte_offset = int(draw_uniform() < 0.15 and self.xp is np)
        return ArrayTemplate(values, step, draw_uniform() < 0.2 * self.wide, byte_offset)

    def _mutate_argument(self, name):
        chooser, valid_value = self.chooser, self.arguments.get(name)
        if isinstance(valid_value, ArrayTemplate) and chooser.random() < 0.85:
            return self._mutate_array(valid_value.values)
        if isinstance(valid_value, ArrayTemplate) or chooser.random() < 0.3:
            return chooser.choice(INVALID_VALUES)
        if name in ("dtype", "shard"):
            dtypes = DTYPES if self.wide else [self.dtype, "complex64"]
            return chooser.choice(SHARDS if name == "shard" else dtypes)
        if name in SIZE_PARAMETERS:
            return chooser.choice(SIZES)
        if name == "out" or (self.wide and chooser.random() < 0.2):
            return self._mutate_array(np.ones(self.shape, self.dtype))
        return chooser.choice(EXTREME_NUMBERS)

    def _mutate_array(self, values):
        chooser, values, selector = self.chooser, values.copy(), self.chooser.random()
        with warnings.catch_warnings(action="ignore"):
            if selector < 0.5 and values.size:
                index = chooser.choice([0, -1, slice(None), slice(None, None, 2)])
                extreme_value = np.float64(chooser.choice([NAN, INF, -INF, -1, *EXTREME_NUMBERS]))
                values.reshape(-1)[index] = extreme_value.astype(values.dtype)
            elif selector < 0.7:
                values = values.astype(chooser.choice(DTYPES if self.wide else ["complex64"]))
            elif selector < 0.9 and values.ndim:
                values = values[chooser.choice([np.s_[:0], np.s_[1:], np.s_[..., :1], None])]
        return self._choose_layout(values)

    def run_call(self, repeat_index):
        arrays = {name: x for name, x in self.arguments.items() if isinstance(x, ArrayTemplate)}
        guarded_arrays = {
            name: GuardedArray(x, self.xp, repeat_index % 2) for name, x in arrays.items()
        }
        arguments = {name: x.copy() if type(x) is list else x for name, x in self.arguments.items()}
        arguments |= {name: x.array for name, x in guarded_arrays.items()}
        rng = initial_state = None
        try:
            rng, call = self.prepare_call(arguments)
            initial_state = get_generator_state(rng)
            result = call()
        except Exception as error:
            outcome = _describe_error(error)
            assert rng is None or get_generator_state(rng) == initial_state, (
                "a failed call changed the generator state"
            )
        else:
            outcome = _summarize_result(result)
        for name, x in guarded_arrays.items():
            x.assert_unmodified(writable=name == "out" or self.method == "shuffle")
        return outcome, rng and get_generator_state(rng)


def _describe_error(error):
    """Return a comparable description of `error`, or re-raise it if its type is undocumented."""
    if isinstance(error, MemoryError) or re.search("allocate memory|out of memory", str(error)):
        return "out of memory"
    if not isinstance(error, ValueError | TypeError | OverflowError):
        raise error
    return repr(error)


def _summarize_result(result):
    if isinstance(result, list):
        return [child.state for child in result]
    if hasattr(result, "compute"):
        return result.shape, result.name
    shape = getattr(result, "shape", ())
    array = to_numpy(result.reshape(-1) if shape else result)
    return shape, array.tolist() if array.dtype == object else zlib.crc32(array.tobytes())


def main(library_name, mode, first_seed, stop_seed):
    """Run the trials of `range(first_seed, stop_seed)`, and print how many calls succeeded."""
    xp, success_count = importlib.import_module(library_name), 0
    faulthandler.enable()
    if library_name != "cupy":
        install_guarded_allocator()
    elif "FUZZ_WITHOUT_POOL" in os.environ:  # a pool hides overruns from compute-sanitizer
        xp.cuda.set_allocator(None)
    with nullcontext() if library_name == "cupy" else limit_address_space(2**31):
        for seed in range(int(first_seed), int(stop_seed)):
            trial = Trial(seed, xp, mode == "wide")
            faulthandler.dump_traceback_later(120, exit=True)
            try:
                outcomes = [trial.run_call(repeat_index) for repeat_index in range(4)]
                assert outcomes[1:] == outcomes[:-1], "repeated calls gave different outcomes"
            except Exception as error:
                error.add_note(f"seed {seed}: {trial.method} {trial.arguments}")
                raise
            success_count += not isinstance(outcomes[0][0], str)
    faulthandler.cancel_dump_traceback_later()
    print(success_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
