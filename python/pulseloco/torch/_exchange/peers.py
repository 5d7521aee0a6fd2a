"""A site's communicators with the other sites, and the rounds in which they confer."""

from typing import Any, NoReturn

import torch

from pulseloco._native.errors import MismatchError
from pulseloco._rounds import connection as _connection
from pulseloco._rounds.communicator import Communicator
from pulseloco._rounds.settings import Settings, without_rule
from pulseloco._rounds.update import Updater
from pulseloco.torch import _tensors
from pulseloco.torch._checkpoint.claims import Claims
from pulseloco.torch._exchange import RetryableMismatchError, messages
from pulseloco.torch._exchange.ledger import Ledger
from pulseloco.torch._exchange.messages import Message
from pulseloco.torch._outer import buffers as _buffers
from pulseloco.torch._outer.parameters import Parameters
from pulseloco.torch._outer.plan import Plan
from pulseloco.torch._transport import group as _group


def terms_of(plan: Plan, parameters: Parameters) -> Message:
    """Return all that sites must agree on in a round, but for its rates."""
    return {
        "call": plan.call,
        "position": list(plan.start),
        "next position": list(plan.result),
        "number of param_groups": len(plan.rates),
        "tensors": messages.describe_tensors(parameters),
        "buffers": _buffers.shapes(plan.buffers),
        "names": sorted(plan.names),
        "idle": sorted(each for each in plan.idle.items() if each[0] not in plan.names),
    }


def _digest_of_progress(parameters: Parameters) -> int:
    """A hash of some local weights, or 0 if they have not left θ."""
    shards = parameters.largest()
    weights, theta = (
        torch.cat([_tensors.sample(getattr(x, kind)).cpu() for x in shards])
        for kind in ("weights", "theta")
    )
    return 0 if torch.equal(weights, theta) else _tensors.digest("", weights)


class Peers:
    """What a site's rounds share. It has a communicator for each round that may run at once."""

    def __init__(
        self, parameters: Parameters, updater: Updater, group: Any, settings: Settings
    ) -> None:
        self.group = _group.track(group)
        self.membership = _group.Membership(group)
        self.comms: list[Communicator] = []
        self.parameters, self.updater = parameters, updater
        self.ledger, self.claims = Ledger(), Claims()
        self._settings = without_rule(settings)
        # A round's name is a hash of all that the sites said when they last conferred, and a count.
        self._mark, self._count = "", 0
        self._confers_again = False

    def connect(self, group: Any) -> Communicator:
        tensors = (each.parameter for each in self.parameters.shards.values())
        return self.membership.connect(tensors, group, self._settings)

    def communicator(self, index: int) -> Communicator:
        while len(self.comms) <= index:
            self.comms.append(self.connect(self.group))
        return self.comms[index]

    def replace(self, comms: list[Communicator]) -> None:
        """Close all other communicators. The next round begins by conferring."""
        previous, self.comms, self._mark = self.comms, comms, ""
        _connection.close_together([each._connection for each in previous if each not in comms])

    def name_round(self) -> str:
        self.comms[0]._connection.finish_abort()  # which may be interrupted, and must not count
        self._count += 1
        return f"{self._mark}-{self._count}"

    def must_confer(self, rounds: int) -> bool:
        is_new = not self._mark or len(self.comms) < rounds
        return is_new or self._confers_again or self.claims.are_in_doubt(*self.place())

    def place(self) -> tuple[int, int]:
        return self.membership.place_in(self.group)

    def gather(self, kind: str, own: Message, error: Exception | None = None) -> list[Message]:
        """Collective. If any site has an error, it is raised at all."""
        own = (own if error is None else messages.report(error)) | {"kind": kind}
        return messages.read(kind, self.communicator(0).allgather(messages.encode(own)), error)

    def confer(self, plan: Plan | None, error: Exception | None) -> list[Message]:
        """Collective. Name whatever the sites disagree on, or else complete the plan.

        A parameter that has moved at any site takes part at all.
        """
        own: Message = {"claims": vars(self.claims)}
        own["rounds"] = [self.ledger.committed, *self.ledger.in_doubt]  # so that no name repeats
        if plan is not None:
            own |= terms_of(plan, self.parameters)
            own |= {"weight": plan.weight, "has work": plan.has_work}
            own["inherited"] = any(each.has_inherited for each in self.parameters.shards.values())
            own["digests"] = _buffers.digests(plan.buffers) if plan.call == "finish" else []
            own["progress"] = _digest_of_progress(self.parameters)
        with self.parameters.site.failing_together():
            found = self.gather("terms", own, error)
            assert plan is not None
            names = set().union(*(each["names"] for each in found))
            # An offer that is made again leaves out parameters that have been unfrozen since.
            idle = set.intersection(*({name for name, _ in each["idle"]} for each in found))
            messages.require_same_terms(found, idle)
            Claims.require_all([Claims(**each["claims"]) for each in found])
            if not self._count:
                messages.warn_if_identical([each["progress"] for each in found])
        self._mark, self._count = f"{_tensors.hash_of(found):016x}", 1
        self.claims.reset()
        is_weighted = plan.call == "overlapped step" and plan.weight is not None
        self._confers_again = any(
            len(each["names"]) < len(names) or (is_weighted and each["inherited"]) for each in found
        )
        plan.names, plan.has_work = names, any(each["has work"] for each in found)
        plan.idle = {name: plan.idle[name] for name in idle}
        plan.has_inherited = any(each["inherited"] for each in found)
        if not plan.has_work and any(each["digests"] != found[0]["digests"] for each in found):
            plan.names, plan.has_work = set(), True  # a last round, of the buffers alone
        return found

    def explain(
        self, mismatch: MismatchError, plan: Plan | None, error: Exception | None
    ) -> NoReturn:
        """Collective, after a mismatch. Raise its cause."""
        self.replace(self.comms[:1])  # the others may have rounds that not all sites began
        self.confer(plan, error)
        self._mark = ""  # so that the next try has the names that all sites have found
        raise RetryableMismatchError(mismatch) from None
