"""The ranks of one site: which of them hold the same weights, and how they talk to each other."""

import contextlib
import os
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pulseloco._native import signals as _signals
from pulseloco._native.errors import ArgumentError, MismatchError, PulseError, StateError
from pulseloco.torch._tensors import is_dtensor

Value = TypeVar("Value")

# For each group that `join_sites` made, the rank and the size of its site's default group.
joined: "weakref.WeakKeyDictionary[Any, tuple[int, int]]" = weakref.WeakKeyDictionary()
# Groups for parts of a world, by that world and then by their ranks.
_groups: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]" = weakref.WeakKeyDictionary()


def _counterparts(ranks: Iterable[int], block: Iterable[int], own: int) -> list[int] | None:
    """Cut `ranks` into shifted copies of `block`, and return the rank in `own`'s place in each.

    If `block` is a slice of a mesh, that gives the slice along all its other dimensions. The result
    is None if the copies do not fit.
    """
    left, block = set(ranks), sorted(block)
    found = []
    while left:
        shift = min(left) - block[0]
        copy = {rank + shift for rank in block}
        if not copy <= left:
            return None
        left -= copy
        found.append(own + shift)
    return found if own in found else None


class Site:
    """The ranks that train one copy of the model together, by their numbers in the default group.

    A rank that was given a plain process group knows no others, and is a site of one.
    """

    def __init__(
        self, ranks: Iterable[int] = (0,), rank: int = 0, *, is_known: bool = False
    ) -> None:
        self.ranks = tuple(ranks)
        self.rank = rank
        self.is_known = is_known

    def replicas_of(self, name: str, tensor: Any) -> list[int]:
        """Return the site's ranks that hold the same elements of a parameter as this one."""
        if not self.is_known:
            return [self.rank]
        if not is_dtensor(tensor):
            return list(self.ranks)
        mesh = tensor.device_mesh
        if not set(mesh.mesh.flatten().tolist()) <= set(self.ranks):
            raise ArgumentError(
                f"{name} is distributed across sites, so every inner step would cross the slow "
                "link. Leave the sites' dimension out of the mesh that you give to FSDP or to "
                "tensor parallelism"
            )
        places = zip(mesh.get_coordinate(), tensor.placements, strict=True)
        shards = mesh.mesh[tuple(at if how.is_replicate() else slice(None) for at, how in places)]
        return _counterparts(self.ranks, shards.flatten().tolist(), self.rank) or [self.rank]

    def group(self) -> Any:
        if not dist.is_initialized():
            raise StateError(
                f"this site has {len(self.ranks)} ranks, and no process group among them; call "
                "torch.distributed.init_process_group"
            )
        if len(self.ranks) == dist.get_world_size():
            return dist.group.WORLD
        made = _groups.setdefault(dist.group.WORLD, {})
        if self.ranks not in made:
            made[self.ranks] = dist.new_group(list(self.ranks), use_local_synchronization=True)
        return made[self.ranks]

    def gather(self, value: Value) -> list[Value]:
        """Collective over the site. Return every rank's value, in the order of `ranks`."""
        values = [value] * len(self.ranks)
        if len(values) > 1:
            dist.all_gather_object(values, value, self.group())
        return values

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Collective over the site. If the block raises on any of its ranks, raise on all.

        A mismatch on one is a mismatch on all, so that they look for its cause together.
        """
        own = told = None
        try:
            yield
        except Exception as error:
            if len(self.ranks) == 1 or _signals.interrupted():
                raise
            kind = type(error) if isinstance(error, PulseError) else PulseError
            own, told = error, kind(f"{error} (told by rank {self.rank} of this site's job)")
        if failures := [each for each in (own, *self.gather(told)) if each is not None]:
            raise max(failures, key=lambda each: isinstance(each, MismatchError))

    def all_arrive(self, name: str, seconds: float) -> bool:
        """Whether all the site's ranks make this call in time. Those that do get the same answer.

        It goes through the job's store, since the others may be in any collective. Use a name once.
        """
        if len(self.ranks) == 1:
            return True
        deadline = time.monotonic() + seconds
        try:
            store = self.group().get_group_store()
            arrived = store.add(f"pulseloco/{name}", 1)
            while arrived < len(self.ranks) and time.monotonic() < deadline:
                time.sleep(0.005)
                arrived = store.add(f"pulseloco/{name}", 0)
            verdict = str(arrived == len(self.ranks))
            return bool(store.compare_set(f"pulseloco/{name}/verdict", "", verdict) == b"True")
        except RuntimeError:  # the rank that kept the store has gone
            return False

    def exchange(
        self, sends: list[tuple[int, torch.Tensor]], receives: list[tuple[int, torch.Tensor]]
    ) -> None:
        """Send tensors to other ranks of the site, and fill in those that they send."""
        if not sends and not receives:
            return
        group = self.group()
        through_host = dist.get_backend(group) == "gloo"  # whose messages cannot be on a GPU

        def staged(tensor: torch.Tensor) -> torch.Tensor:
            return (tensor.cpu() if through_host else tensor).contiguous()

        buffers = [staged(tensor) for _, tensor in receives]
        operations = [dist.P2POp(dist.isend, staged(each), peer, group) for peer, each in sends]
        for (peer, _), buffer in zip(receives, buffers, strict=True):
            operations.append(dist.P2POp(dist.irecv, buffer, peer, group))
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        for (_, tensor), buffer in zip(receives, buffers, strict=True):
            if buffer is not tensor:
                tensor.copy_(buffer)


def is_mesh(group: Any) -> bool:
    return hasattr(group, "mesh_dim_names")


def process_group(group: Any) -> Any:
    """Return the process group of a mesh's dimension. Anything else is returned as it is."""
    if isinstance(group, str | os.PathLike):
        raise ArgumentError("group is a path or a URL; for a run, pass join_run(url, site)")
    if not is_mesh(group):
        return group
    if group.ndim != 1:
        raise ArgumentError(
            f"the mesh has {group.ndim} dimensions; pass the one that crosses sites, as in "
            'group=mesh["site"]'
        )
    return group.get_group()


def site_of(group: Any) -> Site:
    """Return this rank's site, given what connects it to the other sites.

    The first call with a mesh is collective over its ranks.
    """
    if is_mesh(group):
        across = dist.get_process_group_ranks(process_group(group))
        everyone = group._get_root_mesh().mesh.flatten().tolist()
        ranks = _counterparts(everyone, across, dist.get_rank())
        if ranks is None:
            raise ArgumentError("the mesh's ranks are not evenly spaced; pass a process group")
        site = Site(ranks, dist.get_rank(), is_known=True)
        # PyTorch names a group by how many this rank has made. If one site made its own later, and
        # alone, the job's next group would have different names at the sites, and never connect.
        if len(ranks) > 1:
            site.group()
        return site
    if dist.is_available() and isinstance(group, dist.ProcessGroup) and group in joined:
        rank, size = joined[group]
        return Site(range(size), rank, is_known=True)
    return Site()
