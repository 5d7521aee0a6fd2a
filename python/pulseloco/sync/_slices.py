"""Blocks of published tensors, as trainers and workers hold them."""

import ctypes
import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pulseloco import _native
from pulseloco._native import buffers as _buffers
from pulseloco._native.errors import ArgumentError
from pulseloco.sync import _dtypes
from pulseloco.sync._dtypes import Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Slice:
    """Says that `tensor` holds the block of a published tensor that starts at `offsets`.

    `tensor` may be any view, such as some rows of a fused weight, or a transpose. `offsets` has the
    block's first index in each dimension. `whole_shape` is the published tensor's. A publisher must
    give it; for a worker, it is checked if it is given.
    """

    tensor: Any
    offsets: Sequence[int]
    _: dataclasses.KW_ONLY
    whole_shape: Sequence[int] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """A checked Slice, a DTensor's shard, or a whole tensor, which has no offsets."""

    tensor: Any
    offsets: Shape | None
    whole: Shape | None


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_part(value: Any) -> bool:
    return isinstance(value, (Slice, list, tuple)) or is_dtensor(value)


def span_of(tensor: Any) -> range:
    """Return the addresses of a PyTorch tensor's elements, or none if it has no memory for them."""
    torch = sys.modules["torch"]
    # A subclass's own view of itself does not matter here, and may be slow, or raise.
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.numel() == 0:
            return range(0)
        storage = tensor.untyped_storage()
        if (
            storage.device.type == "meta"
            or tensor.data_ptr() == tensor.storage_offset() * tensor.element_size()
        ):
            return range(0)
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in steps)
        if (tensor.storage_offset() + count) * tensor.element_size() > storage.nbytes():
            return range(0)
        return range(tensor.data_ptr(), tensor.data_ptr() + count * tensor.element_size())


def check_memory(name: str, value: Any) -> None:
    """Check that C can find the elements of an array or a tensor by its address and strides."""
    if _buffers.is_tensor(value) and sys.modules["torch"].nn.parameter.is_lazy(value):
        raise ArgumentError(f"{name} is not initialised yet; run its module once")
    if hasattr(value, "ds_numel") and value.ds_numel != value.numel():
        raise ArgumentError(f"{name} is partitioned by DeepSpeed's ZeRO-3; gather it first")
    _buffers.gpu_of(value, name)
    if _buffers.is_tensor(value) and value.numel() > 0 and not span_of(value):
        raise ArgumentError(
            f"{name}, a {type(value).__name__}, has no dense memory of its own: it wraps other "
            "tensors, is sparse, or has been freed. Give a dict with a plain tensor for it"
        )


def _index(name: str, field: str, numbers: Sequence[int], ndim: int) -> Shape:
    is_valid = isinstance(numbers, Sequence) and len(numbers) == ndim
    if not is_valid or not all(
        isinstance(n, (int, np.integer)) and 0 <= n < 2**63 for n in numbers
    ):
        raise ArgumentError(
            f"the slice of {name} has {field}={numbers}; that must be {ndim} whole numbers, one "
            "for each dimension of its tensor"
        )
    return tuple(map(int, numbers))


def _interleaved_runs(tensor: Any, dim: int) -> list[range]:
    """Return the runs of indices that a DTensor's local shard has along a dimension, in order."""
    indices, mesh = np.arange(tensor.shape[dim]), tensor.device_mesh

    def chunk(these: Any, count: int, index: int) -> Any:
        size = -(-len(these) // count)
        return these[index * size : (index + 1) * size]

    for placement, count, index in zip(
        tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True
    ):
        if getattr(placement, "dim", None) in (dim, dim - tensor.ndim):
            groups = int(getattr(placement, "split_factor", 1))
            indices = np.concatenate(
                [chunk(chunk(indices, groups, n), count, index) for n in range(groups)]
            )
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [range(run[0], run[-1] + 1) if len(run) else range(0) for run in runs]


def _interleaved_shard(name: str, tensor: Any, local: Any) -> list[Block]:
    """A strided shard takes a share of each of several groups, as of a packed gate and up."""
    blocks = [Block(local, (), tuple(tensor.shape))]
    for dim in range(tensor.ndim):
        runs = _interleaved_runs(tensor, dim)
        if sum(map(len, runs)) != local.shape[dim]:
            raise ArgumentError(f"{name}'s strided shards are uneven; describe them with Slices")
        blocks = [
            Block(view, (*(block.offsets or ()), run.start), block.whole)
            for block in blocks
            for run, view in zip(
                runs, block.tensor.split([len(run) for run in runs], dim), strict=True
            )
        ]
    return blocks


def _shard(name: str, tensor: Any) -> list[Block]:
    if any(placement.is_partial() for placement in tensor.placements):
        raise ArgumentError(f"{name} is a partial sum; redistribute it first")
    if tensor.device_mesh.get_coordinate() is None:
        return []
    local = tensor.to_local().detach()
    check_memory(name, local)
    if any(hasattr(placement, "split_factor") for placement in tensor.placements):
        return _interleaved_shard(name, tensor, local)
    (chunk,) = tensor.__create_chunk_list__()
    return [Block(local.view(chunk.sizes), tuple(chunk.offsets), tuple(tensor.shape))]


def blocks_of(name: str, value: Any) -> list[Block]:
    """Take a tensor, a DTensor, a Slice, or a list of those."""
    if isinstance(value, (list, tuple)):
        return [block for each in value for block in blocks_of(name, each)]
    if is_dtensor(value):
        return _shard(name, value)
    tensor = value.tensor if isinstance(value, Slice) else value
    check_memory(name, tensor)
    if not isinstance(value, Slice):
        return [Block(tensor, None, tuple(tensor.shape))]
    shape = value.whole_shape
    whole = None if shape is None else _index(name, "whole_shape", shape, tensor.ndim)
    return [Block(tensor, _index(name, "offsets", value.offsets, tensor.ndim), whole)]


def _strides(name: str, tensor: Any) -> Shape:
    if not isinstance(tensor, np.ndarray):
        return tuple(tensor.stride())
    if not tensor.flags.writeable:
        raise ArgumentError(f"{name} is read-only")
    if any(stride < 0 or stride % tensor.itemsize for stride in tensor.strides):
        raise ArgumentError(f"{name} has a stride that is negative, or is not whole elements")
    return tuple(stride // tensor.itemsize for stride in tensor.strides)


def place_of(name: str, block: Block) -> tuple[Any, ...]:
    """Return all that says which memory a block is, and what that stands for."""
    tensor = block.tensor
    # A view keeps its old memory when its parameter is given new data.
    base = getattr(tensor, "_base", None)
    if (
        base is not None
        and base.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr()
    ):
        raise ArgumentError(
            f"the slice of {name} views memory that its tensor has left; make the slices again"
        )
    layout = _dtypes.describe(tensor), _strides(name, tensor), block.offsets, block.whole
    return name, _buffers.address_of(tensor), *layout


def mark_of(value: Any) -> object:
    """Return what stays equal only if all that `place_of` finds in a value does. It checks nothing,
    and so is cheap enough for a commit's pause. Other kinds of value get a mark that equals none.
    """
    if isinstance(value, (list, tuple)):
        return list(map(mark_of, value))
    try:
        if isinstance(value, Slice):
            whole = value.whole_shape
            return mark_of(value.tensor), tuple(value.offsets), whole is None or tuple(whole)
        if isinstance(value, np.ndarray):
            return value.__array_interface__
        if _buffers.is_tensor(value) and not is_dtensor(value):
            base = None if value._base is None else value._base.data_ptr()
            return value.data_ptr(), value.shape, value.stride(), value.dtype, base
    except (RuntimeError, TypeError):  # the full check says what is wrong
        pass
    return object()


def c_slice(name: str, block: Block) -> _native.Slice:
    tensor = block.tensor
    dtype = _buffers.dtype_name(tensor)
    extra = _dtypes.extra_dimension(dtype)

    def array(numbers: Shape | None, last: Shape) -> Any:
        return None if numbers is None else (ctypes.c_size_t * (len(numbers) + 2))(*numbers, *last)

    strides = tuple(stride * math.prod(extra) for stride in _strides(name, tensor))
    return _native.Slice(
        _dtypes.c_tensor(name, _buffers.address_of(tensor), dtype, tuple(tensor.shape)),
        array(block.offsets, (0,) * len(extra)),
        array(None if block.offsets is None else block.whole, extra),
        array(None if _buffers.is_contiguous(tensor) else strides, (1,) * len(extra)),
    )
