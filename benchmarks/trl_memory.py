#!/usr/bin/env python3
"""Compare a TRL site's peak memory and checkpoint with plain TRL's, in bytes a parameter.

Each case takes a few steps of GRPO on the processor, in a new process. The site is alone in a run.
"""

import argparse
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

CASES = {"plain TRL": None, "lean site": {"lean": True}, "site with a residual": {}}


def measure(model: str, outer_options: dict[str, Any] | None) -> tuple[float, float]:
    from datasets import Dataset
    from pulseloco.torch import join_run
    from pulseloco.transformers import DiLoCoMixin
    from trl import GRPOConfig, GRPOTrainer

    class Site(DiLoCoMixin, GRPOTrainer): ...

    def reward(completions: list[str], **_: object) -> list[float]:
        return [float(len(each)) for each in completions]

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            f"{folder}/output",
            max_steps=6,
            save_steps=5,
            learning_rate=3e-6,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=4,
            use_cpu=True,
            bf16=False,
            disable_tqdm=True,
        )
        prompts = Dataset.from_list([{"prompt": f"After {each} comes"} for each in range(64)])
        if outer_options is None:
            trainer = GRPOTrainer(model, reward, config, prompts)
        else:
            options = {"every": 2, "overlap": 1, "dither": 1} | outer_options
            run = join_run(f"{folder}/run", "a")
            trainer = Site(model, reward, config, prompts, sites=run, outer_options=options)
        trainer.train()
        checkpoint = sum(x.stat().st_size for x in Path(folder).rglob("checkpoint-5/*"))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    parameters = sum(each.numel() for each in trainer.model.parameters())
    return peak / parameters, checkpoint / parameters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    results = {}
    for name, options in CASES.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, model, options).result()
    for name, (peak, checkpoint) in results.items():
        print(f"{name:22} peak {peak:6.2f}   checkpoint {checkpoint:7.3f}")


if __name__ == "__main__":
    main()
