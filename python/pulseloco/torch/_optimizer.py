"""OuterOptimizer: DiLoCo's whole outer step, with its state and its recovery from failures."""

import secrets
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from typing_extensions import Unpack

from pulseloco import _signals, sync
from pulseloco._communicator import Communicator, Round, Stats
from pulseloco._errors import ArgumentError, StateError
from pulseloco._native import core
from pulseloco._settings import RULE, Adjustable, Settings, make_config, without_rule
from pulseloco.torch import _group, _state
from pulseloco.torch._state import Tensors, local

NamedParameters = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]


def _trainable(pairs: list[tuple[str, torch.Tensor]]) -> Tensors:
    if not all(isinstance(pair, tuple) and isinstance(pair[0], str) for pair in pairs):
        raise ArgumentError("state is kept by name, so pass model.named_parameters()")
    if len(dict(pairs)) < len(pairs):
        raise ArgumentError("two parameters have one name")
    trainable = {
        name: tensor
        for name, tensor in pairs
        if tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter)
    }
    if not trainable:
        raise ArgumentError("there are no parameters to train")
    for name, tensor in trainable.items():
        _state.require_float32(name, tensor)
    return trainable


class _Status(NamedTuple):
    """What a rank tells the others on a new communicator."""

    new_mark: int  # random, and not 0; rank 0's becomes the communicator's mark
    steps: int = 0
    committed_mark: int = 0
    lr: float = 0
    momentum: float = 0
    mantissa_bits: int = 0
    gate_scale: float = 0
    dither: float = 0


_STATUS_BYTES = struct.Struct("<QQQddQdd")


def _random_mark() -> int:
    return 1 + secrets.randbits(63)


def _gather(comm: Communicator, own: _Status) -> list[_Status]:
    """Collective. All-gather the ranks' statuses in one round, since each round costs a round trip.

    Each rank fills its own row of a table of bytes, and the tables are summed.
    """
    table = np.zeros((comm.size, _STATUS_BYTES.size), np.float32)
    table[comm.rank] = list(_STATUS_BYTES.pack(*own))
    comm.allreduce(table, op="sum")
    return [_Status(*row) for row in _STATUS_BYTES.iter_unpack(table.astype(np.uint8).tobytes())]


class OuterOptimizer(Adjustable):
    """PULSELoCo's outer step. Make it before training, and call `step` after every few inner steps.

    All ranks must start from the same weights, or call `regroup(group)` first. Frozen parameters
    are left out. With `offload`, θ, the momentum and the residual stay in host memory. The other
    keyword arguments are those of `Settings`.
    """

    _misnomers = {"mu": "momentum"}

    def __init__(
        self,
        named_parameters: NamedParameters,
        lr: float = 0.7,
        momentum: float = 0.9,
        group: Any = None,
        *,
        offload: bool = False,
        **settings: Unpack[Settings],
    ) -> None:
        make_config(settings)
        self.lr = lr
        self.momentum = momentum
        self.steps = 0
        self.stats: Stats | None = None
        self._group = _group.track(group)
        self._membership = _group.Membership(group)
        self._settings = settings
        given = named_parameters
        pairs = list(given.items() if isinstance(given, Mapping) else given)
        trainable = _trainable(pairs)
        self._ties = _state.ties_of(trainable)
        self._common_names = _state.common_names(self._ties, among=dict(pairs))
        self._parameters = {name: trainable[name] for name in self._common_names}
        self._names_hash = _state.hash_names(self._common_names.values())
        self._theta = {
            name: _state.dense(
                local(each), torch.device("cpu") if offload else each.device, copy=True
            )
            for name, each in self._parameters.items()
        }
        self._momentum = {name: torch.zeros_like(theta) for name, theta in self._theta.items()}
        self._residual = {name: torch.zeros_like(theta) for name, theta in self._theta.items()}
        self._comm: Communicator | None = None
        # Ranks that lose a peer may disagree on whether a round was committed. Each communicator
        # has a random id, its mark, so that ranks can tell afterwards whether they mean the same
        # round.
        self._mark = 0
        self._committed_mark = 0
        self._attempted_mark = 0
        self._attempted_as = 0, settings  # the rank and the settings of that attempt

    @property
    def theta(self) -> Mapping[str, torch.Tensor]:
        """The shared weights, as of the last step. Do not write to them."""
        return self._theta

    def _connect(self) -> Communicator:
        if self._comm is None:
            self._comm = self._membership.connect(
                self._parameters.values(), self._group, without_rule(self._settings)
            )
        if not self._mark:
            # This takes a round of its own, since a rank must know the mark even if its step fails.
            self._mark = _gather(self._comm, _Status(_random_mark()))[0].new_mark
        return self._comm

    def _require_idle(self) -> None:
        if self._comm is not None and self._comm._connection.has_round:
            raise StateError("a round is open; commit or abort it first")

    def _begin_on(
        self, comm: Communicator, theta: Tensors, momentum: Tensors
    ) -> tuple[Round, list[Any]]:
        with comm._failing_together():
            targets = [local(each) for each in self._parameters.values()]
            pairs = zip(targets, theta.values(), strict=True)
            weights = [_state.dense(target, own.device, copy=False) for target, own in pairs]
        columns = [
            list(theta.values()),
            weights,
            list(momentum.values()),
            list(self._residual.values()),
        ]
        with comm._comparing_names(self._names_hash):
            pending = comm.begin_outer_step(
                *columns, lr=self.lr, mu=self.momentum, names=list(theta)
            )
        return pending, [targets, weights]

    @_signals.deferred
    def begin(self) -> Round:
        """Collective. Start the step, for a framework that votes before it commits.

        The parameters must not change until the round ends. To train meanwhile, use a `Reducer`.
        """
        self._require_idle()
        comm = self._connect()
        comm._settings = self._settings
        pending, copies = self._begin_on(comm, self._theta, self._momentum)

        def finish(stats: Stats) -> None:
            self.steps += 1
            self.stats = stats
            self._committed_mark, self._attempted_mark = self._mark, 0
            _state.write_back(*copies)

        pending._after.append(finish)
        self._attempted_mark, self._attempted_as = self._mark, (comm.rank, self._settings)
        return pending

    @_signals.deferred
    def step(self) -> Stats:
        """Collective. Move θ by the sparse mean of θ - local, and set the parameters to it.

        If this fails, nothing has changed. After a TransportError, `regroup` and step again. If a
        signal handler raises, the step is wholly done or wholly undone, and `steps` tells which.
        """
        return self.begin()._complete()

    def _restart_from_theta(self) -> None:
        for name, parameter in self._parameters.items():
            local(parameter).copy_(self._theta[name])

    @_signals.deferred
    def regroup(self, group: Any) -> None:
        """Collective over the new group. Continue in it from the state of the rank with most steps.

        Ranks that have that state keep all their progress. A rank that is joining gets θ, the
        momentum, their two rates and the rule, and starts with a zero residual. Survivors should
        call this straight after a failed step, and step again only if `steps` has not gone up.
        """
        if self._comm is not None and self._comm._connection.has_round:
            self._comm._connection.abandon_round(hurried=True)
        settings = without_rule(self._settings)  # which a newcomer has yet to learn
        comm = self._membership.connect(self._parameters.values(), group, settings)
        try:
            rates, rule = (self.lr, self.momentum), (getattr(self, name) for name in RULE)
            own = _Status(_random_mark(), self.steps, self._committed_mark, *rates, *rule)
            statuses = _gather(comm, own)
            self._catch_up(comm, statuses)
        except BaseException:
            comm.close()
            raise
        mark = statuses[0].new_mark
        previous, self._comm, self._mark, self._group = self._comm, comm, mark, group
        if previous is not None:
            previous.close()

    def _catch_up(self, comm: Communicator, statuses: list[_Status]) -> None:
        """Collective. Bring this rank to the state of the rank with the most steps.

        Nothing is written before the broadcast, and no other rank is waited for after it.
        """
        steps = [status.steps for status in statuses]
        root = steps.index(max(steps))
        ahead = statuses[root]
        # If the others committed the round that failed here, they applied this rank's entries. The
        # round is then replayed alone, to take those entries out of the residual.
        others_committed = (
            self.steps + 1 == ahead.steps and self._attempted_mark == ahead.committed_mark != 0
        )
        old_theta = (
            {name: each.clone() for name, each in self._theta.items()} if others_committed else {}
        )
        scratch_momentum = {name: torch.zeros_like(each) for name, each in old_theta.items()}
        shared = {
            f"{kind}.{common}": tensors[name]
            for kind, tensors in (("theta", self._theta), ("momentum", self._momentum))
            for name, common in self._common_names.items()
        }
        is_stale = sync.broadcast(comm, shared, root=root).anchors > 0 and comm.rank != root
        self.lr, self.momentum = ahead.lr, ahead.momentum
        if others_committed:
            rank, settings = self._attempted_as
            with Communicator.alone(**settings) as alone:
                core.pulse_python_replay_as(alone._handle, rank)
                self._begin_on(alone, old_theta, scratch_momentum)[0]._write()
        elif is_stale:
            for residual in self._residual.values():
                residual.zero_()
        if is_stale or others_committed:
            self._restart_from_theta()
        if self.steps < ahead.steps:
            for name in RULE:
                setattr(self, name, getattr(ahead, name))
        self.steps = ahead.steps
        self._committed_mark, self._attempted_mark = ahead.committed_mark, 0

    @_signals.deferred
    def close(self) -> None:
        """Abort any open round, and free the workspace. Call it before destroying the group."""
        self._membership.close()
        if self._comm is not None:
            self._comm.close()
        self._comm, self._mark = None, 0

    def state_dict(self) -> dict[str, Any]:
        """θ, the momentum and this rank's residual, by reference. Save it on every rank.

        With the model's own state beside it, training resumes exactly, even between outer steps.
        """
        residual = _state.pack_residual(self._membership.rank_in(self._group), self._residual)
        return self._shared_state() | {"residual": residual}

    def _shared_state(self) -> dict[str, Any]:
        return {
            "kind": "OuterOptimizer",
            "version": _state.STATE_VERSION,
            "steps": self.steps,
            "lr": self.lr,
            "mu": self.momentum,
            "shards": _state.shards_of(self._parameters),
            "theta": dict(self._theta),
            "momentum": dict(self._momentum),
        }

    def _check_state(self, state: Mapping[str, Any]) -> None:
        self._require_idle()
        _state.check_version(state, "OuterOptimizer")
        shards = _state.renamed(state.get("shards", {}), self._ties)
        _state.check_shards(shards, _state.shards_of(self._parameters))

    @_signals.deferred
    def add_residual(self, state: Mapping[str, Any]) -> None:
        """Local. Take over the unsent updates in the state_dict of a rank that has left.

        Call it once, on one rank, while at the step at which that state_dict was saved.
        """
        self._check_state(state)
        unsent = _state.renamed(_state.only_residual(state), self._ties)
        _state.check_fit("residual", unsent, self._residual)
        if state["steps"] != self.steps:
            raise ArgumentError(
                f"the state_dict is of step {state['steps']}, and this rank is at {self.steps}; "
                "some of that residual may have been sent since"
            )
        for name, residual in self._residual.items():
            residual += unsent[name].to(residual.device)

    @_signals.deferred
    def load_state_dict(
        self, state: Mapping[str, Any], *, residual: _state.Residual = "own"
    ) -> None:
        """Local. If this raises, nothing has changed. Load the model's own state as well.

        `residual="zero"` is for a rank that joins from another's checkpoint, and also sets the
        parameters to θ. `residual="adopt"` takes the one residual that is there, whichever rank's.
        """
        self._check_state(state)
        unsent = _state.unpack_residual(state, self._membership.rank_in(self._group), residual)
        loads = [
            ("theta", state["theta"], self._theta),
            ("momentum", state["momentum"], self._momentum),
        ]
        loads += [("residual", unsent, self._residual)] if unsent is not None else []
        loads = [(what, _state.renamed(saved, self._ties), own) for what, saved, own in loads]
        for load in loads:
            _state.check_fit(*load)
        self.steps, self.lr, self.momentum = state["steps"], state["lr"], state["mu"]
        self._committed_mark = self._attempted_mark = 0
        for _, saved, own in loads:
            for name, tensor in own.items():
                tensor.copy_(saved[name])
        if unsent is None:
            self._restart_from_theta()
            for tensor in self._residual.values():
                tensor.zero_()
