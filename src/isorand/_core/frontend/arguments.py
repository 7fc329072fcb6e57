"""The arguments of a traced sampler. How it uses an array decides whether that is a table."""

from typing import NamedTuple, NoReturn

from isorand._core.dtypes import DTYPES_BY_NAME
from isorand._core.frontend.builder import ProgramBuilder, get_current_builder, reject_usage
from isorand._core.frontend.values import (
    TracedValue,
    add_operand,
    convert_operand,
    promote_operands,
)
from isorand._core.programs.program import Argument, Form, Opcode

_WIDE_DTYPES = {"f": "float64", "i": "int64", "u": "int64", "b": "bool"}


class ArgumentType(NamedTuple):
    """All that a trace may know of an argument."""

    dtype: str | None  # None for an option
    ndim: int | None = None  # None unless it is an array
    option: str | bool | None = None


def _add_input(
    builder: ProgramBuilder, opcode: Opcode, name: str, dtype: str, *indices: int
) -> tuple[int, int]:
    """Return the nodes of an argument or an element of a table: in a traced type, and unrounded."""
    wide_dtype = _WIDE_DTYPES[DTYPES_BY_NAME[dtype].kind]
    source = builder.add_node(opcode, wide_dtype, *indices, name=name)
    if dtype == "uint64":
        source = builder.add_node(Opcode.CHECK, wide_dtype, source, name="uint64 conversion")
    is_real = wide_dtype == "float64"
    return builder.add_conversion(source, builder.float_dtype) if is_real else source, source


class TracedArgument(TracedValue):
    """A scalar or an array. An array is either broadcast against the samples, or indexed."""

    def __init__(self, builder: ProgramBuilder, name: str, dtype: str, ndim: int | None) -> None:
        super().__init__(*_add_input(builder, Opcode.ARGUMENT, name, dtype))
        self._name, self._element_dtype, self._ndim = name, dtype, ndim
        self._form = Form.SCALAR if ndim is None else None

    def create_argument(self) -> Argument:
        if self._form is Form.TABLE:
            return Argument(self._name, Form.TABLE.value, self._element_dtype, self._ndim or 0)
        wide_dtype = self._builder.nodes[self._source_index].dtype
        return Argument(self._name, (self._form or Form.ARRAY).value, wide_dtype)

    def _select_form(self, form: Form) -> None:
        if form is Form.TABLE and not self._ndim:
            reject_usage(
                f"{self._name} is indexed, so it must be an array with an axis; got a scalar"
            )
        if self._form not in (None, form, Form.SCALAR):
            reject_usage(
                f"{self._name} is used both as one number for each sample and as a table; index it "
                "everywhere, or pass it as two arguments"
            )
        self._form = self._form or form

    def get_node(self, is_unrounded: bool = False) -> int:
        self._select_form(Form.ARRAY)
        return super().get_node(is_unrounded)

    def __repr__(self) -> str:
        return f"TracedArgument({self._name})"

    @property
    def shape(self) -> tuple[TracedValue, ...]:
        """The traced length of each axis of a table."""
        self._select_form(Form.TABLE)
        builder, names = self._builder, self.create_argument().get_axis_names("length")
        return tuple(TracedValue(builder.add_node(Opcode.ARGUMENT, "int64", name=x)) for x in names)

    @property
    def size(self) -> TracedValue:
        """The traced number of elements of a table."""
        size, *lengths = self.shape
        for length in lengths:
            size = size * length
        return size

    @property
    def ndim(self) -> int:
        """The number of axes of a table."""
        return len(self.shape)

    def __len__(self) -> NoReturn:
        reject_usage(
            f"the length of {self._name} is not known during tracing; use {self._name}.size or "
            f"{self._name}.shape[0], which are traced, and isorand.run_loop to iterate"
        )

    __iter__ = __len__

    def __getitem__(self, index: object) -> TracedValue:
        self._select_form(Form.TABLE)
        builder, indices = (
            get_current_builder("a table"),
            index if type(index) is tuple else (index,),
        )
        if len(indices) != self._ndim or any(isinstance(x, slice | type(...)) for x in indices):
            example = f"{self._name}[{', '.join(f'i{axis}' for axis in range(self._ndim or 0))}]"
            reject_usage(
                f"{self._name} needs one integer for each axis, as in {example}", IndexError
            )
        nodes = []
        for operand in map(convert_operand, indices):
            if not (dtype := promote_operands(builder, [operand])).startswith("int"):
                reject_usage(
                    f"an index into {self._name} must be an integer; got {dtype}. Convert it with "
                    "index.astype(np.int64)"
                )
            nodes.append(add_operand(builder, operand, "int64"))
        return TracedValue(
            *_add_input(builder, Opcode.LOOKUP, self._name, self._element_dtype, *nodes)
        )
