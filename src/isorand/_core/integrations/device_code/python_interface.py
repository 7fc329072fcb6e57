"""What the Python kernel languages share: signatures, argument checks and generated functions."""

import inspect
import linecache
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from isorand._core.distributions.base import Distribution
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dtypes import DType, resolve_dtype
from isorand._core.integrations.device_code import samplers
from isorand._core.kernels.inline_samples import InlineSampler
from isorand.errors import UnsupportedError

_DOCSTRING = """Return {subject}, as `Generator.{method}` gives at that offset.

    Parameters
    ----------
    stream : int or stream
        A seed in [0, 2**64), or the result of `get_stream`, `fold_in` or `spawn`.
    position : int
        {position_text}
    {parameters}dtype : dtype, default {default}
        One of {dtypes}.

    Returns
    -------
    samples
        {result_text} An invalid parameter gives NaN, -1 or False.
    """
_METHOD_NAMES = {
    "integers_with_endpoint": "integers(endpoint=True)",
    "standard_exponential_inv": 'standard_exponential(method="inv")',
}


class DeviceFunction(NamedTuple):
    """A public function, which returns `width` consecutive samples of `distribution`."""

    distribution: Distribution
    width: int

    @property
    def name(self) -> str:
        return samplers.format_function_name(self.distribution, self.width)

    def format_parameters(self, generator_class: type) -> str:
        """Return the parameter list before `dtype`, with the defaults of the generator's method."""
        method = getattr(generator_class, self.distribution.name, None)
        declared = inspect.signature(method).parameters if method else {}
        texts = ["stream", "position"]
        for name in self.distribution.parameters:
            default = declared[name].default if name in declared else None
            if not isinstance(default, int | float):
                texts.append(name)
            else:
                text = f"float('{default}')" if math.isinf(default) else repr(default)
                texts.append(f"{name}={text}")
        return ", ".join(texts)

    def format_docstring(self, default_dtype: DType, group_text: str) -> str:
        """`group_text` describes the result of a function whose width is above 1."""
        name, width, parameter_names = (
            self.distribution.name,
            self.width,
            self.distribution.parameters,
        )
        subject, position_text = "the sample at `position`", "The sample's index in its stream."
        if width > 1:
            subject = f"the {width} samples from `position` on"
            position_text = f"The first sample's index. It is fast if it is a multiple of {width}."
        parameters = f"{', '.join(parameter_names)} : number\n        As for that method.\n    "
        return _DOCSTRING.format(
            subject=subject,
            method=_METHOD_NAMES.get(name, name),
            position_text=position_text,
            parameters=parameters if parameter_names else "",
            default=default_dtype,
            dtypes=", ".join(map(str, self.distribution.dtypes)),
            result_text=group_text.format(width=width) if width > 1 else "Of type `dtype`.",
        )


def generate_device_functions() -> Iterator[DeviceFunction]:
    for distribution in DISTRIBUTIONS.values():
        yield from (DeviceFunction(distribution, x) for x in samplers.list_widths(distribution))


def select_sampler(name: str, dtype_name: str) -> InlineSampler:
    """Return the sampler of the distribution `name`. Raise if it lacks the dtype."""
    distribution, dtype = DISTRIBUTIONS[name], resolve_dtype(dtype_name)
    if dtype not in distribution.dtypes:
        supported = ", ".join(map(str, distribution.dtypes))
        raise UnsupportedError(f"dtype of {name} must be one of {supported}; got {dtype}")
    return InlineSampler(distribution, dtype)


def get_stream_words(rng: Any, generator_class: type) -> list[int]:
    """Return k0, k1 and c3 of `rng`, which must be a generator that has one stream."""
    if not isinstance(rng, generator_class):
        raise TypeError(f"rng must be an isorand Generator; got {rng!r:.80}")
    state = rng.state  # type: ignore[attr-defined]
    if state["shape"]:
        raise ValueError(
            f"rng must have one stream; got batched keys of shape {tuple(state['shape'])}. "
            "Pass their parent, and call fold_in in the kernel"
        )
    return list(state["stream"])


def execute_source(source: str, label: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Run `source` in a copy of `namespace`, and return that. `inspect` can read the source."""
    file_name = f"<isorand {label}>"
    linecache.cache[file_name] = (len(source), None, source.splitlines(keepends=True), file_name)
    result = dict(namespace)
    exec(compile(source, file_name, "exec"), result)
    return result
