"""Rounds that are committed together or not at all, on all the ranks of a site."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable

from pulseloco import _signals
from pulseloco._communicator import Round, Stats
from pulseloco._errors import StateError
from pulseloco.torch._site import Site


def _total(all_stats: list[Stats]) -> Stats:
    def combine(name: str) -> object:
        values = [getattr(each, name) for each in all_stats]
        if name == "residual_norm":
            return math.hypot(*values)
        is_shared = name in ("algorithm", "threads", "isa", "round_trips") or name.startswith(
            "link"
        )
        return values[0] if is_shared else sum(values)

    fields = {field.name: combine(field.name) for field in dataclasses.fields(Stats)}
    return Stats(**fields)  # type: ignore[arg-type]


class JointRound(Round):
    """Each of `starters` begins a round on a communicator of its own.

    With `at_once` they all communicate at the same time. Otherwise each waits for the one before.
    A failure is kept for `wait`, where the site's ranks hear of it.
    """

    def __init__(
        self, starters: Iterable[Callable[[], Round]], site: Site, *, at_once: bool
    ) -> None:
        self._rounds: list[Round] = []
        self._site = site
        self._after = []
        self._error: Exception | None = None
        self._has_voted = False
        self._has_ended = False
        for start in starters:
            if self._rounds and not at_once:
                self._attempt(self._rounds[-1]._wait_or_abort)
            # Rounds that run at once must all begin, since the other ranks have begun theirs.
            if self._error is None or at_once:
                self._attempt(lambda start=start: self._rounds.append(start()))  # type: ignore[misc]

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            if _signals.interrupted():
                raise
            self._error = self._error or error

    @_signals.deferred
    def __exit__(self, *details: object) -> None:
        self._has_ended = True
        for each in self._rounds:
            each.__exit__(*details)  # type: ignore[arg-type]

    @property
    def is_open(self) -> bool:
        return not self._has_ended and (
            self._error is not None or all(each.is_open for each in self._rounds)
        )

    def _open_rounds(self) -> list[Round]:
        if not self.is_open:
            raise StateError("the round has ended")
        return [each for each in self._rounds if each.is_open]

    @_signals.deferred
    def test(self) -> bool:
        """Whether `wait` would wait for no other site. A failure is raised by `wait`."""
        done: list[bool] = []
        for each in self._open_rounds():
            self._attempt(lambda each=each: done.append(each.test()))  # type: ignore[misc]
        return all(done)

    def _finish(self, wait: Callable[[Round], None]) -> None:
        for each in self._open_rounds():
            self._attempt(lambda each=each: wait(each))  # type: ignore[misc]
        if not self._has_voted:
            self._has_voted = True
            self._attempt(self._vote)
        if self._error is not None:
            self.__exit__(None)
            raise self._error

    def _vote(self) -> None:
        with self._site.failing_together():
            if self._error is not None:
                raise self._error

    @_signals.deferred
    def wait(self) -> None:
        self._finish(Round.wait)

    def _wait_or_abort(self) -> None:
        self._finish(Round._wait_or_abort)

    @_signals.deferred
    def abort(self) -> None:
        self._has_ended = True
        with contextlib.ExitStack() as stack:
            for each in reversed(self._rounds):
                stack.callback(each.abort)

    def _write(self) -> Stats:
        stats = _total([each._write() for each in self._open_rounds()])
        self._has_ended = True
        actions, self._after = self._after, []
        for action in actions:
            action(stats)
        return stats
