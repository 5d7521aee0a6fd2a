"""The lifetime of a pulse_comm and its round: through interrupts, collection, forks and exit.

Aborting a round means telling the other ranks, and one of them may be late, or may never come.
Where the transport allows it, the round's own thread goes on with that in the background.
Elsewhere the rank waits a little, and then interrupts the communicator, which is fatal to it.
"""

import atexit
import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pulseloco._native import core
from pulseloco._native import signals as _signals
from pulseloco._native.errors import AbortedError, PulseError, StateError, TransportError

# How long to wait for the other ranks to learn of an abort.
HURRIED_SECONDS = 0.15
EXIT_SECONDS = 1.0
LAST_CHANCE_SECONDS = 3.0  # where the abort cannot go on in the background

after_closing_at_exit: list[Callable[[], None]] = []
_allocated: "set[Connection]" = set()


def finalize(owner: object, function: Callable[..., object], *arguments: Any) -> Any:
    """Like weakref.finalize, but skipped in a forked child, and at exit.

    At exit, another thread may still be using the object.
    """
    process = os.getpid()
    finalizer = weakref.finalize(owner, lambda: os.getpid() == process and function(*arguments))
    finalizer.atexit = False
    return finalizer


class Connection:
    """Owns the C communicator, and may outlive the Communicator. Use it with signals deferred."""

    def __init__(
        self, handle: ctypes.c_void_p, aborts_in_background: bool, on_close: Callable[[], None]
    ) -> None:
        self.closed = False
        self.is_mpi = False
        self.round: ctypes.c_void_p | None = None  # set until the round has ended in C
        self._is_disowned = False  # the round is being aborted, and nobody will commit it
        self._buffers: list[Any] = []  # kept alive while the round may read them
        self._handle: ctypes.c_void_p | None = handle
        self._aborts_in_background = aborts_in_background
        self._on_close = on_close
        self._process = os.getpid()
        # A signal handler, a finalizer or another thread may close this while a call is in C.
        self._in_use = False
        self._lock = threading.RLock()  # for `_in_use` and `_handle`
        for each in list(_allocated):
            each._free_if_finished()
        _allocated.add(self)

    @property
    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    @property
    def has_round(self) -> bool:
        """Whether a round is open for the program to commit or abort."""
        return self.round is not None and not (self._is_disowned or self.is_inherited)

    def require_this_process(self) -> None:
        if self.is_inherited:
            raise StateError(
                "the communicator belongs to the process that forked this one; make a new one here"
            )

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock:
            if self._handle is None:
                raise StateError("the communicator is closed")
            if self._in_use:
                raise StateError("the communicator is in use by a call that has not returned")
            self._in_use = True
        try:
            yield
        finally:
            self._in_use = False
            if self.closed and self.round is None:
                self._free()

    def _notify(self, function: Any) -> None:
        """Make a C call that only sets a flag, unless the communicator has been freed."""
        with self._lock:
            if self._handle is not None:
                function(self._handle)

    def set_names(self, names: Sequence[str]) -> None:
        """Name the tensors of the next rounds, for ranks to compare and for errors to quote."""
        encoded = [str(name).encode(errors="backslashreplace") for name in names]
        array = (ctypes.c_char_p * len(encoded))(*encoded)
        with self._using():
            core.pulse_comm_set_tensor_names(self._handle, array, len(array))

    def call(self, function: Any, *arguments: Any) -> None:
        """Make a C call that waits for the other ranks."""
        with self._using():
            _signals.call_interruptibly(function, *arguments)

    def begin_round(
        self, function: Any, arguments: tuple[Any, ...], handle: ctypes.c_void_p, buffers: list[Any]
    ) -> None:
        with self._using():
            _signals.call_interruptibly(function, *arguments)
            self.round, self._is_disowned, self._buffers = handle, self.closed, buffers

    def _call_on_round(self, function: Any, *arguments: Any, ends: bool = False) -> None:
        with self._using():
            try:
                _signals.call_interruptibly(function, self.round, *arguments)
            except PulseError as error:
                ends = not isinstance(error, StateError)
                raise
            finally:
                if ends:
                    self.round, self._buffers = None, []

    def test_round(self, function: Any = core.pulse_round_test) -> bool:
        done = ctypes.c_int()
        self._call_on_round(function, ctypes.byref(done))
        return bool(done.value)

    def wait_for_round(self, should_stop: Callable[[], bool]) -> bool:
        """Wait until communication ends, and return False if `should_stop` comes first.

        A failure is raised, and ends the round.
        """
        before = self.round, self._is_disowned
        while not self.test_round(core.pulse_python_wait_briefly):
            stops = should_stop()
            # A signal handler or another thread may have ended the round.
            if (self.round, self._is_disowned) != before:
                raise StateError("the round has ended")
            if stops:
                return False
        return True

    def wait_or_abandon_round(self) -> None:
        """Wait for the round, and abort it if a signal handler raises.

        If the abort comes too late to stop the other ranks committing, this returns normally.
        """
        if self.wait_for_round(lambda: _signals.interrupted(_signals.FINISH_WITHIN)):
            return
        self._notify(core.pulse_python_request_abort)
        if not self.wait_for_round(lambda: _signals.interrupted(_signals.ABORT_WITHIN)):
            self.abandon_round(hurried=True)
            raise AbortedError("interrupted while waiting for the other ranks")

    def commit_round(self) -> None:
        self._call_on_round(core.pulse_round_commit, ends=True)

    def disown_round(self, handle: ctypes.c_void_p | None) -> None:
        """Start to abort the round, if `handle` is still the current one. This does not wait."""
        if handle is not None and handle is self.round:
            self._is_disowned = True
            self._notify(core.pulse_python_request_abort)

    def _end_disowned_round(self, deadline: float, *, may_go_on: bool) -> bool:
        """Return whether the other ranks learnt of the abort in time.

        With `may_go_on`, an abort that is late continues in the background. Of the library's
        errors, only a TransportError is raised.
        """
        try:
            peers_notified = self.wait_for_round(
                lambda: _signals.interrupted(_signals.ABORT_WITHIN) or time.monotonic() > deadline
            )
            if not peers_notified and may_go_on:
                return False
            if not peers_notified:
                self._notify(core.pulse_comm_interrupt)
            self._call_on_round(core.pulse_round_abort, ends=True)
        except TransportError:
            raise
        except PulseError:
            return True
        return peers_notified

    def finish_abort(self) -> None:
        """If a round is being aborted, wait until the other ranks have learnt of it."""
        if self.round is None or not self._is_disowned:
            return
        if not self._end_disowned_round(float("inf"), may_go_on=self._aborts_in_background):
            raise AbortedError("interrupted while telling the other ranks of an abort")

    def abandon_round(self, *, hurried: bool) -> None:
        """Abort the round, without waiting long for a rank that is late."""
        self.disown_round(self.round)
        seconds = HURRIED_SECONDS if hurried or self._aborts_in_background else LAST_CHANCE_SECONDS
        with contextlib.suppress(TransportError):
            self._end_disowned_round(
                time.monotonic() + seconds, may_go_on=self._aborts_in_background
            )

    def close_without_waiting(self) -> None:
        """Close from any thread. If a round is under way, free later, once it has ended."""
        self.closed = True
        if self.is_inherited:
            return
        self.disown_round(self.round)
        if self._in_use and self.round is None:  # in a broadcast, which cannot be aborted
            self._notify(core.pulse_comm_interrupt)
        self._free_if_finished()

    def close(self) -> None:
        close_together([self])

    def _free_if_finished(self) -> None:
        if self.closed and self.round is not None:
            with contextlib.suppress(PulseError):
                if self.test_round():
                    self._call_on_round(core.pulse_round_abort, ends=True)
        if self.closed and self.round is None:
            self._free()

    def _free(self) -> None:
        with self._lock:
            if self._in_use or self._handle is None:
                return
            handle, self._handle = self._handle, None
        _signals.call_interruptibly(core.pulse_comm_destroy, handle)
        self._on_close()
        _allocated.discard(self)


def close_together(connections: list[Connection], *, for_good: bool = False) -> None:
    """Close connections, and abort their rounds concurrently.

    With `for_good`, no abort continues in the background.
    """
    start = time.monotonic()
    for each in connections:
        each.close_without_waiting()
    for each in connections:
        if each.is_inherited or each.round is None:
            continue
        may_go_on = each._aborts_in_background and not for_good
        seconds = (
            HURRIED_SECONDS if may_go_on else EXIT_SECONDS if for_good else LAST_CHANCE_SECONDS
        )
        with contextlib.suppress(TransportError):
            each._end_disowned_round(start + seconds, may_go_on=may_go_on)
        if not may_go_on:  # in case another thread was waiting for it
            each._notify(core.pulse_comm_interrupt)


@_signals.deferred
def close_all(*, only_mpi: bool = False) -> None:
    close_together(
        [each for each in list(_allocated) if each.is_mpi or not only_mpi], for_good=True
    )


@_signals.deferred
def _close_at_exit() -> None:
    """Close everything, so that no thread calls Python, PyTorch or MPI while they shut down."""
    close_all()
    for action in after_closing_at_exit:
        action()


class _LastExitHook:
    """Calls a function after all other atexit hooks, which may still use a communicator.

    Hooks that were registered earlier run later. But atexit releases its hooks only once all have
    run, and that is before the interpreter starts to shut down.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._is_exiting = False  # hooks are also released unrun, in a child of multiprocessing

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            self._function()


atexit.register(_LastExitHook(_close_at_exit))
os.register_at_fork(after_in_child=_allocated.clear)
