"""The tensors in an OuterOptimizer's state_dict: writing them, and fitting them to this rank."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch

from pulseloco._native.errors import ArgumentError
from pulseloco._rounds.update import Updater
from pulseloco.torch import _tensors
from pulseloco.torch._checkpoint import format
from pulseloco.torch._outer.parameters import Parameters
from pulseloco.torch._outer.shard import share_of
from pulseloco.torch._tensors import Tensors, box_of, local


def _layout(parameters: Parameters) -> dict[str, str]:
    """The places of this rank's pieces of all parameters, whether they have state or not."""
    boxes = {name: each.box for name, each in parameters.shards.items()}
    for name, each in parameters.frozen.items():
        boxes[name] = share_of(each, parameters.site.replicas_of(name, each), parameters.site.rank)
    return {name: format.place_of(box) for name, box in boxes.items()}


def layout_key(parameters: Parameters) -> str:
    """Tells a site's ranks apart. PyTorch quotes it if it finds no such key in a checkpoint."""
    places = sorted((parameters.common_names[n], x) for n, x in _layout(parameters).items())
    return f"layout {_tensors.hash_of(places):016x}; any other needs SiteLoadPlanner"


def _writable_buffers(parameters: Parameters) -> Tensors:
    """Sparse and expanded ones are left to the model's own state."""
    buffers = parameters.model.buffers().items()
    return {n: x for n, x in buffers if x.layout == torch.strided and 0 not in x.stride()}


def write(parameters: Parameters, rank: int, rounds: dict[str, Any]) -> dict[str, Any]:
    """The weights and buffers are copies.

    A distributed checkpoint would otherwise load both this site's values and the model's one saved
    version into the same memory, in any order.
    """
    shards = {name + format.place_of(x.box): x for name, x in parameters.shards.items()}
    buffers = _writable_buffers(parameters).items()
    rounds = rounds | {
        "tensors": len(shards),
        "overwritten": [name for name, x in parameters.shards.items() if x.is_overwritten],
        "inherited": [name for name, x in parameters.shards.items() if x.has_inherited],
    }
    by_site = {
        "rounds": {layout_key(parameters): json.dumps(rounds)},
        "residual": {key: each.residual for key, each in shards.items()},
        "local": format.on_host({key: each.weights.float() for key, each in shards.items()}),
        "buffers": format.on_host({n + format.place_of(box_of(x)): local(x) for n, x in buffers}),
    }
    return {kind: {format.site_key(rank): each} for kind, each in by_site.items()} | {
        "layout": tuple(map("".join, _layout(parameters).items())),
        "theta": {key: each.theta for key, each in shards.items()},
        "momentum": {key: each.momentum for key, each in shards.items()},
    }


def names_in(state: Mapping[str, Any], parameters: Parameters) -> set[str]:
    return set(_tensors.renamed(format.by_name(state["theta"]), parameters.ties))


def _fitted(parameters: Parameters, what: str, saved: Tensors) -> Tensors:
    """Return the saved tensors under this rank's names, and cut to its rows."""
    pieces, shards = _tensors.renamed(format.by_name(saved), parameters.ties), parameters.shards
    for name in sorted(pieces.keys() - shards.keys()):
        raise ArgumentError(f"the state_dict's {what} has an unknown {name}")
    for name in sorted(shards.keys() - pieces.keys()):
        raise ArgumentError(
            f"the state_dict's {what} lacks {name}. If that was frozen, freeze it before loading"
        )
    fitted = {}
    for name, each in pieces.items():
        fitted[name] = format.assemble(
            f"{what} of {name}", each, shards[name].parameter, shards[name].box
        )
        _tensors.require_float32(f"the state_dict's {what} of {name}", fitted[name])
    return fitted


@dataclasses.dataclass
class Loaded:
    """One site's part of a state_dict, checked and ready to be copied in."""

    theta: Tensors
    momentum: Tensors
    residual: Tensors  # empty for a rank that is joining
    weights: Tensors  # also empty if the model's own state has them
    buffers: Tensors
    rounds: dict[str, Any]  # empty if it was saved in another layout

    def restore(self, parameters: Parameters) -> None:
        overwritten, inherited = (set(self.rounds.get(x, ())) for x in ("overwritten", "inherited"))
        for name, shard in parameters.shards.items():
            shard.theta.copy_(self.theta[name])
            shard.momentum.copy_(self.momentum[name])
            shard.is_overwritten, shard.has_inherited = name in overwritten, name in inherited
            if self.residual:
                shard.residual.copy_(self.residual[name])
            else:
                shard.forget_progress()
            if self.weights:
                shard.weights.copy_(self.weights[name])
        for name, buffer in parameters.model.buffers().items():
            if name in self.buffers:
                local(buffer).copy_(self.buffers[name])
        if self.weights or not self.residual:
            parameters.update_model(parameters.shards.values())

    def hand_over(self, parameters: Parameters, updater: Updater) -> None:
        """Add all that this site had yet to send to the residuals."""
        for name, shard in parameters.shards.items():
            saved = {"theta": self.theta, "local": self.weights, "residual": self.residual}
            moved: Any = {
                k: _tensors.dense(x[name], shard.theta.device) for k, x in saved.items() if x
            }
            updater.add_residual([shard.part()], [shard.part()._replace(**moved)])
            shard.has_inherited = True


def read(parameters: Parameters, state: Mapping[str, Any], site: str | None) -> Loaded:
    own = {kind: state.get(kind, {}).get(site, {}) for kind in format.BY_SITE}
    rounds = json.loads(own["rounds"].get(layout_key(parameters), "{}"))
    if rounds.get("tensors", 0) > len(format.by_name(state["theta"])):
        raise ArgumentError(
            "the checkpoint has the state of parameters that are frozen now, and was loaded only "
            "in part. Load it again with planner=pulseloco.torch.SiteLoadPlanner()"
        )
    buffers, saved = {}, format.by_name(own["buffers"])
    for name, each in _writable_buffers(parameters).items():
        # A buffer that has changed its shape, as a cache does, stays as the model has it.
        with contextlib.suppress(ArgumentError, KeyError):
            buffers[name] = format.assemble(name, saved[name], each, box_of(each))
    return Loaded(
        _fitted(parameters, "theta", state["theta"]),
        _fitted(parameters, "momentum", state["momentum"]),
        _fitted(parameters, "residual", own["residual"]) if site else {},
        _fitted(parameters, "local weights", own["local"]) if own["local"] else {},
        buffers,
        rounds,
    )
