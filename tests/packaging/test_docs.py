"""The current and released manuals' examples, commands and links."""

import re
import tomllib
from pathlib import Path

import pytest
from helpers.subprocesses import run_python

from isorand.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# Each release's examples are stored, since a checkout may lack the Git history.
RELEASES = {
    path.stem: tomllib.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("released_examples").glob("*.toml"))
}


def collect_examples():
    """Return a parameter for each distinct program of the current and the released manuals."""
    examples = {}
    for page in PAGES:
        if blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            code = "\n".join(blocks)
            examples[code] = pytest.param(code, id=page.name)
    for version, release in RELEASES.items():
        for name, code in release["examples"].items():
            examples.setdefault(code, pytest.param(code, id=f"{version}-{name}"))
    return list(examples.values())


@pytest.mark.parametrize("code", collect_examples())
def test_examples_run(device, code):
    code = re.sub(r'(?<!target=)"cuda"', repr(device.name), code)  # PTX needs no GPU
    if "dask" in code:
        pytest.importorskip("dask")
    if "numba" in code:
        pytest.importorskip("numba")
    if "jax" in code or "numba" in code:  # their threads would make later forks unsafe
        run_python(code)
    else:
        exec(code, {})


@pytest.mark.gpu
@pytest.mark.parametrize("version", RELEASES)
def test_released_gpu_examples_run(version):
    for code in RELEASES[version]["gpu_examples"].values():
        exec(code, {})


def test_commands_run(device, tmp_path, monkeypatch, capfdbinary):
    monkeypatch.chdir(tmp_path)
    lines = [
        line for page in PAGES for line in re.findall(r"^isorand ([^|\n]*)", page.read_text(), re.M)
    ]
    commands = [line.strip() for line in lines if line.startswith(("sample", "export", "info"))]
    assert len(commands) >= 5
    commands += [command for release in RELEASES.values() for command in release["commands"]]
    for command in dict.fromkeys(commands):
        assert main(re.sub("1e8|inf ", "1e3 ", command).replace("cuda", device.name).split()) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
