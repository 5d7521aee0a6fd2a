"""Connects the library's own NCCL transport among the ranks of an NCCL process group.

No data goes through the group, since its calls ignore a timeout and its watchdog ends the process
when a peer dies. The ranks only rendezvous in its store, and make an NCCL communicator that the
library may abort.
"""

import contextlib
import ctypes
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from pulseloco import _native
from pulseloco._native import signals as _signals
from pulseloco._native.errors import AbortedError, DeviceError, PulseError, TransportError
from pulseloco._rounds.communicator import Communicator
from pulseloco.torch._transport.waiting import Wait

ID_BYTES = 128
READY = b"ready"

_meetings_held: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def store_of(group: Any) -> Any:
    """The store of a group whose CUDA back end is NCCL, or else None."""
    with contextlib.suppress(RuntimeError):
        if group._get_backend(torch.device("cuda")).name() == "nccl":
            return group.get_group_store()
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

    def collect(self, topic: str, ranks: Iterable[int]) -> list[bytes]:
        """Wait for what ranks post. It polls, since no signal can interrupt the store's waits."""
        keys = {f"{topic} {each}": f"rank {each}" for each in ranks}
        wait = Wait(f"rank {self.rank}", self.timeout_ms)
        with self._reaching_store():
            while missing := [keys[key] for key in keys if not self.store.check([key])]:
                if _signals.interrupted() or _signals.cancelled():
                    raise AbortedError("interrupted while waiting for the other ranks")
                wait.go_on(f"{' and '.join(missing)} to make the communicator")
                time.sleep(0.01)
            return list(self.store.multi_get(list(keys)))

    def clear(self) -> None:
        """Delete this rank's keys, since a later group may use the same store."""
        with contextlib.suppress(RuntimeError):
            self.store.delete_key(f"rank {self.rank}")
            if self.rank == 0:
                self.store.delete_key("id 0")


def _readiness() -> bytes:
    try:
        _native.cuda()
    except DeviceError as error:
        return str(error).encode(errors="replace")
    return READY


def _make_id() -> bytes:
    """Ask the NCCL that our CUDA library is linked to. This makes no context on any GPU."""
    made = ctypes.create_string_buffer(ID_BYTES)
    nccl = _native.cuda()
    if code := nccl.ncclGetUniqueId(made):
        nccl.ncclGetLastError.restype = ctypes.c_char_p
        reason = nccl.ncclGetLastError(None).decode(errors="replace")
        raise TransportError(f"rank 0: ncclGetUniqueId failed with NCCL's error {code}: {reason}")
    return made.raw


def connect(group: Any, store: Any, gpu: int, config: _native.Config) -> Communicator:
    """Collective. If a rank lacks pulseloco's CUDA library, all ranks raise its reason."""
    rank, ranks = int(group.rank()), int(group.size())
    rendezvous = _Meeting(group, store, config.timeout_ms)
    rendezvous.post(f"rank {rank}", _readiness())
    answers = rendezvous.collect("rank", range(ranks))
    for peer, answer in enumerate(answers):
        if answer != READY:
            raise DeviceError(
                "an NCCL group needs pulseloco's CUDA library, and a gloo group does not. On rank "
                f"{peer}, {answer.decode(errors='replace')}"
            )
    if rank == 0:
        rendezvous.post("id 0", _make_id())
    (nccl_id,) = rendezvous.collect("id", [0])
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
