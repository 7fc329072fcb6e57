"""Installation from a wheel and from a Git URL, tested outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build_wheel(source_directory):
    run_command(
        sys.executable,
        "-m",
        "build",
        "--outdir",
        source_directory.parent / "dist",
        source_directory,
    )
    return next(source_directory.parent.glob("dist/*.whl"))


def create_git_url(source_directory):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run_command("git", *command, cwd=source_directory)
    return f"git+{source_directory.as_uri()}"


@pytest.mark.network
@pytest.mark.parametrize("create_requirement", [build_wheel, create_git_url])
def test_installed_package_runs_readme_examples(project_root, tmp_path, create_requirement):
    ignore_patterns = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
    source_directory = shutil.copytree(project_root, tmp_path / "source", ignore=ignore_patterns)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run_command(sys.executable, "-m", "venv", tmp_path / "env")
    paths = sysconfig.get_paths("venv", dict.fromkeys(["base", "platbase"], tmp_path / "env"))
    site_directory = Path(paths["purelib"])

    def run_installed(name, *arguments):
        return run_command(Path(paths["scripts"], name), *arguments, env=environment, cwd=tmp_path)

    run_installed("pip", "install", "--no-compile", create_requirement(source_directory))
    shutil.rmtree(source_directory)
    assert (site_directory / "isorand/py.typed").exists()
    arguments = "sample", "normal", "--size", "1e6", "--seed", "42", "--dtype", "float32"
    assert "samples/s" in run_installed("isorand", *arguments)

    readme_text = (project_root / "README.md").read_text("utf-8").replace('"cuda"', '"cpu"')
    examples = re.findall(r"```python\n(.*?)```", readme_text, re.DOTALL)
    run_installed("python", "-c", examples[0])  # needs only the required dependencies
    # The later examples import PyTorch from the tests' environment, which is searched last.
    (site_directory / "tests.pth").write_text(sysconfig.get_path("purelib"))
    output = run_installed("python", "-c", "\n".join([*examples, "print(isorand.__file__)"]))
    assert Path(output.splitlines()[-1]).is_relative_to(site_directory)
