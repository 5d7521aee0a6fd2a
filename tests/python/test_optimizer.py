import functools
import gc
import io
import os
import signal
import threading
import time
import weakref
from pathlib import Path

import pulseloco
import pytest
import torch
import torch.distributed as dist
from pulseloco.torch import OuterOptimizer
from pulseloco.torch._transport import gloo
from pulseloco.torch._transport import group as _group
from ranks import Definition, make_group, meet, noise, run, same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def make_parameters(device="cpu"):
    shapes = {"matrix": (300, 70), "scalar": (), "empty": (0, 3), "pair": (2,)}
    tensors = {name: noise(1, shape, 0.027) for name, shape in shapes.items()}
    tensors["strided"] = noise(2, (40, 50), 0.027).t()
    return {name: torch.nn.Parameter(tensor.to(device)) for name, tensor in tensors.items()}


class Trainer:
    """With the definition beside it."""

    def __init__(self, name, device="cpu", **options):
        self.name = name
        self.parameters = make_parameters(device)
        self.outer = OuterOptimizer(
            {**self.parameters, "tied": self.parameters["matrix"]}, **options
        )
        self.ideal = {name: Definition(each) for name, each in self.parameters.items()}

    def train(self, turn):
        for each in self.parameters.values():
            each.data -= noise(100 * turn + self.name, each.shape).to(each.device)

    def define(self, turn, trainers):
        for ideal in self.ideal.values():
            ideal.dither = self.outer.dither
            ideal.step(
                {who: ideal.theta - noise(100 * turn + who, ideal.theta.shape) for who in trainers}
            )

    def check(self):
        state = self.outer.state_dict()
        (residual,) = state["residual"].values()
        for name, ideal in self.ideal.items():
            assert same(self.parameters[name], ideal.theta) and same(
                state["theta"][name], ideal.theta
            )
            assert same(state["momentum"][name], ideal.momentum)
            assert same(
                residual[name], ideal.residuals.get(self.name, torch.zeros_like(ideal.theta))
            )

    def run(self, turn, trainers):
        self.train(turn)
        self.outer.step()
        self.define(turn, trainers)
        self.check()


def exact_across_a_resume(rank, _):
    trainer = Trainer(rank)
    for turn in range(3):
        trainer.run(turn, range(3))
    assert 0.03 < trainer.outer.stats.density < 0.2
    trainer.train(3)
    file = io.BytesIO()
    torch.save([trainer.parameters, trainer.outer.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    resumed = Trainer(rank, codec="fast", algorithm="split", offload=True)
    resumed.ideal = trainer.ideal
    for name, each in resumed.parameters.items():
        each.data.copy_(weights[name])
    resumed.outer.load_state_dict(state)
    resumed.outer.step()
    resumed.define(3, range(3))
    resumed.run(4, range(3))
    assert resumed.outer.steps == 5


def test_exact_across_a_resume():
    run(exact_across_a_resume, 3)


def change_the_rule(rank, _):
    trainer = Trainer(rank, dither=1)
    outer, densities = trainer.outer, []
    for turn, dither in enumerate([1, 1 / 16, 0, 4]):
        outer.dither = dither
        trainer.run(turn, range(2))
        densities.append(outer.stats.density)
    assert densities[0] < 0.01 and densities[1] > 0.05
    for name, value, error, words in [
        ("dither", 2, pulseloco.MismatchError, "dither differs"),
        ("gate_scale", 2, pulseloco.ArgumentError, "^rank 1: dither is 4 and gate_scale is 2"),
    ]:
        before = getattr(outer, name)
        setattr(outer, name, value if rank else before)
        with pytest.raises(error, match=words):
            outer.step()
        setattr(outer, name, before)
    trainer.run(4, range(2))
    for value in 3, 1e-50, 1 + 1e-9, "1":
        with pytest.raises(pulseloco.ArgumentError, match="power of two"):
            outer.dither = value
    for name in "timeout", "mu", "every", "overlap", "offload", "average_buffers", "group":
        with pytest.raises(AttributeError, match=f"{name} cannot be set"):
            setattr(outer, name, 1)
    outer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(pulseloco.ArgumentError, match="weight_decay has no effect"):
        outer.step()
    del outer.param_groups[0]["weight_decay"]
    if rank:
        outer = OuterOptimizer(make_parameters())
    outer.regroup(None)
    assert outer.dither == 4 and outer.step().entries_sent < 1000


def test_a_subclass_may_have_attributes_with_the_names_of_settings():
    class Logged(OuterOptimizer):
        def __init__(self, parameters, gate_scale):
            self.gate_scale, self.algorithm = gate_scale, "diloco"
            super().__init__(parameters, gate_scale=gate_scale)

    outer = Logged(make_parameters(), 4)
    outer.step()
    assert (outer.gate_scale, outer.algorithm) == (4, "diloco")


def test_the_rule_may_change_between_steps():
    run(change_the_rule, 2)


def without_tags(rank, _):
    _group.has_tags = lambda _: False
    Trainer(rank).run(0, range(3))


def test_the_all_to_all_that_other_back_ends_take():
    run(without_tags, 3)


def without_streams(rank, _):
    gloo.MOST_RANKS = 2
    trainer = Trainer(rank, algorithm="allgather")
    trainer.run(0, range(3))
    assert trainer.outer.stats.round_trips >= 1.5


def test_the_exchanges_that_large_gloo_groups_take():
    run(without_streams, 3)


def many_messages(rank, _):
    """Far more than there are posted receives, and then some for a rank that has closed."""
    gloo.LARGEST_MESSAGE = gloo.SMALLEST_LIMIT = 4096
    threads = threading.active_count()
    with pulseloco.torch.connect(timeout=3) as comm:
        values = [noise(each, (400_000,), 1.0) for each in range(2)]
        stats = comm.allreduce(values[rank], out=(total := torch.empty(400_000)), op="sum")
        assert same(total, values[0] + values[1]) and stats.round_trips == 1
        if rank == 1:
            with pytest.raises(pulseloco.PeerTimeoutError):
                comm.allreduce(torch.ones(9))
    assert rank == 1 or threading.active_count() == threads
    dist.barrier()


def test_streams_reuse_their_receives_and_leave_the_group_working():
    run(many_messages, 2)


def abort_and_retry(rank, _):
    trainer = Trainer(rank)
    trainer.train(0)
    with trainer.outer.begin() as pending:
        pending.wait()
        with pytest.raises(pulseloco.StateError, match="a round is open"):
            trainer.outer.step()
    if rank == 0:
        trainer.outer.begin().abort()
        dist.barrier()
    else:
        with pytest.raises(pulseloco.AbortedError, match="rank 0"):
            time.sleep(0.3)
            trainer.outer.step()
        dist.barrier()

    spoilt = trainer.parameters["strided"].data
    kept = spoilt[0, 3].item()
    spoilt[0, 3] = float("nan") if rank == 1 else kept
    with pytest.raises(pulseloco.RangeError, match=r"rank 1: strided\.local\[3\] is NaN"):
        trainer.outer.step()
    spoilt[0, 3] = kept
    trainer.outer.step()
    trainer.define(0, range(2))
    trainer.check()


def test_a_round_that_is_aborted_and_retried_equals_a_clean_one():
    run(abort_and_retry, 2)


class Mortal:
    """A group whose rank, once it has a fate, sends its vote only to some ranks, and then dies."""

    fate = None  # the ranks that its vote reaches; with none, its entries reach no rank either
    VOTE_SIZE, KIND_AT, YES = 48, 16, 5

    def __init__(self, group):
        self.group = group

    def send(self, tensors, peer, tag):
        (message,) = tensors
        if Mortal.fate is not None:
            threading.Timer(1.5, os.kill, [os.getpid(), signal.SIGKILL]).start()
            if not Mortal.fate:
                time.sleep(10)
            kind = message[self.KIND_AT - self.VOTE_SIZE]
            if kind == self.YES and peer not in Mortal.fate:
                message[:12].numpy().view("i4")[:] -= self.VOTE_SIZE
        return self.group.send(tensors, peer, tag)


def survive(rank, folder, reaches, dither=0):
    send = gloo.Streams._send
    gloo.Streams._send = lambda self, group, *rest: send(self, Mortal(group), *rest)
    trainer = Trainer(rank, algorithm="allgather", timeout=10, dither=dither)
    trainer.run(0, range(3))
    if rank == 2:
        Mortal.fate = reaches
        trainer.train(1)
        trainer.outer.step()
        time.sleep(10)
    trainer.train(1)
    if rank in reaches:
        trainer.outer.step()
    else:
        with pytest.raises(pulseloco.TransportError):
            trainer.outer.step()
    trainer.outer.regroup(make_group(folder, "survivors", rank, 2))
    if trainer.outer.steps == 1:
        trainer.outer.step()
    trainer.define(1, range(3) if reaches else range(2))
    trainer.check()
    trainer.run(2, range(2))


def killed_mid_round(rank, folder):
    survive(rank, folder, ())


def killed_in_the_vote(rank, folder):
    survive(rank, folder, (1,))


def killed_in_a_dithered_vote(rank, folder):
    """Rank 1 selects its update again alone, and must use its own phases for that."""
    survive(rank, folder, (0,), dither=0.25)


@pytest.mark.parametrize("body", [killed_mid_round, killed_in_the_vote, killed_in_a_dithered_vote])
def test_survivors_lose_nothing(body):
    run(body, 3, killed=[2])


def join(rank, folder):
    trainer = Trainer(rank, group=make_group(folder, "pair", rank - 1, 2) if rank else None)
    for turn in range(2):
        if rank:
            trainer.run(turn, (1, 2))
        else:
            trainer.train(turn)
            trainer.define(turn, (1, 2))
    if rank == 0:
        trainer.outer.lr = 0.1
    trainer.outer.regroup(make_group(folder, "all", rank, 3))
    trainer.check()
    trainer.run(2, range(3))
    assert trainer.outer.steps == 3


def test_a_rank_joins_with_a_zero_residual():
    run(join, 3, world=False)


def restart(rank, folder):
    """Three trainers save, two go on from there, and then three again."""
    trainer = Trainer(rank)
    trainer.run(0, range(3))
    torch.save([trainer.parameters, trainer.outer.state_dict()], f"{folder}/{rank}.pt")
    dist.barrier()
    for ideal in trainer.ideal.values():
        ideal.residuals[0] += ideal.residuals.pop(2)
    if rank < 2:
        weights, state = torch.load(f"{folder}/{rank}.pt")
        trainer.parameters = weights
        trainer.outer = OuterOptimizer(weights, group=make_group(folder, "two", rank, 2))
        trainer.outer.load_state_dict(state)
        departed = torch.load(f"{folder}/2.pt")[1]
        if rank == 0:
            trainer.outer.add_residual(departed)
        trainer.run(1, range(2))
        with pytest.raises(pulseloco.ArgumentError, match="may have been sent since"):
            trainer.outer.add_residual(departed)
        torch.save([trainer.parameters, trainer.outer.state_dict()], f"{folder}/{rank}.new")
    else:
        trainer.define(1, range(2))
    dist.barrier()
    trainer.parameters, state = torch.load(f"{folder}/{rank % 2}.new")
    trainer.outer = OuterOptimizer(trainer.parameters)
    trainer.outer.load_state_dict(state, residual="own" if rank < 2 else "zero")
    trainer.run(2, range(3))


def test_restarts_with_fewer_ranks_and_with_more():
    run(restart, 3)


def catch_up_on_weights_alone(rank, folder):
    trainer = Trainer(rank)
    trainer.run(0, range(2))
    if rank == 1:
        trainer.outer = OuterOptimizer(trainer.parameters)
    trainer.outer.close()
    with pytest.raises(pulseloco.MismatchError, match="momentum differs"):
        trainer.outer.step()
    trainer.outer.regroup(make_group(folder, "again", rank, 2))
    for ideal in trainer.ideal.values():
        del ideal.residuals[1]
    trainer.run(1, range(2))


def test_a_rank_with_the_weights_and_no_momentum_is_refused():
    run(catch_up_on_weights_alone, 2)


def interrupt(rank, _):
    trainer = Trainer(rank)
    trainer.run(0, range(2))
    if rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            trainer.outer.step()
        trainer.check()
    dist.barrier()


def test_ctrl_c_does_not_wait_for_a_late_rank():
    run(interrupt, 2)


def abandoned(tagged, rank, folder):
    """Rank 0 gives up connecting, and the exchange stays in the group long after its timeout."""
    _group.has_tags = lambda _: tagged
    if rank == 0:
        with pytest.raises(pulseloco.PeerTimeoutError):
            pulseloco.torch.connect(timeout=0.05)
        time.sleep(1.5)
    meet(folder, "given up", rank, range(2))
    if rank == 1 and not tagged:  # a closed socket would give another error
        with pytest.raises(pulseloco.PeerTimeoutError):
            pulseloco.torch.connect(timeout=0.5).allreduce(torch.ones(1))
    if tagged:
        dist.all_reduce(total := torch.ones(1))
        assert total == 2
    meet(folder, "done", rank, range(2))


@pytest.mark.parametrize("tagged", [True, False])
def test_an_abandoned_exchange_leaves_the_group_working(tagged):
    run(functools.partial(abandoned, tagged), 2)


def wrapped_weights(wrapper, prefix=""):
    """The wrapper changes the order of the names, and which name of the tied tensor is first."""
    weights = {f"{wrapper}z": torch.zeros(2), f"{wrapper}y": torch.zeros(3), "b": torch.zeros(4)}
    weights["a"] = weights[f"{wrapper}z"]
    weights |= {"module.c": torch.zeros(5), "c": torch.zeros(6)}  # two tensors
    return {prefix + name: each for name, each in weights.items()}


def wrapped_on_one_rank(rank, _):
    weights = wrapped_weights("_orig_mod." * rank, "model." * rank)
    outer = OuterOptimizer(weights, lr=1, momentum=0)
    for each in weights.values():
        each.fill_(len(each) + 2 * rank)
    outer.step()
    if rank == 1:
        outer = OuterOptimizer(weights := wrapped_weights("_orig_mod.", "model."))
    outer.regroup(None)
    outer.step()
    assert all(each.unique().item() == len(each) + 1 for each in weights.values())


def test_ranks_with_different_wrappers_step_and_regroup():
    run(wrapped_on_one_rank, 2)


@pytest.mark.parametrize("saved, own", [("", "_orig_mod."), ("_orig_mod.", "")])
def test_a_state_dict_loads_under_other_wrappers(saved, own):
    old = OuterOptimizer(weights := wrapped_weights(saved), lr=1, momentum=0)
    for each in weights.values():
        each.fill_(len(each))
    old.step()
    new = OuterOptimizer(weights := wrapped_weights(own, "module."))
    new.load_state_dict(old.state_dict())
    new.add_residual(old.state_dict())
    new.load_state_dict(old.state_dict(), residual="zero")
    assert all(each.unique().item() == len(each) for each in weights.values())
    with pytest.raises(pulseloco.ArgumentError, match="theta has an unknown"):
        OuterOptimizer(wrapped_weights(own, "other.")).load_state_dict(old.state_dict())


def shards(rank, _):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("trainers", "shards"))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(300, 7), torch.nn.Linear(7, 1))
    ideal = {name: Definition(each) for name, each in model.named_parameters()}
    fully_shard(model, mesh=mesh["shards"])
    outer = OuterOptimizer(model.named_parameters(), group=mesh["trainers"].get_group())
    inner = torch.optim.AdamW(model.parameters(), 3e-6)
    for turn in range(2):
        model(noise(turn + 10 * (rank // 2), (4, 300), 1)).square().sum().backward()
        inner.step()
        for name, each in model.named_parameters():
            everyone = [torch.empty(each.shape) for _ in range(4)]
            dist.all_gather(everyone, each.detach().full_tensor())
            ideal[name].step({0: everyone[0], 1: everyone[2]})
        assert outer.step().entries_sent > 0
        assert all(
            same(each.full_tensor(), ideal[name].theta) for name, each in model.named_parameters()
        )

    states = [None] * 4
    dist.all_gather_object(states, outer.state_dict())
    outer.load_state_dict(states[rank ^ 2], residual="adopt")
    with pytest.raises(pulseloco.ArgumentError, match="in the same place"):
        outer.load_state_dict(states[rank ^ 1])


def test_fsdp2_shards():
    run(shards, 4)


def test_mistakes_say_what_to_do():
    model = torch.nn.Linear(3, 2)
    for make, words in [
        (lambda: OuterOptimizer(model.named_parameters(), timeout=0), "None for no limit"),
        (lambda: pulseloco.Communicator.alone(timeout=None).allreduce(None), "grad is None"),
        (lambda: OuterOptimizer(model.parameters()), "named_parameters"),
        (lambda: OuterOptimizer({"w": torch.zeros(2).bfloat16()}), "Keep float32 master"),
        (lambda: OuterOptimizer(model.named_parameters(), codec="tiny"), "small, fast"),
        (
            lambda: OuterOptimizer(model.named_parameters(), mantissa_bits=24).step(),
            "mantissa_bits",
        ),
    ]:
        with pytest.raises(pulseloco.ArgumentError, match=words):
            make()
    with pytest.raises(TypeError, match="mantisa_bits"):
        OuterOptimizer(model.named_parameters(), mantisa_bits=0)
    model.bias.requires_grad = False
    assert list(OuterOptimizer(model.named_parameters()).theta) == ["weight"]


def test_an_optimizer_that_is_dropped_is_freed_at_once():
    outer = OuterOptimizer(make_parameters())
    outer.step()
    gc.disable()
    try:
        theta = weakref.ref(outer.theta["matrix"])
        del outer
        assert theta() is None
    finally:
        gc.enable()


def test_another_ranks_checkpoint():
    donor, trainer = Trainer(0), Trainer(1)
    donor.run(0, [0])
    state = donor.outer.state_dict()
    state["residual"] = {"rank 5": state["residual"]["rank 0"]}
    with pytest.raises(pulseloco.ArgumentError, match='residual of rank 5.*residual="zero"'):
        trainer.outer.load_state_dict(state)
    with pytest.raises(pulseloco.ArgumentError, match="momentum lacks empty"):
        trainer.outer.load_state_dict(state | {"momentum": {}}, residual="adopt")
    trainer.check()
    trainer.ideal = donor.ideal
    trainer.outer.load_state_dict(state, residual="zero")
    trainer.check()
    trainer.outer.load_state_dict(state, residual="adopt")
    trainer.name = 0
    trainer.check()


def test_a_stored_state_dict_of_version_1_loads():
    golden = torch.load(Path(__file__).parents[1] / "golden/state-dicts-1.pt", weights_only=True)
    weight = torch.nn.Parameter(golden["weight"].clone())
    outer = OuterOptimizer({"weight": weight}, lr=0)
    outer.load_state_dict(golden["OuterOptimizer"])
    outer.step()
    assert same(weight, golden["stepped"]) and outer.steps == 3
    reducer = pulseloco.torch.Reducer()
    reducer.load_state_dict(golden["Reducer"])
    reducer.all_reduce({"weight": golden["grad"]}, {"weight": golden["weight"]})
    assert same(golden["grad"], golden["reduced"])


def compiled(rank, _):
    weights = {"w": torch.zeros(4)}
    outer, reducer = OuterOptimizer(weights, lr=1, momentum=0), pulseloco.torch.Reducer()

    @torch.compile(backend="eager")
    def train(change):
        weights["w"].add_(change)
        outer.step()
        with reducer.begin({"w": change}, weights) as pending:
            pending.commit()
        return 2 * weights["w"]

    assert [train(torch.ones(4)).tolist() for _ in range(2)] == [[2] * 4, [4] * 4]
    assert outer.theta["w"].tolist() == [2] * 4 and outer.steps == 2


def test_steps_inside_a_compiled_function():
    run(compiled, 2)


def count_collectives(rank, _):
    """Rank 1 is ahead, and no value of its own may be rounded on the way to rank 0."""
    outer = OuterOptimizer(make_parameters(), mantissa_bits=0)
    if rank == 1:
        outer.steps, outer.lr, outer.momentum = 2**53 + 1, 0.1, 1 / 3
    calls = []

    def record(owner, name):
        call = getattr(owner, name)

        def recorded(*arguments, **options):
            calls.append(name)
            return call(*arguments, **options)

        setattr(owner, name, recorded)

    record(pulseloco.Communicator, "allgather")
    record(pulseloco.Communicator, "begin_outer_step")
    record(pulseloco.sync, "broadcast")
    outer.regroup(None)
    assert calls == ["allgather", "broadcast"]
    assert (outer.steps, outer.lr, outer.momentum) == (2**53 + 1, 0.1, 1 / 3)
    for _ in range(2):
        outer.step()
    assert calls[2:] == ["allgather", "begin_outer_step", "begin_outer_step"]


def test_sites_confer_only_on_a_new_connection():
    run(count_collectives, 2)
