"""PULSELoCo for Hugging Face's Trainer and its subclasses, such as TRL's GRPOTrainer."""

import copy
import itertools
import json
import math
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from pulseloco import ArgumentError, MismatchError, NotFoundError, Stats, sync
from pulseloco.torch import OuterOptimizer, connect

__all__ = ["DiLoCoMixin"]


class _EveryNth(torch.utils.data.IterableDataset[Any]):
    def __init__(self, examples: Any, first: int, stride: int) -> None:
        self._examples, self._first, self._stride = examples, first, stride

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._examples, self._first, None, self._stride)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._examples, "set_epoch"):
            self._examples.set_epoch(epoch)


class _SizedEveryNth(_EveryNth):
    """Leaves out the last few examples, so that all sites get as many."""

    def __len__(self) -> int:
        return len(self._examples) // self._stride

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(super().__iter__(), len(self))


def _share_of(dataset: Any, site: int, sites: int) -> Any:
    """Deal the examples out in turn. The last turn wraps around, so all sites get as many."""
    if hasattr(dataset, "filter") and isinstance(dataset, torch.utils.data.IterableDataset):
        from datasets.distributed import split_dataset_by_node  # type: ignore[import-untyped]

        return split_dataset_by_node(dataset, site, sites)
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return (_SizedEveryNth if hasattr(dataset, "__len__") else _EveryNth)(dataset, site, sites)
    size = len(dataset)
    indices = [index % size for index in range(site, math.ceil(size / sites) * sites, sites)]
    if hasattr(dataset, "select"):
        return dataset.select(indices)
    return torch.utils.data.Subset(dataset, indices)


def _gather_in_site(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def _is_within_site(group: Any) -> bool:
    """Whether it is made of this torchrun's ranks."""
    try:
        return bool(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):
        return False


class _Rounds(transformers.TrainerCallback):
    """Takes a Trainer's outer steps, and keeps their state in its checkpoints."""

    def __init__(self, sites: Any, options: Mapping[str, Any], publisher: Any) -> None:
        self.outer: OuterOptimizer | None = None
        self.resume_from: Path | None = None
        self.unlogged: list[Stats] = []  # those of all the site's ranks
        self._sites, self._options, self._publisher = sites, options, publisher
        self._rank = dist.get_rank() if dist.is_initialized() else 0  # within the site
        self._has_finished = False
        # A random name for this run, by which sites tell their checkpoints from an earlier run's.
        self._run = ""

    def _gather(self, value: Any) -> list[Any]:
        """Collective. Return the values of all ranks of all sites, as JSON gives them back."""
        with connect(self._sites) as comm:
            by_site = comm.allgather(json.dumps(_gather_in_site(value)).encode())
        return [each for values in by_site for each in json.loads(values)]

    def _state_files(self, folder: Path, pattern: str = "") -> list[Path]:
        return list(folder.glob(f"{pattern}pulseloco-{self._rank}-*.pt"))

    def last_common_checkpoint(self, folder: Path) -> str | None:
        """Collective. Return the last checkpoint that all sites finished, or None to start anew."""
        own = {
            (int(step), file.stem.rpartition("-")[2])
            for file in self._state_files(folder, "checkpoint-*/")
            if (step := file.parent.name.removeprefix("checkpoint-")).isdigit()
        }
        everyones = [set(map(tuple, each)) for each in self._gather(list(own))]
        if common := set.intersection(*everyones):
            return str(folder / f"checkpoint-{max(common)[0]}")
        if len({step for each in everyones for step, _ in each}) > 1:
            steps = [sorted(step for step, _ in each) for each in everyones]
            raise NotFoundError(
                f"the sites have no checkpoint in common; their ranks have steps {steps}, and this "
                f"one looked in {folder}"
            )
        return None  # no site got further than the first, and some did not finish that

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        plans = self._gather((state.global_step, state.max_steps, secrets.token_hex(4)))
        if len(spans := {tuple(plan[:2]) for plan in plans}) > 1:
            raise MismatchError(
                f"the sites would train over different steps, {sorted(spans)}; give all the same "
                "max_steps, and resume all from the same step"
            )
        self._run, self._has_finished = plans[0][2], False
        self._keep_enough_checkpoints(args, state)
        inner = getattr(objects["optimizer"], "optimizer", objects["optimizer"])
        options = {"masters": inner, **self._options}
        self.outer = OuterOptimizer(objects["model"], group=self._sites, **options)
        if self.resume_from is not None:
            self.outer.load_state_dict(self._read_state(self.resume_from))
            return
        self.outer.regroup(self._sites)  # new layers may have had other random numbers
        if site := self._sites.rank():
            transformers.set_seed(args.seed + site * args.world_size + self._rank)

    def _read_state(self, folder: Path) -> Any:
        files = self._state_files(folder)
        if not all(found := _gather_in_site(bool(files))):
            raise NotFoundError(f"{folder} has no pulseloco state for rank {found.index(False)}")
        return torch.load(files[0], map_location="cpu", weights_only=True, mmap=True)

    def _keep_enough_checkpoints(self, args: Any, state: Any) -> None:
        """A site may be a whole round ahead, and must keep one that the others have finished."""
        if args.save_total_limit:
            epoch = state.max_steps // max(state.num_train_epochs, 1)
            interval = state.save_steps if args.save_strategy == "steps" else epoch
            lead = self._options["every"] + self._options.get("overlap", 0)
            needed = math.ceil(lead / max(interval, 1)) + 2
            args.save_total_limit = max(args.save_total_limit, needed)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        assert self.outer is not None
        if state.global_step > state.max_steps and self.resume_from is not None:
            # Trainer takes a step even from the checkpoint of a run that had finished. Undo it.
            self.outer.load_state_dict(self._read_state(self.resume_from))
            control.should_save = False
            return
        steps, self._has_finished = self.outer.steps, False
        self._record(self.outer.after_inner_step())
        if control.should_training_stop:  # now, so that the last checkpoint has the shared model
            self._finish(self.outer)
        self._publish_if_past(steps, objects["model"])

    def _finish(self, outer: OuterOptimizer) -> None:
        if not self._has_finished:
            self._record(outer.finish())
        self._has_finished = True

    def _record(self, stats: Stats | None) -> None:
        if stats is not None:
            self.unlogged += _gather_in_site(stats)

    def _publish_if_past(self, steps: int, model: torch.nn.Module) -> None:
        assert self.outer is not None
        if self._publisher is None or self.outer.steps <= steps or self._sites.rank() != 0:
            return
        is_sharded = any(hasattr(each, "to_local") for each in model.parameters())
        if is_sharded or self._rank == 0:
            self._publisher.publish(model)

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        assert self.outer is not None
        steps = self.outer.steps
        self._finish(self.outer)  # if training stopped early
        self._publish_if_past(steps, objects["model"])

    def forget(self, folder: Path) -> None:
        for file in self._state_files(folder):
            file.unlink()

    def save(self, folder: Path) -> None:
        """The file appears whole and after the Trainer's, so it marks a finished checkpoint."""
        assert self.outer is not None
        folder.mkdir(parents=True, exist_ok=True)
        file = folder / f"pulseloco-{self._rank}-{self._run}.pt"
        torch.save(self.outer.state_dict(), file.with_suffix(".part"))
        file.with_suffix(".part").replace(file)


class DiLoCoMixin:
    """Makes a Trainer one site of a DiLoCo job. List it before the Trainer in a class's bases.

    The Trainer's DDP or FSDP stays within the site. Its output goes to `output_dir`/site-N.

    Args:
        sites: The result of `pulseloco.torch.join_sites`.
        outer_options: Keyword arguments for `OuterOptimizer`, of which `every` is required.
        split_data: Whether each site takes its share of `train_dataset`. Turn it off if the sites
            have different data already.
        publisher: If given, site 0 publishes its model after each outer step.
    """

    args: Any
    state: Any
    train_dataset: Any

    def __init__(
        self,
        *arguments: Any,
        sites: Any,
        outer_options: Mapping[str, Any],
        split_data: bool = True,
        publisher: sync.Publisher | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(sites, dist.ProcessGroup) or _is_within_site(sites):
            raise ArgumentError(
                "Trainer runs DDP over its whole torchrun, so each site needs a torchrun of its "
                "own. Pass sites=pulseloco.torch.join_sites(address, site, site_count)"
            )
        if not outer_options.get("every"):
            raise ArgumentError('outer_options needs "every", the inner steps in an outer step')
        super().__init__(*arguments, **options)
        if self.args.load_best_model_at_end:
            raise ArgumentError(
                "load_best_model_at_end would leave each site with another model; turn it off"
            )
        self.args = args = copy.copy(self.args)
        args.output_dir = str(Path(args.output_dir, f"site-{sites.rank()}"))
        Path(args.output_dir).mkdir(parents=True, exist_ok=True)
        if split_data and self.train_dataset is not None and sites.size() > 1:
            self.train_dataset = _share_of(self.train_dataset, sites.rank(), sites.size())
        self._rounds = _Rounds(sites, dict(outer_options), publisher)
        self.add_callback(self._rounds)  # type: ignore[attr-defined]

    @property
    def outer_optimizer(self) -> OuterOptimizer | None:
        """None until training has begun."""
        return self._rounds.outer

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """Collective. With True, resume from the last checkpoint that all sites have, if any."""
        folder = resume_from_checkpoint
        if folder is True:
            folder = self._rounds.last_common_checkpoint(Path(self.args.output_dir))
        self._rounds.resume_from = Path(folder) if folder else None
        return super().train(folder, *arguments, **options)  # type: ignore[misc]

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        """Adds the density and this site's bytes, over the rounds since the last such entry."""
        if self._rounds.unlogged and ("loss" in logs or "train_loss" in logs):
            rounds, self._rounds.unlogged = self._rounds.unlogged, []
            elements = max(sum(each.elements for each in rounds), 1)
            logs["outer/density"] = sum(each.entries_sent for each in rounds) / elements
            logs["outer/bytes_sent"] = sum(each.bytes_sent for each in rounds)
        super().log(logs, *arguments, **options)  # type: ignore[misc]

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        self._rounds.forget(folder)
        super()._save_checkpoint(*arguments, **options)  # type: ignore[misc]
        self._rounds.save(folder)
