"""An inference process that PULSESync keeps current. It scores each step that it pulls."""

import argparse
import json
import time
from pathlib import Path

import task
import torch
from policy import Policy
from pulseloco import sync


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as train.py was given")
    parser.add_argument("out", type=Path, help="as train.py was given")
    parser.add_argument("--until", type=int, help="stop at this step of the chain")
    arguments = parser.parse_args()
    policy = Policy(
        arguments.model,
        torch.device("cuda" if torch.cuda.is_available() else "cpu"),
        torch.bfloat16,
    )
    chain = arguments.out / "chain"
    step = None
    while step is None or arguments.until is None or step < arguments.until:
        if sync.latest(chain) == step:
            time.sleep(0.5)
            continue
        report = sync.pull(chain, policy.model)
        step = report.step
        log = {
            "step": step,
            "pulled_bytes": report.bytes,
            "digest": f"{sync.digest(policy.model):016x}",
        }
        print(json.dumps(log | {"held_out": policy.evaluate(task.HELD_OUT)}), flush=True)


if __name__ == "__main__":
    main()
