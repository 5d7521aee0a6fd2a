#!/usr/bin/env python3
"""Time OuterOptimizer.step on SmolLM2-135M's tensors beside C's step on one flat buffer as large.

It also measures the optimizer's state. The data is the standard workload. Start it alone, or with
torchrun. A rank needs 6 GB.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from pulseloco.torch import OuterOptimizer, connect

SMOLLM2 = transformers.LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def seconds_of(call: Callable[[], object]) -> tuple[float, float]:
    """Return its wall time and its processor time."""
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - start[0], time.process_time() - start[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=9)
    parser.add_argument("--dither", type=float, default=0)
    parser.add_argument("--lean", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")

    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(SMOLLM2)
    model.to_empty(device="cpu").tie_weights()
    weights = [each.data.normal_(0, 0.027).view(-1) for each in model.parameters()]
    local = torch.cat(weights)
    theta, momentum = local.clone(), torch.zeros_like(local)
    residual = None if arguments.lean else torch.zeros_like(local)
    torch.manual_seed(1 + int(os.environ.get("RANK", 0)))
    change = torch.empty_like(local).normal_(0, 2.2e-6)
    changes = change.split([len(each) for each in weights])

    before = resident_bytes()
    outer = OuterOptimizer(model, dither=arguments.dither, lean=arguments.lean, threads=1)
    for _ in range(2):
        for each, part in zip(weights, changes, strict=True):
            each.sub_(part)
        outer.step()
    state = (resident_bytes() - before) / len(local)

    comm = connect(dither=arguments.dither, threads=1)
    times = []
    for turn in range(-2, arguments.iterations):
        local.sub_(change)
        flat = seconds_of(lambda: comm.outer_step(theta, local, momentum, residual))
        if turn >= 0:
            for each, part in zip(weights, changes, strict=True):
                each.sub_(part)
            times.append((flat, seconds_of(outer.step)))
    outer.close()
    comm.close()
    if int(os.environ.get("RANK", 0)) == 0:
        print(f"{len(weights)} tensors; the optimizer holds {state:.2f} bytes a parameter")
        for index, clock in enumerate(("wall", "processor")):
            flat, ours = (1e3 * statistics.median(x[k][index] for x in times) for k in (0, 1))
            speed = statistics.median(a[index] / b[index] for a, b in times)
            print(
                f"{clock} time: C {flat:.0f} ms, OuterOptimizer {ours:.0f} ms, speed {speed:.2f}x"
            )


if __name__ == "__main__":
    main()
