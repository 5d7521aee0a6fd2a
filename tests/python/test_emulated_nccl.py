"""The package's use of the library's NCCL transport, on the emulator that scripts/test builds.

PyTorch cannot use that GPU, so the tensors are in host memory, and the groups have no back end.
"""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import pulseloco
import pytest
import torch.distributed as dist
from pulseloco import _native
from pulseloco.torch import connect
from pulseloco.torch._transport import group as _group
from pulseloco.torch._transport import nccl
from ranks import meet, run
from test_optimizer import Trainer

EMULATOR = Path(__file__).parents[2] / "build-test/tests/cuda/emulator/libcuda.so.1"


def nccl_group(folder, name, rank, size):
    nccl.store_of = lambda group: group.get_group_store()
    # The preloaded emulator takes the place of NCCL only for callers in C.
    _native.cuda().ncclGetUniqueId = ctypes.CDLL(None).ncclGetUniqueId
    _group._gpu_for = lambda *_: 1
    return dist.ProcessGroup(dist.FileStore(f"{folder}/{name}", size), rank, size)


def survive(rank, folder):
    trainer = Trainer(rank, group=nccl_group(folder, "all", rank, 3), timeout=3)
    meet(folder, "started", rank, range(3))
    trainer.run(0, range(3))
    meet(folder, "stepped", rank, range(3))
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    trainer.train(1)
    with pytest.raises(pulseloco.PeerTimeoutError):
        trainer.outer.step()
    meet(folder, "failed", rank, range(2))
    trainer.outer.regroup(nccl_group(folder, "survivors", rank, 2))
    trainer.outer.step()
    trainer.define(1, range(2))
    trainer.check()
    assert ctypes.CDLL(str(EMULATOR)).emulator_contexts() == 0b10


def come_late(rank, folder):
    group = nccl_group(folder, "all", rank, 2)
    trainer = Trainer(rank, group=group)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    if rank == 0:
        with pytest.raises(pulseloco.PeerTimeoutError, match="waiting for rank 1 to make"):
            connect(group, timeout=0.1)
    for turn in range(2):  # while connecting, and then in a round
        if rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                trainer.outer.step()
            trainer.check()
        meet(folder, f"interrupted {turn}", rank, range(2))
        if turn == 0:
            trainer.run(0, range(2))
    trainer.outer.close()
    meet(folder, "closed", rank, range(2))
    trainer.run(1, range(2))


def force_blocking(rank, folder):
    os.environ["NCCL_COMM_BLOCKING"] = "1"
    group = nccl_group(folder, "all", rank, 1)
    with pytest.raises(pulseloco.PulseError, match="NCCL_COMM_BLOCKING=1"):
        connect(group)


def test_survivors_regroup_and_a_late_rank_is_no_hang():
    if not EMULATOR.exists() or nccl._readiness() != nccl.READY:
        pytest.skip("it needs the CUDA toolkit, and scripts/test to have built the emulator")
    environment = os.environ | {"LD_PRELOAD": str(EMULATOR)}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=200)


if __name__ == "__main__":
    run(survive, 3, world=False, killed=[2])
    run(come_late, 2, world=False)
    run(force_blocking, 1, world=False)
