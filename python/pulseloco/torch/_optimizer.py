"""OuterOptimizer: DiLoCo's whole outer step, and when each part of it is taken."""

from collections.abc import Mapping
from typing import Any

import torch
from typing_extensions import Unpack

from pulseloco import _signals
from pulseloco._communicator import Round, Stats
from pulseloco._errors import ArgumentError, StateError
from pulseloco._settings import RULE, Adjustable, Settings, make_config
from pulseloco.torch import _checkpoint, _masters, _outer_state, _param_groups, _site, _state
from pulseloco.torch._parameters import NamedParameters, Parameters
from pulseloco.torch._status import Position, Rates, Status, random_mark
from pulseloco.torch._stepper import Attempt, Stepper


def _check_schedule(every: int | None, overlap: int) -> None:
    if every is not None and not (isinstance(every, int) and every >= 1):
        raise ArgumentError(f"every is {every!r}; it must be a number of inner steps, 1 or more")
    if overlap and every is None:
        raise ArgumentError("overlap needs every=, the number of inner steps in an outer step")
    if not (type(overlap) is int and 0 <= overlap <= (every or 0)):
        raise ArgumentError(
            f"overlap is {overlap!r}; it must be a number of inner steps, from 0 to every ({every})"
        )


def _first_groups(key: str) -> Any:
    return property(
        lambda self: self.param_groups[0][key],
        lambda self, value: self.param_groups[0].update({key: value}),
    )


class OuterOptimizer(Adjustable, torch.optim.Optimizer):
    """PULSELoCo's outer step. Make it before training, and call `step` after every few inner steps.

    All ranks must start from the same weights, or call `regroup(group)` first.

    Args:
        named_parameters: The model, which is best, or its parameters by name. Frozen ones are left
            out.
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
        masters: _masters.Source = None,
        average_buffers: bool = False,
        offload: bool = False,
        **settings: Unpack[Settings],
    ) -> None:
        make_config(settings)
        _check_schedule(every, overlap)
        if average_buffers and not isinstance(named_parameters, torch.nn.Module):
            raise ArgumentError("average_buffers needs the model itself, not its parameters")
        self.steps = 0
        self.stats: Stats | None = None
        self._settings = settings
        self._every, self._overlap, self._averages_buffers = every, overlap, average_buffers
        self._parameters = Parameters(named_parameters, masters, _site.site_of(group), offload)
        self._stepper = Stepper(self._parameters, _site.process_group(group), settings)
        # The plain form's state_dict has the keys of version 1, so that its distributed checkpoints
        # still load. Any other also has the site's own weights.
        self._is_plain = not (
            self._parameters.module is not None
            or self._parameters.site.is_known
            or every
            or masters is not None
        )
        self._fragment = 0  # the next to take its step
        self._clock = 0  # inner steps since this outer step began
        self._attempt: Attempt | None = None
        self._in_background: Round | None = None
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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Local, and the same on all ranks. Move some of the parameters to a group of their own.

        "params" has tensors or names. "lr", "momentum", "dither", "mantissa_bits" and "gate_scale"
        override the optimizer's. `lr` and `momentum`, the attributes, are the first group's.
        """
        if self.param_groups:
            self._refresh()
        groups = self.param_groups
        groups.append(
            _param_groups.make_group(param_group, self.defaults, groups, self._parameters)
        )
        _param_groups.sort_parameters(groups, self._parameters)

    def _refresh(self) -> None:
        self._parameters.refresh()
        _param_groups.sort_parameters(self.param_groups, self._parameters)

    def _rates(self) -> tuple[Rates, ...]:
        rule = {name: getattr(self, name) for name in RULE}
        return tuple(_param_groups.rates_of(group, rule) for group in self.param_groups)

    def _new_attempt(
        self, names: list[str] | None, result: Position, weight: float | None
    ) -> Attempt:
        self._parameters.require_masters()
        rates = self._rates()
        scale = self._stepper.prepare(rates, weight)
        divided = _param_groups.divide(self.param_groups, self._parameters.trained(names))
        return Attempt(divided, rates, result, scale, self._parameters.frozen())

    def _note_committed(self, attempt: Attempt, stats: Stats) -> None:
        self.steps, self._fragment = attempt.result
        self.stats, self._attempt = stats, None
        self._opt_called = True  # which tells PyTorch's schedulers that a step has been taken
        self._stepper.committed_mark = attempt.mark
        self._parameters.note_stepped(attempt.frozen.intersection(attempt.all_names()))
        self._parameters.update_model(attempt.all_names())
        self._stepper.watcher.note_synchronised()

    @_signals.deferred
    def begin(self, *, weight: float | None = None) -> Round:
        """Collective. Start `step`, for a framework that votes before it commits.

        The parameters must not change until the round ends. To train meanwhile, use `overlap`.
        """
        if self._attempt is not None and self._attempt.is_overlapped:
            if self._in_background is None:
                self._begin_fragment(weight)
            self._end_fragment()
        self._stepper.require_idle()
        self._refresh()
        attempt = self._new_attempt(None, Position(self.steps + 1), weight)
        pending = self._stepper.begin(attempt, buffers=self._averages_buffers)
        self._attempt = attempt

        def finish(stats: Stats) -> None:
            self._clock = 0
            self._note_committed(attempt, stats)

        pending._after.append(finish)
        return pending

    @_signals.deferred
    def step(self, *, weight: float | None = None) -> Stats:  # type: ignore[override]
        """Collective. Move θ by the sparse mean of θ - local, and set the parameters to it.

        If all sites give a `weight`, such as their number of tokens, the mean is weighted. With
        `overlap`, this first ends the round that is under way, so call it when training ends.

        If this fails, nothing has changed. After a TransportError, `regroup` and step again. If a
        signal handler raises, the step is wholly done or wholly undone, and `steps` tells which.
        """
        return self.begin(weight=weight)._complete()

    @_signals.deferred
    def after_inner_step(self, *, weight: float | None = None) -> Stats | None:
        """Collective. Count an inner step, and start or end whatever round is due.

        Returns the statistics of a round that has ended. `weight` is used by one that starts,
        as in `step`. With `overlap` a round is one fragment's, and `steps` goes up after the last.
        A failure loses nothing, and the next call tries again.
        """
        if self._every is None:
            raise StateError("after_inner_step needs every=, the inner steps in an outer step")
        self._clock += 1
        if not self._overlap:
            return self.step(weight=weight) if self._clock >= self._every else None
        stats = None
        if self._in_background is None and self._clock >= self._start_of_fragment():
            self._begin_fragment(weight)
        if self._in_background and self._clock >= self._start_of_fragment() + self._overlap:
            stats = self._end_fragment()
            if self._clock >= self._start_of_fragment():
                self._begin_fragment(weight)
        return stats

    def _fragment_count(self) -> int:
        fitting = (self._every or 1) // self._overlap if self._overlap else 1
        return max(min(fitting, len(self._parameters.trained())), 1)

    def _start_of_fragment(self) -> int:
        count = self._fragment_count()
        return min(self._fragment + 1, count) * (self._every or 1) // count

    def _after_fragment(self) -> Position:
        is_last = self._fragment + 1 >= self._fragment_count()
        return Position(self.steps + 1) if is_last else Position(self.steps, self._fragment + 1)

    def _begin_fragment(self, weight: float | None) -> None:
        self._stepper.require_idle()
        self._refresh()
        fragments = self._parameters.fragments(self._fragment_count())
        names = fragments[min(self._fragment, len(fragments) - 1)]
        attempt = self._new_attempt(names, self._after_fragment(), weight)
        if self._attempt is not None and self._attempt.is_folded:
            attempt = self._attempt  # whose round failed, or was cut short by a checkpoint
        else:
            shards = [self._parameters.shards[name] for name in attempt.all_names()]
            attempt.is_overlapped = True
            attempt.is_folded = all(each.is_in_range() for each in shards)
            for shard in shards if attempt.is_folded else ():
                shard.take_gradient(attempt.scale)
            self._attempt, self._parameters.is_fresh = attempt, False
        self._parameters.update_model(attempt.all_names())
        self._stepper.watcher.note_written()
        buffers = self._averages_buffers and attempt.result.fragment == 0
        self._in_background = self._stepper.begin(attempt, buffers=buffers)

    def _end_fragment(self) -> Stats:
        pending, self._in_background = self._in_background, None
        attempt = self._attempt
        assert pending is not None and attempt is not None
        with pending:
            pending._wait_or_abort()
            self._parameters.rebind()
            shards = [self._parameters.shards[name] for name in attempt.all_names()]
            for shard in shards:
                shard.measure_progress(shard.theta)
            stats = pending._write()
        for shard in shards:
            shard.add_progress()
        if attempt.result.fragment == 0:
            self._clock -= self._every or 0
        self._note_committed(attempt, stats)
        return stats

    def _folded(self) -> list[str]:
        """Return the parameters whose residuals hold their whole pseudo-gradients."""
        return self._attempt.all_names() if self._attempt and self._attempt.is_folded else []

    @_signals.deferred
    def regroup(self, group: Any) -> None:
        """Collective over the new group. Continue in it from the state of the rank with most steps.

        Ranks that have that state keep all their progress. A rank that is joining gets θ, the
        momentum, their two rates and the rule, and starts with a zero residual. Survivors should
        call this straight after a failed step, and step again only if `steps` has not gone up.
        The ranks within a site stay the same.
        """
        self._refresh()
        self._in_background = None
        own = Status(random_mark(), self.steps, self._fragment, self._clock, rates=self._rates())
        with self._parameters.site.failing_together():
            ahead = self._stepper.regroup(_site.process_group(group), own, self._attempt)
            self._attempt = None
        for index, (each, rates) in enumerate(zip(self.param_groups, ahead.rates, strict=True)):
            each.update(lr=rates.lr, momentum=rates.momentum)
            for name in RULE if own.position < ahead.position else ():
                if index == 0 and name not in each:
                    setattr(self, name, getattr(rates, name))
                elif getattr(rates, name) != each.get(name, getattr(self, name)):
                    each[name] = getattr(rates, name)
        self.steps, self._fragment, self._clock = ahead.steps, ahead.fragment, ahead.clock
        self._parameters.is_fresh &= ahead.position == Position()
        self._parameters.update_model(self._parameters.shards)
        self._stepper.watcher.note_written()

    @_signals.deferred
    def close(self) -> None:
        """Abort any open round, and free the workspace. Call it before destroying the group."""
        self._in_background = None
        self._stepper.close()

    def state_dict(self) -> dict[str, Any]:
        """θ, the momentum and this rank's residual, by reference. Save it on every rank.

        With the model's own state beside it, training resumes exactly, even between outer steps. If
        the optimizer was given the model, a mesh, `every` or `masters`, this also has a copy of the
        site's own weights and buffers.
        """
        return self._state_as(*self._stepper.membership.place_in(self._stepper.group))

    def _state_as(self, rank: int, ranks: int) -> dict[str, Any]:
        state = self._shared_state(_checkpoint.Maker(rank, ranks))
        residual = _outer_state.column(self._parameters, "residual")
        state["residual"] = _state.pack_residual(rank, residual)
        if not self._is_plain:
            _outer_state.add_site_state(state, self._parameters, rank, self._attempt)
        return state

    def _shared_state(self, maker: _checkpoint.Maker) -> dict[str, Any]:
        self._refresh()
        attempt = self._attempt
        head = _checkpoint.make_head(
            "OuterOptimizer",
            maker,
            param_groups=[_param_groups.settings_of(group) for group in self.param_groups],
            schedule=(self._every, self._overlap),
            fragment=self._fragment,
            clock=self._clock,
            # The step that was under way, by where it leads and the settings that it began with.
            attempt=(tuple(attempt.result), [tuple(each) for each in attempt.rates])
            if attempt is not None and attempt.is_folded
            else None,
        )
        return head | {
            "steps": self.steps,
            "lr": self.lr,
            "mu": self.momentum,
            "shards": _outer_state.mesh_places(self._parameters),
            "theta": _outer_state.column(self._parameters, "theta"),
            "momentum": _outer_state.column(self._parameters, "momentum"),
        }

    def _add_unsent(self, unsent: _state.Tensors) -> None:
        self._parameters.is_fresh = False
        folded = set(self._folded())
        for name, shard in self._parameters.shards.items():
            shard.residual += unsent[name].to(shard.residual.device)
            if name in folded:  # whose progress is measured from θ - residual
                shard.weights.sub_(unsent[name].to(shard.weights.device))

    @_signals.deferred
    def add_residual(self, state: Mapping[str, Any]) -> None:
        """Local. Take over the unsent updates in the state_dict of a rank that has left.

        Call it once, on one rank, while at the step at which that state_dict was saved.
        """
        self._stepper.require_idle()
        self._refresh()
        _outer_state.check(self._parameters, state)
        _state.only_residual(state)
        (owner,) = state["residual"]
        unsent = _outer_state.unsent(self._parameters, state, owner)
        fragment = _checkpoint.details_of(state).get("fragment", 0)
        if (state["steps"], fragment) != (self.steps, self._fragment):
            raise ArgumentError(
                f"the state_dict is of step {state['steps']}, and this rank is at {self.steps}; "
                "some of that residual may have been sent since"
            )
        self._add_unsent(unsent)

    @_signals.deferred
    def load_state_dict(
        self, state: Mapping[str, Any], *, residual: _state.Residual = "own"
    ) -> None:
        """Local, or collective over a site that shares the work. Load the model's state as well.

        If this raises, nothing has changed. `residual="zero"` is for a rank that joins from
        another's checkpoint, and also sets the parameters to θ. `residual="adopt"` takes the one
        residual that is there, whichever rank's.
        """
        with self._parameters.site.failing_together():
            if self._in_background is None:
                self._stepper.require_idle()
            self._refresh()
            _outer_state.check(self._parameters, state)
            details = _checkpoint.details_of(state)
            groups = details.get("param_groups", [{}] * len(self.param_groups))
            if len(groups) != len(self.param_groups):
                raise ArgumentError(
                    f"the state_dict has {len(groups)} param_groups, and the optimizer has "
                    f"{len(self.param_groups)}; call add_param_group before loading"
                )
            place = self._stepper.membership.place_in(self._stepper.group)
            loaded = _outer_state.read(self._parameters, state, place, residual)
        self._stepper.abandon_rounds()
        self._in_background = self._attempt = None
        loaded.write(self._parameters)
        _param_groups.sort_parameters(self.param_groups, self._parameters)
        for group, saved in zip(self.param_groups, groups, strict=True):
            group.update(saved)
        self.steps, self.lr, self.momentum = state["steps"], state["lr"], state["mu"]
        self._load_schedule(details, loaded.stages)
        for unsent in loaded.inherited:
            self._add_unsent(unsent)
        self._parameters.is_fresh = False
        self._stepper.committed_mark = 0
        self._stepper.watcher.note_state_loaded()

    def _load_schedule(self, details: Mapping[str, Any], stages: Mapping[str, str]) -> None:
        self._fragment, self._clock = details.get("fragment", 0), details.get("clock", 0)
        if details.get("attempt") and stages:
            result, rates = details["attempt"]
            self._attempt = Attempt(
                _param_groups.divide(self.param_groups, _outer_state.folded(stages)),
                tuple(Rates(*each) for each in rates),
                Position(*result),
                frozen={name for name, stage in stages.items() if stage == _outer_state.LAST_SENT},
                is_overlapped=True,
                is_folded=True,
            )
        if details.get("schedule") != (self._every, self._overlap):
            folded, self._attempt, self._fragment = self._folded(), None, 0
            for name in folded:
                self._parameters.shards[name].unfold()
            self._parameters.update_model(folded)
