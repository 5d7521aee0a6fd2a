"""Gives each site random numbers of its own."""

import random

import numpy as np
import torch


def set_apart(salt: str, device: torch.device) -> None:
    """Reseed each global generator from its own next number, and the site's salt.

    So ranks whose generators were equal stay equal, as samplers and tensor-parallel generation
    need, and ranks that differed still differ.
    """

    def salted(number: object) -> int:
        return random.Random(f"{number} {salt}").getrandbits(32)

    on_host, on_device = (int(torch.randint(2**62, (), device=x)) for x in ("cpu", device))
    random.seed(salted(random.getrandbits(64)))
    np.random.seed(salted(np.random.randint(2**62)))
    torch.manual_seed(salted(on_host))  # which seeds all devices too
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(salted(on_device))
