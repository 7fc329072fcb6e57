"""Running public methods, internal distributions and DSL functions on the CPU or a GPU."""

from dataclasses import replace
from functools import cache

import numpy as np

import isorand
from helpers.arrays import get_numpy_dtype, to_numpy
from isorand._core.dispatch.dispatcher import create_dispatcher
from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dsl import U16, U32, where
from isorand._core.operations.elementwise import ElementwiseOperation

GPU_SLEEP_CYCLES = 300_000_000  # about 0.2 s


def create_gpu_rng(xp="torch"):
    return isorand.default_rng(0, xp=xp, device="cuda")


class Device:
    """A device under test. `xp` is NumPy if `name` is "cpu", and otherwise CuPy."""

    def __init__(self, name, engine="philox"):
        self.name, self.engine = name, engine
        self.xp = np if name == "cpu" else __import__("cupy")

    def create_rng(self, seed=0, **settings):
        return isorand.default_rng(seed, xp=self.xp, engine=self.engine, **settings)

    def create_array(self, values, dtype=None):
        return self.xp.asarray(np.asarray(values, dtype and get_numpy_dtype(dtype)))

    def draw_samples(self, method, *parameters, seed=0, **options):
        return to_numpy(getattr(self.create_rng(seed), method)(*parameters, **options))

    def run_distribution(self, distribution, *parameters, size=None, dtype=None):
        dispatcher, state = _get_dispatcher(distribution), self.create_rng()._state
        return to_numpy(dispatcher(state, size, dtype, None, None, None, True, *parameters))

    def apply_function(self, function, values, dtype=None):
        """Evaluate the DSL function `function` on each element of `values`."""
        return self.run_distribution(
            _wrap_as_distribution(function), self.create_array(values), dtype=dtype or values.dtype
        )

    def sample_with_words(
        self, distribution, *parameters, primary_words, retry_words=0, dtype=None
    ):
        """Sample `distribution` with given random words in place of Philox output.

        For each element, `primary_words` replaces every primary word, and `retry_words` replaces
        every word of each site's first retry block. Later attempts use Philox.
        """
        words = (
            self.create_array(np.atleast_1d(word), "uint32")
            for word in (primary_words, retry_words)
        )
        return self.run_distribution(
            _override_random_words(distribution), *words, *parameters, dtype=dtype
        )


@cache
def _get_dispatcher(distribution):
    return create_dispatcher(ElementwiseOperation(distribution))


@cache
def _wrap_as_distribution(function):
    name = f"{function.__module__}.{function.__qualname__}"
    return Distribution(name, lambda _, x: function(x), {"x": ParameterKind.REAL})


class _FixedWordSource:
    """Replaces a sampling context's word source; see `Device.sample_with_words`."""

    def __init__(self, original_words, primary_word, retry_word):
        self._original_words = original_words
        self._primary_word = primary_word.convert_to(U32)
        self._retry_word = retry_word.convert_to(U32)

    def get_primary_word(self, word_index):
        return self._primary_word

    def get_half_word(self):
        return self._primary_word.convert_to(U16)

    def get_retry_block(self, site, attempt):
        return [
            where(attempt == 0, self._retry_word, word)
            for word in self._original_words.get_retry_block(site, attempt)
        ]


@cache
def _override_random_words(distribution):
    def sample_element(context, primary_word, retry_word, *parameters):
        context.words = _FixedWordSource(context.words, primary_word, retry_word)
        return distribution.sampler(context, *parameters)

    parameters = {
        "primary_word": ParameterKind.INTEGER,
        "retry_word": ParameterKind.INTEGER,
        **distribution.parameters,
    }
    name = f"{distribution} with fixed words"
    return replace(
        distribution,
        name=name,
        sampler=sample_element,
        parameters=parameters,
        describe_discrete=None,
    )
