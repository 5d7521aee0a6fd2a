"""State that goes through torch.distributed.checkpoint, into other layouts and numbers of sites."""

import copy
import functools
import io
import warnings
from pathlib import Path

import pulseloco
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pulseloco.torch import OuterOptimizer, Reducer, SiteLoadPlanner
from ranks import ModelDefinition, make_group, make_model, meet, noise, nudge, run, same, whole
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

GOLDEN = Path(__file__).parents[1] / "golden"


def build(sites, shards, *, fsdp=True, width=300, **options):
    mesh = init_device_mesh("cpu", (sites, shards), mesh_dim_names=("site", "shard"))
    model = make_model(width)
    if fsdp and shards > 1:
        fully_shard(model, mesh=mesh["shard"])
    return mesh, model, OuterOptimizer(model, group=mesh["site"], **options)


def pseudo_gradients(mesh, model, seed):
    grads = {name: noise(seed, each.shape) for name, each in model.named_parameters()}
    if mesh["shard"].size() == 1:
        return grads
    return {
        name: distribute_tensor(each, mesh["shard"], [Shard(0)]) for name, each in grads.items()
    }


def save(folder, rank, _):
    """Three sites or two, one step and a half into training."""
    mesh, model, outer = build(dist.get_world_size() // 2, 2)
    site = mesh["site"].get_local_rank()
    reducer = Reducer(mesh["site"])
    reducer.all_reduce(pseudo_gradients(mesh, model, site), dict(model.named_parameters()))
    nudge(model, site)
    outer.step()
    nudge(model, 10 + site)
    everything = {"model": model, "outer": outer, "nested": {"reducer": reducer.state_dict()}}
    # This writer's copy of the state keeps nothing of a tensor but its values.
    dcp.async_save(everything, storage_writer=dcp.FileSystemWriter(folder)).result()


def after_one_step(sites):
    ideal = ModelDefinition(make_model())
    ideal.step(range(sites))
    return ideal


def resume_as(folder, shards, fsdp, rank, _):
    mesh, model, outer = build(2, shards, fsdp=fsdp)
    state = {"model": model, "outer": outer}
    if (shards, fsdp) == (2, True):
        dcp.load(state, checkpoint_id=folder)
    else:
        with pytest.raises(CheckpointException, match="SiteLoadPlanner"):
            dcp.load({"outer": outer}, checkpoint_id=folder)
        dcp.load(state, checkpoint_id=folder, planner=SiteLoadPlanner())
    outer.step()
    ideal = after_one_step(2)
    ideal.step([10, 11])
    assert ideal.matches(model) and outer.steps == 2


def resume_with_sites(folder, before, rank, _):
    sites = dist.get_world_size()
    mesh, model, outer = build(sites, 1)
    reducer = Reducer(mesh["site"])
    if sites != before:  # and in another sharding
        with pytest.raises(CheckpointException, match="SiteLoadPlanner"):
            dcp.load({"outer": outer}, checkpoint_id=folder)
    state = {"reducer": reducer.state_dict()}
    dcp.load(
        {"model": model, "outer": outer, "nested": state},
        checkpoint_id=folder,
        planner=SiteLoadPlanner(),
    )
    reducer.load_state_dict(state["reducer"])
    ideal, state = after_one_step(before), outer.state_dict()
    for name, each in ideal.tensors.items():
        assert same(state["theta"][name], each.theta) and same(
            state["momentum"][name], each.momentum
        )
        shape = each.theta.shape
        inherited = range(rank, before, sites)
        wanted = sum(
            each.theta - (each.theta - noise(10 + site, shape)) + each.residuals[site]
            for site in inherited
        )
        unsent = each.theta - model.get_parameter(name) + state["residual"][f"rank {rank}"][name]
        assert torch.allclose(unsent, wanted + torch.zeros(shape), rtol=1e-5, atol=1e-11)

    theta = dict(make_model().named_parameters())
    for name, each in ModelDefinition(make_model()).tensors.items():
        each.reduce({site: noise(site, each.theta.shape) for site in range(before)})
        wanted = sum(each.residuals[site] for site in inherited)
        pieces = sorted(reducer.state_dict()["residual"][f"rank {rank}"].items())
        saved = torch.cat([x for key, x in pieces if key.startswith(name)] or [torch.zeros(1)])
        assert torch.equal(saved, wanted + torch.zeros_like(saved))
    reducer.all_reduce(pseudo_gradients(mesh, model, rank), theta)
    outer.step()


def resume_reducer(folder, rank, _):
    mesh, model, _ = build(2, 3)
    reducer, site = Reducer(mesh["site"]), rank // 3
    state = {"reducer": reducer.state_dict()}
    dcp.load({"nested": state}, checkpoint_id=folder)
    with pytest.raises(pulseloco.ArgumentError, match="not made yet.*SiteLoadPlanner"):
        reducer.load_state_dict(state["reducer"])
    state = {"reducer": reducer.state_dict()}
    dcp.load({"nested": state}, checkpoint_id=folder, planner=SiteLoadPlanner())
    reducer.load_state_dict(state["reducer"])
    grads = pseudo_gradients(mesh, model, 10 + site)
    reducer.all_reduce(grads, dict(model.named_parameters()))
    for name, each in ModelDefinition(make_model()).tensors.items():
        for first in (0, 10):
            mean = each.reduce({site: noise(first + site, each.theta.shape) for site in range(2)})
        assert same(grads[name].full_tensor(), mean)


@pytest.fixture(scope="module")
def two_by_two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    run(functools.partial(save, folder), 4)
    return folder


@pytest.mark.parametrize(("shards", "fsdp"), [(2, True), (1, True), (3, True), (2, False)])
def test_another_layout_resumes_to_the_same_bits(two_by_two, shards, fsdp):
    run(functools.partial(resume_as, two_by_two, shards, fsdp), 2 * shards)


@pytest.mark.parametrize("sites", [1, 3])
def test_another_number_of_sites_loses_nothing_and_counts_nothing_twice(two_by_two, sites):
    run(functools.partial(resume_with_sites, two_by_two, 2), sites)


def test_a_reducer_is_resharded(two_by_two):
    run(functools.partial(resume_reducer, two_by_two), 6)


def replicas_load_version_1(rank, _):
    golden = torch.load(GOLDEN / "state-dicts-1.pt", weights_only=True)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("site", "replica"))
    weight = torch.nn.Parameter(golden["weight"].clone())
    outer = OuterOptimizer({"weight": weight}, group=mesh["site"])
    outer.load_state_dict(golden["OuterOptimizer"])
    outer.step()
    assert same(weight, golden["stepped"])

    file = io.BytesIO()
    torch.save(outer.state_dict(), file)
    states = [None, None]
    dist.all_gather_object(states, file.getvalue())
    own, other = (torch.load(io.BytesIO(states[each])) for each in (rank, 1 - rank))
    outer.load_state_dict(copy.deepcopy(own))
    with pytest.raises(pulseloco.ArgumentError, match="in the same place"):
        outer.load_state_dict(other)


def test_replicas_take_their_rows_of_a_version_1_state():
    run(replicas_load_version_1, 2)


def golden_run():
    model = make_model(20)
    outer = OuterOptimizer(model, every=4, overlap=2, dither=1)
    outer.add_param_group({"params": ["0.bias"], "lr": 0.3})
    return model, outer


def continue_golden_run(model, outer, steps):
    for step in steps:
        for index, each in enumerate(model.parameters()):
            wave = (torch.arange(each.numel()) * (step + index + 3) % 17 - 8).view(each.shape)
            each.detach().add_(wave * 2**-14)
        outer.after_inner_step()


def unsent(state, name):
    weights, residual = (state[kind]["rank 0"][name].double() for kind in ("local", "residual"))
    return state["theta"][name].double() - weights + residual


def loaders(version):
    golden = torch.load(GOLDEN / f"state-dicts-{version}.pt", weights_only=True)
    folder, planner = GOLDEN / f"distributed-state-{version}", SiteLoadPlanner()
    return golden, [
        lambda outer: outer.load_state_dict(golden["OuterOptimizer"]),
        lambda outer: dcp.load({"outer": outer}, checkpoint_id=folder, planner=planner),
    ]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stored_states_of_version_2_load():
    """They were saved after steps 0 to 6 of the golden run, with a round under way."""
    golden, loads = loaders(2)
    saved = golden["OuterOptimizer"]
    assert set(saved["stages"].values()) == {"trained", "sent"}
    for load in loads:
        model, outer = golden_run()
        load(outer)
        state = outer.state_dict()
        for name, each in model.named_parameters():
            assert same(each, saved["local"]["rank 0"][name])
            assert all(same(state[kind][name], saved[kind][name]) for kind in ("theta", "momentum"))
            # The residual held the whole update of a round under way, and so did the weights.
            theta, residual = saved["theta"][name], saved["residual"]["rank 0"][name]
            twice = theta - (theta - residual) if saved["stages"][name] == "sent" else 0
            assert torch.allclose(unsent(state, name), unsent(saved, name) - twice, 0, 1e-12)
        assert (outer.steps, state["clock"], outer.param_groups[1]["lr"]) == (1, 3, 0.3)
        continue_golden_run(model, outer, range(7, 12))
        for name, each in model.named_parameters():
            assert torch.allclose(each, golden["continued"][name], rtol=0, atol=0.01)
        assert outer.steps == 2
    reducer = Reducer()
    reducer.load_state_dict(golden["Reducer"])
    reducer.all_reduce({"weight": golden["grad"]}, {"weight": golden["weight"]})
    assert same(golden["grad"], golden["reduced"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_version_1_loads(tmp_path):
    golden = torch.load(GOLDEN / "state-dicts-1.pt", weights_only=True)
    dcp.save({"outer": golden["OuterOptimizer"]}, checkpoint_id=tmp_path)
    for by_module in (False, True):
        model = torch.nn.ParameterDict({"weight": golden["weight"].clone()})
        outer = OuterOptimizer(model if by_module else model.named_parameters())
        dcp.load({"outer": outer}, checkpoint_id=tmp_path, planner=SiteLoadPlanner())
        outer.step()
        assert same(model["weight"], golden["stepped"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stored_states_of_version_3_resume_to_the_same_bits():
    """They were saved at the same point of the golden run."""
    golden, loads = loaders(3)
    for load in loads:
        model, outer = golden_run()
        outer.dither = 0
        load(outer)
        continue_golden_run(model, outer, range(7, 12))
        assert all(same(each, golden["continued"][name]) for name, each in model.named_parameters())
    reducer = Reducer()
    reducer.load_state_dict(golden["Reducer"])
    reducer.all_reduce({"weight": golden["grad"]}, {"weight": golden["weight"]})
    assert same(golden["grad"], golden["reduced"]) and reducer.gate_scale == 2


def sharded_version_2(shards, rank, _):
    """Two sites of two FSDP2 ranks saved it, as `save` does."""
    folder = GOLDEN / "distributed-state-2-sharded"
    mesh, model, outer = build(2, shards, width=20)
    dcp.load({"model": model, "outer": outer}, checkpoint_id=folder, planner=SiteLoadPlanner())
    outer.step()
    golden = torch.load(folder / "stepped.pt", weights_only=True)
    assert all(same(whole(each), golden[name]) for name, each in model.named_parameters())
    if shards == 2:  # each rank also saved a file of its own
        mesh, model, outer = build(2, shards, width=20)
        outer.load_state_dict(torch.load(folder / f"rank-{rank}.pt", weights_only=True))
        outer.step()
        assert all(same(whole(each), golden[name]) for name, each in model.named_parameters())


@pytest.mark.parametrize("shards", [1, 2])
def test_a_sharded_checkpoint_of_version_2_loads(shards):
    run(functools.partial(sharded_version_2, shards), 2 * shards)


def fewer_or_repeated(kind, rank, folder):
    def start(group):
        weights = {"w": torch.ones(4)}
        if kind is Reducer:
            made = Reducer(group)
            return made, lambda: made.all_reduce({"w": torch.full((4,), 2**-20)}, weights)
        made = OuterOptimizer(weights, group=group)
        return made, lambda: (weights["w"].add_(2**-20), made.step())

    made, step = start(None)
    step()
    states = [None] * 3
    dist.all_gather_object(states, made.state_dict())
    made, step = start(None)
    made.load_state_dict(states[rank % 2], residual="adopt")
    with pytest.raises(pulseloco.StateError, match="rank 0 were loaded 2 times"):
        step()
    if kind is OuterOptimizer:  # also on a live connection, and whatever regroup is told
        made.load_state_dict(states[rank])
        step()
        if rank:
            made.add_residual(made.state_dict() | {"residual": states[0]["residual"]})
        for call in step, lambda: made.regroup(None):
            with pytest.raises(pulseloco.StateError, match="rank 0 were loaded 2 times"):
                call()
    if rank == 2:
        return
    made, step = start(group := make_group(folder, "two", rank, 2))
    for remedy in lambda: rank and made.add_residual(states[2]), lambda: made.regroup(group):
        made.load_state_dict(states[rank])
        with pytest.raises(pulseloco.StateError, match=r"of 3 sites.*ranks \[2\]"):
            step()
        remedy()
        step()


@pytest.mark.parametrize("kind", [OuterOptimizer, Reducer])
def test_a_resume_that_drops_or_repeats_a_site_is_refused(kind):
    run(functools.partial(fewer_or_repeated, kind), 3)


def keeps_its_own(rank, folder):
    def start():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
        return model, OuterOptimizer(model)

    model, outer = start()
    model(noise(rank, (4, 3), 1))
    nudge(model, rank)
    model[1].requires_grad_(False)
    dcp.save({"model": model, "outer": outer}, checkpoint_id=folder)
    resumed, again = start()
    resumed[1].requires_grad_(False)
    dcp.load({"model": resumed, "outer": again}, checkpoint_id=folder, planner=SiteLoadPlanner())
    partial = start()[0].requires_grad_(True)
    partial[1].requires_grad_(False)
    with pytest.raises(pulseloco.ArgumentError, match="frozen now.*SiteLoadPlanner"):
        dcp.load({"outer": OuterOptimizer(partial)}, checkpoint_id=folder)
    assert outer.step().elements == again.step().elements == 10
    assert all(map(same, model.state_dict().values(), resumed.state_dict().values()))


def test_each_site_keeps_its_buffers_and_its_progress_in_frozen_parameters():
    run(keeps_its_own, 2)


def first_site_leaves(rank, folder):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    model = make_model()
    outer = OuterOptimizer(model, group=make_group(folder, "three", rank, 3))
    nudge(model, rank)
    outer.step()
    dcp.save({"outer": outer}, checkpoint_id=f"{folder}/{rank}")
    meet(folder, "saved", rank, range(3))
    if rank == 0:
        return
    outer = OuterOptimizer(make_model(), group=make_group(folder, "two", rank - 1, 2))
    states = [copy.deepcopy(outer.state_dict()) for _ in range(3)]
    for site, state in enumerate(states):
        dcp.load({"outer": state}, checkpoint_id=f"{folder}/{site}", planner=SiteLoadPlanner())
    with pytest.raises(pulseloco.ArgumentError, match="renumbered"):
        outer.load_state_dict(states[rank])
    outer.load_state_dict(states[rank], residual="adopt")
    outer.add_residual(states[0])
    for name, each in after_one_step(3).tensors.items():
        residual = outer.state_dict()["residual"][f"rank {rank - 1}"][name]
        assert torch.equal(residual, each.residuals[rank] + each.residuals[0])


def test_sites_with_folders_of_their_own_are_renumbered_and_taken_over():
    run(first_site_leaves, 3, world=False)
