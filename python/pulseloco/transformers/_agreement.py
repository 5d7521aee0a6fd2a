"""What shows that sites do one job: their settings, their weights and their data."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers.trainer_utils import has_length

from pulseloco import MismatchError, sync
from pulseloco.torch import OuterOptimizer
from pulseloco.transformers import _adapters, _weights

Terms = dict[str, Any]  # as JSON can hold it

# What compiling and activation checkpointing add to names. Each site may choose those for itself.
WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")
# Batch sizes are not among them, since sites' hardware may differ, nor are names for loggers.
SHARED_ARGUMENTS = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
    "weight_decay",
)


def _digest(tensor: Any) -> list[int]:
    """Hash this rank's elements. A quantised tensor is hashed by its parts."""
    held = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()
    if hasattr(held, "__tensor_flatten__"):
        return [x for part in held.__tensor_flatten__()[0] for x in _digest(getattr(held, part))]
    flat = held.to_dense().cpu().contiguous().as_strided((held.numel(),), (1,))
    return [sync.digest({"bytes": flat.view(torch.uint8)})]


def epoch_steps(trainer: Any) -> int | None:
    batches = trainer.callback_handler.train_dataloader
    together = trainer.args.gradient_accumulation_steps
    return math.ceil(len(batches) / together) if has_length(batches) else None


def shared_settings(trainer: Any, options: Mapping[str, Any]) -> Terms:
    """Runs store these as texts, so they must never change."""
    kinds = (x for x in type(trainer).__mro__ if x.__module__.startswith(("trl.", "transformers.")))
    settings = {"Trainer": next(kinds).__name__}
    settings |= {"every": options["every"], "overlap": options.get("overlap", 0)}
    for name in SHARED_ARGUMENTS:
        value = getattr(trainer.args, name, None)
        value = getattr(value, "value", value)
        value = sorted(value.items()) if isinstance(value, dict) else value or 0
        settings[name] = f"{value:.9g}" if isinstance(value, int | float) else str(value or 0)
    if adapters := _adapters.describe(trainer.model):
        settings["the adapter's configuration"] = adapters
    return settings


def adapted_digests(model: torch.nn.Module) -> dict[str, str]:
    """Collective over the site. Hash the weights below adapters, the same in any sharding."""
    adapted, digests = _weights.adapted_weights(model), {}
    for name, each in model.named_parameters():
        if id(each) in adapted:
            whole = each.full_tensor() if hasattr(each, "full_tensor") else each
            digests[f"the frozen {WRAPPERS.sub('', name)}"] = f"{sum(_digest(whole)):016x}"
    return digests


def terms_of(
    trainer: Any, outer: OuterOptimizer, options: Mapping[str, Any], saved: Any, data: object
) -> Terms:
    """For fixed sites. `data` describes the dataset that they share, if they share one."""
    state, settings = trainer.state, shared_settings(trainer, options)
    settings["split_data"] = data is not None
    settings["average_buffers"] = bool(options.get("average_buffers"))
    for name in "lr", "momentum", "dither", "mantissa_bits", "gate_scale":
        settings[f"outer {name}"] = float(getattr(outer, name))
    settings |= {"max_steps": state.max_steps, "first step": state.global_step}
    settings["save_strategy"] = trainer.args.save_strategy
    if trainer.args.save_strategy == "steps":
        settings["save_steps"] = state.save_steps
    elif trainer.args.save_strategy == "epoch":
        settings['the steps between saves with save_strategy="epoch"'] = epoch_steps(trainer)
    parameters = {WRAPPERS.sub("", name): x for name, x in trainer.model.named_parameters()}
    frozen = {name: _digest(x) for name, x in parameters.items() if not x.requires_grad}
    # After a resume, each site has its own trained weights, and the checkpoints show the job.
    compared = parameters.keys() - frozen.keys() if saved is None else ()
    trained = {name: _digest(parameters[name]) for name in compared}
    sizes = {name: each.numel() for name, each in parameters.items()}
    return dict(settings=settings, data=data, sizes=sizes, frozen=frozen, trained=trained)


def _differing(ours: Terms, theirs: Terms) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def _complaint(ours: Terms, theirs: Terms) -> str | None:
    if names := _differing(ours["sizes"], theirs["sizes"]):
        return f"their models' parameters, such as {names[0]}. Load the same model at all"
    if names := _differing(ours["settings"], theirs["settings"]):
        pairs = (f"{x} ({ours['settings'].get(x)} and {theirs['settings'].get(x)})" for x in names)
        return f"{', '.join(pairs)}. Give all the same"
    if names := _differing(ours["frozen"], theirs["frozen"]):
        return f"frozen weights, such as {names[0]}. Load and freeze the same ones at all"
    # A new head or adapter may have had other random numbers, and is taken from site 0.
    names = _differing(ours["trained"], theirs["trained"])
    if 2 * sum(ours["sizes"][name] for name in names) > sum(ours["sizes"].values()):
        return (
            f"most of their weights, such as {min(names)}. Load the same model at all, or call "
            "set_seed with one seed before you make a new one"
        )
    if ours["data"] != theirs["data"]:
        return (
            f"the train_dataset that split_data would share ({ours['data']} and {theirs['data']}). "
            "Give all the same examples in the same order, or their own and split_data=False"
        )
    return None


def require_one_job(by_site: list[Terms]) -> None:
    for site, theirs in enumerate(by_site):
        if complaint := _complaint(by_site[0], theirs):
            raise MismatchError(
                f"sites 0 and {site} differ in {complaint}. Unrelated jobs need an address each"
            )
