"""The rounds of an OuterOptimizer: beginning them, and recovering when ranks lose each other."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from pulseloco import _connection, sync
from pulseloco._communicator import Communicator, Round
from pulseloco._errors import ArgumentError, MismatchError, StateError
from pulseloco._native import core
from pulseloco._settings import Settings, without_rule
from pulseloco.torch import _state, _status, _watcher
from pulseloco.torch._joint import JointRound
from pulseloco.torch._param_groups import rule_of
from pulseloco.torch._parameters import Parameters
from pulseloco.torch._shard import weights_for_round
from pulseloco.torch._state import Tensors
from pulseloco.torch._status import Position, Rates, Status
from pulseloco.torch._transport import group as _group


@dataclasses.dataclass
class Attempt:
    """An outer step of some or all parameters, which is kept until it has been committed."""

    names: list[list[str]]  # for each group of parameters
    rates: tuple[Rates, ...]
    result: Position  # where committing it leaves the rank
    scale: float = 1
    frozen: set[str] = dataclasses.field(default_factory=set)  # for which this step is the last
    is_overlapped: bool = False
    # The residuals hold the whole pseudo-gradients, as in any overlapped step of sound weights.
    is_folded: bool = False
    # The communicator's mark, and this rank's number in it, once a round has begun.
    mark: int = 0
    rank: int = 0

    def all_names(self) -> list[str]:
        return [name for names in self.names for name in names]


class Stepper:
    """Has a communicator for each group of parameters, and one more for averaging buffers."""

    def __init__(self, parameters: Parameters, group: Any, settings: Settings) -> None:
        self.group = _group.track(group)
        self.membership = _group.Membership(group)
        self.watcher = _watcher.Watcher(parameters)
        self._parameters = parameters
        self._settings = without_rule(settings)
        self._comms: list[Communicator] = []
        # Ranks that lose a peer may disagree on whether a round was committed. Each communicator
        # has a random id, its mark, so that ranks can tell afterwards whether they mean the same
        # round.
        self._mark = 0
        self.committed_mark = 0
        self._has_compared_weights = False

    def require_idle(self) -> None:
        if any(comm._connection.has_round for comm in self._comms):
            raise StateError("a round is open; commit or abort it first")

    def abandon_rounds(self) -> None:
        for comm in self._comms:
            if comm._connection.has_round:
                comm._connection.abandon_round(hurried=True)

    def close(self) -> None:
        self.membership.close()
        comms, self._comms, self._mark = self._comms, [], 0
        _connection.close_together([comm._connection for comm in comms])

    def _connect(self, group: Any) -> Communicator:
        tensors = (each.parameter for each in self._parameters.shards.values())
        return self.membership.connect(tensors, group, self._settings)

    def _communicator(self, index: int) -> Communicator:
        while len(self._comms) <= index:
            self._comms.append(self._connect(self.group))
        return self._comms[index]

    def prepare(self, rates: tuple[Rates, ...], weight: float | None) -> float:
        """Collective. Do what must come before a step, and return this site's scale in the mean.

        That takes a round trip only on a new communicator, or if there is a weight.
        """
        site = self._parameters.site
        self.watcher.check_replicas()
        if self._mark and self._has_compared_weights and weight is None:
            return 1
        own = math.nan if weight is None else sum(site.gather(float(weight)))
        digest = 0 if self._has_compared_weights else self.watcher.digest_of_progress()
        with site.failing_together():
            comm = self._communicator(0)
            # This is a round of its own, since a rank must know the mark even if its step fails.
            status = Status(_status.random_mark(), digest=digest, weight=own, rates=rates)
            statuses = _gather(comm, status)
            self._mark = self._mark or statuses[0].new_mark
            self._has_compared_weights = True
            _watcher.warn_if_identical([each.digest for each in statuses])
            weights = [each.weight for each in statuses]
            if weight is None and all(map(math.isnan, weights)):
                return 1
            if not (all(0 <= each < math.inf for each in weights) and sum(weights) > 0):
                raise ArgumentError(
                    f"the sites' weights are {weights}; every site must give one, none may be "
                    "negative, and not all may be 0"
                )
            return comm.size * own / sum(weights)

    def begin(self, attempt: Attempt, *, buffers: bool) -> Round:
        """Collective, after `prepare`."""
        attempt.mark, attempt.rank = self._mark, self._comms[0].rank
        starters: list[Callable[[], Round]] = [
            functools.partial(self._begin_group, attempt, index)
            for index in range(len(attempt.names))
        ]
        if buffers:
            starters.append(functools.partial(self._begin_buffers, attempt))
        site = self._parameters.site
        if len(starters) == len(site.ranks) == 1:
            return starters[0]()
        group = _group.resolve(self.group)
        return JointRound(starters, site, at_once=group is None or _group.has_tags(group))

    def _begin_group(self, attempt: Attempt, index: int) -> Round:
        in_place = not attempt.is_overlapped
        comm, names = self._communicator(index), attempt.names[index]
        shards = [self._parameters.shards[name] for name in names]
        weights: list[torch.Tensor | None] = []
        with comm._failing_together():
            self.watcher.warn_of_replaced_weights()
            if in_place:
                weights += weights_for_round(shards, attempt.scale)
            else:  # a copy only for the round to find, and name, a value that is out of range
                for shard in shards:
                    is_sound = attempt.is_folded or shard.is_in_range()
                    weights.append(None if is_sound else shard.staged().clone())
        theta, momentum = [each.theta for each in shards], [each.momentum for each in shards]
        pending = self._begin_on(comm, attempt, index, [theta, weights, momentum])

        def write_back(_: object) -> None:
            _state.write_back([each.weights for each in shards], weights)  # type: ignore[arg-type]

        if in_place:
            pending._after.append(write_back)
        return pending

    def _begin_on(
        self, comm: Communicator, attempt: Attempt, index: int, columns: list[Any]
    ) -> Round:
        names, rates = attempt.names[index], attempt.rates[index]
        theta, weights, momentum = columns
        residual = [self._parameters.shards[name].residual for name in names]
        comm._settings = rule_of(rates)
        return comm.begin_outer_step(
            theta,
            weights,
            momentum,
            residual,
            lr=rates.lr,
            mu=rates.momentum,
            names=[self._parameters.common_names[name] for name in names],
            overlap=attempt.is_overlapped,
        )

    def _begin_buffers(self, attempt: Attempt) -> Round:
        comm, buffers = (
            self._communicator(len(attempt.names)),
            self._parameters.buffers_to_average(),
        )
        own = [
            each.to("cpu", torch.float32).nan_to_num(0, 0, 0).contiguous()
            for each in buffers.values()
        ]
        means = [each * attempt.scale for each in own]
        pending = comm.begin_allreduce(means, names=list(buffers))

        def write(_: object) -> None:
            # A constant, such as a mask, keeps its infinities, and is not worn down by rounding.
            for buffer, sent, mean in zip(buffers.values(), own, means, strict=True):
                if not torch.allclose(mean, sent, rtol=1e-6, atol=0):
                    buffer.copy_(torch.where(buffer.isfinite(), mean.to(buffer), buffer))

        pending._after.append(write)
        return pending

    def regroup(self, group: Any, own: Status, attempt: Attempt | None) -> Status:
        """Collective. Move to a group, and to the state of its rank that is furthest on.

        Returns that rank's status. The attempt has then been either finished or given up.
        """
        self.abandon_rounds()
        comm = self._connect(group)
        try:
            statuses = _gather(comm, own._replace(committed_mark=self.committed_mark))
            ahead = max(statuses, key=lambda each: each.position)
            self._catch_up(comm, statuses.index(ahead), ahead, attempt)
        except BaseException:
            comm.close()
            raise
        previous, self._comms = self._comms, [comm]
        self._mark, self.committed_mark, self.group = (
            statuses[0].new_mark,
            ahead.committed_mark,
            group,
        )
        self._has_compared_weights = ahead.position > Position()
        _connection.close_together([each._connection for each in previous])
        return ahead

    def _catch_up(
        self, comm: Communicator, root: int, ahead: Status, attempt: Attempt | None
    ) -> None:
        """Nothing is written before the broadcast, and no other site is waited for after it."""
        shards = self._parameters.shards
        # If the others committed the round that failed here, they applied this rank's entries. The
        # round is then replayed alone, to take those entries out of the residual.
        replays = (
            attempt is not None
            and attempt.result == ahead.position
            and attempt.mark == ahead.committed_mark != 0
        )
        attempted = [] if attempt is None else attempt.all_names()
        old_theta = {name: shards[name].theta.clone() for name in attempted} if replays else {}
        shared = {
            f"{kind}.{common}": getattr(shards[name], kind)
            for kind in ("theta", "momentum")
            for name, common in self._parameters.common_names.items()
            if shards[name].is_trained
        }
        is_stale = sync.broadcast(comm, shared, root=root).anchors > 0 and comm.rank != root
        if attempt is not None and replays:
            self._replay(attempt, old_theta)
        elif is_stale:
            for shard in (each for each in shards.values() if each.is_trained):
                shard.residual.zero_()
                shard.weights.copy_(shard.theta)
        elif attempt is not None and attempt.is_folded:
            for name in attempted:
                shards[name].unfold()

    def _replay(self, attempt: Attempt, old_theta: Tensors) -> None:
        for index, names in enumerate(attempt.names):
            shards = [self._parameters.shards[name] for name in names]
            theta = [old_theta[name] for name in names]
            weights: list[torch.Tensor | None] = []
            for shard, start in zip(shards, theta, strict=True):
                if attempt.is_folded:
                    shard.measure_progress(start)
                weights.append(None if attempt.is_folded else shard.scaled(attempt.scale, start))
            columns = [theta, weights, [torch.zeros_like(each) for each in theta]]
            with Communicator.alone(**self._settings) as alone:
                core.pulse_python_replay_as(alone._handle, attempt.rank)
                self._begin_on(alone, attempt, index, columns)._write()
            for shard in shards:
                if attempt.is_folded:
                    shard.add_progress()
                else:
                    shard.weights.copy_(shard.theta)


def _gather(comm: Communicator, own: Status) -> list[Status]:
    comm._settings = Settings()  # a rank's own rule is no matter here, and a newcomer has none yet
    try:
        return _status.gather(comm, own)
    except MismatchError as error:
        if "element" not in str(error):
            raise
        raise MismatchError(
            "ranks differ in their number of param_groups, or in whether they give a weight "
            f"({error})"
        ) from None
