"""When each outer step is due, and with overlap, which fragment of the model it is of."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from pulseloco._native.errors import ArgumentError, StateError
from pulseloco.torch._outer.shard import Shard


class Position(NamedTuple):
    """How far a rank has come. Every committed round raises it."""

    steps: int = 0
    fragment: int = 0  # with overlap, how many fragments have taken the next step already


@dataclasses.dataclass
class Schedule:
    every: int | None
    overlap: int
    position: Position = Position()
    clock: int = 0  # inner steps since this outer step began

    def __post_init__(self) -> None:
        every, overlap = self.every, self.overlap
        if every is not None and not (isinstance(every, int) and every >= 1):
            raise ArgumentError(
                f"every is {every!r}; it must be a number of inner steps, 1 or more"
            )
        if overlap and every is None:
            raise ArgumentError("overlap needs every=, the number of inner steps in an outer step")
        if not (type(overlap) is int and 0 <= overlap <= (every or 0)):
            raise ArgumentError(
                f"overlap is {overlap!r}; it must be a number of inner steps, from 0 to every "
                f"({every})"
            )

    def _fragment_count(self, tensors: int) -> int:
        return max(min((self.every or 1) // self.overlap if self.overlap else 1, tensors), 1)

    def count_inner_step(self) -> None:
        if self.every is None:
            raise StateError("after_inner_step needs every=, the inner steps in an outer step")
        self.clock += 1

    def is_due(self, tensors: int, *, to_end: bool = False) -> bool:
        """Whether it is time to start the next round, or to end it."""
        count = self._fragment_count(tensors)
        start = min(self.position.fragment + 1, count) * (self.every or 1) // count
        return self.clock >= start + (self.overlap if to_end else 0)

    def next_fragment(self, shards: Collection[Shard]) -> tuple[list[Shard], Position]:
        """Return its shards, and where its round leads. The division ignores the sharding."""
        count = self._fragment_count(len(shards))
        fragments: list[list[Shard]] = [[] for _ in range(count)]
        sizes = [0] * count
        for shard in sorted(shards, key=lambda each: -each.parameter.numel()):
            smallest = sizes.index(min(sizes))
            fragments[smallest].append(shard)
            sizes[smallest] += shard.parameter.numel()
        steps, index = self.position
        result = Position(steps, index + 1) if index + 1 < count else Position(steps + 1)
        return fragments[min(index, count - 1)], result

    def advance(self, result: Position, *, overlapped: bool) -> None:
        self.position = result
        if not result.fragment:
            self.clock = self.clock - (self.every or 0) if overlapped else 0
