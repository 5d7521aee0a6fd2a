"""A byte stream to each rank of a gloo group, and one from it.

Gloo sends a message only once the receiver has announced a buffer for it, which costs a round trip
unless that was done beforehand. So many receives stay posted from the start, each large enough for
any message. python/pipes.h describes the C side.
"""

import collections
import contextlib
import ctypes
import functools
import mmap
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from pulseloco import _native
from pulseloco._native import core

# When one of gloo's waits times out, it closes all of the group's sockets. A wait that was
# abandoned may last for as long as the program runs, so only the library's own timeout applies.
FOR_EVER = timedelta(days=365)
FIRST_TAG = 0x504C0000  # for small values; each communicator takes one of those that follow
MOST_RANKS = _native.PIPES_MOST_RANKS  # a larger group uses exchanges
POSTED_RECEIVES = 80  # for each peer: more than the messages of a round that has 32 windows
LARGEST_MESSAGE = 1 << 20  # divided among the peers
SMALLEST_LIMIT = 1 << 16
EMPTY_MESSAGE = 12  # bytes, all zero

# A receive cannot be cancelled, and gloo stops reading a socket if bytes come for one that has been
# freed. So those of closed streams last as long as their group.
_abandoned: "weakref.WeakKeyDictionary[Any, list[Any]]" = weakref.WeakKeyDictionary()


def backend_of(group: Any) -> Any:
    """Return what sends for a group on the CPU. Holding it does not keep the group alive."""
    return group._get_backend(torch.device("cpu"))


def _allocate(rows: int, size: int) -> tuple[mmap.mmap, torch.Tensor]:
    """Return memory whose pages cost nothing until they are written."""
    memory = mmap.mmap(-1, rows * size, flags=mmap.MAP_PRIVATE)
    return memory, torch.frombuffer(memory, dtype=torch.uint8).view(rows, size)


class Streams:
    """Gives a transport its streams, and has their threads and memory."""

    def __init__(
        self,
        transport: _native.Transport,
        pipes: Any,
        group: Any,
        tag: int,
        timeout_ms: int,
        on_error: Callable[[Exception], None],
    ) -> None:
        ranks = transport.ranks
        self._pipes = pipes  # the memory of the transport's context
        self._tag = tag
        self._on_error = on_error
        capacity = max(LARGEST_MESSAGE // (ranks - 1), SMALLEST_LIMIT)
        # Only a whole message counts as progress. pulseloco.h allows 64 bytes a millisecond.
        size = min(capacity, max(64 * timeout_ms // ranks, 4096)) if timeout_ms else capacity
        _, outboxes = _allocate(2 * ranks, size)
        self._outboxes = outboxes.view(-1)
        core.pulse_python_open_pipes(ctypes.byref(transport), outboxes.data_ptr(), size, capacity)
        self._memory, inboxes = _allocate(POSTED_RECEIVES * ranks, capacity)
        backend, unfinished = backend_of(group), _abandoned.setdefault(group, [])
        self._gloo: tuple[Any, list[Any]] | None = backend, unfinished  # until `close`
        self._peers = set(range(ranks)) - {transport.rank}
        self._in_use: dict[int, torch.Tensor] = {}  # the inbox that C is reading, by peer
        posted: dict[int, Any] = {peer: collections.deque() for peer in self._peers}
        unfinished.append(posted)
        for peer in self._peers:
            for inbox in inboxes.view(ranks, POSTED_RECEIVES, capacity)[peer]:
                self._post(backend, peer, inbox, posted[peer])
        arguments = (
            self._pipes,
            _native.SEND_MESSAGE(functools.partial(self._send, backend)),
            _native.RECEIVE_MESSAGE(functools.partial(self._receive, backend, posted)),
        )
        # Daemons, or Python would wait for them before it ran the exit handler that ends them.
        self.threads = [
            threading.Thread(
                None, core.pulse_python_serve_pipe, "pulseloco", arguments, daemon=True
            )
            for _ in range(2 * len(self._peers))
        ]
        for thread in self.threads:
            thread.start()

    def _post(self, backend: Any, peer: int, inbox: torch.Tensor, posted: Any) -> None:
        # A peer may have left after its last message, which is then still to be read.
        with contextlib.suppress(RuntimeError):
            posted.append((backend.recv([inbox], peer, self._tag), inbox))

    def _send(self, backend: Any, peer: int, offset: int, size: int) -> bool:
        try:
            backend.send([self._outboxes[offset : offset + size]], peer, self._tag).wait(FOR_EVER)
        except Exception as error:
            self._on_error(error)
            return False
        return True

    def _receive(self, backend: Any, posted: dict[int, Any], peer: int) -> int | None:
        try:
            if peer in self._in_use:
                self._post(backend, peer, self._in_use[peer], posted[peer])
            if not posted[peer]:
                raise ConnectionError(f"the connection to rank {peer} is closed")
            work, self._in_use[peer] = posted[peer].popleft()
            work.wait(FOR_EVER)
        except Exception as error:
            self._on_error(error)
            return None
        return self._in_use[peer].data_ptr()

    def _wake_peers(self, backend: Any, unfinished: list[Any]) -> None:
        """After a failed round, a peer's thread may still be waiting for a message from here."""
        empty = torch.frombuffer(bytearray(EMPTY_MESSAGE), dtype=torch.uint8)
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                unfinished.append(backend.send([empty], peer, self._tag))

    def close(self) -> bool:
        """End the threads, and return False if some will end only once gloo lets them."""
        is_busy = core.pulse_python_close_pipes(self._pipes)
        gloo, self._gloo = self._gloo, None
        if gloo is not None:
            self._wake_peers(*gloo)
        if is_busy:
            return False
        for thread in self.threads:
            if thread is not threading.current_thread():
                thread.join()
        return True

    def release_pages(self) -> None:
        """Free the memory behind the receives that stay posted. The threads must have ended."""
        self._memory.madvise(mmap.MADV_DONTNEED)
