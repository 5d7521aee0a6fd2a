"""A wait for other ranks that has no communicator yet, and speaks as a round's does."""

import math
import sys
import time

from pulseloco._native.errors import PeerTimeoutError

FIRST_NOTICE = 30.0  # seconds


class Wait:
    """Enforces a timeout, and says on stderr whom a long wait is for, less and less often."""

    def __init__(self, who: str, timeout_ms: int) -> None:
        self._who, self._start = who, time.monotonic()
        self._timeout = timeout_ms / 1000 or math.inf
        self._next_notice = min(FIRST_NOTICE, self._timeout / 2)

    def at_most(self, seconds: float) -> float:
        """Shorten a socket's timeout to the time that is left."""
        return min(seconds, max(self._start + self._timeout - time.monotonic(), 0.01))

    def go_on(self, awaited: str) -> None:
        waited = time.monotonic() - self._start
        if waited >= self._timeout:
            raise PeerTimeoutError(
                f"{self._who}: did not meet the others within {self._timeout:g} s (timeout); it "
                f"was waiting for {awaited}"
            )
        if waited >= self._next_notice:
            self._next_notice = 2 * waited
            notice = f"pulseloco {self._who}: has waited {waited:.0f} s for {awaited}"
            print(notice, file=sys.stderr, flush=True)
