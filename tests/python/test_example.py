"""examples/grpo, on a tiny model that is made here."""

import json
import subprocess
import sys
from pathlib import Path

import ranks  # noqa: F401 (which keeps gloo on loopback)
import tokenizers
import torch
import transformers

EXAMPLE = Path(__file__).parents[2] / "examples/grpo"


def make_model(folder):
    words = ["?", *map(str, range(10, 100))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="?").save_pretrained(
        folder
    )
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.LlamaConfig(vocab_size=len(words), tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def test_it_trains_resumes_feeds_a_worker_and_plots(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-B", *map(str, arguments)]
        return subprocess.run(
            command, cwd=tmp_path, stdout=subprocess.PIPE, check=True, timeout=300
        ).stdout

    def train(out, *options):
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ]
        run(
            *torchrun, EXAMPLE / "train.py", "model", out, "--inner-steps=2", "--group=64", *options
        )
        return json.loads((tmp_path / out / "log.jsonl").read_text().splitlines()[-1])

    make_model(tmp_path / "model")
    whole = train("pulseloco", "--rounds=2", "--checkpoint-every=1")
    first = train("resumed", "--rounds=1")
    assert train("resumed", "--rounds=2")["digest"] == whole["digest"] != first["digest"]
    dense = train("diloco", "--rounds=1", "--method=diloco")
    assert train("ddp", "--rounds=1", "--method=ddp")["bytes_sent"] == 2 * dense["bytes_sent"]
    assert whole["bytes_sent"] < dense["bytes_sent"] / 5
    worker = json.loads(run(EXAMPLE / "worker.py", "model", "resumed", "--until=2"))
    assert worker["digest"] == whole["digest"]
    run(EXAMPLE / "plot.py", "pulseloco", "diloco", "ddp")
    assert (tmp_path / "grpo.png").stat().st_size > 0
