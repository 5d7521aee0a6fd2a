"""What a site of weather.py runs: one training loop, under each of the systems that it compares."""

import ctypes
import hashlib
import math
import os
import socket
import time
from datetime import timedelta
from typing import Any

import pulseloco
import torch
import torch._dynamo  # every optimizer imports this, which takes seconds
import torch.distributed as dist
import torchft
from pulseloco.torch import OuterOptimizer, join_run, join_sites
from torchft.local_sgd import DiLoCo
from weather_trial import Job, Place

WIDTH, BATCH = 128, 8
_CLONE_NEWUTS = 0x04000000


class Half(torch.nn.Module):
    """Half the model. Each inner step adds 1 to an element of `marks` that no other step touches.

    The step has reached this half of θ if that element is not 0 there. The halves have the same
    sizes, so each of two fragments gets one of the two `marks`.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        layers = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(job.tensors // 4))
        self.layers = torch.nn.ModuleList(layers)
        steps = (math.ceil(job.seconds / job.step) + 1) | 1  # odd, so no layer has this size
        self.marks = torch.nn.Parameter(torch.zeros(len(job.paces), steps))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh() / 8
        return hidden


class ThroughRun:
    def __init__(self, job: Job, place: Place, model: torch.nn.Module, _inner: Any) -> None:
        self.run = join_run(place.address, place.name, min_sites=job.min_sites)
        self.outer = OuterOptimizer(model, group=self.run, **job.outer_settings())

    def after_inner_step(self) -> None:
        self.outer.after_inner_step()

    def steps(self) -> int:
        return self.outer.steps

    def theta(self) -> dict[str, torch.Tensor]:
        return dict(self.outer.theta)


class OverGloo(ThroughRun):
    """As the manual says. No process restarts but the dead one, and the others wait for that."""

    def __init__(self, job: Job, place: Place, model: torch.nn.Module, _inner: Any) -> None:
        self.meet = lambda: join_sites(place.address, place.number, len(job.paces))
        group = self.meet()
        self.outer = OuterOptimizer(model, group=group, **job.outer_settings())
        self.outer.regroup(group)

    def after_inner_step(self) -> None:
        try:
            self.outer.after_inner_step()
        except pulseloco.TransportError:
            self.outer.regroup(self.meet())


class UnderTorchft:
    """Streaming DiLoCo, with two fragments, one all-reduce for each, and all the overlap it allows.

    `fragment_update_alpha` is above 0, since otherwise it discards the steps of that overlap.
    """

    def __init__(self, job: Job, place: Place, model: torch.nn.Sequential, inner: Any) -> None:
        # Replicas find each other by their hosts' names.
        if ctypes.CDLL(None).unshare(_CLONE_NEWUTS) != 0:
            raise OSError("the site cannot have a host name of its own")
        socket.sethostname(place.host.address)
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"

        def load(state: dict[str, Any]) -> None:
            model.load_state_dict(state["model"])
            inner.load_state_dict(state["inner"])

        self.store = dist.TCPStore(place.host.address, 0, is_master=True, wait_for_workers=False)
        self.manager = torchft.Manager(
            torchft.ProcessGroupGloo(timedelta(seconds=job.torchft_timeout)),
            load,
            lambda: {"model": model.state_dict(), "inner": inner.state_dict()},
            min_replica_size=1,
            use_async_quorum=False,
            init_sync=False,
            rank=0,
            world_size=1,
            store_addr=place.host.address,
            store_port=self.store.port,
            hostname=place.host.address,
            lighthouse_addr=place.address,
            replica_id=f"site{place.number}",
        )
        self.diloco = DiLoCo(
            self.manager,
            list(model),
            inner,
            [torch.optim.SGD(half.parameters(), 0.7, 0.9, nesterov=True) for half in model],
            sync_every=job.every,
            use_bucketization=True,
            fragment_sync_delay=job.every // 2 - 1,
            fragment_update_alpha=0.5,
        )
        self.inner = inner

    def after_inner_step(self) -> None:
        """The loop calls the hooks of `with DiLoCo` itself, so as to time them."""
        self.diloco._step_post_hook(self.inner, (), {})

    def steps(self) -> int:
        return self.manager.current_step() // 2

    def theta(self) -> dict[str, torch.Tensor]:
        halves = enumerate(each.original_parameters for each in self.diloco._fragments)
        return {f"{index}.{name}": x for index, half in halves for name, x in half.items()}


SYSTEMS: dict[str, Any] = {"run": ThroughRun, "gloo": OverGloo, "torchft": UnderTorchft}


def describe(theta: dict[str, torch.Tensor], position: int) -> dict[str, Any]:
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in theta.values()))
    reached = ((theta["0.marks"] != 0) / 2) + ((theta["1.marks"] != 0) / 2)
    return {"round": position, "digest": digest.hexdigest(), "reached": reached.tolist()}


def train(job: Job, place: Place, rank: int, window: Any) -> None:
    """`window` is the shared start and end of the time that is measured."""
    place.host.enter()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = trained = torch.nn.Sequential(Half(job), Half(job))
    if job.ranks[place.number] > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        meeting = f"file://{place.diary.path}.ranks"
        dist.init_process_group("gloo", meeting, rank=rank, world_size=job.ranks[place.number])
        trained = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    torch.manual_seed(os.getpid())
    inner = torch.optim.AdamW(model.parameters(), job.lr, fused=True)
    diary = place.diary if rank == 0 else place.diary.of_rank(rank)
    step, last, is_warm = len(diary.times("step")), math.inf, False
    with diary.calling():
        system = SYSTEMS[job.system](job, place, model, inner)
    while True:
        done_at = time.monotonic() + job.step * job.paces[place.number]
        inner.zero_grad()
        inputs = torch.randn(BATCH, WIDTH)
        torch.nn.functional.mse_loss(trained(inputs), inputs.roll(1, 1)).backward()
        if job.system == "torchft":
            with diary.calling():
                system.diloco._step_pre_hook(inner, (), {})
        inner.step()
        time.sleep(max(done_at - time.monotonic(), 0))  # for a GPU
        clock = torch.tensor(time.monotonic(), dtype=torch.float64)
        if dist.is_initialized():
            dist.broadcast(clock, 0)
        now = float(clock)
        if window[0] <= now < window[1]:
            for half in model:
                half.marks.data[place.number, step] += 1
            step += 1
            diary.note("step")
        with diary.calling():
            system.after_inner_step()
        if not is_warm and system.steps() > 0:
            is_warm = True
            diary.note("warm")
        if now >= window[1] and job.system == "run":
            system.outer.finish()
            diary.note("end", describe(system.theta(), system.run.round))
            return
        # The others cannot stop one at a time. They train on, until the last marks have been sent.
        if now >= window[1] and system.steps() >= (last := min(last, system.steps() + 2)):
            diary.note("end", describe(system.theta(), system.steps()))


def serve_lighthouse(port: int, join_timeout: float) -> None:
    from torchft._torchft import LighthouseServer

    _server = LighthouseServer(f"127.0.0.1:{port}", 1, join_timeout_ms=round(1000 * join_timeout))
    time.sleep(24 * 3600)


def grow_log(job: Job, url: str, rounds: int) -> None:
    """Take rounds as fast as one site can, with nothing in them."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    run = join_run(url, "grower")
    model = torch.nn.Sequential(Half(job), Half(job))
    outer = OuterOptimizer(model, group=run, **job.outer_settings())
    while run.round < rounds:
        outer.step()
    outer.finish()
