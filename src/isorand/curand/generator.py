"""The generator: its options, its methods and its saved state."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, TypedDict, Unpack, overload

import numpy as np
import numpy.typing as npt

from isorand._core.arrays.conversion import convert_scalar
from isorand._core.arrays.placement import get_array_placement, get_stream_handle
from isorand._core.arrays.view import CPU
from isorand._core.dispatch.dispatcher import dispatchers
from isorand._core.dispatch.sequences import (
    CAPTURE_ERROR,
    DrawCache,
    DrawRequest,
    create_eager_context,
    create_empty_output,
    select_dtype,
)
from isorand._core.distributions.base import require_finite, require_non_negative
from isorand._core.distributions.poisson import POISSON
from isorand._core.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.engines.counter_layout import MAX_POSITION_COUNT, PhiloxStream
from isorand._core.engines.jump_ahead import PHILOX
from isorand._core.engines.mrg32k3a import MRG32K3A
from isorand._core.engines.xorwow import XORWOW
from isorand._core.operations.sequences import SamplingMethod, validate_output_shape
from isorand._core.platform import create_fork_safe_lock
from isorand._core.recomputation import get_recomputation_token
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.settings import Settings
from isorand._core.serialization import create_state_dict, parse_large_integer, validate_state_dict
from isorand._core.validation import validate_integer, validate_seed, validate_shape
from isorand._docstrings import SETTINGS_DOCS, add_shared_docs
from isorand._type_variables import ArrayNamespace, ArrayT, CpuDevice, NumPyArray, NumPyNamespace
from isorand.curand._engine_state import Draw, EngineState, get_max_offset
from isorand.curand._mtgp32_state import Mtgp32State
from isorand.curand._sampling_methods import SamplingMethods
from isorand.curand._sobol_state import (
    MAX_DIMENSIONS,
    SobolState,
    decode_tables,
    encode_tables,
    validate_user_tables,
)
from isorand.curand._subsequence_state import SubsequenceState
from isorand.curand.kinds import Kind, Ordering, parse_kind, parse_ordering
from isorand.typing import Array, CudaStreamLike, Device, DTypeLike, Namespace, Samples, Seed, Size

_ENGINES = {Kind.MRG32K3A: MRG32K3A, Kind.PHILOX4_32_10: PHILOX}
# The default count, and that of each ordering in which it differs.
_SUBSEQUENCE_COUNTS: dict[Kind, tuple[int, dict[Ordering, int]]] = {
    Kind.XORWOW: (4096, {}),
    Kind.MRG32K3A: (81920, {Ordering.LEGACY: 4096}),
    Kind.PHILOX4_32_10: (65536, {}),
    # The dynamic count fills a large GPU in whole waves.
    Kind.MTGP32: (192, {Ordering.LEGACY: 64, Ordering.DYNAMIC: 792}),
}
_NORMAL_CONSTRAINTS = (require_finite("mean"), require_non_negative("stddev"))
_METHODS = {
    method.name: method
    for method in (
        SamplingMethod("bits"),
        SamplingMethod("uniform"),
        SamplingMethod("normal", ("mean", "stddev"), _NORMAL_CONSTRAINTS),
        SamplingMethod("lognormal", ("mean", "stddev"), _NORMAL_CONSTRAINTS),
        SamplingMethod("poisson", ("lam",), POISSON.constraints),
    )
}


class _Options(NamedTuple):
    kind: Kind
    seed: int
    offset: int  # the value that was last set, at which the stream restarts
    ordering: Ordering
    dimensions: int

    @classmethod
    def from_arguments(
        cls, kind: object, seed: Seed, offset: object, ordering: object, dimensions: object
    ) -> "_Options":
        kind = parse_kind(kind)
        options = cls(
            kind,
            validate_seed(seed, 2**64 - 1),
            validate_integer(offset, "offset", 0, get_max_offset(kind)),
            parse_ordering(ordering, kind),
            validate_integer(dimensions, "dimensions", 1, MAX_DIMENSIONS),
        )
        if options.seed and kind.is_quasi_random:
            raise ValueError(f"{kind} is quasi-random and takes no seed; isorand.qmc.Sobol does")
        if options.dimensions > 1 and not kind.is_quasi_random:
            raise ValueError(f"{kind} is pseudo-random and has no dimensions; the Sobol kinds do")
        if options.offset and kind is Kind.MTGP32:
            raise ValueError("mtgp32 takes no offset; save its `state` to resume later")
        return options

    @property
    def subsequence_count(self) -> int:
        """As in cuRAND's orderings. A Sobol kind has one for each dimension."""
        if self.kind.is_quasi_random:
            return self.dimensions
        default, by_ordering = _SUBSEQUENCE_COUNTS.get(self.kind, _SUBSEQUENCE_COUNTS[Kind.XORWOW])
        return by_ordering.get(self.ordering, default)

    def create_engine_state(self, user_tables: np.ndarray | None) -> EngineState:
        """Return the state at offset 0."""
        if self.kind.is_quasi_random:
            return SobolState(self.kind, self.dimensions, user_tables)
        if self.kind is Kind.MTGP32:
            return Mtgp32State(self.subsequence_count)
        engine = _ENGINES.get(self.kind, XORWOW)
        return SubsequenceState(self.kind, engine, self.subsequence_count, self.seed)


def _list_dtypes(kind: Kind, method_name: str) -> tuple[DType, ...]:
    """Return the supported dtypes, with the default first."""
    if method_name == "bits":
        return (UINT64, INT64) if kind.is_64_bit else (UINT32, INT32)
    return (UINT32, INT32, INT64) if method_name == "poisson" else (FLOAT32, FLOAT64)


def _draw_pseudo_random_counts(
    engine_state: EngineState,
    request: DrawRequest,
    state: GeneratorState,
    size: Size,
    out: Array | None,
    cuda_stream: int | None,
    lam: object,
    _: None,
) -> Any:
    """Counts agree with cuRAND's only in distribution, so isorand's own sampler draws them."""
    lam = convert_scalar(lam, "lam")
    engine_state.validate_increment(request)
    state.host_offset = engine_state.get_offset()
    counts = dispatchers.poisson(state, size, request.dtype, out, None, cuda_stream, True, lam)
    engine_state.advance_offset(request.element_count)
    return counts


class _ConstructorOptions(TypedDict, total=False):
    """The keyword arguments that do not affect the array type."""

    seed: int
    offset: int
    ordering: Ordering | str | int
    dimensions: int
    threads: int | None
    direction_vectors: npt.ArrayLike | None
    scramble_constants: npt.ArrayLike | None


@hide_from_dynamo
@add_shared_docs(SETTINGS_DOCS)
class Generator(SamplingMethods[ArrayT]):
    """A generator of cuRAND's host API, with cuRAND's values on a GPU or a CPU.

    It needs no NVIDIA library. Calls of n and m samples equal one call of n + m. The class is
    generic in the type of its arrays, like `isorand.Generator`.

    Parameters
    ----------
    kind : Kind, str or int, default "default"
        The engine: a member of `Kind`, its name, or cuRAND's name or number for it.
    seed : int, default 0
        The seed of a pseudo-random kind, below ``2**64``.
    offset : int, default 0
        The number of words, or of Sobol points, to skip. MTGP32 has none.
    ordering : Ordering, str or int, default "default"
        How the subsequences are interleaved in the output.
    dimensions : int, default 1
        The number of dimensions of a Sobol kind, at most 20,000.
    direction_vectors : array_like, optional
        For a scrambled kind, cuRAND's own direction vectors, in place of isorand's scrambling.
    scramble_constants : array_like, optional
        cuRAND's scramble constants, which accompany `direction_vectors`.

    Raises
    ------
    ValueError
        If an argument is out of range, or does not apply to `kind`.

    Examples
    --------
    >>> from isorand import curand
    >>> curand.Generator("philox4_32_10", seed=42).uniform(3)
    array([0.61295986, 0.4685865 , 0.07323173], dtype=float32)
    """

    @overload
    def __init__(
        self,
        kind: Kind | str | int = "default",
        *,
        xp: ArrayNamespace[ArrayT],
        device: Device = None,
        **options: Unpack[_ConstructorOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Generator[NumPyArray]",
        kind: Kind | str | int = "default",
        *,
        xp: NumPyNamespace = np,
        device: CpuDevice = None,
        **options: Unpack[_ConstructorOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Generator[Any]",
        kind: Kind | str | int = "default",
        *,
        xp: Namespace = np,
        device: Device = None,
        **options: Unpack[_ConstructorOptions],
    ) -> None: ...
    def __init__(
        self,
        kind: Kind | str | int = "default",
        *,
        seed: int = 0,
        offset: int = 0,
        ordering: Ordering | str | int = "default",
        dimensions: int = 1,
        xp: object = np,
        device: Device = None,
        threads: int | None = None,
        direction_vectors: npt.ArrayLike | None = None,
        scramble_constants: npt.ArrayLike | None = None,
    ) -> None:
        options = _Options.from_arguments(kind, seed, offset, ordering, dimensions)
        self._initialize_settings(Settings.from_arguments(xp, device, FLOAT32.name, threads))
        self._user_tables = validate_user_tables(
            options.kind, direction_vectors, scramble_constants
        )
        self._restart_engine(options, options.offset, get_recomputation_token())

    def _initialize_settings(self, settings: Settings) -> None:
        self._settings, self._lock = settings, create_fork_safe_lock()
        self._cuda_stream: Any = None

    def _set_engine_state(
        self, options: _Options, engine_state: EngineState, seeding_token: object | None
    ) -> None:
        # Kernels read the seed from the key. Only Poisson draws use c3 and the offset.
        stream = PhiloxStream(options.seed, max(options.kind.number, Kind.XORWOW.number))
        state = GeneratorState(self._settings, stream)
        state.seeding_token, state.capture_error = seeding_token, CAPTURE_ERROR
        draws = DrawCache[tuple[Draw, bool]]()  # each with whether it runs on a GPU
        self._options, self._engine_state = options, engine_state
        self._state, self._draws = state, draws

    def _restart_engine(self, options: _Options, offset: int, seeding_token: object | None) -> None:
        engine_state = options.create_engine_state(self._user_tables)
        if offset:
            engine_state.advance_offset(offset)
        self._set_engine_state(options, engine_state, seeding_token)

    def _update_options(self, **changes: Any) -> None:
        with self._lock:
            options = _Options.from_arguments(*self._options._replace(**changes))
            if changes.keys() & {"seed", "offset"}:
                self._restart_engine(options, options.offset, get_recomputation_token())
            elif options.subsequence_count != self._options.subsequence_count:
                self._restart_engine(options, self.offset, self._state.seeding_token)
            self._options = options

    def __repr__(self) -> str:
        option = (
            f"dimensions={self.dimensions}" if self.kind.is_quasi_random else f"seed={self.seed}"
        )
        return (
            f"Generator('{self.kind}', {option}, offset={self.offset}, ordering='{self.ordering}')"
        )

    @property
    def kind(self) -> Kind:
        """The engine, which cannot be changed."""
        return self._options.kind

    @property
    def seed(self) -> int:
        """The seed. Setting it restarts the stream, from the offset that was last set."""
        return self._options.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._update_options(seed=seed)

    @property
    def offset(self) -> int:
        """The number of words used, or for a Sobol kind the number of points."""
        with self._lock:
            return self._engine_state.get_offset()

    @offset.setter
    def offset(self, offset: int) -> None:
        self._update_options(offset=offset)

    @property
    def ordering(self) -> Ordering:
        """How the subsequences are interleaved. Setting it keeps the offset."""
        return self._options.ordering

    @ordering.setter
    def ordering(self, ordering: Ordering | str | int) -> None:
        self._update_options(ordering=ordering)

    @property
    def dimensions(self) -> int:
        """The dimension count of a Sobol kind. Setting it keeps the offset."""
        return self._options.dimensions

    @dimensions.setter
    def dimensions(self, dimensions: int) -> None:
        self._update_options(dimensions=dimensions)

    @property
    def cuda_stream(self) -> Any:
        """The default CUDA stream of GPU draws. None selects the array library's current one."""
        return self._cuda_stream

    @cuda_stream.setter
    def cuda_stream(self, cuda_stream: CudaStreamLike) -> None:
        if cuda_stream is not None:
            get_stream_handle(cuda_stream)
        self._cuda_stream = cuda_stream

    def _draw_samples(
        self,
        method_name: str,
        size: Size,
        dtype: DTypeLike,
        out: Array | None,
        cuda_stream: CudaStreamLike,
        first_parameter: object,
        second_parameter: object,
    ) -> Samples:
        with self._lock:
            if cached := self._draws.find_draw(method_name, size, dtype, out):
                draw, on_gpu = cached
                if cuda_stream is None and on_gpu:
                    cuda_stream = self._cuda_stream
                if cuda_stream is not None:
                    cuda_stream = get_stream_handle(cuda_stream)
                return draw(self._state, size, out, cuda_stream, first_parameter, second_parameter)
            parameters = first_parameter, second_parameter
            return self._validate_and_draw(method_name, size, dtype, out, cuda_stream, parameters)

    def _select_cuda_stream(self, out: Array | None, cuda_stream: CudaStreamLike) -> int | None:
        if cuda_stream is None and self._cuda_stream is not None:
            device = self._settings.device if out is None else get_array_placement(out).device
            cuda_stream = None if device == CPU else self._cuda_stream
        return None if cuda_stream is None else get_stream_handle(cuda_stream)

    def _validate_and_draw(
        self,
        method_name: str,
        size: Any,
        dtype: DTypeLike,
        out: Any,
        cuda_stream: Any,
        parameters: tuple[Any, Any],
    ) -> Samples:
        state, engine_state = self._state, self._engine_state
        cuda_stream = self._select_cuda_stream(out, cuda_stream)
        context = create_eager_context(state, out, cuda_stream)
        dtypes, view = _list_dtypes(self.kind, method_name), context.output_view
        output_dtype = select_dtype(context, dtype, dtypes, dtypes[0])
        if size is None and view is None:
            raise TypeError(f"{method_name} needs a size or an array `out`")
        shape = view.shape if view and size is None else validate_shape(size)
        request = DrawRequest.from_context(_METHODS[method_name], shape, output_dtype, context, out)
        self._validate_size(request, view and view.shape)
        if not request.element_count:
            return create_empty_output(request, state, out, cuda_stream, *parameters)
        draw: Draw
        if method_name == "poisson" and not self.kind.is_quasi_random:
            draw = partial(_draw_pseudo_random_counts, engine_state, request)
        else:
            draw = engine_state.create_draw(request)
        if size is not None and type(size) is not int and not isinstance(size, tuple):
            size = shape  # it may be an iterator
        if not request.is_jax:
            self._draws.insert_draw(method_name, size, dtype, out, (draw, request.on_gpu))
        return draw(state, size, out, cuda_stream, *parameters)

    def _validate_size(self, request: DrawRequest, out_shape: tuple[int, ...] | None) -> None:
        if request.element_count % self.dimensions:
            requirement = f"a multiple of the {self.dimensions} dimensions"
            raise ValueError(f"size must be {requirement}; got {request.element_count}")
        self._engine_state.validate_increment(request)
        validate_output_shape(request.shape, out_shape)

    @property
    def state(self) -> dict[str, Any]:
        """The options and each subsequence's offset, as a versioned, JSON-ready dict."""
        with self._lock:
            kind, seed, start, ordering, dimensions = self._options
            return create_state_dict(
                "curand",
                kind=kind.value,
                seed=str(seed),
                start=str(start),
                ordering=ordering.value,
                dimensions=dimensions,
                tables=encode_tables(self._user_tables),
                offset=str(self.offset),
                lanes=self._engine_state.encode_state(),
            )

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        with validate_state_dict(state, "curand"):
            seed, start = (
                parse_large_integer(state[x], x, MAX_POSITION_COUNT) for x in ("seed", "start")
            )
            options = _Options.from_arguments(
                state["kind"], seed, start, state["ordering"], state["dimensions"]
            )
            user_tables = decode_tables(options.kind, state["tables"])
            engine_state = options.create_engine_state(user_tables)
            offset = parse_large_integer(state["offset"], "offset", get_max_offset(options.kind))
            engine_state.restore_state(offset, state["lanes"])
        with self._lock:
            self._set_engine_state(options, engine_state, get_recomputation_token())
            self._user_tables = user_tables

    def __getstate__(self) -> dict[str, Any]:
        return {"state": self.state, "settings": self._settings._asdict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._initialize_settings(Settings(**saved["settings"]))
        self.state = saved["state"]
