"""The exchange over a process group, in which every site takes part in every round.

Each round carries a hash of all that the sites must agree on. They confer, which costs a round
trip, only on a new connection and after hashes have differed.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from pulseloco._native import signals as _signals
from pulseloco._native.errors import MismatchError, PulseError, StateError
from pulseloco._rounds.communicator import Round, Stats
from pulseloco._rounds.settings import Settings
from pulseloco._rounds.update import Updater
from pulseloco.torch._exchange import Caller, RetryableMismatchError, messages
from pulseloco.torch._exchange.joint import total
from pulseloco.torch._exchange.ledger import Ledger
from pulseloco.torch._exchange.peers import Peers
from pulseloco.torch._exchange.rounds import Attempt, Blocking, Overlapped
from pulseloco.torch._outer.parameters import Parameters
from pulseloco.torch._outer.plan import Call, Plan
from pulseloco.torch._outer.schedule import Schedule
from pulseloco.torch._outer.shard import Shard

Result = TypeVar("Result")


def _retrying(action: Callable[[], Result]) -> Result:
    try:
        return action()
    except RetryableMismatchError:
        pass
    return action()


def _conclude(
    schedule: Schedule, caller: Caller, plan: Plan, shards: list[Shard], stats: Stats
) -> None:
    schedule.advance(plan.result, overlapped=plan.call == "overlapped step")
    caller.written(shards, stats)


class Collective:
    """An Exchange. `recovery` moves it to another group."""

    def __init__(
        self,
        parameters: Parameters,
        schedule: Schedule,
        updater: Updater,
        group: Any,
        settings: Settings,
    ) -> None:
        self.peers = Peers(parameters, updater, group, settings)
        self.claims = self.peers.claims
        self._schedule = schedule
        self._attempt: Attempt | None = None
        self._under_way: Round | None = None  # a fragment's round

    @property
    def _has_round(self) -> bool:
        return any(each._connection.has_round for each in self.peers.comms)

    @property
    def is_busy(self) -> bool:
        return self._has_round and self._under_way is None

    @property
    def has_offer(self) -> bool:
        return bool(self.peers.ledger.under_way)

    def place(self) -> tuple[int, int]:
        return self.peers.place()

    def begin(self, caller: Caller) -> Round:
        self._end_any_fragment(caller)
        pending = self._begin("step", caller)
        assert pending is not None
        return pending

    def step(self, caller: Caller) -> Stats:
        return _retrying(lambda: self.begin(caller)._complete())

    def after_inner_step(self, caller: Caller) -> Stats | None:
        schedule, shards, stats = self._schedule, self.peers.parameters.shards, None
        if not schedule.overlap:
            return self.step(caller) if schedule.is_due(1) else None
        if schedule.is_due(len(shards), to_end=True):
            stats = self._end_fragment(caller)
        if self._under_way is None and schedule.is_due(len(self.peers.parameters.shards)):
            self._begin_fragment(caller)
        return stats

    def finish(self, caller: Caller) -> Stats | None:
        def last_step() -> list[Stats]:
            pending = self._begin("finish", caller)
            return [] if pending is None else [pending._complete()]

        rounds = self._end_any_fragment(caller) + _retrying(last_step)
        if (parameters := self.peers.parameters).is_lean:
            for each in parameters.shards.values():
                each.forget_progress()
            caller.written(list(parameters.shards.values()), None)
        return total(rounds) if rounds else None

    def _begin_fragment(self, caller: Caller) -> None:
        self.peers.parameters.keep_state()
        self._under_way = _retrying(lambda: self._begin("overlapped step", caller))
        caller.written([], None)

    def _end_fragment(self, caller: Caller) -> Stats:
        def complete() -> Stats:
            if self._under_way is None:  # it has failed, or a checkpoint has cut it short
                self._begin_fragment(caller)
            pending, self._under_way = self._under_way, None
            assert pending is not None
            with contextlib.suppress(PulseError):  # which the next round reports to all sites
                caller.refresh()
            return pending._complete()

        return _retrying(complete)

    def _end_any_fragment(self, caller: Caller) -> list[Stats]:
        is_open = self._under_way is not None or self.has_offer
        return [self._end_fragment(caller)] if is_open else []

    def _begin(self, call: Call, caller: Caller) -> Round | None:
        """If planning raises, the round fails at all sites.

        There is no round if the call is "finish", and no site has work left.
        """
        if self._has_round:
            raise StateError("a round is open; commit or abort it first")
        self.abandon()
        plan = error = None
        try:
            plan = caller.plan(call)
        except Exception as failure:
            if _signals.interrupted():
                raise
            error = failure
        is_overlapped = call == "overlapped step"
        if plan is not None and is_overlapped and self.has_offer:
            plan.names = set(self.peers.ledger.in_doubt[self.peers.ledger.under_way].names)
        rounds = 1 if is_overlapped or plan is None else len(plan.rates) + bool(plan.buffers)
        weights: list[float | None] = [None]
        try:
            if call == "finish" or self.peers.must_confer(rounds):
                weights = [each["weight"] for each in self.peers.confer(plan, error)]
            elif not is_overlapped and (plan is None or plan.weight is not None):
                with self.peers.parameters.site.failing_together():
                    found = self.peers.gather("weight", {"weight": plan and plan.weight}, error)
                weights = [each["weight"] for each in found]
        except MismatchError as mismatch:
            self.peers.explain(mismatch, plan, error)
        if plan is not None and call == "finish" and not plan.has_work:
            return None
        committed = functools.partial(_conclude, self._schedule, caller)
        if is_overlapped:
            self._attempt = Overlapped(self.peers, committed, plan)
            is_weighted_now = plan is not None and plan.has_inherited
            return self._attempt.begin(
                messages.scales_of(weights) if is_weighted_now else None, error
            )
        scales = messages.scales_of(weights)
        self._attempt = Blocking(self.peers, committed, plan)
        return self._attempt.begin(scales)

    def abandon(self) -> None:
        self._under_way = None
        for each in self.peers.comms:
            if each._connection.has_round:
                each._connection.abandon_round(hurried=True)
        attempt, self._attempt = self._attempt, None
        if attempt is not None:
            attempt.fail(None)  # in case its Round was dropped

    def state(self) -> dict[str, Any]:
        if self._attempt is not None:
            self._attempt.note_doubt()
        return self.peers.ledger.state()

    def load(self, state: dict[str, Any]) -> None:
        self.abandon()
        self.peers.ledger = Ledger.from_state(state)

    def close(self, caller: Caller) -> None:
        self._under_way = None
        self.peers.membership.close()
        self.peers.replace([])
