"""Cases for the samplers in users' kernels, and the values that Python gives for them."""

import itertools
import re
from pathlib import Path

import numpy as np

import isorand
from helpers.arrays import get_numpy_dtype
from helpers.ptx import list_inexact_instructions
from helpers.sampler_cases import CASES
from isorand._core.distributions.base import ParameterKind
from isorand._core.distributions.registry import DISTRIBUTIONS

ROOT = Path(__file__).parents[2]
# A seed of more than 64 bits gives a nonzero c3. Both ranges include a carry into counter word 1.
SEED = 2**70 + 5
ALIGNED_OFFSET, UNALIGNED_OFFSET = 2**34 - 512, 2**34 - 515
# The first size reaches the slow paths from the fast ones. Unaligned groups take only slow paths.
SIZE, SMALL_SIZE = 2**17, 2**10
# The distributions that an option of a method selects.
VARIANTS = {
    "integers_with_endpoint": ("integers", {"endpoint": True}),
    "standard_exponential_inv": ("standard_exponential", {"method": "inv"}),
}
EXTREME_FLOATS = (np.nan, np.inf, -np.inf, -1.0, 0.0, 1e-40, 1e30)
EXTREME_INTEGERS = (-1, 0, 2**63 - 1)


def _list_cases(name):
    method, options = VARIANTS.get(name, (name, {}))
    return [x for x in CASES if x.method == method and dict(x.options) == options]


def list_regimes(name, dtype):
    """Return the pinned parameters of `name` for `dtype`, or if there are none, for any dtype."""
    cases = [x for x in _list_cases(name) if x.dtype == dtype] or _list_cases(name)
    return list(dict.fromkeys(x.parameters for x in cases))


def list_pinned_dtypes(name):
    return list(dict.fromkeys(x.dtype for x in _list_cases(name)))


def list_extreme_parameters(name, dtype):
    """Return the first regime with each parameter in turn replaced by each extreme value."""
    regime, kinds = list_regimes(name, dtype)[0], DISTRIBUTIONS[name].parameters.values()
    return [
        (*regime[:index], value, *regime[index + 1 :])
        for index, kind in enumerate(kinds)
        for value in (EXTREME_INTEGERS if kind is ParameterKind.INTEGER else EXTREME_FLOATS)
    ]


def generate_draws(name, dtype):
    """Yield the parameters, offset and size of each draw to compare."""
    for parameters in list_regimes(name, dtype):
        yield parameters, ALIGNED_OFFSET, SIZE
        yield parameters, UNALIGNED_OFFSET, SMALL_SIZE
    for parameters in list_extreme_parameters(name, dtype):
        yield parameters, ALIGNED_OFFSET, SMALL_SIZE


def convert_parameters(name, parameters):
    """Return `parameters` as NumPy scalars of 64 bits."""
    kinds = DISTRIBUTIONS[name].parameters.values()
    return [
        np.float64(x)
        if kind is not ParameterKind.INTEGER
        else np.int64(x)
        if x < 2**63
        else np.uint64(x)
        for x, kind in zip(parameters, kinds, strict=True)
    ]


def create_rng(engine="philox"):
    return isorand.default_rng(SEED, engine=engine)


def compute_expected(name, dtype, parameters, offset, size, engine="philox"):
    """Return the CPU's samples, or NaN, -1 or False if Python rejects `parameters`."""
    rng, (method, options) = create_rng(engine), VARIANTS.get(name, (name, {}))
    rng.offset = offset
    try:
        return getattr(rng, method)(*parameters, size=size, dtype=dtype, **options)
    except (ValueError, OverflowError):
        sentinel = np.nan if "float" in dtype else 0 if dtype == "bool" else -1
        return np.full(size, sentinel).astype(get_numpy_dtype(dtype))


def list_widths(name):
    return [1, 4, 8] if name == "bernoulli" else [1, 4]


def list_manual_blocks(section, language):
    """Return the code blocks in `language` of a section of docs/kernels.md."""
    page = (ROOT / "docs/kernels.md").read_text(encoding="utf-8")
    text = page.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def find_inexact_instructions(ptx):
    """Return the instructions of isorand's assembly that could round differently or flush."""
    assembly = "".join(re.findall(r"// begin inline asm(.*?)// end inline asm", ptx, re.DOTALL))
    assert "mul.wide.u32" in assembly
    return list_inexact_instructions(assembly)


def list_instructions_in_loops(ptx):
    """Return the kernel's text from each label to the last branch back to it."""
    kernel = ptx[ptx.index(".entry") :].split("\n.func")[0]
    labels = re.finditer(r"^(\$L__BB\w+):", kernel, re.MULTILINE)
    loops = [kernel[x.end() : max(x.end(), kernel.rfind(f"{x[1]};"))] for x in labels]
    return set(itertools.chain.from_iterable(re.findall(r"[a-z]+(?:\.\w+)+", x) for x in loops))
