"""Distribution parameters in a kernel: widening, validation, and the call to the sampler."""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import compress

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dsl import BOOL, F64, I64, I128, U64, Value, constant, where
from isorand._core.dtypes import DType
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.kernels.argument_block import ArgumentReader, ElementwiseKernelSpec
from isorand._core.kernels.array_access import ArrayArgument
from isorand._core.kernels.target import KernelTarget
from isorand._core.math.casts import convert_from_storage, convert_to_storage, floor

# Represents a float that is not an integer. It is outside the range of every integer dtype, so some
# constraint rejects it.
_NON_INTEGER_SENTINEL = -(2**100)


def widen_parameter(element: Value, dtype: DType, kind: ParameterKind) -> Value:
    """Convert an array `element` to F64 or I128, the types of scalars and constraints."""
    return widen_number(convert_from_storage(element, dtype), kind)


def widen_number(number: Value, kind: ParameterKind) -> Value:
    """`widen_parameter` for a value that is not in a storage type."""
    if kind is not ParameterKind.INTEGER:
        return number.convert_to(F64)
    if number.type.kind != "f":
        return number.convert_to(I128)
    number = number.convert_to(F64)
    integer = where(
        number < 0, number.convert_to(I64).convert_to(I128), number.convert_to(U64).convert_to(I128)
    )
    is_integer = (floor(number) == number) & (number >= -(2**63)) & (number < 2**64)
    return where(
        is_integer,
        integer,
        where(number == 2**64, integer.make_constant(2**64), _NON_INTEGER_SENTINEL),
    )


def evaluate_constraints(
    distribution: Distribution,
    dtype: DType,
    values: Sequence[Value],
    parameter_names: Collection[str] | None = None,
) -> Value:
    """Return a mask of the lanes whose `values` satisfy the distribution's constraints.

    If `parameter_names` is given, only constraints that involve one of them are evaluated.
    """
    values_by_name = dict(zip(distribution.parameters, values, strict=True))
    constraints = [
        x
        for x in distribution.constraints
        if parameter_names is None or set(x.parameter_names) & set(parameter_names)
    ]
    results = [
        constraint.predicate(dtype, *map(values_by_name.get, constraint.parameter_names))
        for constraint in constraints
    ]
    return reduce(operator.and_, results, constant(True, BOOL))


class ParameterArguments:
    """The parameters in the argument block of an `ElementwiseKernelSpec`."""

    def __init__(
        self, reader: ArgumentReader, spec: ElementwiseKernelSpec, target: KernelTarget
    ) -> None:
        self._distribution, self._dtype = spec.distribution, spec.out.dtype
        kinds = self._distribution.parameters
        self.array_names = list(compress(kinds, spec.parameters))
        self.sources = [
            ArrayArgument(reader, access, target) if access else reader.read_scalar(kind)
            for access, kind in zip(spec.parameters, kinds.values(), strict=True)
        ]

    def load_values(
        self, load_array: Callable[[ArrayArgument], Value]
    ) -> tuple[list[Value], Value]:
        """Return the parameter values, and a mask of the lanes that satisfy the constraints."""
        kinds = self._distribution.parameters.values()
        values = [
            widen_parameter(load_array(source), source.dtype, kind)
            if isinstance(source, ArrayArgument)
            else source
            for source, kind in zip(self.sources, kinds, strict=True)
        ]
        # The host checks the constraints that involve only scalars.
        is_valid = evaluate_constraints(self._distribution, self._dtype, values, self.array_names)
        return values, is_valid


def sample_distribution(
    distribution: Distribution, context: SamplingContext, values: Sequence[Value]
) -> Value:
    """Sample one output element for each lane, in the storage type of `context.dtype`."""
    kinds = zip(values, distribution.parameters.values(), strict=True)
    arguments = [
        value.convert_to(context.float_type) if kind is ParameterKind.REAL else value
        for value, kind in kinds
    ]
    value = distribution.sampler(context, *arguments)
    return (
        value
        if value.type == context.dtype.storage_type
        else convert_to_storage(value, context.dtype)
    )
