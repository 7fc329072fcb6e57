"""The registry: one `Operation` for each sampling method, under the method's name."""

import inspect
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache

from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.operations.categorical import (
    CategoricalOperation,
    DrawTokensOperation,
    TokenProbabilitiesOperation,
)
from isorand._core.operations.category_counts import (
    MultinomialOperation,
    MultivariateHypergeometricOperation,
)
from isorand._core.operations.choice import ChoiceOperation
from isorand._core.operations.dirichlet import DirichletOperation
from isorand._core.operations.draft_verification import VerifyDraftTokensOperation
from isorand._core.operations.elementwise import (
    ElementwiseOperation,
    IntegersOperation,
    StandardExponentialOperation,
)
from isorand._core.operations.fold_in import FoldInOperation
from isorand._core.operations.gaussian import MultivariateNormalOperation, WishartOperation
from isorand._core.operations.histogram import HistogramOperation
from isorand._core.operations.operation import Operation
from isorand._core.operations.permutation import PermutationOperation, ShuffleOperation
from isorand.errors import UnsupportedError

# The distributions that a method's option selects.
_OPTION_DISTRIBUTIONS = ("integers_with_endpoint", "standard_exponential_inv")
OPERATIONS: dict[str, Operation] = {
    operation.name: operation
    for operation in (
        *(
            ElementwiseOperation(x)
            for k, x in DISTRIBUTIONS.items()
            if k not in _OPTION_DISTRIBUTIONS
        ),
        IntegersOperation(),
        StandardExponentialOperation(),
        CategoricalOperation(),
        ChoiceOperation(),
        DirichletOperation(),
        DrawTokensOperation(),
        MultinomialOperation(),
        MultivariateHypergeometricOperation(),
        MultivariateNormalOperation(),
        PermutationOperation(),
        VerifyDraftTokensOperation(),
        WishartOperation(),
    )
}
FOLD_IN = FoldInOperation()
TOKEN_PROBABILITIES = TokenProbabilitiesOperation()
# Those that no `Plan` can run: they have no output of their own, or draw no samples.
INTERNAL_OPERATIONS = (
    FOLD_IN,
    HistogramOperation(),
    ShuffleOperation(),
    TOKEN_PROBABILITIES,
)


@cache
def get_method_signatures(generator_class: type) -> dict[str, inspect.Signature]:
    """Return the public signature of each registered operation."""
    return {name: inspect.signature(getattr(generator_class, name)) for name in sorted(OPERATIONS)}


def get_shardable_signatures(generator_class: type) -> dict[str, inspect.Signature]:
    signatures = get_method_signatures(generator_class).items()
    return {name: signature for name, signature in signatures if "shard" in signature.parameters}


def get_core_ndims(method_name: str) -> dict[str, int]:
    """Return the parameters that are vectors or matrices for one sample, and their axis counts."""
    parameters = OPERATIONS[method_name].parameters.items()
    return {name: parameter.core_ndim for name, parameter in parameters if parameter.core_ndim}


def resolve_method_name(name: object, names: Iterable[str]) -> str:
    """Match `name` in any letter case, and with hyphens or underscores."""
    known_names, normalized = list(names), str(name).strip().lower().replace("-", "_")
    if normalized not in known_names:
        matches = get_close_matches(normalized, known_names, n=1)
        hint = f"did you mean {matches[0]!r}?" if matches else f"there are {', '.join(known_names)}"
        raise UnsupportedError(f"there is no distribution {name!r}; {hint}")
    return normalized
