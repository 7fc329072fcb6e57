"""Function outlining: emit a function once and call it, to reduce compile time."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

from llvmlite import ir

from isorand._core.dsl.control import flatten_result
from isorand._core.dsl.trace import get_current_trace, trace_function
from isorand._core.dsl.values import Value

PureFunction = TypeVar("PureFunction", bound=Callable[..., Value | tuple[Value, ...]])
Result = TypeVar("Result", bound=Value | tuple[Value, ...])


def outline_function(function: PureFunction) -> PureFunction:
    """Make `function` a separate LLVM function in traces that have `is_outlining` set.

    `function` must be a pure function of `Value` arguments, with no loops and no table lookups.
    """

    @wraps(function)
    def emit_call(*arguments: Value) -> Value | tuple[Value, ...]:
        trace = get_current_trace()
        # Calls with only scalar arguments are inlined, so that LLVM can hoist them out of loops.
        is_inlined = not trace.is_outlining or all(x.lane_count == 1 for x in arguments)
        if is_inlined and not trace.target.outlines_scalar_calls:
            return function(*arguments)
        return call_outlined_function(function, *arguments)

    return cast(PureFunction, emit_call)


def call_outlined_function(function: Callable[..., Result], *arguments: Value) -> Result:
    """Emit a call of `function`, which is defined once in the module for these argument types."""
    trace = get_current_trace()
    name = ".".join(
        [function.__name__, *(x.type.get_intrinsic_suffix(x.lane_count) for x in arguments)]
    )
    if name not in trace.outlined_functions:
        trace.outlined_functions[name] = _emit_function(name, function, arguments)
    callee, template = trace.outlined_functions[name]
    returned = trace.builder.call(callee, [x.ir for x in arguments], cconv="fastcc")
    values = [
        Value(trace.builder.extract_value(returned, i), x.type, x.lane_count)
        for i, x in enumerate(flatten_result(template))
    ]
    return cast(Result, tuple(values) if isinstance(template, tuple) else values[0])


def _emit_function(
    name: str, function: Callable[..., Value | tuple[Value, ...]], arguments: tuple[Value, ...]
) -> tuple[ir.Function, Value | tuple[Value, ...]]:
    """Emit `function` for the types of `arguments`; return it and a template of its result."""
    outer_trace = get_current_trace()
    signature = ir.FunctionType(ir.VoidType(), [x.ir.type for x in arguments])
    callee = ir.Function(outer_trace.function.module, signature, name)
    callee.linkage, callee.calling_convention = "internal", "fastcc"
    callee.attributes.add("noinline")
    with trace_function(callee, outer_trace.target) as trace:
        trace.outlined_functions = outer_trace.outlined_functions
        inputs = zip(callee.args, arguments, strict=True)
        result = function(*(Value(node, x.type, x.lane_count) for node, x in inputs))
        # The return type is not known until the body has been traced.
        struct_type = ir.LiteralStructType([x.ir.type for x in flatten_result(result)])
        signature.return_type = callee.return_value.type = struct_type
        returned = struct_type(ir.Undefined)
        for i, x in enumerate(flatten_result(result)):
            returned = trace.builder.insert_value(returned, x.ir, i)
        trace.builder.ret(returned)
    return callee, result
