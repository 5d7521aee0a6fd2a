"""What training code does to a model and expects of an optimizer, and its usual mistakes."""

import copy
import pickle
import warnings

import pulseloco
import pytest
import torch
from pulseloco.torch import OuterOptimizer, Reducer
from pulseloco.torch._transport import group as _group
from ranks import ModelDefinition, make_model, noise, nudge, run, same

pytestmark = pytest.mark.filterwarnings("error")


def inner_step(model, inner=None):
    inner = inner or torch.optim.SGD(model.parameters(), 1e-3)
    inner.zero_grad()
    model(noise(0, (4, 300), 1).to(model[0].weight.dtype)).sum().backward()
    inner.step()


class KeepsMasters(torch.optim.Optimizer):
    """Makes its masters at its first step, as Transformer Engine's FusedAdam does."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, seed):
        for each in self.param_groups[0]["params"]:
            master = self.state[each].setdefault("master_param", each.detach().float())
            each.data.copy_(master.sub_(noise(seed, each.shape)))


def with_masters(rank, _):
    for form in ("optimizer", "list", "mapping", "state"):
        model = make_model().bfloat16()
        copies = copy.deepcopy(model).float()
        ideal = ModelDefinition(copies)
        masters = {
            "optimizer": torch.optim.SGD(reversed(list(copies.parameters()))),
            "list": copies.parameters(),
            "mapping": dict(copies.named_parameters()),
            "state": KeepsMasters(model.parameters()),
        }[form]
        outer = OuterOptimizer(model, masters=masters)
        for turn in range(3):
            if form == "state":
                masters.step(10 * turn + rank)
            else:
                nudge(copies, 10 * turn + rank)
            outer.step()
            ideal.step([10 * turn, 10 * turn + 1])
            for name, each in model.named_parameters():
                assert same(each, ideal.tensors[name].theta.bfloat16()), form
            assert form == "state" or ideal.matches(copies)


def test_a_bf16_model_is_refreshed_from_its_masters():
    run(with_masters, 2)


def test_a_bf16_model_without_masters_is_told_how_to_add_them():
    model = make_model().bfloat16()
    for masters in (None, torch.optim.AdamW(model.parameters()), []):
        with pytest.raises(pulseloco.ArgumentError, match="masters=inner_optimizer"):
            OuterOptimizer(model, masters=masters)
    with pytest.raises(pulseloco.ArgumentError, match="masters=inner_optimizer"):
        OuterOptimizer(model, masters=KeepsMasters(model.parameters())).step()


def with_groups(rank, _):
    warnings.simplefilter("error")
    model, pieces = make_model(), make_model()
    outer = OuterOptimizer(model, every=1)
    outer.add_param_group({"params": model[2].parameters(), "lr": 0.2, "momentum": 0, "dither": 1})
    schedule = torch.optim.lr_scheduler.ExponentialLR(outer, 0.5)
    apart = [
        OuterOptimizer(pieces[0].named_parameters()),
        OuterOptimizer(pieces[2].named_parameters(), 0.2, 0, dither=1),
    ]
    for turn in range(3):
        if turn == 1:  # only the second group's round fails, and neither may count
            outer.param_groups[1]["lr"] *= 1 + rank
            with pytest.raises(pulseloco.MismatchError, match="lr"):
                outer.step()
            outer.param_groups[1]["lr"] /= 1 + rank
        nudge(model, 10 * turn + rank)
        nudge(pieces, 10 * turn + rank)
        assert outer.after_inner_step().elements == sum(each.step().elements for each in apart)
        schedule.step()
        for each in apart:
            each.lr /= 2
        assert all(map(same, model.parameters(), pieces.parameters()))
    assert outer.lr == 0.7 / 8

    resumed = OuterOptimizer(model)
    with pytest.raises(pulseloco.ArgumentError, match="add_param_group before loading"):
        resumed.load_state_dict(outer.state_dict())
    resumed.add_param_group({"params": ["2.weight", "2.bias"]})
    resumed.load_state_dict(outer.state_dict())
    assert [each["lr"] for each in resumed.param_groups] == [0.7 / 8, 0.2 / 8]
    if rank == 1:
        resumed = OuterOptimizer(model)
    with pytest.raises(pulseloco.MismatchError, match="number of param_groups"):
        resumed.step()


def with_groups_in_turn(rank, folder):
    _group.has_tags = lambda group: False
    with_groups(rank, folder)


@pytest.mark.parametrize("body", [with_groups, with_groups_in_turn])
def test_groups_have_their_own_settings_and_follow_a_scheduler(body):
    run(body, 2)


def test_a_bad_group_is_refused():
    outer = OuterOptimizer(make_model())
    outer.add_param_group({"params": ["0.bias"]})
    for group, words in [
        ({"params": ["0.bias"]}, "another group"),
        ({"params": ["absent"]}, "absent is not one of"),
        ({"params": make_model().parameters()}, "not one of"),
        ({"params": [], "weight_decay": 0.1}, "has params, weight_decay"),
        ({"params": [], "dither": 3}, "power of two"),
    ]:
        with pytest.raises(pulseloco.ArgumentError, match=words):
            outer.add_param_group(group)
    assert len(outer.param_groups) == 2


def weighted(rank, _):
    model = torch.nn.BatchNorm1d(4)
    outer = OuterOptimizer(model, lr=1, momentum=0, average_buffers=True)
    model.weight.data += 2 + rank
    model.running_var += 4 * rank
    model.num_batches_tracked += rank
    for bad in (-rank, None if rank else 1, 0):
        with pytest.raises(pulseloco.ArgumentError, match="the sites' weights are"):
            outer.close()
            outer.step(weight=bad)
    outer.step(weight=1000 + 2000 * rank)
    assert model.weight.tolist() == [3.75] * 4 and model.running_var.tolist() == [4] * 4
    assert model.num_batches_tracked == rank

    outer.lr, outer.momentum = 0.7, 0.9
    for turn in range(8):
        model(noise(turn + 10 * rank, (8, 4), 1e-3))
        model.running_var *= 0.1
        outer.step()
        assert model.running_var.min() > 0


def test_sites_are_weighted_and_buffers_averaged():
    run(weighted, 2)


def test_buffers_among_the_parameters_get_a_warning():
    state = torch.nn.BatchNorm1d(4).state_dict()
    with pytest.warns(UserWarning, match="average_buffers=True"):
        OuterOptimizer({name: each for name, each in state.items() if each.is_floating_point()})


@pytest.mark.parametrize("how", ["load", "assign", "part", "copy", "meta"])
def test_a_module_is_followed_until_training_begins(how):
    with torch.device("meta" if how == "meta" else "cpu"):
        model = make_model()
    outer, loaded = OuterOptimizer(model), make_model(seed=1)
    if how == "copy":
        for each, source in zip(model.parameters(), loaded.parameters(), strict=True):
            each.data.copy_(source)
        inner_step(model)
    elif how == "part":
        for index in (0, 2):
            model[index].load_state_dict(loaded[index].state_dict())
    else:
        model.load_state_dict(copy.deepcopy(loaded.state_dict()), assign=how != "load")
    fresh = OuterOptimizer(loaded)
    if how == "copy":
        inner_step(loaded)
    for each in (outer, fresh):
        each.step()
    assert all(map(same, model.parameters(), loaded.parameters()))
    assert same(pickle.loads(pickle.dumps(model))[0].weight, model[0].weight)


@pytest.mark.parametrize("by_module", [False, True])
def test_weights_that_replace_trained_ones_get_a_warning(by_module):
    model = make_model()
    outer = OuterOptimizer(model if by_module else model.named_parameters())
    inner_step(model)
    outer.step()
    weights, state = copy.deepcopy((model.state_dict(), outer.state_dict()))
    inner_step(model)
    outer.step()
    model.load_state_dict(weights)
    with pytest.warns(UserWarning, match="load its state_dict too"):
        inner_step(model)
    outer.load_state_dict(state)
    model.load_state_dict(weights)
    inner_step(model)
    outer.step()


@pytest.mark.parametrize("trains", [False, True])
def test_weights_loaded_behind_named_parameters_get_a_warning(trains):
    model = make_model()
    outer = OuterOptimizer(model.named_parameters())
    model.load_state_dict(make_model(seed=1).state_dict())
    with pytest.warns(UserWarning, match="weights were replaced"):
        inner_step(model) if trains else outer.step()


def test_parameters_may_be_frozen_unfrozen_and_replaced():
    model = make_model()
    model[2].requires_grad_(False)
    outer = OuterOptimizer(model)
    inner_step(model)
    assert outer.step().elements == 301 * 14

    start = model[2].weight.detach().clone()
    model[2].requires_grad_(True)
    model[0].weight = torch.nn.Parameter(model[0].weight.detach().clone())
    inner_step(model)
    assert same(outer.theta["2.weight"], start)
    model[0].requires_grad_(False)
    assert outer.step().elements == 301 * 14 + 15  # which sends the last of its progress
    assert same(model[0].weight, outer.theta["0.weight"])
    frozen = model[0].weight.clone()
    assert outer.step().elements == 15 and same(model[0].weight, frozen)

    model[2] = torch.nn.Linear(14, 2)
    with pytest.raises(pulseloco.StateError, match="2.bias has been resized"):
        outer.step()


def spans_the_sites(rank, _):
    model = make_model()
    outer = OuterOptimizer(model)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    wrapped(noise(rank, (4, 300), 1)).sum().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    with pytest.warns(UserWarning, match="Keep DDP within a site"):
        outer.step()


def test_ddp_across_sites_gets_a_warning():
    run(spans_the_sites, 2)


def test_a_launcher_without_a_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    tensors = {"w": torch.ones(2)}
    for call in (
        OuterOptimizer(tensors).step,
        lambda: Reducer().all_reduce(tensors, {"w": torch.ones(2)}),
    ):
        with pytest.raises(pulseloco.StateError, match="each rank would train alone"):
            call()


def test_equal_masters_in_several_groups_are_not_guessed():
    model = torch.nn.Sequential(torch.nn.LayerNorm(3), torch.nn.LayerNorm(3)).bfloat16()
    masters = copy.deepcopy(model).float()
    inner = torch.optim.SGD([{"params": masters[index].parameters()} for index in (1, 0)])
    with pytest.raises(pulseloco.ArgumentError, match="a dict from the parameters' names"):
        OuterOptimizer(model, masters=inner)


def test_a_step_at_rate_zero_is_not_the_start_of_training():
    model, loaded = make_model(), make_model(seed=1)
    outer = OuterOptimizer(model)
    inner_step(model, torch.optim.AdamW(model.parameters(), 0))
    model.load_state_dict(loaded.state_dict())
    outer.step()
    assert all(map(same, model.parameters(), loaded.parameters()))


def test_only_a_load_that_stays_gets_a_warning():
    model = make_model()
    outer = OuterOptimizer(model)
    inner_step(model)
    outer.load_state_dict(outer.state_dict())
    inner_step(model)
    trained, other = copy.deepcopy(model.state_dict()), make_model(seed=1).state_dict()
    for weights in (other, trained):
        model.load_state_dict(weights)
    outer.step()
    for each in model.parameters():
        each.data.mul_(0.999)
    inner_step(model)
    model.load_state_dict(other)
    with pytest.warns(UserWarning, match="weights were replaced"):
        outer.step()


def rewrites_and_masks(rank, _):
    torch.manual_seed(0)
    model = torch.nn.Embedding(8, 8, max_norm=1)
    model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
    model.register_buffer("table", torch.rand(50, dtype=torch.float64))
    buffers = copy.deepcopy(list(model.buffers()))
    outer = OuterOptimizer(model, average_buffers=True)
    model(torch.tensor([rank])).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    outer.step(weight=1 + 1.3 * rank)
    assert all(map(same, buffers, model.buffers()))


def test_constant_buffers_and_weights_that_the_forward_pass_rewrites():
    run(rewrites_and_masks, 2)
