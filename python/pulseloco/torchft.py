"""PULSELoCo under a torchft Manager, which decides who takes part and whether a step counts."""

from collections.abc import Mapping
from typing import Any

import torch

from pulseloco._errors import ArgumentError, MismatchError, PulseError, RangeError
from pulseloco.torch._optimizer import NamedParameters, OuterOptimizer

__all__ = ["ManagedOuterOptimizer"]


class ManagedOuterOptimizer:
    """Takes the place of torchft's DiLoCo. `group` is the process group that the manager was given.

    The other arguments are an OuterOptimizer's, which is `optimizer`. The manager must have
    `use_async_quorum=False`, as for torchft's own DiLoCo.
    """

    def __init__(
        self, manager: Any, group: Any, named_parameters: NamedParameters, **options: Any
    ) -> None:
        if manager._use_async_quorum:
            raise ArgumentError("the Manager must have use_async_quorum=False")
        if not hasattr(type(group), "parent"):
            raise ArgumentError("the group must be torchft's ProcessGroupGloo or ProcessGroupNCCL")
        self.optimizer = OuterOptimizer(named_parameters, **options)
        self._manager = manager
        self._group = group
        manager.register_state_dict_fn("pulseloco", self._heal, self.optimizer._shared_state)

    def _heal(self, state: dict[str, Any]) -> None:
        """The first quorum heals all but one replica, and must not cost them their progress."""
        own = self.optimizer
        if state["steps"] != own.steps or not all(
            torch.equal(theta, state["theta"][name].to(theta.device))
            for name, theta in own.theta.items()
        ):
            own.load_state_dict(state, residual="zero")

    def step(self) -> bool:
        """Try an outer step with the current quorum, and return whether the manager let it commit.

        If not, this replica keeps its progress, which its next step sends.
        """
        manager, own = self._manager, self.optimizer
        manager.start_quorum()
        pending = failure = None
        try:
            if not manager.errored():
                self._follow_quorum()
                pending = own.begin()
                pending.wait()
        except PulseError as error:
            manager.report_error(failure := error)
        try:
            if manager.should_commit() and pending is not None:
                pending.commit()
                return True
        finally:
            if pending is not None:
                pending.abort()
        # No new quorum would mend these.
        if isinstance(failure, ArgumentError | MismatchError | RangeError):
            raise failure
        return False

    def state_dict(self) -> dict[str, Any]:
        """This replica's. Save it on every one, beside the model's and the manager's."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Ranks change with the quorum, so this takes any. Give no two replicas the same."""
        self.optimizer.load_state_dict(state, residual="adopt")

    def close(self) -> None:
        self.optimizer.close()

    def _follow_quorum(self) -> None:
        own, group = self.optimizer, self._group.parent
        if self._manager.num_participants() != group.size():
            raise ArgumentError("spare replicas are not supported; use WorldSizeMode.DYNAMIC")
        if own._group is not group:
            own.close()
            own._group = group
