"""Only `isorand._core.platform` depends on the operating system."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[3] / "src/isorand"
PLATFORM_DIRECTORY = PACKAGE_DIRECTORY / "_core/platform"
# In these modules, only the listed names behave alike on every system.
PORTABLE_NAMES = {
    "os": (
        "PathLike W_OK access environ fspath fsync path scandir sep stat_result unlink urandom "
        "utime walk cpu_count getpid"
    ),
    "signal": "SIGINT SIG_DFL getsignal signal",
    "shlex": "",
}
SYSTEM_NAME_PATTERN = re.compile(
    r"(_winapi|fcntl|grp|mmap|msvcrt|multiprocessing|platform|pty|pwd|resource|termios|winreg)\b.*"
    r"|sys\.(platform|abiflags|getwindowsversion|[gs]etdlopenflags)"
    r"|ctypes\.(c_u?long|c_longdouble|c_wchar|util|wintypes|\w*DLL|\w*dll)"
    r"|numpy\.(u?long|float128)"
    r"|concurrent\.futures\.ProcessPoolExecutor"
)
SYSTEM_STRING_PATTERN = re.compile(
    r"/(dev|proc|sys|tmp)(/.*)?|~/.*|XDG_\w+|[\w{}-]*\.(so(\.\d+)*|dylib|dll)"
    r"|pthread_\w+|sched_\w+|dl(open|sym)|getauxval"
    r"|-Wl,.*|-shared|-pthread|-l(m|dl)|\w+-(\w+-)?(linux|apple|windows)\b.*"
)
SYSTEM_ATTRIBUTES = {"_at_fork_reinit", "st_gid", "st_uid"}


def list_imported_names(tree):
    """Yield each name that an import binds, and its qualified name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((x.asname or x.name, f"{node.module}.{x.name}") for x in node.names)


def is_system_name(qualified_name):
    module, _, name = qualified_name.partition(".")
    if name and module in PORTABLE_NAMES:
        return name not in PORTABLE_NAMES[module].split()
    return bool(SYSTEM_NAME_PATTERN.fullmatch(qualified_name))


def uses_locale_encoding(call):
    encoding_index = {"read_text": 0, "write_text": 1}.get(getattr(call.func, "attr", None))
    has_keyword = any(keyword.arg == "encoding" for keyword in call.keywords)
    return encoding_index is not None and len(call.args) <= encoding_index and not has_keyword


def find_system_dependencies(source_text):
    tree = ast.parse(source_text)
    imports = dict(list_imported_names(tree))
    found = [name for name in imports.values() if is_system_name(name)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            module = imports.get(getattr(node.value, "id", None))
            is_dependent = module and is_system_name(f"{module}.{node.attr}")
            is_dependent = is_dependent or node.attr in SYSTEM_ATTRIBUTES
        elif isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            text = node.value if isinstance(node.value, str) else node.value.decode("latin-1")
            is_dependent = SYSTEM_STRING_PATTERN.fullmatch(text)
        else:
            is_dependent = isinstance(node, ast.Call) and uses_locale_encoding(node)
        if is_dependent:
            found.append(ast.unparse(node))
    return found


def test_other_modules_are_independent_of_system():
    paths = [x for x in PACKAGE_DIRECTORY.rglob("*.py") if PLATFORM_DIRECTORY not in x.parents]
    assert len(paths) > 100
    found = {str(path): find_system_dependencies(path.read_text("utf-8")) for path in paths}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source_text",
    [
        "import fcntl",
        "import sys; sys.platform",
        "from os import register_at_fork",
        "import os as system; system.sched_getaffinity(0)",
        "import signal; signal.SIGHUP",
        "from ctypes import c_long",
        "import ctypes; ctypes.PyDLL(name)",
        "status.st_uid",
        "load(b'libcuda.so.1')",
        "call_function('sched_yield')",
        "flags = ['-Wl,-soname,x']",
        "path.write_text(text)",
    ],
)
def test_system_dependency_is_found(source_text):
    assert len(find_system_dependencies(source_text)) == 1


@pytest.mark.parametrize("module_name", ["posix", "windows"])
def test_interface_completeness(module_name):
    interface_text = (PLATFORM_DIRECTORY / "__init__.py").read_text("utf-8")
    source_text = (PLATFORM_DIRECTORY / f"{module_name}.py").read_text("utf-8")
    expected = set(re.findall(r"\b_system\.(\w+)", interface_text))
    assert expected and expected <= set(re.findall(r"^\s*(?:def )?(\w+)", source_text, re.M))
