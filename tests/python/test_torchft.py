import functools
import os
import signal
from datetime import timedelta

import pulseloco
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchft
from pulseloco.torchft import ManagedOuterOptimizer
from ranks import noise, run
from test_optimizer import Trainer
from test_signals import interrupt
from torchft._torchft import LighthouseServer
from torchft.checkpointing.pg_transport import PGTransport
from torchft.manager import ManagerServer, WorldSizeMode

TIMEOUT = timedelta(seconds=30)


def make_manager(lighthouse, rank, load=None, save=None, *, in_place=False, **options):
    """All on loopback. Returns the manager and its group."""
    torchft.manager.ManagerServer = lambda **given: ManagerServer(**given | {"bind": "127.0.0.1:0"})
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(TIMEOUT)
    target = (lambda: manager._manager_state_dict()) if in_place else None
    manager = torchft.Manager(
        group,
        load,
        save,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        lighthouse_addr=lighthouse,
        replica_id=f"replica{rank}",
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu"), state_dict=target),
        **{"min_replica_size": 2} | options,
    )
    manager.kept_store = store
    return manager, group


def run_replicas(body, size, *, quorum, killed=()):
    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=quorum, heartbeat_timeout_ms=2000)
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    try:
        run(functools.partial(body, address), size, world=False, killed=killed)
    finally:
        lighthouse.shutdown()


def meet(folder, name, rank):
    signals = dist.FileStore(f"{folder}/{name}")
    signals.set(str(rank), "")
    signals.wait(["0", "1"], TIMEOUT)


def replica(lighthouse, rank, folder):
    """Replica 2 dies after two steps. Replica 3 comes in its place, and is healed."""
    trainer = Trainer(rank)
    signals = dist.FileStore(f"{folder}/signals")
    if rank == 3:
        signals.wait(["gone"], TIMEOUT)
    manager, group = make_manager(lighthouse, rank, min_replica_size=3)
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
    signals.wait([f"done {each}" for each in (0, 1, 3)], TIMEOUT)
    manager.shutdown(wait=False)


def test_the_managers_vote_is_followed_through_a_death_and_a_healing():
    run_replicas(replica, 4, quorum=3, killed=[2])


def first_quorum(how, start, lighthouse, rank, folder):
    """Replica 0 starts from 0 and moves by 1. Replica 1 starts from `start` and moves by 3."""
    model = torch.nn.ParameterDict({"w": torch.full((8,), float(start * rank))})
    functions = model.load_state_dict, model.state_dict
    manager, group = make_manager(
        lighthouse, rank, *(() if how == "later" else functions), in_place=how == "in place"
    )
    prefix = ("_orig_mod", "policy.module")[rank] if how == "wrapped" else ""
    parameters = model.named_parameters(prefix)
    managed = ManagedOuterOptimizer(manager, group, parameters, lr=1, momentum=0)
    if how == "later":
        manager.register_state_dict_fn("model", *functions)
    model["w"].data += (1, 3)[rank]
    if how == "interrupted":
        if rank == 1:
            interrupt(managed.step)
        meet(folder, "interrupted", rank)
    manager.disallow_state_dict_read()
    assert managed.step() and not manager._is_state_dict_read_allowed
    # If they started apart, the manager chooses the one whose weights and progress count.
    assert model["w"].unique().item() in ([0.5, start + 1.5] if start else [2])
    assert manager.current_step() == managed.optimizer.steps == 1
    meet(folder, "done", rank)


@pytest.mark.parametrize(
    "how, start",
    [
        ("given", 0),
        ("later", 10),
        ("in place", 0),
        ("in place", 10),
        ("interrupted", 0),
        ("wrapped", 0),
    ],
)
def test_the_first_quorum_counts_each_replicas_progress_once(how, start):
    run_replicas(functools.partial(first_quorum, how, start), 2, quorum=2)


def stalls(lighthouse, rank, folder):
    """Replica 1 joins the quorum, and never comes to the round."""
    manager, group = make_manager(
        lighthouse, rank, timeout=timedelta(seconds=1), init_sync=False, max_retries=0
    )
    weights = {"w": torch.zeros(8)}
    with pytest.raises(pulseloco.ArgumentError, match="the one that the Manager was given"):
        ManagedOuterOptimizer(manager, torchft.ProcessGroupGloo(), weights)
    managed = ManagedOuterOptimizer(manager, group, weights)
    weights["w"] += 1
    if rank == 0:
        with pytest.raises(RuntimeError, match="max_retries=0"):
            managed.step()
        assert "no progress for 1000 ms" in str(manager.errored())
        assert weights["w"].tolist() == [1] * 8 and managed.optimizer.steps == 0
    else:
        manager.start_quorum()
    meet(folder, "done", rank)


def test_the_managers_timeout_and_max_retries_hold():
    run_replicas(stalls, 2, quorum=2)


def miscounted(options, lighthouse, rank, folder):
    manager, group = make_manager(lighthouse, rank, **options)
    weights = {"w": torch.zeros(8)}
    managed = ManagedOuterOptimizer(manager, group, weights)
    weights["w"] += 1 + rank
    if "world_size_mode" in options:
        with pytest.raises(pulseloco.ArgumentError, match="FIXED_WITH_SPARES"):
            managed.step()
    else:
        assert not managed.step()
    assert weights["w"].tolist() == [1 + rank] * 8 and managed.optimizer.steps == 0
    meet(folder, "done", rank)


@pytest.mark.parametrize(
    "options",
    [
        {"min_replica_size": 3},
        {"min_replica_size": 1, "world_size_mode": WorldSizeMode.FIXED_WITH_SPARES},
    ],
)
def test_too_few_replicas_or_spare_ones_commit_nothing(options):
    run_replicas(functools.partial(miscounted, options), 2, quorum=2)


def saves_together(lighthouse, rank, folder):
    """The replicas share a default group, in which their ranks need not be those of the quorum."""
    dist.init_process_group("gloo", f"file://{folder}/world", rank=1 - rank, world_size=2)
    trainer, resumed = Trainer(rank), Trainer(rank)
    manager, group = make_manager(lighthouse, rank, init_sync=False)
    managed = ManagedOuterOptimizer(manager, group, trainer.parameters)
    trainer.train(0)
    assert managed.step()
    dcp.save({"outer": managed}, checkpoint_id=f"{folder}/saved")
    manager._load_state_dict_fns.clear()  # as in a new process
    manager._user_state_dicts.clear()
    again = ManagedOuterOptimizer(manager, group, resumed.parameters)
    dcp.load({"outer": again}, checkpoint_id=f"{folder}/saved")
    trainer.outer = again.optimizer
    trainer.define(0, range(2))
    trainer.check()
    meet(folder, "done", rank)
    manager.shutdown(wait=False)


def test_a_distributed_checkpoint_keeps_each_replicas_residual():
    run_replicas(saves_together, 2, quorum=2)
