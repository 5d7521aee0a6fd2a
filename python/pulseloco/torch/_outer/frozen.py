"""Describes frozen parameters in a way that no sharding changes, for a run's sites to compare."""

import ctypes

import torch

from pulseloco import _native
from pulseloco._rounds.update import array_of
from pulseloco.torch import _tensors
from pulseloco.torch._outer.parameters import Parameters
from pulseloco.torch._outer.shard import share_of

_UNSIGNED = {1: 8, 2: 10, 4: 12, 8: 14}  # the pulse_dtype of each width


def _digest_of_share(name: str, tensor: torch.Tensor, replicas: list[int], rank: int) -> int:
    """The ranks' results add up to the whole tensor's digest."""
    held, width = _tensors.local(tensor), tensor.element_size()
    is_plain = held.layout == torch.strided and not hasattr(held, "__tensor_flatten__")
    if not is_plain or width not in _UNSIGNED or not 0 < held.dim() <= 8:
        return _tensors.digest(name, tensor) if rank == replicas[0] else 0
    _tensors.require_memory(name, held)
    box = share_of(tensor, replicas, rank)
    rows = held.as_subclass(torch.Tensor)[_tensors.box_of(tensor).common(box)]
    rows = _tensors.dense(rows, _tensors.HOST)
    whole, offsets, sizes = (array_of(ctypes.c_size_t, each) for each in box)
    block = _native.NamedTensor(
        b"", rows.data_ptr(), rows.numel(), _UNSIGNED[width], held.dim(), sizes
    )
    digest = ctypes.c_uint64()
    _native.core.pulse_slice_digest(
        ctypes.byref(_native.Slice(block, offsets, whole)), ctypes.byref(digest)
    )
    return digest.value


def terms_of_frozen(parameters: Parameters) -> dict[str, str]:
    """Collective over the site. Runs store these texts, so they must never change."""
    site, frozen = parameters.site, parameters.frozen
    with site.failing_together():
        own = {
            name: _digest_of_share(name, each, site.replicas_of(name, each), site.rank)
            for name, each in frozen.items()
        }
    digests = site.gather(own)
    return {
        f"the frozen {parameters.common_names[name]}": (
            f"{str(each.dtype).removeprefix('torch.')} {list(each.shape)} "
            f"{sum(found.get(name, 0) for found in digests) % 2**64:016x}"
        )
        for name, each in frozen.items()
    }
