"""A generator's keys: from a seed, from a parent, and to and from a saved state."""

import os
import sys
from collections.abc import Mapping, Sequence, Sized
from importlib import import_module
from math import prod
from numbers import Number
from typing import Any

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.conversion import HostSequence, convert_parameter
from isorand._core.arrays.placement import ArrayPlacement, get_placement
from isorand._core.arrays.transfers import (
    copy_to_host,
    retain_current_stream,
    retain_for_graph_replay,
)
from isorand._core.arrays.view import CPU, ArrayView
from isorand._core.backends.cuda import driver
from isorand._core.dispatch.dispatcher import dispatchers
from isorand._core.dispatch.string_hashing import contains_strings, hash_strings
from isorand._core.dtypes import INT64, convert_to_signed
from isorand._core.engines.counter_layout import (
    MAX_POSITION_COUNT,
    STRING_DOMAIN,
    PhiloxStream,
    derive_child_stream,
)
from isorand._core.engines.registry import DEFAULT_ENGINE, ENGINES
from isorand._core.kernels.fold_in import NUMBER_CONSTRAINT
from isorand._core.operations.error_messages import validate_constraints
from isorand._core.recomputation import require_reproducible
from isorand._core.runtime.device_state import DeviceGeneratorState
from isorand._core.runtime.generator_state import GeneratorState, JaxKeys, Keys, create_stream
from isorand._core.runtime.settings import Settings
from isorand._core.serialization import create_state_dict, parse_large_integer, validate_state_dict
from isorand._core.validation import (
    MAX_INTEGER_BITS,
    format_value,
    validate_integer,
    validate_seed,
    validate_shape,
)
from isorand.typing import Seed

MAX_SEED_WORDS = 2**20  # 32-bit words in a sequence of seeds
_NUMPY_GENERATOR_CLASSES = np.random.Generator, np.random.RandomState, np.random.BitGenerator
DERIVATION_SETTINGS = {name: Settings("numpy", CPU, "float64", 1, name) for name in ENGINES}


class StreamSeedSequence(np.random.SeedSequence):
    """The seed sequence of a generator. As a seed, it selects that generator's stream."""

    _generator: Any


def _validate_seed_size(seed: Seed) -> None:
    """Raise if `seed`, which may be nested, is too large for `SeedSequence` to hash promptly."""
    pending: list[object] = [seed]
    word_count = 0
    while pending:
        item = pending.pop()
        if isinstance(item, int | str):  # NumPy parses decimal and hexadecimal strings
            bit_count = item.bit_length() if isinstance(item, int) else 4 * len(item)
            if bit_count > MAX_INTEGER_BITS:
                limit = f"at most {MAX_INTEGER_BITS} bits"
                raise ValueError(f"each entry of seed must have {limit}; got {bit_count} bits")
            word_count += max(bit_count - 1, 0) // 32  # the container counted the first word
        elif isinstance(item, Sized) and getattr(item, "ndim", None) != 0:
            sequence: Any = item[: MAX_SEED_WORDS + 1] if isinstance(item, range) else item
            word_count += prod(getattr(sequence, "shape", (len(sequence),)))
            if word_count <= MAX_SEED_WORDS:
                pending += sequence.tolist() if hasattr(sequence, "tolist") else sequence
        if word_count > MAX_SEED_WORDS:
            raise ValueError(f"seed must have at most {MAX_SEED_WORDS} 32-bit words; got more")


def _convert_jax_key(seed: object) -> Keys | JaxKeys | None:
    """Return None unless `seed` is one JAX key, an array of them, or a traced integer."""
    if not isinstance(seed, getattr(sys.modules.get("jax"), "Array", ())):
        return None
    words = import_module("isorand._core.arrays.jax_adapter").convert_key(seed)
    if isinstance(words, np.ndarray):
        return decode_keys(words.reshape(-1, 4)[:, :3].ravel().tolist(), words.shape[:-2])
    return None if words is None else JaxKeys(words)


def get_seed_device(seed: Seed, xp: object) -> Any:
    """As in `jax.random`, a committed key selects the device of new JAX arrays."""
    if type(seed) is int or arrays.get_namespace_name(xp) != "jax.numpy":
        return None
    return import_module("isorand._core.arrays.jax_adapter").get_seed_device(seed)


def convert_generator_seed(seed: Seed, settings: Settings) -> Keys | JaxKeys:
    """`convert_seed`, which also takes traced keys and arrays of keys."""
    if settings.uses_jax and (seed is None or isinstance(seed, _NUMPY_GENERATOR_CLASSES)):
        import_module("isorand._core.arrays.jax_adapter").reject_traced_entropy(seed)
    keys = None if type(seed) is int else _convert_jax_key(seed)
    if isinstance(keys, JaxKeys) and not settings.uses_jax:
        raise TypeError(f"a traced or sharded seed needs xp=jax.numpy; got xp={settings.xp}")
    return keys or convert_seed(seed)


def convert_seed(seed: Any) -> PhiloxStream[int]:
    if seed is None:
        require_reproducible(None, "a generator with seed=None")
        return create_stream(os.urandom(12))
    if type(seed) is not int and (keys := _convert_jax_key(seed)):
        if not isinstance(keys, PhiloxStream):
            raise TypeError(
                f"seed must be one JAX key that is not traced; got {format_value(seed)}"
            )
        return keys
    if isinstance(seed, Number) or getattr(seed, "ndim", None) == 0:
        seed = validate_seed(seed)
        if seed < 2**64:
            return PhiloxStream(seed, 0)
    if isinstance(seed, _NUMPY_GENERATOR_CLASSES):
        seed = np.frombuffer(np.random.default_rng(seed).bytes(16), "<u4")
    if isinstance(seed, StreamSeedSequence):
        return create_stream(np.array(seed._generator.state["stream"], "<u4").tobytes())
    if not isinstance(seed, np.random.SeedSequence):
        _validate_seed_size(seed)
        try:
            seed = np.random.SeedSequence(seed.tolist() if hasattr(seed, "tolist") else seed)
        except (TypeError, ValueError) as error:
            expected = "None, non-negative integers, or a SeedSequence"
            raise type(error)(f"seed must be {expected}; got {format_value(seed)}") from None
    return create_stream(seed.generate_state(3).astype("<u4").tobytes())


def derive_keys(parent: Keys, number: object, domain: int, engine: str) -> Keys:
    """Return the child or children that `number` names, on the device of the arrays involved."""
    return derive_descendants(parent, (number,), domain, engine)[0]


def derive_descendants(
    keys: Keys, numbers: Sequence[object], domain: int, engine: str, is_replayed: bool = False
) -> tuple[Keys, DeviceGeneratorState | None]:
    """Apply `derive_keys` for each of `numbers`, with one launch for two where possible.

    Strings have a domain of their own, which replaces `domain`. If a CUDA graph derives new keys
    in each replay, also return the state whose offset it restarts. That is so if it captures a
    number on the GPU, or if `keys` are such keys (`is_replayed`).
    """
    steps = []
    for number in numbers:
        if contains_strings(number):
            steps += [(_convert_fold_in_number(x), STRING_DOMAIN) for x in hash_strings(number)]
        else:
            steps.append((_convert_fold_in_number(number), domain))
    device_state = None
    while steps:
        number, domain = steps.pop(0)
        if isinstance(number, int) and isinstance(keys, PhiloxStream):
            keys = _derive_on_host(keys, number % 2**64, domain, engine)
            continue
        is_pair = steps and steps[0][1] == domain and _can_share_launch(number, steps[0][0])
        operands = number, steps.pop(0)[0] if is_pair else None
        is_on_host = isinstance(number, (HostSequence, np.ndarray, int))
        placement = _select_placement(getattr(keys, "owner", None) if is_on_host else number)
        adapter, device = placement
        cuda_stream = adapter.get_current_stream(device)
        if device != CPU:
            is_replayed = is_replayed or not is_on_host
            if is_replayed and not steps and driver.is_capturing(cuda_stream):
                context = driver.CudaStream.from_pointer(0, device, cuda_stream).context
                device_state = DeviceGeneratorState(context, device)
        options = domain, device_state and device_state.address, placement
        keys = _launch_derivation(keys, operands, options, cuda_stream, engine)
    return keys, device_state


def _convert_fold_in_number(number: object) -> Any:
    number = convert_parameter(number, "number", is_integer=True)
    if isinstance(number, int) and not -(2**63) <= number < 2**64:
        validate_constraints([NUMBER_CONSTRAINT], INT64, {"number": number})
    return number


def _can_share_launch(number: object, next_number: Any) -> bool:
    return isinstance(next_number, int) or (
        type(number) is type(next_number)
        and getattr(number, "device", None) == getattr(next_number, "device", None)
    )


def _derive_on_host(parent: PhiloxStream[int], number: int, domain: int, engine: str) -> Keys:
    if engine == DEFAULT_ENGINE:  # Philox is fast enough in Python, which compiles nothing
        return derive_child_stream(parent, number, domain, ENGINES[engine])
    return GeneratorState(DERIVATION_SETTINGS[engine], parent).derive_child(number, domain).keys


def _launch_derivation(
    parent: Keys, numbers: Sequence[object], options: Sequence[Any], cuda_stream: int, engine: str
) -> ArrayView:
    """`numbers` are the first arguments of `FoldInOperation`, and `options` are the last."""
    adapter, device = options[-1]
    if device != CPU:  # NumPy's numbers may name the rows of a GPU generator
        numbers = [HostSequence(x) if isinstance(x, np.ndarray) else x for x in numbers]
    parent_arguments: tuple[Any, Any, Any]
    if isinstance(parent, PhiloxStream):
        parent_arguments = convert_to_signed(parent.key), parent.c3, None
    else:
        is_ordered = parent.device == device and parent.cuda_stream in (None, cuda_stream)
        is_native = adapter.has_raw_memory and arrays.get_array_adapter(parent.owner) is adapter
        parent_arguments = None, None, parent.owner if is_ordered and is_native else parent
    common = GeneratorState(DERIVATION_SETTINGS[engine]), None, None, None, None, None, True
    keys = dispatchers.fold_in(*common, *numbers, *parent_arguments, *options)
    view: ArrayView = adapter.create_view(keys, "out", cuda_stream)
    retain_for_graph_replay(view, cuda_stream, parent)
    retain_current_stream(view)
    return view._replace(cuda_stream=None if device == CPU else cuda_stream)


def _select_placement(array: object) -> ArrayPlacement:
    """Keys are held by the library of a plain array or a PyTorch or CuPy GPU array, or by ours."""
    adapter = arrays.get_array_adapter(array) or arrays.load_adapter("numpy")
    device = adapter.get_device(array)
    is_native = adapter.is_plain_array(array) if device == CPU else adapter.has_raw_memory
    return ArrayPlacement(adapter, device) if is_native else get_placement("numpy", device)


def get_host_keys(keys: Keys) -> np.ndarray:
    """Return uint64 words, with a key and a c3 on the last axis."""
    return copy_to_host(keys) if isinstance(keys, ArrayView) else np.array(keys, np.uint64)


def encode_keys(keys: Keys) -> np.ndarray:
    """Return uint32 words, with k0, k1 and c3 on the last axis."""
    return get_host_keys(keys).astype("<u8").view("<u4")[..., :3]


def decode_keys(saved_words: Any, shape: tuple[int, ...]) -> Keys:
    words = [validate_integer(word, "a word of stream", 0, 2**32 - 1) for word in saved_words]
    k0, k1, c3 = np.moveaxis(np.array(words, np.uint64).reshape(*shape, 3), -1, 0)
    pairs = np.stack([k0 | k1 << np.uint64(32), c3], axis=-1)
    if not shape:
        return PhiloxStream(*pairs.tolist())
    return arrays.load_adapter("numpy").create_view(pairs.view(np.int64), "state", None)


def _get_saved_name(engine: str) -> str:
    return ENGINES[engine].algorithm.lower()


def encode_state(keys: Keys, offset: int, spawn_count: int, engine: str) -> dict[str, Any]:
    words = encode_keys(keys)
    shape, stream = list(words.shape[:-1]), words.ravel().tolist()
    return create_state_dict(
        _get_saved_name(engine), shape=shape, stream=stream, offset=str(offset), spawned=spawn_count
    )


def decode_state(state: Any, engine: str) -> tuple[Keys, int, int]:
    """Return the keys, the offset and the spawn count of a state of `engine`."""
    saved_name = state.get("engine") if isinstance(state, Mapping) else None
    for other in ENGINES:
        if other != engine and saved_name == _get_saved_name(other):
            raise ValueError(
                f"state is of engine {saved_name!r}, but the generator has engine={engine!r}; "
                f"assign it to a generator created with engine={other!r}"
            )
    with validate_state_dict(state, _get_saved_name(engine)):
        shape = validate_shape(state["shape"])
        offset = parse_large_integer(state["offset"], "offset", MAX_POSITION_COUNT)
        spawn_count = validate_integer(state["spawned"], "spawned", 0, MAX_POSITION_COUNT)
        return decode_keys(state["stream"], shape), offset, spawn_count
