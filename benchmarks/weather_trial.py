"""One trial of weather.py: starts the sites, brings trouble on them, and measures from outside."""

import contextlib
import dataclasses
import json
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import namespaces

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests/support"))
import loopback_http  # noqa: E402
import s3_server  # noqa: E402

PATIENCE = 300  # seconds, for sites to start and to end
MEETING_PORT = 29500
FORKS = multiprocessing.get_context("forkserver")


@dataclasses.dataclass(frozen=True)
class Job:
    system: str  # "run", "gloo" or "torchft"
    paces: tuple[int, ...]  # each site's inner step, in units of `step`
    ranks: tuple[int, ...]
    seconds: float
    step: float
    tensors: int
    rtt: float
    mbit: float
    every: int = 8
    overlap: int = 4
    dither: float = 1
    lr: float = 3e-5
    min_sites: int = 1
    torchft_join_timeout: float = 60
    torchft_timeout: float = 15  # for an all-reduce, which should outlast a pause

    def outer_settings(self) -> dict[str, Any]:
        return {"every": self.every, "overlap": self.overlap, "dither": self.dither, "threads": 1}


class Trouble(NamedTuple):
    kind: str  # "pause" or "kill"
    site: int
    start: float  # seconds into the trial
    end: float


class Diary(NamedTuple):
    """A file of a site's events and their times, which outlasts its processes."""

    path: Path

    def of_rank(self, rank: int) -> "Diary":
        return Diary(self.path.with_suffix(f".{rank}"))

    def note(self, event: str, detail: object = None) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps([event, time.monotonic(), detail]) + "\n")

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.note("call", [start, time.monotonic()])

    def _events(self, event: str) -> list[Any]:
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [each for each in map(json.loads, lines) if each[0] == event]

    def times(self, event: str) -> list[float]:
        return [each[1] for each in self._events(event)]

    def details(self, event: str) -> list[Any]:
        return [each[2] for each in self._events(event)]


class Place(NamedTuple):
    number: int
    name: str
    host: namespaces.Site
    address: str  # the run's URL, or where the sites meet
    environment: dict[str, str]
    diary: Diary


class Request(NamedTuple):
    time: float  # when the store had answered
    method: str  # with LIST for a listing
    target: str
    size: int  # of the body that it sent
    status: int
    round_file: Any  # the one that it created, or None


@dataclasses.dataclass
class SiteResult:
    name: str
    idle_seconds: float
    calls: list[list[float]]  # the start and end of each
    seconds: float  # for which it was neither paused nor dead
    step_times: list[float]
    reached: list[float]  # for each of those steps, the part of θ that has it
    traffic: tuple[int, int]  # bytes sent and received in the measured time
    all_traffic: tuple[int, int]  # and from its start to its end
    requests: list[Request]  # likewise
    killed_at: float | None

    @property
    def idle_share(self) -> float:
        return self.idle_seconds / self.seconds


@dataclasses.dataclass
class Result:
    sites: list[SiteResult]
    start: float
    end: float
    load: float
    endings: list[tuple[int, str]]  # the last round and a digest of θ, for each site of one rank

    def during(self, requests: list[Request]) -> list[Request]:
        return [each for each in requests if self.start <= each.time < self.end]

    def rounds(self, *, whole: bool = False) -> list[Any]:
        """Return the files of the rounds that closed in the measured time, or at any time."""
        made = [each for site in self.sites for each in site.requests if each.round_file]
        files = [each.round_file for each in (made if whole else self.during(made))]
        return sorted((each for each in files if "updates" in each), key=lambda x: x["round"])


def start_forking() -> None:
    """Have one process import PyTorch, in the background. All sites are forked from it."""
    kept = s3_server.without_cloud_settings(os.environ)
    path = os.pathsep.join(filter(None, [str(HERE), kept.get("PYTHONPATH")]))
    os.environ.clear()
    os.environ.update(kept, PYTHONPATH=path, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    FORKS.set_forkserver_preload(["weather_site"])
    from multiprocessing import forkserver

    forkserver.ensure_running()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(log: Path, name: str, environment: dict[str, str], *arguments: Any) -> None:
    import weather_site

    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    os.environ.update(environment)
    getattr(weather_site, name)(*arguments)


class _Forks(contextlib.ExitStack):
    """Processes that end with the block. What they say is shown only if something goes wrong."""

    def __init__(self) -> None:
        super().__init__()
        self._log = Path(self.enter_context(tempfile.TemporaryDirectory()), "log")
        self._all: list[Any] = []

    def start(self, name: str, environment: dict[str, str], *arguments: Any) -> Any:
        """Call a function of weather_site."""
        process = FORKS.Process(target=_call, args=(self._log, name, environment, *arguments))
        process.start()
        self._all.append(process)
        self.callback(process.join)
        self.callback(process.kill)
        return process

    def kill(self, process: Any) -> None:
        self._all.remove(process)
        process.kill()

    def wait_until(self, is_done: Callable[[], object], patience: float = PATIENCE) -> None:
        deadline = time.monotonic() + patience
        while not is_done():
            if (has_failed := any(x.exitcode for x in self._all)) or time.monotonic() > deadline:
                what = "a site has failed" if has_failed else "the sites are stuck"
                raise RuntimeError(f"{what}:\n{self._log.read_text(errors='replace')[-6000:]}")
            time.sleep(0.1)


def _counting_proxy(store: s3_server.Server, requests: list[Request]) -> loopback_http.Server:
    forward = loopback_http.forward_to(store.port)

    def answer(request: loopback_http.Request) -> loopback_http.Reply:
        reply = forward(request)
        method = "LIST" if "list-type" in request.query else request.method
        is_round = method == "PUT" and "/rounds/" in request.path and reply.status == 200
        details = request.target, len(request.body), reply.status
        made = json.loads(request.body) if is_round else None
        requests.append(Request(time.monotonic(), method, *details, made))
        return reply

    return loopback_http.Server(answer)


def _seconds_within(spans: Sequence[Sequence[float]], start: float, end: float) -> float:
    return sum(max(min(last, end) - max(first, start), 0) for first, last in spans)


def new_url() -> str:
    return f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex[:8]}"


def long_run(job: Job, store: s3_server.Server, rounds: int) -> str:
    """Return the URL of a run of that length. It is made in a folder, which is quicker."""
    url = new_url()
    client = store.client(url.rpartition("/")[2])
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, _Forks() as forks:
        process = forks.start("grow_log", {}, job, folder, rounds)
        forks.wait_until(lambda: process.exitcode == 0, PATIENCE + rounds)
        files = (each for each in Path(folder).rglob("*") if each.is_file())
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda x: client.put(str(x.relative_to(folder)), x.read_bytes()), files))
    return url


class _Trial:
    def __init__(
        self, job: Job, store: s3_server.Server, url: str, stack: contextlib.ExitStack
    ) -> None:
        self.job = job
        self.window = FORKS.RawArray("d", [math.inf, math.inf])
        is_run, count = job.system == "run", len(job.paces)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = namespaces.sites(count, job.rtt, job.mbit, nat=is_run, tune_tcp=True)
        self.hosts = stack.enter_context(network)
        if self.hosts[0].can_reach(self.hosts[1], 0.2 + job.rtt / 250 if is_run else 30) == is_run:
            raise RuntimeError("only the sites of a run must be unable to reach each other")
        address = {
            "run": url,
            "gloo": f"{self.hosts[0].address}:{MEETING_PORT}",
            "torchft": f"http://{namespaces.SERVERS}:{MEETING_PORT}",
        }[job.system]
        self.requests: list[list[Request]] = [[] for _ in range(count)]
        self.places = []
        for number, host in enumerate(self.hosts):
            port = stack.enter_context(_counting_proxy(store, self.requests[number])).server_port
            endpoint = {"AWS_ENDPOINT_URL": f"http://{namespaces.SERVERS}:{port}"}
            environment = store.environment() | endpoint | {"AWS_ALLOW_HTTP": "true"}
            diary = Diary(folder / str(number))
            self.places.append(Place(number, f"site{number}", host, address, environment, diary))
        self.forks = stack.enter_context(_Forks())
        if job.system == "torchft":
            self.forks.start("serve_lighthouse", {}, MEETING_PORT, job.torchft_join_timeout)
        self.processes = [self._start(number) for number in range(count)]

    def _start(self, site: int) -> list[Any]:
        place = self.places[site]
        return [
            self.forks.start("train", place.environment, self.job, place, rank, self.window)
            for rank in range(self.job.ranks[site])
        ]

    def _wait_for(self, event: str, places: list[Place]) -> None:
        self.forks.wait_until(lambda: all(each.diary.times(event) for each in places))

    def _follow(self, troubles: Sequence[Trouble], start: float) -> None:
        moments = [(at, each) for each in troubles for at in (each.start, each.end)]
        for at, trouble in sorted(moments):
            time.sleep(max(start + at - time.monotonic(), 0))
            if trouble.kind == "kill" and at == trouble.end:
                self.processes[trouble.site] = self._start(trouble.site)
                continue
            for each in self.processes[trouble.site]:
                if trouble.kind == "kill":
                    self.forks.kill(each)
                else:
                    os.kill(each.pid, signal.SIGSTOP if at == trouble.start else signal.SIGCONT)
            self.places[trouble.site].diary.note(trouble.kind)

    def measure(self, troubles: Sequence[Trouble]) -> Result:
        self._wait_for("warm", self.places)
        before = [each.traffic() for each in self.hosts]
        start = time.monotonic()
        end = start + self.job.seconds
        self.window[:] = start, end
        self._follow(troubles, start)
        time.sleep(max(end - time.monotonic(), 0))
        after, load = [each.traffic() for each in self.hosts], os.getloadavg()[0]
        ending = self.places if self.job.system == "run" else self.places[:1]
        self._wait_for("end", ending)
        ends = [x.diary.details("end")[0] for x in ending if self.job.ranks[x.number] == 1]
        reached = max(ends, key=lambda each: each["round"])["reached"]
        sites = []
        for number, name, host, _, _, diary in self.places:
            calls, steps = diary.details("call"), diary.times("step")
            away = [(start + x.start, start + x.end) for x in troubles if x.site == number]
            idle = _seconds_within(calls, start, end) - sum(
                _seconds_within(calls, *x) for x in away
            )
            sites.append(
                SiteResult(
                    name,
                    idle,
                    calls,
                    self.job.seconds - _seconds_within(away, start, end),
                    steps,
                    reached[number][: len(steps)],
                    (after[number][0] - before[number][0], after[number][1] - before[number][1]),
                    host.traffic(),
                    self.requests[number],
                    next(iter(diary.times("kill")), None),
                )
            )
        return Result(sites, start, end, load, [(x["round"], x["digest"]) for x in ends])


def measure(
    job: Job, store: s3_server.Server, troubles: Sequence[Trouble] = (), url: str | None = None
) -> Result:
    """Call it within namespaces.internet, after start_forking."""
    with contextlib.ExitStack() as stack:
        return _Trial(job, store, url or new_url(), stack).measure(troubles)
