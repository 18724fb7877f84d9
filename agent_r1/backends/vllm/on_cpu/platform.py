"""vLLM's CPU platform, changed to use no compiled kernel."""

import os
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig

KV_CACHE_BYTES = 2**29


class TorchPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing: the wheel's kernels are for CUDA."""

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "agent_r1.backends.vllm.on_cpu.attention.PagedBackend"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """Make vLLM inspect architectures in this process. Its subprocess serves only to keep CUDA out of this one."""
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect: inspect()

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Configure vLLM for eager torch. The parent's version sets LD_PRELOAD and turns one process into several."""
        from vllm.config import CompilationMode, CUDAGraphMode

        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        compilation, cache = vllm_config.compilation_config, vllm_config.cache_config
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
        compilation.cudagraph_capture_sizes = []
        compilation.custom_ops = ["none"]
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or KV_CACHE_BYTES
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.parallel_config.worker_cls = "agent_r1.backends.vllm.on_cpu.worker.TorchWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        if vllm_config.model_config is not None:
            vllm_config.model_config.disable_cascade_attn = True
