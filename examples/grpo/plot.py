"""Plot reward and bytes from train.py's logs. Runs named NAME.1, NAME.2, ... share a colour."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt


def read_log(folder: Path) -> list[dict[str, Any]]:
    """Where a round was repeated after a resume, the last one counts."""
    lines = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return list({line["round"]: line for line in lines}.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="train.py's output folders")
    parser.add_argument("--plot", type=Path, default=Path("grpo.png"), help="the file to draw")
    arguments = parser.parse_args()
    figure, (rewards, sent) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    colours: dict[str, str] = {}
    for folder in arguments.runs:
        name, log = folder.name.partition(".")[0], read_log(folder)
        label = None if name in colours else name
        colour = colours.setdefault(name, f"C{len(colours)}")
        scores = [(line["round"], line["held_out"]) for line in log if "held_out" in line]
        rewards.plot(*zip(*scores, strict=True), color=colour, marker="o", label=label)
        totals = itertools.accumulate(line["bytes_sent"] / 1e6 for line in log[1:])
        sent.semilogy([line["round"] for line in log[1:]], list(totals), color=colour)
    rewards.set(xlabel="round", ylabel="held-out reward")
    sent.set(xlabel="round", ylabel="MB sent by a trainer so far")
    rewards.legend()
    rewards.grid(alpha=0.3)
    sent.grid(alpha=0.3)
    figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
