"""Makes a Trainer's model fit for an OuterOptimizer."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pulseloco.torch import OuterOptimizer
from pulseloco.transformers import _ranks

HALVES = torch.bfloat16, torch.float16
NORMS = torch.nn.LayerNorm, torch.nn.GroupNorm, torch.nn.modules.batchnorm._NormBase


def give_masters(model: torch.nn.Module, optimizer: Any, *, autocasts: bool) -> None:
    """Make 16-bit trainable weights FP32, in place, unless the optimizer has copies of them."""
    trainable = [x for x in model.parameters() if x.requires_grad and x.dtype in HALVES]
    if optimizer is not None:
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if not stepped <= set(map(id, model.parameters())):
            return
    if not trainable or any(hasattr(each, "to_local") for each in trainable):
        return
    was = trainable[0].dtype
    # Any layer may now get FP32 inputs. It must then be FP32 too, unless autocast casts for it.
    uncast = [x for x in model.modules() if isinstance(x, NORMS)] if autocasts else [model]
    for each in trainable + [x for part in uncast for x in (*part.parameters(), *part.buffers())]:
        if each.dtype in HALVES and type(each) in (torch.nn.Parameter, torch.Tensor):
            each.data = each.data.float()
    _ranks.warn(
        f"the model's trainable weights were {was}, which loses small updates, so they are now "
        "float32 master weights"
        + ("" if autocasts else ". It also computes in float32, unless you set bf16=True")
    )


def _is_adapter(module: torch.nn.Module) -> bool:
    """As isinstance, without importing PEFT."""
    return hasattr(type(module), "unmerge") and "base_layer" in module._modules


def adapted_weights(model: torch.nn.Module) -> set[int]:
    """Return the ids of the frozen weights that have adapters."""
    bases: Any = (x.base_layer for x in model.modules() if _is_adapter(x))
    return {id(each) for base in bases for each in base.parameters() if not each.requires_grad}


class _WithoutAdaptedWeights(torch.nn.Module):
    """A model as the OuterOptimizer sees it: without the frozen weights that have adapters.

    Merging and unmerging an adapter rounds those, differently at each site, and an outer step would
    refuse that. Sites compare them once, at the start.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.module = model  # a name that the optimizer ignores, as it does DDP's

    def named_parameters(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        adapted = adapted_weights(self)
        for name, each in super().named_parameters(*arguments, **options):
            if id(each) not in adapted:
                yield name, each


def make_optimizer(trainer: Any, options: Mapping[str, Any]) -> OuterOptimizer:
    inner = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    return OuterOptimizer(_WithoutAdaptedWeights(trainer.model), **{"masters": inner, **options})
