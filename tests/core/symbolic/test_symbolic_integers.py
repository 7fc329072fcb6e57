"""A function of symbolic integers, merged over its paths, equals the function of `int`s."""

import operator
from functools import lru_cache
from itertools import product

import pytest
from helpers.symbolic import create_evaluator
from hypothesis import given, settings
from hypothesis import strategies as st

from isorand._core.symbolic import integers
from isorand._core.symbolic.expressions import select_operand
from isorand._core.symbolic.integers import are_identical, explore_paths, get_operand

MIN_VALUE, MAX_VALUE = -9, 12
BINARY_FUNCTIONS = [
    *(operator.add, operator.sub, operator.mul, min, max),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
    lambda a, b: a // (abs(b) + 1),
    lambda a, b: a % (abs(b) + 1),
    lambda a, b: -(-a // 4) * 4 > b,
    lambda a, b: (6 * a * b + 3 * b) // (3 * b) if b > 0 else a,
    lambda a, b: a << b % 5,
    lambda a, b: a >> b % 3,
    lambda a, b: 2 ** (a % 7) >= b,
    lambda a, b: (a & -4) + (b & 7),
    lambda a, b: a.bit_length() - b,
    lambda a, b: a or b,
    lambda a, b: sum(b * i for i in range(a % 4)),
]
EXPRESSION_TREES = st.recursive(
    st.sampled_from(["x", "y"]) | st.integers(-5, 9),
    lambda children: st.tuples(st.sampled_from(BINARY_FUNCTIONS), children, children),
    max_leaves=6,
)


def evaluate_tree(tree, **variables):
    if isinstance(tree, tuple):
        return tree[0](*(evaluate_tree(child, **variables) for child in tree[1:]))
    return variables.get(tree, tree)


def check_function(function):
    """Return the number of paths on which both arguments are in range."""
    paths = []

    def run_path(path):
        x, y = path.read_binding(0), path.read_binding(1)
        if not (MIN_VALUE <= x <= MAX_VALUE and MIN_VALUE <= y <= MAX_VALUE):
            return 0
        paths.append(path)
        return get_operand(function(x, y))

    merged = explore_paths(run_path, select_operand)
    for x, y in product(range(MIN_VALUE, MAX_VALUE + 1), repeat=2):
        assert create_evaluator([x, y])(merged) == function(x, y), (x, y)
    return len(paths)


@pytest.mark.parametrize("function", BINARY_FUNCTIONS)
def test_single_operator(function):
    check_function(function)


@settings(max_examples=60)
@given(st.sampled_from(BINARY_FUNCTIONS), EXPRESSION_TREES, EXPRESSION_TREES)
def test_nested_operators(function, left, right):
    check_function(lambda x, y: evaluate_tree((function, left, right), x=x, y=y))


def test_implied_comparisons_add_no_path():
    def count_halvings(x, _):
        count, remaining = 0, x
        while remaining > 1:
            count, remaining = count + 1, (remaining + 1) // 2
        return count + (x > 8) + (3 * x >= 7) + (x > 1 and (x - 1).bit_length() > 1)

    assert check_function(count_halvings) == 5


def test_identical_polynomials_add_no_path():
    def compare_polynomials(x, y):
        assert are_identical((x + 1) * (y - 2), x * y + y - 2 * x - 2)
        return are_identical(x * x + 100, y)

    assert check_function(compare_polynomials) == 1


def test_memoized_function_is_run_on_each_path():
    compute_maximum = lru_cache(max)
    assert check_function(lambda x, y: compute_maximum(x, y) * compute_maximum(x, y)) == 2


@pytest.mark.parametrize("function", [range, int, float, lambda x: x / 2, lambda x: x & 5])
def test_unsupported_operation_raises(function):
    with pytest.raises(TypeError):
        explore_paths(lambda path: function(path.read_binding(0)), select_operand)


def test_path_count_is_limited(monkeypatch):
    monkeypatch.setattr(integers, "MAX_PATH_COUNT", 100)
    with pytest.raises(RuntimeError, match="more than 100 paths"):
        explore_paths(lambda path: sum(path.read_binding(i) > 0 for i in range(7)), select_operand)
