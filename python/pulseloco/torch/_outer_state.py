"""The tensors in an OuterOptimizer's state_dict: writing them, and fitting them to this rank."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from pulseloco._errors import ArgumentError
from pulseloco.torch import _boxes, _checkpoint, _state
from pulseloco.torch._parameters import Parameters
from pulseloco.torch._shard import Shard
from pulseloco.torch._state import Tensors, local
from pulseloco.torch._stepper import Attempt

# A parameter's stage. The last two are in an overlapped step, whose round is under way.
TRAINED, FROZEN, SENT, LAST_SENT = "trained", "frozen", "sent", "sent for the last time"


def column(parameters: Parameters, kind: str) -> Tensors:
    """Return one kind of tensor of every Shard, by reference, and labelled with its place."""
    return {
        name: _boxes.label(getattr(shard, kind), shard.box)
        for name, shard in parameters.shards.items()
    }


def _on_host(tensor: torch.Tensor, box: _boxes.Box | None) -> torch.Tensor:
    return _boxes.label(_state.dense(tensor, torch.device("cpu"), copy=True), box)


def add_site_state(
    state: dict[str, Any], parameters: Parameters, rank: int, attempt: Attempt | None
) -> None:
    """Add what differs between sites in the model, and each parameter's stage.

    The tensors are copies, since a distributed checkpoint would otherwise load both this site's
    values and the model's one saved version into the same memory, in any order.
    """
    shards = parameters.shards.items()
    weights = {name: _on_host(each.weights.float(), each.box) for name, each in shards}
    buffers = {
        name: _on_host(local(each), _boxes.box_of(each) if hasattr(each, "to_local") else None)
        for name, each in parameters.buffers().items()
    }
    state["local"] = _state.pack_residual(rank, weights)
    state["buffers"] = _state.pack_residual(rank, buffers)
    state["stages"] = {name: TRAINED if each.is_trained else FROZEN for name, each in shards}
    for name in attempt.all_names() if attempt is not None and attempt.is_folded else ():
        state["stages"][name] = LAST_SENT if attempt and name in attempt.frozen else SENT
    state["notes"]["frozen"] = {name: {} for name in parameters.left_out()}
    state["shards"] = tuple(state["shards"].items())  # one key, however the model is sharded


def folded(stages: Mapping[str, str]) -> set[str]:
    return {name for name, stage in stages.items() if stage in (SENT, LAST_SENT)}


def mesh_places(parameters: Parameters) -> _state.Shards:
    return _state.shards_of({name: each.parameter for name, each in parameters.shards.items()})


def _piece_for(shard: Shard, saved: torch.Tensor, what: str) -> torch.Tensor:
    if shard.box is None:
        return saved
    held = _boxes.box_of(saved)
    if not _boxes.is_labelled(saved) and saved.shape != shard.box.whole:
        if saved.shape != shard.held_box.sizes:
            return saved
        held = shard.held_box
    if not held.covers(shard.box):
        raise ArgumentError(
            f"the state_dict's {what} is of the {held.sizes} elements at {held.offsets}, and this "
            f"rank has the {shard.box.sizes} at {shard.box.offsets}. Load the one that a rank in "
            "the same place saved, or reshard with torch.distributed.checkpoint"
        )
    return _boxes.crop(saved, held, shard.box)


def _fitted(parameters: Parameters, what: str, saved: Mapping[str, torch.Tensor]) -> Tensors:
    """Return the saved tensors under this rank's names, and cut to its rows."""
    shards = parameters.shards
    pieces = {
        name: _piece_for(shards[name], each, f"{what} of {name}") if name in shards else each
        for name, each in _state.renamed(saved, parameters.ties).items()
    }
    _state.check_fit(what, pieces, {name: each.theta for name, each in shards.items()})
    return pieces


def check(parameters: Parameters, state: Mapping[str, Any]) -> None:
    _state.check_version(state, "OuterOptimizer")
    parameters.include(state.get("theta", ()))
    boxes = {name: each.box for name, each in parameters.shards.items() if each.box}
    theta = state.get("theta", {})
    _checkpoint.check_shards(state, theta, parameters.ties, mesh_places(parameters), boxes)


def unsent(parameters: Parameters, state: Mapping[str, Any], owner: str) -> Tensors:
    """Return all that a rank had yet to send: its residual, and its progress if that was saved."""
    residual = _fitted(parameters, "residual", state["residual"][owner])
    if owner not in state.get("local", {}):
        return residual
    theta = _fitted(parameters, "theta", state["theta"])
    weights = _fitted(parameters, "local weights", state["local"][owner])
    in_round = folded(_state.renamed(state.get("stages", {}), parameters.ties))
    result = {}
    for name, rest in residual.items():
        start, rest = theta[name].cpu(), rest.cpu()
        if name in in_round:  # the weights show all of the residual but its rounding
            rest = rest - (start - (start - rest))
        result[name] = (start - weights[name].cpu()) + rest
    return result


@dataclasses.dataclass
class Loaded:
    """A state_dict's tensors, checked and ready to be copied in."""

    theta: Tensors
    momentum: Tensors
    residual: Tensors | None  # None for a rank that is joining
    weights: Tensors | None
    buffers: Tensors
    stages: dict[str, str]
    inherited: list[Tensors]  # what departed sites had yet to send

    def write(self, parameters: Parameters) -> None:
        for name, shard in parameters.shards.items():
            if name in self.stages:
                shard.is_trained = self.stages[name] != FROZEN or shard.parameter.requires_grad
            shard.theta.copy_(self.theta[name])
            shard.momentum.copy_(self.momentum[name])
            if self.residual is None:
                shard.residual.zero_()
                shard.weights.copy_(shard.theta)
            else:
                shard.residual.copy_(self.residual[name])
            if self.weights is not None:
                shard.weights.copy_(self.weights[name])
        for name, buffer in parameters.buffers().items():
            if name in self.buffers and self.buffers[name].shape == local(buffer).shape:
                local(buffer).copy_(self.buffers[name])
        if self.residual is None or self.weights is not None:
            parameters.update_model(parameters.shards)


def read(
    parameters: Parameters,
    state: Mapping[str, Any],
    place: tuple[int, int],
    choice: _state.Residual,
) -> Loaded:
    """`place` is this rank's number in its group, and the group's size."""
    rank, ranks = place
    choice, departed = _checkpoint.residuals_to_load(state, rank, ranks, choice)
    residual = _state.unpack_residual(state, rank, choice)
    owner = f"rank {rank}" if choice == "own" else next(iter(state.get("residual", {})), "")
    weights = None if residual is None else state.get("local", {}).get(owner)
    return Loaded(
        _fitted(parameters, "theta", state["theta"]),
        _fitted(parameters, "momentum", state["momentum"]),
        None if residual is None else _fitted(parameters, "residual", residual),
        None if weights is None else _fitted(parameters, "local weights", weights),
        {} if residual is None else dict(state.get("buffers", {}).get(owner, {})),
        _state.renamed(state.get("stages", {}), parameters.ties),
        [unsent(parameters, state, each) for each in departed],
    )
