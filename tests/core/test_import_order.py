"""The source's structure: layer order, import cycles, private modules and exception handlers.

Imports are read from the syntax tree, so those in functions and `TYPE_CHECKING` blocks count too,
as do calls of `import_module` with a string literal or an f-string.
"""

import ast
import fnmatch
import graphlib
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[2] / "src"
# A module may import from its own layer and from earlier ones. The modules outside `_core` that
# are not listed here form the last layer.
LAYERS = [
    ["errors", "typing"],
    ["_core.symbolic"],
    [
        "_core.dynamo",
        "_core.files",
        "_core.platform",
        "_core.recomputation",
        "_core.serialization",
        "_core.tables",
        "_core.validation",
    ],
    ["_core.dsl"],
    ["_core.dtypes"],
    ["_core.math"],
    ["_core.engines"],
    ["_core.distributions"],
    ["_core.derivatives"],
    ["_core.kernels", "_core.programs"],
    ["_core.backends"],
    ["_core.arrays"],
    ["_core.runtime"],
    ["_core.operations"],
    ["_core.frontend"],
    ["_core.dispatch"],
    ["_core.integrations"],
]
PUBLIC_MODULES = {
    "isorand",
    "isorand.bit_generator",
    "isorand.cli",
    "isorand.curand",
    "isorand.curand.generator",
    "isorand.curand.kinds",
    "isorand.dask",
    "isorand.dask.generator",
    "isorand.debug",
    "isorand.errors",
    "isorand.generator",
    "isorand.jax",
    "isorand.numba_cuda",
    "isorand.plan",
    "isorand.qmc",
    "isorand.qmc.engine",
    "isorand.qmc.halton",
    "isorand.qmc.latin_hypercube",
    "isorand.qmc.sobol",
    "isorand.torch",
    "isorand.torch.init",
    "isorand.torch.layers",
    "isorand.triton",
    "isorand.typing",
}


def get_module_name(path):
    parts = path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


SYNTAX_TREES = {
    get_module_name(path): ast.parse(path.read_text())
    for path in sorted((SOURCE_DIRECTORY / "isorand").rglob("*.py"))
}


def format_glob_pattern(node):
    """Return a pattern that matches a string literal or f-string. It is empty for other nodes."""
    if isinstance(node, ast.JoinedStr):
        return "".join(format_glob_pattern(part) or "*" for part in node.values)
    return node.value if isinstance(node, ast.Constant) else ""


def find_imports(statements):
    """Return the names of the package's modules that `statements` import, at any depth."""
    names = set()
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"imports must be absolute; got {ast.unparse(node)}"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                names.add(submodule if submodule in SYNTAX_TREES else node.module)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names.update(fnmatch.filter(SYNTAX_TREES, format_glob_pattern(node.args[0])))
    return {name for name in names if name.partition(".")[0] == "isorand"}


def get_layer_index(module):
    if module == "isorand._core":
        return 0
    for index, layer in enumerate(LAYERS):
        if any(f"{module}.".startswith(f"isorand.{name}.") for name in layer):
            return index
    assert not module.startswith("isorand._core."), f"add {module} to LAYERS"
    return len(LAYERS)


def is_blanket_type(node):
    if isinstance(node, ast.Tuple):
        return any(map(is_blanket_type, node.elts))
    return node is None or ast.unparse(node) in ("Exception", "BaseException")


def is_swallowing_errors(node):
    """Return whether `node` catches every exception and can continue without raising."""
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith("suppress") and any(map(is_blanket_type, node.args))
    if not isinstance(node, ast.ExceptHandler) or not is_blanket_type(node.type):
        return False
    has_early_exit = any(isinstance(x, ast.Return | ast.Continue) for x in ast.walk(node))
    return has_early_exit or not isinstance(node.body[-1], ast.Raise)


@pytest.fixture(scope="module")
def import_graph():
    return {module: find_imports(tree.body) for module, tree in SYNTAX_TREES.items()}


def test_imports_follow_layer_order(import_graph):
    violations = [
        f"{module} imports {dependency}"
        for module, dependencies in import_graph.items()
        for dependency in sorted(dependencies)
        if get_layer_index(dependency) > get_layer_index(module)
    ]
    assert violations == []


def test_imports_have_no_cycle(import_graph):
    # `Trace` and `Value` are mutually recursive types, so this module's annotations are exempt.
    module = "isorand._core.dsl.trace"
    statements = SYNTAX_TREES[module].body
    executed = [x for x in statements if not ast.unparse(x).startswith("if TYPE_CHECKING:")]
    graph = import_graph | {module: find_imports(executed)}
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the cycle


def test_unlisted_modules_are_private():
    assert {module for module in SYNTAX_TREES if "._" not in module} == PUBLIC_MODULES


def test_blanket_handlers_reraise():
    handlers = [
        f"{module}: {ast.unparse(node)}"
        for module, tree in SYNTAX_TREES.items()
        for node in ast.walk(tree)
        if is_swallowing_errors(node)
    ]
    # A pool thread passes its exception to the calling thread, which raises it.
    forwarding_handler = "except BaseException as error:\n    errors.append(error)"
    assert handlers == [f"isorand._core.backends.cpu.thread_pool: {forwarding_handler}"]
