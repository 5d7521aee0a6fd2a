#!/usr/bin/env python3
"""Train on sites that are slow, paused and killed: through a run, over gloo, and under torchft.

Each site is a network namespace, on a long and slow link. A run's sites are behind NAT, and reach
only SeaweedFS. It needs root, iproute2, nftables, a C compiler, torchft, and `weed` as the tests
find it. It prints Markdown tables, and fails if sites differ after the same round.

cases:
  troubles  sites that are healthy, a third as fast, paused, and killed and back with nothing
  blocking  the round trips in a blocking round of two sites
  bytes     bytes on the wire against those of the files, for sites of one rank and of two
  crowd     16 sites of three speeds
  requests  a site's requests for a round, in a new run and in a long one
"""

import argparse
import collections
import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable, Iterable
from typing import Any

import namespaces
import weather_trial
from weather_trial import Job, Request, Result, SiteResult, Trouble, s3_server

SYSTEMS: dict[str, dict[str, Any]] = {
    "run": {"system": "run"},
    "gloo": {"system": "gloo"},
    "torchft": {"system": "torchft"},
    # Its lighthouse waits only a second for a site, and its all-reduce five.
    "torchft-impatient": {"system": "torchft", "torchft_join_timeout": 1, "torchft_timeout": 5},
}


def print_table(title: str, head: list[str], rows: Iterable[list[object]]) -> None:
    print(f"\n{title}\n")
    for cells in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def megabytes(count: float) -> str:
    return f"{count / 1e6:.2f}"


def uploads_in(requests: Iterable[Request]) -> dict[str, int]:
    """Return the sizes of the updates that they stored, by their paths in the run."""
    made = (each for each in requests if each.method == "PUT" and each.status == 200)
    sizes = {each.target.split("/", 3)[3]: each.size for each in made}
    return {path: size for path, size in sizes.items() if path.startswith("updates/") and size}


def requests_per_round(result: Result, sites: list[SiteResult]) -> list[str]:
    counts = collections.Counter(x.method for each in sites for x in result.during(each.requests))
    kinds = [counts["PUT"], counts["LIST"], counts["GET"], counts.total()]
    return [f"{each / len(sites) / max(len(result.rounds()), 1):.1f}" for each in kinds]


def describe_ending(result: Result) -> str:
    equal = result.endings.count(max(result.endings))
    return f"{equal} of {len(result.endings)} sites end with equal bits"


def describe_loss(result: Result, site: SiteResult) -> str:
    killed_at = site.killed_at or 0
    before = site.reached[: sum(each < killed_at for each in site.step_times)]
    last = before[::-1].index(1) if 1 in before else len(before)
    others = sum(each < 1 for each in site.reached) - last
    taken = {x["file"] for each in result.rounds(whole=True) for x in each["updates"]}
    uploads = uploads_in(each for each in site.requests if each.time < killed_at).keys()
    return (
        f"The killed site lost its last {last} steps, wholly or in part, and {others} others. "
        f"Rounds took {len(uploads & taken)} of the {len(uploads)} updates that it had uploaded."
    )


class Cases:
    def __init__(self, arguments: argparse.Namespace, store: s3_server.Server) -> None:
        self.arguments, self.store = arguments, store
        self.warm_up = functools.cache(store.warm_up)

    def job(self, sites: int, seconds: float, **changes: Any) -> Job:
        given = self.arguments
        sizes = given.seconds or seconds, given.step, given.tensors, given.rtt, given.mbit
        return dataclasses.replace(Job("run", (1,) * sites, (1,) * sites, *sizes), **changes)

    def measure(self, job: Job, *troubles: Trouble, url: str | None = None) -> Result:
        if job.system == "run":
            self.warm_up()
        result = weather_trial.measure(job, self.store, troubles, url)
        if len(set(result.endings)) > len(dict(result.endings)):
            sys.exit("weather.py: sites have different bits after the same round")
        return result

    def troubles(self) -> None:
        for name in self.arguments.systems:
            job = self.job(4, 40, paces=(1, 3, 1, 1), **SYSTEMS[name])
            pause = Trouble(
                "pause", 2, 0.15 * job.seconds, 0.15 * job.seconds + self.arguments.pause
            )
            kill = Trouble("kill", 3, 0.55 * job.seconds, 0.7 * job.seconds)
            result = self.measure(job, pause, kill)
            roles = "healthy", "slow", "paused", "killed"
            print_table(
                f"{name}: {job.seconds:g} s of {job.step:g} s steps, load {result.load:.1f}",
                ["site", "idle", "inner steps", "reached θ", "MB sent", "MB received"],
                (
                    [role, f"{x.idle_share:.1%}", len(x.reached), f"{sum(x.reached):g}"]
                    + [*map(megabytes, x.traffic)]
                    for role, x in zip(roles, result.sites, strict=True)
                ),
            )
            if job.system == "run":
                print(f"\nThe sites cannot reach each other. {describe_ending(result)}.")
                print(describe_loss(result, result.sites[3]))

    def blocking(self) -> None:
        """With no delay, a round takes its processor time and its bytes' time."""
        job = self.job(2, 8, every=1, overlap=0, step=0.05, min_sites=2)
        results = [self.measure(dataclasses.replace(job, rtt=rtt)) for rtt in (0, job.rtt)]
        near, far = (
            1e3 * sum(x.idle_seconds for x in result.sites) / max(2 * len(result.rounds()), 1)
            for result in results
        )
        print_table(
            f"A blocking round of two sites, load {results[1].load:.1f}",
            ["ms", "ms with no delay", "round trips: the difference", "and the whole"],
            [[f"{far:.0f}", f"{near:.0f}", *(f"{x / job.rtt:.1f}" for x in (far - near, far))]],
        )

    def bytes(self) -> None:
        """The gate sends most of these updates' entries, so that they outweigh HTTP's headers."""
        result = self.measure(self.job(2, 10, ranks=(1, 2), dither=0, lr=1e-3))
        rows = []
        for ranks, site, other in zip((1, 2), result.sites, result.sites[::-1], strict=True):
            sent = sum({x.target: x.size for x in site.requests if x.method == "PUT"}.values())
            files = sent, sum(uploads_in(other.requests).values())
            sizes = map(megabytes, (*files, *site.all_traffic))
            rows.append([ranks, *sizes, f"{sum(site.all_traffic) / sum(files):.3f}"])
        print_table(
            "MB on a site's link from joining to finishing, with headers and acknowledgements",
            ["ranks", "its files", "the other's updates", "sent", "received", "wire ÷ files"],
            rows,
        )

    def crowd(self) -> None:
        job = self.job(16, 24, paces=(1,) * 12 + (2, 2, 3, 3), step=2 * self.arguments.step)
        result = self.measure(job)
        rounds = result.rounds()
        taken = collections.Counter(x["site"] for each in rounds for x in each["updates"])
        rows = []
        for pace in sorted(set(job.paces)):
            sites = [x for x, own in zip(result.sites, job.paces, strict=True) if own == pace]
            rows.append(
                [
                    f"{len(sites)} of {pace * job.step:g} s",
                    f"{max(x.idle_share for x in sites):.1%}",
                ]
                + [sum(len(x.reached) for x in sites), f"{sum(sum(x.reached) for x in sites):g}"]
                + [min(taken[x.name] for x in sites)]
            )
        print_table(
            f"{describe_ending(result)}, load {result.load:.1f}",
            ["sites", "most idle", "inner steps", "reached θ", f"fewest of {len(rounds)} rounds"],
            rows,
        )

    def requests(self) -> None:
        job, rows = self.job(4, 80 * self.arguments.step), []
        for length in (0, self.arguments.rounds) if self.arguments.rounds else (0,):
            url = weather_trial.long_run(job, self.store, length) if length else None
            result = self.measure(job, url=url)
            numbers = [each["round"] for each in result.rounds()]
            span = f"{numbers[0]} to {numbers[-1]}" if numbers else "none"
            joining = statistics.fmean(
                sum(x.time < result.start for x in each.requests) for each in result.sites
            )
            counts = requests_per_round(result, result.sites)
            rows.append([span, *counts, f"{joining:.0f}", f"{result.load:.1f}"])
        print_table(
            f"Requests of each of four sites, for a round of {job.overlap * job.step:g} s",
            ["rounds", "PUT", "LIST", "GET", "all", "before those rounds", "load"],
            rows,
        )


def above_zero(kind: type) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not 0 < kind(text) < 1e6:
            raise ValueError(text)
        return kind(text)

    return positive_number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cases = ["troubles", "blocking", "bytes", "crowd", "requests"]
    add, positive = parser.add_argument, above_zero(float)
    add("--cases", nargs="+", choices=cases, default=cases[:3], help="by default, the first three")
    add("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS)[:3], help="for troubles")
    add("--step", type=positive, default=0.25, help="seconds in a fast site's inner step")
    add("--seconds", type=positive, help="to measure for; each case has a default")
    add("--pause", type=positive, default=10, help="seconds for which a site is stopped")
    add("--tensors", type=above_zero(int), default=60, help="half of them have 16,384 elements")
    add("--rounds", type=int, default=10_000, help="in the long run of `requests`; 0 for none")
    add("--rtt", type=positive, default=80, help="in ms")
    add("--mbit", type=positive, default=100, help="each site's Mbit/s, each way")
    arguments = parser.parse_args()
    if "troubles" in arguments.cases and arguments.pause > 0.8 * (arguments.seconds or 40):
        parser.error("the pause must end within the trial; give a shorter --pause")
    if arguments.tensors < 4:
        parser.error("--tensors must be at least 4")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if lack := namespaces.missing() or (not s3_server.find_weed() and "SeaweedFS, as `weed`"):
        sys.exit(f"weather.py needs {lack}")
    with namespaces.internet():
        weather_trial.start_forking()
        with s3_server.running(warm=False) as store:
            cases = Cases(arguments, store)
            for name in arguments.cases:
                getattr(cases, name)()


if __name__ == "__main__":
    main()
