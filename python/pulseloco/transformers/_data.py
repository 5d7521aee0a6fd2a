"""Gives each site its own examples: by dealing them out in turn, or in an order of its own."""

import copy
import functools
import hashlib
import itertools
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset

from pulseloco import ArgumentError

SAMPLES = 16  # the examples that stand for a dataset


class _Transparent:
    """Passes public attributes through to `dataset`, such as its own methods."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.dataset, name, value)


class _Subset(_Transparent, Subset[Any]):
    def __init__(self, dataset: Any, indices: list[int]) -> None:
        vars(self).update(dataset=dataset, indices=indices)


class _EveryNth(_Transparent, IterableDataset[Any]):
    _first: int
    _stride: int

    def __init__(self, dataset: Any, first: int, stride: int) -> None:
        vars(self).update(dataset=dataset, _first=first, _stride=stride)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.dataset, self._first, None, self._stride)


class _SizedEveryNth(_EveryNth):
    """Leaves out the last few examples, so that all sites get as many."""

    def __len__(self) -> int:
        return len(self.dataset) // self._stride

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(super().__iter__(), len(self))


def _is_turn(site: int, sites: int, _example: Any, index: int) -> bool:
    return index % sites == site


def _select(dataset: Any, indices: list[int]) -> Any:
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(dataset, datasets.Dataset):
        return dataset.select(indices, keep_in_memory=True)
    return _Subset(dataset, indices)


def share_of(dataset: Any, site: int, sites: int) -> Any:
    """The last turn of a dataset with indices wraps around, so that all sites get as many."""
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(dataset, datasets.IterableDataset):
        # split_dataset_by_node deals out whole files, of any size. It also acts after all later
        # steps, so it would break up the groups of repeated prompts that TRL makes.
        return dataset.filter(functools.partial(_is_turn, site, sites), with_indices=True)
    if isinstance(dataset, IterableDataset):
        return (_SizedEveryNth if hasattr(dataset, "__len__") else _EveryNth)(dataset, site, sites)
    size = len(dataset)
    return _select(dataset, [i % size for i in range(site, math.ceil(size / sites) * sites, sites)])


def shuffled(dataset: Any, salt: str) -> Any:
    """Whatever a sampler's seed, it then draws other examples for each salt."""
    seed = int.from_bytes(hashlib.sha256(salt.encode()).digest(), "little")
    return _select(dataset, np.random.default_rng(seed).permutation(len(dataset)).tolist())


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.reshape(-1)[:4096].tolist()
    if isinstance(value, list | tuple):
        yield from itertools.chain.from_iterable(map(_leaves, value))
    elif isinstance(value, str | bytes | int | float):
        yield value


def _sample(dataset: Any) -> str:
    if isinstance(dataset, IterableDataset):
        examples = list(itertools.islice(copy.copy(dataset), SAMPLES))
    else:
        examples = [dataset[i] for i in range(0, len(dataset), len(dataset) // SAMPLES + 1)]
    leaves = list(_leaves(examples))
    # Floats that each site has computed, such as a reference model's scores, vary with hardware.
    exact = [each for each in leaves if not isinstance(each, float)]
    content = exact or torch.tensor(leaves).bfloat16().tolist()
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:8]


def fingerprint(dataset: Any) -> str | None:
    """Hash a few examples. Returns None if they change each time that they are read."""
    return first if (first := _sample(dataset)) == _sample(dataset) else None


def describe(dataset: Any, args: Any) -> str:
    """Return what must be equal at all sites, for their shares to have each example once."""
    mark = fingerprint(dataset)
    if not isinstance(dataset, IterableDataset):
        return f"{len(dataset)} examples with hash {mark}"
    if mark is None:
        raise ArgumentError(
            "train_dataset is a stream that gives other examples each time that it is read, so "
            "the sites' shares would overlap. Shuffle it with a fixed seed, or give each site its "
            "own stream, and pass split_data=False"
        )
    # TRL shuffles a stream's files with that seed, and each worker has some of them.
    return f"hash {mark}, seed={args.seed}, dataloader_num_workers={args.dataloader_num_workers}"
