"""What publish and diff take from a folder, and who may read the result."""

import json
import os
import subprocess

from checkpoints import COMMAND, Case, model, obey_modes, safetensors

WEIGHTS = safetensors(model(0, 200))
EXTRAS = {
    "training_args.bin": b"SECRET",
    "optimizer.pt": b"SECRET",
    "ds_config.json": b"SECRET",
    "train.py": b"SECRET",
    ".env": b"SECRET",
    "code": {".git": {"config": b"SECRET"}, "config.json": b"SECRET"},
    ".cache": {"tokenizer.json": b"SECRET"},
    "checkpoint-5": {"model.safetensors": WEIGHTS, "config.json": b"SECRET"},
}


def folder(step):
    return {"model.safetensors": safetensors(model(step)), "config.json": b"%d" % step}


def as_json(value):
    return json.dumps(value).encode()


class Selection(Case):
    def send(self, *options, **more):
        """Returns what publish says on stderr."""
        command = [COMMAND, "publish", "chain", "trainer", *options]
        run = subprocess.run(
            command, cwd=self.root, capture_output=True, text=True, timeout=60, **more
        )
        self.assertEqual(run.returncode, 0, run.stderr)
        self.run_command("pull", "chain", "worker")
        return run.stderr

    def expect(self, files):
        self.rewrite("wanted", files)
        self.assertEqual(self.read("worker"), self.read("wanted"))

    def test_only_the_model_is_sent(self):
        adapter = {"adapter_model.safetensors": WEIGHTS, "adapter_config.json": b"{}"}
        files = folder(0) | {
            "tokenizer.model": b"1",
            "chat_template.jinja": b"2",
            "additional_chat_templates": {"tools.jinja": b"3"},
            "qformer_tokenizer": {"tokenizer_config.json": b"{}", "vocab.txt": b"4"},
            "adapters": {"first": adapter},
        }
        for inner in ("", "adapters/first"):
            self.write(f"trainer/{inner}", EXTRAS)
        for saved in ("step_5", "epoch_0"):
            self.write(f"trainer/{saved}", folder(1))
        self.write("trainer", files)
        said = self.send()
        self.expect(files)
        self.assertIn('left out ".cache/", ".env", "adapters/first/.cache/"', said)
        self.assertEqual(self.send("--quiet"), "")

    def test_what_configuration_files_name_is_sent(self):
        code = {"auto_map": {"AutoModel": "net.Net", "AutoTokenizer": ["a/b--words.Slow", None]}}
        files = {
            "config.json": as_json(code | {"limit": float("inf")}),
            "net.py": b"import train\r\nfrom .layers import Layer\r\n",
            "layers.py": b"if True:\n    from .net import Net\n    from .ops import (\n",
            "ops.py": b"",
            "words.py": b"",
            "custom_generate": {"generate.py": b""},
            "model_index.json": as_json({"unet": ["own", "Own"], "noise": ["diffusers", "Noise"]}),
            "unet": {"own.py": b"", "diffusion_pytorch_model.safetensors": WEIGHTS},
            "noise": {"config.json": b"{}"},
            "modules.json": as_json([{"path": ""}, {"path": "1_Dense", "type": "dense.Dense"}]),
            "1_Dense": {"config.json": b"{}", "pytorch_model.bin": b"1"},
            "dense.py": b"",
        }
        self.write("trainer", files)
        self.write("trainer", EXTRAS | {"unet": {"diffusion_pytorch_model.bin": b"2"}})
        self.send()
        self.expect(files)

    def test_include_names_more(self):
        more = {"a [1].txt": b"1", "docs": {"a.md": b"2"}, "logs": {"deep": {"b": b"3"}}}
        self.write("trainer", folder(0) | more | {".gitattributes": b"4"})
        self.write("trainer", EXTRAS | {"docs": {"a.txt": b""}, "logs": {"deep": {".env": b""}}})
        patterns = ["a [1].txt", "*/*.md", "./logs/", ".gitattributes"]
        self.send(*(f"--include={each}" for each in patterns))
        self.expect(folder(0) | more | {".gitattributes": b"4"})
        for pattern in ("absent", "*env", "../trainer/train.py"):
            words = "publish", "chain", "trainer", "--include", pattern
            self.run_command(*words, status=2, says="names nothing")

    def test_a_thousand_odd_names_take_one_line(self):
        self.write("trainer", folder(0) | {f"\x1b[2J%s\n{i:04}": b"" for i in range(1000)})
        said = self.send()
        self.assertRegex(said, r'\Apulseloco: left out "\?\[2J%s\?0000", .* and 988 more;.*\n\Z')

    def test_what_is_left_out_may_be_unreadable_or_endless(self):
        self.write("trainer", folder(0) | {"locked": {"a": b""}, "key": b"", "data": {}})
        self.write("home", {".aws": {"credentials": b""}, "other": folder(1)})
        self.write("trainer/checkpoint-5", folder(1))
        links = {"home": "../home", "self": ".", "data/up": "..", "all": "/", "loop": "loop"}
        for name, target in (links | {"gone": "nowhere", "best": "checkpoint-5"}).items():
            (self.root / "trainer" / name).symlink_to(target)
        os.mkfifo(self.root / "trainer/pipe")
        for name in ("locked", "key"):
            (self.root / "trainer" / name).chmod(0)
        self.assertIn('"locked/"', self.send(preexec_fn=obey_modes))
        self.expect(folder(0))
        words = "publish", "chain", "trainer", "--include=locked"
        self.run_command(*words, status=6, says="locked", preexec_fn=obey_modes)

    def test_a_very_deep_folder_is_an_error(self):
        self.write("trainer", folder(0) | {"a/" * 129: {}})
        self.run_command("publish", "chain", "trainer", "--include=a", status=6, says="deep")

    def test_a_link_must_lead_to_a_models_file(self):
        self.write("trainer", {"model.safetensors": WEIGHTS, ".env": b"1"})
        good = [".cache/hub/blobs/ab12", "base/config.json", "dvc/" + "0f" * 16]
        bad = [".aws/credentials", ".docker/config.json", "key.json", "trainer/.env"]
        for target in good + bad:
            self.write(target, b"1")
            (self.root / "trainer/config.json").symlink_to(f"../{target}")
            if target in bad:
                self.run_command("publish", "chain", "trainer", status=2, says=target)
            self.send(*(["--include=config.json"] if target in bad else []))
            self.expect({"model.safetensors": WEIGHTS, "config.json": b"1"})
            self.remove("trainer/config.json")

    def test_a_folder_of_saved_steps_is_no_model(self):
        self.write("trainer", EXTRAS)
        self.run_command("publish", "chain", "trainer", status=5, says='such as "checkpoint-5"')
        self.assertFalse((self.root / "chain").exists())

    def test_left_out_files_hinder_nothing_and_stay(self):
        self.write("wanted", folder(1) | EXTRAS)
        for name, step in {"old": 0, "new": 1, "worker": 0}.items():
            self.write(name, folder(step) | EXTRAS)
        self.run_command("diff", "old", "new", "-o", "patch")
        self.run_command("verify", "patch", "old", says="its base")
        self.run_command("verify", "patch", "new", says="its result")
        self.run_command("apply", "old", "patch", "-o", "out")
        self.assertEqual(self.read("out"), folder(1))
        self.run_command("publish", "chain", "old")
        self.run_command("publish", "chain", "new", "--base=old", says="1 patch, 0 anchors")
        self.run_command("verify", "chain", "worker", says="is step 0")
        self.run_command("pull", "chain", "worker", says="1 patch, 0 anchors")
        self.run_command("pull", "chain", "worker", says="pulled already")
        self.run_command("apply", "old", "patch", "-o", "old")
        self.assertEqual([self.read("worker"), self.read("old")], [self.read("wanted")] * 2)

    def test_a_chain_that_had_every_file_goes_on_with_patches(self):
        self.write("old", folder(0) | EXTRAS)
        self.write("new", folder(1) | EXTRAS)
        self.run_command("publish", "chain", "old", "--include=*", "--include=.*")
        self.run_command("pull", "chain", "worker")
        self.run_command("publish", "chain", "new", "--base=old", says="1 patch")
        self.run_command("verify", "chain", "worker", says="is step 0")
        self.run_command("pull", "chain", "worker", says="1 patch, 0 anchors")
        files = self.read("worker")
        self.assertEqual({name: files[name] for name in files if name[0] != "."}, folder(1))

    def test_an_included_file_leaves_a_copy_that_skips_the_step_that_removed_it(self):
        self.publish_files(folder(0) | {"prompt.txt": b"1", "edited.txt": b"1"})
        self.write("worker", self.read("trainer") | {"edited.txt": b"2"})
        for step in (1, 2):
            self.publish_files(folder(step))
        self.run_command("pull", "chain", "worker")
        self.expect(folder(2) | {"edited.txt": b"2"})

    def test_a_private_folder_above_the_source_counts_for_a_new_output(self):
        def rights(name):
            return (self.root / name).stat().st_mode & 0o77

        self.write("home/model", folder(0))
        for path in (self.root / "home").rglob("*"):
            path.chmod(0o755 if path.is_dir() else 0o644)
        (self.root / "home").chmod(0o700)
        for words in [
            ["publish", "home/chain", "home/model"],
            ["publish", "chain", "home/model"],
            ["pull", "home/chain", "pulled"],
            ["diff", "home/model", "home/model", "-o", "patch"],
            ["apply", "home/model", "home/chain/000000000000.anchor", "-o", "applied"],
        ]:
            self.run_command(*words, umask=0o022)
        self.assertEqual(set(map(rights, ["chain", "pulled", "patch", "applied"])), {0})
        (self.root / "chain").chmod(0o755)
        self.run_command("publish", "chain", "home/model", umask=0o022)
        self.run_command("pull", "chain", "shared", umask=0o022)
        self.assertEqual([rights("home/chain"), rights("shared/config.json")], [0o55, 0o44])

    def test_a_step_that_shuts_out_the_chains_readers_says_so(self):
        self.write("trainer", folder(0))
        (self.root / "trainer/model.safetensors").chmod(0o600)
        self.assertEqual(self.send(), "")
        (self.root / "chain").chmod(0o755)
        self.assertIn("the step is as private as trainer", self.send())

    def test_nothing_is_more_readable_than_its_source(self):
        files = folder(0) | {"vae": {"model.safetensors": WEIGHTS}}
        for name, mode, rights in [
            ("", 0o755, 0o55),
            ("", 0o700, 0),
            ("vae", 0o750, 0o50),
            ("config.json", 0o640, 0o50),
            ("model.safetensors", 0o600, 0),
        ]:
            self.rewrite("trainer", files | {"key": b""})
            for path in [self.root / "trainer", *(self.root / "trainer").rglob("*")]:
                path.chmod(0o755 if path.is_dir() else 0o600 if path.name == "key" else 0o644)
            (self.root / "trainer" / name).chmod(mode)
            self.rewrite("out", {})
            for words in [
                ["publish", "out/chain", "trainer"],
                ["pull", "out/chain", "out/pulled"],
                ["diff", "trainer", "trainer", "-o", "out/patch"],
                ["apply", "trainer", "out/patch", "-o", "out/applied"],
            ]:
                self.run_command(*words, umask=0o022)
            for path in (self.root / "out").rglob("*"):
                wanted = rights if path.is_dir() else rights & 0o44
                self.assertEqual(path.stat().st_mode & 0o77, wanted, (name, path))
