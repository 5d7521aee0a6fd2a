"""Sites from join_sites: a fixed, numbered set, whose members all take the same steps."""

import contextlib
import json
import math
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import TrainerState

from pulseloco import ArgumentError, MismatchError, NotFoundError, PulseError, Stats
from pulseloco.torch import OuterOptimizer, connect
from pulseloco.transformers import _agreement, _data, _ranks, _weights
from pulseloco.transformers._checkpoints import Checkpoints
from pulseloco.transformers._turns import Turns


def _is_within_site(group: Any) -> bool:
    """Whether it is made of this torchrun's ranks."""
    try:
        return bool(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):
        return False


def _keep_enough_checkpoints(trainer: Any, options: Mapping[str, Any]) -> None:
    """A site may be a whole round ahead, and must keep one that the others have finished."""
    args, state = trainer.args, trainer.state
    if args.save_total_limit:
        epoch = state.max_steps // max(state.num_train_epochs, 1)
        interval = state.save_steps if args.save_strategy == "steps" else epoch
        lead = options["every"] + options.get("overlap", 0)
        on_sigterm = getattr(args, "enable_jit_checkpoint", False)
        needed = math.ceil(lead / max(interval, 1)) + 2 + on_sigterm
        args.save_total_limit = max(args.save_total_limit, needed)


class JoinedSites:
    is_fixed = True

    def __init__(self, group: Any) -> None:
        if not isinstance(group, dist.ProcessGroup) or _is_within_site(group):
            raise ArgumentError(
                "Trainer runs DDP over its whole torchrun, so each site needs a torchrun of its "
                "own. Pass as `sites` the result of pulseloco.torch.join_run or join_sites"
            )
        self.group, self._site, self._count = group, group.rank(), group.size()
        self.folder, self.salt = f"site-{self._site}", str(self._site or "")
        self._shared_data: object = None  # the fingerprint of what was dealt out
        self._share: object = None
        self._is_stopping = False  # and all sites know it
        self.has_left = False

    def _gather(self, value: Any) -> list[Any]:
        """Return the value of this rank's counterpart at each site, as JSON gives it back."""
        with connect(self.group) as comm:
            return list(map(json.loads, comm.allgather(json.dumps(value).encode())))

    def _gather_all(self, value: Any) -> list[tuple[int, Any]]:
        """Return the value of every rank of every site, with that site's number."""
        by_site = self._gather(_ranks.gather(value))
        return [(site, each) for site, values in enumerate(by_site) for each in values]

    def pushes_to_hub(self) -> bool:
        return self._site == 0

    def turns(self, publisher: Any) -> Turns | None:
        return Turns(publisher) if self._site == 0 else None

    def share_data(self, trainer: Any) -> None:
        if self._count > 1:
            self._shared_data = "none"
            if (whole := trainer.train_dataset) is not None:
                self._shared_data = _data.describe(whole, trainer.args)
                trainer.train_dataset = _data.share_of(whole, self._site, self._count)
            self._share = trainer.train_dataset

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with contextlib.suppress(PulseError):
                self._gather_all((type(error).__name__, str(error)))
            raise
        for site, failure in self._gather_all(None):
            if failure:
                raise _ranks.error_like(failure[0], f"site {site}: {failure[1]}")

    def find_checkpoint(self, checkpoints: Checkpoints, asked: Path | bool | None) -> Path | None:
        with self.failing_together():
            own = checkpoints.finished() if asked is True else []
            own = [checkpoints.identify(asked)] if isinstance(asked, Path) else own
        found = self._gather_all((own, checkpoints.jobs_yet_to_save(), isinstance(asked, Path)))
        saved = [set(map(tuple, each[0])) for _, each in found]
        if common := set.intersection(*saved):
            return asked if isinstance(asked, Path) else checkpoints.folder_of(max(common)[0])
        if not any(saved):
            return None
        # If a rank has yet to save its first checkpoint, the sites never had one in common.
        unsaved = [set(each[1]) for _, each in found]
        jobs = [{job for _, job in x} | y for x, y in zip(saved, unsaved, strict=True)]
        if set.intersection(*jobs) & set.union(*unsaved) and not any(x[2] for _, x in found):
            _ranks.warn("some sites did not finish the first checkpoint, so training starts anew")
            return None
        steps = {f"site {site}": sorted(step for step, _ in each[0]) for site, each in found}
        raise NotFoundError(
            f"the sites have no checkpoint of one job in common. They would resume from steps "
            f"{steps}, and this one looked in {checkpoints.folder}. Give all the same "
            "resume_from_checkpoint, and restore what is missing. If that is lost, load the model "
            "of one checkpoint at all sites, and train it in a new output_dir"
        )

    def _require_own_data(self, trainer: Any) -> None:
        """A train_dataset that was assigned after construction must not undo the sharing."""
        own, is_shared = trainer.train_dataset, trainer.train_dataset is self._share
        with self.failing_together():
            if own is None:
                raise ArgumentError(
                    "there is no train_dataset to share among the sites. Give each its own data, "
                    "and pass split_data=False"
                )
            mark = None if is_shared else _data.fingerprint(own)
        if any(_ranks.gather(self._gather(mark).count(mark) > 1 and mark is not None)):
            raise ArgumentError(
                "train_dataset was replaced by one that other sites have too. split_data shares "
                "only the dataset that the constructor is given"
            )

    def training(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def begin(
        self, trainer: Any, options: Mapping[str, Any], saved: Any
    ) -> tuple[OuterOptimizer, str]:
        self._is_stopping = self.has_left = False
        with self.failing_together():
            outer = _weights.make_optimizer(trainer, {"group": self.group, **options})
            if saved is not None and saved.get("sites", self._count) != self._count:
                raise MismatchError(
                    f"the checkpoint is of {saved['sites']} sites, and this job has {self._count}, "
                    "so unsent updates and shares of the data would be lost. Start as many, or "
                    "load one checkpoint's model at all sites, and train it in a new output_dir"
                )
            own = _agreement.terms_of(trainer, outer, options, saved, self._shared_data)
        everyones = self._gather(own)
        with self.failing_together():
            _agreement.require_one_job(everyones)
        if self._shared_data is not None:
            self._require_own_data(trainer)
        _keep_enough_checkpoints(trainer, options)
        if saved is None:
            outer.regroup(self.group)  # new layers may have had other random numbers
        else:
            with self.failing_together():
                outer.load_state_dict(saved)
        return outer, str(self._gather_all(secrets.token_hex(4))[0][1])

    def plan_epoch(self, trainer: Any, given: dict[str, Any]) -> dict[str, Any] | None:
        return given

    def place_in_data(self) -> None:
        return None

    def record(self, metrics: Mapping[str, Any]) -> None:
        pass

    def logs(self) -> dict[str, float]:
        return {}

    def _agree_to_stop(self, *, wants_to: bool) -> bool:
        """After a mismatch, return whether its cause is that some site has stopped.

        Asking at every round would cost a round trip, and undo overlap. So a site that stops just
        calls `finish`, which fails the others' next round and loses nothing.
        """
        if self._is_stopping:
            return False
        wishes = self._gather(wants_to)
        self._is_stopping = any(wishes)
        if self._is_stopping and not wants_to:
            _ranks.warn(f"site {wishes.index(True)} has stopped training, so all sites stop")
        return self._is_stopping

    def step(self, outer: OuterOptimizer, trainer: Any) -> Stats | None:
        try:
            return outer.after_inner_step()
        except MismatchError:
            if not self._agree_to_stop(wants_to=False):
                raise
        return None

    def is_over(self, state: TrainerState) -> bool:
        return self._is_stopping or state.global_step >= state.max_steps

    def training_step(self, outer: OuterOptimizer, state: TrainerState, *, is_last: bool) -> int:
        return min(state.global_step, state.max_steps)

    def finish(self, outer: OuterOptimizer) -> Stats | None:
        try:
            return outer.finish()
        except MismatchError:
            if not self._agree_to_stop(wants_to=True):
                raise
        return outer.finish()

    def leave(self, outer: OuterOptimizer) -> None:
        """The others fail once this process ends, so that all restart, and none reports success."""
        self.has_left = True
        outer.close()
