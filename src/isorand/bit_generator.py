"""`BitGenerator` and `SeedSequence`: a generator as NumPy's C code and clients see it."""

import copy
import ctypes
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.random.bit_generator import SeedlessSeedSequence

from isorand._core.arrays.dlpack import get_capsule_pointer
from isorand._core.dispatch.keys import StreamSeedSequence
from isorand._core.distributions.bits import BITS
from isorand._core.distributions.uniform import RANDOM
from isorand._core.dtypes import FLOAT64, UINT32, UINT64
from isorand._core.runtime.bitgen import BitGeneratorLock, get_sampler_address
from isorand._core.validation import validate_integer

_NAME = "isorand"
# next_uint64, next_uint32, next_double and next_raw
_SAMPLERS = (BITS, UINT64), (BITS, UINT32), (RANDOM, FLOAT64), (BITS, UINT64)


class SeedSequence(StreamSeedSequence):
    """A view of a generator's stream and spawn count as a `numpy.random.SeedSequence`.

    For NumPy's bit generators, it and its children equal NumPy's own sequences of the stream's
    three words. As the seed of an isorand generator or bit generator, it selects the same stream
    at offset 0, and each child selects that of the matching child of `isorand.Generator.spawn`.

    Parameters
    ----------
    generator : Generator
        The generator to view. `generator.bit_generator.seed_seq` is the usual way to get one.

    Examples
    --------
    >>> import isorand
    >>> import numpy as np
    >>> sequence = isorand.default_rng(7).bit_generator.seed_seq
    >>> sequence.entropy
    [7, 0, 0]
    >>> workers = [np.random.default_rng(child) for child in sequence.spawn(4)]
    """

    def __init__(self, generator: Any) -> None:
        super().__init__(0)
        self._generator = generator
        self._root_entropy: tuple[int, ...] = ()  # of a spawned sequence
        self._spawn_key: tuple[int, ...] = ()

    def __reduce__(self) -> tuple[object, ...]:
        return SeedSequence, (self._generator,), (self._root_entropy, self._spawn_key)

    def __setstate__(self, lineage: Any) -> None:
        self._root_entropy, self._spawn_key = lineage

    def __copy__(self) -> "SeedSequence":
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return repr(self._convert_to_numpy())

    def _convert_to_numpy(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(
            self.entropy, spawn_key=self._spawn_key, n_children_spawned=self.n_children_spawned
        )

    @property
    def entropy(self) -> list[int]:  # type: ignore[override]
        """The words k0, k1 and c3 of the stream, or of the first ancestor's in a spawned one."""
        return list(self._root_entropy or self._generator.state["stream"])

    @property
    def spawn_key(self) -> tuple[int, ...]:  # type: ignore[override]
        """The index of each `spawn` that led to this sequence."""
        return self._spawn_key

    @property
    def pool(self) -> Any:  # type: ignore[override]
        """NumPy's hash of `entropy` and `spawn_key`."""
        return self._convert_to_numpy().pool

    @property
    def n_children_spawned(self) -> int:  # type: ignore[override]
        """The number of children that the generator has spawned."""
        return int(self._generator._state.spawn_count)

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        """Return words for seeding another library's generator.

        Parameters
        ----------
        n_words : int
            The number of words.
        dtype : {uint32, uint64}, default uint32
            The type of the words.

        Returns
        -------
        numpy.ndarray
            The words that NumPy's sequence of `entropy` and `spawn_key` generates.

        Examples
        --------
        >>> isorand.default_rng(42).bit_generator.seed_seq.generate_state(2)
        array([3444837047, 2669555309], dtype=uint32)
        """
        return self._convert_to_numpy().generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> list["SeedSequence"]:
        """Return the seed sequences of the generator's next children.

        Parameters
        ----------
        n_children : int
            The number of children.

        Returns
        -------
        list of SeedSequence
            One for each result of `isorand.Generator.spawn`.

        Examples
        --------
        >>> sequence = isorand.default_rng(42).bit_generator.seed_seq
        >>> children = sequence.spawn(3)
        >>> sequence.n_children_spawned
        3
        """
        with self._generator._state.lock:
            first, entropy = self.n_children_spawned, tuple(self.entropy)
            children = list(map(SeedSequence, self._generator.spawn(n_children)))
        for index, child in enumerate(children, first):
            child._root_entropy, child._spawn_key = entropy, (*self._spawn_key, index)
        return children


class BitGenerator(np.random.BitGenerator):
    """Reads a generator's stream and advances its offset, by one for each word or double.

    The words are those of the generator's ``bits``, and the doubles those of its ``random``.

    Parameters
    ----------
    seed : Generator, SeedSequence or seed, optional
        The `isorand.Generator` to read. Any other seed of `isorand.default_rng` creates a generator
        of NumPy arrays. The `seed_seq` of a bit generator also gives it that one's engine.

    Examples
    --------
    >>> import isorand
    >>> import numpy as np
    >>> rng = isorand.default_rng(7)
    >>> values = np.random.RandomState(rng.bit_generator).rand(3)
    >>> rng.offset
    3
    """

    _generator_class: ClassVar[Any]  # set by its module, which imports this one

    def __init__(self, seed: object = None) -> None:
        if isinstance(seed, SeedSequence):
            source = seed._generator
            seed = self._generator_class(seed, engine=source.engine)
            seed._state.spawn_count = source._state.spawn_count
        elif not isinstance(seed, self._generator_class):
            seed = self._generator_class(seed)
        super().__init__(SeedlessSeedSequence())  # type: ignore[arg-type]
        # NumPy copies the addresses and keeps this object alive, which keeps the state alive.
        self._generator, self._lock = seed, BitGeneratorLock(seed._state)
        functions = (get_sampler_address(*x, seed._state.settings.engine) for x in _SAMPLERS)
        words: list[Any] = [ctypes.addressof(seed._state), *functions]
        bitgen = get_capsule_pointer(self.capsule, b"BitGenerator")
        (ctypes.c_size_t * len(words)).from_address(bitgen)[:] = words

    def __reduce__(self) -> tuple[Any, ...]:
        return BitGenerator, (self._generator,)

    def __copy__(self) -> "BitGenerator":
        return BitGenerator(copy.copy(self._generator))

    @property
    def lock(self) -> BitGeneratorLock:  # type: ignore[override]
        """C code that shares the bit generator among threads must hold it."""
        return self._lock

    @property
    def seed_seq(self) -> SeedSequence:
        """The generator's stream and children, as a `numpy.random.SeedSequence`."""
        return SeedSequence(self._generator)

    _seed_seq = seed_seq

    @property
    def state(self) -> dict[str, Any]:
        """The generator's state, in the envelope that `RandomState` expects."""
        return {"bit_generator": _NAME, "state": self._generator.state}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("bit_generator") != _NAME:
            raise ValueError(f"state must be that of an isorand bit generator; got {state!r:.80}")
        self._generator.state = state.get("state", {})

    def spawn(self, n_children: int) -> list["BitGenerator"]:
        """Return the bit generators of the generator's next children.

        Parameters
        ----------
        n_children : int
            The number of children.

        Returns
        -------
        list of BitGenerator
            One for each result of `isorand.Generator.spawn`.

        Examples
        --------
        >>> len(isorand.default_rng(42).bit_generator.spawn(3))
        3
        """
        return [child.bit_generator for child in self._generator.spawn(n_children)]

    def jumped(self, jumps: int = 1) -> "BitGenerator":
        """Return a copy whose counter is `jumps * 2**96` blocks ahead. This one is unchanged.

        That adds `jumps` to the stream's word c3, so the two share no random word at any offset.

        Parameters
        ----------
        jumps : int, default 1
            The number of jumps, from 0 to 2**32 - 1. After 2**32 in all, the stream repeats.

        Returns
        -------
        BitGenerator
            It has the same engine and offset.

        Raises
        ------
        ValueError
            If `jumps` is out of range.

        Examples
        --------
        >>> import isorand
        >>> isorand.default_rng(7).bit_generator.jumped(2).seed_seq.entropy
        [7, 0, 2]
        """
        jumps = validate_integer(jumps, "jumps", 0, 2**32 - 1)
        generator = copy.copy(self._generator)
        state = generator.state
        k0, k1, c3 = state["stream"]
        generator.state = state | {"stream": [k0, k1, (c3 + jumps) % 2**32]}
        return BitGenerator(generator)

    def random_raw(self, size: Any = None, output: bool = True) -> Any:
        """Draw uint64 words, one for each position.

        Parameters
        ----------
        size : int or tuple of ints, optional
            The shape of the draw; by default one word.
        output : bool, default True
            If False, the words are skipped and not returned.

        Returns
        -------
        int, numpy.ndarray or None
            The words of ``Generator.bits(dtype="uint64")``.

        Examples
        --------
        >>> isorand.default_rng(42).bit_generator.random_raw(2)
        array([11307114053783205737,  8643895578101672211], dtype=uint64)
        """
        words = self._generator.bits(out=np.empty(() if size is None else size, np.uint64))
        return None if not output else words.item() if size is None else words
