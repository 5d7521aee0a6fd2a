"""The settings of Trainer and TRL that cannot work across sites."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pulseloco import ArgumentError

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


def _of_trainer(trainer: Any, options: Mapping[str, Any], split_data: bool) -> Iterator[str]:
    yield from _of_arguments(trainer.args)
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
            if options.get("overlap") or any(each % options["every"] for each in steps):
                name = "sync_ref_model" if kind == "SyncRefModelCallback" else kind
                yield (
                    f"{name} would copy each site's own weights, and not the shared ones; set "
                    f"{' and '.join(COPIERS[kind])} to a multiple of `every`, with no `overlap`"
                )


def check_arguments(args: Any) -> None:
    """Call it before the Trainer's constructor, which acts on some of them."""
    for reason in _of_arguments(args):
        raise ArgumentError(reason)


def check_trainer(trainer: Any, options: Mapping[str, Any], split_data: bool) -> None:
    for reason in _of_trainer(trainer, options, split_data):
        raise ArgumentError(reason)
