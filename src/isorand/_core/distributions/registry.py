"""The distributions of the public elementwise methods, by name."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module

from isorand._core import distributions
from isorand._core.distributions.base import Distribution


def _find_public_distributions() -> Iterator[Distribution]:
    """A distribution is public if it names its algorithm."""
    for module in pkgutil.iter_modules(distributions.__path__, f"{distributions.__name__}."):
        if module.name != __name__:
            members = vars(import_module(module.name)).values()
            yield from (x for x in members if isinstance(x, Distribution) and x.algorithm)


# Each elementwise method's distribution, and the two that a method's option selects.
DISTRIBUTIONS = {x.name: x for x in sorted(_find_public_distributions(), key=str)}
