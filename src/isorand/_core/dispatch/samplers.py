"""`Sampler`: a user's function, its traces, and the dispatcher of its draws."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce, update_wrapper
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from isorand._core.dispatch import interception
from isorand._core.dispatch.dispatcher import bind_parameters, run_operation
from isorand._core.dispatch.interception import find_traced_module
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dispatch.sampler_signature import (
    SamplerSignature,
    get_argument_type,
    get_requested_dtype,
)
from isorand._core.dtypes import DTYPES_BY_NAME, DType
from isorand._core.dynamo import OpaqueProperty, hide_from_dynamo
from isorand._core.frontend.builder import reject_usage
from isorand._core.frontend.dependencies import Guard, create_guard, is_guard_valid
from isorand._core.frontend.generator import TracedGenerator
from isorand._core.frontend.tracing import CallTypes, trace_sampler
from isorand._core.operations.operation import Parameter, Role
from isorand._core.operations.sampler import SamplerOperation
from isorand._core.platform import default_float_mode
from isorand._core.validation import format_value

# What `Sampler.dispatch` returns if its arguments were bound to an outdated signature.
_STALE_SIGNATURE = object()
_MAX_TRACE_COUNT = 256  # for each sampler
_revisions = itertools.count()
# In PyTorch 2.11, a function that Dynamo evaluates can receive a string but not a sampler.
samplers_by_revision: "WeakValueDictionary[str, Sampler]" = WeakValueDictionary()


class _Traces(NamedTuple):
    guard: Guard | None
    operations: dict[CallTypes, SamplerOperation]


@hide_from_dynamo
class Sampler:
    """A user-defined sampler. Create one with `define_sampler`.

    Pass it to `Generator.draw_samples`, a reduction or a `Plan`. Inside another sampler, call it
    with that sampler's ``rng``.

    Examples
    --------
    >>> @isorand.define_sampler
    ... def roll_die(rng):
    ...     return rng.integers(1, 7)
    >>> @isorand.define_sampler
    ... def roll_two_dice(rng):
    ...     return roll_die(rng) + roll_die(rng)
    >>> isorand.default_rng(42).draw_samples(roll_two_dice, size=6)
    array([ 7,  6,  6,  9, 11,  4])
    """

    dispatch: Callable[..., Any]  # (*common_arguments, *values)

    def __init__(
        self, function: Callable[..., Any], max_iterations: int, method_class: type
    ) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._max_iterations = function, max_iterations
        self._method_class = method_class
        self.moments_dispatchers: dict[int, Callable[..., Any]] = {}  # by parameter count
        self._read_signature()

    def _read_signature(self) -> None:
        """Also discard everything that was derived from the function."""
        self._traces, self._revision = _Traces(None, {}), str(next(_revisions))
        samplers_by_revision[self._revision] = self
        self._graph_operations: dict[CallTypes, SamplerOperation] = {}
        self.signature = SamplerSignature(self._function, self.name)
        self._reset_dispatcher(is_elementwise=True)

    def _reset_dispatcher(self, is_elementwise: bool) -> None:
        parameters = [Parameter(Role.DYNAMIC)] * len(self.signature.parameters)

        def dispatch_first_call(*arguments: object) -> Any:
            handler = partial(self._run_call, is_elementwise)
            self.dispatch = bind_parameters(parameters, is_elementwise, handler)
            return self.dispatch(*arguments)

        self.dispatch = dispatch_first_call

    @property
    def name(self) -> str:
        """The name of the function."""
        function = self._function
        return getattr(
            function.func if type(function) is partial else function, "__name__", "sampler"
        )

    def __repr__(self) -> str:
        return f"Sampler({self.name})"

    def __reduce__(self) -> str | tuple[object, ...]:
        """Pickle a decorated function by name, since that name no longer refers to the function."""
        path = getattr(self, "__qualname__", "")
        module: Any = sys.modules.get(self.__module__)
        if reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module) is self:
            return path
        return Sampler, (self._function, self._max_iterations, self._method_class)

    def __call__(self, rng: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Inside another sampler: draw one sample with its `rng`."""
        if not isinstance(rng, TracedGenerator):
            reject_usage(
                f"{self.name} can be called only with the rng of another sampler; got "
                f"{format_value(rng)}. Use rng.draw_samples({self.name}, ...)"
            )
        return self._function(rng, *arguments, **keywords)

    def refresh_signature(self) -> None:
        """Update `signature` if the function's code or defaults have been replaced."""
        if not self.signature.is_current():
            self._read_signature()

    def bind_arguments(
        self, arguments: Sequence[object], keywords: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        """Return the value of each parameter after `rng`, in order."""
        self.refresh_signature()
        return self.signature.bind_arguments(arguments, keywords)

    def trace_call(self, types: CallTypes) -> tuple[SamplerOperation, Guard | None]:
        """Return the operation for `types`, and the guard under which it stays valid."""
        traces = self._traces
        previous_operation = traces.operations.get(types)
        if not is_guard_valid(traces.guard) or len(traces.operations) >= _MAX_TRACE_COUNT:
            # The guard precedes the trace, so a function with side effects is traced every time.
            traces = self._traces = _Traces(create_guard(self._function), {})
        if (operation := traces.operations.get(types)) is None:
            with default_float_mode():
                operation = traces.operations[types] = trace_sampler(
                    self._function,
                    self.signature.parameters,
                    types,
                    self._max_iterations,
                    self._method_class,
                    previous_operation.program if previous_operation else None,
                )
        return operation, traces.guard

    def trace_for_graph(self, types: CallTypes) -> SamplerOperation:
        """Return the operation for `types`, and let `revision` track it."""
        self._graph_operations[types] = operation = self.trace_call(types)[0]
        return operation

    @OpaqueProperty
    def revision(self) -> str:
        """A token that changes when a result of `trace_for_graph` becomes stale."""
        is_current = self.signature.is_current() and all(
            self.trace_call(types)[0].program == operation.program
            for types, operation in list(self._graph_operations.items())
        )
        if not is_current:
            self._read_signature()
        return self._revision

    def resolve_operation(
        self, values: Sequence[object], dtype: DType | None, default_dtype: DType
    ) -> tuple[SamplerOperation, Guard | None]:
        """`trace_call` for the `values` that `bind_arguments` has returned."""
        types = tuple(map(get_argument_type, values, self.signature.parameters))
        return self.trace_call(CallTypes(types, dtype, default_dtype))

    def _run_call(self, is_elementwise: bool, signature: bytes | None, *arguments: object) -> Any:
        """The handler of `dispatch`, whose signatures omit shapes if `is_elementwise`."""
        common = CommonArguments._make(arguments[: len(CommonArguments._fields)])
        values = arguments[len(common) :]
        if not self.signature.is_current():
            return _STALE_SIGNATURE
        if interception.is_jax_draw(common.state, common.out):
            return interception.jax_module_loader("methods").draw_user_samples(self, common, values)
        if traced := find_traced_module(common.state, common.out, *values):
            return traced.draw_user_samples(self, *common, *values)
        operation, guard = self.resolve_operation(
            values,
            get_requested_dtype(common.dtype, common.out),
            DTYPES_BY_NAME[common.state.settings.dtype],
        )
        if is_elementwise and not operation.is_elementwise:
            self._reset_dispatcher(is_elementwise=False)
            signature = None
        signature = None if guard is None else signature
        return run_operation(operation, signature, *common, *values, guard=guard or ())


def require_sampler(sampler: object) -> None:
    if not isinstance(sampler, Sampler):
        raise TypeError(
            "sampler must be a function that is decorated with isorand.define_sampler; got "
            + format_value(sampler)
        )


def dispatch_sampler(
    sampler: Sampler,
    common: tuple[object, ...],
    arguments: tuple[object, ...],
    keywords: dict[str, Any],
) -> Any:
    """Run a call of `draw_samples`. `common` has the fields of `CommonArguments`."""
    if type(sampler) is not Sampler:
        require_sampler(sampler)
    signature = sampler.signature
    values: tuple[object, ...] | None = arguments
    if keywords or len(arguments) != signature.positional_count:
        try:
            values = signature.bind_values(*arguments, **keywords)
        except TypeError:
            values = None
    # A change of the signature also fails the native guard, so only the handler tests for one.
    result = _STALE_SIGNATURE if values is None else sampler.dispatch(*(common + values))
    if result is _STALE_SIGNATURE:
        sampler.bind_arguments(arguments, keywords)  # updates the signature, or raises
        return dispatch_sampler(sampler, common, arguments, keywords)
    return result
