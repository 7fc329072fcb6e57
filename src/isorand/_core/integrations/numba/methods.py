"""The registration of a generator's methods and attributes with Numba."""

import inspect
from functools import cache
from typing import Any

from numba.core import errors, types
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate
from numba.extending import infer_getattr, lower_builtin, lower_getattr, lower_setattr

from isorand._core.dispatch.string_hashing import hash_strings
from isorand._core.engines.counter_layout import FOLD_IN_DOMAIN, STRING_DOMAIN
from isorand._core.integrations.numba.draw_typing import Argument, get_number_kind, resolve_draw
from isorand._core.integrations.numba.draws import DrawLowering
from isorand._core.integrations.numba.generator_type import WORD, GeneratorType
from isorand._core.integrations.numba.lowering import GeneratorLowering, convert_to_word
from isorand._core.operations.elementwise import ElementwiseOperation
from isorand._core.operations.registry import OPERATIONS

SAMPLING_METHODS = {k: x for k, x in OPERATIONS.items() if isinstance(x, ElementwiseOperation)}


@cache
def _get_signature(generator_class: type, name: str) -> inspect.Signature:
    """Return the signature of a sampling method, without `self`."""
    _, *parameters = inspect.signature(getattr(generator_class, name)).parameters.values()
    return inspect.Signature(parameters)


def _define_sampling_method(name: str) -> type:
    operation = SAMPLING_METHODS[name]

    class SamplingTemplate(AbstractTemplate):  # type: ignore[misc]
        key, prefer_literal = f"isorand.{name}", True

        def generic(self, positional: Any, keywords: Any) -> Any:
            signature = _get_signature(self.this.generator_class, name)
            parameters = signature.parameters.values()
            try:
                given = signature.bind(*positional, **keywords).arguments
                argument_types = {
                    x.name: given.get(x.name, types.Omitted(x.default)) for x in parameters
                }
                arguments = {key: Argument(x) for key, x in argument_types.items()}
                draw = resolve_draw(operation, self.this, arguments)
            except (TypeError, ValueError) as error:
                raise errors.TypingError(f"{name}: {error}") from None
            # Numba reorders keyword-only parameters.
            plain_parameters = [x.replace(kind=x.POSITIONAL_OR_KEYWORD) for x in parameters]
            return draw.result_type(*argument_types.values()).replace(
                recvr=self.this, pysig=inspect.Signature(plain_parameters)
            )

    @lower_builtin(SamplingTemplate.key, GeneratorType, types.VarArg(types.Any))
    def lower_draw(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        generator, *arguments = map(Argument, signature.args, values)
        names = _get_signature(generator.type.generator_class, name).parameters
        draw = resolve_draw(operation, generator.type, dict(zip(names, arguments, strict=True)))
        lowering = GeneratorLowering(context, builder, *generator)
        return DrawLowering(context, builder, lowering, draw).emit_draw()

    return SamplingTemplate


class FoldInTemplate(AbstractTemplate):  # type: ignore[misc]
    key, prefer_literal = "isorand.fold_in", True

    def generic(self, positional: Any, keywords: Any) -> Any:
        is_valid = [
            isinstance(x, types.Integer | types.Float | types.StringLiteral) for x in positional
        ]
        if keywords or not is_valid or not all(is_valid):
            raise errors.TypingError(
                f"fold_in takes one or more integers or constant strings in Numba; got {positional}"
            )
        return self.this(*positional).replace(recvr=self.this)


@lower_builtin(FoldInTemplate.key, GeneratorType, types.VarArg(types.Any))
def lower_fold_in(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    generator, *numbers = map(Argument, signature.args, values)
    steps = []
    for number_type, number in numbers:
        if isinstance(number_type, types.StringLiteral):
            digest = hash_strings(number_type.literal_value)
            steps += [(WORD(word), "i", STRING_DOMAIN) for word in digest]
        else:
            kind = get_number_kind("number", number_type)
            word = convert_to_word(context, builder, number, number_type, kind)
            steps.append((word, kind, FOLD_IN_DOMAIN))
    return GeneratorLowering(context, builder, *generator).derive_child(steps)


_TEMPLATES = {name: _define_sampling_method(name) for name in SAMPLING_METHODS}
_TEMPLATES["fold_in"] = FoldInTemplate


@infer_getattr
class GeneratorAttributes(AttributeTemplate):  # type: ignore[misc]
    key = GeneratorType

    def generic_resolve(self, generator_type: GeneratorType, name: str) -> Any:
        if name in _TEMPLATES:
            return types.BoundFunction(_TEMPLATES[name], generator_type)
        if name == "offset":
            return types.uint64
        if not name.startswith("_") and hasattr(generator_type.generator_class, name):
            raise errors.TypingError(
                f"Generator.{name} is not available in Numba, which has the elementwise methods, "
                "fold_in and offset; use it outside the function or in an objmode block"
            )
        return None


@lower_getattr(GeneratorType, "offset")
def get_offset(context: Any, builder: Any, generator_type: GeneratorType, value: Any) -> Any:
    return GeneratorLowering(context, builder, generator_type, value).load_offset()


@lower_setattr(GeneratorType, "offset")
def set_offset(context: Any, builder: Any, signature: Any, values: Any) -> None:
    """Numba has cast the value to uint64. Reading it as an int64 exposes a negative one."""
    generator, offset = map(Argument, signature.args, values)
    GeneratorLowering(context, builder, *generator).call_native("set_offset", [offset.value])
