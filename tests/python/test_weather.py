"""benchmarks/weather.py runs, and counts what it should. Its times are not checked."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

WEATHER = Path(__file__).parents[2] / "benchmarks/weather.py"


@pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="needs torchft")
def test_every_system_gets_through_the_troubles():
    # The store takes 15 seconds to warm up, so the systems that do without it come first.
    options = "--cases troubles --systems gloo torchft-impatient run"
    options += " --seconds 2 --step 0.02 --pause 0.3 --rtt 2 --tensors 4"
    done = subprocess.run(
        [sys.executable, WEATHER, *options.split()], capture_output=True, text=True, timeout=600
    )
    if done.stderr.startswith("weather.py needs"):
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"\| (\w+) \| [\d.]+% \| (\d+) \| ([\d.]+) \|", done.stdout)
    assert [role for role, *_ in rows] == ["healthy", "slow", "paused", "killed"] * 3
    for _, taken, reached in rows[0:3] + rows[8:11]:  # our sites that were not killed
        assert reached == taken
    assert "The sites cannot reach each other" in done.stdout
