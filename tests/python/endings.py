"""Ends two-rank jobs in many ways, and prints each rank's exit status as JSON.

multiprocessing's forked children skip the interpreter's shutdown, which is what is under test, and
a fresh interpreter takes seconds to import PyTorch. So ranks are forked here by hand.
"""

import atexit
import json
import os
import signal
import sys
import tempfile
import threading
import time
import weakref
from datetime import timedelta

early_exit_hooks = []
atexit.register(lambda: [hook() for hook in early_exit_hooks])  # before pulseloco registers its own

import pulseloco  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from pulseloco import sync  # noqa: E402
from pulseloco.torch import OuterOptimizer, Reducer, connect  # noqa: E402

kept = []


class SlowShutdown:
    """Collected late in shutdown, which it holds up until the other rank has gone."""

    def __init__(self, pipe):
        self.pipe = pipe

    def __del__(self, write=os.write, sleep=time.sleep):
        write(self.pipe, b"!")
        sleep(0.3)


def stepped(**settings):
    outer = OuterOptimizer({"w": torch.ones(100_000)}, threads=2, **settings)
    outer.step()
    return outer


def wait_for_rank_0(pipe):
    """Rank 1 takes no further part, and dies while rank 0 shuts down."""
    os.read(pipe, 1)
    os._exit(0)


def three_lines(rank, pipe):
    outer = stepped()
    dist.barrier()
    dist.destroy_process_group()
    assert outer.steps == 1


def no_clean_up(rank, pipe):
    kept.append(stepped())
    dist.barrier()


def open_rounds(rank, pipe):
    reducer, theta = Reducer(), {name: torch.ones(9) for name in "ab"}
    rounds = [reducer.begin({name: torch.ones(9)}, theta) for name in theta]
    for pending in rounds:
        pending.commit()
    if rank == 1:
        wait_for_rank_0(pipe)
    kept.extend(reducer.begin({name: torch.ones(9)}, theta) for name in theta)
    sys.exit(3)


def closed_with_an_open_round(rank, pipe):
    outer = stepped()
    if rank == 1:
        wait_for_rank_0(pipe)
    kept.append(outer.begin())
    outer.close()
    dist.destroy_process_group()


def exception_in_a_round(rank, pipe):
    with connect() as comm:
        if rank == 1:
            wait_for_rank_0(pipe)
        with comm.begin_allreduce(torch.ones(9)):
            raise ZeroDivisionError


def ctrl_c_while_connecting(rank, pipe):
    if rank == 1:
        wait_for_rank_0(pipe)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    stepped()


def after_a_timeout(rank, pipe):
    outer = stepped(timeout=1)
    if rank == 1:
        wait_for_rank_0(pipe)
    try:
        outer.step()
    except pulseloco.PeerTimeoutError:
        sys.exit(3)


def dead_peer(rank, pipe):
    outer = stepped()
    dist.barrier()
    if rank == 1:
        os._exit(0)
    outer.step()


def daemon_in_a_wait(rank, pipe):
    comm = connect()
    if rank == 1:
        wait_for_rank_0(pipe)
    threading.Thread(target=sync.broadcast, args=(comm, {"w": torch.ones(9)}), daemon=True).start()
    time.sleep(0.2)


def steps_in_an_early_exit_hook(rank, pipe):
    outer = stepped()

    def last_steps():
        outer.step()
        if rank == 1:
            wait_for_rank_0(pipe)
        kept.append(outer.begin())

    early_exit_hooks.append(last_steps)


def compute(seconds):
    """Stay in PyTorch for this much processor time."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        torch.ones(100, 100) @ torch.ones(100, 100)


def gloo_frees_a_tensor(rank, pipe):
    """Gloo's worker thread has the last reference to a collective's tensor."""
    store, is_freeing = dist.distributed_c10d._get_default_store(), threading.Event()
    kept.append(dist.group.WORLD)  # as a mesh does
    tensor = torch.ones(9)
    if rank == 1:
        store.wait(["dropped"])
        dist.all_reduce(tensor)
        wait_for_rank_0(pipe)
    kept.append(weakref.ref(tensor, lambda _: is_freeing.set() or compute(0.1)))
    dist.all_reduce(tensor, async_op=True)
    del tensor
    store.set("dropped", "")
    is_freeing.wait()
    dist.destroy_process_group()


def daemon_in_pytorch(rank, pipe):
    is_inside = threading.Event()

    class Slow(torch.nn.Linear):
        def state_dict(self, *args, **kwargs):
            is_inside.set()
            compute(0.1)
            return super().state_dict(*args, **kwargs)

    def digest_for_ever(model):
        while True:
            sync.digest(model)

    threading.Thread(target=digest_for_ever, args=[Slow(3, 3)], daemon=True).start()
    is_inside.wait()


def sharded(rank):
    """A publisher that has connected its ranks, its weights, and its chain."""
    chain = f"{dist.distributed_c10d._get_default_store().underlying_store.path}.chain"
    publisher = sync.Publisher(chain)
    weights = {"w": sync.Slice(torch.ones(9), [9 * rank], whole_shape=[18])}
    publisher.publish(weights)
    return publisher, weights, chain


def daemon_in_a_sharded_publish(rank, pipe):
    publisher, weights, _ = sharded(rank)
    if rank == 1:
        wait_for_rank_0(pipe)
    threading.Thread(target=publisher.publish, args=[weights], daemon=True).start()
    time.sleep(0.2)


def publishes_in_an_exit_hook(rank, pipe):
    publisher, weights, _ = sharded(rank)
    early_exit_hooks.append(lambda: publisher.begin_publish(weights).result(timeout=0))


def forks_with_a_sharded_publisher(rank, pipe):
    publisher, weights, chain = sharded(rank)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert publisher.publish(weights).step == 1 == sync.latest(chain)


def forks(rank, pipe):
    outer, unused, weights = stepped(), Reducer(), {"w": torch.ones(300_000)}
    digests, child_has_ended = [], threading.Event()
    threading.Thread(
        target=lambda: (digests.append(sync.digest(weights)), child_has_ended.wait())
    ).start()
    while not digests:
        time.sleep(0.01)
    pending, alone = outer.begin(), pulseloco.Communicator.alone(threads=2)
    alone.allreduce(weights["w"])
    if (child := os.fork()) == 0:
        for call in (outer.step, pending.commit, lambda: unused.all_reduce(weights, weights)):
            try:
                call()
                sys.exit("an inherited communicator was used")
            except pulseloco.StateError as error:
                assert "forked" in str(error)
        assert sync.digest(weights) == digests[0]
        assert alone.allreduce(weights["w"]).threads == 2
        if rank == 1:
            outer.close()
            dist.destroy_process_group()
        sys.exit(0)
    status = os.waitpid(child, 0)[1]
    child_has_ended.set()
    assert status == 0
    pending.commit()
    outer.step()
    dist.barrier()


def be_rank(ending, rank, folder, pipe):
    signal.alarm(30)  # ends a rank that hangs
    signal.signal(signal.SIGINT, signal.default_int_handler)
    store = dist.FileStore(f"{folder}/{ending.__name__}", 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5)
    )
    if rank == 0:
        sys.slow_shutdown = SlowShutdown(pipe)
    ending(rank, pipe)
    sys.exit(0)


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    folder, statuses = tempfile.mkdtemp(dir=sys.argv[1]), {}
    for name in sys.argv[2:]:
        read_end, write_end = os.pipe()
        ranks = []
        for rank, pipe in enumerate([write_end, read_end]):
            if (child := os.fork()) == 0:
                if rank == 1:
                    os.close(write_end)
                be_rank(globals()[name], rank, folder, pipe)
            ranks.append(child)
        os.close(write_end)
        statuses[name] = [os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in ranks]
    print(json.dumps(statuses))


if __name__ == "__main__":
    main()
