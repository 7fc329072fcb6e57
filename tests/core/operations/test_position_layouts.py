"""Every alignment of the offset selects exactly one launch of a strided output."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy

import isorand
from isorand._core.arrays.view import ArrayLayout
from isorand._core.dtypes import FLOAT32
from isorand._core.operations.indexing import compute_position_layouts
from isorand._core.operations.shapes import create_full_shard
from isorand._core.runtime.launch_plan import ALIGNMENT_COUNT

TRANSPOSED_SHAPES = [(17, 640), (32, 64), (20, 127), (300, 128)]


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("shape", TRANSPOSED_SHAPES)
def test_one_layout_per_alignment(shape, on_gpu):
    out, alignments = ArrayLayout(shape, (4, 4 * shape[0]), FLOAT32), range(ALIGNMENT_COUNT)
    shard = create_full_shard(shape)
    layouts = compute_position_layouts(shape, shard, None, out, 4, on_gpu, alignments)
    assert sorted(x for served in layouts.values() for x in served) == list(alignments)


@pytest.mark.parametrize("shape", TRANSPOSED_SHAPES)
def test_transposed_output_is_filled_at_every_alignment(device, shape):
    rng, reference_rng = device.create_rng(), isorand.default_rng(0)
    for offset in range(ALIGNMENT_COUNT):
        rng.offset = reference_rng.offset = offset
        out = device.create_array(np.zeros(shape[::-1], "float32"))
        rng.random(out=out.T)
        assert_bitwise_equal(to_numpy(out).T, reference_rng.random(shape, dtype="float32"))
