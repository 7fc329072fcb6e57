"""The lazy version of each method that takes `shard`. The generated stub has their signatures."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import isorand
from isorand._core.operations.registry import OPERATIONS, get_shardable_signatures
from isorand._docstrings import LAZY_DRAW_DOCS, merge_sections, parse_sections
from isorand.dask._graphs import create_lazy_array

_EAGER_ONLY_PARAMETERS = ("out", "shard", "cuda_stream")


class SamplingMethods:
    pass


def _create_lazy_docstring(name: str, signature: inspect.Signature) -> str:
    """Adapt the eager method's docstring, whose first example is a draw from `rng`."""
    eager = dict(parse_sections(getattr(isorand.Generator, name).__doc__ or ""))
    eager["Parameters"] = eager.get("Parameters", "").replace("that of `out`, or ", "")
    own = {"": eager[""], "See Also": f"isorand.Generator.{name} : The eager method."}
    if example := re.search(
        rf">>> rng\.{name}\(.*\)(?=((\n[^>\n].*)+))", eager.get("Examples", "")
    ):
        setup = ">>> import isorand.dask\n>>> rng = isorand.dask.default_rng(42)"
        own["Examples"] = f"{setup}\n{example[0]}.compute(){example[1]}"
    return merge_sections(signature.parameters, own, parse_sections(LAZY_DRAW_DOCS), eager)


def _create_lazy_method(name: str, eager_signature: inspect.Signature) -> Callable[..., Any]:
    parameters = eager_signature.parameters.values()
    shared = [x for x in parameters if x.name not in _EAGER_ONLY_PARAMETERS]
    chunks = inspect.Parameter("chunks", inspect.Parameter.KEYWORD_ONLY, default="auto")
    signature = eager_signature.replace(parameters=[*shared, chunks])

    def draw_lazily(*positional: object, **keywords: object) -> Any:
        try:
            bound = signature.bind(*positional, **keywords)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        bound.apply_defaults()
        self = bound.arguments.pop("self")
        return create_lazy_array(
            self._counter._state, self._xp, OPERATIONS[name], **bound.arguments
        )

    draw_lazily.__name__, draw_lazily.__qualname__ = name, f"Generator.{name}"
    draw_lazily.__doc__ = _create_lazy_docstring(name, signature)
    draw_lazily.__signature__ = signature
    return draw_lazily


for _name, _signature in get_shardable_signatures(isorand.Generator).items():
    setattr(SamplingMethods, _name, _create_lazy_method(_name, _signature))
