"""The operation of MTGP32, whose subsequences write 256 elements each in rotation."""

from collections.abc import Mapping
from typing import Any

from isorand._core.engines.mtgp32 import PARAMETER_SET_COUNT, STATE_WORD_COUNT
from isorand._core.kernels.tracing import CustomKernelSpec
from isorand._core.operations.array_spec import encode_array
from isorand._core.operations.curand.mtgp32_kernel import Mtgp32Arguments, generate_elements
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.sequences import (
    CPU_CHUNK_SIZE,
    SamplingMethod,
    SequenceOperation,
    encode_word,
)


class Mtgp32Operation(SequenceOperation):
    """The option `skip_magnitude` is the bit length of `skipped_words // CPU_CHUNK_SIZE`.

    It is 0 except after a long Poisson draw, whose words CPU threads then skip in parallel.
    """

    name = "mtgp32"
    integer_names = Mtgp32Arguments._fields[:-1]
    option_names = ("skip_magnitude",)

    def __init__(self, method: SamplingMethod, subsequence_count: int) -> None:
        super().__init__(method)
        self._subsequence_count = subsequence_count

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        out, subsequence_count = builder.out, self._subsequence_count
        word_count = out.size + (1 << arguments["skip_magnitude"] >> 1) * CPU_CHUNK_SIZE
        chunk_size = min(-(-subsequence_count * CPU_CHUNK_SIZE // word_count), subsequence_count)
        access, out_words = encode_array(out, out.shape)
        options = self.method.name, access, subsequence_count > PARAMETER_SET_COUNT
        builder.add_launch(
            CustomKernelSpec(generate_elements, options),
            (
                *out_words,
                *(encode_word(arguments[name]) for name in self.integer_names),
                out.size,
                *self.encode_real_parameters(arguments),
            ),
            subsequence_count,
            1 if builder.on_gpu else chunk_size,
            cost_per_item=STATE_WORD_COUNT + word_count // subsequence_count,
        )
