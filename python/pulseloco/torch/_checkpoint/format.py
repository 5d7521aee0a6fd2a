"""Version 3 of a state_dict, which is plain dicts, tensors, numbers and strings.

torch.distributed.checkpoint keeps one copy of whatever has the same key on several ranks. So all
that differs between sites is under "rank N", and a piece of a tensor has its place in its key.
"""

import collections
import re
from collections.abc import Mapping
from typing import Any, Literal

import torch

from pulseloco._native.errors import ArgumentError
from pulseloco.torch import _tensors
from pulseloco.torch._tensors import Box, Tensors

VERSION = 3
BY_SITE = ("residual", "local", "buffers", "rounds")
PLANNED = "planned"  # the key under which a SiteLoadPlanner lists the sites that it found
Residual = Literal["own", "zero", "adopt"]
Pieces = dict[str, torch.Tensor]  # of one tensor, by their places: the ends of their keys

_KEY = re.compile(r"(.*?)(\[(?:\d+:\d+/\d+,?)+\]|\[shard [\d,]*\])?", re.DOTALL)


def place_of(box: Box) -> str:
    """As in "[0:4/8,0:6/6]", for the first four of eight rows. A whole tensor has none."""
    ranges = (f"{at}:{at + size}/{whole}" for whole, at, size in zip(*box, strict=True))
    return "" if box.sizes == box.whole else f"[{','.join(ranges)}]"


def mesh_place(coordinates: list[int]) -> str:
    """The place of a shard that an older version knew only by its coordinates in the mesh."""
    return f"[shard {','.join(map(str, coordinates))}]"


def split_key(key: str) -> tuple[str, str]:
    match = _KEY.fullmatch(key)
    return (match[1], match[2] or "") if match else (key, "")


def box_at(place: str, shape: tuple[int, ...]) -> Box:
    if not place:
        return Box(tuple(shape), (0,) * len(shape), tuple(shape))
    starts, ends, whole = (tuple(map(int, re.findall(r"\d+", place)[i::3])) for i in range(3))
    return Box(whole, starts, tuple(end - start for start, end in zip(starts, ends, strict=True)))


def by_name(saved: Mapping[str, torch.Tensor]) -> dict[str, Pieces]:
    pieces: dict[str, Pieces] = collections.defaultdict(dict)
    for key, tensor in saved.items():
        name, place = split_key(key)
        pieces[name][place] = tensor
    return dict(pieces)


def _box_of_piece(what: str, place: str, piece: torch.Tensor, like: Any) -> Box:
    if not place.startswith("[shard"):
        return box_at(place, piece.shape)
    if _tensors.is_dtensor(like):
        pairs = zip(like.device_mesh.get_coordinate(), like.placements, strict=True)
        if (own := [at for at, how in pairs if not how.is_replicate()]) and mesh_place(
            own
        ) != place:
            raise ArgumentError(
                f"the state_dict's {what} is of {place[1:-1]}, and this rank has shard {own}. Load "
                "the one that a rank with the same shard saved"
            )
    return _tensors.box_of(like)


def assemble(what: str, pieces: Pieces, like: torch.Tensor, box: Box) -> torch.Tensor:
    """Return the elements in `box`, of a tensor of which this rank holds `like`."""
    boxes = {place: _box_of_piece(what, place, each, like) for place, each in pieces.items()}
    for place, held in boxes.items():
        if held.whole != box.whole or pieces[place].shape != held.sizes:
            shape = held.whole if held.whole != box.whole else tuple(pieces[place].shape)
            raise ArgumentError(
                f"the state_dict's {what} has shape {shape}, and this rank's has {box.whole}"
            )
        if held == box:
            return pieces[place]
    result = next(iter(pieces.values())).new_empty(box.sizes)
    is_filled = torch.zeros_like(result, dtype=torch.bool)
    for place, held in boxes.items():
        if box.overlaps(held):
            result[box.common(held)] = pieces[place][held.common(box)]
            is_filled[box.common(held)] = True
    if not is_filled.all():
        raise ArgumentError(
            f"the state_dict has {what}{', '.join(pieces)}, and this rank has {place_of(box)}. "
            "Load the one that a rank in the same place saved, or reshard a distributed "
            "checkpoint with planner=SiteLoadPlanner()"
        )
    return result


def site_key(site: int) -> str:
    return f"rank {site}"


def site_number(key: str) -> int:
    return int(key.removeprefix("rank "))


def only_site(state: Mapping[str, Any]) -> str:
    if len(saved := state.get("residual", {})) != 1:
        raise ArgumentError(f"the state_dict has the residuals of {len(saved)} ranks, not of one")
    return str(*saved)


def sites_to_load(state: Mapping[str, Any], rank: int, choice: Residual) -> list[str]:
    """Return the key of the site that this rank continues, if any, and those that it inherits."""
    saved, own = state.get("residual", {}), site_key(rank)
    if choice not in ("own", "zero", "adopt"):
        raise ArgumentError(f"residual is {choice!r}; it must be own, zero or adopt")
    if choice != "own":
        return [] if choice == "zero" else [only_site(state)]
    found = state.get(PLANNED)
    if (
        own not in saved
        and found is not None
        and (not found or rank >= (state["sites"] or len(found)))
    ):
        return []  # a new site, or a Reducer that was saved before its first round
    if own not in saved:
        raise ArgumentError(
            f"this is rank {rank}, and the state_dict has the residual of "
            f"{' and '.join(saved) or 'no rank'}. Each rank must save and load its own, since it "
            'holds that rank\'s unsent updates. For a rank that is joining, pass residual="zero"; '
            'if the ranks were only renumbered, residual="adopt"'
        )
    return [own, *(each for each in saved if each != own and PLANNED in state)]


def on_host(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {key: _tensors.dense(each, _tensors.HOST, copy=True) for key, each in tensors.items()}
