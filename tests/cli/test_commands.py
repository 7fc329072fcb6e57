"""The `isorand sample` and `isorand info` commands."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, get_numpy_dtype
from helpers.sampler_cases import ONE_CASE_PER_METHOD
from helpers.subprocesses import run_python

import isorand
from isorand._core.operations.registry import OPERATIONS, get_method_signatures
from isorand.cli import _chunks as chunks
from isorand.cli import main
from isorand.cli._histogram import Histogram

COMMAND = [sys.executable, "-m", "isorand", "sample"]


def run_cli(capsys, command_line, *extra_arguments):
    try:
        status = main([*command_line.split(), *map(str, extra_arguments)])
    except SystemExit as system_exit:
        status = system_exit.code
    return status, "".join(capsys.readouterr())


def test_sample_output_matches_python_api(device, capsys, tmp_path):
    command_line = (
        f"sample normal --size 1e5 --seed 42 --dtype Float32 --device {device.name.upper()} -o"
    )
    status, output = run_cli(capsys, command_line, tmp_path / "x.npy")
    expected = isorand.default_rng(42).normal(size=10**5, dtype="float32")
    assert status == 0
    assert_bitwise_equal(np.load(tmp_path / "x.npy"), expected)
    assert f"std {expected.std(dtype=float):.6g}" in output
    assert "samples/s" in output


def test_parameters_shapes_and_offsets(capsys, tmp_path):
    command_line = "sample integers --low -1e18 --high 9_007_199_254_740_993 --size 3x4 --offset 5"
    run_cli(capsys, command_line, "--seed", 2**64 - 1, "--device", "auto", "-o", tmp_path / "x.npy")
    expected = isorand.default_rng(2**64 - 1).integers(-(10**18), 2**53 + 1, 17)[5:].reshape(3, 4)
    assert_bitwise_equal(np.load(tmp_path / "x.npy"), expected)


def test_printed_seed_reproduces_run(capsys):
    first_lines = run_cli(capsys, "sample standard-gamma --shape 2 --size 1001")[1].splitlines()
    second_result = run_cli(
        capsys, "sample standard_gamma --shape 2 --size 1001 --seed", first_lines[0].split()[-1]
    )
    assert second_result[1].splitlines()[:2] == first_lines[:2]


@pytest.mark.parametrize(
    ("arguments", "draw_expected"),
    [
        ("normal -n 5", lambda rng: rng.normal(size=(5, 1))),
        ("normal -n 1e3", lambda rng: rng.normal(size=(1000, 1))),
        ("binomial --n 9 --p 0.5 -n 2x3", lambda rng: rng.binomial(9, 0.5, (2, 3))),
        ("dirichlet --alpha 1,2 --size 3", lambda rng: rng.dirichlet([1, 2], 3)),
    ],
)
def test_small_draw_is_printed(capsys, arguments, draw_expected):
    assert main(["sample", *arguments.split(), "--seed", "1"]) == 0
    output, report = capsys.readouterr()
    expected = draw_expected(isorand.default_rng(1))
    assert_bitwise_equal(
        np.loadtxt(output.splitlines(), expected.dtype, delimiter=",", ndmin=2), expected
    )
    assert "seed 1" in report


@pytest.mark.parametrize(
    "arguments", ["normal -n 1001", "dirichlet --alpha 1,2 -n 501", "normal -n 5 -o x.npy"]
)
def test_large_or_saved_draw_is_not_printed(capsys, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    assert run_cli(capsys, f"sample {arguments} --seed 1 -q") == (0, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("normal --scale -1", "scale must be at least 0"),
        ("normal --size 1,000", "ambiguous"),
        ("normal --size -5", "at least 0"),
        ("normal --size 1e15", "are free"),
        ("normal --size 1e30", "past the stream"),
        ("normal --size inf", "pipe"),
        ("normal --plot h.jpeg", "must end in .png"),
        ("normal --plot no/such/h.png", "does not exist"),
        ("standard_exponential --method fast", "must be one of 'zig', 'inv'"),
        ("normal --size 1e999999999", "must be an integer"),
        ("normal --dtype bfloat16", "cannot record bfloat16"),
        ("gamma", "--shape"),
        ("norml", "invalid choice"),
    ],
)
def test_sample_error_names_cause_and_preserves_file(capsys, tmp_path, arguments, message):
    (tmp_path / "x.npy").write_text("original")
    status, output = run_cli(capsys, f"sample {arguments} -o", tmp_path / "x.npy")
    assert status != 0
    assert message in output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_CHUNK_SIZE", 1001)
    monkeypatch.setattr(chunks, "GPU_CHUNK_SIZE", 1001)


def test_all_methods_and_options_are_exposed(capsys, tmp_path):
    signatures = get_method_signatures(isorand.Generator)
    elementwise_names = {name for name, operation in OPERATIONS.items() if operation.is_elementwise}
    assert {case.method for case in ONE_CASE_PER_METHOD} == elementwise_names
    for case in ONE_CASE_PER_METHOD:
        parameter_names = list(signatures[case.method].parameters)[1:]
        arguments = [*zip(parameter_names, case.parameters, strict=False), *case.options]
        flags = " ".join(f"--{name} {value}".removesuffix(" True") for name, value in arguments)
        command_line = (
            f"sample {case.method.upper()} {flags} --size 9 --seed 1 --dtype {case.dtype} -o"
        )
        assert run_cli(capsys, command_line, tmp_path / "x.npy")[0] == 0
        assert_bitwise_equal(
            np.load(tmp_path / "x.npy"), case.draw_samples(isorand.default_rng(1), size=9)
        )


def test_help_lists_constraints_defaults_and_dtypes(capsys):
    output = " ".join(run_cli(capsys, "sample binomial --help")[1].split())
    assert "p must lie in [0, 1]; required" in output
    assert "int64, int32, uint32, float64" in output


@pytest.mark.parametrize("file_name", ["x.npy", "x.CSV", "x.bin"])
def test_chunked_output_matches_single_draw(device, capsys, tmp_path, small_chunks, file_name):
    command_line = (
        f"sample gamma --shape 0.3 --size 4x3x1500 --seed 1 --offset 3 --device {device.name} -o"
    )
    output = run_cli(capsys, command_line, path := tmp_path / file_name)[1]
    expected = isorand.default_rng(1).gamma(0.3, size=18_003)[3:]
    read_file, shape = {
        "x.npy": (np.load, (4, 3, 1500)),
        "x.CSV": (lambda path: np.loadtxt(path, delimiter=","), (12, 1500)),
        "x.bin": (np.fromfile, -1),
    }[file_name]
    assert_bitwise_equal(read_file(path), expected.reshape(shape))
    assert f"mean {expected.mean():.6g}  std {expected.std():.6g}  min {expected.min()}" in output


@pytest.mark.parametrize(
    ("method", "dtype"),
    [
        *(("random", f) for f in ("float32", "float16", "bfloat16")),
        ("bits", "uint64"),
        ("bernoulli", "bool"),
    ],
)
def test_csv_round_trip_is_exact(capsys, tmp_path, method, dtype):
    command_line = f"sample {method} --dtype {dtype} --size 99 --seed 1 --format csv -o"
    run_cli(capsys, command_line, tmp_path / "x.txt")
    actual = np.loadtxt(tmp_path / "x.txt", "uint64" if method == "bits" else float)
    expected = getattr(isorand.default_rng(1), method)(size=99, dtype=dtype)
    assert_bitwise_equal(actual.astype(get_numpy_dtype(dtype)), expected)


@pytest.mark.posix
def test_empty_output_preserves_symlink_and_file_mode(capsys, tmp_path):
    (file := tmp_path / "x.npy").touch(0o600)
    (link := tmp_path / "link.npy").symlink_to(file)
    assert run_cli(capsys, "sample normal --size 0x3 -o", link)[0] == 0
    assert (np.load(file).shape, file.stat().st_mode & 0o777) == ((0, 3), 0o600)
    assert link.is_symlink()


@pytest.mark.posix
def test_fifo_is_written_without_replacement(capsys, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    run_cli(capsys, "sample bits --size 1e5 --seed 1 -o", pipe)
    reader.join(60)
    assert received == [isorand.default_rng(1).bytes(400_000)]


def test_unbounded_output_exits_cleanly_on_broken_pipe():
    command = [*COMMAND, "bits", "--size", "inf", "--seed", "1", "-o", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(10**7) == isorand.default_rng(1).bytes(10**7)
        process.stdout.close()
        assert process.stderr.read().splitlines() == [b"bits(): endless uint32 on cpu, seed 1"]
    assert process.returncode == 0


@pytest.mark.linux
def test_peak_memory_is_bounded_and_terminal_shows_progress():
    code = """
import io, resource, sys
from isorand.cli import main
sys.stderr = terminal = io.StringIO()
terminal.isatty = lambda: True
for size in ("1e7", "2e8"):
    main(["sample", "bits", "--size", size, "-o", "/dev/null"])
    print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
print("peak", int("/200M" in terminal.getvalue()))
"""
    lines = run_python(code).splitlines()
    small_peak, large_peak, has_progress = (
        int(line[5:]) for line in lines if line.startswith("peak")
    )
    assert large_peak - small_peak < 50_000  # KiB, of 800,000 written
    assert has_progress


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.posix
def test_interrupted_run_preserves_file(tmp_path, signal_number):
    (path := tmp_path / "x.csv").write_text("original")
    with subprocess.Popen(
        [*COMMAND, "random", "--size", "1e8", "-o", path],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and sum(x.stat().st_size for x in tmp_path.iterdir()) < 99:
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert process.returncode == 128 + signal_number
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


@pytest.mark.parametrize(
    "arguments",
    [
        "normal",
        "normal --scale 0",
        "lognormal --sigma 300",
        "bits --dtype uint64",
        "bernoulli",
        "normal --size 0",
    ],
)
def test_plot_writes_png(capsys, tmp_path, arguments):
    method, _, options = arguments.partition(" ")
    assert (
        run_cli(capsys, f"sample {method} --size 9999 {options} --plot", tmp_path / "h.png")[0] == 0
    )
    assert (tmp_path / "h.png").read_bytes().startswith(b"\x89PNG")


def test_histogram_counts_all_chunks_with_adaptive_bins(tmp_path):
    rng = isorand.default_rng(0)
    for samples in (rng.poisson(4, 10**4), rng.standard_cauchy(10**4)):
        histogram = Histogram(tmp_path / "h.png")
        for chunk in np.split(samples, 4):
            histogram.add_samples(chunk)
        assert_bitwise_equal(histogram.counts, np.histogram(samples, histogram.edges)[0])
        assert histogram.counts.sum() > 9800 > 7000 > histogram.counts.max()
        assert (samples.dtype.kind == "i") == (histogram.edges % 1 == 0.5).all()


def test_info_lists_version_and_devices(capsys):
    status, output = run_cli(capsys, "info")
    assert status == 0
    assert [line.split()[0][:4] for line in output.splitlines()[:3]] == ["isor", "cpu", "cuda"]


@pytest.mark.parametrize(
    ("command_line", "parameters"),
    [
        ("categorical --logits -1,2.5,-inf --top_k 2", {"logits": [-1, 2.5, -np.inf], "top_k": 2}),
        ("choice --a 3 --p [0.5,0.25,0.25]", {"a": 3, "p": [0.5, 0.25, 0.25]}),
        ("dirichlet --alpha 1,2,3", {"alpha": [1, 2, 3]}),
        ("multinomial --n 1e3 --pvals .5,.5", {"n": 1000, "pvals": [0.5, 0.5]}),
        (
            "multivariate_hypergeometric --colors 5,1_0 --nsample 3",
            {"colors": [5, 10], "nsample": 3},
        ),
        ("multivariate_normal --mean 0,1 --cov 2,1;1,2", {"mean": [0, 1], "cov": [[2, 1], [1, 2]]}),
        ("multivariate_normal --mean 0,1 --factor 2;1", {"mean": [0, 1], "factor": [[2], [1]]}),
        ("wishart --df 3 --scale [[2,1],[1,2]]", {"df": 3, "scale": [[2, 1], [1, 2]]}),
    ],
)
def test_vector_and_matrix_parameters(
    device, capsys, tmp_path, monkeypatch, command_line, parameters
):
    monkeypatch.setattr("isorand.cli._chunks.CPU_CHUNK_SIZE", 100)
    options = f"--size 7x40 --seed 1 --device {device.name} -o"
    assert run_cli(capsys, f"sample {command_line} {options}", tmp_path / "x.npy")[0] == 0
    expected = getattr(isorand.default_rng(1), command_line.split()[0])(**parameters, size=(7, 40))
    assert_bitwise_equal(np.load(tmp_path / "x.npy"), expected)
    assert "ambiguous" in run_cli(capsys, "sample dirichlet --alpha 1,000")[1]


@pytest.mark.parametrize("text", ["2,1;1,2|4,0;0,1", "[[[2,1],[1,2]],[[4,0],[0,1]]]"])
@pytest.mark.parametrize("name", ["cov", "factor"])
def test_batched_parameters(capsys, tmp_path, monkeypatch, name, text):
    monkeypatch.setattr("isorand.cli._chunks.CPU_CHUNK_SIZE", 30)
    command_line = f"sample multivariate_normal --mean 0,1;5,6 --{name} {text} --seed 1 --size"
    assert run_cli(capsys, f"{command_line} 3x9x2 -o", tmp_path / "x.npy")[0] == 0
    expected = isorand.default_rng(1).multivariate_normal(
        [[0, 1], [5, 6]], size=(3, 9, 2), **{name: [[[2, 1], [1, 2]], [[4, 0], [0, 1]]]}
    )
    assert_bitwise_equal(np.load(tmp_path / "x.npy"), expected)
    assert "batch length, as in 1000x2; got 9" in run_cli(capsys, f"{command_line} 9")[1]
