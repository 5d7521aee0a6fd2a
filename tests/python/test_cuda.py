"""The package on CUDA tensors and NCCL groups. With fewer GPUs than ranks, the ranks share one."""

import copy
import functools
import multiprocessing
import os
import signal
import threading
import time

import pulseloco
import pytest
import torch
import torch.distributed as dist
from pulseloco import sync
from pulseloco.torch import OuterOptimizer, Reducer, connect
from ranks import Definition, make_group, meet, noise, run, same
from test_optimizer import Trainer, make_parameters
from test_reducer import Loop, check
from test_sync import is_cast_of, make_model, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def take_gpu(rank):
    """It does not make the GPU current, as many programs do not."""
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return torch.device("cuda", rank % torch.cuda.device_count())


def start_nccl(rank, folder, size):
    gpu = take_gpu(rank)
    store = dist.FileStore(f"{folder}/world", size)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
    return gpu


def sends_through_python():
    return any(thread.name == "pulseloco" for thread in threading.enumerate())


def exact(backend, rank, folder):
    gpu = start_nccl(rank, folder, 2) if backend == "nccl" else take_gpu(rank)
    for options in ({}, {"codec": "fast", "algorithm": "split"}, {"offload": True}):
        trainer = Trainer(rank, device=gpu, **options)
        for turn in range(2):
            trainer.run(turn, range(2))
        assert trainer.outer.stats.isa == "cuda"
        assert sends_through_python() == (backend == "gloo")
        trainer.outer.close()
    if gpu.index != 0:
        assert not torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_outer_steps_are_exact(backend):
    run(functools.partial(exact, backend), 2, world=backend == "gloo")


def overlapped(rank, _):
    def train_on(device, **options):
        weights = make_parameters(device)
        outer = OuterOptimizer(weights, every=4, overlap=2, dither=1, **options)
        for step in range(9):
            for each in weights.values():
                each.data -= noise(10 * step + rank, each.shape, 1e-4).to(device)
            outer.after_inner_step(weight=1 + rank)
        outer.finish(weight=1 + rank)
        return weights.values()

    gpu, wanted = take_gpu(rank), train_on("cpu")
    for offload in False, True:
        assert all(map(same, train_on(gpu, offload=offload), wanted))


def test_overlapped_steps_give_the_hosts_bits():
    run(overlapped, 2)


def in_background(rank, folder):
    gpu = start_nccl(rank, folder, 2)
    loop, reducer = Loop(rank), Reducer(codec="fast")
    theta = {name: each.to(gpu) for name, each in loop.theta.items()}
    for _ in range(2):
        grads, wanted = loop.draw("abc", range(2))
        grads = {name: each.to(gpu) for name, each in grads.items()}
        with reducer.begin(grads, theta) as pending:
            for each in grads.values():
                each.add_(1)
            pending.commit()
        check(grads, wanted)
    total = torch.ones(1, device=gpu)
    dist.all_reduce(total)
    assert total.item() == 2
    # The process ends with a round open, which the other rank never joins.
    if rank == 0:
        in_background.pending = reducer.begin(grads, theta)


def test_a_reducer_works_in_the_background_and_leaves_the_group_usable():
    # Only a spawned process runs its exit handlers.
    run(in_background, 2, world=False, context=multiprocessing.get_context("spawn"))


def survive(rank, folder):
    gpu = take_gpu(rank)
    group = make_group(folder, "all", rank, 3, "nccl")
    trainer = Trainer(rank, device=gpu, group=group, timeout=20)
    meet(folder, "started", rank, range(3))
    trainer.run(0, range(3))
    meet(folder, "stepped", rank, range(3))
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    trainer.train(1)
    with pytest.raises(pulseloco.TransportError):
        trainer.outer.step()
    torch.cuda.synchronize(gpu)
    meet(folder, "failed", rank, range(2))
    trainer.outer.regroup(make_group(folder, "survivors", rank, 2, "nccl"))
    trainer.outer.step()
    trainer.define(1, range(2))
    trainer.check()


def test_survivors_regroup_on_nccl():
    run(survive, 3, world=False, killed=[2])


def interrupt(rank, folder):
    gpu = start_nccl(rank, folder, 2)
    trainer = Trainer(rank, device=gpu)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for turn in range(2):  # while connecting, and then in a round
        if rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            start = time.monotonic()
            with pytest.raises(KeyboardInterrupt):
                trainer.outer.step()
            assert time.monotonic() - start < 5
            torch.cuda.synchronize(gpu)
            trainer.check()
        meet(folder, f"interrupted {turn}", rank, range(2))
        if turn == 0:
            trainer.run(0, range(2))


def test_ctrl_c_does_not_wait_for_a_late_rank_on_nccl():
    run(interrupt, 2, world=False)


def with_pytorchs_cache(_rank, _folder):
    weight = torch.nn.Parameter(noise(1, 3_000_000, 0.027).cuda())
    ideal, outer = Definition(weight.cpu()), OuterOptimizer({"w": weight})
    update = noise(2, weight.shape)
    on_gpu, side = update.cuda(), torch.cuda.Stream()
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    for _ in range(3):  # at first, loading kernels and allocating wait for the whole GPU anyway
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)  # a step that ignored this stream would be early
            weight.data -= on_gpu
            stats = outer.step()
        ideal.step({0: ideal.theta - update})
        assert same(weight, ideal.theta)
    assert 0 < torch.cuda.memory_allocated() - before <= 2 * stats.workspace_bytes
    outer.close()
    assert torch.cuda.memory_allocated() == before
    assert {segment["stream"] for segment in torch.cuda.memory_snapshot()} == {0}


def test_a_step_follows_the_current_stream_and_strands_no_memory():
    run(with_pytorchs_cache, 1, world=False)


def patches(rank, folder):
    gpu = start_nccl(rank, folder, 2)
    torch.cuda.set_device(gpu)
    model, worker = make_model(), make_model(1).to(gpu, torch.bfloat16)
    publisher = sync.Publisher(f"{folder}/chain{rank}")
    for step in range(3):
        train(model, step)
        assert publisher.publish(copy.deepcopy(model).to(gpu)).patches == (step > 0)
        sync.pull(f"{folder}/chain{rank}", worker)
        assert is_cast_of(worker, model)
    train(model, 3)
    masters = copy.deepcopy(model).to(gpu)
    patch = sync.diff(worker, masters)
    assert bytes(patch) == bytes(sync.diff(copy.deepcopy(worker).cpu(), model))
    with connect() as comm:
        report = sync.broadcast(comm, worker if rank else masters, patch, bfloat16=True)
    assert report.anchors == 0 and (rank == 0 or is_cast_of(worker, model))


def test_patches_chains_and_a_broadcast():
    run(patches, 2, world=False)
