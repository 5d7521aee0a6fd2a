"""The future of a step that a thread is publishing."""

from concurrent.futures import Future

from pulseloco._errors import PulseError
from pulseloco.sync._chains import Report


class Outcome(Future[Report]):
    """Knows whether its failure was asked for, so that the publisher can raise it if not."""

    failure: PulseError | None = None
    was_seen = False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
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

    __del__ = raise_if_unseen  # Python prints it, if the publisher is dropped with no other call
