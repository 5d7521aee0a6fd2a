"""Reads state_dicts of any version as version 3. Nothing else knows of versions 1 and 2."""

from collections.abc import Mapping
from typing import Any

import torch

from pulseloco._native.errors import ArgumentError
from pulseloco.torch._checkpoint import format
from pulseloco.torch._tensors import Box, Tensors


def label(piece: torch.Tensor, box: Box) -> torch.Tensor:
    """Version 2 put a piece's place in attributes, by which PyTorch reads a part of a tensor."""
    chunks = 1 if piece.numel() or 0 in box.whole else 0
    vars(piece).update(
        global_shape=box.whole,
        corner=box.offsets,
        global_offsets=(box.offsets,) * chunks,
        local_offsets=((0,) * piece.dim(),) * chunks,
        local_sizes=(box.sizes,) * chunks,
    )
    return piece


def _with_places(tensors: Mapping[str, Any], shards: Mapping[str, list[int]]) -> Tensors:
    def place(name: str, each: Any) -> str:
        if hasattr(each, "corner"):
            return format.place_of(Box(each.global_shape, each.corner, tuple(each.shape)))
        return format.mesh_place(shards[name]) if name in shards else ""

    return {f"{name}{place(name, each)}": each for name, each in tensors.items()}


def _give_up_round(state: dict[str, Any], stages: Mapping[str, str]) -> None:
    """In version 2, a round under way had the pseudo-gradient in both residual and weights.

    The residual keeps only what rounding left out of the weights, and the round starts afresh.
    """
    for residual in state["residual"].values():
        for key, folded in residual.items():
            if stages.get(format.split_key(key)[0], "").startswith("sent"):
                theta = state["theta"][key].to(folded.device)
                residual[key] = folded - (theta - (theta - folded))


def upgrade(state: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
    saved = state.get("kind")
    name, details = saved if isinstance(saved, tuple | list) else (saved, {})
    if name != kind:
        raise ArgumentError(f"this is not the state_dict of a pulseloco {kind}")
    if state["version"] > format.VERSION:
        raise ArgumentError(
            f"the state_dict has version {state['version']}, which needs a newer pulseloco"
        )
    if state["version"] == format.VERSION:
        return state
    shards = dict(state.get("shards", ()))
    new = {"sites": details.get("ranks", 0), "rule": {}, "tensors": details.get("tensors", 0)}
    new |= {key: state[key] for key in ("steps", format.PLANNED) if key in state}
    for key in filter(state.__contains__, format.BY_SITE):
        places = {} if key == "buffers" else shards
        new[key] = {site: _with_places(each, places) for site, each in state[key].items()}
    if kind == "OuterOptimizer":
        new |= {key: _with_places(state[key], shards) for key in ("theta", "momentum")}
        first, *others = details.get("param_groups") or [{}]
        rates = {"lr": state["lr"], "momentum": state["mu"]}
        new |= {"param_groups": (first | rates, *others), "schedule": details.get("schedule")}
        new["has any groups"] = not details  # version 1 loads into an optimizer with several
        new |= {key: details.get(key, 0) for key in ("fragment", "clock")}
        _give_up_round(new, state.get("stages", {}))
    return new
