"""Inputs that NumPy's `Generator` accepts or rejects, with NumPy as the reference."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy

import isorand

RECORD = np.dtype([("key", "i4"), ("weight", "f8")])


class ArraySubclass(np.ndarray):
    pass


def create_masked_array(length, dtype, hard_mask):
    data, mask = np.zeros(length, dtype), np.zeros(length, np.ma.make_mask_descr(dtype))
    for divisor, field in enumerate(data.dtype.names or [...], 2):
        data[field], mask[field] = np.arange(length), np.arange(length) % divisor == 0
    return np.ma.array(data, mask=mask, hard_mask=hard_mask)


def assert_masked_items(actual, original, indices):
    assert isinstance(actual, np.ma.MaskedArray)
    np.testing.assert_array_equal(actual.data, original.data[indices], strict=True)
    np.testing.assert_array_equal(actual.mask, original.mask[indices], strict=True)


@pytest.mark.parametrize("hard_mask", [False, True])
@pytest.mark.parametrize("dtype", ["i8", RECORD], ids=["int64", "structured"])
@pytest.mark.parametrize("length", [12, 20_000])
def test_mask_moves_with_values(device, length, dtype, hard_mask):
    original = create_masked_array(length, dtype, hard_mask)
    order = isorand.default_rng(0).permutation(length)
    shuffled, permuted = original.copy(), original.copy()
    device.create_rng().shuffle(shuffled)
    assert device.create_rng().permuted(permuted, out=permuted) is permuted
    for result in (
        shuffled,
        permuted,
        device.create_rng().permutation(original),
        device.create_rng().permuted(original),
        device.create_rng().permuted(original, out=np.ma.zeros(length, dtype)),
        device.create_rng().choice(original, length, replace=False),
    ):
        assert_masked_items(result, original, order)
    assert shuffled.hardmask == permuted.hardmask == hard_mask


def test_shuffle_of_masked_view_updates_base_mask(device):
    original = create_masked_array(24, "i8", hard_mask=True).reshape(3, 8)
    base = original.copy()
    device.create_rng().shuffle(base[:, 2:], axis=1)
    columns = np.append([0, 1], 2 + isorand.default_rng(0).permutation(6))
    assert_masked_items(base, original, np.s_[:, columns])


def test_permuted_neither_drops_nor_keeps_stale_masks(device):
    masked = create_masked_array(6, "i8", hard_mask=True)
    with pytest.raises(TypeError, match="out must be a masked array"):
        device.create_rng().permuted(masked, out=np.zeros(6, "i8"))
    device.create_rng().permuted(np.arange(6), out=masked)
    assert masked.tolist() == isorand.default_rng(0).permutation(6).tolist()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("subclass", [ArraySubclass, np.matrix, np.recarray])
@pytest.mark.parametrize("row_count", [5, 6000])
def test_subclass_gives_base_class_result(device, subclass, row_count):
    base_array = np.arange(3 * row_count).reshape(row_count, 3)
    base_array = base_array.astype(RECORD) if subclass is np.recarray else base_array
    array = base_array.copy().view(subclass)
    for method, arguments in [("permutation", ()), ("permuted", ()), ("choice", (4,))]:
        result = getattr(device.create_rng(), method)(array, *arguments)
        assert type(result) is type(getattr(np.random.default_rng(0), method)(array, *arguments))
        assert (
            result.tolist() == getattr(device.create_rng(), method)(base_array, *arguments).tolist()
        )
    device.create_rng().shuffle(array)
    assert array.tolist() == device.create_rng().permutation(base_array).tolist()
    expected = device.create_rng().permuted(np.array(array), axis=1)
    assert device.create_rng().permuted(array, axis=1, out=array) is array
    assert array.tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_masked_matrix(device):
    original = create_masked_array(12, "i8", hard_mask=True).reshape(4, 3)
    matrix = np.ma.array(np.matrix(original.data), mask=original.mask.copy(), hard_mask=True)
    order = isorand.default_rng(0).permutation(12).reshape(4, 3)
    assert_masked_items(device.create_rng().permuted(matrix), original.ravel(), order)
    device.create_rng().shuffle(matrix)
    rows = isorand.default_rng(0).permutation(4)
    assert matrix.data.tolist() == original.data[rows].tolist()
    assert matrix.mask.tolist() == original.mask[rows].tolist()


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    "items", [5, [1, 2], ["a", "bc"], [None, {}], range(10**5), [[1, 2], [3, 4]]], ids=str
)
def test_choice_with_empty_size_returns_array(device, items, replace):
    expected = np.random.default_rng(0).choice(items, (), replace)
    result = device.create_rng().choice(items, (), replace)
    assert isinstance(result, np.ndarray | device.xp.ndarray)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.tolist() == device.create_rng().choice(items, 1, replace).tolist()[0]


@pytest.mark.parametrize("method", ["choice", "permutation", "permuted", "shuffle"])
@pytest.mark.parametrize("axis", [2, -3])
def test_invalid_axis_raises_axis_error(device, method, axis):
    with pytest.raises(IndexError) as expected:  # NumPy's `choice` raises no `AxisError`
        getattr(np.random.default_rng(0), method)(np.zeros((2, 3)), axis=axis)
    for items, ndim in [(device.create_array(np.zeros((2, 3))), 2), ([1, 2], 1)]:
        with pytest.raises(np.exceptions.AxisError) as actual:
            getattr(device.create_rng(), method)(items, axis=axis)
        assert isinstance(actual.value, expected.type)
        assert (actual.value.axis, actual.value.ndim) == (axis, ndim)


@pytest.mark.parametrize("library", ["default", "torch"])
@pytest.mark.parametrize("length", [7, 20_000])
@pytest.mark.parametrize("out_dtype", ["float64", "int64", "float32", "int16"])
def test_permuted_casts_safely_to_out(device, library, length, out_dtype):
    items, expected = np.arange(length, dtype="int32"), np.zeros(length, out_dtype)
    x, out, rng = (
        device.create_array(items),
        device.create_array(expected.copy()),
        device.create_rng(),
    )
    if library == "torch":
        import torch

        x, out = torch.from_dlpack(x), torch.from_dlpack(out)
    try:
        np.random.default_rng(0).permuted(items, out=expected)
    except TypeError:
        with pytest.raises(TypeError, match=f"int32 and .*{out_dtype}"):
            rng.permuted(x, out=out)
        assert rng.offset == 0
    else:
        assert rng.permuted(x, out=out) is out
        assert_bitwise_equal(out, isorand.default_rng(0).permutation(length).astype(out_dtype))


@pytest.mark.parametrize("category_count", [1, 2, 3, 100, 5000])
def test_multinomial_zero_row_selects_last_category(device, category_count):
    pvals = np.zeros((2, category_count))
    pvals[0, 0] = 0.2
    counts = to_numpy(device.create_rng().multinomial(5, device.create_array(pvals)))
    assert_bitwise_equal(counts[1], np.random.default_rng(0).multinomial(5, pvals)[1])
    assert counts[0, [0, -1]].sum() == (10 if category_count == 1 else 5)


def test_dask_choice_and_multinomial():
    import isorand.dask

    masked = create_masked_array(12, "i8", hard_mask=True)
    indices = isorand.default_rng(0).choice(12, 9)
    lazy = isorand.dask.default_rng(0).choice(masked, 9, chunks=4)
    assert lazy.compute().tolist() == masked[indices].tolist()
    assert isorand.dask.default_rng(0).choice([1, 2], size=()).compute().shape == ()
    assert isorand.dask.default_rng(0).multinomial(5, [0, 0]).compute().tolist() == [0, 5]
    with pytest.raises(np.exceptions.AxisError):
        isorand.dask.default_rng(0).choice([1, 2], axis=1)


@pytest.mark.parametrize("method", ["shuffle", "permuted"])
@pytest.mark.parametrize("length", [10, 20_000])
def test_autograd_detects_shuffle_of_saved_tensor(device, method, length):
    import torch

    x = torch.arange(float(length), device=device.name)
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    getattr(device.create_rng(), method)(
        x, **({"axis": 0, "out": x} if method == "permuted" else {})
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
