"""Publishes weights that several ranks share, or that one rank publishes in the background.

The caller's thread updates the snapshot, and encodes the patch as it goes. Another thread then
writes the step's files.
"""

import dataclasses
import hashlib
import threading
import weakref
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from pulseloco import _buffers, _chains, _dtypes, _names, _signals, _slices
from pulseloco._chains import Report
from pulseloco._errors import ArgumentError, FileError, MismatchError
from pulseloco._weights import check_keep_float32
from pulseloco.torch._copies import Copies
from pulseloco.torch._outcome import Outcome
from pulseloco.torch._peers import Peers, peers_for
from pulseloco.torch._relay import Relay, Step, as_error
from pulseloco.torch._runs import Box, Holding
from pulseloco.torch._snapshot import Snapshot


@dataclasses.dataclass(frozen=True)
class Request:
    weights: Any
    tensors: dict[str, Any]
    step: int | None
    bfloat16: bool
    keep_float32: Collection[str]


def _blocks(name: str, value: Any) -> list[_slices.Block]:
    """A rank outside a DTensor's mesh lists an empty block, so that the tensor is not forgotten."""
    blocks = _slices.blocks_of(name, value)
    if blocks or not hasattr(value, "to_local") or value.ndim == 0:
        return blocks
    zeros = (0,) * value.ndim
    return [_slices.Block(torch.empty(zeros, dtype=value.dtype), zeros, tuple(value.shape))]


def _holdings(request: Request) -> tuple[list[Holding], list[torch.Tensor]]:
    tensors, weights = request.tensors, request.weights
    names = _names.to_publish(weights, tensors)
    kept = set(_names.matched(request.keep_float32, tensors).values())
    buffers = set(map(id, weights.buffers())) if isinstance(weights, torch.nn.Module) else set()
    holdings, held = [], []
    for name, value in tensors.items():
        for block in _blocks(name, value):
            tensor, dtype = block.tensor, _buffers.dtype_name(block.tensor)
            _dtypes.number_of(name, dtype)
            if block.whole is None:
                raise ArgumentError(
                    f"the slice of {name} lacks the whole_shape that a publisher needs"
                )
            if isinstance(tensor, np.ndarray):
                tensor = torch.as_tensor(tensor.view(f"i{tensor.itemsize}"))
            elif request.bfloat16 and dtype == "float32" and name not in kept:
                dtype = "bfloat16"
            box = Box(block.whole, block.offsets or (0,) * tensor.ndim, tuple(tensor.shape))
            width = getattr(torch, dtype).itemsize
            holdings.append(Holding(names[name], dtype, width, box, id(value) in buffers))
            held.append(tensor.detach())
    return holdings, held


def _fingerprint(snapshot: Snapshot, step: Step) -> str:
    """Hash the new weights, in a way that does not depend on how they are sharded."""
    sums = [0] * len(snapshot.tensors)
    for number, (digest, _) in step.digests.items():
        sums[snapshot.runs[number].tensor] += digest
    tensors = sorted(zip(snapshot.tensors, (each % 2**64 for each in sums), strict=True))
    return hashlib.sha256(repr(tensors).encode()).hexdigest()


class ShardedPublisher:
    def __init__(self, to: _chains.Destination, group: Any) -> None:
        self._to, self._group = to, group
        self._peers: Peers | None = None
        self._layout: object = None
        self._laid_out: tuple[Snapshot, Copies] | None = None
        self._is_current = False  # the snapshot holds the step that was published last
        self.last = Outcome()
        # If the publisher is never closed, Python prints what this raises.
        self._print_at_the_end = weakref.finalize(self, self.last.raise_if_unseen)
        self.is_idle = threading.Event()
        self.is_idle.set()

    def _lay_out(
        self, peers: Peers, holdings: list[Holding], gpu: int | None
    ) -> tuple[Snapshot, Copies]:
        self._laid_out, self._is_current = None, False
        with peers.failing_together():
            theirs = _chains.published_if_readable(self._to.location) if peers.index == 0 else {}
        listed, names_in_chain = zip(*peers.gather((holdings, list(theirs))), strict=True)
        everyone = [list(map(Holding.from_json, own)) for own in listed]
        # A chain keeps the names that it has, even those with a wrapper's prefix.
        names = _names.matched(
            {each.name for own in everyone for each in own}, set(names_in_chain[0])
        )
        everyone = [[each._replace(name=names[each.name]) for each in own] for own in everyone]
        with peers.failing_together(), torch.inference_mode(False):
            return Snapshot(peers, everyone, gpu), Copies(peers, everyone)

    def _take_in(self, request: Request) -> tuple[Snapshot, Step]:
        peers = self._peers = self._peers or peers_for(self._group, request.tensors)
        # If one rank has seen the last step's failure, the program has dealt with it.
        if self.last.failure and not any(peers.gather(self.last.was_seen)):
            self.last.raise_if_unseen()
        self.last.was_seen = True
        with peers.failing_together():
            number = _chains.whole_number("step", request.step)
            check_keep_float32(request.keep_float32, None)
            holdings, held = _holdings(request)
            gpu = _buffers.one_place({_buffers.gpu_of(each, "") for each in held if each.numel()})
        is_laid_out = self._laid_out is not None and (holdings, gpu) == self._layout
        own = None if request.step is None else number, is_laid_out, self._is_current
        steps, are_laid_out, are_current = zip(*peers.gather(own), strict=True)
        if len(set(steps)) > 1:
            raise MismatchError(f"the ranks publish different steps: {sorted(set(steps), key=str)}")
        if self._laid_out is None or not all(are_laid_out):
            names = {name for own in peers.gather(list(request.tensors)) for name in own}
            check_keep_float32(request.keep_float32, names)
            self._laid_out, self._layout = self._lay_out(peers, holdings, gpu), (holdings, gpu)
        snapshot, copies = self._laid_out
        copies.check(snapshot.context, held)
        has_base = all(are_laid_out + are_current) or all(
            peers.gather(snapshot.restore(self._to.location))
        )
        self._is_current = False
        with peers.failing_together(), torch.no_grad():
            try:
                own_digests = snapshot.update(held, diffs=has_base)
            except OSError as error:
                raise FileError(f"cannot write a temporary file: {error}") from error
        listed = peers.gather(list(own_digests.items()))
        step = Step(
            number, {run: (new, old) for each in listed for run, (new, old) in each}, has_base
        )
        with peers.failing_together():
            if peers.index == 0:
                self._to.check_job(lambda: _fingerprint(snapshot, step))
        return snapshot, step

    def _finish(self, snapshot: Snapshot, step: Step, outcome: Outcome) -> None:
        report = None
        try:
            report = Relay(snapshot).publish(self._to, step)
        except BaseException as error:
            outcome.failure = as_error(error)
        snapshot.drop_patch()
        self._is_current = report is not None
        self.is_idle.set()  # first, so that the future's callbacks may publish
        outcome.settle(report)

    @_signals.deferred
    def begin(self, request: Request) -> Future[Report]:
        """Collective, once `is_idle` is set."""
        arguments = *self._take_in(request), (outcome := Outcome())
        self._print_at_the_end.detach()
        self.last, self._print_at_the_end = outcome, weakref.finalize(self, outcome.raise_if_unseen)
        self.is_idle.clear()
        try:
            # It is no daemon, so a program that ends first still publishes its last step.
            threading.Thread(
                target=self._finish, args=arguments, name="pulseloco-publish", daemon=False
            ).start()
        except RuntimeError:
            self._finish(*arguments)
        return outcome
