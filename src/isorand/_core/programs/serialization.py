"""A program and its source locations as JSON, which exported PyTorch and JAX programs store."""

import json
from typing import Any

from isorand._core.programs.program import Argument, Node, Program

_FORMAT_VERSION = 1


def encode_program(program: Program, locations: tuple[str, ...]) -> str:
    return json.dumps([_FORMAT_VERSION, program, locations], separators=(",", ":"))


def convert_lists(value: object) -> Any:
    return tuple(map(convert_lists, value)) if isinstance(value, list) else value


def decode_program(text: str) -> tuple[Program, tuple[str, ...]]:
    version, *content = convert_lists(json.loads(text))
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"the sampler's program has format {version}, but this isorand reads only "
            f"{_FORMAT_VERSION}; upgrade isorand"
        )
    (arguments, nodes, *fields), locations = content
    arguments, nodes = tuple(map(Argument._make, arguments)), tuple(map(Node._make, nodes))
    return Program(arguments, nodes, *fields), locations
