"""An exact sparse all-reduce, and lossless weight patches, for training across slow links.

`pulseloco.torch` is for PyTorch, `pulseloco.sync` for patches, `Communicator` for NumPy and MPI.
"""

from pulseloco._native import core as _core
from pulseloco._native.errors import (
    AbortedError,
    ArgumentError,
    ConflictError,
    CorruptError,
    DeviceError,
    FileError,
    IncompleteError,
    MismatchError,
    NotFoundError,
    OutOfMemoryError,
    PeerTimeoutError,
    PulseError,
    RangeError,
    RepeatedError,
    StateError,
    TransportError,
    WrongBaseError,
)
from pulseloco._rounds.communicator import Communicator, Round, Stats
from pulseloco._rounds.settings import Settings

__version__: str = _core.pulse_version().decode()

__all__ = [
    "AbortedError",
    "ArgumentError",
    "Communicator",
    "ConflictError",
    "CorruptError",
    "DeviceError",
    "FileError",
    "IncompleteError",
    "MismatchError",
    "NotFoundError",
    "OutOfMemoryError",
    "PeerTimeoutError",
    "PulseError",
    "RangeError",
    "RepeatedError",
    "Round",
    "Settings",
    "StateError",
    "Stats",
    "TransportError",
    "WrongBaseError",
]
