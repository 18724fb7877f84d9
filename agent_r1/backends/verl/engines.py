"""verl's FSDP2 engines, made to train the same weights from the same start as the local back end."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion
from verl.utils.device import get_device_id, get_device_name
from verl.utils.tensordict_utils import get_non_tensor_data
from verl.utils.transformers_compat import drop_tied_target_keys
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead, FSDPEngineWithValueHead
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from agent_r1.backends.verl.batches import OUR_NAMES
from agent_r1.backends.verl.cluster import ENGINE_VENDOR
from agent_r1.backends.verl.rows import COLUMNS
from agent_r1.backends.verl.tree_forward import TreeForward, switch_to_tree
from agent_r1.chat.vision import Vision
from agent_r1.config.schema import ModelConfig
from agent_r1.engine.adapters import add_adapter, load_adapter, lora_targets
from agent_r1.engine.images import ImageEncoder
from agent_r1.engine.model_traits import packing_obstacle
from agent_r1.engine.models import freeze_all_but, in_dtype
from agent_r1.engine.multimodal import towers
from agent_r1.engine.tree_pass import TreeBatch
from agent_r1.errors import RunError

WHERE = {"backend": "fsdp2", "device": ["cuda", "cpu"], "vendor": ENGINE_VENDOR}


@dataclass(frozen=True)
class EngineOverrides:
    """Our settings that verl's config has no place for."""

    model: ModelConfig
    max_length: int
    streams_stored_names: bool


@EngineRegistry.register("language_model", **WHERE)
class PolicyEngine(FSDPEngineWithLMHead):
    engine_config: Any
    overrides: EngineOverrides
    use_remove_padding: bool
    gives_values = False

    def _build_module(self) -> Any:
        # verl puts the tokenizer's ids in the config, and a padding id's embedding gets no gradient.
        stored = AutoConfig.from_pretrained(
            self.model_config.local_hf_config_path, trust_remote_code=self.model_config.trust_remote_code
        )
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            setattr(self.model_config.hf_config, name, getattr(stored, name, None))
        # verl trains in train mode, where dropout would make the learner disagree with the sampler.
        config = self.model_config.hf_config.get_text_config()
        for name, value in config.to_dict().items():
            if name.endswith(("dropout", "pdrop")) and isinstance(value, float):
                setattr(config, name, 0.0)
        if self.model_config.hf_config._attn_implementation == "sdpa":
            # Not every model has SDPA, and it leaves a cap on the scores out. None is transformers' own choice.
            is_capped = getattr(config, "attn_logit_softcapping", None)
            self.model_config.hf_config._attn_implementation = "eager" if is_capped else None
        if self.model_config.hf_config.model_type in ("qwen2_vl", "qwen2_5_vl"):
            # To pack rows, verl gives these an attention of its own, which can take no tree.
            self.use_remove_padding = self.ulysses_sequence_parallel_size > 1
        module = super()._build_module()
        if self.overrides.model.train_only and not self.model_config.lora_rank:
            freeze_all_but(module, self.overrides.model.train_only)
        value_head = _value_head(module) if self.gives_values else None
        self.tree_obstacle = self._obstacle_in_settings() or switch_to_tree(
            module, self.overrides.max_length, value_head
        )
        self.packs_rows = self.use_remove_padding and self._may_pack(module)
        images = self._image_encoder(module)
        if images or not self.tree_obstacle:
            self._tree_forward = TreeForward(module, value_head, images, uses_tree=not self.tree_obstacle)
        return module

    def _image_encoder(self, module: Any) -> ImageEncoder | None:
        settings = self.overrides.model
        vision = Vision.of(self.model_config.local_path, module.config, settings)
        if vision is None or self._obstacle_in_settings() not in (None, "use_prefix_tree is off"):
            return None
        for tower in towers(module) if settings.train_vision else ():
            module.get_submodule(tower).requires_grad_()
        is_trained = settings.train_vision and not self.engine_config.forward_only
        return ImageEncoder(vision, settings.image_cache_gb * 1e9, is_trained)

    def _may_pack(self, module: Any) -> bool:
        mixing = packing_obstacle(module.config)
        if not mixing or self.ulysses_sequence_parallel_size == 1:
            return not mixing
        # For sequence parallelism, verl has layers of its own for Qwen3.5, which are told where each row begins.
        if "cu_seqlens" in signature(module.forward).parameters:
            return True
        raise RunError(
            f"Sequence parallelism packs rows, which {self.model_config.path} cannot take, because {mixing}. "
            "Set ulysses_sequence_parallel_size to 1."
        )

    def _obstacle_in_settings(self) -> str | None:
        obstacles = {
            "use_prefix_tree is off": not self.overrides.model.use_prefix_tree,
            "sequence parallelism is on": self.ulysses_sequence_parallel_size > 1,
            "use_fused_kernels is on": self.model_config.use_fused_kernels,
            "use_liger is on": self.model_config.use_liger,
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], Any]:
        if "subtree_ends" not in micro_batch:
            return super().prepare_model_inputs(micro_batch)
        if not hasattr(self, "_tree_forward"):
            raise RunError(
                f"{self.model_config.path} cannot take images here. That needs a model that sees, without sequence "
                "parallelism, fused kernels or Liger."
            )
        tree = TreeBatch(**{own: micro_batch[name].values().cpu().numpy() for name, own in COLUMNS.items()})
        return {"run": self._tree_forward.of(tree, micro_batch["temperature"], micro_batch["labels"].device)}, None

    def prepare_model_outputs(self, output: Any, output_args: Any, micro_batch: Any, logits_processor_func: Any) -> Any:
        if "subtree_ends" not in micro_batch:
            return super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)
        with_entropy = get_non_tensor_data(micro_batch, "calculate_entropy", False)
        outputs = {name: output[ours] for name, ours in OUR_NAMES.items() if ours in output}
        if not with_entropy:
            outputs.pop("entropy", None)
        offsets = micro_batch["labels"].offsets()
        return {name: torch.nested.nested_tensor_from_jagged(each, offsets) for name, each in outputs.items()}

    def _build_lora_module(self, module: Any) -> Any:
        settings, path = self.overrides.model, self.model_config.lora_adapter_path
        if not path and lora_targets(module, settings) == settings.target_modules:
            return super()._build_lora_module(module)
        # verl's would pass over stored tensors whose names do not match, keep their dropout, and adapt experts.
        module.enable_input_require_grads()
        return load_adapter(module, path) if path else add_adapter(module, settings)

    def _build_fsdp_module(self, module: Any) -> Any:
        config = self.engine_config
        if self.overrides.model.dtype == "bfloat16":
            # Not through verl's model_dtype, which would also round the rotary frequencies and a new adapter.
            for weight in module.parameters():
                if config.forward_only or (self.model_config.lora_rank and not weight.requires_grad):
                    weight.data = weight.data.bfloat16()
        if get_device_name() == "cpu":
            # verl keeps a forward-only model in pinned memory, which needs a GPU.
            self.engine_config = replace(config, forward_only=False)
        try:
            return super()._build_fsdp_module(module)
        finally:
            self.engine_config = config

    def masters(self) -> list[torch.Tensor]:
        """This rank's shards of the float32 master weights, or none unless they are trained in full under bfloat16."""
        if self.overrides.model.dtype != "bfloat16" or self.model_config.lora_rank or self.engine_config.forward_only:
            return []
        return [weight.detach().to_local() for weight in self._trained_shards().values()]

    def get_per_tensor_param(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The weights to sync, for vLLM under their names in the model's files. verl would send the in-memory names."""
        if self.model_config.lora_rank or not self.overrides.streams_stored_names:
            return super().get_per_tensor_param(*args, **kwargs)
        # Where the files' form of fused experts cannot be told from their shape, they go one by one.
        return unfuse_moe_params(self._as_stored(), self.model_config.hf_config.model_type), None

    def _as_stored(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in self.module.state_dict().items():
            on_device = weight.to(get_device_id())
            whole = on_device.full_tensor() if isinstance(on_device, DTensor) else on_device
            yield from revert_weight_conversion(self.module, {name: whole}).items()

    def export(self, folder: str, dtype: str) -> None:
        """Save a transformers folder, or with LoRA a peft one, which verl's checkpoint lacks. Every rank must call."""
        has_lora = self.model_config.lora_rank > 0
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights: Any = self._adapter_weights() if has_lora else get_model_state_dict(self.module, options=options)
        if self.rank == 0:
            if not has_lora:
                drop_tied_target_keys(weights, self.module, self.module.config)
                weights = in_dtype(weights, getattr(torch, dtype))
            self.module.save_pretrained(folder, state_dict=weights)

    def _adapter_weights(self) -> dict[str, Any]:
        return {name: weight.detach().full_tensor().cpu() for name, weight in self._trained_shards().items()}

    def _trained_shards(self) -> dict[str, Any]:
        # Without reshard_after_forward, scoring leaves the weights gathered.
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}


@EngineRegistry.register("value_model", **WHERE)
class CriticEngine(PolicyEngine, FSDPEngineWithValueHead):
    gives_values = True

    def _build_module(self) -> Any:
        # verl's loader of value models insists on FlashAttention. Its other one goes by the architecture's name.
        config = self.model_config.hf_config
        config.architectures = [config.architectures[0].replace("ForCausalLM", "ForTokenClassification")]
        config.num_labels, config.classifier_dropout = 1, 0.0
        self.model_config.model_type = "language_model"
        module = super()._build_module()
        self.model_config.model_type = "value_model"
        for weight in _value_head(module).parameters():
            torch.nn.init.zeros_(weight).requires_grad_()
        return module

    def _build_lora_module(self, module: Any) -> Any:
        # verl's would wrap it as a model that generates, and freeze its head.
        settings = self.model_config
        targets = lora_targets(module.base_model, self.overrides.model)
        lora = LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules=targets)
        inject_adapter_in_model(lora, module.base_model)
        return module


def _value_head(module: Any) -> torch.nn.Module:
    (head,) = (child for child in module.children() if child is not module.base_model and list(child.parameters()))
    return head
