"""Select and apply, the two local halves of an outer step. They wrap pulseloco_update.h."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pulseloco import _native
from pulseloco._native import buffers as _buffers
from pulseloco._native import core
from pulseloco._native.errors import ArgumentError
from pulseloco._rounds import connection as _connection

Update = bytes | memoryview


class Part(NamedTuple):
    """A rank's block of a named tensor, as pulse_shard. The buffers are contiguous and float32."""

    name: str
    whole_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    theta: Any
    local: Any = None
    momentum: Any = None
    residual: Any = None


class Selection(NamedTuple):
    update: bytes
    entries: int
    residual_norm: float
    fingerprint: int


def array_of(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


def _updates(updates: Sequence[Update]) -> Any:
    views = [np.frombuffer(each, np.uint8) for each in updates]
    return array_of(_native.Update, [(each.ctypes.data, len(each)) for each in views])


def table_of(parts: Sequence[Part], buffers: list[_buffers.Buffer]) -> Any:
    """Return an array of pulse_shard, and add the buffers that it points into to `buffers`."""
    rows = []
    for name, whole, offsets, *columns in parts:
        shape, addresses = next(x.shape for x in columns if x is not None), []
        for column in columns:
            view = None if column is None else _buffers.view(column, name, written=True)
            if view and (view.dtype != "float32" or column.shape != shape):
                raise ArgumentError(f"{name} and its state must be float32, and of one shape")
            buffers += [view] if view else []
            addresses.append(view and view.address)
        places = (array_of(ctypes.c_size_t, each) for each in (shape, offsets, whole))
        rows.append((name.encode(errors="surrogatepass"), *addresses, len(shape), *places))
    return array_of(_native.Shard, rows)


class Updater:
    """Keeps a pulse_updater for the place where the last call's tensors were."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._place: object = None
        self._handle = ctypes.c_void_p()
        self._destroy: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Updater, (self._threads,)

    def close(self) -> None:
        """Free the threads and the scratch memory, until the next call."""
        self._place = None
        if self._destroy is not None:
            self._destroy()

    def handle_for(self, parts: Sequence[Part]) -> tuple[ctypes.c_void_p, Any]:
        """Return the pulse_updater for the place where the parts are, and an array of them."""
        buffers: list[_buffers.Buffer] = []
        table = table_of(parts, buffers)
        gpu = _buffers.common_gpu(_buffers.unless_offloaded(buffers))
        stream = None if gpu is None else _buffers.current_stream(gpu)
        if self._place != (place := (os.getpid(), gpu, stream)):
            self.close()
            self._handle = handle = ctypes.c_void_p()
            if gpu is None:
                core.pulse_updater_create(self._threads, ctypes.byref(handle))
            else:
                allocator = ctypes.byref(_buffers.torch_allocator())
                create = _native.cuda().pulse_cuda_updater_create
                create(self._threads, allocator, stream, ctypes.byref(handle))
            self._place = place
            self._destroy = _connection.finalize(self, core.pulse_updater_destroy, handle)
        return self._handle, table

    def _call(self, function: Any, parts: Sequence[Part], *arguments: Any) -> None:
        function(*self.handle_for(parts), *arguments)

    def select(
        self, parts: Sequence[Part], rule: tuple[int, float, float], site: int, *, dry_run: bool
    ) -> Selection:
        """`rule` has mantissa_bits, gate_scale and dither."""
        settings = _native.Rule(ctypes.sizeof(_native.Rule), *rule, site, dry_run)
        made = _native.Selection()
        self._call(core.pulse_select, parts, len(parts), *map(ctypes.byref, (settings, made)))
        update = _native.bytes_at(made.update.data, made.update.size)
        return Selection(update, made.entries, made.residual_norm, made.fingerprint)

    def apply(
        self,
        parts: Sequence[Part],
        updates: Sequence[Update],
        scales: Sequence[float] | None,
        *,
        own: int,
        lr: float,
        mu: float,
    ) -> None:
        """Take one step, with an update from each site. This site's is updates[own]."""
        factors = None if scales is None else array_of(ctypes.c_float, scales)
        step = _native.Step(_updates(updates), len(updates), factors, len(updates), lr, mu, own, 1)
        self._call(core.pulse_apply, parts, len(parts), ctypes.byref(step), 1)

    def rebase(
        self,
        parts: Sequence[Part],
        *,
        onto: Sequence[Any] | None = None,
        scale: float = 1,
        taken: Sequence[Update] = (),
    ) -> None:
        bases = onto and array_of(ctypes.c_void_p, [_buffers.address_of(each) for each in onto])
        arguments = bases or None, scale, _updates(taken), len(taken)
        self._call(core.pulse_rebase, parts, len(parts), *arguments)

    def add_residual(self, parts: Sequence[Part], departed: Sequence[Part]) -> None:
        self._call(core.pulse_add_residual, parts, table_of(departed, []), len(parts))
