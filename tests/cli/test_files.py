"""diff, apply, inspect and verify."""

import json
import os
import pty
import resource
import subprocess

import numpy as np
from checkpoints import COMMAND, Case, model, safetensors, with_header


class Files(Case):
    def round_trip(self, *options):
        self.run_command("diff", "old", "new", "-o", "patch", *options)
        self.run_command("apply", "old", "patch", "-o", "out")
        self.assertEqual(self.read("out"), self.read("new"))
        return json.loads(self.run_command("inspect", "--json", "patch"))

    def make_patch(self):
        self.write("old", safetensors(model(0)))
        self.write("new", safetensors(model(1)))
        self.run_command("diff", "old", "new", "-o", "patch", "--step", 8)

    def test_any_way_of_writing_a_file_comes_back(self):
        ways = [{}, {"padding": b"   "}, {"padding": b"\0"}, {"gap": 3}, {"escapes": True}]
        for i, way in enumerate([*ways, {"reverse": True}]):
            self.write("old", safetensors(model(0), {"step": "0"}, **ways[i - 1]))
            self.write("new", safetensors(model(1), {"step": "1\0"}, **way) + b"\n" * i)
            self.assertLess(self.round_trip()["bytes"], 2000)

    def test_tensors_are_added_removed_reshaped_and_retyped(self):
        old, new = model(0, 1_200_000), model(1, 1_200_000)
        new["embed"] = new["embed"].reshape(100, -1)
        new["norm"] = new["norm"][:5]
        new["odd type"] = np.arange(7, dtype="c8")
        new["steps"] = np.array(True)
        del new["größe.重み"]
        self.write("old", safetensors(old))
        self.write("new", safetensors(dict(reversed(new.items()))))
        report = self.round_trip()
        tensors = {tensor["name"]: tensor for tensor in report["tensors"]}
        self.assertEqual(
            tensors["embed"]["changed"], (old["embed"].ravel() != new["embed"].ravel()).sum()
        )
        self.assertEqual(tensors["embed"]["shape"], [100, 12000])
        self.assertEqual(
            {name for name in tensors if tensors[name]["added"]}, {"norm", "odd type", "steps"}
        )
        self.assertEqual(report["removed_tensors"], ["größe.重み"])
        self.assertLess(report["bytes"], tensors["embed"]["changed"])

    def test_files_without_tensors(self):
        self.write("old", with_header(b"{}"))
        self.write("new", safetensors({}, {"a": "b"}))
        self.assertEqual(self.round_trip()["tensors"], [])

    def test_a_sharded_folder_of_links(self):
        old, new = model(0), model(1)
        same = {"tokenizer.json": os.urandom(50_000), "empty": b"", "._a.safetensors": b"x"}
        self.write(
            "blobs", {"1": safetensors(old), "vae": {"a.safetensors": safetensors(model(0, 500))}}
        )
        self.write("old", {"gone.txt": b"1", "config.json": b"{}", **same})
        (self.root / "old/model.safetensors").symlink_to("../blobs/1")
        (self.root / "old/vae").symlink_to("../blobs/vae")
        shards = {
            "model.safetensors": safetensors({"embed": new.pop("embed")}),
            "vae": {"a.safetensors": safetensors(model(1, 500))},
            "2 of 2.safetensors": safetensors(new),
        }
        self.write(
            "new", {"config.json": b"{ }", "é": {"hollow": {}}, "run": b"#!", **shards, **same}
        )
        (self.root / "new/run").chmod(0o755)
        report = self.round_trip("--include=*", "--include=._*")
        self.assertLess(report["bytes"], 4000)
        self.assertEqual(report["removed_files"], ["gone.txt"])
        self.assertTrue(os.access(self.root / "out/run", os.X_OK))

        blobs = self.read("blobs")
        self.run_command("apply", "old/", "patch", "-o", "old/")
        self.assertEqual((self.read("old"), self.read("blobs")), (self.read("new"), blobs))

    def test_other_files_are_never_lost(self):
        self.write("old", {"m.safetensors": safetensors(model(0))})
        self.write("new", {"m.safetensors": safetensors(model(1)), ".git": {"big": b"x"}})
        self.write("out", {"vocab.txt": b"mine"})
        self.run_command("diff", "old", "new", "-o", "new/m.safetensors", status=8, says="an input")
        self.run_command("diff", "old", "new", "-o", "patch")
        self.run_command("apply", "old", "patch", "-o", "patch", status=8, says="an input")
        self.run_command("apply", "old", "patch", "-o", "out", status=8, says="vocab.txt")
        self.assertEqual(self.read("out"), {"vocab.txt": b"mine"})
        self.run_command("apply", "old", "patch", "-o", "out", "--force")
        self.assertEqual(self.read("out"), {"m.safetensors": safetensors(model(1))})

    def test_refusals_are_named_and_write_nothing(self):
        self.make_patch()
        patch = self.read("patch")
        self.write("out", b"as it was")
        self.write("other", safetensors(model(2)))
        self.write("more", safetensors({**model(0), "extra": np.zeros(1, "f4")}))
        self.write("cut", patch[:-1])
        self.write("damaged", patch[:200] + bytes([patch[200] ^ 1]) + patch[201:])
        for base, given, status, says in [
            ("other", "patch", 3, 'wrong base: tensor "embed"'),
            ("more", "patch", 3, "wrong base"),
            ("new", "patch", 4, "already applied: these weights are its result, step 8"),
            ("old", "cut", 5, "cut is truncated"),
            ("old", "damaged", 5, "damaged is damaged"),
            ("old", "new", 5, "new is not a pulseloco patch"),
            ("patch", "old", 5, "it is a pulseloco patch"),
            ("absent", "patch", 6, "cannot open absent"),
        ]:
            self.run_command("apply", base, given, "-o", "out", status=status, says=says)

        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

        self.run_command(
            "apply", "old", "patch", "-o", "out", status=6, says="write out", preexec_fn=limit
        )
        self.assertEqual(self.read("out"), b"as it was")

    def test_bad_checkpoints_are_explained(self):
        def entry(shape, offsets):
            return {"dtype": "F32", "shape": shape, "data_offsets": offsets}

        def file(**header):
            return with_header(json.dumps(header).encode()) + bytes(8)

        for data, says in [
            (b"", "shorter than 8 bytes"),
            (b"version https://git-lfs", "git lfs pull"),
            (safetensors(model(0))[:-1], "may be truncated"),
            (with_header(b"{,"), "not a JSON object"),
            (with_header(b"[" * 100_000), "nested more than 64"),
            (file(a=entry([3], [0, 8])), "does not fit"),
            (file(a=entry([2**62, 4], [0, 0])), "does not fit"),
            (file(a=entry([2], [0, 8]), b=entry([1], [4, 8])), "overlaps"),
            (file(a=7), "lacks a valid dtype"),
            ({"config.json": b"{}"}, "holds no .safetensors"),
        ]:
            name = "bad" if isinstance(data, bytes) else "folder"
            self.write(name, data)
            self.run_command("diff", name, name, "-o", "patch", status=5, says=says)
        (self.root / "folder/vocab.txt").symlink_to("nowhere")
        self.run_command(
            "diff", "folder", "folder", "-o", "patch", status=6, says="link to nothing"
        )

    def test_verify(self):
        self.make_patch()
        self.write("other", safetensors(model(2)))
        self.run_command("verify", "patch", says="patch is whole")
        self.run_command("verify", "patch", "old", says="old is its base")
        self.run_command("verify", "patch", "new", says="new is its result")
        self.run_command("verify", "patch", "other", status=3, says="wrong base")
        self.run_command("inspect", "patch", says="a patch from step 7")

    def test_usage(self):
        self.run_command("--version", says="pulseloco 0.")
        self.run_command("--help", says="Exit status")
        self.run_command("pull", "-h", says="--follow")
        self.run_command(status=2, says="usage:")
        self.run_command("dif", status=2, says="not a command")
        self.run_command("diff", "a", "b", status=2, says="-o PATCH")
        self.run_command("diff", "a", "b", "-o", "c", "--keep=1", status=2, says="not an option")
        self.run_command("pull", "a", "b", "--step=-1", status=2, says="a whole number")
        self.run_command("inspect", "--", "-x", status=6, says="cannot open -x")

    def test_the_password_of_a_url_is_never_printed(self):
        self.write("m", safetensors(model(0)))
        starts = " none://", "\tnone://", "none:/", "'none://", "none://", "a/none:/", "none//", ""
        for start in starts:
            url = f"{start}user:SECRET@place/run"
            for words in [
                [url],
                ["publish", url, "m"],
                ["pull", url, "out", "--follow"],
                ["pull", "chain", url],
                ["inspect", url],
                ["inspect", f"--chain={url}"],
                ["diff", "m", "m", "-o", url],
                ["publish", "chain", "m", "--include", url],
            ]:
                run = subprocess.run(
                    [COMMAND, *words], cwd=self.root, capture_output=True, timeout=60
                )
                self.assertEqual(run.returncode, 2, words)
                self.assertNotIn(b"SECRET", run.stdout + run.stderr)
        self.assertEqual(os.listdir(self.root), ["m"])

    def test_control_characters_never_reach_the_terminal(self):
        name, shown = "é重\x1b[2J\x7f\x9b\n€😀", "é重?[2J???€😀"
        for step in range(3):
            self.write(f"{name}{step}", safetensors({name: model(step)["embed"]}))
        old, new, other = (f"{name}{step}" for step in range(3))
        self.run_command("diff", old, new, "-o", name, says=f"{shown}: ")
        self.run_command("inspect", name, says=f" {shown}\n")
        self.run_command("verify", name, old, says=f"{shown}0 is its base")
        self.run_command("apply", other, name, "-o", "out", status=3, says=f'tensor "{shown}"')
        self.run_command("inspect", os.fsdecode(b"a\x9bb"), status=6, says="cannot open a?b")
        for words in [[name], [f"--{name}"], ["pull", f"--step={name}"]]:
            self.run_command(*words, status=2, says=shown)
        report = self.run_command("inspect", "--json", name)
        self.assertEqual(json.loads(report)["tensors"][0]["name"], name)
        self.assertIn("é重\\u001B[2J\\u007f\\u009b\\n€😀", report)

    def test_the_bar_is_drawn_only_on_a_terminal(self):
        self.make_patch()
        command = [COMMAND, "apply", "old", "patch", "-o", "out"]
        piped = subprocess.run(command, cwd=self.root, capture_output=True, check=True)
        self.assertEqual(piped.stderr, b"")
        screen, terminal = pty.openpty()
        subprocess.run(command, cwd=self.root, stdout=terminal, stderr=terminal, check=True)
        self.assertIn(b"% of ", os.read(screen, 4096))
        os.close(screen)
        os.close(terminal)
