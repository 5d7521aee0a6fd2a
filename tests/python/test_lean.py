"""Steps with no residual, and checkpoints with no second copy of the weights."""

import copy
import io

import pulseloco
import pytest
import torch
import torch.distributed.checkpoint as dcp
from pulseloco.torch import OuterOptimizer, SiteLoadPlanner, join_run
from ranks import Definition, make_model, noise, nudge, run, same, whole
from test_runs import have_same_bits, tally
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def lean_step(ideal, weights):
    """Returns each site's new weights."""
    before = ideal.theta
    sent = [ideal.select(before - each, site) for site, each in enumerate(weights)]
    ideal.residuals = {}
    ideal.step(dict(enumerate(weights)))
    return [ideal.theta - ((before - own) - each) for own, each in zip(sent, weights, strict=True)]


def has_the_definitions_bits(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("site", "within"))
    site = rank // 2
    for kind, dither in ("ranks", 0), ("ranks", 1), ("DDP", 0), ("FSDP2", 0), ("run", 0):
        model = make_model()
        ideal = Definition(model[0].weight)
        ideal.dither, weights = dither, [ideal.theta] * 2
        if kind == "FSDP2":
            fully_shard(model, mesh=mesh["within"])
        group = mesh["site"].get_group() if kind == "ranks" else mesh["site"]
        if kind == "run":
            group = join_run(f"{folder}/run", "ab"[site], min_sites=2)
        outer = OuterOptimizer(model, group=group, lean=True, dither=dither, offload=kind == "DDP")
        for turn in range(3):
            nudge(model, 10 * turn + site)
            outer.step()
            trained = [x - noise(10 * turn + i, x.shape) for i, x in enumerate(weights)]
            weights = lean_step(ideal, trained)
            assert same(whole(model[0].weight), weights[site]), kind
        assert not same(*weights)
        outer.finish()
        lean_step(ideal, weights)
        assert same(whole(model[0].weight), ideal.theta), kind

    # What is unsent is weighted once, however many rounds it waits.
    model = torch.nn.ParameterDict({"w": torch.ones(64)})
    outer = OuterOptimizer(model, 1, 0, mesh["site"].get_group(), lean=True)
    model.w.data += 2**-14
    for _ in range(20):
        assert outer.step(weight=1 + 2 * site).entries_sent == 0
    assert model.w.tolist() == [1 + 2**-14] * 64


def test_in_any_layout_it_has_the_definitions_bits():
    run(has_the_definitions_bits, 4)


def saved_bytes(state):
    torch.save(state, file := io.BytesIO())
    return file.tell()


def test_after_an_optimizers_last_round_finish_takes_no_other():
    model = make_model()
    inner, outer = torch.optim.SGD(model.parameters(), 1e-6), OuterOptimizer(model, lean=True)
    for wanted, calls in (1, (inner.step, outer.step)), (2, (inner.step,)), (2, ()):
        model(noise(0, (3, 300), 1)).sum().backward()
        for call in (*calls, outer.finish):
            call()
        assert outer.steps == wanted
        assert all(same(each, outer.theta[name]) for name, each in model.named_parameters())


def unsent(model, outer):
    (residuals,) = outer.state_dict()["residual"].values()
    pairs = model.named_parameters()
    return torch.cat([(outer.theta[n] - x + residuals.get(n, 0)).view(-1) for n, x in pairs])


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("how", ["load_state_dict", "add_residual", "planner"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_unsent_work_moves_between_a_residual_and_the_weights(tmp_path, lean, how):
    models = make_model(), make_model()
    first, second = (OuterOptimizer(x, lean=lean == (x is models[0])) for x in models)
    nudge(models[0], 0)
    first.step()
    state = first.state_dict()
    if how == "planner":
        dcp.save({"outer": state}, checkpoint_id=tmp_path)
        state = second.state_dict()
        with pytest.raises(BaseException, match="Missing key"):
            dcp.load({"outer": state}, checkpoint_id=tmp_path)
        dcp.load({"outer": state}, checkpoint_id=tmp_path, planner=SiteLoadPlanner())
    second.load_state_dict(state, residual="zero" if how == "add_residual" else "own")
    if how == "add_residual":
        second.add_residual(state)
    wanted = unsent(models[0], first)
    assert wanted.abs().max() > 1e-6
    torch.testing.assert_close(unsent(models[1], second), wanted, rtol=0, atol=3e-8)


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("on_a_run", [False, True])
def test_a_compact_state_resumes_to_the_same_bits(tmp_path, lean, on_a_run):
    def site(folder, steps, saved=None):
        model = make_model(20000)
        model.register_buffer("count", torch.zeros(1))
        options = {"every": 4, "dither": 1, "lean": lean, "average_buffers": True}
        options["group"] = join_run(tmp_path / folder, "a") if on_a_run else None
        if saved:
            with pytest.raises(pulseloco.ArgumentError, match="model's own state of the same step"):
                OuterOptimizer(model, resume=saved[1], **options)
            model.load_state_dict(saved[0])
        outer = OuterOptimizer(model, resume=saved and saved[1], **options)
        if not saved:
            outer.close()  # which waits for a run's first snapshot
        for step in steps:
            nudge(model, step)
            model.count += 1
            outer.after_inner_step()
        return model, copy.deepcopy((model.state_dict(), outer.state_dict(compact=True)))

    unbroken, _ = site("unbroken", range(20))
    model, saved = site("broken", range(10))
    per_parameter = saved_bytes(saved[1]) / sum(each.numel() for each in model.parameters())
    assert per_parameter < 0.1 + (0 if on_a_run else 8) + (0 if lean else 4)
    assert have_same_bits(unbroken, site("broken", range(10, 20), saved)[0])


@pytest.mark.parametrize("later_steps", [0, 1, 8])
def test_with_a_compact_state_a_site_that_returns_counts_nothing_twice(tmp_path, later_steps):
    model, outer = tally(tmp_path)
    model.work(0)
    outer.finish()
    model.work(1)
    saved = copy.deepcopy((model.state_dict(), outer.state_dict(compact=True)))
    for piece in range(2, 2 + later_steps):
        model.work(piece)
        outer.step()
    outer.close()
    assert not saved[1]["theta"]
    model.load_state_dict(saved[0])
    with pytest.raises(pulseloco.ArgumentError, match="in the log of its run"):
        OuterOptimizer(model, resume=saved[1])
    outer.load_state_dict(saved[1])
    outer.finish()
    assert model.counted() == dict.fromkeys(range(2 + later_steps), 1)
