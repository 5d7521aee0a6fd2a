"""Divides a sharded model's snapshot among its ranks.

A patch is encoded in chunks of the whole tensor, whatever the trainer's layout. So the snapshot is
cut into *stripes* of whole chunks, each owned by a rank that holds about as much of it as any.
Other ranks send the owner what they hold of it. With shards of whole rows, that is only the ends.
"""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pulseloco._native.errors import ArgumentError, MismatchError
from pulseloco.sync._dtypes import Shape

CHUNK_BYTES = 1 << 20
# Beside the snapshot, publishing needs only buffers of a stripe's size, so stripes are small.
STRIPES_PER_RANK = 128
MOST_CHUNKS = 64


class Box(NamedTuple):
    """Where a piece of a tensor lies in the whole."""

    offsets: Shape
    sizes: Shape


class Tensor(NamedTuple):
    """A whole tensor, as it is published."""

    name: str
    dtype: str
    width: int
    shape: Shape


class Holding(NamedTuple):
    """A block that a rank has."""

    tensor: Tensor
    box: Box
    is_buffer: bool  # ranks' copies may differ, as a running mean's do, and the first rank's counts


class Move(NamedTuple):
    """Some of a stripe's elements, which the rank `source` has in its holding number `holding`."""

    source: int
    holding: int
    box: Box
    part: Box  # the contiguous part of the stripe that the box lies in
    offset: int  # where that part starts in the stripe


class Stripe(NamedTuple):
    tensor: int
    first: int  # an index into the flattened tensor
    length: int
    owner: int
    moves: list[Move]  # only those that this rank sends or receives


def _parts(shape: Shape, first: int, end: int) -> Iterator[Box]:
    """Cut a range of a flattened tensor into boxes, in order."""
    if not shape:
        yield Box((), ())
    row = math.prod(shape[1:])
    while shape and first < end:
        index, within = divmod(first, row)
        rows = 0 if within else (end - first) // row
        if rows:
            yield Box((index,) + (0,) * len(shape[1:]), (rows, *shape[1:]))
        else:
            for offsets, sizes in _parts(shape[1:], within, min(row, end - index * row)):
                yield Box((index, *offsets), (1, *sizes))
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
        if any(len(self.meet(box)) > 1 for box in holders):
            raise ArgumentError(f"slices of {tensor.name} overlap without being the same")
        held = sum(math.prod(box.sizes) for box in holders)
        if held != math.prod(tensor.shape):
            raise ArgumentError(
                f"the publishing ranks hold only {held} of the {math.prod(tensor.shape)} elements "
                f"of {tensor.name}; is a rank missing from the group?"
            )

    def meet(self, box: Box) -> dict[int, Box]:
        """Return what each shard has of a box, leaving out those that have none of it."""
        offsets, sizes = np.array(box, np.int64)
        starts = np.maximum(self.starts, offsets)
        lengths = np.minimum(self.ends, offsets + sizes) - starts
        found = np.flatnonzero((lengths > 0).all(axis=1)).tolist()
        return {n: Box(tuple(starts[n].tolist()), tuple(lengths[n].tolist())) for n in found}


def _collect(holdings: list[list[Holding]]) -> dict[Tensor, _Shards]:
    tensors: dict[str, Tensor] = {}
    holders: dict[Tensor, dict[Box, dict[int, int]]] = {}
    for rank, held in enumerate(holdings):
        for index, (tensor, box, is_buffer) in enumerate(held):
            if (other := tensors.setdefault(tensor.name, tensor)) != tensor:
                raise MismatchError(
                    f"{tensor.name} is both {other.dtype} of shape {other.shape}, "
                    f"and {tensor.dtype} of shape {tensor.shape}"
                )
            boxes = holders.setdefault(tensor, {})
            if 0 not in box.sizes and not (is_buffer and box in boxes):
                boxes.setdefault(box, {})[rank] = index
    return {tensor: _Shards(tensor, boxes) for tensor, boxes in holders.items()}


def _place(
    number: int, tensor: Tensor, shards: _Shards, span: range, loads: list[int], rank: int
) -> Stripe:
    parts = {part: shards.meet(part) for part in _parts(tensor.shape, span.start, span.stop)}
    shares = collections.Counter[int]()
    for boxes in parts.values():
        shares.update({shard: math.prod(box.sizes) for shard, box in boxes.items()})
    # A stripe that is split about evenly goes to whoever has the least so far.
    least = max(shares.values()) / 4
    near = sorted(shard for shard, share in shares.items() if share >= least)
    owner = min((each for shard in near for each in shards.holders[shard]), key=loads.__getitem__)
    loads[owner] += len(span) * tensor.width
    moves, offset = [], 0
    for part, boxes in parts.items():
        for shard, box in boxes.items():
            holders = shards.holders[shard]
            source = owner if owner in holders else list(holders)[owner % len(holders)]
            if rank in (owner, source):
                moves.append(Move(source, holders[source], box, part, offset))
        offset += math.prod(part.sizes)
    return Stripe(number, span.start, len(span), owner, moves)


def plan(holdings: list[list[Holding]], rank: int) -> tuple[list[Tensor], list[Stripe]]:
    """Return the tensors, and their stripes in order, from what each rank holds."""
    all_shards = _collect(holdings)
    total = sum(math.prod(tensor.shape) * tensor.width for tensor in all_shards)
    chunks = min(max(total // (len(holdings) * STRIPES_PER_RANK * CHUNK_BYTES), 1), MOST_CHUNKS)
    loads, stripes = [0] * len(holdings), []
    for number, (tensor, shards) in enumerate(all_shards.items()):
        count, length = math.prod(tensor.shape), chunks * CHUNK_BYTES // tensor.width
        for first in range(0, count, length):
            span = range(first, min(first + length, count))
            stripes.append(_place(number, tensor, shards, span, loads, rank))
    return list(all_shards), stripes
