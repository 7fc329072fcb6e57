"""Deriving the keys of children when JAX holds the parent's keys or the numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from isorand._core.arrays import jax_adapter
from isorand._core.dispatch.keys import derive_keys, get_host_keys
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dispatch.string_hashing import expand_strings
from isorand._core.engines.counter_layout import STRING_DOMAIN, PhiloxStream
from isorand._core.integrations.jax.descriptor import PACKED
from isorand._core.integrations.jax.methods import convert_and_draw, stack_tracers
from isorand._core.integrations.jax.primitive import PackedArray
from isorand._core.operations.registry import INTERNAL_OPERATIONS
from isorand._core.runtime.generator_state import GeneratorState, JaxKeys, Keys
from isorand._core.runtime.settings import Settings

(_FOLD_IN,) = (x for x in INTERNAL_OPERATIONS if x.name == "fold_in")


def _derive_once(parent: Keys | JaxKeys, number: Any, domain: int, settings: Settings) -> Any:
    is_in_jax = isinstance(number, jax.Array)
    if is_in_jax and jax_adapter.is_host_readable(number):
        number, is_in_jax = np.asarray(number), False
    if not (is_in_jax or isinstance(parent, JaxKeys)):
        return derive_keys(parent, number, domain, settings.engine)
    if is_in_jax and jnp.issubdtype(number.dtype, jnp.floating):
        raise TypeError(f"a traced number for fold_in must be an integer; got {number.dtype}")
    if isinstance(parent, JaxKeys):
        words = parent.words
    else:
        words = get_host_keys(parent)[..., None].view(np.uint32)
    # No kernel reads this key, but XLA would broadcast words that are all 0 in an extra kernel.
    state = GeneratorState(settings, PhiloxStream(1, 0))
    common = CommonArguments(state, None, None, None, None, None, False)
    values = number, None, None, None, PackedArray(words, "int64"), domain, None, None
    return JaxKeys(convert_and_draw(_FOLD_IN, common, values, PACKED))


def derive_child_keys(
    parent: Keys | JaxKeys, number: Any, domain: int, settings: Settings
) -> Keys | JaxKeys:
    """`derive_keys` for a generator of JAX arrays. The host derives the keys if it can."""
    for part, is_digest in expand_strings((stack_tracers(number),)):
        parent = _derive_once(parent, part, STRING_DOMAIN if is_digest else domain, settings)
    return parent
