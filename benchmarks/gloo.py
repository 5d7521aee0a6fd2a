#!/usr/bin/env python3
"""Time Reducer over gloo, beside a dense all_reduce and the same gate in PyTorch operations.

The data is the standard workload. Start it with torchrun, or with mpirun or slownet and --meet.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from pulseloco.torch import Reducer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=32 << 20)
    parser.add_argument("--iterations", type=int, default=7)
    parser.add_argument("--codec", choices=["small", "fast"], default="small")
    parser.add_argument("--meet", help="under Open MPI, a new file that all ranks can reach")
    return parser.parse_args()


def in_operations(grad: torch.Tensor, theta: torch.Tensor, residual: torch.Tensor) -> None:
    """The gate, an all-gather of padded indices and values, and their sum."""
    ranks = dist.get_world_size()
    residual += grad
    indices = ((theta - residual).bfloat16() != theta.bfloat16()).nonzero().squeeze(1)
    longest = torch.tensor(len(indices))
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    gathered = []
    for own in (indices.int(), residual[indices]):
        padded = torch.nn.functional.pad(own, (0, int(longest) - len(own)))
        gathered.append([torch.empty_like(padded) for _ in range(ranks)])
        dist.all_gather(gathered[-1], padded)
    residual[indices] = 0
    grad.zero_()
    for places, values in zip(*gathered, strict=True):
        grad.index_add_(0, places, values)
    grad /= ranks


def slowest_time(call: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    call()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    if arguments.meet:
        rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
        dist.init_process_group(
            "gloo", store=dist.FileStore(arguments.meet, ranks), rank=rank, world_size=ranks
        )
    else:
        dist.init_process_group("gloo")
    theta = 0.027 * torch.randn(arguments.elements, generator=torch.manual_seed(0))
    noise = torch.randn(arguments.elements, generator=torch.manual_seed(1 + dist.get_rank()))
    given = theta - (theta - 2.2e-6 * noise)
    grad, residual = torch.empty_like(theta), torch.empty_like(theta)
    reducer = Reducer(codec=arguments.codec, threads=1)
    contenders = {
        "dense all_reduce": lambda: dist.all_reduce(grad),
        "PyTorch operations": lambda: in_operations(grad, theta, residual),
        "pulseloco": lambda: reducer.all_reduce({"w": grad}, {"w": theta}),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    results = {}
    for _ in range(1 + arguments.iterations):
        for name, call in contenders.items():
            grad.copy_(given)
            for each in (residual, *next(iter(reducer.state_dict()["residual"].values())).values()):
                each.zero_()
            times[name].append(slowest_time(call))
            results[name] = grad.clone()
    if not torch.equal(results["pulseloco"], results["PyTorch operations"]):
        raise SystemExit("gloo.py: the two gates disagree")
    for name, seconds in times.items() if dist.get_rank() == 0 else ():
        ratios = [theirs / ours for theirs, ours in zip(seconds, times["pulseloco"], strict=True)]
        milliseconds = 1e3 * statistics.median(seconds[1:])
        print(f"{name:20}{milliseconds:8.0f} ms{statistics.median(ratios[1:]):8.1f}×")
    reducer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
