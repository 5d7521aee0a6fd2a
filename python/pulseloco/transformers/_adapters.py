"""What, beside its weights, decides the function of a PEFT adapter."""

import dataclasses
import json
import re
from typing import Any

import torch

# Where a model is from, how its weights began, its noise in training, and which tensors it has.
# Sites compare the weights that result from those.
UNSHARED = re.compile(
    r".*(_path|dropout).*|init_.*|(loftq|eva|corda|astra|lora_ga|runtime)_config"
    r"|revision|peft_version|auto_mapping|inference_mode|task_type|peft_type|r"
    r"|(target|exclude)_modules|modules_to_save|layers_(to_transform|pattern)"
)


def _text(value: Any) -> str:
    """The same for a value that was given, and for one that was loaded from JSON."""
    text = json.dumps(value, default=lambda x: sorted(x) if isinstance(x, set) else str(x))
    return json.dumps(json.loads(text, parse_int=float), sort_keys=True)


def _chosen(config: Any) -> list[str]:
    """Leaves out the defaults, of which another version of PEFT may have more."""
    values, defaults = config.to_dict(), {x.name: x.default for x in dataclasses.fields(config)}
    return [
        f"{name}={_text(values[name])}"
        for name, default in sorted(defaults.items())
        if not UNSHARED.fullmatch(name) and values.get(name) not in (default, None, {}, [])
    ]


def describe(model: torch.nn.Module) -> str:
    """Returns an empty text if the model has no adapter."""
    configs: dict[str, Any] = {}
    scales: set[float] = set()  # which set_scale may have changed since the layers were made
    for each in model.modules():
        configs |= getattr(each, "peft_config", None) or {}
        if isinstance(scaling := vars(each).get("scaling"), dict):
            scales |= {float(x) for x in scaling.values() if isinstance(x, int | float)}
    words = [word for name in sorted(configs) for word in _chosen(configs[name])]
    return " ".join([*words, f"scaling={sorted(scales)}"]) if configs else ""
