"""A pulse_transport on a process group. A thread of its own waits for each exchange."""

import ctypes
import queue
import threading
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from pulseloco import _native
from pulseloco._communicator import Communicator, Settings, make_config
from pulseloco._errors import ArgumentError

FIRST_TAG = 0x504C0000
FOR_EVER = timedelta(days=365)

_links_made: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def resolve(group: Any) -> Any:
    """Returns None where there is only this process."""
    if group is None:
        return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError("this rank is not in the group, or that is not a ProcessGroup")
    return group


def rank_in(group: Any) -> int:
    group = resolve(group)
    return 0 if group is None else int(group.rank())


def has_tags(group: Any) -> bool:
    """Only gloo keeps tagged messages apart from each other, and from collectives."""
    try:
        return bool(group._get_backend(torch.device("cpu")).name() == "gloo")
    except RuntimeError:
        return False


def _regions(address: int, offsets: Any, sizes: Any, ranks: int) -> list[torch.Tensor]:
    return [
        torch.frombuffer((ctypes.c_char * size).from_address(address + offset), dtype=torch.uint8)
        if size
        else torch.empty(0, dtype=torch.uint8)
        for offset, size in zip(offsets[:ranks], sizes[:ranks], strict=True)
    ]


class _Link:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.ranks = int(group.size())
        _links_made[group] = _links_made.get(group, 0) + 1
        self.tag = FIRST_TAG + _links_made[group] if has_tags(group) else None
        on_gpu = self.tag is None and torch.device("cpu") not in group._device_types
        self.stream = torch.cuda.Stream() if on_gpu else None
        self.status = ctypes.c_int(0)
        self.has_hung_up = False
        self.error = ctypes.create_string_buffer(256)
        self.exchanges: queue.SimpleQueue[_native.Exchange | None] = queue.SimpleQueue()
        self.callbacks = (
            _native.START(self.start),
            _native.core.pulse_python_test,
            _native.CANCEL(self.cancel),
            _native.LAST_ERROR(lambda _: ctypes.addressof(self.error)),
        )
        threading.Thread(target=self.serve, name="pulseloco", daemon=True).start()

    def transport(self) -> _native.Transport:
        addresses = (ctypes.cast(callback, ctypes.c_void_p) for callback in self.callbacks)
        head = (
            ctypes.sizeof(_native.Transport),
            ctypes.addressof(self.status),
            self.group.rank(),
            self.ranks,
        )
        return _native.Transport(*head, *addresses, None, _native.ANY_THREAD)

    def start(self, _context: int, exchange: Any) -> int:
        self.status.value = _native.PENDING
        if self.has_hung_up:
            return _native.TRANSPORT_FAILED
        self.exchanges.put(exchange.contents)
        return 0

    def hang_up(self) -> None:
        """Fails the exchange that is under way, or the next."""
        self.error.value = b"this rank was interrupted"
        self.has_hung_up = True
        self.status.value = _native.TRANSPORT_FAILED

    def cancel(self, _context: int) -> int:
        """The group may still write to the buffers, even after one of its waits has failed."""
        return _native.TRANSPORT_FAILED

    def close(self) -> None:
        self.exchanges.put(None)

    def serve(self) -> None:
        while (exchange := self.exchanges.get()) is not None:
            try:
                self.move(exchange)
                self.status.value = 0
            except Exception as error:
                self.error.value = str(error).encode(errors="replace")[: len(self.error) - 1]
                self.status.value = _native.TRANSPORT_FAILED
        self.group = None

    def move(self, exchange: _native.Exchange) -> None:
        sends = _regions(exchange.send, exchange.send_offsets, exchange.send_sizes, self.ranks)
        receives = _regions(exchange.recv, exchange.recv_offsets, exchange.recv_sizes, self.ranks)
        # The library's own timeout comes first.
        patience = (
            timedelta(milliseconds=2 * exchange.timeout_ms + 1000)
            if exchange.timeout_ms
            else FOR_EVER
        )
        if self.tag is None:
            self.move_all_at_once(sends, receives, patience)
            return
        works = [
            post([region], peer, self.tag)
            for post, regions in ((self.group.recv, receives), (self.group.send, sends))
            for peer, region in enumerate(regions)
            if len(region)
        ]
        for work in works:
            work.wait(patience)

    def move_all_at_once(
        self, sends: list[torch.Tensor], receives: list[torch.Tensor], patience: timedelta
    ) -> None:
        sizes = [[len(region) for region in regions] for regions in (receives, sends)]
        options = torch._C._distributed_c10d.AllToAllOptions()
        options.timeout = patience
        with torch.cuda.stream(self.stream):
            outgoing = torch.cat(sends).to(self.stream.device if self.stream else "cpu")
            incoming = outgoing.new_empty(sum(sizes[0]))
            self.group.alltoall_base(incoming, outgoing, *sizes, options).wait()
            for region, part in zip(receives, incoming.cpu().split(sizes[0]), strict=True):
                region.copy_(part)


def connect(group: Any = None, **settings: Unpack[Settings]) -> Communicator:
    """Collective. A Communicator on a process group, by default the world. It takes the `Settings`.

    Without torch.distributed, there is one rank.
    """
    group = resolve(group)
    if group is None:
        return Communicator.alone(**settings)
    config = make_config(settings)
    link = _Link(group)
    handle = ctypes.c_void_p()
    try:
        _native.core.pulse_comm_from_transport(
            *map(ctypes.byref, (link.transport(), config, handle))
        )
    except BaseException:
        link.close()
        raise
    return Communicator(handle, in_background=True, on_close=link.close, hang_up=link.hang_up)
