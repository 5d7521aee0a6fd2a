"""DiLoCoMixin on two sites of one rank. Trainer is slow to import, so cases share processes."""

import copy
import functools
import gc
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import datasets
import peft
import pytest
import safetensors.torch
import torch
import transformers
import trl
from manual import ROOT
from pulseloco import ArgumentError, MismatchError, NotFoundError, sync
from pulseloco.torch import join_sites
from pulseloco.transformers import DiLoCoMixin
from ranks import free_address, run, same
from test_example import make_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from trainers import EXAMPLES, Steps, Trainer, everywhere
from transformers import AutoModelForCausalLM

USUAL = {"max_steps": 8, "learning_rate": 1e-3, "per_device_train_batch_size": 2}
USUAL |= {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "bf16": False}
SAVING = {"save_strategy": "steps", "save_steps": 4}


class GRPOTrainer(DiLoCoMixin, trl.GRPOTrainer):
    pass


class Site:
    """One site in one case, with a folder that both sites see."""

    def __init__(self, sites, base, folder):
        self.sites, self.number, self.base, self.folder = sites, sites.rank(), base, Path(folder)
        self.output = self.folder / f"out/site-{self.number}"

    def load(self, **options):
        return AutoModelForCausalLM.from_pretrained(self.base, **options)

    def adapted(self, model=None, **options):
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
        return peft.get_peft_model(model or self.load(), config)

    def trainer(self, model=None, data=EXAMPLES, outer=(), settings=(), **options):
        arguments = transformers.TrainingArguments(self.folder / "out", **USUAL | dict(settings))
        options = {"sites": self.sites, "outer_options": {"every": 4, **dict(outer)}} | options
        model = None if "model_init" in options else model or self.load()
        return Trainer(model, arguments, train_dataset=data, **options)

    def grpo(self, data, reward, outer=(), **settings):
        settings |= {"per_device_train_batch_size": 4, "num_generations": 2, "max_steps": 4}
        config = trl.GRPOConfig(
            str(self.folder / "out"), max_completion_length=2, **USUAL | settings
        )
        options = {"sites": self.sites, "outer_options": {"every": 2, **dict(outer)}}
        return GRPOTrainer(str(self.base), reward, config, data, **options)

    def gather(self, value=None):
        return everywhere(self.sites, value)

    def shares(self, model):
        return len(set(self.gather(sync.digest(model)))) == 1

    def pull(self, name="worker"):
        self.gather()
        worker = self.folder / f"{name}-{self.number}"
        command = [sys.executable, "-m", "pulseloco", "pull", self.folder / "chain", worker]
        subprocess.run(command, check=True, timeout=60)
        return worker


def trained(trainer, *arguments):
    trainer.train(*arguments)
    return sync.digest(trainer.model)


def a_checkpoint_of_version_2_resumes(site):
    class Regression(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    golden = ROOT / "tests/golden/trainer-2"
    shutil.copytree(golden / f"site-{site.number}", site.output)
    torch.manual_seed(0)
    model, data, steps = Regression(16, 4), [{"x": each} for each in torch.randn(24, 16)], Steps()
    settings = SAVING | {"max_steps": 6, "save_steps": 3, "optim": "sgd", "learning_rate": 0.01}
    site.trainer(model, data, {"every": 2}, settings, callbacks=[steps]).train(True)
    assert steps.taken == [4, 5, 6]
    # The gradients' last bits depend on the processor.
    for name, each in safetensors.torch.load_file(golden / "finished.safetensors").items():
        assert torch.allclose(model.get_parameter(name), each, rtol=0, atol=1e-6)


def sites_of_different_jobs_are_refused_before_a_step(site):
    def changed(model, names):
        for name, each in model.named_parameters():
            each.data += site.number * any(part in name for part in names)
        return model

    one = site.number
    for named, options in {
        "every": {"outer": {"every": 4 + one}},
        "overlap": {"outer": {"overlap": one}},
        "outer dither": {"outer": {"dither": one}},
        "learning_rate": {"settings": {"learning_rate": 1e-3 + one}},
        "max_steps": {"settings": {"max_steps": 8 + one}},
        "save_steps": {"settings": SAVING | {"save_steps": 4 + one}},
        "between saves": {
            "settings": {"save_strategy": "epoch", "gradient_accumulation_steps": 1 + one}
        },
        "most of their weights": {"model": changed(site.load(), [""])},
        "frozen weights.*q_proj.base": {"model": changed(site.adapted(), ["q_proj.base"])},
        "lora_alpha=32": {"model": site.adapted(lora_alpha=8 + 24 * one)},
        "models' parameters": {"model": site.adapted() if one else site.load()},
        "train_dataset that split_data": {"data": EXAMPLES[::-1] if one else EXAMPLES},
        "split_data .True and False": {"split_data": not one},
    }.items():
        steps = Steps()
        with pytest.raises(MismatchError, match=f"sites 0 and 1 differ in .*{named}"):
            site.trainer(callbacks=[steps], **options).train()
        assert not steps.taken
    with pytest.raises(ArgumentError, match="overlap is 9"):
        site.trainer(outer={"overlap": 9 * one}).train()
    # A new head may differ, and so may what suits each site's hardware.
    model = changed(site.load(), ["mlp.up_proj"])
    if one:
        model.model.layers[0].mlp = checkpoint_wrapper(model.model.layers[0].mlp)
    settings = {"per_device_train_batch_size": 2 + one, "run_name": f"site {one}"}
    site.trainer(model, outer={"timeout": 60 + one}, settings=settings).train()
    assert site.shares(model)


def settings_that_cannot_work_are_refused_by_name(site):
    evaluating = {"eval_strategy": "steps", "metric_for_best_model": "loss"}
    for named, settings in {
        "schedule_free": {"optim": "schedule_free_adamw"},
        "auto_find_batch_size": {"auto_find_batch_size": True},
        "save_strategy": evaluating | {"save_strategy": "best"},
        "load_best_model_at_end": evaluating
        | {"load_best_model_at_end": True, "save_strategy": "steps"},
    }.items():
        with pytest.raises(ArgumentError, match=named):
            site.trainer(settings=settings)
    with pytest.raises(ArgumentError, match="hyperparameter_search"):
        site.trainer().hyperparameter_search()
    trainer = site.trainer()
    trainer.add_callback(trl.BEMACallback(update_freq=4 + site.number))
    with pytest.raises(ArgumentError, match="BEMACallback"):
        trainer.train()
    prompts = datasets.Dataset.from_dict({"prompt": ["10"] * 8})
    syncing = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2}
    for outer in {"every": 4}, {"overlap": 1}:
        with pytest.raises(ArgumentError, match="ref_model_sync_steps"):
            site.grpo(prompts, lambda **_: None, outer, **syncing)
    with pytest.raises(ArgumentError, match="use_transformers_continuous_batching"):
        site.grpo(prompts, None, use_transformers_continuous_batching=True, bf16=True)


def only_the_first_site_pushes_to_the_hub(site):
    with pytest.MonkeyPatch.context() as patch:
        made = []
        patch.setattr(Trainer, "init_hf_repo", lambda self: made.append(self.args.hub_model_id))
        site.trainer(settings={"push_to_hub": True})
    assert site.gather(made) == [["out"], []]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, order=lambda examples: examples):
        self.order, self.epoch = order, None

    def __iter__(self):
        return iter(self.order(EXAMPLES[:21]))

    def __len__(self):
        return 21

    def set_epoch(self, epoch):
        self.epoch = epoch


def read(files):
    for each in files:
        yield from ({"prompt": f"{10 + number}"} for number in each)


def data_is_shared_or_refused(site):
    for whole in Stream(), type("Rows", (list,), {"set_epoch": Stream.set_epoch})(EXAMPLES[:20]):
        share = site.trainer(data=whole).train_dataset
        assert list(copy.deepcopy(share)) == EXAMPLES[site.number : 20 : 2]
        share.set_epoch(3)
        share.level = 7
        assert (whole.epoch, share.epoch, whole.level) == (3, 3, 7)

    once = iter(EXAMPLES)
    for order in lambda x: random.sample(x, len(x)), lambda _: once:
        with pytest.raises(ArgumentError, match="split_data=False"):
            site.trainer(data=Stream(order))
    with pytest.raises(MismatchError, match="split_data=False"):
        site.trainer(data=Stream(lambda x: x[::-1] if site.number else x)).train()
    with pytest.raises(MismatchError, match="seed=1"):
        site.trainer(data=Stream(), settings={"seed": site.number}).train()
    trainer = site.trainer()
    trainer.train_dataset = EXAMPLES
    with pytest.raises(ArgumentError, match="split_data"):
        trainer.train()
    trainer.train_dataset = EXAMPLES[site.number :: 2]
    trainer.train()


def grpo_keeps_groups_whole_and_copies_the_shared_model(site):
    def reward(prompts, completions, **_):
        seen.extend(prompts)
        return [float(hash(each) % 5) for each in completions]

    seen, files = [], [list(range(12)), list(range(12, 16))]
    stream = datasets.IterableDataset.from_generator(read, gen_kwargs={"files": files})
    syncing = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 1.0}
    trainer = site.grpo(stream, reward, beta=0.1, log_completions=True, logging_steps=1, **syncing)
    start = sync.digest(trainer.model)
    assert start != trained(trainer) == sync.digest(trainer.ref_model)
    assert site.shares(trainer.ref_model) and list(site.output.glob("completions/*.parquet"))
    assert seen[::2] == seen[1::2]
    assert sorted(itertools.chain(*site.gather(seen[::2]))) == [str(n) for n in range(10, 26)]


def all_sites_stop_when_one_does(site):
    def stopping(at):
        def after(step, control):
            control.should_training_stop |= step == at

        return Steps(after)

    pairs = [(None, 2), (None, 5), (3, 3), (6, 5), (11, None)]
    for overlap, stops in itertools.product((0, 1, 4), pairs):
        model, steps = copy.deepcopy(site.small), stopping(stops[site.number])
        options = {"outer": {"overlap": overlap}, "settings": {"max_steps": 12}}
        trainer = site.trainer(model, site.points, callbacks=[steps], **options)
        trainer.train()
        assert site.shares(model) and not same(model.weight, site.small.weight)
        assert steps.taken[-1] <= min(filter(None, stops)) + 4 + overlap


def sites_that_stop_at_an_epochs_end_have_one_model(site):
    class StopsEarly(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            control.should_training_stop = True

    settings = {"max_steps": -1, "save_strategy": "epoch", "save_total_limit": 1}
    trainer = site.trainer(None, Stream(), {"every": 12}, settings, callbacks=[StopsEarly()])
    trainer.train()
    assert (trainer.state.global_step, trainer.outer_optimizer.steps) == (5, 1)
    assert site.shares(trainer.model) and trainer.args.save_total_limit > 12 / 5 + 1


def a_stopped_or_preempted_job_resumes_to_the_same_bits(site):
    def stop(step, control):
        if step == 5:
            control.should_training_stop = control.should_save = True

    def preempt(step, _):
        if step == 4:  # as the timer does that SIGTERM starts
            (callback,) = (
                x for x in trainer.callback_handler.callbacks if hasattr(x, "jit_manager")
            )
            callback.jit_manager.is_checkpoint_requested = True

    for overlap, then in itertools.product((0, 2), (stop, preempt)):
        options = {"outer": {"overlap": overlap}, "settings": {"enable_jit_checkpoint": True}}
        unbroken, steps = trained(site.trainer(**options)), Steps()
        trainer = site.trainer(callbacks=[Steps(then)], **options)
        trainer.train()
        assert site.shares(trainer.model) == (then is stop)
        assert trained(site.trainer(callbacks=[steps], **options), True) == unbroken
        assert steps.taken[0] == (6 if then is stop else 5)
        shutil.rmtree(site.output)


def a_schedule_goes_on_from_a_checkpoint_with_only_the_model(site):
    settings = SAVING | {"save_only_model": True, "logging_steps": 1}
    site.trainer(settings=settings | {"max_steps": 4}).train()
    trainer = site.trainer(settings=settings)
    trainer.train(True)
    rates = [each["learning_rate"] for each in trainer.state.log_history[-5:-1]]
    assert rates == pytest.approx([left / 8000 for left in (4, 3, 2, 1)])


def a_restart_never_discards_a_checkpoint_silently(site):
    def first_step(resume=True, **options):
        steps = Steps()
        site.trainer(settings=SAVING | {"max_steps": 4}, callbacks=[steps], **options).train(resume)
        return steps.taken[0]

    class Killed(Exception):
        pass

    def die(*_, **__):
        raise Killed

    trainer = site.trainer(settings=SAVING)
    if site.number:
        trainer.save_model = die  # during its first checkpoint
    else:
        trainer.add_callback(type("Dies", (transformers.TrainerCallback,), {"on_save": die}))
    with pytest.raises(Killed):
        trainer.train(True)
    assert first_step() == 1

    with pytest.raises(NotFoundError, match="same resume_from_checkpoint"):
        first_step(resume=bool(site.number))
    with pytest.raises(NotFoundError, match="checkpoint-5 has no pulseloco state"):
        first_step(resume=site.output / f"checkpoint-{4 + site.number}")
    if site.number == 0:
        with pytest.raises(MismatchError, match="is of 2 sites, and this job has 1"):
            first_step(sites=join_sites(free_address(), 0, 1))
    for lost in site.output / "checkpoint-4", site.output:
        if site.number:
            shutil.rmtree(lost)
        with pytest.raises(NotFoundError, match=r"'site 0': \[4\], 'site 1': \[\]"):
            first_step()


def preemptions_do_not_push_out_the_common_checkpoint(site):
    settings = SAVING | {"save_total_limit": 1}
    site.trainer(settings=settings | {"max_steps": 4}).train()
    for age, step in enumerate((4, 5, 6, 7)):  # as SIGTERM leaves them, at one site alone
        (site.output / f"checkpoint-{step}").mkdir(exist_ok=True)
        os.utime(site.output / f"checkpoint-{step}", (1000 + age,) * 2)
    site.trainer(settings=settings | {"max_steps": 8}).train(True)
    assert {each.name[-1] for each in site.output.glob("checkpoint-*")} == set("478")


def a_bf16_model_gets_masters(site):
    def partly_frozen():
        model = site.load(dtype=torch.bfloat16)
        model.model.embed_tokens.requires_grad_(False)
        return model

    for bf16, key in itertools.product((False, True), ("model", "model_init")):
        options = {key: partly_frozen() if key == "model" else partly_frozen}
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            trainer = site.trainer(settings=SAVING | {"bf16": bf16}, **options)
            unbroken = trained(trainer)
        assert sum("float32 master" in str(each.message) for each in said) == 1
        types = {each.requires_grad: each.dtype for each in trainer.model.parameters()}
        assert types == {True: torch.float32, False: torch.bfloat16 if bf16 else torch.float32}
        assert site.shares(trainer.model)
    resumed = site.trainer(partly_frozen(), settings=SAVING | {"bf16": True})
    assert trained(resumed, site.output / "checkpoint-4") == unbroken

    torch.manual_seed(0)  # frozen LayerNorms now get FP32 inputs
    config = transformers.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).bfloat16()
    model.transformer.h.requires_grad_(False)
    site.trainer(model, settings={"bf16": True}).train()
    assert site.shares(model) and model.transformer.h[0].mlp.c_fc.weight.dtype == torch.bfloat16


def merging_an_adapter_is_no_mismatch(site):
    def merge(*_):
        model.merge_adapter()
        model.unmerge_adapter()

    model = site.adapted(site.load(dtype=torch.bfloat16))
    site.trainer(model, settings={"learning_rate": 0.05}, callbacks=[Steps(merge)]).train()
    assert not site.shares(model)
    assert site.shares(peft.get_peft_model_state_dict(model))

    model = site.adapted()  # any other frozen weight is still compared at each step
    drift = Steps(lambda *_: model.get_input_embeddings().weight.add_(site.number))
    with pytest.raises(MismatchError, match="is frozen"):
        site.trainer(model, callbacks=[drift]).train()


def a_worker_loads_the_pulled_model(site):
    tokenizer = transformers.AutoTokenizer.from_pretrained(site.base, pad_token="?")
    options = {"processing_class": tokenizer, "publisher": sync.Publisher(site.folder / "chain")}
    trainer = site.trainer(settings=SAVING | {"hub_token": "made-up"}, **options)
    trainer.train()
    worker = site.pull()
    assert sync.digest(AutoModelForCausalLM.from_pretrained(worker)) == sync.digest(
        trainer.model, bfloat16=True
    )
    assert transformers.AutoTokenizer.from_pretrained(worker).vocab == tokenizer.vocab
    assert not any(b"made-up" in each.read_bytes() for each in worker.iterdir())

    site.gather()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        site.trainer(settings={"max_steps": 2}, **options).train()
    assert any("back from training step 8 to 2" in str(x.message) for x in said) != site.number
    site.gather()
    command = [sys.executable, "-m", "pulseloco", "inspect", "--json", site.folder / "chain"]
    entries = json.loads(subprocess.check_output(command, timeout=60))["entries"]
    assert [each["training_step"] for each in entries] == [4, 8, 2]


def a_worker_loads_the_pulled_adapter(site):
    model = site.adapted(task_type="CAUSAL_LM", modules_to_save=["norm"])
    publisher = sync.Publisher(site.folder / "chain", bfloat16=False)
    site.trainer(model, settings={"learning_rate": 0.05}, publisher=publisher).train()
    worker, tokens = site.pull(), torch.arange(8)[None]
    right = model.eval()(tokens).logits
    assert not torch.allclose(site.load()(tokens).logits, right, atol=1e-2)
    assert same(AutoModelForCausalLM.from_pretrained(worker)(tokens).logits, right)
    assert same(peft.PeftModel.from_pretrained(site.load(), worker)(tokens).logits, right)

    model = site.adapted()
    model.get_input_embeddings().requires_grad_(True)
    with pytest.raises(ArgumentError, match="embed_tokens.*modules_to_save"):
        site.trainer(model, publisher=publisher).train()


def a_chain_that_hangs_and_fails_holds_nothing_up(site):
    class Unreachable(sync.Publisher):
        def publish(self, weights):
            if not at_the_end.is_set():
                assert at_the_end.wait(60)
                raise OSError("the store is down")
            return super().publish(weights)

    at_the_end = threading.Event()
    steps = Steps(lambda step, _: step == 16 and at_the_end.set())
    options = {"publisher": Unreachable(site.folder / "chain"), "callbacks": [steps]}
    trainer = site.trainer(settings={"max_steps": 16}, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trainer.train()
    assert any("the store is down" in str(each.message) for each in said) != site.number
    worker = AutoModelForCausalLM.from_pretrained(site.pull())
    assert sync.digest(worker) == sync.digest(trainer.model, bfloat16=True)


class Small(torch.nn.Linear):
    def forward(self, x):
        return {"loss": (super().forward(x) - 1).square().mean()}


def be_site(cases, base, address, number, folder):
    os.environ["HF_HUB_OFFLINE"] = "1"
    sites = join_sites(address, number, 2, timeout=60)
    torch.manual_seed(0)
    Site.small, Site.points = Small(4, 4), [{"x": each} for each in torch.randn(64, 4)]
    gc.freeze()  # each call of train collects garbage, which would take most of the time
    for case in cases:
        case(Site(sites, base, f"{folder}/{case.__name__}"))


TRAINING = [
    a_checkpoint_of_version_2_resumes,
    sites_of_different_jobs_are_refused_before_a_step,
    settings_that_cannot_work_are_refused_by_name,
    only_the_first_site_pushes_to_the_hub,
    data_is_shared_or_refused,
    grpo_keeps_groups_whole_and_copies_the_shared_model,
    all_sites_stop_when_one_does,
    sites_that_stop_at_an_epochs_end_have_one_model,
]
STORING = [
    a_stopped_or_preempted_job_resumes_to_the_same_bits,
    a_schedule_goes_on_from_a_checkpoint_with_only_the_model,
    a_restart_never_discards_a_checkpoint_silently,
    preemptions_do_not_push_out_the_common_checkpoint,
    a_bf16_model_gets_masters,
    merging_an_adapter_is_no_mismatch,
    a_worker_loads_the_pulled_model,
    a_worker_loads_the_pulled_adapter,
    a_chain_that_hangs_and_fails_holds_nothing_up,
]


@pytest.mark.parametrize("cases", [TRAINING, STORING], ids=["training", "storing"])
def test_two_sites(cases, tmp_path):
    make_model(tmp_path)
    run(functools.partial(be_site, cases, tmp_path, free_address()), 2, world=False)
