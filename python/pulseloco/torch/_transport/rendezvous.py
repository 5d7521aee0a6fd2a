"""Where the ranks of all sites check in, and learn each other's addresses.

Rank 0 of site 0 listens until all have come, and nothing outlasts that. A rank is present for as
long as its connection is open, so any rank may restart at any time. Messages are lines of JSON:

    to the server, once     {"site": 1, "rank": 0, "sites": 2, "ranks": 8, "card": "..."}
    from it, each second    {"missing": "site 2"}
    from it, at the end     {"cards": [one for each site, of the same rank]} or {"error": "..."}

PyTorch's TCPStore cannot tell who has left, and no signal ends its waits.
"""

import contextlib
import dataclasses
import json
import math
import selectors
import socket
import sys
import time
from typing import Any

from pulseloco._errors import MismatchError, PeerTimeoutError
from pulseloco.torch._transport import addresses

FIRST_NOTICE = 30.0  # seconds, as in a round
REPORT_INTERVAL = 1.0
LOST_AFTER = 15.0  # seconds of silence from the other end of a connection
LONGEST_LINE = 1 << 24


@dataclasses.dataclass(frozen=True)
class Member:
    site: int
    rank: int
    sites: int
    ranks: int  # at each site


class Wait:
    """Enforces a timeout, and says on stderr whom a long wait is for, less and less often."""

    def __init__(self, site: int, timeout_ms: int) -> None:
        self.missing = ""  # as site 0 last reported
        self._site = site
        self._start = time.monotonic()
        self._timeout = timeout_ms / 1000 or math.inf
        self._next_notice = min(FIRST_NOTICE, self._timeout / 2)

    def at_most(self, seconds: float) -> float:
        """Shorten a socket's timeout to the time that is left."""
        return min(seconds, max(self._start + self._timeout - time.monotonic(), 0.01))

    def go_on(self, awaited: str) -> None:
        waited = time.monotonic() - self._start
        if waited >= self._timeout:
            raise PeerTimeoutError(
                f"the sites did not meet within {self._timeout:g} s (timeout); site {self._site} "
                f"was waiting for {awaited}"
            )
        if waited >= self._next_notice:
            self._next_notice = 2 * waited
            notice = f"pulseloco site {self._site}: has waited {waited:.0f} s for {awaited}"
            print(notice, file=sys.stderr, flush=True)


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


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


def check_in(connection: socket.socket, own: Member, card: str, wait: Wait, at: str) -> list[str]:
    """Return the cards of this rank's peers, by site. After an OSError, connect again."""
    connection.sendall(_line(dataclasses.asdict(own) | {"card": card}))
    unread = bytearray()
    while True:
        connection.settimeout(wait.at_most(LOST_AFTER))
        for message in _read(connection, unread):
            match message:
                case {"cards": list(cards)} if len(cards) == own.sites:
                    return cards
                case {"error": str(error)}:
                    raise MismatchError(error)
                case {"missing": str(missing)}:
                    wait.missing = missing
                case _:
                    raise ConnectionError("the other end is not site 0")
        wait.go_on(f"{wait.missing or 'site 0'} to join at {at}")


class Server:
    """Takes the check-ins on a listening socket, which it closes."""

    def __init__(self, listener: socket.socket, own: Member) -> None:
        self._listener, self._own = listener, own
        self._selector = selectors.DefaultSelector()
        self._present: dict[tuple[int, int], tuple[socket.socket, str]] = {}  # by site and rank
        # Connections inherit this. A host that has vanished then stops counting as present.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * LOST_AFTER))
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            self._drop(key.fileobj)
        self._selector.close()

    def _drop(self, connection: Any) -> None:
        self._present = {at: each for at, each in self._present.items() if each[0] != connection}
        self._selector.unregister(connection)
        connection.close()

    def _tell(self, connection: socket.socket, **message: Any) -> None:
        with contextlib.suppress(OSError):  # reading it will fail too
            connection.sendall(_line(message))

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            connection, (host, *_) = self._listener.accept()
            connection.settimeout(LOST_AFTER)
            self._selector.register(connection, selectors.EVENT_READ, bytearray())
            if not addresses.is_private(host):  # a cloud may map a public address to a private one
                self._drop(connection)

    def _admit(self, connection: socket.socket, message: dict[str, Any]) -> None:
        own = self._own
        site, rank, sites, ranks = numbers = [message.get(each) for each in vars(own)]
        if not (all(type(each) is int for each in numbers) and type(message.get("card")) is str):
            raise ConnectionError("the other end is not a site")
        if (sites, ranks) != (own.sites, own.ranks):
            error = (
                f"site {site} expects {sites} sites of {ranks} ranks, and site 0 expects "
                f"{own.sites} sites of {own.ranks} ranks"
            )
            for each in (connection, *(each for each, _ in self._present.values())):
                self._tell(each, error=error)
            raise MismatchError(error)
        place = message["site"], message["rank"]
        if site not in range(own.sites) or rank not in range(own.ranks) or place == (0, 0):
            raise ConnectionError("the other end is not a site")
        if place in self._present:  # the later one stays, since it may be the same site restarted
            self._tell(self._present[place][0], error=f"another site has the number {site} too")
        self._present[place] = connection, message["card"]

    def _missing(self) -> str:
        names = []
        for site in range(self._own.sites):
            ranks = [each for each in range(self._own.ranks) if (site, each) not in self._present]
            absent = [str(rank) for rank in ranks if (site, rank) != (0, 0)]
            if len(absent) == self._own.ranks:
                names.append(f"site {site}")
            elif absent:
                names.append(f"site {site} (rank{'s' * (len(absent) > 1)} {', '.join(absent)})")
        return " and ".join(names)

    def gather(self, card: str, wait: Wait, at: str) -> list[str]:
        """Wait for all ranks, and return the cards of each site's rank 0."""
        reported = 0.0
        while missing := self._missing():
            if time.monotonic() - reported >= REPORT_INTERVAL:
                reported = time.monotonic()
                for connection, _ in self._present.values():
                    self._tell(connection, missing=missing)
            wait.go_on(f"{missing} to join at {at}")
            for key, _ in self._selector.select(wait.at_most(REPORT_INTERVAL / 4)):
                ready: Any = key.fileobj
                if ready is self._listener:
                    self._accept()
                    continue
                try:
                    for message in _read(ready, key.data):
                        self._admit(ready, message)
                        reported = 0.0
                except OSError:
                    self._drop(ready)
        self._drop(self._listener)  # first, so that a rank's next call cannot reach this one
        cards = {(0, 0): card} | {place: each for place, (_, each) in self._present.items()}
        for (_, rank), (connection, _) in self._present.items():
            self._tell(connection, cards=[cards[site, rank] for site in range(self._own.sites)])
        return [cards[site, 0] for site in range(self._own.sites)]
