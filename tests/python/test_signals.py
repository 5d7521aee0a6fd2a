"""A signal handler may raise at any moment. Calls are whole or undone, and waits end at once."""

import concurrent.futures
import contextlib
import fcntl
import functools
import gc
import itertools
import os
import signal
import sys
import threading
import time

import pulseloco
import pytest
import torch
import torch.distributed as dist
from pulseloco import sync
from pulseloco._native import signals as _signals
from pulseloco.torch import OuterOptimizer, Reducer, connect
from ranks import make_group, noise, run
from test_optimizer import Trainer, make_parameters

PROMPTLY = 5  # seconds; the waits in these tests would otherwise last for minutes


@pytest.fixture(autouse=True)
def few_objects():
    """An optimizer looks through all objects for its tensors' modules, and we make thousands."""
    gc.freeze()
    yield
    gc.unfreeze()


class Preempted(Exception):
    pass


def preempt(*_):
    raise Preempted


@contextlib.contextmanager
def handling(handler):
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, previous)


@contextlib.contextmanager
def signalled_soon(handler):
    """The signal lands on another thread, so no system call of the main one is cut short."""
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1])
    with handling(handler):
        timer.start()
        yield
        timer.join()


def interrupt(call, *arguments, **keywords):
    start = time.monotonic()
    with signalled_soon(preempt), pytest.raises(Preempted):
        call(*arguments, **keywords)
    assert time.monotonic() - start < PROMPTLY


def frozen(value):
    if isinstance(value, dict):  # but for the record of rounds, which counts failed ones too
        return {key: frozen(each) for key, each in value.items() if key != "rounds"}
    if isinstance(value, list | tuple):
        return [frozen(each) for each in value]
    return value.detach().contiguous().numpy().tobytes() if torch.is_tensor(value) else value


def signal_at_line(call, wanted):
    """Signals just before the wanted one of the package's lines, each counted at its first run."""
    seen = set()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("pulseloco"):
            return None
        if event == "line" and len(seen) <= wanted:
            seen.add((frame.f_code, frame.f_lineno))
            if len(seen) > wanted:
                sys.settrace(None)
                signal.raise_signal(signal.SIGUSR1)
        return trace

    gc.disable()  # or an earlier case's finalizer may run, and Python drops what is raised in one
    sys.settrace(trace)
    try:
        call()
    except Preempted:
        return True
    finally:
        sys.settrace(None)
        gc.enable()
    assert len(seen) <= wanted, "the handler's exception was lost"
    return False


def small(seed):
    return {"plain": noise(seed, (9,), 0.03), "strided": noise(seed, (3, 4), 0.03).t()}


def trained():
    weights = small(0)
    outer = OuterOptimizer(weights, threads=1)
    for turn in range(2):
        for each in weights.values():
            each += noise(turn, each.shape, 1e-4)
        if turn == 0:
            outer.step()
    return outer, lambda: (weights, outer.state_dict())


def stepping(_):
    outer, state = trained()
    return outer.step, state


def committing(_):
    outer, state = trained()

    def begin_and_commit():
        with outer.begin() as pending:
            pending.commit()

    return begin_and_commit, state


def loading(_):
    saved, outer = trained()[0].state_dict(), OuterOptimizer(weights := small(1))
    return (
        lambda: outer.load_state_dict(saved, residual="zero"),
        lambda: (weights, outer.state_dict()),
    )


def adding(_):
    (outer, state), saved = trained(), trained()[0].state_dict()
    return lambda: outer.add_residual(saved), state


def reducing(_):
    reducer, theta = Reducer(threads=1), small(0)
    grads = {name: each / 300 for name, each in small(1).items()}
    reducer.all_reduce({name: each.clone() for name, each in grads.items()}, theta)
    return lambda: reducer.all_reduce(grads, theta), lambda: (grads, reducer.state_dict())


def applying(_):
    weights, patch = small(0), sync.diff(small(0), small(1))
    return lambda: patch.apply(weights), lambda: weights


def pulling(folder):
    if sync.latest(folder) is None:
        sync.Publisher(folder, bfloat16=False).publish(small(1))
    weights = small(0)
    return lambda: sync.pull(folder, weights), lambda: weights


@pytest.mark.parametrize(
    "prepare", [stepping, committing, loading, adding, reducing, applying, pulling]
)
def test_a_signal_before_any_line_leaves_a_call_whole_or_undone(prepare, tmp_path):
    call, state = prepare(tmp_path)
    before = frozen(state())
    call()
    after = frozen(state())
    assert before != after
    outcomes = set()
    with handling(preempt):
        for line in itertools.count():
            call, state = prepare(tmp_path)
            if not signal_at_line(call, line):
                break
            outcomes.add(undone := frozen(state()) == before)
            if undone:
                call()
            assert frozen(state()) == after, f"after a signal at line number {line} of the call"
    assert outcomes == {True, False}


def test_a_handler_that_saves_sees_no_half_step():
    outer, state = trained()
    whole = [frozen(state()), (outer.step(), frozen(state()))[1]]
    saved = []

    def save(*_):
        saved.append(frozen(state()))
        raise Preempted

    with handling(save):
        for line in itertools.count(step=3):
            outer, state = trained()
            if not signal_at_line(outer.step, line):
                break
    assert len(saved) > 20 and all(each in whole for each in saved)


def test_every_handler_runs_and_may_install_another():
    heard = []

    def first(*_):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        raise Preempted

    @_signals.deferred
    def call():
        signal.raise_signal(signal.SIGUSR2)
        signal.raise_signal(signal.SIGUSR1)
        heard.append("the end of the call")

    previous = signal.signal(signal.SIGUSR2, first)
    with handling(lambda *_: heard.append("the second")), pytest.raises(Preempted):
        call()
    assert heard == ["the end of the call", "the second"]
    assert signal.signal(signal.SIGUSR2, previous) == signal.SIG_IGN


def joining(rank, folder):
    """Rank 1 is behind, and is signalled before some of the lines of regroup and its broadcast."""
    # On a busy machine, the waits that follow the signal must not give up.
    _signals.FINISH_WITHIN = _signals.ABORT_WITHIN = _signals.GIVE_UP_WITHIN = 60
    gc.freeze()
    ahead = trained()[0]
    ahead.lr = 0.5
    with handling(preempt):
        for line in itertools.count(25, 7):  # the first lines come before signals are deferred
            outer = OuterOptimizer(small(1), threads=1) if rank else ahead
            regroup = functools.partial(outer.regroup, None)
            was_signalled = [signal_at_line(regroup, line if rank else 10**6)]
            assert frozen(outer.state_dict()["momentum"]) == frozen(ahead.state_dict()["momentum"])
            assert (outer.steps, outer.lr) == (1, 0.5)
            dist.broadcast_object_list(was_signalled, 1)
            if not was_signalled[0]:
                break
    assert line > 100


def test_a_signal_does_not_tear_regroup():
    run(joining, 2)


def late_peer(rank, folder):
    """Rank 1 comes to each call only once rank 0 has been interrupted in it."""
    trainer = Trainer(rank)
    outer = trainer.outer

    def interrupt_rank_0(call):
        before = frozen([trainer.parameters, outer.state_dict()])
        if rank == 0:
            interrupt(call)
        assert frozen([trainer.parameters, outer.state_dict()]) == before
        dist.barrier()

    def step(turn):
        outer.step()
        trainer.define(turn, range(2))
        trainer.check()

    trainer.train(0)
    interrupt_rank_0(outer.step)  # while it connects
    step(0)

    for turn, call in enumerate([outer.step, lambda: outer.begin().abort()], 1):
        trainer.train(turn)
        interrupt_rank_0(call)
        if rank == 1:
            with pytest.raises(pulseloco.AbortedError, match="rank 0"):
                outer.step()
        step(turn)

    trainer.train(3)
    pending = outer.begin() if rank == 0 else None
    interrupt_rank_0(lambda: pending.wait())
    (pending or outer.begin()).commit()
    trainer.define(3, range(2))

    group = make_group(folder, "new", rank, 2)
    interrupt_rank_0(lambda: outer.regroup(group))
    trainer.run(4, range(2))
    outer.regroup(group)
    trainer.run(5, range(2))


def test_an_interrupted_wait_changes_nothing_and_the_job_goes_on():
    run(late_peer, 2)


def absent_peer(rank, _):
    comms = [connect() for _ in range(4)]
    weights = small(0)
    if rank == 0:
        interrupt(sync.broadcast, comms[0], weights, root=1)
        with pytest.raises(pulseloco.StateError, match="rank 0 was interrupted"):
            sync.broadcast(comms[0], weights)
        interrupt(comms[1].allreduce, "not an array")
        for comm, call in [
            (comms[2], lambda: comms[2].allreduce(weights["plain"])),
            (comms[3], lambda: sync.broadcast(comms[3], weights, root=1)),
        ]:
            with (
                signalled_soon(lambda *_: comm.close()),  # noqa: B023
                pytest.raises(pulseloco.PulseError, match="has ended|interrupted"),
            ):
                call()
        assert frozen(weights) == frozen(small(0))
    dist.barrier()


def test_other_waits_end_and_a_handler_may_close_what_waits():
    run(absent_peer, 2)


def closed_while_connecting(rank, _):
    """Rank 1 comes only when rank 0 has given up each of its calls."""
    weights, reducer = small(0), Reducer()
    outer = OuterOptimizer(weights)
    if rank == 0:
        for owner, call in [
            (outer, outer.step),
            (outer, lambda: outer.regroup(None)),
            (reducer, lambda: reducer.all_reduce(small(1), weights)),
        ]:
            with (
                signalled_soon(lambda *_: owner.close()),  # noqa: B023
                pytest.raises(pulseloco.StateError, match="closed while connecting"),
            ):
                call()
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                waiting = pool.submit(call)
                while not concurrent.futures.wait([waiting], 0.05).done:
                    owner.close()
                assert isinstance(waiting.exception(), pulseloco.StateError)
    dist.barrier()
    outer.step()
    assert outer.steps == 1


def test_close_ends_the_wait_to_connect():
    run(closed_while_connecting, 2)


def undisturbed(rank, folder):
    """Rank 1 comes only when rank 0's handler has run, in the wait."""
    store, trainer = dist.FileStore(f"{folder}/signals"), Trainer(rank)
    for turn in range(2):
        if rank == 1:
            store.wait([f"handled {turn}"])
            trainer.run(turn, range(2))
            continue
        with signalled_soon(lambda *_: store.set(f"handled {turn}", "")):  # noqa: B023
            trainer.run(turn, range(2))


def test_a_handler_that_returns_does_not_disturb_a_wait():
    run(undisturbed, 2)


def test_waits_for_a_chains_lock(tmp_path):
    publisher, weights = sync.Publisher(tmp_path, anchor_every=1), make_parameters()
    for _ in range(2):
        publisher.publish(weights)
    files = sorted(os.listdir(tmp_path))
    with open(tmp_path / ".lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        interrupt(publisher.publish, weights)
        interrupt(sync.prune, tmp_path, 1)
        assert sorted(os.listdir(tmp_path)) == files
        with signalled_soon(lambda *_: fcntl.flock(lock, fcntl.LOCK_UN)):
            assert publisher.publish(weights).step == 2
