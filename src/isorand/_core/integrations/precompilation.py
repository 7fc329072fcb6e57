"""Compiling into the kernel cache ahead of time, for CPUs and GPUs that need not be present.

Nothing is linked or launched. Each method's kernels are those in the plans of example calls.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from isorand._core.arrays.output_cache import emit_handler_module
from isorand._core.arrays.view import CPU
from isorand._core.backends import kernel_cache
from isorand._core.backends.cpu import kernel as cpu_kernel
from isorand._core.backends.cpu.host import CpuSpec, use_target_cpu
from isorand._core.backends.cpu.native import load_object_code
from isorand._core.backends.cuda.kernel import emit_launcher_module
from isorand._core.backends.cuda.ptx import load_ptx_code
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dispatch.native.dispatch import emit_dispatcher_module
from isorand._core.dispatch.native.list_shuffle import emit_list_shuffle_module
from isorand._core.distributions.base import ParameterKind
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dtypes import FLOAT_DTYPES, INDEX_DTYPES, DType
from isorand._core.kernels.argument_block import ElementwiseKernelSpec
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.elementwise import ElementwiseOperation
from isorand._core.operations.operation import CallSpec, Operation
from isorand._core.operations.permutation import ShuffleOperation
from isorand._core.operations.plan_builder import ANY_GPU, is_scalar_draw
from isorand._core.operations.registry import OPERATIONS
from isorand._core.platform.processes import FASTEST_START_METHOD, create_process_pool
from isorand._core.runtime.bindings import IntegerReference, RealReference, Reference
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.launch_plan import LaunchPlan
from isorand._core.runtime.library import emit_derivation_module, emit_runtime_module
from isorand._core.runtime.scalar_checks import get_check_emitter
from isorand._core.runtime.settings import Settings

METHOD_NAMES = tuple(sorted([*OPERATIONS, "shuffle"]))
_OPTION_VALUES = {"endpoint": (False, True), "method": ("zig", "inv")}
# A compound method selects its kernels by thresholds on these lengths.
_ROW_LENGTHS, _MATRIX_LENGTHS, _SAMPLE_COUNTS = (
    (3, 100, 10_000),
    (3, 30, 100, 300),
    (None, 100, 10**5),
)
# The real parameters that users often write as lists of integers.
_INTEGER_LIST_NAMES = ("alpha", "cov", "mean", "scale", "weights")
_MAX_EXAMPLE_SIZE = 10**8
_ITEM_SIZES = (1, 2, 4, 8, 16, 24)  # in bytes; a shuffle has one kernel for all other sizes


class CompilationJob(NamedTuple):
    """One module, for a `CpuSpec` or for a PTX architecture."""

    target: CpuSpec | int
    emit_module: Any  # for a PTX architecture, the kernel spec


class Selection(NamedTuple):
    """What to compile. Each of `cpus` gets host code, and with `has_cpu_kernels` also kernels."""

    dtypes_by_method: Mapping[str, Sequence[DType]]
    engine: str
    cpus: Sequence[CpuSpec]
    architectures: Sequence[int]
    has_cpu_kernels: bool
    has_array_parameters: bool


def get_supported_dtypes(name: str) -> Sequence[DType]:
    """Return the output dtypes of a method, the default first."""
    if distribution := DISTRIBUTIONS.get(name):
        return sorted(distribution.dtypes, key=lambda x: x is not distribution.default_dtype)
    is_float = name in ("dirichlet", "multivariate_normal", "wishart")
    return FLOAT_DTYPES if is_float else INDEX_DTYPES


def _generate_elementwise_calls(
    operation: Operation, dtype: DType, selection: Selection
) -> Iterator[CallSpec]:
    """Arrays are contiguous, and have the dtype of the output if both are floats."""
    choices: list[Sequence[Any]] = []
    for index, (name, parameter) in enumerate(operation.parameters.items()):
        if not parameter.is_numeric:
            choices.append(_OPTION_VALUES[name])
            continue
        is_integer = parameter.kind is ParameterKind.INTEGER
        values: list[object] = [(IntegerReference if is_integer else RealReference)(index)]
        if selection.has_array_parameters:
            float_dtype = dtype if dtype.kind == "f" else FLOAT_DTYPES[0]
            array_dtype = INDEX_DTYPES[0] if is_integer else float_dtype
            values.append(ArraySpec.create_contiguous(Reference(index), (2,), array_dtype))
        choices.append(values + [None] * parameter.is_optional)
    for combination in itertools.product(*choices):
        arguments = dict(zip(operation.parameters, combination, strict=True))
        call = CallSpec(arguments, FLOAT_DTYPES[0], dtype=dtype.name, engine=selection.engine)
        yield call
        if not any(isinstance(value, ArraySpec) for value in combination):
            yield call._replace(size=2)  # one sample has a kernel of its own


def _create_draft_arguments(request_count: int, vocabulary_size: int) -> dict[str, Any]:
    return {
        "draft_tokens": np.empty((request_count, 2), "int64"),
        "draft_probabilities": np.empty((request_count, 2, vocabulary_size), "float32"),
        "target_probabilities": np.empty((request_count, 3, vocabulary_size), "float32"),
    }


def _generate_compound_arguments(name: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the size and the other arguments of example calls."""
    is_matrix = name in ("multivariate_normal", "wishart")
    lengths = _MATRIX_LENGTHS if is_matrix else _ROW_LENGTHS
    for length, size in itertools.product(lengths, _SAMPLE_COUNTS):
        if (size or 1) * length ** (1 + is_matrix) > _MAX_EXAMPLE_SIZE:
            continue
        vector, matrix = np.empty(length), np.empty((length, length) if is_matrix else 0)
        logits = np.empty((size or 1, length), "float32") if (size or 1) <= 100 else vector
        batches = logits, np.empty((_MAX_EXAMPLE_SIZE // 10 // length, length), "float32")
        distinct_size = None if size is None else min(size, length)
        choice = {"a": length, "replace": True, "p": None}
        normal = {"check_valid": "warn", "tol": 1e-8, "method": "svd"}
        examples: dict[str, list[tuple[Any, dict[str, Any]]]] = {
            "categorical": [
                (size, {"weights": vector, "temperature": 1.0}),
                (10**6, {"weights": vector, "temperature": 1.0}),
                *((None, {"logits": x, "temperature": t}) for x in batches for t in (1.0, 0.5)),
            ],
            "choice": [
                (size if replace else distinct_size, choice | {"replace": replace, "p": p})
                for replace, p in itertools.product((True, False), (None, vector))
            ],
            "dirichlet": [(size, {"alpha": vector})],
            "multinomial": [(size, {"n": 1, "pvals": vector})],
            "multivariate_hypergeometric": [
                (size, {"colors": np.empty(length, "int64"), "nsample": 1, "method": "marginals"})
            ],
            "multivariate_normal": [
                (size, normal | {"mean": vector, name: matrix}) for name in ("cov", "factor")
            ],
            "permutation": [(None, {"x": length})],
            "draw_tokens": [(None, {"logits": x, "temperature": 1.0}) for x in batches],
            "verify_draft_tokens": [
                (None, _create_draft_arguments(request_count, length)) for request_count in (1, 2)
            ],
            "wishart": [(size, {"df": length, "scale": matrix})],
        }
        yield from examples[name]
        if length == min(lengths):
            yield from ((n, x) for n, floats in examples[name] for x in _vary_dtypes(floats))


def _vary_dtypes(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `arguments` with each subset of int64 arrays, since `[1, 2]` is an int64 array."""
    names = [name for name in _INTEGER_LIST_NAMES if name in arguments]
    for count in range(1, len(names) + 1):
        for subset in itertools.combinations(names, count):
            yield arguments | {x: np.empty_like(arguments[x], "int64") for x in subset}


def _generate_plans(
    name: str, dtype: DType, selection: Selection, device: int
) -> Iterator[LaunchPlan]:
    operation = OPERATIONS.get(name) or ShuffleOperation()
    state = GeneratorState(Settings("numpy", CPU, "float64", 1, selection.engine))
    calls: list[CallSpec] = []
    if isinstance(operation, ElementwiseOperation):
        calls += _generate_elementwise_calls(operation, dtype, selection)
    elif name == "shuffle":
        # A list, or an array on a GPU, is reordered by a permutation.
        yield from _generate_plans("permutation", INDEX_DTYPES[0], selection, device)
        for item_size in _ITEM_SIZES if device == CPU else []:
            items = np.empty((3, item_size), "uint8")
            common = CommonArguments(state, None, None, items, None, None, True)
            calls.append(NormalizedCall(operation, common, (0, False)).spec)
    else:
        for size, arguments in _generate_compound_arguments(name):
            common = CommonArguments(state, size, dtype.name, None, None, None, True)
            calls.append(
                NormalizedCall(operation, common, operation.bind_arguments(arguments)).spec
            )
    for call in calls:
        call = call._replace(device=device)
        output = operation.infer_output(call)
        is_size_generic = operation.is_elementwise and not is_scalar_draw(output, device)
        yield operation.build_plan(call, output, is_size_generic)


def _generate_host_emitters(selection: Selection) -> Iterator[tuple[Any, bool]]:
    """Yield the runtime's modules, and whether each is optimized."""
    yield emit_runtime_module, False
    yield cpu_kernel.emit_generic_loop_module, False
    if "linux" in selection.cpus[0].triple:
        yield emit_handler_module, False
    for emit_module in (emit_runtime_module, emit_dispatcher_module, emit_list_shuffle_module):
        yield emit_module, True
    yield partial(emit_derivation_module, selection.engine), True
    for waits in (False, True) if selection.architectures else ():
        yield partial(emit_launcher_module, waits), True


def generate_jobs(selection: Selection) -> Iterator[CompilationJob]:
    """Yield every module that the selected draws need, with duplicates."""
    # The tiles of matrix kernels depend on the vector width, so each width has its own plans.
    for vector_bits in sorted({cpu.vector_bits for cpu in selection.cpus}):
        cpus = [cpu for cpu in selection.cpus if cpu.vector_bits == vector_bits]
        with use_target_cpu(cpus[0]):
            jobs = list(_generate_jobs_for_width(selection._replace(cpus=cpus)))
        yield from jobs


def _generate_jobs_for_width(selection: Selection) -> Iterator[CompilationJob]:
    emitters = list(_generate_host_emitters(selection))
    devices = [CPU] * selection.has_cpu_kernels + [ANY_GPU] * bool(selection.architectures)
    for (name, dtypes), device in itertools.product(selection.dtypes_by_method.items(), devices):
        for plan in (
            x for dtype in dtypes for x in _generate_plans(name, dtype, selection, device)
        ):
            if plan.scalar_check:
                emitters.append((get_check_emitter(plan.scalar_check), True))
            for spec in dict.fromkeys(launch.spec for launch in plan.launches):
                if device != CPU:
                    yield from (CompilationJob(x, spec) for x in selection.architectures)
                    continue
                emitters.append((partial(cpu_kernel.emit_kernel_module, spec), True))
                if isinstance(spec, ElementwiseKernelSpec):  # for small draws in other layouts
                    arguments = spec.distribution, spec.out.dtype, spec.engine
                    emitters.append(
                        (partial(cpu_kernel.emit_scalar_sampler_module, *arguments), False)
                    )
    for (emit_module, is_optimized), cpu in itertools.product(emitters, selection.cpus):
        yield CompilationJob(cpu._replace(is_optimized=is_optimized), emit_module)


def remove_duplicate_jobs(jobs: Iterator[CompilationJob]) -> list[CompilationJob]:
    def get_key(job: CompilationJob) -> Hashable:
        emitter = job.emit_module
        return job.target, (emitter.func, emitter.args) if type(emitter) is partial else emitter

    return list({get_key(job): job for job in jobs}.values())


class JobList(list[CompilationJob]):
    """The result of `create_jobs()`. Specs cannot be pickled, so a spawned process calls it too."""

    def __init__(self, create_jobs: Callable[[], Sequence[CompilationJob]]) -> None:
        super().__init__(create_jobs())
        self._create_jobs = create_jobs

    def __reduce__(self) -> tuple[type["JobList"], tuple[object]]:
        return JobList, (self._create_jobs,)


_worker_jobs: list[CompilationJob] = []


def _set_worker_jobs(jobs: JobList) -> None:
    _worker_jobs[:] = jobs


def _run_job(index: int) -> set[bytes]:
    target, emit_module = _worker_jobs[index]
    with kernel_cache.record_keys() as keys:
        if isinstance(target, int):
            load_ptx_code(emit_module, target)
        else:
            load_object_code(emit_module, target)
    return keys


def run_jobs(
    jobs: JobList, process_count: int, report_progress: Callable[[], object]
) -> set[bytes]:
    """Compile `jobs` in parallel, and return the keys of the cache entries that they need.

    The workers are processes, because llvmlite holds one lock during every call.
    """
    initialize = partial(_set_worker_jobs, jobs)
    pool = create_process_pool(min(process_count, len(jobs)), FASTEST_START_METHOD, initialize)
    keys: set[bytes] = set()
    try:
        for future in as_completed([pool.submit(_run_job, index) for index in range(len(jobs))]):
            keys |= future.result()
            report_progress()
    finally:
        pool.shutdown(cancel_futures=True)
    return keys
