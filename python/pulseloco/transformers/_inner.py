"""A Trainer's own optimizer and schedule, when it resumes."""

import warnings
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from pulseloco import ArgumentError, MismatchError


def kind(trainer: Any) -> str:
    """Optimizers of one kind can load each other's state."""
    inner = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer))
    return f"{inner.__name__} of {inner.__module__.partition('.')[0]}"


def scheduler_of(trainer: Any) -> Any:
    return getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)


def advance(scheduler: Any, step: int) -> None:
    with warnings.catch_warnings():  # a new optimizer has yet to take a step
        warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")
        for _ in range(step - scheduler.last_epoch):
            scheduler.step()


def _has_state(checkpoint: Path) -> bool:
    """Which it lacks with save_only_model."""
    return (checkpoint / "scheduler.pt").exists()


def require_same_kind(trainer: Any, checkpoint: Path, saved: str | None) -> None:
    if saved not in (None, kind(trainer)) and _has_state(checkpoint):
        raise MismatchError(
            f"{checkpoint} has the state of another optim: {saved}, and not {kind(trainer)}. Use "
            "that one again, or pass resume_from_checkpoint=False"
        )


def resume_schedule(trainer: Any, checkpoint: Path) -> None:
    """Call it once the Trainer has loaded what the checkpoint has."""
    scheduler = scheduler_of(trainer)
    if not _has_state(checkpoint):
        follows_steps = isinstance(scheduler, LRScheduler) and "layerwise" not in trainer.args.optim
        if not follows_steps or isinstance(scheduler, ReduceLROnPlateau):
            raise ArgumentError(
                f"{checkpoint} was saved with save_only_model, and this learning rate cannot be "
                "worked out from the step. Load its model, and train it in a new output_dir"
            )
        advance(scheduler, trainer.state.global_step)
    elif isinstance(scheduler, LambdaLR):
        # The saved rate is of the old max_steps, and at the end of a schedule it is 0.
        scheduler.last_epoch -= 1
        advance(scheduler, scheduler.last_epoch + 1)
