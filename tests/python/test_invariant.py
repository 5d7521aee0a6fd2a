"""Random sequences of all that can happen to sites. Nothing is lost, and nothing counts twice.

All that a site has done, and that no round has taken, is (θ - w) + residual. With a rate of 1 and
no momentum, θ moves by the mean of what rounds take. So after every event,

    sites * (θ's start - θ) + the sum over sites of (θ - w) + residual

is all the training that there has been. Every number is a small multiple of 2⁻¹⁵, which makes this
exact in FP32, and leaves no tolerance for an error to hide in.
"""

import contextlib
import functools
import io
import random

import pulseloco
import pytest
import torch
import torch.distributed as dist
from pulseloco.torch import OuterOptimizer
from pulseloco.torch._exchange.rounds import Blocking, Overlapped
from ranks import make_group, run, same

SITES = 2
SHAPES = {"a": (9, 11), "b": (70,), "c": (), "d": (3, 3)}
EVENTS = ["train"] * 8 + ["step", "freeze", "resume", "regroup", "spoil", "lose the end", "close"]


def multiples(seed, shape, unit):
    return unit * torch.randint(-99, 99, shape, generator=torch.Generator().manual_seed(seed))


class Site:
    def __init__(self, rank, folder, seed):
        self.rank, self.folder, self.seed = rank, folder, seed
        self.random = random.Random(seed)  # the same at all sites
        self.options = {"every": 4, "overlap": self.random.choice([0, 1, 2, 4]), "timeout": 30}
        self.options["dither"] = self.random.choice([0, 1, 4])
        self.options["lean"] = seed % 3 == 2
        self.group, self.groups = None, 0
        self.start()
        self.first = {name: each.double() for name, each in self.model.state_dict().items()}
        self.work = {name: torch.zeros_like(each) for name, each in self.first.items()}

    def start(self, frozen=()):
        weights = {name: 0.5 + multiples(0, shape, 2**-10) for name, shape in SHAPES.items()}
        self.model = torch.nn.ParameterDict(weights)
        for name in frozen:
            self.model[name].requires_grad_(False)
        self.outer = OuterOptimizer(self.model, 1, 0, self.group, **self.options)
        if self.seed % 2 and "b" not in frozen:
            self.outer.add_param_group({"params": ["b"], "dither": 0})

    def nudge(self):
        for name, each in self.model.items():
            seed = self.random.getrandbits(30) + self.rank
            if each.requires_grad:
                each.data -= (change := multiples(seed, each.shape, 2**-14))
                self.work[name] += change

    def train(self):
        self.nudge()
        self.outer.after_inner_step()

    def step(self):
        self.outer.step()

    def close(self):
        self.step()
        self.outer.close()

    def freeze(self):
        """At one site or at both, once a step has made the sites agree on what may be trained."""
        if not self.outer.steps:
            self.step()
        parameter, sites = self.model[self.random.choice("acd")], self.random.choice([[0], [0, 1]])
        if self.rank in sites:
            parameter.requires_grad_(not parameter.requires_grad)

    def resume(self):
        torch.save(self.outer.state_dict(), file := io.BytesIO())
        dist.barrier()
        self.outer.close()
        self.options["overlap"] = self.random.choice([self.options["overlap"]] * 3 + [0, 2])
        self.start([name for name, each in self.model.items() if not each.requires_grad])
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        self.outer.load_state_dict(state)
        if state["schedule"] == self.outer.state_dict()["schedule"]:
            assert self.outer.state_dict()["rounds"] == state["rounds"]

    def regroup(self):
        self.groups += 1
        shift = self.random.randrange(SITES)  # the sites may get other numbers
        name = f"{self.seed} {self.groups}"
        self.group = make_group(self.folder, name, (self.rank + shift) % SITES, SITES)
        self.outer.regroup(self.group)

    def spoil(self):
        """A round fails everywhere, on a NaN at one site."""
        weights, site = self.model["b"].data, self.random.randrange(SITES)
        self.outer.step() if self.random.random() < 0.5 else self.regroup()
        self.nudge()
        sound = weights[5].item()
        weights[5] = torch.nan if self.rank == site else sound
        with pytest.raises(pulseloco.RangeError, match="NaN"):
            for _ in range(12):
                self.outer.after_inner_step()
        weights.nan_to_num_(sound)

    def lose_the_end(self):
        """A round succeeds at one site alone. The other may train, or restart, before it learns."""
        is_loser = self.rank == self.random.randrange(SITES)

        def lose(*_):
            raise pulseloco.TransportError("the last message was lost")

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(pulseloco.TransportError):
            for kind in (Blocking, Overlapped) if is_loser else ():
                check = kind.check
                patch.setattr(kind, "check", lambda *all, check=check: lose(check(*all)))
            exchange = self.outer._exchange
            patch.setattr(exchange, "_begin_fragment", self.once(exchange._begin_fragment))
            self.nudge()
            while not self.outer.after_inner_step():
                pass
        for event in self.random.sample([self.nudge, self.resume], self.random.randrange(3)):
            event()
        self.regroup()

    def once(self, begin):
        """Begin no round after one has been committed, since the other site would not come."""
        before = self.outer.stats
        return lambda caller: self.outer.stats is before and begin(caller)

    def check(self):
        state = self.outer.state_dict()
        (residual,) = state["residual"].values()
        own = {
            name: (
                theta,
                theta.double() - self.model[name].data + residual.get(name, 0),
                self.work[name],
            )
            for name, theta in state["theta"].items()
        }
        everyones = [None] * SITES
        dist.all_gather_object(everyones, own)
        for name, first in self.first.items():
            thetas, unsent, work = zip(*(each[name] for each in everyones), strict=True)
            assert same(*thetas)
            assert torch.equal(SITES * (first - thetas[0]) + sum(unsent), sum(work)), name


def live(seeds, rank, folder):
    for seed in seeds:
        site, history = Site(rank, folder, seed), []
        try:
            for event in site.random.choices(EVENTS, k=40):
                history.append(event)
                getattr(site, event.replace(" ", "_"))()
                site.check()
            site.outer.finish()
            if not site.options["lean"]:  # which drops what is unsent
                site.check()
            assert all(same(each, site.outer.theta[name]) for name, each in site.model.items())
        except BaseException:
            print(f"seed {seed}, {site.options}: {history}")
            raise


def test_nothing_is_lost_and_nothing_counts_twice():
    run(functools.partial(live, range(12)), SITES)
