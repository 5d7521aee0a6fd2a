"""What vLLM does to weights after loading them, and which of that can be followed in place."""

from typing import Any

import torch
from vllm.platforms import current_platform

from pulseloco._native.errors import ArgumentError
from pulseloco.vllm._names import VARIABLE
from pulseloco.vllm._recorder import some

# These leave a weight as it was loaded, and keep no copy of it. A subclass may do otherwise.
_PLAIN_METHODS = {
    "UnquantizedEmbeddingMethod",
    "UnquantizedFusedMoEMethod",
    "UnquantizedLinearMethod",
    "_GateLinearMethod",
}
_PLAIN_MOE_BACKENDS = {"TRITON", "BATCHED_TRITON"}
_PACKED_COPIES = ("_bf16x3_weight", "_cpu_unpacked_conv_weight")


def keep_cpu_weights_unpacked() -> None:
    """Make the CPU backend multiply by the weights themselves, instead of by packed copies."""
    if not current_platform.is_cpu():
        return
    from vllm.model_executor.layers import utils, vocab_parallel_embedding

    pack = utils.dispatch_cpu_unquantized_gemm

    def leave_matrices(layer: Any, remove_weight: bool) -> None:
        if layer.weight.ndim == 2:
            layer.cpu_linear = torch.nn.functional.linear
        else:
            pack(layer, remove_weight)

    utils.dispatch_cpu_unquantized_gemm = leave_matrices
    vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = leave_matrices


def _obstacle(module: Any) -> str | None:
    """Why the module does not compute with its own parameters as they were loaded."""
    method = getattr(module, "quant_method", None)
    if method is not None and next(module.parameters(recurse=False), None) is not None:
        if type(method).__name__ not in _PLAIN_METHODS:
            return f"{type(method).__name__} quantises or repacks them"
        backend = getattr(method, "unquantized_backend", None)
        if backend is not None and backend.name not in _PLAIN_MOE_BACKENDS:
            return (
                f"the {backend.name} MoE backend repacks them; on a GPU, try --moe-backend triton"
            )
    if getattr(module, "cpu_linear", None) not in (None, torch.nn.functional.linear):
        return f"the CPU backend packs them unless {VARIABLE} is set, which may be empty"
    if any(getattr(module, name, None) is not None for name in _PACKED_COPIES):
        return "vLLM computes with a packed copy of them"
    for value in module.parameters(recurse=False):
        loaded = getattr(value, "_ckpt", None)
        if loaded and loaded[1][:3] != (tuple(value.shape), value.stride(), value.dtype):
            return "vLLM changes their layout or type after loading them"
    return None


def check(model: Any, config: Any) -> None:
    """Raise ArgumentError if writing to the parameters would not give what a fresh load gives."""
    refused: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if reason := _obstacle(module):
            refused.setdefault(reason, []).append(name)
    for reason, names in refused.items():
        raise ArgumentError(f"pulseloco cannot update the weights of {some(names)}: {reason}")
    # vLLM takes a connector that cannot empty its cache for one that has. And a cache that engines
    # share is filled again by those that have not yet taken the step.
    for transfer, kind in ((config.kv_transfer_config, "kv"), (config.ec_transfer_config, "ec")):
        if connector := getattr(transfer, f"{kind}_connector", None):
            raise ArgumentError(
                f"pulseloco cannot be used with the {kind.upper()} connector {connector}, which "
                "could serve what was cached from older weights"
            )
    if config.parallel_config.enable_eplb:
        raise ArgumentError("pulseloco cannot update experts that --enable-eplb moves")
    if not hasattr(model, "_ckpt_param_names"):
        raise ArgumentError(
            "pulseloco needs a model that vLLM can reload directly, which rules out LoRA, "
            "offloaded weights and VLLM_RELOAD_MODE=layerwise"
        )
    kept = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    if gone := sorted(model._ckpt_param_names - kept):
        raise ArgumentError(f"pulseloco cannot update {some(gone)}: vLLM drops them after loading")


def required(model: Any) -> set[str]:
    """The parameters and buffers that come from a checkpoint, rather than from `refresh`."""
    return {*model._ckpt_param_names, *(model._required_params or ())}


def refresh(model: Any, device: torch.device) -> None:
    """Recompute what modules derive from their weights, such as MLA's absorbed projections."""
    from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

    with torch.no_grad():
        finalize_model_weights(model, device)
