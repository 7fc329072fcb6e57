"""`Plan`: a draw that is validated and compiled once, and run many times."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

from isorand._core.arrays.placement import get_stream_handle
from isorand._core.arrays.view import CPU, format_device
from isorand._core.backends.cpu.host import get_host_cpu
from isorand._core.backends.cuda import driver
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.dispatcher import create_dispatcher, run_operation
from isorand._core.dispatch.keys import convert_seed
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dispatch.native.dispatch import PLACEHOLDER
from isorand._core.dispatch.plan_arguments import (
    freeze_arguments,
    resolve_planned_call,
    update_planned_sampler,
)
from isorand._core.dispatch.plan_buffers import validate_plan_output, validate_workspace
from isorand._core.dispatch.samplers import Sampler
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.engines.counter_layout import MAX_POSITION_COUNT
from isorand._core.engines.registry import DEFAULT_ENGINE
from isorand._core.operations.operation import Parameter, Role
from isorand._core.platform import default_float_mode
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.settings import Settings
from isorand._core.validation import validate_boolean, validate_integer
from isorand._docstrings import SETTINGS_DOCS, STREAM_DOCS, add_shared_docs
from isorand._type_variables import OutT
from isorand.errors import BufferTooSmallError, InvalidProblemError, UnsupportedError
from isorand.generator import Generator
from isorand.typing import Array, CudaStreamLike, Device, DTypeLike, Seed, Size

_RUN_PARAMETERS = Parameter(Role.OFFSET), Parameter(Role.WORKSPACE)
_OFFSET_CAPTURE_ERROR = (
    "a run with offset= cannot be captured in a CUDA graph: replays would repeat it; "
    "set the plan's offset before a replay instead"
)
_DETERMINISM = "bit for bit the same on every device, for the same seed, offset and parameters"


class Info(NamedTuple):
    """The value of `Plan.info`.

    Attributes
    ----------
    distribution : str
        The name of the method or the sampler.
    method : str
        The algorithm.
    dtype : str
        The dtype of the samples.
    target : str
        "cpu" or "cuda:N".
    architecture : str
        The instruction set, such as "x86-64-v3" or "sm_90".
    precision : str
        The type of the arithmetic: "float32", "float64" or "integer".
    determinism : str
        The guarantee of reproducibility.
    """

    distribution: str
    method: str
    dtype: str
    target: str
    architecture: str
    precision: str
    determinism: str


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except (InvalidProblemError, UnsupportedError, BufferTooSmallError):
        raise
    except (ValueError, TypeError) as error:
        raise InvalidProblemError(str(error)) from error


def _convert_stream(cuda_stream: CudaStreamLike) -> int:
    try:
        return get_stream_handle(cuda_stream)
    except (ValueError, TypeError) as error:
        raise InvalidProblemError(str(error)) from error


def _call_with_lock(lock: Any, function: Callable[..., Any], *arguments: object) -> Any:
    with lock:
        return function(*arguments)


def _run_in_python(
    planned: NormalizedCall,
    workspace_size: int,
    sampler: Sampler | None,
    signature: bytes | None,
    state: GeneratorState,
    *arguments: object,
) -> Any:
    """The handler of a plan's dispatcher: validate the run against the `planned` call."""
    *method_arguments, offset, workspace = arguments
    common = CommonArguments(state, *method_arguments[: len(CommonArguments._fields) - 1])
    device, cuda_stream = planned.spec.device, common.cuda_stream
    with _convert_errors():
        if cuda_stream is not None and device == CPU:
            raise InvalidProblemError("cuda_stream was given, but the plan is for the cpu")
        out = validate_plan_output(common.out, planned.output, device, cuda_stream)
        view = validate_workspace(workspace, workspace_size, out, cuda_stream, planned.input_views)
        if offset is not None:
            offset = validate_integer(offset, "offset", 0, MAX_POSITION_COUNT)
            state = GeneratorState(state.settings, state.keys, offset)
            state.capture_error = _OFFSET_CAPTURE_ERROR
        operation, guard = planned.operation, None
        if sampler is not None:
            values = method_arguments[len(common) - 1 :]
            operation, guard = update_planned_sampler(sampler, operation, values)
            signature = None if guard is None else signature
        return run_operation(
            operation, signature, state, *method_arguments, workspace=view, guard=guard or ()
        )


@hide_from_dynamo
@add_shared_docs(SETTINGS_DOCS)
class Plan:
    """A draw that is validated and compiled once, and run many times into the caller's memory.

    Its runs give the values of repeated calls of ``Generator.<name>(**parameters, size=size,
    dtype=dtype)`` on a generator with the same seed.

    Parameters
    ----------
    name : str or Sampler
        A sampling method of `Generator`, or a user-defined sampler.
    size : int, tuple of ints or None
        The shape of the draw.
    dtype : dtype
        The dtype of the samples.
    seed : int, array_like, SeedSequence, BitGenerator, Generator or None
        The source of the key, as for `default_rng`.
    device : str, int or device, optional
        ``"cpu"`` (the default), ``"cuda"`` or ``"cuda:N"``.
    **parameters
        The method's other arguments, including ``shard`` and ``check``. Lists are copied now,
        and each run reads array parameters again.

    Raises
    ------
    UnsupportedError
        If `name` is unknown, or the distribution does not support `dtype`.
    InvalidProblemError
        If another argument is invalid.
    DeviceError
        If `device` is a GPU that cannot be used.

    Examples
    --------
    >>> plan = isorand.Plan("gamma", size=3, dtype="float32", seed=42, shape=2.5)
    >>> plan.run(np.empty(plan.shape, "float32"))
    array([7.7041545, 4.325204 , 3.4327374], dtype=float32)
    >>> plan.offset
    3
    """

    def __init__(
        self,
        name: str | Sampler,
        *,
        size: Size,
        dtype: DTypeLike,
        seed: Seed,
        device: Device = None,
        threads: int | None = None,
        engine: str = DEFAULT_ENGINE,
        **parameters: Any,
    ) -> None:
        sampler = name if isinstance(name, Sampler) else None
        with _convert_errors(), default_float_mode():
            operation, arguments = resolve_planned_call(name, parameters, dtype, Generator)
            if size is not None and operation.name == "permutation":
                raise ValueError(
                    f"a plan for permutation takes size=None, since x gives it; got {size}"
                )
            settings = Settings.from_arguments("numpy", device, "float64", threads, engine)
            self._state = state = GeneratorState(settings, convert_seed(seed))
            values = state.retained = freeze_arguments(operation, arguments, settings.device)
            shard = arguments.get("shard")
            check = validate_boolean(arguments.get("check", True), "check")
            common = CommonArguments(state, size, dtype, None, shard, None, check)
            self._call = call = NormalizedCall(operation, common, values)
            self._workspace_size = call.find_plan().tiered_plan.link_optimized().plan.workspace_size
            if call.spec.check and call.input_views and sampler is None:
                # Only a kernel can check arrays. Without a size, it reads each element once.
                probe_size = None if arguments.get("replace", True) else size
                probe = common._replace(state=GeneratorState(settings), size=probe_size, shard=None)
                run_operation(operation, None, *probe, *values)
        state.is_unseeded = seed is None
        # `out` gives the shape of any other draw.
        needs_size = operation.is_elementwise or common.shard is not None
        size = call.output.global_shape if needs_size else None
        common = common._replace(size=size, dtype=None, out=PLACEHOLDER, cuda_stream=PLACEHOLDER)
        template = *common, *values, PLACEHOLDER, PLACEHOLDER
        handler = partial(_run_in_python, call, self._workspace_size, sampler)
        self._dispatch = create_dispatcher(operation, handler, _RUN_PARAMETERS, template)
        if self._workspace_size:  # threads that share the plan may also share its workspace
            self._dispatch = partial(_call_with_lock, state.lock, self._dispatch)

    def __repr__(self) -> str:
        info = self.info
        options = f"shape={self.shape}, dtype={info.dtype}, device={info.target}"
        options += "" if self.engine == DEFAULT_ENGINE else f", engine={self.engine}"
        return f"Plan({info.distribution!r}, {options})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a plan cannot be pickled or copied; make it again, and set its offset")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that `out` must have."""
        return self._call.output.shape

    @property
    def engine(self) -> str:
        """The source of the random words: "philox" or "ars"."""
        return self._state.settings.engine

    @property
    def workspace_size(self) -> int:
        """The bytes of temporary memory that a run must be given: 0 for an elementwise draw."""
        return self._workspace_size

    @property
    def info(self) -> Info:
        """The algorithm, target, precision and guarantee, as a named tuple."""
        call, device = self._call, self._call.spec.device
        algorithm, precision = call.operation.describe_algorithm(call.spec, call.output)
        is_cpu = device == CPU
        architecture = (
            get_host_cpu().cpu if is_cpu else f"sm_{driver.get_compute_capability(device)}"
        )
        target = format_device(device)
        return Info(
            call.operation.name,
            algorithm,
            call.output.dtype.name,
            target,
            architecture,
            precision,
            _DETERMINISM,
        )

    @property
    def offset(self) -> int:
        """Where the next run starts, as for a `Generator`."""
        return self._state.read_offset()

    @offset.setter
    def offset(self, offset: int) -> None:
        with _convert_errors():
            self._state.write_offset(validate_integer(offset, "offset", 0, MAX_POSITION_COUNT))

    @add_shared_docs(STREAM_DOCS)
    def run(
        self,
        out: OutT,
        *,
        offset: int | None = None,
        workspace: Array | None = None,
        cuda_stream: CudaStreamLike = None,
    ) -> OutT:
        """Fill an array with the next samples.

        Parameters
        ----------
        out : array
            A writable array of any library, with the plan's shape, dtype and device.
        offset : int, optional
            Draw the samples that start at this position, and leave the plan's offset unchanged.
        workspace : array, optional
            Contiguous memory of at least `workspace_size` bytes on the plan's device, aligned to
            16 bytes. It is required unless `workspace_size` is 0.

        Returns
        -------
        array
            `out`.

        Raises
        ------
        BufferTooSmallError
            If `out` or `workspace` is too small.
        InvalidProblemError
            If an argument does not match the plan in another way, or an array parameter is invalid.

        Examples
        --------
        >>> plan = isorand.Plan("integers", size=4, dtype="int64", seed=42, low=100)
        >>> out = np.empty(4, "int64")
        >>> plan.run(out)
        array([61, 46,  7, 34])
        >>> plan.run(out, offset=2)
        array([ 7, 34, 98, 32])
        """
        if cuda_stream is not None and type(cuda_stream) is not int:
            cuda_stream = _convert_stream(cuda_stream)
        self._dispatch(out, cuda_stream, offset, workspace)
        return out
