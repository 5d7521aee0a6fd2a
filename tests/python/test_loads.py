"""Weights that are loaded or replaced: θ follows them before training, and refuses them after."""

import copy
import functools
import pickle

import pulseloco
import pytest
import torch
import torch.distributed.checkpoint as dcp
from pulseloco.torch import OuterOptimizer
from pulseloco.torch._outer.parameters import Parameters
from ranks import make_model, nudge, run, same
from test_models import inner_step

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing"
)
both_forms = pytest.mark.parametrize("by_name", [False, True])


def make_optimizer(model, by_name):
    return OuterOptimizer(model.named_parameters() if by_name else model)


def put(how, model, source, folder):
    if how == "copy":
        for each, theirs in zip(model.parameters(), source.parameters(), strict=True):
            each.data.copy_(theirs)
    elif how == "part":
        for index in (0, 2):
            model[index].load_state_dict(source[index].state_dict())
    elif how == "layers":
        model[0], model[2] = copy.deepcopy((source[0], source[2]))
    elif how == "distributed":
        dcp.save({"model": source}, checkpoint_id=folder)
        dcp.load({"model": model}, checkpoint_id=folder)
    else:
        model.load_state_dict(copy.deepcopy(source.state_dict()), assign=how != "load")


WAYS = ["load", "assign", "part", "distributed", "layers", "copy"]


@both_forms
@pytest.mark.parametrize("how", [*WAYS, "meta"])
def test_theta_follows_the_weights_until_training_begins(how, by_name, tmp_path):
    with torch.device("meta" if how == "meta" else "cpu"):
        model = make_model()
    outer, loaded = make_optimizer(model, by_name), make_model(seed=1)
    inner_step(make_model())  # which is another model's training
    if how != "meta":  # as PyTorch does to make an optimizer's state
        inner_step(model, torch.optim.AdamW(model.parameters(), 0))
    put(how, model, loaded, tmp_path)
    for each, optimizer in (model, outer), (loaded, OuterOptimizer(loaded)):
        inner_step(each) if how in ("layers", "copy") else nudge(each, 0)
        optimizer.step()
    assert all(map(same, model.parameters(), loaded.parameters()))
    assert same(pickle.loads(pickle.dumps(model))[0].weight, model[0].weight)


@both_forms
@pytest.mark.parametrize("how", WAYS)
def test_a_roll_back_needs_the_optimizers_state_too(how, by_name, tmp_path):
    model = make_model()
    outer = make_optimizer(model, by_name)
    inner_step(model)
    outer.step()
    earlier, state = copy.deepcopy((model, outer.state_dict()))
    inner_step(model)
    outer.step()
    theta = copy.deepcopy(outer.theta)
    put(how, model, earlier, tmp_path)
    inner_step(model)
    for _ in range(2):
        with pytest.raises(pulseloco.StateError, match="loaded or replaced after training began"):
            outer.step()
        outer.load_state_dict(outer.state_dict())  # a checkpoint does not hide it
    assert all(map(same, theta.values(), outer.theta.values()))
    outer.load_state_dict(state)
    put(how, model, earlier, tmp_path)
    inner_step(model)
    assert outer.step() and outer.steps == 2


def test_a_compiled_inner_step_begins_training_too():
    model, loaded = make_model(), make_model(seed=1)
    outer, inner = OuterOptimizer(model), torch.optim.SGD(model.parameters(), 1e-3)
    inner.step = torch.compile(inner.step, backend="eager")
    put("copy", model, loaded, None)
    inner_step(model, inner)
    assert all(same(outer.theta[name], each) for name, each in loaded.named_parameters())


def test_a_load_of_one_element_is_noticed():
    model = make_model()
    outer = OuterOptimizer(model)
    inner_step(model)
    weights = copy.deepcopy(model.state_dict())
    weights["0.weight"][7, 1] += 1
    model.load_state_dict(weights)
    with pytest.raises(pulseloco.StateError, match="0.weight was loaded"):
        outer.step()


@pytest.mark.parametrize("how", ["load", "assign", "copy"])
def test_weights_may_be_swapped_in_for_an_evaluation(how, tmp_path):
    model = make_model()
    outer = OuterOptimizer(model)
    inner_step(model)
    trained = copy.deepcopy(model.state_dict())
    put(how, model, make_model(seed=1), tmp_path)
    model.load_state_dict(trained)
    model.load_state_dict(model.state_dict())
    assert outer.step().entries_sent
    inner_step(model)
    trained = copy.deepcopy(model)
    put("load", model, make_model(seed=1), tmp_path)
    put("copy", model, trained, tmp_path)
    assert outer.step().entries_sent


def test_a_loop_may_decay_clip_and_normalise_its_weights_by_hand():
    model = make_model()
    rows = model[0].weight.data
    rows /= rows.norm(dim=1, keepdim=True)
    outer = OuterOptimizer(model)
    for turn in range(4):
        rows /= rows.norm(dim=1, keepdim=True)
        model[2].weight.data *= 0.999
        model[0].bias.data.clamp_(-1e-3, 1e-3)
        inner_step(model)
        outer.step()
        assert outer.steps == turn + 1


def test_a_load_does_not_walk_the_model_for_each_module(monkeypatch):
    model = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(50))
    outer, walks = OuterOptimizer(model), []
    refresh = Parameters.refresh
    monkeypatch.setattr(Parameters, "refresh", lambda *all: walks.append(0) or refresh(*all))
    for assign in False, True, False, True:
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=assign)
        assert not walks
        outer.step()
        assert walks
        walks.clear()


def model_loaded_last(by_name, rank, folder):
    """The model's checkpoint has one site's weights, and the optimizer's has each site's own."""

    def start():
        model = make_model()
        return model, make_optimizer(model, by_name)

    model, outer = start()
    inner_step(model, torch.optim.SGD(model.parameters(), 1e-3 * (1 + rank)))
    dcp.save({"model": model, "outer": outer}, checkpoint_id=folder)
    outer.step()
    for keys in ["model", "outer"], ["outer", "model"]:
        resumed, again = start()
        for key in keys:
            dcp.load({key: {"model": resumed, "outer": again}[key]}, checkpoint_id=folder)
        if keys[-1] == "model":
            with pytest.raises(pulseloco.StateError, match="Load the OuterOptimizer's state_dict"):
                again.step()
        else:
            again.step()
            assert all(map(same, model.parameters(), resumed.parameters()))


@both_forms
def test_a_site_resumes_with_its_own_progress_or_is_refused(by_name):
    run(functools.partial(model_loaded_last, by_name), 2)
