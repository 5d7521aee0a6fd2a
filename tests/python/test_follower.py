"""Followers: a pull in two halves, into weights that are laid out otherwise."""

import contextlib
import copy
import functools
import itertools
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pulseloco
import pytest
import torch
from pulseloco import sync
from pulseloco.sync import Slice
from ranks import make_model, noise, nudge, same

GOLDEN = Path(__file__).parents[1] / "golden"
SHAPES = {"q": (1100, 1030), "k": (64, 1030), "o": (1030, 1100), "embed": (999, 64), "norm": (64,)}


class Trainer:
    def __init__(self, chain, shapes=SHAPES, **options):
        self.weights = {n: noise(i, shape, 0.027) for i, (n, shape) in enumerate(shapes.items())}
        self.publisher = sync.Publisher(chain, **options)
        self.seeds = itertools.count(100)

    def publish(self, steps=1):
        for _ in range(steps):
            for each in self.weights.values():
                each.sub_(noise(next(self.seeds), each.shape))
            self.publisher.publish(self.weights)
        return {name: each.bfloat16() for name, each in self.weights.items()}


def blank(*shape):
    return torch.full(shape, 7, dtype=torch.bfloat16)


def blanks(shapes=SHAPES):
    return {name: blank(*shape) for name, shape in shapes.items()}


def holds(weights, step):
    def holds_one(value, whole):
        if not isinstance(value, Slice):
            return same(value, whole)
        offsets = value.offsets
        box = tuple(slice(at, at + n) for at, n in zip(offsets, value.tensor.shape, strict=True))
        return same(value.tensor, whole[box])

    return all(
        holds_one(each, step[name])
        for name, value in weights.items()
        for each in (value if isinstance(value, list) else [value])
    )


def pull(follower, step=None):
    report = follower.prepare(step)
    assert follower.commit() == report
    return report.patches, report.anchors


def test_only_commit_writes(tmp_path):
    trainer, worker = Trainer(tmp_path), blanks()
    follower = sync.Follower(tmp_path, worker)
    with pytest.raises(pulseloco.NotFoundError):
        follower.prepare()
    before = blanks()
    for steps, route in (1, (0, 1)), (1, (1, 0)), (3, (3, 0)), (0, (0, 0)):
        step = trainer.publish(steps)
        thread = threading.Thread(target=follower.prepare)
        thread.start()
        thread.join()
        assert holds(worker, before)
        shutil.move(tmp_path, away := tmp_path.with_name("away"))
        report = follower.commit()
        shutil.move(away, tmp_path)
        assert holds(worker, step) and (report.patches, report.anchors) == route
        before = step
    with pytest.raises(pulseloco.StateError, match="nothing is prepared"):
        follower.commit()
    follower.close()
    with pytest.raises(pulseloco.StateError, match="closed"):
        follower.prepare()


def test_a_later_prepare_replaces_an_earlier_one(tmp_path):
    trainer = Trainer(tmp_path)
    worker = {"o": Slice(blank(1030, 300), (0, 500))}
    follower = sync.Follower(tmp_path, worker, subset=True)
    steps = [trainer.publish() for _ in range(4)]
    pull(follower, 0)
    follower.prepare(3)
    assert pull(follower, 1) == (1, 0) and holds(worker, steps[1])
    assert pull(follower) == (2, 0) and holds(worker, steps[3])
    assert pull(follower, 2) == (2, 1) and holds(worker, steps[2])


@pytest.mark.parametrize("is_first", [False, True])
def test_commit_refuses_one_changed_bit(tmp_path, is_first):
    trainer, worker = Trainer(tmp_path), blanks()
    worker["o"] = blank(1100, 1030).T
    follower = sync.Follower(tmp_path, worker)
    trainer.publish()
    if not is_first:
        pull(follower)
    step = trainer.publish()
    for name in "q", "o", "norm":
        follower.prepare()
        worker[name].view(torch.int16)[(-1,) * worker[name].ndim] ^= 1
        before = {name: each.clone() for name, each in worker.items()}
        with pytest.raises(pulseloco.WrongBaseError, match=f'"{name}" has changed'):
            follower.commit()
        assert holds(worker, before)
    assert pull(follower) == (1, 1) and holds(worker, step)


def test_parameters_that_are_given_other_memory(tmp_path):
    trainer, worker = make_model(), make_model(seed=1).bfloat16()
    sync.Publisher(tmp_path).publish(trainer)
    follower = sync.Follower(tmp_path, worker)
    sliced = sync.Follower(tmp_path, {"0.weight": Slice(worker[0].weight[:2], (0, 0))}, subset=True)
    follower.prepare(), sliced.prepare()
    worker[0].weight.data = worker[0].weight.data.clone()
    for each in follower, sliced:
        with pytest.raises(pulseloco.WrongBaseError):
            each.commit()
    pull(follower)
    assert sync.digest(worker) == sync.digest(trainer, bfloat16=True)


VIEWS = {
    "data": lambda model: Slice(model[0].weight.data[:8], (0, 0)),
    "view": lambda model: Slice(model[0].weight[:8], (0, 0)),
    "state_dict": lambda model: model.state_dict()["0.weight"],
    "array": lambda model: model[0].weight.detach().numpy(),
}
MOVES = {
    "new data": lambda model: setattr(model[0].weight, "data", model[0].weight.data.clone()),
    "new parameter": lambda model: setattr(model[0], "weight", copy.deepcopy(model[0].weight)),
    "new layer": lambda model: model.__setitem__(0, torch.nn.Linear(8, 12)),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("view", VIEWS)
def test_views_of_memory_that_the_model_has_left(tmp_path, view, move, mode):
    publisher, weight = sync.Publisher(tmp_path, bfloat16=False), torch.zeros(8, 8)
    with mode():
        model = torch.nn.Sequential(torch.nn.Linear(8, 8))
        worker = {"w": VIEWS[view](model)}
        follower = sync.Follower(tmp_path, worker)
        publisher.publish({"w": weight.add_(1)})
        pull(follower)
        assert same(model[0].weight, weight)
        MOVES[move](model)
        publisher.publish({"w": weight.add_(1)})
        for _ in range(2):
            with pytest.raises(pulseloco.PulseError, match="no longer uses|has left"):
                pull(follower)
        worker["w"] = model[0].weight[:8]
        pull(follower)
        assert same(model[0].weight[:8], weight)


@pytest.mark.parametrize(
    "change",
    [
        lambda worker: worker["w"][0].tensor.t_(),
        lambda worker: worker["w"][0].offsets.reverse(),
        lambda worker: worker["w"].append(Slice(blank(4, 4), (0, 0))),
        lambda worker: worker.update(w=blank(8, 8)),
    ],
)
def test_commit_notices_a_mapping_that_has_changed(tmp_path, change):
    Trainer(tmp_path, {"w": (8, 8)}).publish()
    worker = {"w": [Slice(blank(4, 4), [0, 4])]}
    follower = sync.Follower(tmp_path, worker)
    follower.prepare()
    change(worker)
    with pytest.raises(pulseloco.WrongBaseError, match="moved"):
        follower.commit()


def test_a_mapping_may_outlive_its_model(tmp_path):
    model = make_model().bfloat16()
    worker = model.state_dict()
    follower = sync.Follower(tmp_path, worker)
    sync.Publisher(tmp_path).publish(trainer := make_model(seed=1))
    del model
    pull(follower)
    assert sync.digest(worker) == sync.digest(trainer, bfloat16=True)


def test_a_tensor_that_grows(tmp_path):
    publisher, model = sync.Publisher(tmp_path), torch.nn.Embedding(8, 4).bfloat16()
    worker = {"weight": Slice(blank(8, 4), (0, 0))}
    followers = sync.Follower(tmp_path, worker), sync.Follower(tmp_path, model)
    publisher.publish({"weight": torch.ones(8, 4)})
    assert all(map(pull, followers))
    publisher.publish(grown := {"weight": noise(0, (10, 4), 1).bfloat16()})
    for follower in followers * 2:
        with pytest.raises(pulseloco.MismatchError, match="weight"):
            follower.prepare()
    worker["weight"], model.weight = Slice(blank(10, 4), (0, 0)), torch.nn.Parameter(blank(10, 4))
    assert all(map(pull, followers)) and holds(worker, grown) and holds(model.state_dict(), grown)


def test_a_restarted_worker_takes_only_patches(tmp_path):
    trainer = Trainer(tmp_path)
    steps = [trainer.publish() for _ in range(4)]
    assert pull(sync.Follower(tmp_path, steps[0])) == (3, 0) and holds(steps[0], steps[3])
    stage = {"q": steps[2]["q"]}
    assert pull(sync.Follower(tmp_path, stage, subset=True)) == (1, 0) and holds(stage, steps[3])


def tensor_parallel(rank):
    qk, embed = blank(550 + 32, 1030), blank(512, 64)
    weights = {
        "q": Slice(qk[:550], (550 * rank, 0)),
        "k": Slice(qk[550:], (32 * rank, 0), whole_shape=(64, 1030)),
        "o": Slice(blank(1030, 550), (0, 550 * rank)),
        "embed": Slice(embed[: 999 - 512 * rank], (512 * rank, 0)),
        "norm": blank(64),
    }
    return weights, embed


def test_fused_and_padded_shards(tmp_path):
    trainer = Trainer(tmp_path)
    ranks = [tensor_parallel(rank) for rank in range(2)]
    followers = [sync.Follower(tmp_path, weights) for weights, _ in ranks]
    for route in (0, 1), (1, 0), (1, 0):
        step = trainer.publish()
        assert all(pull(follower) == route for follower in followers)
        assert all(holds(weights, step) for weights, _ in ranks)
    assert same(ranks[1][1][487:], blank(25, 64))
    ranks[0][0]["o"].tensor[5, 5] = 1
    assert pull(followers[0]) == (2, 1) and holds(ranks[0][0], step)


@pytest.mark.parametrize("seed", range(12))
def test_random_slices(tmp_path, seed):
    choose = random.Random(seed)
    shape = choose.choice(
        [(1_300_001,), (3, 500_009), (7, 301, 403), (50_000, 1, 13), (2, 3, 5, 7), ()]
    )

    def one():
        ends = [
            sorted(choose.choices(range(n + 1), k=2)) if choose.random() < 0.6 else (0, n)
            for n in shape
        ]
        order = choose.sample(range(len(shape)), len(shape))
        sizes = [ends[dim][1] - ends[dim][0] for dim in order]
        stride = choose.choice([1, 1, 3])
        memory = blank(*sizes, stride)[..., 0].permute([order.index(d) for d in range(len(shape))])
        return Slice(memory, [start for start, _ in ends])

    trainer, worker = Trainer(tmp_path, {"w": shape}), {"w": [one(), one(), one()]}
    follower = sync.Follower(tmp_path, worker)
    for steps in 2, 1, 2:
        step = trainer.publish(steps)
        assert pull(follower)[1] == (sync.latest(tmp_path) == 1) and holds(worker, step)
    trainer.weights["w"].normal_()
    step = trainer.publish()
    pull(follower)
    assert holds(worker, step)


def test_a_long_route_and_a_damaged_file(tmp_path):
    trainer = Trainer(tmp_path, {"w": (300, 200)}, anchor_every=150)
    worker = {"w": Slice(blank(300, 50), (0, 20))}
    follower = sync.Follower(tmp_path, worker)
    step = trainer.publish(140)
    assert pull(follower) == (139, 1) and holds(worker, step)
    trainer.publish(5)
    damaged = tmp_path / "000000000142.patch"
    data = bytearray(damaged.read_bytes())
    data[90] ^= 1
    damaged.write_bytes(data)
    with pytest.raises(pulseloco.NotFoundError, match=r"142\.patch is damaged"):
        follower.prepare()
    assert holds(worker, step)
    step = trainer.publish(7)
    assert pull(follower) == (1, 1) and holds(worker, step)


def test_slices_follow_a_version_1_chain_and_its_continuation(tmp_path):
    """Release 0.1.0 wrote this chain, whose tensor has three chunks."""
    chain = shutil.copytree(GOLDEN / "version-1-chunks", tmp_path / "chain")
    whole = (torch.arange(1100 * 1030) % 7).view(1100, 1030).bfloat16()
    worker = {"q": Slice(blank(100, 1030), (1000, 0))}
    follower, publisher = sync.Follower(chain, worker), sync.Publisher(chain)
    for step in range(4):
        whole[::50, step] += 1
        if step >= 2:
            assert publisher.publish({"q": whole}).anchors == 0
        assert pull(follower, step) == (step > 0, step == 0) and pull(follower, step) == (0, 0)
        assert holds(worker, {"q": whole})
    assert [file.read_bytes()[8] for file in sorted(chain.glob("0*"))] == [1, 1, 2, 2]
    newcomer = {"q": Slice(blank(100, 30), (0, 0))}
    assert pull(sync.Follower(chain, newcomer)) == (3, 1) and holds(newcomer, {"q": whole})


def test_quantised_tensors_and_their_scales(tmp_path):
    master, publisher = noise(0, (256, 512), 0.027), sync.Publisher(tmp_path, bfloat16=False)
    weight, scale = torch.zeros(256, 256, dtype=torch.float8_e4m3fn), torch.zeros(2, 2)
    worker = {"w": Slice(weight, (0, 256)), "scale": Slice(scale, (0, 2))}
    follower = sync.Follower(tmp_path, worker)
    for seed in range(1, 4):
        blocks = master.sub_(noise(seed, master.shape)).view(2, 128, 4, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        step = {"w": (blocks / scales).to(weight.dtype).view(256, 512), "scale": scales.view(2, 4)}
        report = publisher.publish(step)
        pull(follower)
        assert holds(worker, step) and (seed == 1 or report.bytes < master.numel() / 50)


@pytest.mark.parametrize(
    ("worker", "error", "says"),
    [
        ({"k": blank(64, 1030)}, pulseloco.MismatchError, 'the chain has tensor "q"'),
        (blanks() | {"x": blank(1)}, pulseloco.MismatchError, 'the list has tensor "x"'),
        (blanks() | {"k": blank(32, 1030)}, pulseloco.MismatchError, "65920 elements"),
        (blanks() | {"norm": Slice(torch.zeros(8), (0,))}, pulseloco.MismatchError, "8 of F32"),
        (blanks() | {"norm": Slice(blank(8), (57,))}, pulseloco.MismatchError, "8 from 57 on"),
        (blanks() | {"norm": Slice(blank(8, 1), (0, 0))}, pulseloco.MismatchError, "1 dimensions"),
        (
            blanks() | {"k": Slice(blank(1, 1), (0, 0), whole_shape=(1030, 64))},
            pulseloco.MismatchError,
            "shape",
        ),
        (blanks() | {"norm": Slice(blank(8), (-1,))}, pulseloco.ArgumentError, "whole numbers"),
        (blanks() | {"norm": Slice(blank(8), 3)}, pulseloco.ArgumentError, "whole numbers"),
        (blanks() | {"norm": blank(1).expand(64)}, pulseloco.ArgumentError, "stride is 0"),
        (blanks() | {"norm": "text"}, pulseloco.ArgumentError, "norm is a str"),
    ],
)
def test_mappings_that_do_not_fit(tmp_path, worker, error, says):
    Trainer(tmp_path).publish()
    with pytest.raises(error, match=says):
        sync.Follower(tmp_path, worker).prepare()


def test_shared_memory_must_be_tied(tmp_path):
    tied, memory = noise(0, (64,), 1).bfloat16(), blank(96)
    publisher = sync.Publisher(tmp_path)
    publisher.publish({"a": tied, "b": tied})
    with pytest.raises(pulseloco.ArgumentError, match="overlap in memory"):
        sync.Follower(tmp_path, {"a": memory[:64], "b": memory[32:]}).prepare()
    with pytest.raises(pulseloco.ArgumentError, match="overlap in memory"):
        columns = memory.view(8, 12)
        sync.Follower(
            tmp_path, {"a": Slice(columns[:, :8], (0, 0)), "b": Slice(columns[:, 4:], (0, 0))}
        ).prepare()
    follower = sync.Follower(tmp_path, {"a": memory[:64], "b": memory[:64]})
    pull(follower)
    assert same(memory[:64], tied)
    publisher.publish({"a": tied, "b": -tied})
    with pytest.raises(pulseloco.ArgumentError, match="not the same in the chain"):
        follower.prepare()


def test_arrays(tmp_path):
    whole = np.arange(24, dtype=np.float64).reshape(4, 6)
    sync.Publisher(tmp_path).publish({"w": whole})
    memory = np.zeros((3, 4))
    pull(sync.Follower(tmp_path, {"w": Slice(memory.T, (0, 2))}))
    assert np.array_equal(memory.T, whole[:, 2:5])


@pytest.mark.parametrize("shape", [(4, 16, 32), (128, 16), (2048,)])
def test_another_shape_is_refused(tmp_path, shape):
    trainer = {"experts": noise(0, (4, 32, 16), 1).bfloat16()}
    sync.Publisher(tmp_path).publish(trainer)
    for worker in {"experts": blank(*shape)}, {"experts": trainer["experts"].reshape(shape)}:
        before = sync.digest(worker)
        for fill in (
            functools.partial(sync.pull, tmp_path),
            sync.diff(None, trainer).apply,
            sync.diff(None, trainer).changes,
            lambda own: pull(sync.Follower(tmp_path, own)),
        ):
            with pytest.raises(pulseloco.MismatchError, match=r"experts.*\(4, 32, 16\)"):
                fill(worker)
            assert sync.digest(worker) == before
    transposed = blank(4, 16, 32)
    pull(sync.Follower(tmp_path, {"experts": transposed.transpose(1, 2)}))
    assert same(transposed, trainer["experts"].transpose(1, 2))


@pytest.mark.parametrize("wrapped", ["trainer", "its state_dict", "worker", "both"])
def test_wrappers_do_not_stop_a_pull(tmp_path, wrapped):
    def wrap(model):
        model[0] = torch.compile(model[0])
        return torch.compile(torch.nn.DataParallel(model))

    trainer, worker = make_model(), make_model(seed=1).bfloat16()
    plain_names, flat = set(trainer.state_dict()), torch.nn.utils.parameters_to_vector
    trainer = trainer if wrapped == "worker" else wrap(trainer)
    worker = wrap(worker) if wrapped in ("worker", "both") else worker
    sync.Publisher(tmp_path).publish(
        trainer.state_dict() if wrapped == "its state_dict" else trainer
    )
    for update in (
        lambda: sync.pull(tmp_path, worker),
        lambda: pull(sync.Follower(tmp_path, worker)),
        lambda: sync.Patch.load(max(tmp_path.glob("*.patch"))).apply(worker),
    ):
        nudge(trainer, 1)
        assert sync.Publisher(tmp_path).publish(trainer).anchors == 0
        update()
        assert same(flat(worker.parameters()), flat(trainer.parameters()).bfloat16())
    assert (set(sync.list_tensors(tmp_path)) == plain_names) == (wrapped != "its state_dict")


def test_each_step_has_its_layout_checked(tmp_path):
    publisher, weight = sync.Publisher(tmp_path), noise(0, (4, 8), 1).bfloat16()
    publisher.publish({"w": weight})
    follower = sync.Follower(tmp_path, {"w": Slice(blank(2, 4), (0, 0), whole_shape=(4, 8))})
    pull(follower)
    publisher.publish({"w": weight.view(8, 4)})
    with pytest.raises(pulseloco.MismatchError, match=r"shape \(8, 4\)"):
        follower.prepare()


def test_a_chain_that_is_made_anew_under_other_names(tmp_path):
    worker = {"w": blank(3)}
    follower = sync.Follower(tmp_path / "chain", iter(worker.items()))
    for number, name in enumerate(["w", "module.w"]):
        shutil.rmtree(tmp_path / "chain", ignore_errors=True)
        sync.Publisher(tmp_path / "chain").publish({name: torch.full((3,), float(number))})
        assert pull(follower) == (0, 1) and worker["w"].tolist() == [number] * 3


def test_a_tied_module_takes_whichever_names_the_chain_has(tmp_path):
    worker = torch.nn.Sequential(*[torch.nn.Linear(2, 2, bias=False)] * 2).bfloat16()
    follower, publisher = sync.Follower(tmp_path, worker, subset=True), sync.Publisher(tmp_path)
    for number, names in enumerate([["1.weight"], ["0.weight"], ["0.weight", "1.weight"]]):
        publisher.publish({name: torch.full((2, 2), float(number)) for name in names})
        assert pull(follower) and worker[0].weight[0, 0] == number
    publisher.publish({"0.weight": torch.zeros(2, 2), "1.weight": torch.ones(2, 2)})
    with pytest.raises(pulseloco.ArgumentError, match="not the same in the chain"):
        follower.prepare()
