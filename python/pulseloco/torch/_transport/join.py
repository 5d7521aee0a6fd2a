"""A process group between sites that were launched separately."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pulseloco._errors import ArgumentError, PulseError, TransportError
from pulseloco._settings import milliseconds
from pulseloco.torch import _site
from pulseloco.torch._transport import addresses, gloo, rendezvous
from pulseloco.torch._transport.group import joined_timeouts, track
from pulseloco.torch._transport.rendezvous import Member, Wait

# For gloo to connect ranks that have met. It waits five times as long, and no signal ends that.
CONNECT_TIMEOUT = timedelta(seconds=10)
RETRY_SECONDS = 0.2


class _Cards(dist.Store):  # type: ignore[misc, name-defined]
    """The store through which gloo's ranks swap addresses. Each sets its own, and gets the rest."""

    def __init__(self, swap: Callable[[str], list[str]]) -> None:
        super().__init__()
        self._swap = swap
        self._values: dict[str, str] = {}

    def set(self, key: str, value: bytes) -> None:
        self._values.update(map(json.loads, self._swap(json.dumps([key, value.hex()]))))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """`set` has waited already."""

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._values[key])


def _gloo(own: Member, host: str, swap: Callable[[str], list[str]], limit: timedelta) -> Any:
    """Return a back end that listens at `host` alone, whatever GLOO_SOCKET_IFNAME says."""
    store = _Cards(swap)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._timeout = min(limit, CONNECT_TIMEOUT)
    try:
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host, lazy_init=False)]
        backend = dist.ProcessGroupGloo(store, own.site, own.sites, options)
    except PulseError:
        raise
    except RuntimeError as error:
        raise TransportError(
            f"site {own.site}, at {host}, could not connect straight to the other sites; one has "
            f"died, or a firewall does not allow all TCP ports between them: {error}"
        ) from error
    backend._set_default_timeout(limit)
    return backend


def _at_first_that_works(host: str, port: int, use: Callable[[Any, Any], Any]) -> Any:
    """Call `use` with each of a host's families and socket addresses, until one has no OSError."""
    for family, target in addresses.resolve(host, port):
        try:
            return use(family, target)
        except PulseError:  # PeerTimeoutError is an OSError too
            raise
        except OSError as error:
            failure = error
    raise failure


def _listen(family: socket.AddressFamily, target: Any) -> socket.socket:
    return socket.create_server(target, family=family, backlog=socket.SOMAXCONN)


def _host_meeting(address: str, own: Member, wait: Wait, limit: timedelta) -> Any:
    host, port = addresses.split(address)
    try:
        listener = _at_first_that_works(host, port, _listen)
    except OSError as error:
        raise ArgumentError(f"site 0 cannot listen at {address}: {error}") from error
    with contextlib.closing(rendezvous.Server(listener, own)) as server:
        number = addresses.own_host(listener)
        # A host's own name may mean loopback to it, which the other sites cannot reach.
        at = address if number == host else f"{address} ({number})"
        return _gloo(own, number, lambda card: server.gather(card, wait, at), limit)


def _attend_meeting(address: str, own: Member, wait: Wait, limit: timedelta) -> Any:
    """Keep trying, since site 0 may start later, or restart, and its name may move."""
    host, port = addresses.split(address)

    def attend(family: socket.AddressFamily, target: Any) -> Any:
        with socket.socket(family) as connection:
            connection.settimeout(wait.at_most(rendezvous.LOST_AFTER))
            connection.connect(target)

            def swap(card: str) -> list[str]:
                return rendezvous.check_in(connection, own, card, wait, address)

            return _gloo(own, addresses.own_host(connection), swap, limit)

    while True:
        try:
            return _at_first_that_works(host, port, attend)
        except PulseError:
            raise
        except OSError as error:
            earlier = f", which was last waiting for {wait.missing}" if wait.missing else ""
            wait.go_on(f"site 0 at {address} ({error}){earlier}")
        time.sleep(RETRY_SECONDS)


def join_sites(
    address: str, site: int, site_count: int, *, timeout: float | timedelta | None = 1800
) -> Any:
    """Collective over all sites. Return a gloo group with the same rank of each site, by number.

    Each site runs its own torchrun, with the same number of ranks, and keeps its default process
    group to itself. An OuterOptimizer that is given the group shares its work among the site's
    replicas. After a failure or a restart, all sites call this again, in any order.

    Args:
        address: "host:port", where rank 0 of site 0 listens until all have come. It must be
            private, since nothing authenticates those who connect.
        timeout: Bounds this wait, and that of each round on the group that is given no other.
    """
    if not (isinstance(site, int) and isinstance(site_count, int) and 0 <= site < site_count):
        raise ArgumentError(
            f"site is {site!r} and site_count is {site_count!r}; number the sites from 0"
        )
    timeout_ms = milliseconds(timeout)
    if dist.is_initialized():
        rank, ranks = dist.get_rank(), dist.get_world_size()
    else:
        rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    meet = _host_meeting if site == rank == 0 else _attend_meeting
    own, limit = Member(int(site), rank, int(site_count), ranks), timedelta(milliseconds=timeout_ms)
    backend = meet(address, own, Wait(site, timeout_ms), limit or gloo.FOR_EVER)

    group = dist.ProcessGroup(dist.HashStore(), site, site_count)  # type: ignore[attr-defined]
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    _site.joined[group] = rank, ranks
    joined_timeouts[group] = timeout
    return track(group)
