"""One site of spot.py: the task of examples/trl, with a publisher, and reports for the script."""

import dataclasses
import os
import random
import re
import time
from pathlib import Path
from typing import Any

import namespaces
import torch
from datasets import Dataset
from pulseloco import sync
from pulseloco.torch import join_run
from pulseloco.transformers import DiLoCoMixin
from spot import CHAIN, RUN
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

HOLD_SECONDS = 5  # for each step that a site takes beyond the script's limit


@dataclasses.dataclass
class Site:
    name: str
    host: namespaces.Site
    disk: Path
    environment: dict[str, str]
    options: Any  # spot.py's
    reports: Any  # a pipe for (kind, value)
    limit: Any  # a shared number: the step by which the script's next event should have happened
    slowness: float = 1
    saves: bool = False


def question(seed: int) -> dict[str, object]:
    a, b = random.Random(seed).sample(range(10, 100), 2)
    prompt = f"Q: Which is larger, {a} or {b}?\nA: The larger number is"
    return {"prompt": prompt, "answer": max(a, b)}


def reward(completions: list[str], answer: list[int], **_: object) -> list[float]:
    """A number in the right half of the range earns a little, so that even a tiny model learns."""
    named = [int((re.findall(r"\d+", text) or [0])[0]) for text in completions]
    return [float(x == right) or 0.1 * (x >= 55) for x, right in zip(named, answer, strict=True)]


class Trainer(DiLoCoMixin, GRPOTrainer): ...


def train(site: Site) -> None:
    class Publisher(sync.Publisher):
        def note(self, step: int, *, training_step: int) -> None:
            super().note(step, training_step=training_step)
            site.reports.send(("published", training_step))

    class Pace(TrainerCallback):
        has_counted = False

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.monotonic()

        def on_optimizer_step(self, *_: Any, **__: Any) -> None:
            time.sleep((site.slowness - 1) * (time.monotonic() - self.began))

        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            site.reports.send(("step", state.global_step))
            if not self.has_counted and site.name in run.sites and run.round > self.joined_at:
                self.has_counted = True
                site.reports.send(("counted", run.round))
            # On a busy machine, the run must not end before the script does.
            deadline = time.monotonic() + HOLD_SECONDS * self.has_counted
            while state.global_step > site.limit.value and time.monotonic() < deadline:
                time.sleep(0.02)

        def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            self.joined_at = run.round
            site.reports.send(("joined", state.global_step))

    site.host.enter()
    os.environ.update(site.environment)
    torch.set_num_threads(1)
    options, run = site.options, join_run(RUN, site.name)
    config = GRPOConfig(
        str(site.disk),
        max_steps=options.steps,
        learning_rate=options.lr,
        optim="adafactor",  # four sites with AdamW would need 4 GB more
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=3,
        logging_steps=8,
        save_strategy="steps" if site.saves else "no",
        save_steps=8,
        save_total_limit=1,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        disable_tqdm=True,
    )
    trainer = Trainer(
        options.model,
        reward,
        config,
        Dataset.from_list([question(seed) for seed in range(4096)]),
        sites=run,
        outer_options={"every": 4, "overlap": 2, "dither": 1},
        publisher=Publisher(CHAIN, bfloat16=False),
        callbacks=[Pace()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    site.reports.send(("ended", sync.digest(trainer.model)))
