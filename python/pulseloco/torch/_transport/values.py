"""Small values between sites. They travel as JSON, since unpickling runs the sender's code."""

import json
from typing import Any

import torch

from pulseloco._native.errors import TransportError
from pulseloco.torch._transport.gloo import FIRST_TAG


def _swap(group: Any, own: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
    """An all-gather in which an error can name its site, as that of gloo's own cannot."""
    parts = [own if site == group.rank() else own.new_empty(n) for site, n in enumerate(sizes)]
    works = []
    try:
        for site in set(range(group.size())) - {group.rank()}:
            works.append((site, group.recv([parts[site]], site, FIRST_TAG)))
            works.append((site, group.send([own], site, FIRST_TAG)))
        for site, work in works:  # noqa: B007
            work.wait()
    except RuntimeError as error:
        raise TransportError(f"site {group.rank()} was waiting for site {site}: {error}") from error
    return parts


def all_gather_json(value: Any, group: Any) -> list[Any]:
    """Collective over a gloo group. Return every rank's value, with lists in place of tuples."""
    own = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    sizes = _swap(group, torch.tensor([len(own)], device="cpu"), [1] * group.size())
    return [json.loads(text.numpy().tobytes()) for text in _swap(group, own, list(map(int, sizes)))]
