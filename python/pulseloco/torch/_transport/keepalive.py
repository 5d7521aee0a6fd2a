"""TCP keep-alives for gloo, which sets none. Clouds' firewalls forget a connection that is idle for
four minutes, and rounds are often further apart than that.
"""

import contextlib
import os
import socket
import stat

IDLE_SECONDS = 30
# The most that Linux allows, so that only a round's timeout decides how long an outage may last.
PROBES = 127


def _is_gloos(connection: socket.socket) -> bool:
    """Gloo does not reveal its sockets. But it gives each its timeout for sending and receiving,
    which other code has no reason to do to a nonblocking socket.
    """
    sending, receiving = (
        connection.getsockopt(socket.SOL_SOCKET, option, 16)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO)
    )
    return connection.proto == socket.IPPROTO_TCP and sending == receiving and any(sending)


def _enable(connection: socket.socket) -> None:
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        current = connection.getsockopt(socket.IPPROTO_TCP, option)  # the host's may be shorter
        connection.setsockopt(socket.IPPROTO_TCP, option, min(current, IDLE_SECONDS))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, PROBES)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def keep_gloo_alive() -> None:
    """Turn keep-alives on for every gloo connection that this process has."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it has been closed since
            if stat.S_ISSOCK(os.fstat(number).st_mode) and not os.get_blocking(number):
                with socket.socket(fileno=os.dup(number)) as connection:
                    if _is_gloos(connection):
                        _enable(connection)
