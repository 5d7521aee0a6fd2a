"""The ranks of one site, which are those of the default process group."""

import warnings
from typing import TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value: Value) -> list[Value]:
    """Collective over the site."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def warn(text: str) -> None:
    """Warn once for the whole site."""
    if rank() == 0:
        warnings.warn(text, stacklevel=2)
