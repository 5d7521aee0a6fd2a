"""OuterOptimizer, which joins a schedule, the parameters' state, an exchange and checkpoints."""

import contextlib
import functools
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

import torch
from typing_extensions import Unpack

from pulseloco import sync
from pulseloco._native import signals as _signals
from pulseloco._native.errors import ArgumentError, PulseError, StateError
from pulseloco._rounds.communicator import Round, Stats
from pulseloco._rounds.settings import RULE, Adjustable, Settings, make_config
from pulseloco._rounds.update import Updater
from pulseloco.torch._checkpoint import format, older
from pulseloco.torch._checkpoint import outer as _checkpoint
from pulseloco.torch._exchange import Exchange, RetryableMismatchError, recovery
from pulseloco.torch._exchange.collective import Collective
from pulseloco.torch._exchange.joint import total
from pulseloco.torch._outer import groups as _groups
from pulseloco.torch._outer.masters import Source
from pulseloco.torch._outer.model import Model, NamedParameters
from pulseloco.torch._outer.parameters import Parameters
from pulseloco.torch._outer.plan import Call, Plan, make_plan
from pulseloco.torch._outer.schedule import Position, Schedule
from pulseloco.torch._outer.shard import Shard
from pulseloco.torch._outer.watcher import Watcher
from pulseloco.torch._transport import site as _site

Result = TypeVar("Result")


def _first_groups(key: str) -> Any:
    return property(
        lambda self: self.param_groups[0][key],
        lambda self, value: self.param_groups[0].update({key: value}),
    )


def _retrying(action: Callable[[], Result]) -> Result:
    try:
        return action()
    except RetryableMismatchError:
        pass
    return action()


class OuterOptimizer(Adjustable, torch.optim.Optimizer):
    """PULSELoCo's outer step. Make it before training, and call `step` after every few inner steps.

    All ranks must start from the same weights, or call `regroup(group)` first.

    Args:
        named_parameters: The model, which is best, or its parameters by name. Frozen ones are left
            out, and must be equal at all sites.
        group: What connects this rank to the other sites: a process group, by default the world;
            a mesh's dimension, as in `mesh["site"]`; or the result of `join_sites`. With the last
            two, the replicas within a site share the work and the state.
        every: The inner steps in an outer step, for `after_inner_step`.
        overlap: The inner steps for which `after_inner_step` lets a round run in the
            background. The model then takes its outer steps in `every // overlap` fragments.
        masters: For a BF16 model, its FP32 master weights: the inner optimizer that has them, a
            list of them, or a mapping from the parameters' names.
        average_buffers: Whether each outer step sets floating-point buffers to the sites' mean.
        offload: Whether θ, the momentum and the residual stay in host memory.
        settings: Those of `Settings`.
    """

    _fixed = "group", "every", "overlap", "masters", "average_buffers", "offload"
    _misnomers = {"mu": "momentum"}

    lr: float = _first_groups("lr")
    momentum: float = _first_groups("momentum")

    def __init__(
        self,
        named_parameters: NamedParameters,
        lr: float = 0.7,
        momentum: float = 0.9,
        group: Any = None,
        *,
        every: int | None = None,
        overlap: int = 0,
        masters: Source = None,
        average_buffers: bool = False,
        offload: bool = False,
        **settings: Unpack[Settings],
    ) -> None:
        self._updater = Updater(make_config(settings).threads)
        self._schedule = Schedule(every, overlap)
        if average_buffers and not isinstance(named_parameters, torch.nn.Module):
            raise ArgumentError("average_buffers needs the model itself, not its parameters")
        self.stats: Stats | None = None
        self._settings, self._averages_buffers = settings, average_buffers
        site = _site.site_of(group)
        self._parameters = Parameters(Model(named_parameters), masters, site, offload)
        self._watcher = Watcher(self._parameters)
        group = _site.process_group(group)
        self._exchange: Exchange = Collective(self._parameters, self._updater, group, settings)
        self._under_way: Round | None = None  # a fragment's round
        super().__init__([{"params": []}], {"lr": lr, "momentum": momentum})
        # PyTorch's get_state_dict would take a step to fill a state that is empty.
        self.state["kept in state_dict"] = {}  # type: ignore[index]

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler replaces `step` with a function that is bound to this very object.
        return {key: value for key, value in vars(self).items() if key != "step"}

    @property
    def theta(self) -> Mapping[str, torch.Tensor]:
        """This rank's part of the shared weights, as of the last step. Do not write to them."""
        return {name: shard.theta for name, shard in self._parameters.shards.items()}

    @property
    def theta_slices(self) -> Mapping[str, sync.Slice]:
        """`theta`, with each part's place in its whole tensor, as a Publisher takes it."""
        return {
            name: sync.Slice(shard.theta, shard.box.offsets, whole_shape=shard.box.whole)
            for name, shard in self._parameters.shards.items()
        }

    @property
    def steps(self) -> int:
        """The outer steps that have been taken."""
        return self._schedule.position.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._schedule.position = self._schedule.position._replace(steps=steps)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Local, and the same on all ranks. Move some of the parameters to a group of their own.

        "params" has tensors or names. "lr", "momentum", "dither", "mantissa_bits" and "gate_scale"
        override the optimizer's. `lr` and `momentum`, the attributes, are the first group's.
        """
        if self.param_groups:
            self._refresh()
        if self._exchange.has_offer:
            raise StateError("a fragment's round is under way; call step before adding a group")
        members = _groups.members_of(param_group, self._parameters)
        self._parameters.assign_group(members, len(self.param_groups))
        self.param_groups.append(self.defaults | param_group)
        _groups.list_members(self.param_groups, self._parameters)

    def _refresh(self, include: Container[str] = ()) -> None:
        self._watcher.refresh(include)
        _groups.list_members(self.param_groups, self._parameters)

    def _rule(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RULE}

    def _check(self) -> list[_groups.Rates]:
        self._refresh()
        self._parameters.require_weights()
        self._watcher.require_no_load()
        return [_groups.rates_of(each, self._rule()) for each in self.param_groups]

    def _begin(self, call: Call, weight: float | None) -> Round | None:
        prepare = functools.partial(
            make_plan,
            *(self._parameters, self._schedule, call, self._check),
            weight=weight,
            averages_buffers=self._averages_buffers,
        )
        return self._exchange.begin(call, prepare, self._note_committed)

    def _note_committed(self, plan: Plan, shards: list[Shard], stats: Stats) -> None:
        self._schedule.advance(plan.result, overlapped=plan.call == "overlapped step")
        for each in shards:
            each.has_inherited = False
        self.stats = stats
        self._opt_called = True  # which tells PyTorch's schedulers that a step has been taken
        self._parameters.keep_state()
        self._parameters.update_model(shards)
        self._watcher.note_written()

    def _begin_fragment(self, weight: float | None) -> None:
        self._parameters.keep_state()
        self._under_way = _retrying(lambda: self._begin("overlapped step", weight))
        self._watcher.note_written()

    def _end_fragment(self, weight: float | None) -> Stats:
        def complete() -> Stats:
            if self._under_way is None:  # it has failed, or a checkpoint has cut it short
                self._begin_fragment(weight)
            pending, self._under_way = self._under_way, None
            assert pending is not None
            with contextlib.suppress(PulseError):  # which the next round reports to all sites
                self._refresh()
            return pending._complete()

        return _retrying(complete)

    def _end_any_fragment(self, weight: float | None) -> list[Stats]:
        is_open = self._under_way is not None or self._exchange.has_offer
        return [self._end_fragment(weight)] if is_open else []

    @_signals.deferred
    def begin(self, *, weight: float | None = None) -> Round:
        """Collective. Start `step`, for a framework that votes before it commits.

        The parameters must not change until the round ends. To train meanwhile, use `overlap`.
        """
        self._end_any_fragment(weight)
        pending = self._begin("step", weight)
        assert pending is not None
        return pending

    @_signals.deferred
    def step(self, *, weight: float | None = None) -> Stats:  # type: ignore[override]
        """Collective. Move θ by the sparse mean of θ - local, and set the parameters to it.

        If all sites give a `weight`, such as their number of tokens, the mean is weighted. With
        `overlap`, this first ends the round that is under way.

        If this fails, nothing has changed. After a TransportError, `regroup` and step again. If a
        signal handler raises, the step is wholly done or wholly undone, and `steps` tells which.
        """
        return _retrying(lambda: self.begin(weight=weight)._complete())

    @_signals.deferred
    def after_inner_step(self, *, weight: float | None = None) -> Stats | None:
        """Collective. Count an inner step, and start or end whatever round is due.

        Returns the statistics of a round that has ended. `weight` is used by one that starts,
        as in `step`. With `overlap` a round is one fragment's, and `steps` goes up after the last.
        A failure loses nothing, and the next call tries again.
        """
        schedule, stats = self._schedule, None
        schedule.count_inner_step()
        if not schedule.overlap:
            return self.step(weight=weight) if schedule.is_due(1) else None
        if schedule.is_due(len(self._parameters.shards), to_end=True):
            stats = self._end_fragment(weight)
        if self._under_way is None and schedule.is_due(len(self._parameters.shards)):
            self._begin_fragment(weight)
        return stats

    @_signals.deferred
    def finish(self, *, weight: float | None = None) -> Stats | None:
        """Collective. End training, with θ as every site's weights, and `close`.

        If any site has trained since the last step, this takes another, with `weight` as in `step`.
        What the rule holds back stays in the residual, and training may go on later. Returns the
        statistics of the rounds that it ended, if any.
        """

        def last_step() -> list[Stats]:
            pending = self._begin("finish", weight)
            return [] if pending is None else [pending._complete()]

        rounds = self._end_any_fragment(weight) + _retrying(last_step)
        self.close()
        return total(rounds) if rounds else None

    @_signals.deferred
    def regroup(self, group: Any) -> None:
        """Collective over the new group. Continue in it from the state of the rank with most steps.

        Ranks that have that state keep all their progress. A rank that is joining gets θ, the
        momentum, frozen weights, the rates and the rule, and starts with a zero residual. Survivors
        should call this straight after a failed step, and step again only if `steps` has not gone
        up. The ranks within a site stay the same.
        """
        schedule, exchange, self._under_way = self._schedule, self._exchange, None
        assert isinstance(exchange, Collective)
        with self._parameters.site.failing_together():
            self._parameters.drop_frozen(keep_moved=True)  # in case no optimizer moved them
            self._refresh()
            rates = [_groups.rates_of(each, self._rule()) for each in self.param_groups]
            own = {"position": list(schedule.position), "clock": schedule.clock, "rates": rates}
            own["averages buffers"] = self._averages_buffers
            group = _site.process_group(group)
            ahead = recovery.regroup(exchange, group, own, self._refresh)
        position = Position(*ahead["position"])
        for index, (each, values) in enumerate(zip(self.param_groups, ahead["rates"], strict=True)):
            theirs = _groups.Rates(*values)
            each.update(lr=theirs.lr, momentum=theirs.momentum)
            for name, value in theirs.rule.items() if schedule.position < position else ():
                if index == 0 and name not in each:
                    setattr(self, name, value)
                elif value != each.get(name, getattr(self, name)):
                    each[name] = value
        schedule.position, schedule.clock = position, ahead["clock"]
        if position != Position():
            self._parameters.keep_state()
        self._parameters.update_model(self._parameters.shards.values())
        self._watcher.note_written()

    @_signals.deferred
    def close(self) -> None:
        """Abort any open round, and free the workspace. Call it before destroying the group."""
        self._under_way = None
        self._exchange.close()
        self._updater.close()

    @_signals.deferred
    def state_dict(self) -> dict[str, Any]:
        """All that this rank needs to resume exactly, at any inner step. Save it on every rank.

        θ, the momentum and the residual are given by reference. The site's own weights and buffers
        are copies.
        """
        self._refresh()
        schedule, (rank, sites) = self._schedule, self._exchange.place()
        return _checkpoint.write(self._parameters, rank, self._exchange.state()) | {
            "kind": "OuterOptimizer",
            "version": format.VERSION,
            "sites": sites,
            "steps": self.steps,
            "fragment": schedule.position.fragment,
            "clock": schedule.clock,
            "schedule": (schedule.every, schedule.overlap),
            "rule": self._rule(),
            "param_groups": tuple(map(_groups.settings_of, self.param_groups)),
        }

    def _read(self, state: Mapping[str, Any], sites: list[Any]) -> list[_checkpoint.Loaded]:
        if self._exchange.is_busy and self._under_way is None:
            raise StateError("a round is open; commit or abort it first")
        self._parameters.drop_frozen()
        self._refresh()
        self._refresh(_checkpoint.names_in(state, self._parameters))
        return [_checkpoint.read(self._parameters, state, each) for each in sites]

    @_signals.deferred
    def add_residual(self, state: Mapping[str, Any]) -> None:
        """Local. Take over the unsent updates in the state_dict of a rank that has left.

        Call it once, on one rank, while at the step at which that state_dict was saved.
        """
        state = older.upgrade(state, "OuterOptimizer")
        site = format.only_site(state)
        (departed,) = self._read(state, [site])
        if (state["steps"], state["fragment"]) != self._schedule.position:
            raise ArgumentError(
                f"the state_dict is of step {state['steps']}, and this rank is at {self.steps}; "
                "some of that residual may have been sent since"
            )
        departed.hand_over(self._parameters, self._updater)
        self._exchange.claims.add(format.site_number(site))
        self._parameters.keep_state()

    @_signals.deferred
    def load_state_dict(
        self, state: Mapping[str, Any], *, residual: format.Residual = "own"
    ) -> None:
        """Local, or collective over a site that shares the work. It restores the weights too.

        If this raises, nothing has changed. `residual="zero"` is for a rank that joins from
        another's checkpoint, and also sets the parameters to θ. `residual="adopt"` takes the one
        residual that is there, whichever rank's.
        """
        with self._parameters.site.failing_together():
            state = older.upgrade(state, "OuterOptimizer")
            groups = state["param_groups"]
            if len(groups) != len(self.param_groups) and not state.get("has any groups"):
                raise ArgumentError(
                    f"the state_dict has {len(groups)} param_groups, and the optimizer has "
                    f"{len(self.param_groups)}; call add_param_group before loading"
                )
            sites = format.sites_to_load(state, self._exchange.place()[0], residual)
            own, *inherited = self._read(state, sites or [None])
        schedule, self._under_way = self._schedule, None
        is_same = tuple(state["schedule"] or ()) == (schedule.every, schedule.overlap)
        self._exchange.load(own.rounds if is_same else own.rounds | {"under_way": ""})
        self._exchange.claims.reset(state["sites"], map(format.site_number, sites))
        own.restore(self._parameters)
        for each in inherited:
            each.hand_over(self._parameters, self._updater)
        for group, saved in zip(self.param_groups, groups, strict=False):
            for name in RULE if state["rule"] else ():
                group.pop(name, None)
            group.update(saved)
        self._settings = self._settings | state["rule"]
        schedule.position = Position(state["steps"], state["fragment"])
        schedule.clock = state["clock"]
        self._parameters.keep_state()
        self._watcher.note_written(expects_load=bool(own.residual and not own.weights))
