"""GRPO with TRL: teach a model to name the larger of two numbers."""

import argparse
import random
import re

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=48)
parser.add_argument("--cpu", action="store_true")
options = parser.parse_args()


def question(seed: int) -> dict[str, object]:
    a, b = random.Random(seed).sample(range(10, 100), 2)
    prompt = f"Q: Which is larger, {a} or {b}?\nA: The larger number is"
    return {"prompt": prompt, "answer": max(a, b)}


def reward(completions: list[str], answer: list[int], **_: object) -> list[float]:
    named = [re.findall(r"\d+", text)[:1] for text in completions]
    return [float(first == [str(right)]) for first, right in zip(named, answer, strict=True)]


config = GRPOConfig(
    options.output,
    max_steps=options.steps,
    learning_rate=3e-6,
    per_device_train_batch_size=16,
    num_generations=4,
    max_completion_length=4,
    logging_steps=4,
    save_steps=6,
    save_total_limit=3,
    use_cpu=options.cpu,
    bf16=not options.cpu,
)
questions = Dataset.from_list([question(seed) for seed in range(4096)])
trainer = GRPOTrainer(options.model, reward, config, questions)
trainer.train()
trainer.save_model()
