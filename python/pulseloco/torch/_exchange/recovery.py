"""Moves a collective exchange to a new group, and its sites to the state of the one furthest on."""

from collections.abc import Callable

from pulseloco import sync
from pulseloco._rounds.communicator import Communicator
from pulseloco._rounds.update import Updater
from pulseloco.torch import _tensors
from pulseloco.torch._exchange import messages
from pulseloco.torch._exchange.collective import Collective
from pulseloco.torch._exchange.messages import Message
from pulseloco.torch._outer.offer import Offer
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


def _agree(comm: Communicator, own: Message) -> tuple[int, Message]:
    """Return the rank that is furthest on, and its message."""
    found = messages.read("regroup", comm.allgather(messages.encode(own)), None)
    ahead = max(found, key=lambda each: each["position"])
    # A newcomer has no state for a parameter that the others trained before they froze it.
    trained = ahead["tensors"].keys() - ahead["frozen"].keys()
    for each in found:
        each["tensors"] |= {x: ahead["tensors"][x] for x in trained & each["frozen"].keys()}
    messages.require_same_tensors([each["tensors"] for each in found])
    counts = [{"number of param_groups": len(each["rates"])} for each in found]
    messages.require_equal(counts, "ranks differ in their {key}: {values}")
    messages.require_same_values([each["frozen"] for each in found], trained)
    return found.index(ahead), ahead


def regroup(
    exchange: Collective, group: object, own: Message, include: Callable[[set[str]], None]
) -> Message:
    """Collective. `own` has the "position" and "rates". Returns that of the rank furthest on.

    Nothing is written before the broadcast, and no other site is waited for after it.
    """
    exchange.abandon()
    sites, ledger, parameters = exchange.sites, exchange.sites.ledger, exchange.sites.parameters
    comm = sites.connect(group)
    try:
        with comm._failing_together():
            tensors, frozen = messages.describe_tensors(parameters), frozen_digests(parameters)
        own = own | {"tensors": tensors, "frozen": frozen, "committed": ledger.committed}
        root, ahead = _agree(comm, own | {"kind": "regroup"})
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
        if ahead["averages buffers"]:
            sync.broadcast(comm, copies, root=root)
        is_stale = sync.broadcast(comm, shared, root=root).anchors > 0 and comm.rank != root
    except BaseException:
        comm.close()
        raise
    if taken is not None:
        _count_as_taken(taken, parameters, sites.updater, old_theta)
    elif is_stale:
        for each in shards:
            each.forget_progress()
    if is_stale:
        _tensors.write_back(buffers.values(), copies.values())
    ledger.settle(ahead["committed"])
    sites.replace([comm])
    sites.group = group
    sites.claims.reset()
    return ahead
