"""One rank's share of a parameter, and its outer state."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from pulseloco._rounds.update import Part
from pulseloco.torch._tensors import HOST, Box, box_of, dense, has_cuda_library, local, write_back


def _rows(held: Box, replicas: list[int], rank: int) -> tuple[int, int, int]:
    """Return the dimension, start and length of the rows that a replica takes."""
    dim = next((dim for dim, size in enumerate(held.sizes) if size >= len(replicas)), 0)
    place = replicas.index(rank)
    start, end = (held.sizes[dim] * each // len(replicas) for each in (place, place + 1))
    return dim, start, end - start


def share_of(parameter: torch.Tensor, replicas: list[int], rank: int) -> Box:
    held = box_of(parameter)
    return held.narrow(*_rows(held, replicas, rank)) if held.sizes else held


class Shard:
    """The elements of a parameter that this rank takes across the slow link.

    Replicas within a site hold the same elements, and each takes some rows of them.
    """

    name = ""  # the one that all ranks share
    group = 0  # its index in param_groups
    has_inherited = False  # another site's unsent work, since its last round
    is_overwritten = False  # by weights that training did not lead to
    residual: torch.Tensor | None  # a lean one has none, and what is unsent stays in its weights

    def __init__(self, rank: int, offload: bool, lean: bool) -> None:
        self._rank, self._offload, self._lean = rank, offload, lean

    def start(self, parameter: torch.Tensor, master: torch.Tensor | None, peers: list[int]) -> None:
        """Take θ from the weights. `peers` are the site's ranks that hold the same elements."""
        self.parameter, self.master, self.peers = parameter, master, peers
        self.held_box, self.box = box_of(parameter), share_of(parameter, peers, self._rank)
        self.replicas = peers if parameter.dim() else [self._rank]  # a scalar has no rows to share
        # New tensors, since a distributed checkpoint may just have been loaded into the old ones.
        self.theta = dense(self.weights.float(), self._device(), copy=True)
        self.momentum = torch.zeros_like(self.theta)
        self.residual = None if self._lean else torch.zeros_like(self.theta)

    def follow(self, parameter: torch.Tensor, master: torch.Tensor | None) -> None:
        """Keep the state, for tensors that may be new or on another device."""
        self.parameter, self.master = parameter, master
        device = self._device()
        self.move_state(lambda each: each.to(device))

    def move_state(self, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.theta, self.momentum = move(self.theta), move(self.momentum)
        self.residual = None if self.residual is None else move(self.residual)

    def _device(self) -> torch.device:
        return HOST if self._offload else self.held().device

    def held(self) -> torch.Tensor:
        """All the elements that this rank holds, in FP32 unless a master is yet to be made."""
        return local(self.parameter if self.master is None else self.master)

    def weights_of(self, rank: int) -> torch.Tensor:
        if len(self.replicas) == 1:
            return self.held()
        return self.held().narrow(*_rows(self.held_box, self.replicas, rank))

    @property
    def weights(self) -> torch.Tensor:
        """This rank's rows of the local weights, in place."""
        return self.weights_of(self._rank)

    def has_moved(self) -> bool:
        return not torch.equal(self.weights.to(self.theta), self.theta)

    def forget_progress(self) -> None:
        if self.residual is not None:
            self.residual.zero_()
        self.weights.copy_(self.theta)
        self.is_overwritten = self.has_inherited = False

    def part(self, weights: torch.Tensor | None = None) -> Part:
        whole, offsets, _ = self.box
        return Part(self.name, whole, offsets, self.theta, weights, self.momentum, self.residual)


def _can_stream(shards: Sequence[Shard]) -> bool:
    """Pin offloaded state, and return whether the weights' one GPU can now stream it."""
    is_offloaded = all(each.weights.is_cuda and each.theta.is_cpu for each in shards)
    if not is_offloaded or not all(each.weights.is_contiguous() for each in shards):
        return False
    if len({each.weights.device for each in shards}) == 1 and has_cuda_library():
        # Without enough pinned memory, the host does the work.
        with contextlib.suppress(RuntimeError), torch.cuda.device(shards[0].weights.device):
            for each in shards:
                each.move_state(torch.Tensor.pin_memory)
            return True
    return False


def parts_of(shards: Sequence[Shard], *, copy: bool = False, stream: bool = True) -> list[Part]:
    """Describe the shards to C. Weights that it cannot use in place are copied, to θ's device."""
    if stream and not copy and _can_stream(shards):
        return [each.part(each.weights) for each in shards]
    return [each.part(dense(each.weights, each.theta.device, copy=copy)) for each in shards]


def store_weights(shards: Sequence[Shard], parts: Sequence[Part]) -> None:
    write_back((each.weights for each in shards), (each.local for each in parts))


@contextlib.contextmanager
def writing(shards: Sequence[Shard], *, stream: bool = True) -> Iterator[list[Part]]:
    """The weights are stored even after an error, since the residual may have changed with them."""
    parts = parts_of(shards, stream=stream)
    try:
        yield parts
    finally:
        store_weights(shards, parts)
