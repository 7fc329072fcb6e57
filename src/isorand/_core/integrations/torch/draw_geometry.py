"""The shapes, dtype and offset increment of a draw, from lengths that may be symbolic.

`Operation.infer_output` validates concrete shapes, which would specialize a graph on each length.
These functions validate nothing, and Dynamo can trace them; the operator validates when it runs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from isorand._core.distributions.registry import DISTRIBUTIONS

_FLOAT_METHODS = ("dirichlet", "multivariate_normal", "wishart")
# The parameter whose last axis is the length of one sample, and the number of axes of a sample.
_VECTOR_PARAMETERS = {
    "dirichlet": ("alpha", 1),
    "multinomial": ("pvals", 1),
    "multivariate_hypergeometric": ("colors", 1),
    "multivariate_normal": ("mean", 1),
    "wishart": ("scale", 2),
}
# A shard is three integers for each axis: start, length and step. A step of 0 removes the axis.
SHARD_FIELD_COUNT = 3


def get_default_dtype_name(name: str, float_dtype_name: str) -> str:
    if name not in DISTRIBUTIONS:
        return float_dtype_name if name in _FLOAT_METHODS else "int64"
    dtype = DISTRIBUTIONS[name].default_dtype
    return float_dtype_name if dtype is None else dtype.name


def get_core_shape(name: str, arguments: Mapping[str, Any]) -> list[Any]:
    """Return the shape of one sample, which follows `size` in the output's."""
    if name == "permutation":
        return [arguments["x"]]
    if name == "verify_draft_tokens":
        return [arguments["draft_tokens"].shape[-1] + 2]
    if name == "draw_tokens":
        return [2] if arguments["distinct_count"] is None else [arguments["distinct_count"], 2]
    if name not in _VECTOR_PARAMETERS:
        return []
    parameter_name, ndim = _VECTOR_PARAMETERS[name]
    return [arguments[parameter_name].shape[-1]] * ndim


def count_positions(name: str, arguments: Mapping[str, Any], size: Sequence[Any]) -> Any:
    """Return the offset increment. `size` excludes the axes of batched keys."""
    count, core_shape = 1, get_core_shape(name, arguments)
    if name == "multivariate_normal" and arguments["factor"] is not None:
        core_shape = [arguments["factor"].shape[-1]]
    if name == "verify_draft_tokens":  # the count takes no position
        core_shape = [core_shape[0] - 1]
    if name == "draw_tokens":  # nor does a log probability
        core_shape = core_shape[:-1]
    for length in (*size, *core_shape):
        count = count * length
    if name == "choice" and not arguments["replace"] and arguments["p"] is not None:
        return 0 if count == 0 else arguments["a"]
    return count


def get_shard_shape(size: Sequence[Any], shard: Sequence[Any] | None) -> list[Any]:
    if shard is None:
        return list(size)
    return [shard[i + 1] for i in range(0, len(shard), SHARD_FIELD_COUNT) if shard[i + 2] != 0]


def encode_shard(indices: Sequence[range | int]) -> list[int]:
    fields = [(x.start, len(x), x.step) if isinstance(x, range) else (x, 1, 0) for x in indices]
    return [field for axis in fields for field in axis]


def decode_shard(shard: Sequence[int] | None) -> tuple[slice | int, ...] | None:
    if shard is None:
        return None
    indices: list[slice | int] = []
    for i in range(0, len(shard), SHARD_FIELD_COUNT):
        start, length, step = shard[i : i + SHARD_FIELD_COUNT]
        stop = start + length * step
        index = slice(start, stop if stop >= 0 else None, step) if length else slice(0)
        indices.append(index if step else start)
    return tuple(indices)
