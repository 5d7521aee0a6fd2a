"""What a round is to do, and the checks that a site makes before it, among its own ranks."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Literal

import torch

from pulseloco._native.errors import ArgumentError, MismatchError
from pulseloco.torch import _tensors
from pulseloco.torch._outer.groups import Rates
from pulseloco.torch._outer.parameters import Parameters, is_trainable
from pulseloco.torch._outer.schedule import Position, Schedule
from pulseloco.torch._outer.shard import Shard

Call = Literal["step", "overlapped step", "finish", "run"]


@dataclasses.dataclass
class Plan:
    call: Call
    start: Position
    result: Position
    rates: list[Rates]  # of each group
    # The parameters that take part, by their common names: those that are trainable or have moved.
    names: set[str]
    idle: dict[str, int]  # digests of the others, which must be equal at all sites
    buffers: _tensors.Tensors  # those to average
    weight: float | None  # the whole site's
    has_inherited: bool  # a departed site's work, which no weight may scale
    has_work: bool  # anything that no round has seen; known only for `finish`


def _check_replicas(samples: dict[int, dict[str, tuple[list[int], torch.Tensor]]]) -> None:
    """Replicas may differ by a rounding here and there, as kernels with atomics leave them."""
    for rank, own in samples.items():
        for name, (peers, sample) in own.items():
            for peer in {peers[0], peers[-1]} - {rank}:
                other = samples[peer].get(name, (peers, torch.zeros(0)))[1]
                if _tensors.mostly_differ(sample, other) or not torch.allclose(
                    sample, other, 0, 1e-5 * float(sample.nan_to_num(0, 0, 0).norm()), True
                ):
                    raise MismatchError(
                        f"ranks {rank} and {peer} are in one site, and do not hold the same "
                        f"{name}. Replicas must be kept equal, as by DDP. For a pipeline, or for "
                        'shards that are not DTensors, pass mesh["site"].get_group()'
                    )


def frozen_digests(parameters: Parameters) -> dict[str, int]:
    frozen = parameters.frozen.items()
    return {parameters.common_names[name]: _tensors.digest(name, each) for name, each in frozen}


def make_plan(
    parameters: Parameters,
    schedule: Schedule,
    check: Callable[[], list[Rates]],
    call: Call,
    *,
    weight: float | None,
    averages_buffers: bool,
) -> Plan:
    """Collective over the site. `check` catches up with the model, and returns the rates."""
    site, start = parameters.site, schedule.position
    with site.failing_together():
        rates = check()
        weight = None if weight is None else float(weight)
        shards: Collection[Shard] = parameters.shards.values()
        result = Position(start.steps + 1)
        if call == "overlapped step":
            shards, result = schedule.next_fragment(shards)
        names = {each.name for each in shards if is_trainable(each.parameter) or each.has_moved()}
        # Once in each outer step is enough for what no round writes.
        is_last = not result.fragment and call != "run"
        idle = frozen_digests(parameters) if is_last else {}
        buffers = parameters.float_buffers() if averages_buffers and is_last else {}
        has_inherited = any(each.has_inherited for each in shards)
        has_work = call == "finish" and (
            schedule.clock > 0 or has_inherited or parameters.may_have_trained()
        )
        samples = {
            each.name: (each.peers, _tensors.sample(each.held()).cpu())
            for each in shards
            if len(each.peers) > 1
        }
    all_names, weights, work, all_samples = zip(
        *site.gather((names, weight, has_work, samples)), strict=True
    )
    _check_replicas(dict(zip(site.ranks, all_samples, strict=True)))
    names = set().union(*all_names)
    if call != "run":
        idle |= {x.name: _tensors.digest(x.name, x.theta) for x in shards if x.name not in names}
    if None in weights and any(each is not None for each in weights):
        raise ArgumentError(f"the weights of this site's ranks are {weights}; give one on each")
    total = None if None in weights else sum(weights)
    return Plan(call, start, result, rates, names, idle, buffers, total, has_inherited, any(work))
