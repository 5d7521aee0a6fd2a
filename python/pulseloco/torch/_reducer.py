"""The gated all-reduce, for loops that keep their own outer optimizer."""

from collections.abc import Mapping
from typing import Any

import torch
from typing_extensions import Unpack

from pulseloco import _connection, _signals
from pulseloco._communicator import Communicator, Op, Round, Stats
from pulseloco._errors import ArgumentError, StateError
from pulseloco._names import unwrapped
from pulseloco._settings import Adjustable, Settings, make_config
from pulseloco.torch import _boxes, _checkpoint, _site, _state
from pulseloco.torch._boxes import Box
from pulseloco.torch._state import Tensors, local
from pulseloco.torch._transport import group as _group

NamedTensors = Mapping[str, torch.Tensor]


def _cut(name: str, residual: torch.Tensor, box: Box) -> torch.Tensor:
    """Return this rank's shard of a residual, of which a SiteLoadPlanner may have loaded all."""
    held = _boxes.box_of(residual)
    if held != box and held.covers(box):
        return _boxes.crop(residual, held, box).clone(memory_format=torch.contiguous_format)
    if held != box and _boxes.is_labelled(residual):
        raise ArgumentError(
            f"the residual of {name} is of another shard. Load the state_dict that a rank with the "
            "same shard saved, or reshard with torch.distributed.checkpoint"
        )
    return residual


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    box = _boxes.box_of(tensor) if _boxes.is_labelled(tensor) else None
    return _boxes.label(_state.dense(tensor, tensor.device, copy=True), box)


class Reducer(Adjustable):
    """Replaces `dist.all_reduce` on pseudo-gradients, θ - local, and keeps a residual per name.

    The other keyword arguments are those of `Settings`. Checkpoint its state on every rank.
    """

    def __init__(self, group: Any = None, *, op: Op = "mean", **settings: Unpack[Settings]) -> None:
        make_config(settings)
        self.stats: Stats | None = None
        group = _site.process_group(group)
        self._group = _group.track(group)
        self._op: Op = op
        self._membership = _group.Membership(group)
        self._settings = settings
        self._residual: Tensors = {}
        self._shards: _state.Shards = {}
        # The names of residuals from a state_dict that no round has used, by unwrapped name.
        self._loaded: dict[str, str] = {}
        self._comms: list[Communicator] = []
        self._open: dict[int, set[str]] = {}  # the names in each communicator's round

    def _busy(self) -> dict[int, set[str]]:
        self._open = {
            index: names
            for index, names in self._open.items()
            if self._comms[index]._connection.has_round
        }
        return self._open

    def _free_communicator(self, grads: NamedTensors) -> int:
        busy = self._busy()
        index = min(set(range(len(busy) + 1)) - busy.keys())
        group = _group.resolve(self._group)
        if busy and group is not None and not _group.has_tags(group):
            raise StateError("only gloo allows several open rounds; commit or abort the last first")
        if index == len(self._comms):
            self._comms.append(
                self._membership.connect(grads.values(), self._group, self._settings)
            )
        return index

    def _claim_loaded(self, ties: Mapping[str, str], theta: NamedTensors) -> None:
        """Rename residuals that were saved while the model had other wrappers."""
        if not self._loaded:
            return
        for name, first in ties.items():
            saved = self._loaded.pop(unwrapped(name), None)
            if saved is None or first in self._residual:
                continue
            if saved not in theta or ties.get(saved) == first:
                self._residual[first] = self._residual.pop(saved)
                if saved in self._shards:
                    self._shards[first] = self._shards.pop(saved)

    def _residual_for(self, name: str, given: torch.Tensor) -> torch.Tensor:
        if any(name in names for names in self._open.values()):
            raise StateError(f"{name} is in a round that is still open")
        grad, box = local(given), _boxes.box_of(given) if hasattr(given, "to_local") else None
        residual = self._residual.get(name)
        if residual is None:
            residual = grad.new_zeros(grad.shape)
        elif box is not None:
            residual = _cut(name, residual, box)
        if residual.shape != grad.shape:
            raise ArgumentError(
                f"{name} has shape {tuple(grad.shape)}, and its residual {tuple(residual.shape)}"
            )
        self._residual[name] = _boxes.label(residual.to(grad.device), box)
        return self._residual[name]

    def _begin(self, grads: NamedTensors, theta: NamedTensors, *, copy: bool) -> Round:
        index = self._free_communicator(grads)
        comm = self._comms[index]
        comm._settings = self._settings
        with comm._failing_together():
            ties = _state.ties_of(grads)
            common_names = _state.common_names(ties, among=[*theta, *grads])
            targets = {name: local(grads[name]) for name in common_names}
            for name, grad in targets.items():
                if name not in theta:
                    raise ArgumentError(f"theta has no {name}")
                _state.require_float32(name, theta[name])
                _state.require_float32(f"the pseudo-gradient of {name}", grad)
                if local(theta[name]).shape != grad.shape:
                    raise ArgumentError(f"theta and the pseudo-gradient of {name} differ in shape")
            self._claim_loaded(ties, theta)
            shards = _state.shards_of(grads)
            _state.check_shards(self._shards, shards)
            self._shards |= shards
            inputs = [_state.dense(grad, grad.device, copy=copy) for grad in targets.values()]
            weights = [
                _state.dense(local(theta[name]), grad.device, copy=copy)
                for name, grad in targets.items()
            ]
            residuals = [self._residual_for(name, grads[name]) for name in targets]
        names = list(common_names.values())
        pending = comm.begin_allreduce(inputs, weights, residuals, op=self._op, names=names)

        def finish(stats: Stats) -> None:
            self.stats = stats
            _state.write_back(targets.values(), inputs)

        pending._after.append(finish)
        self._open[index] = set(targets)
        return pending

    @_signals.deferred
    def all_reduce(self, grads: NamedTensors, theta: NamedTensors) -> Stats:
        """Collective. Replace `grads`, any subset of the model's, with their gated mean or sum.

        `theta` has the shared weights under the same names, and may have more.
        """
        return self._begin(grads, theta, copy=False)._complete()

    @_signals.deferred
    def begin(self, grads: NamedTensors, theta: NamedTensors) -> Round:
        """Collective. Start `all_reduce` in the background, on copies, so training may go on.

        Its commit writes the results into `grads`, and the residuals. Rounds with different names
        may be open together, if all ranks begin and end them in the same order.
        """
        return self._begin(grads, theta, copy=True)

    @_signals.deferred
    def regroup(self, group: Any) -> None:
        """Continue in another group, with the same residuals. Open rounds are aborted."""
        self.close()
        self._group = _group.track(_site.process_group(group))

    @_signals.deferred
    def close(self) -> None:
        """Abort open rounds, and free the workspace. Call it before destroying the group."""
        self._membership.close()
        comms, self._comms, self._open = self._comms, [], {}
        _connection.close_together([comm._connection for comm in comms])

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals, by reference. An open round has not changed them yet."""
        rank, ranks = self._membership.place_in(self._group)
        maker = _checkpoint.Maker(rank, ranks, len(self._residual))
        return _checkpoint.make_head("Reducer", maker) | {
            "shards": dict(self._shards),
            "residual": _state.pack_residual(rank, self._residual),
        }

    def _check_state(self, state: Mapping[str, Any]) -> None:
        if self._busy():
            raise StateError("a round is open; commit or abort it first")
        _state.check_version(state, "Reducer")
        saved: Tensors = next(iter(state.get("residual", {}).values()), {})
        boxes = {name: _boxes.box_of(each) for name, each in self._residual.items()}
        ties = {name: name for name in self._shards}
        _checkpoint.check_shards(state, saved, ties, self._shards, boxes)

    @_signals.deferred
    def add_residual(self, state: Mapping[str, Any]) -> None:
        """Local. Take over a departed rank's residual. See `OuterOptimizer.add_residual`."""
        self._check_state(state)
        self._add(_state.only_residual(state), dict(state.get("shards", ())))

    def _add(self, saved: Tensors, shards: _state.Shards) -> None:
        own = {name: name for name in self._residual}
        unsent = _state.renamed(saved, own)
        for name in unsent.keys() & own.keys():
            if _boxes.is_labelled(self._residual[name]):
                unsent[name] = _cut(name, unsent[name], _boxes.box_of(self._residual[name]))
        _state.check_fit(
            "residual", unsent, {n: self._residual.get(n, each) for n, each in unsent.items()}
        )
        for name, each in unsent.items():
            if name in own:
                self._residual[name] += each.to(self._residual[name].device)
            else:
                self._residual[name] = _copy(each)
        self._shards = _state.renamed(shards, own) | self._shards
        self._loaded |= {unwrapped(name): name for name in unsent if name not in own}

    @_signals.deferred
    def load_state_dict(
        self, state: Mapping[str, Any], *, residual: _state.Residual = "own"
    ) -> None:
        """Local. Load the residuals. See `OuterOptimizer.load_state_dict` for `residual`."""
        self._check_state(state)
        rank, ranks = self._membership.place_in(self._group)
        choice, departed = _checkpoint.residuals_to_load(state, rank, ranks, residual)
        saved = _state.unpack_residual(state, rank, choice) or {}
        _state.check_fit("residual", saved, saved)
        self._residual = {name: _copy(each) for name, each in saved.items()}
        self._shards = dict(state.get("shards", ())) | self._shards
        self._loaded = {unwrapped(name): name for name in saved}
        for owner in departed:
            self._add(state["residual"][owner], {})
