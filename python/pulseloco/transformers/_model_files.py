"""What `from_pretrained` needs of a model, or of its adapter: tensors' names, and side files."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import custom_object_save

from pulseloco import ArgumentError


def _active_adapter(model: Any) -> str | None:
    if not getattr(model, "peft_config", None):
        return None
    names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(names) != 1:
        raise ArgumentError(f"a publisher takes one active adapter, and the model has {names}")
    return str(names[0])


def _adapter_names(model: Any, adapter: str, state: dict[str, Any]) -> dict[str, str]:
    """Have PEFT choose among stand-ins, which show what each of its names is for."""
    import peft

    stand_ins = {name: torch.empty(()).expand(each.shape) for name, each in state.items()}
    names = {id(each): name for name, each in stand_ins.items()}
    chosen = peft.get_peft_model_state_dict(model, dict(stand_ins), adapter)
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    return {prefix + name: names[id(each)] for name, each in chosen.items() if id(each) in names}


def tensor_names(model: Any) -> dict[str, str]:
    """Map the names that a loader wants to those in the model's state_dict."""
    state = {n: x for n, x in model.state_dict(keep_vars=True).items() if torch.is_tensor(x)}
    if adapter := _active_adapter(model):
        names = _adapter_names(model, adapter, state)
    else:
        first_names: dict[int, str] = {}  # a tied weight is stored under its first
        names = {n: n for n, x in state.items() if first_names.setdefault(id(x), n) == n}
    published = {id(state[name]) for name in names.values()}
    for name, each in model.named_parameters():
        if each.requires_grad and id(each) not in published:
            raise ArgumentError(
                f"{name} is trained, and is not among the weights that the publisher would send. "
                "Beside an adapter, list it in modules_to_save"
            )
    return names


def _forget_dtype(config: Any) -> None:
    """The publisher may cast the weights, and without a dtype a loader takes theirs."""
    config.dtype = None
    for each in vars(config).values():
        if isinstance(each, transformers.PretrainedConfig):
            _forget_dtype(each)


def _save_config(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    _forget_dtype(config)
    if model._auto_class is not None:  # the model has code of its own
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(Path(folder, "generation_config.json"))


def side_files(model: Any, processing_class: Any) -> dict[str, bytes]:
    """Nothing else of the Trainer's is among them, since its arguments may hold a token."""
    with tempfile.TemporaryDirectory() as folder:
        if adapter := _active_adapter(model):
            config = copy.deepcopy(model.peft_config[adapter])
            config.inference_mode = True
            config.save_pretrained(folder)
        elif isinstance(model, transformers.PreTrainedModel):
            _save_config(model, folder)
        else:
            return {}
        if hasattr(processing_class, "save_pretrained"):
            processing_class.save_pretrained(folder)
        return {each.name: each.read_bytes() for each in Path(folder).iterdir() if each.is_file()}
