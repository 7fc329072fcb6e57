"""Runs dieharder on isorand's streams, and exits with status 1 if a test fails.

Run `python tools/battery.py [--engine NAME] [STREAM ...]` with the test extra and dieharder
installed. The stream "plain" runs the full battery, and the others a subset.
docs/quality.md has the results.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
from scipy import special

import isorand
from isorand._core.engines import ars
from isorand._core.engines.counter_layout import ATTEMPT_BITS, PRIMARY_DOMAIN, RETRY_DOMAIN
from isorand._core.engines.philox import compute_philox_block, multiply_low_words
from isorand._core.engines.registry import DEFAULT_ENGINE, ENGINES

WordStream = Iterator[np.ndarray]  # an infinite sequence of uint32 arrays
SEED = 1
CHUNK_SIZE = 2**18
GENERATOR_COUNT = 256
WEAK_ARS_ROUND_COUNT = 2
BLOCK_COUNT = 2**12  # small enough for NumPy's temporaries to stay in the CPU cache
# Read raw words from standard input, and add samples to a weak result until it passes or fails.
DIEHARDER_COMMAND = ["dieharder", "-g", "200", "-k", "2", "-Y", "1"]
TEST_SUBSET = [0, 1, 2, 3, 4, 8, 10, 11, 12, 15, 16, 100, 101, 102, 202, 205, 206, 207, 208, 209]
IGNORED_TEST = "diehard_sums"  # dieharder marks it "Do Not Use", and AES fails it too
ASSESSMENTS = ["PASSED", "WEAK", "FAILED"]


def read_cli_samples(method: str, dtype: str, engine: str) -> Iterator[np.ndarray]:
    arguments = f"sample {method} --dtype {dtype} --seed {SEED} --size inf --threads 1 -q -o -"
    command = [sys.executable, "-m", "isorand", *arguments.split(), "--engine", engine]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while chunk := process.stdout.read(4 * CHUNK_SIZE):
            yield np.frombuffer(chunk, dtype)
    raise subprocess.CalledProcessError(process.returncode, command)


def generate_cdf_words(
    method: str, cdf: Callable[[np.ndarray], np.ndarray], dtype: str, engine: str
) -> WordStream:
    """Yield the leading bits of each sample's CDF: 32 for float64, and 16 for float32."""
    bit_count = 4 * np.dtype(dtype).itemsize
    for samples in read_cli_samples(method, dtype, engine):
        quantized = np.minimum(cdf(samples.astype("float64")) * 2**bit_count, 2**bit_count - 1)
        yield quantized.astype(f"uint{bit_count}").view("uint32")


def interleave_generators(generators: list[isorand.Generator]) -> WordStream:
    while True:
        yield np.stack([rng.bits(CHUNK_SIZE // len(generators)) for rng in generators], axis=1)


def interleave_children(engine: str) -> WordStream:
    """Interleave the children of `spawn` with the children of `fold_in` of the same index."""
    parent = isorand.default_rng(SEED, engine=engine)
    children = parent.spawn(GENERATOR_COUNT)
    pairs = ((child, parent.fold_in(index)) for index, child in enumerate(children))
    return interleave_generators(list(itertools.chain(*pairs)))


def generate_first_words(engine: str) -> WordStream:
    parent = isorand.default_rng(SEED, engine=engine)
    for start in itertools.count(0, CHUNK_SIZE):
        yield parent.fold_in(np.arange(start, start + CHUNK_SIZE)).bits(CHUNK_SIZE)


def interleave_seeds(engine: str) -> WordStream:
    seeds = range(GENERATOR_COUNT)
    return interleave_generators([isorand.default_rng(seed, engine=engine) for seed in seeds])


def compute_blocks(
    indices: np.ndarray, domain_words: Any, engine: str, is_weakened: bool = False
) -> np.ndarray:
    """Return the block of SEED for each index and each value of counter word 2.

    The blocks are computed directly, because no public method returns retry blocks. A weakened
    Philox has only the low byte of each multiplier, and a weakened ARS has WEAK_ARS_ROUND_COUNT.
    """
    counter = [indices[:, None], indices[:, None] >> 32, domain_words, 0]
    if engine == "ars":
        round_count = WEAK_ARS_ROUND_COUNT if is_weakened else ars.ARS_ROUND_COUNT
        entries = np.array(ars.build_round_table().entries, "uint64")
        words = ars.compute_ars_block(counter, SEED, round_count, entries)
    else:
        mask = 0xFF if is_weakened else -1
        words = compute_philox_block(
            [*counter, SEED, 0],
            lambda word, multiplier: multiply_low_words(word, multiplier & mask),
        )
    return np.stack(words, axis=-1).astype("uint32")


def generate_primary_and_retry_words(engine: str) -> WordStream:
    """Yield each position's 4 primary words, then its retry blocks for 2 sites and 2 attempts."""
    primary_domains = np.array([PRIMARY_DOMAIN | k for k in range(4)], "uint64")
    retry_domains = np.array(
        [RETRY_DOMAIN | site << ATTEMPT_BITS | attempt for site, attempt in np.ndindex(2, 2)],
        "uint64",
    )
    for start in itertools.count(0, BLOCK_COUNT):
        positions = np.arange(start, start + BLOCK_COUNT, dtype="uint64")
        primary = compute_blocks(positions[::4] // 4, primary_domains, engine).transpose(0, 2, 1)
        retry = compute_blocks(positions, retry_domains, engine)
        yield np.hstack([primary.reshape(BLOCK_COUNT, -1), retry.reshape(BLOCK_COUNT, -1)])


def generate_weakened_words(engine: str) -> WordStream:
    """A negative control, which must fail."""
    for start in itertools.count(0, BLOCK_COUNT):
        yield compute_blocks(
            np.arange(start, start + BLOCK_COUNT, dtype="uint64"),
            PRIMARY_DOMAIN,
            engine,
            is_weakened=True,
        )


DISTRIBUTIONS = {
    "normal": ("standard_normal", special.ndtr),
    "gamma": ("standard_gamma --shape 2.5", partial(special.gammainc, 2.5)),
}
DEFAULT_STREAMS: dict[str, Callable[[str], WordStream]] = {
    "plain": partial(read_cli_samples, "bits", "uint32"),
    "children": interleave_children,
    "first-words": generate_first_words,
    "seeds": interleave_seeds,
    "primary-and-retry": generate_primary_and_retry_words,
    **{
        f"{name}-{dtype}": partial(generate_cdf_words, method, cdf, dtype)
        for name, (method, cdf) in DISTRIBUTIONS.items()
        for dtype in ("float32", "float64")
    },
}
STREAMS = DEFAULT_STREAMS | {"weak": generate_weakened_words}


def run_dieharder(words: WordStream, *selection: str) -> list[str]:
    """Return the result lines of the tests that the options in `selection` select."""
    command = [*DIEHARDER_COMMAND, *selection]
    with tempfile.TemporaryFile("w+") as output_file, closing(words):
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output_file)
        with suppress(BrokenPipeError), process:
            for chunk in words:
                process.stdin.write(chunk)
        output_file.seek(0)
        lines = [line.rstrip() for line in output_file if parse_assessment(line) in ASSESSMENTS]
    if process.returncode or not lines:
        raise subprocess.CalledProcessError(process.returncode, command)
    return lines


def parse_assessment(line: str) -> str:
    return line.rpartition("|")[2].strip()


def check_stream(name: str, engine: str) -> bool:
    """Run and print the tests of the stream `name`. Return whether none failed."""
    counts: Counter[str] = Counter()
    for selection in [["-a"]] if name == "plain" else [["-d", str(test)] for test in TEST_SUBSET]:
        lines = run_dieharder(STREAMS[name](engine), *selection)
        print(*lines, sep="\n", flush=True)
        counts.update(parse_assessment(line) for line in lines if IGNORED_TEST not in line)
    summary = ", ".join(f"{counts[assessment]} {assessment.lower()}" for assessment in ASSESSMENTS)
    print(f"{name}: {summary}", flush=True)
    return not counts["FAILED"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    help_text = f"any of {', '.join(STREAMS)} (default: all except weak)"
    parser.add_argument(
        "streams", nargs="*", metavar="STREAM", default=DEFAULT_STREAMS, help=help_text
    )
    parser.add_argument("--engine", choices=ENGINES, default=DEFAULT_ENGINE)
    options = parser.parse_args()
    names = options.streams
    if unknown := set(names) - set(STREAMS):
        parser.error(f"unknown STREAM: {', '.join(sorted(unknown))}")
    results = [check_stream(name, options.engine) for name in names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
