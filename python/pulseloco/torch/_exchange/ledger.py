"""What a site remembers of its rounds, so that its work counts exactly once.

Sites that lose each other may disagree on whether a round was committed. So each round has a name,
and a site keeps its offers to rounds that failed here, until it learns which one the others took.
"""

import base64
import dataclasses
from typing import Any

from pulseloco.torch._outer.groups import Rates
from pulseloco.torch._outer.offer import Offer


@dataclasses.dataclass
class Ledger:
    committed: str = ""  # the last round that this site took
    in_doubt: dict[str, Offer] = dataclasses.field(default_factory=dict)  # by round
    under_way: str = ""  # the round whose offer is made again, if that round is cut short

    def settle(self, committed: str) -> None:
        self.committed, self.in_doubt, self.under_way = committed, {}, ""

    def state(self) -> dict[str, Any]:
        offers = {
            name: vars(each) | {"updates": [base64.b64encode(x).decode() for x in each.updates]}
            for name, each in self.in_doubt.items()
        }
        for each in offers.values():
            del each["select_seconds"]
        return vars(self) | {"in_doubt": offers}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Ledger":
        ledger = cls(state.get("committed", ""), {}, state.get("under_way", ""))
        for name, saved in state.get("in_doubt", {}).items():
            offer = ledger.in_doubt[name] = Offer(**saved)
            offer.rates = [Rates(*each) for each in saved["rates"]]
            offer.updates = [base64.b64decode(each) for each in saved["updates"]]
        return ledger
