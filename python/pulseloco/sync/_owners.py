"""Notices when a model leaves the memory that a follower was given views of.

`weight.data[:8]`, a `state_dict`'s tensors and all views made under `inference_mode` have no link
to their parameter. If that is moved or replaced, they keep its old memory alive, and a follower
would go on updating memory that nothing reads. So the owners are found by their addresses.
"""

import bisect
import dataclasses
import gc
import itertools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from pulseloco._native import buffers as _buffers
from pulseloco._native.errors import WrongBaseError
from pulseloco.sync import _slices
from pulseloco.sync._slices import Block


def _instances(*kinds: type) -> list[Any]:
    # No Python code runs while the list of all objects exists. If it did, another thread could run
    # too, and would fail on finding an extra reference to a tuple that it is still building.
    everything = itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))
    objects, again = itertools.tee(everything)
    are_wanted = map(issubclass, map(type, again), itertools.repeat(kinds))
    return list(itertools.compress(objects, are_wanted))


def _members(module: Any, kind: str) -> list[Any]:
    """A module that is still being constructed may have none."""
    return [each for each in list(vars(module).get(kind, {}).values()) if each is not None]


def _candidates() -> list[Any]:
    """Return the process's tensors, and the modules that are part of no other."""
    torch = sys.modules["torch"]
    found = _instances(torch.Tensor, torch.nn.Module)
    modules = (each for each in found if not _buffers.is_tensor(each))
    children = {id(child) for each in modules for child in _members(each, "_modules")}
    return [each for each in found if id(each) not in children]


def _tensors_of(owner: Any) -> list[Any]:
    if _buffers.is_tensor(owner):
        return [getattr(owner, "_local_tensor", owner)]
    modules = owner.modules() if "_modules" in vars(owner) else ()
    members = (_members(each, kind) for each in modules for kind in ("_parameters", "_buffers"))
    return [getattr(each, "_local_tensor", each) for some in members for each in some]


def _starts(owner: Any) -> object:
    """Return what changes when an owner's tensors move. It is cheap enough for a commit's pause."""
    try:
        return [each.data_ptr() for each in _tensors_of(owner)]
    except RuntimeError:  # a tensor without an address; the result equals no other
        return object()


def _held(owner: Any, addresses: list[int]) -> set[int]:
    """Return those of some sorted addresses that lie in a tensor, or in a module's tensors."""
    held: set[int] = set()
    for tensor in _tensors_of(owner):
        span = _slices.span_of(tensor)
        first, end = (bisect.bisect_left(addresses, each) for each in (span.start, span.stop))
        held.update(addresses[first:end])
    return held


@dataclasses.dataclass
class _Owner:
    reference: weakref.ref[Any]
    addresses: set[int]  # of the blocks that it held
    starts: object  # when it was last seen to hold them


class Owners:
    """The tensors and modules that held each block's memory when the block was first seen."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._owners: list[_Owner] = []

    def watch(self, blocks: Iterable[tuple[str, Block]]) -> None:
        known = self._names.keys()
        self._names = {
            _buffers.address_of(block.tensor): name
            for name, block in blocks
            if 0 not in block.tensor.shape
        }
        if self._names.keys() == known or "torch" not in sys.modules:
            return
        for owner in self._owners:
            owner.addresses = {each for each in owner.addresses if each in self._names}
        self._owners = [owner for owner in self._owners if owner.addresses]
        new = sorted(self._names.keys() - known)
        for each in _candidates() if new else ():
            if held := _held(each, new):
                self._owners.append(_Owner(weakref.ref(each), held, _starts(each)))

    def check(self) -> None:
        """Raise if an owner lives on without its block. No module may be running."""
        for owner in self._owners:
            if (alive := owner.reference()) is None or (starts := _starts(alive)) == owner.starts:
                continue
            if left := owner.addresses - _held(alive, sorted(owner.addresses)):
                raise WrongBaseError(
                    f"the follower has memory for {self._names[min(left)]} that the model no "
                    "longer uses, since a tensor was moved or replaced; give it the new tensors"
                )
            owner.starts = starts
