"""What the ranks of an OuterOptimizer tell each other, apart from their updates."""

import math
import secrets
import struct
from typing import NamedTuple

import numpy as np

from pulseloco._communicator import Communicator


class Rates(NamedTuple):
    """The settings of one group of parameters."""

    lr: float
    momentum: float
    mantissa_bits: int
    gate_scale: float
    dither: float


class Position(NamedTuple):
    """How far a rank has come. Every committed round raises it."""

    steps: int = 0
    fragment: int = 0  # with overlap, how many fragments have taken the next step already


class Status(NamedTuple):
    new_mark: int  # random, and not 0; rank 0's becomes the communicator's mark
    steps: int = 0
    fragment: int = 0
    clock: int = 0
    committed_mark: int = 0
    digest: int = 0
    weight: float = math.nan
    rates: tuple[Rates, ...] = ()

    @property
    def position(self) -> Position:
        return Position(self.steps, self.fragment)


_HEAD = struct.Struct("<QQQqQQd")
_RATES = struct.Struct("<ddQdd")


def random_mark() -> int:
    return 1 + secrets.randbits(63)


def gather(comm: Communicator, own: Status) -> list[Status]:
    """Collective. All-gather the ranks' statuses in one round, since each round costs a round trip.

    Each rank fills its own row of a table of bytes, and the tables are summed.
    """
    packed = _HEAD.pack(*own[:-1]) + b"".join(_RATES.pack(*each) for each in own.rates)
    table = np.zeros((comm.size, len(packed)), np.float32)
    table[comm.rank] = list(packed)
    comm.allreduce(table, op="sum")
    return [
        Status(*_HEAD.unpack_from(row))._replace(
            rates=tuple(Rates(*each) for each in _RATES.iter_unpack(row[_HEAD.size :]))
        )
        for row in map(bytes, table.astype(np.uint8))
    ]
