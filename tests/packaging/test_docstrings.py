"""The docstring of each public name: its structure, its examples and its density."""

import dataclasses
import doctest
import enum
import inspect
import math
import re
from functools import cached_property
from importlib import import_module

import numpy as np
import pytest
from helpers.reference_cdfs import create_reference_distribution
from helpers.subprocesses import run_python
from scipy import integrate, special, stats

import isorand
from isorand import debug
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.operations.error_messages import format_constraint
from isorand._core.runtime import tiering

MODULE_NAMES = [
    "",
    ".curand",
    ".dask",
    ".debug",
    ".jax",
    ".qmc",
    ".torch",
    ".torch.init",
]
# Users do not construct these, so their parameters are not documented.
INDIRECTLY_CREATED = ["isorand.DeviceArray", "isorand.Sampler", "isorand.qmc.QMCEngine"]
# numpydoc's checks of the sections and their order, the summary, the parameters and the result.
CHECKS = {"GL03", "GL06", "GL07", "GL08", "SS01", "SS03", "SS06", "RT01", "RT03", "EX01"}
PARAMETER_CHECKS = {"PR01", "PR02", "PR03", "PR07", "PR09", "PR10"}
ELEMENTWISE_METHODS = [x for x in DISTRIBUTIONS if hasattr(isorand.Generator, x)]
FORMULA_NAMES = {
    **{x: getattr(np, x) for x in ("cos", "cosh", "exp", "log", "pi", "prod", "sqrt")},
    **{x: getattr(special, x) for x in ("beta", "comb", "factorial", "gamma", "iv", "ndtr")},
    **{"zeta": special.zeta, "inv": np.linalg.inv, "det": np.linalg.det},
}


def find_members(owner):
    """Yield the public methods and properties that isorand defines for a class."""
    # The other members of a sampler are for the dispatcher.
    for name in ["name"] if owner is isorand.Sampler else dir(owner):
        member = inspect.getattr_static(owner, name)
        function = member.func if isinstance(member, cached_property) else member
        function = getattr(function, "fget", function)
        is_own = inspect.isfunction(function) and function.__module__.startswith("isorand")
        if is_own and not name.startswith("_"):
            yield name, member


def find_public_objects():
    """Return each public function, class, method and property once, by qualified name."""
    exports = {"isorand.plan": ["Info"], "isorand.bit_generator": ["BitGenerator", "SeedSequence"]}
    exports |= {f"isorand{x}": import_module(f"isorand{x}").__all__ for x in MODULE_NAMES}
    names = {}
    for module_name, exported_names in exports.items():
        for name in exported_names:
            value = getattr(import_module(module_name), name)
            if callable(value):
                names.setdefault(value, f"{module_name}.{name}")
            for member_name, member in find_members(value) if inspect.isclass(value) else ():
                names.setdefault(member, f"{module_name}.{name}.{member_name}")
    return {name: value for value, name in names.items()}


PUBLIC_OBJECTS = find_public_objects()


def get_field_names(value):
    """Return the fields of a named tuple or a data class, and otherwise None."""
    if dataclasses.is_dataclass(value):
        return [x.name for x in dataclasses.fields(value)]
    return list(value._fields) if hasattr(value, "_fields") else None


def select_checks(name, value):
    is_exception = inspect.isclass(value) and issubclass(value, Exception)
    if isinstance(value, property | cached_property) or is_exception or get_field_names(value):
        return {"GL08", "SS01", "SS03", "SS06"}
    is_constructed = not isinstance(value, enum.EnumType) and name not in INDIRECTLY_CREATED
    return CHECKS | PARAMETER_CHECKS if is_constructed else CHECKS


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_numpydoc_structure(name):
    numpydoc = pytest.importorskip("numpydoc.validate")
    value = PUBLIC_OBJECTS[name]
    checks = select_checks(name, value)
    assert value.__doc__
    assert [x for x in numpydoc.validate(name)["errors"] if x[0] in checks] == []
    if field_names := get_field_names(value):
        attributes = numpydoc.get_doc_object(value)["Attributes"]
        assert [x.name for x in attributes if x.desc] == field_names


def collect_examples():
    for name, value in PUBLIC_OBJECTS.items():
        if ">>>" in (docstring := value.__doc__ or ""):
            marks = [pytest.mark.gpu] if 'device="cuda"' in docstring else []
            yield pytest.param(name, marks=marks)


@pytest.fixture
def unoptimized_tier(monkeypatch):
    """It compiles several times faster, and gives the same values."""
    monkeypatch.setattr(tiering, "get_tier", lambda: "unoptimized")
    debug.clear_plan_cache()
    yield
    debug.clear_plan_cache()


@pytest.mark.parametrize("name", list(collect_examples()))
def test_examples(name, unoptimized_tier):
    docstring, namespace = PUBLIC_OBJECTS[name].__doc__, {"isorand": isorand, "np": np}
    examples = doctest.DocTestParser().get_doctest(docstring, namespace, name, None, 0)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(examples, out=report.append)
    assert result.attempted and not result.failed, "".join(report)


@pytest.mark.parametrize("name", ELEMENTWISE_METHODS)
def test_constraints_are_listed(name):
    docstring = getattr(isorand.Generator, name).__doc__
    listed = re.findall(r"^    - (.*)", docstring, re.MULTILINE)
    assert listed == [format_constraint(x) for x in DISTRIBUTIONS[name].constraints]


def parse_density(name):
    """Return the docstring's formula as a function, and its first example's parameters."""
    method = getattr(isorand.Generator, name)
    variable, formula = re.search(r"p[dm]f\((.)\) = (.*?)\n\n", method.__doc__, re.DOTALL).groups()
    arguments = re.search(rf">>> rng\.{name}(\(.*\))", method.__doc__)[1]
    bound = eval(f"bind{arguments}", {"bind": lambda *x, **y: (x, y)})
    call = inspect.signature(method).bind(None, *bound[0], **bound[1])
    call.apply_defaults()
    parameters = {k: np.array(x) if isinstance(x, list) else x for k, x in call.arguments.items()}
    return lambda x: eval(formula, FORMULA_NAMES | parameters | {variable: x}), parameters


@pytest.mark.parametrize("name", sorted(set(ELEMENTWISE_METHODS) - {"bits", "noncentral_f"}))
def test_density_matches_reference(name):
    density, parameters = parse_density(name)
    values = [parameters[x] for x in DISTRIBUTIONS[name].parameters]
    scipy_class = {"bernoulli": stats.bernoulli, "integers": stats.randint}.get(name)
    cdf = (
        scipy_class(*values) if scipy_class else create_reference_distribution(name, *values)
    ).cdf
    points = {"bernoulli": [0, 1], "random": [0.1], "power": [0.3], "beta": [0.1, 0.6]}
    if DISTRIBUTIONS[name].default_dtype:
        for k in points.get(name, [1, 2, 5]):
            expected = np.diff(cdf(np.array([k - 1.0, k])))[0]
            assert density(k) == pytest.approx(expected, rel=1e-9) and expected > 0
    else:
        for x in points.get(name, [0.1, 0.7] if name == "uniform" else [0.1, 1.6]):
            expected = np.diff(cdf(np.array([x, x + 0.25])))[0]
            assert integrate.quad(density, x, x + 0.25)[0] == pytest.approx(expected, rel=1e-6)
            assert expected > 0


@pytest.mark.parametrize(
    ("name", "point", "compute_reference"),
    [
        ("dirichlet", [0.1, 0.3, 0.6], lambda x, alpha, **_: stats.dirichlet.pdf(x, alpha)),
        ("multinomial", [25, 30, 45], lambda k, n, pvals, **_: stats.multinomial.pmf(k, n, pvals)),
        (
            "multivariate_hypergeometric",
            [15, 25, 40],
            lambda k, colors, nsample, **_: stats.multivariate_hypergeom.pmf(k, colors, nsample),
        ),
        (
            "multivariate_normal",
            [1, 9],
            lambda x, mean, cov, **_: stats.multivariate_normal.pdf(x, mean, cov),
        ),
    ],
)
def test_multivariate_density_matches_scipy(name, point, compute_reference):
    density, parameters = parse_density(name)
    assert math.isclose(density(np.array(point)), compute_reference(point, **parameters))


def test_import_without_docstrings():
    code = "import isorand.curand, isorand.dask, isorand.qmc; print(isorand.Plan.__doc__)"
    assert run_python(code, PYTHONOPTIMIZE=2) == "None"
