"""A byte stream to each rank of a gloo group, and one from it.

Gloo sends a message only once the receiver has announced a buffer for it, which costs a round trip
unless that was done beforehand. So many receives stay posted from the start, each large enough for
any message. python/pipes.h describes the C side.
"""

import collections
import contextlib
import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from pulseloco._native import core

# When one of gloo's waits times out, it closes all of the group's sockets. A wait that was
# abandoned may last for as long as the program runs, so only the library's own timeout applies.
FOR_EVER = timedelta(days=365)
MOST_RANKS = 32  # each costs two threads, so a larger group uses exchanges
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
    """The threads that send and receive, and the memory that they share with the C callbacks."""

    def __init__(
        self, group: Any, tag: int, timeout_ms: int, on_error: Callable[[Exception], None]
    ) -> None:
        ranks = int(group.size())
        self.context = ctypes.create_string_buffer(core.pulse_python_pipes_size(ranks))
        self._tag = tag
        self._on_error = on_error
        capacity = max(LARGEST_MESSAGE // (ranks - 1), SMALLEST_LIMIT)
        # Only a whole message counts as progress. pulseloco.h allows 64 bytes a millisecond.
        size = min(capacity, max(64 * timeout_ms // ranks, 4096)) if timeout_ms else capacity
        _, outboxes = _allocate(2 * ranks, size)
        self._outboxes = outboxes
        core.pulse_python_open_pipes(self.context, ranks, outboxes.data_ptr(), size)
        self._memory, inboxes = _allocate(POSTED_RECEIVES * ranks, capacity)
        backend, unfinished = backend_of(group), _abandoned.setdefault(group, [])
        self._gloo: tuple[Any, list[Any]] | None = backend, unfinished  # until `close`
        self.threads: list[threading.Thread] = []
        self._peers = set(range(ranks)) - {group.rank()}
        for peer in self._peers:
            posted: collections.deque[tuple[Any, torch.Tensor]] = collections.deque()
            unfinished.append(posted)
            for inbox in inboxes.view(ranks, POSTED_RECEIVES, capacity)[peer]:
                self._post(backend, peer, inbox, posted)
            self._start(self._send, backend, peer)
            self._start(self._receive, backend, peer, posted)

    def _start(self, serve: Callable[..., None], *arguments: Any) -> None:
        # A daemon, or Python would wait for it before it ran the exit handler that ends it.
        thread = threading.Thread(target=serve, args=arguments, name="pulseloco", daemon=True)
        self.threads.append(thread)
        thread.start()

    def _post(self, backend: Any, peer: int, inbox: torch.Tensor, posted: Any) -> None:
        # A peer may have left after its last message, which is then still to be read.
        with contextlib.suppress(RuntimeError):
            posted.append((backend.recv([inbox], peer, self._tag), inbox))

    def _send(self, backend: Any, peer: int) -> None:
        outbox, other = self._outboxes[2 * peer : 2 * peer + 2]
        try:
            while size := core.pulse_python_next_message(self.context, peer):
                backend.send([outbox[:size]], peer, self._tag).wait(FOR_EVER)
                outbox, other = other, outbox
        except Exception as error:
            self._on_error(error)
            core.pulse_python_break_pipe(self.context, peer, True)

    def _receive(self, backend: Any, peer: int, posted: Any) -> None:
        inbox, address, capacity = None, None, 0
        try:
            while core.pulse_python_hand_over(self.context, peer, address, capacity):
                if inbox is not None:
                    self._post(backend, peer, inbox, posted)
                if not posted:
                    raise ConnectionError(f"the connection to rank {peer} is closed")
                work, inbox = posted.popleft()
                work.wait(FOR_EVER)
                address, capacity = inbox.data_ptr(), len(inbox)
        except Exception as error:
            self._on_error(error)
            core.pulse_python_break_pipe(self.context, peer, False)

    def _wake_peers(self, backend: Any, unfinished: list[Any]) -> None:
        """After a failed round, a peer's thread may still be waiting for a message from here."""
        empty = torch.frombuffer(bytearray(EMPTY_MESSAGE), dtype=torch.uint8)
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                unfinished.append(backend.send([empty], peer, self._tag))

    def close(self) -> bool:
        """End the threads, and return False if some will end only once gloo lets them."""
        is_busy = core.pulse_python_close_pipes(self.context)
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
