"""The callback that takes a Trainer's outer steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from pulseloco import Stats, sync
from pulseloco.torch import OuterOptimizer
from pulseloco.transformers import _inner, _ranks, _seeds
from pulseloco.transformers._checkpoints import Checkpoints, has_weights
from pulseloco.transformers._publishing import Publishing
from pulseloco.transformers._sites import Sites


class Rounds(transformers.TrainerCallback):
    """Serves one call of `train`. It must be the first callback, since others copy the model."""

    outer: OuterOptimizer

    def __init__(
        self,
        trainer: Any,
        sites: Sites,
        options: Mapping[str, Any],
        publisher: sync.Publisher | None,
        resume_from: Path | None,
    ) -> None:
        self.resume_from = resume_from
        self.checkpoints = Checkpoints(Path(trainer.args.output_dir))
        self.unlogged: list[Stats] = []  # those of all the site's ranks
        self._trainer, self._sites, self._options = trainer, sites, dict(options)
        self._publisher = publisher
        self._publishing: Publishing | None = None
        self._unpublished: int | None = None  # the training step at which θ last took a step
        self._final_state: Mapping[str, Any] = {}  # to undo a step past the end with
        self._is_seeded = self._has_finished = self._is_preempted = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        publisher = None if _ranks.rank() else self._publisher
        has_publisher = _ranks.gather(publisher is not None)[0]
        with self._sites.failing_together():
            saved = self.resume_from and self.checkpoints.read(self.resume_from)
            if self.resume_from:
                _inner.resume_schedule(self._trainer, self.resume_from)
            if has_publisher:
                turns = self._sites.turns(publisher) if publisher else None
                self._publishing = Publishing(self._trainer, turns)
        self.outer, job = self._sites.begin(self._trainer, self._options, saved)
        self.checkpoints.begin(job, self.resume_from)
        if self.resume_from and state.global_step >= state.max_steps and self._sites.is_fixed:
            self._final_state = self.outer.state_dict()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """This follows any on_train_begin that sets a seed, and precedes a checkpoint's seeds."""
        if self._sites.salt and not self._is_seeded:
            _seeds.set_apart(self._sites.salt, args.device)
        self._is_seeded = True

    def is_past_the_end(self, state: Any) -> bool:
        """Trainer takes a step even from the checkpoint of a job that had finished."""
        return self.resume_from is not None and state.global_step > state.max_steps

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self.is_past_the_end(state):
            self.outer.load_state_dict(self._final_state)
            return
        steps = self.outer.steps
        self._record(self._sites.step(self.outer, self._trainer))
        if self._sites.has_left:
            return
        if self._sites.is_over(state):
            control.should_training_stop = True
            self._finish()  # now, so that the last checkpoint has the shared model
            return
        if self.outer.steps > steps:
            self._unpublished = self._sites.training_step(self.outer, state, is_last=False)
        if self._unpublished is not None and self._publish(self._unpublished):
            self._unpublished = None

    def _finish(self) -> None:
        if not self._has_finished and not self._sites.has_left:
            self._record(self._sites.finish(self.outer))
        self._has_finished = True

    def _record(self, stats: Stats | None) -> None:
        if stats is not None:
            self.unlogged += _ranks.gather(stats)

    def _publish(self, training_step: int, *, is_last: bool = False) -> bool:
        """Returns False if it has to be tried again."""
        publishing = self._publishing
        return not publishing or publishing.begin(self.outer, training_step, is_last=is_last)

    def _wait_for_publisher(self) -> None:
        if self._publishing is not None:
            self._publishing.wait()

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """A site that a callback has stopped finishes only here.

        So its last checkpoint has no extra outer step, and resumes as if it had never stopped.
        """
        if any(_ranks.gather(self._is_preempted)) and not self._has_finished:
            self._sites.leave(self.outer)
        self._finish()
        if self._sites.has_left:
            return
        self.checkpoints.unmark()
        self._wait_for_publisher()
        self._publish(self._sites.training_step(self.outer, state, is_last=True), is_last=True)
        self._wait_for_publisher()

    def save(self, step: int, *, is_preempted: bool) -> None:
        # After SIGTERM the ranks may save at different steps, so they must not wait for each other.
        is_compact = (
            not is_preempted
            and _ranks.gather(
                not _ranks.rank()
                and has_weights(self.checkpoints.folder_of(step), self._trainer.model)
            )[0]
        )
        own = {"optim": _inner.kind(self._trainer), "place in data": self._sites.place_in_data()}
        self.checkpoints.save(step, self.outer.state_dict(compact=is_compact) | own)
        self._is_preempted |= is_preempted
        if not is_preempted:  # for then the other sites save at other steps, or not at all
            self.checkpoints.unmark()
