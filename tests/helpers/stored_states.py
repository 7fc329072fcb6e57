"""An example generator of each class at a nonzero offset, for the serialization tests.

`PYTHONPATH=tests python -m helpers.stored_states` writes their states, pickles and next values to
`tests/reproducibility/stored/VERSION.jsonl`. Never edit those files: every later version must load
them.
"""

import base64
import json
import pickle
from pathlib import Path

import numpy as np

import isorand
import isorand.dask
from isorand import curand, qmc

STORED_DIRECTORY = Path(__file__).parents[1] / "reproducibility" / "stored"
_MAX_PICKLE_LENGTH = 10_000  # omits MTGP32, whose pickle would duplicate its 120 kB state
# For each class: a constructor of a generator to load a state into, and a sampling call whose
# values no version may change.
GENERATOR_CLASSES = {
    "Generator": (isorand.default_rng, lambda rng: [x.bits((2, 3)) for x in (rng, *rng.spawn(1))]),
    "BitGenerator": (lambda: isorand.default_rng().bit_generator, lambda rng: rng.random_raw(5)),
    "dask": (isorand.dask.default_rng, lambda rng: rng.bits(5, chunks=2).compute(scheduler="sync")),
    "curand": (curand.Generator, lambda rng: rng.bits(6)),
    "Sobol": (lambda: qmc.Sobol(1), lambda rng: rng.random(2)),
    "Halton": (lambda: qmc.Halton(1), lambda rng: rng.random(2)),
    "LatinHypercube": (lambda: qmc.LatinHypercube(1), lambda rng: rng.random(4)),
}


def draw_next_values(name, generator):
    return np.asarray(GENERATOR_CLASSES[name.split()[0]][1](generator)).tolist()


def _advance_generator(generator):
    generator.offset = 2**63 + 1
    generator.spawn(3)
    return generator


def _create_used_curand_generator(kind, **options):
    generator = curand.Generator(kind, **options)
    generator.uniform(1002, "float64"), generator.normal(3)
    return generator


def create_example_generators():
    words = isorand.default_rng(3).bits((3, 33))
    tables = {"direction_vectors": words[:, 1:], "scramble_constants": words[:, 0]}
    seed_option = {"seed": 2**64 - 59}
    return {
        "Generator": _advance_generator(isorand.default_rng([8, 9], dtype="float32", threads=2)),
        "Generator with rows": _advance_generator(isorand.default_rng(1).fold_in([4, -1])),
        "BitGenerator": _advance_generator(isorand.default_rng(2)).bit_generator,
        "dask": _advance_generator(isorand.dask.default_rng(3)),
        "curand xorwow": _create_used_curand_generator("xorwow", **seed_option, offset=2**60 + 1),
        "curand mrg32k3a": _create_used_curand_generator("mrg32k3a", **seed_option),
        "curand philox": _create_used_curand_generator("philox4_32_10", **seed_option, offset=7),
        "curand mtgp32": _create_used_curand_generator("mtgp32", **seed_option, ordering="legacy"),
        "curand sobol64": _create_used_curand_generator(
            "scrambled_sobol64", dimensions=3, offset=2**40
        ),
        "curand sobol32 with tables": _create_used_curand_generator(
            "scrambled_sobol32", dimensions=3, **tables
        ),
        "Sobol": qmc.Sobol(3, rng=4, bits=50).fast_forward(2**40 + 1),
        "Halton": qmc.Halton(3, scramble=False, rng=5).fast_forward(2**33),
        "LatinHypercube": qmc.LatinHypercube(3, strength=2, rng=6).fast_forward(9),
    }


def _serialize_example(name, generator):
    pickled = base64.b64encode(pickle.dumps(generator, 4)).decode()
    record = {"name": name, "state": generator.state, "next": draw_next_values(name, generator)}
    return record | ({"pickle": pickled} if len(pickled) <= _MAX_PICKLE_LENGTH else {})


if __name__ == "__main__":
    lines = [
        json.dumps(_serialize_example(*item)) + "\n" for item in create_example_generators().items()
    ]
    with (STORED_DIRECTORY / f"{isorand.__version__}.jsonl").open("x") as file:
        file.writelines(lines)
