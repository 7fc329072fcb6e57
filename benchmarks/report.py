"""What the benchmarks share: their command line and their Markdown."""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from pathlib import Path

import torch

from isorand._core.backends.cpu.host import get_host_cpu


def line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def header(*cells: str) -> Iterator[str]:
    yield line(*cells)
    yield line("---", *["--:"] * (len(cells) - 1))


def title(script: str, device: str, modules: Iterable[str], *others: str) -> Iterator[str]:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    host = get_host_cpu()
    cpu = f"{''.join(processor)} ({host.cpu}, {host.vector_bits}-bit vectors), one thread"
    peers = [
        f"{name} {getattr(import_module(name), '__version__', '')}".strip() for name in modules
    ]
    yield f"# {torch.cuda.get_device_name() if device == 'cuda' else cpu}\n"
    level = f"ISORAND_CPU={os.environ['ISORAND_CPU']} " if "ISORAND_CPU" in os.environ else ""
    command = f"{level}python benchmarks/{script}.py {device}"
    yield f"Written by `{command}`, beside {', '.join([*others, *peers])}."


def main(report: Callable[[str, str | None], Iterator[str]], description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--only", metavar="PATTERN", help="just the large draws that match")
    parser.add_argument("--write", type=Path, metavar="FILE")
    options = parser.parse_args()
    torch.set_num_threads(1)
    lines = []
    for text in report(options.device, options.only):
        print(text, flush=True)
        lines.append(text)
    if options.write:
        options.write.write_text("\n".join(lines) + "\n")
