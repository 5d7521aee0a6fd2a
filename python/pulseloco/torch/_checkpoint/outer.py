"""The tensors in an OuterOptimizer's state_dict: writing them, and fitting them to this rank."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch

from pulseloco._native.errors import ArgumentError
from pulseloco._rounds.update import Updater
from pulseloco.torch import _tensors
from pulseloco.torch._checkpoint import format
from pulseloco.torch._outer.parameters import Parameters
from pulseloco.torch._outer.shard import Shard, share_of
from pulseloco.torch._tensors import Tensors, box_of, local

# Stands in for a lean site's residuals. PyTorch quotes it if it finds no such key in a checkpoint.
_LEAN = "none, since the site is lean; any other needs SiteLoadPlanner"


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


def _digest_of_weights(shard: Shard) -> int:
    return _tensors.digest(shard.name, shard.weights)


def digest_of(shared: Iterable[tuple[str, torch.Tensor, torch.Tensor]]) -> int:
    """Hash each shard's θ and momentum. A run's sites have no round in which to compare those."""
    return _tensors.hash_of([_tensors.digest(name, x) for name, *pair in shared for x in pair])


def write(
    parameters: Parameters, rank: int, rounds: dict[str, Any], compact: bool, is_in_log: bool
) -> dict[str, Any]:
    """The weights and buffers are copies.

    A distributed checkpoint would otherwise load both this site's values and the model's one saved
    version into the same memory, in any order.
    """
    shards = {name + format.place_of(x.box): x for name, x in parameters.shards.items()}
    buffers = _writable_buffers(parameters).items()
    copied = {key: x for key, x in shards.items() if not compact or x.master is not None}
    shared = {} if compact and is_in_log else shards
    rounds = rounds | {
        "tensors": len(shared),
        "overwritten": [name for name, x in parameters.shards.items() if x.is_overwritten],
        "inherited": [name for name, x in parameters.shards.items() if x.has_inherited],
    }
    if compact:
        rounds["in the model"] = {
            each.name: None if key in copied else _digest_of_weights(each)
            for key, each in shards.items()
        }
    by_site = {
        "rounds": {layout_key(parameters): json.dumps(rounds)},
        "residual": {_LEAN: ""}
        if parameters.is_lean
        else {key: x.residual for key, x in shards.items()},
        "local": format.on_host({key: each.weights.float() for key, each in copied.items()}),
        "buffers": format.on_host({n + format.place_of(box_of(x)): local(x) for n, x in buffers}),
    }
    return {kind: {format.site_key(rank): each} for kind, each in by_site.items()} | {
        "layout": tuple(map("".join, _layout(parameters).items())),
        "compact": compact,
        "theta": {key: each.theta for key, each in shared.items()},
        "momentum": {key: each.momentum for key, each in shared.items()},
    }


def names_in(state: Mapping[str, Any], parameters: Parameters) -> set[str]:
    return set(_tensors.renamed(format.by_name(state.get("theta", {})), parameters.ties))


def _fitted(
    parameters: Parameters, what: str, saved: Tensors, may_lack: Container[str] = ()
) -> Tensors:
    """Return the saved tensors under this rank's names, and cut to its rows."""
    pieces, shards = _tensors.renamed(format.by_name(saved), parameters.ties), parameters.shards
    for name in sorted(pieces.keys() - shards.keys()):
        raise ArgumentError(f"the state_dict's {what} has an unknown {name}")
    for name in sorted(x for x in shards.keys() - pieces.keys() if x not in may_lack):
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

    is_sites: bool  # or else it is for a rank that is joining, and has only θ and the momentum
    theta: Tensors  # empty if a run's log has it
    momentum: Tensors
    residual: Tensors  # empty if the site was lean
    weights: Tensors  # empty if the model's own state has them, and may be loaded later
    buffers: Tensors
    rounds: dict[str, Any]  # empty if it was saved in another layout

    def restore(self, parameters: Parameters) -> None:
        overwritten, inherited = (set(self.rounds.get(x, ())) for x in ("overwritten", "inherited"))
        for name, shard in parameters.shards.items():
            if name in self.weights:
                shard.weights.copy_(self.weights[name])
            shard.theta.copy_(self.theta.get(name, shard.weights))
            shard.momentum.copy_(self.momentum.get(name, torch.zeros(())))
            shard.is_overwritten, shard.has_inherited = name in overwritten, name in inherited
            if not self.is_sites:
                shard.forget_progress()
            elif shard.residual is not None:
                shard.residual.copy_(self.residual.get(name, torch.zeros(())))
            elif self.residual:
                shard.weights.sub_(self.residual[name].to(shard.weights.device))
        for name, buffer in parameters.model.buffers().items():
            if name in self.buffers:
                local(buffer).copy_(self.buffers[name])
        if self.weights or not self.is_sites:
            parameters.update_model(parameters.shards.values())

    def hand_over(self, parameters: Parameters, updater: Updater) -> None:
        """Add all that this site had yet to send to the residuals."""
        for name, shard in parameters.shards.items():
            saved = {"theta": self.theta, "local": self.weights, "residual": self.residual}
            moved: Any = {
                k: _tensors.dense(x[name], shard.theta.device) for k, x in saved.items() if x
            }
            unsent = torch.zeros_like(shard.theta) if shard.residual is None else shard.residual
            own = shard.part()._replace(residual=unsent)
            updater.add_residual([own], [own._replace(**{"residual": None} | moved)])
            if shard.residual is None:
                shard.weights.sub_(unsent.to(shard.weights.device))
            shard.has_inherited = shard.residual is not None
        if parameters.is_lean:
            parameters.update_model(parameters.shards.values())


def _weights_in_model(parameters: Parameters, rounds: Mapping[str, Any]) -> Tensors:
    """Return those that a compact state leaves out, once the model is seen to have them."""
    if (digests := rounds.get("in the model")) is None:
        raise ArgumentError("a compact state_dict loads only with the sharding that saved it")
    found = {}
    for name, shard in parameters.shards.items():
        if (digest := digests.get(shard.name)) is None:
            continue
        if digest != _digest_of_weights(shard):
            raise ArgumentError(
                f"the state_dict is compact, and the model does not have the {name} that goes "
                "with it. Load the model's own state of the same step first"
            )
        found[name] = shard.weights
    return found


def read(parameters: Parameters, state: Mapping[str, Any], site: str | None) -> Loaded:
    own = {kind: state.get(kind, {}).get(site, {}) for kind in format.BY_SITE}
    rounds = json.loads(own["rounds"].get(layout_key(parameters), "{}"))
    if rounds.get("tensors", 0) > len(format.by_name(state.get("theta", {}))):
        raise ArgumentError(
            "the checkpoint has the state of parameters that are frozen now, and was loaded only "
            "in part. Load it again with planner=pulseloco.torch.SiteLoadPlanner()"
        )
    buffers, saved = {}, format.by_name(own["buffers"])
    for name, each in _writable_buffers(parameters).items():
        # A buffer that has changed its shape, as a cache does, stays as the model has it.
        with contextlib.suppress(ArgumentError, KeyError):
            buffers[name] = format.assemble(name, saved[name], each, box_of(each))
    in_log = parameters.shards if state.get("compact") and not state.get("theta") else {}
    theta, momentum = (
        _fitted(parameters, kind, state.get(kind, {}), in_log) for kind in ("theta", "momentum")
    )
    loaded = ((x.name, theta[name], momentum[name]) for name, x in parameters.shards.items())
    if theta and "digest" in rounds and rounds["digest"] != digest_of(loaded):
        logging.getLogger("pulseloco").warning(
            "pulseloco: the state_dict's θ or momentum is damaged, or changed before it was saved, "
            "so both are read from the run"
        )
        theta, momentum = {}, {}
    is_compact = site is not None and state.get("compact", False)
    weights = _weights_in_model(parameters, rounds) if is_compact else {}
    if own["local"] or is_compact:
        weights |= _fitted(parameters, "local weights", own["local"], weights)
    has_residual = site is not None and _LEAN not in own["residual"]
    if has_residual and parameters.is_lean and not weights:
        raise ArgumentError("a state_dict of this older version loads only without lean=True")
    return Loaded(
        site is not None,
        theta,
        momentum,
        _fitted(parameters, "residual", own["residual"]) if has_residual else {},
        weights,
        buffers,
        rounds,
    )
