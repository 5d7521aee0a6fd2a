"""Makes an engine follow a chain by itself. It runs in the engine core, beside the scheduler.

Only there can all workers be told to write between the same two forward passes, and the prefix
cache be emptied in that same gap. vLLM has no hook for this, so `install` wraps the core's loop.
"""

import functools
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from pulseloco import sync
from pulseloco._native.errors import ArgumentError, PulseError
from pulseloco.sync import _chains
from pulseloco.vllm._names import BACKEND, VARIABLE
from pulseloco.vllm._receiver import describe

T = TypeVar("T")

# A child of vLLM's logger, so that it has vLLM's handlers and format.
_logger = logging.getLogger("vllm.pulseloco")

_POLL_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 30.0
_REMINDER_SECONDS = 600.0
# A chain that is made anew may have other weights under the number that is being served.
_RECHECK_SECONDS = 10.0
# Asking the workers makes the engine wait for the batches that it has queued.
_WORKER_POLL_SECONDS = 0.1

_CALL = object()  # the type of the driver's own entries in the core's input queue


class _Step(NamedTuple):
    number: int
    digest: int


def _read_step(chain: str, number: int) -> _Step:
    return _Step(number, _chains.digest_at(_chains.locate(chain), number))


def _poll(worker: Any, chain: str, step: int) -> bool | str:
    """Runs in a worker. An error is returned as text, since some executors die of an exception."""
    try:
        return bool(worker.weight_transfer_engine.receiver.poll(chain, step))
    except Exception as error:
        return describe(error)


def _commit(worker: Any, chain: str, step: int) -> str | None:
    """Runs in a worker, and returns an error as `_poll` does."""
    try:
        worker.weight_transfer_engine.commit(chain, step)
        worker.model_runner.on_target_weights_replaced()
    except Exception as error:
        return describe(error)
    return None


class Driver:
    """Watches the chain on a thread of its own, and changes the core only on the core's thread."""

    def __init__(self, core: Any, chain: str) -> None:
        self._core = core
        self._chain = chain
        self._served: _Step | None = None
        self._wanted: _Step | None = None
        self._recheck_at = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="pulseloco-driver", daemon=True)
        self._handle = core._handle_client_request
        # Clients' calls wait here during a write, so that none can pause or resume halfway.
        self._held: list[tuple[Any, Any]] | None = None
        # A commit has failed, so the workers may differ. The engine stays paused meanwhile.
        self._torn = False
        self._complaint = "", 0.0
        self._failed_step: int | None = None
        self._retry_seconds = self._retry_at = 0.0

    def start(self) -> None:
        """Call before the core's loop. It catches up first, so no request sees older weights."""
        self._core._handle_client_request = self._dispatch
        self._attempt()
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def _dispatch(self, kind: Any, request: Any) -> None:
        if kind is _CALL:
            function, result = request
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)
        elif self._held is not None and kind.name == "UTILITY":
            self._held.append((kind, request))
        else:
            self._handle(kind, request)

    def _in_core(self, function: Callable[[], T]) -> T:
        if threading.current_thread() is not self._thread:
            return function()
        result: Future[T] = Future()
        self._core.input_queue.put_nowait((_CALL, (function, result)))
        return result.result()

    def _follow(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            self._attempt()

    def _attempt(self) -> None:
        """Go to the latest step. A step that has failed is tried again ever more rarely."""
        step = None
        try:
            step = sync.latest(self._chain)
            if step is None:
                self._complain("the chain has no steps")
            elif step != self._failed_step or time.monotonic() >= self._retry_at:
                wanted = self._identify(step)
                if wanted != self._served or self._torn:
                    self._update(wanted)
        except Exception as error:
            waited = self._retry_seconds if step == self._failed_step else 0.0
            self._retry_seconds = min(max(2 * waited, _POLL_SECONDS), _LONGEST_RETRY_SECONDS)
            self._failed_step, self._retry_at = step, time.monotonic() + self._retry_seconds
            action = "read the chain" if step is None else f"take step {step}"
            self._complain(f"cannot {action}: {describe(error)}")

    def _identify(self, step: int) -> _Step:
        """A step keeps its digest until it is served, since the workers may have prepared it."""
        is_due = self._wanted == self._served and time.monotonic() >= self._recheck_at
        if self._wanted is None or self._wanted.number != step or is_due:
            self._wanted = _read_step(self._chain, step)
            self._recheck_at = time.monotonic() + _RECHECK_SECONDS
        return self._wanted

    def _complain(self, reason: str) -> None:
        served = f"step {self._served.number}" if self._served else "the weights that it loaded"
        state = "is paused until a write succeeds" if self._torn else f"stays at {served}"
        text, now = f"pulseloco: {reason}. The server {state}.", time.monotonic()
        if text != self._complaint[0] or now >= self._complaint[1]:
            _logger.warning("%s", text)
            self._complaint = text, now + _REMINDER_SECONDS

    def _update(self, wanted: _Step) -> None:
        step = wanted.number
        while not self._in_core(lambda: self._hold_if_prepared(step)):
            if self._stopped.wait(_WORKER_POLL_SECONDS) or not self._core.is_running():
                return
            if self._core.is_sleeping() and not self._torn:
                return  # a client has paused the engine, and a later step may come meanwhile
        began = time.monotonic()
        try:
            # Running requests keep their tokens, and compute their keys and values again.
            if paused := self._in_core(lambda: self._core.pause_generation("keep", True)):
                paused.result()
            self._in_core(lambda: self._write(wanted))
        finally:
            self._in_core(self._release)
        self._failed_step, self._complaint = None, ("", 0.0)
        _logger.info(
            "pulseloco: serving step %d, after a pause of %.3f s", step, time.monotonic() - began
        )

    def _ask_workers(self, function: Callable[[Any, str, int], Any], step: int) -> list[Any]:
        answers: list[Any] = self._core.collective_rpc(function, args=(self._chain, step))
        for answer in answers:
            if isinstance(answer, str):
                raise PulseError(answer)
        return answers

    def _hold_if_prepared(self, step: int) -> bool:
        if (self._core.is_sleeping() and not self._torn) or not all(self._ask_workers(_poll, step)):
            return False
        self._held = []
        return True

    def _write(self, step: _Step) -> None:
        self._torn = True
        self._ask_workers(_commit, step.number)
        self._core.set_weight_version(str(step.number))
        self._served, self._torn = step, False

    def _release(self) -> None:
        held, self._held = self._held or [], None
        try:
            if not self._torn:
                self._core.resume_scheduler()
        finally:
            for kind, request in held:
                self._handle(kind, request)


def _check(config: Any) -> None:
    transfer = config.weight_transfer_config
    if transfer is None or transfer.backend != BACKEND:
        raise ArgumentError(f"{VARIABLE} is set, but the weight-transfer backend is not {BACKEND}")
    if config.model_config.enable_sleep_mode:
        raise ArgumentError(
            "a server with sleep mode cannot follow a chain by itself, since it might sleep while "
            "its weights are being read; drive it with vLLM's weight-update calls"
        )
    if config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe:
        raise ArgumentError(
            "data-parallel engines that share experts cannot each follow a chain by itself; "
            "drive them with vLLM's weight-update calls"
        )


def install() -> None:
    """Give a driver to each engine core that starts while the environment names a chain."""
    from vllm.utils.watch_dog import get_watch_dog
    from vllm.v1.engine.core import EngineCore, EngineCoreProc

    run_busy_loop = EngineCoreProc.run_busy_loop

    @functools.wraps(run_busy_loop)
    def run_following(core: Any) -> Any:
        if not (chain := os.environ.get(VARIABLE)):
            return run_busy_loop(core)
        driver = Driver(core, chain)
        try:
            with get_watch_dog().disable():
                driver.start()
            return run_busy_loop(core)
        finally:
            driver.stop()

    # An error must come before the core reports that it is ready, or the server would still start.
    initialize_kv_caches = EngineCore._initialize_kv_caches

    @functools.wraps(initialize_kv_caches)
    def check_first(core: Any, config: Any) -> Any:
        if chain := os.environ.get(VARIABLE):
            if not isinstance(core, EngineCoreProc):
                raise ArgumentError(
                    "an engine in the caller's own process cannot follow a chain by itself; "
                    f"set {VARIABLE} to nothing, and drive it with vLLM's weight-update calls"
                )
            _check(config)
            _chains.locate(chain)  # no later attempt could mend a malformed URL or setting
        return initialize_kv_caches(core, config)

    EngineCoreProc.run_busy_loop = run_following
    EngineCore._initialize_kv_caches = check_first
