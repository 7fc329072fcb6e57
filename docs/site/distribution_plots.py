"""A Sphinx extension that plots each distribution, on its method's page and in a gallery.

A plot shows samples of the calls in the method's docstring that have the form
`rng.NAME(..., size=N)`, with a larger size.
"""

import ast
import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import isorand
from isorand._core.operations.registry import get_shardable_signatures

OUTPUT_DIRECTORY = "docs/api/generated"
METHOD_NAMES = list(get_shardable_signatures(isorand.Generator))
SAMPLE_COUNT = 100_000
SCATTER_POINT_COUNT = 3000
BIN_COUNT = 80
MAX_BAR_COUNT = 100


def find_example_calls(name):
    """Yield a label, the positional arguments and the keywords of each call that has a size."""
    docstring = getattr(isorand.Generator, name).__doc__
    for text in re.findall(rf"^>>> rng\.({name}\(.*size=\d+\b.*\))$", docstring, re.MULTILINE):
        call = ast.parse(text, mode="eval").body
        call.keywords = [x for x in call.keywords if x.arg not in ("size", "dtype")]
        keywords = {x.arg: ast.literal_eval(x.value) for x in call.keywords}
        yield ast.unparse(call), list(map(ast.literal_eval, call.args)), keywords


def get_bulk_range(samples):
    """Return the range of the samples, without any long tail."""
    low, high = np.quantile(samples, [0.05, 0.95])
    margin = 0.6 * (high - low)
    return max(samples.min(), low - margin), min(samples.max(), high + margin)


def plot_histograms(axes, samples_by_label):
    ranges = [get_bulk_range(x) for x in samples_by_label.values()]
    low, high = min(x for x, _ in ranges), max(x for _, x in ranges)
    is_integer = next(iter(samples_by_label.values())).dtype.kind != "f"
    is_discrete = is_integer and high - low < MAX_BAR_COUNT
    edges = np.linspace(low, high, BIN_COUNT + 1)
    if is_discrete:
        edges = np.arange(np.floor(low), np.ceil(high) + 2) - 0.5
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for label, samples in samples_by_label.items():
        heights = np.histogram(samples, edges)[0] / (len(samples) * np.diff(edges))
        width = np.diff(edges) * (0.85 if is_discrete else 1)
        axes.bar((edges[1:] + edges[:-1]) / 2, heights, width, alpha=0.6, label=label)
    axes.set(xlabel="sample", ylabel="probability" if is_discrete else "density")


def plot_first_entries(axes, samples_by_label):
    """Scatter the first two entries of each vector or matrix."""
    for label, samples in samples_by_label.items():
        x, y = samples[:SCATTER_POINT_COUNT].reshape(SCATTER_POINT_COUNT, -1).T[:2]
        axes.scatter(x, y, s=9, alpha=0.25, linewidths=0, label=label)
    prefix = "0, " * (samples.ndim - 2)
    axes.set(xlabel=f"sample[{prefix}0]", ylabel=f"sample[{prefix}1]")


def save_plot(name, path):
    method = getattr(isorand.default_rng(0), name)
    samples_by_label = {
        label: method(*arguments, **keywords, size=SAMPLE_COUNT) * 1  # booleans become integers
        for label, arguments, keywords in find_example_calls(name)
    }
    if not samples_by_label:
        raise ValueError(f"the docstring of {name} has no example `rng.{name}(..., size=N)`")
    figure = Figure(figsize=(5.6, 3.4), layout="constrained")
    axes = figure.subplots()
    is_scalar = next(iter(samples_by_label.values())).ndim == 1
    (plot_histograms if is_scalar else plot_first_entries)(axes, samples_by_label)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", frameon=False, ncols=2)
    figure.savefig(path, dpi=144)


def format_figure(name, width):
    return [
        f".. figure:: /{OUTPUT_DIRECTORY}/{name}.png",
        f"   :alt: The distribution of samples from {name}",
        f"   :figwidth: {width}",
        "",
    ]


def write_gallery(app):
    directory = Path(app.srcdir, OUTPUT_DIRECTORY)
    directory.mkdir(exist_ok=True)
    lines = [
        "Gallery of distributions",
        "========================",
        "",
        f"Each histogram counts {SAMPLE_COUNT:,} samples, and each scatter plot shows "
        f"{SCATTER_POINT_COUNT:,}.",
        "",
        ".. container:: gallery",
        "",
    ]
    for name in METHOD_NAMES:
        save_plot(name, directory / f"{name}.png")
        figure = [*format_figure(name, "100%"), f"   :meth:`~isorand.Generator.{name}`", ""]
        lines += [f"   {line}".rstrip() for line in figure]
    (directory / "gallery.rst").write_text("\n".join(lines), "utf-8")


def insert_plot(app, kind, qualified_name, value, options, lines):
    """Put the plot before a method's parameters."""
    owner, _, name = qualified_name.rpartition(".")
    if owner == "isorand.Generator" and name in METHOD_NAMES:
        index = lines.index("Parameters")
        lines[index:index] = format_figure(name, "35em")


def setup(app):
    app.connect("builder-inited", write_gallery)
    app.connect("autodoc-process-docstring", insert_plot, priority=400)  # before numpydoc
    return {"parallel_read_safe": True}
