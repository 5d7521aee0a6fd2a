"""Keeps the ranks of one job from each publishing a part of a model as if it were the whole.

To the chain, each would look like a trainer that has restarted. The job's store can tell them apart
from that, and needs no collective call, which ranks that do not publish would never join.
"""

import contextlib
import hashlib
import sys
from collections.abc import Callable


def find_rival(location: bytes, fingerprint: Callable[[], object]) -> str | None:
    """Return another rank that publishes other weights to the chain, if there is one.

    Call it once for each publisher, on its first rank, before its first step.
    Ranks that hold copies of one model may all publish it. So each rank's nth publisher on a chain
    must start with the weights that the other ranks' nth did.
    """
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    prefix = f"pulseloco/chain/{hashlib.sha256(location).hexdigest()}"
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    rank, own = str(dist.get_rank()), str(fingerprint())
    with contextlib.suppress(dist.DistError):  # the store ends with the rank that serves it
        number = store.add(f"rank {rank}", 1)
        other, theirs = store.compare_set(str(number), "", f"{rank} {own}").decode().split(" ", 1)
        if other != rank and theirs != own:
            return str(other)
    return None
