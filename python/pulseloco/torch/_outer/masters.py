"""Finds the FP32 master weights of a model whose own parameters are BF16 or FP16."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pulseloco._native.errors import ArgumentError
from pulseloco.torch._tensors import Tensors, local, renamed, require_float32

Source = torch.optim.Optimizer | Mapping[str, torch.Tensor] | Iterable[torch.Tensor] | None


def needs_master(parameter: torch.Tensor) -> bool:
    return parameter.dtype in (torch.bfloat16, torch.float16)


def missing(name: str, parameter: torch.Tensor) -> ArgumentError:
    return ArgumentError(
        f"{name} is {parameter.dtype}, which loses small updates before pulseloco sees them. Keep "
        "float32 master weights. Either make the model float32, and run it under torch.autocast, "
        "FSDP's MixedPrecisionPolicy or Trainer's bf16=True; or train float32 copies of the "
        "parameters with the inner optimizer, and pass masters=inner_optimizer"
    )


def _rounds_to(master: torch.Tensor, parameter: torch.Tensor) -> bool:
    master, parameter = local(master), local(parameter)
    if master.shape != parameter.shape:
        return False
    corner = (slice(4),) * master.dim()  # which rules out most tensors cheaply
    return all(torch.equal(master[part].to(parameter), parameter[part]) for part in (corner, ...))


def _ambiguous(name: str) -> ArgumentError:
    return ArgumentError(
        f"several float32 tensors had the values of {name}, and which is its master cannot be "
        "told. Pass masters= a dict from the parameters' names to the masters"
    )


class Masters:
    """Looks masters up anew each time, since loading an optimizer's state replaces its tensors."""

    def __init__(self, source: Source) -> None:
        is_list = not (
            source is None or isinstance(source, Mapping) or hasattr(source, "param_groups")
        )
        self._source: Any = list(source) if is_list else source  # type: ignore[arg-type]
        self._matched: Tensors = {}  # by value, which works only while they round to the model's
        self._by_order: set[str] = set()  # the names whose masters had equal values

    def _groups(self) -> list[list[torch.Tensor]]:
        if isinstance(self._source, list):
            return [self._source]
        return [group["params"] for group in getattr(self._source, "param_groups", [])]

    def _kept_for(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """Return the master that Megatron hangs on a parameter, or one in the optimizer's state."""
        state = getattr(self._source, "state", {}).get(parameter, {})
        kept = [value for key, value in state.items() if "master" in key]
        kept.append(getattr(parameter, "main_param", None))
        return next((each for each in kept if getattr(each, "dtype", None) == torch.float32), None)

    def may_come_later(self, parameter: torch.Tensor) -> bool:
        """Whether the optimizer may yet make a master at its first step, as PyTorch's never do."""
        is_builtin = type(self._source).__module__.startswith("torch.optim")
        return not is_builtin and any(
            each is parameter for group in self._groups() for each in group
        )

    def find(self, parameters: Tensors) -> Tensors:
        """Return the masters that exist. Copies with equal values are paired in order."""
        wanted = {name: each for name, each in parameters.items() if needs_master(each)}
        if isinstance(self._source, Mapping):
            given = renamed(self._source, {name: name for name in parameters})
            found = {name: given[name] for name in wanted if name in given}
        elif self._source is not None and wanted:
            found = self._search(wanted, parameters)
        else:
            found = {}
        for name, master in found.items():
            require_float32(f"the master of {name}", master)
            if local(master).shape != local(wanted[name]).shape:
                raise ArgumentError(f"{name} and its master differ in shape")
        return found

    def verify(self, name: str, parameter: torch.Tensor, master: torch.Tensor) -> None:
        """A master that was paired by its order must be the one that training copies from."""
        if name in self._by_order and not _rounds_to(master, parameter):
            raise _ambiguous(name)

    def _search(self, wanted: Tensors, parameters: Tensors) -> Tensors:
        found = {
            name: self._matched.get(name, self._kept_for(each)) for name, each in wanted.items()
        }
        taken = {id(each) for each in (*parameters.values(), *self._matched.values())}
        free = {
            (group, place): each
            for group, members in enumerate(self._groups())
            for place, each in enumerate(members)
            if each.dtype == torch.float32 and id(each) not in taken
        }
        places, by_order = {}, set()
        twins: set[tuple[int, int]] = set()  # the places of tensors whose values are not unique
        by_shape = collections.defaultdict(list)
        for key, each in free.items() if any(each is None for each in found.values()) else ():
            by_shape[local(each).shape].append(key)
        for name, parameter in wanted.items():
            candidates = by_shape[local(parameter).shape] if found[name] is None else []
            if keys := [key for key in candidates if _rounds_to(free[key], parameter)]:
                if keys[0][0] != keys[-1][0]:
                    raise _ambiguous(name)
                if len(keys) > 1 or keys[0] in twins:
                    twins.update(keys)
                    by_order.add(name)
                candidates.remove(keys[0])
                places[name], found[name] = keys[0], free[keys[0]]
        # That is sound only if each group is in the model's order.
        if by_order and sorted(places.values(), key=lambda key: key[0]) != sorted(places.values()):
            raise _ambiguous(min(by_order))
        self._by_order |= by_order
        self._matched |= {name: free[key] for name, key in places.items()}
        return {name: each for name, each in found.items() if each is not None}
