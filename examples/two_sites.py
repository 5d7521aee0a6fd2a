"""Fine-tunes one small model at several sites. docs/tutorial.md explains it."""

import argparse
import copy
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from pulseloco import sync
from pulseloco.torch import OuterOptimizer
from torch import nn

WIDTH = 256
INNER_STEPS = 8


def make_models() -> tuple[nn.Module, nn.Module]:
    """Stand-ins for a pretrained model, and for the slightly different one that it must imitate."""
    torch.manual_seed(0)  # every site must start from the same weights
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    teacher = copy.deepcopy(model).requires_grad_(False)
    for weight in teacher.parameters():
        weight += 1e-3 * torch.randn_like(weight)
    return model, teacher


def loss_on_batch(model: nn.Module, teacher: nn.Module, seed: int) -> torch.Tensor:
    inputs = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(seed))
    return nn.functional.mse_loss(model(inputs), teacher(inputs))


def save(folder: Path, parts: dict, rounds_done: int) -> None:
    """Also keeps the checkpoint before, since another site may die before it has saved this one."""
    with (folder / "unfinished").open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    (folder / "unfinished").replace(folder / f"{rounds_done}.pt")
    (folder / f"{rounds_done - 2}.pt").unlink(missing_ok=True)


def resume(folder: Path, parts: dict) -> None:
    """Loads the newest round that every site has saved, if there is one."""
    newest = torch.tensor(max((int(path.stem) for path in folder.glob("*.pt")), default=0))
    dist.all_reduce(newest, dist.ReduceOp.MIN)
    if newest > 0:
        saved = torch.load(folder / f"{int(newest)}.pt", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder for checkpoints")
    parser.add_argument("--rounds", type=int, default=20, help="the round to stop after")
    parser.add_argument("--timeout", type=float, default=600, help="seconds to wait for a site")
    parser.add_argument("--dither", type=float, default=0, help="above 0, the dithered rule")
    arguments = parser.parse_args()

    dist.init_process_group("gloo", timeout=timedelta(seconds=arguments.timeout))
    rank, ranks = dist.get_rank(), dist.get_world_size()

    model, teacher = make_models()
    inner = torch.optim.AdamW(model.parameters(), lr=3e-6)
    outer = OuterOptimizer(model, dither=arguments.dither, timeout=arguments.timeout)

    folder = arguments.run / f"rank-{rank}"
    folder.mkdir(parents=True, exist_ok=True)
    parts = {"model": model, "inner": inner, "outer": outer}
    resume(folder, parts)

    while outer.steps < arguments.rounds:
        for step in range(outer.steps * INNER_STEPS, (outer.steps + 1) * INNER_STEPS):
            inner.zero_grad()
            loss_on_batch(model, teacher, seed=2 + step * ranks + rank).backward()
            inner.step()
        stats = outer.step()  # the only communication in the loop
        save(folder, parts, outer.steps)
        if rank == 0:
            held_out = loss_on_batch(model, teacher, seed=1).item()
            print(
                f"round {outer.steps:2}: loss {held_out:.2e}, sent {stats.density:.1%} of the "
                f"elements in {stats.bytes_sent:,} bytes (dense: {stats.dense_ring_bytes:,})",
                flush=True,
            )

    print(f"rank {rank} ends with weights {sync.digest(model):016x}\n", end="", flush=True)
    outer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
