"""A subcommand for each sampling method, with an option for each of its parameters."""

import argparse
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from isorand._core.distributions.base import Distribution
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.operations.error_messages import format_constraint
from isorand._core.operations.registry import get_core_ndims, get_shardable_signatures
from isorand.cli import _parsing
from isorand.generator import Generator

_COMMON_PARAMETERS = ("self", "size", "dtype", "out", "shard", "cuda_stream", "check")
# `add_argument` options by annotation; other parameters use `_OPTIONS_BY_NDIM`.
_OPTIONS_BY_ANNOTATION: dict[Any, dict[str, Any]] = {
    bool: {"action": "store_true"},
    str: {"type": str.lower, "metavar": "NAME"},
}
_OPTIONS_BY_NDIM: list[dict[str, Any]] = [
    {"type": _parsing.parse_number, "metavar": "X"},
    {"type": _parsing.parse_vectors, "metavar": "X,Y,..."},
    {"type": _parsing.parse_matrices, "metavar": "'X,Y;Z,W'"},
]
# These have no effect on the command, or select a draw that cannot be chunked.
_OMITTED_PARAMETERS = ("method", "check_valid", "replace", "axis", "shuffle")
_HELP_NOTES = {
    "weights": "or give logits",
    "cov": "or give factor",
    "factor": "a matrix L with a row for each entry of mean; the covariance is L L'",
    "logits": "logs of weights",
    "top_k": "keep the k largest",
    "top_p": "keep the largest, up to this fraction of the total weight",
    "min_p": "keep those with at least this fraction of the largest weight",
    "endpoint": "include high",
    "method": "zig, or inv to invert the CDF",
}


def _select_parameters(name: str, signature: inspect.Signature) -> list[inspect.Parameter]:
    selected = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.name not in _COMMON_PARAMETERS
    ]
    if get_core_ndims(name):
        selected = [
            parameter for parameter in selected if parameter.name not in _OMITTED_PARAMETERS
        ]
    if name == "integers":  # as options, `low` defaults to 0 and `high` is required
        selected[:2] = (
            selected[0].replace(default=0),
            selected[1].replace(default=inspect.Parameter.empty),
        )
    return selected


def _format_help(parameter: inspect.Parameter, distribution: Distribution | None) -> str:
    constraints = distribution.constraints if distribution else ()
    notes = [
        format_constraint(constraint)
        for constraint in constraints
        if tuple(constraint.parameter_names) == (parameter.name,)
    ]
    notes += [_HELP_NOTES[parameter.name]] if parameter.name in _HELP_NOTES else []
    if parameter.default is parameter.empty:
        notes.append("required")
    elif parameter.annotation is not bool and parameter.default is not None:
        notes.append(f"default {parameter.default}")
    joint_constraints = [
        constraint for constraint in constraints if len(constraint.parameter_names) > 1
    ]
    notes += [
        format_constraint(constraint)
        for constraint in joint_constraints
        if constraint.parameter_names[-1] == parameter.name
    ]
    return "; ".join(notes)


def get_batch_shape(method_name: str, parameters: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the length of the longest batch of vectors or matrices, or () if there is none."""
    lengths = []
    for name, core_ndim in get_core_ndims(method_name).items():
        item = parameters.get(name)
        for _ in range(core_ndim):
            item = item and item[0]
        if isinstance(item, list):
            lengths.append(len(parameters[name]))
    return (max(lengths),) if lengths else ()


def add_subcommands(
    parser: argparse.ArgumentParser,
) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    """Yield each method's name and parser, which sets `distribution` and `parameter_names`."""
    subparsers = parser.add_subparsers(required=True, metavar="DISTRIBUTION")
    for name, signature in get_shardable_signatures(Generator).items():
        summary = (inspect.getdoc(getattr(Generator, name)) or name).splitlines()[0]
        aliases = [name.replace("_", "-")] if "_" in name else []
        command = subparsers.add_parser(name, aliases=aliases, help=summary, description=summary)
        command._negative_number_matcher = _parsing.NEGATIVE_NUMBER_PATTERN
        parameters, group = (
            _select_parameters(name, signature),
            command.add_argument_group("parameters"),
        )
        command.set_defaults(
            distribution=name, parameter_names=[parameter.name for parameter in parameters]
        )
        for parameter in parameters:
            ndim = get_core_ndims(name).get(parameter.name, 0)
            group.add_argument(
                *dict.fromkeys((f"--{parameter.name}", f"--{parameter.name.replace('_', '-')}")),
                required=parameter.default is parameter.empty,
                default=parameter.default,
                help=_format_help(parameter, DISTRIBUTIONS.get(name)),
                **_OPTIONS_BY_ANNOTATION.get(parameter.annotation, _OPTIONS_BY_NDIM[ndim]),
            )
        yield name, command
