"""Writes a step whose records several ranks hold. It runs on their publishing threads."""

import collections
import ctypes
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from pulseloco import _native
from pulseloco._native import core
from pulseloco._native.errors import FileError, PulseError, TransportError
from pulseloco.sync import _dtypes
from pulseloco.sync._chains import Report, reported
from pulseloco.sync._destination import Destination
from pulseloco.sync._sharded.snapshot import Snapshot


def as_error(error: BaseException) -> PulseError:
    if isinstance(error, PulseError):
        return error
    return (FileError if isinstance(error, OSError) else TransportError)(str(error))


class Relay:
    """The first rank writes each file, while the others send it their stripes' records in order."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._peers = snapshot, snapshot.peers
        self._stream: Iterator[torch.Tensor] = iter(())
        self._failure: PulseError | None = None

    def _own(self, number: int, for_anchor: bool) -> torch.Tensor:
        """Return an own stripe's records, or none once this rank has failed."""
        try:
            if self._failure is None:
                return self._snapshot.encoded(number, for_anchor=for_anchor)
        except (PulseError, OSError) as error:
            self._failure = as_error(error)
        return self._snapshot.buffer[:0]

    def _ask(self, for_anchor: bool | None) -> None:
        """Tell the other ranks which file comes next, or with None that none does."""
        collections.deque(self._stream, 0)  # they listen again only when they have sent all
        self._peers.gather(for_anchor)
        self._stream = (
            self._peers.receive(self._snapshot.buffer, stripe.owner)
            if stripe.owner
            else self._own(number, bool(for_anchor))
            for number, stripe in enumerate(self._snapshot.stripes)
        )

    def _fetch(self, is_anchor: int, tensor: int, chunk: int, size: Any) -> int | None:
        try:
            if (tensor, chunk) == (self._snapshot.stripes[0].tensor, 0):
                self._ask(bool(is_anchor))
            records = next(self._stream)
        except Exception as error:
            self._failure = as_error(error)
            return None
        size[0] = len(records)
        return records.data_ptr()

    def _write(self, to: Destination, step: int) -> Report | PulseError:
        tensors, context = self._snapshot.tensors, self._snapshot.context
        # The data is never read, but C takes no tensor without any.
        described = (_dtypes.c_tensor(each.name, 1, each.dtype, each.shape) for each in tensors)
        table = (_native.NamedTensor * len(tensors))(*described)
        weights = table, len(tensors), bool(self._snapshot.patch), _native.FETCH_STRIPE(self._fetch)
        arguments = context.handle, to.location, *weights, step, ctypes.byref(to.config)
        try:
            return reported(core.pulse_python_publish_stripes, *arguments)
        except PulseError as error:
            return error
        finally:
            self._ask(None)

    def publish(self, to: Destination, step: int) -> Report:
        """Return the first rank's report on every rank, or raise the first cause of failure."""
        result = self._write(to, step) if self._peers.index == 0 else None
        while result is None and (for_anchor := self._peers.gather(None)[0]) is not None:
            for number in self._snapshot.own:
                self._peers.send(self._own(number, for_anchor), 0)
        for failure in self._failure, result:  # missing records also fail the writing
            with self._peers.failing_together():
                if isinstance(failure, PulseError):
                    raise failure
        fields = dataclasses.asdict(result) if isinstance(result, Report) else None
        return Report(**self._peers.gather(fields)[0])
