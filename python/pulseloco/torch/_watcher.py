"""Watches what happens to the weights between outer steps, and reports mistakes in a loop."""

import contextlib
import functools
import hashlib
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pulseloco._errors import MismatchError, PulseError
from pulseloco.torch._parameters import Parameters
from pulseloco.torch._shard import Shard

SAMPLED_TENSORS = 16
SAMPLED_ELEMENTS = 128  # of each tensor
REPLACED = (
    "the model's weights were replaced, and the OuterOptimizer's θ was not, so its next step will "
    "take the change for training and amplify it. Load weights before you make the optimizer, or "
    "load its state_dict too. If it is given the module, it follows any load before training begins"
)

_watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


def _sample(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    parts = [torch.zeros(0)]
    for each in tensors:
        if each.numel() and not each.is_meta:
            stride = each.numel() // SAMPLED_ELEMENTS | 1
            parts.append(each.take(torch.arange(0, each.numel(), stride, device=each.device)))
    return torch.cat([part.to(parts[-1].device, torch.float32) for part in parts]).cpu()


def _mostly_differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape != b.shape or 2 * int((a.view(torch.int32) != b.view(torch.int32)).sum()) > len(
        a
    )


def _is_unrelated(sample: torch.Tensor, earlier: torch.Tensor) -> bool:
    """Whether most weights have changed, and by more than the one factor of a weight decay."""
    if sample.shape != earlier.shape or not _mostly_differ(sample, earlier):
        return False
    sample, earlier = sample.double(), earlier.double()
    rest = sample - earlier * (sample @ earlier / (earlier @ earlier).clamp(min=1e-300))
    return bool(rest.norm() > 1e-6 * earlier.norm())


# The hooks are plain functions, so that a module which has them can be copied and pickled.


def _before_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or hasattr(optimizer, "regroup"):
        return
    # A step at a rate of 0 is not training. PyTorch takes one to make an optimizer's state.
    if any(group.get("lr") != 0 for group in optimizer.param_groups):
        for watcher in list(_watchers):
            with contextlib.suppress(PulseError):  # which the next outer step raises again
                watcher.before_inner_step(optimizer)


def _before_load(module: torch.nn.Module, *_: object) -> None:
    for watcher in list(_watchers):
        watcher.before_load(module)


def _after_load(module: torch.nn.Module, _: object) -> None:
    for watcher in list(_watchers):
        with contextlib.suppress(PulseError):
            watcher.after_load(module)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_optimizer_step)


class Watcher:
    """Given a module, it keeps θ equal to the weights until training begins. Otherwise it warns."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        # A sample of the weights as the last step left them. None once an inner step has run.
        self._left_as: torch.Tensor | None = self._sample_weights()
        self._forget_loads()
        self._has_checked_replicas = False
        # Each optimizer's trainable parameters, by id, and whether any of them is ours.
        self._optimizers: weakref.WeakKeyDictionary[Any, tuple[list[int], bool]] = (
            weakref.WeakKeyDictionary()
        )
        self._owners: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # of parameters
        self._watch_modules()
        _watchers.add(self)
        _watch_optimizers()
        if any(
            name.endswith(".running_var") or name == "running_var" for name in parameters.shards
        ):
            warnings.warn(
                "running_var is a buffer, and outer momentum can make it negative. Pass the module "
                "with average_buffers=True, and not its state_dict",
                stacklevel=3,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (self._parameters,)

    def _watch_modules(self) -> None:
        root = self._parameters.module
        for module in root.modules() if root is not None else ():
            if module._parameters:
                self._owners.add(module)
                if _after_load not in module._load_state_dict_post_hooks.values():
                    module.register_load_state_dict_pre_hook(_before_load)
                    module.register_load_state_dict_post_hook(_after_load)

    def _sampled(self) -> list[Shard]:
        shards = self._parameters.shards.values()
        return sorted(shards, key=lambda each: -each.parameter.numel())[:SAMPLED_TENSORS]

    def _sample_weights(self) -> torch.Tensor:
        return _sample(each.weights for each in self._sampled())

    def note_written(self) -> None:
        self._left_as = self._sample_weights()

    def note_synchronised(self) -> None:
        self.note_written()
        self._forget_loads()

    def _forget_loads(self) -> None:
        self._before_loads: torch.Tensor | None = None  # a sample of the weights
        self._loads_have_changed_weights = False
        self._state_was_loaded = False

    def _end_loads(self) -> bool:
        """Return whether loads have replaced the model's weights, but not the optimizer's state."""
        were_replaced = self._loads_have_changed_weights and not self._state_was_loaded
        self._forget_loads()
        return were_replaced

    def note_state_loaded(self) -> None:
        self._left_as, self._state_was_loaded = None, True

    def _trains_ours(self, optimizer: torch.optim.Optimizer) -> bool:
        """Also catches up with the module, if the optimizer's parameters have changed."""
        groups = optimizer.param_groups
        ids = [id(each) for group in groups for each in group["params"] if each.requires_grad]
        known = self._optimizers.get(optimizer)
        if known is None or known[0] != ids:
            module, shards = self._parameters.module, self._parameters.shards.values()
            ours = {id(tensor) for each in shards for tensor in (each.parameter, each.master)}
            ours.update(map(id, module.parameters() if module is not None else ()))
            known = self._optimizers[optimizer] = ids, not ours.isdisjoint(ids)
            if known[1] and module is not None:
                self._parameters.refresh()
                self._watch_modules()
        return known[1]

    def before_inner_step(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = self._parameters
        if (parameters.module is None and self._left_as is None) or not self._trains_ours(
            optimizer
        ):
            return
        left_as, self._left_as = self._left_as, None
        if parameters.is_fresh and parameters.module is not None:
            parameters.refresh(restart=True)
        elif self._end_loads() or (
            left_as is not None and _is_unrelated(self._sample_weights(), left_as)
        ):
            warnings.warn(REPLACED, stacklevel=4)
        parameters.is_fresh = False

    def before_load(self, module: torch.nn.Module) -> None:
        if module in self._owners and not self._parameters.is_fresh and self._before_loads is None:
            self._before_loads = self._sample_weights()

    def after_load(self, module: torch.nn.Module) -> None:
        parameters = self._parameters
        if module not in self._owners:
            return
        if not parameters.is_fresh:
            # Weights may be swapped in for an evaluation, and out again. With assign=True the
            # sample is of the old tensors, so any load counts.
            before = self._before_loads
            is_same = before is not None and torch.equal(self._sample_weights(), before)
            self._loads_have_changed_weights = self._has_new_parameters(module) or not is_same
            return
        loaded = list(module.parameters(recurse=False))
        if self._has_new_parameters(module):
            parameters.refresh()
        for shard in parameters.shards.values():
            if any(shard.parameter is each for each in loaded):
                shard.restart_from_weights()

    def _has_new_parameters(self, module: torch.nn.Module) -> bool:
        """Whether it has trainable parameters that no Shard has, as after assign=True."""
        ours = {id(each.parameter) for each in self._parameters.shards.values()}
        own = module.parameters(recurse=False)
        return any(each.requires_grad and id(each) not in ours for each in own)

    def warn_of_replaced_weights(self) -> None:
        """Call it at the start of a step."""
        was_replaced = self._end_loads()
        if self._parameters.is_fresh:
            # No optimizer was seen, so judge by the weights: training keeps much of what θ was.
            theta = _sample(each.theta for each in self._sampled()).double()
            theta, weights = theta - theta.mean(), self._sample_weights().double()
            was_replaced = len(theta) >= 64 and bool(theta @ weights < theta @ theta / 4)
        if was_replaced:
            warnings.warn(REPLACED, stacklevel=2)

    def digest_of_progress(self) -> int:
        """A hash of the local weights for sites to compare, or 0 if they have not left θ."""
        weights = self._sample_weights()
        if torch.equal(weights, _sample(each.theta for each in self._sampled())):
            return 0
        digest = hashlib.blake2b(weights.numpy().tobytes(), digest_size=8).digest()
        return int.from_bytes(digest, "little")

    def check_replicas(self) -> None:
        """Collective over the site, once. Ranks that share work must hold the same weights."""
        site = self._parameters.site
        if self._has_checked_replicas or len(site.ranks) == 1:
            return
        shards, names = self._parameters.shards, self._parameters.common_names
        own = {
            names[name]: (each.replicas, _sample([each.held()]))
            for name, each in shards.items()
            if len(each.replicas) > 1
        }
        samples = dict(zip(site.ranks, site.gather(own), strict=True))
        for rank, theirs in samples.items():
            for name, (replicas, sample) in theirs.items():
                for peer in replicas:
                    if name not in samples[peer] or _mostly_differ(sample, samples[peer][name][1]):
                        raise MismatchError(
                            f"ranks {rank} and {peer} are in one site, and do not hold the same "
                            f"{name}. Replicas must be kept equal, as by DDP. For a pipeline, or "
                            'for shards that are not DTensors, pass mesh["site"].get_group()'
                        )
        self._has_checked_replicas = True


def warn_if_identical(digests: list[int]) -> None:
    if len(digests) > 1 and digests[0] != 0 and len(set(digests)) == 1:
        warnings.warn(
            "all ranks of the OuterOptimizer's group have the same local weights. Either DDP or "
            "FSDP spans the sites, so that every inner step is a dense all-reduce on the slow "
            "link, or the sites train on the same data. Keep DDP within a site; with Hugging "
            "Face's Trainer, use pulseloco.transformers.DiLoCoMixin",
            stacklevel=2,
        )
