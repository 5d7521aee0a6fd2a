"""Tells training from loading. Outer momentum would carry on a load as if it were progress.

Until training begins, θ follows the weights. After that, a load marks its shards as overwritten,
and the next outer step is refused.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pulseloco._native.errors import PulseError, StateError
from pulseloco.torch import _tensors
from pulseloco.torch._outer.parameters import Parameters, may_be_trained
from pulseloco.torch._outer.shard import Shard

_watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


def _notify(event: str, *arguments: Any) -> None:
    """The hooks are partials of this, so that a module which has them can be copied and pickled."""
    for watcher in () if torch.compiler.is_compiling() else list(_watchers):
        with contextlib.suppress(PulseError):  # which the next outer step raises again
            getattr(watcher, event)(*arguments)


def _hook(event: str) -> Callable[..., None]:
    return functools.partial(_notify, event)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_hook("before_inner_step")))


def _was_copied_over(shard: Shard, left: torch.Tensor) -> bool:
    """Compare the weights at an inner step with a sample of them as the optimizer left them.

    A loop may decay, clip or normalise its weights by hand. So a change counts only if some grow,
    by more than one factor, and if it is not small beside an outer step, as the momentum tells.
    """
    now = _tensors.sample(shard.weights).cpu()
    if now.shape != left.shape or not _tensors.mostly_differ(now, left):
        return False
    if bool((now.abs() <= left.abs()).all()):
        return False
    now, left = now.double(), left.double()
    rest = now - left * (now @ left / (left @ left).clamp(min=1e-300))
    theta, momentum = (_tensors.sample(each).cpu() for each in (shard.theta, shard.momentum))
    least = 1e-6 * left.norm() + (momentum.norm() + (left - theta).norm()) / 4
    return bool(rest.norm() > least) and shard.has_moved()


class Watcher:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._by_id: dict[int, Shard] = {}
        self._loading: dict[int, dict[str, Shard]] = {}  # by the id of a module, during its load
        # Digests of weights that this site has had since its last inner step. They may be loaded
        # again, as after an evaluation with other weights.
        self._own: dict[Shard, set[int]] = {}
        self._samples: dict[Shard, torch.Tensor] = {}
        self._has_trained = False  # since the optimizer last wrote the weights
        self._expects_load = False
        # Each optimizer's trainable parameters, by id, and whether any of them is ours.
        self._optimizers: weakref.WeakKeyDictionary[Any, tuple[list[int], bool]] = (
            weakref.WeakKeyDictionary()
        )
        self._watch()
        _watchers.add(self)
        _watch_optimizers()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (self._parameters,)

    def refresh(self, include: Container[str] = ()) -> None:
        """Catch up with the model, as Parameters.refresh does, and watch any new modules."""
        if self._parameters.refresh(include):
            self._watch()

    def _watch(self) -> None:
        self._by_id = {id(each.parameter): each for each in self._parameters.shards.values()}
        for module in self._parameters.model.modules():
            hooks = module._load_state_dict_post_hooks.values()
            if module._parameters and not any(getattr(x, "func", None) is _notify for x in hooks):
                module.register_state_dict_pre_hook(_hook("before_save"))
                module.register_load_state_dict_pre_hook(_hook("before_load"))
                module.register_load_state_dict_post_hook(_hook("after_load"))

    def note_written(self, *, expects_load: bool = False) -> None:
        """Call it when the optimizer has written the weights.

        `expects_load` is for a state without the site's own weights, which the model's has.
        """
        self._has_trained, self._expects_load = expects_load, expects_load
        self._own = {shard: own for shard, own in self._own.items() if shard.is_overwritten}
        self._samples = {x: _tensors.sample(x.weights).cpu() for x in self._parameters.largest()}

    def _is_own(self, shard: Shard) -> bool:
        return _tensors.digest(shard.name, shard.held()) in self._own.get(shard, ())

    def _forgive_restored(self) -> None:
        for shard in self._own:
            shard.is_overwritten = shard.is_overwritten and not self._is_own(shard)

    def require_no_load(self) -> None:
        self._forgive_restored()
        for name, shard in self._parameters.shards.items():
            if shard.is_overwritten:
                raise StateError(
                    f"{name} was loaded or replaced after training began, and the outer step would "
                    "take that for training and amplify it. Load the OuterOptimizer's state_dict "
                    "as well, or make a new OuterOptimizer to go on from these weights"
                )

    def _trains_ours(self, optimizer: torch.optim.Optimizer) -> bool:
        """Also catches up with the model, if the optimizer's parameters have changed."""
        groups = optimizer.param_groups
        ids = [id(each) for group in groups for each in group["params"] if may_be_trained(each)]
        known = self._optimizers.get(optimizer)
        if known is None or known[0] != ids:
            ours = {id(each.master) for each in self._parameters.shards.values()}
            ours.update(self._by_id, map(id, self._parameters.frozen.values()))
            for module in self._parameters.model.modules():
                ours.update(map(id, module._parameters.values()))
            known = self._optimizers[optimizer] = ids, not ours.isdisjoint(ids)
            if known[1]:
                self.refresh()
        return known[1]

    def before_inner_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        # A step at a rate of 0 is not training. PyTorch takes one to make an optimizer's state.
        is_idle = all(group.get("lr") == 0 for group in optimizer.param_groups)
        if is_idle or hasattr(optimizer, "regroup") or not self._trains_ours(optimizer):
            return
        self._forgive_restored()
        if not self._has_trained and not self._parameters.is_fresh:
            trained = set(self._optimizers[optimizer][0])
            for shard, sample in self._samples.items():
                if {id(shard.parameter), id(shard.master)} & trained:
                    shard.is_overwritten |= _was_copied_over(shard, sample)
        was_fresh = self._parameters.is_fresh
        self._parameters.begin_training()
        if was_fresh:
            self._watch()
            self._samples = {}
        self._has_trained, self._expects_load = True, False
        self._own = {shard: own for shard, own in self._own.items() if shard.is_overwritten}

    def _shards_of(self, module: Module) -> dict[str, Shard]:
        members = module._parameters.items()
        return {key: self._by_id[id(each)] for key, each in members if id(each) in self._by_id}

    def _remember(self, shard: Shard) -> None:
        if not self._parameters.is_fresh and not shard.is_overwritten:
            self._own.setdefault(shard, set()).add(_tensors.digest(shard.name, shard.held()))

    def before_save(self, module: Module, _: str, keep_vars: bool) -> None:
        # A Publisher lists the parameters themselves at every step, and must not pay for a hash.
        for shard in () if keep_vars else self._shards_of(module).values():
            self._remember(shard)

    def before_load(self, module: Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        loading = self._loading[id(module)] = self._shards_of(module)
        for key, shard in loading.items():
            # A distributed checkpoint has been read into the model's own memory by now.
            given = state.get(prefix + key)
            is_in_place = isinstance(given, torch.Tensor) and (
                _tensors.memory_of(given) == _tensors.memory_of(shard.parameter)
            )
            if not (is_in_place and shard in self._own):
                self._remember(shard)

    def after_load(self, module: Module, _: object) -> None:
        for key, shard in self._loading.pop(id(module), {}).items():
            parameter: Any = module._parameters[key]  # a new one, with assign=True
            self._by_id.pop(id(shard.parameter), None)
            self._by_id[id(parameter)] = shard
            if self._parameters.is_fresh:
                self._parameters.restart(shard, parameter)
                continue
            shard.parameter = parameter
            shard.is_overwritten = (
                not (self._expects_load or self._is_own(shard)) and shard.has_moved()
            )
