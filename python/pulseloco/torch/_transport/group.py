"""A pulse_transport on a process group. A thread of its own waits for each exchange.

A gloo group also has streams, in gloo.py, and then exchanges only make the communicator.
"""

import contextlib
import ctypes
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from pulseloco import _native
from pulseloco._native import signals as _signals
from pulseloco._native.errors import ArgumentError, PulseError, StateError
from pulseloco._rounds import connection as _connection
from pulseloco._rounds.communicator import Communicator
from pulseloco._rounds.settings import Settings, make_config
from pulseloco.torch._transport import gloo, keepalive, nccl
from pulseloco.torch._transport import site as _site
from pulseloco.torch._transport.gloo import FIRST_TAG, FOR_EVER

# Gloo picks a network interface by the tag, modulo the number of interfaces. Every number up to 16
# divides this, so tags that differ by it use the same interface.
SAME_INTERFACE = 720720
JOINS_SITES = 1 << 31  # PL_TRANSPORT_JOINS_SITES
# Where launchers put the number of ranks: torchrun, Open MPI, MPICH and Intel MPI, and srun.
LAUNCHERS_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

# For each group that `join_sites` made, the timeout that it was given.
joined_timeouts: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_links_made: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_running: "set[_Link]" = set()
# By group, after `connect` was interrupted.
_half_connected: "weakref.WeakKeyDictionary[Any, _Link]" = weakref.WeakKeyDictionary()
_inherited: list[Any] = []  # the groups of the process that forked this one


def track(group: Any) -> Any:
    """Note a group for later: keep its connections alive, and let a forked child recognise it."""
    known = resolve(group) if group is None else group
    if dist.is_available() and isinstance(known, dist.ProcessGroup):
        _links_made.setdefault(known, 0)
        if has_tags(known):
            keepalive.keep_gloo_alive()
    return group


def resolve(group: Any) -> Any:
    """Return the group, by default the world, or None if torch.distributed is not initialised."""
    if group is None:
        return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError("this rank is not in the group, or that is not a ProcessGroup")
    return group


def has_tags(group: Any) -> bool:
    """Whether the group is gloo, which alone keeps tagged messages and collectives apart."""
    try:
        return bool(gloo.backend_of(group).name() == "gloo")
    except RuntimeError:
        return False


def _regions(address: int, offsets: Any, sizes: Any, ranks: int) -> list[torch.Tensor]:
    return [
        torch.frombuffer((ctypes.c_char * size).from_address(address + offset), dtype=torch.uint8)
        if size
        else torch.empty(0, dtype=torch.uint8)
        for offset, size in zip(offsets[:ranks], sizes[:ranks], strict=True)
    ]


def _describe(text: Any, error: Exception) -> None:
    text.value = (str(error) or repr(error)).encode(errors="replace")[: len(text) - 1]


class _Link:
    """The transport's callbacks, and the thread that runs their exchanges on the group.

    A thread may be stuck in one of gloo's waits long after `close`. So threads hold only the back
    end, and their waits are failed once the program has let go of the group.
    """

    def __init__(self, group: Any, gpu: int | None, timeout_ms: int) -> None:
        self.group = group  # kept alive while a communicator uses it
        self.rank, self.ranks = int(group.rank()), int(group.size())
        _links_made[group] = _links_made.get(group, 0) + 1
        self.tag = FIRST_TAG + _links_made[group] if has_tags(group) else None
        self.backend = group if self.tag is None else gloo.backend_of(group)
        self.stream = None if gpu is None else torch.cuda.Stream(gpu)
        self.error = error = ctypes.create_string_buffer(256)
        pipes = ctypes.create_string_buffer(_native.PIPES_BYTES)
        self.status = ctypes.c_int.from_buffer(pipes)
        self.callbacks = (
            _native.START(self.start),
            _native.LAST_ERROR(lambda _: ctypes.addressof(error)),
        )
        start, last_error = (ctypes.cast(each, ctypes.c_void_p) for each in self.callbacks)
        # There is no `cancel`, since the group may write to the buffers even after a failure.
        self.transport = _native.Transport(
            size=ctypes.sizeof(_native.Transport),
            context=ctypes.addressof(pipes),
            rank=self.rank,
            ranks=self.ranks,
            start=start,
            last_error=last_error,
            flags=_native.ANY_THREAD | (JOINS_SITES if group in joined_timeouts else 0),
        )
        self.streams: gloo.Streams | None = None
        if self.tag is not None and 1 < self.ranks <= gloo.MOST_RANKS:
            tag, on_error = self.tag + SAME_INTERFACE, functools.partial(_describe, error)
            self.streams = gloo.Streams(self.transport, pipes, group, tag, timeout_ms, on_error)
        else:
            _native.core.pulse_python_open_pipes(ctypes.byref(self.transport), None, 0, 0)
        self.closer: threading.Thread | None = None  # a finalizer can make it one of this link's
        self.is_stuck = False  # a thread is still waiting in the group, after `close`
        self.lock = threading.Lock()  # guards `status`, `latest` and `started`
        self.latest: _native.Exchange | None = None
        self.started = 0  # exchanges, since `connect` was last called
        self.handshakes: list[torch.Tensor] | None = None  # received in the first exchange
        self.exiting = False
        self.exchanges: queue.SimpleQueue[tuple[_native.Exchange, bool] | None] = (
            queue.SimpleQueue()
        )
        # A daemon, or Python would wait for it before it ran the exit handler that ends it.
        self.thread = threading.Thread(target=self.serve, name="pulseloco", daemon=True)
        self.finalizer = _connection.finalize(group, self.stop)
        _running.add(self)
        self.thread.start()

    def start(self, _context: int, exchange: Any) -> int:
        with self.lock:
            self.status.value = _native.PENDING
            self.latest = exchange.contents
            self.exchanges.put((self.latest, self.started == 0))
            self.started += 1
        return 0

    def threads(self) -> list[threading.Thread]:
        return [self.thread, *(self.streams.threads if self.streams else ())]

    def close(self) -> None:
        """End the threads: now, or when the waits that they are stuck in end."""
        self.closer = threading.current_thread()
        self.exchanges.put(None)
        streams_have_ended = self.streams is None or self.streams.close()
        self.is_stuck = self.status.value == _native.PENDING or not streams_have_ended
        if not self.is_stuck and self.thread is not threading.current_thread():
            self.thread.join()
        self.group = None

    def stop(self) -> None:
        """Close, and fail the waits that are stuck, after which the group cannot be used."""
        backend = self.backend
        if self.closer is None:
            self.close()
        if self.is_stuck and backend is not None:
            if self.tag is None:
                _keep_for_ever(backend)  # its destructor would wait for the collective
            else:
                _disconnect(backend, self.tag - SAME_INTERFACE)

    def stop_for_exit(self) -> None:
        """Stop the threads at exit.

        A thread that returns from PyTorch while Python shuts down aborts the process.
        """
        self.exiting = True
        self.stop()
        deadline = time.monotonic() + 1
        for thread in self.threads():
            thread.join(deadline - time.monotonic())

    def serve(self) -> None:
        if self.stream is not None:  # a new thread is on GPU 0, and would make a context there
            torch.cuda.set_device(self.stream.device)
        status = 0
        while (job := self.exchanges.get()) is not None:
            exchange, is_first = job
            try:
                if status == 0:
                    (self.shake_hands if is_first else self.move)(exchange)
            except Exception as error:
                _describe(self.error, error)
                status = _native.TRANSPORT_FAILED
            with self.lock:
                if exchange is self.latest:
                    self.status.value = status
        for thread in self.threads()[1:]:
            if thread is not self.closer:
                thread.join()
        if self.streams is not None:
            self.streams.release_pages()
        self.finalizer.detach()
        self.backend = None
        _running.discard(self)

    def shake_hands(self, exchange: _native.Exchange) -> None:
        """Run the first exchange. It cannot be cancelled, so a repeated `connect` reuses it."""
        receives = _regions(exchange.recv, exchange.recv_offsets, exchange.recv_sizes, self.ranks)
        if self.handshakes is None:
            self.move(exchange)
            self.handshakes = [region.clone() for region in receives]
        for region, handshake in zip(receives, self.handshakes, strict=True):
            region.copy_(handshake)

    def move(self, exchange: _native.Exchange) -> None:
        sends = _regions(exchange.send, exchange.send_offsets, exchange.send_sizes, self.ranks)
        receives = _regions(exchange.recv, exchange.recv_offsets, exchange.recv_sizes, self.ranks)
        if self.tag is None:
            self.move_all_at_once(sends, receives)
            return
        works = [
            post([region], peer, self.tag)
            for post, regions in ((self.backend.recv, receives), (self.backend.send, sends))
            for peer, region in enumerate(regions)
            if len(region)
        ]
        for work in works:
            work.wait(FOR_EVER)

    def move_all_at_once(self, sends: list[torch.Tensor], receives: list[torch.Tensor]) -> None:
        sizes = [[len(region) for region in regions] for regions in (receives, sends)]
        options = torch._C._distributed_c10d.AllToAllOptions()
        options.timeout = FOR_EVER
        with torch.cuda.stream(self.stream):
            outgoing = torch.cat(sends).to(self.stream.device if self.stream else "cpu")
            incoming = outgoing.new_empty(sum(sizes[0]))
            work = self.backend.alltoall_base(incoming, outgoing, *sizes, options)
            while not work.is_completed():
                if self.exiting:
                    raise StateError("the process is exiting")
                time.sleep(0.0001)
            work.wait()
            for region, part in zip(receives, incoming.cpu().split(sizes[0]), strict=True):
                region.copy_(part)


def _disconnect(group: Any, unused_tag: int) -> None:
    """Fail all of gloo's waits. They cannot be cancelled, but one timeout closes every socket."""
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, unused_tag).wait(timedelta(milliseconds=1))


def _keep_for_ever(kept: Any) -> None:
    """Leak a reference, so that not even Python's shutdown destroys it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))


def _stop_links() -> None:
    for link in list(_running):
        link.stop_for_exit()


def _leave_groups_to_parent() -> None:
    """In a forked child, keep the parent's groups from being used or destroyed.

    Destroying a gloo group there hangs, and takes the parent's sockets off epoll.
    """
    made_by_torch = dist.distributed_c10d._world.pg_map if dist.is_available() else {}
    for group in [*_links_made, *made_by_torch]:
        _keep_for_ever(group)
        _inherited.append(group)
    for link in _running:
        _keep_for_ever(link)
    _running.clear()
    _half_connected.clear()


_connection.after_closing_at_exit.append(_stop_links)
os.register_at_fork(after_in_child=_leave_groups_to_parent)


@_signals.deferred
def connect(group: Any = None, **settings: Unpack[Settings]) -> Communicator:
    """Collective. Make a Communicator on a process group, by default the world.

    The keyword arguments are those of `Settings`. Without torch.distributed, there is one rank.
    """
    return connect_for((), group, settings)


class Membership:
    """Makes the communicators of an OuterOptimizer or a Reducer, and remembers its rank."""

    def __init__(self, group: Any) -> None:
        self._place = 0, 1
        self._closes = 0
        self._latest: _connection.Connection | None = None  # the owner may not have stored it yet
        if group is None:
            self.place_in(group)
        self._had_world = self._place[1] > 1

    def place_in(self, group: Any) -> tuple[int, int]:
        """Return the rank and the group's size, or the last known if the world is destroyed."""
        if (group := resolve(group)) is not None:
            self._place = int(group.rank()), int(group.size())
        return self._place

    def connect(
        self, tensors: Iterable[torch.Tensor], group: Any, settings: Settings
    ) -> Communicator:
        """Like `connect_for`, but `close` ends the wait with a StateError."""
        if self._had_world and resolve(_site.process_group(group)) is None:
            raise StateError("the process group has been destroyed, so this rank would train alone")
        closes, closed = self._closes, "closed while connecting to the other ranks"
        try:
            with _signals.cancellable(lambda: self._closes != closes):
                comm = connect_for(tensors, group, settings)
        except PulseError:
            if self._closes != closes:
                raise StateError(closed) from None
            raise
        self._latest = comm._connection
        if self._closes != closes:
            comm.close()
            raise StateError(closed)
        if group is None:
            self._place = comm.rank, comm.size
        return comm

    def close(self) -> None:
        """From any thread, end a `connect`, or close the communicator that it made last."""
        self._closes += 1
        latest, self._latest = self._latest, None
        if latest is not None:
            latest.close_without_waiting()


def _gpu_for(tensors: Iterable[torch.Tensor], group: Any) -> int:
    """Return this rank's GPU, which not every program makes the current device."""
    devices = (each.device for each in tensors if each.is_cuda)
    device = next(devices, group.bound_device_id)
    return int(torch.cuda.current_device() if device is None else device.index)


def require_one_rank() -> None:
    """The first variable that is set decides, since one launcher may run another."""
    name = next(filter(os.environ.get, LAUNCHERS_SIZES), None)
    if name is not None and os.environ[name] != "1":
        raise StateError(
            f"{name} is {os.environ[name]}, but there is no process group, so each rank would "
            "train alone. Call torch.distributed.init_process_group first, or set WORLD_SIZE=1 if "
            "the ranks are separate runs"
        )


def connect_for(tensors: Iterable[torch.Tensor], group: Any, settings: Settings) -> Communicator:
    """Like `connect`, within a deferred call. A group that needs a GPU uses that of `tensors`."""
    group = resolve(_site.process_group(group))
    if group is None:
        require_one_rank()
        return Communicator.alone(**settings)
    if group.size() > 1 and any(group is each for each in _inherited):
        raise StateError(
            "the process group belongs to the process that forked this one; make a new group here"
        )
    if group in joined_timeouts:
        settings = Settings(timeout=joined_timeouts[group]) | settings
    config = make_config(settings)
    needs_gpu = torch.device("cpu") not in track(group)._device_types and not has_tags(group)
    gpu = _gpu_for(tensors, group) if needs_gpu else None
    if gpu is not None and (store := nccl.store_of(group)) is not None:
        return nccl.connect(group, store, gpu, config)
    link = _half_connected.pop(group, None) or _Link(group, gpu, config.timeout_ms)
    link.group, link.started = group, 0
    handle = ctypes.c_void_p()
    try:
        _signals.call_interruptibly(
            _native.core.pulse_comm_from_transport,
            *map(ctypes.byref, (link.transport, config, handle)),
        )
    except BaseException:
        if link.started == 1 and (_signals.interrupted() or _signals.cancelled()):
            _half_connected[group], link.group = link, None
        else:
            link.close()
        raise
    track(group)  # again, since gloo may connect lazily
    return Communicator(handle, aborts_in_background=link.tag is not None, on_close=link.close)
