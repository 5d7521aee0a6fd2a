"""Where a rank's piece of a tensor lies in the whole, so that checkpoints can be resharded."""

import functools
import importlib.util
from typing import Any, NamedTuple

import torch


class Box(NamedTuple):
    whole: tuple[int, ...]  # the shape of the whole tensor
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    def narrow(self, dim: int, start: int, length: int) -> "Box":
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[dim] += start
        sizes[dim] = length
        return Box(self.whole, tuple(offsets), tuple(sizes))

    def covers(self, other: "Box") -> bool:
        ends = zip(self.offsets, self.sizes, other.offsets, other.sizes, strict=False)
        return self.whole == other.whole and (
            0 in other.sizes
            or all(at <= start and start + n <= at + size for at, size, start, n in ends)
        )


def box_of(tensor: Any) -> Box:
    """Return the box of a DTensor's local shard, of a labelled tensor, or else of all of it."""
    if hasattr(tensor, "to_local"):
        (chunk,) = tensor.__create_chunk_list__()
        return Box(tuple(tensor.shape), tuple(chunk.offsets), tuple(chunk.sizes))
    if is_labelled(tensor):
        return Box(tensor.global_shape, tensor.corner, tuple(tensor.shape))
    return Box(tuple(tensor.shape), (0,) * tensor.dim(), tuple(tensor.shape))


def is_labelled(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "corner")


def label(tensor: torch.Tensor, box: Box | None) -> torch.Tensor:
    """Give a plain tensor the attributes of torch.distributed.checkpoint's CheckpointableTensor.

    They hold only numbers, so torch.save keeps them too. With no box, nothing is added.
    """
    if box is not None:
        # An empty chunk is left out, since it could displace a real one at the same offsets.
        chunks = 1 if tensor.numel() or 0 in box.whole else 0
        vars(tensor).update(
            global_shape=box.whole,
            corner=box.offsets,
            global_offsets=(box.offsets,) * chunks,
            local_offsets=((0,) * tensor.dim(),) * chunks,
            local_sizes=(tuple(tensor.shape),) * chunks,
        )
    return tensor


@functools.cache
def labels_are_read() -> bool:
    """Whether this PyTorch's distributed checkpoints know of CheckpointableTensor."""
    return importlib.util.find_spec("torch.distributed.checkpoint.protocol") is not None


def crop(tensor: torch.Tensor, held: Box, wanted: Box) -> torch.Tensor:
    """Return a view of the elements of `wanted`, from a tensor whose box covers it."""
    if 0 in wanted.sizes:
        return tensor.new_empty(wanted.sizes)
    places = zip(held.offsets, wanted.offsets, wanted.sizes, strict=True)
    return tensor[tuple(slice(start - at, start - at + n) for at, start, n in places)]
