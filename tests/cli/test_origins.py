"""What needs extended attributes: knowing pulled files after pruning, and ACLs."""

import json
import os
import struct

import numpy as np
from checkpoints import Case, model, safetensors


class Origins(Case):
    def set_attribute(self, name, attribute, value):
        try:
            os.setxattr(self.root / name, attribute, value)
        except OSError as error:
            self.skipTest(f"the file system has no {attribute}: {error}")

    def test_pulled_files_may_go_after_their_step_is_pruned(self):
        self.set_attribute("", "user.test", b"1")
        extra = {"head.safetensors": safetensors({"head": np.ones(3, "f4")}), "a.jinja": b"1"}
        self.publish_files({"m.safetensors": safetensors(model(0))} | extra)
        self.run_command("pull", "chain", "worker")
        for step in (1, 2):
            files = {"m.safetensors": safetensors(model(step))}
            self.publish_files(files, "--keep=1", "--anchor-every=1")
        (self.root / "worker/a.jinja").rename(self.root / "worker/mine.jinja")
        self.refuse_pull("mine.jinja")
        (self.root / "worker/mine.jinja").rename(self.root / "worker/a.jinja")
        (self.root / "chain").rename(self.root / "another")
        self.run_command("pull", "another", "worker", status=8, says="--force")
        (self.root / "another").rename(self.root / "chain")
        self.run_command("pull", "chain", "worker")
        self.assertEqual(self.read("worker"), files)

    def test_what_a_chain_no_longer_sends_leaves_the_worker(self):
        self.set_attribute("", "user.test", b"1")
        files = {"m.safetensors": safetensors(model(0))}
        self.publish_files(files | {".env": b"1", "args.bin": b"2", "code": {"a.py": b"3"}})
        self.run_command("pull", "chain", "worker")
        self.run_command("publish", "chain", "trainer")
        self.run_command("pull", "chain", "worker", says="1 patch, 0 anchors")
        self.assertEqual(self.read("worker"), files)

    def test_a_default_acl_shows_a_private_model_to_nobody(self):
        anyone = 2**32 - 1
        entries = [struct.pack("<HHI", tag, 7, anyone) for tag in (1, 4, 32)]
        self.write("shared", {})
        self.set_attribute("shared", "system.posix_acl_default", b"\2\0\0\0" + b"".join(entries))
        self.write("trainer", {"m.safetensors": safetensors(model(0))})
        (self.root / "trainer").chmod(0o700)
        self.run_command("publish", "shared", "trainer", status=8, says="default ACL")
        self.run_command("publish", "shared/chain", "trainer")
        self.run_command("pull", "shared/chain", "shared/worker")
        self.run_command("diff", "trainer", "trainer", "-o", "shared/patch")
        for name in ("chain", "worker", "worker/m.safetensors", "patch"):
            self.assertEqual((self.root / "shared" / name).stat().st_mode & 0o77, 0, name)

    def test_another_chain_at_the_same_path_is_not_taken_for_a_pruned_one(self):
        self.set_attribute("", "user.test", b"1")
        unrelated = {"other": model(0)["norm"]}
        resized = model(0, 500)
        for tensors, steps, keeps_lock in [
            (unrelated, [7], False),
            (resized, [7], True),
            (resized, [7, 8], False),
            (unrelated, [7, 8], True),
        ]:
            self.remove("chain")
            self.remove("worker")
            self.publish_files(safetensors(model(0)))
            os.utime(self.root / "chain/.lock", (1, 1))
            self.run_command("pull", "chain", "worker")
            self.remove("chain/000000000000.anchor" if keeps_lock else "chain")
            for step in steps:
                options = f"--step={step}", "--keep=1", "--anchor-every=1"
                self.publish_files(safetensors(tensors), *options)
            self.refuse_pull("in the chain")

    def test_shards_that_become_one_file_take_their_index_with_them(self):
        self.set_attribute("", "user.test", b"1")
        shard = "unet-{:05}-of-00002.safetensors".format
        index = json.dumps({"weight_map": {"embed": shard(1)}}).encode()
        shards = {shard(1): safetensors({"embed": model(0)["embed"]}), shard(2): safetensors({})}
        self.write("worker", shards | {"unet.safetensors.index.json": index})
        self.publish_from_memory([1])
        self.run_command("pull", "chain", "worker")
        self.assertEqual(self.read("worker/unet.safetensors.index.json"), index)
        self.publish_from_memory([2], "renamed")
        self.run_command("pull", "chain", "worker")
        self.assertEqual(list(self.read("worker")), ["unet.safetensors"])

    def test_an_acl_is_kept(self):
        nobody = 2**32 - 1
        entries = [(1, 6, nobody), (2, 4, os.geteuid()), (4, 0, nobody), (16, 4, nobody)]
        acl = struct.pack("<I", 2) + b"".join(
            struct.pack("<HHI", *entry) for entry in [*entries, (32, 0, nobody)]
        )
        self.publish_files({"m.safetensors": safetensors(model(1))})
        self.write("worker", {"m.safetensors": safetensors(model(0))})
        self.set_attribute("worker/m.safetensors", "system.posix_acl_access", acl)
        self.run_command("pull", "chain", "worker", says="1 anchor")
        found = os.getxattr(self.root / "worker/m.safetensors", "system.posix_acl_access")
        self.assertEqual(found, acl)
