"""The parameters that an OuterOptimizer trains, kept in step with their model."""

from collections.abc import Container, Iterable

import torch

from pulseloco._native.errors import ArgumentError, StateError
from pulseloco.torch import _tensors
from pulseloco.torch._outer import masters as _masters
from pulseloco.torch._outer.model import Model
from pulseloco.torch._outer.shard import Shard
from pulseloco.torch._tensors import Tensors, box_of, local
from pulseloco.torch._transport.site import Site


def is_trainable(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter)


def may_be_trained(tensor: torch.Tensor) -> bool:
    """An optimizer also steps a parameter that was frozen after its backward pass."""
    return is_trainable(tensor) or (tensor.grad is not None and tensor.dtype == torch.float32)


def _fits(shard: Shard, parameter: torch.Tensor) -> bool:
    if parameter is shard.parameter:
        return local(parameter).shape == shard.held_box.sizes
    is_alike = _tensors.is_dtensor(parameter) == _tensors.is_dtensor(shard.parameter)
    return is_alike and box_of(parameter) == shard.held_box


class Parameters:
    """A Shard for each parameter that has been trainable, in an order that all ranks share."""

    def __init__(
        self, model: Model, masters: _masters.Source, site: Site, offload: bool, lean: bool
    ) -> None:
        self.model, self.site, self.is_lean = model, site, lean
        self.shards: dict[str, Shard] = {}
        self.frozen: Tensors = {}  # the other parameters, which have no state
        self.ties: dict[str, str] = {}  # from any name of a parameter to the one used here
        self.common_names: dict[str, str] = {}
        self._groups: dict[str, int] = {}  # for parameters that get their state later
        self._seen: object = None  # the parameters at the last refresh
        self._has_begun = False
        self._sees_training = False  # so a new tensor is noticed before it is trained
        self._has_rested = False  # no inner optimizer has stepped since the last round
        self._masters = _masters.Masters(masters)
        self._offload = offload
        self.refresh()
        if not self.shards:
            raise ArgumentError("there are no parameters to train")

    @property
    def is_fresh(self) -> bool:
        """True until training or a checkpoint makes the state worth more than the weights."""
        return not self._has_begun

    def keep_state(self) -> None:
        self._has_begun = True

    def restart(self, shard: Shard, parameter: torch.Tensor) -> None:
        """While the state is fresh, take a shard's θ from this tensor, or from its master."""
        master = shard.master if _masters.needs_master(parameter) else None
        shard.start(parameter, master, self.site.replicas_of(shard.name, parameter))

    def group_of(self, name: str) -> int:
        return self.shards[name].group if name in self.shards else self._groups.get(name, 0)

    def assign_group(self, names: list[str], group: int) -> None:
        self._groups |= dict.fromkeys(names, group)
        for name in filter(self.shards.__contains__, names):
            self.shards[name].group = group

    def drop_frozen(self, *, keep_moved: bool = False) -> None:
        """While the state is fresh, free that of parameters which have been frozen."""
        if self.is_fresh:
            self.shards = {
                name: each
                for name, each in self.shards.items()
                if may_be_trained(each.parameter) or (keep_moved and each.has_moved())
            }

    def begin_training(self) -> None:
        """Take θ from the weights as they are, if the state is still fresh."""
        if self.is_fresh:
            self.drop_frozen()
            self.refresh()
            # An Embedding with max_norm has rewritten some rows in the first forward pass already.
            embeddings = (each for each in self.model.modules() if getattr(each, "max_norm", None))
            rewritten = {id(each.weight) for each in embeddings}
            for shard in self.shards.values():
                if id(shard.parameter) not in rewritten:
                    self.restart(shard, shard.parameter)
        self._has_begun = self._sees_training = True
        self._has_rested = False

    def note_round(self, *, has_ended: bool) -> None:
        """Call it when a round has ended, and with False when weights have been loaded."""
        self._has_rested = has_ended and self._sees_training

    def may_have_trained(self) -> bool:
        """Since the last round. Lean weights always differ from θ, so their optimizer tells."""
        is_resting = self.is_lean and self._has_rested
        return not is_resting and any(each.has_moved() for each in self.shards.values())

    def refresh(self, include: Container[str] = ()) -> bool:
        """Catch up with parameters that were replaced, renamed, moved, added or unfrozen.

        Those whose names are in `include` get state even if they are frozen. Returns False if
        nothing has changed, as in most rounds.
        """
        current = self.model.parameters()
        seen = [
            (name, id(x), x.dtype, may_be_trained(x), _tensors.memory_of(x))
            for name, x in current.items()
        ]
        has_masters = any(_masters.needs_master(each.parameter) for each in self.shards.values())
        if (seen, len(self.shards)) == self._seen and not include and not has_masters:
            return False
        ties = _tensors.ties_of(current)
        common = self.common_names
        if ties != self.ties:
            common = _tensors.common_names(ties, among=current)
        # State stays with its tensor. If that is gone, it goes to the new one of the same name.
        by_id = {id(each): ties[name] for name, each in current.items()}
        kept = {
            by_id.get(id(each.parameter), ties.get(name)): each
            for name, each in self.shards.items()
        }
        wanted = {
            ties[name]
            for name, each in current.items()
            if may_be_trained(each)
            or name in include
            or (name in kept and (self._has_begun or each.dtype == torch.float32))
        }
        masters = self._masters.find({n: each for n, each in current.items() if n in wanted})
        for name in sorted(wanted):
            self._check(name, current[name], masters.get(name), kept.get(name))
        shards = {}
        for name in filter(wanted.__contains__, common):
            shard = shards[name] = kept.get(name) or Shard(
                self.site.rank, self._offload, self.is_lean
            )
            parameter, shard.name = current[name], common[name]
            shard.group = shard.group or self._groups.get(name, 0)
            if name in kept and _fits(shard, parameter) and not shard.theta.is_meta:
                is_new, old = parameter is not shard.parameter, shard.held()
                shard.follow(parameter, masters.get(name))
                if is_new and self._sees_training and shard.master is None:
                    shard.is_overwritten |= not torch.equal(old.to(shard.held()), shard.held())
            else:
                shard.start(parameter, masters.get(name), self.site.replicas_of(name, parameter))
        self.shards, self.ties, self.common_names = shards, ties, common
        self.frozen = {name: current[name] for name in common if name not in shards}
        self._seen = seen, len(shards)
        return True

    def _check(
        self, name: str, parameter: torch.Tensor, master: torch.Tensor | None, kept: Shard | None
    ) -> None:
        if not _masters.needs_master(parameter):
            _tensors.require_float32(name, parameter)
        elif master is None and not self._masters.may_come_later(parameter):
            raise _masters.missing(name, parameter)
        if not (held := local(parameter if master is None else master)).is_meta:
            _tensors.require_memory(name, held)
        if kept is not None and not self.is_fresh and not _fits(kept, parameter):
            raise StateError(
                f"{name} has been resized or resharded since training began. Take an outer step "
                "before such a change, and make a new OuterOptimizer after it"
            )

    def require_weights(self) -> None:
        """Check what may be missing until the first step."""
        for name, shard in self.shards.items():
            _tensors.require_memory(name, shard.theta)
            if shard.master is not None:
                self._masters.verify(name, shard.parameter, shard.master)
            elif _masters.needs_master(shard.parameter):
                raise _masters.missing(name, shard.parameter)

    def largest(self) -> list[Shard]:
        """The few shards that stand for the model where it is sampled."""
        return sorted(self.shards.values(), key=lambda each: -each.theta.numel())[:16]

    def by_group(self, names: Container[str], groups: int) -> list[list[Shard]]:
        """Return the shards with these common names."""
        chosen = [each for each in self.shards.values() if each.name in names]
        return [[each for each in chosen if each.group == index] for index in range(groups)]

    def float_buffers(self) -> Tensors:
        """This rank's part of the floating-point buffers, by the names that ranks share."""
        buffers = self.model.buffers().items()
        found = {name: local(each) for name, each in buffers if each.is_floating_point()}
        common = _tensors.common_names(_tensors.ties_of(found), among=found)
        return {plain: found[name] for name, plain in common.items()}

    def update_model(self, shards: Iterable[Shard]) -> None:
        """Collective over the site. Copy each rank's new rows to its replicas and to the model."""
        shards = list(shards)
        pairs = [
            (each, peer) for each in shards for peer in each.replicas if peer != self.site.rank
        ]
        self.site.exchange(
            [(peer, each.weights) for each, peer in pairs if each.weights.numel()],
            [(peer, rows) for each, peer in pairs if (rows := each.weights_of(peer)).numel()],
        )
        for each in shards:
            if each.master is not None:
                local(each.parameter).copy_(each.held())
        self.model.reshard()
