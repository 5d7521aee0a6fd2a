"""Helpers for named tensors: local shards, validation, and residuals in a state_dict."""

import collections
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch

from pulseloco import _buffers
from pulseloco._errors import ArgumentError
from pulseloco._names import unwrapped

STATE_VERSION = 2
# What DDP, torch.compile, activation checkpointing and FSDP add to names, perhaps on one rank only.
Tensors = dict[str, torch.Tensor]
Shards = dict[str, list[int]]
Residual = Literal["own", "zero", "adopt"]
Value = TypeVar("Value")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a tensor, in the same memory and outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def shards_of(tensors: Mapping[str, Any]) -> Shards:
    """Return the mesh coordinates of each DTensor's local shard, which its shape does not tell."""
    return {
        name: [
            place
            for place, how in zip(each.device_mesh.get_coordinate(), each.placements, strict=True)
            if not how.is_replicate()
        ]
        for name, each in tensors.items()
        if hasattr(each, "to_local")
    }


def check_shards(saved: Shards, own: Shards) -> None:
    for name, place in own.items():
        if saved.get(name, place) != place:
            raise ArgumentError(
                f"the state_dict has shard {saved[name]} of {name}, and this rank has shard "
                f"{place}. Load the one that a rank with the same shard saved"
            )


def dense(tensor: torch.Tensor, device: torch.device, *, copy: bool) -> torch.Tensor:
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


def plain_names(names: Iterable[str], *, among: Iterable[str] = ()) -> dict[str, str]:
    """Map names to what they are without wrappers, and without a prefix that all of `among` have.

    Names that differ only in wrappers are numbered, to keep them apart.
    """
    prefix = os.path.commonprefix([unwrapped(name) for name in among]).rfind(".") + 1
    seen: collections.Counter[str] = collections.Counter()
    result = {}
    for name in sorted(names, key=lambda name: (len(str(name)), name)):
        plain = unwrapped(name)[prefix:]
        result[name] = f"{plain} ({seen[plain]})" if seen[plain] else plain
        seen[plain] += 1
    return result


def ties_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Map each name to the first name of the same tensor, under which its state is kept."""
    first_names: dict[object, str] = {}
    ties = {}
    for name in sorted(tensors):
        part = local(tensors[name])
        place = (
            (part.device, part.data_ptr(), part.shape, part.stride())
            if part.numel()
            else id(tensors[name])
        )
        ties[name] = first_names.setdefault(place, name)
    return ties


def common_names(ties: Mapping[str, str], *, among: Iterable[str]) -> dict[str, str]:
    """Map each tensor's first name to one that all ranks share, in an order that they share.

    A rank may have wrapped any part of the model, or put all of it in another module. `among` has
    the names of the whole model.
    """
    common: dict[str, str] = {}
    for name, plain in sorted(plain_names(ties, among=among).items(), key=lambda pair: pair[1]):
        common.setdefault(ties[name], plain)
    return common


def renamed(
    saved: Mapping[str, Value], ties: Mapping[str, str], *, any_prefix: bool = False
) -> dict[str, Value]:
    """Key saved values by this rank's names, where the two differ only in wrappers or by a tie.

    With `any_prefix`, a prefix that all names on one side have is ignored as well.
    """
    matches = dict(ties)
    if not saved.keys() <= ties.keys():
        ours, theirs = (
            plain_names(each, among=each if any_prefix else ()) for each in (ties, saved)
        )
        own = {plain: ties[name] for name, plain in ours.items()}
        matches = {name: own.get(plain, name) for name, plain in theirs.items()}
    result = {matches[name]: value for name, value in saved.items()}
    return result if len(result) == len(saved) else dict(saved)


def require_float32(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype in (torch.bfloat16, torch.float16):
        raise ArgumentError(
            f"{name} is {tensor.dtype}, which loses small updates before pulseloco sees them. Keep "
            "float32 master weights, and run the forward pass under torch.autocast or FSDP's "
            "MixedPrecisionPolicy"
        )
    if tensor.dtype != torch.float32:
        raise ArgumentError(f"{name} is {tensor.dtype}; it must be float32")


def check_version(state: Mapping[str, Any], kind: str) -> None:
    saved = state.get("kind")
    if (saved[0] if isinstance(saved, tuple | list) else saved) != kind:
        raise ArgumentError(f"this is not the state_dict of a pulseloco {kind}")
    if state["version"] > STATE_VERSION:
        raise ArgumentError(
            f"the state_dict has version {state['version']}, which needs a newer pulseloco"
        )


def check_fit(what: str, saved: Mapping[str, torch.Tensor], own: Tensors) -> None:
    for name in sorted(saved.keys() ^ own.keys()):
        raise ArgumentError(
            f"the state_dict's {what} {'has an unknown' if name in saved else 'lacks'} {name}"
        )
    for name, tensor in own.items():
        require_float32(f"the state_dict's {what} of {name}", saved[name])
        if saved[name].shape != tensor.shape:
            raise ArgumentError(
                f"the state_dict's {what} of {name} has shape {tuple(saved[name].shape)}, "
                f"and this rank's has {tuple(tensor.shape)}"
            )


def pack_residual(rank: int, residual: Tensors) -> dict[str, Tensors]:
    """Key the residual by rank, so that no checkpoint tool treats it as replicated."""
    return {f"rank {rank}": dict(residual)}


def only_residual(state: Mapping[str, Any]) -> Tensors:
    saved = state.get("residual", {})
    if len(saved) != 1:
        raise ArgumentError(f"the state_dict has the residuals of {len(saved)} ranks, not of one")
    return dict(*saved.values())


def unpack_residual(state: Mapping[str, Any], rank: int, choice: Residual) -> Tensors | None:
    """Return the saved residual that `choice` selects, or None if it is to be zeros."""
    saved = state.get("residual", {})
    if choice not in ("own", "zero", "adopt"):
        raise ArgumentError(f"residual is {choice!r}; it must be own, zero or adopt")
    if choice == "zero":
        return None
    if choice == "adopt":
        return only_residual(state)
    if f"rank {rank}" in saved:
        return dict(saved[f"rank {rank}"])
    owners = " and ".join(saved) or "no rank"
    raise ArgumentError(
        f"this is rank {rank}, and the state_dict has the residual of {owners}. Each rank must "
        "save and load its own, since it holds that rank's unsent updates. For a rank that is "
        'joining, pass residual="zero"; if the ranks were only renumbered, residual="adopt"'
    )
