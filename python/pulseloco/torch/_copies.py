"""Checks that ranks which hold the same block of a tensor agree on it.

Each run is taken from only one of them, so copies that differ would be published as a mixture.
"""

import collections
import ctypes

import torch

from pulseloco import _buffers
from pulseloco._errors import MismatchError
from pulseloco._native import core
from pulseloco._weights import Context, Weights
from pulseloco.torch._peers import Peers
from pulseloco.torch._runs import Box, Holding
from pulseloco.torch._snapshot import INTEGERS


def _digest(context: Context, holding: Holding, tensor: torch.Tensor) -> int:
    """Hash all the bits that would be published."""
    is_master = tensor.element_size() != holding.width
    bits = tensor if is_master else tensor.view(INTEGERS[holding.width])
    weights = Weights({holding.name: bits}, cast=[holding.name] if is_master else [])
    _buffers.finish_stream(weights.gpu)
    digest = ctypes.c_uint64()
    core.pulse_sync_digest(context.handle, weights.table, 1, ctypes.byref(digest))
    return digest.value


class Copies:
    def __init__(self, peers: Peers, holdings: list[list[Holding]]) -> None:
        counts = collections.Counter((each.name, each.box) for own in holdings for each in own)
        self._peers = peers
        # For each rank, the holdings that have copies, by their numbers.
        self._shared = [
            {
                number: each
                for number, each in enumerate(own)
                if counts[each.name, each.box] > 1 and not each.is_buffer and all(each.box.sizes)
            }
            for own in holdings
        ]

    def check(self, context: Context, held: list[torch.Tensor]) -> None:
        """Collective."""
        if not any(self._shared):
            return
        with self._peers.failing_together():
            shared = self._shared[self._peers.index].items()
            own = [_digest(context, holding, held[number]) for number, holding in shared]
        first: dict[tuple[str, Box], tuple[int, int]] = {}
        everyone = zip(self._peers.ranks, self._shared, self._peers.gather(own), strict=True)
        for rank, holdings, digests in everyone:
            for holding, digest in zip(holdings.values(), digests, strict=True):
                other, theirs = first.setdefault((holding.name, holding.box), (rank, digest))
                if digest != theirs:
                    raise MismatchError(
                        f"ranks {other} and {rank} hold different values of {holding.name}. A name "
                        "must mean the same tensor on all ranks, so copies that train apart cannot "
                        "publish together, and pipeline stages cannot each number their layers "
                        "from 0"
                    )
