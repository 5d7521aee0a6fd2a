"""The plug-in's driver and receivers, with a stand-in for the engine core. This needs no vLLM."""

import concurrent.futures
import enum
import queue
import shutil
import subprocess
import sys
import threading
import time
import types
from importlib.metadata import entry_points
from unittest import mock

import pytest
import torch
from pulseloco import ArgumentError, FileError, StateError, sync
from pulseloco.vllm import _driver
from pulseloco.vllm._receiver import Receiver
from vllm_server import eventually

Kind = enum.Enum("Kind", "UTILITY STOP")


class Worker:
    """Holds one row of the published tensor."""

    def __init__(self, rank):
        self.model = torch.nn.Linear(8, 1, bias=False).requires_grad_(False)
        self.model.weight.fill_(-1)
        self.receiver = Receiver(
            self.model,
            lambda _: {"w": [sync.Slice(self.model.weight.data, (rank, 0), whole_shape=(2, 8))]},
        )
        self.commit = self.receiver.commit
        self.weight_transfer_engine, self.model_runner = self, mock.Mock()


class Core:
    """Has what the driver uses of EngineCoreProc. `seen` is what each forward pass would use."""

    def __init__(self):
        self.workers = [Worker(0), Worker(1)]
        self.input_queue = queue.Queue()
        self.paused, self.version, self.cached = False, None, None
        self.draining = None
        self.seen = set()

    def run(self):
        while (entry := self.input_queue.get())[0] is not Kind.STOP:
            self._handle_client_request(*entry)
            if not self.paused:
                self.cached = self.cached or self.values()
                self.seen.add((self.version, self.cached, self.values()))

    def values(self):
        return tuple(worker.model.weight[0, 0].item() for worker in self.workers)

    def call(self, function):
        result = concurrent.futures.Future()
        self.input_queue.put((Kind.UTILITY, lambda: result.set_result(function())))
        return result

    def _handle_client_request(self, kind, request):
        request()

    def collective_rpc(self, function, args):
        return [function(worker, *args) for worker in self.workers]

    def pause_generation(self, mode, clear_cache):
        self.paused, self.cached = True, None if clear_cache else self.cached
        return self.draining

    def resume_scheduler(self):
        self.paused = False

    def set_weight_version(self, version):
        self.version = version

    def is_sleeping(self):
        return self.paused

    def is_running(self):
        return True


@pytest.fixture
def publish(tmp_path):
    publisher = sync.Publisher(tmp_path, bfloat16=False)
    return lambda step: publisher.publish({"w": torch.full((2, 8), float(step))}, step)


@pytest.fixture
def core(tmp_path, publish, monkeypatch):
    monkeypatch.setattr(_driver, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(_driver, "_RECHECK_SECONDS", 0.05)
    monkeypatch.setattr(_driver, "_WORKER_POLL_SECONDS", 0.01)
    publish(1)
    core = Core()
    driver = _driver.Driver(core, str(tmp_path))
    driver.start()
    assert core.version == "1" and core.values() == (1, 1)
    loop = threading.Thread(target=core.run, daemon=True)
    loop.start()
    yield core
    driver.stop()
    core.input_queue.put((Kind.STOP, None))
    loop.join(10)
    for version, cached, values in core.seen:
        assert cached == values == (int(version),) * 2


def test_no_rank_writes_until_every_rank_is_prepared(core, publish, caplog):
    with mock.patch.object(core.workers[1].receiver, "poll", side_effect=FileError("no disk")):
        publish(2)
        eventually(lambda: "cannot take step 2: no disk" in caplog.text)
        time.sleep(0.3)
        assert core.values() == (1, 1) and not core.paused
        assert caplog.text.count("The server stays at step 1") == 1
    eventually(lambda: core.version == "2" and not core.paused)


def test_a_chain_that_is_made_anew_is_followed_under_the_same_step(core, tmp_path):
    shutil.rmtree(tmp_path)
    sync.Publisher(tmp_path, bfloat16=False).publish({"w": torch.full((2, 8), 7.0)}, 1)
    eventually(lambda: core.values() == (7, 7) and not core.paused)
    assert core.call(lambda: core.version).result(10) == "1"
    core.call(lambda: core.seen.clear() or core.pause_generation("keep", True)).result(10)


def test_the_engine_serves_while_a_step_is_prepared(core, publish):
    entered, finish, prepare = threading.Event(), threading.Event(), sync.Follower.prepare

    def slowly(follower, step):
        entered.set()
        assert finish.wait(30)
        return prepare(follower, step)

    with mock.patch.object(sync.Follower, "prepare", slowly):
        publish(2)
        assert entered.wait(30)
        assert core.call(lambda: (core.paused, core.values())).result(10) == (False, (1, 1))
        finish.set()
        eventually(lambda: core.version == "2")


def test_a_failed_write_keeps_the_engine_paused_until_it_is_repaired(core, publish, caplog):
    with mock.patch.object(core.workers[1], "commit", side_effect=FileError("no disk")):
        publish(2)
        eventually(lambda: "paused until a write succeeds" in caplog.text)
        assert core.call(lambda: (core.paused, core.values())).result(10) == (True, (2, 1))
    eventually(lambda: core.version == "2" and not core.paused)


def test_a_pause_that_a_client_asks_for_during_a_write_is_kept(core, publish):
    core.draining = concurrent.futures.Future()
    publish(2)
    eventually(lambda: core.paused)
    asked = core.call(lambda: (core.pause_generation("keep", False), core.version)[1])
    core.draining.set_result(None)
    assert asked.result(10) == "2"
    publish(3)
    time.sleep(0.3)
    assert core.paused and core.values() == (2, 2)
    core.call(core.resume_scheduler)
    eventually(lambda: core.version == "3")


def test_a_parameter_that_has_moved_is_found_again(core, publish):
    weight = core.workers[0].model.weight
    core.call(lambda: setattr(weight, "data", weight.data.clone())).result(10)
    publish(2)
    eventually(lambda: core.version == "2")
    assert core.values() == (2, 2)


def test_a_weight_that_was_changed_after_a_write_is_written_whole(tmp_path):
    """One of vLLM's hooks may transform a weight in place, and expects to find it as published."""
    worker, chain, weights = Worker(1), str(tmp_path), {"w": torch.ones(2, 8)}
    publisher = sync.Publisher(chain, bfloat16=False)
    for _ in range(3):
        weights["w"][0, 0] += 1  # in the other rank's part
        step = publisher.publish(weights).step
        worker.receiver.wait(chain, step)
        worker.receiver.commit(chain, step)
        assert (worker.model.weight == 1).all()
        worker.model.weight += 1


def test_only_the_prepared_step_can_be_written(tmp_path, publish):
    worker, chain = Worker(0), str(tmp_path)
    publish(1)
    publish(2)
    worker.receiver.start(chain, 2)
    worker.receiver.wait(chain, 1)
    with pytest.raises(StateError, match="step 2 has not been prepared"):
        worker.receiver.commit(chain, 2)
    assert worker.receiver.commit(chain, 1).step == 1 and (worker.model.weight == 1).all()


@pytest.mark.parametrize(
    ("backend", "sleeps", "engines", "message"),
    [
        ("nccl", False, 1, "backend"),
        ("pulseloco", True, 1, "sleep"),
        ("pulseloco", False, 2, "share experts"),
    ],
)
def test_an_engine_that_cannot_follow_by_itself_is_refused(backend, sleeps, engines, message):
    config = types.SimpleNamespace(
        weight_transfer_config=types.SimpleNamespace(backend=backend),
        model_config=types.SimpleNamespace(enable_sleep_mode=sleeps, is_moe=True),
        parallel_config=types.SimpleNamespace(data_parallel_size=engines),
    )
    with pytest.raises(ArgumentError, match=message):
        _driver._check(config)


def test_loading_the_entry_point_imports_neither_torch_nor_vllm():
    (entry,) = entry_points(group="vllm.general_plugins", name="pulseloco")
    code = (
        f"import sys; from {entry.module} import {entry.attr}; "
        "print([m for m in sys.modules if m.startswith(('torch', 'vllm'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
