"""What pull and apply may replace or remove, and what they keep."""

import json
import os

import numpy as np
from checkpoints import Case, model, obey_modes, safetensors

OTHER = safetensors({"other": np.ones(8, "f4")})


def folder(step, **more):
    return {"model.safetensors": safetensors(model(step) | more), "config.json": b"%d" % step}


def embed(step):
    return safetensors({"embed": model(step)["embed"]})


class Overwrite(Case):
    def pull(self, *options, **more):
        self.run_command("pull", "chain", "worker", *options, **more)

    def test_another_model_is_not_replaced(self):
        own = model(0)
        for tensors, says in [
            ({"other": own["norm"]}, '"other" is not in the'),
            (own | {"frozen": own["norm"]}, '"frozen" is not in the'),
            (own | {"embed": own["embed"].astype("f4")}, '"embed" is F32, but BF16'),
            (own | {"embed": own["embed"][:3]}, "300 of BF16, but 40000 of BF16"),
        ]:
            for wrap in (lambda data: data, lambda data: {"model.safetensors": data}):
                self.remove("chain")
                self.publish_files(wrap(safetensors(own)))
                self.rewrite("base", wrap(safetensors(model(1))))
                self.run_command("diff", "base", "trainer", "-o", "patch")
                self.rewrite("worker", wrap(safetensors(tensors)[:-1]))
                self.refuse_pull(says)
                self.rewrite("worker", wrap(safetensors(tensors)))
                self.run_command("apply", "base", "patch", "-o", "worker", status=8, says=says)
                self.refuse_pull(says)
                self.pull("--force")
                self.assertEqual(self.read("worker"), self.read("trainer"))

    def test_weights_from_memory_do_not_replace_another_model(self):
        self.publish_from_memory([0], "lora_A")
        self.write("worker", folder(0))
        self.refuse_pull("is not in the chain")
        anchor = "chain/000000000000.anchor"
        self.run_command("apply", "worker", anchor, "-o", "worker", status=8, says="not in the")
        self.assertEqual(self.read("worker"), folder(0))

    def test_files_that_the_chain_never_had_are_not_removed(self):
        self.publish_files(folder(0) | {"vocab.txt": b"the trainer's"})
        self.publish_files(folder(1))
        copy = safetensors(model(0))
        for name, data in {
            "model-best.safetensors": copy,
            "model-00001-of-00001.safetensors": copy,
            "model-2.safetensors": b"unreadable",
            "adapter.safetensors": OTHER,
            "backup": {"model.safetensors": copy},
            "model.safetensors.index.json": b'{"weight_map": {"other": "x"}}',
            "vocab.txt": b"the worker's",
        }.items():
            self.rewrite("worker", folder(0) | {name: data})
            self.refuse_pull(name)
        self.rewrite("worker", folder(0))
        for target in ("config.json", "nowhere", "../trainer"):
            (self.root / "worker/link.jinja").symlink_to(target)
            self.refuse_pull("link")
            (self.root / "worker/link.jinja").unlink()
        self.write("worker/vocab.txt", b"the trainer's")
        self.pull()
        self.assertEqual(self.read("worker"), folder(1))

    def test_a_file_of_another_kind_is_not_replaced(self):
        self.publish_files(embed(0))
        for name, data in {"notes.txt": b"not a model at all", "model": b"PK\3\4" * 9}.items():
            self.write(name, data)
            self.run_command("pull", "chain", name, status=8, says="add --force")
            self.assertEqual(self.read(name), data)

    def test_the_chains_own_model_is_mended(self):
        self.publish_files(folder(1))
        whole = safetensors(model(0))
        shards = {"embed": "model-00001-of-00002.safetensors", "norm": "model-2.safetensors"}
        sharded = {file: safetensors({name: model(0)[name]}) for name, file in shards.items()}
        sharded["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
        damaged = [whole, whole[:-9], whole[:30], b"", bytes(len(whole)), whole[:-1] + b"!"]
        for files in [*({"model.safetensors": data} for data in damaged), sharded]:
            self.rewrite("worker", files | {"config.json": b"edited"})
            self.pull()
            self.assertEqual(self.read("worker"), folder(1))

    def test_tensors_may_come_go_and_change_size_or_type(self):
        extras = [{"a": np.ones(3, "f4")}, {"a": np.ones(5, "f4")}, {"a": np.ones(5, "u2")}, {}]
        steps = [folder(step, **extra) for step, extra in enumerate(extras)]
        for step in steps:
            self.publish_files(step)
        for start, goal in [(0, 1), (0, 2), (1, 3), (3, 0), (2, 1)]:
            self.rewrite("worker", steps[start])
            self.write("worker/model.safetensors", steps[start]["model.safetensors"][:-1])
            self.pull("--step", goal)
            self.assertEqual(self.read("worker"), steps[goal])

        for step in (4, 5):
            self.publish_files(folder(step, a=np.ones(step * 9, "f4")), "--keep=1")
        self.rewrite("worker", steps[0])
        self.refuse_pull('"a" is 3 of F32, but 45 of F32')  # no kept step has that size
        self.rewrite("worker", folder(4, a=np.ones(36, "f4")))
        self.pull()
        self.assertEqual(self.read("worker"), self.read("trainer"))

        self.publish_files(folder(6), "--keep=1")
        self.write("other", folder(0, a=np.ones(7, "u2")))
        self.run_command("pull", "chain", "other", status=8, says='"a" is not in the chain')
        self.pull()
        self.assertEqual(self.read("worker"), folder(6))

    def test_an_unknown_type_stays(self):
        def file(step, **more):
            data = safetensors({"t": model(step)["embed"].view("u1"), **more})
            return data.replace(b'"U8", ', b'"F4", ', 1)

        self.publish_from_memory([1], "t", "U8")
        self.write("worker", file(0))
        self.pull()
        self.assertEqual(self.read("worker"), file(1))
        self.pull(says="pulled already")
        self.write("worker", file(0)[:-1])
        self.refuse_pull("is F4, but U8")

    def test_hidden_files_and_caches_stay(self):
        mine = {
            ".git": {"HEAD": b"1"},
            ".cache": {"huggingface": {"x.safetensors": b"half", "empty": {}}},
            "__pycache__": {"a.pyc": b"2"},
        }
        code = {"code": {"a.py": b"3"}, ".gitattributes": b"4"}
        self.publish_files(folder(0) | code)
        self.pull()
        self.write("worker", mine | {"code": {"__pycache__": {"a.pyc": b"5"}}})
        (self.root / "worker/.cache/link").symlink_to("nowhere")
        self.write("wanted", folder(1) | mine | {"code": {"__pycache__": {"a.pyc": b"5"}}})
        self.pull(says="pulled already")
        self.publish_files(folder(1))
        self.run_command("diff", "trainer", "trainer", "-o", "patch")
        self.pull(says="1 patch, 0 anchors")
        self.pull(says="pulled already")
        self.remove("worker/.gitattributes")  # which needs extended attributes to go
        self.run_command("verify", "chain", "worker", says="is step 1")
        self.run_command("apply", "worker", "patch", "-o", "worker", "--force")
        self.assertEqual(self.read("worker"), self.read("wanted") | {".cache/link": None})

    def test_a_workers_hidden_files_stay_whatever_the_chain_has(self):
        def theirs(step):
            hidden = {".env": b"%d" % step, ".same": b"1", ".link": {"a": b"1"}, ".folder": b"1"}
            return folder(step) | hidden | {".cache": {"clash": b"1", "new": b"1"}}

        mine = {".env": b"mine", ".same": b"1", ".folder": {"a": b"2"}, ".cache": {"clash": b"2"}}
        self.write("elsewhere", {"a": b"2"})
        for step in (theirs(0), theirs(1), folder(2)):
            self.publish_files(step)
        for options in ([], ["--force"]):
            self.rewrite("worker", mine)
            (self.root / "worker/.link").symlink_to("../elsewhere")
            before = self.read("worker")
            for step in range(3):
                self.pull("--step", step, *options)
                added = {".cache/new": b"1"} if step < 2 else {}
                found = self.read("worker")
                if step == 2:  # without extended attributes, the chain's own stays too
                    found.pop(".cache/new", None)
                self.assertEqual(found, before | folder(step) | added)
                self.assertTrue((self.root / "worker/.link").is_symlink())
            self.pull(says="pulled already")

    def test_apply_keeps_hidden_files_that_its_patch_has_or_removes(self):
        self.publish_files(folder(0) | {".env": b"0", ".gone": b"0"})
        self.publish_files(folder(1) | {".env": b"longer"})
        mine = {".env": b"mine", ".gone": b"mine"}
        for step, patch in enumerate(["000000000000.anchor", "000000000001.patch"]):
            self.rewrite("worker", folder(0) | mine)
            self.run_command("apply", "worker", f"chain/{patch}", "-o", "worker", "--force")
            self.assertEqual(self.read("worker"), folder(step) | mine)

    def test_a_hidden_file_that_is_the_patchs_base_follows_it(self):
        for step in range(2):
            self.publish_files(folder(step) | {".gitattributes": b"%d" % step})
        self.write("worker", folder(0) | {".gitattributes": b"0"})
        self.run_command("apply", "worker", "chain/000000000001.patch", "-o", "worker")
        self.assertEqual(self.read("worker"), self.read("trainer"))

    def test_weights_from_memory_leave_all_other_files_untouched(self):
        self.publish_from_memory(range(2))
        self.write("elsewhere", {"a": b"1"})
        self.write("worker", {"weights.safetensors": embed(0), "sub": {"a": b"2"}, "empty": {}})
        (self.root / "worker/link").symlink_to("../elsewhere")
        os.mkfifo(self.root / "worker/pipe")

        def identities():
            return [(self.root / "worker" / name).lstat()[:2] for name in ("sub/a", "link", "pipe")]

        before, names = identities(), set(self.read("worker"))
        self.pull(says="1 patch, 0 anchors")
        self.assertEqual(self.read("worker/weights.safetensors"), embed(1))
        self.write("worker/weights.safetensors", embed(0)[:-1])
        self.pull(says="1 anchor")
        self.assertEqual((identities(), set(self.read("worker"))), (before, names))
        self.write("worker/model-2.safetensors", b"unreadable")
        self.refuse_pull("model-2.safetensors")

    def test_weights_from_memory_leave_models_in_subfolders_alone(self):
        self.publish_from_memory([1])
        saved = {"model.safetensors": embed(0)}
        for options in ([], ["--force"]):
            for top in ({}, saved):
                self.rewrite("worker", top | {"checkpoint-500": saved})
                self.pull(*options)
                self.pull(says="pulled already")
                self.assertEqual(self.read("worker/checkpoint-500"), saved)
                weights = model(1)["embed"].tobytes()
                self.assertTrue(self.read("worker/model.safetensors").endswith(weights))

    def test_modes_are_kept_also_where_they_forbid_writing(self):
        modes = {"": 0o555, "sub": 0o2550, "sub/a": 0o440, "model.safetensors": 0o400}
        modes |= {"config.json": 0o664, ".cache": 0o500, ".cache/b": 0o604}
        self.publish_files(folder(1) | {"sub": {"a": b"1"}})
        self.write("worker", folder(0) | {"sub": {"a": b"0"}, ".cache": {"b": b"2"}})
        for name, mode in modes.items():
            (self.root / "worker" / name).chmod(mode)
        self.pull(preexec_fn=obey_modes)
        found = {name: (self.root / "worker" / name).stat().st_mode & 0o7777 for name in modes}
        self.assertEqual((found, self.read("worker/sub/a")), (modes, b"1"))

        self.publish_files(embed(0))
        self.write("file", embed(1))
        (self.root / "file").chmod(0o440)
        self.run_command("pull", "chain", "file", preexec_fn=obey_modes)
        self.assertEqual((self.root / "file").stat().st_mode & 0o777, 0o440)

    def test_a_read_only_temporary_file_of_a_killed_writer_is_removed(self):
        self.write(".pulseloco-draft-0-1", {"sub": {"a": b""}})
        self.write(".pulseloco-draft-0-2", b"")
        for name, mode in {"1/sub": 0o500, "1": 0o500, "2": 0o400}.items():
            (self.root / f".pulseloco-draft-0-{name}").chmod(mode)
            os.utime(self.root / f".pulseloco-draft-0-{name}", (0, 0))
        self.publish_files(folder(0))
        self.pull(preexec_fn=obey_modes)
        self.assertEqual(sorted(os.listdir(self.root)), ["chain", "trainer", "worker"])
