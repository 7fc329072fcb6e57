"""Running Python code in a new interpreter."""

import os
import subprocess
import sys


def run_python(code, *arguments, timeout=600, **environment):
    """Run `code` in a new interpreter, assert that it exits with 0, and return its stdout.

    `arguments` become `sys.argv[1:]`, and `environment` adds environment variables.
    """
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    process = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def run_in_subprocess(function, *arguments, **options):
    """Call the module-level `function` in a new interpreter and return its stdout.

    `function` receives `arguments` as strings. `options` are passed to `run_python`.
    """
    code = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]](*sys.argv[3:])"
    return run_python(code, function.__code__.co_filename, function.__name__, *arguments, **options)
