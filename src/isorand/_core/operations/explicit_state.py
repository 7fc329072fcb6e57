"""Running an operation from a Philox state that the caller supplies, not from a generator's."""

from collections.abc import Mapping
from typing import Any

from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.runtime.launch_plan import OutputSpec, ScalarCheck


class ExplicitStateOperation(Operation):
    """`operation` with a temporary `GeneratorState`, which makes the call a pure function.

    Its last parameter, `state_address`, is None or the address of a `PhiloxState` on the device.
    """

    is_stateless = True

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self.name, self.is_elementwise = operation.name, operation.is_elementwise
        self.can_fail_with_scalars = operation.can_fail_with_scalars
        self.parameters = {
            **operation.parameters,
            "state_address": Parameter(Role.INTEGER, is_optional=True),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        return self._operation.infer_output(call._replace(arguments=_drop_address(call.arguments)))

    def get_scalar_check(self, call: CallSpec, output: OutputSpec) -> ScalarCheck | None:
        call = call._replace(arguments=_drop_address(call.arguments))
        return self._operation.get_scalar_check(call, output)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        builder.state_address = arguments["state_address"]
        self._operation.add_launches(builder, _drop_address(arguments))


def _drop_address(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name != "state_address"}
