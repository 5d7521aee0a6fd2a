"""The ranks of one site, which are those of the default process group."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import TypeVar

import torch.distributed as dist

import pulseloco

Value = TypeVar("Value")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value: Value) -> list[Value]:
    """Collective over the site."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def error_like(kind: str, text: str) -> Exception:
    """Return an error for one that another process has raised, whose class had that name."""
    known = getattr(pulseloco, kind, None) if kind.endswith("Error") else None
    return (known or pulseloco.PulseError)(text)


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Collective over the site."""
    try:
        yield
    except Exception as error:
        gather((type(error).__name__, str(error)))
        raise
    failures: list[tuple[str, str] | None] = gather(None)
    for number, failure in enumerate(failures):
        if failure:
            raise error_like(failure[0], f"rank {number}: {failure[1]}")


def warn(text: str) -> None:
    """Warn once for the whole site."""
    if rank() == 0:
        warnings.warn(text, stacklevel=2)
