"""Moves a collective exchange to a new group, and its sites to the state of the one furthest on."""

from collections.abc import Callable

import torch

from pulseloco import sync
from pulseloco._rounds.communicator import Communicator
from pulseloco._rounds.update import Updater
from pulseloco.torch import _tensors
from pulseloco.torch._checkpoint.claims import Claims
from pulseloco.torch._exchange import messages
from pulseloco.torch._exchange.collective import Collective
from pulseloco.torch._exchange.messages import Message
from pulseloco.torch._outer.offer import Offer, undo_scale
from pulseloco.torch._outer.parameters import Parameters
from pulseloco.torch._outer.plan import frozen_digests
from pulseloco.torch._outer.shard import writing


def _count_as_taken(
    offer: Offer, parameters: Parameters, updater: Updater, old_theta: _tensors.Tensors
) -> None:
    """θ is now that of sites which took the offer. Keep only the progress that it lacked."""
    groups = parameters.by_group(set(offer.names), len(offer.rates))
    for shards, rates, update in zip(groups, offer.rates, offer.updates, strict=False):
        with writing(shards, stream=False) as new:
            parts = [each._replace(theta=old_theta[each.name]) for each in new]
            if offer.dry_run_scale is not None:
                if offer.dry_run_scale != 1:
                    updater.rebase(parts, scale=offer.dry_run_scale)
                updater.select(parts, rates[2:], offer.site, dry_run=False)
            updater.rebase(parts, onto=[each.theta for each in new], taken=[update])
            undo_scale(updater, new, offer.dry_run_scale or 1)


def _can_be_copied(tensor: torch.Tensor) -> bool:
    """A quantised weight has scales elsewhere, so its bytes alone must not be replaced."""
    held = _tensors.local(tensor)
    is_plain = type(held) is torch.Tensor and held.layout == torch.strided
    return is_plain and held.is_floating_point() and held.element_size() > 1


def _agree(comm: Communicator, own: Message) -> tuple[int, Message, set[str]]:
    """Return the rank that is furthest on, its message, and the frozen weights that differ."""
    found = messages.read("regroup", comm.allgather(messages.encode(own)), None)
    ahead = max(found, key=lambda each: (each["position"], each["has trained"]))
    # A newcomer has no state for a parameter that the others trained before they froze it.
    trained = ahead["tensors"].keys() - ahead["frozen"].keys()
    for each in found:
        each["tensors"] |= {x: ahead["tensors"][x] for x in trained & each["frozen"].keys()}
    messages.require_same_tensors([each["tensors"] for each in found])
    counts = [{"number of param_groups": len(each["rates"])} for each in found]
    messages.require_equal(counts, "ranks differ in their {key}: {values}")
    copyable = set.intersection(*(set(each["copyable"]) for each in found)) - trained
    others = ahead["frozen"].keys() - copyable
    messages.require_same_values([each["frozen"] for each in found], others)
    level = [Claims(**each["claims"]) for each in found if each["position"] == ahead["position"]]
    Claims.require_all(level, may_be_lost=True)
    differ = {x for x in copyable if len({each["frozen"][x] for each in found}) > 1}
    return found.index(ahead), ahead, differ


def regroup(
    exchange: Collective, group: object, own: Message, include: Callable[[set[str]], None]
) -> Message:
    """Collective. `own` has the "position" and "rates". Returns that of the rank furthest on.

    No state is written before θ's broadcast, and no other site is waited for after it.
    """
    peers, ledger, parameters = exchange.peers, exchange.peers.ledger, exchange.peers.parameters
    comm = peers.connect(group)
    try:
        with comm._failing_together():
            frozen = {parameters.common_names[n]: x for n, x in parameters.frozen.items()}
            own = own | {
                "kind": "regroup",
                "tensors": messages.describe_tensors(parameters),
                "frozen": frozen_digests(parameters),
                "copyable": [name for name, each in frozen.items() if _can_be_copied(each)],
                "has trained": not parameters.is_fresh,
                "committed": ledger.committed,
                "claims": vars(peers.claims),
            }
        root, ahead, differ = _agree(comm, own)
        is_behind = ahead["position"] > own["position"]
        taken = ledger.in_doubt.get(ahead["committed"]) if is_behind else None
        with comm._failing_together():
            names = parameters.common_names.items()
            include({name for name, common in names if common not in ahead["frozen"]})
            shards = parameters.shards.values()
            in_round = set(taken.names if taken else ())
            old_theta = {x.name: x.theta.clone() for x in shards if x.name in in_round}
            buffers = parameters.float_buffers() if own["averages buffers"] else {}
            copies = {
                f"buffer.{name}": each.to(_tensors.HOST, copy=True)
                for name, each in buffers.items()
            }
        shared = {
            f"{x}.{each.name}": getattr(each, x) for x in ("theta", "momentum") for each in shards
        }
        if differ:  # apart from θ, since a rank that had other frozen weights is not behind
            sync.broadcast(comm, {x: _tensors.local(frozen[x]) for x in sorted(differ)}, root=root)
        if ahead["averages buffers"]:
            sync.broadcast(comm, copies, root=root)
        is_stale = sync.broadcast(comm, shared, root=root).anchors > 0 and comm.rank != root
    except BaseException:
        comm.close()
        raise
    if taken is not None:
        _count_as_taken(taken, parameters, peers.updater, old_theta)
    elif is_stale:
        for each in shards:
            each.forget_progress()
    if is_stale:
        _tensors.write_back(buffers.values(), copies.values())
    ledger.settle(ahead["committed"])
    peers.replace([comm])
    peers.group = group
    peers.claims.reset()
    return ahead
