"""A language model in BF16, and GRPO's loss."""

import functools
from typing import Any

import task
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT_TOKENS = 2048


class Policy:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
        self.widened: dict[torch.nn.Module, torch.Tensor] = {}
        if device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            for layer in self.model.modules():
                if isinstance(layer, torch.nn.Linear):
                    layer.forward = functools.partial(self.widened_linear, layer)

    def widened_linear(self, layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        """BF16 in and out, with FP32 sums, as hardware has it. Without that, PyTorch's is slow."""
        if layer not in self.widened:
            self.widened[layer] = layer.weight.float()
        bias = None if layer.bias is None else layer.bias.float()
        return torch.nn.functional.linear(inputs.float(), self.widened[layer], bias).to(
            inputs.dtype
        )

    def roll_out(
        self, problems: list[task.Problem], group: int, seed: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Sample a group of answers to each problem. Gives their rewards and log-probabilities.

        A group shares its prompt's forward pass, and with one update for each rollout, sampling and
        the loss share theirs.
        """
        generator = torch.Generator(self.device).manual_seed(seed)
        batch = self.tokenizer(
            [each.prompt for each in problems], padding=True, return_tensors="pt"
        )
        inputs, mask = batch["input_ids"].to(self.device), batch["attention_mask"].to(self.device)
        cache = None
        tokens, log_probabilities = [], []
        for _ in range(task.ANSWER_TOKENS):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
            output = self.model(
                inputs,
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            scores = output.logits[:, -1].float().log_softmax(-1)
            if cache is None:
                cache = output.past_key_values
                cache.batch_repeat_interleave(group)
                scores, mask = (each.repeat_interleave(group, 0) for each in (scores, mask))
            inputs = _sample(scores.detach(), generator)
            tokens.append(inputs)
            log_probabilities.append(scores.gather(1, inputs))
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        self.widened.clear()
        texts = self.tokenizer.batch_decode(torch.cat(tokens, 1))
        rewards = [task.reward(problems[i // group], text) for i, text in enumerate(texts)]
        shape = len(problems), group
        means = torch.cat(log_probabilities, 1).mean(1)
        return torch.tensor(rewards, device=self.device).view(shape), means.view(shape)

    def backward(self, problems: list[task.Problem], group: int, seed: int) -> float:
        """One GRPO gradient, with no KL term. Gives the mean reward."""
        rewards, log_probabilities = self.roll_out(problems, group, seed)
        spread, mean = torch.std_mean(rewards, 1, keepdim=True)
        advantages = (rewards - mean) / (spread + 1e-4)
        (-advantages * log_probabilities).mean().backward()
        return rewards.mean().item()

    @torch.no_grad()
    def evaluate(self, problems: list[task.Problem]) -> float:
        """The mean reward of two sampled answers to each, always from the same seed."""
        parts = [
            self.roll_out(problems[at : at + 64], 2, at)[0] for at in range(0, len(problems), 64)
        ]
        return torch.cat(parts).mean().item()

    @torch.no_grad()
    def text_loss(self, text: str, part: int, parts: int) -> float:
        """The cross-entropy on one of some equal parts of the text's first TEXT_TOKENS tokens."""
        tokens = self.tokenizer(text, truncation=True, max_length=TEXT_TOKENS)["input_ids"]
        if len(tokens) < 2 * parts:
            raise ValueError(f"the text has {len(tokens)} tokens, too few for {parts} trainers")
        own = torch.tensor([tokens], device=self.device).tensor_split(parts, 1)[part]
        loss = self.model(own, labels=own).loss.item()
        self.widened.clear()
        return loss


def _sample(scores: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """With one draw a row, where torch.multinomial takes one for each token of the vocabulary."""
    below = scores.exp().cumsum(1)
    draws = torch.rand(len(scores), 1, generator=generator, device=scores.device) * below[:, -1:]
    return torch.searchsorted(below, draws).clamp(max=scores.shape[1] - 1)
