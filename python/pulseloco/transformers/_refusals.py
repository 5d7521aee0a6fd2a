"""The settings of Trainer and TRL that cannot work across sites."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from pulseloco import ArgumentError, Settings
from pulseloco.torch import OuterOptimizer
from pulseloco.transformers import _inner

DEEPSPEED = "deepspeed keeps the weights where an outer step cannot reach them; use fsdp"
# TRL's callbacks that copy the model, each before its base class, and the settings that say when.
COPIERS = {
    "SyncTeacherModelCallback": ["teacher_sync_steps"],
    "PEFTAdapterEMACallback": ["teacher_sync_steps"],
    "SyncRefModelCallback": ["ref_model_sync_steps"],
    "BEMACallback": ["update_freq", "update_after"],
}


def _class_among(value: object, names: Iterable[str]) -> str | None:
    """As isinstance, without importing TRL."""
    classes = {each.__name__ for each in type(value).__mro__}
    return next(filter(classes.__contains__, names), None)


def _of_arguments(args: Any) -> Iterator[str]:
    if args.load_best_model_at_end:
        yield "load_best_model_at_end would leave each site with another model; turn it off"
    if args.save_strategy == "best":
        yield 'with save_strategy="best", sites would have no checkpoint in common; use "steps"'
    if args.auto_find_batch_size:
        yield "auto_find_batch_size would restart one site's training alone; set the batch size"
    if args.deepspeed:
        yield DEEPSPEED
    if args.optim.startswith("schedule_free"):
        yield "a schedule_free optim has weights of its own, which no outer step moves; use another"
    for name in "use_transformers_continuous_batching", "use_transformers_paged":
        if getattr(args, name, False) and (args.bf16 or args.fp16):
            yield f"{name} rounds the FP32 weights to 16 bits when it generates; turn it off"


def _on_a_run(trainer: Any) -> Iterator[str]:
    if not hasattr(trainer, "_run_epoch"):
        yield "a run needs a later version of transformers; upgrade it"
    scheduler = _inner.scheduler_of(trainer)
    is_given = scheduler is not None
    if _class_among(scheduler, ["ReduceLROnPlateau", "GreedyLR"]) or (
        not is_given and trainer.args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
    ):
        yield (
            "this lr_scheduler_type follows one site's own metrics, which a newcomer to the run "
            "lacks; use a schedule that follows the steps"
        )
    if "layerwise" in trainer.args.optim or (is_given and not isinstance(scheduler, LRScheduler)):
        yield (
            "the schedule of a layerwise optim, or a scheduler that is no LRScheduler, cannot be "
            "brought to the run's step; use another"
        )


def _of_trainer(
    trainer: Any, options: Mapping[str, Any], split_data: bool, is_fixed: bool
) -> Iterator[str]:
    yield from _of_arguments(trainer.args)
    if not is_fixed:
        yield from _on_a_run(trainer)
    if trainer.is_deepspeed_enabled:
        yield DEEPSPEED
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_fsdp_xla_enabled or (plugin and getattr(plugin, "fsdp_version", 1) != 2):
        yield 'only version 2 of fsdp has shards with known places; set fsdp_config={"version": 2}'
    if split_data and _class_among(trainer, ["AsyncGRPOTrainer", "AsyncDistillationTrainer"]):
        yield (
            "an asynchronous trainer hands its whole dataset to a rollout worker; give each site "
            "its own, and pass split_data=False"
        )
    for callback in trainer.callback_handler.callbacks:
        if kind := _class_among(callback, COPIERS):
            steps = (getattr(callback, x, getattr(trainer.args, x, 1)) for x in COPIERS[kind])
            name = "sync_ref_model" if kind == "SyncRefModelCallback" else kind
            if not is_fixed:
                yield (
                    f"{name} keeps a copy of the model's past, which a newcomer to the run lacks; "
                    "turn it off, or use join_sites"
                )
            if options.get("overlap") or any(each % options["every"] for each in steps):
                yield (
                    f"{name} would copy each site's own weights, and not the shared ones; set "
                    f"{' and '.join(COPIERS[kind])} to a multiple of `every`, with no `overlap`"
                )


def check_options(options: Mapping[str, Any]) -> None:
    taken = {"group": "sites", "resume": "resume_from_checkpoint", "named_parameters": "model"}
    names = [*inspect.signature(OuterOptimizer).parameters, *Settings.__annotations__]
    known = [name for name in names if name not in (*taken, "settings")]
    for name in options:
        if name in taken:
            raise ArgumentError(f'outer_options cannot have "{name}"; use `{taken[name]}`')
        if name not in known:
            raise ArgumentError(f"{name!r} is not one of the outer_options: {', '.join(known)}")
    if not options.get("every"):
        raise ArgumentError('outer_options needs "every", the inner steps in an outer step')


def check_arguments(args: Any) -> None:
    """Call it before the Trainer's constructor, which acts on some of them."""
    for reason in _of_arguments(args):
        raise ArgumentError(reason)


def check_trainer(
    trainer: Any, options: Mapping[str, Any], *, split_data: bool, is_fixed: bool
) -> None:
    for reason in _of_trainer(trainer, options, split_data, is_fixed):
        raise ArgumentError(reason)
