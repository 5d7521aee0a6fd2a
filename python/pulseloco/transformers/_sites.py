"""All that depends on the kind of sites. `_joined` implements it for those from join_sites."""

import dataclasses
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from transformers import TrainerState

from pulseloco import Stats
from pulseloco.torch import OuterOptimizer
from pulseloco.transformers._checkpoints import Checkpoints


@dataclasses.dataclass
class Start:
    """A site that is about to train."""

    trainer: Any
    outer: OuterOptimizer  # new, and made with `Sites.group`
    outer_options: dict[str, Any]
    saved: Any  # the OuterOptimizer's state_dict in the checkpoint that it resumes from, or None


class Sites(Protocol):
    """One site's view of the others. All of the site's ranks make each call."""

    group: Any  # for the OuterOptimizer
    folder: str  # this site's, below output_dir
    salt: str  # sets its random numbers apart from the others'; if empty, they stay as they are

    def publishes(self) -> bool:
        """Whether this is now the one site that sends the model to workers, and to the Hub."""

    def share_data(self, trainer: Any) -> None:
        """Keep the trainer from drawing the same examples as the other sites."""

    def failing_together(self) -> AbstractContextManager[None]:
        """If the block raises, so do the ranks and sites that would wait for this one."""

    def find_checkpoint(self, checkpoints: Checkpoints, asked: Path | bool) -> Path | None:
        """Given `resume_from_checkpoint`, return the checkpoint to resume from, if any."""

    def begin(self, start: Start) -> str:
        """Check that the sites do one job, and bring the optimizer to its state.

        Returns a name for the checkpoints that follow, without a hyphen.
        """

    def step(self, outer: OuterOptimizer, state: TrainerState) -> Stats | None:
        """Count an inner step, and return the statistics of any round that it ended."""

    def is_over(self, state: TrainerState) -> bool:
        """Whether the job has ended, after `step`."""

    def finish(self, outer: OuterOptimizer) -> Stats | None:
        """End with the shared weights, because the job is over or a callback has stopped it."""

    def leave(self, outer: OuterOptimizer) -> None:
        """Leave a job that is not over, because the machine is being taken away."""
