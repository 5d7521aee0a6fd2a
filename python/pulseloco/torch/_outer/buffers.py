"""Averages buffers, by a step from a θ of zero at a rate of 1, in which the gate sends everything.

No training may come between the two halves. A running variance decays and a router's bias adds up,
so no one way of keeping the progress made meanwhile would suit both.
"""

from collections.abc import Sequence
from typing import Any

import torch

from pulseloco._rounds.update import Part, Update, Updater
from pulseloco.torch import _tensors
from pulseloco.torch._tensors import Tensors

LIMIT = 2.0**100  # the least magnitude that a round refuses


def _as_part(name: str, buffer: torch.Tensor) -> Part:
    values = _tensors.dense(buffer.float(), _tensors.HOST)
    values = values.where(values.abs() < LIMIT, 0)
    theta, momentum = torch.zeros_like(values), torch.zeros_like(values)
    return Part(name, tuple(values.shape), (0,) * values.dim(), theta, values, momentum)


def shapes(buffers: Tensors) -> dict[str, str]:
    return {name: str(tuple(each.shape)) for name, each in buffers.items()}


def digests(buffers: Tensors) -> list[int]:
    return [_tensors.digest(name, each) for name, each in buffers.items()]


def select(updater: Updater, buffers: Tensors) -> Update:
    parts = [_as_part(name, each) for name, each in buffers.items()]
    return updater.select(parts, (23, 1, 0), 0, dry_run=True).update


def apply(
    updater: Updater, buffers: Tensors, sites: Sequence[Any], scales: list[float] | None, own: int
) -> None:
    """`sites` has each one's "digests" and "updates".

    Constants, which are equal at all sites, are not worn down by rounding. Infinities stay.
    """
    parts = [_as_part(name, each) for name, each in buffers.items()]
    updater.apply(parts, [each["updates"][0] for each in sites], scales, own=own, lr=1, mu=0)
    for index, (buffer, part) in enumerate(zip(buffers.values(), parts, strict=True)):
        if len({each["digests"][index] for each in sites}) > 1:
            buffer.copy_(part.theta.to(buffer).where(buffer.float().abs() < LIMIT, buffer))
