"""The chain that a publisher writes to, and what keeps it from mixing two models there."""

import contextlib
import ctypes
import hashlib
import os
import sys
from collections.abc import Callable
from typing import Any

from pulseloco import _native
from pulseloco._native.errors import ConflictError
from pulseloco.sync._chains import Path, lasting, locate, whole_number
from pulseloco.sync._weights import Context


def _find_rival(location: bytes, fingerprint: Callable[[], object]) -> str | None:
    """Return another rank of this job that publishes other weights to the chain, if there is one.

    To the chain, ranks that each publish a part of a model look like a trainer that restarts. The
    job's store tells them apart, with no collective call, which other ranks would never join.
    Ranks that hold copies may all publish, so each rank's nth publisher on a chain must start with
    the weights that the other ranks' nth did.
    """
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    prefix = f"pulseloco/chain/{hashlib.sha256(location).hexdigest()}"
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    rank, own = str(dist.get_rank()), hashlib.sha256(repr(fingerprint()).encode()).hexdigest()
    with contextlib.suppress(dist.DistError):  # the store ends with the rank that serves it
        number = store.add(f"rank {rank}", 1)
        other, theirs = store.compare_set(str(number), "", f"{rank} {own}").decode().split(" ", 1)
        if other != rank and theirs != own:
            return str(other)
    return None


class Destination:
    """A publisher's chain and its settings. A copy remembers no steps, as after a restart."""

    def __init__(self, chain: Path, anchor_every: int, keep: int | None) -> None:
        self._arguments = lasting(chain), anchor_every, keep
        self.location = locate(chain, absolute=True)
        self.config = _native.ChainConfig(
            ctypes.sizeof(_native.ChainConfig),
            whole_number("anchor_every", anchor_every),
            whole_number("keep", keep or 0),
        )
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Destination, self._arguments

    def forget(self) -> None:
        self._contexts: dict[tuple[int, int | None], Context] = {}
        self._has_asked_job = False
        self._rival: str | None = None

    def context(self, gpu: int | None) -> Context:
        """Return the publisher's own pulse_sync, which tells its steps from another run's."""
        key = os.getpid(), gpu  # a forked child lacks the context's threads
        if key not in self._contexts:
            self._contexts = {key: Context(gpu, has_own_stream=True)}
        return self._contexts[key]

    def check_job(self, fingerprint: Callable[[], object]) -> None:
        """Raise if another rank of this job publishes other weights to the chain."""
        if not self._has_asked_job:
            self._rival = _find_rival(self.location, fingerprint)
            self._has_asked_job = True
        if self._rival:
            raise ConflictError(
                f"this rank and rank {self._rival} each publish to the chain by themselves, and "
                "hold different weights. If those are parts of one model, give Publisher the "
                "group= of all its ranks; otherwise publish from one rank, or to a chain for each"
            )
