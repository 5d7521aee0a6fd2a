"""Headers that ask for too much, costs that must not grow, and allocations that fail."""

import itertools
import os
import resource
import shutil
import subprocess
import sys
import unittest

import numpy as np
from checkpoints import COMMAND, Case, model, safetensors, with_header, with_index, with_steps

MALLOC_FAULTS = os.environ.get("PULSELOCO_MALLOC_FAULTS")


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def numbers(*values):
    out = bytearray()
    for value in values:
        while value > 127:
            out.append(value & 127 | 128)
            value >>= 7
        out.append(value)
    return bytes(out)


@unittest.skipUnless(MALLOC_FAULTS, "needs a build without sanitizers")
class Memory(Case):
    def setUp(self):
        super().setUp()
        self.write("old", {"m.safetensors": safetensors(model(0, 2000)), "vocab.json": b"0"})
        self.write("new", {"m.safetensors": safetensors(model(1, 2000)), "config.json": b"{}"})
        self.run_command("diff", "old", "new", "-o", "patch")

    def refuse(self, *arguments, says):
        self.run_command("-t2", *arguments, status=5, says=says, preexec_fn=cap)

    def test_absurd_safetensors_headers_are_refused_under_a_cap(self):
        def tensor(shape, end):
            return b'{"a":{"dtype":"F32","shape":%r,"data_offsets":[0,%d]}}' % (shape, end)

        for data, says in [
            ((2**63).to_bytes(8, "little") + b"{}", "longer than the file"),
            (with_header(b'{"a":' + b"[" * 10**6), "nested more than 64"),
            (with_header(b'{"a":[' + b"{}," * 30_000_000), "more than 2^21 values"),
            (with_header(b'{"a":[' + b"{}," * 10**6 + b"0]}"), "lacks a valid dtype"),
            (with_header(tensor([2**40], 2**42)), "past the end"),
            (with_header(tensor([2**62, 4], 0)), "does not fit"),
            (with_header(tensor([1] * 10**6, 0)), "more than 64 dimensions"),
        ]:
            self.write("absurd", data)
            self.refuse("diff", "absurd", "absurd", "-o", "out", says=says)

    def test_a_header_beyond_any_real_models_fits_under_the_cap(self):
        entry = '"model.layers.%d.mlp.experts.down_proj.weight":{"dtype":"U8","shape":[1,1],'
        entries = [entry % i + f'"data_offsets":[{i},{i + 1}]}}' for i in range(250_000)]
        self.write("many", with_header(f"{{{','.join(entries)}}}".encode()) + bytes(250_000))
        self.run_command("-t2", "diff", "many", "many", "-o", "out", preexec_fn=cap)

    def test_absurd_patch_indexes_are_refused_under_a_cap(self):
        most = numbers(2**20, 2**20, 2**20, 2**23, 2**23)
        for index in [
            numbers(0, 2**60, 0, 0, 0),
            most,
            most.ljust(2**27, b"\1"),
            bytes(2**27 + 1),
            numbers(0, 1, 0, 1, 0) + b"a\0" + numbers(1, 0, 2**42) + bytes(30),
        ]:
            self.write("absurd", with_index(self.read("patch"), lambda _, index=index: index))
            self.refuse("apply", "old", "absurd", "-o", "out", says="malformed index")

    def peak_kib(self, *arguments):
        """The child reports it, since a process inherits the peak of the one that starts it."""
        script = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        command = [sys.executable, "-c", script, COMMAND, "-qt1", *arguments]
        env = os.environ | {"MALLOC_PERTURB_": "0"}  # which would touch what is only reserved
        return int(subprocess.check_output(command, cwd=self.root, env=env, timeout=120))

    def test_memory_does_not_grow_with_the_route(self):
        """Each patch's index takes 4 MB, so 24 more would add 96."""
        self.publish_files(safetensors({f"t{i}": np.ones(1, "u1") for i in range(20_000)}))
        self.run_command("publish", "chain", "trainer")
        patch = self.read("chain/000000000001.patch")
        peaks = []
        for last in (12, 36):
            for step in range(2, last + 1):
                self.write(f"chain/{step:012}.patch", with_steps(patch, step - 1, step))
            commands = ["pull", "chain", f"out{last}"], ["verify", "chain"]
            commands += (["publish", "chain", "trainer"],)
            peaks.append([self.peak_kib(*command) for command in commands])
            self.assertEqual(self.read(f"out{last}"), self.read("trainer"))
        for short, long in zip(*peaks, strict=True):
            self.assertLess(long, short + 24_000)

    def test_reading_grows_in_proportion_to_renamed_files(self):
        if not os.path.exists("/proc/self/io"):
            self.skipTest("the kernel does not count what a process reads")

        def read_so_far():
            with open("/proc/self/io") as counters:
                return int(counters.read().split()[1])

        def bytes_read(count):
            self.remove("chain")
            for name in "abc":
                files = {f"{name}{i}.jinja": b"%d" % i for i in range(count)}
                self.publish_files(files | {"m.safetensors": safetensors({})})
                if name == "a":
                    self.rewrite("worker", self.read("trainer"))
            with subprocess.Popen([COMMAND, "-q", "pull", "chain", "worker"], cwd=self.root) as run:
                before = read_so_far()  # to which a child's count is added once it is waited for
            read = read_so_far() - before
            self.assertEqual((run.returncode, self.read("worker")), (0, self.read("trainer")))
            return read

        self.assertLess(bytes_read(400), 5 * bytes_read(100))

    def fail_each_allocation(self, *arguments):
        """Fails each allocation in turn. What the command writes is whole, or not there."""

        def attempt(at):
            for name in ("out", "chain"):
                shutil.rmtree(self.root / name, ignore_errors=True)
                shutil.copytree(self.root / f"{name} before", self.root / name)
            (self.root / "made").unlink(missing_ok=True)
            run = subprocess.run(
                [COMMAND, "-t1", *arguments],
                cwd=self.root,
                env=os.environ
                | {
                    "LD_PRELOAD": MALLOC_FAULTS,
                    "MALLOC_FAULTS_AT": str(at),
                    "MALLOC_PERTURB_": "0",
                },
                capture_output=True,
                text=True,
                timeout=60,
            )
            made = (self.root / "made").exists() and self.read("made")
            return run, made, self.read("out"), steps_in("chain")

        def steps_in(chain):  # the file of recent entries may lag
            return {name: data for name, data in self.read(chain).items() if name != ".recent"}

        before = False, self.read("out before"), steps_in("chain before")
        clean, *after = attempt(10**9)
        self.assertEqual(clean.returncode, 0, clean.stderr)
        for at in itertools.count():
            run, *found = attempt(at)
            if "a malloc failed\n" not in run.stdout:
                break
            with self.subTest(command=arguments[0], at=at):
                if run.returncode == 0:
                    self.assertEqual(found[:2], after[:2])
                    self.assertEqual(found[2], after[2])
                    if "--json" in arguments:
                        self.assertEqual(run.stdout.replace("a malloc failed\n", ""), clean.stdout)
                else:
                    self.assertIn(run.returncode, (1, 6), run.stderr)
                    self.assertIn("memory", run.stderr)
                    for each, *allowed in zip(found, before, after, strict=True):
                        self.assertIn(each, allowed)
        self.assertGreater(at, 10)

    def test_any_allocation_may_fail(self):
        shutil.copytree(self.root / "old", self.root / "out before")
        self.run_command("publish", "chain before", "old")
        self.fail_each_allocation("diff", "old", "new", "-o", "made")
        self.fail_each_allocation("apply", "out", "patch", "-o", "out")
        self.fail_each_allocation("inspect", "--json", "patch")
        self.fail_each_allocation("publish", "chain", "new")
        self.run_command("publish", "chain before", "new")
        self.write("out before/.cache", {"kept": b"x"})
        self.fail_each_allocation("pull", "chain", "out")
        self.fail_each_allocation("verify", "chain", "new")
        self.fail_each_allocation("inspect", "--json", "chain")
