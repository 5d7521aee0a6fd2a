"""However a program ends, its status is its own: no abort, and no hang."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pulseloco
import pytest

# Rank 0's status, for each function of endings.py.
ENDINGS = {
    "three_lines": 0,
    "no_clean_up": 0,
    "open_rounds": 3,
    "closed_with_an_open_round": 0,
    "exception_in_a_round": 1,
    "ctrl_c_while_connecting": -signal.SIGINT,
    "after_a_timeout": 3,
    "dead_peer": 1,
    "daemon_in_a_wait": 0,
    "steps_in_an_early_exit_hook": 0,
    "forks": 0,
    "gloo_frees_a_tensor": 0,
    "daemon_in_pytorch": 0,
    "daemon_in_a_sharded_publish": 0,
    "publishes_in_an_exit_hook": 0,
    "forks_with_a_sharded_publisher": 0,
}

UNDER_MPI = """
import signal, sys, threading
import mpi4py
mpi4py.rc.thread_level = sys.argv[1]
import numpy as np
from mpi4py import MPI
import pulseloco
from pulseloco import sync

def interrupt(call, *arguments):
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    try:
        call(*arguments)
    except KeyboardInterrupt:
        return
    sys.exit("the wait was not interrupted")

signal.signal(signal.SIGINT, signal.default_int_handler)
comms, other = [pulseloco.Communicator.from_mpi() for _ in range(3)], MPI.COMM_WORLD.Dup()
array = np.ones(9, "f4")
if comms[0].rank == 0:
    interrupt(comms[0].allreduce, array)
    interrupt(sync.broadcast, comms[1], {"w": array})
    interrupt(pulseloco.Communicator.from_mpi, other)
    pending = comms[2].begin_allreduce(array)
    interrupt(pending.wait)
    assert pending.is_open and all(array == 1)
MPI.COMM_WORLD.Barrier()
if sys.argv[2] == "finalize":
    MPI.Finalize()
    assert all(comm.closed for comm in comms)
"""


def test_every_ending_on_gloo(tmp_path):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("endings.py"), tmp_path, *ENDINGS],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        timeout=400,
    )
    statuses = json.loads(done.stdout.splitlines()[-1])
    assert statuses == {name: [status, 0] for name, status in ENDINGS.items()}, done.stderr
    assert "Exception ignored" not in done.stderr, done.stderr


@pytest.mark.parametrize(
    "threads, ending", [("multiple", "finalize"), ("multiple", "return"), ("funneled", "return")]
)
def test_interrupts_and_an_open_round_under_mpi(threads, ending):
    if not Path(pulseloco.__file__).with_name("_libpulseloco_mpi.so").exists():
        pytest.skip("pulseloco was built without MPI")
    launch = Path(__file__).parents[2] / "scripts/launch"
    command = [launch, "2", sys.executable, "-c", UNDER_MPI, threads, ending]
    subprocess.run(command, check=True, timeout=60)
