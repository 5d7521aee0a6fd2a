"""Divides a sharded model's snapshot among its ranks.

A patch is encoded in chunks of the whole tensor, whatever the trainer's layout. So the snapshot is
cut into *runs* of whole chunks, and each run has one owner: a rank that holds as much of it as any.
Other ranks send the owner what they hold of it. With shards of whole rows, that is only the ends.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from pulseloco._dtypes import Shape
from pulseloco._errors import ArgumentError, MismatchError

CHUNK_BYTES = 1 << 20
# A run's buffers are all that publishing needs beside the snapshot, so it is a small share of that.
RUNS_PER_RANK = 128
MOST_CHUNKS = 64


class Box(NamedTuple):
    """Where a piece of a tensor lies in the whole."""

    whole: Shape
    offsets: Shape
    sizes: Shape


class Holding(NamedTuple):
    """A block that a rank has. The type is the published one."""

    name: str
    dtype: str
    width: int
    box: Box
    is_buffer: bool  # ranks' copies may differ, as a running mean's do, and the first rank's counts

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Holding":
        name, dtype, width, box, is_buffer = fields
        return cls(name, dtype, width, Box(*map(tuple, box)), is_buffer)


class Tensor(NamedTuple):
    name: str
    dtype: str
    width: int
    shape: Shape


class Move(NamedTuple):
    """Some of a run's elements, which the rank `source` has in its holding number `holding`."""

    source: int
    holding: int
    box: Box
    part: Box  # the contiguous part of the run that the box lies in
    offset: int  # where that part starts in the run


@dataclasses.dataclass(frozen=True)
class Run:
    tensor: int
    first: int  # an index into the flattened tensor
    count: int
    owner: int
    moves: list[Move]  # only those that this rank sends or receives


def _parts(shape: Shape, first: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a range of a flattened tensor into boxes, and yield their offsets and sizes in order."""
    if not shape:
        yield (), ()
    row = math.prod(shape[1:])
    while shape and first < end:
        index, within = divmod(first, row)
        rows = 0 if within else (end - first) // row
        if rows:
            yield (index,) + (0,) * len(shape[1:]), (rows, *shape[1:])
        else:
            for offsets, sizes in _parts(shape[1:], within, min(row, end - index * row)):
                yield (index, *offsets), (1, *sizes)
        first = (index + (rows or 1)) * row


class _Shards:
    """The different blocks of one tensor, and for each its ranks and their holdings' numbers."""

    def __init__(self, tensor: Tensor, holders: dict[Box, dict[int, int]]) -> None:
        self.holders = list(holders.values())
        size = len(holders), len(tensor.shape)
        self.starts = np.array([box.offsets for box in holders], np.int64).reshape(size)
        self.ends = self.starts + np.array([box.sizes for box in holders], np.int64).reshape(size)
        if (self.ends > np.array(tensor.shape, np.int64)).any():
            raise ArgumentError(f"a slice of {tensor.name} reaches past its shape, {tensor.shape}")
        if any(np.count_nonzero(self.overlaps(box.offsets, box.sizes)) > 1 for box in holders):
            raise ArgumentError(f"slices of {tensor.name} overlap without being the same")
        held = sum(math.prod(box.sizes) for box in holders)
        if held != math.prod(tensor.shape):
            raise ArgumentError(
                f"the publishing ranks hold only {held} of the {math.prod(tensor.shape)} elements "
                f"of {tensor.name}; is a rank missing from the group?"
            )

    def overlaps(self, offsets: Shape, sizes: Shape) -> npt.NDArray[np.int64]:
        start = np.array(offsets, np.int64)
        lengths = np.minimum(self.ends, start + np.array(sizes, np.int64)) - np.maximum(
            self.starts, start
        )
        return np.asarray(lengths.clip(0).prod(axis=1))

    def meet(self, shard: int, part: Box) -> Box:
        start = np.maximum(self.starts[shard], part.offsets).astype(np.int64)
        end = np.minimum(self.ends[shard], np.add(part.offsets, part.sizes)).astype(np.int64)
        return Box(part.whole, tuple(start.tolist()), tuple((end - start).tolist()))


def _collect(holdings: list[list[Holding]]) -> dict[Tensor, _Shards]:
    tensors: dict[str, Tensor] = {}
    holders: dict[Tensor, dict[Box, dict[int, int]]] = {}
    for rank, held in enumerate(holdings):
        for index, (name, dtype, width, box, is_buffer) in enumerate(held):
            tensor = Tensor(name, dtype, width, box.whole)
            if (other := tensors.setdefault(name, tensor)) != tensor:
                raise MismatchError(
                    f"{name} is both {other.dtype} of shape {other.shape}, "
                    f"and {dtype} of shape {box.whole}"
                )
            boxes = holders.setdefault(tensor, {})
            if 0 not in box.sizes and not (is_buffer and box in boxes):
                boxes.setdefault(box, {})[rank] = index
    return {tensor: _Shards(tensor, boxes) for tensor, boxes in holders.items()}


def _place(
    number: int, tensor: Tensor, shards: _Shards, span: range, loads: list[int], rank: int
) -> Run:
    parts = [Box(tensor.shape, *part) for part in _parts(tensor.shape, span.start, span.stop)]
    overlaps = np.array([shards.overlaps(part.offsets, part.sizes) for part in parts])
    shares = overlaps.sum(axis=0)
    # A run that is split about evenly goes to whoever has the least so far.
    near = np.flatnonzero(shares * 4 >= shares.max())
    owner = min((each for shard in near for each in shards.holders[shard]), key=loads.__getitem__)
    loads[owner] += len(span) * tensor.width
    moves, offset = [], 0
    for part, overlap in zip(parts, overlaps, strict=True):
        for shard in np.flatnonzero(overlap).tolist():
            holders = shards.holders[shard]
            source = owner if owner in holders else list(holders)[owner % len(holders)]
            if rank in (owner, source):
                moves.append(Move(source, holders[source], shards.meet(shard, part), part, offset))
        offset += math.prod(part.sizes)
    return Run(number, span.start, len(span), owner, moves)


def plan(holdings: list[list[Holding]], rank: int) -> tuple[list[Tensor], list[Run]]:
    """Return the tensors, and their runs in order, from what each rank holds."""
    all_shards = _collect(holdings)
    total = sum(math.prod(tensor.shape) * tensor.width for tensor in all_shards)
    chunks = min(max(total // (len(holdings) * RUNS_PER_RANK * CHUNK_BYTES), 1), MOST_CHUNKS)
    loads, runs = [0] * len(holdings), []
    for number, (tensor, shards) in enumerate(all_shards.items()):
        count, length = math.prod(tensor.shape), chunks * CHUNK_BYTES // tensor.width
        for first in range(0, count, length):
            span = range(first, min(first + length, count))
            runs.append(_place(number, tensor, shards, span, loads, rank))
    return list(all_shards), runs
