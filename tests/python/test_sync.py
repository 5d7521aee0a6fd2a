import copy
import functools
import os
import pickle
from pathlib import Path

import numpy as np
import pulseloco
import pytest
import torch
from pulseloco import sync
from pulseloco.torch import connect
from ranks import noise, run, same


def make_model(seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(200, 200), torch.nn.Linear(200, 200), torch.nn.BatchNorm1d(3)
    )
    model[1].weight = model[0].weight
    model.append(torch.nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last))
    return model


def train(model, seed):
    for each in model.parameters():
        each.data += noise(seed, each.shape, 1e-6)


def is_cast_of(worker, model):
    cast = copy.deepcopy(model).bfloat16().state_dict()
    return all(same(each, cast[name]) for name, each in worker.state_dict().items())


def test_a_live_model_follows_a_publisher_that_restarts(tmp_path):
    model, worker = make_model(), make_model(1).bfloat16()
    address = worker[0].weight.data_ptr()
    assert sync.latest(tmp_path) is None
    with pytest.raises(pulseloco.NotFoundError):
        sync.pull(tmp_path, worker)
    for step in range(4):
        if step % 2 == 0:
            publisher = sync.Publisher(tmp_path)
        train(model, step)
        report = publisher.publish(model)
        assert (report.step, report.anchors, report.patches) == (step, step == 0, step > 0)
        assert sync.pull(tmp_path, worker) == report
        assert is_cast_of(worker, model)
    assert report.bytes < 2000 and worker[0].weight.data_ptr() == address
    with pytest.raises(pulseloco.ConflictError):
        publisher.publish(make_model(2), step=3)
    with pytest.raises(pulseloco.MismatchError, match="of BF16 in the patch"):
        sync.pull(tmp_path, make_model())


def test_a_patch_as_bytes_and_as_flat_indices(tmp_path):
    model = make_model()
    base = copy.deepcopy(model).bfloat16()
    engine = {name: each.contiguous().clone() for name, each in base.state_dict().items()}
    train(model, 0)
    sync.diff(base, model, step=8).save(tmp_path / "patch")
    patch = pickle.loads(pickle.dumps(sync.Patch.load(tmp_path / "patch")))
    assert (patch.base_step, patch.step, patch.nbytes) == (7, 8, len(bytes(patch)))
    changes = patch.changes(base)
    assert sum(len(each.indices) for each in changes.values()) == patch.changed > 0
    for name, (indices, values) in changes.items():
        engine[name].view(-1)[indices] = values
    patch.apply(base)
    assert is_cast_of(base, model)
    assert all(same(engine[name], each) for name, each in base.named_parameters())
    with pytest.raises(pulseloco.RepeatedError):
        patch.apply(base)
    with pytest.raises(pulseloco.WrongBaseError):
        patch.apply(make_model(1).bfloat16())
    with pytest.raises(pulseloco.CorruptError, match="truncated"):
        sync.Patch.from_bytes(bytes(patch)[:-1])


def test_masters_stand_for_their_cast():
    model, worker = make_model(), make_model(1).bfloat16()
    worker[0].bias.data = worker[0].bias.data.float()
    cast = {"bfloat16": True, "keep_float32": ["0.bias"]}
    sync.diff(None, model, **cast).apply(worker)
    assert sync.digest(worker) == sync.digest(model, **cast) != sync.digest(model)
    with pytest.raises(pulseloco.ArgumentError, match="keep_float32 has 0.bais"):
        sync.digest(model, keep_float32=["0.bais"])
    with pytest.raises(TypeError, match="from_bytes"):
        sync.Patch(b"bytes")


def test_numpy_arrays():
    old = {"a": np.arange(12, dtype="f2").reshape(3, 4).T, "b": np.array(True)}
    new = {"a": old["a"] * (old["a"] != 5), "b": np.array(True)}
    patch = sync.diff(old, new)
    assert patch.changes(old)["a"].indices.tolist() == [1 * 3 + 1]
    patch.apply(old)
    assert np.array_equal(old["a"], new["a"]) and sync.digest(old) == sync.digest(new)
    old["a"].flags.writeable = False
    with pytest.raises(pulseloco.ArgumentError, match="read-only"):
        patch.apply(old)
    with pytest.raises(pulseloco.ArgumentError, match="complex128"):
        sync.digest({"c": np.zeros(1, "c16")})


def broadcast(rank, _):
    model = make_model()
    worker = make_model(rank // 2).bfloat16()
    train(model, 0)
    patch = sync.diff(worker, model) if rank == 0 else None
    with connect() as comm:
        with pytest.raises(pulseloco.ArgumentError, match="complex128"):
            sync.broadcast(comm, {"c": np.zeros(1, "c16" if rank == 2 else "f4")})
        own = {"w": np.full((2, 3) if rank == 2 else (3, 2), rank)}
        with pytest.raises(pulseloco.MismatchError, match=r'rank 2: tensor "w" .* \(3, 2\)'):
            sync.broadcast(comm, own)
        assert (own["w"] == rank).all()
        report = sync.broadcast(comm, worker if rank else model, patch, bfloat16=True)
    assert (rank == 0 or is_cast_of(worker, model)) and report.anchors == (rank != 1)


def test_broadcast():
    run(broadcast, 3)


def test_every_path_may_start_at_home(tmp_path, monkeypatch):
    home, weights, worker = tmp_path / "home", {"w": np.ones(3)}, {"w": np.zeros(3)}
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        sync.Publisher("~/chain", anchor_every=1).publish(weights)
    sync.prune(Path("~/chain"), 1)
    assert sync.latest("~/chain") == sync.pull("~/chain", worker).step == 1
    assert len(list(home.glob("chain/*.anchor"))) == 1
    sync.diff(None, weights).save("~/patch")
    assert bytes(sync.Patch.load("~/patch")) == (home / "patch").read_bytes()
    with pytest.raises(pulseloco.ArgumentError, match="null character"):
        sync.Publisher("other\0chain")
    assert list(tmp_path.iterdir()) == [home]


def publish(publisher, value, step=None, *, in_background=False):
    weights = {"w": torch.full((64,), float(value))}
    if in_background:
        return publisher.begin_publish(weights, step).result()
    return publisher.publish(weights, step)


@pytest.mark.parametrize("in_background", [False, True])
def test_a_publisher_stops_once_another_run_has_taken_over(tmp_path, in_background):
    add = functools.partial(publish, in_background=in_background)
    old, new = sync.Publisher(tmp_path), sync.Publisher(tmp_path)
    add(old, 0)
    assert add(new, 100).patches == 1
    for step in None, None, 7:
        with pytest.raises(pulseloco.ConflictError, match="another publisher has written step 1"):
            add(old, 1, step)
    with pytest.raises(pulseloco.ConflictError):
        old.publish({"other": torch.zeros(1)})
    assert add(new, 101).step == 2
    old.close()
    assert add(old, 1).step == 3


def test_copies_of_a_run_and_its_repeated_steps_are_no_rivals(tmp_path):
    copies = [sync.Publisher(tmp_path), sync.Publisher(tmp_path)]
    for value in range(6):
        for publisher in copies:
            publish(publisher, value, value if value < 3 else None)
        copies.reverse()
    resumed = sync.Publisher(tmp_path)
    assert publish(resumed, 1, 1).bytes == 0 and publish(resumed, 50).step == 9


def test_pickled_copies_go_on_with_the_chain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publisher, worker = sync.Publisher("chain"), {"w": torch.zeros(64).bfloat16()}
    publish(publisher, 0)
    pickled = pickle.dumps((publisher, sync.Follower("chain", worker), worker))
    publish(publisher, 1)
    monkeypatch.chdir("chain")
    publisher, follower, worker = pickle.loads(pickled)
    assert publish(publisher, 2).patches == 1 and follower.prepare() == follower.commit()
    assert worker["w"].unique().tolist() == [2]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_chain_obeys_the_umask(tmp_path, in_background):
    before = os.umask(0o077)
    try:
        for value in range(2):
            publish(sync.Publisher(tmp_path / "runs/a"), value, in_background=in_background)
    finally:
        os.umask(before)
    assert {each.stat().st_mode & 0o777 for each in tmp_path.rglob("*")} == {0o600, 0o700}


class Wrapper(torch.Tensor):
    def __new__(cls, size, offset=0):
        return torch.Tensor._make_wrapper_subclass(
            cls, (size,), strides=(1,), storage_offset=offset, dtype=torch.bfloat16
        )

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


def freed():
    view = torch.zeros(8).bfloat16()[4:]
    view.untyped_storage().resize_(0)
    return view


def partitioned():
    """ZeRO-3 leaves an empty parameter, and notes its real size."""
    parameter = torch.nn.Parameter(torch.zeros(0))
    parameter.ds_numel = 4
    return parameter


@pytest.mark.parametrize(
    "make",
    [
        lambda: Wrapper(4),
        lambda: Wrapper(4, offset=64),
        lambda: torch.zeros(4, device="meta"),
        lambda: torch.ones(4).to_sparse(),
        torch.nn.UninitializedParameter,
        freed,
        partitioned,
    ],
)
def test_a_tensor_without_memory_is_refused_by_name(tmp_path, make):
    sync.Publisher(tmp_path).publish({"hollow": torch.zeros(4)})
    for call in (
        sync.Publisher(tmp_path).publish,
        sync.Publisher(tmp_path).begin_publish,
        functools.partial(sync.pull, tmp_path),
        functools.partial(sync.Follower, tmp_path),
        functools.partial(sync.diff, None),
        sync.digest,
    ):
        with pytest.raises(pulseloco.ArgumentError, match="hollow"):
            call({"hollow": make()})


class Scaled(torch.nn.Linear):
    """Its state_dict has a copy of its weight, and its scale as extra state."""

    def __init__(self, scale):
        super().__init__(4, 4, dtype=torch.float64)
        self.scale = scale
        self.register_state_dict_post_hook(
            lambda _, state, *__: state.update(weight=state["weight"].clone())
        )

    def get_extra_state(self):
        return torch.tensor(self.scale)

    def set_extra_state(self, state):
        self.scale = state.item()


def test_a_module_whose_state_dict_has_copies_gets_the_weights(tmp_path):
    trainer = Scaled(5)
    sync.Publisher(tmp_path).publish(trainer)
    for update in functools.partial(sync.pull, tmp_path), sync.diff(None, trainer).apply:
        update(worker := Scaled(1))
        assert same(worker.weight, trainer.weight) and worker.scale == 5
        worker.scale, worker.set_extra_state = 1, lambda _: None
        with pytest.raises(pulseloco.IncompleteError, match="state_dict has copies"):
            update(worker)


def test_packed_weights_are_not_left_out(tmp_path):
    model = torch.nn.Linear(4, 4)
    model.register_state_dict_post_hook(
        lambda _, state, *__: state.update(_packed_params=(state.pop("weight"), None))
    )
    for call in sync.Publisher(tmp_path).publish, functools.partial(sync.Follower, tmp_path):
        with pytest.raises(pulseloco.ArgumentError, match="_packed_params"):
            call(model)


def test_columns_of_one_tensor_must_not_overlap(tmp_path):
    weights, fused = {"q": np.ones((4, 4)), "k": np.full((4, 4), 2.0)}, np.zeros((4, 8))
    sync.Publisher(tmp_path).publish(weights)
    sync.pull(tmp_path, {"q": fused[:, :4], "k": fused[:, 4:]})
    assert np.array_equal(fused, np.hstack([weights["q"], weights["k"]]))
    with pytest.raises(pulseloco.IncompleteError, match="overlap"):
        sync.pull(tmp_path, {"q": fused[:, :4], "k": fused[:, 3:7]})


def test_an_empty_name_is_no_chain():
    with pytest.raises(pulseloco.ArgumentError, match="empty"):
        sync.Publisher("")
