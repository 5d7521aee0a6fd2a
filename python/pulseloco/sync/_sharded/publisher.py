"""The caller's thread updates the snapshot and encodes the patch, and another writes the files."""

import functools
import threading
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from pulseloco import _names
from pulseloco._native import buffers as _buffers
from pulseloco._native import signals as _signals
from pulseloco._native.errors import ArgumentError, MismatchError
from pulseloco.sync import _chains, _dtypes, _slices
from pulseloco.sync._destination import Destination
from pulseloco.sync._sharded.copies import Copies, digest
from pulseloco.sync._sharded.outcome import Outcome
from pulseloco.sync._sharded.peers import peers_for
from pulseloco.sync._sharded.relay import Relay, as_error
from pulseloco.sync._sharded.snapshot import INTEGERS, Snapshot
from pulseloco.sync._sharded.stripes import Box, Holding, Tensor
from pulseloco.sync._weights import check_keep_float32


def _blocks(name: str, value: Any) -> list[_slices.Block]:
    """A rank outside a DTensor's mesh lists an empty block, so that the tensor is not forgotten."""
    blocks = _slices.blocks_of(name, value)
    if blocks or not _slices.is_dtensor(value) or value.ndim == 0:
        return blocks
    zeros = (0,) * value.ndim
    return [_slices.Block(torch.empty(zeros, dtype=value.dtype), zeros, tuple(value.shape))]


def _holdings(
    weights: Any, tensors: dict[str, Any], cast: Collection[str]
) -> tuple[list[Holding], list[torch.Tensor]]:
    """Describe this rank's blocks, and view them as integers, unless they are masters to cast."""
    names = _names.to_publish(weights, tensors)
    buffers = set(map(id, weights.buffers())) if isinstance(weights, torch.nn.Module) else set()
    holdings, held = [], []
    for name, value in tensors.items():
        for block in _blocks(name, value):
            bits, dtype = block.tensor, _buffers.dtype_name(block.tensor)
            _dtypes.number_of(name, dtype)
            if block.whole is None:
                raise ArgumentError(f"{name}'s slice lacks the whole_shape that a publisher needs")
            if isinstance(bits, np.ndarray):
                bits = torch.as_tensor(bits.view(f"i{bits.itemsize}"))
            if name in cast and bits.dtype == torch.float32:
                dtype, bits = "bfloat16", bits.detach()
            else:
                bits = bits.detach().view(INTEGERS[bits.itemsize])
            tensor = Tensor(names[name], dtype, getattr(torch, dtype).itemsize, block.whole)
            box = Box(block.offsets or (0,) * bits.ndim, tuple(bits.shape))
            holdings.append(Holding(tensor, box, id(value) in buffers))
            held.append(bits)
    return holdings, held


def _from_json(fields: list[Any], names: dict[str, str]) -> Holding:
    (name, dtype, width, shape), box, is_buffer = fields
    return Holding(
        Tensor(names[name], dtype, width, tuple(shape)), Box(*map(tuple, box)), is_buffer
    )


class ShardedPublisher:
    def __init__(
        self, to: Destination, group: Any, tensors: Any, bfloat16: bool, kept: Collection[str]
    ) -> None:
        self._to, self._peers = to, peers_for(group, tensors)
        self._bfloat16, self._keep_float32 = bfloat16, kept
        self._layout: object = None  # what the snapshot was made for
        self._is_current = False  # the snapshot holds the step that was published last
        self.last = Outcome()
        self.is_idle = threading.Event()
        self.is_idle.set()

    def _lay_out(self, own_names: list[str], holdings: list[Holding], gpu: int | None) -> None:
        peers, self._layout, self._is_current = self._peers, None, False
        vars(self).pop("_snapshot", None)  # there may be no room for two
        with peers.failing_together():
            theirs = _chains.published_if_readable(self._to.location) if peers.index == 0 else {}
        own = own_names, holdings, list(theirs)
        given, listed, in_chain = zip(*peers.gather(own), strict=True)
        check_keep_float32(self._keep_float32, set().union(*given))
        # A chain keeps the names that it has, even those with a wrapper's prefix.
        names = _names.matched({t[0] for own in listed for t, _, _ in own}, set(in_chain[0]))
        everyone = [[_from_json(each, names) for each in own] for own in listed]
        with peers.failing_together(), torch.inference_mode(False):
            self._snapshot = Snapshot(peers, everyone, self._to.context(gpu), gpu)
        self._copies, self._layout = Copies(peers, everyone), (holdings, gpu)

    def _take_in(self, weights: Any, tensors: dict[str, Any], step: int | None) -> int:
        peers = self._peers
        # If one rank has seen the last step's failure, the program has dealt with it.
        if unseen := self.last.unseen:
            unseen() if all(peers.gather(unseen.alive)) else unseen.detach()
        with peers.failing_together():
            number = _chains.whole_number("step", step)
            check_keep_float32(self._keep_float32, None)
            cast = tensors.keys() - _names.matched(self._keep_float32, tensors).values()
            holdings, held = _holdings(weights, tensors, cast if self._bfloat16 else ())
            gpu = _buffers.one_place({_buffers.gpu_of(each, "") for each in held if each.numel()})
        own = None if step is None else number, (holdings, gpu) == self._layout, self._is_current
        steps, are_laid_out, are_current = zip(*peers.gather(own), strict=True)
        if len(set(steps)) > 1:
            raise MismatchError(f"the ranks publish different steps: {sorted(set(steps), key=str)}")
        if not all(are_laid_out):
            self._lay_out(list(tensors), holdings, gpu)
        self._copies.check(held)
        with peers.failing_together():
            if peers.index == 0:
                self._to.check_job(lambda: (self._snapshot.tensors, list(map(digest, held))))
        has_base = all(are_laid_out + are_current) or all(
            peers.gather(self._snapshot.restore(self._to.location))
        )
        self._is_current = False
        with peers.failing_together(), torch.no_grad():
            self._snapshot.update(held, diffs=has_base)
        return number

    @_signals.deferred
    def _finish(self, step: int, outcome: Outcome) -> None:
        try:
            report = Relay(self._snapshot).publish(self._to, step)
            self._is_current, settle = True, functools.partial(outcome.set_result, report)
        except BaseException as error:
            outcome.note(failure := as_error(error))
            settle = functools.partial(outcome.set_exception, failure)
        self._snapshot.drop_patch()
        self.is_idle.set()  # first, so that the future's callbacks may publish
        settle()

    @_signals.deferred
    def begin(self, weights: Any, tensors: dict[str, Any], step: int | None) -> Outcome:
        """Collective, once `is_idle` is set."""
        arguments = self._take_in(weights, tensors, step), (outcome := Outcome())
        outcome.set_running_or_notify_cancel()  # one rank alone must not cancel it
        self.last = outcome
        self.is_idle.clear()
        main = threading.main_thread()
        if main is threading.current_thread() and not main.is_alive():
            self._finish(*arguments)  # in an exit hook, it is too late for Python to join a thread
            return outcome
        try:
            # It is no daemon, so a program that ends first still publishes its last step.
            threading.Thread(
                target=self._finish, args=arguments, name="pulseloco-publish", daemon=False
            ).start()
        except RuntimeError:
            self._finish(*arguments)
        return outcome
