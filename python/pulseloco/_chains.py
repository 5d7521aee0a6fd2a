"""What every call on a chain needs: where it is, which tensors it has, and a report."""

import ctypes
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from pulseloco import _buffers, _dtypes, _job, _names, _native, _signals, _storage
from pulseloco._dtypes import Published
from pulseloco._errors import (
    ArgumentError,
    ConflictError,
    CorruptError,
    FileError,
    MismatchError,
    NotFoundError,
)
from pulseloco._native import ANY_STEP, core

Path = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """The step that the weights are at, and the files that were written or applied to get there."""

    step: int | None
    patches: int
    anchors: int
    bytes: int


def reported(function: Any, *arguments: Any) -> Report:
    """Make a call whose last argument is a pulse_sync_report."""
    raw = _native.SyncReport(size=ctypes.sizeof(_native.SyncReport))
    function(*arguments, ctypes.byref(raw))
    step = None if raw.step == ANY_STEP else raw.step
    return Report(step=step, patches=raw.patches, anchors=raw.anchors, bytes=raw.bytes)


def whole_number(name: str, number: int | None) -> int:
    if not (number is None or hasattr(number, "__index__")):
        raise ArgumentError(f"{name} is {number!r}, which is not an integer")
    if number is not None and not 0 <= number < ANY_STEP:
        raise ArgumentError(f"{name} is {number}, which is out of range")
    return ANY_STEP if number is None else int(number)


def c_path(path: Path) -> bytes:
    """Encode a path for C, with `~` expanded as a shell would."""
    if _storage.is_url(os.fsdecode(path)):
        raise ArgumentError("only a chain can be a URL; a patch must be a path")
    encoded = os.fsencode(os.path.expanduser(path))
    if b"\0" in encoded:
        raise ArgumentError(f"the path {os.fspath(path)!r} has a null character")
    return encoded


def locate(chain: Path, *, absolute: bool = False) -> bytes:
    """Return what C calls a chain: its directory, or its URL without any credentials."""
    text = os.fsdecode(chain)
    if _storage.is_url(text):
        return os.fsencode(_storage.register(text))
    return os.path.abspath(c_path(chain)) if absolute else c_path(chain)


def lasting(chain: Path) -> str:
    """Return a chain's name in a form that another process, or another directory, can use too."""
    text = os.fsdecode(chain)
    return text if _storage.is_url(text) else os.fsdecode(locate(chain, absolute=True))


class Destination:
    """A publisher's chain and settings, and what it remembers of its own steps there.

    A copy remembers nothing, as after a restart.
    """

    def __init__(self, chain: Path, anchor_every: int, keep: int | None) -> None:
        self._arguments = lasting(chain), anchor_every, keep
        self.location = locate(chain, absolute=True)
        self.config = _native.ChainConfig(
            ctypes.sizeof(_native.ChainConfig),
            whole_number("anchor_every", anchor_every),
            whole_number("keep", keep or 0),
        )
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Destination, self._arguments

    def forget(self) -> None:
        self.history = (ctypes.c_uint64 * 6)()  # a pl_history
        self._has_asked_job = False
        self._rival: str | None = None

    def check_job(self, fingerprint: Callable[[], object]) -> None:
        """Raise if another rank of this job publishes other weights to the chain."""
        if not self._has_asked_job:
            self._rival = _job.find_rival(self.location, fingerprint)
            self._has_asked_job = True
        if self._rival:
            raise ConflictError(
                f"this rank and rank {self._rival} each publish to the chain by themselves, and "
                "hold different weights. If those are parts of one model, give Publisher the "
                "group= of all its ranks; otherwise publish from one rank, or to a chain for each"
            )


def tensors_of(patch: ctypes.c_void_p) -> dict[str, Published]:
    info = _native.PatchInfo(size=ctypes.sizeof(_native.PatchInfo))
    core.pulse_patch_get_info(patch, ctypes.byref(info))
    tensor, found = _native.NamedTensor(), {}
    for index in range(info.tensors):
        core.pulse_patch_get_tensor(patch, index, ctypes.byref(tensor), None)
        shape = tuple(tensor.shape[: tensor.ndim]) if tensor.shape else None
        label = core.pulse_python_label(patch, index)
        found[tensor.name.decode(errors="replace")] = _dtypes.from_c(tensor.dtype, label, shape)
    return found


def _read_tensors(location: bytes, step: int | None) -> dict[str, Published]:
    patch = ctypes.c_void_p()
    core.pulse_python_open_step(location, whole_number("step", step), ctypes.byref(patch))
    try:
        return tensors_of(patch)
    finally:
        core.pulse_patch_destroy(patch)


@_signals.deferred
def published(chain: Path, step: int | None = None) -> dict[str, Published]:
    """Describe the tensors of a step, by default the latest."""
    return _read_tensors(locate(chain), step)


def published_if_readable(location: bytes, step: int | None = None) -> dict[str, Published]:
    """Like `published`, but it leaves a missing or damaged step for the call that follows."""
    try:
        return _read_tensors(location, step)
    except (NotFoundError, CorruptError, MismatchError):
        return {}
    except FileError:
        if _storage.is_url(os.fsdecode(location)):
            raise  # a store that does not answer is not asked twice
        return {}


def check_type(name: str, dtype: str, theirs: Published | None) -> None:
    """Tell apart the types that C takes as bytes, which it does not."""
    if theirs and dtype != theirs.dtype and {dtype, theirs.dtype} <= _dtypes.LABELS.keys():
        raise MismatchError(f"{name} was published as {theirs.dtype}, and is {dtype} here")


def as_published(tensors: Mapping[str, Any], theirs: Mapping[str, Published]) -> dict[str, Any]:
    """Give a worker's tensors their published names, and check their types."""
    renamed = {new: tensors[old] for old, new in _names.matched(tensors, theirs).items()}
    for name, value in renamed.items():
        if hasattr(value, "dtype"):
            check_type(name, _buffers.dtype_name(value), theirs.get(name))
    return renamed


def latest(location: bytes) -> int | None:
    step = ctypes.c_uint64()
    try:
        core.pulse_chain_latest(location, ctypes.byref(step))
    except NotFoundError:
        return None
    return step.value
