"""publish and pull."""

import json
import resource
import subprocess
import time

from checkpoints import COMMAND, Case, model, safetensors


def folder(step):
    extra = {"vocab.txt": b"x"} if step < 2 else {}
    return {"m.safetensors": safetensors(model(step)), "config.json": b"%d" % step, **extra}


class Chains(Case):
    def publish(self, step, *options, says=""):
        self.write(f"step{step}", folder(step))
        self.run_command(
            "publish", "a/chain", f"step{step}", "--anchor-every=4", *options, says=says
        )

    def pull(self, step, says, *options):
        self.run_command("pull", "a/chain", "worker", *options, says=says)
        self.assertEqual(self.read("worker"), folder(step))

    def damage(self, name):
        path = self.root / "a/chain" / name
        data = path.read_bytes()
        path.write_bytes(data[:100] + b"damage" + data[106:])

    def test_a_worker_keeps_up_and_recovers(self):
        self.run_command("pull", "a/chain", "worker", status=7, says="nothing has been published")
        self.publish(0, says="step 0: 0 patches, 1 anchor")
        self.pull(0, "step 0: 0 patches, 1 anchor")
        self.publish(1, says="step 1: 1 patch, 0 anchors")
        self.publish(2, "--base", "step1", says="step 2: 1 patch, 0 anchors")
        self.pull(2, "step 2: 2 patches, 0 anchors")
        self.pull(2, "step 2 was pulled already")
        for step in range(3, 6):
            self.publish(step)
        self.run_command("verify", "a/chain", "worker", says="worker is step 2")
        entries = json.loads(self.run_command("inspect", "a/chain", "--json"))["entries"]
        self.assertEqual([each["step"] for each in entries if each["kind"] == "anchor"], [0, 4])

        self.damage("000000000003.patch")
        self.run_command("verify", "a/chain", status=5, says="000000000003.patch is damaged")
        self.run_command(
            "pull", "a/chain", "worker", "--step=3", status=7, says="3.patch is damaged"
        )
        self.pull(5, "step 5: 1 patch, 1 anchor")
        self.write("worker/m.safetensors", b"cut short")
        self.pull(1, "step 1: 1 patch, 1 anchor", "--step=1")

    def test_the_publisher_mends_a_damaged_chain_and_prunes(self):
        for step in range(3):
            self.publish(step)
        self.damage("000000000001.patch")
        self.publish(3, "--keep=1", says="step 3: 0 patches, 1 anchor")
        self.assertEqual(set(self.read("a/chain")), {".lock", ".recent", "000000000003.anchor"})
        self.publish(4, "--base", "step1", says="step 4: 0 patches, 1 anchor")
        self.publish(4, "--step=4", says="was published already")
        self.run_command("publish", "a/chain", "step3", "--step=4", status=8, says="other contents")
        self.pull(4, "step 4")

    def test_two_runs_that_give_their_bases_do_not_alternate(self):
        self.publish(0)
        self.publish(1, "--base=step0")
        self.publish(2, "--base=step0", says="step 2: 0 patches")  # as if it had resumed
        self.write("step3", folder(3))
        rival = "publish", "a/chain", "step3", "--base=step1"
        self.run_command(*rival, status=8, says="another publisher has written step 2")
        self.run_command("publish", "a/chain", "step2", "--base=step1")  # a copy of the first run
        self.run_command(*rival, status=8, says="another publisher has written step 3")
        self.publish(4, "--base=step2", says="step 4: 1 patch")
        self.publish(5, "--base=step1", says="step 5: 0 patches")
        self.pull(5, "step 5")

    def test_a_failure_to_tidy_up_is_reported_and_the_step_is_written_once(self):
        for obstacle, says in {".recent": ".recent", "000000000000.patch": "pruning"}.items():
            self.remove("a")
            self.publish(0)
            self.remove(f"a/chain/{obstacle}")
            self.write(f"a/chain/{obstacle}/full", b"")
            self.write("next", folder(1))
            for step, options in enumerate([[], ["--base=next"]], start=1):
                words = "publish", "a/chain", "next", "--keep=1", "--anchor-every=1", *options
                self.run_command(*words, status=6, says=f"step {step} is published, but ")
            self.run_command(*words, "--step=2", status=6, says=says)
            self.pull(1, "step 2")

    def test_a_step_that_changes_only_a_side_file(self):
        self.publish(0)
        self.pull(0, "step 0")
        self.write("step0/config.json", b"changed")
        self.run_command("publish", "a/chain", "step0")
        self.run_command("pull", "a/chain", "worker", says="step 1: 1 patch, 0 anchors")
        self.assertEqual(self.read("worker"), self.read("step0"))

    def test_a_workers_own_files_are_not_lost(self):
        self.publish(0)
        self.write("worker", {"merges.txt": b"mine"})
        self.run_command("pull", "a/chain", "worker", status=8, says="merges.txt")
        self.assertEqual(self.read("worker"), {"merges.txt": b"mine"})

    def test_outputs_that_cannot_be_replaced_are_refused(self):
        self.publish(0)
        self.run_command("pull", "a/chain", ".", "--force", status=8, says="the current folder")
        self.run_command("publish", "step0/chain", "step0", status=2, says="inside the checkpoint")

    def test_modes_are_kept_and_followed(self):
        self.publish(0)
        self.pull(0, "step 0")
        (self.root / "worker").chmod(0o700)
        (self.root / "step0/config.json").chmod(0o755)
        self.run_command("publish", "a/chain", "step0")
        self.pull(0, "step 1: 1 patch")
        self.assertEqual((self.root / "worker").stat().st_mode & 0o777, 0o700)
        self.assertTrue((self.root / "worker/config.json").stat().st_mode & 0o100)

    def test_follow_falls_back_to_an_earlier_step(self):
        for step in range(3):
            self.publish(step)
        self.write("a/chain/000000000002.patch", self.read("a/chain/000000000002.patch")[:200])
        command = [COMMAND, "pull", "a/chain", "worker", "-f"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=self.root, **streams) as worker:
            lines = worker.stdout.readline(), worker.stderr.readline()
            worker.terminate()
        self.assertIn("pulled step 1", lines[0])
        self.assertIn("2.patch is truncated", lines[1])
        self.assertEqual((worker.returncode, self.read("worker")), (0, folder(1)))

    def test_weights_from_memory_keep_a_folders_layout_or_its_side_files(self):
        tensors = [{"embed": model(step)["embed"]} for step in range(2)]
        self.write(
            "worker", {"model-1.safetensors": safetensors(tensors[0], gap=5), "config.json": b"{}"}
        )
        self.publish_from_memory(range(2))
        self.run_command("pull", "chain", "worker", says="step 1: 1 patch, 0 anchors")
        self.assertEqual(self.read("worker/model-1.safetensors"), safetensors(tensors[1], gap=5))

        self.write("worker/model-1.safetensors", b"cut short")
        self.run_command("pull", "chain", "worker", says="step 1: 1 patch, 1 anchor")
        self.run_command("pull", "chain", "file")
        self.assertEqual(
            self.read("worker"), {"model.safetensors": self.read("file"), "config.json": b"{}"}
        )
        self.assertTrue(self.read("file").endswith(tensors[1]["embed"].tobytes()))
        self.run_command("verify", "chain", "worker", says="worker is step 1")

    def test_follow_waits_for_steps(self):
        command = [COMMAND, "pull", "a/chain", "worker", "-f", "--interval=0.01", "--step=2"]
        with subprocess.Popen(command, cwd=self.root, stdout=subprocess.PIPE, text=True) as worker:
            self.addCleanup(worker.kill)
            time.sleep(0.1)
            for step in range(3):
                self.publish(step)
                self.assertIn(f"pulled step {step}", worker.stdout.readline())
            self.assertEqual(worker.wait(30), 0)
        self.assertEqual(self.read("worker"), folder(2))

    def test_a_folder_that_lacks_a_shard_is_not_published(self):
        shards = {name: f"model-0000{i}-of-00002.safetensors" for i, name in enumerate("ab", 1)}
        index = {"model.safetensors.index.json": json.dumps({"weight_map": shards}).encode()}
        a, b = ({shards[name]: safetensors({name: model(0)["norm"]})} for name in "ab")
        for half in [index | a, {"unet": index | a} | b]:
            self.rewrite("half", half)
            self.run_command("publish", "chain", "half", status=5, says=shards["b"])
            self.assertFalse((self.root / "chain").exists())
        self.publish_files(index | a | b)
        self.publish_files(index | {"model.safetensors": safetensors(model(0))})

    def test_a_save_that_has_not_reached_its_index_is_neither_published_nor_diffed(self):
        def shards(*numbers):
            name = "unet/m-{:05}-of-00003.fp16.safetensors".format
            return {name(i): safetensors({f"t{i}": model(0)["norm"]}) for i in numbers}

        self.write("old", shards(1, 2, 3))
        for numbers, missing in {(1, 2): 3, (1, 3): 2, (2, 3): 1, (0, 1): 2}.items():
            self.rewrite("new", shards(*numbers))
            says = f"m-{missing:05}-of-00003"
            self.run_command("publish", "chain", "new", status=5, says=says)
            self.run_command("diff", "old", "new", "-o", "patch", status=5, says=says)
        self.run_command("diff", "new", "old", "-o", "patch")
        self.publish_files(shards(1, 2, 3))
        self.publish_files(shards(0, 1, 2))

    def test_a_long_route_needs_few_open_files(self):
        def limit():
            resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))

        def step(number):
            tensors = {"embed": model(number)["embed"]}
            return {"m.safetensors": safetensors(tensors), "config.json": b"%d" % min(number, 9)}

        for number in range(10):
            self.publish_files(step(number))
        self.publish_from_memory(range(9, 40))  # which go on in the layout of step 9
        self.run_command("pull", "chain", "worker", "--step=1")
        self.run_command("pull", "chain", "worker", says="patches", preexec_fn=limit)
        self.assertEqual(self.read("worker"), step(39))
        self.run_command("verify", "chain", "worker", says="is step 40", preexec_fn=limit)
        self.write("trainer", step(40))
        self.run_command("publish", "chain", "trainer", says="1 patch, 0 anchors", preexec_fn=limit)
        self.run_command("pull", "chain", "new", preexec_fn=limit)
        self.assertEqual(self.read("new"), step(40))

        patch = self.read("chain/000000000025.patch")
        self.write("chain/000000000025.patch", patch[:100] + b"damage" + patch[106:])
        self.run_command("pull", "chain", "x", status=7, says="25.patch is dam", preexec_fn=limit)

    def test_rival_publishers_leave_a_whole_chain(self):
        self.publish(0)
        for step in range(1, 7):
            self.write(f"step{step}", folder(step))
        commands = [[COMMAND, "publish", "-q", "a/chain", f"step{step}"] for step in range(1, 7)]
        rivals = [subprocess.Popen(command, cwd=self.root) for command in commands]
        self.assertEqual([rival.wait(60) for rival in rivals], [0] * 6)
        self.run_command("verify", "a/chain", says="from step 0 to step 6")
        found = set()
        for step in range(7):
            self.run_command("pull", "a/chain", "worker", "--step", step)
            found.add(int(self.read("worker/config.json")))
            self.assertEqual(self.read("worker"), folder(int(self.read("worker/config.json"))))
        self.assertEqual(found, set(range(7)))
