"""GRPO on a pretrained model, with FP32 masters and a BF16 forward pass. Run it under torchrun.

It resumes from the checkpoint in OUT, logs each round to OUT/log.jsonl, and publishes the weights
to OUT/chain for worker.py.
"""

import argparse
import json
import os
import random
import shutil
from pathlib import Path
from typing import Any

import methods
import task
import torch
import torch.distributed as dist
from policy import Policy
from pulseloco import sync


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a Hugging Face name or folder")
    add("out", type=Path, help="a folder that all ranks share")
    add(
        "--method",
        choices=["ddp", "diloco", "pulseloco"],
        default="pulseloco",
        help="how to keep together",
    )
    add("--rounds", type=int, default=8, help="outer steps in all")
    add("--inner-steps", type=int, default=8, help="AdamW steps in a round")
    add("--prompts", type=int, default=4, help="for each trainer, in each step")
    add("--group", type=int, default=8, help="answers to each prompt")
    add("--lr", type=float, default=1e-6, help="AdamW's")
    add("--mantissa-bits", type=int, default=23, help="PULSELoCo's")
    add("--gate-scale", type=float, default=1, help="PULSELoCo's")
    add("--dither", type=float, default=0, help="above 0, the dithered rule in place of the gate")
    add("--seed", type=int, default=0, help="of the prompts and the sampling")
    add("--evaluate-every", type=int, default=2, help="rounds")
    add("--text", type=Path, help="also evaluate the loss on the start of this UTF-8 file")
    add("--checkpoint-every", type=int, default=4, help="rounds; 0 for never")
    add("--interface", help="also log what this network interface sends in each outer step")
    return parser.parse_args()


def mean_over_ranks(value: float, device: torch.device) -> float:
    total = torch.tensor(value, device=device)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


class Trainer:
    def __init__(self, arguments: argparse.Namespace, device: torch.device) -> None:
        self.arguments = arguments
        self.rank = dist.get_rank()
        self.policy = Policy(arguments.model, device, torch.float32)
        named = self.policy.model.named_parameters
        self.masters = {name: torch.nn.Parameter(each.detach().clone()) for name, each in named()}
        for _, parameter in named():  # and not the buffers, as from_pretrained has it
            parameter.data = parameter.data.bfloat16()
        self.weights = dict(named())
        self.inner = torch.optim.AdamW(
            self.masters.values(), arguments.lr, betas=(0.9, 0.99), weight_decay=0, fused=True
        )
        if arguments.method == "pulseloco":
            names = "mantissa_bits", "gate_scale", "dither"
            knobs = {name: getattr(arguments, name) for name in names}
            # The small codec gives the bytes of a slow link, whatever link this runs on.
            self.method: Any = methods.PULSELoCo(self.masters, codec="small", **knobs)
        else:
            dense = methods.DDP if arguments.method == "ddp" else methods.DiLoCo
            self.method = dense(self.masters)
        for master in self.masters.values():
            master.grad = torch.zeros_like(master)

    @torch.no_grad()
    def cast(self) -> None:
        for name, weight in self.weights.items():
            weight.copy_(self.masters[name])

    def inner_step(self, step: int) -> float:
        arguments = self.arguments
        dice = random.Random(f"{arguments.seed} {self.rank} {step}")
        reward = self.policy.backward(
            dice.sample(task.TRAINING, arguments.prompts), arguments.group, dice.getrandbits(63)
        )
        for name, weight in self.weights.items():
            self.masters[name].grad.copy_(weight.grad)
            weight.grad = None
        self.method.after_backward()
        self.inner.step()
        return reward

    def count_interface(self) -> int:
        dist.barrier()
        lines = Path("/proc/net/dev").read_text().replace(":", " ").splitlines()
        sent = next(
            int(line.split()[9]) for line in lines if line.split()[0] == self.arguments.interface
        )
        dist.barrier()
        return sent

    def run_round(self, number: int) -> dict[str, Any]:
        arguments = self.arguments
        log: dict[str, Any] = {}
        rewards = []
        for step in range(arguments.inner_steps):
            rewards.append(self.inner_step(number * arguments.inner_steps + step))
            if self.rank == 0 and step == arguments.inner_steps - 1:
                patch = sync.diff(self.weights, self.masters)
                log |= {
                    "step_changed": patch.changed / patch.elements,
                    "step_patch_bytes": patch.nbytes,
                }
            self.cast()
        before = self.count_interface() if arguments.interface else 0
        log |= self.method.after_round()
        if arguments.interface:
            log["interface_bytes"] = self.count_interface() - before
        self.cast()
        return log | {"reward": mean_over_ranks(sum(rewards) / len(rewards), self.policy.device)}

    def evaluate(self) -> dict[str, float]:
        ranks = dist.get_world_size()
        scores = {"held_out": self.policy.evaluate(task.HELD_OUT[self.rank :: ranks])}
        if self.arguments.text:
            text = self.arguments.text.read_text(encoding="utf-8-sig")
            scores["text_loss"] = self.policy.text_loss(text, self.rank, ranks)
        return {name: mean_over_ranks(each, self.policy.device) for name, each in scores.items()}

    def save(self, number: int) -> None:
        """Every rank saves its own state. The folder gets its name once all have."""
        unfinished = self.arguments.out / "unfinished"
        unfinished.mkdir(exist_ok=True)
        state = {
            "masters": self.masters,
            "inner": self.inner.state_dict(),
            "method": self.method.state_dict(),
        }
        torch.save(state, unfinished / f"rank-{self.rank}.pt")
        dist.barrier()
        if self.rank == 0:
            older = list(self.arguments.out.glob("round-*"))
            unfinished.rename(self.arguments.out / f"round-{number}")
            for folder in older:
                shutil.rmtree(folder)
        dist.barrier()

    def resume(self) -> int:
        """Gives the rounds that are done."""
        number = max((int(each.name[6:]) for each in self.arguments.out.glob("round-*")), default=0)
        if number:
            state = torch.load(
                self.arguments.out / f"round-{number}" / f"rank-{self.rank}.pt", self.policy.device
            )
            for name, master in self.masters.items():
                master.data.copy_(state["masters"][name])
            self.inner.load_state_dict(state["inner"])
            self.method.load_state_dict(state["method"])
            self.cast()
        return number


def train(arguments: argparse.Namespace, device: torch.device) -> None:
    arguments.out.mkdir(parents=True, exist_ok=True)
    trainer = Trainer(arguments, device)
    publisher = sync.Publisher(arguments.out / "chain")
    done = trainer.resume()
    for number in range(done + 1 if done else 0, arguments.rounds + 1):
        log = {"round": number} | (trainer.run_round(number - 1) if number else {})
        if number % arguments.evaluate_every == 0 or number == arguments.rounds:
            log |= trainer.evaluate()
        if trainer.rank == 0:
            report = publisher.publish(trainer.policy.model)
            log |= {
                "published": report.step,
                "published_bytes": report.bytes,
                "digest": f"{sync.digest(trainer.policy.model):016x}",
            }
            print(json.dumps(log), flush=True)
            with (arguments.out / "log.jsonl").open("a") as file:
                print(json.dumps(log), file=file)
        every = arguments.checkpoint_every
        if number and every and (number % every == 0 or number == arguments.rounds):
            trainer.save(number)


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(arguments, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
