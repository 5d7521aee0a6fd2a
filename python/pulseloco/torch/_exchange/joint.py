"""Rounds that are committed together or not at all, on all the ranks of a site."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable

from pulseloco._native import signals as _signals
from pulseloco._native.errors import MismatchError, StateError
from pulseloco._rounds.communicator import Round, Stats
from pulseloco.torch._transport.site import Site


def total(all_stats: list[Stats]) -> Stats:
    def combine(name: str) -> object:
        values = [getattr(each, name) for each in all_stats]
        if name == "residual_norm":
            return math.hypot(*values)
        is_shared = name.startswith(("algorithm", "threads", "isa", "round_trips", "link"))
        return values[0] if is_shared else sum(values)

    fields = {field.name: combine(field.name) for field in dataclasses.fields(Stats)}
    return Stats(**fields)  # type: ignore[arg-type]


class Outcome(abc.ABC):
    @abc.abstractmethod
    def check(self, rounds: list[Round]) -> None:
        """All have communicated. This may raise, or commit some and take them off the list."""

    @abc.abstractmethod
    def commit(self, rounds: list[Round]) -> Stats: ...

    @abc.abstractmethod
    def fail(self, error: Exception | None) -> None:
        """They have ended with nothing written. If there is no error, they were aborted."""


class JointRound(Round):
    """Each of `starters` begins a round on a communicator of its own.

    With `at_once` they all communicate at the same time. Otherwise each waits for the one before.
    In a site of several ranks, a failure is kept for `wait`, where all of them hear of it.
    """

    def __init__(
        self, starters: Iterable[Callable[[], Round]], site: Site, outcome: Outcome, at_once: bool
    ) -> None:
        self._rounds: list[Round] = []
        self._site, self._outcome = site, outcome
        self._error: Exception | None = None
        self._has_voted = self._has_ended = False
        for start in starters:
            if self._rounds and not at_once:
                self._attempt(self._rounds[-1]._wait_or_abort)
            # Rounds that run at once must all begin, since the other ranks have begun theirs.
            if self._error is None or at_once:
                self._attempt(lambda start=start: self._rounds.append(start()))  # type: ignore[misc]
        self._fail_early()

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            if _signals.interrupted():
                raise
            if self._error is None or isinstance(error, MismatchError):
                self._error = error

    def _fail_early(self) -> None:
        if self._error is not None and len(self._site.ranks) == 1:
            self._wait_or_abort()

    def _end(self, end: Callable[[Round], object], error: Exception | None = None) -> None:
        has_ended, self._has_ended = self._has_ended, True
        with contextlib.ExitStack() as stack:
            if not has_ended:
                stack.callback(self._outcome.fail, error)
            for each in reversed(self._rounds):
                stack.callback(end, each)

    @_signals.deferred
    def __exit__(self, *details: object) -> None:
        self._end(lambda each: each.__exit__(*details))  # type: ignore[arg-type]

    @_signals.deferred
    def abort(self) -> None:
        self._end(Round.abort)

    @property
    def is_open(self) -> bool:
        is_live = self._error is not None or all(each.is_open for each in self._rounds)
        return is_live and not self._has_ended

    def _open_rounds(self) -> list[Round]:
        for each in self._rounds:
            each._connection.require_this_process()
        if not self.is_open:
            raise StateError("the round has ended")
        return [each for each in self._rounds if each.is_open]

    @_signals.deferred
    def test(self) -> bool:
        """Whether `wait` would wait for no other site."""
        done: list[bool] = []
        for each in self._open_rounds():
            self._attempt(lambda each=each: done.append(each.test()))  # type: ignore[misc]
        self._fail_early()
        return all(done)

    def _finish(self, wait: Callable[[Round], None]) -> None:
        for each in self._open_rounds():
            if not isinstance(self._error, MismatchError):  # or it may have no counterpart
                self._attempt(lambda each=each: wait(each))  # type: ignore[misc]
        if not self._has_voted:
            self._has_voted = True
            self._attempt(self._vote)
        if self._error is not None:
            self._end(lambda each: each.__exit__(Exception), self._error)
            raise self._error

    def _vote(self) -> None:
        with self._site.failing_together():
            if self._error is not None:
                raise self._error
            self._outcome.check(self._rounds)

    @_signals.deferred
    def wait(self) -> None:
        self._finish(Round.wait)

    def _wait_or_abort(self) -> None:
        self._finish(Round._wait_or_abort)

    def _write(self) -> Stats:
        rounds = self._open_rounds()
        self._has_ended = True
        return self._outcome.commit(rounds)
