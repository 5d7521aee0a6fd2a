"""The ranks that publish one model together."""

import collections
import contextlib
import ctypes
import datetime
import hashlib
import json
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from pulseloco._native import exits as _exits
from pulseloco._native import signals as _signals
from pulseloco._native.errors import BY_STATUS, ArgumentError, PulseError
from pulseloco.sync import _slices

Messages = list[tuple[int, torch.Tensor]]  # each with the other rank's index among the peers

_ERRORS = {kind.__name__: kind for kind in BY_STATUS.values()}
# Ranks wait while the first one uploads, or while one restores its snapshot, which may take hours.
# A rank's death shows at once.
_TIMEOUT = datetime.timedelta(hours=12)
# For each world, how many publishers each set of its ranks has connected.
_connected = weakref.WeakKeyDictionary[Any, collections.Counter[tuple[int, ...]]]()
_backends = weakref.WeakKeyDictionary["Peers", Any]()


def _disconnect() -> None:
    """Fail all of gloo's waits. They cannot be cancelled, but one timeout closes every socket."""
    for gloo in list(_backends.values()):
        with contextlib.suppress(RuntimeError):
            other, unused_tag = (gloo.rank() + 1) % gloo.size(), 1
            work = gloo.recv([torch.empty(1, device="cpu")], other, unused_tag)
            work.wait(datetime.timedelta(milliseconds=1))


def _leave_to_parent() -> None:
    """Destroying a gloo group in a forked child hangs, so leak a reference to each."""
    for gloo in _backends.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(gloo))
    _backends.clear()


_exits.wakers.append(_disconnect)
os.register_at_fork(after_in_child=_leave_to_parent)


class Peers:
    """Has connections of its own, since a publishing thread runs beside the training's collectives.

    They are no process group of PyTorch's: making one on only some ranks would spoil the next that
    all ranks make. `group` is the training's, if these ranks have one, and carries only weights.
    """

    def __init__(self, ranks: set[int] | None = None, group: Any = None) -> None:
        self.ranks = tuple(sorted(ranks or {0}))
        self.index = self.ranks.index(dist.get_rank()) if ranks else 0
        self._training_group = group
        if len(self.ranks) > 1:
            counts = _connected.setdefault(dist.group.WORLD, collections.Counter())
            counts[self.ranks] += 1
            name = hashlib.sha256(repr((self.ranks, counts[self.ranks])).encode()).hexdigest()
            shared = dist.distributed_c10d._get_default_store()
            store = dist.PrefixStore(f"pulseloco/{name}", shared)  # type: ignore[attr-defined]
            self._gloo: Any = dist.ProcessGroupGloo(store, self.index, len(self.ranks), _TIMEOUT)
            _backends[self] = self._gloo

    def gather(self, value: Any) -> list[Any]:
        """Collective. Values travel as JSON, since unpickling would run what another rank sends."""
        text = json.dumps(value)
        if len(self.ranks) == 1:
            return [json.loads(text)]
        size = max(map(int, self._all_gather(torch.tensor([len(text)], device="cpu"))))
        own = torch.frombuffer(bytearray(text.ljust(size), "ascii"), dtype=torch.uint8)
        return [json.loads(each.numpy().tobytes()) for each in self._all_gather(own)]

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Collective. If the block raises on any rank, raise on all."""
        try:
            yield
        except Exception as error:
            if not _signals.interrupted():
                self.gather((type(error).__name__, str(error)))
            raise
        for rank, failure in zip(self.ranks, self.gather(None), strict=True):
            if failure:
                raise _ERRORS.get(failure[0], PulseError)(f"rank {rank}: {failure[1]}")

    def _all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        everyone = [torch.empty_like(own) for _ in self.ranks]
        self._gloo.allgather([everyone], [own]).wait()
        return everyone

    def send(self, data: torch.Tensor, index: int) -> None:
        """Send bytes in host memory to the rank that is number `index` among these."""
        for part in torch.tensor([len(data)], device="cpu"), data:
            self._gloo.send([part], index, 0).wait()

    def receive(self, room: torch.Tensor, index: int) -> torch.Tensor:
        size = torch.tensor([0], device="cpu")
        self._gloo.recv([size], index, 0).wait()
        self._gloo.recv([room[: int(size)]], index, 0).wait()
        return room[: int(size)]

    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Send contiguous tensors to other ranks, and fill in those that they send."""
        if not sends and not receives:
            return
        group = self._training_group
        if group is not None and dist.get_backend(group) != "gloo":
            operations = [
                dist.P2POp(operation, each, self.ranks[index], group)
                for operation, messages in ((dist.isend, sends), (dist.irecv, receives))
                for index, each in messages
            ]
            for work in dist.batch_isend_irecv(operations):
                work.wait()
            return
        outgoing = [(index, each.cpu()) for index, each in sends]
        incoming = [(index, each.cpu()) for index, each in receives]
        works = [self._gloo.send([each], index, 0) for index, each in outgoing]
        works += [self._gloo.recv([each], index, 0) for index, each in incoming]
        for work in works:
            work.wait()
        for (_, target), (_, each) in zip(receives, incoming, strict=True):
            target.copy_(each)


def peers_for(group: Any, tensors: dict[str, Any]) -> Peers:
    """Collective over the ranks of `group`, or else of the tensors' meshes."""
    meshes = {value.device_mesh for value in tensors.values() if _slices.is_dtensor(value)}
    if hasattr(group, "mesh_dim_names"):
        meshes, group = {group}, None
    if group is not None:
        ranks = set(dist.get_process_group_ranks(group))
    elif meshes:
        ranks = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    elif (
        any(map(_slices.is_part, tensors.values()))
        and dist.is_available()
        and dist.is_initialized()
    ):
        ranks = set(range(dist.get_world_size()))
    else:
        return Peers()
    if dist.get_rank() not in ranks:
        raise ArgumentError("this rank is not one of those that publish")
    if group is None and len(ranks) == dist.get_world_size():
        group = dist.group.WORLD
    elif group is None and len(meshes) == 1 and (mesh := meshes.pop()).ndim == 1:
        group = mesh.get_group()
    return Peers(ranks, group)
