"""join_sites, and what real networks do to gloo: exposure, idleness, silence and restarts."""

import ast
import concurrent.futures
import contextlib
import ctypes
import functools
import gc
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from datetime import timedelta
from pathlib import Path

import pulseloco
import pytest
import torch
import torch.distributed as dist
from manual import ROOT
from pulseloco.torch import OuterOptimizer, connect, join_sites
from pulseloco.torch._transport import addresses, keepalive, nccl
from pulseloco.torch._transport.values import all_gather_json
from ranks import free_address, meet, processes, run
from torch.distributed.device_mesh import init_device_mesh


def tcp_sockets():
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                with socket.socket(fileno=os.dup(number)) as each:
                    if each.proto == socket.IPPROTO_TCP:
                        yield each


def is_listening(each):
    return each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)


def listening():
    return [each.getsockname()[:2] for each in tcp_sockets() if is_listening(each)]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def joins(address, site, sites):
    group = join_sites(address, site, sites, timeout=60)
    assert all_gather_json("é" * site, group) == ["é" * each for each in range(sites)]
    return group


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def start():
    """Runs a site in a process, which the test may kill."""
    started = []

    def start_site(*arguments):
        started.append(processes.Process(target=joins, args=arguments))
        started[-1].start()
        return started[-1]

    yield start_site
    for each in started:
        each.kill()
        each.join()


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "localhost"])
def test_sites_listen_only_on_the_way_to_their_address(host, threads, monkeypatch):
    family, *_, (number, *_) = socket.getaddrinfo(host.strip("[]"), 0)[0]
    try:
        with socket.create_server((number, 0), family=family) as unused:
            port = unused.getsockname()[1]
    except OSError:
        pytest.skip(f"this host cannot listen at {number}")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "another")
    before = set(listening())
    first = threads.submit(joins, f"{host}:{port}", 0, 2)
    eventually(lambda: (number, port) in listening())
    groups = joins(f"{host}:{port}", 1, 2), first.result()
    opened = set(listening()) - before
    assert [each for each, _ in opened] == [number] * len(groups) and (number, port) not in opened


@pytest.mark.parametrize("site", [0, 1])
@pytest.mark.parametrize(
    "host",
    [
        *("0.0.0.0", "0", "[::]", "203.0.113.7", "3405803783", "172.32.0.1", "100.128.0.1"),
        *("[2001:db8::1]", "[::ffff:203.0.113.7]", "[2002:cb00:7107::1]", "public.example"),
    ],
)
def test_an_address_that_is_not_private_is_refused_before_any_socket(host, site, monkeypatch):
    look_up = functools.partial(socket.getaddrinfo, flags=socket.AI_NUMERICHOST)
    names = {"public.example": "203.0.113.7"}
    monkeypatch.setattr(socket, "getaddrinfo", lambda h, *a, **k: look_up(names.get(h, h), *a, **k))
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("a socket was made"))
    with pytest.raises(pulseloco.ArgumentError, match="not a private address"):
        join_sites(f"{host}:29600", site, 2)


def test_private_networks_and_vpns_are_allowed():
    hosts = "10.8.0.1 172.31.0.1 192.168.1.1 100.64.0.1 100.127.0.1 169.254.1.1 fd00::1 fe80::1%lo"
    assert all(map(addresses.is_private, hosts.split()))


def test_a_site_that_would_listen_at_a_public_address_is_refused():
    class Connection:
        def getsockname(self):
            return "203.0.113.7", 40000

    with pytest.raises(pulseloco.ArgumentError, match="from 203.0.113.7"):
        addresses.own_host(Connection())


def checked_in(address, site, sites):
    """Returns a connection that site 0 has counted as a site's, and its reports."""
    host, port = address.split(":")
    eventually(lambda: (host, int(port)) in listening())
    connection = socket.create_connection((host, port), timeout=30)
    hello = {"site": site, "rank": 0, "sites": sites, "ranks": 1, "card": "stale"}
    connection.sendall(json.dumps(hello).encode() + b"\n")
    reports = map(json.loads, connection.makefile())
    next(each for each in reports if f"site {site}" not in each["missing"])
    return connection, reports


def test_sites_meet_again_while_they_hold_their_old_groups(threads):
    address = free_address()

    def thrice(site):
        return [joins(address, site, 3) for _ in range(3)]

    assert [groups[-1].rank() for groups in threads.map(thrice, range(3))] == [0, 1, 2]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_site_may_restart_while_the_others_wait(victim, start, threads, capfd, monkeypatch):
    monkeypatch.setattr("pulseloco.torch._transport.waiting.FIRST_NOTICE", 0.1)
    address = free_address()
    survivor = threads.submit(joins, address, 1 - victim, 3)
    first = start(address, victim, 3)
    eventually(lambda: "s for site 2 to join" in capfd.readouterr().err)
    first.kill()
    first.join()
    others = threads.submit(joins, address, 2, 3), threads.submit(joins, address, victim, 3)
    assert [each.result().size() for each in (survivor, *others)] == [3, 3, 3]


def test_a_later_site_takes_over_a_number_and_strangers_are_ignored(threads):
    address = free_address()
    first = threads.submit(joins, address, 0, 3)
    connection, reports = checked_in(address, 1, 3)
    for junk in (b"GET / HTTP/1.1\r\n", b"\xff\n", b"[]\n", b'{"site": []}\n', b"[" * 9999 + b"\n"):
        with socket.create_connection(connection.getpeername(), timeout=30) as stranger:
            stranger.sendall(junk)
            assert stranger.recv(1) == b""
    second = threads.submit(joins, address, 1, 3)
    with connection:
        assert "has the number 1" in next(each for each in reports if "error" in each)["error"]
    assert joins(address, 2, 3) and first.result() and second.result()


def test_a_wait_to_join_names_the_missing_sites(threads, capfd):
    address = free_address()
    with pytest.raises(pulseloco.PeerTimeoutError, match=f"waiting for site 0 at {address}"):
        join_sites(address, 1, 2, timeout=0.2)
    joining = [threads.submit(join_sites, address, site, 4, timeout=2 + site) for site in (0, 2)]
    for each in joining:
        with pytest.raises(pulseloco.PeerTimeoutError, match="waiting for site 1 and site 3"):
            each.result()
    assert "s for site 1 and site 3" in capfd.readouterr().err


@pytest.mark.parametrize("site", [0, 1])
def test_a_signal_ends_the_wait_to_join(site):
    before = listening()
    # A shell's background jobs ignore SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        join_sites(free_address(), site, 2, timeout=30)
    signal.signal(signal.SIGINT, handler)
    eventually(lambda: gc.collect() >= 0 and set(listening()) <= set(before))


def test_the_groups_own_messages_take_the_timeout_too(threads, monkeypatch):
    monkeypatch.setattr("pulseloco.torch._transport.join.CONNECT_TIMEOUT", timedelta(seconds=2))
    first, second = threads.map(functools.partial(joins, free_address(), sites=2), range(2))
    received = threads.submit(first.recv([torch.zeros(1)], 1, 0).wait)
    time.sleep(2.2)
    second.send([torch.ones(1)], 0, 0).wait()
    assert received.result()


def falls_silent(address, site, folder):
    meet(folder, "started", site, range(3))
    sites = join_sites(address, site, 3, timeout=3)
    with connect(sites, timeout=60) as comm:
        assert comm._config().timeout_ms == 60000
    torch.manual_seed(0)
    outer = OuterOptimizer(torch.nn.Linear(8, 8), group=sites)
    outer.step()
    if site != 1:
        for call in (outer.step, functools.partial(connect, sites, timeout=1)):
            with pytest.raises(pulseloco.PeerTimeoutError, match="waiting for site 1, which"):
                call()
        with pytest.raises(pulseloco.TransportError, match="waiting for site 1"):
            all_gather_json(site, sites)
    meet(folder, "failed", site, range(3))
    outer.regroup(join_sites(address, site, 3))
    outer.step()


def test_rounds_take_the_timeout_and_name_a_silent_site():
    run(functools.partial(falls_silent, free_address()), 3, world=False)


def kept_alive(address, rank, folder):
    def idle_limits():
        return [
            each.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)
            for each in tcp_sockets()
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        ]

    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as bystander:
        bystander.connect(server.getsockname())
        bystander.setblocking(False)
        assert idle_limits() == []
        OuterOptimizer(torch.nn.Linear(8, 8))
        assert len(idle_limits()) == 1
        dist.barrier()
        dist.destroy_process_group()
        sites = join_sites(address, rank, 2)
    connections = sum(not is_listening(each) for each in tcp_sockets())
    assert len(idle_limits()) == connections > 0 and max(idle_limits()) <= 30
    dist.barrier(sites)


def test_gloo_connections_are_kept_alive_before_the_first_round():
    run(functools.partial(kept_alive, free_address()), 2)


def firewall(rule=""):
    chain = f"chain input {{ type filter hook input priority 0; {rule}\n}}"
    script = f"flush ruleset\ntable inet test {{ {chain}\n}}"
    subprocess.run(["nft", "-f", "-"], input=script, text=True, check=True)


def behind_a_firewall(_rank, _folder):
    """The sites are threads, in a network namespace that this process makes for itself."""
    assert ctypes.CDLL(None).unshare(0x40000000) == 0  # CLONE_NEWNET
    for command in ("ip link set lo up", "ip address add 203.0.113.7/32 dev lo"):
        subprocess.run(command.split(), check=True)
    firewall("ct state invalid drop")
    for name, value in (("loose", "0"), ("timeout_established", "3")):
        Path(f"/proc/sys/net/netfilter/nf_conntrack_tcp_{name}").write_text(value)
    keepalive.IDLE_SECONDS = 1
    on_both = functools.partial(concurrent.futures.ThreadPoolExecutor(2).map, timeout=60)
    outers = [OuterOptimizer({"w": torch.ones(8)}) for _ in range(2)]

    def rejoin(site):
        if site == 1:
            eventually(lambda: ("127.0.0.1", 29600) in listening())
            with socket.create_connection(("127.0.0.1", 29600), 30, ("203.0.113.7", 0)) as public:
                assert public.recv(1) == b""
        outers[site].regroup(join_sites("127.0.0.1:29600", site, 2, timeout=20))
        outers[site].step()

    def fail(outer):
        with pytest.raises(pulseloco.TransportError):
            outer.step()

    list(on_both(rejoin, range(2)))
    time.sleep(4)
    list(on_both(OuterOptimizer.step, outers))
    firewall("tcp flags & rst == 0 reject with tcp reset")
    list(on_both(fail, outers))
    firewall()
    list(on_both(rejoin, range(2)))
    assert [each.steps for each in outers] == [3, 3]


def test_sites_outlast_a_firewall_that_forgets_and_resets_connections():
    if not shutil.which("nft") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("it needs nftables, and the right to make a network namespace")
    run(behind_a_firewall, 1, world=False)


def recovers(address, in_new_groups, rank, folder):
    def held():
        gc.collect()
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

    group = join_sites(address, rank, 3)
    comm = connect(group, threads=1)
    before = held()
    for attempt in range(3):
        config = comm._config()
        config.timeout_ms = 200
        pulseloco._native.core.pulse_comm_set_config(comm._handle, ctypes.byref(config))
        if rank != 2:
            with pytest.raises(pulseloco.PeerTimeoutError):
                comm.allreduce([torch.ones(8)])
            if in_new_groups:
                with pytest.raises(pulseloco.PeerTimeoutError):
                    connect(group, timeout=0.2)
        meet(folder, f"failed {attempt}", rank, range(3))
        comm.close()
        if in_new_groups:
            group = join_sites(address, rank, 3)
        comm = connect(group, threads=1)
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    meet(folder, "counted", rank, range(3))


@pytest.mark.parametrize("in_new_groups", [False, True])
def test_recovery_gives_threads_and_sockets_back(in_new_groups):
    run(functools.partial(recovers, free_address(), in_new_groups), 3, world=False)


@pytest.mark.parametrize("name", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_ranks_with_no_process_group_do_not_train_alone(name, monkeypatch):
    monkeypatch.setenv(name, "2")
    with pytest.raises(pulseloco.StateError, match=f"{name} is 2, but there is no process group"):
        connect()
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert connect().size == 1


def outlives_its_world(_rank, _folder):
    outer = OuterOptimizer(torch.nn.Linear(8, 8))
    dist.barrier()
    dist.destroy_process_group()
    with pytest.raises(pulseloco.StateError, match="would train alone"):
        outer.step()


def test_ranks_whose_process_group_is_gone_do_not_train_alone():
    run(outlives_its_world, 2)


def test_an_nccl_group_names_a_rank_that_is_late_or_lacks_the_cuda_library(monkeypatch):
    monkeypatch.setattr(nccl, "store_of", lambda group: group.get_group_store())
    monkeypatch.setattr("pulseloco.torch._transport.group._gpu_for", lambda *_: 0)
    store = dist.HashStore()
    groups = [dist.ProcessGroup(store, rank, 2) for rank in range(2)]
    monkeypatch.setattr(nccl, "_readiness", lambda: b"it is missing")
    with pytest.raises(pulseloco.PeerTimeoutError, match="waiting for rank 0"):
        connect(groups[1], timeout=0.05)
    monkeypatch.setattr(nccl, "_readiness", lambda: nccl.READY)
    with pytest.raises(pulseloco.DeviceError, match="On rank 1, it is missing"):
        connect(groups[0])


def signs_its_pickles(rank, _folder):
    c10d = dist.distributed_c10d
    pickled, unpickled = c10d._object_to_tensor, c10d._tensor_to_object

    def from_own_site(*arguments):
        site, value = unpickled(*arguments)
        assert site == rank // 2
        return value

    c10d._object_to_tensor = lambda value, *rest: pickled((rank // 2, value), *rest)
    c10d._tensor_to_object = from_own_site
    with pytest.raises(AssertionError):
        dist.all_gather_object([None] * 4, rank)
    sites = init_device_mesh("cpu", (2, 2), mesh_dim_names=("site", "replica"))["site"]
    torch.manual_seed(0)
    outer = OuterOptimizer(torch.nn.Linear(8, 8), group=sites)
    outer.step(weight=1 + rank)
    outer.load_state_dict(outer.state_dict())
    outer.regroup(sites)
    outer.step()


def test_pickles_stay_within_a_site_of_a_mesh():
    run(signs_its_pickles, 4)


def unpickling_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            if any(word.endswith(UNPICKLING) for word in re.findall(r"\w+", ast.unparse(node))):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call):
            name, call = ast.unparse(node.func), ast.unparse(node)
            is_unsafe_load = name == "torch.load" and "weights_only=True" not in call
            if is_unsafe_load or name.endswith(UNPICKLING) or "allow_pickle=True" in call:
                yield call


UNPICKLING = "pickle", "dill", "marshal", "shelve", "gather_object", "_object_list"
# These reach only the ranks of one site, or of one vLLM engine.
WITHIN_A_SITE = {
    ("site.py", "dist.all_gather_object(values, value, self.group())"),
    ("ranks.py", "dist.all_gather_object(values, value)"),
    ("engine.py", "torch.distributed.all_gather_object(parts, outcomes, group=group.cpu_group)"),
}


def test_nothing_from_another_site_is_unpickled():
    unsafe = "import pickle; dist.all_gather_object(a, b); torch.load(f); d.recv_object_list(a)"
    assert len(list(unpickling_in(unsafe))) == 4
    files = (ROOT / "python").rglob("*.py")
    found = {(f.name.lstrip("_"), use) for f in files for use in unpickling_in(f.read_text())}
    assert found and found <= WITHIN_A_SITE
