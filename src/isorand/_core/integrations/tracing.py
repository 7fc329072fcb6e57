"""Connect the methods of `Generator` to their traced versions, without importing a tracer."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from isorand._core import arrays
from isorand._core.dispatch import autograd, interception, ordering, tokens
from isorand._core.dispatch.dispatcher import load_registered_dispatcher
from isorand._core.dispatch.keys import derive_descendants
from isorand._core.dispatch.samplers import dispatch_sampler
from isorand._core.dynamo import get_fx_trace, inline_after_setup
from isorand._core.operations.registry import OPERATIONS
from isorand._core.platform import default_float_mode
from isorand._core.runtime.device_state import DeviceGeneratorState
from isorand._core.runtime.generator_state import GeneratorState, JaxKeys, Keys
from isorand._core.runtime.settings import Settings

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
_ORDERING_FUNCTIONS = (
    ordering.choose_items,
    ordering.permute_items,
    ordering.permute_lines,
    ordering.shuffle_items,
)


@cache
def _load_traced_module() -> ModuleType:
    with default_float_mode():
        from isorand._core.integrations.torch import traced_methods

    return traced_methods


@cache
def _substitute_dispatchers() -> None:
    """Make Dynamo inline the traced version of each function that a method calls."""
    from torch.compiler import substitute_in_graph

    traced = _load_traced_module()
    substitutes: dict[Callable[..., Any], Callable[..., Any]] = {
        load_registered_dispatcher(name): traced.create_traced_dispatcher(name)
        for name in (*OPERATIONS, "shuffle")
    }
    substitutes |= {
        x: getattr(traced, x.__name__)
        for x in (*_ORDERING_FUNCTIONS, dispatch_sampler, tokens.compute_probabilities)
    }
    for original, substitute in substitutes.items():
        substitute_in_graph(original, skip_signature_check=True)(substitute)


def make_function_traceable(function: FunctionT) -> FunctionT:
    """Let Dynamo trace `function`, which calls one that has a traced version."""
    inline_after_setup(function, _substitute_dispatchers)
    return function


def make_methods_traceable(*classes: type) -> None:
    """Let Dynamo trace the sampling methods of `classes`. Their eager calls cost nothing more."""
    for name in (*OPERATIONS, "draw_samples", "permuted", "shuffle"):
        for method in filter(None, (vars(x).get(name) for x in classes)):
            make_function_traceable(method)


@cache
def _load_jax_module(name: str) -> ModuleType:
    with default_float_mode():
        return import_module(f"isorand._core.integrations.jax.{name}")


def get_seeding_trace(settings: Settings) -> object:
    """Return the `seeding_trace` of a generator that is created now."""
    return _load_jax_adapter().get_staging_trace() if settings.uses_jax else get_fx_trace()


@cache
def _load_jax_adapter() -> Any:
    return import_module("isorand._core.arrays.jax_adapter")


def require_own_jax_trace(state: GeneratorState) -> None:
    """Raise if JAX is tracing a function that would change `state` only in its first call."""
    if state.settings.uses_jax:
        _load_jax_adapter().require_seeding_trace(state.seeding_trace)


def derive_child_keys(
    keys: Keys | JaxKeys,
    numbers: Sequence[object],
    domain: int,
    settings: Settings,
    is_replayed: bool = False,
) -> tuple[Keys | JaxKeys, DeviceGeneratorState | None]:
    """`derive_descendants`, where JAX may be tracing `keys` or a number."""
    if settings.uses_jax:
        for number in numbers:
            keys = _load_jax_module("keys").derive_child_keys(keys, number, domain, settings)
        return keys, None
    assert not isinstance(keys, JaxKeys)
    for number in numbers:
        if type(number) is not int and (adapter := arrays.get_array_adapter(number)):
            adapter.require_concrete(number, "number")
    return derive_descendants(keys, numbers, domain, settings.engine, is_replayed)


def require_untraced_update(state: GeneratorState) -> None:
    """Raise if a graph that is being recorded would omit a change of the key or the offset."""
    require_own_jax_trace(state)
    if get_fx_trace() is None:
        return
    from isorand._core.arrays.torch_transformations import get_tracer_name

    if state.settings.xp == "torch" and (tracer_name := get_tracer_name()):
        raise RuntimeError(
            f"{tracer_name} cannot record a change of a generator's seed, state or offset; set it "
            "outside the traced function, and call fold_in inside"
        )


def _draw_with_gradients(*arguments: Any) -> Any:
    with default_float_mode():
        from isorand._core.integrations.torch.eager_autograd import draw_with_gradients

        return draw_with_gradients(*arguments)


autograd.draw_with_gradients = _draw_with_gradients
interception.jax_module_loader = _load_jax_module
interception.traced_module_loader = _load_traced_module
