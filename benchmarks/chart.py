"""Plots the ratios of the main tables as the README's chart.

python benchmarks/chart.py
"""

import re
import statistics
from pathlib import Path

from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
PANEL_TITLES = {"h100": "NVIDIA H100", "avx512": "one Xeon core", "avx2": "one Zen 3 core"}
TICKS = (0.5, 1, 2, 4, 8, 16, 32)
ROW_PATTERN = re.compile(r"^\| `(\w+)\(.*?( arrays)?` .*\*\*([\d.]+)\*\*", re.MULTILINE)


def read_ratios(table_name: str) -> list[tuple[str, bool, float]]:
    """Return each large fill's method, whether its parameters are arrays, and its ratio."""
    text = (DOCS_DIRECTORY / "benchmarks" / f"{table_name}.md").read_text().split("\n## ")[1]
    return [
        (method.removeprefix("standard_"), bool(array_suffix), float(ratio))
        for method, array_suffix, ratio in ROW_PATTERN.findall(text)
    ]


def main() -> None:
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    tables = {table_name: read_ratios(table_name) for table_name in PANEL_TITLES}
    gpu_rows = sorted(tables["h100"], key=lambda row: row[2])
    best_ratios = {method: ratio for method, _, ratio in gpu_rows}
    methods = sorted(best_ratios, key=best_ratios.get)
    for panel, (table_name, title) in zip(
        figure.subplots(1, len(tables), sharey=True), PANEL_TITLES.items(), strict=True
    ):
        for plots_arrays, label, color in ((False, "scalar", "#1f5fa8"), (True, "array", "white")):
            points = [
                (ratio, methods.index(method))
                for method, has_arrays, ratio in tables[table_name]
                if has_arrays == plots_arrays
            ]
            style = {"facecolor": color, "edgecolor": "#1f5fa8", "zorder": 3, "s": 28}
            panel.scatter(*zip(*points, strict=True), label=f"{label} parameters", **style)
        mean = statistics.geometric_mean(ratio for *_, ratio in tables[table_name])
        panel.axvline(1, color="black", linewidth=1)
        panel.axvline(mean, color="#c0571a", linestyle="--", label="geometric mean")
        panel.set(title=f"{title}: {mean:.2f}x", xscale="log", xlim=(0.4, 80))
        panel.set(xlabel="speedup over the fastest baseline", ylim=(-1, len(methods)))
        panel.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS])
        panel.set_yticks(range(len(methods)), methods, fontsize=8)
        panel.minorticks_off()
        panel.grid(color="0.92")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(DOCS_DIRECTORY / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
