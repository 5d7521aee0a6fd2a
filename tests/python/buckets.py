"""Fixtures and helpers for the tests of object stores. conftest.py makes the fixtures known."""

import ctypes
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import loopback_http
import numpy as np
import pytest
import s3_server
from pulseloco import _native, sync
from pulseloco.sync import _chains, _weights

COMMAND = [sys.executable, "-m", "pulseloco"]
_numbers = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def new_seaweed(request):
    """If any test will need the server, start it now, so that it warms up during the others."""
    if s3_server.find_weed() and any("seaweed" in t.fixturenames for t in request.session.items):
        with s3_server.running(warm=False) as server:
            yield server
    else:
        yield None


@pytest.fixture(scope="session")
def seaweed(new_seaweed):
    if new_seaweed is None:
        pytest.skip(s3_server.MISSING)
    new_seaweed.warm_up()
    return new_seaweed


@pytest.fixture
def no_cloud(monkeypatch, tmp_path):
    """Hide the developer's own accounts."""
    for name in os.environ.keys() - s3_server.without_cloud_settings(os.environ).keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


class Bucket:
    """A new chain's URL. pulseloco reaches it through `proxy`, and `client` goes round that."""

    def __init__(self, server, proxy):
        self.server, self.proxy = server, proxy
        self.prefix = f"chains/run-{next(_numbers):04}"
        self.url = f"s3://{s3_server.BUCKET}/{self.prefix}"
        self.client = server.client(self.prefix)

    def names(self):
        return sorted(found["path"] for found in self.client.list().collect())

    def read(self, name):
        return bytes(self.client.get(name).bytes())

    def copy_to(self, folder):
        folder.mkdir()
        for name in self.names():
            (folder / name).write_bytes(self.read(name))
        return folder


@pytest.fixture
def bucket(seaweed, no_cloud, monkeypatch):
    with loopback_http.Server(loopback_http.forward_to(seaweed.port)) as proxy:
        for name, value in (seaweed.environment() | {"AWS_ENDPOINT_URL": proxy.url}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", proxy.url)
        yield Bucket(seaweed, proxy)


def entry(step, kind):
    return f"{step:012}.{kind}"


def model(step, count=4000, seed=0):
    """Incompressible weights, of which one in a thousand changes in each step."""
    random = np.random.default_rng(seed)
    weights = {name: random.integers(0, 2**16, count // 2, np.uint16) for name in "ab"}
    for values in weights.values():
        values[::1000] += np.uint16(step)
    return weights


def blank(like):
    return {name: np.zeros_like(values) for name, values in like.items()}


def same(left, right):
    return left.keys() == right.keys() and all(np.array_equal(left[k], right[k]) for k in left)


def publish(url, steps, count=4000, **options):
    publisher = sync.Publisher(url, **options)
    return [publisher.publish(model(step, count), step) for step in steps]


def publish_from(url, snapshot, weights, step=None, anchor_every=50, keep=0):
    """Publish as a new C program would. A Publisher would first bring its snapshot up to date."""
    old, new = _weights.Weights(snapshot or {}, written=True), _weights.Weights(weights)
    config = _native.ChainConfig(ctypes.sizeof(_native.ChainConfig), anchor_every, keep)
    context = _weights.Context(None)
    return _chains.reported(
        _native.core.pulse_chain_publish,
        context.handle,
        _chains.locate(url),
        old.table if snapshot else None,
        new.table,
        new.count,
        _chains.whole_number("step", step),
        ctypes.byref(config),
    )


def pulls(url, wanted, step=None):
    """Whether a new worker gets these weights."""
    weights = blank(wanted)
    sync.pull(url, weights, step)
    return same(weights, wanted)


def save(path, weights):
    header, offset = {}, 0
    for name, values in weights.items():
        extent = [offset, offset := offset + values.nbytes]
        header[name] = {"dtype": "U16", "shape": values.shape, "data_offsets": extent}
    text = json.dumps(header).encode()
    data = b"".join(values.tobytes() for values in weights.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def ends_with(path, weights):
    return path.read_bytes().endswith(b"".join(values.tobytes() for values in weights.values()))


def command(*arguments, status=0):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def python(code, *arguments):
    """Start a program that has this module's helpers."""
    here = Path(__file__).parent
    prelude = f"import sys; sys.path += {[str(here), str(here.parent / 'support')]}\n"
    prelude += "from buckets import *\nfrom pulseloco import sync\nurl = sys.argv[1]\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", prelude + code, *arguments], text=True, **pipes)


def finish(process):
    """Return the exit status, the output and the errors."""
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    print(errors, file=sys.stderr)  # pytest shows it if the test fails
    return process.returncode, output, errors
