#!/usr/bin/env python3
"""Run pulseloco-bench over rate-limited links, and draw speed-up against link speed.

Needs root, iproute2, Open MPI and matplotlib. Prints a Markdown table of the same figures.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

HERE = Path(__file__).resolve().parent
VARIANTS = {
    "defaults": [],
    "mantissa_bits = 0": ["--mantissa-bits", "0"],
    "PULSE_CODEC_FAST": ["--codec", "fast"],
}

Result = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("bench", type=Path, help="the pulseloco-bench program")
    parser.add_argument("--plot", type=Path, default=Path("speedup.png"), help="file to draw")
    parser.add_argument("--ranks", type=int, default=2, help="one on each host")
    parser.add_argument("--size", default="128M", help="bytes of floats")
    parser.add_argument("--iterations", type=int, default=5, help="timed calls at each point")
    parser.add_argument(
        "--rates", type=int, nargs="+", default=[100, 300, 1000, 10000], help="in Mbit/s"
    )
    return parser.parse_args()


def measure(arguments: argparse.Namespace, rate: int, options: list[str]) -> Result:
    command = [HERE / "slownet", arguments.ranks, f"{rate}mbit", arguments.bench.resolve()]
    command += ["--json", "-m", f"{arguments.size}:{arguments.size}", "-x", 1]
    command += ["-i", arguments.iterations, *options]
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit(f"links.py: the run at {rate} Mbit/s failed:\n{run.stderr}")
    return json.loads(run.stdout)["results"][0]


def rate_label(rate: int) -> str:
    return f"{rate / 1000:g} Gbit/s" if rate >= 1000 else f"{rate} Mbit/s"


def table_row(rate: int, variant: str, result: Result) -> str:
    return (
        f"| {rate_label(rate)} | {variant} | {result['dense_latency_us'] / 1e3:.0f} "
        f"| {result['avg_latency_us'] / 1e3:.0f} | {result['speedup']:.3g}× "
        f"| {result['bytes_sent'] / 1e6:.2f} |"
    )


def draw(arguments: argparse.Namespace, rates: list[int], speedups: dict[str, list[float]]) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for variant, values in speedups.items():
        axes.loglog(rates, values, marker="o", label=variant)
    axes.axhline(1, color="grey", linestyle="--", label="MPI_Allreduce")
    low, high = axes.get_ylim()
    ticks = [tick for tick in (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xticks(rates, [rate_label(rate) for rate in rates])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.set(
        title=f"pulse_allreduce: {arguments.ranks} ranks, {arguments.size} bytes, 5% visible",
        xlabel="link speed",
        ylabel="speed-up in wall-clock time",
    )
    axes.legend()
    figure.savefig(arguments.plot, dpi=110)


def main() -> None:
    arguments = parse_arguments()
    rates = sorted(arguments.rates)
    speedups: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    print("| link | settings | MPI, ms | pulseloco, ms | speed-up | MB sent |")
    print("| --- " * 6 + "|")
    for rate in rates:
        for variant, options in VARIANTS.items():
            result = measure(arguments, rate, options)
            speedups[variant].append(result["speedup"])
            print(table_row(rate, variant, result), flush=True)
    draw(arguments, rates, speedups)


if __name__ == "__main__":
    main()
