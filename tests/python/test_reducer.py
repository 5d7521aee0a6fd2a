import pulseloco
import pytest
import torch
import torch.distributed as dist
from pulseloco.torch import OuterOptimizer, Reducer
from ranks import Definition, make_group, noise, run, same

SHAPES = {"a": (200, 90), "b": (5000,), "c": ()}


class Loop:
    def __init__(self, rank):
        self.rank = rank
        self.theta = {name: noise(1, shape, 0.027) for name, shape in SHAPES.items()}
        self.ideal = {name: Definition(each) for name, each in self.theta.items()}
        self.turn = 0

    def draw(self, names, trainers):
        """This rank's pseudo-gradients, in an order of its own, and what they should become."""
        self.turn += 1
        wanted = {
            name: self.ideal[name].reduce(
                {who: noise(10 * self.turn + who, SHAPES[name]) for who in trainers}
            )
            for name in names
        }
        order = names[:: -1 if self.rank else 1]
        grads = {name: noise(10 * self.turn + self.rank, SHAPES[name]) for name in order}
        if "a" in grads:
            grads["a"] = grads["a"].t().contiguous().t()
        return grads, wanted


def check(grads, wanted):
    assert all(same(grads[name], wanted[name]) for name in wanted)


def fragments(rank, folder):
    loop, reducer = Loop(rank), Reducer()
    for names in ["abc", "b", "ca", "b"]:
        grads, wanted = loop.draw(names, range(3))
        reducer.all_reduce(grads, loop.theta)
        check(grads, wanted)
    if rank == 2:
        return
    resumed = Reducer()
    resumed.load_state_dict(reducer.state_dict())
    resumed.regroup(make_group(folder, "pair", rank, 2))
    grads, wanted = loop.draw("abc", range(2))
    resumed.all_reduce(grads, loop.theta)
    check(grads, wanted)


def test_any_subset_across_a_resume_and_a_new_group():
    run(fragments, 3)


def while_training(rank, _):
    loop, reducer = Loop(rank), Reducer()
    first, second = loop.draw("a", range(2)), loop.draw("bc", range(2))
    with reducer.begin(first[0], loop.theta) as pending:
        pending.wait()
    rounds = [reducer.begin(grads, loop.theta) for grads, _ in (first, second)]
    with pytest.raises(pulseloco.StateError, match="a is in a round that is still open"):
        reducer.begin(first[0], loop.theta)
    for tensor in [*loop.theta.values(), *first[0].values()]:
        tensor.add_(rank + 1)
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == 2
    for pending, (grads, wanted) in zip(rounds, (first, second), strict=True):
        pending.commit()
        check(grads, wanted)
    with pytest.raises(pulseloco.StateError, match="has ended"):
        rounds[0].commit()


def test_rounds_overlap_training_and_each_other():
    run(while_training, 2)


def one_rank_errs(rank, _):
    loop, reducer = Loop(rank), Reducer(timeout=30)
    grads, wanted = loop.draw("ab", range(2))
    with pytest.raises(pulseloco.ArgumentError, match="b is torch.bfloat16"):
        reducer.all_reduce(grads | {"b": grads["b"].bfloat16()} if rank else grads, loop.theta)
    with pytest.raises(pulseloco.MismatchError, match="theta differs"):
        reducer.all_reduce(grads, loop.theta | {"b": loop.theta["b"] + rank})
    reducer.all_reduce(grads, loop.theta)
    check(grads, wanted)
    if rank == 0:
        with pytest.raises(pulseloco.PeerTimeoutError):
            pulseloco.torch.connect(timeout=0.3)
    dist.barrier()


def test_one_ranks_mistake_reaches_all():
    run(one_rank_errs, 2)


def test_a_departed_ranks_residuals_are_taken_over():
    stays, leaves = Reducer(), Reducer()
    theta = {"a": torch.ones(2), "b": torch.ones(3)}
    stays.all_reduce({"a": torch.full((2,), 2**-20)}, theta)
    leaves.all_reduce({name: each * 2**-19 for name, each in theta.items()}, theta)
    stays.add_residual(leaves.state_dict())
    residual = stays.state_dict()["residual"]["rank 0"]
    assert residual["a"].tolist() == [3 * 2**-20] * 2 and residual["b"].tolist() == [2**-19] * 3


def saves_last(rank, folder):
    made_early = [Reducer(), OuterOptimizer({"w": torch.ones(2)})]
    store = dist.FileStore(f"{folder}/world", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    unused = [Reducer(), OuterOptimizer({"w": torch.ones(2)})]
    made_early[0].all_reduce({"w": torch.ones(2)}, {"w": torch.ones(2)})
    made_early[1].step()
    for each in made_early:
        each.close()
    dist.barrier()
    dist.destroy_process_group()
    for each in made_early + unused:
        assert list(each.state_dict()["residual"]) == [f"rank {rank}"]
        each.load_state_dict(each.state_dict())


def test_the_rank_outlasts_the_process_group():
    run(saves_last, 2, world=False)


def other_names(rank, _):
    reducer, theta = Reducer(), {name: torch.zeros(4) for name in ("a.bias", "b.bias")}
    name = sorted(theta)[rank]
    grads = {name: torch.ones(4)}
    with pytest.raises(pulseloco.MismatchError, match=r"names or sizes.*0 lists a|1 lists b"):
        reducer.all_reduce(grads, theta)
    frozen = {each: torch.nn.Parameter(torch.zeros(4), each == name) for each in theta}
    with pytest.raises(pulseloco.MismatchError, match="names or sizes: .\\.bias is"):
        OuterOptimizer(frozen).step()

    name = ("a.bias", "module.a._orig_mod.bias")[rank]
    grads = {name: torch.full((4,), 1.0 + rank)}
    reducer.all_reduce(grads, {name: torch.zeros(4)})
    assert grads[name].tolist() == [1.5] * 4
    grads = {"model." * rank + name: torch.full((4,), 1.0 + rank) for name in ("a.w", "b.w")}
    reducer.all_reduce(grads, {name: torch.zeros(4) for name in grads})
    assert all(each.tolist() == [1.5] * 4 for each in grads.values())
    model = torch.nn.ParameterDict({"w": torch.zeros(4), "b": torch.zeros(4)})
    outer = OuterOptimizer(model.named_parameters("policy" * rank), lr=1, momentum=0)
    model["w"].data += 1 + rank
    outer.step()
    assert model["w"].tolist() == [1.5] * 4


def test_ranks_compare_names_but_for_wrappers():
    run(other_names, 2)


@pytest.mark.parametrize("saved, own", [("w", "module.w"), ("a._orig_mod.w", "a.w")])
def test_residuals_follow_their_tensors_into_other_wrappers(saved, own):
    def reduce(reducer, name):
        reducer.all_reduce({name: torch.full((2,), 2**-20)}, {name: torch.ones(2)})

    old, loads, adds = Reducer(), Reducer(), Reducer()
    reduce(old, saved)
    loads.load_state_dict(old.state_dict())
    adds.add_residual(old.state_dict())
    for reducer in (loads, adds):
        reduce(reducer, own)
        reducer.add_residual(old.state_dict())
        residual = reducer.state_dict()["residual"]["rank 0"]
        assert {name: each.tolist() for name, each in residual.items()} == {own: [3 * 2**-20] * 2}


def test_a_second_open_round_does_not_compare_every_pair_of_names():
    comparisons = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    reducer = Reducer()
    halves = [{Name(f"{half}{i}"): torch.ones(1) for i in range(200)} for half in "ab"]
    with reducer.begin(halves[0], halves[0]), reducer.begin(halves[1], halves[1]) as second:
        assert second.commit().elements == 200
    assert len(comparisons) < 4000


def test_a_round_that_is_dropped_is_aborted():
    reducer, theta, grads = Reducer(), {"w": torch.ones(3)}, {"w": torch.full((3,), 2**-20)}
    reducer.begin(grads, theta)
    reducer.all_reduce(grads, theta)
    assert reducer.state_dict()["residual"]["rank 0"]["w"].tolist() == [2**-20] * 3
