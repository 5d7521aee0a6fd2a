"""What the tests of DiLoCoMixin share."""

import json

import torch.distributed as dist
import transformers
from pulseloco.torch import connect
from pulseloco.transformers import DiLoCoMixin

EXAMPLES = [{"input_ids": [1 + i, 2, 3, 1 + i], "labels": [1 + i, 2, 3, 1 + i]} for i in range(63)]


class Trainer(DiLoCoMixin, transformers.Trainer):
    pass


class Steps(transformers.TrainerCallback):
    """Records the steps that were taken, and calls `then(step, control)` after each."""

    def __init__(self, then=lambda *_: None):
        self.taken, self.then = [], then

    def on_step_end(self, args, state, control, **_):
        self.taken.append(state.global_step)
        self.then(state.global_step, control)


def everywhere(sites, value):
    """Returns the values of all ranks, site by site."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    with connect(sites) as comm:
        return [x for each in comm.allgather(json.dumps(values).encode()) for x in json.loads(each)]
