"""Reads runs by docs/run-format.md, with none of the library's code but pulse_apply and anchors."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pulseloco
import pytest
import safetensors.torch
import torch
import xxhash
from pulseloco import sync
from pulseloco._rounds.update import Part, Updater
from pulseloco.torch import OuterOptimizer, join_run
from ranks import _fma, noise, nudge, same

GOLDEN = Path(__file__).parents[1] / "golden/run-1"


def make():
    """The golden run's model, with other values of what is trained."""
    model = torch.nn.Module()
    model.weight = model.tied = torch.nn.Parameter(noise(0, (24, 40), 0.02))
    model.bias, model.scale = (torch.nn.Parameter(noise(1, x, 0.02)) for x in (700, ()))
    model.base = torch.nn.Parameter(torch.arange(6).view(2, 3).bfloat16(), requires_grad=False)
    model.register_buffer("mean", torch.zeros(3))
    return model


def document(text):
    assert text[:28].decode() == f'{{"check":"{xxhash.xxh3_64_hexdigest(text[28:])}",'
    return json.loads(text)


def digest(bits):
    x = bits.reshape(-1).astype(np.uint64)
    x = x + np.arange(1, x.size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for _ in range(4):
        x ^= (x & 0xFFFFFFFF) * np.uint64(0xD1B54A32)
        x = x << 32 | x >> 32
    return int(x.sum())


def values_of(update, tensors):
    """Returns the tensors that an update names, by a step from 0 with a momentum that marks it."""
    parts = [
        Part(x["name"], shape, (0,) * len(shape), torch.zeros(shape), None, torch.ones(shape))
        for x in tensors
        if (shape := tuple(x["shape"])) is not None
    ]
    Updater(1).apply(parts, [update], None, own=0, lr=0, mu=0)
    return {each.name: each.momentum for each in parts if not each.momentum.eq(1).all()}


class Reader:
    def __init__(self, folder):
        self.folder, self.manifest = folder, document((folder / "run.json").read_bytes())
        self.tensors = self.manifest["tensors"]
        self.theta, self.momentum, self.buffers = self.snapshot(0)
        for each in self.tensors:
            assert int(each["digest"], 16) == digest(self.theta[each["name"]].numpy().view("u4"))

    def snapshot(self, number):
        theta, momentum = ({x["name"]: torch.zeros(x["shape"]) for x in self.tensors} for _ in "ab")
        index = sorted(self.folder.glob(f"snapshots/{number:010}-*-0-1.json"))[0]
        for at, part in enumerate(document(index.read_bytes())["parts"]):
            data = (index.parent / f"{number:010}/{index.stem[11:-2]}-{at}").read_bytes()
            assert (len(data), xxhash.xxh3_64_hexdigest(data)) == (part["bytes"], part["hash"])
            sizes = [int(np.prod(shape)) for _, (_, shape) in part.get("blocks", ())]
            if not sizes:
                sync.Patch.from_bytes(data).apply({"buffers": (buffers := torch.zeros(3))})
                continue
            flat = {name: torch.zeros(sum(sizes)) for name in ("theta", "momentum")}
            sync.Patch.from_bytes(data).apply(flat)
            for into, values in zip((theta, momentum), flat.values(), strict=True):
                for (tensor, _), block in zip(part["blocks"], values.split(sizes), strict=True):
                    into[self.tensors[tensor]["name"]].view(-1).copy_(block)
        return theta, momentum, buffers

    def entry(self, entry, fragment):
        """Returns its values by name, and its buffers."""
        tag = xxhash.xxh3_64_hexdigest(entry["site"].encode())
        assert re.fullmatch(rf"updates/\d{{10}}/{tag}-\d+-\d+-\d+-(due|late)", entry["file"])
        line, _, payload = (self.folder / entry["file"]).read_bytes().partition(b"\n")
        header, values = document(line), {}
        assert (header["check"], header["fragment"]) == (entry["check"], fragment)
        assert header["hash"] == xxhash.xxh3_64_hexdigest(payload)
        for size in header["sizes"]:
            values |= values_of(payload[:size], self.tensors)
            payload = payload[size:]
        return values, torch.from_numpy(np.frombuffer(payload, "<f4").copy())

    def take(self, file):
        fragment = (file["count"] - 1) % self.manifest["fragments"]
        members = [(i, x["name"]) for i, x in enumerate(self.tensors) if x["fragment"] == fragment]
        whole = sum((2 * i + 1) * digest(self.theta[x].numpy().view("u4")) for i, x in members)
        assert file.get("theta", f"{whole % 2**64:016x}") == f"{whole % 2**64:016x}"
        entries = [(each["scale"], *self.entry(each, fragment)) for each in file["updates"]]
        for index, name in members:
            lr, mu = file["rates"][file["groups"][index] if "groups" in file else 0]
            mean = sum(scale * values[name] for scale, values, _ in entries) / len(entries)
            self.momentum[name] = mu * self.momentum[name] + mean
            self.theta[name] = _fma(-lr, _fma(mu, self.momentum[name], mean), self.theta[name])
        if len(first := entries[0][2]):
            mean = sum(scale * buffers for scale, _, buffers in entries) / len(entries)
            self.buffers = first if all(same(first, each[2]) for each in entries) else mean

    def replay(self):
        """Returns the number of later snapshots, which it compares."""
        compared = 0
        for path in sorted(self.folder.glob("rounds/*.json")):
            file = document(path.read_bytes())
            assert (file["run"], file["round"]) == (self.manifest["run"], int(path.stem))
            if not file.get("end"):
                self.take(file)
            if list(self.folder.glob(f"snapshots/{path.stem}-*.json")):
                theta, momentum, buffers = self.snapshot(file["round"])
                assert all(same(theta[x], self.theta[x]) for x in theta)
                assert all(same(momentum[x], self.momentum[x]) for x in theta)
                assert same(buffers, self.buffers)
                compared += 1
        return compared

    def matches(self, weights):
        pairs = [
            (self.theta[x["name"]], weights[name]) for x in self.tensors for name in x["saved_as"]
        ]
        return all(same(*pair) for pair in pairs) and same(self.buffers, weights["mean"])


@pytest.fixture
def golden(tmp_path):
    return shutil.copytree(GOLDEN / "run", tmp_path / "run")


def join(folder, site, model, **options):
    run = join_run(folder, site)
    return OuterOptimizer(model, group=run, every=2, overlap=1, average_buffers=True, **options)


def test_the_specification_reads_the_golden_run():
    reader = Reader(GOLDEN / "run")
    assert reader.replay() > 0
    assert reader.matches(safetensors.torch.load_file(GOLDEN / "model.safetensors"))
    base = digest(make().base.view(torch.int16).numpy().view("u2"))
    assert reader.manifest["terms"] == {"the frozen base": f"bfloat16 [2, 3] {base:016x}"}


@pytest.mark.parametrize("start", ["the last snapshot", "the first snapshot", "a checkpoint"])
def test_the_golden_run_opens_and_trains_further(golden, start):
    if start != "the last snapshot":
        for each in sorted(golden.glob("snapshots/*.json"))[1:]:
            each.unlink()
    model = make()
    model.bias.data += 1
    outer = join(golden, "paris", model)
    if start == "a checkpoint":
        outer.add_param_group({"params": [model.scale]})
        outer.load_state_dict(torch.load(GOLDEN / "state.pt"))
    final = safetensors.torch.load_file(GOLDEN / "model.safetensors")
    assert all(same(each, final[name]) for name, each in outer.theta.items())
    for step in range(5):
        nudge(torch.nn.ParameterList([model.weight, model.bias]), step)
        outer.after_inner_step()
    outer.finish()
    reader = Reader(golden)
    reader.replay()
    assert reader.matches(model.state_dict()) and not reader.matches(final)


def test_a_later_version_is_refused_by_name(golden):
    rest = (golden / "run.json").read_bytes()[28:].replace(b'"version":1', b'"version":2')
    check = xxhash.xxh3_64_hexdigest(rest).encode()
    (golden / "run.json").write_bytes(b'{"check":"%s",%s' % (check, rest))
    with pytest.raises(pulseloco.MismatchError, match="format version 2"):
        join(golden, "a", make())
