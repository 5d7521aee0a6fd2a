"""Named tensors: the piece of one that a rank holds, its digest, and names that ranks share."""

import collections
import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from pulseloco import _native, sync
from pulseloco._names import unwrapped
from pulseloco._native import buffers as _buffers
from pulseloco._native.errors import ArgumentError, DeviceError

Tensors = dict[str, torch.Tensor]
Value = TypeVar("Value")
HOST = torch.device("cpu")


class Box(NamedTuple):
    """Where a piece lies in its whole tensor."""

    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    def narrow(self, dim: int, start: int, length: int) -> "Box":
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[dim] += start
        sizes[dim] = length
        return Box(self.whole, tuple(offsets), tuple(sizes))

    def overlaps(self, other: "Box") -> bool:
        return all(each.start < each.stop for each in self.common(other))

    def common(self, other: "Box") -> tuple[slice, ...]:
        """Index the elements of this piece that `other` has too."""
        return tuple(
            slice(max(start - at, 0), max(min(start + length - at, size), 0))
            for at, size, start, length in zip(*self[1:], *other[1:], strict=True)
        )


def is_dtensor(tensor: object) -> bool:
    """As isinstance, but without importing DTensor, which is slow and not in every build."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's shard of a tensor, in the same memory and outside autograd."""
    held: torch.Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    return held


def box_of(tensor: Any) -> Box:
    if is_dtensor(tensor):
        (chunk,) = tensor.__create_chunk_list__()
        return Box(tuple(tensor.shape), tuple(chunk.offsets), tuple(chunk.sizes))
    return Box(tuple(tensor.shape), (0,) * tensor.dim(), tuple(tensor.shape))


def dense(tensor: torch.Tensor, device: torch.device, *, copy: bool = False) -> torch.Tensor:
    """Return the tensor contiguous and on the device, copied only if need be or if `copy`."""
    if not copy and tensor.device == device and tensor.is_contiguous():
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)


def write_back(targets: Iterable[torch.Tensor], results: Iterable[torch.Tensor]) -> None:
    for target, result in zip(targets, results, strict=True):
        if result.device == target.device and result.is_set_to(target):
            _buffers.note_written(target)
        else:
            target.copy_(result)


def _address(held: torch.Tensor) -> int:
    """0 if it has no memory of its own: it is empty, sparse, on the meta device or a wrapper."""
    return held.data_ptr() if held.layout == torch.strided else 0


def require_memory(name: str, held: torch.Tensor) -> None:
    if held.numel() and not _address(held):
        kind = "on the meta device" if held.is_meta else f"a {type(held).__name__} ({held.layout})"
        raise ArgumentError(
            f"{name} is {kind}, with no plain memory of its own, so it can be neither averaged "
            "nor compared between sites. Keep it as an ordinary tensor"
        )


def require_float32(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype in (torch.bfloat16, torch.float16):
        raise ArgumentError(
            f"{name} is {tensor.dtype}, which loses small updates before pulseloco sees them. Keep "
            "float32 master weights, and run the forward pass under torch.autocast or FSDP's "
            "MixedPrecisionPolicy"
        )
    if tensor.dtype != torch.float32:
        raise ArgumentError(f"{name} is {tensor.dtype}; it must be float32")


@functools.cache
def has_cuda_library() -> bool:
    try:
        return bool(_native.cuda())
    except DeviceError:
        return False


def hash_of(value: object) -> int:
    """Hash names and numbers, for ranks to compare."""
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest(), "little")


def digest(name: str, tensor: Any) -> int:
    """Hash this rank's elements, of any type. A quantised tensor is hashed by its parts."""
    held: Any = local(tensor)
    if hasattr(held, "__tensor_flatten__"):
        return hash_of([digest(name, getattr(held, part)) for part in held.__tensor_flatten__()[0]])
    held = held if held.layout == torch.strided else held.to_dense()
    require_memory(name, held)
    place = held.device if held.is_cuda and has_cuda_library() else HOST
    flat = dense(held, place).as_strided((held.numel(),), (1,))
    return sync.digest({"bytes": flat.view(torch.uint8)})


def sample(tensor: torch.Tensor, count: int = 256) -> torch.Tensor:
    """About `count` elements, evenly spread, as float32 and on the tensor's device."""
    size = tensor.numel() if _address(tensor) else 0
    if not size:
        return torch.zeros(0, device=HOST)
    return tensor.take(torch.arange(0, size, size // count | 1, device=tensor.device)).float()


def mostly_differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape != b.shape or 2 * int(a.view(torch.int32).ne(b.view(torch.int32)).sum()) > len(a)


def plain_names(names: Iterable[str], *, among: Iterable[str] = ()) -> dict[str, str]:
    """Map names to what they are without wrappers, and without a prefix that all of `among` have.

    The prefix ends before a number, since experts.0 is not experts.1. Names that differ only in
    wrappers are numbered, to keep them apart.
    """
    shared = os.path.commonprefix([unwrapped(name) for name in among]).split(".")[:-1]
    prefix = sum(len(part) + 1 for part in itertools.takewhile(lambda x: not x.isdigit(), shared))
    seen: collections.Counter[str] = collections.Counter()
    result = {}
    for name in sorted(names, key=lambda name: (len(str(name)), name)):
        plain = unwrapped(name)[prefix:]
        result[name] = f"{plain} ({seen[plain]})" if seen[plain] else plain
        seen[plain] += 1
    return result


def memory_of(tensor: torch.Tensor) -> object:
    """A key that is equal for tensors with the same elements in the same memory."""
    held = local(tensor)
    return (held.device, at, held.shape, held.stride()) if (at := _address(held)) else id(tensor)


def ties_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Map each name to the first name of the same tensor, under which its state is kept."""
    first_names: dict[object, str] = {}
    return {
        name: first_names.setdefault(memory_of(tensors[name]), name) for name in sorted(tensors)
    }


def common_names(ties: Mapping[str, str], *, among: Iterable[str]) -> dict[str, str]:
    """Map each tensor's first name to one that all ranks share, in an order that they share.

    A rank may have wrapped any part of the model, or put all of it in another module. `among` has
    the names of the whole model.
    """
    common: dict[str, str] = {}
    for name, plain in sorted(plain_names(ties, among=among).items(), key=lambda pair: pair[1]):
        common.setdefault(ties[name], plain)
    return common


def renamed(saved: Mapping[str, Value], ties: Mapping[str, str]) -> dict[str, Value]:
    """Key saved values by this rank's names, where the two differ only in wrappers or by a tie."""
    matches = dict(ties)
    if not saved.keys() <= ties.keys():
        own = {plain: ties[name] for name, plain in plain_names(ties).items()}
        matches = {name: own.get(plain, name) for name, plain in plain_names(saved).items()}
    result = {matches[name]: value for name, value in saved.items()}
    return result if len(result) == len(saved) else dict(saved)
