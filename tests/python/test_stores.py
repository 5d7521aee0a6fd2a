"""Chains in an S3 bucket: their files, their cost, and the command."""

import concurrent.futures
import itertools
import json
import pickle
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pulseloco
import pytest
import s3_server
from buckets import (
    COMMAND,
    command,
    ends_with,
    entry,
    finish,
    model,
    publish,
    pulls,
    python,
    same,
    save,
)
from pulseloco import sync
from pulseloco._storage import stores

GOLDEN = Path(__file__).parents[1] / "golden/version-1"
LARGE = 21 << 20  # elements, of two bytes each


def test_publish_and_pull(bucket):
    assert sync.latest(bucket.url) is None
    reports = publish(bucket.url, range(4), anchor_every=3)
    assert [(r.patches, r.anchors) for r in reports] == [(0, 1), (1, 0), (1, 0), (1, 1)]
    patches = [entry(step, "patch") for step in (1, 2, 3)]
    assert bucket.names() == sorted([".recent", entry(0, "anchor"), entry(3, "anchor"), *patches])
    assert sync.latest(bucket.url + "/") == 3
    weights = model(1)
    report = sync.pull(bucket.url, weights)
    assert (report.step, report.patches, report.anchors) == (3, 2, 0) and same(weights, model(3))
    assert pulls(bucket.url, model(2), 2)
    with pytest.raises(pulseloco.NotFoundError, match="no step 4"):
        sync.pull(bucket.url, weights, 4)
    writes = [each for each in bucket.proxy.requests if each.method == "PUT"]
    assert {each.path for each in writes if each.headers.get("if-none-match") != "*"} == {
        f"/bucket/{bucket.prefix}/.recent"
    }
    for each in writes:
        assert (each.headers.get("cache-control") == "no-cache") == each.path.endswith(".recent")


def test_a_pickled_publisher_goes_on_in_another_process(bucket, tmp_path):
    publisher = sync.Publisher(bucket.url)
    publisher.publish(model(0))
    (tmp_path / "pickle").write_bytes(data := pickle.dumps(publisher))
    assert s3_server.SECRET.encode() not in data and s3_server.KEY_ID.encode() not in data
    code = "import pickle; print(pickle.loads(Path(url).read_bytes()).publish(model(1)).patches)"
    assert finish(python(code, tmp_path / "pickle")) == (0, "1\n", "")
    assert pulls(bucket.url, model(1))


def test_a_restarted_publisher_goes_on_with_patches(bucket):
    publish(bucket.url, [0, 1])
    repeated, added = publish(bucket.url, [1, 2])
    assert (repeated.bytes, added.patches, added.anchors) == (0, 1, 0)
    with pytest.raises(pulseloco.ConflictError, match="other contents"):
        sync.Publisher(bucket.url).publish(model(7), 2)


@pytest.mark.parametrize("folder", ["a b+c", "é%20#*[x]&=~", "user@host:1"])
def test_a_path_is_taken_literally(bucket, folder):
    publish(f"{bucket.url}/{folder}//", [0, 1])
    assert f"{folder}/{entry(1, 'patch')}" in bucket.names()
    assert pulls(f"{bucket.url}/{folder}", model(1))


def test_chains_in_subfolders_and_at_the_root_stay_apart(bucket):
    urls = ["s3://bucket", bucket.url, f"{bucket.url}0", f"{bucket.url}/0", f"{bucket.url}/inner"]
    for last, url in enumerate(urls, 1):
        publish(url, [0, last])
    assert [sync.latest(url) for url in urls] == [1, 2, 3, 4, 5]
    bucket.client.delete(".recent")
    assert sync.latest(bucket.url) == 2 and pulls("s3://bucket/", model(1))


def test_a_large_file_goes_up_in_parts_and_comes_down_in_parallel(bucket, tmp_path):
    proxy, weights = bucket.proxy, model(0, LARGE)
    with proxy.recording() as upload:
        sync.Publisher(bucket.url).publish(weights)
    _, stub, body = bucket.names()
    assert stub == entry(0, "anchor") and body.startswith(entry(0, "body-"))
    assert bucket.read(stub) == bytes(bucket.client.get_range(body, start=0, end=80))
    parts = [int(each.headers["content-length"]) for each in upload if "partNumber" in each.query]
    assert len(parts) == 6 and max(parts) == stores.PART_BYTES

    together, turns = threading.Barrier(4, timeout=15), itertools.count()

    def meet(request):
        if request.range[1] + 1 in range(1 << 20, 5 << 20, 1 << 20):
            together.wait()
            next(turns)
        return proxy.backend(request)

    proxy.inject("GET .*body-", meet, times=100)
    with proxy.recording() as download:
        assert pulls(bucket.url, weights)
    assert next(turns) == 4 and sum(each.received for each in download) < 1.01 * 2 * LARGE
    assert max(each.received for each in download) == 2**20

    folder = bucket.copy_to(tmp_path / "copy")
    assert pulls(folder, weights) and "is whole" in command("verify", folder)
    sync.Publisher(bucket.url, keep=1).publish(model(1))
    assert not [name for name in bucket.names() if name.startswith(entry(0, ""))]


@pytest.mark.parametrize("size", [1, 80_000 << 20, (80_000 << 20) + 1, 5 << 40])
def test_no_upload_has_more_than_ten_thousand_parts(size):
    part = stores.part_size(size)
    assert part * 10_000 >= size and (part == 8 << 20 or (part - 1) * 10_000 < size)


def test_a_follower_fetches_only_its_share(bucket):
    count = 8 << 20
    publish(bucket.url, [0, 1], count)
    wanted = model(1, count)
    quarter = np.zeros(count // 8, np.uint16)
    tensor = np.zeros(count // 2, np.uint16)
    for weights, own, expected in [
        ({"b": sync.Slice(quarter, [count // 4])}, quarter, wanted["b"][count // 4 :]),
        ({"a": tensor}, tensor, wanted["a"]),
    ]:
        follower = sync.Follower(bucket.url, weights, subset=True)
        with bucket.proxy.recording() as requests:
            follower.prepare()
        assert follower.commit().step == 1 and np.array_equal(own, expected[: len(own)])
        assert own.nbytes < sum(each.received for each in requests) < 1.05 * own.nbytes


def test_pruning(bucket):
    publish(bucket.url, range(3), anchor_every=3)
    stale = bucket.read(".recent")
    for name in (entry(1, "claim"), entry(1, "body-0123456789abcdef"), "notes.txt"):
        bucket.client.put(name, b"left over")
    publish(bucket.url, range(3, 8), anchor_every=3, keep=3)
    files = [entry(3, "anchor"), entry(6, "anchor"), *(entry(s, "patch") for s in range(3, 8))]
    assert bucket.names() == sorted([".recent", "notes.txt", *files])
    sync.prune(bucket.url, 1)
    assert bucket.names()[1] == entry(6, "anchor") and "from step 6" in command(
        "verify", bucket.url
    )
    bucket.client.put(".recent", stale)
    weights = model(1)
    assert sync.pull(bucket.url, weights).anchors == 1 and same(weights, model(7))


@pytest.mark.parametrize("state", ["stale", "missing", "empty", "cut", "damaged", "foreign"])
def test_the_file_of_recent_entries_is_only_a_hint(bucket, tmp_path, state):
    publish(bucket.url, range(4))
    good = bucket.read(".recent")
    if state == "missing":
        bucket.client.delete(".recent")
    elif state == "foreign":
        for step in range(6):
            sync.Publisher(tmp_path).publish(model(step, seed=1), step)
        bucket.client.put(".recent", (tmp_path / ".recent").read_bytes())
    else:
        damaged = good[:100] + bytes([good[100] ^ 1]) + good[101:]
        data = {"stale": good[:160], "empty": b"", "cut": good[:200], "damaged": damaged}
        bucket.client.put(".recent", data[state])
    assert sync.latest(bucket.url) == 3 and pulls(bucket.url, model(3))
    assert publish(bucket.url, [4])[0].anchors == 0
    assert bucket.read(".recent")[:-80] == good


@pytest.mark.parametrize("size", [0, 40, 100, None], ids=["empty", "header", "cut", "missing"])
def test_a_pull_goes_round_a_bad_patch(bucket, size):
    publish(bucket.url, range(4), anchor_every=2)
    name = entry(1, "patch")
    if size is None:
        bucket.client.delete(name)
    else:
        bucket.client.put(name, bucket.read(name)[:size])
    weights = model(0)
    with pytest.raises(pulseloco.NotFoundError, match="truncated|no step 1"):
        sync.pull(bucket.url, weights, 1)
    assert sync.pull(bucket.url, weights).anchors == 1 and same(weights, model(3))


def test_a_chain_of_version_1_is_continued(bucket, tmp_path):
    for path in GOLDEN.iterdir():
        bucket.client.put(path.name, path.read_bytes())
    trainer, worker = tmp_path / "trainer", tmp_path / "worker"
    command("pull", GOLDEN, trainer)
    (trainer / "vocab.txt").write_text("added")
    published = command("publish", bucket.url, trainer, "--include", "größe")
    assert "step 3: 1 patch, 0 anchors" in published
    assert "step 3: 3 patches, 1 anchor" in command("pull", bucket.url, worker)
    assert subprocess.run(["diff", "-r", trainer, worker]).returncode == 0
    assert all(bucket.read(path.name) == path.read_bytes() for path in GOLDEN.iterdir())


def test_the_command_takes_urls(bucket, tmp_path):
    trainer, worker = tmp_path / "trainer.safetensors", tmp_path / "worker.safetensors"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    following = [*COMMAND, "pull", bucket.url, worker, "--follow", "--interval=0.05"]
    with subprocess.Popen(following, **pipes) as follower:
        try:
            assert "waiting for a first step" in follower.stderr.readline()
            for step in range(2):
                command("publish", bucket.url, save(trainer, model(step)))
                assert f"pulled step {step}" in follower.stdout.readline()
            silent = threading.Event()
            bucket.proxy.inject("GET", lambda request: silent.set() or bucket.proxy.hang(request))
            assert silent.wait(60)
            follower.send_signal(signal.SIGINT)
            assert follower.communicate(timeout=15) == ("", "") and follower.returncode == 0
        finally:
            follower.kill()
    assert worker.read_bytes() == trainer.read_bytes()
    entries = json.loads(command("inspect", bucket.url, "--json"))["entries"]
    assert [(each["step"], each["kind"]) for each in entries] == [(0, "anchor"), (1, "patch")]
    assert "worker.safetensors is step 1" in command("verify", bucket.url, worker)
    assert "nothing has been published" in command("inspect", f"{bucket.url}/no", status=7)


def test_the_command_writes_no_anchor_for_what_is_pruned(bucket, tmp_path):
    publish(bucket.url, range(5), 40_000, anchor_every=3, keep=1)
    trainer = save(tmp_path / "m.safetensors", model(5, 40_000))
    assert "1 patch, 0 anchors" in command("publish", bucket.url, trainer)


def test_a_file_url_is_a_directory(tmp_path):
    publish((tmp_path / "a b").as_uri(), [0, 1])
    assert pulls(tmp_path / "a b", model(1))
    assert "is whole" in command("verify", (tmp_path / "a b").as_uri())


def upload_steps(client, end):
    """Store the files that a publisher would, without its other requests.

    All but the last 200 steps' files are empty, since a follower has no reason to read them.
    """

    def put(step, kind):
        base = model(step - 1) if kind == "patch" and step >= end - 200 else None
        data = bytes(sync.diff(base, model(step), step=step)) if step >= end - 200 else b""
        client.put(entry(step, kind), data)

    files = [(step, "patch") for step in range(1, end)]
    files += [(step, "anchor") for step in range(0, end, 50)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(put, *zip(*files, strict=True)))


def requests_at(bucket, url, step, folder):
    """Count the requests of each way to get from the step before to this one."""
    publisher, follower = sync.Publisher(url), sync.Follower(url, held := model(step - 1))
    publisher.publish(model(step - 1), step - 1)
    follower.prepare()
    follower.commit()
    worker = folder / f"{step}.safetensors"
    command("pull", url, worker)
    weights, counts = model(step - 1), {}
    for name, call in {
        "publish": lambda: publisher.publish(model(step)),
        "latest": lambda: sync.latest(url),
        "pull": lambda: sync.pull(url, weights),
        "idle pull": lambda: sync.pull(url, weights),
        "follower": lambda: (follower.prepare(), follower.commit()),
        "command": lambda: command("pull", url, worker),
    }.items():
        with bucket.proxy.recording() as requests:
            call()
        counts[name] = len(requests)
        assert sum(each.received for each in requests) < 100_000
    assert same(weights, model(step)) and same(held, weights) and ends_with(worker, weights)
    return counts


def test_following_costs_the_same_at_step_10_and_past_step_10000(bucket, tmp_path):
    """The steps are 10 and 10,010, so that each is as far from its anchor."""
    counts = []
    for step in (10, 10_010):
        url = f"{bucket.url}/{step}"
        upload_steps(bucket.server.client(f"{bucket.prefix}/{step}"), step - 1)
        counts.append(requests_at(bucket, url, step, tmp_path))
        with bucket.proxy.recording() as requests:
            assert pulls(url, model(step))
        counts[-1]["new worker"] = len(requests)
    documented = {"latest": 3, "follower": 6, "idle pull": 10, "pull": 11, "command": 11}
    assert counts == 2 * [documented | {"publish": 14, "new worker": 41}]
