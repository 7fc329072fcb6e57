"""`SymbolicPlan`: one plan for all lengths, from an operation's ordinary `build_plan`.

`build_plan` runs on symbolic lengths, once for each path through its comparisons. The plans of all
paths are merged, so that a launch that several of them share appears once.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from difflib import SequenceMatcher
from functools import partial
from typing import NamedTuple

from isorand._core.kernels.argument_block import Header
from isorand._core.kernels.tracing import KernelSpec
from isorand._core.runtime.bindings import Reference, Word
from isorand._core.runtime.launch_plan import LaunchPlan, ScalarCheck
from isorand._core.symbolic.expressions import (
    Operand,
    Operator,
    add_operands,
    create_expression,
    list_subexpressions,
    select_operand,
    subtract_operands,
)
from isorand._core.symbolic.integers import Path, explore_paths, get_operand


class GuardedLaunch(NamedTuple):
    is_enabled: Operand  # 0 or 1
    spec: KernelSpec
    words: tuple[Operand, ...]  # as in `KernelLaunch`
    alignment_mask: int


class SymbolicPlan(NamedTuple):
    """A `LaunchPlan` whose numbers are expressions of the bindings.

    `is_valid` and `workspace_size` depend only on the lengths, and hold for any other argument.
    """

    is_valid: Operand  # 0 for the lengths at which `build_plan` raises `ValueError`, and else 1
    workspace_size: Operand = 0
    offset_increment: Operand = 0
    launches: tuple[GuardedLaunch, ...] = ()
    scalar_check: ScalarCheck | None = None
    is_check_enabled: Operand = 0


def _convert_word(word: Word) -> Operand:
    if isinstance(word, Reference):
        binding = create_expression(Operator.BINDING, int(word.slot))
        return add_operands(binding, get_operand(word.addend))
    return get_operand(word)


def _trace_path(build_plan: Callable[[Path], LaunchPlan], path: Path) -> SymbolicPlan:
    try:
        plan = build_plan(path)
    except ValueError:
        return SymbolicPlan(is_valid=0)
    launches = tuple(
        GuardedLaunch(1, x.spec, tuple(map(_convert_word, x.words)), x.alignment_mask)
        for x in plan.launches
    )
    sizes = get_operand(plan.workspace_size), _convert_word(plan.offset_increment)
    return SymbolicPlan(1, *sizes, launches, plan.scalar_check, int(bool(plan.scalar_check)))


def _get_merge_key(launch: GuardedLaunch) -> object:
    """Launches of one kernel are merged only if their work is equal, as then most words are."""
    work_item_count = launch.words[Header._fields.index("work_item_count")]
    return launch.spec, len(launch.words), launch.alignment_mask, work_item_count


def _merge_launches(
    test: Operand, first: Sequence[GuardedLaunch], second: Sequence[GuardedLaunch]
) -> Iterator[GuardedLaunch]:
    """Yield a common supersequence: it runs `first` if `test >= 0`, and otherwise `second`."""
    select = partial(select_operand, test)
    matcher = SequenceMatcher(
        None, list(map(_get_merge_key, first)), list(map(_get_merge_key, second)), autojunk=False
    )
    for tag, *bounds in matcher.get_opcodes():
        first_run, second_run = first[slice(*bounds[:2])], second[slice(*bounds[2:])]
        if tag == "equal":
            for a, b in zip(first_run, second_run, strict=True):
                words = tuple(map(select, a.words, b.words))
                yield a._replace(is_enabled=select(a.is_enabled, b.is_enabled), words=words)
        else:
            yield from (x._replace(is_enabled=select(x.is_enabled, 0)) for x in first_run)
            yield from (x._replace(is_enabled=select(0, x.is_enabled)) for x in second_run)


def _merge_plans(
    length_slots: Collection[int], test: Operand, a: SymbolicPlan, b: SymbolicPlan
) -> SymbolicPlan:
    select = partial(select_operand, test)
    bindings = (x for x in list_subexpressions([test]) if x.operator is Operator.BINDING)
    if all(binding.operands[0] in length_slots for binding in bindings):
        is_valid = select(a.is_valid, b.is_valid)
        workspace_test = test
    else:
        is_valid = select_operand(subtract_operands(a.is_valid, b.is_valid), b.is_valid, a.is_valid)
        workspace_test = subtract_operands(a.workspace_size, b.workspace_size)
    if a.is_valid == 0 or b.is_valid == 0:
        return (b if a.is_valid == 0 else a)._replace(is_valid=is_valid)
    if a.scalar_check and b.scalar_check and a.scalar_check != b.scalar_check:
        raise RuntimeError(f"paths have different checks: {a.scalar_check} and {b.scalar_check}")
    return SymbolicPlan(
        is_valid,
        select_operand(workspace_test, a.workspace_size, b.workspace_size),
        select(a.offset_increment, b.offset_increment),
        tuple(_merge_launches(test, a.launches, b.launches)),
        a.scalar_check or b.scalar_check,
        select(a.is_check_enabled, b.is_check_enabled),
    )


def trace_symbolic_plan(
    build_plan: Callable[[Path], LaunchPlan], length_slots: Collection[int]
) -> SymbolicPlan:
    """Merge the results of `build_plan`, which reads its symbolic integers from the path."""
    trace_path: Callable[[Path], SymbolicPlan] = partial(_trace_path, build_plan)
    plan: SymbolicPlan = explore_paths(trace_path, partial(_merge_plans, length_slots))
    return plan
