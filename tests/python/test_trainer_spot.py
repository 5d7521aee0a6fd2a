"""benchmarks/spot.py on a tiny model: GRPO behind NAT, on sites that are slow, die and join."""

import re
import subprocess
import sys

import pytest
from manual import ROOT
from test_example import make_model


def test_all_sites_and_a_worker_end_with_the_same_bits(tmp_path):
    make_model(tmp_path)
    command = [sys.executable, ROOT / "benchmarks/spot.py", f"--model={tmp_path}", "--steps=120"]
    done = subprocess.run([*command, "--lr=1e-3", "--rtt=4"], capture_output=True, text=True)
    if done.stderr.startswith("this needs"):
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stdout + done.stderr
    digests = re.findall(r"^([0-9a-f]{16})  ", done.stdout, re.MULTILINE)
    assert len(digests) == 4 and len(set(digests)) == 1
    joined = re.findall(r"(\w+) has joined at step (\d+)", done.stdout)
    assert [name for name, _ in joined[3:]] == ["ohio", "sydney"] and int(joined[3][1]) > 0
    before, after = done.stdout.split("which publishes, is killed")
    assert "publishes, from step" in before and "publishes, from step" in after
