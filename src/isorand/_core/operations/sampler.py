"""The operation of one program: a user-defined sampler, traced for the types of its arguments."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, NoReturn

from isorand._core.distributions.base import Constraint, ParameterKind
from isorand._core.dsl import I64, I128, Value
from isorand._core.dtypes import DTYPES_BY_NAME, DType
from isorand._core.kernels.parameters import widen_number
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.error_messages import (
    format_constraint,
    read_element,
    unravel_index,
    validate_constraints,
)
from isorand._core.operations.operation import (
    CallSpec,
    Operation,
    Parameter,
    Role,
    create_scalar_check,
)
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.programs.checks import Check, Stage, generate_checks
from isorand._core.programs.distribution import RESULT_STRIDE, get_distribution
from isorand._core.programs.emission import FAILURE_CODE_BITS
from isorand._core.programs.program import Argument, Form, Node, Opcode, Program
from isorand._core.runtime.launch_plan import OutputSpec, ScalarCheck, Shape

_OPTION_SUFFIXES = "_with_endpoint", "_inv"  # of the distributions that a method's option selects


def _create_parameter(argument: Argument) -> Parameter:
    if argument.form == Form.OPTION:
        return Parameter(Role.OPTION)
    return Parameter(Role.REAL if argument.is_real else Role.INTEGER, core_ndim=argument.ndim)


def _evaluate_on_arguments(
    constraint: Constraint,
    dtype: DType,
    operands: tuple[tuple[float | None, ParameterKind], ...],
    _: DType,
    *arguments: Any,
) -> Any:
    """Evaluate `constraint` on `operands`, of which each None stands for the next argument."""
    remaining, values = iter(arguments), list[Any]()
    for number, kind in operands:
        value = next(remaining) if number is None else number
        if isinstance(value, Value):
            values.append(
                widen_number(value.convert_to(I64) if value.type == I128 else value, kind)
            )
        else:
            values.append(value if kind is ParameterKind.INTEGER else float(value))
    return constraint.predicate(dtype, *values)


class SamplerOperation(Operation):
    """`locations` has the source location of each node that can fail, and otherwise ""."""

    name, algorithm = "draw_samples", "user-defined"

    def __init__(self, program: Program, locations: tuple[str, ...]) -> None:
        self.program, self.locations = program, locations
        self.distribution = get_distribution(program)
        self.parameters = {x.name: _create_parameter(x) for x in program.arguments}
        self.is_elementwise = not (program.table_names or program.result_shape)
        self.can_fail_with_scalars = self.distribution.can_fail
        checks = list(generate_checks(program))
        for check in checks:
            if check.stage is Stage.TRACE:
                self._validate_constants(check)
        self._host_constraints = tuple(
            self._create_host_constraint(x) for x in checks if x.stage is Stage.HOST
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return get_sampler_operation, (self.program, self.locations)

    def _describe_node(self, node_index: int) -> str:
        node, location = self.program.nodes[node_index], self.locations[node_index]
        if node.opcode == Opcode.NARROW:
            return location
        name = node.name
        if node.opcode == Opcode.DRAW:
            for suffix in _OPTION_SUFFIXES:
                name = name.removesuffix(suffix)
        return f"{'rng.' if node.opcode == Opcode.DRAW else ''}{name} at {location}"

    def _unpack_check(self, check: Check) -> tuple[Constraint, DType, list[Node]]:
        assert check.constraint is not None
        nodes = self.program.nodes
        operands = [nodes[x.node_index] for x in check.operands]
        return check.constraint, DTYPES_BY_NAME[nodes[check.node_index].dtype], operands

    def _validate_constants(self, check: Check) -> None:
        constraint, dtype, operands = self._unpack_check(check)
        values = dict(zip(constraint.parameter_names, (x.number for x in operands), strict=True))
        location = f" in {self._describe_node(check.node_index)}"
        validate_constraints([constraint], dtype, values, location)

    def _create_host_constraint(self, check: Check) -> Constraint:
        """Restate a constraint of a draw or a loop as one on the sampler's arguments."""
        constraint, dtype, nodes = self._unpack_check(check)
        operands = tuple(
            (node.number if node.opcode == Opcode.CONSTANT else None, operand.kind)
            for node, operand in zip(nodes, check.operands, strict=True)
        )
        usage = self._describe_node(check.node_index)
        text = f"be valid for {usage}, where {format_constraint(constraint, dtype)}"
        return Constraint(
            tuple(node.name for node in nodes if node.opcode == Opcode.ARGUMENT),
            text.replace("{", "{{").replace("}", "}}"),
            partial(_evaluate_on_arguments, constraint, dtype, operands),
        )

    def get_broadcast_shapes(self, arguments: Mapping[str, Any]) -> dict[str, Shape]:
        """Validate the tables, and return the shapes of the other arrays."""
        for name in self.program.table_names:
            if not arguments[name].size:
                raise ValueError(f"{name} must not be empty; got shape {arguments[name].shape}")
        arrays = {x.name: arguments[x.name] for x in self.program.arguments if x.form == Form.ARRAY}
        return {name: x.shape for name, x in arrays.items() if isinstance(x, ArraySpec)}

    def infer_output(self, call: CallSpec) -> OutputSpec:
        dtype, shapes = (
            call.select_dtype([self.program.dtype]),
            self.get_broadcast_shapes(call.arguments),
        )
        return call.infer_output(dtype, shapes, self.program.result_shape, shape_noun="shape")

    def get_scalar_check(self, call: CallSpec, output: OutputSpec) -> ScalarCheck | None:
        names = {name for x in self._host_constraints for name in x.parameter_names}
        values = {name: value for name, value in call.arguments.items() if name in names}
        return create_scalar_check(self._host_constraints, output.dtype, values)

    def get_kernel_values(
        self, arguments: Mapping[str, Any], result_stride: int = 0
    ) -> dict[str, Any]:
        """Return the value of each of `distribution.parameters`."""
        values = {**arguments, RESULT_STRIDE: result_stride}
        for argument in self.program.arguments:
            if argument.form == Form.TABLE:
                table = arguments[argument.name]
                values[argument.name] = table.address
                values.update(zip(argument.get_axis_names("length"), table.shape, strict=True))
                values.update(zip(argument.get_axis_names("stride"), table.strides, strict=True))
        return {name: values[name] for name in self.distribution.parameters}

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        out, result_stride = builder.out, 0
        if self.program.result_shape:
            result_stride = out.strides[-1]
            out = ArraySpec(out.address, out.shape[:-1], out.strides[:-1], out.dtype)

        def raise_error(actual: Mapping[str, Any], error_word: int) -> None:
            shape = actual["out"].shape  # a size-generic plan serves other shapes too
            sample_shape = shape[:-1] if self.program.result_shape else shape
            self.raise_failure(actual, sample_shape, error_word)

        if out.size:
            values = self.get_kernel_values(arguments, result_stride)
            builder.add_elementwise(self.distribution, out, values, raise_error)

    def raise_failure(
        self, arguments: Mapping[str, Any], shape: Shape, error_word: int
    ) -> NoReturn:
        """Raise for the failure that a kernel has reported among samples of `shape`."""
        flat_index, failure_code = divmod(error_word, 1 << FAILURE_CODE_BITS)
        program, check = self.program, self.distribution.failures[failure_code - 1]
        values = [
            f"{x.name}={read_element(arguments[x.name], shape, flat_index)[0]}"
            for x in program.arguments
            if x.form in (Form.SCALAR, Form.ARRAY)
        ]
        sample = f"the sample at index {unravel_index(flat_index, shape)}"
        sample += f", which has {', '.join(values)}" if values else ""
        node = program.nodes[check.node_index]
        if node.opcode == Opcode.LOOKUP:
            raise IndexError(
                f"an index into {self._describe_node(check.node_index)} is out of bounds for shape "
                f"{arguments[node.name].shape} in {sample}"
            )
        if node.opcode == Opcode.CONDITION:
            raise RuntimeError(
                f"{self._describe_node(node.scope)} did not end within "
                f"{program.get_iteration_limit(node.scope)} iterations, which nested loops share, "
                f"in {sample}; correct its condition, or pass max_iterations to define_sampler"
            )
        constraint, dtype, _ = self._unpack_check(check)
        raise ValueError(
            f"{format_constraint(constraint, dtype)} in {self._describe_node(check.node_index)}; "
            f"that fails for {sample}"
        )

    def describe_algorithm(self, call: CallSpec, output: OutputSpec) -> tuple[str, str]:
        return self.algorithm, self.program.float_dtype_name


@lru_cache(maxsize=1024)
def get_sampler_operation(program: Program, locations: tuple[str, ...]) -> SamplerOperation:
    """Return the same operation for equal programs, so that they share plans."""
    return SamplerOperation(program, locations)
