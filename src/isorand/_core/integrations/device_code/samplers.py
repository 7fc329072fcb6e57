"""The fragments of each distribution, and of child streams."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dsl import F64, I32, I128, U32, U64, Value, get_current_trace, where
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.vectors import split_lanes
from isorand._core.engines.block_engine import use_engine
from isorand._core.engines.counter_layout import (
    GroupWordSource,
    PhiloxStream,
    PositionWordSource,
    derive_child_stream,
)
from isorand._core.integrations.device_code.blocks import PLACEHOLDER_ENGINE
from isorand._core.integrations.device_code.fragment import Fragment, Operand, compile_fragment
from isorand._core.integrations.device_code.hoisting import split_blocks, split_setup
from isorand._core.kernels.inline_samples import InlineSampler

_GROUP_SIZE = 4
_STREAM_OPERANDS = Operand("key", U64), Operand("c3", U32)
_GROUP_OPERANDS = *_STREAM_OPERANDS, Operand("group_index", U64)
_POSITION_OPERAND = Operand("position", U64)


class _PartialGroupWordSource(GroupWordSource):
    """Words for the trace's lanes, which are an aligned part of a group, from `position` on."""

    position: Value

    def _select_lanes(self, words: Value) -> Value:
        while words.lane_count > get_current_trace().lane_count:
            lower, upper = split_lanes(words, 2)
            words = where(self.position.convert_to(U32) & lower.lane_count != 0, upper, lower)
        return words

    def get_primary_word(self, word_index: int) -> Value:
        return self._select_lanes(super().get_primary_word(word_index))

    def get_half_word(self) -> Value:
        return self._select_lanes(super().get_half_word())


def list_widths(distribution: Distribution) -> list[int]:
    """Return the numbers of consecutive samples that the functions of `distribution` return."""
    return sorted({1, _GROUP_SIZE, distribution.positions_per_block})


def format_function_name(distribution: Distribution, width: int) -> str:
    """Return the public name, in every language, of the function that returns `width` samples."""
    return distribution.name if width == 1 else f"{distribution.name}{width}"


def list_parameter_operands(sampler: InlineSampler) -> list[Operand]:
    """Return one operand for each float parameter, and two for each integer.

    An integer is its low 64 bits and then the next 32, so both -2^63 and 2^64 keep their values.
    """
    operands = []
    for index, kind in enumerate(sampler.distribution.parameters.values()):
        name = f"parameter{index}"
        if kind is ParameterKind.INTEGER:
            operands += [Operand(name, U64), Operand(f"{name}_high", U32)]
        elif kind is ParameterKind.REAL:
            operands.append(Operand(name, sampler.distribution.get_compute_type(sampler.dtype)))
        else:
            operands.append(Operand(name, F64))
    return operands


def _list_sample_operands(sampler: InlineSampler, width: int) -> list[Operand]:
    """A sample that has fewer than 32 bits is zero-extended."""
    type = sampler.dtype.storage_type
    operand_type = type if type.kind == "f" else U64 if type.bits == 64 else U32
    return [Operand(f"sample{i}", operand_type) for i in range(width)]


def _join_parameters(sampler: InlineSampler, operands: Iterator[Value]) -> Iterator[Value]:
    for kind in sampler.distribution.parameters.values():
        value = next(operands)
        if kind is ParameterKind.INTEGER:
            value = value.convert_to(I128) | next(operands).bitcast_to(I32).convert_to(I128) << 64
        yield value


def _extend_sample(sample: Value) -> Value:
    is_narrow = sample.type.bits < 32
    return sample.bitcast_to(sample.type.unsigned).convert_to(U32) if is_narrow else sample


def _emit_fast_path(
    sampler: InlineSampler,
    width: int,
    key: Value,
    c3: Value,
    group_index: Value,
    position: Value,
    *operands: Value,
) -> list[Value]:
    get_current_trace().lane_count = width
    stream = PhiloxStream(key, c3.convert_to(U64))
    words = _PartialGroupWordSource(stream, group_index, group_index >> 32)
    words.position = position
    with use_engine(PLACEHOLDER_ENGINE):
        parameters = list(_join_parameters(sampler, iter(operands)))
        samples, is_deferred, defers_all = sampler.emit_first_attempt(words, parameters)
    masks = [*split_lanes(is_deferred, width), reduce_any(is_deferred)]
    flags = ((mask | defers_all).convert_to(U32) for mask in masks)
    return [*map(_extend_sample, split_lanes(samples, width)), *flags]


def _emit_exact_path(
    sampler: InlineSampler, key: Value, c3: Value, position: Value, *operands: Value
) -> list[Value]:
    get_current_trace().is_outlining = True
    words = PositionWordSource(PhiloxStream(key, c3.convert_to(U64)), position)
    with use_engine(PLACEHOLDER_ENGINE):
        parameters = list(_join_parameters(sampler, iter(operands)))
        return [_extend_sample(sampler.emit_exact_path(words, parameters))]


class FastPath(NamedTuple):
    """The parts of a fast path. The remainder reads the outputs of the others, if there are any."""

    setups: Sequence[Fragment]  # at most one, which depends only on the parameters
    blocks: Sequence[Fragment]  # at most one, which the single samples of a group can share
    remainder: Fragment

    @property
    def fragments(self) -> list[Fragment]:
        return [*self.setups, *self.blocks, self.remainder]


@cache
def compile_fast_path(sampler: InlineSampler, width: int) -> FastPath:
    """Return the fragments that, run in order, give the samples from `position` on.

    `position` must be a multiple of `width`. `group_index` is its quotient by the distribution's
    `positions_per_block`, and only the remainder is read from `position` itself.

    The samples are followed by a flag for each, which is 1 if the exact path must replace it.
    The last output is the OR of those flags, which `ptxas` then keeps in predicate registers.
    """
    parameters = list_parameter_operands(sampler)
    flags = [Operand(f"is_deferred{i}", U32) for i in range(width)]
    fragment = compile_fragment(
        partial(_emit_fast_path, sampler, width),
        [*_list_sample_operands(sampler, width), *flags, Operand("is_any_deferred", U32)],
        [*_GROUP_OPERANDS, _POSITION_OPERAND, *parameters],
    )
    *setups, remainder = split_setup(fragment, parameters)
    *blocks, remainder = split_blocks(remainder, _GROUP_OPERANDS) if width == 1 else [remainder]
    return FastPath(setups, blocks, remainder)


@cache
def compile_exact_path(sampler: InlineSampler) -> Fragment:
    """Return the fragment that gives one sample, or the invalid sentinel."""
    return compile_fragment(
        partial(_emit_exact_path, sampler),
        _list_sample_operands(sampler, 1),
        [*_STREAM_OPERANDS, _POSITION_OPERAND, *list_parameter_operands(sampler)],
    )


def _emit_child_stream(key: Value, c3: Value, index: Value, domain: Value) -> list[Value]:
    stream = PhiloxStream(key, c3.convert_to(U64))
    child = derive_child_stream(stream, index, domain.convert_to(U64), PLACEHOLDER_ENGINE)
    return [child.key, child.c3.convert_to(U32)]


@cache
def compile_child_stream() -> Fragment:
    """Return the fragment that gives the key and c3 of the child `index` in `domain`."""
    return compile_fragment(
        _emit_child_stream,
        [Operand("child_key", U64), Operand("child_c3", U32)],
        [*_STREAM_OPERANDS, Operand("index", U64), Operand("domain", U32)],
    )
