"""One view of NumPy arrays and PyTorch tensors. Each library is used only if already imported."""

import ctypes
import functools
import math
import sys
from dataclasses import dataclass
from typing import Any

from pulseloco import _native
from pulseloco._native.errors import ArgumentError


@dataclass(frozen=True)
class Buffer:
    """Contiguous memory, with a reference to its owner that keeps it alive."""

    owner: Any
    address: int
    count: int
    dtype: str
    gpu: int | None


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def gpu_of(value: Any, name: str) -> int | None:
    """Check that a value is an array or a plain tensor, and return its GPU, if it is on one."""
    if is_array(value):
        return None
    if not is_tensor(value):
        raise ArgumentError(f"{name} is a {type(value).__name__}, not an array or a tensor")
    if value.device.type not in ("cpu", "cuda") or hasattr(value, "to_local"):
        kind = "a DTensor" if hasattr(value, "to_local") else f"on {value.device}"
        raise ArgumentError(f"{name} is {kind}; it must be a plain CPU or CUDA tensor")
    if value.is_conj() or value.is_neg():
        raise ArgumentError(f"{name} is a lazy view; call resolve_conj() or resolve_neg() on it")
    return int(value.device.index) if value.is_cuda else None


def address_of(value: Any) -> int:
    return int(value.ctypes.data if is_array(value) else value.data_ptr())


def is_contiguous(value: Any) -> bool:
    return bool(value.flags.c_contiguous if is_array(value) else value.is_contiguous())


def view(value: Any, name: str, *, written: bool) -> Buffer:
    gpu = gpu_of(value, name)
    if written and is_array(value) and not value.flags.writeable:
        raise ArgumentError(f"{name} is read-only")
    if not is_contiguous(value):
        raise ArgumentError(f"{name} is not contiguous")
    return Buffer(value, address_of(value), math.prod(value.shape), dtype_name(value), gpu)


def common_gpu(buffers: list[Buffer]) -> int | None:
    return one_place({buffer.gpu for buffer in buffers if buffer.count})


def unless_offloaded(buffers: list[Buffer]) -> list[Buffer]:
    """Leave out pinned tensors if others are on a GPU, which can then stream them."""
    if all(buffer.gpu is None for buffer in buffers):
        return buffers
    return [
        each
        for each in buffers
        if each.gpu is not None or not (is_tensor(each.owner) and each.owner.is_pinned())
    ]


def one_place(places: set[int | None]) -> int | None:
    if len(places) > 1:
        names = sorted("the host" if gpu is None else f"GPU {gpu}" for gpu in places)
        raise ArgumentError(
            f"the tensors must all be in one place, and are on {' and '.join(names)}"
        )
    return places.pop() if places else None


def finish_stream(gpu: int | None) -> None:
    """Wait for the work that this thread has given to a GPU."""
    if gpu is not None:
        sys.modules["torch"].cuda.current_stream(gpu).synchronize()


def note_written(value: Any) -> None:
    """Tell autograd that a tensor has changed, since it cannot see the C library's writes."""
    if is_tensor(value) and not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)


def current_stream(gpu: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(gpu).cuda_stream)


@functools.cache
def torch_allocator() -> _native.Allocator:
    """An allocator on PyTorch's caching allocator, which may already hold all of a GPU's memory."""
    cuda = sys.modules["torch"].cuda

    def allocate(_context: int, size: int, device: int, stream: int | None) -> int | None:
        # The cache keeps blocks by stream, and the library's streams end with its communicator. So
        # allocate on the default stream, and wait for that stream, which may still be using the
        # block.
        default = cuda.default_stream(device)
        try:
            memory = int(cuda.caching_allocator_alloc(size, device, default))
        except RuntimeError:
            return None
        if stream:
            cuda.ExternalStream(stream, device).wait_stream(default)
        return memory

    def release(_context: int, memory: int, _size: int, _device: int) -> None:
        cuda.caching_allocator_delete(memory)

    callbacks = _native.ALLOCATE(allocate), _native.RELEASE(release)
    addresses = (ctypes.cast(callback, ctypes.c_void_p) for callback in callbacks)
    return _native.Allocator(ctypes.sizeof(_native.Allocator), None, *addresses)
