"""After a load, the sites check that each saved site's unsent work is with exactly one of them."""

import collections
import dataclasses
from collections.abc import Iterable

from pulseloco._native.errors import StateError


@dataclasses.dataclass
class Claims:
    sites: int = 0  # of the job that saved; 0 if there is nothing to check
    taken: list[int] = dataclasses.field(default_factory=list)  # those whose work this site has

    def reset(self, sites: int = 0, taken: Iterable[int] = ()) -> None:
        self.sites, self.taken = sites, list(taken) if sites else []

    def add(self, site: int) -> None:
        self.taken.append(site)

    def are_in_doubt(self, rank: int, sites: int) -> bool:
        return self.sites > sites or self.taken not in ([], [rank])

    @staticmethod
    def require_all(everyones: list["Claims"], *, may_be_lost: bool = False) -> None:
        saved = 0 if may_be_lost else max(each.sites for each in everyones)
        counts = collections.Counter(site for each in everyones for site in each.taken)
        for site in (site for site, count in counts.items() if count > 1):
            raise StateError(
                f"the unsent updates of the checkpoint's rank {site} were loaded {counts[site]} "
                'times, and would count as often. Load again, with residual="zero" on a new rank'
            )
        if saved > len(everyones) and (missing := sorted(set(range(saved)) - counts.keys())):
            raise StateError(
                f"the checkpoint is of {saved} sites, this job has {len(everyones)}, and no site "
                f"has the unsent updates of ranks {missing}. Pass their state_dicts to "
                "add_residual, or load a distributed checkpoint with planner=SiteLoadPlanner(). "
                "If they are lost, call regroup to go on without them"
            )
