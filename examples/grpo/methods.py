"""The three ways for trainers to keep together. `after_round` gives what a rank sent."""

from typing import Any

import torch
import torch.distributed as dist
from pulseloco.torch import OuterOptimizer

Masters = dict[str, torch.nn.Parameter]


def _average(tensors: list[torch.Tensor]) -> int:
    """Gives the bytes that a rank sends in a ring."""
    ranks = dist.get_world_size()
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= ranks
    return 2 * (ranks - 1) * sum(tensor.nbytes for tensor in tensors) // ranks


class DDP:
    def __init__(self, masters: Masters) -> None:
        self.masters = masters
        self.sent = 0

    def after_backward(self) -> None:
        self.sent += _average([master.grad for master in self.masters.values()])

    def after_round(self) -> dict[str, float]:
        sent, self.sent = self.sent, 0
        return {"bytes_sent": sent}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class DiLoCo:
    def __init__(self, masters: Masters) -> None:
        self.masters = masters
        self.theta = {name: master.detach().clone() for name, master in masters.items()}
        self.outer = torch.optim.SGD(self.theta.values(), lr=0.7, momentum=0.9, nesterov=True)

    def after_backward(self) -> None:
        pass

    @torch.no_grad()
    def after_round(self) -> dict[str, float]:
        for name, theta in self.theta.items():
            theta.grad = theta - self.masters[name]
        sent = _average([theta.grad for theta in self.theta.values()])
        self.outer.step()
        self.outer.zero_grad()
        for name, theta in self.theta.items():
            self.masters[name].copy_(theta)
        return {"bytes_sent": sent}

    def state_dict(self) -> dict[str, Any]:
        return {"theta": self.theta, "outer": self.outer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, theta in self.theta.items():
            theta.copy_(state["theta"][name])
        self.outer.load_state_dict(state["outer"])


class PULSELoCo:
    def __init__(self, masters: Masters, **settings: Any) -> None:
        self.outer = OuterOptimizer(masters, lr=0.7, momentum=0.9, **settings)
        self.state_dict = self.outer.state_dict
        self.load_state_dict = self.outer.load_state_dict

    def after_backward(self) -> None:
        pass

    def after_round(self) -> dict[str, float]:
        stats = self.outer.step()
        return {
            "bytes_sent": stats.bytes_sent,
            "density": stats.density,
            "union": stats.entries_union / stats.elements,
        }
