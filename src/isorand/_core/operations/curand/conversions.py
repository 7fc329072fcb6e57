"""cuRAND's conversions of words to elements. Its uniforms lie in (0, 1]."""

import math
from collections.abc import Callable, Sequence

from isorand._core.dsl import (
    F32,
    F64,
    I32,
    U32,
    U64,
    Type,
    Value,
    fma,
    minimum,
    update_masked_lanes,
)
from isorand._core.dsl.vectors import interleave_lanes, join_words
from isorand._core.dtypes import DType
from isorand._core.engines.jump_ahead import JumpableEngine
from isorand._core.engines.mrg32k3a import MRG32K3A
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import convert_fixed_point, convert_integral_float, floor
from isorand._core.math.exponential import exp, exp_in_range, is_exp_out_of_range
from isorand._core.math.quantile import compute_box_muller_radius, compute_normal_quantile
from isorand._core.math.trigonometry import compute_sin_cos
from isorand._core.operations.curand.poisson import create_poisson_converter, get_high_word

NORMAL_METHODS = ("normal", "lognormal")


def _convert_to_float32_uniform(word: Value) -> Value:
    return fma(word.convert_to(F32), 2**-32, 2**-33)


def _transform_standard_normal(method: str, z: Value, parameters: Sequence[Value]) -> Value:
    mean, stddev = (parameter.convert_to(z.type) for parameter in parameters)
    x = fma(z, stddev, mean)
    return (
        x
        if method == "normal"
        else update_masked_lanes(is_exp_out_of_range(x), lambda: exp(x), exp_in_range(x))
    )


def count_words_per_element(engine: JumpableEngine, dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 and engine is not MRG32K3A else 1


def _convert_to_uniforms(
    engine: JumpableEngine, words: Sequence[Value], real_type: Type
) -> list[Value]:
    if engine is MRG32K3A:
        return [(z.convert_to(F64) * 2.3283065498378288e-10).convert_to(real_type) for z in words]
    if real_type == F32:
        return [_convert_to_float32_uniform(word) for word in words]
    pairs = zip(words[::2], words[1::2], strict=True)
    return [
        convert_fixed_point(join_words(y >> 11, x ^ y << 21), 53, centered=True) for x, y in pairs
    ]


def convert_subsequence_words(
    engine: JumpableEngine,
    method: str,
    dtype: DType,
    words: Sequence[Value],
    parameters: Sequence[Value],
) -> Value:
    """Convert consecutive `words` of each lane's subsequence to elements, in lane-major order."""
    if method == "bits":
        if engine is MRG32K3A:
            scaled_words = (floor(z.convert_to(F64) * 1.000000048662) for z in words)
            words = [convert_integral_float(minimum(x, 2**32 - 1), U32) for x in scaled_words]
        return interleave_lanes(words).bitcast_to(dtype.storage_type)
    real_type = dtype.storage_type
    uniforms = _convert_to_uniforms(engine, words, real_type)
    if method == "uniform":
        return interleave_lanes(uniforms)
    # Box-Muller. The angle is rounded as in cuRAND, which changes a result by a few ulps.
    if real_type == F64 or engine is MRG32K3A:
        angle = interleave_lanes(uniforms[1::2]) * (2 if real_type == F64 else math.tau)
    else:
        angle = (
            interleave_lanes(words[1::2]).convert_to(F32) * (math.tau * 2**-32) + math.tau * 2**-33
        )
    radius = compute_box_muller_radius(interleave_lanes(uniforms[::2]))
    return _transform_standard_normal(
        method, interleave_lanes([radius * x for x in compute_sin_cos(angle)]), parameters
    )


def create_word_converter(
    context: KernelContext, method: str, dtype: DType, parameters: Sequence[Value]
) -> Callable[[Value], Value]:
    """Return the converter of MTGP32 and Sobol, which use one word for each element."""
    real_type = dtype.storage_type

    def convert_to_uniform(word: Value) -> Value:
        if real_type == F32:
            return _convert_to_float32_uniform(get_high_word(word))
        if word.type == U64:
            return convert_fixed_point(word >> 11, 53, centered=True)
        return fma((word ^ 2**31).bitcast_to(I32).convert_to(F64), 2**-32, 0.5 + 2**-32)

    def convert_to_normal(word: Value) -> Value:
        if real_type == F64 and word.type == U64:
            s = convert_fixed_point(word >> 11, 53, signed=True, centered=True)
        else:
            s = fma(get_high_word(word).bitcast_to(I32).convert_to(real_type), 2**-32, 2**-33)
        return _transform_standard_normal(method, compute_normal_quantile(s), parameters)

    if method.endswith("poisson"):
        return create_poisson_converter(context, method, dtype, *parameters)
    if method == "bits":
        return lambda word: word.bitcast_to(dtype.storage_type)
    return convert_to_uniform if method == "uniform" else convert_to_normal
