"""Small values between sites. They travel as JSON, since unpickling runs the sender's code."""

import json
from typing import Any

import torch
import torch.distributed as dist


def all_gather_json(value: Any, group: Any) -> list[Any]:
    """Collective over a gloo group. Return every rank's value, with lists in place of tuples."""
    own = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    longest = torch.tensor([len(own)], device="cpu")
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    own = torch.nn.functional.pad(own, (0, int(longest) - len(own)), value=ord(" "))
    texts = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(texts, own, group)
    return [json.loads(text.numpy().tobytes()) for text in texts]
