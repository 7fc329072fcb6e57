"""The on-disk kernel cache. Any failure here costs a recompile and nothing else.

Compiled code is keyed on its content: the LLVM IR, the target and the compiler. Tracing takes
tens of milliseconds, so an index file also maps a kernel's fingerprint to that key.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import llvmlite
from llvmlite import ir

from isorand._core.backends import compiler
from isorand._core.backends.cache_files import (
    get_size_limit,
    is_cache_writable,
    read_entry,
    write_entry,
)
from isorand._core.backends.fingerprint import SOURCE_DIGEST, compute_fingerprint
from isorand._core.platform import default_float_mode

_COMPILER = llvmlite.__version__ + Path(inspect.getfile(compiler)).read_text("utf-8")
_recorded_keys: ContextVar[set[bytes]] = ContextVar("recorded_keys")


def find_code(emit_module: Callable[[], ir.Module], target: object) -> bytes | None:
    """Return the cached code of `emit_module()` for `target`, if finding it needs no tracing."""
    get_size_limit()  # an invalid limit raises at the first draw, and not at a later write
    index_key = _compute_index_key(emit_module, target)
    content_key = index_key and read_entry(index_key)
    if index_key and content_key and (code := read_entry(content_key)):
        _recorded_keys.get(set()).update((index_key, content_key))
        return code
    return None


def load_or_compile(
    emit_module: Callable[[], ir.Module],
    target: object,
    compile_module: Callable[[ir.Module], bytes],
) -> bytes:
    """Return `compile_module(emit_module())`, from the cache if it holds an intact copy.

    `repr(target)` must identify the code generation options of `compile_module`.
    """
    if code := find_code(emit_module, target):
        return code
    with default_float_mode():
        module = emit_module()
        content_key = _hash_parts(_COMPILER, target, str(module))
        if not (code := read_entry(content_key)):
            code = compile_module(module)
            write_entry(content_key, code)
    if index_key := _compute_index_key(emit_module, target):
        write_entry(index_key, content_key)
    _recorded_keys.get(set()).update(filter(None, (index_key, content_key)))
    return code


def record_use(spec: object) -> bool:
    """Store a marker for `spec`. Return whether the cache is writable and already had one."""
    key = _hash_parts("use marker", SOURCE_DIGEST, compute_fingerprint(spec))
    if read_entry(key) is None:
        write_entry(key, b"")
        return False
    return is_cache_writable()


@contextmanager
def record_keys() -> Iterator[set[bytes]]:
    """Yield a set that receives the key of each entry that the `with` block reads or writes."""
    token = _recorded_keys.set(keys := set[bytes]())
    try:
        yield keys
    finally:
        _recorded_keys.reset(token)


def _compute_index_key(emit_module: Callable[[], ir.Module], target: object) -> bytes | None:
    fingerprint = compute_fingerprint(emit_module)
    return _hash_parts(SOURCE_DIGEST, _COMPILER, target, fingerprint) if fingerprint else None


def _hash_parts(*parts: object) -> bytes:
    return hashlib.sha256(
        "\0".join(x if type(x) is str else repr(x) for x in parts).encode()
    ).digest()
