"""After a step, every tensor is averaged or equal at all sites. Otherwise the step is refused."""

import copy
import functools

import pulseloco
import pytest
import torch
import torch.distributed as dist
from pulseloco.torch import OuterOptimizer, Reducer
from ranks import make_group, make_model, noise, nudge, run, same, whole
from test_models import inner_step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

SCHEDULES = pytest.mark.parametrize("overlap", [0, 1])


def are_equal_at_all_sites(model):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, list(map(whole, model.state_dict().values())))
    return all(map(same, everyones[0], everyones[-1]))


def frozen_in_turns(overlap, rank, _):
    """The last layer is always frozen at an outer step, and only site 0 trains it in every one."""
    for by_name in False, True:
        model = make_model()
        given = model.named_parameters() if by_name else model
        outer = OuterOptimizer(given, every=2, overlap=overlap, dither=1 / 256)
        inner = torch.optim.SGD(model.parameters(), 1e-3 * (1 + rank))
        for step in range(12):
            model[2].requires_grad_(rank == 0 or step in (0, 7))
            inner_step(model, inner)
            model[2].requires_grad_(False)
            if outer.after_inner_step() and not overlap:
                assert are_equal_at_all_sites(model)
        outer.finish()
        assert are_equal_at_all_sites(model) and outer.steps >= 6


@SCHEDULES
def test_a_parameter_that_has_moved_at_any_site_takes_part(overlap):
    run(functools.partial(frozen_in_turns, overlap), 2)


def frozen_differ(overlap, rank, _):
    model = make_model()
    model[0].requires_grad_(False).bfloat16()
    outer = OuterOptimizer(model, every=1, overlap=overlap)
    sound = model[0].weight[5, 7].item()
    for _ in range(2):  # before the first step, and after it
        nudge(model[2], rank)
        model[0].weight[5, 7] = sound + rank
        theta = copy.deepcopy(outer.theta)
        with pytest.raises(pulseloco.MismatchError, match="0.weight is frozen, and the ranks do"):
            for _ in range(1 + overlap):
                outer.after_inner_step()
        assert all(map(same, theta.values(), outer.theta.values()))
        progress = model[2].weight.clone()
        outer.regroup(None)
        assert model[0].weight[5, 7] == sound and same(model[2].weight, progress)
        outer.step()
        assert are_equal_at_all_sites(model)


@SCHEDULES
def test_frozen_weights_that_differ_are_refused(overlap):
    run(functools.partial(frozen_differ, overlap), 2)


def other_parts(rank, folder):
    experts = {f"experts.{rank}.weight": torch.ones(3), f"experts.{rank}.bias": torch.ones(3)}
    with pytest.raises(pulseloco.MismatchError, match=r"names or sizes: 0\.bias is"):
        OuterOptimizer(experts).step()
    with pytest.raises(pulseloco.MismatchError, match=r"w is trained, shape \(2, 3\)"):
        OuterOptimizer({"w": torch.ones(2 + rank, 3 - rank)}).step()
    with pytest.raises(pulseloco.MismatchError, match="buffers that they average"):
        OuterOptimizer(torch.nn.BatchNorm1d(2), average_buffers=bool(rank)).step()

    outer = OuterOptimizer(model := make_model())
    outer.step()
    with pytest.raises(pulseloco.MismatchError, match="step on rank 0, and finish on rank 1"):
        outer.finish() if rank else outer.step()
    if rank:
        outer.add_param_group({"params": ["0.bias"]})
    with pytest.raises(pulseloco.MismatchError, match="number of param_groups"):
        outer.step()
    if not rank:
        outer.add_param_group({"params": ["0.bias"]})
    outer.step()
    if rank:  # a mistake at one site reaches the other, and not as a timeout
        model[2] = torch.nn.Linear(14, 2)
    with pytest.raises(pulseloco.StateError, match="2.bias has been resized|2.weight has been"):
        outer.step()


def test_sites_that_hold_or_do_different_things_are_told_what():
    run(other_parts, 2)


def joins_after_freezing(rank, folder):
    model = make_model()
    if rank == 0:
        outer = OuterOptimizer(model, group=make_group(folder, "alone", 0, 1))
        inner_step(model)
        outer.step()
    model[0].requires_grad_(False)
    if rank == 1:
        outer = OuterOptimizer(model)
    outer.regroup(None)
    assert are_equal_at_all_sites(model) and outer.step().elements == 15


def joins_in_the_first_round(rank, folder):
    model = make_model(seed=rank)
    outer = OuterOptimizer(model)
    model[0].requires_grad_(False)
    if rank == 1:
        inner_step(model)
    trained = copy.deepcopy(model)
    outer.regroup(None)
    assert rank == 0 or all(map(same, model.parameters(), trained.parameters()))
    outer.step()
    assert are_equal_at_all_sites(model)


def test_a_newcomer_does_not_replace_a_site_that_has_trained():
    run(joins_in_the_first_round, 2)


def test_regroup_keeps_progress_that_was_made_by_hand_and_then_frozen():
    model = make_model()
    outer = OuterOptimizer(model)
    nudge(model, 0)
    model[0].requires_grad_(False)
    outer.regroup(None)
    assert outer.step().elements == 4229


def test_a_newcomer_gets_parameters_that_were_trained_and_then_frozen():
    run(joins_after_freezing, 2)


class Wrapped(torch.Tensor):
    """Has no memory of its own, as weights for FP8 training and quantised ones have none."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return cls(function(*tree_map_only(cls, lambda each: each.inner, args), **kwargs or {}))


def wrapped(rank, _):
    model = make_model()
    model[0].weight = torch.nn.Parameter(Wrapped(inner := model[0].weight.detach()))
    with pytest.raises(pulseloco.ArgumentError, match="0.weight is a Wrapped"):
        OuterOptimizer(model)
    with pytest.raises(pulseloco.ArgumentError, match="w is a Wrapped"):
        Reducer().all_reduce({"w": torch.ones_like(inner)}, {"w": model[0].weight})
    model[0].weight.requires_grad = False
    outer = OuterOptimizer(model)
    outer.step()
    inner[0, 0] += rank
    for call in outer.step, lambda: outer.regroup(None):
        with pytest.raises(pulseloco.MismatchError, match="0.weight is frozen"):
            call()


def test_a_wrapper_is_compared_if_it_is_frozen_and_refused_if_not():
    run(wrapped, 2)


def gathered_by_name(rank, _):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("site", "shard"))
    model = fully_shard(make_model(), mesh=mesh["shard"])
    outer = OuterOptimizer(model.named_parameters(), group=mesh["site"])
    batch = torch.ones(1, 300)
    inner_step(model, torch.optim.SGD(model.parameters(), 0.1 * (1 + rank // 2)))
    with torch.no_grad():
        before = model(batch)
        outer.step()
        after = model(batch)
    everyones = [None] * 4
    dist.all_gather_object(everyones, after)
    assert same(everyones[0], everyones[-1]) and not same(after, before)

    model = make_model()
    outer = OuterOptimizer(model, group=mesh["site"])
    outer.step()
    model[2].bias.data += 1e-4 * rank
    with pytest.raises(pulseloco.MismatchError, match="do not hold the same 2.bias"):
        outer.step()


def test_gathered_weights_and_replicas_that_drift_later():
    run(gathered_by_name, 4)


def router_bias(rank, _):
    for overlap in 0, 2, 4:
        model = make_model()
        model.register_buffer("in_place", torch.zeros(4))
        model.register_buffer("assigned", torch.zeros(4, dtype=torch.bfloat16))
        outer = OuterOptimizer(model, every=4, overlap=overlap, average_buffers=True)
        for _ in range(22):
            model.in_place += 1 + 2 * rank
            model.assigned = model.assigned + (1 + 2 * rank)
            outer.after_inner_step()
        outer.finish()
        assert model.in_place.tolist() == model.assigned.tolist() == [44] * 4


def outlier_batch(rank, _):
    """It comes just before the round that ends an outer step, and then decays."""
    model = torch.nn.BatchNorm1d(3, momentum=0.5)
    outer = OuterOptimizer(model, every=4, overlap=4, average_buffers=True)
    for step in range(1, 9):
        model(noise(step, (8, 3), 100 if (rank, step) == (0, 4) else 1))
        outer.after_inner_step()
    assert outer.steps == 1 and model.running_var.min() > 0
    outer.step()
    model(noise(rank, (8, 3), 1))
    theta = copy.deepcopy(outer.theta)
    assert outer.finish().elements == 0
    assert are_equal_at_all_sites(model) and all(map(same, theta.values(), outer.theta.values()))


def test_a_variance_stays_positive_and_finish_averages_it():
    run(outlier_batch, 2)


def test_buffers_keep_what_is_added_during_a_round():
    run(router_bias, 2)


def finishes(rank, _):
    model = make_model()
    outer = OuterOptimizer(model)
    nudge(model, rank)
    outer.step()
    theta = copy.deepcopy(outer.theta)
    assert outer.finish() is None and outer.steps == 1
    assert all(same(each, theta[name]) for name, each in model.named_parameters())
    if rank:
        model[0].weight.data += noise(0, (14, 300), 1e-3)
    assert outer.finish().elements == 4229 and outer.steps == 2
    assert all(same(each, outer.theta[name]) for name, each in model.named_parameters())
    assert are_equal_at_all_sites(model)


def test_finish_takes_a_round_only_if_some_site_has_work_left():
    run(finishes, 2)
