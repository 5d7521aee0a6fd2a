import functools
import os
import signal
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from pulseloco.torchft import ManagedOuterOptimizer
from ranks import noise, run
from test_optimizer import Trainer
from torchft._torchft import LighthouseServer
from torchft.checkpointing.pg_transport import PGTransport

PATIENCE = timedelta(seconds=30)


def replica(lighthouse, rank, folder):
    """Replica 2 dies after two steps. Replica 3 comes in its place, and is healed."""
    trainer = Trainer(rank)
    signals = dist.FileStore(f"{folder}/signals")
    if rank == 3:
        signals.wait(["gone"], PATIENCE)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(PATIENCE)
    manager = torchft.Manager(
        group,
        None,
        None,
        min_replica_size=3,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        lighthouse_addr=lighthouse,
        replica_id=f"replica{rank}",
        checkpoint_transport=PGTransport(group, PATIENCE, torch.device("cpu")),
    )
    managed = ManagedOuterOptimizer(manager, group, trainer.parameters, timeout=20)
    trainer.outer = managed.optimizer
    for turn in range(2):
        trainer.define(turn, range(3))
        if rank < 3:
            trainer.train(turn)
            assert managed.step()
            trainer.check()
    if rank == 3:  # it has no progress of its own in the step that heals it
        trainer.name = None
    else:
        trainer.train(2)
    if rank == 2:
        managed.optimizer.begin = lambda: (
            signals.set("gone", ""),
            os.kill(os.getpid(), signal.SIGKILL),
        )
    if rank < 3:
        assert not managed.step()
    assert any(managed.step() for _ in range(5))
    for ideal in trainer.ideal.values():
        ideal.step(
            {who: ideal.theta - noise(200 + who, ideal.theta.shape) for who in (0, 1)}
            | {None: ideal.theta}
        )
    trainer.check()
    assert manager.current_step() == managed.optimizer.steps == 3
    restarted = Trainer(rank)
    managed.optimizer, state = restarted.outer, managed.state_dict()
    managed.load_state_dict(state)
    assert restarted.outer.steps == 3
    signals.set(f"done {rank}", "")
    signals.wait([f"done {each}" for each in (0, 1, 3)], PATIENCE)
    manager.shutdown(wait=False)


def test_the_managers_vote_is_followed_through_a_death_and_a_healing():
    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=3, heartbeat_timeout_ms=2000)
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    try:
        run(functools.partial(replica, address), 4, world=False, killed=[2])
    finally:
        lighthouse.shutdown()
