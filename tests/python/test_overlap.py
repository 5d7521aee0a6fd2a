"""Rounds that run in the background, a fragment of the model at a time."""

import copy
import functools
import os
import signal

import pulseloco
import pytest
import torch
import torch.distributed as dist
from pulseloco.torch import OuterOptimizer
from ranks import ModelDefinition, make_group, make_model, meet, noise, nudge, run, same
from torch.distributed.device_mesh import init_device_mesh


class OverlapDefinition(ModelDefinition):
    """Keeps every site's weights, and a copy of each fragment's as they were when it was sent."""

    def __init__(self, model, sites, every, overlap, fragments):
        super().__init__(model)
        self.every, self.overlap, self.fragments = every, overlap, fragments
        self.sites = [copy.deepcopy(model) for _ in range(sites)]
        self.sent = {}

    def train(self, step):
        for site, model in enumerate(self.sites):
            nudge(model, 10 * step + site)
        count = len(self.fragments)
        for action, delay in ((self.receive, self.overlap), (self.send, 0)):
            for index, names in enumerate(self.fragments):
                since = step - delay - (index + 1) * self.every // count
                for name in names if since >= 0 and since % self.every == 0 else ():
                    action(name, [model.get_parameter(name).data for model in self.sites])

    def send(self, name, weights):
        ideal = self.tensors[name]
        self.sent[name] = [each.clone() for each in weights]
        for site, each in enumerate(weights):
            s = ideal.theta - each + ideal.residuals.get(site, 0)
            each.copy_(ideal.theta - ideal.select(s, site))
        self.sent[name, "start"] = [each.clone() for each in weights]

    def receive(self, name, weights):
        self.tensors[name].step(dict(enumerate(self.sent[name])))
        for each, start in zip(weights, self.sent[name, "start"], strict=True):
            each.copy_(self.tensors[name].theta - (start - each))

    def matches_site(self, model, site):
        return all(map(same, model.parameters(), self.sites[site].parameters()))


FRAGMENTS = [["0.weight"], ["0.bias", "2.weight", "2.bias"]]


def follows_the_definition(replicas, rank, _):
    mesh = init_device_mesh("cpu", (2, replicas), mesh_dim_names=("site", "replica"))
    site, model = rank // replicas, make_model()
    ideal = OverlapDefinition(model, 2, 5, 2, FRAGMENTS)
    options = {"group": mesh["site"], "every": 5, "overlap": 2, "dither": (replicas == 1) / 256}
    for each in ideal.tensors.values():
        each.dither = options["dither"]
    outer = OuterOptimizer(model, **options)
    ended = []
    for step in range(1, 14):
        nudge(model, 10 * step + site)
        if outer.after_inner_step():
            ended.append(step)
        ideal.train(step)
        assert ideal.matches_site(model, site)
        if step in (3, 4, 10):  # with a round under way, and with none
            state = copy.deepcopy(outer.state_dict())
            dist.barrier()
            outer.close()
            model = make_model(seed=1)
            outer = OuterOptimizer(model, **options)
            outer.load_state_dict(state)
    assert ended == [4, 7, 9, 12] and outer.steps == 2
    outer.finish()
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, list(model.parameters()))
    assert all(map(same, everyones[0], everyones[-1]))


@pytest.mark.parametrize("replicas", [1, 2])
def test_progress_is_kept_and_any_inner_step_can_be_resumed(replicas):
    run(functools.partial(follows_the_definition, replicas), 2 * replicas)


def never_waits(rank, folder):
    model = make_model()
    outer = OuterOptimizer(model, every=4, overlap=3)
    outer.step()
    for step in range(1, 8):
        if rank == 1 and step == 4:  # it starts the round only once rank 0 is 2 steps further
            meet(folder, "late", rank, [0, 1])
        nudge(model, 10 * step + rank)
        assert (outer.after_inner_step() is not None) == (step == 7)
        if rank == 0 and step == 6:
            meet(folder, "late", rank, [0, 1])


def test_training_goes_on_while_another_site_is_late():
    run(never_waits, 2)


def unsent(outer, model):
    (residual,) = outer.state_dict()["residual"].values()
    return {
        name: outer.theta[name].double() - each + residual[name]
        for name, each in model.named_parameters()
    }


def fails(rank, folder):
    model = make_model()
    outer = OuterOptimizer(model, every=2, overlap=2, timeout=30)
    outer.step()
    nudge(model, rank)
    outer.after_inner_step()
    sound = model[0].bias[3].item()
    if rank == 1:
        model[0].bias.data[3] = torch.nan
    for _ in range(2):
        outer.after_inner_step()
    with pytest.raises(pulseloco.RangeError, match=r"0\.bias.*local\[3\] is NaN"):
        outer.after_inner_step()
    if rank == 1:
        model[0].bias.data[3] = sound
    ideal = ModelDefinition(make_model())
    ideal.step(range(3))
    assert outer.after_inner_step()
    for name, each in ideal.tensors.items():  # but for the rounding of a forgotten update
        assert torch.allclose(outer.theta[name], each.theta, rtol=0, atol=2e-8)

    nudge(model, 10 + rank)
    before = unsent(outer, model)
    outer.close()
    meet(folder, "closed", rank, range(3))
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(pulseloco.TransportError):
        outer.after_inner_step()
    outer.regroup(make_group(folder, "survivors", rank, 2))
    for name, each in unsent(outer, model).items():
        assert torch.allclose(each, before[name], rtol=0, atol=2e-8)
    outer.after_inner_step()
    outer.step()


def test_a_failure_loses_nothing():
    run(fails, 3, killed=[2])


def one_commits(rank, folder):
    """Rank 1 aborts too late to stop rank 0, as if it had lost the round's last message."""
    model = make_model()
    ideal = OverlapDefinition(model, 2, 5, 2, FRAGMENTS)
    for each in ideal.tensors.values():
        each.dither = 1 / 256
    outer = OuterOptimizer(model, every=5, overlap=2, dither=1 / 256)
    for step in range(1, 8):
        nudge(model, 10 * step + rank)
        ideal.train(step)
        if step < 7 or rank == 0:
            outer.after_inner_step()
    if rank == 1:
        outer._exchange._under_way.wait()
        outer.close()
    outer.regroup(make_group(folder, "again", rank, 2))
    (residual,) = outer.state_dict()["residual"].values()
    assert outer.steps == 1
    for name in FRAGMENTS[1]:
        assert same(model.get_parameter(name), ideal.sites[rank].get_parameter(name))
        assert same(residual[name], ideal.tensors[name].residuals[rank])
    outer.step()


def test_regroup_finishes_a_fragment_that_only_the_others_committed():
    run(one_commits, 2)


def test_a_schedule_that_cannot_work_is_refused():
    for options, words in [
        ({"overlap": 2}, "needs every="),
        ({"every": 2, "overlap": 3}, "from 0 to every"),
        ({"every": 2, "overlap": True}, "a number of inner steps"),
        ({"every": 0}, "1 or more"),
    ]:
        with pytest.raises(pulseloco.ArgumentError, match=words):
            OuterOptimizer(make_model(), **options)
    with pytest.raises(pulseloco.StateError, match="needs every="):
        OuterOptimizer(make_model()).after_inner_step()


def weighted_twice(rank, folder):
    weights = {"w": torch.ones(4)}
    outer = OuterOptimizer(weights, 1, 0, every=1, overlap=1)
    weights["w"] -= 0.25 * (1 + rank)
    outer.after_inner_step(weight=1 + 2 * rank)
    outer._exchange._under_way.wait()
    outer.regroup(make_group(folder, "again", rank, 2))  # which gives the round up
    outer.step(weight=1 + 2 * rank)
    assert weights["w"].tolist() == [1 - (0.25 + 3 * 0.5) / 4] * 4


def test_a_round_that_is_given_up_is_not_weighted_twice():
    run(weighted_twice, 2)


def inherits(rank, _):
    """The heir's own work has no weight, and what it has taken over counts all the same."""

    def start():
        weights = {"a": torch.ones(4), "b": torch.ones(3)}
        return weights, OuterOptimizer(weights, 1, 0, every=2, overlap=1)

    (left, departed), (weights, outer) = start(), start()
    for each in left.values():
        each -= 0.5
    if rank == 0:
        outer.add_residual(departed.state_dict())
    for _ in range(5):
        outer.after_inner_step(weight=rank)
    outer.finish(weight=rank)
    assert all(each.unique().item() == 0.75 for each in weights.values())


def test_a_weight_does_not_scale_inherited_work():
    run(inherits, 2)


def unfrozen_at_one_site(rank, _):
    """The round that is resumed has no bias, which site 0 has unfrozen since."""
    model = torch.nn.Linear(4, 4)
    outer = OuterOptimizer(model, every=2, overlap=2)
    outer.regroup(None)
    outer.step()
    model.bias.requires_grad_(False)
    for _ in range(2):
        outer.after_inner_step()
    model.bias.requires_grad_(rank == 0)
    dist.barrier()
    outer.close()
    outer.step()
    assert outer.steps == 3


def test_a_round_resumes_after_one_site_has_unfrozen_a_parameter():
    run(unfrozen_at_one_site, 2)


def freezes(rank, _):
    def train(model, outer, steps):
        for step in steps:
            model[0].weight.requires_grad_(step < 3)
            model[2].requires_grad_(step >= 3)
            inner = torch.optim.SGD(model.parameters(), 1e-3)
            model(noise(10 * step + rank, (4, 300), 1)).sum().backward()
            inner.step()
            inner.zero_grad()
            outer.after_inner_step()

    def start():
        model = make_model()
        model[2].requires_grad_(False)
        return model, OuterOptimizer(model, every=4, overlap=2)

    model, outer = start()
    states = {}
    for step in range(12):  # the first round runs from step 1 to step 3
        train(model, outer, [step])
        states[step] = copy.deepcopy(outer.state_dict())
    outer.step()
    both = [None, None]
    dist.all_gather_object(both, list(model.parameters()))
    assert all(map(same, *both))
    for step in (3, 5, 9):
        resumed, again = start()
        resumed[0].weight.requires_grad_(False)
        resumed[2].requires_grad_(True)
        again.load_state_dict(states[step])
        train(resumed, again, range(step + 1, 12))
        again.step()
        assert all(map(same, model.parameters(), resumed.parameters()))


def test_parameters_may_be_frozen_and_unfrozen_during_a_round():
    run(freezes, 2)
