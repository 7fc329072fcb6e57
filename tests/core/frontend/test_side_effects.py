"""A loop's body runs only during tracing, so it must not change what lies outside its state."""

import functools
import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.user_samplers import trace_program

import isorand

SOURCE = """
COUNT = 0
class Model:
    def __init__(self): self.time = 0.0
    def advance_time(self): self.time += 0.5
    @functools.cached_property
    def rate(self): return 2.0
def increment_count():
    global COUNT
    COUNT += 1
def function(rng):
    previous, items, counts, array, model = rng.normal(), [0], {{}}, np.zeros(2), Model()
    iterator, options = iter([1, 2, 3]), SimpleNamespace(items=[])
    def run_body(*_):
        nonlocal previous
        {statement}
        return 0.0, rng.random() < 0.5
    return isorand.{loop}
"""
LOOPS = [
    "run_loop(3, run_body, (0.0, True))",
    "run_while_loop(lambda state: state[1], run_body, (0.0, True))",
    "sample_until_accepted(functools.partial(run_body, 0))",
]


def trace_statement(statement, loop):
    namespace = {"__name__": __name__, "np": np, "functools": functools, "isorand": isorand}
    namespace["SimpleNamespace"] = SimpleNamespace
    exec(SOURCE.format(statement=statement, loop=loop), namespace)
    return trace_program(namespace["function"])


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("previous = previous / 2 + rng.normal()", "previous"),
        ("increment_count()", "COUNT"),
        ("items[0] += 1", "items[0]"),
        ("options.items.append(1)", "options.items"),
        ("counts['key'] = counts.get('key', 0) + 1", "counts"),
        ("array[1] += 1", "array"),
        ("model.advance_time()", "model.time"),
        ("next(iterator)", "iterator"),
    ],
)
def test_outer_change_is_rejected(statement, name, loop):
    with pytest.raises(TypeError, match=re.escape(f"changes {name}, but")):
        trace_statement(statement, loop)


def test_reads_and_local_changes_are_accepted():
    statement = "[previous, items[0], array.sum(), model.rate].append(Model().advance_time())"
    assert trace_statement(statement, LOOPS[0]).has_loops
