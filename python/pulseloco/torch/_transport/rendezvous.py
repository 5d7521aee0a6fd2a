"""Where the ranks of all sites check in, and learn each other's addresses.

Rank 0 of site 0 listens until all have come, and nothing outlasts that. A rank is present for as
long as its connection is open, so any rank may restart at any time. Messages are lines of JSON:

    to the server, once     {"site": 1, "rank": 0, "sites": 2, "ranks": 8, "card": "..."}
    from it, each second    {"missing": "site 2"}
    from it, at the end     {"cards": [one for each site, of the same rank]} or {"error": "..."}

PyTorch's TCPStore cannot tell who has left, and no signal ends its waits.
"""

import contextlib
import json
import selectors
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from pulseloco._native.errors import MismatchError
from pulseloco.torch._transport import addresses

REPORT_INTERVAL = 1.0  # seconds
LOST_AFTER = 15.0  # seconds of silence from the other end of a connection
LONGEST_LINE = 1 << 24

Present = dict[socket.socket, tuple[Any, Any]]  # each connection's (site, rank), and its card


class Member(NamedTuple):
    site: int
    rank: int
    sites: int
    ranks: int  # at each site


def _tell(connection: socket.socket, **message: Any) -> None:
    with contextlib.suppress(OSError):  # reading it will fail too
        connection.sendall(json.dumps(message).encode() + b"\n")


def _read(connection: socket.socket, unread: bytearray) -> list[dict[str, Any]]:
    """Receive once, and return the messages that are then whole."""
    if not (received := connection.recv(1 << 16)):
        raise ConnectionError("the connection was closed")
    *lines, unread[:] = (unread + received).split(b"\n")
    with contextlib.suppress(ValueError, RecursionError):
        messages = [json.loads(line) for line in lines]
        if len(unread) < LONGEST_LINE and all(isinstance(each, dict) for each in messages):
            return messages
    raise ConnectionError("the other end is not a site")


def check_in(
    connection: socket.socket, own: Member, on_wait: Callable[[str], None], card: str
) -> list[str]:
    """Return the cards of this rank's peers, by site. After an OSError, connect again."""
    _tell(connection, **own._asdict(), card=card)
    unread = bytearray()
    while True:
        for message in _read(connection, unread):
            match message:
                case {"cards": list(cards)} if len(cards) == own.sites:
                    return cards
                case {"error": str(error)}:
                    raise MismatchError(error)
                case {"missing": str(missing)}:
                    on_wait(missing)
                case _:
                    raise ConnectionError("the other end is not site 0")


def _admit(
    present: Present, own: Member, connection: socket.socket, message: dict[str, Any]
) -> None:
    site, rank, sites, ranks, card = values = [message.get(key) for key in (*own._fields, "card")]
    if list(map(type, values)) != [int, int, int, int, str]:
        raise ConnectionError("the other end is not a site")
    if (sites, ranks) != (own.sites, own.ranks):
        error = (
            f"site {site} expects {sites} sites of {ranks} ranks, and site 0 expects "
            f"{own.sites} sites of {own.ranks} ranks"
        )
        for each in (connection, *present):
            _tell(each, error=error)
        raise MismatchError(error)
    if site not in range(own.sites) or rank not in range(own.ranks) or site == rank == 0:
        raise ConnectionError("the other end is not a site")
    # The later one stays, since it may be the same site restarted.
    for earlier in [each for each, (place, _) in present.items() if place == (site, rank)]:
        _tell(earlier, error=f"another site has the number {site} too")
        del present[earlier]
    present[connection] = (site, rank), card


def _missing(present: Present, own: Member) -> str:
    places, names = {(0, 0), *(place for place, _ in present.values())}, []
    for site in range(own.sites):
        if absent := [str(rank) for rank in range(own.ranks) if (site, rank) not in places]:
            some = f" (rank {', '.join(absent)})" if len(absent) < own.ranks else ""
            names.append(f"site {site}{some}")
    return " and ".join(names)


def serve(
    listener: socket.socket, own: Member, on_wait: Callable[[str], None], card: str
) -> list[str]:
    """Wait for all ranks, close the listener, and return the cards of each site's rank 0."""
    # Connections inherit this. A host that has vanished then stops counting as present.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * LOST_AFTER))
    listener.setblocking(False)
    present: Present = {}
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as connections:
        selector.register(listener, selectors.EVENT_READ)
        reported, reported_at = "", 0.0
        while missing := _missing(present, own):
            if missing != reported or time.monotonic() - reported_at >= REPORT_INTERVAL:
                reported, reported_at = missing, time.monotonic()
                for connection in present:
                    _tell(connection, missing=missing)
            on_wait(missing)
            for key, _ in selector.select(REPORT_INTERVAL / 10):
                ready: Any = key.fileobj
                if ready is listener:
                    with contextlib.suppress(BlockingIOError, ConnectionError):
                        connection, (host, *_) = listener.accept()
                        if addresses.is_private(host):  # a cloud may forward a public address here
                            connections.enter_context(connection).settimeout(LOST_AFTER)
                            selector.register(connection, selectors.EVENT_READ, bytearray())
                        else:
                            connection.close()
                    continue
                try:
                    for message in _read(ready, key.data):
                        _admit(present, own, ready, message)
                except OSError:
                    present.pop(ready, None)
                    selector.unregister(ready)
                    ready.close()
        listener.close()  # first, so that a rank's next call cannot reach this one
        cards = {(0, 0): card} | dict(present.values())
        for connection, ((_, rank), _) in present.items():
            _tell(connection, cards=[cards[site, rank] for site in range(own.sites)])
    return [cards[site, 0] for site in range(own.sites)]
