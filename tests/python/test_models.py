"""What training code does to a model and expects of an optimizer, and its usual mistakes."""

import copy
import warnings

import pulseloco
import pytest
import torch
from pulseloco.torch import OuterOptimizer, Reducer
from pulseloco.torch._transport import group as _group
from ranks import ModelDefinition, make_model, noise, nudge, run, same
from torch.nn.utils import prune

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


def test_a_group_keeps_a_parameter_that_is_renamed():
    model = make_model()
    outer = OuterOptimizer(model)
    outer.add_param_group({"params": ["2.bias"], "lr": 0})
    inner_step(model)
    start = outer.theta["2.bias"].clone()
    model[2] = torch.nn.Sequential(model[2])
    outer.step()
    assert same(model[2][0].bias, start) and outer.param_groups[1]["param_names"] == ["2.0.bias"]


@pytest.mark.parametrize("freezes_first", [False, True])
def test_a_parameter_that_is_frozen_at_first_keeps_its_group_and_resumes(freezes_first):
    def start():
        model = make_model()
        model[0].requires_grad_(not freezes_first)
        outer = OuterOptimizer(model)
        outer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
        model[0].requires_grad_(False)
        return model, outer

    (model, outer), (resumed, again) = start(), start()
    inner_step(model)
    outer.step()
    again.load_state_dict(outer.state_dict())
    for each, optimizer in (model, outer), (resumed, again):
        inner_step(each.requires_grad_(True))
        optimizer.step()
        assert optimizer.param_groups[1]["param_names"] == ["0.bias", "0.weight"]
    assert all(map(same, model.parameters(), resumed.parameters()))


def test_unusual_tensors_are_saved_and_compared():
    model = make_model()
    model.register_buffer("sparse", torch.eye(3).to_sparse())
    model.register_buffer("expanded", torch.arange(3).expand(2, 3))
    for name, each in ("a", torch.eye(3).to_sparse()), ("b", torch.ones(3, 2)[:1, 0]):
        model.register_parameter(name, torch.nn.Parameter(each, requires_grad=False))
    for given in model, model.named_parameters():
        outer = OuterOptimizer(given)
        inner_step(model)
        outer.load_state_dict(outer.state_dict())
        prune.l1_unstructured(model[0 if given is model else 2], "weight", 0.5)
        assert outer.step().elements == 4229
    reducer = Reducer()
    reducer.all_reduce({0: torch.full((2,), 2**-20)}, {0: torch.ones(2)})
    reducer.load_state_dict(reducer.state_dict())
    reducer.all_reduce({0: torch.full((2,), 2**-20)}, {0: torch.ones(2)})
    assert reducer.state_dict()["residual"]["rank 0"]["0"].tolist() == [2**-19] * 2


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


def test_buffers_among_the_parameters_are_refused():
    model = torch.nn.Linear(4, 4)
    model.register_buffer("router_bias", torch.zeros(4))
    with pytest.raises(pulseloco.ArgumentError, match="router_bias is a buffer"):
        OuterOptimizer(model.state_dict())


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


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("has_others", [False, True])
def test_equal_masters_are_paired_rightly_or_refused(order, has_others):
    layers = [torch.nn.RMSNorm(3), torch.nn.RMSNorm(3), *[torch.nn.Linear(3, 3)] * has_others]
    model = torch.nn.Sequential(*layers).bfloat16()
    masters = [each.detach().float() for each in model.parameters()]

    def train():
        outer = OuterOptimizer(model, 1, 0, masters=masters[::order])
        for index, (each, master) in enumerate(zip(model.parameters(), masters, strict=True)):
            each.data.copy_(master.add_(index + 1))
        outer.step()

    if order == 1:
        train()
        assert [each.weight[0].item() for each in model[:2]] == [2, 3]
    else:
        with pytest.raises(pulseloco.ArgumentError, match="a dict from the parameters' names"):
            train()


def test_equal_masters_in_several_groups_are_not_guessed():
    model = torch.nn.Sequential(torch.nn.LayerNorm(3), torch.nn.LayerNorm(3)).bfloat16()
    masters = copy.deepcopy(model).float()
    inner = torch.optim.SGD([{"params": masters[index].parameters()} for index in (1, 0)])
    with pytest.raises(pulseloco.ArgumentError, match="a dict from the parameters' names"):
        OuterOptimizer(model, masters=inner)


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
