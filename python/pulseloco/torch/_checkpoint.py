"""What lets a state_dict go through torch.distributed.checkpoint, and loads one of other sites.

That package fills in the tensors of a state_dict that the loading job has made, and skips any key
which that lacks. So a job with fewer sites would lose the others' residuals, and never know.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from pulseloco._errors import ArgumentError
from pulseloco.torch import _boxes, _state
from pulseloco.torch._boxes import Box


def make_marker(rank: int, ranks: int, tensors: int = 0) -> torch.Tensor:
    """Return the counts as a tensor, which a load overwrites, with an attribute that it leaves.

    With `ranks` 0, the group may have any size, and no rank inherits another's residual.
    """
    marker = torch.tensor([ranks, tensors])
    vars(marker).update(made_for=(rank, ranks, tensors), is_planned=False)
    return marker


def _is_planned(state: Mapping[str, Any]) -> bool:
    """Whether a LoadPlanner has filled the state. Raises if it needed one, and had none."""
    marker = state.get("counts")
    if marker is None or not hasattr(marker, "made_for"):
        return False
    if not marker.is_planned and marker.tolist() != list(marker.made_for[1:]):
        ranks, own_ranks = int(marker[0]), marker.made_for[1]
        reason = (
            f"is of {ranks} sites, and this job has {own_ranks}"
            if ranks != own_ranks
            else "has residuals that this Reducer has not made yet"
        )
        raise ArgumentError(
            f"the checkpoint {reason}, so it was loaded only in part. Load it again with "
            "planner=pulseloco.torch.LoadPlanner()"
        )
    return bool(marker.is_planned)


def residuals_to_load(
    state: Mapping[str, Any], rank: int, ranks: int, choice: _state.Residual
) -> tuple[_state.Residual, list[str]]:
    """Return what to do for this rank's own residual, and the keys of those that it inherits."""
    if not _is_planned(state) or choice != "own":
        return choice, []
    before, saved = int(state["counts"][0]), state.get("residual", {})
    departed = [f"rank {site}" for site in range(rank + ranks, before, ranks)]
    if state["kind"] == "Reducer" and state["counts"][1] == 0:  # it was saved before any round
        return "zero", []
    for owner in departed:
        if owner not in saved:
            warnings.warn(
                f"the checkpoint lacks the residual of {owner}, which has left; pass that site's "
                "own state to add_residual",
                stacklevel=2,
            )
    return "zero" if rank >= before else "own", [owner for owner in departed if owner in saved]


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
