"""A pure PyTorch operator for each operation in the registry, under the method's name.

    isorand::gamma(state, size, dtype, device, shard, check, threads, shape, shape_value, ...)

A parameter that may be a number has two arguments, a tensor and a scalar, of which at most one is
given. Exported graphs contain these names and schemas.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

from isorand._core.dynamo import hide_from_dynamo
from isorand._core.integrations.torch.draw_geometry import (
    decode_shard,
    get_core_shape,
    get_shard_shape,
)
from isorand._core.integrations.torch.explicit_state import run_from_state
from isorand._core.integrations.torch.gradients import (
    compute_parameter_gradients,
    load_values,
    save_values,
)
from isorand._core.integrations.torch.state_operators import (
    LIBRARY,
    TRANSFORM_DISPATCH_KEY,
    define_operator,
    move_batch_axis,
)
from isorand._core.operations.gradients import DIFFERENTIABLE_PARAMETERS, SAMPLE_READING_METHODS
from isorand._core.operations.operation import Operation, Role
from isorand._core.operations.registry import OPERATIONS


class DrawOptions(NamedTuple):
    """The arguments of every sampler operator, which precede the parameters."""

    state: Any
    size: Sequence[int]  # of the whole draw, without the axes of one sample
    dtype: torch.dtype
    device: torch.device
    shard: Sequence[int] | None  # as from `encode_shard`
    check: bool
    threads: int | None

    def draw_samples(self, operation: Operation, arguments: dict[str, Any]) -> torch.Tensor:
        return run_from_state(
            operation,
            self.state,
            arguments,
            self.device,
            size=tuple(self.size),
            dtype=self.dtype,
            shard=decode_shard(self.shard),
            check=self.check,
            thread_count=self.threads,
        )

    def add_batch_axis(self, batch_size: int, state_axis: int | None) -> "DrawOptions":
        """Return the options of a draw that has vmap's rows as its first axis."""
        state, is_shared = self.state, state_axis is None
        return self._replace(
            state=state.expand(batch_size, *state.shape)
            if is_shared
            else state.movedim(state_axis, 0),
            size=[batch_size, *self.size],
            shard=None if self.shard is None else [0, batch_size, 1, *self.shard],
        )


OPTION_COUNT = len(DrawOptions._fields)
OPTIONS_SCHEMA = (
    "Tensor state, SymInt[] size, ScalarType dtype, Device device, SymInt[]? shard, bool check, "
    "int? threads"
)
_OPTION_TYPES = {
    "distinct_count": "int?",
    "endpoint": "bool",
    "replace": "bool",
    "tol": "float",
    "x": "SymInt",
}
OPERAND_TYPE = "operand"  # a tensor and a scalar


class OperatorParameter(NamedTuple):
    name: str
    schema_type: str
    core_ndim: int = 0
    is_integer: bool = False
    is_broadcast: bool = False  # whether its leading axes broadcast against `size`


def _list_parameters(operation: Operation) -> tuple[OperatorParameter, ...]:
    if operation.name == "choice":  # `bind_arguments` selects how a plan takes the item count
        return (
            OperatorParameter("a", "SymInt"),
            OperatorParameter("replace", "bool"),
            OperatorParameter("p", "Tensor?", core_ndim=1),
        )
    parameters = []
    for name, x in operation.parameters.items():
        if x.is_numeric:
            schema_type = "Tensor?" if x.core_ndim else OPERAND_TYPE
            traits = x.core_ndim, x.role is Role.INTEGER, not x.is_scalar
            parameters.append(OperatorParameter(name, schema_type, *traits))
        elif x.role is Role.OPTION:
            parameters.append(OperatorParameter(name, _OPTION_TYPES.get(name, "str")))
    return tuple(parameters)


OPERATOR_PARAMETERS = {name: _list_parameters(x) for name, x in OPERATIONS.items()}


def describe_missing_derivative(method_name: str, name: str) -> str:
    return (
        f"{name} requires grad, but {method_name} has no derivative with respect to it; pass "
        f"{name}.detach(), or draw under torch.no_grad()"
    )


class _SamplerOperator:
    def __init__(self, operation: Operation) -> None:
        self._operation, self._name = operation, operation.name
        self._parameters = OPERATOR_PARAMETERS[self._name]
        self._indices: dict[str, int] = {}  # of each parameter's first argument
        declarations: list[str] = []
        for name, schema_type, *_ in self._parameters:
            self._indices[name] = OPTION_COUNT + len(declarations)
            if schema_type == OPERAND_TYPE:
                declarations += f"Tensor? {name}", f"Scalar? {name}_value"
            else:
                declarations.append(f"{schema_type} {name}")
        self._schema = f"({', '.join([OPTIONS_SCHEMA, *declarations])}) -> Tensor"

    def _unpack_inputs(self, inputs: Sequence[object]) -> tuple[DrawOptions, dict[str, Any]]:
        arguments = {}
        for name, schema_type, *_ in self._parameters:
            value = inputs[index := self._indices[name]]
            is_number = value is None and schema_type == OPERAND_TYPE
            arguments[name] = inputs[index + 1] if is_number else value
        return DrawOptions._make(inputs[:OPTION_COUNT]), arguments

    def _call_operator(self, *inputs: object) -> torch.Tensor:
        return getattr(torch.ops.isorand, self._name).default(*inputs)

    @hide_from_dynamo
    def _draw_samples(self, *inputs: object) -> torch.Tensor:
        operation, (options, arguments) = self._operation, self._unpack_inputs(inputs)
        if self._name == "choice":
            values = operation.bind_arguments(arguments)
            arguments = dict(zip(operation.parameters, values, strict=True))
        return options.draw_samples(operation, arguments)

    def _allocate_samples(self, *inputs: object) -> torch.Tensor:
        options, arguments = self._unpack_inputs(inputs)
        shape = get_shard_shape(options.size, options.shard) + get_core_shape(self._name, arguments)
        return torch.empty(shape, dtype=options.dtype, device=options.device)

    def _draw_batches(
        self, info: Any, batch_axes: tuple[Any, ...], *inputs: Any
    ) -> tuple[torch.Tensor, int]:
        """The vmap rule. Rows that share a state get the same random words."""
        batch_size, (options, _) = info.batch_size, self._unpack_inputs(inputs)
        sample_ndim, batched = len(get_shard_shape(options.size, options.shard)), list(inputs)
        for parameter in self._parameters:
            index = self._indices[parameter.name]
            if batch_axes[index] is None:
                continue
            if not parameter.is_broadcast:
                return self._draw_each_row(batch_size, batch_axes, inputs), 0
            tensor = inputs[index].to(options.device)  # each row may be a 0-d CPU tensor
            ndim = sample_ndim + parameter.core_ndim
            batched[index] = move_batch_axis(tensor, batch_axes[index], ndim)
        batched[:OPTION_COUNT] = options.add_batch_axis(batch_size, batch_axes[0])
        return self._call_operator(*batched), 0

    def _draw_each_row(
        self, batch_size: int, axes: Sequence[Any], inputs: Sequence[Any]
    ) -> torch.Tensor:
        rows = (
            [
                x.select(axis, row_index) if isinstance(axis, int) else x
                for x, axis in zip(inputs, axes, strict=True)
            ]
            for row_index in range(batch_size)
        )
        return torch.stack([self._call_operator(*row) for row in rows])

    def _save_inputs(self, ctx: Any, inputs: tuple[object, ...], output: torch.Tensor) -> None:
        save_values(ctx, (output if self._name in SAMPLE_READING_METHODS else None, *inputs))

    def _compute_input_gradients(
        self, ctx: Any, grad_output: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        samples, *inputs = load_values(ctx)
        options, arguments = self._unpack_inputs(inputs)
        names = [name for name, index in self._indices.items() if ctx.needs_input_grad[index]]
        for name in names:
            if (self._name, name) not in DIFFERENTIABLE_PARAMETERS:
                raise ValueError(describe_missing_derivative(self._name, name))
        gradients = compute_parameter_gradients(
            self._name,
            options.state,
            arguments,
            samples,
            grad_output,
            names,
            size=options.size,
            shard=decode_shard(options.shard),
            check=options.check,
        )
        gradients_by_index = {self._indices[name]: x for name, x in gradients.items()}
        return tuple(gradients_by_index.get(index) for index in range(len(inputs)))

    def _reject_tangents(self, *_: object) -> None:
        raise ValueError(
            f"a parameter of {self._name} has a forward-mode tangent, but samples have only "
            "reverse-mode derivatives; use torch.func.grad, vjp or jacrev, or detach the parameter"
        )

    def _apply_transforms(self, function: Any, *inputs: Any) -> torch.Tensor:
        interpreter = retrieve_current_functorch_interpreter()
        if interpreter.key() != torch._C._functorch.TransformType.Functionalize:
            return function.apply(*inputs)
        context = FunctorchFunctionalizeAPI(interpreter)  # an autograd function has no such rule
        unwrapped_inputs = context.unwrap_tensors(inputs)
        with context.redispatch_to_next():
            return context.wrap_tensors(self._call_operator(*unwrapped_inputs))

    def register_operator(self) -> None:
        name = self._name
        define_operator(name, self._schema, self._draw_samples, self._allocate_samples)
        if any(x.is_numeric for x in self._operation.parameters.values()):
            torch.library.register_autograd(
                f"isorand::{name}",
                self._compute_input_gradients,
                setup_context=self._save_inputs,
                lib=LIBRARY,
            )
        # `torch.func.grad` rejects the function that `register_autograd` generates.
        rules: dict[str, Callable[..., object]] = {
            "forward": self._call_operator,
            "setup_context": self._save_inputs,
            "backward": self._compute_input_gradients,
            "jvp": self._reject_tangents,
            "vmap": self._draw_batches,
        }
        members = {key: staticmethod(rule) for key, rule in rules.items()}
        function: Any = type(f"isorand_{name}", (torch.autograd.Function,), members)
        LIBRARY.impl(name, partial(self._apply_transforms, function), TRANSFORM_DISPATCH_KEY)


for _operation in OPERATIONS.values():
    _SamplerOperator(_operation).register_operator()
