"""How a site's work reaches the others. `Exchange` is the seam, and `collective` implements it."""

from collections.abc import Callable
from typing import Any, Protocol

from pulseloco._native.errors import MismatchError
from pulseloco._rounds.communicator import Round, Stats
from pulseloco.torch._checkpoint.claims import Claims
from pulseloco.torch._outer.plan import Call, Plan
from pulseloco.torch._outer.shard import Shard

Committed = Callable[[Plan, list[Shard], Stats], None]


class RetryableMismatchError(MismatchError):
    """The ranks began different rounds. They have conferred since, so another try may succeed."""


class Exchange(Protocol):
    """All that an OuterOptimizer's steps and checkpoints need of the other sites."""

    claims: Claims  # checked before the next round

    @property
    def is_busy(self) -> bool:
        """Whether a round is open."""

    @property
    def has_offer(self) -> bool:
        """Whether a fragment's update has been selected, and its round has yet to end."""

    def place(self) -> tuple[int, int]:
        """Return this site's number, and the number of sites."""

    def begin(self, call: Call, prepare: Callable[[], Plan], committed: Committed) -> Round | None:
        """Begin the round that `prepare` plans. If that raises, the round fails at all sites.

        Its commit writes the shards and buffers, and then calls `committed`. There is no round if
        the call is "finish", and no site has work left.
        """

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of rounds that have not ended, as JSON can hold it."""

    def load(self, state: dict[str, Any]) -> None:
        """Abandon any open round, and go on from a `state`, which may be empty."""

    def close(self) -> None:
        """Abandon any open round, and free the workspace. A later round may connect again."""
