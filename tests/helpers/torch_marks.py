"""Marks for the test modules that call `torch.compile` or `torch.export`."""

import pytest

COMPILER_MARKS = [
    pytest.mark.usefixtures("reset_compiler"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*"),
]
