"""All that depends on the kind of sites. `_joined` and `_run` implement it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from pulseloco import Stats
from pulseloco.torch import OuterOptimizer
from pulseloco.transformers._checkpoints import Checkpoints
from pulseloco.transformers._turns import Turns


class Sites(Protocol):
    """One site's view of the others. All of the site's ranks make each call."""

    folder: str  # this site's, below output_dir
    salt: str  # after `begin`, what sets its random numbers apart; if empty, they stay as they are
    is_fixed: bool  # the sites never change, and all take the same steps
    has_left: bool  # a job that is not over

    def pushes_to_hub(self) -> bool: ...

    def turns(self, publisher: Any) -> Turns | None:
        """Local, and before `begin`. Return when this site publishes, or None if it never does."""

    def share_data(self, trainer: Any) -> None:
        """Keep the trainer from drawing the same examples as the other sites."""

    def failing_together(self) -> AbstractContextManager[None]:
        """If the block raises, so do the ranks and sites that would wait for this one."""

    def find_checkpoint(self, checkpoints: Checkpoints, asked: Path | bool | None) -> Path | None:
        """Given `resume_from_checkpoint`, return the checkpoint to resume from, if any."""

    def training(self) -> AbstractContextManager[None]:
        """The block is the Trainer's `train`."""

    def begin(
        self, trainer: Any, options: Mapping[str, Any], saved: Any
    ) -> tuple[OuterOptimizer, str]:
        """Check that the sites do one job, and make the optimizer, with a checkpoint's state.

        Returns it, and a name for the checkpoints that follow, without a hyphen.
        """

    def plan_epoch(self, trainer: Any, given: dict[str, Any]) -> dict[str, Any] | None:
        """Return the arguments for the Trainer's `_run_epoch`, or None if no step is left."""

    def place_in_data(self) -> dict[str, int] | None:
        """Local. Return what a checkpoint keeps of it, beside the Trainer's step."""

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Local. Note this rank's loss or reward."""

    def logs(self) -> dict[str, float]:
        """Local. Return what the log says of the sites."""

    def step(self, outer: OuterOptimizer, trainer: Any) -> Stats | None:
        """Count an inner step, and return the statistics of any round that it ended."""

    def is_over(self, state: Any) -> bool:
        """Whether the job has ended, after `step`."""

    def training_step(self, outer: OuterOptimizer, state: Any, *, is_last: bool) -> int:
        """Return the place in training of θ, which has just taken a step."""

    def finish(self, outer: OuterOptimizer) -> Stats | None:
        """End with the shared weights, because the job is over or a callback has stopped it."""

    def leave(self, outer: OuterOptimizer) -> None:
        """Leave a job that is not over, because the machine is being taken away."""
