"""PULSELoCo on torch.distributed process groups or through a bucket, for CPU and CUDA tensors."""

from typing import TYPE_CHECKING, Any

from pulseloco.torch._transport.group import connect
from pulseloco.torch._transport.join import join_sites
from pulseloco.torch._transport.run import Run, join_run
from pulseloco.torch.optimizer import OuterOptimizer
from pulseloco.torch.reducer import Reducer

if TYPE_CHECKING:
    from pulseloco.torch._checkpoint.planner import SiteLoadPlanner

__all__ = [
    "SiteLoadPlanner",
    "OuterOptimizer",
    "Reducer",
    "Run",
    "connect",
    "join_run",
    "join_sites",
]


def __getattr__(name: str) -> Any:
    if name != "SiteLoadPlanner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pulseloco.torch._checkpoint.planner import SiteLoadPlanner

    return SiteLoadPlanner
