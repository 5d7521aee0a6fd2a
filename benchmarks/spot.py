"""GRPO with TRL on spot machines, acted out on one machine.

Three sites, one of them slow, train through a real S3 server, each from behind a NAT router. One is
killed and returns with an empty disk, a fourth joins, and the publishing site dies. It fails unless
all that are left end with the same bits, and a worker that pulls the chain has them too.

It needs root, `pip install trl`, and SeaweedFS as `weed`. With SmolLM2-135M it takes 16 GB.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import namespaces

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

import s3_server  # noqa: E402

RUN, CHAIN = "s3://bucket/run", "s3://bucket/chain"
NAMES = "frankfurt", "ohio", "tokyo", "sydney"
FORKS = multiprocessing.get_context("forkserver")  # so that TRL is imported only once


def be_site(**given: Any) -> None:
    import spot_site

    spot_site.train(spot_site.Site(**given))


def load_as_worker(folder: Path, reports: Any) -> None:
    from pulseloco import sync
    from transformers import AutoModelForCausalLM

    reports.send(sync.digest(AutoModelForCausalLM.from_pretrained(folder)))


class Fleet:
    """The sites' processes, and what they have reported."""

    def __init__(self, options: Any, hosts: Any, settings: dict[str, str], folder: Path) -> None:
        self.options, self.hosts, self.settings, self.folder = options, hosts, settings, folder
        self.limit = FORKS.RawValue("i", 0)
        self.live: dict[str, tuple[Any, Any]] = {}  # each one's process and pipe
        self.latest: dict[str, dict[str, int]] = collections.defaultdict(dict)  # by kind and site
        self.step, self.publisher, self.began = 0, "", time.monotonic()

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self.began:6.0f} s, step {self.step:3}: {text}", flush=True)

    def start(self, name: str, **more: Any) -> None:
        ours, theirs = FORKS.Pipe(duplex=False)
        given = dict(name=name, host=self.hosts[name], disk=self.folder / name, reports=theirs)
        given |= dict(environment=self.settings, options=self.options, limit=self.limit)
        process = FORKS.Process(target=be_site, kwargs=given | more)
        process.start()
        theirs.close()
        self.live[name] = process, ours

    def kill(self, name: str) -> None:
        process, _ = self.live.pop(name)
        process.kill()
        process.join()
        shutil.rmtree(self.folder / name, ignore_errors=True)
        for each in self.latest.values():
            each.pop(name, None)

    def _take_report(self, name: str) -> None:
        process, pipe = self.live[name]
        try:
            kind, value = pipe.recv()
        except EOFError:
            process.join()
            del self.live[name]
            if process.exitcode or name not in self.latest["ended"]:
                sys.exit(f"{name} has failed, with status {process.exitcode}")
            return
        self.latest[kind][name] = value
        if kind == "step":
            self.step = max(self.step, value)
        elif kind == "joined":
            self.say(f"{name} has joined at step {value}")
        elif kind == "published" and name != self.publisher:
            self.publisher = name
            self.say(f"{name} publishes, from step {value}")

    def wait(self, until: Callable[[], object], by: float) -> None:
        """The sites slow down if they pass that part of the run before it has happened."""
        self.limit.value = round(by * self.options.steps)
        while not until():
            pipes = {pipe: name for name, (_, pipe) in self.live.items()}
            ready = multiprocessing.connection.wait(pipes, 1800) if pipes else []
            if not ready:
                sys.exit("the sites have ended, or fallen silent, before the script has")
            for pipe in ready:
                self._take_report(pipes[pipe])

    def reach(self, part: float) -> None:
        self.wait(lambda: self.step >= part * self.options.steps, by=part + 0.1)


def act(fleet: Fleet) -> None:
    counted = fleet.latest["counted"]  # the sites of which a round has taken an update
    fleet.start("frankfurt")
    fleet.start("ohio", saves=True)
    fleet.start("tokyo", slowness=2)
    fleet.wait(lambda: len(counted) == 3, by=0.2)
    fleet.reach(0.2)
    fleet.say("ohio is killed, and loses its disk")
    fleet.kill("ohio")
    fleet.reach(0.27)
    fleet.start("ohio")
    fleet.wait(lambda: "ohio" in counted, by=0.45)
    fleet.start("sydney")
    fleet.wait(lambda: "sydney" in counted and fleet.publisher in fleet.latest["published"], by=0.6)
    fleet.reach(0.55)
    fleet.say(f"{fleet.publisher}, which publishes, is killed")
    fleet.kill(fleet.publisher)
    fleet.wait(lambda: not fleet.live, by=2)


def command(*words: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "pulseloco", *map(str, words)], text=True)


def check(fleet: Fleet) -> None:
    command("pull", CHAIN, fleet.folder / "worker")
    ours, theirs = FORKS.Pipe(duplex=False)
    FORKS.Process(target=load_as_worker, args=(fleet.folder / "worker", theirs)).start()
    theirs.close()
    digests = fleet.latest["ended"] | {"a worker": ours.recv()}
    entries = json.loads(command("inspect", "--json", CHAIN))["entries"]
    noted = {x["step"]: x["training_step"] for x in entries if x.get("training_step") is not None}
    steps = list(noted.values())
    print(command("status", RUN))
    print("The chain has the training steps", *steps)
    for name, digest in digests.items():
        print(f"{digest:016x}  {name}")
    if len(digests) != 4 or len(set(digests.values())) != 1:
        sys.exit("they differ")
    if steps != sorted(steps) or steps[-1] != fleet.options.steps:
        sys.exit("the chain goes backwards, or lacks the last step")
    print("All have the same bits.")


def keep_log(store: s3_server.Server, folder: Path) -> None:
    client = store.client("run")
    for found in client.list().collect():
        if not found["path"].startswith("snapshots/"):
            (file := folder / found["path"]).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(client.get(found["path"]).bytes())


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--lr", type=float, default=3e-6)
    parser.add_argument("--rtt", type=float, default=40, help="to the store, in milliseconds")
    parser.add_argument("--mbit", type=float, default=1000, help="each site's rate, each way")
    parser.add_argument("--log", type=Path, help="a folder for the run's log, for `status --plot`")
    options = parser.parse_args()
    if lack := namespaces.missing() or (not s3_server.find_weed() and "SeaweedFS, as `weed`"):
        sys.exit(f"this needs {lack}")
    if not Path(options.model).is_dir():  # the sites can reach nothing but the store
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
        options.model = snapshot_download(options.model, allow_patterns=wanted)
    kept = s3_server.without_cloud_settings(os.environ)
    os.environ.clear()
    os.environ.update(kept, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # which the fork server is not given
    FORKS.set_forkserver_preload(["spot_site"])
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(namespaces.internet())
        (importing := FORKS.Process()).start()
        store = stack.enter_context(s3_server.running())
        os.environ.update(store.environment())
        hosts = stack.enter_context(namespaces.sites(len(NAMES), options.rtt, options.mbit))
        endpoint = {"AWS_ENDPOINT_URL": f"http://{namespaces.SERVERS}:{store.port}"}
        settings = store.environment() | endpoint | {"AWS_ALLOW_HTTP": "true"}
        importing.join()
        fleet = Fleet(options, dict(zip(NAMES, hosts, strict=True)), settings, folder)
        stack.callback(lambda: [fleet.kill(name) for name in list(fleet.live)])
        if options.log:
            stack.callback(keep_log, store, options.log)
        act(fleet)
        check(fleet)


if __name__ == "__main__":
    main()
