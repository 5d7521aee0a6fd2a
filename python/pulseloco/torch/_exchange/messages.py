"""What sites tell each other, and what they must agree on. A message is JSON, and then updates."""

import itertools
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from pulseloco._native import errors as _errors
from pulseloco._native.errors import ArgumentError, MismatchError, PulseError
from pulseloco._rounds.update import Update
from pulseloco.torch._outer.groups import Rates
from pulseloco.torch._outer.parameters import Parameters

Message = dict[str, Any]


def encode(message: Message, updates: Sequence[Update] = ()) -> bytes:
    header = json.dumps(message | {"sizes": list(map(len, updates))}, separators=(",", ":"))
    return b"".join([header.encode(), b"\n", *updates])


def decode(data: bytes) -> Message:
    header = data[: data.find(b"\n")]
    message: Message = json.loads(header)
    ends = itertools.accumulate(message.pop("sizes"), initial=len(header) + 1)
    return message | {"updates": [memoryview(data)[a:b] for a, b in itertools.pairwise(ends)]}


def report(error: Exception) -> Message:
    return {"error": [type(error).__name__, str(error) or repr(error)]}


def read(kind: str, gathered: list[bytes], own: Exception | None) -> list[Message]:
    """Decode every rank's message, and raise any error that one reports."""
    messages = list(map(decode, gathered))
    if any(each["kind"] != kind for each in messages):
        raise MismatchError("the ranks are in different calls")
    kinds = {each.__name__: each for each in _errors.BY_STATUS.values()}
    errors = [] if own is None else [own]
    for rank, each in enumerate(messages):
        if "error" in each:
            name, text = each["error"]
            errors.append(kinds.get(name, PulseError)(f"rank {rank}: {text}"))
    if errors:  # a mismatch first, so that all sites look for its cause together
        raise max(errors, key=lambda each: isinstance(each, MismatchError))
    return messages


def require_equal(by_rank: Sequence[Mapping[str, Any]], explain: str) -> None:
    """`explain` is a format with the key that differs, and rank 0's and another's values."""
    for rank, theirs in enumerate(by_rank):
        for key in [*by_rank[0], *theirs]:
            values = [each.get(key, "nothing") for each in (by_rank[0], theirs)]
            if values[0] != values[1]:
                both = f"{values[0]} on rank 0, and {values[1]} on rank {rank}"
                raise MismatchError(explain.format(key=key, values=both))


def describe_tensors(parameters: Parameters) -> dict[str, str]:
    """All that ranks must agree on about each parameter, but for its values."""
    described = {
        parameters.common_names[name]: f"frozen, {each.dtype} of shape {tuple(each.shape)}"
        for name, each in parameters.frozen.items()
    }
    for each in parameters.shards.values():
        whole, offsets, sizes = each.box
        piece = "" if sizes == whole else f"the {sizes} at {offsets} of "
        described[each.name] = f"trained, {piece}shape {whole}, in group {each.group}"
    return described


def require_same_tensors(by_rank: Sequence[Mapping[str, Any]]) -> None:
    require_equal(by_rank, "ranks differ in their tensors' names or sizes: {key} is {values}")


def require_same_buffers(by_rank: Sequence[Mapping[str, str]]) -> None:
    require_equal(by_rank, "ranks differ in the buffers that they average: {key} is {values}")


def require_same_offers(offers: list[Message]) -> None:
    settings = [
        {"the hash of the terms": each["terms"], "θ or the momentum": each["fingerprints"]}
        | {
            f"{name} of group {index}": value
            for index, rates in enumerate(each["rates"])
            for name, value in zip(Rates._fields, rates, strict=True)
        }
        for each in offers
    ]
    require_equal(settings, "{key} differs: {values}")


def require_same_values(digests: Sequence[Mapping[str, int]], names: set[str]) -> None:
    require_equal(
        [{name: own[name] for name in sorted(names)} for own in digests],
        "{key} is frozen, and the ranks do not hold the same values of it. Load the same weights "
        "at all sites. If training changes it, as a moving average does or merging an adapter, "
        "give the OuterOptimizer only the parameters that are trained",
    )


def require_same_terms(terms: list[Message], idle: set[str]) -> None:
    def column(*keys: str) -> list[Message]:
        return [{key: each[key] for key in keys} for each in terms]

    require_equal(column("call", "number of param_groups"), "ranks differ in their {key}: {values}")
    require_equal(
        column("position"),
        "the ranks have taken different steps, so their θ or momentum differs: the step and its "
        "fragment are {values}. Load the same checkpoint at all, or call regroup",
    )
    require_same_tensors([each["tensors"] for each in terms])
    require_equal(column("next position"), "ranks differ in `every` or `overlap`")
    require_same_buffers([each["buffers"] for each in terms])
    require_same_values([dict(each["idle"]) for each in terms], idle)


def scales_of(weights: list[float | None]) -> list[float] | None:
    """Return the factors that make a plain mean a weighted one."""
    if all(each is None for each in weights):
        return None
    given = [math.nan if each is None else each for each in weights]
    if not (all(0 <= each < math.inf for each in given) and sum(given) > 0):
        raise ArgumentError(
            f"the sites' weights are {weights}; every site must give one, none may be negative, "
            "and not all may be 0"
        )
    return [len(given) * each / sum(given) for each in given]


def warn_if_identical(digests: list[int]) -> None:
    if len(digests) > 1 and digests[0] != 0 and len(set(digests)) == 1:
        warnings.warn(
            "all ranks of the OuterOptimizer's group have the same local weights. Either DDP or "
            "FSDP spans the sites, so that every inner step is a dense all-reduce on the slow "
            "link, or the sites train on the same data. Keep DDP within a site; with Hugging "
            "Face's Trainer, use pulseloco.transformers.DiLoCoMixin",
            stacklevel=2,
        )
