"""A sampler is traced again after any change to what it reads, and otherwise never."""

import dataclasses
import functools
import os
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from helpers.dispatch_paths import expect_native_hits
from helpers.user_samplers import trace_program
from scipy import stats

import isorand
from isorand._core.frontend.dependencies import create_guard, is_guard_valid

NAMESPACE_SOURCE = """
import collections, operator, random
NUMBER, ITEMS, ARRAY, MAPPING = 1.0, [[1.0]], np.ones(2), {"key": 1.0}
def helper(): return NUMBER
def outer_helper(): return helper()
def scaled(factor=1.0, *, divisor=1.0): return factor / divisor
def create_closure():
    value = 1.0
    return lambda: value
closure = create_closure()
bound = functools.partial(operator.getitem, ARRAY, 0)
inner = isorand.define_sampler(lambda rng: NUMBER)
module.number = inner.number = 1.0
options = SimpleNamespace(number=1.0)
class Base:
    number = 1.0
    def get_number(self): return self.number
    def __call__(self): return self.get_number()
    @property
    def doubled(self): return 2 * self.number
class Model(Base): pass
model = Model()
@dataclasses.dataclass(slots=True)
class Slotted:
    number: float = 1.0
slotted = Slotted()
def get_keyword(rng, *, value=1.0): return value
class Getter:
    def __call__(self, rng, value=1.0): return value
wrapped = collections.UserDict(key=1.0)
"""


def create_namespace(expression):
    namespace = {"__name__": __name__, "module": ModuleType("settings"), "np": np, "os": os}
    namespace |= {"functools": functools, "dataclasses": dataclasses, "isorand": isorand}
    namespace |= {"SimpleNamespace": SimpleNamespace}
    source = f"{NAMESPACE_SOURCE}def function(rng): return {expression}"
    exec(source, namespace)
    return namespace


@pytest.mark.parametrize(
    ("expression", "mutation"),
    [
        ("1.0", "function.__code__ = (lambda rng: 2.0).__code__"),
        ("NUMBER", "NUMBER = 2.0"),
        ("(lambda: NUMBER)()", "NUMBER = 2.0"),
        ("outer_helper()", "NUMBER = 2.0"),
        ("outer_helper()", "helper = lambda: 2.0"),
        ("outer_helper()", "helper.__code__ = (lambda: 2.0).__code__"),
        ("abs(1.0)", "abs = lambda x: 2.0"),
        ("scaled()", "scaled.__defaults__ = (2.0,)"),
        ("scaled()", "scaled.__kwdefaults__['divisor'] = 2.0"),
        ("closure()", "closure.__closure__[0].cell_contents = 2.0"),
        ("inner(rng)", "NUMBER = 2.0"),
        ("inner.number", "inner.number = 2.0"),
        ("ITEMS[0][0]", "ITEMS[0][0] = 2.0"),
        ("sum(ITEMS[0])", "ITEMS[0].append(1.0)"),
        ("MAPPING.get('other', 1.0)", "MAPPING['other'] = 2.0"),
        ("ARRAY.sum()", "ARRAY[1] = 2.0"),
        ("bound()", "ARRAY[0] = 2.0"),
        ("module.number", "module.number = 2.0"),
        ("options.number", "options.number = 2.0"),
        ("slotted.number", "slotted.number = 2.0"),
        ("model()", "model.number = 2.0"),
        ("model()", "Model.number = 2.0"),
        ("model()", "Base.get_number = lambda self: 2.0"),
        ("model()", "model.__dict__ = {'number': 2.0}"),
        ("model.doubled", "Base.number = 2.0"),
        ("Model().get_number()", "Base.number = 2.0"),
    ],
)
def test_mutation_invalidates_guard(expression, mutation):
    namespace = create_namespace(expression)
    sampler, guard = (f(namespace["function"]) for f in (isorand.define_sampler, create_guard))
    original = trace_program(sampler)
    assert is_guard_valid(guard)
    exec(mutation, namespace)
    assert not is_guard_valid(guard)
    assert original != trace_program(sampler) == trace_program(namespace["function"])


@pytest.mark.parametrize(
    "expression",
    [
        "float(os.environ['SAMPLER_NUMBER'])",
        "globals()['NUMBER']",
        "getattr(options, 'number')",
        "wrapped['key']",
    ],
)
def test_opaque_state_is_read_by_each_call(expression, monkeypatch):
    monkeypatch.setenv("SAMPLER_NUMBER", "1")
    namespace = create_namespace(expression)
    sampler = isorand.define_sampler(namespace["function"])
    assert isorand.default_rng().draw_samples(sampler) == 1
    monkeypatch.setenv("SAMPLER_NUMBER", "2")
    namespace["NUMBER"] = namespace["options"].number = namespace["wrapped"]["key"] = 2.0
    assert isorand.default_rng().draw_samples(sampler) == 2


@pytest.mark.parametrize("name", ["outer_rng", "np.random.random", "random.random"])
def test_outer_generator_is_rejected(name):
    namespace = create_namespace(f"{name}{'.random' * name.isidentifier()}()")
    namespace["outer_rng"] = isorand.default_rng()
    with pytest.raises(TypeError, match=f"uses {name}, which would give every sample the same"):
        trace_program(namespace["function"])


@pytest.mark.parametrize(
    "expression", ["options.rng.random()", "np.random.default_rng().random()", "stats.norm.rvs()"]
)
def test_indirect_outer_generator_is_rejected(expression):
    namespace = create_namespace(expression)
    namespace["options"].rng, namespace["stats"] = np.random.default_rng(0), stats
    with pytest.raises(TypeError, match="would give every sample the same number"):
        trace_program(namespace["function"])


def test_unread_state_leaves_guard_valid():
    namespace = create_namespace("model() + module.number + np.exp(NUMBER)")
    guard = create_guard(namespace["function"])
    exec("ARRAY[0] = model.other = module.other = MAPPING = 2.0", namespace)
    assert is_guard_valid(guard)


def test_native_calls_and_plans_follow_changes(device):
    namespace = create_namespace("ARRAY[0] * NUMBER")
    sampler, rng = isorand.define_sampler(namespace["function"]), device.create_rng()
    plan = isorand.Plan(sampler, size=2, dtype="float64", seed=0, device=device.name)
    out = device.xp.empty(2)
    for mutation, expected in [("", 1), ("ARRAY[0] = 2", 2), ("NUMBER = 0.5", 1)]:
        exec(mutation, namespace)
        for _ in range(2):
            assert rng.draw_samples(sampler, size=2).tolist() == plan.run(out).tolist()
            assert out.tolist() == [expected] * 2
        with expect_native_hits():
            rng.draw_samples(sampler, size=2), plan.run(out)
    namespace["function"].__code__ = (lambda rng: (1.0, 2.0)).__code__
    with pytest.raises(isorand.InvalidProblemError, match="make a new plan"):
        plan.run(out)


def test_replaced_signature_and_defaults():
    def return_first(rng, first=1.0):
        return first

    sampler, rng = isorand.define_sampler(return_first), isorand.default_rng()
    assert [rng.draw_samples(sampler), rng.draw_samples(sampler, 3.0)] == [1, 3]
    return_first.__defaults__ = (2.0,)
    assert rng.draw_samples(sampler) == 2
    return_first.__code__ = (lambda rng, first, second: first + second).__code__
    assert [rng.draw_samples(sampler, 3.0), rng.draw_samples(sampler, 3.0, 4.0)] == [5, 7]


@pytest.mark.parametrize(
    ("function", "mutation"),
    [
        ("get_keyword", "get_keyword.__kwdefaults__['value'] = 2.0"),
        ("functools.partial(get_keyword, value=1.0)", "target.keywords['value'] = 2.0"),
        ("Getter().__call__", "Getter.__call__.__defaults__ = (2.0,)"),
        ("Getter()", "Getter.__call__ = lambda self, rng, value=2.0: value"),
    ],
)
def test_changed_default_of_any_callable(function, mutation):
    namespace = create_namespace("0")
    target = namespace["target"] = eval(function, namespace)
    sampler, rng = isorand.define_sampler(target), isorand.default_rng()
    assert [rng.draw_samples(sampler) for _ in range(2)] == [1, 1]
    exec(mutation, namespace)
    assert rng.draw_samples(sampler) == 2
