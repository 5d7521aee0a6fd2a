"""Notices when a model leaves the memory that a follower was given views of.

`weight.data[:8]`, a `state_dict`'s tensors and all views made under `inference_mode` have no link
to their parameter. If that is moved or replaced, they keep its old memory alive, and a follower
would go on updating memory that nothing reads. So the owners are found by their addresses.
"""

import bisect
import collections
import gc
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from pulseloco import _buffers
from pulseloco._errors import WrongBaseError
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


def _tensors_of(owner: Any) -> Iterator[Any]:
    if _buffers.is_tensor(owner):
        yield owner
        return
    for module in owner.modules() if "_modules" in vars(owner) else ():
        yield from _members(module, "_parameters") + _members(module, "_buffers")


def _held(owner: Any, addresses: list[int]) -> set[int]:
    """Return those of some sorted addresses that lie in a tensor, or in a module's tensors."""
    held: set[int] = set()
    for tensor in _tensors_of(owner):
        span = _slices.span_of(getattr(tensor, "_local_tensor", tensor))
        first, end = (bisect.bisect_left(addresses, each) for each in (span.start, span.stop))
        held.update(addresses[first:end])
    return held


class Owners:
    """The tensors and modules that held each block's memory when the block was first seen."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._owners: dict[int, list[weakref.ref[Any]]] = {}

    def watch(self, blocks: Iterable[tuple[str, Block]]) -> None:
        self._names = {
            _buffers.address_of(block.tensor): name
            for name, block in blocks
            if 0 not in block.tensor.shape
        }
        new = sorted(self._names.keys() - self._owners.keys())
        self._owners = {address: self._owners.get(address, []) for address in self._names}
        for owner in _candidates() if new and "torch" in sys.modules else ():
            for address in _held(owner, new):
                self._owners[address].append(weakref.ref(owner))

    def check(self) -> None:
        """Raise if an owner lives on without its block. No module may be running."""
        owners, addresses = {}, collections.defaultdict(list)
        for address in sorted(self._owners):
            for owner in (each() for each in self._owners[address]):
                if owner is not None:
                    owners[id(owner)] = owner
                    addresses[id(owner)].append(address)
        for key, owner in owners.items():
            if left := set(addresses[key]) - _held(owner, addresses[key]):
                raise WrongBaseError(
                    f"the follower has memory for {self._names[min(left)]} that the model no "
                    "longer uses, since a tensor was moved or replaced; give it the new tensors"
                )
