"""Others act, or the command is killed, between any two of its calls. See stepped.c."""

import fcntl
import itertools
import os
import shutil
import signal
import subprocess
from unittest import mock

from checkpoints import Case, model, safetensors

STEPPED = os.environ["PULSELOCO_STEPPED"]
OTHER = safetensors({"other": model(0)["norm"]})


def folder(step):
    return {"m.safetensors": safetensors(model(step, 200)), f"step{step}.jinja": b"x"}


# Meson sets it, and each of these hundreds of runs would fill the scratch that it reserves.
@mock.patch.dict(os.environ, MALLOC_PERTURB_="0")
class Races(Case):
    def stops(self, calls, prepare, *arguments, files=""):
        """Yields the command, stopped before each of these calls in turn, in a new run each."""
        for at in itertools.count():
            prepare()
            variables = {"STEPPED_CALLS": calls, "STEPPED_AT": str(at), "STEPPED_FILES": files}
            with subprocess.Popen(
                [STEPPED, "-qt1", *arguments],
                cwd=self.root,
                env=os.environ | variables,
                stderr=subprocess.PIPE,
                text=True,
            ) as run:
                event = os.waitid(os.P_PID, run.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                if event.si_code != os.CLD_STOPPED:
                    self.assertEqual(run.wait(), 0, run.stderr.read())
                    self.assertGreater(at, 1)
                    return
                try:
                    yield run
                finally:
                    run.kill()

    def resume(self, run):
        run.send_signal(signal.SIGCONT)
        said = run.communicate(timeout=60)[1]
        return run.returncode, said

    def pulls(self, files):
        def prepare():
            self.rewrite("worker", folder(0) | {".cache": {"old": b"1", "saved": b"2"}})

        if not (self.root / "chain").exists():
            self.publish_files(folder(0))
            self.publish_files(folder(1))
        # Without links, nothing can keep a rename from replacing a file saved in that instant.
        calls = "fsync unlink" if files == "bucket" else "fsync rename unlink"
        return self.stops(calls, prepare, "pull", "chain", "worker", files=files)

    def make_files(self):
        """Makes the folder too if it is missing, as programs do. Returns all that must stay."""
        self.write("worker", {".new": {"a": b"3"}, ".cache": {"new": b"4", "next": b"5"}})
        (self.root / "worker/.cache/next").rename(self.root / "worker/.cache/saved")
        kept = {".new/a": b"3", ".cache/old": b"1", ".cache/new": b"4", ".cache/saved": b"5"}
        return kept | {".new": None, ".cache": None}

    def test_files_that_are_made_during_a_pull_stay(self):
        for files in ("", "nfs", "bucket"):
            for run in self.pulls(files):
                made = self.make_files() | {"notes.txt": b"6"}
                self.write("worker/notes.txt", b"6")
                self.assertEqual(self.resume(run), (0, ""))
                self.assertEqual(
                    self.read("worker").items() ^ (folder(1) | made).items(), set(), files
                )

    def test_files_that_are_renamed_or_deleted_during_a_pull_do_not_come_back(self):
        cache = self.root / "worker/.cache"
        for files, kills in [("", False), ("nfs", False), ("", True)]:
            for run in self.pulls(files):
                if not cache.exists():  # between the two renames on NFS
                    self.assertEqual(self.resume(run), (0, ""))
                    continue
                wanted = {"saved": b"new", "result": b"2 and more"}
                with open(cache / "saved", "ab") as file:
                    file.write(b" and more")
                (cache / "saved").rename(cache / "result")
                if kills:
                    run.kill()
                    run.wait()
                    self.run_command("pull", "chain", "worker")
                    wanted["old"] = b"1"
                else:
                    (cache / "old").unlink()
                    self.assertEqual(self.resume(run), (0, ""))
                self.assertEqual(set(os.listdir(cache)), set(wanted) - {"saved"})
                self.write(cache / "saved", b"new")
                self.assertEqual(self.read(cache), wanted)

    def test_they_stay_after_a_kill_too(self):
        for files in ("", "nfs"):
            for run in self.pulls(files):
                made = self.make_files()
                run.kill()
                run.wait()
                self.run_command(
                    "pull", "chain", "other"
                )  # which removes abandoned temporary folders
                self.remove("other")
                self.run_command("pull", "chain", "worker")
                self.assertEqual(self.read("worker"), folder(1) | made)

    def test_a_model_that_is_saved_during_a_pull_is_not_lost(self):
        statuses = set()
        for run in self.pulls(""):
            self.write("worker/m.safetensors", OTHER)
            statuses.add(self.resume(run)[0])
            self.assertIn(OTHER, self.read("worker").values())
        self.assertEqual(statuses, {0, 8})

    def test_nor_is_a_single_file(self):
        self.publish_files(safetensors(model(1)))
        for prepare in (lambda: self.write("a", safetensors(model(0))), lambda: self.remove("a")):
            for run in self.stops("fsync", prepare, "pull", "chain", "a"):
                self.write("a", OTHER)
                self.resume(run)
                self.assertEqual(self.read("a"), OTHER)

    def test_a_folder_that_is_made_during_the_first_pull_keeps_its_files(self):
        self.publish_files(folder(1))
        for run in self.stops("fsync rename", lambda: self.remove("a"), "pull", "chain", "a"):
            self.write("a", {"notes.txt": b"1"})
            self.assertEqual(self.resume(run), (0, ""))
            self.assertEqual(self.read("a"), folder(1) | {"notes.txt": b"1"})

    def test_a_hidden_file_that_is_made_during_a_pull_is_not_replaced(self):
        self.publish_files(folder(1) | {".env": b"theirs"})
        for run in self.stops("fsync", lambda: self.rewrite("a", folder(1)), "pull", "chain", "a"):
            self.write("a/.env", b"mine")
            self.assertEqual(self.resume(run)[0], 0)
            self.assertIn(b"mine", self.read("a").values())

    def test_temporary_files_are_as_private_as_their_source(self):
        self.write("trainer", folder(0))
        self.write("file", OTHER)
        for name in ("trainer", "file"):
            (self.root / name).chmod(0o700)
        self.run_command("publish", "chain", "trainer")
        self.run_command("publish", "files", "file")

        def prepare():
            self.rewrite("out", {"chain": {}, "folder": folder(0), "file": b"", "patch": b""})
            self.write("out/folder/m.safetensors", b"")
            self.remove("out/folder/step0.jinja")

        for words in [
            ["publish", "out/chain", "trainer"],
            ["diff", "trainer", "trainer", "-o", "out/patch"],
            ["pull", "chain", "out/folder"],
            ["pull", "files", "out/file"],
        ]:
            for _ in self.stops("fsync rename", prepare, *words):
                for path in (self.root / "out").rglob("*"):
                    status = path.stat()
                    if path.is_file() and status.st_size and ".pulseloco-swap" not in path.name:
                        self.assertEqual(status.st_mode & 0o77, 0, path)
        self.remove("out")

    def test_two_pulls_may_share_a_folder(self):
        for run in self.pulls("nfs"):
            with subprocess.Popen(
                [STEPPED, "-q", "pull", "chain", "worker"], cwd=self.root
            ) as rival:
                self.assertEqual(self.resume(run), (0, ""))
            self.assertEqual(rival.returncode, 0)
            self.assertEqual(self.read("worker/m.safetensors"), folder(1)["m.safetensors"])
            self.assertEqual(len(self.read("worker")), 5)

    def test_a_lost_reply_on_nfs_is_no_conflict(self):
        for step in range(2):
            self.write("trainer", folder(step))
            command = [STEPPED, "-q", "publish", "chain", "trainer", "--anchor-every=1"]
            subprocess.run(
                command, cwd=self.root, env=os.environ | {"STEPPED_FILES": "nfs"}, check=True
            )
        self.run_command("verify", "chain", "trainer", says="is step 1")

    def test_pruning_is_no_damage_to_verify(self):
        for step in range(4):
            self.publish_files(folder(step), "--anchor-every=3")
        (self.root / "chain").rename(self.root / "whole")

        def prepare():
            self.remove("chain")
            shutil.copytree(self.root / "whole", self.root / "chain")

        for run in self.stops("close", prepare, "verify", "chain"):
            self.publish_files(folder(4), "--keep=1", "--anchor-every=1")
            self.assertEqual(self.resume(run), (0, ""))

        self.remove("chain/000000000002.patch")
        with open(self.root / "chain/.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # as a publisher that is half way through pruning
            self.run_command("verify", "chain", says="is whole")
        self.run_command("verify", "chain", status=5, says="step 2 is missing")
