"""Where sites may listen. Nothing authenticates a peer, so the internet must not reach them."""

import ipaddress
import socket
import urllib.parse
from typing import Any

from pulseloco._native.errors import ArgumentError

# Not `is_private`, which lacks 100.64.0.0/10, and has 6to4 and Teredo, which the internet reaches.
_PRIVATE = [
    ipaddress.ip_network(each)
    for each in (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"),
        *("127.0.0.0/8", "::1/128"),  # loopback
        *("169.254.0.0/16", "fe80::/10"),  # link-local
        *("100.64.0.0/10", "198.18.0.0/15"),  # VPNs and test beds
    )
]


def is_private(host: str) -> bool:
    """Whether the internet has no route to a numeric address."""
    address = ipaddress.ip_address(host)
    return any(address in network for network in _PRIVATE)


def resolve(address: str) -> tuple[socket.AddressFamily, Any]:
    """Return the private socket address of "host:port", which all sites pick alike."""
    try:
        parts = urllib.parse.urlsplit(f"//{address}")
        if not (host := parts.hostname) or not parts.port:
            raise ValueError
        found = socket.getaddrinfo(host, parts.port, type=socket.SOCK_STREAM)
    except ValueError:
        raise ArgumentError(f"the address is {address!r}; it must be host:port") from None
    if private := [(family, at) for family, *_, at in found if is_private(str(at[0]))]:
        return min(private, key=lambda each: (ipaddress.ip_address(each[1][0]).is_loopback, each))
    numbers = ", ".join(str(at[0]) for *_, at in found)
    named = host if host == numbers else f"{host} ({numbers})"
    raise ArgumentError(
        f"{named} is not a private address, so the internet may reach it, and nothing "
        "authenticates those who connect. Give site 0's address on a private network or a VPN"
    )


def own_host(connection: socket.socket) -> str:
    """Return this end's numeric address, with its interface if it is link-local."""
    host, _ = socket.getnameinfo(connection.getsockname(), socket.NI_NUMERICHOST)
    if not is_private(host):
        raise ArgumentError(
            f"this host reaches site 0 from {host}, which is not a private address, and would have "
            "to listen there. Connect it to site 0's private network or VPN"
        )
    return host
