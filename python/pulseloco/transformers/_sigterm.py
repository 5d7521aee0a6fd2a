"""Lets a site leave a run on SIGTERM, which is how a spot machine gets its notice."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from pulseloco import PulseError
from pulseloco.transformers import _ranks

WAIT_SECONDS = 2  # that a wait for other sites may last, once the signal has come


class _Interrupted(Exception):
    """A wait for other sites was given up."""


class Sigterm:
    """Notes the signal, for the site's ranks to agree on at the end of a step."""

    def __init__(self) -> None:
        self.is_agreed = self.has_ended_a_wait = False  # as of the last `waiting`
        self.has_come = False
        self._previous: Any = None  # the handlers of SIGTERM and of SIGCHLD
        self._on_child: Any = None
        self._waiting_since: float | None = None
        self._is_done = threading.Event()
        self._reminder = threading.Thread(target=self._remind, daemon=True)

    def _remind(self) -> None:
        """Only a handler can end a wait, so it must run again until the site has left."""
        while not self._is_done.wait(WAIT_SECONDS / 4):
            if self._is_overdue():
                os.kill(os.getpid(), signal.SIGTERM)

    def _is_overdue(self) -> bool:
        since = self._waiting_since
        return self.has_come and since is not None and time.monotonic() > since + WAIT_SECONDS

    def _handle(self, _number: int, _frame: FrameType | None) -> None:
        self.has_come = True
        if self._on_child is None and callable(signal.getsignal(signal.SIGCHLD)):
            # torchrun signals a DataLoader's workers too, and PyTorch raises as soon as one dies.
            self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if self._is_overdue():
            self._waiting_since = None
            raise _Interrupted

    def watch(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) not in (signal.SIG_IGN, None):
            self._previous = signal.signal(signal.SIGTERM, self._handle)
            self._reminder.start()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Collective over the site. The signal may end the block, which is a call on the run.

        It is raised on the first rank, which does a site's waiting, and the others get an error.
        """
        failure = None
        try:
            self._waiting_since = None if _ranks.rank() else time.monotonic()
            try:
                yield
            finally:
                self._waiting_since = None
        except (_Interrupted, PulseError) as error:
            failure = error
        found = _ranks.gather((self.has_come, failure is not None))
        self.is_agreed, self.has_ended_a_wait = map(any, zip(*found, strict=True))
        if failure and not self.is_agreed:
            raise failure

    def stop_watching(self) -> None:
        self._is_done.set()
        if self._previous is not None:
            self._reminder.join()
            if signal.getsignal(signal.SIGTERM) == self._handle:
                signal.signal(signal.SIGTERM, self._previous)
        if self._on_child is not None:
            signal.signal(signal.SIGCHLD, self._on_child)

    def pass_on(self) -> None:
        """Run the program's own handler, or else exit, so that nothing takes the job for done."""
        if self.has_come and callable(self._previous):
            self._previous(signal.SIGTERM, None)
        elif self.has_come or self.is_agreed:
            raise SystemExit(128 + signal.SIGTERM)
