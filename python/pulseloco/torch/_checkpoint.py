"""What lets a state_dict go through torch.distributed.checkpoint, into any number of sites.

That package fills in the values of a state_dict that the loading job has made. It skips any key
which that lacks, so a job with fewer sites would lose the others' residuals and never know. And it
fails on any key which the checkpoint lacks, so new keys would shut out those of version 1.

So a state's "kind" is a pair of its class's name and its details, which a load overwrites as one
value. Its "notes" describe the job that made it, as the keys of empty dicts, which no load touches.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from pulseloco._errors import ArgumentError
from pulseloco.torch import _boxes, _state
from pulseloco.torch._boxes import Box

PLANNED = "planned"  # the note that a SiteLoadPlanner adds


class Maker(NamedTuple):
    """The rank that made a state_dict."""

    rank: int
    ranks: int  # 0 if the group may have any size, and no rank inherits another's residual
    tensors: int = 0  # of a Reducer


def make_head(kind: str, maker: Maker, **details: Any) -> dict[str, Any]:
    return {
        "kind": (kind, {"ranks": maker.ranks, "tensors": maker.tensors, **details}),
        "version": _state.STATE_VERSION,
        "notes": {"maker": {" ".join(map(str, maker)): {}}},
    }


def maker_of(state: Mapping[str, Any]) -> Maker | None:
    notes = state.get("notes") if "kind" in state and "version" in state else None
    for text in notes.get("maker", ()) if isinstance(notes, Mapping) else ():
        return Maker(*map(int, text.split()))
    return None


def details_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 has none."""
    return {} if isinstance(state["kind"], str) else dict(state["kind"][1])


def _require_whole(state: Mapping[str, Any], maker: Maker) -> None:
    details = details_of(state)
    if details.get("ranks", maker.ranks) != maker.ranks:
        reason = f"is of {details['ranks']} sites, and this job has {maker.ranks}"
    elif details.get("tensors", maker.tensors) != maker.tensors:
        reason = "has residuals that this Reducer has not made yet"
    else:
        return
    raise ArgumentError(
        f"the checkpoint {reason}, so it was loaded only in part. Load it again with "
        "planner=pulseloco.torch.SiteLoadPlanner()"
    )


def residuals_to_load(
    state: Mapping[str, Any], rank: int, ranks: int, choice: _state.Residual
) -> tuple[_state.Residual, list[str]]:
    """Return what to do for this rank's own residual, and the keys of those that it inherits."""
    maker = maker_of(state)
    if maker is None or choice != "own":
        return choice, []
    if PLANNED not in state["notes"]:
        _require_whole(state, maker)
        return choice, []
    saved, present = state["residual"], len(state["notes"][PLANNED])
    before = details_of(state).get("ranks", present)
    if rank >= before or not present:  # a Reducer has no residuals before its first round
        return "zero", []
    if present < before:
        if before > ranks:
            warnings.warn(
                f"the job had {before} sites, and this checkpoint has the residuals of {present}; "
                "pass the state of each site that has left to add_residual, on one that remains",
                stacklevel=2,
            )
        return choice, []
    return choice, [owner for owner in saved if owner != f"rank {rank}"]


def check_shards(
    state: Mapping[str, Any],
    saved: Mapping[str, torch.Tensor],
    ties: Mapping[str, str],
    own: _state.Shards,
    own_boxes: Mapping[str, Box],
) -> None:
    """Refuse another shard's state. Labels come first, since `shards` may be any one rank's."""
    shards = _state.renamed(dict(state.get("shards", ())), ties)
    for name, tensor in _state.renamed(saved, ties).items():
        has_place = _boxes.is_labelled(tensor) and name in own_boxes and _boxes.labels_are_read()
        if has_place and _boxes.box_of(tensor).covers(own_boxes[name]):
            shards.pop(name, None)
    _state.check_shards(shards, own)
