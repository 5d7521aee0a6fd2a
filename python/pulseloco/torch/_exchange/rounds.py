"""One try at a round: C's fused outer step if it blocks, or else select, all-gather and apply."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

import torch

from pulseloco._native.errors import ArgumentError, MismatchError, PulseError, RangeError
from pulseloco._rounds.communicator import Round, Stats
from pulseloco._rounds.update import Part, Update
from pulseloco.torch import _tensors
from pulseloco.torch._exchange import messages
from pulseloco.torch._exchange.joint import JointRound, Outcome, total
from pulseloco.torch._exchange.peers import Peers, terms_of
from pulseloco.torch._outer import buffers as _buffers
from pulseloco.torch._outer import offer as _offer
from pulseloco.torch._outer.offer import Offer
from pulseloco.torch._outer.plan import Plan
from pulseloco.torch._outer.shard import Shard, parts_of, store_weights
from pulseloco.torch._transport import group as _group

Committed = Callable[[Plan, list[Shard], Stats], None]
THEIR_OWN = "weight", "is_weighted", "entries"  # what differs between offers, but for the updates


class Attempt(Outcome):
    """What both kinds share."""

    def __init__(self, peers: Peers, committed: Committed, plan: Plan | None) -> None:
        self._peers, self._committed, self._plan = peers, committed, plan
        self._ledger, self._updater = peers.ledger, peers.updater
        self._parameters = parameters = peers.parameters
        self._error: Exception | None = None  # this site's own, which it reports to the others
        self._name, self._rank = peers.name_round(), peers.comms[0].rank
        self._is_alone = peers.comms[0].size == 1
        self._parts: dict[int, list[Part]] = {}  # of each group that is in a fused round
        self._has_begun = self._has_ended = False
        self._offers: list[Offer] = []
        self._buffers: _tensors.Tensors = {}
        self._gathered: list[bytes] = []
        self._all_buffers: list[messages.Message] = []
        self._stats: list[Stats] = []
        self._scales: list[float] | None = None
        self._offer = Offer([], [])
        if plan is not None:
            self._offer = Offer(sorted(plan.names), plan.rates, plan.weight, site=self._rank)
        self._groups = parameters.by_group(set(self._offer.names), len(self._offer.rates))
        self._terms = 0 if plan is None else _tensors.hash_of(terms_of(plan, parameters))

    def _join(self, starters: Sequence[Callable[[], Round]]) -> Round:
        group = _group.resolve(self._peers.group)
        at_once = group is None or _group.has_tags(group)
        return JointRound(starters, self._parameters.site, self, at_once)

    def _begin_gather(self, index: int, own: messages.Message, updates: Sequence[Update]) -> Round:
        self._gathered = []
        data = messages.encode(own, updates)
        pending = self._peers.communicator(index)._begin_allgather(data, self._gathered)
        self._has_begun = True
        return pending

    def _begin_buffers(self, index: int) -> Round:
        with self._peers.communicator(index)._failing_together():
            buffers = self._buffers = self._parameters.float_buffers()
            own = {"shapes": _buffers.shapes(buffers), "digests": _buffers.digests(buffers)}
            update = _buffers.select(self._updater, buffers)
        return self._begin_gather(index, own | {"kind": "buffers"}, [update])

    def _collect_buffers(self, gather: Round) -> None:
        self._stats.append(gather._complete())
        self._all_buffers = messages.read("buffers", self._gathered, None)
        messages.require_same_buffers([each["shapes"] for each in self._all_buffers])

    def _conclude(self, stats: Stats) -> Stats:
        """Finish a commit, whose shards have been written."""
        assert self._plan is not None
        self._ledger.settle(self._name)
        if self._buffers:
            _buffers.apply(
                self._updater, self._buffers, self._all_buffers, self._scales, self._rank
            )
        committed = self._committed
        self._end()
        committed(self._plan, [each for group in self._groups for each in group], stats)
        return stats

    def _end(self) -> None:
        """Let go of memory, and of the optimizer, which would otherwise be in a reference cycle."""
        self._has_ended, self._parts, self._offers, self._gathered = True, {}, [], []
        self._all_buffers, self._committed = [], lambda *_: None

    def note_doubt(self) -> None:
        """Make sure that the ledger has the offer, which the other sites may have taken."""

    def fail(self, error: Exception | None) -> None:
        if self._has_ended:
            return
        if error is not None:
            self._ledger.under_way = ""
        if self._has_begun and not isinstance(error, MismatchError | RangeError | ArgumentError):
            self.note_doubt()
        elif error is not None:  # it has failed at all sites
            self._ledger.in_doubt.pop(self._name, None)
        self._end()
        if isinstance(error, MismatchError):
            self._peers.explain(error, self._plan, self._error)


class Blocking(Attempt):
    """A fused round for each group of parameters, and an all-gather for the buffers."""

    def begin(self, scales: list[float] | None) -> Round:
        assert self._plan is not None
        self._scales = scales
        self._scale = 1 if scales is None else scales[self._rank]
        starters = [functools.partial(self._begin_group, x) for x in range(len(self._groups))]
        if self._plan.buffers:
            starters.append(functools.partial(self._begin_buffers, len(starters)))
        return self._join(starters)

    def _begin_group(self, index: int) -> Round:
        comm, rates = self._peers.communicator(index), self._offer.rates[index]
        with comm._failing_together():
            parts = self._parts[index] = parts_of(self._groups[index], copy=self._scale != 1)
            if self._scale != 1:
                self._updater.rebase(parts, scale=self._scale)
        # C compares the tensors' names, so an empty tensor carries the hash of the terms.
        empty = torch.empty(0, dtype=torch.float32, device="cpu")
        residual = None if self._parameters.is_lean else empty
        terms = Part(f"({self._terms:x})", (0,), (0,), empty, empty, empty, residual)
        names, _, _, *columns = map(list, zip(*parts, terms, strict=True))
        comm._settings = rates.rule
        pending = comm.begin_outer_step(*columns, lr=rates.lr, mu=rates.momentum, names=names)
        self._has_begun = True
        return pending

    def check(self, rounds: list[Round]) -> None:
        if len(rounds) > len(self._groups):
            self._collect_buffers(rounds.pop())

    def commit(self, rounds: list[Round]) -> Stats:
        stats = total([*(each._write() for each in rounds), *self._stats])
        for index, shards in enumerate(self._groups):
            parts = self._parts.pop(index)
            _offer.undo_scale(self._updater, parts, self._scale)
            store_weights(shards, parts)
        return self._conclude(stats)

    def note_doubt(self) -> None:
        """A fused round keeps no update, so a dry run makes it again before training goes on."""
        if self._has_ended or self._is_alone or self._name in self._ledger.in_doubt:
            return
        with contextlib.suppress(KeyError, PulseError):  # then the round has failed everywhere
            updates = [
                self._updater.select(self._parts[index], rates[2:], self._rank, dry_run=True).update
                for index, rates in enumerate(self._offer.rates)
            ]
            offer = dataclasses.replace(self._offer, updates=updates, dry_run_scale=self._scale)
            self._ledger.in_doubt[self._name] = offer


class Overlapped(Attempt):
    """Training goes on between `begin` and the commit."""

    def begin(self, scales: list[float] | None, error: Exception | None) -> Round:
        """An error is raised when the round ends, so that no site waits for another here.

        Given `scales`, this site's progress is weighted now. Otherwise whole updates are, by apply.
        """
        self._error, ledger = error, self._ledger
        earlier = ledger.in_doubt.get(ledger.under_way)
        if earlier is not None and error is None and earlier.names == self._offer.names:
            self._offer = earlier
        elif error is None:
            self._offer.is_weighted = scales is not None
            try:
                self._offer.select(self._updater, self._groups, scales[self._rank] if scales else 1)
            except Exception as failure:
                self._error = failure
            self._parameters.update_model(each for group in self._groups for each in group)
        own = {key: vars(self._offer)[key] for key in (*THEIR_OWN, "rates", "fingerprints")}
        if self._error is None:
            ledger.under_way, ledger.in_doubt[self._name] = self._name, self._offer
        else:
            ledger.under_way, own = "", messages.report(self._error)
        own |= {"kind": "offer", "terms": self._terms}
        return self._join([functools.partial(self._begin_gather, 0, own, self._offer.updates)])

    def check(self, rounds: list[Round]) -> None:
        self._stats.append(rounds.pop()._write())
        found = messages.read("offer", self._gathered, self._error)
        messages.require_same_offers(found)
        self._offers = [
            dataclasses.replace(self._offer, **{key: each[key] for key in (*THEIR_OWN, "updates")})
            for each in found
        ]
        self._scales = messages.scales_of([each.weight for each in self._offers])
        if self._plan is not None and self._plan.buffers:
            self._collect_buffers(self._begin_buffers(0))

    def commit(self, rounds: list[Round]) -> Stats:
        start, offer, sites = time.perf_counter(), self._offer, len(self._offers)
        _offer.apply(self._updater, self._groups, self._offers, self._scales, self._rank)
        elements = sum(each.theta.numel() for group in self._groups for each in group)
        stats = dataclasses.replace(
            total(self._stats),
            elements=elements,
            entries_sent=offer.entries,
            entries_union=min(sum(each.entries for each in self._offers), elements),
            dense_ring_bytes=8 * (sites - 1) * elements // sites,
            residual_norm=offer.residual_norm,
            select_seconds=offer.select_seconds,
            commit_seconds=time.perf_counter() - start,
        )
        return self._conclude(stats)
