"""SiteLoadPlanner, which is apart because importing torch.distributed.checkpoint is slow."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from pulseloco.torch import _boxes, _checkpoint

BY_SITE = ("residual", "local", "buffers")


def _states_in(value: Any, path: str) -> Iterator[tuple[str, dict[str, Any], _checkpoint.Maker]]:
    if isinstance(value, dict) and (maker := _checkpoint.maker_of(value)):
        yield path, value, maker
    elif isinstance(value, Mapping | list):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _states_in(each, f"{path}{key}.")


def _room_for(like: torch.Tensor | None, saved: Any) -> torch.Tensor:
    """Return host memory for the piece of a saved tensor that `like` is of its own, or for all."""
    room = torch.empty(saved.size if like is None else like.shape, dtype=saved.properties.dtype)
    is_piece = like is not None and _boxes.is_labelled(like)
    return _boxes.label(room, _boxes.box_of(like) if is_piece else None)


def _ask_for_shared(state: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Add the parameters that were trained once and are frozen now, and drop what was not saved."""
    for name in state["notes"].get("frozen", ()):
        for kind in ("theta", "momentum") if f"theta.{name}" in saved else ():
            state[kind][name] = _room_for(None, saved[f"{kind}.{name}"])
    state["stages"] = {name: "" for name in state.get("theta", ()) if f"stages.{name}" in saved}
    del state["shards"]


def _ask_for_sites(
    state: dict[str, Any], maker: _checkpoint.Maker, saved: Mapping[str, Any]
) -> None:
    """Ask for this site's tensors, for its share of departed sites', or for the only site's."""
    pattern = re.compile(rf"({'|'.join(BY_SITE)})\.rank (\d+)\.(.+)", re.DOTALL)
    found = [(each[1], int(each[2]), each[3]) for each in map(pattern.fullmatch, saved) if each]
    sites = {site for _, site, _ in found}
    own = {kind: state.pop(kind, {}).get(f"rank {maker.rank}", {}) for kind in BY_SITE}
    state["residual"] = {}
    for kind, site, name in found:
        likes = state["theta"] if kind != "buffers" and "theta" in state else own[kind]
        is_heir = site == maker.rank or (maker.ranks and site % maker.ranks == maker.rank)
        if (is_heir or len(sites) == 1) and (name in likes or "theta" not in state):
            room = own[kind].get(name) if site == maker.rank else None
            if room is None:
                room = _room_for(likes.get(name), saved[f"{kind}.rank {site}.{name}"])
            state.setdefault(kind, {}).setdefault(f"rank {site}", {})[name] = room
    state["notes"][_checkpoint.PLANNED] = {str(site): {} for site in sites}
    if not maker.ranks and len(sites) > 1 and dist.is_initialized():
        for site in sorted(sites - set(range(dist.get_world_size()))):
            warnings.warn(
                f"no replica loads the checkpoint's residual of rank {site}", stacklevel=2
            )


class SiteLoadPlanner(DefaultLoadPlanner):
    """A planner for `torch.distributed.checkpoint.load` that allows another number of sites.

    A Reducer always needs it. In all else it is PyTorch's DefaultLoadPlanner.
    """

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        for path, state, maker in _states_in(state_dict, ""):
            everything = metadata.state_dict_metadata.items()
            saved = {key[len(path) :]: each for key, each in everything if key.startswith(path)}
            if "kind" in saved:
                _ask_for_shared(state, saved)
                _ask_for_sites(state, maker, saved)
        super().set_up_planner(state_dict, metadata, is_coordinator)
