"""Completing numpydoc docstrings with the text that several functions share.

A docstring in the source documents what is particular to its function. At import, it gains:

- the entry of each parameter that it omits, from a table of shared entries;
- the shared sections, such as Returns, that it omits, and the shared entries of Raises;
- for a distribution, the dtypes, constraints and algorithm in its registry entry.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import FunctionType
from typing import TypeAlias, TypeVar

from isorand._core.distributions.base import Distribution
from isorand._core.operations.error_messages import format_constraint

TargetT = TypeVar("TargetT")
Sections: TypeAlias = Mapping[str, str]
_SECTION_ORDER = "Parameters", "Attributes", "Returns", "Raises", "Warns", "See Also", "Notes"
_HEADING = re.compile(r"\n\n([A-Z][A-Za-z ]+)\n-+\n")
_INDENTATION = re.compile(r"\n *(?=\S)")
_ENTRY_START = re.compile(r"\n(?=\S)")

# The parameters of `default_rng`.
SETTINGS_DOCS = """
    Parameters
    ----------
    seed : int, array_like, SeedSequence, BitGenerator or Generator, optional
        The source of the key. None reads entropy from the operating system, now and in each
        forked child process. A JAX key is a seed too, and with ``xp=jax.numpy`` it may be traced.
    xp : module or str, default numpy
        The library of new arrays: ``numpy``, ``torch``, ``cupy`` or ``jax.numpy``.
    device : str, int or device, optional
        ``"cpu"``, ``"cuda"`` or ``"cuda:N"``; by default the library's own. With NumPy and a GPU,
        new arrays are `~isorand.DeviceArray` objects.
    dtype : dtype, default "float64"
        The default float dtype: float64, float32, float16 or bfloat16.
    threads : int, optional
        The maximum number of CPU threads for one draw; by default one for each available core.
        It does not affect the samples.
    engine : {"philox", "ars"}, default "philox"
        The source of the random words, Philox4x32-10 or ARS-7. ARS is faster on a CPU with AES
        instructions and slower on a GPU. The two give different samples.
    """
STREAM_DOCS = """
    Parameters
    ----------
    cuda_stream : stream or int, optional
        The CUDA stream to run on; by default the array library's current one.
    """
# What the sampling methods of `Generator` share.
DRAW_DOCS = f"""{STREAM_DOCS.rstrip()}
    size : int or tuple of ints, optional
        The shape of the draw; by default that of `out`, or of the broadcast parameters.
    dtype : dtype, optional
        float64, float32, float16 or bfloat16; by default that of `out`, or the generator's.
    out : array, optional
        A writable array to fill. It determines the library and the device.
    shard : slice or tuple of slices, optional
        The part of the draw to compute, as in ``np.s_[10:20]``. It has the values of that part of
        the whole draw. `out` and array parameters then have the shape of the shard.
    check : bool, default True
        Whether an invalid element of an array parameter raises. If False, the host does not wait
        for a GPU, and that element's sample is NaN, -1 or False.

    Returns
    -------
    array or scalar
        `out` if it is given, and otherwise a new array of the generator's library. A NumPy
        generator returns a scalar if `size` is None and the draw has no axis.

    Raises
    ------
    ValueError
        If the shapes or devices of the arguments do not agree.
    TypeError
        If an argument has an unsupported type or dtype.
    """
# What a Dask generator's methods have in place of the entries above.
LAZY_DRAW_DOCS = """
    Parameters
    ----------
    size : int or tuple of ints, optional
        The number or shape of the samples; by default that of the broadcast parameters.
    chunks : int, tuple, dict or str, default "auto"
        The chunk shape, in any form that Dask accepts. It changes no value. By default it is that
        of a Dask parameter with the draw's shape, if there is one.

    Returns
    -------
    dask.array.Array
        A lazy array that equals the draw of an `isorand.Generator` in the same state.
    """
# What the methods that take a user-defined sampler share.
SAMPLER_DOCS = """
    Parameters
    ----------
    sampler : Sampler
        The result of `~isorand.define_sampler`.
    *arguments : scalar or array_like
        The sampler's arguments after ``rng``. Arrays broadcast, unless the sampler indexes them.
        None, booleans and strings reach the sampler unchanged.
    dtype : dtype, optional
        The dtype of the samples; by default the common type of the sampler's results.
    check : bool, default True
        Whether a sample that fails raises. If False, the host does not wait for a GPU, and that
        sample is NaN, -1 or False.
    **keywords : scalar or array_like
        The sampler's keyword arguments.

    Raises
    ------
    ValueError
        If a draw inside the sampler has an invalid parameter.
    TypeError
        If the sampler cannot be traced, as when ``if`` tests a traced number.
    IndexError
        If the sampler indexes an array out of range.
    RuntimeError
        If a loop exceeds the sampler's ``max_iterations``.
    """
REDUCTION_DOCS = """
    Parameters
    ----------
    sample_count : int
        The number of samples for each element of the broadcast arguments. ``1e9`` is accepted.
    bins : int or array_like, default 10
        The number of equal bins in `range`, or the edges of the bins.
    range : (float, float), optional
        The first and the last edge. It is required if `bins` is a number.
    """


def parse_sections(docstring: str) -> Sections:
    """Return the text of each section by heading. The text before the first has the heading ""."""
    # `inspect.cleandoc` would add milliseconds to the import.
    if indentation := _INDENTATION.search(docstring):
        docstring = docstring.replace(indentation[0], "\n")
    summary, *parts = _HEADING.split(f"\n\n{docstring.strip()}")
    return {"": summary.lstrip(), **dict(zip(parts[::2], parts[1::2], strict=True))}


@cache
def _parse_entries(section: str) -> Mapping[str, str]:
    """Return the entries of a section such as Parameters or Raises, by name."""
    entries = _ENTRY_START.split(section) if section else ()
    return {x.partition("\n")[0].partition(" :")[0].lstrip("*"): x for x in entries}


def _get_parameter_names(target: object) -> list[str]:
    """Return the names in the order of the signature, faster than `inspect.signature` does."""
    code = vars(target).get("__init__", target).__code__
    count = code.co_argcount + code.co_kwonlyargcount
    names, variadic_names = list(code.co_varnames[:count]), iter(code.co_varnames[count:])
    if code.co_flags & CO_VARARGS:
        names.insert(code.co_argcount, next(variadic_names))
    return [*names, next(variadic_names)] if code.co_flags & CO_VARKEYWORDS else names


def _describe_distribution(distribution: Distribution) -> Sections:
    """Return the sections that follow from a registry entry."""
    algorithm = distribution.algorithm
    if not isinstance(algorithm, str):
        algorithm = f"{algorithm[1]} in float64; {algorithm[0]} in the other dtypes"
    sections = {"Notes": f"Algorithm: {algorithm.format(engine='unmodified')}."}
    if default := distribution.default_dtype:
        names = ", ".join(x.name for x in distribution.dtypes)
        sections["Parameters"] = (
            f"dtype : {{{names}}}, optional\n    By default that of `out`, or {default}."
        )
    if constraints := [f"    - {format_constraint(x)}" for x in distribution.constraints]:
        lines = "ValueError", "    If a parameter violates one of these constraints:", ""
        sections["Raises"] = "\n".join((*lines, *constraints))
    return sections


def _merge_errors(sections: Iterable[str]) -> str:
    """Return a Raises section with one entry for each exception class."""
    causes: dict[str, list[str]] = {}
    for section in sections:
        for name, entry in _parse_entries(section).items():
            causes.setdefault(name, []).append(entry.partition("\n")[2])
    return "\n".join(f"{name}\n" + "\n\n".join(texts) for name, texts in causes.items())


def merge_sections(parameter_names: Iterable[str], *sources: Sections) -> str:
    """Return the docstring of a function. An earlier source overrides a later one."""
    sections: dict[str, str] = {}
    parameters: dict[str, str] = {}
    for source in reversed(sources):
        sections.update(source)
        parameters.update(_parse_entries(source.get("Parameters", "")))
    sections["Parameters"] = "\n".join(parameters[x] for x in parameter_names if x in parameters)
    sections["Raises"] = _merge_errors(x["Raises"] for x in sources if "Raises" in x)
    sections["Notes"] = "\n\n".join(x["Notes"] for x in sources if "Notes" in x)
    headings = (x for x in dict.fromkeys((*_SECTION_ORDER, *sections)) if x and sections.get(x))
    texts = (f"{x}\n{'-' * len(x)}\n{sections[x]}" for x in headings)
    return "\n\n".join((sources[0][""], *texts))


def _complete_docstring(target: object, *shared: Sections) -> None:
    if target.__doc__:  # `python -OO` removes docstrings
        names = _get_parameter_names(target)
        target.__doc__ = merge_sections(names, parse_sections(target.__doc__), *shared)


def add_shared_docs(*shared_docs: str) -> Callable[[TargetT], TargetT]:
    """Return a decorator that completes the docstring of a function or of a class's constructor."""

    def complete_target(target: TargetT) -> TargetT:
        _complete_docstring(target, *map(parse_sections, shared_docs))
        return target

    return complete_target


def add_method_docs(
    *shared_docs: str, distributions: Mapping[str, Distribution] = {}
) -> Callable[[TargetT], TargetT]:
    """Return a class decorator that completes the docstring of each method that takes `out`."""

    def complete_methods(owner: TargetT) -> TargetT:
        shared = [parse_sections(x) for x in shared_docs]
        for name, method in vars(owner).items():
            is_public = isinstance(method, FunctionType) and not name.startswith("_")
            if is_public and "out" in method.__annotations__:
                own = [_describe_distribution(distributions[name])] if name in distributions else []
                _complete_docstring(method, *own, *shared)
        return owner

    return complete_methods
