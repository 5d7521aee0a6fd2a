"""Publishes weights that several ranks share, or that one rank publishes in the background.

The caller's thread updates the snapshot, and encodes the patch as it goes. Another thread then
writes the step's files.
"""

import dataclasses
import threading
import warnings
import zlib
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from pulseloco import _buffers, _chains, _dtypes, _names, _signals, _slices
from pulseloco._chains import Report
from pulseloco._errors import ArgumentError, FileError, MismatchError
from pulseloco._weights import check_keep_float32
from pulseloco.torch._boxes import Box
from pulseloco.torch._peers import Peers, peers_for
from pulseloco.torch._relay import Relay, Step, as_error
from pulseloco.torch._runs import Holding
from pulseloco.torch._snapshot import INTEGERS, Snapshot

_SAMPLES = 32  # along each dimension, to tell whether ranks hold the same block


@dataclasses.dataclass(frozen=True)
class Request:
    weights: Any
    tensors: dict[str, Any]
    step: int | None
    bfloat16: bool
    keep_float32: Collection[str]
    warns: bool  # of a failure, since nobody may ask for the result


def _holdings(request: Request) -> tuple[list[Holding], list[torch.Tensor]]:
    tensors, weights = request.tensors, request.weights
    names = _names.to_publish(weights, tensors)
    kept = set(_names.matched(request.keep_float32, tensors).values())
    buffers = set(map(id, weights.buffers())) if isinstance(weights, torch.nn.Module) else set()
    holdings, held = [], []
    for name, value in tensors.items():
        for block in _slices.blocks_of(name, value):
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


def _sample(tensor: torch.Tensor) -> int:
    some = tensor.view(INTEGERS[tensor.element_size()])[
        tuple(slice(None, None, size // _SAMPLES + 1) for size in tensor.shape)
    ]
    return zlib.crc32(some.cpu().numpy().tobytes())


def _check_copies(
    ranks: tuple[int, ...], holdings: list[list[Holding]], samples: list[list[int]]
) -> None:
    first: dict[tuple[str, Box], tuple[int, int]] = {}
    for rank, held, sampled in zip(ranks, holdings, samples, strict=True):
        for holding, sample in zip(held, sampled, strict=True):
            other, theirs = first.setdefault((holding.name, holding.box), (rank, sample))
            if sample != theirs and not holding.is_buffer:
                raise MismatchError(
                    f"ranks {other} and {rank} hold different values of {holding.name}. "
                    "A name must mean the same tensor on all ranks, so pipeline stages cannot "
                    "each number their layers from 0"
                )


class ShardedPublisher:
    def __init__(self, to: _chains.Destination, group: Any) -> None:
        self._to, self._group = to, group
        self._peers: Peers | None = None
        self._layout: object = None
        self._snapshot: Snapshot | None = None
        self._is_current = False  # the snapshot holds the step that was published last
        self.is_idle = threading.Event()
        self.is_idle.set()

    def _lay_out(
        self, peers: Peers, holdings: list[Holding], held: list[torch.Tensor], gpu: int | None
    ) -> Snapshot:
        self._snapshot, self._is_current = None, False
        with peers.failing_together():
            theirs = _chains.published_if_readable(self._to.location) if peers.index == 0 else {}
            samples = [_sample(each) for each in held]
        everyone, all_samples, names_in_chain = zip(
            *peers.gather((holdings, samples, set(theirs))), strict=True
        )
        # A chain keeps the names that it has, even those with a wrapper's prefix.
        names = _names.matched({each.name for own in everyone for each in own}, names_in_chain[0])
        with peers.failing_together(), torch.inference_mode(False):
            _check_copies(peers.ranks, list(everyone), list(all_samples))
            return Snapshot(
                peers,
                [[each._replace(name=names[each.name]) for each in own] for own in everyone],
                gpu,
            )

    def _take_in(self, request: Request) -> tuple[Snapshot, Step]:
        peers = self._peers = self._peers or peers_for(self._group, request.tensors)
        with peers.failing_together():
            number = _chains.whole_number("step", request.step)
            check_keep_float32(request.keep_float32, None)
            holdings, held = _holdings(request)
            gpu = _buffers.one_place({_buffers.gpu_of(each, "") for each in held if each.numel()})
        is_laid_out = self._snapshot is not None and (holdings, gpu) == self._layout
        steps, are_laid_out, are_current = zip(
            *peers.gather((request.step, is_laid_out, self._is_current)), strict=True
        )
        if len(set(steps)) > 1:
            raise MismatchError(f"the ranks publish different steps: {sorted(set(steps), key=str)}")
        if self._snapshot is None or not all(are_laid_out):
            names = {name for own in peers.gather(list(request.tensors)) for name in own}
            check_keep_float32(request.keep_float32, names)
            self._snapshot, self._layout = (
                self._lay_out(peers, holdings, held, gpu),
                (holdings, gpu),
            )
        snapshot = self._snapshot
        has_base = all(are_laid_out + are_current) or all(
            peers.gather(snapshot.restore(self._to.location))
        )
        self._is_current = False
        with peers.failing_together(), torch.no_grad():
            try:
                own_digests = snapshot.update(held, diffs=has_base)
            except OSError as error:
                raise FileError(f"cannot write a temporary file: {error}") from error
        digests = {run: pair for each in peers.gather(own_digests) for run, pair in each.items()}
        return snapshot, Step(number, digests, has_base)

    def _finish(self, snapshot: Snapshot, step: Step, warns: bool, future: Future[Report]) -> None:
        try:
            report = Relay(snapshot).publish(self._to, step)
        except BaseException as error:
            try:
                if warns:
                    warnings.warn(f"a step was not published: {error}", stacklevel=1)
            finally:
                snapshot.drop_patch()
                self.is_idle.set()
                future.set_exception(as_error(error))
        else:
            snapshot.drop_patch()
            self._is_current = True
            self.is_idle.set()  # first, so that the future's callbacks may publish
            future.set_result(report)

    @_signals.deferred
    def begin(self, request: Request) -> Future[Report]:
        """Collective, once `is_idle` is set."""
        future: Future[Report] = Future()
        future.set_running_or_notify_cancel()  # one rank alone must not cancel it
        arguments = *self._take_in(request), request.warns, future
        self.is_idle.clear()
        try:
            # It is no daemon, so a program that ends first still publishes its last step.
            threading.Thread(
                target=self._finish, args=arguments, name="pulseloco-publish", daemon=False
            ).start()
        except RuntimeError:
            self._finish(*arguments)
        return future
