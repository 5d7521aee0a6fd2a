"""Writes a step whose records several ranks hold. It runs on their publishing threads."""

import ctypes
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from pulseloco import _chains, _dtypes, _native
from pulseloco._chains import Report
from pulseloco._errors import FileError, PulseError, TransportError
from pulseloco._native import core
from pulseloco.torch._peers import error_from_json, error_to_json
from pulseloco.torch._snapshot import Snapshot


class Step(NamedTuple):
    number: int
    digests: dict[int, tuple[int, int]]  # for each run, what it adds to the new and the old digest
    has_base: bool


def as_error(error: BaseException) -> PulseError:
    if isinstance(error, PulseError):
        return error
    return (FileError if isinstance(error, OSError) else TransportError)(str(error))


class Relay:
    """The first rank writes each file, while the others send it their runs' records in order."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._peers = snapshot, snapshot.peers
        self._failure: PulseError | None = None

    def _announce(self, for_anchor: bool | None) -> bool | None:
        """Return which file the first rank wants next, or None if it wants no more."""
        wanted: bool | None = self._peers.gather(for_anchor)[0]
        return wanted

    def _own(self, number: int, for_anchor: bool) -> torch.Tensor:
        """Return an own run's records, or none once this rank has failed."""
        try:
            if self._failure is None:
                return self._snapshot.encoded(number, for_anchor=for_anchor)
        except (PulseError, OSError) as error:
            self._failure = as_error(error)
        return self._snapshot.buffer[:0]

    def _send(self, for_anchor: bool) -> None:
        for number in self._snapshot.own:
            records = self._own(number, for_anchor)
            self._peers.send(torch.tensor(len(records), device="cpu"), 0)
            if len(records):
                self._peers.send(records, 0)

    def _receive(self, for_anchor: bool) -> Iterator[torch.Tensor]:
        self._announce(for_anchor)
        for number, run in enumerate(self._snapshot.runs):
            if run.owner == 0:
                yield self._own(number, for_anchor)
                continue
            size = self._peers.receive(torch.tensor(0, device="cpu"), run.owner)
            records = self._snapshot.buffer[: int(size)]
            yield self._peers.receive(records, run.owner) if size else records

    def _write(self, to: _chains.Destination, step: Step) -> Report | PulseError:
        tensors, runs = self._snapshot.tensors, self._snapshot.runs
        # The data is never read, but C takes no tensor without any.
        described = (_dtypes.c_tensor(each.name, 1, each.dtype, each.shape) for each in tensors)
        table = (_native.NamedTensor * len(tensors))(*described)
        sums = np.zeros((2, len(tensors)), np.uint64)
        for number, pair in step.digests.items():
            sums[:, runs[number].tensor] += np.array(pair, np.uint64)
        stream: Iterator[torch.Tensor] = iter(())

        def end_stream() -> None:
            for _ in stream:  # the other ranks listen again only when they have sent all
                pass

        def fetch(is_anchor: int, tensor: int, chunk: int, size: Any) -> int | None:
            nonlocal stream
            try:
                if (tensor, chunk) == (runs[0].tensor, 0):
                    end_stream()
                    stream = self._receive(bool(is_anchor))
                records = next(stream)
            except Exception as error:
                self._failure = as_error(error)
                return None
            size[0] = len(records)
            return records.data_ptr()

        digests = sums[0].ctypes.data, sums[1].ctypes.data if step.has_base else None
        weights = table, len(tensors), *digests, _native.FETCH_RUN(fetch)
        try:
            return _chains.reported(
                core.pulse_python_publish_runs,
                to.location,
                *weights,
                step.number,
                ctypes.byref(to.config),
                to.history,
            )
        except PulseError as error:
            return error
        finally:
            end_stream()
            self._announce(None)

    def publish(self, to: _chains.Destination, step: Step) -> Report:
        """Return the first rank's report on every rank, or raise the first cause of failure."""
        result = self._write(to, step) if self._peers.index == 0 else None
        while self._peers.index != 0 and (for_anchor := self._announce(None)) is not None:
            self._send(for_anchor)
        failure = self._failure and error_to_json(self._failure)
        written = result and (
            dataclasses.asdict(result) if isinstance(result, Report) else error_to_json(result)
        )
        failures, results = zip(*self._peers.gather((failure, written)), strict=True)
        outcome = next(filter(None, failures), results[0])
        if isinstance(outcome, list):
            raise error_from_json(*outcome)
        return Report(**outcome)
