"""Forward- and reverse-mode rules, from the kernels that give PyTorch's gradients.

A gradient kernel multiplies its `grad_output` by the samples' derivative, elementwise. That map is
linear and is its own transpose, so one kernel serves tangents and cotangents. For vectors and
matrices, linear JAX functions combine its results, and JAX transposes those.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from isorand._core.derivatives.registry import LINEAR_METHODS
from isorand._core.integrations.jax.descriptor import (
    ARRAY,
    CallDescriptor,
    WindowAxis,
    infer_output,
)
from isorand._core.integrations.jax.primitive import Call, convert_scalars, draw_primitive
from isorand._core.operations import gradients
from isorand._core.operations.gaussian import get_tolerance
from isorand._core.operations.operation import Operation
from isorand._core.operations.registry import OPERATIONS

# The method and the parameter of each operation that is linear in its `grad_output`.
_PRODUCT_KEYS: dict[Operation, tuple[str, str]] = {
    **{operation: key for key, operation in gradients.PRODUCT_OPERATIONS.items() if operation},
    gradients.DIRICHLET_PRODUCT_OPERATION: ("dirichlet", "alpha"),
    gradients.BARTLETT_GRADIENT_OPERATION: ("wishart", "df"),
}
_multiply_matrices = partial(jnp.matmul, precision="highest")  # a GPU would default to TF32


def _get_compute_dtype(call: Call) -> str:
    return infer_output(call.descriptor).dtype.compute_dtype.name


def _broadcast_like(tangent: Any, like: Any) -> Any:
    return jnp.broadcast_to(tangent, like.shape, out_sharding=jax.typeof(like).sharding)


def _draw_elements(
    call: Call, operation: Operation, core_shape: tuple[int, ...], **arguments: Any
) -> Any:
    """Run the elementwise `operation` on the positions of `call`, `core_shape` for each sample."""
    size, window = call.descriptor.size, call.descriptor.window
    assert size is not None
    return call.replace_operation(
        operation,
        arguments,
        size=(*size, *core_shape),
        window=window and (*window, *(WindowAxis(length, 1) for length in core_shape)),
        dtype=_get_compute_dtype(call),
    ).bind_primitive()


def _differentiate_elementwise(call: Call, samples: Any, name: str, tangent: Any) -> Any:
    tangent = _broadcast_like(tangent, samples)
    operation = gradients.PRODUCT_OPERATIONS[call.descriptor.operation.name, name]
    if operation is None:
        return tangent
    # 16 bits are too coarse, so for 0.0 the kernel regenerates the samples.
    samples = samples if samples.dtype == tangent.dtype else 0.0
    return _draw_elements(call, operation, (), samples=samples, grad_output=tangent)


def _differentiate_dirichlet(call: Call, samples: Any, name: str, tangent: Any) -> Any:
    terms = _draw_elements(
        call,
        gradients.DIRICHLET_PRODUCT_OPERATION,
        samples.shape[-1:],
        grad_output=_broadcast_like(tangent, samples),
        pivot=0.0,
        remainder=0.0,
        samples=samples,
    )
    terms -= samples.astype(terms.dtype) * terms.sum(-1, keepdims=True)
    # The largest share's tangent cancels if that share is near 1, but all tangents sum to 0.
    is_largest = jnp.arange(samples.shape[-1]) == samples.argmax(-1, keepdims=True)
    others = jnp.where(is_largest, 0, terms)
    return jnp.where(is_largest, -others.sum(-1, keepdims=True), others)


def _compute_factor(call: Call, name: str, is_inverse: bool = False) -> Any:
    """Return the draw's F, for which F'F is the argument `name`, or the inverse of F."""
    arguments = {
        "matrices": call.arguments[name],
        "tolerance": get_tolerance(call.arguments),
        "is_inverse": is_inverse,
    }
    fields = {"size": None, "window": None, "dtype": _get_compute_dtype(call)}
    call = call._replace(keys=None)
    return call.replace_operation(gradients.FACTOR_OPERATION, arguments, **fields).bind_primitive()


def _differentiate_factor(call: Call, name: str, tangent: Any) -> Any:
    """Return the tangent of F, at a constant pivot order (Murray, 2016)."""
    inverse = _compute_factor(call, name, is_inverse=True)
    whitened = reduce(_multiply_matrices, [inverse.mT, (tangent + tangent.mT) / 2, inverse])
    size = tangent.shape[-1]
    weights = (np.tri(size).T - np.eye(size) / 2).astype(tangent.dtype)
    return _multiply_matrices(whitened * weights, _compute_factor(call, name))


def _differentiate_multivariate_normal(call: Call, samples: Any, name: str, tangent: Any) -> Any:
    if name == "mean":
        return _broadcast_like(tangent, samples)
    right = tangent.mT if name == "factor" else _differentiate_factor(call, name, tangent)
    normals = _draw_elements(call, OPERATIONS["standard_normal"], right.shape[-2:-1])
    return jnp.einsum("...i,...ij->...j", normals, right, precision="highest")


def _differentiate_wishart(call: Call, samples: Any, name: str, tangent: Any) -> Any:
    """The samples are R'R, for R = U F and Bartlett's U."""
    indices = np.arange(samples.shape[-1], dtype=np.int32)
    draw_triangles = partial(
        _draw_elements, call, core_shape=samples.shape[-2:], row=indices[:, None], column=indices
    )
    triangles, factor = draw_triangles(gradients.BARTLETT_OPERATION), _compute_factor(call, "scale")
    if name == "df":
        grad_output = _broadcast_like(tangent, triangles)
        left = draw_triangles(gradients.BARTLETT_GRADIENT_OPERATION, grad_output=grad_output)
        root_tangents = _multiply_matrices(left, factor)
    else:
        root_tangents = _multiply_matrices(triangles, _differentiate_factor(call, name, tangent))
    half = _multiply_matrices(_multiply_matrices(triangles, factor).mT, root_tangents)
    return half + half.mT


_COMPOUND_RULES: Mapping[str, Callable[[Call, Any, str, Any], Any]] = {
    "dirichlet": _differentiate_dirichlet,
    "multivariate_normal": _differentiate_multivariate_normal,
    "wishart": _differentiate_wishart,
}


def _raise_second_derivative_error(method_name: str) -> None:
    raise NotImplementedError(
        f"the second derivative of {method_name} is not implemented; only "
        f"{', '.join(sorted(LINEAR_METHODS))} have one"
    )


def _compute_term(call: Call, samples: Any, name: str, tangent: Any) -> Any:
    """Return the contribution of the argument `name` to the samples' tangent, or None for 0."""
    operation = call.descriptor.operation
    if operation in _PRODUCT_KEYS:
        if name == "grad_output":
            return call.replace_operation(operation, {name: tangent}).bind_primitive()
        if (method_name := _PRODUCT_KEYS[operation][0]) not in LINEAR_METHODS:
            _raise_second_derivative_error(method_name)
        return None
    if operation in gradients.TANGENT_OPERATIONS:
        _raise_second_derivative_error("multivariate_normal and wishart")
    if (operation.name, name) not in gradients.DIFFERENTIABLE_PARAMETERS:
        raise ValueError(
            f"{name} is being differentiated, but {operation.name} has no derivative with respect "
            f"to it; pass jax.lax.stop_gradient({name})"
        )
    differentiate = _COMPOUND_RULES.get(operation.name, _differentiate_elementwise)
    if tangent.dtype != (compute_dtype := _get_compute_dtype(call)):
        tangent = tangent.astype(compute_dtype)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return differentiate(call, samples, name, tangent)


def _compute_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, descriptor: CallDescriptor
) -> tuple[Any, Any]:
    """As in all of JAX, integers have no tangent."""
    primals, tangents = convert_scalars(primals), convert_scalars(tangents)
    samples = draw_primitive.bind(*primals, descriptor=descriptor)
    zero = ad.Zero(jax.typeof(samples).to_tangent_aval())
    has_floats = jnp.issubdtype(samples.dtype, jnp.floating)
    has_floats |= descriptor.operation.name == "draw_tokens"  # the bits of log probabilities
    if not (has_floats and samples.size):
        return samples, zero
    call, tangent_call = (Call.from_operands(descriptor, x) for x in (primals, tangents))
    terms = []
    for _, name, _, argument in descriptor.iterate_arguments():
        tangent = tangent_call.arguments[name]
        is_array = argument.source == ARRAY and type(tangent) is not ad.Zero
        if is_array and tangent.dtype != jax.dtypes.float0:
            terms.append(_compute_term(call, samples, name, tangent))
    terms = [term for term in terms if term is not None]
    return samples, reduce(jnp.add, terms).astype(samples.dtype) if terms else zero


def _transpose_product(cotangent: Any, *operands: Any, descriptor: CallDescriptor) -> list[Any]:
    assert descriptor.operation in _PRODUCT_KEYS
    if type(cotangent) is ad.Zero:
        return [None] * len(operands)
    cotangent, *primals = convert_scalars([cotangent, *operands])
    call = Call.from_operands(descriptor, primals)
    gradient = call.replace_operation(descriptor.operation, {"grad_output": cotangent})
    product = gradient.bind_primitive()
    return [_sum_to_type(product, x.aval) if ad.is_undefined_primal(x) else None for x in operands]


def _sum_to_type(terms: Any, aval: Any) -> Any:
    """vmap may have batched the other operands of a product, but not its `grad_output`."""
    terms = terms.sum(tuple(range(terms.ndim - aval.ndim)))
    axes = tuple(axis for axis, length in enumerate(aval.shape) if length != terms.shape[axis])
    return terms.sum(axes, keepdims=True) if axes else terms


ad.primitive_jvps[draw_primitive] = _compute_jvp
ad.primitive_transposes[draw_primitive] = _transpose_product
