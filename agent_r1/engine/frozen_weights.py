"""Holding frozen weights in bfloat16 or in 4-bit NF4."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from agent_r1.engine.model_traits import is_router
from agent_r1.engine.multimodal import towers
from agent_r1.errors import ConfigError, install_advice


def hold_in_two_bytes(model: Any) -> None:
    """Store in bfloat16 the weights that autocast would cast anyway, and the rest in float32. No result changes."""
    narrow = {id(weight) for block in _blocks(model) for weight in _matrices(block)}
    embedding = model.get_input_embeddings()
    if type(embedding) is torch.nn.Embedding:
        narrow.add(id(embedding.weight))
        embedding.register_forward_hook(lambda module, inputs, states: states.float())
    else:
        narrow.discard(id(embedding.weight))
    for weight in model.parameters():
        # A checkpoint in float8 keeps its weights: their layers apply scales only while they have one byte.
        if weight.is_floating_point() and weight.element_size() > 1:
            weight.data = weight.data.to(torch.bfloat16 if id(weight) in narrow else torch.float32)
    for module in model.modules():
        if hasattr(module, "scalar_embed_scale"):
            # Gemma's was rounded, if the model was loaded in bfloat16.
            module.embed_scale = torch.tensor(module.scalar_embed_scale, device=module.weight.device)
    for layer in _quantized(model):
        layer.compute_dtype = layer.weight.quant_state.dtype = torch.bfloat16


def is_in_two_bytes(model: Any) -> bool:
    return any(weight.dtype == torch.bfloat16 for weight in model.parameters())


@contextmanager
def widened(model: Any) -> Iterator[None]:
    """Upcast each block's weights to float32 while it runs, for a trial pass."""
    with ExitStack() as stack:
        for block in _blocks(model):
            narrow = [(weight, weight.data) for weight in block.parameters() if weight.dtype == torch.bfloat16]
            stack.enter_context(block.register_forward_pre_hook(partial(_set_data, narrow, torch.float32)))
            stack.enter_context(
                block.register_forward_hook(partial(_set_data, narrow, torch.bfloat16), always_call=True)
            )
        for layer in _quantized(model):
            stack.callback(setattr, layer, "compute_dtype", layer.compute_dtype)
            layer.compute_dtype = torch.float32
        yield


def _set_data(weights: list[tuple[torch.nn.Parameter, torch.Tensor]], dtype: torch.dtype, *_: Any) -> None:
    for weight, data in weights:
        weight.data = data.to(dtype)


def _blocks(model: Any) -> list[torch.nn.Module]:
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    return [*layers, *filter(None, [model.get_output_embeddings()])]


def _matrices(block: torch.nn.Module) -> Iterator[torch.Tensor]:
    for name, module in block.named_modules():
        if type(module) is torch.nn.Linear and not is_router(name):
            yield module.weight
        elif name.endswith("experts"):
            yield from (weight for weight in module.parameters(recurse=False) if weight.ndim == 3)


def nf4_settings(skeleton: Any) -> Any:
    """The BitsAndBytesConfig with which `from_pretrained` quantizes the language model's linear layers to NF4."""
    if not find_spec("bitsandbytes"):
        raise ConfigError(f"actor_rollout_ref.model.quantization needs bitsandbytes. {install_advice('quantization')}")
    head = skeleton.get_output_embeddings()
    whole = [name for name, module in skeleton.named_modules() if module is head or is_router(name)]
    # Each name is read as a pattern for the beginning of a module's.
    skipped = [*(f"{name}$" for name in whole), *towers(skeleton)]
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped)


def dequantized(model: Any, quantization: str) -> Any:
    """The model with its quantized values in full weights, and a note of that in its config, which exports keep."""
    model = model.dequantize()
    model.config.dequantized_from = quantization
    return model


def was_dequantized(config: Any) -> bool:
    return hasattr(config, "dequantized_from")


def refuse_second_quantization(config: Any, path: str) -> None:
    if was_dequantized(config):
        raise ConfigError(
            f"{path} is a quantized base with an adapter merged in. Quantizing it again would round away what the "
            "adapter learned. Set model.path to the original model and model.lora_adapter_path to the run that "
            "trained the adapter, or set model.quantization=null."
        )


def keep_trainable_through(model: Any) -> None:
    """Stop bitsandbytes from repacking weights on a CPU with bfloat16, into a form that passes no gradient."""
    for layer in _quantized(model):
        layer.support_avx512bf16_for_cpu = False


def _quantized(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "compute_type_is_set")]
