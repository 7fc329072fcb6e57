"""The scripts in tools/ refer to existing code and tests, and mutants.py counts only real kills."""

import re
import runpy
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[2]
MUTATION_TOOL = runpy.run_path(str(PROJECT_ROOT / "tools/mutants.py"))
MUTANTS = MUTATION_TOOL["MUTANTS"]


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_mutant_matches_source_and_names_existing_test(mutant):
    source_text = (PROJECT_ROOT / "src/isorand" / mutant.source_path).read_text()
    mutated_text = MUTATION_TOOL["apply_mutation"](mutant, source_text)
    assert mutated_text != source_text
    compile(mutated_text, mutant.source_path, "exec")
    test_path, function_name = mutant.test_id.split("::")
    assert f"\ndef {function_name}(" in (PROJECT_ROOT / "tests" / test_path).read_text()


@pytest.mark.parametrize("script_name", ["portability.sh", "sanitize.sh"])
def test_shell_script_names_existing_test_paths(script_name):
    paths = re.findall(r"\btests/[\w/.]+", (PROJECT_ROOT / "tools" / script_name).read_text())
    assert paths
    assert [path for path in paths if not (PROJECT_ROOT / path).exists()] == []


@pytest.fixture
def run_example_mutant(tmp_path, monkeypatch):
    """Return a function that mutates a one-line package, whose one test asserts VALUE > 0."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    source_path, test_path = tmp_path / "src/isorand/__init__.py", tmp_path / "tests/test_value.py"
    source_path.parent.mkdir(parents=True)
    test_path.parent.mkdir()
    test_path.write_text("import isorand\ndef test_sign(): assert isorand.VALUE > 0\n")

    def run_mutant(source_text, replacement, keyword_expression=""):
        source_path.write_text(source_text)
        selection = "test_value.py::test_sign", keyword_expression
        mutant = MUTATION_TOOL["Mutant"]("example", "__init__.py", "1", replacement, *selection)
        try:
            return MUTATION_TOOL["run_mutant"](mutant, tmp_path)
        finally:
            assert source_path.read_text() == source_text

    return run_mutant


def test_mutant_is_killed_only_if_its_test_fails(run_example_mutant):
    assert run_example_mutant("VALUE = 1", "0").startswith("test_sign: assert 0 > 0")
    assert run_example_mutant("VALUE = 1", "2") is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("VALUE = 2", "0"), "got 0 matches"),
        (("VALUE = 11", "0"), "got 2 matches"),
        (("VALUE = -1", "0"), "fails without the mutation"),
        (("VALUE = 1", "0", "unknown_keyword"), "exited with status 5"),
        (("VALUE = 1", "undefined_name"), "NameError"),
    ],
)
def test_invalid_mutant_raises(run_example_mutant, arguments, message):
    with pytest.raises(MUTATION_TOOL["MutationError"], match=message):
        run_example_mutant(*arguments)
