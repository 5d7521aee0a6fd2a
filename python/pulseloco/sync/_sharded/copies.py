"""Each stripe comes from one copy of a block, so copies that differ would publish a mixture."""

import collections

import torch

from pulseloco._native.errors import MismatchError
from pulseloco.sync._sharded.peers import Peers
from pulseloco.sync._sharded.stripes import Holding
from pulseloco.sync._weights import Weights, floats


def digest(bits: torch.Tensor) -> int:
    """Hash all that would be published of a block, which is integers or FP32 masters."""
    return Weights({"block": bits}, cast=floats({"block": bits})).digest()


class Copies:
    def __init__(self, peers: Peers, holdings: list[list[Holding]]) -> None:
        counts = collections.Counter(each for own in holdings for each in own if not each.is_buffer)
        self._peers = peers
        # For each rank, the holdings that have copies, by their numbers.
        self._shared = [
            {n: each for n, each in enumerate(own) if counts[each] > 1} for own in holdings
        ]

    def check(self, held: list[torch.Tensor]) -> None:
        """Collective."""
        with self._peers.failing_together():
            own = [digest(held[number]) for number in self._shared[self._peers.index]]
        first: dict[Holding, tuple[int, int]] = {}
        everyone = zip(self._peers.ranks, self._shared, self._peers.gather(own), strict=True)
        for rank, holdings, digests in everyone:
            for holding, its in zip(holdings.values(), digests, strict=True):
                other, theirs = first.setdefault(holding, (rank, its))
                if its != theirs:
                    raise MismatchError(
                        f"ranks {other} and {rank} hold different values of {holding.tensor.name}. "
                        "A name must mean the same tensor on all ranks: copies cannot train apart, "
                        "and pipeline stages cannot each number their layers from 0"
                    )
