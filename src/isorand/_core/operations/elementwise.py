"""The operations that draw one independent sample for each element."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from isorand._core.distributions.base import Distribution
from isorand._core.distributions.exponential import (
    STANDARD_EXPONENTIAL,
    STANDARD_EXPONENTIAL_BY_INVERSION,
)
from isorand._core.distributions.integers import INTEGERS_EXCLUSIVE, INTEGERS_INCLUSIVE
from isorand._core.engines.registry import ENGINES
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.error_messages import raise_parameter_error
from isorand._core.operations.operation import (
    CallSpec,
    Operation,
    Parameter,
    Role,
    create_scalar_check,
)
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.runtime.launch_plan import OutputSpec, ScalarCheck
from isorand._core.validation import validate_boolean, validate_choice


class ElementwiseOperation(Operation):
    is_elementwise = supports_in_place = True

    def __init__(self, distribution: Distribution) -> None:
        self.name, self._distribution = distribution.name, distribution
        self.parameters = {k: Parameter.from_kind(x) for k, x in distribution.parameters.items()}

    def select_distribution(
        self, arguments: Mapping[str, Any]
    ) -> tuple[Distribution, Mapping[str, Any]]:
        """Return the distribution that the arguments select, and its parameter values."""
        return self._distribution, arguments

    def infer_output(self, call: CallSpec) -> OutputSpec:
        distribution, values = self.select_distribution(call.arguments)
        dtype = call.select_dtype(
            distribution.dtypes, distribution.default_dtype or call.default_dtype
        )
        shapes = {name: x.shape for name, x in values.items() if isinstance(x, ArraySpec)}
        return call.infer_output(dtype, shapes, shape_noun="shape")

    def get_scalar_check(self, call: CallSpec, output: OutputSpec) -> ScalarCheck | None:
        distribution, values = self.select_distribution(call.arguments)
        if not (distribution.validates_empty_output or all(output.global_shape)):
            return None
        return create_scalar_check(distribution.constraints, output.dtype, values)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        distribution, values = self.select_distribution(arguments)
        out = builder.out

        def raise_error(actual: Mapping[str, Any], index: int) -> None:
            shape = actual["out"].shape  # a size-generic plan serves other shapes too
            raise_parameter_error(*self.select_distribution(actual), out.dtype, shape, index)

        if out.size:
            builder.add_elementwise(distribution, out, values, raise_error)

    def describe_algorithm(self, call: CallSpec, output: OutputSpec) -> tuple[str, str]:
        distribution, _ = self.select_distribution(call.arguments)
        bit_count = distribution.get_compute_type(output.dtype).bits
        algorithm = distribution.algorithm
        name = algorithm if isinstance(algorithm, str) else algorithm[bit_count == 64]
        name = name.replace("{engine}", ENGINES[call.engine].algorithm)
        return name, "integer" if self.name in ("bits", "integers") else f"float{bit_count}"


class IntegersOperation(ElementwiseOperation):
    def __init__(self) -> None:
        super().__init__(INTEGERS_EXCLUSIVE)
        self.parameters = {
            "low": Parameter(Role.INTEGER),
            "high": Parameter(Role.INTEGER, is_optional=True),
            "endpoint": Parameter(Role.OPTION, convert=validate_boolean),
        }

    def select_distribution(
        self, arguments: Mapping[str, Any]
    ) -> tuple[Distribution, Mapping[str, Any]]:
        low, high = arguments["low"], arguments["high"]
        bounds = {"low": 0, "high": low} if high is None else {"low": low, "high": high}
        return INTEGERS_INCLUSIVE if arguments["endpoint"] else INTEGERS_EXCLUSIVE, bounds


class StandardExponentialOperation(ElementwiseOperation):
    def __init__(self) -> None:
        super().__init__(STANDARD_EXPONENTIAL)
        convert = partial(validate_choice, choices=("zig", "inv"))
        self.parameters = {"method": Parameter(Role.OPTION, convert=convert)}

    def select_distribution(
        self, arguments: Mapping[str, Any]
    ) -> tuple[Distribution, Mapping[str, Any]]:
        by_inversion = arguments["method"] == "inv"
        return STANDARD_EXPONENTIAL_BY_INVERSION if by_inversion else STANDARD_EXPONENTIAL, {}
