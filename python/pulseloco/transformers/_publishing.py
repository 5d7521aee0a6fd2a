"""Publishes the shared weights in the background, so that no chain holds training up or ends it."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pulseloco import sync
from pulseloco.torch import OuterOptimizer
from pulseloco.transformers import _model_files, _ranks
from pulseloco.transformers._turns import Turns


def _assemble(part: sync.Slice, places: list[Any], device: torch.device) -> torch.Tensor | None:
    """Collective over the site. `places` has each rank's offsets and shape."""
    if _ranks.rank():
        if part.tensor.numel():
            dist.send(part.tensor.to(device).contiguous(), 0)
        return None
    whole = torch.empty(tuple(part.whole_shape or ()), dtype=part.tensor.dtype, device="cpu")
    for rank, (offsets, shape) in enumerate(places):
        piece = torch.empty(shape, dtype=whole.dtype, device=device) if rank else part.tensor
        if rank and piece.numel():
            dist.recv(piece, rank)
        whole[tuple(slice(at, at + n) for at, n in zip(offsets, shape, strict=True))].copy_(piece)
    return whole


class Publishing:
    """The site's first rank gets a copy of θ in host memory, and a thread publishes that."""

    def __init__(self, trainer: Any, turns: Turns | None) -> None:
        """`turns` is None on every rank but the first, and at a site that never publishes."""
        self._turns = turns
        self._model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        self._names = _model_files.tensor_names(self._model)
        if turns:
            turns.files = _model_files.side_files(self._model, trainer.processing_class)
        is_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
        self._device = torch.device("cpu") if is_gloo else trainer.args.device
        self._thread: threading.Thread | None = None

    def _shared_weights(self, outer: OuterOptimizer) -> dict[str, Any]:
        """Collective over the site. Only its first rank gets them."""
        state, slices = self._model.state_dict(keep_vars=True), outer.theta_slices
        parts = {
            id(each): name
            for group in outer.param_groups
            for name, each in zip(group["param_names"], group["params"], strict=True)
        }
        places = _ranks.gather({name: (x.offsets, x.tensor.shape) for name, x in slices.items()})
        weights = {}
        for name, source in self._names.items():
            tensor = state[source].detach()
            if key := parts.get(id(state[source])):
                weights[name] = _assemble(slices[key], [x[key] for x in places], self._device)
            else:
                tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
                weights[name] = None if _ranks.rank() else tensor.to("cpu", copy=True)
        return weights

    def _start(self, work: Callable[[], None], training_step: int) -> None:
        def work_or_warn() -> None:
            try:
                work()
            except Exception as error:
                _ranks.warn(
                    f"publishing training step {training_step} failed, so workers may keep older "
                    f"weights until the next is published: {error}"
                )

        self._thread = threading.Thread(target=work_or_warn, name="pulseloco-publish")
        self._thread.start()

    def begin(self, outer: OuterOptimizer, training_step: int, *, is_last: bool = False) -> bool:
        """Collective over the site. Returns False, and does nothing, if the last is under way."""
        turns, is_busy = self._turns, self._thread is not None and self._thread.is_alive()
        is_due = turns is not None and not is_busy and (is_last or turns.is_due(training_step))
        is_busy, is_due = _ranks.gather((is_busy, is_due))[0]
        if is_busy:
            return False
        weights = self._shared_weights(outer) if is_due else {}
        if turns and is_due:
            self._start(lambda: turns.take(weights, training_step, is_last=is_last), training_step)
        elif turns:
            self._start(lambda: turns.watch(training_step), training_step)
        return True

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
