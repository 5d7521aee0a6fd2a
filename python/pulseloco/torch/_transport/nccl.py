"""Connects the library's own NCCL transport among the ranks of an NCCL process group.

No data goes through the group, since its calls ignore a timeout and its watchdog ends the process
when a peer dies. The ranks only rendezvous in its store, and make an NCCL communicator that the
library may abort.
"""

import contextlib
import ctypes
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from pulseloco import _native, _signals
from pulseloco._communicator import Communicator
from pulseloco._errors import (
    AbortedError,
    DeviceError,
    PeerTimeoutError,
    PulseError,
    TransportError,
)

ID_BYTES = 128
READY = b"ready"

_meetings_held: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def store_of(group: Any) -> Any:
    """The store of a group whose CUDA back end is NCCL, or else None."""
    with contextlib.suppress(RuntimeError, KeyError):
        if group._get_backend(torch.device("cuda")).name() == "nccl":
            if hasattr(group, "get_group_store"):
                return group.get_group_store()
            return dist.distributed_c10d._get_process_group_store(group)  # PyTorch 2.5
    return None


class _Meeting:
    """A rendezvous in the group's store, through which the ranks make one communicator."""

    def __init__(self, group: Any, store: Any, timeout_ms: int) -> None:
        prefix = f"pulseloco/{_meetings_held.get(group, 0)}"
        self.store: Any = torch._C._distributed_c10d.PrefixStore(prefix, store)
        self.rank = int(group.rank())
        self.timeout_ms = timeout_ms

    @contextlib.contextmanager
    def _reaching_store(self) -> Iterator[None]:
        try:
            yield
        except PulseError:
            raise
        except RuntimeError as cause:
            raise TransportError(f"rank {self.rank}: the group's store failed: {cause}") from cause

    def post(self, key: str, value: bytes) -> None:
        with self._reaching_store():
            self.store.set(key, value)

    def collect(self, keys: list[str]) -> list[bytes]:
        """Wait for the keys' values. It polls, since no signal can interrupt the store's waits."""
        start = time.monotonic()
        with self._reaching_store():
            while not self.store.check(keys):
                if _signals.interrupted() or _signals.cancelled():
                    raise AbortedError("interrupted while waiting for the other ranks")
                if self.timeout_ms and 1000 * (time.monotonic() - start) > self.timeout_ms:
                    raise PeerTimeoutError(
                        f"rank {self.rank}: not all ranks came to make the communicator within "
                        f"{self.timeout_ms} ms (timeout)"
                    )
                time.sleep(0.01)
            return list(self.store.multi_get(keys))

    def clear(self) -> None:
        """Delete this rank's keys, since a later group may use the same store."""
        with contextlib.suppress(RuntimeError):
            self.store.delete_key(f"rank {self.rank}")
            if self.rank == 0:
                self.store.delete_key("id")


def _readiness() -> bytes:
    try:
        _native.cuda()
    except DeviceError as error:
        return str(error).encode(errors="replace")
    return READY


def connect(group: Any, store: Any, gpu: int, config: _native.Config) -> Communicator | str:
    """Collective. If a rank lacks pulseloco's CUDA library, all ranks get its reason instead."""
    rank, ranks = int(group.rank()), int(group.size())
    rendezvous = _Meeting(group, store, config.timeout_ms)
    rendezvous.post(f"rank {rank}", _readiness())
    answers = rendezvous.collect([f"rank {each}" for each in range(ranks)])
    for peer, answer in enumerate(answers):
        if answer != READY:
            return f"on rank {peer}, {answer.decode(errors='replace')}"
    if rank == 0:
        made = ctypes.create_string_buffer(ID_BYTES)
        _native.cuda().pulse_python_nccl_id(gpu, made)
        rendezvous.post("id", made.raw)
    (nccl_id,) = rendezvous.collect(["id"])
    # Up to here, an interrupted call may be repeated, and finds the same keys.
    _meetings_held[group] = _meetings_held.get(group, 0) + 1
    handle = ctypes.c_void_p()
    try:
        _signals.call_interruptibly(
            _native.cuda().pulse_python_from_nccl_id,
            *(nccl_id, rank, ranks, gpu, ctypes.byref(config), ctypes.byref(handle)),
        )
    finally:
        rendezvous.clear()
    # Aborts must not continue in the background: a pending receive would block
    # torch.cuda.synchronize.
    return Communicator(handle)
