"""Output shapes: broadcasting `size`, `out` and parameters, and selecting a shard."""

from collections.abc import Mapping
from functools import lru_cache

from isorand._core.runtime.launch_plan import OutputSpec, Shape, Shard
from isorand._core.symbolic.integers import is_symbolic
from isorand._core.validation import validate_integer, validate_shape


def parse_shard(global_shape: Shape, index: object) -> Shard:
    """`index` is what NumPy's basic indexing takes, without `None`."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
    missing_count = len(global_shape) - (len(items) - len(ellipses))
    if missing_count < 0 or len(ellipses) > 1:
        raise ValueError(f"shard {index!r} has too many indices for size {global_shape}")
    start = ellipses[0] if ellipses else len(items)
    items[start : start + len(ellipses)] = [slice(None)] * missing_count
    indices = tuple(map(_parse_axis_index, global_shape, items))
    return Shard(indices, tuple(len(x) for x in indices if isinstance(x, range)))


def _parse_axis_index(length: int, item: object) -> range | int:
    if not isinstance(item, slice):
        return validate_integer(item, "an index in shard", -length, length - 1) % length
    start, stop, step = (
        x if x is None else validate_integer(x, "a bound in shard")
        for x in (item.start, item.stop, item.step)
    )
    if step == 0:
        raise ValueError("a step in shard must not be 0")
    return range(length)[start:stop:step]


def create_full_shard(global_shape: Shape) -> Shard:
    """The range of a symbolic length has the largest possible stop."""
    indices = (range(2**63 - 1 if is_symbolic(length) else length) for length in global_shape)
    return Shard(tuple(indices), global_shape)


def split_shard_offset(output: OutputSpec, batch_ndim: int) -> tuple[OutputSpec, int]:
    """Return `output` with its shard translated to index 0, and the shard's first position.

    The first `batch_ndim` axes select keys instead of positions, and are not translated.
    """
    indices, flat_start = list(output.shard.indices), 0
    for axis in range(batch_ndim, len(indices)):
        index = indices[axis]
        if isinstance(index, range):
            start, indices[axis] = index.start, range(0, index.stop - index.start, index.step)
        else:
            start, indices[axis] = index, 0
        flat_start = flat_start * output.global_shape[axis] + start
    shard = Shard(tuple(indices), output.shard.shape)
    return output._replace(shard=shard), flat_start * output.positions_per_sample


@lru_cache(maxsize=1024)
def broadcast_shapes(shapes: tuple[Shape, ...]) -> Shape | None:
    """Like NumPy's, but with no limit on the size. Return None for incompatible shapes."""
    result = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        lengths = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(lengths) > 1:
            return None
        result.append(lengths.pop() if lengths else 1)
    return tuple(result)


def resolve_output_shape(
    size: object,
    shard_index: object,
    out_shape: Shape | None,
    batch_shape: Shape,
    parameter_shapes: Mapping[str, Shape],
    shape_noun: str = "shape",
) -> tuple[Shape, Shard]:
    """Return the global shape and the shard. `batch_shape` is that of the batched keys."""
    if size is None and shard_index is not None:
        raise ValueError("shard needs size, the shape of the whole draw")
    shapes = tuple(parameter_shapes.values())
    global_shape = out_shape if size is None else validate_shape(size)
    if global_shape is None:
        global_shape = broadcast_shapes(shapes) or ()
        global_shape = global_shape if len(global_shape) > len(batch_shape) else batch_shape
    if global_shape[: len(batch_shape)] != batch_shape:
        raise ValueError(
            f"size must start with {batch_shape}, the shape of the streams; got {global_shape}"
        )
    if any(length >= 2**63 for length in global_shape):
        raise ValueError(f"size must be below 2**63 on each axis; got {global_shape}")
    is_sharded = shard_index is not None
    shard = (
        parse_shard(global_shape, shard_index) if is_sharded else create_full_shard(global_shape)
    )
    if shapes and broadcast_shapes((shard.shape, *shapes)) != shard.shape:
        found = ", ".join(f"{name} has {shape_noun} {x}" for name, x in parameter_shapes.items())
        are_compatible = broadcast_shapes(shapes) is not None
        target = f"the output's {shape_noun} {shard.shape}" if are_compatible else "each other"
        raise ValueError(f"parameters must broadcast to {target}; {found}")
    return global_shape, shard
