"""LoadPlanner, which is apart because importing torch.distributed.checkpoint is slow."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from pulseloco.torch import _boxes


def _states_in(value: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and hasattr(value.get("counts"), "made_for"):
        yield path, value
    elif isinstance(value, Mapping | list):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _states_in(each, f"{path}{key}.")


def _room_for(like: torch.Tensor | None, whole: torch.Size) -> torch.Tensor:
    """Return host memory for the piece of a saved tensor that `like` is of its own, or for all."""
    if like is None:
        return torch.empty(whole, dtype=torch.float32)
    room = torch.empty(like.shape, dtype=torch.float32)
    return _boxes.label(room, _boxes.box_of(like) if _boxes.is_labelled(like) else None)


def _plan(state: dict[str, Any], path: str, saved: Mapping[str, Any]) -> None:
    """Make the state ask for this site's saved tensors, and for its share of departed sites'."""
    marker = state["counts"]
    rank, ranks, _ = marker.made_for
    if f"{path}counts" not in saved:
        return
    for kind in ("residual", "local"):
        own = state.pop(kind, {}).get(f"rank {rank}", {})
        pattern = re.compile(rf"{re.escape(path)}{kind}\.rank (\d+)\.(.+)", re.DOTALL)
        for match in filter(None, map(pattern.fullmatch, saved)):
            site, name = int(match[1]), match[2]
            if site == rank and name in own:
                room = own[name]
            elif site == rank or (ranks and site % ranks == rank):
                like = state.get("theta", own).get(name)
                room = _room_for(like, saved[match[0]].size)
            else:
                continue
            state.setdefault(kind, {}).setdefault(f"rank {site}", {})[name] = room
    del state["shards"]
    marker.is_planned = True


class LoadPlanner(DefaultLoadPlanner):
    """A planner for `torch.distributed.checkpoint.load`, when the number of sites may have changed.

    A Reducer always needs it. In all else it is PyTorch's DefaultLoadPlanner.
    """

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        for path, state in _states_in(state_dict, ""):
            _plan(state, path, metadata.state_dict_metadata)
        super().set_up_planner(state_dict, metadata, is_coordinator)
