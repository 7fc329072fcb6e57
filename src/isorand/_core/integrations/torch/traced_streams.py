"""The explicit state of a traced draw, as the result of operators. Dynamo traces this module."""

from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch.compiler import is_dynamo_compiling

from isorand._core.arrays.torch_transformations import get_storageless_mode_name, get_tracer_name
from isorand._core.dispatch.string_hashing import expand_strings
from isorand._core.dtypes import convert_to_signed
from isorand._core.dynamo import evaluate_while_tracing, get_fx_trace
from isorand._core.engines.counter_layout import FOLD_IN_DOMAIN, STRING_DOMAIN
from isorand._core.integrations.lazy_fold_in import TracedStream
from isorand._core.integrations.torch.traced_arguments import reject_call, split_operand
from isorand._core.recomputation import OUTER_GENERATOR_DRAW, require_reproducible
from isorand._core.runtime.generator_state import GeneratorState


def _read_tensor(state: GeneratorState, name: str) -> torch.Tensor:
    """Return an `OpaqueProperty` of `state`, as an input or a constant of the graph."""
    if is_dynamo_compiling():
        return super(GeneratorState, state).__getattribute__(name)
    if not (get_tracer_name() or get_storageless_mode_name()):
        return getattr(state, name)
    return torch.ops.aten.lift_fresh.default(getattr(state, name))  # fake modes accept only this


def _read_batched_keys(state: GeneratorState) -> torch.Tensor | None:
    return None if state.batched_keys is None else _read_tensor(state, "keys_tensor")


def _require_created_outside(state: GeneratorState) -> None:
    if get_tracer_name() and state.seeding_trace is get_fx_trace():
        reject_call(
            "this generator was created inside the traced function, and the graph would not "
            "create it again; create it outside, and call fold_in inside"
        )


def _fold_in_number(parent: torch.Tensor, number: object, domain: int, engine: str) -> torch.Tensor:
    if isinstance(number, int) and number < 2**64:
        number = convert_to_signed(number)
    operand = split_operand(number, "number", parent.device)
    return torch.ops.isorand.fold_in.default(parent, *operand, domain, engine)


def _get_child_state(stream: TracedStream) -> torch.Tensor:
    if stream.philox_state is None:
        if not is_dynamo_compiling():
            _require_created_outside(stream.parent_state)
        state = _read_batched_keys(stream.parent_state)
        if state is None:
            state = _read_tensor(stream.parent_state, "handle")
        for number, is_digest in expand_strings(stream.numbers):
            domain = STRING_DOMAIN if is_digest else FOLD_IN_DOMAIN
            state = _fold_in_number(state, number, domain, stream.settings.engine)
        stream.philox_state = state
    return stream.philox_state


def _select_stream(state: GeneratorState | TracedStream) -> TracedStream | None:
    stream: TracedStream | None = state if isinstance(state, TracedStream) else state.traced_stream
    return stream


def get_batch_shape(state: Any) -> list[Any]:
    """Return the shape of the batched keys of a `GeneratorState` or a `TracedStream`."""
    stream = _select_stream(state)
    keys = _read_batched_keys(state) if stream is None else _get_child_state(stream)
    return [] if keys is None else list(keys.shape[:-1])


@evaluate_while_tracing
def _find_repeating_operator() -> str | None:
    """Return the name of an enclosing higher-order operator that may run its body again, if any."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    for tracer in InstructionTranslator.current_tx().output.tracers[1:]:
        name = str(tracer.source_target)
        if name == "tag_activation_checkpoint":
            if torch.is_grad_enabled():
                return "activation checkpointing"
        elif name != "autograd.Function":
            return name
    return None


def _validate_reservation(state: GeneratorState) -> None:
    """Raise if running the graph would not reserve what the function's eager call does."""
    if not is_dynamo_compiling():
        _require_created_outside(state)
    elif torch.is_grad_enabled() and functorch_config.activation_memory_budget == 0:
        reject_call(
            "activation_memory_budget=0 would repeat this draw in the backward pass with other "
            "samples; use a budget above 0, or draw from a new generator `rng.fold_in(step)`"
        )
    elif (operator_name := _find_repeating_operator()) is not None:
        reject_call(
            operator_name + " may repeat this draw with other samples; inside its function, draw "
            "from a new generator `rng.fold_in(step, layer)`"
        )


def reserve_offsets(state: Any, count: int | torch.SymInt) -> torch.Tensor:
    """Advance the offset by `count`, and return the explicit state from before."""
    stream = _select_stream(state)
    if not is_dynamo_compiling():
        require_reproducible((stream or state).seeding_token, OUTER_GENERATOR_DRAW)
    if stream is not None:
        current = _get_child_state(stream)
        stream.philox_state = torch.ops.isorand.advance_state.default(current, count)
        return torch.ops.isorand.select_state.default(current, count)
    _validate_reservation(state)
    handle, keys = _read_tensor(state, "handle"), _read_batched_keys(state)
    return torch.ops.isorand.reserve_offsets.default(handle, keys, count, state.settings.engine)
