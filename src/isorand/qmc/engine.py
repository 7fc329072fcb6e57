"""The base class of the quasi-random engines: settings, the index, shards and saved state."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Generic, Self, Unpack, cast, overload

import numpy as np

from isorand._core.arrays.placement import (
    get_library_device,
    get_library_dtype,
    get_placement,
    get_stream_handle,
)
from isorand._core.dispatch import keys
from isorand._core.dispatch.points import PointDraw, PointTable, create_point_draw
from isorand._core.dispatch.sequences import (
    DrawCache,
    DrawRequest,
    create_eager_context,
    create_empty_output,
    select_dtype,
)
from isorand._core.dtypes import DTYPES_BY_NAME, FLOAT_DTYPES, DType
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.engines.counter_layout import FOLD_IN_DOMAIN
from isorand._core.kernels.points import Converter
from isorand._core.operations.qmc.conversions import create_coordinate_converter
from isorand._core.operations.sequences import SamplingMethod, validate_output_shape
from isorand._core.operations.shapes import create_full_shard, parse_shard
from isorand._core.platform import create_fork_safe_lock
from isorand._core.recomputation import get_recomputation_token
from isorand._core.runtime.generator_state import GeneratorState, Keys
from isorand._core.runtime.launch_plan import Shape
from isorand._core.runtime.settings import Settings
from isorand._core.serialization import create_state_dict, parse_large_integer, validate_state_dict
from isorand._core.validation import validate_boolean, validate_integer
from isorand._docstrings import DRAW_DOCS, add_shared_docs
from isorand._type_variables import ArrayT, OutT
from isorand.generator import Generator
from isorand.qmc._arguments import POINT_DOCS, DrawOptions
from isorand.qmc._integers import convert_bounds, scale_to_integer
from isorand.typing import Array, CudaStreamLike, Device, DTypeLike, Index, Parameter, Samples, Seed

_MAX_TABLE_COUNT = 8  # for different shards and word sizes


@dataclass(slots=True)
class _PreparedDraw:
    """A validated draw, which can run at any index."""

    draw_points: PointDraw
    size: Shape | None  # of the shard; None if `out` has it
    point_count: int  # of the whole draw
    first_row: int  # of the shard
    max_index: int  # at which the draw can start
    first_parameter: float
    second_parameter: float


def _draw_no_points(
    request: DrawRequest, state: GeneratorState, _index: int, _size: object, *arguments: Any
) -> Any:
    return create_empty_output(request, state, *arguments)


@hide_from_dynamo
class QMCEngine(ABC, Generic[ArrayT]):
    """The abstract base class of the engines, which generate points in [0, 1)^d.

    It is generic in the type of its arrays, like `isorand.Generator`.

    See Also
    --------
    Sobol, Halton, LatinHypercube

    Examples
    --------
    >>> from isorand import qmc
    >>> isinstance(qmc.Halton(2, rng=42), qmc.QMCEngine)
    True
    """

    MAXDIM: ClassVar[int]
    """The maximum number of dimensions."""
    _NAME: ClassVar[str]
    # Whether each draw is a design of its own, which has its own key and starts at point 0.
    _RESTARTS_EACH_DRAW: ClassVar[bool] = False
    _optimization = None  # SciPy reads it

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        hide_from_dynamo(cls)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """Register with SciPy's abstract class if it is imported. `isinstance` reads this first.

        Importing `scipy.stats` here instead would take longer than importing isorand.
        """
        if scipy_class := getattr(sys.modules.get("scipy.stats._qmc"), "QMCEngine", None):
            scipy_class.register(QMCEngine)
        return type(self)

    def __init__(
        self,
        design: dict[str, Any],
        optimization: object,
        rng: Seed,
        seed: Seed,
        xp: object,
        device: Device,
        dtype: DTypeLike,
    ) -> None:
        if optimization is not None:
            raise ValueError(
                f"optimization must be None; got {optimization!r}. It moves points after they are "
                "drawn, so no index, shard or state could name them"
            )
        if rng is not None and seed is not None:
            raise TypeError("give rng or seed, not both")
        seed = seed if rng is None else rng
        settings = Settings.from_arguments(xp, device, dtype, threads=None)
        design = self._validate_design(design)  # before the caller's generator spawns a child
        if isinstance(seed, Generator):
            seed = np.ravel(seed.spawn(1)[0].state["stream"])
        self._settings, self._lock = settings, create_fork_safe_lock()
        self._set_sequence(design, keys.convert_seed(seed), 0)

    def _set_sequence(self, design: dict[str, Any], stream: Keys, index: int) -> None:
        state, draws = GeneratorState(self._settings, stream), DrawCache[_PreparedDraw]()
        self._tables: dict[tuple[range, bool], PointTable] = {}
        self._design, self._state, self._draws, self._index = design, state, draws, index
        vars(self).pop("rng", None)

    def _validate_design(self, design: Mapping[str, Any]) -> dict[str, Any]:
        d = validate_integer(design["d"], "d", 0, self.MAXDIM)
        return {"d": d, "scramble": validate_boolean(design["scramble"], "scramble")}

    @property
    @abstractmethod
    def maxn(self) -> int:
        """The maximum of `num_generated`."""

    @abstractmethod
    def _build_table(self, dimensions: list[int], is_64_bit: bool) -> PointTable:
        """Build the table of `dimensions`. `is_64_bit` is whether the output's dtype is."""

    def _select_parameters(self, n: int, method_name: str, dtype: DType) -> tuple[float, float]:
        """Validate a draw of `n` points, and return the kernel's two real parameters."""
        return 0.0, 0.0

    def _get_converter_factory(self) -> Converter:
        return create_coordinate_converter

    def _create_scrambling_generator(self) -> Generator:
        generator = Generator(0, threads=1)
        generator.state = keys.encode_state(self._state.keys, 0, 0, generator.engine)
        return generator

    @property
    def d(self) -> int:
        """The number of dimensions."""
        return int(self._design["d"])

    @property
    def device(self) -> Any:
        """The device of new arrays, equal to their `device` attribute."""
        settings = self._settings
        return get_library_device(settings.xp, settings.device)

    @property
    def dtype(self) -> Any:
        """The default float dtype of new arrays, equal to their `dtype` attribute."""
        settings = self._settings
        return get_library_dtype(settings.xp, settings.device, settings.dtype)

    @property
    def scramble(self) -> bool:
        """Whether the points are randomised."""
        return bool(self._design["scramble"])

    @property
    def num_generated(self) -> int:
        """The number of points drawn or skipped."""
        return self._index

    @cached_property
    def rng(self) -> Generator:
        """A generator that is independent of the points. SciPy spawns replicate engines from it."""
        return self._create_scrambling_generator().spawn(1)[0]

    @property
    def _init_quad(self) -> dict[str, object]:
        """The arguments with which `scipy.integrate.qmc_quad` constructs replicate engines."""
        return self._design | self._get_array_options() | {"scramble": True}

    def _get_array_options(self) -> dict[str, Any]:
        xp = self._settings.xp.partition(":")[0]
        return {"xp": xp, "device": self.device, "dtype": self._settings.dtype}

    def __repr__(self) -> str:
        design = ", ".join(f"{name}={value}" for name, value in self._design.items())
        return f"{type(self).__name__}({design}, num_generated={self.num_generated})"

    @overload
    def random(
        self, n: int | None = None, *, out: OutT, **options: Unpack[DrawOptions]
    ) -> OutT: ...
    @overload
    def random(
        self, n: int | None = None, *, out: None = None, **options: Unpack[DrawOptions]
    ) -> ArrayT: ...
    @add_shared_docs(POINT_DOCS, DRAW_DOCS)
    def random(
        self,
        n: int | None = None,
        *,
        workers: int | None = None,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
    ) -> Samples:
        """Draw the next points of the sequence, in [0, 1)^d.

        Examples
        --------
        >>> from isorand import qmc
        >>> qmc.Sobol(2, scramble=False).random(4)
        array([[0.  , 0.  ],
               [0.5 , 0.5 ],
               [0.75, 0.25],
               [0.25, 0.75]])
        """
        return self._draw_points("random", n, workers, dtype, out, shard, cuda_stream)

    @overload
    def normal(
        self, n: int | None = None, *, out: OutT, **options: Unpack[DrawOptions]
    ) -> OutT: ...
    @overload
    def normal(
        self, n: int | None = None, *, out: None = None, **options: Unpack[DrawOptions]
    ) -> ArrayT: ...
    @add_shared_docs(POINT_DOCS, DRAW_DOCS)
    def normal(
        self,
        n: int | None = None,
        *,
        workers: int | None = None,
        dtype: DTypeLike = None,
        out: Array | None = None,
        shard: Index = None,
        cuda_stream: CudaStreamLike = None,
    ) -> Samples:
        """Draw the standard normal quantiles of the next points.

        The quantiles are computed before the points are rounded to the dtype, and all are finite.

        Examples
        --------
        >>> from isorand import qmc
        >>> qmc.Sobol(2, rng=42).normal(2)
        array([[ 1.40828519, -0.71585114],
               [-0.08521759,  0.18072476]])
        """
        return self._draw_points("normal", n, workers, dtype, out, shard, cuda_stream)

    def integers(
        self,
        l_bounds: Parameter,
        *,
        u_bounds: Parameter | None = None,
        n: int = 1,
        endpoint: bool = False,
        workers: int | None = None,
    ) -> ArrayT:
        """Return the next `n` points, scaled to integers in [l_bounds, u_bounds).

        A float64 coordinate x becomes `l_bounds + floor(x * (u_bounds - l_bounds))`.

        Parameters
        ----------
        l_bounds : int or sequence of d ints
            The lowest values. Without `u_bounds`, it is the upper bound, and the lower is 0.
        u_bounds : int or sequence of d ints, optional
            The upper bounds.
        n : int, default 1
            The number of points.
        endpoint : bool, default False
            Whether `u_bounds` is included.
        workers : int, optional
            The most CPU threads to use.

        Returns
        -------
        array of int64, shape (n, d)
            In the engine's library and on its device. JAX's are int32 without `jax_enable_x64`.

        Raises
        ------
        ValueError
            If a bound does not fit the dtype, or an interval is empty or has 2**63 values or more.

        Examples
        --------
        >>> from isorand import qmc
        >>> qmc.Sobol(2, scramble=False).integers([8, 100], n=4).tolist()
        [[0, 0], [4, 50], [6, 25], [2, 75]]
        """
        adapter = get_placement(*self._settings[:2]).adapter
        dtype = adapter.get_index_dtype()
        low, span = convert_bounds(l_bounds, u_bounds, endpoint, self.d, dtype)
        options = self._get_array_options() | {"dtype": "float64"}
        with adapter.enable_64_bit_dtypes():
            points = self._draw_points("random", n, workers, "float64", None, None, None)
            generator = Generator(0, **options, threads=None if workers == -1 else workers)
            values = generator.draw_samples(scale_to_integer, points, low, span, dtype=dtype.name)
        return cast(ArrayT, values)

    def fast_forward(self, n: int) -> Self:
        """Skip points, in constant time.

        Parameters
        ----------
        n : int
            The number of points.

        Returns
        -------
        QMCEngine
            This engine.

        Raises
        ------
        ValueError
            If `n` is negative, or the sequence has too few points left.

        Examples
        --------
        >>> from isorand import qmc
        >>> qmc.Sobol(2, scramble=False).fast_forward(3).random(1)
        array([[0.25, 0.75]])
        """
        with self._lock:
            self._validate_point_count(n := validate_integer(n, "n", 0))
            self._index += n
        return self

    def reset(self) -> Self:
        """Return to the first point, with the same scrambling.

        Returns
        -------
        QMCEngine
            This engine.

        Examples
        --------
        >>> from isorand import qmc
        >>> engine = qmc.Sobol(2, rng=42)
        >>> np.array_equal(engine.random(4), engine.reset().random(4))
        True
        """
        with self._lock:
            self._state.seeding_token, self._index = get_recomputation_token(), 0
            vars(self).pop("rng", None)
        return self

    def _validate_point_count(self, n: int) -> None:
        if self._index + n > self.maxn:
            limit = f"2**{self.maxn.bit_length() - 1}"
            raise ValueError(f"{self!r} has {limit} points, so {n} more are too many")

    def _draw_points(
        self,
        method_name: str,
        n: object,
        workers: int | None,
        dtype: DTypeLike,
        out: Array | None,
        shard: Index,
        cuda_stream: CudaStreamLike,
    ) -> Samples:
        if n is not None and type(n) is not int:
            n = validate_integer(n, "n", 0, 2**63 - 1)
        if cuda_stream is not None:
            cuda_stream = get_stream_handle(cuda_stream)
        with self._lock:
            state = self._state if workers is None else self._limit_threads(workers)
            draw = self._draws.find_draw(method_name, n, dtype, out) if shard is None else None
            if draw is None:
                draw = self._prepare_draw(method_name, n, dtype, out, shard, cuda_stream)
            index, first_row = self._index, draw.first_row
            if index > draw.max_index:
                self._validate_point_count(draw.point_count)
            if self._RESTARTS_EACH_DRAW:
                state = state.derive_child(index, FOLD_IN_DOMAIN)
                state.seeding_token = self._state.seeding_token
                state.uses_jax = self._state.uses_jax
            else:
                first_row += index
            first, second = draw.first_parameter, draw.second_parameter
            points = draw.draw_points(state, first_row, draw.size, out, cuda_stream, first, second)
            self._index = index + draw.point_count
            return points

    def _limit_threads(self, workers: int | None) -> GeneratorState:
        """Return a state whose settings have `workers` threads. -1 sets no limit."""
        if validate_integer(workers, "workers") == -1:
            return self._state
        settings = self._settings._replace(threads=validate_integer(workers, "workers", 1))
        state = GeneratorState(settings, self._state.keys)
        state.seeding_token = self._state.seeding_token
        return state

    def _prepare_draw(
        self,
        method_name: str,
        n: int | None,
        dtype: DTypeLike,
        out: Array | None,
        shard: Index,
        cuda_stream: CudaStreamLike,
    ) -> _PreparedDraw:
        context = create_eager_context(self._state, out, cuda_stream)
        default_dtype = DTYPES_BY_NAME[self._settings.dtype]
        output_dtype = select_dtype(context, dtype, FLOAT_DTYPES, default_dtype)
        if n is None and shard is not None:
            raise ValueError("shard needs n, the number of points in the whole draw")
        out_shape = context.output_view and context.output_view.shape
        default_count = out_shape[0] if out_shape else 1
        point_count = validate_integer(default_count if n is None else n, "n", 0, 2**63 - 1)
        self._validate_point_count(point_count)
        global_shape = point_count, self.d
        indices, shape = (
            create_full_shard(global_shape) if shard is None else parse_shard(global_shape, shard)
        )
        rows, columns = (x if isinstance(x, range) else range(x, x + 1) for x in indices)
        parameters = self._select_parameters(point_count, method_name, output_dtype)
        validate_output_shape(shape, out_shape)
        method = SamplingMethod(method_name)
        request = DrawRequest.from_context(method, shape, output_dtype, context, out)
        draw_points: PointDraw = partial(_draw_no_points, request)
        if request.element_count:
            table = self._get_table(columns, output_dtype.itemsize == 8)
            converter = self._get_converter_factory()
            draw_points = create_point_draw(request, table, converter, True, rows.step)
        size, max_index = shape if out is None else None, self.maxn - point_count
        draw = _PreparedDraw(draw_points, size, point_count, rows.start, max_index, *parameters)
        if shard is None and request.element_count and not request.is_jax:
            self._draws.insert_draw(method_name, n, dtype, out, draw)
        return draw

    def _get_table(self, dimensions: range, is_64_bit: bool) -> PointTable:
        if (dimensions, is_64_bit) not in self._tables:
            if len(self._tables) == _MAX_TABLE_COUNT:
                self._tables.clear()
            self._tables[dimensions, is_64_bit] = self._build_table(list(dimensions), is_64_bit)
        return self._tables[dimensions, is_64_bit]

    @property
    def state(self) -> dict[str, Any]:
        """The design, its scrambling and the index, as a versioned, JSON-ready dict."""
        with self._lock:
            stream = keys.encode_keys(self._state.keys).tolist()
            fields = {"stream": stream, "index": str(self._index)}
            if "rng" in vars(self):
                fields["rng"] = self.rng.state
            return create_state_dict(self._NAME, **self._design, **fields)

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        candidate = object.__new__(type(self))  # `maxn` depends on the design
        with validate_state_dict(state, self._NAME):
            candidate._design = self._validate_design(state)
            stream = keys.decode_keys(state["stream"], ())
            index = parse_large_integer(state["index"], "index", candidate.maxn)
            if "rng" in state:
                candidate.rng = Generator(0, threads=1)
                candidate.rng.state = state["rng"]
        with self._lock:
            self._set_sequence(candidate._design, stream, index)
            if "rng" in state:
                self.rng = candidate.rng

    def __getstate__(self) -> dict[str, Any]:
        return {"state": self.state, "settings": self._settings._asdict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._settings, self._lock = Settings(**saved["settings"]), create_fork_safe_lock()
        self.state = saved["state"]
