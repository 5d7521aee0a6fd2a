"""A site's offer to a round: selecting its updates, and applying those of all sites."""

import dataclasses
import math
import time
from collections.abc import Sequence

from pulseloco._rounds.update import Part, Update, Updater
from pulseloco.torch._outer.groups import Rates
from pulseloco.torch._outer.shard import Shard, writing


@dataclasses.dataclass
class Offer:
    """Until a round takes it, its work is still in the weights, so it may simply be forgotten."""

    names: list[str]
    rates: list[Rates]
    weight: float | None = None
    is_weighted: bool = False  # already, before its updates were selected
    site: int = 0  # whose phases the dithered rule uses
    # None, unless the updates are from a dry run, on progress that was multiplied by this first.
    dry_run_scale: float | None = None
    updates: Sequence[Update] = ()  # one for each group
    fingerprints: list[int] = dataclasses.field(default_factory=list)  # of each group's θ
    entries: int = 0
    residual_norm: float = 0
    select_seconds: float = 0

    def select(self, updater: Updater, groups: list[list[Shard]], scale: float) -> None:
        start = time.perf_counter()
        for shards, rates in zip(groups, self.rates, strict=True):
            with writing(shards) as parts:
                if scale != 1:
                    updater.rebase(parts, scale=scale)
                made = updater.select(parts, rates[2:], self.site, dry_run=False)
            self.updates = [*self.updates, made.update]
            self.fingerprints.append(made.fingerprint)
            self.entries += made.entries
            self.residual_norm = math.hypot(self.residual_norm, made.residual_norm)
        self.select_seconds = time.perf_counter() - start


def undo_scale(updater: Updater, parts: list[Part], scale: float) -> None:
    """What a lean site has not sent stays in its weights, where the next round scales it again."""
    if scale not in (0, 1) and parts and parts[0].residual is None:
        updater.rebase(parts, scale=1 / scale)


def apply(
    updater: Updater,
    groups: list[list[Shard]],
    offers: list[Offer],
    scales: list[float] | None,
    own: int,
) -> None:
    scales = scales and [1 if x.is_weighted else k for x, k in zip(offers, scales, strict=True)]
    for index, (shards, rates) in enumerate(zip(groups, offers[own].rates, strict=True)):
        with writing(shards) as parts:
            updates = [each.updates[index] for each in offers]
            updater.apply(parts, updates, scales, own=own, lr=rates.lr, mu=rates.momentum)
