"""Splitting off the statements of a fragment that depend only on some of its inputs.

Inline assembly is opaque to the user's compiler, which can only move or reuse a whole fragment. The
set-up, which depends only on the parameters, can leave a loop. It keeps the branches that depend
only on the parameters, so it evaluates one regime, and costs no more than before where they vary.
The blocks, which depend only on the stream and the group, can serve adjacent positions.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from isorand._core.dsl import U32, U64
from isorand._core.integrations.device_code.fragment import (
    REGISTER_PATTERN,
    REGISTER_TYPES,
    Fragment,
    Operand,
)

_STATEMENT_PATTERN = re.compile(r"(?:@(!?p\d+) )?([\w.]+) (\{[^}]*\}|[^,]*),?(.*)")
# These read memory, or pass a carry flag that is not among their operands.
_FIXED_OPCODE_PATTERN = re.compile(r"^(?:ld|addc|subc|madc)\.|\.cc\.")
# By register class: the operand's type, and the statements that write and read the operand.
_TRANSFERS = {
    "p": (U32, "selp.b32 {operand},1,0,{register}", "setp.ne.b32 {register},{operand},0"),
    "rs": (U32, "cvt.u32.u16 {operand},{register}", "cvt.u16.u32 {register},{operand}"),
    "r": (U32, "mov.b32 {operand},{register}", "mov.b32 {register},{operand}"),
    "rd": (U64, "mov.b64 {operand},{register}", "mov.b64 {register},{operand}"),
}
_TRANSFERS |= {"rf": _TRANSFERS["r"], "rfd": _TRANSFERS["rd"]}


class _Statement(NamedTuple):
    text: str
    guard: str = ""  # a predicate such as "p1" or "!p1"
    branch_target: str = ""
    destinations: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()  # registers
    is_movable: bool = False


def _find_registers(text: str) -> tuple[str, ...]:
    return tuple(match[0] for match in REGISTER_PATTERN.finditer(text))


def _parse_statement(text: str, fixed_names: Collection[str]) -> _Statement:
    """Parse `text`. It is not movable if it mentions one of `fixed_names`."""
    if not (match := _STATEMENT_PATTERN.fullmatch(text)):  # a label or a nested scope
        return _Statement(text, sources=_find_registers(text))
    guard, opcode, first_operand, other_operands = match.groups("")
    if opcode.startswith("bra"):
        return _Statement(text, guard, first_operand, sources=_find_registers(guard))
    has_fixed_name = any(word in fixed_names for word in re.findall(r"\w+", text))
    return _Statement(
        text,
        destinations=_find_registers(first_operand),
        sources=_find_registers(f"{guard} {other_operands}"),
        is_movable=not (guard or has_fixed_name or _FIXED_OPCODE_PATTERN.search(opcode)),
    )


def _negate_predicate(predicate: str) -> str:
    return predicate[1:] if predicate[0] == "!" else f"!{predicate}"


def _find_invariant_statements(
    statements: Sequence[_Statement], candidates: Iterable[int]
) -> list[int]:
    """Return those indices of `candidates` that depend on no fixed statement, in def-use order."""
    definition_counts = Counter(x for statement in statements for x in statement.destinations)
    pending = [
        index
        for index in candidates
        if statements[index].is_movable
        and all(definition_counts[x] == 1 for x in statements[index].destinations)
    ]
    indices: list[int] = []
    registers: set[str] = set()
    while True:
        previous_count = len(indices)
        for index in pending:
            if registers.issuperset(statements[index].sources):
                indices.append(index)
                registers.update(statements[index].destinations)
        if len(indices) == previous_count:
            return indices
        pending = sorted(set(pending) - set(indices))


def _compute_path_conditions(statements: Sequence[_Statement]) -> dict[int, frozenset[str]]:
    """Return, for each reachable statement, the branch predicates that hold on every path to it."""
    labels = {x.text[:-1]: index for index, x in enumerate(statements) if x.text.endswith(":")}
    conditions: dict[int, frozenset[str]] = {}
    pending = [(0, frozenset[str]())]
    while pending:
        index, incoming = pending.pop()
        current = conditions.get(index, incoming) & incoming
        if index == len(statements) or conditions.get(index) == current:
            continue
        conditions[index], statement = current, statements[index]
        if not statement.branch_target:
            pending.append((index + 1, current))
        elif statement.guard:
            pending.append((index + 1, current | {_negate_predicate(statement.guard)}))
            pending.append((labels[statement.branch_target], current | {statement.guard}))
        else:
            pending.append((labels[statement.branch_target], current))
    return conditions


def _generate_guarded_runs(
    statements: Sequence[_Statement], indices: Sequence[int], outputs: Collection[str]
) -> Iterator[str]:
    """Yield the statements at `indices`, under those path conditions that are already computed.

    A guarded run first clears the registers that are read after it, such as those of `outputs`. An
    undefined register would be live throughout the caller's loop.
    """
    conditions = _compute_path_conditions(statements)
    guards: dict[int, list[str]] = {}
    defined: set[str] = set()
    for index in indices:
        guards[index] = sorted(x for x in conditions[index] if x.lstrip("!") in defined)
        defined.update(statements[index].destinations)
    last_readers = {
        register.lstrip("!"): index
        for index in indices
        for register in (*statements[index].sources, *guards[index])
    }
    for run_index, (predicates, group) in enumerate(groupby(indices, guards.__getitem__)):
        run = list(group)
        registers = (x for index in run if predicates for x in statements[index].destinations)
        for register in registers:
            if register in outputs or last_readers.get(register, run[0]) not in run:
                yield f"mov.{REGISTER_TYPES[_get_register_class(register)]} {register},0"
        yield from (f"@{_negate_predicate(x)} bra S{run_index}" for x in predicates)
        yield from (statements[index].text for index in run)
        if predicates:
            yield f"S{run_index}:"


def _get_register_class(register: str) -> str:
    return register.rstrip("0123456789")


def split_setup(fragment: Fragment, parameters: Sequence[Operand]) -> tuple[Fragment, ...]:
    """Return fragments that together equal `fragment`: its set-up, if any, and the remainder."""
    return _split_fragment(fragment, parameters, "state", range(len(fragment.statements)))


def split_blocks(fragment: Fragment, inputs: Sequence[Operand]) -> tuple[Fragment, ...]:
    """Like `split_setup`, for the `inputs` of the blocks. A block under a branch stays there."""
    conditions = _compute_path_conditions([_parse_statement(x, ()) for x in fragment.statements])
    candidates = sorted(index for index, predicates in conditions.items() if not predicates)
    return _split_fragment(fragment, inputs, "shared", candidates)


def _split_fragment(
    fragment: Fragment, inputs: Sequence[Operand], prefix: str, candidates: Iterable[int]
) -> tuple[Fragment, ...]:
    """Move the statements at `candidates` that depend only on `inputs` to a first fragment.

    Its outputs, whose names start with `prefix`, are further inputs of the second.
    """
    operands = (*fragment.outputs, *fragment.inputs, *(x.operand for x in fragment.tables))
    fixed_names = {x.name for x in operands if x not in inputs}
    statements = [_parse_statement(text, fixed_names) for text in fragment.statements]
    invariant_indices = _find_invariant_statements(statements, candidates)
    # Both parts keep a move of a constant or an input, which costs less than an operand.
    moved_indices = {index for index in invariant_indices if statements[index].sources}
    remainder = [x for index, x in enumerate(statements) if index not in moved_indices]
    used_registers = {register for x in remainder for register in x.sources}
    moved_registers = (x for index in sorted(moved_indices) for x in statements[index].destinations)
    state: list[Operand] = []
    writes, reads = [], []
    for register in filter(used_registers.__contains__, moved_registers):
        type, write, read = _TRANSFERS[_get_register_class(register)]
        state.append(operand := Operand(f"{prefix}{len(state)}", type))
        writes.append(write.format(operand=operand.name, register=register))
        reads.append(read.format(operand=operand.name, register=register))
    if not state:
        return (fragment,)
    setup_sources = {x for index in moved_indices for x in statements[index].sources}
    setup_indices = [
        index
        for index in invariant_indices
        if index in moved_indices or setup_sources.intersection(statements[index].destinations)
    ]
    setup_statements = (*_generate_guarded_runs(statements, setup_indices, used_registers), *writes)
    return (
        Fragment(tuple(state), tuple(inputs), setup_statements),
        fragment._replace(
            inputs=(*fragment.inputs, *state), statements=(*reads, *(x.text for x in remainder))
        ),
    )
