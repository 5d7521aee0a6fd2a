"""One rank's share of a publisher's snapshot, and the patch that led to it."""

import collections
import contextlib
import ctypes
import math
import os
import tempfile
from collections.abc import Iterator
from typing import IO

import torch

from pulseloco._native import buffers as _buffers
from pulseloco._native import core
from pulseloco._native.errors import FileError, PulseError
from pulseloco.sync import _dtypes
from pulseloco.sync._follower import Binding
from pulseloco.sync._sharded.peers import Peers
from pulseloco.sync._sharded.stripes import CHUNK_BYTES, Box, Holding, Move, Stripe, plan
from pulseloco.sync._slices import Block
from pulseloco.sync._weights import Context

# Every back end can copy and send these, which is not so for FP8.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BF16_NAN = 0x7FC0


def _crop(tensor: torch.Tensor, held: Box, wanted: Box) -> torch.Tensor:
    """Return a view of the elements of `wanted`, from a tensor whose box covers it."""
    places = zip(held.offsets, wanted.offsets, wanted.sizes, strict=True)
    return tensor[tuple(slice(start - at, start - at + n) for at, start, n in places)]


def _carve(room: torch.Tensor, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Make a tensor of the first bytes of `room`, and return it with the rest, still aligned."""
    return room[: like.nbytes].view(like.dtype).view(like.shape), room[-(-like.nbytes // 16) * 16 :]


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy integers, or the bits of FP32 masters' casts."""
    cast = target.view(torch.bfloat16) if source.is_floating_point() else target
    cast.copy_(source)
    # Back ends differ in the NaN that they give. A sum is the cheapest way to rule out any.
    if cast is not target and (cast.is_cuda or cast.sum().isnan()):
        target.masked_fill_(cast.isnan(), _BF16_NAN)


class Snapshot:
    """The stripes that this rank owns, by their numbers among all stripes."""

    def __init__(
        self, peers: Peers, holdings: list[list[Holding]], context: Context, gpu: int | None
    ) -> None:
        self.peers, self.context, self._gpu = peers, context, gpu
        self.tensors, self.stripes = plan(holdings, peers.index)
        self._boxes = [holding.box for holding in holdings[peers.index]]
        largest = max((s.length * self.tensors[s.tensor].width for s in self.stripes), default=0)
        self._staging = torch.empty(
            largest, dtype=torch.uint8, device="cpu" if gpu is None else gpu
        )
        # It holds one stripe's records at a time, this rank's or another's.
        self.buffer = self._staging.new_empty(largest + largest // 1024 + 1024, device="cpu")
        self.own: dict[int, torch.Tensor] = {}
        # In round n, every rank works on its nth stripe.
        self._rounds: dict[int, list[int]] = collections.defaultdict(list)
        counts, moved = [0] * len(holdings), collections.Counter[int]()
        for number, stripe in enumerate(self.stripes):
            if stripe.owner == peers.index:
                self.own[number] = torch.zeros_like(self._staged(stripe))
            if stripe.moves:
                self._rounds[counts[stripe.owner]].append(number)
            for move in (each for each in stripe.moves if each.source != stripe.owner):
                moved[counts[stripe.owner]] += self._target(stripe, move).nbytes + 16
            counts[stripe.owner] += 1
        # It is made now, since a rank that ran out of memory in a round would stall the others.
        self._messages = self._staging.new_empty(max(moved.values(), default=0))
        self._failure: Exception | None = None
        self.patch: IO[bytes] | None = None
        self._records: dict[int, tuple[int, int]] = {}

    def _staged(self, stripe: Stripe) -> torch.Tensor:
        width = self.tensors[stripe.tensor].width
        return self._staging[: stripe.length * width].view(INTEGERS[width])

    def _target(self, stripe: Stripe, move: Move) -> torch.Tensor:
        part = self._staged(stripe)[move.offset :][: math.prod(move.part.sizes)]
        return _crop(part.view(move.part.sizes), move.part, move.box)

    def restore(self, location: bytes) -> bool:
        """Fetch this rank's stripes of the chain's latest step, and return whether that worked."""
        blocks = []
        for number, bits in self.own.items():
            name, dtype, _, shape = self.tensors[self.stripes[number].tensor]
            place = (self.stripes[number].first,), (math.prod(shape),)
            blocks.append((name, Block(bits.view(getattr(torch, dtype)), *place)))
        _buffers.finish_stream(self._gpu)
        try:
            binding = Binding(self.context, location, blocks, subset=True)
            core.pulse_python_restore_stripes(binding.handle)
        except PulseError:
            return False
        return True

    def _encode(self, stripe: Stripe, new: torch.Tensor, old: int | None) -> torch.Tensor:
        name, dtype, width, _ = self.tensors[stripe.tensor]
        described = ctypes.byref(_dtypes.c_tensor(name, new.data_ptr(), dtype, (stripe.length,)))
        chunk, size = stripe.first * width // CHUNK_BYTES, ctypes.c_size_t()
        core.pulse_python_encode_stripe(
            self.context.handle, described, old, chunk, self.buffer.data_ptr(), ctypes.byref(size)
        )
        return self.buffer[: size.value]

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """After a failure the moves must go on, since the other ranks wait for them."""
        try:
            yield
        except OSError as error:
            self._failure = self._failure or FileError(f"cannot write a temporary file: {error}")
        except Exception as error:
            self._failure = self._failure or error

    def _stage(self, numbers: list[int], held: list[torch.Tensor]) -> None:
        """Do one round's moves, which put this rank's stripe together, if it has one."""
        sends, receives, targets, room = [], [], [], self._messages
        for stripe in (self.stripes[number] for number in numbers):
            for move in stripe.moves:
                target = self._target(stripe, move)
                if move.source != self.peers.index:
                    message, room = _carve(room, target)
                    receives.append((move.source, message))
                    targets.append(target)
                    continue
                if stripe.owner != self.peers.index:
                    target, room = _carve(room, target)
                    sends.append((stripe.owner, target))
                with self._noting_failure():
                    _copy(target, _crop(held[move.holding], self._boxes[move.holding], move.box))
        self.peers.exchange(sends, receives)
        with self._noting_failure():
            for target, (_, message) in zip(targets, receives, strict=True):
                target.copy_(message)

    def _advance(self, number: int) -> None:
        stripe, old = self.stripes[number], self.own[number]
        if self.patch:
            _buffers.finish_stream(self._gpu)
            records = self._encode(stripe, self._staged(stripe), old.data_ptr())
            self._records[number] = self.patch.tell(), len(records)
            self.patch.write(records.numpy().data)
            self.patch.flush()
        old.copy_(self._staged(stripe))

    def update(self, held: list[torch.Tensor], *, diffs: bool) -> None:
        """Collective. Take in the weights. With `diffs`, keep the patch in a temporary file."""
        self.drop_patch()
        with self._noting_failure():
            self.patch = tempfile.TemporaryFile() if diffs else None  # noqa: SIM115
        for _, numbers in sorted(self._rounds.items()):
            self._stage(numbers, held)
            for number in () if self._failure else self.own.keys() & numbers:
                with self._noting_failure():
                    self._advance(number)
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        _buffers.finish_stream(self._gpu)

    def encoded(self, number: int, *, for_anchor: bool) -> torch.Tensor:
        """Return an own stripe's records, which last until the next call."""
        if for_anchor or self.patch is None:
            return self._encode(self.stripes[number], self.own[number], None)
        offset, size = self._records[number]
        room = self.buffer[:size]
        return room[: os.preadv(self.patch.fileno(), [room.numpy().data], offset)]

    def drop_patch(self) -> None:
        patch, self.patch = self.patch, None
        if patch:
            with contextlib.suppress(OSError):  # closing flushes, which a full disk refuses again
                patch.close()
