"""Driver and library configurations that the test machines lack, simulated on the CPU."""

import ctypes
import runpy
import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from isorand._core.arrays import dlpack
from isorand._core.backends.cpu.native import link_function
from isorand._core.backends.cuda import kernel as cuda
from isorand._core.kernels.argument_block import Header, pack_words

PRIMARY, OTHER, GREEN, SECOND_DEVICE, ISOLATED = 0x100, 0x200, 0x300, 0x400, 0x500
POOLED, UNMAPPED = 0, None
SIDE_STREAM = 0x9000


class MockDriver:
    """The output is on device 0, and `ISOLATED` is a context that cannot address it."""

    def __init__(self):
        self.contexts, self.owner, self.calls, self.launch_context = [], None, [], None
        self._callbacks = {name: self._create_callback(name) for name in cuda.DRIVER_CALLS}
        imports = {k: ctypes.cast(v, ctypes.c_void_p).value for k, v in self._callbacks.items()}
        signature = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_char_p] * 2, ctypes.c_uint64)
        self._launch = signature(link_function(cuda.emit_launcher_module, imports))

    def _create_callback(self, name):
        def handle_call(result_address, attribute):
            self.calls.append(name)
            return self._run_call(name, result_address, attribute)

        return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64, ctypes.c_uint32)(handle_call)

    def _run_call(self, name, argument, attribute):
        def write_result(value, result_type=ctypes.c_uint64):
            result_type.from_address(argument).value = value

        context = self.contexts[-1]
        if name == "cuCtxGetCurrent":
            write_result(context)
        elif name == "cuCtxGetDevice":
            write_result(context == SECOND_DEVICE, ctypes.c_int)
        elif name == "cuCtxPushCurrent":
            self.contexts.append(argument)
        elif name == "cuCtxPopCurrent":
            self.contexts.pop()
        elif name == "cuLaunchKernel":
            self.launch_context = context
        elif name == "cuPointerGetAttribute":
            is_context_query = attribute == 1
            if self.owner is UNMAPPED or (context == ISOLATED and not is_context_query):
                return 1
            write_result(self.owner if is_context_query else 0x7000)
        return 0

    def launch_kernel(self, current_context, owner, cuda_stream):
        self.contexts, self.owner, self.calls = [current_context], owner, []
        argument_block = pack_words((*Header(0, 0, 0, 1, 1, 0), 0x7000))
        handle = pack_words(cuda.KernelHandle(1, PRIMARY, 0, 256, 1, 1, 0))
        assert self._launch(argument_block, handle, cuda_stream) == 0
        assert self.contexts == [current_context]


@pytest.fixture(scope="module")
def mock_driver():
    return MockDriver()


@pytest.mark.parametrize(
    ("current_context", "owner", "expected"),
    [
        (PRIMARY, PRIMARY, PRIMARY),
        (PRIMARY, OTHER, OTHER),
        (GREEN, OTHER, OTHER),
        (GREEN, PRIMARY, GREEN),
        (GREEN, POOLED, GREEN),
        (GREEN, UNMAPPED, GREEN),
        (OTHER, POOLED, OTHER),
        (ISOLATED, PRIMARY, PRIMARY),
        (SECOND_DEVICE, PRIMARY, PRIMARY),
        (SECOND_DEVICE, POOLED, PRIMARY),
        (0, PRIMARY, PRIMARY),
        (0, POOLED, PRIMARY),
    ],
)
@pytest.mark.parametrize("default_stream", [0, 1, 2])
def test_launch_selects_context(mock_driver, current_context, owner, expected, default_stream):
    mock_driver.launch_kernel(current_context, owner, default_stream)
    assert mock_driver.launch_context == expected


@pytest.mark.parametrize("cuda_stream", [0, SIDE_STREAM])
def test_launch_in_primary_context_makes_three_driver_calls(mock_driver, cuda_stream):
    mock_driver.launch_kernel(PRIMARY, PRIMARY, cuda_stream)
    assert len(mock_driver.calls) == 3


def create_exchange_table(major_version, describe_address, previous_table=None):
    previous_address = ctypes.addressof(previous_table) if previous_table else 0
    return (ctypes.c_uint64 * 7)(major_version, previous_address, 0, 0, 0, describe_address, 0)


def create_tensor_type(table):
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    name = ctypes.create_string_buffer(b"dlpack_exchange_api")
    capsule = signature(("PyCapsule_New", ctypes.pythonapi))(table, name, None)
    attributes = {"__dlpack_c_exchange_api__": capsule, "capsule_memory": (table, name)}
    return type("CustomTensor", (torch.Tensor,), attributes)


def test_exchange_api_version_and_null_function_are_checked():
    describe_address, invalid_address = dlpack.get_describe_function(torch.Tensor), 8
    version_1 = create_exchange_table(1, describe_address)
    for table, is_supported in [
        (version_1, True),
        (create_exchange_table(2, invalid_address, version_1), True),
        (create_exchange_table(2, invalid_address), False),
        (create_exchange_table(1, 0), False),
    ]:
        expected = describe_address if is_supported else None
        assert dlpack.get_describe_function(create_tensor_type(table)) == expected


@pytest.mark.parametrize("attributes", [{}, {"__dlpack_c_exchange_api__": 4096}])
def test_exchange_api_requires_capsule(attributes):
    assert dlpack.get_describe_function(type("Array", (), attributes)) is None


def test_cupy_13_switches_streams(monkeypatch, project_root):
    stream_stack = [SimpleNamespace(ptr=0)]

    class ExternalStream:
        def __init__(self, ptr, device_id=-1):
            self.ptr = ptr

        def __enter__(self):
            stream_stack.append(self)

        def __exit__(self, *_):
            stream_stack.pop()

    cupy_cuda = SimpleNamespace(
        Device=lambda device: memoryview(b""),  # any context manager
        Stream=object,
        ExternalStream=ExternalStream,
        get_current_stream=lambda device: stream_stack[-1],
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cupy_cuda, ndarray=object))
    monkeypatch.setattr("isorand._core.arrays.adapter.array_readers", {})
    monkeypatch.setitem(sys.modules, "cupy.cuda", cupy_cuda)
    monkeypatch.setitem(sys.modules, "cupy.cuda.runtime", SimpleNamespace(getDevice=lambda: 0))
    adapter = runpy.run_path(str(project_root / "src/isorand/_core/arrays/cupy_adapter.py"))[
        "ADAPTER"
    ]
    with adapter.use_stream(0, SIDE_STREAM):
        assert adapter.get_current_stream(0) == SIDE_STREAM
    assert adapter.get_current_stream(0) == 0


@pytest.mark.parametrize(
    ("extra", "expected"),
    [("cuda12", ["12.8.0"]), ("cuda13", ["13.0.3"]), ("cuda", ["12.8.0", "13.0.3", "14.0.0"])],
)
def test_extras_select_the_major_version_of_cuda_bindings(project_root, extra, expected):
    project = tomllib.loads((project_root / "pyproject.toml").read_text())["project"]
    (requirement,) = map(Requirement, project["optional-dependencies"][extra])
    assert list(requirement.specifier.filter(["12.6.2", "12.8.0", "13.0.3", "14.0.0"])) == expected
