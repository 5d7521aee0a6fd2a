"""The stored format: the golden files, and the second reader."""

import hashlib
import struct
from pathlib import Path

import numpy as np
import zstandard
from checkpoints import Case, model, safetensors
from decoder import decode, hash_bytes

GOLDEN = Path(__file__).resolve().parent.parent / "golden"


def fingerprint(files):
    listing = sorted(
        (path, data and hashlib.sha256(data).hexdigest()) for path, data in files.items()
    )
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]


def with_index(patch, change):
    """The patch with another index, and checksums to match."""
    header = list(struct.unpack_from("<8s2I8Q", patch))
    index = zstandard.compress(change(zstandard.decompress(patch[-header[4] :])))
    records = patch[80 : -header[4]]
    header[3:5] = 80 + len(records) + len(index), len(index)
    start = struct.pack("<8s2I7Q", *header[:9], hash_bytes(index))
    return start + struct.pack("<Q", hash_bytes(start)) + records + index


class Format(Case):
    def test_version_1_stays_readable(self):
        chain = GOLDEN / "version-1"
        parts = {}
        for step, wanted in enumerate(["e128cac87a1bf5db", "d42717cd912a53fb", "f9139e3e943db8ac"]):
            entry = chain / f"{step:012}.{'patch' if step else 'anchor'}"
            parts, files = decode(entry.read_bytes(), parts)
            self.run_command("pull", chain, "worker", "--step", step)
            self.assertEqual(self.read("worker"), files)
            self.assertEqual(fingerprint(files), wanted)

    def test_the_second_reader_agrees_on_new_patches(self):
        random = np.random.default_rng(1)
        parts = {}
        for step in range(3):
            tensors = model(step, 600_000)
            tensors["wild"] = np.where(
                random.random(500) < 0.1, random.integers(-(2**63), 2**63 - 1, 500), 0
            )
            self.write("new", {"m.safetensors": safetensors(tensors), "step": b"%d" % step})
            self.run_command("publish", "chain", "new")
            parts, files = decode(
                self.read(f"chain/{step:012}.{'patch' if step else 'anchor'}"), parts
            )
            self.assertEqual(files, self.read("new"))

    def test_no_path_leads_outside(self):
        self.write("old", {"m.safetensors": safetensors(model(0))})
        self.write("new", {"m.safetensors": safetensors(model(0)), "victim": b"x"})
        self.run_command("diff", "old", "new", "-o", "patch")
        patch = self.read("patch")

        def apply_with(path, status, says):
            self.write("forged", with_index(patch, lambda index: index.replace(b"victim", path, 1)))
            self.run_command(
                "apply", "old", "forged", "-o", "out", "--force", status=status, says=says
            )

        for path in [
            b"../victim",
            bytes(self.root / "victim"),
            b"a/../../victim",
            b"",
            b".",
            b"a//b",
        ]:
            apply_with(path, 5, "a path leads outside")
        apply_with(b"m.safetensors", 6, "File exists")
        self.assertEqual(
            {path.name for path in self.root.iterdir()}, {"old", "new", "patch", "forged"}
        )
        apply_with(b"..victim", 0, "")
        self.assertEqual(self.read("out/..victim"), b"x")
