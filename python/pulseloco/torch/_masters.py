"""Finds the FP32 master weights of a model whose own parameters are BF16 or FP16."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pulseloco._errors import ArgumentError
from pulseloco.torch import _state
from pulseloco.torch._state import Tensors, local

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


def _take_match(
    name: str, parameter: torch.Tensor, free: list[dict[int, torch.Tensor]]
) -> torch.Tensor | None:
    """Take the first tensor that rounds to the parameter from one of the optimizer's groups."""
    firsts = [
        (group, next((key for key, each in group.items() if _rounds_to(each, parameter)), None))
        for group in free
    ]
    matches = [group.pop(key) for group, key in firsts if key is not None]
    if len(matches) > 1:
        raise ArgumentError(
            f"several of the optimizer's groups have a tensor with the values of {name}, so its "
            "master cannot be told. Pass masters= a dict from the parameters' names to the masters"
        )
    return matches[0] if matches else None


class Masters:
    """Looks masters up anew each time, since loading an optimizer's state replaces its tensors."""

    def __init__(self, source: Source) -> None:
        is_list = not (
            source is None or isinstance(source, Mapping) or hasattr(source, "param_groups")
        )
        self._source: Any = list(source) if is_list else source  # type: ignore[arg-type]
        self._matched: Tensors = {}  # by value, which works only while they round to the model's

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
            given = _state.renamed(self._source, {name: name for name in parameters})
            found = {name: given[name] for name in wanted if name in given}
        elif self._source is not None and wanted:
            found = self._search(wanted, parameters)
        else:
            found = {}
        for name, master in found.items():
            _state.require_float32(f"the master of {name}", master)
            if local(master).shape != local(wanted[name]).shape:
                raise ArgumentError(f"{name} and its master differ in shape")
        return found

    def _search(self, wanted: Tensors, parameters: Tensors) -> Tensors:
        taken = {id(each) for each in (*parameters.values(), *self._matched.values())}
        free = [
            {
                id(each): each
                for each in group
                if each.dtype == torch.float32 and id(each) not in taken
            }
            for group in self._groups()
        ]
        found = {}
        for name, parameter in wanted.items():
            master = self._matched.get(name, self._kept_for(parameter))
            if master is None and (master := _take_match(name, parameter, free)) is not None:
                self._matched[name] = master
            if master is not None:
                found[name] = master
        return found
