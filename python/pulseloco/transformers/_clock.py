"""Keeps a Trainer's step, schedule and intervals at the progress of a run."""

import copy
import warnings
from typing import Any

from pulseloco.transformers import _agreement


class Clock:
    """The run's *step* is `every` for each of its outer steps, and this site's since the last.

    A site that is slow or new jumps to it. One that trains on while the run stands still, as during
    an outage, holds its schedule. Its global_step must still rise, since TRL and checkpoints tell
    steps apart by it, so max_steps rises with it.
    """

    def __init__(self, trainer: Any, every: int, overlap: int, outer_steps: int) -> None:
        self._trainer, self.every, self._overlap = trainer, every, overlap
        self._scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        self._outer_steps = outer_steps
        self._held: tuple[Any, list[Any]] | None = None  # the scheduler's state, and the rates
        self.end: int = trainer.state.max_steps
        self.epoch_steps: int = _agreement.epoch_steps(trainer) or self.end
        self.step = 0
        trainer.state.num_train_epochs = -(-self.end // self.epoch_steps)
        self._move_to(max(trainer.state.global_step, outer_steps * every))

    def sites_step(self, outer_steps: int) -> int:
        """The step at which sites take an outer step. With overlap, they have trained on since."""
        return outer_steps * self.every + self._overlap if outer_steps else 0

    def _last_step(self) -> int:
        """Before the run's next outer step."""
        return self.sites_step(self._outer_steps + 1) - 1

    def _move_to(self, step: int) -> None:
        trainer, state, scheduler = self._trainer, self._trainer.state, self._scheduler
        is_over = self.sites_step(self._outer_steps) >= self.end
        self.step = self.end if is_over else min(step, self._last_step(), self.end)
        skipped = max(self.step - state.global_step, 0)
        state.global_step += skipped
        state.max_steps = self.end + state.global_step - self.step
        state.epoch = self.step / self.epoch_steps
        # The Trainer divides its sums of losses by the steps since these.
        for name in "_globalstep_last_logged", "_initial_global_step":
            setattr(trainer, name, getattr(trainer, name, 0) + skipped)

        groups = scheduler.optimizer.param_groups
        if self._held and scheduler.last_epoch > self.step:
            scheduler.load_state_dict(copy.deepcopy(self._held[0]))
            for group, rate in zip(groups, self._held[1], strict=True):
                group["lr"] = copy.copy(rate)
        with warnings.catch_warnings():  # a newcomer's optimizer has yet to take a step
            warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")
            for _ in range(self.step - scheduler.last_epoch):
                scheduler.step()
        self._held = None
        if self.step == self._last_step():
            self._held = copy.deepcopy((scheduler.state_dict(), [x["lr"] for x in groups]))

    def tick(self, outer_steps: int) -> None:
        """Call it after each inner step, before the Trainer's own callback."""
        args, state, control = self._trainer.args, self._trainer.state, self._trainer.control
        before, has_moved = state.global_step - 1, outer_steps > self._outer_steps
        self._outer_steps = outer_steps
        self._move_to(max(self.step + 1, self.sites_step(outer_steps) * has_moved))

        def is_due(kind: str) -> bool:
            """Whether a multiple of the interval has passed, which a jump may have hidden."""
            steps = getattr(state, f"{kind}_steps")
            is_on = getattr(args, f"{kind}_strategy") == "steps" and steps
            return bool(is_on and state.global_step // steps > before // steps)

        control.should_log |= is_due("logging")
        control.should_evaluate |= is_due("eval") and args.eval_delay <= state.global_step
        control.should_save |= is_due("save")
