"""Brings other threads to rest before the interpreter shuts down.

From then on, Python ends any thread that asks for the GIL, by unwinding its stack. If the thread is
inside PyTorch, that aborts the process with "terminate called without an active exception".
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.002

# At exit, these end waits that do not poll `is_exiting`, if any other thread is in a call.
wakers: list[Callable[[], None]] = []
_in_calls: set[int] = set()
_exiting_thread: int | None = None


def is_exiting() -> bool:
    """Whether this thread's waits must give up, because another thread is ending the program."""
    return _exiting_thread not in (None, threading.get_ident())


@contextlib.contextmanager
def awaited_at_exit() -> Iterator[None]:
    """The exit waits for this block. A thread that then reaches either end of it stays there."""
    own = threading.get_ident()
    if own in _in_calls:
        yield
        return
    _in_calls.add(own)
    try:
        if not is_exiting():
            yield
    finally:
        _in_calls.discard(own)
        if is_exiting():
            threading.Event().wait()


def _gloo_workers() -> list[str]:
    """The state of each of gloo's worker threads, and how often it has run."""
    found = []
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has ended
            lines = (thread / "status").read_text(errors="replace").splitlines()
            if "pt_gloo_runloop" in lines[0]:
                found += [line for line in lines if line.startswith("State") or "switches" in line]
    return found


def _await_gloo(deadline: float) -> None:
    """Wait until gloo's workers sleep, although the GIL was free.

    A worker releases a collective's tensors after the caller has gone on, and takes the GIL for
    that. PyTorch has no way to wait for it, short of dropping every reference to the group.
    """
    seen = _gloo_workers()
    while seen and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        before, seen = seen, _gloo_workers()
        if seen == before and all("sleeping" in line for line in seen if line.startswith("State")):
            break


def rest_other_threads() -> None:
    """Call this last, once no exit hook can need another thread."""
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    _in_calls.discard(_exiting_thread)
    for wake in wakers if _in_calls else ():
        wake()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _in_calls and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    _await_gloo(time.monotonic() + _PATIENCE_SECONDS)


os.register_at_fork(after_in_child=_in_calls.clear)
