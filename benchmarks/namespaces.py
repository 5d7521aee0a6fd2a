"""Sites on one machine, each behind a NAT router of its own and a long, slow link.

    with namespaces.internet(), s3_server.running() as server, namespaces.sites(2) as sites:
        endpoint = f"http://{namespaces.SERVERS}:{server.port}"
        subprocess.run(["curl", endpoint], preexec_fn=sites[0].enter)

A site and its router are network namespaces, and delay_switch.c joins the routers to the servers.
The namespaces have no names, so they end with their processes, and none leads out of the machine.
"""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

SERVERS = "198.18.0.1"  # where sites find whatever listens on 127.0.0.1 within `internet`

# Reserved for benchmarks. Other addresses have no route, so a look-up of a name fails at once.
_NETWORK = "198.18.0.0/15"
_HERE = Path(__file__).resolve().parent
_LIBC = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNET = 0x40000000
_NAT = """table ip router {
    chain out { type nat hook postrouting priority srcnat; oifname eth0 masquerade; }
    chain in { type filter hook forward priority filter; iifname eth0 ct state new drop; }
}"""
_TO_LOOPBACK = """table ip servers {
    chain in { type nat hook prerouting priority dstnat; dnat to 127.0.0.1; }
}"""
_TCP_BUFFERS = f"4096 {32 << 20} {128 << 20}"  # the least, first and largest size, as in slownet


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _run(command: str, script: str | None = None) -> str:
    return subprocess.check_output(command.split(), input=script, text=True)


def _set(name: str, value: object) -> None:
    Path("/proc/sys/net/ipv4", name).write_text(str(value))


def _open_current() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _path_of(namespace: int) -> str:
    return f"/proc/{os.getpid()}/fd/{namespace}"


@contextlib.contextmanager
def _inside(namespace: int | None) -> Iterator[None]:
    """Move this thread into a namespace for a while. None is for a new one."""
    home = _open_current()
    try:
        if namespace is None:
            _check(_LIBC.unshare(_CLONE_NEWNET))
            _run("ip link set lo up")
        else:
            _check(_LIBC.setns(namespace, _CLONE_NEWNET))
        try:
            yield
        finally:
            _check(_LIBC.setns(home, _CLONE_NEWNET))
    finally:
        os.close(home)


def missing() -> str | None:
    """Return what this machine lacks for the rest of this module, if anything."""
    if not all(map(shutil.which, ("ip", "tc", "nft", "cc"))):
        return "iproute2, nftables and a C compiler"
    try:
        with _inside(None), open("/dev/net/tun", "rb"):
            _run("nft -f -", _NAT)
    except (OSError, subprocess.CalledProcessError):
        return "root, network namespaces with NAT, and /dev/net/tun"
    return None


@contextlib.contextmanager
def internet() -> Iterator[None]:
    """Move this thread, and the threads and processes that it starts, to the servers' namespace."""
    with _inside(None):
        _run("nft -f -", _TO_LOOPBACK)
        _set("conf/all/route_localnet", 1)
        yield


class Site:
    """A host whose interface is eth0. `sites` makes them."""

    def __init__(self, number: int, stack: contextlib.ExitStack) -> None:
        # The switch finds a router by the last byte of a packet's destination.
        self.address, self.router_address = f"198.19.{number}.{number}", f"198.18.0.{number}"
        self._gateway = f"198.19.{number}.1"
        with _inside(None):
            self._host = _open_current()
            stack.callback(os.close, self._host)
        with _inside(None):
            self._router = _open_current()
            stack.callback(os.close, self._router)
        self._host_path = _path_of(self._host)

    def _connect(self, mbit: float, nat: bool) -> None:
        limit = f"root tbf rate {mbit}mbit burst 32kb latency 1s"
        with _inside(self._router):
            _join_switch(self.router_address)
            _run(f"ip link add lan up type veth peer name eth0 netns {self._host_path}")
            _run(f"ip address add {self._gateway}/24 dev lan")
            _run(f"tc qdisc add dev lan {limit}")
            _set("ip_forward", 1)
            if nat:
                _run("nft -f -", _NAT)
        with _inside(self._host):
            _run(f"ip address add {self.address}/24 dev eth0")
            _run("ip link set eth0 up")
            _run(f"ip route add {_NETWORK} via {self._gateway}")
            _run(f"tc qdisc add dev eth0 {limit}")

    def enter(self) -> None:
        """Move this thread to the site for good. Any process may, as in a `preexec_fn`."""
        with open(self._host_path, "rb") as host:
            _check(_LIBC.setns(host.fileno(), _CLONE_NEWNET))

    def traffic(self) -> tuple[int, int]:
        """Return the bytes that the site has sent and received, with every packet's headers."""
        counts = []
        for namespace, device in ((self._host, "eth0"), (self._router, "lan")):
            with _inside(namespace):
                counts.append(json.loads(_run(f"tc -s -j qdisc show dev {device}"))[0]["bytes"])
        return counts[0], counts[1]

    def can_reach(self, other: "Site", seconds: float = 1) -> bool:
        """Whether a connection gets through to the other site, at its address or its router's."""
        with _inside(other._host), socket.create_server(("", 0)) as server, _inside(self._host):
            for address in (other.address, other.router_address):
                target = address, server.getsockname()[1]
                with contextlib.suppress(OSError), socket.create_connection(target, seconds):
                    return True
        return False


def _join_switch(address: str) -> None:
    _run(f"ip address add {address}/24 dev eth0")
    # Packets wait in this queue while the switch waits for a core, and a full one drops them.
    _run("ip link set eth0 up txqueuelen 16384")
    _run(f"ip route add {_NETWORK} dev eth0")


def _tune_tcp(is_tuned: bool) -> None:
    _set("tcp_slow_start_after_idle", int(not is_tuned))
    if is_tuned:
        _set("tcp_rmem", _TCP_BUFFERS)
        _set("tcp_wmem", _TCP_BUFFERS)


@contextlib.contextmanager
def _switch(rtt_ms: float, namespaces: list[int]) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/delay-switch"
        options = ["-std=c11", "-D_GNU_SOURCE", "-O2", f"-I{_HERE.parent}/collectives"]
        subprocess.run(["cc", *options, _HERE / "delay_switch.c", "-o", program], check=True)
        command = [program, str(rtt_ms), *map(_path_of, namespaces)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                if not (process.stdout and process.stdout.readline()):
                    raise RuntimeError("the switch that delays packets did not start")
                yield
            finally:
                process.kill()


@contextlib.contextmanager
def sites(
    count: int, rtt_ms: float = 80, mbit: float = 100, nat: bool = True, tune_tcp: bool = False
) -> Iterator[list[Site]]:
    """Within `internet`, make sites that are `rtt_ms` from the servers, at `mbit` each way.

    Without `nat` they can reach each other too, with the same delay. `tune_tcp` is as in slownet.
    """
    if [name for _, name in socket.if_nameindex()] != ["lo"] or "servers" not in _run(
        "nft list tables"
    ):
        raise RuntimeError("sites are made within internet(), one set at a time")
    if not 1 <= count <= 253:
        raise ValueError(f"there can be 1 to 253 sites, and not {count}")
    with contextlib.ExitStack() as stack:
        servers = _open_current()
        stack.callback(os.close, servers)
        made = [Site(number, stack) for number in range(2, count + 2)]
        stack.enter_context(_switch(rtt_ms, [servers, *(each._router for each in made)]))
        _join_switch(SERVERS)
        _tune_tcp(tune_tcp)
        for each in made:
            each._connect(mbit, nat)
            with _inside(each._host):
                _tune_tcp(tune_tcp)
        yield made
