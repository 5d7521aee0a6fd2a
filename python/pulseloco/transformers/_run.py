"""Sites from join_run, which come and go, and take as many steps as they have time for."""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from pulseloco import ArgumentError, MismatchError, NotFoundError, Stats
from pulseloco.torch import OuterOptimizer, Run
from pulseloco.transformers import _agreement, _checkpoints, _data, _ranks, _weights
from pulseloco.transformers._checkpoints import Checkpoints
from pulseloco.transformers._clock import Clock, find_origin
from pulseloco.transformers._place import Place
from pulseloco.transformers._sigterm import Sigterm
from pulseloco.transformers._turns import SharedTurns, Turns

METRICS = "loss", "reward", "eval_loss", "eval_reward"


def _folder_of(site: str) -> str:
    """A name is any text, so one that is not plain is followed by its hash."""
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", site)
    mark = "" if plain == site else "+" + hashlib.sha256(site.encode()).hexdigest()[:12]
    return f"site-{plain}{mark}"


class RunSites:
    is_fixed = False
    _clock: Clock
    _place: Place

    def __init__(self, run: Run) -> None:
        self._run = run
        self.folder, self.salt, self.has_left = _folder_of(run.site), "", False
        self._shuffles = False
        self._adapted: dict[str, str] | None = None  # from before any merging has rounded them
        self._checkpoint: Path | None = None
        self._outer: OuterOptimizer | None = None  # during training
        self._has_warned_of_ends = False
        self._turns: SharedTurns | None = None
        self._sigterm = Sigterm()
        self._batches: Any = None

    def pushes_to_hub(self) -> bool:
        raise ArgumentError(
            "with push_to_hub, every site of the run would push its own weights. Turn it off, and "
            "call trainer.push_to_hub() at one site when train has returned"
        )

    def turns(self, publisher: Any) -> Turns:
        self._turns = SharedTurns(publisher, self._run)
        return self._turns

    def share_data(self, trainer: Any) -> None:
        self._shuffles = True
        if isinstance(trainer.train_dataset, IterableDataset):
            raise ArgumentError(
                "a stream cannot be put in an order of each site's own, nor dealt out to sites "
                "that come and go. Give each site its own files, and pass split_data=False"
            )

    def failing_together(self) -> contextlib.AbstractContextManager[None]:
        return _ranks.failing_together()

    def _job_prefix(self) -> str:
        """Only as many ranks as saved a checkpoint can load it."""
        return f"of{len(_ranks.gather(None))}x"

    def find_checkpoint(self, checkpoints: Checkpoints, asked: Path | bool | None) -> Path | None:
        prefix, own = self._job_prefix(), {}
        with self.failing_together():
            if asked is None or asked is True:
                own = {each: checkpoints.folder_of(each[0]) for each in checkpoints.finished()}
            elif asked and asked.exists():
                try:
                    own = {checkpoints.identify(asked): asked}
                except (NotFoundError, OSError, ValueError):
                    if asked.parent.resolve() != checkpoints.folder.resolve():
                        raise  # it is no half-written one of this site's
        everyones = _ranks.gather(set(own))
        self._checkpoint = None
        for step, job in sorted(set.intersection(*everyones), reverse=True):
            fits = job.startswith(prefix) or not job.startswith("of")
            if all(_ranks.gather(fits and _checkpoints.is_whole(own[step, job]))):
                self._checkpoint = own[step, job]
                return self._checkpoint
        if any(everyones) or isinstance(asked, Path):
            place = asked if isinstance(asked, Path) else checkpoints.folder
            _ranks.warn(f"{place} has no whole checkpoint for these ranks; the site joins without")
        return None

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self._sigterm = Sigterm()
        try:
            yield
        except Exception as error:
            if not (self._sigterm.has_come and self._outer):
                raise
            # The signal has probably ended a process that the step needed, such as a data loader's.
            _ranks.warn(f"a step failed after SIGTERM, so the site leaves at once: {error!r}")
            self.leave(self._outer)
        finally:
            self._outer = None
            self._sigterm.stop_watching()
        self._sigterm.pass_on()

    def _describe_data(self, trainer: Any) -> str:
        if not self._shuffles:
            return "each site's own"
        self.share_data(trainer)  # the dataset may have been replaced
        if trainer.train_dataset is None:
            raise ArgumentError(
                "there is no train_dataset to put in an order of this site's own. Give each site "
                "its own data, and pass split_data=False"
            )
        is_ordered = getattr(trainer.args, "train_sampling_strategy", None) == "sequential"
        if is_ordered or getattr(trainer, "shuffle_dataset", True) is False:
            _ranks.warn(
                "train_dataset is shuffled, since all sites would otherwise draw the same batches. "
                "To keep an order, give each site its own data, and pass split_data=False"
            )
        return _data.describe(trainer.train_dataset, trainer.args)

    def _set_terms(self, trainer: Any, options: Mapping[str, Any]) -> None:
        """max_steps is not among them, so that a finished run can be trained further."""
        if self._adapted is None:
            self._adapted = _agreement.adapted_digests(trainer.model)
        with self.failing_together():
            terms = _agreement.shared_settings(trainer, options) | self._adapted
            terms["train_dataset, which may differ only with split_data=False,"] = (
                self._describe_data(trainer)
            )
            terms["an epoch's length, which may differ only with max_steps,"] = (
                "unused" if trainer.args.max_steps > 0 else _agreement.epoch_steps(trainer)
            )
        self._run.terms.update({name: str(each) for name, each in _ranks.gather(terms)[0].items()})

    def begin(
        self, trainer: Any, options: Mapping[str, Any], saved: Any
    ) -> tuple[OuterOptimizer, str]:
        run = self._run
        self._set_terms(trainer, options)
        try:
            outer = _weights.make_optimizer(trainer, {"group": run, "resume": saved, **options})
        except (ArgumentError, MismatchError, NotFoundError) as error:
            if saved is None or not re.search("checkpoint|state_dict", str(error)):
                raise
            raise type(error)(
                f"{self._checkpoint} cannot be resumed: {error}. Nothing has been overwritten. To "
                "join without it, move that site's folder away, or give another output_dir"
            ) from None
        self._outer = outer
        self._sigterm.watch()
        self.salt, self.has_left, self._batches = f"{run.joins} {run.round} {run.site}", False, None
        self._start_clock(trainer, options["every"], options.get("overlap", 0), outer.steps)
        self._place = Place(trainer, self._clock.step, saved and saved.get("place in data"))
        if self._turns:
            self._turns.begin(options["every"], self._clock.sites_step(outer.steps))
        return outer, self._job_prefix() + _ranks.gather(secrets.token_hex(4))[0]

    def _start_clock(self, trainer: Any, every: int, overlap: int, outer_steps: int) -> None:
        with self.failing_together():
            found: Any = None if _ranks.rank() else find_origin(self._run, every, overlap)
        origin, ended_with = _ranks.gather(found)[0]
        end = trainer.state.max_steps
        if ended_with is not None and end <= ended_with:  # even if it was stopped before that
            end = min(end, origin.first_step)
        self._clock = Clock(trainer, every, overlap, outer_steps, origin, end)
        if self.is_over(trainer.state):
            enough = ended_with or max(end, self._clock.sites_step(outer_steps))
            _ranks.warn(
                f"the run has reached its step {end}, so this site only takes its model. To train "
                f"further, set max_steps above {enough}"
            )

    def _own_batches(self, trainer: Any) -> Any:
        """The Trainer made its loader before the site had joined, and so had a salt."""
        whole = trainer.train_dataset
        trainer.train_dataset = _data.shuffled(whole, f"{trainer.args.seed} {self.salt}")
        try:
            return trainer.get_train_dataloader()
        finally:
            trainer.train_dataset = whole

    def plan_epoch(self, trainer: Any, given: dict[str, Any]) -> dict[str, Any] | None:
        if self.is_over(trainer.state):
            return None
        if self._batches is None:
            own = self._own_batches(trainer) if self._shuffles else given["train_dataloader"]
            self._batches = trainer.callback_handler.train_dataloader = own
        return self._place.plan_epoch(given, self._batches)

    def place_in_data(self) -> dict[str, int]:
        return self._place.state(self._clock.step)

    def record(self, metrics: Mapping[str, Any]) -> None:
        self._run.record({name: each for name, each in metrics.items() if each is not None})

    def logs(self) -> dict[str, float]:
        run = self._run
        logs = {"round": run.round, "sites": len(run.sites), "idle_share": run.idle_share}
        logs |= {name: run.metrics[name] for name in METRICS if name in run.metrics}
        return {f"outer/{name}": each for name, each in logs.items()}

    def _compare_ends(self) -> None:
        """A difference is no error, since sites that restart with a new max_steps do so in turn."""
        run, own = self._run, self._clock.end
        mean = run.metrics.get("max_steps", own)
        if abs(mean - own) > 1e-6 * own and len(run.sites) > 1 and not self._has_warned_of_ends:
            self._has_warned_of_ends = True
            _ranks.warn(
                f"max_steps is {own} at this site, and {mean:g} on average over the run's sites. "
                "Their learning rates may differ, and those that end first wait for the others"
            )

    def step(self, outer: OuterOptimizer, trainer: Any) -> Stats | None:
        stats = None
        origin = {name: each for name, each in self._clock.origin._asdict().items() if each}
        self._run.record(origin, max_steps=self._clock.end)
        with self._sigterm.waiting():
            stats = outer.after_inner_step()
        if stats is not None:
            self._compare_ends()
        self._clock.tick(outer.steps)
        self._place.steps += 1
        if self._sigterm.is_agreed:
            self.leave(outer)
            control, args = trainer.control, trainer.args
            control.should_training_stop, control.should_evaluate = True, False
            control.should_save = args.save_strategy != "no" or args.enable_jit_checkpoint
        return stats

    def is_over(self, state: Any) -> bool:
        return self._clock.step >= self._clock.end

    def training_step(self, outer: OuterOptimizer, state: Any, *, is_last: bool) -> int:
        """It is the same at all sites, and greater for the last θ than for any before it."""
        clock = self._clock
        if is_last:
            return min(clock.sites_step(outer.steps), clock.end)
        return clock.shared_step(outer.steps)

    def finish(self, outer: OuterOptimizer) -> Stats | None:
        if self._clock.step < self._clock.end and set(self._run.sites) - {self._run.site}:
            _ranks.warn("this site has stopped training, and follows the run until the others do")
        stats = None
        with self._sigterm.waiting():
            stats = outer.finish()
        if self._sigterm.has_ended_a_wait:
            self.leave(outer)
        return stats

    def leave(self, outer: OuterOptimizer) -> None:
        self.has_left = True
        outer.close()
