"""`Operation`: what a sampling method declares, independently of any array's memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from isorand._core.arrays.view import CPU
from isorand._core.distributions.base import Constraint, ParameterKind
from isorand._core.dtypes import FLOAT_DTYPES, DType, resolve_dtype
from isorand._core.engines.registry import DEFAULT_ENGINE
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.shapes import resolve_output_shape
from isorand._core.runtime.launch_plan import LaunchPlan, OutputSpec, ScalarCheck, Shape
from isorand.errors import UnsupportedError


class Role(IntEnum):
    """How the dispatcher treats an argument."""

    REAL = 0  # a number or an array; a plan holds a reference to it
    INTEGER = 1  # likewise, but it must be an exact integer
    OPTION = 2  # a constant that is part of the plan cache key
    PLACEMENT = 3  # an `ArrayPlacement` for the output, in place of the generator's
    CALLBACK = 4  # maps the samples to the result; if it raises, the offset is rolled back
    OFFSET = 5  # the position to draw at, which leaves the generator's offset unchanged
    WORKSPACE = 6  # the caller's array, in place of an allocation
    STATE = 7  # a tuple of the key, c3 and position to draw at, in place of the generator's
    DYNAMIC = 8  # only in a dispatcher: the argument's type selects one of the first three


class Parameter(NamedTuple):
    role: Role
    core_ndim: int = 0  # the trailing axes that belong to one sample
    is_optional: bool = False  # whether it may be None
    is_scalar: bool = False  # whether an array is an error
    # A plan is specialized for a scalar with exactly this value, such as a temperature of 1.
    special_value: float | None = None
    # For an option: validates (value, name), and returns the canonical value.
    convert: Callable[[Any, str], Hashable] | None = None
    # For an option that precedes all arrays: whether None makes the plan elementwise, and so able
    # to serve every size.
    is_elementwise_if_none: bool = False
    is_written: bool = False  # whether kernels update this array, which is not the output
    is_grid_size: bool = False  # whether the host reads this integer to size a launch

    @classmethod
    def from_kind(cls, kind: ParameterKind) -> "Parameter":
        return cls(Role.INTEGER if kind is ParameterKind.INTEGER else Role.REAL)

    @property
    def is_numeric(self) -> bool:
        return self.role <= Role.INTEGER

    @property
    def kind(self) -> ParameterKind:
        return ParameterKind.INTEGER if self.role is Role.INTEGER else ParameterKind.DOUBLE


class CallSpec(NamedTuple):
    """A call without its data."""

    # Each is an `ArraySpec`, a `Reference` to a scalar, or a constant.
    arguments: Mapping[str, Any]
    default_dtype: DType  # the generator's float dtype
    device: int = CPU
    size: Any = None
    dtype: Any = None
    shard: Any = None
    out: ArraySpec | None = None
    batched_keys: ArraySpec | None = None  # its last axis holds a key and a c3
    check: bool = True
    engine: str = DEFAULT_ENGINE

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batched keys, which every output's starts with."""
        return () if self.batched_keys is None else self.batched_keys.shape[:-1]

    def select_dtype(self, allowed: Sequence[DType], default: DType | None = None) -> DType:
        """Return `dtype`, else that of `out`, else `default`, else the first allowed one."""
        out = self.out
        fallback = out.dtype if out else default or allowed[0]
        dtype = fallback if self.dtype is None else resolve_dtype(self.dtype)
        if out and out.dtype is not dtype:
            raise TypeError(f"out has dtype {out.dtype}, but dtype={dtype} was requested")
        if dtype not in allowed:
            subject, names = "the dtype of out" if out else "dtype", ", ".join(map(str, allowed))
            raise UnsupportedError(f"{subject} must be one of {names}; got {dtype}")
        return dtype

    def select_float_dtype(self) -> DType:
        return self.select_dtype(FLOAT_DTYPES, self.default_dtype)

    def infer_output(
        self,
        dtype: DType,
        parameter_shapes: Mapping[str, Shape],
        core_shape: Shape = (),
        positions_per_sample: int = 1,
        shape_noun: str = "batch shape",
    ) -> OutputSpec:
        """Broadcast `size`, `out` and the parameters' shapes without their core axes."""
        out = self.out
        out_shape = out and out.shape[: max(len(out.shape) - len(core_shape), 0)]
        global_shape, shard = resolve_output_shape(
            self.size, self.shard, out_shape, self.batch_shape, parameter_shapes, shape_noun
        )
        output = OutputSpec(global_shape, shard, dtype, core_shape, positions_per_sample)
        if out and out.shape != output.shape:
            source = "the draw" if core_shape else "size" if self.shard is None else "the shard"
            raise ValueError(f"out has shape {out.shape}, but {source} has {output.shape}")
        return output

    def get_vectors(self, name: str) -> ArraySpec:
        """Return an array argument whose last axis is not empty."""
        array = self.arguments[name]
        if not isinstance(array, ArraySpec) or not array.shape:
            raise ValueError(f"{name} must be a sequence or an array; got one number")
        if not array.shape[-1]:
            raise ValueError(f"{name} must not be empty; got shape {array.shape}")
        return array


def create_scalar_check(
    constraints: Sequence[Constraint], dtype: DType, values: Mapping[str, Any]
) -> ScalarCheck | None:
    """Select the constraints whose operands are all scalars. Kernels check the others."""
    scalars = {k: x for k, x in values.items() if not (x is None or isinstance(x, ArraySpec))}
    selected = tuple(x for x in constraints if scalars.keys() >= set(x.parameter_names))
    return ScalarCheck(selected, dtype, scalars) if selected else None


class Operation(ABC):
    """Its methods are pure: they see shapes and references, and never a pointer or a scalar."""

    name: str
    parameters: Mapping[str, Parameter]
    algorithm = ""  # for `Plan.info`
    is_elementwise = False  # if so, `out` may be a DTensor or overlap a parameter
    # If so, a parameter with exactly the elements of `out` has its address, and needs no copy.
    supports_in_place = False
    has_opaque_output = False  # if so, `out` is viewed as bytes, on one more axis
    # If so, the caller supplies the Philox state, and any `out` is new. The call is then valid
    # under any transformation, and needs no draw hook but the one that finds the CUDA stream.
    is_stateless = False
    # If so, native code accepts tensors that require grad: the caller supplies the derivative.
    ignores_gradients = False
    can_fail_with_scalars = False  # if so, `check` applies without array parameters too

    @abstractmethod
    def infer_output(self, call: CallSpec) -> OutputSpec:
        """Validate shapes, dtypes and options, and return the output's specification."""

    @abstractmethod
    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        """Add the kernel launches that fill `builder.out`."""

    def has_elementwise_plan(self, arguments: Mapping[str, Any]) -> bool:
        return self.is_elementwise or any(
            x.is_elementwise_if_none and arguments[name] is None
            for name, x in self.parameters.items()
        )

    def round_up_call(self, call: CallSpec, output: OutputSpec) -> CallSpec | None:
        """Return a call at least as large as `call`, whose size-generic plan also serves `call`."""
        return None

    def get_scalar_check(self, call: CallSpec, output: OutputSpec) -> ScalarCheck | None:
        return None

    def describe_algorithm(self, call: CallSpec, output: OutputSpec) -> tuple[str, str]:
        """Return the algorithm's name and the precision of its arithmetic, for `Plan.info`."""
        return self.algorithm, f"float{output.dtype.compute_dtype.storage_type.bits}"

    def bind_arguments(self, method_arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """Map a public method's arguments, by name, to this operation's."""
        return tuple(method_arguments.get(name) for name in self.parameters)

    def build_plan(
        self,
        call: CallSpec,
        output: OutputSpec,
        is_size_generic: bool = False,
        is_indirect: bool = False,
    ) -> LaunchPlan:
        """With `is_indirect`, kernels load the generator's state from device memory."""
        builder = PlanBuilder(
            output,
            call.device,
            call.out,
            call.batched_keys,
            call.check,
            is_size_generic,
            is_indirect,
            call.engine,
        )
        self.add_launches(builder, call.arguments)
        return builder.create_plan(self.get_scalar_check(call, output))
