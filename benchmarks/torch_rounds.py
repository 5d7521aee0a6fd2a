#!/usr/bin/env python3
"""Time a round beside a dense all_reduce, and beside the same gate in PyTorch operations.

With --outer-step, time OuterOptimizer.step() beside the dense all_reduce alone.
With --overlap, compare the processor time of an overlapped step with a blocking one's.
The data is the standard workload. Start it with torchrun, or with mpirun or slownet and --meet.
"""

import argparse
import copy
import dataclasses
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from pulseloco import Settings, Stats
from pulseloco.torch import OuterOptimizer, connect

LR, MU = 0.7, 0.9


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=32 << 20)
    parser.add_argument("--iterations", type=int, default=7)
    parser.add_argument("--warmup", type=int, default=2, help="calls before the timed ones")
    parser.add_argument("--codec", choices=["auto", "small", "fast"], help="if not the default")
    parser.add_argument("--threads", type=int, default=1, help="pulseloco's; 0 for its default")
    parser.add_argument("--cuda", action="store_true", help="on GPUs over NCCL, not over gloo")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--fused", action="store_true", help="the whole outer step")
    mode.add_argument("--outer-step", action="store_true", help="OuterOptimizer.step(), with stats")
    mode.add_argument("--overlap", action="store_true", help="an overlapped step's processor time")
    parser.add_argument("--dither", type=float, default=0, help="with --outer-step or --overlap")
    parser.add_argument("--meet", help="under Open MPI, a new file that all ranks can reach")
    arguments = parser.parse_args()
    if arguments.iterations < 1 or arguments.warmup < 0:
        parser.error("--iterations must be at least 1, and --warmup at least 0")
    if arguments.dither and not (arguments.outer_step or arguments.overlap):
        parser.error("--dither needs --outer-step or --overlap: the other peers have only the gate")
    return arguments


def start_group(arguments: argparse.Namespace) -> None:
    """Also makes this rank's device the default one."""
    prefix = "OMPI_COMM_WORLD_" if arguments.meet else ""
    rank = int(os.environ[f"{prefix}RANK"])
    ranks = int(os.environ[f"{prefix}SIZE" if prefix else "WORLD_SIZE"])
    if arguments.cuda:
        gpus = torch.cuda.device_count()
        if int(os.environ[f"{prefix}LOCAL_SIZE" if prefix else "LOCAL_WORLD_SIZE"]) > gpus:
            # NCCL refuses two ranks on one GPU of one host, so they pose as hosts of their own.
            os.environ["NCCL_HOSTID"] = f"rank{rank}"
        torch.cuda.set_device(int(os.environ[f"{prefix}LOCAL_RANK"]) % gpus)
        torch.set_default_device("cuda")
    store = dist.FileStore(arguments.meet, ranks) if arguments.meet else None
    backend = "nccl" if arguments.cuda else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def gate_in_operations(grad: torch.Tensor, theta: torch.Tensor, residual: torch.Tensor) -> None:
    """The gate, an all-gather of padded indices and values, and their mean."""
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
    token = torch.zeros(1)
    dist.all_reduce(token)
    token.item()  # a barrier, which also waits for the GPU
    start = time.perf_counter()
    call()
    if token.is_cuda:
        torch.cuda.synchronize()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def print_times(times: dict[str, list[float]]) -> None:
    """Each contender's median, and how many times as long as pulseloco it took."""
    for name, seconds in times.items():
        ratios = [theirs / ours for theirs, ours in zip(seconds, times["pulseloco"], strict=True)]
        milliseconds = 1e3 * statistics.median(seconds)
        print(f"{name:20}{milliseconds:10.2f} ms{statistics.median(ratios):8.2f}x")


def print_stats(stats: Stats) -> None:
    for name, value in (dataclasses.asdict(stats) | {"density": stats.density}).items():
        print(f"  {name:18}{value:>10{'.4g' if isinstance(value, float) else ''}}")


def time_optimizer(
    arguments: argparse.Namespace,
    settings: Settings,
    first_theta: torch.Tensor,
    first_local: torch.Tensor,
) -> None:
    weights, grad = first_theta.clone(), torch.empty_like(first_theta)
    outer = OuterOptimizer({"weights": weights}, lr=LR, momentum=MU, **settings)
    first_state = copy.deepcopy(outer.state_dict())
    dense: list[float] = []
    ours: list[float] = []
    stats: list[Stats] = []
    for _ in range(arguments.warmup + arguments.iterations):
        torch.sub(first_theta, first_local, out=grad)
        dense.append(slowest_time(lambda: dist.all_reduce(grad)))
        outer.load_state_dict(first_state)
        weights.copy_(first_local)
        ours.append(slowest_time(lambda: stats.append(outer.step())))
    outer.close()
    del dense[: arguments.warmup], ours[: arguments.warmup], stats[: arguments.warmup]
    if dist.get_rank() == 0:
        print_times({"dense all_reduce": dense, "pulseloco": ours})
        print("each step, ms:", *(f"{1e3 * seconds:.1f}" for seconds in ours))
        print("the median step, on rank 0:")
        print_stats(stats[ours.index(statistics.median_low(ours))])


def time_overlap(
    arguments: argparse.Namespace,
    settings: Settings,
    first_theta: torch.Tensor,
    first_local: torch.Tensor,
) -> None:
    weights = first_theta.clone()
    outer = OuterOptimizer({"weights": weights}, lr=LR, momentum=MU, every=2, overlap=1, **settings)
    first_state = copy.deepcopy(outer.state_dict())

    def overlapped_step() -> None:
        while not outer.after_inner_step():
            pass

    times: dict[str, list[float]] = {"overlapped": [], "pulseloco": []}
    for _ in range(arguments.warmup + arguments.iterations):
        for seconds, call in zip(times.values(), (overlapped_step, outer.step), strict=True):
            outer.load_state_dict(first_state)
            weights.copy_(first_local)
            dist.barrier()
            start = time.process_time()
            call()
            seconds.append(time.process_time() - start)
    outer.close()
    if dist.get_rank() == 0:
        print_times({name: seconds[arguments.warmup :] for name, seconds in times.items()})


def time_rounds(
    arguments: argparse.Namespace,
    settings: Settings,
    first_theta: torch.Tensor,
    first_local: torch.Tensor,
) -> None:
    theta, local, grad, residual, momentum = (torch.empty_like(first_theta) for _ in range(5))
    comm = connect(**settings)

    def outer_step_in_operations() -> None:
        torch.sub(theta, local, out=grad)
        gate_in_operations(grad, theta, residual)
        torch.add(grad, momentum, alpha=MU, out=momentum)
        theta.sub_(grad.add_(momentum, alpha=MU), alpha=LR)
        local.copy_(theta)

    contenders: dict[str, Callable[[], object]] = {
        "dense all_reduce": lambda: dist.all_reduce(grad),
        "PyTorch operations": lambda: gate_in_operations(grad, theta, residual),
        "pulseloco": lambda: comm.allreduce(grad, theta, residual),
    }
    if arguments.fused:
        contenders["PyTorch operations"] = outer_step_in_operations
        contenders["pulseloco"] = lambda: comm.outer_step(
            theta, local, momentum, residual, lr=LR, mu=MU
        )
    times: dict[str, list[float]] = {name: [] for name in contenders}
    means = {}
    for _ in range(arguments.warmup + arguments.iterations):
        for name, call in contenders.items():
            torch.sub(theta.copy_(first_theta), local.copy_(first_local), out=grad)
            residual.zero_()
            momentum.zero_()
            times[name].append(slowest_time(call))
            means[name] = (momentum if arguments.fused else grad).clone()
    if not torch.equal(means["pulseloco"], means["PyTorch operations"]):
        raise SystemExit("torch_rounds.py: the two gates disagree")
    if dist.get_rank() == 0:
        print_times({name: seconds[arguments.warmup :] for name, seconds in times.items()})
    comm.close()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    start_group(arguments)
    torch.manual_seed(0)
    first_theta = 0.027 * torch.randn(arguments.elements)
    torch.manual_seed(1 + dist.get_rank())
    first_local = first_theta - 2.2e-6 * torch.randn(arguments.elements)
    settings: Settings = {"threads": arguments.threads, "dither": arguments.dither}
    if arguments.codec:
        settings["codec"] = arguments.codec
    measure = time_optimizer if arguments.outer_step else time_rounds
    measure = time_overlap if arguments.overlap else measure
    measure(arguments, settings, first_theta, first_local)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
