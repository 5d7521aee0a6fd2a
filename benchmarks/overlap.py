#!/usr/bin/env python3
"""Train a small byte-level transformer with blocking outer steps and with overlapped ones.

Prints how much of its time the slowest site spends in the outer optimizer, and the held-out loss of
the shared weights at the end of each quarter of the run. Blocking steps move those weights all at
once, and fragments a little at a time, so each loss is a mean over four moments in an outer step.
Start it with torchrun, or with mpirun or slownet and --meet.
"""

import argparse
import copy
import time
from pathlib import Path

import torch
import torch.distributed as dist
from pulseloco.torch import OuterOptimizer
from torch_rounds import start_group

WIDTH, CONTEXT, BATCH = 128, 64, 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of a megabyte or more")
    parser.add_argument("--overlap", type=int, nargs="+", default=[0, 4], help="each to compare")
    parser.add_argument("--every", type=int, default=16)
    parser.add_argument("--pretrain", type=int, default=300, help="steps before the sites part")
    parser.add_argument("--steps", type=int, default=384)
    parser.add_argument("--lr", type=float, default=3e-5, help="the inner rate after pretraining")
    parser.add_argument("--dither", type=float, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--meet", help="under Open MPI, a new file that all ranks can reach")
    parser.set_defaults(cuda=False)
    return parser.parse_args()


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = torch.nn.Embedding(256, WIDTH)
        self.places = torch.nn.Embedding(CONTEXT, WIDTH)
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True
            )
            for _ in range(4)
        )
        self.head = torch.nn.Linear(WIDTH, 256)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Returns the loss."""
        hidden = self.bytes(windows[:, :-1]) + self.places.weight
        mask = torch.nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return torch.nn.functional.cross_entropy(self.head(hidden).mT, windows[:, 1:])


def draw(text: torch.Tensor, count: int) -> torch.Tensor:
    return text.unfold(0, CONTEXT + 1, 1)[torch.randint(len(text) - CONTEXT, (count,))]


def train(model: Model, inner: torch.optim.Optimizer, text: torch.Tensor) -> None:
    inner.zero_grad()
    model(draw(text, BATCH)).backward()
    inner.step()


def run(
    arguments: argparse.Namespace,
    model: Model,
    text: torch.Tensor,
    held_out: torch.Tensor,
    overlap: int,
) -> str:
    inner = torch.optim.AdamW(model.parameters(), arguments.lr)
    outer = OuterOptimizer(
        model, every=arguments.every, overlap=overlap, dither=arguments.dither, threads=1
    )
    outer.regroup(None)
    snapshots, idle = [], 0.0
    start = time.perf_counter()
    moments = {
        quarter * arguments.steps // 4 - eighths * arguments.every // 8
        for quarter in (1, 2, 3, 4)
        for eighths in (1, 3, 5, 7)
    }
    for step in range(1, arguments.steps + 1):
        train(model, inner, text)
        before = time.perf_counter()
        outer.after_inner_step()
        idle += time.perf_counter() - before
        if step in moments:
            snapshots.append(copy.deepcopy(outer.theta))
    seconds = time.perf_counter() - start
    outer.step()
    outer.close()
    share = torch.tensor(idle / seconds)
    dist.all_reduce(share, dist.ReduceOp.MAX)
    with torch.no_grad():
        losses = [torch.func.functional_call(model, dict(each), held_out) for each in snapshots]
    means = (part.mean() for part in torch.stack(losses).chunk(4))
    return f"{seconds:7.1f} s, idle {share:5.1%}, loss " + " ".join(f"{x:.4f}" for x in means)


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    start_group(arguments)
    whole = torch.frombuffer(bytearray(arguments.text.read_bytes()), dtype=torch.uint8).long()
    lines = whole[: len(whole) // 10240 * 10240].view(-1, 10, 1024)
    text = lines[:, 1:].flatten()
    torch.manual_seed(0)
    held_out, pretrained = draw(lines[:, 0].flatten(), 256), Model()
    inner = torch.optim.AdamW(pretrained.parameters(), 1e-3)
    for _ in range(arguments.pretrain):
        train(pretrained, inner, text)
    if dist.get_rank() == 0:
        print(f"loss at the start {pretrained(held_out):.4f}")
    for seed in range(arguments.seeds):
        for overlap in arguments.overlap:
            torch.manual_seed(1 + seed * dist.get_world_size() + dist.get_rank())
            report = run(arguments, copy.deepcopy(pretrained), text, held_out, overlap)
            if dist.get_rank() == 0:
                print(f"seed {seed}, overlap {overlap}:{report}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
