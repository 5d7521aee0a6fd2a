"""A site's offer to a round: selecting its updates, and applying those of all sites."""

import dataclasses
import math
import time
from collections.abc import Sequence

import torch

from pulseloco._rounds.update import Part, Update, Updater
from pulseloco.torch import _tensors
from pulseloco.torch._outer.groups import Rates
from pulseloco.torch._outer.shard import Shard, writing
from pulseloco.torch._tensors import HOST, Tensors

LIMIT = 2.0**100  # the least magnitude that a round refuses
LOSSLESS = (23, 1.0, 0.0)  # with a θ of zero, the gate sends every entry


@dataclasses.dataclass
class Offer:
    """Until a round takes it, its work is still in the weights, so it may simply be forgotten."""

    names: list[str]
    rates: list[Rates]
    weight: float | None = None
    site: int = 0  # whose phases the dithered rule uses
    # None, unless the updates are from a dry run, on progress that was multiplied by this first.
    dry_run_scale: float | None = None
    updates: Sequence[Update] = ()  # one for each group, and then one for the buffers
    fingerprints: list[int] = dataclasses.field(default_factory=list)  # of each group's θ
    buffers: dict[str, int] = dataclasses.field(default_factory=dict)  # their digests
    entries: int = 0
    residual_norm: float = 0
    select_seconds: float = 0

    def suits(self, other: "Offer", buffers: Tensors) -> bool:
        """Whether it can be made again, in place of an offer that is yet to be selected."""
        mine = self.names, len(self.rates), set(self.buffers)
        return mine == (other.names, len(other.rates), set(buffers))

    def select(self, updater: Updater, groups: list[list[Shard]]) -> None:
        start = time.perf_counter()
        for shards, rates in zip(groups, self.rates, strict=True):
            with writing(shards) as parts:
                made = updater.select(parts, rates[2:], self.site, dry_run=False)
            self.updates = [*self.updates, made.update]
            self.fingerprints.append(made.fingerprint)
            self.entries += made.entries
            self.residual_norm = math.hypot(self.residual_norm, made.residual_norm)
        self.select_seconds = time.perf_counter() - start

    def select_buffers(self, updater: Updater, buffers: Tensors) -> None:
        if buffers:
            parts = [_as_part(name, each) for name, each in buffers.items()]
            self.updates = [*self.updates, updater.select(parts, LOSSLESS, 0, dry_run=True).update]
            self.buffers = {name: _tensors.digest(name, each) for name, each in buffers.items()}


def _as_part(name: str, buffer: torch.Tensor) -> Part:
    """A buffer is averaged by a step from a θ of zero, at a rate of 1 and with no momentum."""
    values = _tensors.dense(buffer.float(), HOST)
    values = values.where(values.abs() < LIMIT, 0)
    theta, momentum, residual = (torch.zeros_like(values) for _ in range(3))
    return Part(name, tuple(values.shape), (0,) * values.dim(), theta, values, momentum, residual)


def apply(
    updater: Updater,
    groups: list[list[Shard]],
    offers: list[Offer],
    scales: list[float] | None,
    own: int,
) -> None:
    for index, (shards, rates) in enumerate(zip(groups, offers[own].rates, strict=True)):
        with writing(shards) as parts:
            updates = [each.updates[index] for each in offers]
            updater.apply(parts, updates, scales, own=own, lr=rates.lr, mu=rates.momentum)


def apply_buffers(
    updater: Updater, buffers: Tensors, offers: list[Offer], scales: list[float] | None, own: int
) -> None:
    """Set the buffers to the sites' mean, plus whatever has been added to them since select.

    Constants, which are equal at all sites, are not worn down by rounding. Infinities stay.
    """
    if not buffers:
        return
    parts = [_as_part(name, each) for name, each in buffers.items()]
    updater.apply(parts, [each.updates[-1] for each in offers], scales, own=own, lr=1, mu=0)
    for (name, buffer), part in zip(buffers.items(), parts, strict=True):
        if len({each.buffers.get(name) for each in offers}) > 1:
            buffer.copy_(part.local.to(buffer).where(buffer.float().abs() < LIMIT, buffer))
