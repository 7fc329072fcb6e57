"""The XLA FFI handlers without XLA: struct layouts, launches on each device, and errors."""

import importlib.util
import inspect
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.ffi_calls import HandlerError, call_handler
from helpers.ptx import assemble_kernel

import isorand
from isorand._core.arrays.view import CPU
from isorand._core.integrations.jax import ffi_abi as abi
from isorand._core.integrations.jax import plan_table
from isorand._core.integrations.jax.descriptor import (
    ARRAY,
    CONSTANT,
    SCALAR,
    Argument,
    CallDescriptor,
    encode_call,
)
from isorand._core.kernels.argument_block import get_float_bits
from isorand._core.operations.plan_builder import ANY_GPU
from isorand._core.operations.registry import OPERATIONS

SEED, OFFSET = 2**40 + 7, 2**32 - 3
SCALARS = Argument(SCALAR, 0), Argument(SCALAR, 1)
NORMAL = CallDescriptor(OPERATIONS["normal"], SCALARS, "philox", size=(1001,), dtype="float32")
NORMAL_WORDS = np.uint64([SEED, 0, OFFSET, get_float_bits(0.1), 0, get_float_bits(3.0), 0])


def list_layout_assertions(struct):
    name = f"XLA_FFI_{struct.__name__}"
    for field_name, *_ in struct._fields_:
        field = getattr(struct, field_name)
        if struct is abi.Metadata_Extension and field_name != "metadata":
            field_name = f"extension_base.{field_name}"
        if not field_name.startswith("_"):
            yield f"offsetof({name}, {field_name}) == {field.offset}"
            yield f"sizeof((({name}*)0)->{field_name}) >= {field.size}"
    if name.endswith("_Args") and struct is not abi.Args:
        yield f"{name}_STRUCT_SIZE == {abi.get_struct_size(struct)}"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_structs_match_jaxlib_header(tmp_path):
    structs = [x for _, x in inspect.getmembers(abi, inspect.isclass) if hasattr(x, "_fields_")]
    assertions = [
        *(assertion for struct in structs for assertion in list_layout_assertions(struct)),
        f"XLA_FFI_API_MAJOR == {abi.API_MAJOR_VERSION}",
        f"XLA_FFI_API_MINOR >= {abi.API_MINOR_VERSION}",
        f"XLA_FFI_Extension_Metadata == {abi.METADATA_EXTENSION_TYPE}",
        f"XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE == {abi.COMMAND_BUFFER_COMPATIBLE}",
        f"XLA_FFI_Error_Code_INTERNAL == {abi.INTERNAL_ERROR_CODE}",
    ]
    assert len(assertions) > 100
    lines = ['#include "xla/ffi/api/c_api.h"', *(f'static_assert({x}, "{x}");' for x in assertions)]
    (tmp_path / "layout.cc").write_text("\n".join(lines), encoding="utf-8")
    include_directory = Path(importlib.util.find_spec("jaxlib").origin).with_name("include")
    command = ["cc", "-fsyntax-only", "-fpermissive", "-w", f"-I{include_directory}", "layout.cc"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def create_reference_rng():
    rng = isorand.default_rng(SEED, dtype="float32")
    rng.offset = OFFSET
    return rng


def run_call(device, descriptor, operands, shape, extra_results=(), **options):
    """Return the float32 output, and then the values of `extra_results`."""
    plan = plan_table.build_plan(descriptor, CPU if device.name == "cpu" else 0)
    workspace = [np.empty(plan.workspace_size, "uint8")] if plan.workspace_size else []
    results = [np.zeros(shape, "float32"), *workspace, *extra_results]
    operands, results = ([device.create_array(x) for x in arrays] for arrays in (operands, results))
    addresses = (
        [x.ctypes.data if device.name == "cpu" else x.data.ptr for x in arrays]
        for arrays in (operands, results)
    )
    call_handler(device.name, encode_call(descriptor, plan.workspace_size), *addresses, **options)
    return list(map(to_numpy, [results[0], *results[1 + len(workspace) :]]))


def test_words_give_state_and_scalars(device):
    (actual,) = run_call(device, NORMAL, [NORMAL_WORDS], 1001)
    assert_bitwise_equal(actual, create_reference_rng().normal(0.1, 3, 1001))


def test_keys_operand_replaces_key_of_words(device):
    words = np.uint64([1, 2, *NORMAL_WORDS[2:]])
    expected = create_reference_rng().normal(0.1, 3, 1001)
    descriptor = NORMAL._replace(key_shape=())
    assert_bitwise_equal(run_call(device, descriptor, [words, NORMAL_WORDS[:2]], 1001)[0], expected)
    descriptor = NORMAL._replace(key_shape=(2,), size=(2, 1001))
    (rows,) = run_call(device, descriptor, [words, np.uint64([[1, 0], [SEED, 0]])], (2, 1001))
    assert_bitwise_equal(rows[1], expected)


def test_checked_call_returns_lowest_invalid_index(device):
    arguments = Argument(SCALAR, 0), Argument(ARRAY, "float32", (4,))
    descriptor = NORMAL._replace(arguments=arguments, size=(4,), is_checked=True)
    unset = plan_table.UNSET_ERROR_INDEX
    for scales, expected in [([1, 2, 3, 4], unset), ([1, -1, 1, -1], 1)]:
        operands = NORMAL_WORDS, np.float32(scales)
        _, index = run_call(device, descriptor, operands, 4, [np.uint64([unset])])
        assert index.tolist() == [expected]


def test_chunks_need_no_thread_pool_and_tasks_may_start_late():
    descriptor, tasks = NORMAL._replace(size=(10**6,), threads=3), []
    expected = create_reference_rng().normal(0.1, 3, 10**6)
    for schedule_task in (None, lambda *task: tasks.append(task)):
        out = np.zeros(10**6, "float32")
        addresses = [NORMAL_WORDS.ctypes.data], [out.ctypes.data]
        call_handler("cpu", encode_call(descriptor, 0), *addresses, schedule_task=schedule_task)
        assert_bitwise_equal(out, expected)
    out[:] = 0
    assert len(tasks) == 2
    for run_task, job in tasks:
        run_task(job)
    assert not out.any()


def test_calls_that_cannot_be_linked_return_errors():
    arguments = (Argument(ARRAY, "float32", (3,)),)
    dirichlet = CallDescriptor(
        OPERATIONS["dirichlet"], arguments, "philox", size=(), dtype="float16"
    )
    for text, message in [
        (encode_call(NORMAL, 0).replace("[1,", "[99,", 1), "has format 99"),
        (encode_call(NORMAL, 0).replace("normal", "unknown"), "no operation"),
        (encode_call(dirichlet, 0), "needs a workspace of 16 bytes"),
    ]:
        with pytest.raises(HandlerError, match=message):
            call_handler("cpu", text, [], [])


def test_kernel_with_indirect_scalars_assembles(tmp_path):
    (launch,) = plan_table.build_plan(NORMAL, 0).launches
    assert len(launch.spec.indirect_words) == 2
    assemble_kernel(launch.spec, tmp_path)


@pytest.mark.gpu
def test_graph_replay_reads_new_words():
    import cupy

    words, out, stream = cupy.zeros(7, "uint64"), cupy.zeros(1001, "float32"), cupy.cuda.Stream()
    stream.begin_capture()
    call_handler("cuda", encode_call(NORMAL, 0), [words.data.ptr], [out.data.ptr], stream.ptr)
    graph = stream.end_capture()
    words[...] = cupy.asarray(NORMAL_WORDS)
    graph.launch(stream)
    stream.synchronize()
    assert_bitwise_equal(out, create_reference_rng().normal(0.1, 3, 1001))


@pytest.mark.gpu
def test_link_and_launch_on_thread_without_context():
    import cupy

    words, out, stream = cupy.asarray(NORMAL_WORDS), cupy.empty(77, "float32"), cupy.cuda.Stream()
    call = encode_call(NORMAL._replace(size=(77,)), 0), [words.data.ptr], [out.data.ptr], stream.ptr
    with ThreadPoolExecutor(1) as executor:
        executor.submit(call_handler, "cuda", *call).result()
    stream.synchronize()
    assert_bitwise_equal(out, create_reference_rng().normal(0.1, 3, 77))


@pytest.mark.gpu
def test_workspace_of_export_serves_gpu_whose_plan_needs_more(monkeypatch):
    import cupy

    build_plan = plan_table.build_plan

    def build_larger_plan(descriptor, device):
        plan = build_plan(descriptor, device)
        return plan if device == ANY_GPU else plan._replace(workspace_size=2**40)

    monkeypatch.setattr(plan_table, "build_plan", build_larger_plan)
    item_count, operation = 300_001, OPERATIONS["permutation"]
    arguments = (Argument(CONSTANT, item_count),)
    descriptor = CallDescriptor(operation, arguments, "philox", size=(), dtype="int32")
    workspace_size = plan_table.build_plan(descriptor, ANY_GPU).workspace_size
    words, out = cupy.asarray(NORMAL_WORDS), cupy.empty(item_count, "int32")
    workspace = cupy.empty(workspace_size, "uint8")
    addresses = [words.data.ptr], [out.data.ptr, workspace.data.ptr]
    call_handler("cuda", encode_call(descriptor, workspace_size), *addresses)
    assert_bitwise_equal(out, create_reference_rng().permutation(item_count, dtype="int32"))
