"""Named weights, as PULSESync's C calls take them."""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from pulseloco import _names, _native, _storage
from pulseloco._native import buffers as _buffers
from pulseloco._native import core
from pulseloco._native.errors import ArgumentError, IncompleteError, StateError
from pulseloco._rounds import connection as _connection
from pulseloco.sync import _dtypes, _slices


def state_of(module: Any) -> dict[str, Any]:
    """Return the tensors of a module's state_dict, tied ones under all their names."""
    state = module.state_dict(keep_vars=True)
    for name, value in state.items():
        is_packed = isinstance(value, (tuple, list)) and any(map(_buffers.is_tensor, value))
        if is_packed and not name.endswith("_extra_state"):
            raise ArgumentError(
                f"{name} packs several tensors, as a quantised layer does; give a dict of plain "
                "tensors instead of the module"
            )
    return {name: value for name, value in state.items() if _buffers.is_tensor(value)}


def named(weights: Any) -> dict[str, Any]:
    """Return a module's or a mapping's tensors by name.

    A module's tied weights appear once, under their first name, as Hugging Face stores them.
    """
    if not hasattr(weights, "state_dict"):
        return dict(weights)
    first_names: dict[int, str] = {}
    return {
        name: value
        for name, value in state_of(weights).items()
        if first_names.setdefault(id(value), name) == name
    }


def floats(tensors: Mapping[str, Any]) -> set[str]:
    return {
        name
        for name, value in tensors.items()
        if _buffers.is_tensor(value) and _buffers.dtype_name(value) == "float32"
    }


def check_keep_float32(keep_float32: Collection[str], names: Collection[str] | None) -> None:
    if isinstance(keep_float32, str):
        raise ArgumentError("keep_float32 is a string; give a list of names")
    for name in sorted(_names.matched(keep_float32, names or ()).values()):
        if names is not None and name not in names:
            raise ArgumentError(f"keep_float32 has {name}, and the weights have not")


def masters(tensors: dict[str, Any], bfloat16: bool, keep_float32: Collection[str]) -> set[str]:
    """Return the names of the tensors that stand for their bfloat16 casts."""
    check_keep_float32(keep_float32, tensors)
    kept = _names.matched(keep_float32, tensors).values()
    return floats(tensors) - set(kept) if bfloat16 else set()


def _contiguous(name: str, value: Any) -> Any:
    _slices.check_memory(name, value)
    if isinstance(value, np.ndarray):
        if value.flags.c_contiguous:
            return value
        copy = value.copy()
        copy.flags.writeable = value.flags.writeable
        return copy
    return value.detach().contiguous()


class Weights:
    """A table with a pulse_tensor for each weight.

    A weight that is not contiguous is copied, and `write_back` copies the result to the original.
    """

    def __init__(self, weights: Any, *, written: bool = False, cast: Collection[str] = ()) -> None:
        self.given: Mapping[str, Any] = named(weights)
        self.is_written = written
        self._module = weights if hasattr(weights, "load_state_dict") else None
        for name in (name for name, value in self.given.items() if _slices.is_part(value)):
            raise ArgumentError(
                f"{name} is a {type(self.given[name]).__name__}, and this call takes whole "
                "tensors; a Publisher and a Follower take DTensors and Slices"
            )
        self.buffers = [
            _buffers.view(_contiguous(name, value), name, written=written)
            for name, value in self.given.items()
        ]
        self.gpu = _buffers.common_gpu(self.buffers)
        self.count = len(self.buffers)
        self.table = (_native.NamedTensor * self.count)()
        for index, (name, buffer) in enumerate(zip(self.given, self.buffers, strict=True)):
            shape = tuple(buffer.owner.shape)
            self.table[index] = _dtypes.c_tensor(name, buffer.address, buffer.dtype, shape)
            if name in cast:
                self.table[index].dtype = _dtypes.F32_AS_BF16

    def rename(self, names: Mapping[str, str]) -> None:
        """Give C other names than those that the weights were given with."""
        for entry, name in zip(self.table, self.given, strict=True):
            entry.name = names[name].encode()

    def digest(self) -> int:
        result = ctypes.c_uint64()
        core.pulse_sync_digest(context(self), self.table, self.count, ctypes.byref(result))
        return result.value

    def _are_copies(self) -> bool:
        """A hook, or get_extra_state, may give state_dict tensors that the module never reads."""
        again = self.given if self._module is None else named(self._module)
        return any(
            _buffers.address_of(again[name]) != _buffers.address_of(value)
            for name, value in self.given.items()
        )

    def _copy_back(self) -> None:
        for value, buffer in zip(self.given.values(), self.buffers, strict=True):
            if isinstance(value, np.ndarray):
                if value is not buffer.owner:
                    value[...] = buffer.owner
            elif not value.is_contiguous():
                value.data.copy_(buffer.owner)
            _buffers.note_written(value)

    def write_back(self) -> None:
        """Bring the result to the caller's weights, and check that if C wrote it to copies."""
        are_copies = self._are_copies()
        if not are_copies and all(map(_buffers.is_contiguous, self.given.values())):
            return self._copy_back()
        written = zip(self.given, self.buffers, strict=True)
        result = Weights({name: buffer.owner for name, buffer in written}).digest()
        self._copy_back()
        module: Any = self._module
        if are_copies and Weights(module).digest() != result:
            state = module.state_dict()
            state.update(self.given)
            module.load_state_dict(state, strict=False)
        if Weights(module if are_copies else self.given).digest() != result:
            raise IncompleteError(
                "the module's state_dict has copies of its weights, and load_state_dict does not "
                "take them back; give a dict of the tensors that it really uses"
                if are_copies
                else "some of the tensors overlap in memory, and their published values differ"
            )


class Context:
    """A pulse_sync. On a stream of its own, it neither waits for other work nor holds that up."""

    def __init__(self, gpu: int | None, *, has_own_stream: bool = False) -> None:
        self.handle = ctypes.c_void_p()
        if gpu is None:
            core.pulse_sync_create(0, ctypes.byref(self.handle))
        else:
            cuda = sys.modules["torch"].cuda
            with cuda.device(gpu):
                allocator = ctypes.byref(_buffers.torch_allocator())
                stream = cuda.Stream().cuda_stream if has_own_stream else None
                _native.cuda().pulse_cuda_sync_create(
                    0, allocator, stream, ctypes.byref(self.handle)
                )
        _connection.finalize(self, core.pulse_sync_destroy, self.handle)


_local = threading.local()


def _addresses(all_weights: Iterable[Weights]) -> set[int]:
    return {buffer.address for weights in all_weights for buffer in weights.buffers} - {0}


def claim(*all_weights: Weights) -> int | None:
    """Note that this thread's next call uses the weights, and return their GPU once it is idle."""
    gpu = _buffers.common_gpu([buffer for weights in all_weights for buffer in weights.buffers])
    _buffers.finish_stream(gpu)
    depth = _storage.handler_depth()
    claims: dict[int, weakref.WeakSet[Weights]] = vars(_local).setdefault("claims", {})
    in_use = [each for outer, claimed in claims.items() if outer < depth for each in claimed]
    if in_use and _addresses(in_use) & _addresses(each for each in all_weights if each.is_written):
        raise StateError("a signal handler cannot write weights that the interrupted call is using")
    claims[depth] = weakref.WeakSet(all_weights)
    return gpu


def context(*all_weights: Weights) -> ctypes.c_void_p:
    """Claim the weights, and return this thread's pulse_sync for their device.

    A signal handler that runs while a call waits for a store gets another one.
    """
    gpu, depth = claim(*all_weights), _storage.handler_depth()
    contexts: dict[tuple[int | None, int], Context] = vars(_local).setdefault("contexts", {})
    if (gpu, depth) not in contexts:
        contexts[gpu, depth] = Context(gpu)
    return contexts[gpu, depth].handle


def _forget_contexts() -> None:
    """Drop the contexts in a forked child, which does not have their threads."""
    vars(_local).pop("contexts", None)


os.register_at_fork(after_in_child=_forget_contexts)
