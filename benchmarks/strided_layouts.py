"""Times strided outputs, batched streams and array parameters, relative to a contiguous fill.

python benchmarks/strided_layouts.py cpu --write docs/benchmarks/strided-layouts-avx512.md
"""

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from parameter_ranges import sample_log_uniform
from report import format_header, format_row, format_title, run_benchmark
from timing import measure_time

import isorand

SHAPES = {"cpu": (2003, 2005), "cuda": (12_007, 10_009)}
# Method, dtype, parameters, and a range of the last parameter that spans the sampler's regimes.
CASES = [
    ("normal", "float32", (1.0, 2.0), None),
    ("normal", "float64", (1.0, 2.0), None),
    ("integers", "int32", (0, 1000), (2, 2**30)),
    ("standard_gamma", "float32", (2.5,), (0.05, 500)),
    ("poisson", "int32", (100.0,), (0.01, 1e4)),
]


def create_layout_calls(
    device: str, method: str, dtype: str, parameters: tuple, regime_range: tuple | None
) -> dict[str, Callable | None]:
    """Return a call for each layout, or None where the layout does not apply to the case."""
    row_count, column_count = SHAPES[device]
    size = row_count * column_count
    *leading_parameters, last_parameter = parameters
    rng = isorand.default_rng(0, xp=torch, device=device, threads=1)
    buffer = torch.zeros(2 * size, dtype=getattr(torch, dtype), device=device)
    out = buffer[:size].view(row_count, column_count)
    parameter_dtype = getattr(torch, "float32" if method == "poisson" else dtype)
    parameter_array = torch.full(out.shape, last_parameter, dtype=parameter_dtype, device=device)
    sample_scalar = partial(getattr(rng, method), *parameters)
    sample_array = partial(getattr(rng, method), *leading_parameters)

    def sample_at_offset(offset: int) -> None:
        rng.offset = offset
        sample_scalar(out=out)

    def create_batched_call(row_length: int) -> Callable:
        batched_rng = rng.fold_in(torch.arange(size // row_length, device=device))
        batched_out = buffer[: size - size % row_length].view(-1, row_length)
        return partial(getattr(batched_rng, method), *parameters, out=batched_out)

    def create_half_call(half_dtype: torch.dtype) -> Callable | None:
        return partial(sample_scalar, out=out.to(half_dtype)) if dtype == "float32" else None

    mixed_call = None
    if regime_range:
        mixed_row = torch.tensor(sample_log_uniform(*regime_range, column_count))
        mixed_array = mixed_row.to(parameter_array).repeat(row_count, 1)
        mixed_call = partial(sample_array, mixed_array, out=out)
    padded_out = buffer[: row_count * (column_count + 6)].view(row_count, -1)[:, 3:-3]
    shard = {"size": (row_count, 3 * column_count + 2), "shard": np.s_[:, 5 : column_count + 5]}
    return {
        "contiguous": partial(sample_at_offset, 0),
        "odd generator offset": partial(sample_at_offset, 1),
        "misaligned by one element": partial(sample_scalar, out=buffer[1 : size + 1]),
        "stride 2": partial(sample_scalar, out=buffer[::2]),
        "stride 2, constant fill": partial(buffer[::2].fill_, 1),
        "padded rows": partial(sample_scalar, out=padded_out),
        "transposed": partial(sample_scalar, out=buffer[:size].view(column_count, row_count).T),
        "column shard of odd width": partial(sample_scalar, out=out, **shard),
        "stream per row": create_batched_call(column_count),
        "stream per 8 elements": create_batched_call(8),
        "stream per 5 elements": create_batched_call(5),
        "float16": create_half_call(torch.float16),
        "bfloat16": create_half_call(torch.bfloat16),
        "parameter per element": partial(sample_array, parameter_array, out=out),
        "parameter per element, mixed regimes": mixed_call,
        "parameter per row": partial(sample_array, parameter_array[:, :1], out=out),
        "parameter per column": partial(sample_array, parameter_array[0], out=out),
        "parameter per column, 5 columns": partial(
            sample_array, parameter_array[0, :5], out=buffer[: size - size % 5].view(-1, 5)
        ),
    }


def generate_report(device: str, pattern: str | None) -> Iterator[str]:
    cases = [case for case in CASES if re.search(pattern or "", " ".join(case[:2]))]
    columns = [
        {
            layout: call and measure_time(call, device)
            for layout, call in create_layout_calls(device, *case).items()
        }
        for case in cases
    ]
    yield from format_title("strided_layouts", device, ["torch"])
    yield "Times relative to a contiguous fill, for {:,} by {:,} elements.\n".format(
        *SHAPES[device]
    )
    yield from format_header("layout", *(f"`{method}` {dtype}" for method, dtype, *_ in cases))
    for layout in list(columns[0])[1:]:
        cells = (
            f"{times[layout] / times['contiguous']:.2f}" if times[layout] else ""
            for times in columns
        )
        yield format_row(layout, *cells)


if __name__ == "__main__":
    run_benchmark(generate_report, __doc__)
