"""`isorand sample`."""

import argparse
import io
import math
import secrets
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tqdm import tqdm

from isorand._core.backends.cuda import driver
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.engines.counter_layout import MAX_POSITION_COUNT
from isorand._core.engines.registry import DEFAULT_ENGINE
from isorand._core.files import write_file_atomically
from isorand.cli import _formats as formats
from isorand.cli import _methods as methods
from isorand.cli import _parsing
from isorand.cli._chunks import ChunkedSampler
from isorand.cli._destination import Destination
from isorand.cli._histogram import Histogram
from isorand.cli._summary import Summary
from isorand.errors import DeviceError
from isorand.generator import Generator

_MAX_PRINTED_VALUE_COUNT = 1000


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`isorand sample DISTRIBUTION --help` lists the parameters and options."
    for name, command in methods.add_subcommands(parser):
        command.set_defaults(handler=run_command)
        dtypes = ", ".join(map(str, DISTRIBUTIONS[name].dtypes)) if name in DISTRIBUTIONS else ""
        default_dtype = name in DISTRIBUTIONS and DISTRIBUTIONS[name].default_dtype
        add_argument = command.add_argument_group("sampling").add_argument
        size_help = "such as 1e8 or 300x400, or inf for a pipe; default 1e6"
        add_argument("-n", "--size", type=_parsing.parse_size, default=(10**6,), help=size_help)
        add_argument(
            "--seed",
            type=_parsing.parse_nonnegative_integer,
            help="by default a random seed, which is printed",
        )
        add_argument(
            "--offset", type=_parsing.parse_nonnegative_integer, default=0, help="positions to skip"
        )
        add_argument(
            "--dtype",
            help=f"{dtypes}; default {default_dtype or 'float64'}"
            if name in DISTRIBUTIONS
            else "such as float32 or int32",
        )
        add_argument(
            "--device", default="cpu", help="cpu (default), cuda, cuda:N, or auto: a GPU if any"
        )
        add_argument(
            "--threads",
            type=_parsing.parse_nonnegative_integer,
            help="CPU threads; by default one for each core",
        )
        _parsing.add_engine_option(add_argument)
        add_argument = command.add_argument_group("output").add_argument
        output_help = (
            "a .npy, .csv or .bin (raw) file, or - for raw bytes on standard output; "
            f"without it, up to {_MAX_PRINTED_VALUE_COUNT} values are printed as CSV"
        )
        add_argument("-o", "--output", type=Path, metavar="FILE", help=output_help)
        add_argument(
            "--format",
            type=str.lower,
            choices=formats.WRITER_FACTORIES,
            help="by default inferred from the suffix",
        )
        add_argument(
            "--plot", type=Path, metavar="FILE", help="draw a histogram: .png, .svg or .pdf"
        )
        add_argument("-q", "--quiet", action="store_true", help="no summary and no progress bar")


def run_command(options: argparse.Namespace) -> None:
    _validate_options(options)
    destination = options.output and Destination(options.output, options.format)
    histogram = options.plot and Histogram(options.plot)
    seed = secrets.randbits(64) if options.seed is None else options.seed
    device = _select_device() if options.device.lower() == "auto" else options.device.lower()
    rng = Generator(seed, device=device, threads=options.threads, engine=options.engine)
    parameters = {name: getattr(options, name) for name in options.parameter_names}
    batch_shape = methods.get_batch_shape(options.distribution, parameters)
    sampler = ChunkedSampler(
        partial(getattr(rng, options.distribution), **parameters, dtype=options.dtype), batch_shape
    )
    is_unbounded = options.size is None
    size = () if is_unbounded else _remove_batch_axis(options.size, batch_shape)
    sample_count = math.inf if is_unbounded else math.prod(size)
    shape = None if is_unbounded else size + sampler.sample_shape
    if not is_unbounded and options.offset + sample_count * rng.offset > MAX_POSITION_COUNT:
        raise OverflowError("the size and offset run past the stream's 2**64 - 1 positions")
    rng.offset = options.offset

    arguments_text = ", ".join(
        f"{name}={value}" for name, value in parameters.items() if value is not None
    )
    shape_text = "endless" if shape is None else "x".join(f"{length:_}" for length in shape)
    call_text = f"{options.distribution}({arguments_text})"
    title = f"{call_text}: {shape_text} {sampler.dtype} on {device}, seed {seed}"
    title += "" if rng.engine == DEFAULT_ENGINE else f", engine {rng.engine}"
    prints_samples = not destination and math.prod(shape or ()) <= _MAX_PRINTED_VALUE_COUNT
    uses_stdout = destination.is_stdout if destination else prints_samples
    report_file, printed_csv = sys.stderr if uses_stdout else sys.stdout, io.BytesIO()
    summary = None if options.quiet or is_unbounded or not sample_count else Summary()
    with ExitStack() as stack:
        consumers: list[formats.Writer] = [summary.add_samples] if summary else []
        if histogram:
            consumers.append(histogram.add_samples)
        if destination:
            consumers.append(stack.enter_context(destination.open_writer(shape, sampler.dtype)))
        elif prints_samples:
            create_writer = formats.WRITER_FACTORIES["csv"]
            consumers.append(create_writer(printed_csv, shape or (), sampler.dtype))
        plot = stack.enter_context(write_file_atomically(options.plot)) if histogram else None
        if not options.quiet or options.seed is None:
            print(title, file=report_file, flush=True)
        _stream_samples(sampler, sample_count, consumers, options.quiet)
        if plot:
            histogram.save_plot(plot, title.replace(": ", "\n"))
    if prints_samples:
        print(printed_csv.getvalue().decode(), end="", flush=True)
    if summary:
        print(summary, file=report_file)
    if summary and not prints_samples:  # a small draw's time is that of the call's overhead
        seconds = sampler.sampling_seconds
        rate = f"{sample_count * math.prod(batch_shape) / seconds / 1e6:,.1f} M samples/s"
        print(f"{rate} ({seconds * 1e3:.3g} ms of drawing)", file=report_file)
    for path in () if options.quiet else (options.output, options.plot):
        if path and str(path) != "-":
            print(f"wrote {path}", file=report_file)


def _remove_batch_axis(size: tuple[int, ...], batch_shape: tuple[int, ...]) -> tuple[int, ...]:
    if batch_shape and size[-1:] != batch_shape:
        raise ValueError(
            f"--size must end with the parameters' batch length, as in 1000x{batch_shape[0]}; "
            f"got {'x'.join(map(str, size))}"
        )
    return size[: len(size) - len(batch_shape)]


def _validate_options(options: argparse.Namespace) -> None:
    if options.format and not options.output:
        raise ValueError("--format needs -o FILE, or -o - for standard output")
    if options.size is None and (options.plot or not options.output):
        raise ValueError("--size inf needs a pipe to write to, with -o -, and cannot be plotted")
    if options.plot and options.output and options.plot.resolve() == options.output.resolve():
        raise ValueError(f"--output and --plot must differ; got {options.plot} for both")


def _select_device() -> str:
    try:
        return "cuda" if driver.get_device_count() else "cpu"
    except DeviceError:
        return "cpu"


def _stream_samples(
    sampler: ChunkedSampler, sample_count: float, consumers: list[formats.Writer], quiet: bool
) -> None:
    total = sample_count * math.prod(sampler.sample_shape)
    # With `disable` None, the bar is shown on a terminal only.
    with tqdm(total=total, unit="", unit_scale=True, leave=False, disable=quiet or None) as bar:
        for chunk in sampler.iterate_chunks(sample_count):
            for consume in consumers:
                consume(chunk)
            bar.update(chunk.size)
