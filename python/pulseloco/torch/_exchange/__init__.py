"""How a site's work reaches the others.

`Exchange` is the seam. `collective` implements it over a process group, and `run` through a store.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from pulseloco._native.errors import MismatchError
from pulseloco._rounds.communicator import Round, Stats
from pulseloco.torch._checkpoint.claims import Claims
from pulseloco.torch._outer.plan import Call, Plan
from pulseloco.torch._outer.shard import Shard


class RetryableMismatchError(MismatchError):
    """The ranks began different rounds. They have conferred since, so another try may succeed."""


class Caller(NamedTuple):
    """The optimizer's side of one call. An exchange that kept it would keep the optimizer alive."""

    refresh: Callable[[], None]  # catches up with the model
    plan: Callable[[Call], Plan]
    # Call it when these shards' weights have been written, with the statistics if a round did it.
    written: Callable[[list[Shard], Stats | None], None]


class Exchange(Protocol):
    """All that an OuterOptimizer's steps and checkpoints need of the other sites.

    The methods that take a Caller are the optimizer's own of those names. They advance its
    schedule.
    """

    claims: Claims  # checked before the next round

    @property
    def is_busy(self) -> bool:
        """Whether a round is open that the program has to end."""

    @property
    def has_offer(self) -> bool:
        """Whether a fragment's round is under way, which a change of groups would upset."""

    def place(self) -> tuple[int, int]:
        """Return this site's number, and the number of sites."""

    def begin(self, caller: Caller) -> Round: ...

    def step(self, caller: Caller) -> Stats: ...

    def after_inner_step(self, caller: Caller) -> Stats | None: ...

    def finish(self, caller: Caller) -> Stats | None: ...

    def close(self, caller: Caller) -> None:
        """Free the workspace. A later round may connect again."""

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of rounds that have not ended, as JSON can hold it."""

    def load(self, state: dict[str, Any]) -> None:
        """Abandon any open round, and go on from a `state`, which may be empty."""
