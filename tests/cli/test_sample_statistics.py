"""The summary and histogram of `isorand sample` over the whole range of each dtype."""

import re
import statistics

import numpy as np
import pytest
from matplotlib.figure import Figure

from isorand.cli import main
from isorand.cli._summary import Summary

SAMPLE_COUNT = 2000


def parse_moments(text):
    return [float(value) for value in re.search(r"mean (\S+)  std (\S+)", text).groups()]


def compute_exact_moments(samples):
    """Return the mean and standard deviation, from rational sums that cannot overflow or round."""
    values = samples.tolist()
    return pytest.approx([statistics.mean(values), statistics.pstdev(values)], rel=1e-5, abs=0)


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"normal --scale {scale}" for scale in ("1e200", "1e-200", "1e307", "1e-310")),
        "normal --loc 1 --scale 1e-14",
        "uniform --low 1e308 --high 1.79e308",
    ],
)
def test_summary_and_histogram(device, capsys, monkeypatch, tmp_path, arguments):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    options = f"--size {SAMPLE_COUNT} --seed 1 --device {device.name}"
    paths = ["-o", str(tmp_path / "x.npy"), "--plot", str(tmp_path / "x.png")]
    assert main([*f"sample {arguments} {options}".split(), *paths]) == 0
    output = capsys.readouterr().out
    assert parse_moments(output) == compute_exact_moments(np.load(tmp_path / "x.npy"))
    assert len(output.splitlines()[0]) < 100

    figures[0].draw_without_rendering()
    axes = figures[0].axes[0]
    heights = [bar.get_height() for bar in axes.patches]
    assert sum(heights) == SAMPLE_COUNT > 5 * max(heights)
    assert sum(bar.get_window_extent().width for bar in axes.patches) > 0.8 * axes.bbox.width


@pytest.mark.parametrize(
    "samples",
    [
        np.array([0, 0, 1e-300, 3e-300, 0, 2e-300]),
        np.array([1e-300, 2e-300, 1, 2, 1.7e308, -1e308]),
        np.full(6, 0.1),
        2**62 + np.array([3, 0, 9, 4, 1, 1]),
        np.array([2**63 - 1, -(2**63), 2**62, 0, 5, 2**62]),
        np.array([2**64 - 1, 0, 2**63, 1, 2, 3], "uint64"),
    ],
)
def test_summary_merges_chunks(samples):
    summary = Summary()
    for chunk in np.split(samples, 3):
        summary.add_samples(chunk)
    assert parse_moments(str(summary)) == compute_exact_moments(samples)


@pytest.mark.parametrize("seed", ["1e1000000", "0x" + "f" * 5000], ids=["decimal", "hexadecimal"])
def test_seed_limit(capsys, seed):
    with pytest.raises(SystemExit):
        main(["sample", "normal", "--seed", seed])
    assert "--seed: must be an integer of at most 4000 digits" in capsys.readouterr().err
