"""The future of a step that a thread is publishing."""

import weakref
from concurrent.futures import Future

from pulseloco._native.errors import PulseError
from pulseloco.sync._chains import Report


def _raise(kind: type[PulseError], text: str) -> None:
    raise kind(f"publishing failed in the background: {text}")


class Outcome(Future[Report]):
    # After a failure, calling this raises it, unless it has been asked for or raised already.
    # Python calls it in the end, and prints the error, if the publisher gets no other call.
    unseen: "weakref.finalize[..., Outcome] | None" = None

    def note(self, failure: PulseError) -> None:
        self.unseen = weakref.finalize(self, _raise, type(failure), str(failure))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if self.unseen:
            self.unseen.detach()
        return error

    def result(self, timeout: float | None = None) -> Report:
        self.exception(timeout)
        return super().result()
