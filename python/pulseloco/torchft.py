"""PULSELoCo under a torchft Manager, which decides who takes part and whether a step counts."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from pulseloco import _signals, sync
from pulseloco._errors import (
    AbortedError,
    ArgumentError,
    MismatchError,
    PulseError,
    RangeError,
)
from pulseloco._settings import RULE, Adjustable
from pulseloco.torch import _checkpoint, _state
from pulseloco.torch._optimizer import OuterOptimizer
from pulseloco.torch._parameters import NamedParameters

__all__ = ["ManagedOuterOptimizer"]


def _innermost_wrapper(group: Any) -> Any:
    """Return the innermost torchft wrapper, whose `parent` is PyTorch's own group."""
    while hasattr(type(group), "parent") and hasattr(group._pg, "configure"):
        group = group._pg
    return group


@dataclasses.dataclass(frozen=True)
class _Progress:
    """What a replica has trained since its last step, and from where."""

    steps: int
    theta_digest: int
    parameters: _state.Tensors


class ManagedOuterOptimizer(Adjustable):
    """Takes the place of torchft's DiLoCo. `group` is the process group that the manager was given.

    The other arguments go to an OuterOptimizer, which is kept as `optimizer`. `timeout` is by
    default the shorter of the manager's and the group's. The manager must have
    `use_async_quorum=False`, as for torchft's own DiLoCo.
    """

    _misnomers = {"lr": "optimizer.lr", "momentum": "optimizer.momentum"}

    def __init__(
        self, manager: Any, group: Any, named_parameters: NamedParameters, **options: Any
    ) -> None:
        if manager._use_async_quorum:
            raise ArgumentError("the Manager must have use_async_quorum=False")
        group = _innermost_wrapper(group)
        if not hasattr(type(group), "parent"):
            raise ArgumentError("the group must be torchft's ProcessGroupGloo or ProcessGroupNCCL")
        if group is not _innermost_wrapper(manager._pg):
            raise ArgumentError("the group must be the one that the Manager was given")
        if options.get("overlap"):
            raise ArgumentError(
                "overlap is not supported under torchft, which votes on whole steps"
            )
        options.setdefault("timeout", min(manager._timeout, group._timeout))
        self.optimizer = OuterOptimizer(named_parameters, **options)
        self._manager = manager
        self._group = group
        self._received: dict[str, Any] = {}  # the state that this replica is to be healed with
        self._has_committed = False
        self._quorum_was_interrupted = False
        manager.register_state_dict_fn("pulseloco", self._received.update, self._healing_state)

    def _healing_state(self) -> dict[str, Any]:
        rule = {name: getattr(self, name) for name in RULE}
        return self.optimizer._shared_state(_checkpoint.Maker(0, 0)) | {"rule": rule}

    def _get_setting(self, name: str) -> object:
        return getattr(self.optimizer, name)

    def _set_setting(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)

    @_signals.deferred
    def step(self) -> bool:
        """Try an outer step with the current quorum, and return whether the manager let it commit.

        If not, this replica keeps its progress, which its next step sends.
        """
        manager = self._manager
        self._join_quorum()
        failure = None
        with contextlib.ExitStack() as stack:
            try:
                if not manager.errored():
                    self._follow_quorum()
                    pending = stack.enter_context(self.optimizer.begin())
                    pending._wait_or_abort()
            except Exception as error:
                manager.report_error(failure := error)
                if _signals.interrupted():  # skip the vote, which no signal can interrupt
                    raise
            with self._state_dict_reads(allowed=False):
                if manager.should_commit():
                    pending._write()
                    self._has_committed = True
                    return True
        # A new quorum fixes only failures of a peer or the network, so raise the others.
        is_lasting = isinstance(failure, ArgumentError | MismatchError | RangeError)
        if failure is not None and (is_lasting or not isinstance(failure, PulseError)):
            raise failure
        return False

    def state_dict(self) -> dict[str, Any]:
        """This replica's state. Save it on every replica, beside the model's and the manager's."""
        return self.optimizer._state_as(self._lasting_rank(), 0)

    def _lasting_rank(self) -> int:
        """Return a number for this replica that, unlike its rank, is the same in every quorum."""
        for shard in self.optimizer._parameters.shards.values():
            if hasattr(shard.parameter, "device_mesh"):
                return int(shard.parameter.device_mesh.mesh.min())
        return dist.get_rank() if dist.is_initialized() else 0

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state that any rank saved, since ranks change with the quorum.

        No two replicas may load the same state.
        """
        self.optimizer.load_state_dict(state, residual="adopt")

    def add_residual(self, state: Mapping[str, Any]) -> None:
        """Take over the unsent updates of a replica that has left, as OuterOptimizer's does."""
        self.optimizer.add_residual(state)

    def close(self) -> None:
        self.optimizer.close()

    @contextlib.contextmanager
    def _state_dict_reads(self, *, allowed: bool) -> Iterator[None]:
        """Takes or frees the manager's lock, and then leaves it as the program had it."""
        manager = self._manager
        switch = {True: manager.allow_state_dict_read, False: manager.disallow_state_dict_read}
        before = manager._is_state_dict_read_allowed
        switch[allowed]()
        try:
            yield
        finally:
            switch[before]()

    def _join_quorum(self) -> None:
        manager = self._manager
        # With init_sync, a quorum at step 0 heals all replicas but one, though none is behind. The
        # program's own load_state_dict then overwrites the parameters with that one's.
        is_first = manager.current_step() == 0 or not self._has_committed
        progress = self._copy_progress() if is_first else None
        with self._state_dict_reads(allowed=True):
            if self._quorum_was_interrupted:
                self._resume_quorum()
            else:
                manager.wait_quorum = self._wait_for_quorum  # which start_quorum calls
                try:
                    manager.start_quorum()
                finally:
                    del manager.wait_quorum
        # Heal only now, since the program's load functions may have been registered after ours.
        if self._received:
            with self._state_dict_reads(allowed=False):
                try:
                    self._heal(self._received, progress)
                finally:
                    self._received.clear()

    def _wait_for_quorum(self) -> None:
        """Replaces Manager.wait_quorum with a wait in which signal handlers can run."""
        future = self._manager._quorum_future
        self._quorum_was_interrupted = True
        while not concurrent.futures.wait([future], 0.02).done:
            if _signals.interrupted():
                raise AbortedError("interrupted while waiting for a quorum")
        self._quorum_was_interrupted = False
        future.result()

    def _resume_quorum(self) -> None:
        """Finish a start_quorum that was interrupted.

        The manager's quorum thread kept running, and may have taken another replica's step count.
        """
        self._wait_for_quorum()
        if self._manager._healing:
            self._manager._apply_pending_state_dict()
            self._manager._healing = False

    def _copy_progress(self) -> _Progress:
        own, host = self.optimizer, torch.device("cpu")
        own._refresh()
        own._parameters.is_fresh = False  # so that healing's load is not taken for a new start
        parameters = {
            name: _state.dense(shard.weights, host, copy=True)
            for name, shard in own._parameters.shards.items()
        }
        return _Progress(own.steps, sync.digest(own.theta), parameters)

    def _heal(self, state: Mapping[str, Any], progress: _Progress | None) -> None:
        """Load another replica's state. Local progress is kept only if it began at the same θ."""
        own = self.optimizer
        state = dict(state) | {
            key: _state.renamed(state.get(key, {}), own._parameters.ties, any_prefix=True)
            for key in ("theta", "momentum", "shards")
        }
        if own.steps < state["steps"]:
            own._settings = own._settings | state["rule"]
        if (
            progress is None
            or progress.steps != state["steps"]
            or progress.theta_digest != sync.digest(state["theta"])
        ):
            own.load_state_dict(state, residual="zero")
            return
        self.load_state_dict({**state, "residual": own.state_dict()["residual"]})
        for name, shard in own._parameters.shards.items():
            shard.weights.copy_(progress.parameters[name])
        own._parameters.update_model(progress.parameters)

    def _follow_quorum(self) -> None:
        own, group = self.optimizer, self._group.parent
        if self._manager.num_participants() != group.size():
            raise ArgumentError(
                "there are spare replicas, and world_size_mode=FIXED_WITH_SPARES is not supported "
                "with them; use WorldSizeMode.DYNAMIC"
            )
        if own._stepper.group is not group:
            own.close()
            own._stepper.group = group
