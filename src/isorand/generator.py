"""`Generator`: its settings, offset, children and saved state."""

import copyreg
import sys
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, Literal, Self, TypedDict, Unpack, cast, overload

import numpy as np

from _isorand_numba import register_typeof
from isorand._compound_methods import CompoundMethods
from isorand._core.arrays.device_array import DeviceArray
from isorand._core.arrays.placement import get_library_device, get_library_dtype
from isorand._core.arrays.view import format_device
from isorand._core.dispatch.keys import (
    convert_generator_seed,
    decode_state,
    encode_state,
    get_seed_device,
)
from isorand._core.dispatch.native_fold_in import derive_child_natively
from isorand._core.dynamo import allow_dynamo_inlining, hide_from_dynamo, is_graph_tracing
from isorand._core.engines.counter_layout import (
    FOLD_IN_DOMAIN,
    MAX_POSITION_COUNT,
    SPAWN_DOMAIN,
    PhiloxStream,
)
from isorand._core.engines.registry import DEFAULT_ENGINE
from isorand._core.integrations.lazy_fold_in import LazyFoldInGenerator, is_transformed_tensor
from isorand._core.integrations.tracing import (
    derive_child_keys,
    get_seeding_trace,
    make_methods_traceable,
    require_own_jax_trace,
    require_untraced_update,
)
from isorand._core.recomputation import record_seeding, require_reproducible, validate_key_use
from isorand._core.runtime.bitgen import validate_bitgen_state
from isorand._core.runtime.generator_state import GeneratorState, JaxKeys, Keys
from isorand._core.runtime.settings import Settings
from isorand._core.validation import validate_integer
from isorand._docstrings import SETTINGS_DOCS, add_shared_docs
from isorand._elementwise_methods import ElementwiseMethods
from isorand._reduction_methods import ReductionMethods
from isorand._sampler_methods import SamplerMethods
from isorand._sampling_methods import SamplingMethods
from isorand._type_variables import (
    ArrayNamespace,
    ArrayT,
    CpuDevice,
    NumPyArray,
    NumPyArrayT,
    NumPyNamespace,
)
from isorand.bit_generator import BitGenerator
from isorand.typing import Device, DTypeLike, Namespace, Parameter, Seed

_MAX_CHILD_COUNT = 2**24  # for one call: each child takes about a kilobyte


make_methods_traceable(ElementwiseMethods, CompoundMethods, SamplerMethods)


@cache
def _load_numba_extension() -> Callable[[type, str, str], object]:
    from isorand._core.integrations.numba.registration import get_generator_type

    return get_generator_type


class _LazyChild(LazyFoldInGenerator, ElementwiseMethods, CompoundMethods, SamplerMethods):  # type: ignore[override]
    """The result of `fold_in` under a PyTorch tracer or transform."""


class _Options(TypedDict, total=False):
    """The settings that do not affect the array type."""

    dtype: DTypeLike
    threads: int | None
    engine: str


@hide_from_dynamo
@add_shared_docs(SETTINGS_DOCS)
class Generator(SamplingMethods[ArrayT], ReductionMethods, np.random.Generator):  # type: ignore[misc]
    """A source of random samples that depend on the seed and the offset, and never on the device.

    It replaces every method of `numpy.random.Generator`, and SciPy and pandas accept it as one.
    The class is generic in the type of its arrays, as in ``Generator[torch.Tensor]``.

    Raises
    ------
    ValueError
        If `seed` is negative, or `device`, `threads` or `engine` is invalid.
    TypeError
        If `xp` or `dtype` is not supported.
    DeviceError
        If `device` is a GPU that cannot be used.

    See Also
    --------
    default_rng : The usual way to create one.

    Examples
    --------
    >>> rng = isorand.Generator(42, dtype="float32")
    >>> rng.normal(size=3)
    array([-0.2870419,  0.0788235,  1.4521371], dtype=float32)
    >>> rng.offset
    3
    """

    @overload
    def __init__(
        self,
        seed: Seed = None,
        *,
        xp: ArrayNamespace[ArrayT],
        device: Device = None,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self: "Generator[NumPyArray]",
        seed: Seed = None,
        *,
        xp: NumPyNamespace = np,
        device: CpuDevice = None,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self: "Generator[Any]",
        seed: Seed = None,
        *,
        xp: Namespace = np,
        device: Device = None,
        **options: Unpack[_Options],
    ) -> None: ...
    def __init__(
        self,
        seed: Seed = None,
        *,
        xp: object = np,
        device: Device = None,
        dtype: DTypeLike = "float64",
        threads: int | None = None,
        engine: str = DEFAULT_ENGINE,
    ) -> None:
        device = get_seed_device(seed, xp) if device is None else device
        settings = Settings.from_arguments(xp, device, dtype, threads, engine)
        self._state = GeneratorState(settings, convert_generator_seed(seed, settings))
        self._state.is_unseeded = seed is None
        self._state.seeding_trace = get_seeding_trace(settings)
        if sys.modules.get("numba"):  # `numba.typeof` alone does not load Numba's entry points
            register_typeof()

    @property
    def _numba_type_(self) -> object:
        """Numba reads this for each call. The first read loads the extension."""
        if "numba" not in sys.modules:
            raise AttributeError("_numba_type_ needs Numba to be imported")
        return _load_numba_extension()(type(self), self.engine, self._state.settings.dtype)

    def _wrap_state(self, state: GeneratorState) -> Self:
        generator = self.__new__(type(self))
        generator._state = state
        return generator

    def _create_child(self, keys: Keys | JaxKeys) -> Self:
        state = GeneratorState(self._state.settings, keys)
        state.is_unseeded = self._state.is_unseeded and state.batched_keys is None
        state.seeding_trace = get_seeding_trace(state.settings)
        return self._wrap_state(state)

    def __repr__(self) -> str:
        xp, device, dtype, _, engine = self._state.settings
        # Reading a captured generator's offset would wait for the GPU.
        position = "captured" if self._state.device_state else f"offset={self.offset}"
        options = f"xp={xp}, device={format_device(device)}, dtype={dtype}"
        options += "" if engine == DEFAULT_ENGINE else f", engine={engine}"
        return f"Generator({options}, {position})"

    __str__ = __repr__

    def __reduce__(self) -> tuple[Any, ...]:
        # NumPy's implementation would unpickle as NumPy's class.
        settings, is_unseeded = self._state.settings._asdict(), self._state.is_unseeded
        saved = {"state": self.state, "settings": settings, "unseeded": is_unseeded}
        return copyreg.__newobj__, (type(self),), saved  # type: ignore[attr-defined]

    def __setstate__(self, saved: Any) -> None:
        # The device is not validated, so a GPU generator's pickle also loads without a GPU.
        settings = Settings(**saved["settings"])
        keys, offset, spawn_count = decode_state(saved["state"], settings.engine)
        self._state = GeneratorState(settings, keys, offset)
        self._state.spawn_count, self._state.is_unseeded = spawn_count, saved["unseeded"]
        self._state.seeding_trace = get_seeding_trace(settings)

    @property
    @allow_dynamo_inlining
    def device(self) -> Any:
        """The device of new arrays, equal to their `device` attribute."""
        settings = self._state.settings
        return get_library_device(settings.xp, settings.device)

    @property
    @allow_dynamo_inlining
    def dtype(self) -> Any:
        """The default float dtype of new arrays, equal to their `dtype` attribute."""
        settings = self._state.settings
        return get_library_dtype(settings.xp, settings.device, settings.dtype)

    @property
    @allow_dynamo_inlining
    def engine(self) -> str:
        """The source of the random words: "philox" or "ars". Children inherit it."""
        return self._state.settings.engine

    @cached_property
    def _bit_generator(self) -> BitGenerator:
        return BitGenerator(self)

    @property
    def bit_generator(self) -> BitGenerator:
        """For `numpy.random.RandomState` and C code: the same stream and the same offset."""
        validate_bitgen_state(self._state)
        return self._bit_generator

    @property
    def offset(self) -> int:
        """The positions used so far: one for each element drawn. Setting it takes constant time.

        Once a CUDA graph has captured the generator, reading or setting it waits for the GPU.
        """
        return self._state.read_offset()

    @offset.setter
    def offset(self, offset: int) -> None:
        require_untraced_update(self._state)
        if self._state.key_change:
            self._state.key_change = validate_key_use(self._state.key_change)
        self._state.write_offset(validate_integer(offset, "offset", 0, MAX_POSITION_COUNT))

    @property
    def state(self) -> dict[str, Any]:
        """The stream, the offset and the number of children, as a versioned, JSON-ready dict."""
        with self._state.lock:
            fields = self._state.keys, self._state.read_offset(), self._state.spawn_count
        return encode_state(*fields, self.engine)

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._reset_state(*decode_state(state, self.engine), is_unseeded=False)

    def _reset_state(
        self, keys: Keys | JaxKeys, offset: int, spawn_count: int, is_unseeded: bool
    ) -> None:
        require_untraced_update(self._state)
        with self._state.lock:
            is_key_changed = self._state.jax_keys is not None or not (
                isinstance(keys, PhiloxStream) and keys == self._state.keys
            )
            self._state.set_keys(keys, offset)
            self._state.key_change = record_seeding(self._state.key_change, is_key_changed)
            self._state.spawn_count, self._state.is_unseeded = spawn_count, is_unseeded

    @add_shared_docs(SETTINGS_DOCS)
    def seed(self, seed: Seed = None) -> None:
        """Reset the stream, the offset and the number of children to those of a new generator.

        Raises
        ------
        ValueError
            If `seed` is negative.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> first = rng.random()
        >>> rng.seed(42)
        >>> rng.random() == first
        True
        """
        keys = convert_generator_seed(seed, self._state.settings)
        self._reset_state(keys, 0, 0, is_unseeded=seed is None)

    def spawn(self, n_children: int) -> list[Self]:  # type: ignore[override]
        """Create independent child generators, such as one for each thread or process.

        Each call gives new children. They have this generator's settings, start at offset 0, and do
        not depend on its offset.

        Parameters
        ----------
        n_children : int
            The number of children, at most ``2**24``.

        Returns
        -------
        list of Generator
            The children.

        Raises
        ------
        ValueError
            If `n_children` is out of range.

        See Also
        --------
        fold_in : A child that is identified by a number or a name.

        Examples
        --------
        >>> [child.random() for child in isorand.default_rng(42).spawn(2)]
        [0.3670973718409797, 0.02655546732955527]
        """
        count, state = validate_integer(n_children, "n_children", 0, _MAX_CHILD_COUNT), self._state
        require_reproducible(state.seeding_token, "spawn on a generator seeded outside it")
        require_own_jax_trace(state)
        with self._state.lock:
            parent, first = state.jax_keys or state.keys, state.spawn_count
            if first + count > MAX_POSITION_COUNT:
                raise OverflowError(f"{count} children after {first} are more than 2**64 - 1")
            state.spawn_count += count
        try:
            numbers = range(first, first + count)
            keys = (
                derive_child_keys(parent, (i,), SPAWN_DOMAIN, state.settings)[0] for i in numbers
            )
            return list(map(self._create_child, keys))
        except BaseException:
            with self._state.lock:
                if state.spawn_count == first + count:  # otherwise a later call has spawned too
                    state.spawn_count = first
            raise

    @overload
    def fold_in(self, *numbers: int | np.integer[Any] | str) -> Self: ...
    @overload  # with batched keys, a draw without `size` is not a scalar
    def fold_in(self: "Generator[NumPyArrayT]", *numbers: Parameter) -> "Generator[Any]": ...
    @overload
    def fold_in(self, *numbers: Parameter) -> Self: ...
    @allow_dynamo_inlining
    def fold_in(self, *numbers: Parameter) -> "Generator[Any]":
        """Derive the independent generator that some integers or strings identify.

        The same arguments always give the same stream, and this generator is unchanged.
        ``fold_in(a, b)`` equals ``fold_in(a).fold_in(b)``.

        Parameters
        ----------
        *numbers : int, str, or array_like of either
            Identifiers, such as a step number or a layer's name. Arrays give *batched keys*: one
            stream for each element. Draws then have the arrays' shape as their leading axes, and
            row ``i`` equals the draw of ``fold_in(ids[i])``.

        Returns
        -------
        Generator
            A generator at offset 0, with this one's settings.

        Raises
        ------
        TypeError
            If there is no argument.
        ValueError
            If a number is not an integer in ``[-2**63, 2**64)``.

        See Also
        --------
        spawn : New children on each call.

        Examples
        --------
        >>> rng = isorand.default_rng(42)
        >>> rng.fold_in("dropout", 7).random(2)
        array([0.74938195, 0.10339531])
        >>> rng.fold_in("dropout", [6, 7]).random((2, 2))
        array([[0.23109083, 0.56033449],
               [0.74938195, 0.10339531]])
        """
        if not numbers:
            raise TypeError("fold_in needs at least one integer, string or array of either")
        if is_graph_tracing():
            return cast(Self, _LazyChild(self, numbers))
        return self._fold_in(numbers)

    def _fold_in(self, numbers: tuple[object, ...]) -> Self:
        state = self._state
        if state.key_change:
            state.key_change = validate_key_use(state.key_change)
        uses_jax, remaining = state.uses_jax, numbers
        for number in numbers:
            if type(number) is not int or not 0 <= number < 2**64 or state.has_array_keys:
                child = None if uses_jax else derive_child_natively(state, remaining)
                return self._fold_in_arrays(numbers) if child is None else self._wrap_state(child)
            state, remaining = state.derive_child(number, FOLD_IN_DOMAIN), remaining[1:]
        if uses_jax:
            state.uses_jax, state.seeding_trace = True, get_seeding_trace(state.settings)
        return self._wrap_state(state)

    def _fold_in_arrays(self, numbers: tuple[object, ...]) -> Self:
        if any(map(is_transformed_tensor, numbers)):
            return cast(Self, _LazyChild(self, numbers))
        state = self._state
        keys, device_state = derive_child_keys(
            state.jax_keys or state.keys,
            numbers,
            FOLD_IN_DOMAIN,
            state.settings,
            state.restarts_on_replay,
        )
        child = self._create_child(keys)
        if device_state:
            child._state.restart_on_replay(device_state)
            state.has_captured_keys = True
        return child


BitGenerator._generator_class = Generator


@overload
def default_rng(seed: Generator[ArrayT]) -> Generator[ArrayT]: ...  # type: ignore[overload-overlap]
@overload
def default_rng(
    seed: Seed = None,
    *,
    xp: ArrayNamespace[ArrayT],
    device: Device = None,
    **options: Unpack[_Options],
) -> Generator[ArrayT]: ...
@overload
def default_rng(
    seed: Seed = None,
    *,
    xp: NumPyNamespace = np,
    device: CpuDevice = None,
    **options: Unpack[_Options],
) -> Generator[NumPyArray]: ...
@overload
def default_rng(
    seed: Seed = None,
    *,
    xp: NumPyNamespace = np,
    device: Literal["cuda", "cuda:0"] | int,
    **options: Unpack[_Options],
) -> Generator[DeviceArray]: ...
@overload
def default_rng(
    seed: Seed = None, *, xp: Namespace = np, device: Device = None, **options: Unpack[_Options]
) -> Generator[Any]: ...
@hide_from_dynamo
@add_shared_docs(SETTINGS_DOCS)
def default_rng(
    seed: Seed = None,
    *,
    xp: Any = np,
    device: Device = None,
    dtype: DTypeLike = "float64",
    threads: int | None = None,
    engine: str = DEFAULT_ENGINE,
) -> Generator:
    """Create a `Generator`.

    Parameters
    ----------
    seed : int, array_like, SeedSequence, BitGenerator or Generator, optional
        The source of the key. None reads entropy from the operating system, now and in each
        forked child process. An isorand `Generator` is returned as it is.

    Returns
    -------
    Generator
        A generator whose samples are the same for every `xp`, `device` and `threads`.

    Raises
    ------
    ValueError
        If `seed` is negative, or `device`, `threads` or `engine` is invalid; or if `seed` is an
        isorand `Generator` and another argument is given.
    TypeError
        If `xp` or `dtype` is not supported.
    DeviceError
        If `device` is a GPU that cannot be used.

    Examples
    --------
    >>> isorand.default_rng(42).normal(size=3)
    array([-0.54250141,  0.92936254,  0.20212611])
    >>> import torch
    >>> isorand.default_rng(42, xp=torch).normal(size=3)
    tensor([-0.5425,  0.9294,  0.2021], dtype=torch.float64)
    """
    if not isinstance(seed, Generator):
        return Generator(seed, xp=xp, device=device, dtype=dtype, threads=threads, engine=engine)
    has_other_engine = engine not in (DEFAULT_ENGINE, seed.engine)
    if has_other_engine or (xp, device, dtype, threads) != (np, None, "float64", None):
        raise ValueError(
            "a Generator keeps its settings; to change them, copy its `state` to a new one"
        )
    return seed
