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
    return master.shape == parameter.shape and torch.equal(master.to(parameter), parameter)


class Masters:
    """Looks masters up anew each time, since loading an optimizer's state replaces its tensors."""

    def __init__(self, source: Source) -> None:
        is_list = not (
            source is None or isinstance(source, Mapping) or hasattr(source, "param_groups")
        )
        self._source: Any = list(source) if is_list else source  # type: ignore[arg-type]
        self._matched: Tensors = {}  # by value, which works only while they round to the model's

    def _listed(self) -> list[torch.Tensor]:
        if isinstance(self._source, list):
            return self._source
        groups = getattr(self._source, "param_groups", [])
        return [each for group in groups for each in group["params"]]

    def _kept_for(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """Return the master that Megatron hangs on a parameter, or one in the optimizer's state."""
        state = getattr(self._source, "state", {}).get(parameter, {})
        kept = [value for key, value in state.items() if "master" in key]
        kept.append(getattr(parameter, "main_param", None))
        return next((each for each in kept if getattr(each, "dtype", None) == torch.float32), None)

    def may_come_later(self, parameter: torch.Tensor) -> bool:
        """Whether the optimizer may yet make a master at its first step, as PyTorch's never do."""
        is_builtin = type(self._source).__module__.startswith("torch.optim")
        return not is_builtin and any(each is parameter for each in self._listed())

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
        free = {
            id(each): each
            for each in self._listed()
            if each.dtype == torch.float32 and id(each) not in taken
        }
        found = {}
        for name, parameter in wanted.items():
            master = self._matched.get(name, self._kept_for(parameter))
            if master is None:
                master = next((each for each in free.values() if _rounds_to(each, parameter)), None)
                if master is not None:
                    self._matched[name] = free.pop(id(master))
            if master is not None:
                found[name] = master
        return found
