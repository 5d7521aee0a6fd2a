"""Publishing from several ranks, and in the background."""

import contextlib
import fcntl
import functools
import pickle
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pulseloco
import pytest
import torch
import torch.distributed as dist
from pulseloco import sync
from pulseloco.sync import Slice
from pulseloco.sync._sharded import snapshot
from ranks import noise, nudge, run, same, whole
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

OTHER_TYPES = "float8_e8m0fnu float4_e2m1fn_x2 float8_e4m3fnuz float8_e5m2fnuz complex64"


def make(layout):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(1000, 1204), torch.nn.Linear(1204, 1001), torch.nn.Linear(1001, 1)
    )
    model.register_buffer("count", torch.tensor(3))
    model.register_buffer("nothing", torch.zeros(0, 4))
    model[0].weight.data.view(torch.int32)[-1, -1] = -1  # a NaN that casts in more than one way
    if layout != "whole":
        mesh = init_device_mesh("cpu", layout, mesh_dim_names=("replica", "shard", "tensor"))
        if layout[2] > 1:
            parallelize_module(
                model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()}
            )
        if layout[1] > 1:
            fully_shard(model, mesh=mesh["replica", "shard"] if layout[0] > 1 else mesh["shard"])
    return model


def files(chain):
    return {file.name: file.read_bytes() for file in Path(chain).glob("0*")}


def _any_layout(rank, folder):
    # The layout changes at each restart, and the files are those of a trainer that has all weights.
    layouts = [(1, 4, 1), (1, 1, 4), (1, 2, 2), (2, 2, 1)]
    for number, layout in enumerate(layouts):
        for chain, model in ("sharded", make(layout)), ("whole", make("whole")):
            publisher = sync.Publisher(f"{folder}/{chain}", anchor_every=3, keep_float32=["2.bias"])
            for step in range(2 * number + 2):
                nudge(model, step)
                if step >= 2 * number and (chain == "sharded" or rank == 0):
                    report = publisher.publish(model)
                    assert (report.step, report.patches, report.anchors) == (
                        step,
                        step > 0,
                        step % 3 == 0,
                    )
    if rank == 0:
        assert files(f"{folder}/sharded") == files(f"{folder}/whole")


def test_any_layout_gives_the_same_files():
    run(_any_layout, 4)


def _sharded_worker(rank, folder):
    trainer, worker = make((1, 2, 1)), make((1, 1, 2)).bfloat16()
    publisher, follower = (
        sync.Publisher(folder + "/chain"),
        sync.Follower(folder + "/chain", worker),
    )
    for step in range(3):
        nudge(trainer, step)
        publisher.publish(trainer)
        assert follower.prepare().anchors == (step == 0)
        follower.commit()
        assert same(whole(worker[1].weight), whole(trainer[1].weight).bfloat16())
    with pytest.raises(pulseloco.ArgumentError, match="Follower take DTensors"):
        sync.pull(folder + "/chain", worker)


def test_a_worker_may_hold_dtensors():
    run(_sharded_worker, 2)


def _slices_and_failures(rank, folder):
    chain, weight = Path(folder, "chain"), noise(0, (900, 1300), 0.027)
    publisher = sync.Publisher(chain)

    def share(width=650, shape=weight.shape):
        own = Slice(weight[:, 650 * rank :][:, :width], (0, 650 * rank), whole_shape=shape)
        return {"w": own, f"stage {rank}": torch.full((3,), rank)}

    publisher.publish(share())
    weight.sub_(noise(1, weight.shape))
    for weights, step, error, says in (
        (share(width=600), None, pulseloco.ArgumentError, "hold only 1080000 of the 1170000"),
        (share(width=700), None, pulseloco.ArgumentError, "overlap"),
        (share(shape=(900, 1300 + rank)), None, pulseloco.MismatchError, "w is both"),
        (
            share(shape=None if rank else weight.shape),
            None,
            pulseloco.ArgumentError,
            "lacks the whole_shape",
        ),
        (share(), 5 + rank, pulseloco.MismatchError, "different steps"),
        (share(), 0, pulseloco.ConflictError, "with other contents"),
    ):
        with pytest.raises(error, match=says):
            publisher.publish(weights, step)
    assert publisher.publish(share(), 1).anchors == 0
    assert publisher.publish(share(), 1).bytes == 0
    worker = {"w": torch.zeros(900, 1300).bfloat16()} | {
        f"stage {r}": torch.zeros(3).long() for r in range(2)
    }
    assert sync.pull(chain, worker).step == 1
    assert same(worker["w"], weight.bfloat16()) and worker["stage 1"].tolist() == [1, 1, 1]


def test_slices_and_failures_that_all_ranks_share():
    run(_slices_and_failures, 2)


def _full_disk(rank, folder, victim, anchor_every):
    import resource
    import signal

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    model, publisher = make((1, 2, 1)), sync.Publisher(folder + "/chain", anchor_every=anchor_every)
    publisher.publish(model)
    nudge(model, 0)
    room = 500_000 if anchor_every == 1 else 100
    resource.setrlimit(resource.RLIMIT_FSIZE, (room if rank == victim else -1, -1))
    with pytest.raises(pulseloco.FileError, match="too large"):
        publisher.publish(model)
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    assert sync.latest(folder + "/chain") == 0
    assert publisher.publish(model).patches == 1


@pytest.mark.parametrize(("victim", "anchor_every"), [(0, 1), (1, 50)])
def test_a_full_disk_on_one_rank_loses_nothing(victim, anchor_every):
    run(functools.partial(_full_disk, victim=victim, anchor_every=anchor_every), 2)


def _in_the_background(rank, folder):
    chain = Path(folder, "chain")
    model, publisher = make((1, 2, 1)), sync.Publisher(chain, anchor_every=1)
    publisher.publish(model)
    nudge(model, 0)
    wanted = whole(model[1].weight).bfloat16()
    with open(chain / ".lock") as lock:
        if rank == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)  # holds the publishing thread up
        future = publisher.begin_publish(model)
        nudge(model, 1)
        assert not same(whole(model[1].weight).bfloat16(), wanted)
        assert not future.done() and not future.cancel() and sync.latest(chain) == 0
        dist.barrier()
    assert publisher.begin_publish(model).result().step == 2 and future.result().step == 1
    worker = make("whole").bfloat16()
    assert sync.pull(chain, worker, 1).anchors == 1 and same(worker[1].weight, wanted)


def test_training_goes_on_while_a_step_is_published():
    run(_in_the_background, 2)


@pytest.mark.parametrize("next_call", ["publish", "begin_publish", "close"])
def test_a_failure_in_the_background_is_raised_once(tmp_path, next_call):
    publisher, weights = sync.Publisher(tmp_path), {"w": torch.ones(3)}
    publisher.publish({"w": torch.zeros(3)})
    assert isinstance(publisher.begin_publish(weights, 0).exception(), pulseloco.ConflictError)
    publisher.begin_publish(weights, 0)
    with pytest.raises(pulseloco.ConflictError, match="background: step 0 is there already"):
        getattr(publisher, next_call)(*([] if next_call == "close" else [weights]))
    assert publisher.publish(weights).step == 1


def test_a_failure_is_printed_if_the_publisher_is_never_closed(tmp_path):
    sync.Publisher(tmp_path).publish({"w": torch.zeros(3)})
    code = f"""
import numpy, pulseloco.sync
publisher = pulseloco.sync.Publisher({str(tmp_path)!r})
publisher.begin_publish({{"w": numpy.ones(3)}}, 0)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert "ConflictError: publishing failed in the background" in done.stderr


def _parts_and_copies(rank, folder):
    weights = {"w": torch.zeros(1 << 20)}
    publisher = sync.Publisher(folder + "/together", group=dist.group.WORLD)
    with mock.patch("pickle.loads", side_effect=AssertionError):
        publisher.publish(weights)
        weights["w"][12345] = rank
        with pytest.raises(pulseloco.MismatchError, match="different values of w"):
            publisher.publish(weights)
        weights["w"][12345] = 1
        future = publisher.begin_publish(weights, 0)
        assert rank == 1 or isinstance(future.exception(), pulseloco.ConflictError)
        publisher.begin_publish(weights, 0)
        with pytest.raises(pulseloco.ConflictError, match="in the background"):
            publisher.publish(weights)
        assert publisher.publish(weights).step == 1

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "shard"))["shard"]
    for name, part in {
        "stages": {f"layer.{rank}": torch.ones(4)},
        "local shards": {"w": noise(rank, (4,), 1)},
        "meshes": {f"layer.{rank}": DTensor.from_local(torch.ones(4), mesh)},
    }.items():
        publisher = sync.Publisher(f"{folder}/{name}")
        if rank == 0:
            publisher.publish(part)
        dist.barrier()
        for _ in range(2 * rank):
            with pytest.raises(pulseloco.ConflictError, match="rank 0 each publish.*group="):
                publisher.publish(part)
        assert sync.latest(f"{folder}/{name}") == 0
    publisher = sync.Publisher(folder + "/copies")
    for step in range(3):
        assert publisher.publish({"w": noise(step, (4,), 1)}, step).step == step
    dist.barrier()


def test_only_a_model_that_the_ranks_hold_is_published():
    run(_parts_and_copies, 2)


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("name", OTHER_TYPES.split())
def test_every_type_of_safetensors(tmp_path, name, in_background):
    dtype, chain = getattr(torch, name), tmp_path / "chain"
    bits, publisher = torch.randint(0, 120, (1100, 1024), dtype=torch.uint8), sync.Publisher(chain)
    worker, half = torch.zeros_like(bits), torch.zeros(1100, 512, dtype=torch.uint8)
    follower = sync.Follower(chain, {"w": Slice(half.view(dtype), (0, 512 // dtype.itemsize))})
    for _ in range(2):
        base = bits.clone()
        bits[::7, ::9] += 1
        weights = {"w": bits.view(dtype)}
        publisher.begin_publish(weights).result() if in_background else publisher.publish(weights)
        sync.pull(chain, {"w": worker.view(dtype)})
        follower.prepare(), follower.commit()
        assert same(worker, bits) and same(half, bits[:, 512:])

    indices, values = sync.Patch.load(chain / "000000000001.patch").changes(
        {"w": base.view(dtype)}
    )["w"]
    base.view(-1, dtype.itemsize)[indices] = values.view(torch.uint8).view(-1, dtype.itemsize)
    assert same(base, bits)
    subprocess.run(
        [sys.executable, "-m", "pulseloco", "pull", "-q", chain, tmp_path / "m.safetensors"],
        check=True,
    )
    stored = load_file(tmp_path / "m.safetensors")["w"]
    assert (stored.dtype, stored.shape) == (dtype, weights["w"].shape) and same(stored, bits)
    other = torch.float8_e4m3fnuz if dtype != torch.float8_e4m3fnuz else torch.float8_e5m2fnuz
    assert sync.list_tensors(chain) == {"w": (name, weights["w"].shape)}
    for take in (
        functools.partial(sync.pull, chain),
        sync.Patch.load(chain / "000000000000.anchor").apply,
        lambda own: sync.Follower(chain, own).prepare(),
    ):
        with pytest.raises(pulseloco.MismatchError, match="published as .* and is F8_E.M.FNUZ"):
            take({"w": worker.view(other)})
    if dtype.itemsize == 1:
        with pytest.raises(pulseloco.MismatchError, match="published with shape"):
            sync.pull(chain, {"w": worker.view(1024, 1100)})


def _interleaved(rank, folder):
    mesh, weight = init_device_mesh("cpu", (2,)), noise(0, (16, 3), 1).bfloat16()
    rows = weight.view(2, 2, 4, 3)[:, rank].reshape(8, 3)

    def packed(local):
        return {
            "w": DTensor.from_local(
                local, mesh, [_StridedShard(0, split_factor=2)], shape=weight.shape, stride=(3, 1)
            )
        }

    sync.Publisher(folder + "/chain").publish(packed(rows))
    plain, own = {"w": torch.zeros_like(weight)}, torch.zeros_like(rows)
    sync.pull(folder + "/chain", plain)
    follower = sync.Follower(folder + "/chain", packed(own))
    follower.prepare(), follower.commit()
    assert same(plain["w"], weight) and same(own, rows)


def test_shards_that_interleave():
    run(_interleaved, 2)


def _some_ranks(rank, folder):
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("site", "replica", "shard"))
    model = torch.nn.Sequential(torch.nn.Linear(1000, 700), torch.nn.BatchNorm1d(700))
    model[1].running_mean.fill_(rank + 1)
    fully_shard(model, mesh=mesh["replica", "shard"])
    if rank < 2:
        with sync.Publisher(folder + "/chain") as publisher:
            with torch.inference_mode():
                publisher.publish(model)
            failure = mock.patch.object(snapshot, "_copy", side_effect=MemoryError("no room"))
            with (
                failure if rank else contextlib.nullcontext(),
                pytest.raises((MemoryError, pulseloco.PulseError), match="no room"),
            ):
                publisher.publish(model)
            assert publisher.publish(model).patches == 1
            failure = mock.patch("os.preadv", side_effect=OSError("bad sector"))
            with (
                failure if rank else contextlib.nullcontext(),
                pytest.raises(pulseloco.FileError, match="bad sector"),
            ):
                publisher.publish(model)
            assert publisher.publish(model).patches == 1
        mean = {"1.running_mean": torch.zeros(700).bfloat16()}
        follower = sync.Follower(folder + "/chain", mean, subset=True)
        follower.prepare(), follower.commit()
        assert mean["1.running_mean"].unique().tolist() == [1]
    dist.barrier(dist.new_group())
    with pytest.raises(pulseloco.MismatchError, match=r"different values of 0\.weight"):
        sync.Publisher(folder + "/stages", group=dist.group.WORLD).publish(
            {"0.weight": noise(rank, (9, 9))}
        )


def test_some_ranks_publish_without_disturbing_the_rest():
    run(_some_ranks, 4)


def test_threads_and_callbacks_take_turns(tmp_path):
    publisher, weights = sync.Publisher(tmp_path), {"w": noise(0, (1000, 1000))}
    with ThreadPoolExecutor(4) as pool:
        futures = list(pool.map(publisher.begin_publish, [weights] * 8))
    assert sorted(future.result().step for future in futures) == list(range(8))
    last = Future()
    publisher.begin_publish(weights).add_done_callback(
        lambda _: last.set_result(publisher.publish(weights))
    )
    assert last.result(60).step == 9
    assert pickle.loads(pickle.dumps(publisher)).publish(weights).patches == 1
