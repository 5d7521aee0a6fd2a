import subprocess
import sys
from pathlib import Path

import numpy as np
import pulseloco
import pytest

UNDER_MPI = """
import sys
import numpy as np
from mpi4py import MPI
import pulseloco

with pulseloco.Communicator.from_mpi(MPI.COMM_WORLD.Dup(), codec="fast") as comm:
    sparse = [np.zeros(1000, "f4"), np.ones((), "f4")]
    sparse[0][comm.rank] = 3
    stats = comm.allreduce(sparse, op="sum")
    assert sparse[0][:4].tolist() == [3, 3, 3, 0] and sparse[1] == 3 and stats.entries_union == 4
    rows = [[1, 1], [1 - comm.rank / 4, 1 - 2**-20], [0, 0], [0, 0]]
    theta, local, momentum, residual = np.array(rows, "f4")
    comm.outer_step(theta, local, momentum, residual, lr=1, mu=0)
    assert theta.tolist() == local.tolist() == [0.75, 1] and residual.tolist() == [0, 2**-20]
    theta, local, momentum, _ = np.array(rows, "f4")
    comm.outer_step(theta, local, momentum, None, lr=1, mu=0)
    assert theta.tolist() == [0.75, 1] and local.tolist() == [0.75, 1 - 2**-20]
assert "torch" not in sys.modules
"""


def test_under_mpi4py():
    if not Path(pulseloco.__file__).with_name("_libpulseloco_mpi.so").exists():
        pytest.skip("pulseloco was built without MPI")
    launch = Path(__file__).parents[2] / "scripts/launch"
    subprocess.run(
        [launch, "3", sys.executable, "-m", "mpi4py", "-c", UNDER_MPI], check=True, timeout=120
    )


def test_bad_arrays_are_named():
    good = np.zeros(4, "f4")
    frozen = np.frombuffer(bytes(16), "f4")
    with pulseloco.Communicator.alone() as comm:
        for arguments, words in [
            ([np.zeros(4)], "grad is float64"),
            ([good[::2]], "not contiguous"),
            ([frozen], "out is read-only"),
            ([good, frozen[:3], good.copy()], "theta has 3 elements"),
            ([[good, good.copy()], [frozen], [good.copy()]], "theta has 1 tensors"),
            ([good, frozen], "residual is NULL"),
            (["text"], "is a str"),
        ]:
            with pytest.raises(pulseloco.ArgumentError, match=words):
                comm.allreduce(*arguments)
        assert comm.allreduce(good + 1, frozen, good).entries_sent == 4
    with pytest.raises(pulseloco.StateError, match="closed"):
        comm.allreduce(good)
