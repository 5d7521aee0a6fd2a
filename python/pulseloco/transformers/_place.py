"""A site's place in its data, which on a run does not follow from the Trainer's step."""

import itertools
import math
import os
from collections.abc import Mapping
from typing import Any

from pulseloco.transformers import _agreement


class Place:
    """An epoch, and the steps that the site has taken in it."""

    def __init__(self, trainer: Any, step: int, saved: Mapping[str, int] | None) -> None:
        """The site is taken to have done all the run's steps since `saved`, with its batch size."""
        self._together = trainer.args.gradient_accumulation_steps
        self._examples: int = trainer.get_total_train_batch_size(trainer.args)  # in a step
        self._length = _agreement.epoch_steps(trainer) or 0  # a stream's is not known
        self._epoch = self.steps = 0
        self._skipped: int | None = None  # the steps at which this epoch began
        old = saved or self.state(0)
        self._go_to(old["epoch"], old["steps"] + max(step - old["run's step"], 0), old["length"])
        self._go_to(self._epoch, self.steps * old["examples"] // self._examples, self._length)

    def _go_to(self, epoch: int, steps: int, length: int) -> None:
        epochs, self.steps = divmod(steps, length) if length else (0, steps)
        self._epoch = epoch + epochs

    def state(self, step: int) -> dict[str, int]:
        sizes = {"examples": self._examples, "length": self._length}
        return {"run's step": step, "epoch": self._epoch, "steps": self.steps, **sizes}

    def plan_epoch(self, given: dict[str, Any], batches: Any) -> dict[str, Any]:
        """To the Trainer, joining is resuming at this place, with no random state to load."""
        if self.steps and self.steps == self._skipped:  # a stream ended before that place
            count = sum(1 for _ in itertools.islice(batches, self.steps * self._together))
            self._go_to(self._epoch, self.steps * bool(count), math.ceil(count / self._together))
        elif self._skipped is not None:
            self._epoch, self.steps = self._epoch + 1, 0
        self._skipped = self.steps
        more = 0 if self._length else self.steps  # the Trainer ends a stream's epoch at max_steps
        return given | {
            "train_dataloader": batches,
            "epoch": self._epoch,
            "epochs_trained": self._epoch,
            "steps_trained_in_current_epoch": self.steps * self._together,
            "num_update_steps_per_epoch": given["num_update_steps_per_epoch"] + more,
            "steps_in_epoch": given["steps_in_epoch"] + more * self._together,
            "resume_from_checkpoint": os.devnull if self.steps else None,
        }
