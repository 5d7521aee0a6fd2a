"""Pulls into folders that hold other users' files."""

import os

from checkpoints import Case, model, obey_modes, safetensors


class Owners(Case):
    def test_owners_are_kept_and_new_files_get_fitting_ones(self):
        self.write("worker", {"model.safetensors": safetensors(model(0)), "sub": {"a": b"0"}})
        self.write("worker/.cache", {"b": b"0"})
        owners = {"": 1001, "model.safetensors": 1002, "sub": 1003, "sub/a": 1004, ".cache": 1005}
        try:
            for name, owner in owners.items():
                os.chown(self.root / "worker" / name, owner, owner + 10)
        except OSError as error:
            self.skipTest(f"needs to give files away, as root can: {error}")
        (self.root / "worker/model.safetensors").chmod(0o640)
        self.publish_files(
            {"model-1.safetensors": safetensors(model(1)), "sub": {"a": b"1"}, "new": b""}
        )
        self.run_command("pull", "chain", "worker")
        owners |= {"model-1.safetensors": owners.pop("model.safetensors"), "new": owners[""]}
        for name, owner in owners.items():
            status = (self.root / "worker" / name).stat()
            self.assertEqual((status.st_uid, status.st_gid), (owner, owner + 10), name)
        self.assertEqual((self.root / "worker/model-1.safetensors").stat().st_mode & 0o777, 0o640)

    def test_one_groups_rights_do_not_go_to_another(self):
        self.write("trainer", safetensors(model(0)))
        self.write("theirs", {})
        try:
            for name, mode in {"trainer": 0o640, "theirs": 0o2775}.items():
                os.chown(self.root / name, -1, 1001)
                (self.root / name).chmod(mode)
        except OSError as error:
            self.skipTest(f"needs to give files away, as root can: {error}")
        for chain, mode in {"chain": 0o600, "theirs/chain": 0o640}.items():
            self.run_command("publish", chain, "trainer", umask=0o022)
            anchor = self.root / chain / "000000000000.anchor"
            self.assertEqual(anchor.stat().st_mode & 0o777, mode)

    def test_a_subfolder_that_cannot_be_moved_is_refused_before_anything_changes(self):
        self.publish_files({"m.safetensors": safetensors(model(1))})
        self.write("worker", {"m.safetensors": safetensors(model(0)), ".cache": {"a": b"1"}})
        before = self.read("worker")
        try:
            os.chown(self.root / "worker/.cache", 1001, 1001)
        except OSError as error:
            self.skipTest(f"needs to give files away, as root can: {error}")
        pull = "pull", "chain", "worker", "--force"
        for mode in (0o755, 0o700):
            (self.root / "worker/.cache").chmod(mode)
            says = ".cache belongs to another user"
            self.run_command(*pull, status=8, says=says, preexec_fn=obey_modes)
            self.assertEqual(self.read("worker"), before)
