"""The stored format: the golden files, and the second reader."""

import hashlib
import json
from pathlib import Path

import numpy as np
from checkpoints import Case, model, safetensors, with_index
from decoder import decode

GOLDEN = Path(__file__).resolve().parent.parent / "golden"


def fingerprint(files):
    listing = sorted(
        (path, data and hashlib.sha256(data).hexdigest()) for path, data in files.items()
    )
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]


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

    def test_version_2_stays_readable(self):
        """It has chunks' digests, every label, and an anchor whose body is another file."""
        chain = GOLDEN / "version-2"
        parts = {}
        for step, wanted in enumerate(["1d90d8db6e9fc631", "7234c97e9bf9df34"]):
            (entry,) = chain.glob(f"{step:012}.{'patch' if step else 'body-*'}")
            parts, _ = decode(entry.read_bytes(), parts)
            self.run_command("pull", chain, "m.safetensors", "--step", step)
            stored = self.read("m.safetensors")
            start = 8 + int.from_bytes(stored[:8], "little")
            header = json.loads(stored[8:start])
            for (name, _), data in parts.items():
                first, end = header[name]["data_offsets"]
                self.assertEqual(stored[start + first : start + end], data)
            self.assertEqual(fingerprint({"": stored}), wanted)
        self.assertEqual((header["F4"]["shape"], header["C64"]["shape"]), ([2, 16], [2, 1]))
        self.assertTrue(all(header[name]["dtype"] == name for name, _ in parts))

    def test_the_second_reader_agrees_on_new_patches(self):
        random = np.random.default_rng(1)
        parts = {}
        for step in range(3):
            tensors = model(step, 600_000)
            tensors["wild"] = np.where(
                random.random(500) < 0.1, random.integers(-(2**63), 2**63 - 1, 500), 0
            )
            self.write("new", {"m.safetensors": safetensors(tensors), "config.json": b"%d" % step})
            self.run_command("publish", "chain", "new")
            parts, files = decode(
                self.read(f"chain/{step:012}.{'patch' if step else 'anchor'}"), parts
            )
            self.assertEqual(files, self.read("new"))

    def test_no_path_leads_outside(self):
        self.write("old", {"m.safetensors": safetensors(model(0))})
        self.write("new", {"m.safetensors": safetensors(model(0)), "victim": b"x"})
        self.run_command("diff", "old", "new", "-o", "patch", "--include=victim")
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
