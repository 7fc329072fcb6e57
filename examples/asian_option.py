"""Prices an arithmetic Asian call by Monte Carlo and by scrambled Sobol points.

    python examples/asian_option.py --plot convergence.png
    python examples/asian_option.py --device cuda

Both commands print the same digits: the normals are bitwise identical on every device, and only
PyTorch's exponentials and sums differ, near the 15th digit. Requires PyTorch, and matplotlib for
the plot.
"""

import argparse
import math
from collections.abc import Callable

import torch

import isorand
from isorand import qmc

SPOT, STRIKE, RATE, VOLATILITY, MATURITY = 100.0, 100.0, 0.05, 0.2, 1.0
DATE_COUNT = 64
REPLICATE_COUNT = 16  # independent estimates, from which the standard error is computed


def compute_principal_components(device: str) -> torch.Tensor:
    """Row k is Brownian motion's k-th principal component, so early dimensions matter most."""
    odd_numbers = 2 * torch.arange(DATE_COUNT, dtype=torch.float64) + 1
    angles = odd_numbers * math.pi / (2 * DATE_COUNT + 1)
    scales = math.sqrt(MATURITY / DATE_COUNT / (2 * DATE_COUNT + 1)) / torch.sin(angles / 2)
    return (scales[:, None] * torch.sin(angles[:, None] * torch.arange(1, DATE_COUNT + 1))).to(
        device
    )


def compute_payoffs(normals: torch.Tensor, components: torch.Tensor) -> torch.Tensor:
    times = (
        torch.arange(1, DATE_COUNT + 1, dtype=torch.float64, device=components.device)
        * MATURITY
        / DATE_COUNT
    )
    prices = SPOT * torch.exp(
        (RATE - VOLATILITY**2 / 2) * times + VOLATILITY * normals @ components
    )
    return math.exp(-RATE * MATURITY) * (prices.mean(dim=1) - STRIKE).clamp(min=0)


def estimate_prices(
    sample_normals: Callable[[int, int], torch.Tensor], sizes: list[int], device: str
) -> tuple[list[float], list[float]]:
    """Return the price and its standard error for each count of paths per replicate in `sizes`."""
    components = compute_principal_components(device)
    sums = [
        compute_payoffs(sample_normals(i, sizes[-1]), components).cumsum(0)
        for i in range(REPLICATE_COUNT)
    ]
    estimates = torch.stack([torch.stack([x[n - 1] / n for n in sizes]) for x in sums])
    return estimates.mean(0).tolist(), (estimates.std(0) / math.sqrt(REPLICATE_COUNT)).tolist()


def plot_convergence(
    output_path: str, path_counts: list[int], results: dict[str, tuple[list[float], list[float]]]
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, (prices, errors) in results.items():
        left.errorbar(path_counts, prices, [2 * e for e in errors], fmt="o-", capsize=3, label=name)
        right.loglog(path_counts, errors, "o-")
    left.set(xscale="log", xlabel="paths", ylabel="price, with two standard errors")
    right.set(xlabel="paths", ylabel="standard error")
    left.legend()
    figure.savefig(output_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot", metavar="FILE", help="save a convergence plot to FILE")
    options = parser.parse_args()
    array_options = {"xp": torch, "device": options.device}
    rng = isorand.default_rng(2024, **array_options)
    samplers = {
        "Monte Carlo": lambda i, n: rng.fold_in(i).standard_normal((n, DATE_COUNT)),
        "scrambled Sobol": lambda i, n: qmc.Sobol(DATE_COUNT, rng=i, **array_options).normal(n),
    }
    sizes = [2**m for m in range(6, 17, 2)]
    path_counts = [REPLICATE_COUNT * n for n in sizes]
    results = {
        name: estimate_prices(sampler, sizes, options.device) for name, sampler in samplers.items()
    }
    for name, columns in results.items():
        for path_count, price, error in zip(path_counts, *columns, strict=True):
            print(f"{name:>15} {path_count:>9_} paths  {price:.8f} +- {error:.8f}")
    if options.plot:
        plot_convergence(options.plot, path_counts, results)


if __name__ == "__main__":
    main()
