"""The exchange over a process group, in which every site takes part in every round.

Each round carries a hash of all that the sites must agree on. They confer, which costs a round
trip, only on a new connection and after hashes have differed.
"""

from collections.abc import Callable
from typing import Any

from pulseloco._native import signals as _signals
from pulseloco._native.errors import MismatchError, StateError
from pulseloco._rounds.communicator import Round
from pulseloco._rounds.settings import Settings
from pulseloco._rounds.update import Updater
from pulseloco.torch._exchange import Committed, messages
from pulseloco.torch._exchange.ledger import Ledger
from pulseloco.torch._exchange.peers import Peers
from pulseloco.torch._exchange.rounds import Attempt, Blocking, Overlapped
from pulseloco.torch._outer.parameters import Parameters
from pulseloco.torch._outer.plan import Call, Plan


class Collective:
    """An Exchange. `recovery` moves it to another group."""

    def __init__(
        self, parameters: Parameters, updater: Updater, group: Any, settings: Settings
    ) -> None:
        self.peers = Peers(parameters, updater, group, settings)
        self.claims = self.peers.claims
        self._attempt: Attempt | None = None

    @property
    def is_busy(self) -> bool:
        return any(each._connection.has_round for each in self.peers.comms)

    @property
    def has_offer(self) -> bool:
        return bool(self.peers.ledger.under_way)

    def place(self) -> tuple[int, int]:
        return self.peers.place()

    def begin(self, call: Call, prepare: Callable[[], Plan], committed: Committed) -> Round | None:
        if self.is_busy:
            raise StateError("a round is open; commit or abort it first")
        self.abandon()
        plan = error = None
        try:
            plan = prepare()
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

    def close(self) -> None:
        self.peers.membership.close()
        self.peers.replace([])
