"""The public Triton functions, and streams.

A stream is a tuple of three words. Triton specializes a kernel on an integer argument's width and
on its divisibility by 16, so each word is stored as an odd 63-bit number. A Triton function returns
no constants, so the tuple's length identifies the engine: one zero follows the words for Philox,
and two for ARS. A tuple of three plain words is therefore rejected.

Triton's cache key covers the functions and constants that a kernel names, but no generated source.
So the specializing functions receive the digest of isorand's source. They import their callees
locally, because Triton rejects a global that is a plain function.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from isorand._core.backends.fingerprint import SOURCE_DIGEST
from isorand._core.dtypes import FLOAT32
from isorand._core.engines import counter_layout
from isorand._core.engines.registry import ENGINES
from isorand._core.integrations.device_code.python_interface import DeviceFunction, execute_source
from isorand._core.integrations.device_code.triton_arguments import decode_stream
from isorand._core.integrations.device_code.triton_source import TYPE_NAMES

FOLD_IN_DOMAIN = tl.constexpr(counter_layout.FOLD_IN_DOMAIN)
SPAWN_DOMAIN = tl.constexpr(counter_layout.SPAWN_DOMAIN)
_SOURCE_DIGEST = tl.constexpr(SOURCE_DIGEST.hex())
_ENGINE_COUNT = tl.constexpr(len(ENGINES))
_WORD_MARKER = tl.constexpr(2**62 + 1)
_PUBLIC_FUNCTION = """
@triton.jit
def {name}({parameters}, dtype: tl.constexpr = tl.{default_type}):
    '''{docstring}'''
    return _specialize_sampler(
        "{distribution}", dtype, {width}, _get_engine_index(stream), "{digest}"
    )(stream, position{arguments})
"""


def encode_stream(words: Sequence[int], engine: str) -> tuple[int, ...]:
    """Return the kernel argument for the stream (k0, k1, c3) of `engine`."""
    padding = [0] * (list(ENGINES).index(engine) + 1)
    return (*(word << 1 | _WORD_MARKER.value for word in words), *padding)


@triton.constexpr_function
def _get_engine_index(stream: tl.tuple) -> int:
    if not isinstance(stream, tl.tuple | tuple):
        return 0
    if not 0 <= len(stream) - 4 < _ENGINE_COUNT:
        raise TypeError(
            f"stream must be an integer or come from get_stream; got a tuple of {len(stream)} items"
        )
    return len(stream) - 4


@triton.constexpr_function
def _specialize_sampler(
    name: str, dtype: tl.dtype, width: int, engine_index: int, _digest: str
) -> triton.JITFunction:
    from isorand._core.integrations.device_code.triton_source import define_sampler

    return define_sampler(name, dtype, width, engine_index)


@triton.constexpr_function
def _specialize_child_stream(engine_index: int, _digest: str) -> triton.JITFunction:
    from isorand._core.integrations.device_code.triton_source import define_child_stream

    return define_child_stream(engine_index)


@triton.jit
def _encode_word(word: tl.tensor) -> tl.tensor:
    return (word.to(tl.uint32).to(tl.int64) << 1) | _WORD_MARKER


@triton.jit
def derive_child_stream(stream: tl.tuple, index: tl.tensor, domain: tl.constexpr) -> tl.tuple:
    """Return the encoded stream of the child `index`, a uint64, in `domain`."""
    engine_index: tl.constexpr = _get_engine_index(stream)
    key, c3 = decode_stream(stream)
    key, c3 = _specialize_child_stream(engine_index, _SOURCE_DIGEST)(
        key, c3, index, tl.full((), domain, tl.uint32)
    )
    child = _encode_word(key), _encode_word(key >> 32), _encode_word(c3)
    for _ in tl.static_range(engine_index + 1):
        child += (0,)  # type: ignore[assignment]
    return child


def define_public_function(function: DeviceFunction, generator_class: type) -> Any:
    """Return `function` as a Triton function, with the defaults of `generator_class`."""
    default_dtype = function.distribution.default_dtype or FLOAT32
    source = _PUBLIC_FUNCTION.format(
        name=function.name,
        parameters=function.format_parameters(generator_class),
        default_type=TYPE_NAMES[default_dtype.name],
        docstring=function.format_docstring(
            default_dtype, "They form a last axis of length {width}."
        ),
        distribution=function.distribution,
        width=function.width,
        digest=SOURCE_DIGEST.hex(),
        arguments="".join(f", {name}" for name in function.distribution.parameters),
    )
    namespace = globals() | {"__name__": "isorand.triton"}
    return execute_source(source, f"triton.{function.name}", namespace)[function.name]
