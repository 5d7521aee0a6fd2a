"""A process group between sites that were launched separately."""

import os
import socket
import urllib.parse
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pulseloco._errors import ArgumentError, MismatchError, PeerTimeoutError
from pulseloco._settings import milliseconds
from pulseloco.torch import _site
from pulseloco.torch._transport.gloo import FOR_EVER


def _split(address: str) -> tuple[str, int]:
    try:
        parts = urllib.parse.urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ArgumentError(f"the address is {address!r}; it must be host:port")


def _gloo(store: Any, site: int, sites: int, host: str, port: int, limit: timedelta) -> Any:
    """Listen on the interface that leads to site 0, since a host's name often means loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return dist.ProcessGroupGloo(store, site, sites, limit)
    family, kind, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # which chooses a route, and sends nothing
        own_address = probe.getsockname()[0]
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=own_address)]
    options._timeout = limit
    return dist.ProcessGroupGloo(store, site, sites, options)


def _check_in(store: Any, site: int, sites: int, rank: int, size: int) -> None:
    """Wait for this rank's peers, and compare what they were told."""
    if store.add(f"claims {site} {rank}", 1) > 1:
        raise MismatchError(f"another site has the number {site} already")
    own = f"{sites} sites of {size} ranks"
    # Read site 0's before answering, since site 0 takes the store with it if it finds a difference.
    layouts = {0: store.get("layout 0 0").decode()} if site else {}
    store.set(f"layout {site} {rank}", own)
    for peer in range(sites):
        if (theirs := layouts.get(peer) or store.get(f"layout {peer} 0").decode()) != own:
            raise MismatchError(f"site {peer} expects {theirs}, and site {site} expects {own}")


def join_sites(
    address: str, site: int, site_count: int, *, timeout: float | timedelta | None = 1800
) -> Any:
    """Collective over all sites. Return a gloo group with the same rank of each site, by number.

    Each site runs its own torchrun, with the same number of ranks, and keeps its default process
    group to itself. `address` is "host:port", where rank 0 of site 0 will listen. An OuterOptimizer
    that is given the group shares its work among the site's replicas.
    """
    (host, port), sites = _split(address), site_count
    if not (isinstance(site, int) and isinstance(sites, int) and 0 <= site < sites):
        raise ArgumentError(
            f"site is {site!r} and site_count is {sites!r}; number the sites from 0"
        )
    limit = timedelta(milliseconds=milliseconds(timeout)) or FOR_EVER
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    else:
        rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    try:
        server = dist.TCPStore(  # type: ignore[attr-defined]
            host, port, is_master=site == rank == 0, timeout=limit, wait_for_workers=False
        )
        _check_in(server, site, sites, rank, size)
    except dist.DistError as error:
        if site == rank == 0 and isinstance(error, dist.DistNetworkError):
            raise ArgumentError(f"site 0 cannot listen at {address}: {error}") from error
        raise PeerTimeoutError(f"the {sites} sites did not meet at {address}: {error}") from error
    store = dist.PrefixStore(f"rank {rank}", server)  # type: ignore[attr-defined]
    group = dist.ProcessGroup(store, site, sites)
    kind = dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), kind, _gloo(store, site, sites, host, port, limit))
    group._set_default_backend(kind)
    _site.joined[group] = rank, size
    return group
