"""An OuterOptimizer's `param_groups`: which parameters step with which settings."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch

from pulseloco._names import unwrapped
from pulseloco._native.errors import ArgumentError
from pulseloco._rounds.settings import FIXED, RULE, Settings, make_config
from pulseloco.torch._outer.parameters import Parameters

Group = dict[str, Any]
# Keys that users may set in vain. Any other key may be a scheduler's own.
NO_EFFECT = (*FIXED, "mu", "betas", "dampening", "nesterov", "weight_decay", "every", "overlap")


class Rates(NamedTuple):
    """The settings of one group of parameters. The last three are its rule."""

    lr: float
    momentum: float
    mantissa_bits: int
    gate_scale: float
    dither: float

    @property
    def rule(self) -> Settings:
        return cast(Settings, dict(zip(RULE, self[2:], strict=True)))


def rates_of(group: Group, default_rule: Mapping[str, Any]) -> Rates:
    for key in filter(group.__contains__, NO_EFFECT):
        raise ArgumentError(
            f"{key} has no effect in param_groups, which take lr, momentum, {', '.join(RULE)}"
        )
    rule = (group.get(name, default_rule[name]) for name in RULE)
    rates = Rates(float(group["lr"]), float(group["momentum"]), *rule)
    make_config(rates.rule)
    return rates


def settings_of(group: Group) -> Group:
    """Return what a state_dict keeps of a group, with whatever a scheduler has added to it."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def members_of(given: Group, parameters: Parameters) -> list[str]:
    """Check the argument of `add_param_group`, and return the names of its parameters."""
    allowed = ("params", "name", "lr", "momentum", *RULE)
    if "params" not in given or not given.keys() <= set(allowed):
        raise ArgumentError(
            f"a group has params, and may have {', '.join(allowed[1:])}; this one has "
            f"{', '.join(given)}"
        )
    make_config(cast(Settings, {name: given[name] for name in RULE if name in given}))
    by_id = {id(each.master): name for name, each in parameters.shards.items()}
    by_id |= {id(each.parameter): name for name, each in parameters.shards.items()}
    by_id |= {id(each): name for name, each in parameters.frozen.items()}
    names = []
    members = given["params"]
    for member in [members] if isinstance(members, torch.Tensor | str) else members:
        member = member[1] if isinstance(member, tuple) else member
        if isinstance(member, str):
            name = parameters.ties.get(member) or parameters.ties.get(unwrapped(member), member)
        elif id(member) in by_id or member.requires_grad:
            name = by_id.get(id(member), f"a tensor of shape {tuple(member.shape)}")
        else:
            continue
        if name not in parameters.common_names:
            raise ArgumentError(f"{name} is not one of the parameters that the optimizer trains")
        if parameters.group_of(name):
            raise ArgumentError(f"{name} is in another group already")
        names.append(name)
    return names


def list_members(groups: list[Group], parameters: Parameters) -> None:
    for index, group in enumerate(groups):
        members = {name: each for name, each in parameters.shards.items() if each.group == index}
        group.update(param_names=list(members), params=[x.parameter for x in members.values()])
