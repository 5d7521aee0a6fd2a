"""Runs a function on several gloo ranks, and defines what a round should give."""

import multiprocessing.connection
import os
import socket
import tempfile
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "torch._dynamo",
        "pytest",
        "pulseloco.torch",
    ]
)


def make_group(folder, name, rank, size, backend="gloo"):
    """A group that stands alone, as those do that are made after a failure."""
    store = dist.FileStore(f"{folder}/{name}", size)
    group = dist.ProcessGroup(store, rank, size)
    kind = getattr(dist.ProcessGroup.BackendType, backend.upper())
    if backend == "gloo":
        group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, rank, size))
    else:
        nccl = dist.ProcessGroupNCCL(store, rank, size)
        group._register_backend(torch.device("cuda"), kind, nccl)
    group._set_default_backend(kind)
    return group


def _be_rank(body, rank, size, folder, world):
    if world:
        store = dist.FileStore(f"{folder}/world", size)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60)
        )
    body(rank, folder)


def run(body, size, *, world=True, killed=(), context=processes):
    wanted = [-9 if rank in killed else 0 for rank in range(size)]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_be_rank, args=(body, rank, size, folder, world))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        running = {process.sentinel: rank for rank, process in enumerate(ranks)}
        while running and (ended := multiprocessing.connection.wait(running, 90)):
            rank = running.pop(ended[0])
            ranks[rank].join()
            if ranks[rank].exitcode != wanted[rank]:  # the others would wait for it
                break
        for process in ranks:
            process.kill()
            process.join()
        assert [process.exitcode for process in ranks] == wanted


def meet(folder, name, rank, ranks):
    """A barrier among some ranks, which needs no group."""
    signals = dist.FileStore(f"{folder}/signals")
    signals.set(f"{name} {rank}", "")
    signals.wait([f"{name} {each}" for each in ranks])


def noise(seed, shape, scale=2.2e-6):
    return scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def same(a, b):
    flat = (each.detach().cpu().contiguous().view(-1) for each in (a, b))
    return torch.equal(*(each.view(torch.uint8) for each in flat))


def gate(s, theta):
    return torch.where((theta - s).bfloat16() != theta.bfloat16(), s, 0)


def _mix(x):
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def dithered(s, theta, dither, rank):
    """For updates that are far below 2^23 quanta."""
    count = theta.numel()
    blocks = torch.nn.functional.pad(theta.reshape(-1), (0, -count % 64)).view(-1, 4, 16)
    least, largest = blocks.abs().amax(2).aminmax(dim=1)
    sizes = (2 * least).clamp(largest / 64, largest).clamp(min=2.0**-100)
    exponents = sizes.frexp().exponent.repeat_interleave(64)[:count]
    quanta = torch.ldexp(torch.full((count,), dither / 256), exponents).view(theta.shape)
    hashed = _mix(np.arange(count, dtype=np.uint32) + _mix(np.array([rank + 1], np.uint32)))
    phases = torch.from_numpy((hashed >> 8 | 1).astype(np.float32) / 2**24).view(theta.shape)
    return (s / quanta + phases).floor() * quanta


def _fma(a, x, y):
    """With 64 bits of mantissa, which leaves rounding twice all but impossible."""
    wide = np.longdouble(np.float32(a)) * x.numpy().astype(np.longdouble) + y.numpy()
    return torch.from_numpy(np.array(wide, np.float32))


class Definition:
    """One tensor's rounds, for all trainers."""

    def __init__(self, theta):
        self.theta = theta.detach().to("cpu", copy=True)
        self.momentum = torch.zeros_like(self.theta)
        self.residuals = {}
        self.dither = 0

    def select(self, s, rank):
        return dithered(s, self.theta, self.dither, rank) if self.dither else gate(s, self.theta)

    def reduce(self, grads):
        total = torch.zeros_like(self.theta)
        for rank, (trainer, grad) in enumerate(grads.items()):
            s = grad + self.residuals.get(trainer, 0)
            sent = self.select(s, rank)
            self.residuals[trainer] = s - sent
            total += sent
        return total / len(grads)

    def step(self, weights):
        mean = self.reduce({trainer: self.theta - each for trainer, each in weights.items()})
        self.momentum = 0.9 * self.momentum + mean
        self.theta = _fma(-0.7, _fma(0.9, self.momentum, mean), self.theta)
        self.momentum = torch.where(self.momentum.abs() < 2.0**-120, 0, self.momentum)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return f"127.0.0.1:{unused.getsockname()[1]}"


def make_model(width=300, seed=0):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(width, 14), torch.nn.ReLU(), torch.nn.Linear(14, 1)
    return torch.nn.Sequential(*layers)


def whole(tensor):
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()


def nudge(model, seed):
    """Moves the weights as training would, and in the same way however they are sharded."""
    for each in model.parameters():
        change = noise(seed, each.shape)
        if hasattr(each, "device_mesh"):
            change = distribute_tensor(
                change, each.device_mesh, each.placements, src_data_rank=None
            )
        each.detach().sub_(change.to(each.device))


class ModelDefinition:
    """A Definition for each of a model's parameters, whose trainers train by `nudge`."""

    def __init__(self, model):
        self.tensors = {name: Definition(whole(each)) for name, each in model.named_parameters()}

    def step(self, seeds):
        for each in self.tensors.values():
            shape = each.theta.shape
            each.step({who: each.theta - noise(seed, shape) for who, seed in enumerate(seeds)})

    def matches(self, model):
        pairs = [(whole(each), self.tensors[name].theta) for name, each in model.named_parameters()]
        return all(same(*pair) for pair in pairs)
