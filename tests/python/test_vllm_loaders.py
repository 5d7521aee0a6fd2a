"""On two ranks, following the map of one of vLLM's models gives the bits that its loader gives."""

import functools
import importlib.util
import os

import pytest
import safetensors.torch
import torch
from pulseloco import sync
from pulseloco.vllm._recorder import record
from ranks import run
from vllm_server import ENVIRONMENT, Trainer

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")


def compare(models, options, rank, folder):
    os.environ.update(ENVIRONMENT)
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model

    def make(checkpoint):
        config = EngineArgs(
            str(checkpoint), tensor_parallel_size=2, skip_tokenizer_init=True, **options
        ).create_engine_config()
        with set_current_vllm_config(config):
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(
                    2, rank, f"file://{folder}/s", rank, "gloo"
                )
                distributed.initialize_model_parallel(2)
            model = initialize_model(vllm_config=config)
        for value in model.parameters():
            value.data.zero_()
        return model

    torch.set_default_dtype(torch.bfloat16)
    for chain, checkpoint in models:
        followed, loaded = make(checkpoint), make(checkpoint)
        weights = safetensors.torch.load_file(checkpoint / "model.safetensors")
        loaded.load_weights(weights.items())
        slices = record(followed, sync.list_tensors(chain))
        assert not any(value.any() for value in followed.parameters())
        taken = sum(part.tensor.numel() for parts in slices.values() for part in parts)
        assert taken < 0.8 * sum(value.numel() for value in weights.values()), checkpoint
        follower = sync.Follower(chain, slices, subset=True)
        for step in range(2):
            follower.prepare(step)
            follower.commit()
        follower.close()
        for name, value in loaded.named_parameters():
            assert torch.equal(followed.get_parameter(name), value), (checkpoint, name)


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (["qwen3_moe", "bloom", "gemma2", "gpt2"], {}),  # the first decides which groups exist
        (["qwen3_moe"], {"enable_expert_parallel": True}),
    ],
    ids=["tensor-parallel", "expert-parallel"],
)
def test_the_map_of_a_real_loader(kinds, options, tmp_path):
    models = []
    for kind in kinds:
        trainer = Trainer(tmp_path / kind, kind)
        trainer.step()
        trainer.step()
        models.append((trainer.chain, trainer.save()))
    run(functools.partial(compare, models, options), 2, world=False)
