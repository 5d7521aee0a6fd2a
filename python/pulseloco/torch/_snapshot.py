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

from pulseloco import _buffers, _dtypes
from pulseloco._errors import PulseError
from pulseloco._follower import Binding
from pulseloco._native import core
from pulseloco._slices import Block
from pulseloco._weights import Context
from pulseloco.torch import _runs
from pulseloco.torch._peers import Peers
from pulseloco.torch._runs import CHUNK_BYTES, Box, Holding, Move, Run

# Every back end can copy and send these, which is not so for FP8.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BF16_NAN = 0x7FC0


def _crop(tensor: torch.Tensor, held: Box, wanted: Box) -> torch.Tensor:
    """Return a view of the elements of `wanted`, from a tensor whose box covers it."""
    places = zip(held.offsets, wanted.offsets, wanted.sizes, strict=True)
    return tensor[tuple(slice(start - at, start - at + n) for at, start, n in places)]


def _in_run(elements: torch.Tensor, move: Move) -> torch.Tensor:
    part = elements[move.offset : move.offset + math.prod(move.part.sizes)].view(move.part.sizes)
    return _crop(part, move.part, move.box)


def _padded(size: int) -> int:
    return -(-size // 16) * 16


def _shaped(room: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return room[: like.numel() * like.element_size()].view(like.dtype).view(like.shape)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy bits into integers, after casting FP32 masters."""
    if source.element_size() == target.element_size():
        target.copy_(source.view(target.dtype))
        return
    cast = target.view(torch.bfloat16).copy_(source)
    # Back ends differ in the NaN that they give. A sum is the cheapest way to rule out any.
    if cast.is_cuda or cast.sum().isnan():
        target.masked_fill_(cast.isnan(), _BF16_NAN)


class Snapshot:
    """The runs that this rank owns, by their numbers among all runs."""

    def __init__(self, peers: Peers, holdings: list[list[Holding]], gpu: int | None) -> None:
        self.peers, self.rank, self.gpu = peers, peers.index, gpu
        self.tensors, self.runs = _runs.plan(holdings, self.rank)
        self._boxes = [holding.box for holding in holdings[self.rank]]
        self.context = Context(gpu, has_own_stream=True)
        device = "cpu" if gpu is None else torch.device("cuda", gpu)
        self.own = {
            number: torch.zeros(run.count, dtype=self._integers(run), device=device)
            for number, run in enumerate(self.runs)
            if run.owner == self.rank
        }
        largest = max((run.count * self.tensors[run.tensor].width for run in self.runs), default=0)
        self._staging = torch.empty(largest, dtype=torch.uint8, device=device)
        # It holds one run's records at a time, this rank's or another's.
        self.buffer = torch.empty(
            largest + (largest // CHUNK_BYTES + 1) * 1024, dtype=torch.uint8, device="cpu"
        )
        # In round n, every rank works on its nth run.
        self._rounds: dict[int, list[int]] = collections.defaultdict(list)
        counts = [0] * len(holdings)
        for number, run in enumerate(self.runs):
            if run.moves:
                self._rounds[counts[run.owner]].append(number)
            counts[run.owner] += 1
        self._outbox = self._staging.new_empty(self._most_moved(outwards=True))
        self._inbox = self._staging.new_empty(self._most_moved(outwards=False))
        self._failure: Exception | None = None
        self._patch: IO[bytes] | None = None
        self._records: dict[int, tuple[int, int]] = {}

    def _integers(self, run: Run) -> torch.dtype:
        return INTEGERS[self.tensors[run.tensor].width]

    def restore(self, location: bytes) -> bool:
        """Fetch this rank's runs of the chain's latest step, and return whether that worked."""
        blocks = []
        for number, elements in self.own.items():
            run = self.runs[number]
            name, dtype, _, shape = self.tensors[run.tensor]
            blocks.append(
                (
                    name,
                    Block(elements.view(getattr(torch, dtype)), (run.first,), (math.prod(shape),)),
                )
            )
        _buffers.finish_stream(self.gpu)
        try:
            binding = Binding(self.context, location, blocks, subset=True)
            core.pulse_python_restore(binding.handle)
        except PulseError:
            return False
        return True

    def _encode(
        self, run: Run, new: torch.Tensor, old: torch.Tensor | None, *, only_hashes: bool = False
    ) -> list[int]:
        name, dtype, width, _ = self.tensors[run.tensor]
        described = _dtypes.c_tensor(name, new.data_ptr(), dtype, (run.count,))
        results = (ctypes.c_uint64 * 3)()
        core.pulse_python_encode(
            self.context.handle,
            ctypes.byref(described),
            None if old is None else old.data_ptr(),
            run.first * width // CHUNK_BYTES,
            None if only_hashes else self.buffer.data_ptr(),
            results,
        )
        return list(results)

    def _gather(self, numbers: list[int], held: list[torch.Tensor]) -> int | None:
        """Do one round's moves. If this rank has a run in it, stage that and return its number."""
        sends, receives, copies, found = [], [], [], None
        outbox, inbox = self._outbox, self._inbox
        for number in numbers:
            run = self.runs[number]
            found = number if run.owner == self.rank else found
            for move in run.moves:
                target = _in_run(self._staged(run), move)
                size = _padded(target.numel() * target.element_size())
                if move.source != self.rank:
                    room, inbox = _shaped(inbox, target), inbox[size:]
                    receives.append((self.peers.ranks[move.source], room))
                    copies.append((target, room))
                    continue
                if run.owner != self.rank:
                    target, outbox = _shaped(outbox, target), outbox[size:]
                    sends.append((self.peers.ranks[run.owner], target))
                with self._noting_failure():
                    _copy(target, _crop(held[move.holding], self._boxes[move.holding], move.box))
        self.peers.exchange(sends, receives)
        with self._noting_failure():
            for target, room in copies:
                target.copy_(room)
        return found

    def _staged(self, run: Run) -> torch.Tensor:
        return self._staging[: run.count * self.tensors[run.tensor].width].view(self._integers(run))

    def _most_moved(self, *, outwards: bool) -> int:
        """Return the most bytes that this rank sends in a round, or receives."""

        def moved(run: Run) -> int:
            moves = (each for each in run.moves if each.source != run.owner)
            sizes = (math.prod(each.box.sizes) * self.tensors[run.tensor].width for each in moves)
            return sum(map(_padded, sizes)) if (run.owner != self.rank) == outwards else 0

        return max(
            (sum(moved(self.runs[n]) for n in each) for each in self._rounds.values()), default=0
        )

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """After a failure the moves must go on, since the other ranks wait for them."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def _advance(self, number: int, new: torch.Tensor) -> tuple[int, int]:
        _buffers.finish_stream(self.gpu)
        old = self.own[number]
        size, digest, base_digest = self._encode(
            self.runs[number], new, old if self._patch else None, only_hashes=not self._patch
        )
        if self._patch:
            self._records[number] = self._patch.tell(), size
            self._patch.write(self.buffer[:size].numpy().data)
        old.copy_(new)
        return digest, base_digest

    def update(self, held: list[torch.Tensor], *, diffs: bool) -> dict[int, tuple[int, int]]:
        """Collective. Take in the weights, and return each own run's new and old digest.

        With `diffs`, it also keeps the patch from the old runs, in a temporary file.
        """
        digests: dict[int, tuple[int, int]] = {}
        self.drop_patch()
        with self._noting_failure():
            self._patch = tempfile.TemporaryFile() if diffs else None  # noqa: SIM115
        for index in sorted(self._rounds):
            number = self._gather(self._rounds[index], held)
            with self._noting_failure():
                if number is not None and self._failure is None:
                    digests[number] = self._advance(number, self._staged(self.runs[number]))
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        if self._patch:
            self._patch.flush()
        _buffers.finish_stream(self.gpu)
        return digests

    def encoded(self, number: int, *, for_anchor: bool) -> torch.Tensor:
        """Return an own run's records, which last until the next call."""
        if for_anchor or self._patch is None:
            return self.buffer[: self._encode(self.runs[number], self.own[number], None)[0]]
        offset, size = self._records[number]
        return self.buffer[
            : os.preadv(self._patch.fileno(), [self.buffer[:size].numpy().data], offset)
        ]

    def drop_patch(self) -> None:
        patch, self._patch = self._patch, None
        if patch:
            with contextlib.suppress(OSError):  # closing flushes, which a full disk refuses again
                patch.close()
