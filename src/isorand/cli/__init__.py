"""The `isorand` command."""

import argparse
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from isorand import __version__
from isorand._core import platform
from isorand.cli import _compile as compilation
from isorand.cli import _export as export
from isorand.cli import _info as info
from isorand.cli import _sample as sample
from isorand.errors import DeviceError

_USER_ERRORS = (
    ValueError,
    TypeError,
    OverflowError,
    MemoryError,
    OSError,
    ImportError,
    DeviceError,
)


@contextmanager
def _convert_signals_to_exit() -> Iterator[None]:
    """Raise `SystemExit` on a signal such as SIGTERM, so that temporary files are removed."""
    default_signals = [
        x for x in platform.TERMINATION_SIGNALS if signal.getsignal(x) == signal.SIG_DFL
    ]
    for signal_number in default_signals:
        signal.signal(signal_number, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        for signal_number in default_signals:
            signal.signal(signal_number, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("isorand", description="Random sampling on GPUs and CPUs.")
    parser.add_argument("--version", action="version", version=f"isorand {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    sample.configure_parser(
        commands.add_parser("sample", help="draw samples, summarise and save them")
    )
    compilation.configure_parser(commands.add_parser("compile", help="fill the kernel cache"))
    export.configure_parser(commands.add_parser("export", help="write a C library and its header"))
    commands.add_parser("info", help="show the devices and the cache").set_defaults(
        handler=info.run_command
    )
    argv = list(sys.argv[1:] if arguments is None else arguments)
    if argv[:1] == ["sample"]:
        argv[1:2] = map(str.lower, argv[1:2])  # argparse subcommands are case-sensitive
    options = parser.parse_args(argv)
    try:
        with _convert_signals_to_exit():
            options.handler(options)
    except _USER_ERRORS as error:
        if platform.is_broken_pipe(error):  # the normal end of unbounded output
            is_unbounded = getattr(options, "size", ()) is None
            return 0 if is_unbounded else platform.BROKEN_PIPE_EXIT_STATUS
        print(f"isorand: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
