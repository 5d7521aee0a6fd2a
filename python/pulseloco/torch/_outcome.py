"""The future of a step that a thread is publishing."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from pulseloco._chains import Report
from pulseloco._errors import PulseError


class Outcome(Future[Report]):
    """Knows whether anybody has asked for its failure, so that the publisher can raise it if not."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # one rank alone must not cancel it
        self.failure: PulseError | None = None
        self.was_seen = False
        self._in_callback = threading.local()

    def settle(self, report: Report | None) -> None:
        """Complete the future with the report, or if there is none with `failure`."""
        if report is None:
            self.set_exception(self.failure)
        else:
            self.set_result(report)

    def add_done_callback(self, fn: Callable[[Future[Report]], object]) -> None:
        def call(future: Future[Report]) -> None:
            self._in_callback.is_set = True
            try:
                fn(future)
            finally:
                self._in_callback.is_set = False

        super().add_done_callback(call)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        # A callback does not count, since what it raises reaches no caller.
        if not getattr(self._in_callback, "is_set", False):
            self.was_seen = True
        return error

    def result(self, timeout: float | None = None) -> Report:
        self.exception(timeout)
        return super().result()

    def raise_if_unseen(self) -> None:
        if self.failure and not self.was_seen:
            self.was_seen = True
            text = f"publishing failed in the background: {self.failure}"
            raise type(self.failure)(text) from self.failure
