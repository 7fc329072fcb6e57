"""`ProgramDistribution`: a program as an elementwise distribution."""

from dataclasses import dataclass
from functools import cache
from typing import NoReturn

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dsl import Type
from isorand._core.dtypes import DTYPES_BY_NAME, DType
from isorand._core.programs.checks import Check, Stage, generate_checks
from isorand._core.programs.program import Form, Opcode, Program

# The kernel parameter that holds the distance in bytes between the results of one sample.
RESULT_STRIDE = "result.stride"


def _reject_direct_call(*_: object) -> NoReturn:
    raise TypeError("a program has several results and may fail, so only emit_samples emits it")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ProgramDistribution(Distribution):
    program: Program
    failures: tuple[Check, ...]  # the checks of the kernel; failure code i + 1 is `failures[i]`

    def get_compute_type(self, dtype: DType) -> Type:
        return DTYPES_BY_NAME[self.program.float_dtype_name].storage_type


def _list_kernel_parameters(program: Program) -> dict[str, ParameterKind]:
    """A table is passed as its address, and the length and the stride of each axis."""
    parameters: dict[str, ParameterKind] = {}
    for argument in program.arguments:
        if argument.form == Form.TABLE:
            axis_names = argument.get_axis_names("length") + argument.get_axis_names("stride")
            parameters |= dict.fromkeys([argument.name, *axis_names], ParameterKind.INTEGER)
        elif argument.form != Form.OPTION:
            kind = ParameterKind.DOUBLE if argument.is_real else ParameterKind.INTEGER
            parameters[argument.name] = kind
    if program.result_shape:
        parameters[RESULT_STRIDE] = ParameterKind.INTEGER
    return parameters


@cache
def get_distribution(program: Program) -> ProgramDistribution:
    """Return the one distribution of `program`. Kernel specs compare it by identity."""
    failures = tuple(x for x in generate_checks(program) if x.stage is Stage.KERNEL)
    draws = [DISTRIBUTIONS[x.name] for x in program.nodes if x.opcode == Opcode.DRAW]
    has_searches = any(x.describe_discrete for x in draws)
    # A longer vector hides the engine's latency, but loses where lanes wait for each other, and
    # doubles the code of each draw.
    is_uniform = len(draws) <= 3 and not (has_searches or program.has_unbounded_loops)
    return ProgramDistribution(
        "draw_samples",
        _reject_direct_call,
        _list_kernel_parameters(program),
        dtypes=(program.dtype,),
        can_fail=bool(failures),
        has_variable_cost=program.has_variable_cost,
        has_several_results=bool(program.result_shape),
        max_lane_count=64 if is_uniform else 32,
        has_high_register_pressure=has_searches,
        program=program,
        failures=failures,
    )
