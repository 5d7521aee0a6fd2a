"""pulse_comm and pulse_round."""

import contextlib
import ctypes
import dataclasses
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

from typing_extensions import Unpack

from pulseloco import _buffers, _native
from pulseloco._errors import ArgumentError, PulseError, StateError
from pulseloco._native import core

CODECS = ("small", "fast")
ALGORITHMS = ("auto", "allgather", "split")
OPS = ("mean", "sum")
Op = Literal["mean", "sum"]


class Settings(TypedDict, total=False):
    """Keywords for whatever makes a communicator. The first four must match on all ranks."""

    mantissa_bits: int
    gate_scale: float
    codec: Literal["small", "fast"]
    algorithm: Literal["auto", "allgather", "split"]
    threads: int
    timeout: float | timedelta | None
    workspace_limit: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """One round, as this rank saw it. The fields are those of pulse_stats."""

    elements: int
    entries_sent: int
    entries_union: int
    bytes_sent: int
    bytes_received: int
    dense_ring_bytes: int
    workspace_bytes: int
    residual_norm: float
    select_seconds: float
    encode_seconds: float
    decode_seconds: float
    wait_seconds: float
    commit_seconds: float
    algorithm: str
    threads: int
    isa: str

    @property
    def density(self) -> float:
        return self.entries_sent / max(self.elements, 1)


def _choose(name: str, value: object, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise ArgumentError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    return choices.index(value)


def _milliseconds(timeout: float | timedelta | None) -> int:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not 0 < seconds < 2**31:
        raise ArgumentError(f"timeout is {timeout}; give seconds above 0, or None for no limit")
    return 0 if seconds is None else max(round(1000 * seconds), 1)


def make_config(settings: Settings) -> _native.Config:
    for name, value in settings.items():
        if name not in Settings.__annotations__:
            raise TypeError(
                f"{name} is not one of the settings: {', '.join(Settings.__annotations__)}"
            )
        # ctypes would let these wrap round.
        bits = 63 if name == "workspace_limit" else 31
        if name != "timeout" and isinstance(value, int | float) and not 0 <= value < 2**bits:
            raise ArgumentError(f"{name} is {value}, which is out of range")
    return _native.Config(
        size=ctypes.sizeof(_native.Config),
        mantissa_bits=settings.get("mantissa_bits", 23),
        gate_scale=settings.get("gate_scale", 1),
        codec=_choose("codec", settings.get("codec", "small"), CODECS),
        algorithm=_choose("algorithm", settings.get("algorithm", "auto"), ALGORITHMS),
        threads=settings.get("threads", 0),
        timeout_ms=_milliseconds(settings.get("timeout", 1800)),
        workspace_limit=settings.get("workspace_limit", 0),
    )


class Round:
    """A round that has begun. End it with `commit` or `abort`; a `with` block aborts it."""

    def __init__(self, comm: "Communicator", handle: ctypes.c_void_p, names: Sequence[str]) -> None:
        _native.require_handle(handle, "a Round comes from a call that begins one")
        self._comm: Communicator | None = comm
        self._handle = handle
        self._names = names
        self._after: list[Callable[[Stats], None]] = []

    def __enter__(self) -> "Round":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Aborting waits to tell the other ranks, and Ctrl-C is most often for one that is late.
        if kind and not issubclass(kind, Exception) and self._comm is not None:
            self._comm._hang_up()
        with contextlib.suppress(PulseError):
            self.abort()

    @property
    def is_open(self) -> bool:
        return self._comm is not None and not self._comm.closed

    def _call(self, function: Any, *arguments: Any) -> "Communicator":
        comm = self._comm
        if comm is None or comm.closed:
            raise StateError("the round has ended")
        try:
            function(self._handle, *arguments)
        except StateError:
            raise
        except PulseError as error:
            self._end()
            raise _with_names(error, self._names) from None
        return comm

    def _end(self) -> None:
        if self._comm is not None:
            self._comm._held.clear()
        self._comm = None
        self._after = []

    def test(self) -> bool:
        """Whether `wait` would return at once. A failure is raised, and ends the round."""
        done = ctypes.c_int()
        self._call(core.pulse_round_test, ctypes.byref(done))
        return bool(done.value)

    def wait(self) -> None:
        """Once this returns, `commit` needs no other rank."""
        if self._comm is not None and not self._comm._in_background:
            self._call(core.pulse_round_wait)
        while not self.test():  # and not in C, so that Ctrl-C is heard
            time.sleep(0.0005)

    def commit(self) -> Stats:
        """Wait if need be, and write the results."""
        self.wait()
        stats = self._call(core.pulse_round_commit).stats
        after = self._after
        self._end()
        for action in after:
            action(stats)
        return stats

    def abort(self) -> None:
        """End the round with nothing written. Ranks that are still exchanging get AbortedError."""
        if self.is_open:
            self._call(core.pulse_round_abort)
        self._end()


def _with_names(error: PulseError, names: Sequence[str]) -> PulseError:
    before, found, rest = str(error).partition("tensors[")
    index, _, after = rest.partition("]")
    if found and index.isdigit() and int(index) < len(names):
        return type(error)(f"{before}{names[int(index)]}{after}")
    return error


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _close(handle: ctypes.c_void_p, on_close: Callable[[], None], held: list[Any]) -> None:
    core.pulse_comm_destroy(handle)
    on_close()
    held.clear()


class Communicator:
    """The C library's rounds on float32 arrays or tensors, where they lie.

    Make one with `from_mpi` or `alone`. Every buffer may also be a list, for one round over many.
    """

    def __init__(
        self,
        handle: ctypes.c_void_p,
        *,
        in_background: bool = False,
        on_close: Callable[[], None] = lambda: None,
        hang_up: Callable[[], None] = lambda: None,
    ) -> None:
        _native.require_handle(handle, "use Communicator.from_mpi, .alone or torch.connect")
        self._hang_up = hang_up
        self._handle = handle
        self._in_background = in_background
        self._held: list[Any] = []  # the open round's buffers
        self._has_allocator = False
        self._finalizer = weakref.finalize(self, _close, handle, on_close, self._held)
        self.rank: int = core.pulse_comm_rank(handle)
        self.size: int = core.pulse_comm_size(handle)

    @classmethod
    def from_mpi(cls, comm: Any = None, **settings: Unpack[Settings]) -> "Communicator":
        """Collective over an mpi4py communicator, or COMM_WORLD. It takes the `Settings`."""
        from mpi4py import MPI

        handle = ctypes.c_void_p()
        _native.mpi().pulse_python_from_mpi(
            (MPI.COMM_WORLD if comm is None else comm).py2f(),
            MPI.Get_library_version().encode().rstrip(b"\0"),
            ctypes.byref(make_config(settings)),
            ctypes.byref(handle),
        )
        return cls(handle, in_background=MPI.Query_thread() == MPI.THREAD_MULTIPLE)

    @classmethod
    def alone(cls, **settings: Unpack[Settings]) -> "Communicator":
        """One rank, with no network. It takes the `Settings`."""
        handle = ctypes.c_void_p()
        transport = _native.Transport(size=ctypes.sizeof(_native.Transport), ranks=1)
        config = make_config(settings)
        core.pulse_comm_from_transport(*map(ctypes.byref, (transport, config, handle)))
        return cls(handle)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Abort any open round, and free everything."""
        self._finalizer()

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def _open_handle(self) -> ctypes.c_void_p:
        if self.closed:
            raise StateError("the communicator is closed")
        return self._handle

    @property
    def stats(self) -> Stats:
        """The last round that succeeded."""
        raw = _native.Statistics(size=ctypes.sizeof(_native.Statistics))
        core.pulse_comm_get_stats(self._open_handle(), ctypes.byref(raw))
        values = {field.name: getattr(raw, field.name) for field in dataclasses.fields(Stats)}
        values.update(algorithm=ALGORITHMS[raw.algorithm], isa=raw.isa.decode())
        return Stats(**values)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """The other ranks are in their round by now, so tell them what is wrong with this one."""
        handle = self._open_handle()
        try:
            yield
        except Exception as error:
            with contextlib.suppress(PulseError):
                core.pulse_python_refuse(handle, str(error).encode(errors="replace"))
            raise

    def _begin(
        self, call: str, scalars: tuple[Any, ...], columns: dict[str, Any], names: Sequence[str]
    ) -> Round:
        written = columns if call == "outer_step" else ("out", "residual")
        with self._failing_together():
            rows = _tabulate(columns, written, names)
            buffers = [buffer for row in rows for buffer in row if buffer]
            gpu = _buffers.common_gpu(buffers)
            if gpu is not None and not self._has_allocator:
                allocator = ctypes.byref(_buffers.torch_allocator())
                _native.cuda().pulse_cuda_set_allocator(self._handle, allocator)
                self._has_allocator = True
        table = (_native.RoundTensor * len(rows))()
        for entry, row in zip(table, rows, strict=True):
            entry.buffers[:] = [buffer and buffer.address for buffer in row]
            entry.count = row[0].count if row[0] else 0
        handle = ctypes.c_void_p()
        arguments = (table, len(table), *scalars, self._handle, ctypes.byref(handle))
        if gpu is None:
            getattr(core, f"pulse_{call}_begin")(*arguments)
        else:
            getattr(_native.cuda(), f"pulse_cuda_{call}_begin")(
                *arguments, _buffers.current_stream(gpu)
            )
        self._held[:] = buffers
        return Round(self, handle, names)

    def begin_allreduce(
        self,
        grad: Any,
        theta: Any = None,
        residual: Any = None,
        *,
        out: Any = None,
        op: Op = "mean",
        names: Sequence[str] = (),
    ) -> Round:
        """Collective. Begin `allreduce`. No buffer may be written until the round ends.

        Errors call the items of lists by their `names`.
        """
        columns = {
            "grad": grad,
            "out": grad if out is None else out,
            "theta": theta,
            "residual": residual,
        }
        with self._failing_together():
            scalars = (_choose("op", op, OPS),)
        return self._begin("allreduce", scalars, columns, names)

    def begin_outer_step(
        self,
        theta: Any,
        local: Any,
        momentum: Any,
        residual: Any,
        *,
        lr: float = 0.7,
        mu: float = 0.9,
        names: Sequence[str] = (),
    ) -> Round:
        """Collective. Begin `outer_step`. No buffer may be written until the round ends."""
        columns = {"theta": theta, "local": local, "momentum": momentum, "residual": residual}
        return self._begin("outer_step", (float(lr), float(mu)), columns, names)

    def allreduce(
        self,
        grad: Any,
        theta: Any = None,
        residual: Any = None,
        *,
        out: Any = None,
        op: Op = "mean",
    ) -> Stats:
        """Collective. pulse_allreduce, into `grad` unless there is an `out`.

        With no `theta` and `residual` it is a lossless sparse all-reduce.
        """
        with self.begin_allreduce(grad, theta, residual, out=out, op=op) as pending:
            return pending.commit()

    def outer_step(
        self,
        theta: Any,
        local: Any,
        momentum: Any,
        residual: Any,
        *,
        lr: float = 0.7,
        mu: float = 0.9,
    ) -> Stats:
        """Collective. pulse_outer_step: the gated mean of theta - local, and Nesterov's step."""
        with self.begin_outer_step(theta, local, momentum, residual, lr=lr, mu=mu) as pending:
            return pending.commit()


def _tabulate(
    columns: dict[str, Any], written: Any, names: Sequence[str]
) -> list[list[_buffers.Buffer | None]]:
    """A row of four buffers for each tensor."""
    first, *_ = columns
    count = len(_as_list(columns[first]))
    rows: list[list[_buffers.Buffer | None]] = [[] for _ in range(count)]
    for column, given in columns.items():
        values = [None] * count if given is None else _as_list(given)
        if len(values) != count:
            raise ArgumentError(f"{column} has {len(values)} tensors, and {first} has {count}")
        for index, (row, value) in enumerate(zip(rows, values, strict=True)):
            name = f"{column}[{index}]" if count > 1 else column
            if names:
                name = f"{names[index]}.{column}"
            if value is None and (first != "grad" or column in ("grad", "out")):
                raise ArgumentError(f"{name} is None")
            buffer = (
                None if value is None else _buffers.view(value, name, written=column in written)
            )
            if buffer and buffer.dtype != "float32":
                raise ArgumentError(f"{name} is {buffer.dtype}; it must be float32")
            if buffer and row and row[0] and buffer.count != row[0].count:
                raise ArgumentError(
                    f"{name} has {buffer.count} elements, and {first} has {row[0].count}"
                )
            row.append(buffer)
    return rows
