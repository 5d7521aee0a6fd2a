"""Writes checkpoints as their many writers do, and runs the command."""

import ctypes
import json
import os
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np
import zstandard
from decoder import hash_bytes

COMMAND = os.environ.get("PULSELOCO_COMMAND", "pulseloco")
DTYPES = {"uint16": "BF16", "float32": "F32", "int64": "I64", "uint8": "U8", "bool": "BOOL"}


def model(step, size=40_000):
    """Each step changes about 2% of the weights."""
    random = np.random.default_rng(0)

    def weights(*shape):
        start, drift = (scale * random.standard_normal(shape) for scale in (0.027, 1e-6))
        return ((start + step * drift).astype("f4").view("u4") >> 16).astype("u2")

    return {
        "embed": weights(size // 100, 100),
        "größe.重み": weights(777),
        "norm": np.full(9, 1 + step / 1000, "f4"),
        "steps": np.array(step, "i8"),
        "nothing": np.zeros((0, 4), "u2"),
    }


def safetensors(tensors, metadata=None, *, padding=b"", gap=0, escapes=False, reverse=False):
    header, data = {}, b""
    for name, array in tensors.items():
        data += b"\xaa" * gap
        offsets = [len(data), len(data) + array.nbytes]
        dtype = DTYPES.get(array.dtype.name, "C64")
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    if metadata:
        header["__metadata__"] = metadata
    if reverse:
        header = dict(reversed(header.items()))
    return with_header(json.dumps(header, ensure_ascii=escapes).encode() + padding) + data


def with_header(text):
    return len(text).to_bytes(8, "little") + text


def with_index(patch, change):
    """The patch with another index, and checksums to match."""
    header = list(struct.unpack_from("<8s2I8Q", patch))
    index = zstandard.compress(change(zstandard.decompress(patch[-header[4] :])))
    records = patch[80 : -header[4]]
    header[3:5] = 80 + len(records) + len(index), len(index)
    start = struct.pack("<8s2I7Q", *header[:9], hash_bytes(index))
    return start + struct.pack("<Q", hash_bytes(start)) + records + index


def with_steps(patch, base_step, step):
    """The same patch between other steps."""
    start = patch[:32] + struct.pack("<2Q", base_step, step) + patch[48:72]
    return start + struct.pack("<Q", hash_bytes(start)) + patch[80:]


def contents(path):
    """A file's bytes, or a folder's by their relative paths."""
    if path.is_file():
        return path.read_bytes()
    return {
        str(each.relative_to(path)): each.read_bytes() if each.is_file() else None
        for each in path.rglob("*")
    }


def obey_modes():
    """For preexec_fn. Root gives up CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH and CAP_FOWNER."""
    drop_from_bounding_set = 24
    for capability in (1, 2, 3) if os.geteuid() == 0 else ():
        if ctypes.CDLL(None).prctl(drop_from_bounding_set, ctypes.c_ulong(capability), 0, 0, 0):
            raise OSError("cannot drop a capability")


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = Path(folder.name)

    def tearDown(self):
        self.assertEqual(list(self.root.rglob(".pulseloco-*")), [])

    def write(self, name, what):
        """Bytes, or a dict of them for a folder."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(what, bytes):
            path.write_bytes(what)
            return
        path.mkdir(exist_ok=True)
        for inner, data in what.items():
            self.write(path / inner, data)

    def rewrite(self, name, what):
        """With nothing left of what was there."""
        self.remove(name)
        self.write(name, what)

    def remove(self, name):
        path = self.root / name
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def publish_files(self, what, *options):
        """Every file of a folder, whether or not it is the model's."""
        self.rewrite("trainer", what)
        includes = [f"--include={name}" for name in what] if isinstance(what, dict) else []
        self.run_command("publish", "chain", "trainer", *includes, *options)

    def publish_from_memory(self, steps, *arguments):
        data = b"".join(model(step)["embed"].tobytes() for step in steps)
        trainer = [os.environ["PULSELOCO_TRAINER"], self.root / "chain", *arguments]
        subprocess.run(trainer, input=data, check=True, timeout=60)

    def refuse_pull(self, says):
        before = self.read("worker")
        self.run_command("pull", "chain", "worker", status=8, says=says)
        self.assertEqual(self.read("worker"), before)

    def read(self, name):
        return contents(self.root / name)

    def run_command(self, *arguments, status=0, says="", **options):
        run = subprocess.run(
            [COMMAND, *map(str, arguments)],
            cwd=self.root,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
            **options,
        )
        self.assertEqual(run.returncode, status, run.stderr)
        self.assertIn(says, run.stderr if status else run.stdout)
        return run.stdout
