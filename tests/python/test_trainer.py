"""Hugging Face's Trainer and TRL's GRPOTrainer as sites, on a tiny model that is made here."""

import contextlib
import functools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import peft
import pulseloco
import pytest
import safetensors.torch
import torch
import transformers
from manual import ROOT, snippets
from pulseloco import sync
from pulseloco.torch import join_sites
from pulseloco.transformers import DiLoCoMixin
from ranks import free_address, run, same
from test_example import make_model


class Trainer(DiLoCoMixin, transformers.Trainer):
    pass


EXAMPLES = [{"input_ids": [1 + i, 2, 3, 1 + i], "labels": [1 + i, 2, 3, 1 + i]} for i in range(63)]


def make_trainer(folder, name, sites, model, **options):
    arguments = transformers.TrainingArguments(
        f"{folder}/{name}",
        max_steps=7,
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        logging_steps=4,
        save_steps=3,
        use_cpu=True,
        disable_tqdm=True,
    )
    return Trainer(model, arguments, train_dataset=EXAMPLES, sites=sites, **options)


def site_with_ddp(model_folder, address, masters, process, folder):
    site, rank = divmod(process, 2)
    host, port = masters[site].split(":")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=port)
    sites = join_sites(address, site, 2, timeout=60)
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, model_folder)
    outer = {"every": 4, "overlap": 2, "dither": 1}

    publisher = sync.Publisher(f"{folder}/chain")
    unbroken = make_trainer(folder, "run", sites, load(), outer_options=outer, publisher=publisher)
    assert [each["labels"][0] for each in unbroken.train_dataset][-2:] == [[61, 63], [62, 1]][site]
    unbroken.train(resume_from_checkpoint=True)
    assert isinstance(unbroken.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    logged = unbroken.state.log_history[0]
    assert 0 < logged["outer/density"] < 1 and logged["outer/bytes_sent"] > 0
    digests = unbroken._rounds._gather(sync.digest(unbroken.model))
    assert len(set(digests)) == 1 and digests[0] != sync.digest(load())
    worker = load(dtype=torch.bfloat16)
    sync.pull(f"{folder}/chain", worker)
    assert sync.digest(worker) == sync.digest(unbroken.model, bfloat16=True)

    if process == 3:  # as if that rank had been killed while it saved steps 6 and 7
        for step in (6, 7):
            unbroken._rounds.forget(Path(unbroken.args.output_dir, f"checkpoint-{step}"))
    unbroken._rounds._gather(None)
    resumed = make_trainer(folder, "run", sites, load(), outer_options=outer)
    resumed.train(resume_from_checkpoint=True)
    assert resumed._rounds.resume_from.name == "checkpoint-3"
    assert sync.digest(resumed.model) == digests[0]
    finished = make_trainer(folder, "run", sites, load(), outer_options=outer)
    finished.train(resume_from_checkpoint=True)
    assert sync.digest(finished.model) == digests[0]

    torch.manual_seed(site)
    base = load(dtype=torch.bfloat16)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    tuned = make_trainer(folder, "lora", sites, adapted, outer_options={"every": 2})
    tuned.train()
    assert len(set(tuned._rounds._gather(sync.digest(adapted)))) == 1
    assert 2 * tuned.outer_optimizer.stats.elements == 4 * 2 * 32

    names = {"Trainer": transformers.Trainer, "model": load(), "data": EXAMPLES, "sites": sites}
    names["args"] = transformers.TrainingArguments(f"{folder}/manual", max_steps=9, use_cpu=True)
    exec(snippets("python")["training", "Trainer and TRL"], names)
    assert names["trainer"].outer_optimizer.steps == 2

    with pytest.raises(pulseloco.ArgumentError, match="bf16=True"):
        make_trainer(folder, "bf16", sites, load(dtype=torch.bfloat16), outer_options=outer).train()


def test_sites_keep_ddp_within_them_and_resume_log_and_publish(tmp_path):
    make_model(tmp_path)
    addresses = free_address(), [free_address(), free_address()]
    run(functools.partial(site_with_ddp, tmp_path, *addresses), 4, world=False)


def golden_trainer(folder, sites):
    class Regression(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    torch.manual_seed(0)
    model = Regression(16, 4)
    options = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 2, "optim": "sgd"}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, learning_rate=0.01, **options)
    data = [{"x": each} for each in torch.randn(24, 16)]
    return Trainer(model, arguments, train_dataset=data, sites=sites, outer_options={"every": 2})


def resumes_from_version_2(address, site, folder):
    golden = ROOT / "tests/golden/trainer-2"
    shutil.copytree(golden / f"site-{site}", f"{folder}/site-{site}")
    trainer = golden_trainer(folder, join_sites(address, site, 2, timeout=60))
    trainer.train(resume_from_checkpoint=True)
    assert trainer._rounds.resume_from.name == "checkpoint-3"
    # The gradients' last bits depend on the processor.
    for name, each in safetensors.torch.load_file(golden / "finished.safetensors").items():
        assert torch.allclose(trainer.model.get_parameter(name), each, rtol=0, atol=1e-6)


def test_a_checkpoint_folder_of_version_2_resumes():
    run(functools.partial(resumes_from_version_2, free_address()), 2, world=False)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(EXAMPLES[:21])

    def __len__(self):
        return 21


class StopsEarly(transformers.TrainerCallback):
    def on_epoch_end(self, args, state, control, **_):
        control.should_training_stop = True


def stops_early(model_folder, address, site, folder):
    sites = join_sites(address, site, 2, timeout=60)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        save_strategy="epoch",
        save_total_limit=1,
        use_cpu=True,
    )
    options = {"sites": sites, "outer_options": {"every": 12}, "callbacks": [StopsEarly()]}
    trainer = Trainer(model, arguments, train_dataset=Stream(), **options)
    assert list(trainer.train_dataset) == EXAMPLES[site:20:2]
    trainer.train()
    assert (trainer.state.global_step, trainer.outer_optimizer.steps) == (5, 1)
    assert len(set(trainer._rounds._gather(sync.digest(model)))) == 1
    assert trainer.args.save_total_limit > 12 / 5 + 1


def test_sites_that_stop_early_end_with_one_model(tmp_path):
    make_model(tmp_path)
    run(functools.partial(stops_early, tmp_path, free_address()), 2, world=False)


def test_sites_under_one_launcher_are_refused():
    with pytest.raises(pulseloco.ArgumentError, match="a torchrun of its own"):
        Trainer(sites=None, outer_options={"every": 8})


@contextlib.contextmanager
def example_sites(folder, output):
    """Runs the manual's commands side by side on loopback, with Python in place of torchrun."""
    address = free_address()
    with contextlib.ExitStack() as stack:
        sites = []
        for line in snippets("sh")["training", "Trainer and TRL"].splitlines():
            words = shlex.split(line.replace("10.8.0.1:29600", address), comments=True)
            script, _, *arguments = words[3:]
            options = ["--model", folder / "MODEL", "--steps=14", "--cpu"]
            command = [sys.executable, ROOT / script, folder / output, *arguments, *options]
            sites.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(sites[-1].kill)
        yield sites


def test_the_trl_example_is_killed_and_resumes_to_the_same_bits(tmp_path):
    def finish(output):
        with example_sites(tmp_path, output) as sites:
            assert [site.wait(240) for site in sites] == [0, 0]
        files = (tmp_path / output / f"site-{site}/model.safetensors" for site in range(2))
        return [safetensors.torch.load_file(file) for file in files]

    make_model(tmp_path / "MODEL")
    first, second = finish("run")
    start = safetensors.torch.load_file(tmp_path / "MODEL/model.safetensors")
    assert all(same(first[name], second[name]) for name in start)
    assert not all(same(first[name], start[name]) for name in start)

    with example_sites(tmp_path, "killed") as sites:
        while not all(list(tmp_path.glob(f"killed/site-{n}/*/pulseloco*.pt")) for n in range(2)):
            assert [site.poll() for site in sites] == [None, None]
            time.sleep(0.002)
        for site in sites:
            site.send_signal(signal.SIGKILL)
    resumed, _ = finish("killed")
    assert all(same(first[name], resumed[name]) for name in start)
    state = json.loads((tmp_path / "killed/site-0/checkpoint-14/trainer_state.json").read_text())
    assert "outer/density" in state["log_history"][0]


def test_the_trl_example_is_under_ten_lines_longer():
    one, many = (
        (ROOT / f"examples/trl/{name}.py").read_text() for name in ("single_site", "many_sites")
    )
    assert 0 < many.count("\n") - one.count("\n") < 10
