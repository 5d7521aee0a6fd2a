"""An exception for each pulse_status."""


class PulseError(RuntimeError):
    """Any failure. Unless its message says otherwise, nothing has changed."""


class ArgumentError(PulseError, ValueError):
    """A bad tensor, setting or checkpoint."""


class RangeError(PulseError):
    """A weight or gradient is NaN, infinite, or 2**100 or more."""


class MismatchError(PulseError):
    """Ranks differ in their tensors, settings or weights, or a patch does not fit the tensors."""


class OutOfMemoryError(PulseError, MemoryError):
    """An allocation failed, or a round needs more than `workspace_limit`."""


class CorruptError(PulseError):
    """A message or a patch is damaged."""


class TransportError(PulseError):
    """A peer or the network has failed. Continue in a new group."""


class PeerTimeoutError(TransportError, TimeoutError):
    """There was no progress for `timeout` seconds."""


class AbortedError(PulseError):
    """Another rank aborted the round."""


class StateError(PulseError):
    """A call out of order, or after a TransportError."""


class DeviceError(PulseError):
    """There is no usable GPU, or a CUDA call failed."""


class WrongBaseError(PulseError):
    """A patch was made from other weights."""


class RepeatedError(PulseError):
    """A patch was applied already."""


class FileError(PulseError, OSError):
    """A file could not be read or written."""


class NotFoundError(PulseError, LookupError):
    """A chain has no such step, or lacks a file that is needed to reach it."""


class ConflictError(PulseError):
    """A chain already has this step with other weights, or already has a later step."""


class IncompleteError(PulseError):
    """A file or a GPU failed while a patch was being written. Pull again to repair the weights."""


BY_STATUS: dict[int, type[PulseError]] = {
    1: ArgumentError,
    2: RangeError,
    3: MismatchError,
    4: OutOfMemoryError,
    5: CorruptError,
    6: PeerTimeoutError,
    7: TransportError,
    8: AbortedError,
    9: StateError,
    10: DeviceError,
    11: WrongBaseError,
    12: RepeatedError,
    13: FileError,
    14: NotFoundError,
    15: ConflictError,
    16: IncompleteError,
}
